"""Carries a change in one tensor's length through a graph.

The shape rules are the only guide. At the first node that refuses the change, the fewest other
lengths change with it: those of its operands, or numbers among its arguments. An operand that
is a node's result passes the demand back to that node.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...base.errors import LabError
from ...base.sizes import Shape
from ...graph.graph import Graph
from ...graph.inference import infer
from ...graph.nodes import Node, Value, leaves, map_arguments
from ...ops.registry import Spec
from .fills import TABLES, fill_of

Slot = tuple[Value | Node, int]
"""A value and one of its axes, or a node and a place among the leaves of its arguments."""
_MAX_TRIES = 400
_TWINS = (("k", "v"), ("key", "value"), ("k_cache", "v_cache"))
"""Attention lets their head sizes differ, but those that were alike are meant to stay so."""
_CACHE_RANK, _LENGTH_AXIS = 4, 1


class Resizing:
    """After `carry`, `shapes` and `arguments` are what the graph must have."""

    def __init__(self, graph: Graph, edited: Node | None = None) -> None:
        """The results of `edited` may have stale shapes. Its own arguments are left alone."""
        self.graph, self._edited = graph, edited
        self.old = self.new = 1
        """The change that is being carried. Past a pool or a flatten, it is another."""
        self.shapes: dict[Value, Shape] = {v: v.shape for v in graph.values.values()}
        self._numbers: dict[Slot, int] = {}
        self._producers = {result: node for node in graph.nodes for result in node.outputs}
        self._inferred: dict[object, list[Shape] | None] = {}

    def resize(self, value: Value, axis: int, length: int) -> None:
        self.old, self.new = int(value.shape[axis]), length
        self._change([(value, axis)])
        if axis == _LENGTH_AXIS and self._is_cache(value):
            self._change(list(self._same_context()))

    def carry(self) -> None:
        while node := self._first_refusal():
            before = self._decided()
            pairs = (zip(v.shape, self.shapes[v], strict=False) for v in node.inputs)
            changes = [(self.old, self.new), *itertools.chain.from_iterable(pairs)]
            for old, new in dict.fromkeys(changes):
                if type(old) is type(new) is int and old != new and min(old, new) > 0:
                    self.old, self.new = old, new
                    if self._mend(node, lambda shapes: True):
                        break
            if self._decided() == before:
                raise LabError(f"No change of lengths lets {node.name} take that.")

    def arguments(self, node: Node) -> dict[str, Any]:
        places = itertools.count()
        return map_arguments(lambda a: self._numbers.get((node, next(places)), a), node.arguments)

    def _is_cache(self, value: Value) -> bool:
        return value.kind == "state" and len(value.shape) == _CACHE_RANK

    def _same_context(self) -> Iterator[Slot]:
        """No shape rule ties other caches and rotary tables to a cache, but one position does."""
        for value in self.graph.values.values():
            if self._is_cache(value) and value.shape[_LENGTH_AXIS] == self.old:
                yield value, _LENGTH_AXIS
            elif value.kind == "constant" and value.shape[:1] == (self.old,):
                assert value.data is not None
                if fill_of(value.data) in TABLES:
                    yield value, 0

    def _decided(self) -> tuple[object, ...]:
        return len(self._numbers), *(s for v, s in self.shapes.items() if v.kind != "node")

    def _moved(self, length: Any) -> int:
        return length * self.new // self.old

    def _change(self, slots: Sequence[Slot]) -> None:
        for owner, place in slots:
            if isinstance(owner, Node):
                self._numbers[owner, place] = self._moved(list(leaves(owner.arguments))[place])
            else:
                shape = self.shapes[owner]
                moved = self._moved(owner.shape[place])
                self.shapes[owner] = (*shape[:place], moved, *shape[place + 1 :])

    def _results(self, node: Node) -> list[Shape] | None:
        """The shapes that the node now gives, or None if it refuses its operands."""
        arguments = self.arguments(node)
        operands = tuple(self.shapes[value] for value in node.inputs)
        numbers = tuple(a for a in leaves(arguments) if type(a) is int)
        key = node, operands, numbers
        if key not in self._inferred:
            self._inferred[key] = self._infer(node, arguments)
        return self._inferred[key]

    def _infer(self, node: Node, arguments: dict[str, Any]) -> list[Shape] | None:
        def resized(argument: object) -> object:
            if isinstance(argument, Value):
                return replace(argument, shape=self.shapes[argument])
            return argument

        for keys, values in _TWINS:
            pair = arguments.get(keys), arguments.get(values)
            if isinstance(pair[0], Value) and isinstance(pair[1], Value):
                were_alike = pair[0].shape == pair[1].shape
                if were_alike and self.shapes[pair[0]] != self.shapes[pair[1]]:
                    return None
        try:
            results = infer(node.op, map_arguments(resized, arguments))[0]
        except Exception:  # PyTorch reports a bad argument in many ways
            return None
        specs = results if type(results) in (list, tuple) else [results]
        return [spec.shape if isinstance(spec, Spec) else () for spec in specs]

    def _first_refusal(self) -> Node | None:
        for node in self.graph.nodes:
            if (shapes := self._results(node)) is None:
                return node
            if not node.defines_symbol:
                self.shapes.update(zip(node.outputs, shapes, strict=False))
        return None

    def _candidates(self, node: Node) -> Iterator[tuple[Slot, ...]]:
        """Lengths that equal the old one come first, then those that can scale with it."""
        lengths: dict[Slot, Any] = {}
        for value in sorted(node.inputs, key=lambda value: value.kind not in ("constant", "state")):
            pairs = enumerate(zip(value.shape, self.shapes[value], strict=False))
            lengths |= {(value, axis): was for axis, (was, now) in pairs if was == now}
        for place, argument in enumerate(leaves(node.arguments)):
            if (node, place) not in self._numbers and node is not self._edited:
                lengths[node, place] = argument
        whole = {slot: n for slot, n in lengths.items() if type(n) is int}
        equal = [slot for slot, n in whole.items() if n == self.old]
        scaled = [s for s, n in whole.items() if n > 1 and n * self.new % self.old == 0]
        for slots in (equal, list(dict.fromkeys((*equal, *scaled)))):
            subsets = (itertools.combinations(slots, count) for count in range(len(slots) + 1))
            yield from itertools.islice(itertools.chain.from_iterable(subsets), _MAX_TRIES)

    def _mend(self, node: Node, is_wanted: Callable[[list[Shape]], bool]) -> bool:
        for slots in self._candidates(node):
            before = dict(self.shapes), dict(self._numbers)
            self._change(slots)
            shapes = self._results(node)
            if shapes is not None and is_wanted(shapes) and all(map(self._pass_back, slots)):
                return True
            self.shapes, self._numbers = before
        return False

    def _pass_back(self, slot: Slot) -> bool:
        value, axis = slot
        if isinstance(value, Node) or value.kind != "node":
            return True
        node, length = self._producers[value], self._moved(value.shape[axis])
        return self._mend(node, lambda shapes: shapes[node.outputs.index(value)][axis] == length)
