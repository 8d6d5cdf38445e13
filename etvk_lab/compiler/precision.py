"""Which tensors keep fp32 under `precision="fp16"`."""

from __future__ import annotations

import math

import torch

from ..base import dtypes
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from .norm_precision import norm_terms
from .rules.static_int8 import int8_product_in

_LARGEST_EXACT_INTEGER = 2048


def beyond_half(original: Graph, rewritten: Graph) -> frozenset[Value]:
    """The values kept in fp32: constants that fp16 would overflow or round, their
    elementwise results, and the terms of norms.

    Models mask with numbers such as -1e9 because, unlike -inf, those survive a product with zero
    and a row that is all masked. The first op that is more than elementwise ends the exception.
    """
    values = {**original.values, **rewritten.values}.values()
    wide = {value for value in values if value.kind == "constant" and _needs_fp32(value.data)}
    # An input that is written goes back to the caller, with its other elements as they were.
    wide.update(value for value in original.written if value.kind == "input")
    # Rounding the scales and bias of an int8 product would move many of its results by a level.
    for product in filter(None, map(int8_product_in, rewritten.nodes)):
        wide.update(v for v in product.inputs if (v.kind, v.dtype) == ("constant", torch.float32))
    for node in rewritten.nodes:
        if "fp16" not in node.op.features.precisions:
            wide.update(v for v in (*node.inputs, *node.outputs) if v.dtype == torch.float32)
    # Rules add views, whose results the original lacks.
    for node in (*original.nodes, *(node for node in rewritten.nodes if not node.parts)):
        carries = node.op.features.input_dtypes == dtypes.ALL
        if carries and (_makes_mask(node) or not wide.isdisjoint(node.inputs)):
            wide.update(value for value in node.outputs if value.dtype == torch.float32)
    return frozenset(wide | norm_terms(rewritten.nodes))


def _makes_mask(node: Node) -> bool:
    """A positive factor below 1e9 is more likely a true overflow, which fp16 should show."""
    numbers = (
        a for a in node.arguments.values() if isinstance(a, int | float) and math.isfinite(a)
    )
    huge = any(n < -dtypes.HALF_MAX or (isinstance(n, float) and n >= 1e9) for n in numbers)
    return huge or node.op.short_name == "nan_to_num"  # whose defaults are float32's extremes


def _needs_fp32(data: torch.Tensor | None) -> bool:
    if data is None or data.dtype != torch.float32 or not data.numel():
        return False
    low, high = torch.aminmax(data)
    if max(-low, high) <= _LARGEST_EXACT_INTEGER:
        return False
    if (data.isfinite() & (data.abs() > dtypes.HALF_MAX)).any():
        return True
    are_positions = torch.equal(data, data.round())
    return are_positions and not torch.equal(data, data.half().float())
