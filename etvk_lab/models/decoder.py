"""The layers of a Llama decoder, built from the lab's ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..base.sizes import Dim
from ..graph.graph import Graph
from ..graph.nodes import Value


@dataclass(frozen=True)
class Decoder:
    """Adds layers to a graph. Weights go by their Hugging Face names."""

    graph: Graph
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    context: int
    eps: float
    weight: Callable[[str, tuple[int, ...]], Value]
    linear: Callable[[Value, str, int], Value]
    """Applies the named linear layer, which has this many outputs."""
    rotary: Callable[[Value, Value, str], tuple[Value, Value]]

    def norm(self, x: Value, name: str) -> Value:
        weight = self.weight(f"{name}.weight", x.shape[-1:])
        return self.graph.op("et_vk.rms_norm", x, weight, self.eps, name=name)

    def layer(self, x: Value, pos: Value, prefix: str = "") -> Value:
        graph = self.graph
        batch, length, width = x.shape

        def op(kind: str, name: str, *arguments: object) -> Value:
            return graph.op(kind, *arguments, name=prefix + name)

        def projected(name: str, heads: int) -> Value:
            flat = self.linear(normed, f"{prefix}self_attn.{name}_proj", heads * self.head_dim)
            return op("view", f"{name}_view", flat, [batch, length, heads, self.head_dim])

        normed = self.norm(x, f"{prefix}input_layernorm")
        q, k, v = (
            projected("q", self.heads),
            projected("k", self.kv_heads),
            projected("v", self.kv_heads),
        )
        q, k = self.rotary(q, k, f"{prefix}rotary")
        shape = (batch, self.context, self.kv_heads, self.head_dim)
        caches = [graph.state(f"{prefix}{name}_cache", shape, x.dtype) for name in "kv"]
        mixed = op("sdpa_with_kv_cache", "sdpa", q, k, v, *caches, pos)
        mixed = op("view", "sdpa_view", mixed, [batch, length, self.heads * self.head_dim])
        x = op("add", "attention_add", x, self.linear(mixed, f"{prefix}self_attn.o_proj", width))

        normed = self.norm(x, f"{prefix}post_attention_layernorm")
        gate, up = (
            self.linear(normed, f"{prefix}mlp.{name}_proj", self.hidden) for name in ("gate", "up")
        )
        gated = op("mul", "mul", op("silu", "silu", gate), up)
        return op("add", "mlp_add", x, self.linear(gated, f"{prefix}mlp.down_proj", width))


def rotary_angles(context: int, frequencies: torch.Tensor) -> torch.Tensor:
    """[context, D / 2]: the angle by which each position turns each pair."""
    return torch.arange(context).float().outer(frequencies.float())


def llama_block(
    S: int | Dim = Dim("S", max=64),  # noqa: B008
    *,
    dim: int = 128,
    heads: int = 4,
    kv_heads: int = 2,
    hidden: int = 256,
    context: int = 128,
    dtype: torch.dtype = torch.float32,
) -> Graph:
    """One Llama decoder layer with seeded random weights. Its inputs are x [1, S, dim] and pos."""
    graph, generator = Graph(), torch.Generator().manual_seed(0)
    x, pos = graph.input("x", (1, S, dim), dtype), graph.scalar("pos")
    head_dim = dim // heads

    def weight(name: str, shape: tuple[int, ...]) -> Value:
        noise = torch.randn(shape, generator=generator)
        data = noise * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.1 * noise
        return graph.constant(name, data.to(dtype))

    def linear(x: Value, name: str, outputs: int) -> Value:
        short = name.rpartition(".")[2]
        return graph.op("linear", x, weight(f"{short}.weight", (outputs, x.shape[-1])), name=short)

    def rotary(q: Value, k: Value, name: str) -> tuple[Value, Value]:
        angles = rotary_angles(context, 10000 ** -(torch.arange(0, head_dim, 2) / head_dim))
        end = graph.op("add", pos, S, name="end")
        tables = (
            graph.op(
                "slice", graph.constant(f"{label}_table", table.to(dtype)), 0, pos, end, name=label
            )
            for label, table in (("cos", angles.cos()), ("sin", angles.sin()))
        )
        return graph.op("apply_rotary_emb", q, k, *tables, name=name)

    decoder = Decoder(
        graph, heads, kv_heads, head_dim, hidden, context, 1e-5, weight, linear, rotary
    )
    graph.output(decoder.layer(x, pos))
    return graph
