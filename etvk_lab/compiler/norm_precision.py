"""Finds the norms that a graph spells in plain ops, so that their terms can stay in fp32.

    x -> square -> sum -> sqrt -> clamp(eps) -> expand -> x / that
         |------------- kept in fp32 --------------|

A half overflows at the square of 256, loses the square of 1e-4, and takes an eps of 1e-12 for 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from ..graph.nodes import Node, Value

_REDUCTIONS = {"sum", "cumsum", "mean", "amax", "amin", "var", "var_mean", "std"}
_PRODUCTS = {"mm", "bmm", "matmul"}
_REARRANGEMENTS = {"pad", "constant_pad_nd", "diagonal", "cat", "stack"}


def norm_terms(nodes: Iterable[Node]) -> set[Value]:
    """The squares and totals that lead to a root, and the totals that scale another tensor."""
    terms = _Terms()
    for node in _unfused(nodes):
        if node.outputs and (operands := _operands(node)):
            terms.add(node, operands)
    found: set[Value] = set()
    pending = list(terms.needed)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += terms.sources.get(value, [])
    return {value for value in found if value.dtype == torch.float32}


class _Terms:
    """The values that could be part of a norm: products, totals, and functions of those alone."""

    def __init__(self) -> None:
        self.sources: dict[Value, list[Value]] = {}
        """For each term, the terms and constants that it follows from."""
        self.totals: set[Value] = set()
        self.needed: set[Value] = set()
        """The terms at which a norm ends."""
        self._viewed: dict[Value, Value] = {}

    def add(self, node: Node, operands: list[Value]) -> None:
        name, result, exponent = node.op.short_name, node.outputs[0], _exponent(node)
        known = [value for value in operands if value in self.sources]
        totals = self.totals.intersection(known)
        only_totals = totals == set(operands)
        first, *others = (self._viewed.get(value, value) for value in operands)
        with_itself = others == [first]
        if node.op.view:
            self._viewed[result] = first

        if abs(exponent) < 1:
            self.needed.update(known)
        elif name in ("mul", "div"):
            self.needed.update(totals)

        sums_squares = name in _PRODUCTS and (with_itself or only_totals)
        elementwise = known == operands and (node.op.formula or node.op.view)
        if name in _REDUCTIONS or "avg_pool" in name or sums_squares:
            self.sources[result] = known
            self.totals.add(result)
        elif not totals and (abs(exponent) > 1 or (name == "mul" and with_itself)):
            self.sources[result] = []  # a norm starts here, whatever came before
        elif name in ("mul", "div") and others and not only_totals:
            if name == "mul":
                self.sources[result] = [value for value in known if value not in totals]
        elif elementwise or (known and name in _REARRANGEMENTS):
            constants = [value for value in node.inputs if value.kind == "constant"]  # such as eps
            self.sources[result] = known + constants
            if totals:
                self.totals.add(result)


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
