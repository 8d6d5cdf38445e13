"""Tries a graph against its model at the sizes that export did not reason about, such as 1."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...base import sizes
from ...base.errors import LabError
from ...graph.graph import Graph
from ...graph.origin import KnownCall
from ...ops.scalars import as_integer
from .guards import Assumptions, require
from .rehearsal import Rehearsal

Compare = Callable[[Graph, Sequence[KnownCall]], str]
"""Says how a graph differs from calls of its model, if it does."""
Point = dict[str, int]
"""A value for each dim and scalar."""

_SEARCHED = 4096  # values of a size, for one that breaks an assumption


class Probes:
    def __init__(
        self, graph: Graph, rehearsal: Rehearsal, compare: Compare, assumed: Assumptions
    ) -> None:
        self._graph, self._rehearsal, self._compare = graph, rehearsal, compare
        self._example, self._doubtful = assumed.examples, assumed.doubtful or []
        self._tested = assumed.tested
        self._symbols = [graph.symbols[name] for name in self._example]

    def difference_over_calls(self) -> str:
        """Shows what a model keeps of its first call, such as a length, that the graph does not."""
        example = self._example
        others = [point for step in (-1, 1) if (point := self._moved(example, step)) != example]
        for other in others or [example]:
            with contextlib.suppress(LabError):
                if fault := self._difference([(other, 1), (other, 0), (example, -1), (example, 0)]):
                    return fault
        return ""

    def refuse_other_sizes(self) -> None:
        """For each way to break the assumptions, show that the graph holds, or have it refuse."""
        tried = {self._holding(point): point for point in self._points()}
        for holding, point in tried.items():
            pairs = list(zip(self._doubtful, holding, strict=True))
            if not all(holding) and (fault := self._fault(point)):
                broken = " and ".join(str(each) for each, holds in pairs if not holds)
                elsewhere = sum(as_integer(~each if holds else each) for each, holds in pairs)
                message = (
                    f"tracing assumed {broken}, and without that {fault}. "
                    "Trace a second graph, with static shapes, for these sizes"
                )
                require(self._graph, "assumption", elsewhere, message)
        for index, each in enumerate(self._doubtful):
            if all(holding[index] for holding in tried):  # it was never tried
                require(self._graph, "assumption", each)

    def _holding(self, point: Point) -> tuple[bool, ...]:
        return tuple(bool(sizes.evaluate(each, point)) for each in self._doubtful)

    def _points(self) -> Iterator[Point]:
        """The example with one size, two, or all of them at a value that breaks an assumption."""
        special: dict[str, set[int]] = {}
        for each, symbol in itertools.product(self._doubtful, self._symbols):
            if symbol in each.free_symbols:
                values = range(max(symbol.min, 0), symbol.max + 1)[:_SEARCHED]
                points = (self._example | {symbol.name: value} for value in values)
                if point := next((p for p in points if not sizes.evaluate(each, p)), None):
                    special.setdefault(symbol.name, set()).add(point[symbol.name])
        for count in sorted({1, 2, len(special)}):
            for names in itertools.combinations(special, count):
                choices = (sorted(special[name])[: 1 if count > 2 else None] for name in names)
                for chosen in itertools.product(*choices):
                    yield self._example | dict(zip(names, chosen, strict=True))

    def _moved(self, point: Point, step: int) -> Point:
        """With each size moved by `step`, as far as the graph and the assumptions allow."""
        for symbol in self._symbols:
            value = min(max(point[symbol.name] + step, symbol.min), symbol.max)
            moved = point | {symbol.name: value}
            if self._holding(moved) == self._holding(point) and self._accepts(moved):
                point = moved
        return point

    def _accepts(self, point: Point) -> bool:
        conditions = (each for node in self._graph.nodes for each, _ in node.conditions)
        known = (each for each in conditions if sizes.symbols_in(each) <= set(self._symbols))
        return all(sizes.evaluate(each, point) for each in known)

    def _fault(self, point: Point) -> str:
        if not self._accepts(point):
            return "the graph was not shown to hold"
        # A branch may also test the other sizes, as in `if S == 1 and pos > 0`.
        branched = any(not sizes.evaluate(each, point) for each in self._tested)
        far = self._moved(point, sizes.INT_MAX if branched else -1)
        calls = [(point, 0), (self._moved(point, 1), 1), (point, -1), (far, 2)]
        if not self._rehearsal.changes_nothing:
            calls.insert(1, (self._example, 0))
        with contextlib.suppress(LabError):
            fault = self._difference(calls)
            # If the example's sizes fare no better, the made-up inputs are to blame.
            if not fault or not self._difference([(self._example, kind) for _, kind in calls]):
                return fault
        try:
            return self._difference(calls[:1])
        except LabError as error:
            return str(error).rstrip(".")

    def _difference(self, calls: Sequence[tuple[Point, int]]) -> str:
        """Over consecutive calls from the start, without those on which the model raises."""
        known: list[KnownCall] = []
        self._rehearsal.start.restore()
        try:
            for call in calls:
                known.append(self._rehearsal.call(self._inputs(*call)))
        except Exception as error:  # the user's code may raise anything
            if len(calls) == 1:
                raise LabError(f"the model raises {type(error).__name__}") from None
            return self._difference([*calls[: len(known)], *calls[len(known) + 1 :]])
        return self._compare(self._graph, known)

    def _inputs(self, point: Point, kind: int) -> list[Any]:
        """The example's elements, or made-up ones: `kind` 1 and -1 are opposites, 2 is large."""
        generator, inputs = torch.Generator().manual_seed(abs(kind)), []
        for value, example in zip(self._graph.inputs, self._rehearsal.inputs, strict=True):
            if not value.is_tensor:
                inputs.append(point.get(value.name, example))
                continue
            x: Any = example
            for axis, length in enumerate(sizes.evaluate_shape(value.shape, point)):
                if length != x.shape[axis]:
                    x = x.index_select(axis, torch.arange(length) % x.shape[axis])
            if kind and x.is_floating_point():
                scale = 1000 if kind == 2 and x.element_size() > 2 else kind
                x = (torch.randn(x.shape, generator=generator) * scale).to(x.dtype)
            elif kind:  # valid as indices, and as masks
                x = torch.full_like(x, kind > 0)
            inputs.append(x)
        return inputs
