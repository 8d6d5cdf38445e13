"""Rules that find a fused op in the plain ops that a model writes it with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...base import sizes
from ...base.sizes import Size
from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from ...ops.registry import REGISTRY, Op
from ...ops.rms_norm import ATEN_RMS_NORM, RMS_NORM
from ...ops.views import PERMUTE, VIEW
from ..patterns import Pattern, Term, outline, replace_match, terms
from ..rewriter import Rewriter

_ROTARY, _ROTARY_HF = (
    REGISTRY[f"et_vk.{name}.default"] for name in ("apply_rotary_emb", "apply_rotary_emb_hf")
)
_SWAPPED = [0, 2, 1, 3]  # between [B, S, H, D] and [B, H, S, D]
_EPSILON = 1e-5


def _argument(name: str, *shape: int) -> Term:
    return Term.of(Value(name, shape, torch.float32, "input"))


def _shaped(graph: Graph, value: Value, shape: Sequence[Size]) -> Value:
    return value if value.shape == tuple(shape) else graph.op(VIEW, value, list(shape))


def _first(graph: Rewriter, patterns: Sequence[Pattern], node: Node) -> Node | None:
    if node.op in (RMS_NORM, ATEN_RMS_NORM, _ROTARY, _ROTARY_HF):
        return None
    return next(filter(None, (replace_match(graph, pattern, node) for pattern in patterns)), None)


def _build_norm(graph: Graph, x: Value, eps: float, weight: Value | None = None) -> Any:
    if not x.shape or (weight and sizes.product(weight.shape) != x.shape[-1]):
        return None
    return graph.op(RMS_NORM, x, weight and _shaped(graph, weight, x.shape[-1:]), eps)


_NORMS = [
    Pattern(
        [outline(terms.rms_norm(_argument("x", 3, 8), weight, _EPSILON))],
        _build_norm,
        scalars={"eps": _EPSILON},
    )
    for weight in (_argument("weight", 8), None)
]


def decomposed_rms_norm(graph: Rewriter, node: Node) -> Node | None:
    """x * rsqrt(mean(x²) + eps), with any weight and fp32 casts, becomes rms_norm."""
    return _first(graph, _NORMS, node)


def _heads(x: Value, heads_first: bool) -> tuple[Size, ...] | None:
    """The [B, S, H, D] of a tensor, whose D may be split into pairs already."""
    shape = (*x.shape[:3], 2 * x.shape[3]) if x.shape[4:] == (2,) else x.shape
    if len(shape) != 4:
        return None
    return tuple(shape[axis] for axis in _SWAPPED) if heads_first else shape


def _rope(op: Op, rotate: Callable[..., Term], width: int) -> Pattern:
    def build(
        graph: Graph, q: Value, k: Value, cos: Value, sin: Value, swap_in: bool, swap_out: bool
    ) -> Any:
        q_shape, k_shape = _heads(q, swap_in), _heads(k, swap_in)
        if not q_shape or not k_shape or q_shape[:2] != k_shape[:2] or not cos.shape:
            return None
        batch, length = q_shape[:2]
        fitting = (
            shape
            for shape in ((length, cos.shape[-1]), (batch, length, cos.shape[-1]))
            if sizes.product(shape) == sizes.product(cos.shape) == sizes.product(sin.shape)
        )
        if (table := next(fitting, None)) is None:
            return None
        pair = [_shaped(graph, x, _heads(x, False) or ()) for x in (q, k)]
        pair = [graph.op(PERMUTE, x, _SWAPPED) if swap_in else x for x in pair]
        rotated = graph.op(op, *pair, _shaped(graph, cos, table), _shaped(graph, sin, table))
        return [graph.op(PERMUTE, x, _SWAPPED) if swap_out else x for x in rotated]

    tables = [_argument(name, 3, width) for name in ("cos", "sin")]
    outputs = [outline(rotate(_argument(name, 1, 3, 2, 8), *tables)) for name in ("q", "k")]
    return Pattern(outputs, build, choices=dict.fromkeys(("swap_in", "swap_out"), (False, True)))


_META = [_rope(_ROTARY, terms.rotate_neighbours, 4)]
_HUGGING_FACE = [_rope(_ROTARY_HF, terms.rotate_halves, width) for width in (4, 8)]


def decomposed_rope(graph: Rewriter, node: Node) -> Node | None:
    """Meta's rotation of neighbouring pairs in Q and K becomes apply_rotary_emb."""
    return _first(graph, _META, node)


def decomposed_rope_hf(graph: Rewriter, node: Node) -> Node | None:
    """Hugging Face's x * cos + rotate_half(x) * sin in Q and K becomes apply_rotary_emb_hf."""
    return _first(graph, _HUGGING_FACE, node)
