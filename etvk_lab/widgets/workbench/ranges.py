"""The values that a graph's dims and scalars may take, for a slider to offer."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping

from ...base.errors import LabError
from ...base.sizes import Bounded, evaluate, symbols_in
from ...graph.graph import Graph
from ...graph.scalars import scalar_inputs

_FIRST_LENGTH = 16
_FARTHEST_SCALAR, _FREE_SCALAR = 2**20, 128


def adjustable(graph: Graph) -> dict[str, Bounded]:
    """The symbol of each dim, scalar, and input from which the host reads a position."""
    return {**graph.dims, **scalar_inputs(graph)}


def unmet_condition(graph: Graph) -> Callable[[Mapping[str, int]], str]:
    """A function that says which of the nodes' conditions some sizes break, if any."""
    symbols = adjustable(graph)
    conditions = {
        condition: ({symbol.name for symbol in symbols_in(condition)}, f"{node.name}: {message}")
        for node in reversed(graph.nodes)
        for condition, message in node.conditions
    }

    def unmet(numbers: Mapping[str, int]) -> str:
        known = {symbols[name].name: number for name, number in numbers.items()}
        for condition, (names, message) in conditions.items():
            if names <= known.keys() and not evaluate(condition, known):
                return message
        return ""

    return unmet


def size_ranges(graph: Graph, numbers: Mapping[str, int]) -> dict[str, range]:
    """The values worth offering at these `numbers`. A position stops where its cache does."""
    unmet = unmet_condition(graph)

    def scalar_range(name: str, symbol: Bounded) -> range:
        low = min(max(symbol.min, 0), symbol.max)
        whole = range(low, min(symbol.max, low + _FARTHEST_SCALAR) + 1)
        count = bisect.bisect_left(whole, True, key=lambda n: bool(unmet({**numbers, name: n})))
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
    unmet, symbols = unmet_condition(graph), adjustable(graph)
    asked = {**kept, **given}
    if all(name in asked and s.min <= asked[name] <= s.max for name, s in symbols.items()):
        unchanged = {name: asked[name] for name in symbols}
        if not unmet(unchanged):
            return unchanged

    def settled(length: int) -> dict[str, int]:
        wanted = {**first, **dict.fromkeys(graph.dims, length), **kept}
        numbers: dict[str, int] = {}
        for _ in range(2):  # a scalar's range depends on the dims
            for name, allowed in size_ranges(graph, numbers).items():
                nearest = min(max(wanted.get(name, 0), allowed[0]), allowed[-1])
                numbers[name] = given.get(name, nearest)
        return numbers

    choices = map(settled, range(_FIRST_LENGTH, 0, -1))
    return next((numbers for numbers in choices if not unmet(numbers)), None) or settled(
        _FIRST_LENGTH
    )


def checked_sizes(
    graph: Graph, kept: Mapping[str, int], given: Mapping[str, int]
) -> dict[str, int]:
    """`settled_sizes`, or a refusal if the graph cannot run at those `given`."""
    symbols = adjustable(graph)
    for name, number in given.items():
        low, high = symbols[name].min, symbols[name].max
        if type(number) is not int or not low <= number <= high:
            raise LabError(f"{name} must be an int from {low} to {high}; got {number!r}.")
    sizes = settled_sizes(graph, kept, given)
    if given and (reason := unmet_condition(graph)(sizes)):
        shown = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        raise LabError(f"The graph cannot run at {shown}. {reason}.")
    return sizes
