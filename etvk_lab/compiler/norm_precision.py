"""Finds the norms that a graph spells in plain ops, so that their terms can stay in fp32.

    x -> square -> sum -> sqrt -> clamp(eps) -> expand -> x / that
         |------------- kept in fp32 --------------|

A half overflows at the square of 256, loses the square of 1e-4, and takes an eps of 1e-12 for 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from ..graph.nodes import Node, Value

_REDUCTIONS = {"sum", "mean", "amax", "amin", "var", "var_mean", "std"}
_POOLS = {"avg_pool1d", "avg_pool2d", "avg_pool3d"}
_PRODUCTS = {"mm", "bmm", "matmul"}
_PADS = {"pad", "constant_pad_nd"}


def norm_terms(nodes: Iterable[Node]) -> set[Value]:
    """The squares and totals that lead to a root, and the totals that scale another tensor."""
    # Each square, total, or elementwise function of those, with those that it follows from.
    terms: dict[Value, list[Value]] = {}
    totals: set[Value] = set()
    viewed: dict[Value, Value] = {}
    needed: list[Value] = []
    for node in _unfused(nodes):
        name, operands = node.op.short_name, _operands(node)
        if not operands or not node.outputs:
            continue
        result, known = node.outputs[0], [value for value in operands if value in terms]
        sources = [viewed.get(value, value) for value in operands]
        with_itself = len(sources) == 2 and sources[0] is sources[1]
        exponent = _exponent(node)
        if abs(exponent) < 1:
            needed += known
        elif name in ("mul", "div"):
            needed += totals.intersection(known)
        if node.op.view:
            viewed[result] = sources[0]

        if name in _REDUCTIONS or name in _POOLS or (name in _PRODUCTS and with_itself):
            terms[result] = known
            totals.add(result)
        elif known == operands and (node.op.formula or node.op.view or name in _PADS):
            constants = [value for value in node.inputs if value.kind == "constant"]  # such as eps
            terms[result] = known + constants
            if totals.intersection(known):
                totals.add(result)
            elif exponent > 1 or (name == "mul" and with_itself):
                terms[result] = []  # the norm starts here
        elif exponent > 1 or (name == "mul" and len(operands) == 2):
            terms[result] = []

    found: set[Value] = set()
    while needed:
        value = needed.pop()
        if value not in found:
            found.add(value)
            needed += terms.get(value, [])
    return {value for value in found if value.dtype == torch.float32}


def _unfused(nodes: Iterable[Node]) -> Iterator[Node]:
    """The plain nodes. An op that has no kernel is seen as the ops that it decomposed to."""
    for node in nodes:
        if node.parts and all(part.op.lower for part in node.parts):
            yield from _unfused(node.parts)
        else:
            yield node


def _operands(node: Node) -> list[Value]:
    """The floats that vary from call to call. A view takes only a shape from a second tensor."""
    inputs = node.inputs[:1] if node.op.view else node.inputs
    return [v for v in inputs if v.dtype.is_floating_point and v.kind != "constant"]


def _exponent(node: Node) -> float:
    """The power to which the node raises its input; 1 for any other kind of node."""
    exponent = node.arguments.get("exponent")
    if isinstance(exponent, Value) and exponent.kind == "constant" and exponent.shape == ():
        exponent = float(exponent.data)  # type: ignore[arg-type]
    if node.op.short_name == "pow" and isinstance(exponent, int | float):
        return exponent
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.op.short_name, 1)
