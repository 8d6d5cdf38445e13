"""The rule that takes torchao's 4-bit linears to the 4-bit kernels.

torchao writes `linear(x, dequantize(w))`, and for 8da4w `x` is `dequantize(quantize(x))` too.
"""

from __future__ import annotations

import torch

from ...graph.constant_folding import four_bit_weights
from ...graph.nodes import Node, Value
from ...ops.linear import LINEAR, LINEAR_Q4
from ...ops.quantization import (
    BYTE_LIMITS,
    DEQUANTIZE_BLOCKS,
    QUANTIZE_BLOCKS,
    Affine,
    row_block,
)
from ...ops.quantized_activations import DYNAMIC_LINEAR
from ..rewriter import Rewriter


def four_bit_linears(graph: Rewriter, node: Node) -> bool:
    """A linear of dequantized 4-bit weights reads them packed, two to a byte."""
    weights = four_bit_weights(node)
    if weights is None:
        return False
    (result,) = node.outputs
    linears = [user for user in graph.users[result] if _multiplies_by(graph, user, result)]
    if not linears:
        return False
    packed, scales = _packed(node.name, weights)
    vanishes = graph.only_feeds(result, linears)
    for linear in linears:
        x, _, bias = linear.arguments.values()
        parts = [node, linear] if vanishes and linear is linears[0] else [linear]
        rest = [scales, weights.block[1], bias]
        if found := _rounded_rows(graph, x, linear):
            rounding, call = found
            # No kernel here reads the op's `weight_sums`, so the scales stand in for them.
            arguments = [call.x, call.scale, call.zero, packed, scales, *rest]
            graph.fuse([*rounding, *parts], DYNAMIC_LINEAR, arguments, linear.outputs)
        else:
            graph.fuse(parts, LINEAR_Q4, [x, packed, *rest], linear.outputs)
    return True


def _multiplies_by(graph: Rewriter, node: Node, weight: Value) -> bool:
    if node.op is not LINEAR or not graph.supported(node) or not graph.can_move(node):
        return False
    return node.inputs[1] is weight and node.inputs.count(weight) == 1


def _packed(name: str, weights: Affine) -> tuple[Value, Value]:
    """The constants as ET-VK holds them: bytes [N, K / 2], and scales [K / group, N]."""
    levels = (weights.x.data + 8).to(torch.uint8)
    packed = levels[:, 0::2] | levels[:, 1::2] << 4
    scales = weights.scale.data.reshape(len(levels), -1).T.contiguous()
    return (
        Value(f"{name}.packed", tuple(packed.shape), packed.dtype, "constant", data=packed),
        Value(f"{name}.scales", tuple(scales.shape), scales.dtype, "constant", data=scales),
    )


def _rounded_rows(graph: Rewriter, x: Value, linear: Node) -> tuple[list[Node], Affine] | None:
    """The quantize and dequantize that round `x` row by row, and the first one's arguments."""
    back = graph.absorbable(x, linear)
    if back is None or back.op is not DEQUANTIZE_BLOCKS:
        return None
    there = graph.absorbable(back.inputs[0], back)
    if there is None or there.op is not QUANTIZE_BLOCKS:
        return None
    (call,), (inverse,) = (node.op.gather(node.arguments) for node in (there, back))
    by_rows = list(call.block) == list(inverse.block) == list(row_block(x))
    undoes = (call.scale, call.zero, call.x.dtype) == (inverse.scale, inverse.zero, x.dtype)
    is_byte = call.limits == BYTE_LIMITS and call.zero is not None
    return ([there, back], call) if by_rows and undoes and is_byte else None
