"""A whole decoder of Llama's kind, from a Hugging Face name, folder or config."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable

import torch

from ..base import dtypes, sizes
from ..base.errors import LabError, check_choice, check_host_can_hold, host_memory
from ..base.progress import progress_bar
from ..base.sizes import Dim
from ..graph.graph import Graph
from ..graph.nodes import Value
from ..ops.four_bit import for_row_blocks, quantize_4bit
from .checkpoint import EMBEDDING, OUTPUT_LAYER, Checkpoint, open_model
from .decoder import Decoder, Rotary, check_context, declare_end_tokens
from .families import Architecture

Source = Callable[[str, tuple[int, ...]], torch.Tensor]
"""Gives the weight of a name, which must have this shape."""
_GROUP_SIZE = 32
_DTYPES = {
    "fp16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "int4": torch.float16,
}


@host_memory("Choose a smaller model or context, or weights='int4'.")
def llama(
    model: object,
    context: int = 2048,
    max_prompt: int = 512,
    weights: str = "fp16",
    quantize_embeddings: bool = False,
    progress: bool = True,
) -> Graph:
    """A decoder with its KV cache. It maps tokens [1, S] at `pos` to the last one's logits [1, V].

    `model` is the Hugging Face name or the folder of a Llama, Mistral, Qwen2, Qwen3, SmolLM3,
    Phi-3 or Gemma 3. A bare config (an object, a dict or the path of a JSON file) gives seeded
    random weights. "int4" quantizes the layers' linears in groups of 32, and with
    `quantize_embeddings`, the embedding and the output layer too. The rest stays in fp16.
    """
    check_choice("value of weights=", weights, _DTYPES)
    check_choice("value of quantize_embeddings=", quantize_embeddings, (False, True))
    if quantize_embeddings and weights != "int4":
        raise LabError(f'quantize_embeddings=True needs weights="int4"; got {weights!r}.')
    check_context(context, max_prompt)
    config, place = open_model(model)
    architecture = Architecture(config, context)
    text = architecture.config
    table_shape = (text.vocab_size, text.hidden_size)
    tables = (EMBEDDING, EMBEDDING if architecture.tied else OUTPUT_LAYER)
    end_tokens = getattr(config, "eos_token_id", None) or text.eos_token_id
    source: Source = _random_weight
    if place is not None:
        checkpoint = Checkpoint(place, config)
        source = checkpoint.read
        if architecture.family.fused_projections:
            source = functools.partial(_unfused_weight, checkpoint, architecture)
        if architecture.tied:
            tables = checkpoint.tied_tables(table_shape)
        end_tokens = checkpoint.generation_config().get("eos_token_id", end_tokens)

    graph = Graph()
    tokens = graph.input("tokens", (1, Dim("S", max=min(max_prompt, context))), torch.int64)
    pos = graph.scalar("pos")
    declare_end_tokens(graph, end_tokens)
    parts = _Parts(graph, architecture, source, weights, quantize_embeddings)
    decoder = parts.decoder()
    count = text.num_hidden_layers
    with progress_bar(total=count + 2, desc="Building", delay=1, disable=not progress) as bar:
        x = parts.embedding(tokens, tables[0])
        bar.update()
        if architecture.short_limit:
            # A text that passes the limit takes the long factors from its first token, which
            # changes all that the caches hold. So it runs with both sets, as a batch of two.
            x = graph.op("expand", x, [2, -1, -1], name="short_and_long")
        for layer in range(count):
            rotary, window = parts.rotary(layer, pos), architecture.window(layer)
            x = decoder.layer(x, pos, rotary, window, f"layers.{layer}.")
            bar.update()
        x = graph.op("select", x, 1, -1, name="select_last")
        if architecture.short_limit:
            excess = graph.symbols["pos"] + tokens.shape[1] - architecture.short_limit
            is_long = sizes.minimum(sizes.maximum(excess, 0), 1)
            x = graph.op("narrow", x, 0, is_long, 1, name="short_or_long")
        graph.output(parts.logits(parts.norm(x, "norm"), tables[1]))
    for node in graph.nodes:
        node.module = _module_of(node.name)
    return graph


def _module_of(node: str) -> str:
    """The path that transformers has for a node, below its `model`."""
    if node.endswith(("_proj", "norm", "lm_head")):
        return node
    layer, _, step = node.rpartition(".")
    if not layer or step.endswith("_add"):
        return layer or {"embedding": "embed_tokens"}.get(step, "")
    return f"{layer}.self_attn" if step.endswith(("_view", "rotary", "sdpa")) else f"{layer}.mlp"


class _Parts:
    """Adds the nodes that have weights, and those weights, in the form that was asked for."""

    def __init__(
        self,
        graph: Graph,
        architecture: Architecture,
        source: Source,
        weights: str,
        quantize_embeddings: bool,
    ) -> None:
        self.graph, self.architecture, self.source = graph, architecture, source
        self.config, self.dtype = architecture.config, _DTYPES[weights]
        self.packs_layers = weights == "int4"
        self.packs_tables = quantize_embeddings and self.config.hidden_size % _GROUP_SIZE == 0
        self.table_shape = (self.config.vocab_size, self.config.hidden_size)
        self._packed: dict[str, tuple[Value, torch.Tensor]] = {}

    def decoder(self) -> Decoder:
        architecture, config = self.architecture, self.config
        return Decoder(
            self.graph,
            config.num_attention_heads,
            config.num_key_value_heads,
            architecture.head_dim,
            config.intermediate_size,
            architecture.context,
            self.norm,
            self.linear,
            architecture.activation,
            architecture.score_scale,
            head_norms=architecture.family.head_norms,
            output_norms=architecture.family.gemma,
        )

    def _constant(self, name: str, data: torch.Tensor) -> Value:
        # A copy, so that the graph does not depend on a file that may be overwritten.
        kept = data.to(self.dtype, copy=True)
        if not all(extreme.isfinite() for extreme in torch.aminmax(kept)):
            advice = 'Use weights="bf16".' if data.isfinite().all() else "The checkpoint is faulty."
            raise LabError(f"{name!r} is not finite as {dtypes.name(self.dtype)}. {advice}")
        return self.graph.constant(name, kept)

    def _weight(self, name: str, shape: tuple[int, ...]) -> Value:
        return self.graph.values.get(name) or self._constant(name, self.source(name, shape))

    def _packed_weight(self, name: str, shape: tuple[int, ...]) -> tuple[Value, torch.Tensor]:
        """The 4-bit values, and their scales [K / group, N]."""
        if name not in self._packed:
            values, scales = quantize_4bit(self.source(name, shape).float(), _GROUP_SIZE)
            self._packed[name] = self.graph.constant(name, values), scales
        return self._packed[name]

    def _product(
        self, x: Value, name: str, weight: str, outputs: int, packs: bool, bias: Value | None
    ) -> Value:
        shape = (outputs, x.shape[-1])
        if not packs or shape[1] % _GROUP_SIZE:
            return self.graph.op("linear", x, self._weight(weight, shape), bias, name=name)
        values, data = self._packed_weight(weight, shape)
        scales = self._constant(f"{name}.scales", data)
        return self.graph.op("linear_q4gsw", x, values, scales, _GROUP_SIZE, bias, name=name)

    def linear(self, x: Value, name: str, outputs: int) -> Value:
        biased = name.rpartition(".")[2] in self.architecture.biased
        bias = self._weight(f"{name}.bias", (outputs,)) if biased else None
        return self._product(x, name, f"{name}.weight", outputs, self.packs_layers, bias)

    def embedding(self, tokens: Value, table: str) -> Value:
        if not self.packs_tables:
            weight = self._weight(table, self.table_shape)
            return self.graph.op("embedding", weight, tokens, name="embedding")
        values, data = self._packed_weight(table, self.table_shape)
        scales = self._constant("embedding.scales", data.T.contiguous())
        arguments = (values, scales, _GROUP_SIZE, tokens, True, self.dtype)
        return self.graph.op("embedding_q4gsw", *arguments, name="embedding")

    def logits(self, x: Value, table: str) -> Value:
        op, cap = self.graph.op, self.architecture.logit_cap
        x = self._product(x, "lm_head", table, self.config.vocab_size, self.packs_tables, None)
        return x if cap is None else op("mul", op("tanh", op("div", x, cap)), cap, name="capped")

    def norm(self, x: Value, name: str) -> Value:
        data, eps = self.source(f"{name}.weight", x.shape[-1:]), self.config.rms_norm_eps
        if self.architecture.family.gemma:
            # Gemma multiplies its embedding by sqrt(hidden_size), and its residual stream then
            # outgrows fp16. Only norms read and write that stream, so it is kept smaller by that
            # factor, which changes no logit.
            data, kind = 1 + data.float(), name.rpartition(".")[2]
            if kind.startswith("post_"):
                data = data * self.config.hidden_size**-0.5
            elif kind not in ("q_norm", "k_norm"):
                eps /= self.config.hidden_size
        weight = self._constant(f"{name}.weight", data)
        return self.graph.op("et_vk.rms_norm", x, weight, eps, name=name)

    def rotary(self, layer: int, pos: Value) -> Rotary | None:
        graph, architecture = self.graph, self.architecture
        if not architecture.rotates[layer]:
            return None
        kind = architecture.rotary_type(layer)
        names = [f"{kind}.{table}" if kind else table for table in ("cos", "sin")]
        if names[0] not in graph.values:
            tables = architecture.rotary_tables(kind, architecture.context)
            if architecture.short_limit:
                short = architecture.rotary_tables(kind, architecture.short_limit)
                tables = tuple(map(torch.stack, zip(short, tables, strict=True)))
            for name, table in zip(names, tables, strict=True):
                graph.constant(name, table)
        cos, sin = (graph[name] for name in names)
        return lambda q, k, name: graph.op("apply_rotary_emb_hf", q, k, cos, sin, pos, name=name)


def _unfused_weight(
    checkpoint: Checkpoint, architecture: Architecture, name: str, shape: tuple[int, ...]
) -> torch.Tensor:
    """A weight by Llama's name, from a checkpoint that stacks several in one matrix."""
    config = architecture.config
    query = config.num_attention_heads * architecture.head_dim
    key = config.num_key_value_heads * architecture.head_dim
    stacks = {
        "qkv_proj": {"q_proj": query, "k_proj": key, "v_proj": key},
        "gate_up_proj": dict.fromkeys(("gate_proj", "up_proj"), config.intermediate_size),
    }
    for stack, rows in stacks.items():
        for part, end in zip(rows, itertools.accumulate(rows.values()), strict=True):
            if name.endswith(f".{part}.weight"):
                whole = checkpoint.read(name.replace(part, stack), (sum(rows.values()), shape[1]))
                return whole[end - rows[part] : end]
    return checkpoint.read(name, shape)


def _random_weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    # Scaled so that every layer keeps activations near 1.
    mean, spread = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
    check_host_can_hold(shape, torch.float32.itemsize)
    data = torch.empty(shape)
    matrix = data.view(-1, shape[-1])

    def draw(rows: slice) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {rows.start}".encode()))
        matrix[rows].normal_(mean, spread, generator=generator)

    for_row_blocks(draw, *matrix.shape)
    return data
