"""Text from a compiled decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.files import user_path
from ..graph.graph import Graph
from ..models.checkpoint import reading
from ..models.decoder import END_TOKENS, token_list
from ..program import Program


def generate(
    program: Program,
    tokenizer: Any,
    prompt: str | list[dict[str, str]],
    max_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    eos_token_id: int | list[int] | None = None,
) -> Iterator[str]:
    """Yield a continuation piece by piece, until `max_tokens`, an end token or a full cache.

    `program` takes (tokens, pos), as those of `lab.llama`, `lab.trace_decoder` and a Llama `.pte`
    do. `tokenizer` is a Hugging Face tokenizer or its name. `prompt` is text, or chat messages for
    the tokenizer's template. A `temperature` of 0 is greedy. The end tokens are the tokenizer's
    and the model's, unless `eos_token_id` gives others.
    """
    inputs, caches = program.graph.inputs, program.graph.states
    if len(inputs) != 2 or len(inputs[0].shape) != 2 or not caches:
        raise LabError("generate needs a program with a KV cache that takes (tokens [1, S], pos).")
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        place = user_path(tokenizer).as_posix()
        with reading(f"The tokenizer of {place!r}"):
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    ends = token_list(
        tokenizer.eos_token_id if eos_token_id is None else eos_token_id, "eos_token_id"
    )
    declared = program.graph.values.get(END_TOKENS)
    if eos_token_id is None and declared and declared.data is not None:
        ends += declared.data.tolist()
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
    else:
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.encode(text, add_special_tokens=False)
    context = _context(program.graph)
    if not 0 < len(tokens) <= context:
        raise LabError(f"The prompt has {len(tokens)} tokens, and the cache takes 1 to {context}.")
    count = min(max_tokens, context - len(tokens) + 1)
    return _stream(program, tokenizer, tokens, count, temperature, seed, ends)


def _context(graph: Graph) -> int:
    """How many tokens the caches hold."""
    last = sizes.INT_MAX if (pos := graph.inputs[1].size) is None else sizes.largest(pos)
    # Only the llama ops fix which axis of a cache counts tokens.
    if last < sizes.INT_MAX and not any(node.op.name.startswith("llama.") for node in graph.nodes):
        return last + 1
    return min((cache.shape[1] for cache in graph.states if len(cache.shape) == 4), default=last)


def _stream(
    program: Program,
    tokenizer: Any,
    pending: list[int],
    count: int,
    temperature: float,
    seed: int,
    ends: list[int],
) -> Iterator[str]:
    tokens_input, pos_input = program.graph.inputs
    longest = sizes.largest(tokens_input.shape[1])
    generator = torch.Generator().manual_seed(seed)
    program.reset()  # a recurrent layer's state does not start again with pos
    pos, made, shown = 0, [], ""
    for _ in range(count):
        for chunk in torch.tensor([pending], dtype=tokens_input.dtype).split(longest, 1):
            place = torch.full(pos_input.shape, pos, dtype=pos_input.dtype)
            logits = program(chunk, place if pos_input.is_tensor else pos)
            pos += chunk.shape[1]
        last = logits.reshape(-1, logits.shape[-1])[-1].float()
        if temperature:
            token = int(torch.multinomial((last / temperature).softmax(0), 1, generator=generator))
        else:
            token = int(last.argmax())
        if token in ends:
            return
        made.append(token)
        pending = [token]
        # A character may span tokens, so text is held back while it ends in half of one.
        text = tokenizer.decode(made)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[len(shown) :]
            shown = text
