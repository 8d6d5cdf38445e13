"""Finds which dims of a method's inputs are dynamic, and which of those are one and the same.

A file marks whole tensors as dynamic, and gives only upper bounds. So every axis of such an input
starts as a Dim of its own. Whenever an op shows that a Dim is fixed, or equals another, the guess
is revised and the graph is built again. Revisions come at the first few ops, so they cost little.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import sympy

from ...base import sizes
from ...base.sizes import Condition, Dim, Shape, Size
from .files import Body, Stored

Revision = Mapping[Size, Size]
_MAX_TRIALS = 200
_MAX_SIZES = 1 << 14


class Revised(Exception):
    """The graph must be built again with the inputs' new shapes."""


def _has_bounds(shape: Shape, stored: Stored) -> bool:
    varies = any(low < high for low, high in map(sizes.bounds, shape))
    return tuple(map(sizes.largest, shape)) == stored.shape and (stored.dynamic or not varies)


class DynamicDims:
    def __init__(self, body: Body, labelled: Mapping[str, Shape]) -> None:
        """`labelled` has the inputs by name, if the lab wrote the file. Then nothing is guessed."""
        inputs = {index: body.values[index] for index in body.inputs}
        self.dims: list[Dim] = []
        self.shapes: dict[int, Shape] = {
            index: tuple(
                Dim(f"{index}_{axis}", size) if stored.dynamic and size > 1 else size
                for axis, size in enumerate(stored.shape)
            )
            for index, stored in inputs.items()
            if isinstance(stored, Stored)
        }
        self.names = [f"input_{place}" for place in range(len(body.inputs))]
        self._guessed = True
        if len(labelled) == len(self.shapes) == len(body.inputs):
            self.names = list(labelled)
            shapes = dict(zip(body.inputs, labelled.values(), strict=True))
            if all(_has_bounds(shapes[index], stored) for index, stored in inputs.items()):
                self.shapes, self._guessed = shapes, False
        self._rename()

    def fix(self) -> None:
        """Take every input at its largest shape."""
        self._substitute({dim: dim.max for dim in self.dims})
        self.dims = []

    def _substitute(self, revision: Revision) -> None:
        self.shapes = {
            index: tuple(sizes.substitute(size, revision) for size in shape)
            for index, shape in self.shapes.items()
        }

    def _rename(self) -> None:
        if not self._guessed:
            used = sizes.symbols_in(*itertools.chain(*self.shapes.values()))
            self.dims = sorted(used, key=str)  # type: ignore[arg-type]
            return
        places: dict[Dim, tuple[int, int]] = {}
        for shape in self.shapes.values():
            for axis, size in enumerate(shape):
                if isinstance(size, Dim):
                    places.setdefault(size, (len(shape), axis))
        usual = {(4, 2): "H", (4, 3): "W"} | {(rank, 0): "B" for rank in range(2, 9)}
        spare = itertools.chain("STUV", (f"S{number}" for number in itertools.count(5)))
        named = {}
        for dim, place in places.items():
            name = usual.pop(place, None) if len(places) > 1 else None
            while name is None or name in named or name in self.names:
                name = next(spare)
            named[name] = dim
        self.dims = [Dim(name, dim.max) for name, dim in named.items()]
        self._substitute(dict(zip(named.values(), self.dims, strict=True)))

    def _revise(self, revision: Revision) -> None:
        self._substitute(revision)
        self._rename()
        raise Revised

    def _among(self, numbers: Iterable[Size]) -> list[Dim]:
        used = sizes.symbols_in(*numbers)
        return [dim for dim in self.dims if dim in used]

    def learn(self, condition: Condition) -> None:
        """Take in an equality that holds at every call that the file allows."""
        if not isinstance(condition, sympy.Eq):
            return
        dims = self._among([condition])
        if len(dims) < len(condition.free_symbols):
            return
        largest = {dim.name: dim.max for dim in dims}

        def survives(*together: Dim) -> bool:
            top = together[0].max
            trials = (largest | {dim.name: n for dim in together} for n in (top - 1, top // 2, 1))
            return all(sizes.evaluate(condition, trial) for trial in trials)

        if not sizes.evaluate(condition, largest):
            return
        tied = [dim for dim in dims if not survives(dim)]
        for first, second in itertools.combinations(tied, 2):
            if first.max == second.max and survives(first, second):
                self._revise({second: first})
        # A length that must equal one that cannot vary is fixed. (A remainder of 0 is no length.)
        one_sided = any(side.free_symbols.isdisjoint(tied) for side in condition.args)
        if tied and one_sided and sizes.evaluate(condition.lhs, largest):
            self._revise({dim: dim.max for dim in tied})
        if len(tied) == 1:
            dim = tied[0]
            smaller = range(dim.max - 1, 0, -1)[:_MAX_SIZES]
            if not any(sizes.evaluate(condition, largest | {dim.name: n}) for n in smaller):
                self._revise({dim: dim.max})

    def unite(self, groups: Iterable[Sequence[Size]]) -> None:
        """The lengths in a group are probably one length, if they are equal at their largest."""
        for group in groups:
            dims = [size for size in dict.fromkeys(group) if size in self.dims]
            for kept in sorted(group, key=lambda size: not isinstance(size, int)):
                others = [
                    dim for dim in dims if dim != kept and sizes.largest(dim) == sizes.largest(kept)
                ]
                if others and (isinstance(kept, int) or kept in dims):
                    self._revise(dict.fromkeys(others, kept))

    def repair(self, numbers: Iterable[Size], works: Callable[[Revision], bool]) -> None:
        """An op refused these sizes: look for the least revision under which it `works`."""
        dims = self._among(numbers)
        if not dims or not works({dim: dim.max for dim in dims}):
            return
        steps: list[tuple[Dim, Size]] = [
            (second, first)
            for first, second in itertools.combinations(dims, 2)
            if first.max == second.max
        ]
        steps += [(dim, dim.max) for dim in reversed(dims)]
        choices = (
            dict(chosen)
            for count in range(1, len(dims) + 1)
            for chosen in itertools.combinations(steps, count)
        )
        for revision in itertools.islice(choices, _MAX_TRIALS):
            if revision.keys().isdisjoint(revision.values()) and works(revision):
                self._revise(revision)
        self._revise({dim: dim.max for dim in dims})
