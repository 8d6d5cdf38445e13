"""Text from a compiled decoder."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.files import user_path
from ..graph.graph import Graph
from ..models.checkpoint import reading
from ..models.decoder import END_TOKENS, token_list
from ..program import Program

Prompt = str | list[dict[str, str]]
_HALF_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_STEPPING = threading.Lock()  # a step may take several calls, and no other stream may come between


def generate(
    program: Program,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int | None = 32,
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
    if not hasattr(program, "state_version"):
        raise LabError(f"generate takes the result of lab.compile; got {type(program).__name__}.")
    graph = program.graph
    ranks = [len(value.shape) for value in graph.inputs]
    if len(ranks) != 2 or ranks[0] != 2 or len(graph.outputs) != 1 or not graph.states:
        raise LabError(
            "generate needs a program with a KV cache that maps (tokens [1, S], pos) to logits."
        )
    if not (max_tokens is None or (isinstance(max_tokens, Integral) and max_tokens >= 0)):
        raise LabError(f"max_tokens must be None or an int of at least 0; got {max_tokens!r}.")
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise LabError(f"temperature must be a finite number of at least 0; got {temperature!r}.")
    if not (isinstance(seed, Integral) and -(2**63) <= seed < 2**64):
        raise LabError(f"seed must be an int of 64 bits; got {seed!r}.")
    tokenizer = _open_tokenizer(tokenizer)
    ends = token_list(
        getattr(tokenizer, "eos_token_id", None) if eos_token_id is None else eos_token_id,
        "eos_token_id",
    )
    declared = graph.values.get(END_TOKENS)
    if eos_token_id is None and declared and declared.data is not None:
        ends += declared.data.tolist()
    tokens, context = _encode(tokenizer, prompt), _context(graph)
    if not 0 < len(tokens) <= context:
        raise LabError(f"The prompt has {len(tokens)} tokens, and the cache takes 1 to {context}.")
    room = context - len(tokens) + 1
    count = room if max_tokens is None else min(max_tokens, room)
    sampled = _sample(program, tokens, count, float(temperature), int(seed), ends)
    return _pieces(tokenizer, tokens, sampled)


def _open_tokenizer(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    place = user_path(tokenizer).as_posix()
    with reading(f"The tokenizer of {place!r}"):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(place, trust_remote_code=False)


def _encode(tokenizer: Any, prompt: Prompt) -> list[int]:
    if not (hasattr(tokenizer, "encode") and hasattr(tokenizer, "decode")):
        kind = type(tokenizer).__name__
        raise LabError(f"tokenizer must be one from transformers, or its name; got {kind}.")
    with reading("The prompt"):
        if isinstance(prompt, str):
            return token_list(tokenizer.encode(prompt), "The result of tokenizer.encode")
        if not isinstance(prompt, list | tuple) or not all(
            isinstance(message, dict) and "role" in message for message in prompt
        ):
            raise LabError('prompt must be text, or a list of {"role": ..., "content": ...}.')
        if not getattr(tokenizer, "chat_template", True):
            raise LabError("The tokenizer has no chat template, so give the prompt as text.")
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(text, add_special_tokens=False)


def _context(graph: Graph) -> int:
    """How many tokens the caches hold."""
    last = sizes.INT_MAX if (pos := graph.inputs[1].size) is None else sizes.largest(pos)
    # Only the llama ops fix which axis of a cache counts tokens.
    if last < sizes.INT_MAX and not any(node.op.name.startswith("llama.") for node in graph.nodes):
        return last + 1
    return min((cache.shape[1] for cache in graph.states if len(cache.shape) == 4), default=last)


def _sample(
    program: Program, prompt: list[int], count: int, temperature: float, seed: int, ends: list[int]
) -> Iterator[int]:
    tokens_input, pos_input = program.graph.inputs
    longest = sizes.largest(tokens_input.shape[1])
    generator = torch.Generator().manual_seed(seed)
    tokens, pos, version = list(prompt), 0, None
    for _ in range(count):
        with _STEPPING:
            if version != program.state_version:  # the cache does not hold this stream's text
                program.reset()  # a recurrent layer's state does not start again with pos
                pos = 0
            for chunk in torch.tensor([tokens[pos:]], dtype=tokens_input.dtype).split(longest, 1):
                place = torch.full(pos_input.shape, pos, dtype=pos_input.dtype)
                logits = program(chunk, place if pos_input.is_tensor else pos)
                pos += chunk.shape[1]
            version = program.state_version
        last = logits.reshape(-1, logits.shape[-1])[-1]
        peak, token = last.max(0)
        if not peak.isfinite():
            raise LabError(f"The logits after {pos} tokens are not finite; see program.check.")
        if temperature:
            odds = ((last.double() - peak) / temperature).softmax(0).float()
            token = torch.multinomial(odds, 1, generator=generator)
        if int(token) in ends:
            return
        tokens.append(int(token))
        yield tokens[-1]


def _pieces(tokenizer: Any, prompt: list[int], sampled: Iterator[int]) -> Iterator[str]:
    """What each token adds to the prompt's text."""
    # SentencePiece drops a text's first space, so decoding starts in the prompt's last word.
    for start in reversed(range(len(prompt))):
        tokens = prompt[start:]
        shown = text = tokenizer.decode(tokens)
        if text.strip() and not text.startswith(_HALF_CHARACTER):
            break
    # A tokenizer that tidies spaces may still change its last characters, as in "do n' t".
    unsettled = 4 if getattr(tokenizer, "clean_up_tokenization_spaces", False) else 0
    for token in sampled:
        tokens.append(token)
        text = tokenizer.decode(tokens)
        if not text.endswith(_HALF_CHARACTER) and len(text) - unsettled >= len(shown):
            settled = text[: len(text) - unsettled]
            yield settled[len(os.path.commonprefix([shown, settled])) :]
            shown = settled
    if rest := text[len(os.path.commonprefix([shown, text])) :]:
        yield rest
