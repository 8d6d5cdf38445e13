"""A custom op as a rewrite rule. Its pattern is its own function, traced as any graph is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ..base import sizes
from ..base.errors import LabError
from ..compiler.passes import Rule
from ..compiler.patterns import Pattern, Term, outline, replace_match
from ..compiler.rewriter import Rewriter
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, with_sizes
from ..ops.registry import Op, Spec
from ..program import rewrite
from .reference import Arguments, Reference

_MAX_PATHS = 4096


def traced(reference: Reference, arguments: Arguments, constants: Collection[str] = ()) -> Graph:
    """The function as plain nodes. Its numbers are fixed, and its other tensors are the inputs."""
    from ..importers.export.trace import trace

    inputs = [name for name in reference.tensors if name not in constants]

    def function(*tensors: torch.Tensor) -> Any:
        return reference.function(**arguments | dict(zip(inputs, tensors, strict=True)))

    # The graph's inputs take these names, which a message about a near match shows.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in inputs]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    # torch.export takes one tensor that is given twice to be one input.
    return trace(function, [torch.empty_like(arguments[name]) for name in inputs])


def _normalised(reference: Reference, arguments: Arguments) -> Graph:
    return rewrite(traced(reference, arguments), False).after


def _pattern(reference: Reference, op: Op, prepacked: Collection[str]) -> Pattern:
    if reference.mutates:
        raise LabError(f"fuse= cannot search for {reference}, which writes in place. Call it.")
    # Unlikely values stand for the floats, so that they can be told from the function's own.
    stand_ins = {
        name: 0.6180339887 + 0.0271828 * place if isinstance(number, float) else number
        for place, (name, number) in enumerate(reference.scalars.items())
        if isinstance(number, float) or number not in (-1, 0, 1)
    }
    sketch = _normalised(reference, reference.example | stand_ins)
    paths = dict.fromkeys(sketch.inputs, 1)
    for node in sketch.nodes:
        paths |= dict.fromkeys(node.outputs, sum(paths.get(value, 0) for value in node.inputs))
    if sum(paths.get(value, 0) for value in sketch.outputs) > _MAX_PATHS:
        raise LabError(f"{reference} is too intricate to search for. Call it where you need it.")
    names = {v.name: name for v, name in zip(sketch.inputs, reference.tensors, strict=True)}
    used = {value for node in sketch.nodes for value in node.inputs}
    if unexpected := set(sketch.inputs) - used:
        value = next(iter(unexpected))
        raise LabError(
            f"{reference} never uses {names[value.name]!r}, so no match could supply it."
        )

    @functools.lru_cache(maxsize=64)
    def at(*given: Any) -> Graph:
        values = (torch.empty(a.shape, dtype=a.dtype) if isinstance(a, Spec) else a for a in given)
        return _normalised(reference, dict(zip(reference.example, values, strict=True)))

    def expand(node: Node, numbers: Mapping[str, int]) -> Graph:
        def fixed(argument: object) -> Any:
            if isinstance(argument, Value):
                return Spec(sizes.evaluate_shape(argument.shape, numbers), argument.dtype)
            return argument

        return at(*map(fixed, with_sizes(node.arguments).values()))

    def build(graph: Graph, /, **found: Any) -> Any:
        named = {names.get(key) or key.removeprefix("="): value for key, value in found.items()}
        for name in prepacked:
            if named[name].kind != "constant":
                raise LabError(f"prepack= needs a constant for {name!r}, and it is not one there")
        args, kwargs = reference.call_form(named)
        try:
            return graph.op(op, *args, **kwargs)
        except LabError as error:
            given = ", ".join(f"{name} as {named[name].type}" for name in reference.tensors)
            raise LabError(f"the function fails, or an assert does, on {given}") from error

    producer = {value: node for node in sketch.nodes for value in node.outputs}
    return Pattern(
        [outline(Term.of(value), producer) for value in sketch.outputs],
        build,
        {f"={name}": number for name, number in stand_ins.items()},
        {f"={name}": [number] for name, number in reference.scalars.items()},
        expand,
    )


def fusion_rule(reference: Reference, op: Op, prepacked: Collection[str]) -> Rule:
    """Nothing is traced until `fuse=` first names the rule."""
    pattern: Callable[[], Pattern] = functools.cache(lambda: _pattern(reference, op, prepacked))

    def apply(graph: Rewriter, node: Node) -> Node | None:
        return replace_match(graph, pattern(), node)

    summary = (reference.function.__doc__ or "").strip().partition("\n")[0]
    description = summary or f"The nodes that compute {reference} become the custom op."
    return Rule(reference.name, apply, description, builtin=False, backwards=True)
