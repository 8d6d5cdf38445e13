"""The layers of a decoder of Llama's kind, built from the lab's ops."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from ..base.errors import LabError, check_host_can_hold, host_memory
from ..base.sizes import Dim
from ..graph.graph import Graph
from ..graph.nodes import Value

Rotary = Callable[[Value, Value, str], tuple[Value, Value]]
"""Rotates q and k, in a node of the given name."""
END_TOKENS = "eos_token_id"
"""The name of the constant that lists the tokens at which a decoder's text ends."""
_MAX_CONTEXT = 1 << 24  # angles are computed in float32, which holds no later position exactly


@dataclass(frozen=True)
class Decoder:
    """Adds layers to a graph. Weights go by their Hugging Face names."""

    graph: Graph
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    context: int
    norm: Callable[[Value, str], Value]
    """Applies the named RMS norm."""
    linear: Callable[[Value, str, int], Value]
    """Applies the named linear layer, which has this many outputs."""
    activation: tuple[str, Mapping[str, str]] = ("silu", {})
    """The gate's op, and its keywords."""
    score_scale: float | None = None
    head_norms: bool = False
    """Whether each head of Q and K has a norm."""
    output_norms: bool = False
    """Whether the attention and the MLP have a norm after them, as well as before."""

    def layer(
        self,
        x: Value,
        pos: Value,
        rotary: Rotary | None,
        window: int | None = None,
        prefix: str = "",
    ) -> Value:
        normed = self.norm(x, f"{prefix}input_layernorm")
        update = self._attention(normed, pos, rotary, window, prefix)
        if self.output_norms:
            update = self.norm(update, f"{prefix}post_attention_layernorm")
        x = self.graph.op("add", x, update, name=f"{prefix}attention_add")

        before_mlp = "pre_feedforward" if self.output_norms else "post_attention"
        update = self._mlp(self.norm(x, f"{prefix}{before_mlp}_layernorm"), prefix)
        if self.output_norms:
            update = self.norm(update, f"{prefix}post_feedforward_layernorm")
        return self.graph.op("add", x, update, name=f"{prefix}mlp_add")

    def _attention(
        self, x: Value, pos: Value, rotary: Rotary | None, window: int | None, prefix: str
    ) -> Value:
        graph = self.graph
        batch, length, width = x.shape

        def projected(name: str, heads: int) -> Value:
            flat = self.linear(x, f"{prefix}self_attn.{name}_proj", heads * self.head_dim)
            shape = [batch, length, heads, self.head_dim]
            return graph.op("view", flat, shape, name=f"{prefix}{name}_view")

        q, k, v = (
            projected("q", self.heads),
            projected("k", self.kv_heads),
            projected("v", self.kv_heads),
        )
        if self.head_norms:
            q = self.norm(q, f"{prefix}self_attn.q_norm")
            k = self.norm(k, f"{prefix}self_attn.k_norm")
        if rotary:
            q, k = rotary(q, k, f"{prefix}rotary")
        shape = (batch, self.context, self.kv_heads, self.head_dim)
        caches = [graph.state(f"{prefix}{name}_cache", shape, x.dtype) for name in "kv"]
        settings = {"scale": self.score_scale, "window": window}
        mixed = graph.op(
            "sdpa_with_kv_cache", q, k, v, *caches, pos, name=f"{prefix}sdpa", **settings
        )
        merged = [batch, length, self.heads * self.head_dim]
        mixed = graph.op("view", mixed, merged, name=f"{prefix}sdpa_view")
        return self.linear(mixed, f"{prefix}self_attn.o_proj", width)

    def _mlp(self, x: Value, prefix: str) -> Value:
        gate, up = (
            self.linear(x, f"{prefix}mlp.{name}_proj", self.hidden) for name in ("gate", "up")
        )
        activation, keywords = self.activation
        gate = self.graph.op(activation, gate, name=prefix + activation, **keywords)
        gated = self.graph.op("mul", gate, up, name=f"{prefix}mul")
        return self.linear(gated, f"{prefix}mlp.down_proj", x.shape[-1])


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise LabError(f"{name} must be an int of at least 1; got {count!r}.")


def check_context(context: int, max_prompt: int = 1) -> None:
    _check_counts(context=context, max_prompt=max_prompt)
    if context > _MAX_CONTEXT:
        raise LabError(f"context must be at most {_MAX_CONTEXT:,}; got {context:,}.")


def token_list(tokens: int | Collection[int] | None, what: str) -> list[int]:
    """transformers gives end tokens as None, an int or a list."""
    if tokens is None:
        return []
    found = list(tokens) if isinstance(tokens, Collection) else [tokens]
    if not all(isinstance(token, numbers.Integral) for token in found):
        raise LabError(f"{what} must be an int or a list of ints; got {tokens!r}.")
    return list(map(int, found))


def declare_end_tokens(graph: Graph, tokens: int | Collection[int] | None) -> None:
    """No node reads the constant. It is there for `generate`, and is saved with the graph."""
    if found := token_list(tokens, "eos_token_id"):
        graph.constant(END_TOKENS, torch.tensor(found))


def rotary_angles(context: int, frequencies: torch.Tensor) -> torch.Tensor:
    """[context, D / 2]: the angle by which each position turns each pair."""
    check_host_can_hold((context, len(frequencies)), torch.float32.itemsize)
    return torch.arange(context).float().outer(frequencies.float())


@host_memory("Choose a smaller dim, hidden or context.")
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
    check_context(context)
    _check_counts(dim=dim, heads=heads, kv_heads=kv_heads, hidden=hidden)
    graph, generator = Graph(), torch.Generator().manual_seed(0)
    x, pos = graph.input("x", (1, S, dim), dtype), graph.scalar("pos")
    head_dim = dim // heads

    def weight(name: str, shape: tuple[int, ...]) -> Value:
        check_host_can_hold(shape, torch.float32.itemsize)
        noise = torch.randn(shape, generator=generator)
        data = noise * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.1 * noise
        return graph.constant(name, data.to(dtype))

    def norm(x: Value, name: str) -> Value:
        return graph.op("et_vk.rms_norm", x, weight(f"{name}.weight", (dim,)), 1e-5, name=name)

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

    decoder = Decoder(graph, heads, kv_heads, head_dim, hidden, context, norm, linear)
    graph.output(decoder.layer(x, pos, rotary))
    return graph
