"""The values that a graph's dims and scalars may take, for a slider to offer."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any

from ..sizes import evaluate, symbols_in
from .graph import Graph

_FIRST_LENGTH = 16
_FARTHEST_SCALAR, _FREE_SCALAR = 2**20, 128


def size_ranges(graph: Graph, numbers: Mapping[str, int]) -> dict[str, range]:
    """The values worth offering for each dim and scalar. A position stops where its cache does."""
    ranges = {name: range(dim.min, dim.max + 1) for name, dim in graph.dims.items()}
    conditions = {condition for node in graph.nodes for condition, _ in node.conditions}
    for scalar in (value.size for value in graph.inputs if value.size is not None):
        low = min(max(scalar.min, 0), scalar.max)
        whole = range(low, min(scalar.max, low + _FARTHEST_SCALAR) + 1)
        known = {*numbers, scalar.name}
        own = [c for c in conditions if scalar in symbols_in(c)]
        own = [c for c in own if all(symbol.name in known for symbol in symbols_in(c))]

        def fails(number: int, name: str = scalar.name, own: list[Any] = own) -> bool:
            return not all(evaluate(condition, {**numbers, name: number}) for condition in own)

        count = bisect.bisect_left(whole, True, key=fails)
        ranges[scalar.name] = whole[: count if 0 < count <= _FARTHEST_SCALAR else _FREE_SCALAR]
    return ranges


def settled_sizes(
    graph: Graph, kept: Mapping[str, int], given: Mapping[str, int]
) -> dict[str, int]:
    """The `given` sizes, and for the others the nearest to those `kept` that the graph allows."""
    numbers = dict(given)
    for _ in range(2):  # a scalar's range depends on the dims
        for name, allowed in size_ranges(graph, numbers).items():
            wanted = kept.get(name, _FIRST_LENGTH * (name in graph.dims))
            numbers[name] = given.get(name, min(max(wanted, allowed[0]), allowed[-1]))
    return numbers
