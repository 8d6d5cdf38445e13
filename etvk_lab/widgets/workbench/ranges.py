"""The values that a graph's dims and scalars may take, for a slider to offer."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping

from ...base.sizes import Bounded, evaluate, symbols_in
from ...graph.graph import Graph
from ...graph.scalars import scalar_inputs

_FIRST_LENGTH = 16
_FARTHEST_SCALAR, _FREE_SCALAR = 2**20, 128


def adjustable(graph: Graph) -> dict[str, Bounded]:
    """The symbol of each dim, scalar, and input from which the host reads a position."""
    return {**graph.dims, **scalar_inputs(graph)}


def _validity(graph: Graph) -> Callable[[Mapping[str, int]], bool]:
    """A test of sizes against those of the nodes' conditions that they decide."""
    symbols = adjustable(graph)
    conditions = {
        condition: {symbol.name for symbol in symbols_in(condition)}
        for node in graph.nodes
        for condition, _ in node.conditions
    }

    def is_valid(numbers: Mapping[str, int]) -> bool:
        known = {symbols[name].name: number for name, number in numbers.items()}
        return all(evaluate(c, known) for c, names in conditions.items() if names <= known.keys())

    return is_valid


def size_ranges(graph: Graph, numbers: Mapping[str, int]) -> dict[str, range]:
    """The values worth offering at these `numbers`. A position stops where its cache does."""
    is_valid = _validity(graph)

    def scalar_range(name: str, symbol: Bounded) -> range:
        low = min(max(symbol.min, 0), symbol.max)
        whole = range(low, min(symbol.max, low + _FARTHEST_SCALAR) + 1)
        count = bisect.bisect_left(whole, True, key=lambda n: not is_valid({**numbers, name: n}))
        return whole[: count if 0 < count <= _FARTHEST_SCALAR else _FREE_SCALAR]

    return {
        name: range(s.min, s.max + 1) if name in graph.dims else scalar_range(name, s)
        for name, s in adjustable(graph).items()
    }


def settled_sizes(
    graph: Graph, kept: Mapping[str, int], given: Mapping[str, int]
) -> dict[str, int]:
    """The `given` sizes, and for the others the nearest to those `kept` that the graph allows."""
    examples = (v for v in graph.inputs if not v.is_tensor and v.data is not None)
    first = {value.name: int(value.data) for value in examples}  # type: ignore[arg-type]
    is_valid = _validity(graph)

    def settled(length: int) -> dict[str, int]:
        wanted = {**first, **dict.fromkeys(graph.dims, length), **kept}
        numbers: dict[str, int] = {}
        for _ in range(2):  # a scalar's range depends on the dims
            for name, allowed in size_ranges(graph, numbers).items():
                nearest = min(max(wanted.get(name, 0), allowed[0]), allowed[-1])
                numbers[name] = given.get(name, nearest)
        return numbers

    choices = map(settled, range(_FIRST_LENGTH, 0, -1))
    return next(filter(is_valid, choices), None) or settled(_FIRST_LENGTH)
