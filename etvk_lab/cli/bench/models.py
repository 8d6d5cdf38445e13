"""The model rows: whole decoders with random weights, timed by the wall clock."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...graph.graph import Graph
from ...measure.profile import median_and_spread
from ...models.llama import llama
from ...ops.four_bit import dequantize_4bit
from ...program import compile
from .timing import (
    KHR_MATRICES,
    NO_MATRICES,
    SAMPLES,
    Measurement,
    Row,
    captured,
    checked_error,
    wall_microseconds,
)

CONFIGS: dict[str, dict[str, Any]] = {
    name: {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
    }
    for name, width, hidden, layers, heads, kv_heads, vocabulary in (
        ("SmolLM2-135M", 576, 1536, 30, 9, 3, 49152),
        ("Llama-3.2-1B", 2048, 8192, 16, 32, 8, 128256),
    )
}
_DEPTH, _CONTEXT, _GROUP_SIZE = 64, 2048, 32


class _InTorch:
    """The same decoder in plain PyTorch: the oracle, and the peer."""

    def __init__(self, graph: Graph, layers: int, peer: str) -> None:
        dtype = torch.float16 if peer == "cuda" else torch.float32
        constants = (value for value in graph.values.values() if value.kind == "constant")
        stored = {value.name: value.data.to(peer) for value in constants}  # type: ignore[union-attr]

        def floats(name: str) -> torch.Tensor:
            if stored[name].dtype != torch.uint8:
                return stored[name].to(dtype)
            scales = name.replace("embed_tokens", "lm_head").replace(".weight", ".scales")
            return dequantize_4bit(stored[name], stored[scales], _GROUP_SIZE).to(dtype)

        self.weights = {name: floats(name) for name in stored if not name.endswith(".scales")}
        self.caches = torch.zeros(layers, 2, *graph.states[0].shape, dtype=dtype, device=peer)

    def __call__(self, tokens: torch.Tensor, pos: int) -> torch.Tensor:
        weights, end = self.weights, pos + tokens.shape[1]
        cos, sin = (weights[name][pos:end, None] for name in ("cos", "sin"))

        def norm(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

        def linear(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.linear(x, weights[f"{name}.weight"])

        def turn(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin

        x = weights["embed_tokens.weight"][tokens]
        for index, (keys, values) in enumerate(self.caches):
            layer = f"layers.{index}"
            normed = norm(x, f"{layer}.input_layernorm")
            q, k, v = (
                linear(normed, f"{layer}.self_attn.{n}_proj").unflatten(2, (-1, _DEPTH))
                for n in "qkv"
            )
            keys[:, pos:end], values[:, pos:end] = turn(k), v
            q, k, v = (part.transpose(1, 2) for part in (turn(q), keys[:, :end], values[:, :end]))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=pos == 0, enable_gqa=True
            )
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
            normed = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        return linear(norm(x[:, -1], "norm"), "embed_tokens")

    def microseconds(self, tokens: torch.Tensor, pos: int, peer: str) -> float:
        """A whole call, as the lab's is: tokens up, and logits back."""
        on_device, results = tokens.to(peer), []
        graph = captured([lambda: results.append(self(on_device, pos))]) if peer == "cuda" else None

        def call() -> torch.Tensor:
            if graph is None:
                return self(tokens, pos)
            on_device.copy_(tokens)
            graph.replay()
            return results[-1].cpu()

        return float(np.median(wall_microseconds(call, SAMPLES[peer])))


@functools.lru_cache(maxsize=1)
def decoder_graph(name: str, layers: int, int4: bool = False, context: int = _CONTEXT) -> Graph:
    config = {**CONFIGS[name], "num_hidden_layers": layers, "max_position_embeddings": context}
    return llama(config, context, weights="int4" if int4 else "fp16", quantize_embeddings=int4)


def _measure(
    name: str, layers: int, length: int, pos: int, int4: bool, options: dict[str, Any], peer: str
) -> Measurement:
    """A call with `length` tokens, after `pos` others."""
    graph = decoder_graph(name, layers, int4, max(_CONTEXT, 1 << pos.bit_length()))
    oracle, generator = _InTorch(graph, layers, peer), torch.Generator().manual_seed(0)
    tokens = torch.randint(CONFIGS[name]["vocab_size"], (1, length), generator=generator)
    # Random keys and values stand for the earlier tokens, which is quicker than a long prompt.
    past = torch.randn(graph.states[0].shape, generator=generator).half()
    oracle.caches[:] = past.to(peer)
    with compile(graph, fallback="error", **options) as program:
        if pos:
            program._executor.write_state(dict.fromkeys(program._executor.graph.states, past))
        error = checked_error(program(tokens, pos), oracle(tokens.to(peer), pos), 2e-2)
        ours = median_and_spread(wall_microseconds(lambda: program(tokens, pos), 4 * SAMPLES[peer]))
    table = oracle.weights["embed_tokens.weight"].numel()
    in_layers = sum(
        weight.numel() for key, weight in oracle.weights.items() if key.startswith("layers")
    )
    bytes_per_weight = 1 / 2 + 2 / _GROUP_SIZE if int4 else 2
    moved = int(bytes_per_weight * (in_layers + table)) + 2 * oracle.caches[:, :, :, :pos].numel()
    flops = 2 * (in_layers * length + table)
    return Measurement(*ours, oracle.microseconds(tokens, pos, peer), error, moved, flops)


def model_rows(small: bool) -> Iterator[Row]:
    def row(name: str, case: str, length: int, pos: int, int4: bool = False, **own: Any) -> Row:
        layers = 1 if small else CONFIGS[name]["num_hidden_layers"]
        measure = functools.partial(_measure, name, layers, length, pos, int4)
        return Row(f"{name}{', 1 layer,' * small} {case}", measure, length, own)

    prompt, far = (16, 4000) if small else (512, 32000)
    for name in CONFIGS:
        yield row(name, "decode", 1, prompt)
        yield row(name, f"prefill {prompt}", prompt, 0)
    name = "Llama-3.2-1B"
    yield row(name, f"prefill {prompt} (KHR matrices)", prompt, 0, **KHR_MATRICES)
    yield row(name, f"prefill {prompt} (no matrices)", prompt, 0, **NO_MATRICES)
    yield row(name, "decode (int4)", 1, prompt, int4=True)
    yield row(name, f"decode (position {far})", 1, far)
