"""Graphs to start from."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..base.sizes import Dim
from ..graph.graph import Graph
from .decoder import llama_block, rotary_angles

_S = Dim("S", max=64)


def _weight(rows: int, columns: int, seed: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) / columns**0.5


def _linear() -> Graph:
    graph = Graph()
    x = graph.input("x", (1, _S, 256))
    graph.output(graph.op("linear", x, graph.constant("weight", _weight(256, 256, 0))))
    return graph


def _feed_forward() -> Graph:
    graph = Graph()
    x = graph.input("x", (1, _S, 128))
    gate, up = (
        graph.op("linear", x, graph.constant(f"{name}.weight", _weight(256, 128, seed)), name=name)
        for seed, name in enumerate(("gate", "up"))
    )
    gated = graph.op("mul", graph.op("silu", gate), up)
    down = graph.constant("down.weight", _weight(128, 256, 2))
    graph.output(graph.op("linear", gated, down, name="down"))
    return graph


def _attention() -> Graph:
    graph = Graph()
    q, k, v = (
        graph.input(name, (1, _S, heads, 64)) for name, heads in zip("qkv", (8, 2, 2), strict=True)
    )
    pos = graph.scalar("pos")
    angles = rotary_angles(128, 10000 ** -(torch.arange(32) / 32)).repeat(1, 2)
    cos, sin = graph.constant("cos", angles.cos()), graph.constant("sin", angles.sin())
    q, k = graph.op("apply_rotary_emb_hf", q, k, cos, sin, pos, name="rotary")
    caches = [graph.state(f"{name}_cache", (1, 128, 2, 64)) for name in "kv"]
    graph.output(graph.op("sdpa_with_kv_cache", q, k, v, *caches, pos, name="attention"))
    return graph


def _residual_stack() -> Graph:
    graph = Graph()
    x = graph.input("x", (1, _S, 64))
    for layer in range(12):
        weight = graph.constant(f"layer{layer}.weight", _weight(64, 64, layer))
        normed = graph.op("et_vk.rms_norm", x, name=f"layer{layer}.norm")
        mixed = graph.op("linear", normed, weight, name=f"layer{layer}.linear")
        x = graph.op(
            "add", x, graph.op("silu", mixed, name=f"layer{layer}.silu"), name=f"layer{layer}.add"
        )
    graph.output(x)
    return graph


PRESETS: dict[str, Callable[[], Graph]] = {
    "Llama block": llama_block,
    "RoPE and attention": _attention,
    "SwiGLU feed-forward": _feed_forward,
    "One linear layer": _linear,
    "Twelve residual layers": _residual_stack,
    "Empty graph": Graph,
}
