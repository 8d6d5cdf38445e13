"""Guesses where a pattern lies. It follows arithmetic alone, so every guess needs a proof."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...base.text import counted
from ...graph.nodes import Node, Value, leaves
from ..rewriter import Rewriter
from .expressing import as_number, computes, definition
from .terms import TRANSPARENT, Term, TermKind

COMMUTATIVE = ("maximum", "minimum")
_REACH = 256  # how many nodes before its last output a pattern's others may lie
_MAX_GROUPINGS, _LONGEST_TRAIL = 256, 32
Trail = tuple[Node, ...]


@dataclass(frozen=True)
class Outline:
    """A pattern without its views and casts, and with its sums and products flattened."""

    kind: TermKind | Literal["constant", "argument"]
    operands: tuple[Outline, ...] = ()
    name: str = ""
    numbers: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Guess:
    roots: Mapping[int, Value] = field(default_factory=dict)
    """By their place among the pattern's outputs."""
    arguments: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The values that each tensor argument could be: views of one another, the nearest first."""
    numbers: tuple[tuple[Any, Any], ...] = ()
    """Each number of the pattern, and the graph's in the same place."""
    nodes: Trail = ()


def _combined(kind: TermKind, numbers: Sequence[Any]) -> Any:
    return sum(numbers) if kind == "add" else math.prod(numbers)


def _label(term: Term) -> tuple[str, tuple[Any, ...]]:
    if term.kind in ("map", "call"):
        return term.detail[0], tuple(leaves(term.detail[1]))
    return "", (term.detail,) if term.kind in ("pow", "number") else ()


def outline(term: Term, producer: Mapping[Value, Node] | None = None) -> Outline:
    """Inputs become the pattern's arguments. Other values are followed through `producer`."""
    if term.kind in TRANSPARENT:
        return outline(term.operands[0], producer)
    if term.kind == "value":
        value = term.detail
        if producer and value in producer:
            return outline(definition(producer[value], value), producer)
        if value.kind == "input":
            return Outline("argument", name=value.name)
        return outline(number) if (number := as_number(value)) else Outline("constant")
    operands = [outline(operand, producer) for operand in term.operands]
    if term.kind not in ("add", "mul", "pow"):
        return Outline(term.kind, tuple(operands), *_label(term))
    others: list[Outline] = []
    numbers = list(_label(term)[1])
    for operand in operands:
        if operand.kind == term.kind or (operand.kind == "number" and term.kind != "pow"):
            others += operand.operands
            numbers += operand.numbers
        else:
            others.append(operand)
    return Outline(term.kind, tuple(others), numbers=(_combined(term.kind, numbers),))


class _Search:
    def __init__(self, graph: Rewriter) -> None:
        self.graph = graph

    def descend(self, term: Term) -> tuple[list[Value], Trail, Term]:
        """Through views and casts: the values and nodes on the way, and the term at the end."""
        values: list[Value] = []
        nodes: list[Node] = []
        while term.kind in (*TRANSPARENT, "value"):
            if term.kind != "value":
                term = term.operands[0]
                continue
            values.append(term.detail)
            node = self.graph.producer.get(term.detail)
            if node is None or node.mutated or term.detail in self.graph.mutable:
                return values, tuple(nodes), as_number(term.detail) or term
            nodes.append(node)
            term = definition(node, term.detail)
        return values, tuple(nodes), term

    def miss(self, guess: Guess, values: Sequence[Value], core: Term, wanted: str) -> None:
        """Note that the pattern has `wanted` where the graph has `core`, after `values`."""
        if guess.nodes:
            value = values[-1] if values else guess.nodes[-1].outputs[0]
            node = self.graph.producer.get(value)
            if core.kind == "number":
                found = f"the number {core.detail}"
            elif node:
                found = f"{node.op.short_name} {node.name!r}"
            else:
                found = f"the {value.kind} {value.name!r}"
            reason = (
                f"ends at {guess.nodes[0].name!r}, and has {found} where the function has {wanted}"
            )
            self.graph.missed(len(guess.nodes) + len(guess.arguments), reason)

    def match(self, pattern: Outline, term: Term, guess: Guess) -> Iterator[Guess]:
        values, nodes, core = self.descend(term)
        if pattern.kind == "argument":
            known = guess.arguments.get(pattern.name, values)
            if shared := tuple(value for value in known if value in values):
                arguments = {**guess.arguments, pattern.name: shared}
                yield replace(guess, arguments=arguments, nodes=guess.nodes + nodes)
            else:
                self.miss(guess, values, core, f"its argument {pattern.name!r}")
            return
        if pattern.kind == "constant":
            if core.kind == "value" and core.detail.kind == "constant":
                yield replace(guess, nodes=guess.nodes + nodes)
            else:
                self.miss(guess, values, core, "a constant")
            return
        name, numbers = _label(core)
        if (core.kind, name) != (pattern.kind, pattern.name):
            self.miss(guess, values, core, pattern.name or pattern.kind)
            return
        count = len(pattern.operands)
        if core.kind in ("add", "mul", "pow"):
            groupings = self.regroup(core.kind, core.operands, count, (), numbers, ())
            ways = [
                (operands, (_combined(core.kind, found),), trail)
                for operands, found, trail in itertools.islice(groupings, _MAX_GROUPINGS)
            ]
        else:
            ways = [(core.operands, numbers, ())] if len(core.operands) == count else []
        if not ways:
            self.miss(guess, values, core, f"{name or core.kind} of {counted(count, 'tensor')}")
        for operands, found, trail in ways:
            # No scalar argument is ±1 in a pattern, so these signs are part of its shape.
            if core.kind == "mul" and pattern.numbers[0] in (1, -1) and found != pattern.numbers:
                self.miss(guess, values, core, f"the factor {pattern.numbers[0]}, not {found[0]}")
                continue
            pairs = tuple(zip(pattern.numbers, found, strict=False))
            start = replace(guess, numbers=guess.numbers + pairs, nodes=guess.nodes + nodes + trail)
            any_order = core.kind in ("add", "mul") or name in COMMUTATIVE
            # An argument matches anything, so the other operands go first.
            wanted = sorted(pattern.operands, key=lambda p: any_order and p.kind == "argument")
            yield from self.match_all(wanted, operands, any_order, start)

    def regroup(
        self,
        kind: TermKind,
        rest: tuple[Term, ...],
        count: int,
        operands: tuple[Term, ...],
        numbers: tuple[Any, ...],
        trail: Trail,
    ) -> Iterator[tuple[tuple[Term, ...], tuple[Any, ...], Trail]]:
        """Every way to see nested sums, products or powers as one of `count` tensors."""
        if not rest:
            if len(operands) == count:
                yield operands, numbers, trail
            return
        ends = [self.descend(term) for term in rest]
        _, nodes, core = ends[0]
        # Without this, each residual sum would be followed back through the whole model.
        if len(operands) + sum(end.kind != "number" for _, _, end in ends) > count:
            return
        if core.kind == "number" and kind != "pow":
            found = (*numbers, core.detail)
            yield from self.regroup(kind, rest[1:], count, operands, found, trail + nodes)
        if len(operands) < count:
            yield from self.regroup(kind, rest[1:], count, (*operands, rest[0]), numbers, trail)
            if core.kind == kind and len(trail) < _LONGEST_TRAIL:
                inner, found = core.operands + rest[1:], numbers + _label(core)[1]
                yield from self.regroup(kind, inner, count, operands, found, trail + nodes)

    def match_all(
        self, patterns: Sequence[Outline], terms: tuple[Term, ...], any_order: bool, guess: Guess
    ) -> Iterator[Guess]:
        if not patterns:
            yield guess
            return
        for index, term in enumerate(terms if any_order else terms[:1]):
            rest = terms[:index] + terms[index + 1 :]
            for found in self.match(patterns[0], term, guess) if term not in terms[:index] else ():
                yield from self.match_all(patterns[1:], rest, any_order, found)

    def match_root(
        self, outputs: Sequence[Outline], place: int, node: Node, guess: Guess
    ) -> Iterator[Guess]:
        for value in node.outputs:
            if value.is_tensor and value not in guess.roots.values():
                for found in self.match(outputs[place], Term.of(value), guess):
                    yield replace(found, roots={**found.roots, place: value})

    def other_roots(self, outputs: Sequence[Outline], last: int, guess: Guess) -> Iterator[Guess]:
        missing = [place for place in range(len(outputs)) if place not in guess.roots]
        if not missing:
            yield guess
            return
        end = self.graph.at[last].name
        reason = f"ends at {end!r}, and lacks the function's result {missing[-1]}"
        self.graph.missed(len(guess.nodes) + len(guess.arguments), reason)
        for position in range(last, max(last - _REACH, -1), -1):
            node = self.graph.at.get(position)
            if node is not None and computes(node):
                for found in self.match_root(outputs, missing[-1], node, guess):
                    yield from self.other_roots(outputs, last, found)


def guesses(graph: Rewriter, outputs: Sequence[Outline], node: Node) -> Iterator[Guess]:
    """The places where `node` could be the last of the pattern's outputs to be computed."""
    search = _Search(graph)
    for place in reversed(range(len(outputs))):
        for guess in search.match_root(outputs, place, node, Guess()):
            yield from search.other_roots(outputs, graph.position[node], guess)
