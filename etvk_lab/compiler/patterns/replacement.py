"""Turns a guess into new nodes, proves them, and puts them in the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...base import sizes
from ...base.errors import LabError
from ...graph.eager import run_node
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, leaves, map_arguments
from ..rewriter import Rewriter
from .expressing import computes, definition
from .proof import Formulas
from .search import Guess, Outline, guesses
from .terms import Term

# A pattern that nearly fits in very many ways is given up, so that it cannot stall a compile.
_MAX_GUESSES, _MAX_TRIALS = 256, 4096
_MAX_VALUES = 8
_ALL_OPS_FOUND = 1 << 20  # as a measure of progress, more than any partial match has
Numbers = Mapping[str, int]


@dataclass(frozen=True)
class Pattern:
    outputs: Sequence[Outline]
    build: Callable[..., Any]
    """`build(graph, **arguments)` adds the replacement and gives its results, or None.

    It adds one node that computes, and any views round it. It may be wrong: the proof decides.
    """
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The numbers in `outputs` that stand for arguments, and are read from the graph."""
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Further values to try for `build`'s arguments."""
    expand: Callable[[Node, Numbers], Graph] | None = None
    """What the new node computes at these sizes, over its tensors, if `express` cannot tell."""


def replace_match(graph: Rewriter, pattern: Pattern, node: Node) -> Node | None:
    """Replace the pattern whose last output `node` computes, and give the new node."""
    if node.mutated or not computes(node):
        return None
    tried = set()
    trials = (
        (guess, arguments, may_reshape)
        for guess in itertools.islice(guesses(graph, pattern.outputs, node), _MAX_GUESSES)
        for may_reshape in (False, True)
        for arguments in _proposals(pattern, guess)
    )
    for guess, arguments, may_reshape in itertools.islice(trials, _MAX_TRIALS):
        roots = tuple(guess.roots[place] for place in range(len(pattern.outputs)))
        key = (roots, tuple(arguments.values()), frozenset(guess.nodes), may_reshape)
        if key not in tried:
            tried.add(key)
            if fused := _try(graph, pattern, guess, roots, arguments, may_reshape):
                return fused
    return None


def _captured(stand_in: Any, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    """What a scalar could be, if the pattern holds it, or a multiple, inverse or shift of it."""
    plain = [pair for pair in pairs if all(isinstance(number, int | float) for number in pair)]
    found = [theirs for ours, theirs in plain if ours == stand_in]
    if isinstance(stand_in, int):
        return [int(number) for number in found if float(number).is_integer()]
    for ours, theirs in () if found else plain:
        if ours != theirs and ours and theirs:
            found += [stand_in * theirs / ours, stand_in * ours / theirs, stand_in + theirs - ours]
    return [float(f"{number:.12g}") for number in found]


def _proposals(pattern: Pattern, guess: Guess) -> Iterator[dict[str, Any]]:
    options: dict[str, Sequence[Any]] = {
        name: values[::-1] for name, values in sorted(guess.arguments.items())
    }
    for name in (*pattern.scalars, *pattern.choices):
        read = _captured(pattern.scalars[name], guess.numbers) if name in pattern.scalars else []
        options[name] = list(dict.fromkeys([*read[:_MAX_VALUES], *pattern.choices.get(name, ())]))
    for values in itertools.product(*options.values()):
        yield dict(zip(options, values, strict=True))


def _endings(graph: Rewriter, root: Value) -> dict[Value, tuple[Node, ...]]:
    """The root and its views and casts, any of which the new node may stand for."""
    found: dict[Value, tuple[Node, ...]] = {root: ()}
    queue = [root]
    for value in queue:
        for user in graph.users[value]:
            if len(user.outputs) == 1 and not computes(user):
                found[user.outputs[0]] = (*found[value], user)
                queue.append(user.outputs[0])
    return found


def _try(
    graph: Rewriter,
    pattern: Pattern,
    guess: Guess,
    roots: Sequence[Value],
    arguments: dict[str, Any],
    may_reshape: bool,
) -> Node | None:
    tensors = [value for value in arguments.values() if isinstance(value, Value)]
    if any(root in tensors for root in roots):
        return None

    def miss(stage: int, reason: str) -> None:
        whole = f"ends at {graph.producer[roots[-1]].name!r} and has the function's ops"
        graph.missed(_ALL_OPS_FOUND + stage, f"{whole}, but {reason}")

    draft = graph.draft(tensors)
    endings = [_endings(graph, root) for root in roots]
    try:
        results = list(leaves(pattern.build(draft, **arguments) or ()))
        if len(results) != len(roots):
            return None
        fits = [
            [end for end in reversed(ends) if end.type == result.type]
            for result, ends in zip(results, endings, strict=True)
        ]
        if may_reshape == all(fits):
            return None
        for place, root in enumerate(roots):
            if not fits[place] and root.dtype == results[place].dtype:
                results[place] = draft.op("aten.view", results[place], list(root.shape))
                fits[place] = [root]
    except LabError as error:
        miss(0, f"the op does not take its arguments: {str(error).removesuffix('.')}")
        return None
    if refused := next((node for node in draft.nodes if not graph.supported(node)), None):
        miss(1, f"the op could not run on Vulkan there: {graph.refusal(refused)}")
        return None
    miss(1, "the function's result would have another shape or dtype")
    for targets in itertools.product(*fits):
        trails = (ends[target] for ends, target in zip(endings, targets, strict=True))
        region = _region(graph, targets, tensors, {*guess.nodes, *itertools.chain(*trails)})
        parts = _removable(graph, region, targets)
        samples = _samples(region) if pattern.expand else [{}]
        if not parts:
            inner = (v for node in region for v in node.outputs if v not in targets)
            needed = next((v for v in inner if not graph.only_feeds(v, region)), None)
            other = "a tensor that it reads or makes is written in place"
            miss(2, f"{needed.name!r} is needed outside it too" if needed else other)
        elif not all(
            _proves(pattern, region, draft, tensors, targets, results, n) for n in samples
        ):
            differing = (
                f"{b} where the function has {a}"
                for a, b in guess.numbers
                if a != b and a not in pattern.scalars.values()
            )
            miss(3, f"it has {next(differing, 'other numbers, axes, views or casts')}")
        elif fused := _install(graph, parts, draft, dict(zip(results, targets, strict=True))):
            return fused
        else:
            miss(4, "one of its results is needed before all its arguments exist")
    return None


def _region(
    graph: Rewriter, targets: Sequence[Value], tensors: Collection[Value], allowed: set[Node]
) -> list[Node]:
    """The nodes between the arguments and the results."""
    region: dict[Node, None] = {}
    queue = list(targets)
    for value in queue:
        node = graph.producer.get(value)
        if node in allowed and node not in region and value not in tensors:
            region[node] = None
            queue += node.inputs
    return sorted(region, key=graph.position.__getitem__)


def _removable(graph: Rewriter, region: Sequence[Node], targets: Sequence[Value]) -> list[Node]:
    """The nodes that the match makes idle, or none if any work would have to be done twice."""
    if not region or not all(graph.is_steady(region, v) for node in region for v in node.inputs):
        return []
    made = [value for node in region for value in node.outputs if value not in targets]
    if any(value.name in graph.keep for value in made) or not graph.mutable.isdisjoint(targets):
        return []
    feeders = {graph.producer.get(value) for node in region for value in node.inputs}
    views = [node for node in feeders if node and node not in region and not computes(node)]
    parts: list[Node] = []
    for node in sorted([*region, *views], key=graph.position.__getitem__, reverse=True):
        if node in views and all(0 not in value.shape for value in node.outputs):
            continue  # only an empty slice can feed the match and count for nothing in it
        if all(value in targets or graph.only_feeds(value, parts) for value in node.outputs):
            parts.append(node)
        elif computes(node):
            return []
    return parts[::-1] if {*targets} <= {value for node in parts for value in node.outputs} else []


def _samples(region: Sequence[Node]) -> list[Numbers]:
    """Sizes at which to trace a function: each dim at its two ends, and between them."""
    values = (value for node in region for value in (*node.inputs, *node.outputs))
    found = [size for value in values for size in (*value.shape, value.size)]
    symbols = sizes.symbols_in(*found, *leaves([node.arguments for node in region]))
    samples: list[dict[str, int]] = [{}, {}, {}]
    for order, symbol in enumerate(sorted(symbols, key=str)):
        top = symbol.max if isinstance(symbol, sizes.Dim) else 2
        for sample, number in zip(samples, (7 + 4 * order, top, 0), strict=True):
            sample[symbol.name] = min(max(number, symbol.min), symbol.max)
    return list(samples[: 3 if symbols else 1])


def _proves(
    pattern: Pattern,
    region: Sequence[Node],
    draft: Graph,
    tensors: Sequence[Value],
    targets: Sequence[Value],
    results: Sequence[Value],
    numbers: Numbers,
) -> bool:
    def term(value: Value) -> Term:
        shape = sizes.evaluate_shape(value.shape, numbers) if numbers else value.shape
        return Term("value", shape, detail=value)

    def through(nodes: Sequence[Node], same: Mapping[Value, Value]) -> Callable[[Value], Any]:
        producer = {value: node for node in nodes for value in node.outputs}

        def define(value: Value) -> Term | None:
            if value in same:
                return term(same[value])
            return definition(producer[value], value, numbers) if value in producer else None

        return define

    nodes, same = list(draft.nodes), {}
    if pattern.expand:
        fused = next(filter(computes, nodes))
        try:
            inner = pattern.expand(fused, numbers)
        except LabError:
            return False
        given = [value for value in fused.inputs if value.is_tensor]
        same = dict(zip((*inner.inputs, *fused.outputs), (*given, *inner.outputs), strict=True))
        nodes += inner.nodes
    for target, result in zip(targets, results, strict=True):
        formulas = Formulas(target.dtype)
        old = formulas.of(term(target), tensors, through(region, {}))
        if old != formulas.of(term(result), tensors, through(nodes, same)):
            return False
    return True


def _install(
    graph: Rewriter, parts: Sequence[Node], draft: Graph, renamed: dict[Value, Value]
) -> Node | None:
    name = "+".join(part.name for part in parts)
    nodes: list[Node] = []
    for step, node in enumerate(draft.nodes):
        label = name if computes(node) else f"{name}:{node.op.short_name}{step}"
        for index, value in enumerate(node.outputs):
            renamed.setdefault(value, replace(value, name=f"{label}.{index}"))
        outputs = tuple(renamed[value] for value in node.outputs)
        arguments = map_arguments(
            lambda a: renamed.get(a, a) if isinstance(a, Value) else a, node.arguments
        )
        # A view that gives one of the match's results answers for the node that gave it before.
        stands_for = [part for part in parts if computes(node) or {*part.outputs} & {*outputs}]
        new = Node(label, node.op, arguments, outputs, node.returns_list, parts=tuple(stands_for))
        if stands_for or any(value.kind != "constant" for value in new.inputs):
            nodes.append(new)
        else:  # a view of a constant is a constant, and as a texture would cost a dispatch
            for value, data in run_node(new, {}, {}).items():
                value.kind, value.data = "constant", data
    return next(filter(computes, nodes)) if graph.splice(parts, nodes) else None
