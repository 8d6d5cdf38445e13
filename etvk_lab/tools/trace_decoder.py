"""A decoder of any family, traced with a cache of fixed size."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..base.errors import LabError
from ..base.sizes import Dim
from ..graph.graph import Graph
from ..models.decoder import check_context, declare_end_tokens
from .trace import trace


def trace_decoder(model: Any, context: int = 2048, max_prompt: int = 512) -> Graph:
    """A transformers causal language model, as a graph with the inputs and result of `llama`'s.

    It is made of the model's own ops, so it takes more dispatches than the graph of `llama`.
    """
    check_context(context, max_prompt)
    if not hasattr(model, "generation_config"):
        raise LabError(
            "trace_decoder takes the result of AutoModelForCausalLM.from_pretrained; "
            f"got {type(model).__name__}."
        )
    if model.training:
        raise LabError("The model is in training mode. Call model.eval() first.")
    _refuse_long_rotary(model, context)
    try:
        step = _Step(model, context)
        step.warm_up(min(context, 3))
    except Exception as error:  # each family fails in its own way
        name = type(model).__name__
        raise LabError(f"{name} does not decode with a StaticCache: {error}") from error
    try:
        graph = _traced(step, context, min(max_prompt, context))
    except LabError as error:
        if "does not allow all the sizes" not in str(error):
            raise
        graph = _traced(step, context, 1)  # it loops over the tokens in Python, as Mamba does
    declare_end_tokens(graph, model.generation_config.eos_token_id)
    return graph


def _refuse_long_rotary(model: Any, context: int) -> None:
    """A text that passes the original length changes all that a cache already holds."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # some families have one for each type of layer
        is_long = isinstance(each, dict) and each.get("rope_type") == "longrope"
        if is_long and context > (limit := each["original_max_position_embeddings"]):
            raise LabError(
                f"Long rotary (longrope) changes its factors after {limit} tokens, which a traced "
                f"cache cannot follow. Use context={limit} or less, or lab.llama."
            )


def _traced(step: _Step, context: int, longest: int) -> Graph:
    tokens = torch.zeros(1, min(longest, 2), dtype=torch.int64)
    dims = {
        "tokens": {1: Dim("S", max=longest)} if longest > 1 else None,
        "pos": Dim("pos", min=0, max=context - 1),
    }
    return trace(step, (tokens, 0), dims)


class _Step(torch.nn.Module):
    def __init__(self, model: Any, context: int) -> None:
        from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

        super().__init__()
        self.model, self.training = model, False
        self.cache = StaticCache(model.config, max_cache_len=context)
        # A sliding layer counts and branches in Python. A whole one, under the same mask, does not.
        self.cache.layers = [
            StaticLayer(context) if type(layer) is StaticSlidingWindowLayer else layer
            for layer in self.cache.layers
        ]
        parameters = inspect.signature(model.forward).parameters
        self.keyword = "cache" if "cache" in parameters else "past_key_values"  # in older versions

    def forward(self, tokens: torch.Tensor, pos: int) -> torch.Tensor:
        for layer in self.cache.layers:
            if isinstance(length := getattr(layer, "cumulative_length", None), torch.Tensor):
                length.fill_(pos)
            # Convolution and recurrent states have no positions, so a new text must clear them.
            states = [state for name, state in vars(layer).items() if name.endswith("_states")]
            for state in _tensors(states):
                state.masked_fill_(torch.full((), pos, device=state.device) == 0, 0)
        result = self.model(tokens, use_cache=True, logits_to_keep=1, **{self.keyword: self.cache})
        return result.logits[:, -1]

    @torch.no_grad()
    def warm_up(self, length: int) -> None:
        """Make the cache allocate its tensors, and take the branches of later steps."""
        tokens = torch.arange(length)[None]
        for pos in range(length):
            stepped = self(tokens[:, pos : pos + 1], pos)
        # A model that keeps its past elsewhere may accept the cache, and ignore it.
        whole = self.model(tokens, use_cache=False).logits[:, -1]
        tolerance = max(1e-3, 16 * torch.finfo(self.model.dtype).eps)
        if (stepped - whole).float().norm() > tolerance * whole.float().norm():
            raise LabError("its logits in steps differ from those of one pass")
        for tensor in _tensors([vars(layer) for layer in self.cache.layers]):
            tensor.zero_()


def _tensors(nested: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]
