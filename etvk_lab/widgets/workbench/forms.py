"""The form for a new node: a first guess at its arguments, which the op is known to accept."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import torch

from ...base import dtypes, sizes
from ...base.errors import LabError
from ...base.sizes import Shape
from ...graph.graph import Graph
from ...graph.nodes import Value, leaves
from ...ops.cases import Example, tensor
from ...ops.registry import Op
from .defaults import CONTEXT, DOMAINS, TABLES, suits, usual_arguments, usual_fill, usual_shape
from .draft import POSITIONS, Arguments, Declaration, Draft, position
from .notation import show_argument
from .palette import Field, field, takes_tensor
from .ranges import settled_sizes, unmet_condition

_MAX_GUESSES = 24


class Form(TypedDict):
    fields: list[Field]
    note: str
    """Which input the op needs, if it may not have that."""


def form(
    graph: Graph, op: Op, sources: Sequence[Value], chosen: Arguments, spare: Sequence[Value] = ()
) -> Form:
    """Tensors are the `chosen` ones, or else `sources` in turn, or else new ones that suit those.

    One of the `spare` values takes the place of a new input, if it fits.
    """
    graph, names = _with_new_values(graph, chosen)
    given = {name: graph[text] for name, text in names.items() if text in graph.values}
    inputs = _inputs(op, sources[0] if sources else None)
    given |= dict(zip(inputs, sources, strict=False))
    arguments, fits = _guess(graph, op, given, chosen)
    note = ""
    if sources and inputs and not (fits and (op.example or suits(op, sources[0]))):
        arguments, fits = _guess(graph, op, {}, dict.fromkeys(inputs, ""))
        if isinstance(first := arguments[inputs[0]], Example):
            needed = f"{dtypes.name(first.dtype)} {sizes.show_shape(first.shape)}"
            note = (
                f"{op.short_name} needs an input such as {needed}, and {sources[0].name} is "
                f"{sources[0].type}. So it gets a new input."
            )
    elif sources:
        for name, value in itertools.product(inputs, spare):
            is_free = name not in given and value not in given.values()
            if is_free and len(value.shape) == len(sources[0].shape):
                other, fits_too = _guess(graph, op, given | {name: value}, chosen)
                if fits_too:
                    arguments, given = other, given | {name: value}
    if not fits and not chosen:
        note = f"{op.short_name} needs values that the graph has already. Name them below."
    elif op.short_name in DOMAINS and not note:
        note = f"{op.short_name} needs {DOMAINS[op.short_name]}. Otherwise it gives NaN."
    return {"fields": [_field(op, *argument) for argument in arguments.items()], "note": note}


def _case(op: Op) -> dict[str, Any]:
    if op.cases:
        return op.signature.bind_partial(*op.cases[0].args, **op.cases[0].kwargs).arguments
    return {
        name: tensor(*item.shape, dtype=item.dtype) if isinstance(item, torch.Tensor) else item
        for name, item in op.example.items()
    }


def _inputs(op: Op, source: Value | None = None) -> list[str]:
    """The required parameters that take activations. A mask or an index is not what comes first."""
    found = [
        name
        for name, argument in _case(op).items()
        if op.signature.parameters[name].default is inspect.Parameter.empty
        and any(isinstance(a, Example) and _kind(name, a) == "input" for a in leaves(argument))
    ]
    is_float = source is None or source.dtype in dtypes.FLOATS
    return sorted(found, key=lambda name: is_float and name in ("condition", "mask", "index"))


def _kind(parameter: str, example: Example) -> str:
    return "constant" if parameter in TABLES else example.kind


def _namesake(graph: Graph, op: Op, name: str, argument: object) -> Value | None:
    """The value named as a parameter, unless taking it would tie two layers together."""
    value = graph.values.get(name)
    if value is None or value.is_tensor != takes_tensor(op, name, argument):
        return None
    readers = [node for node in graph.nodes if value in node.inputs]
    only_written = value.kind == "state" and not any(node.outputs for node in readers)
    return value if not readers or (only_written and name not in op.mutates) else None


def _with_new_values(graph: Graph, chosen: Arguments) -> tuple[Graph, dict[str, str]]:
    """A graph in which what is `chosen` as a declaration exists, as an input of its shape."""
    new = {n: replace(a, kind="input") for n, a in chosen.items() if isinstance(a, Declaration)}
    names = {name: given for name, given in chosen.items() if isinstance(given, str)}
    if not new:
        return graph, names
    draft = Draft(graph)
    names |= {name: reference["value"] for name, reference in draft.parsed(new).items()}
    return draft.built(), names


def _guess(
    graph: Graph, op: Op, given: Mapping[str, Value], chosen: Arguments
) -> tuple[dict[str, Any], bool]:
    """Arguments, with an `Example` for each new tensor, and whether the op accepts them."""
    case = _case(op)
    examples, first = [case], next(iter(_inputs(op)), "")
    if op.cases:
        example = next((a for a in leaves(case.get(first)) if isinstance(a, Example)), tensor())
        shape = given[first].shape if first in given else usual_shape(op, example)
        examples.insert(0, usual_arguments(op, case, first, shape))
    guesses = []
    for each in examples:
        for guess in _shaped(graph, each, _arguments(graph, op, each, given, chosen)):
            if _accepts(graph, op, guess):
                return guess, True
            guesses.append(guess)
    return guesses[0], False


def _arguments(
    graph: Graph, op: Op, example: Mapping[str, Any], given: Mapping[str, Value], chosen: Arguments
) -> dict[str, Any]:
    arguments = {}
    for name, parameter in op.signature.parameters.items():
        required = parameter.default is inspect.Parameter.empty
        argument = example.get(name, None if required else parameter.default)
        if name in given:
            is_list = isinstance(argument, list | tuple)
            argument = [given[name], _partner(graph, given[name])] if is_list else given[name]
        elif name in POSITIONS and isinstance(argument, int):
            argument = position(graph) or argument
        elif required and name not in chosen:
            argument = _namesake(graph, op, name, argument) or argument
        arguments[name] = argument
    return arguments


def _partner(graph: Graph, value: Value) -> Value:
    """What to join a value with: another output of its type, or an earlier value, or itself."""
    others = (*graph.outputs, *reversed(graph.values.values()))
    alike = (v for v in others if v.type == value.type and v.kind in ("input", "node"))
    return next((other for other in alike if other is not value), value)


def _accepts(graph: Graph, op: Op, arguments: Mapping[str, Any]) -> bool:
    examples = {name: a for name, a in arguments.items() if isinstance(a, Example)}
    held = (a for name, a in examples.items() if a.kind != "input" and name not in TABLES)
    if not (op.cases or op.example) or any(sizes.symbols_in(*a.shape) for a in held):
        return False
    trial = graph.derive((), ())
    trial.values = dict(graph.values)
    try:
        new = {
            name: trial.input(trial.unique_name(name), a.shape, a.dtype)
            for name, a in examples.items()
        }
        trial.add_node(op, *op.split({**arguments, **new}))
    except LabError:
        return False
    node, usual = trial.nodes[0], settled_sizes(trial, settled_sizes(graph, {}, {}), {})
    is_empty = any(0 in value.shape for value in (*node.inputs, *node.outputs[:1]))
    return not is_empty and not unmet_condition(trial)(usual)


def _field(op: Op, name: str, argument: object) -> Field:
    found = field(op, name, argument)
    if isinstance(argument, Example):
        found["new"] = {
            "kind": _kind(name, argument),
            "shape": sizes.show_shape(argument.shape)[1:-1],
            "dtype": dtypes.name(argument.dtype),
            "fill": usual_fill(op, name),
        }
    elif name in POSITIONS and isinstance(argument, int):
        found["new"], found["usual"] = {"kind": "scalar"}, False
    else:
        is_known = not any(isinstance(leaf, Example) for leaf in leaves(argument))
        found["text"] = show_argument(argument) if is_known else "[]"
    return found


def _shaped(
    graph: Graph, example: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Ways to change the new tensors' shapes as the real tensors differ from the example."""
    seen: dict[tuple[int, int], Any] = {}
    alike: dict[Shape, Shape] = {}
    for name, real in arguments.items():
        if isinstance(real, Value) and isinstance(example.get(name), Example):
            alike.setdefault(example[name].shape, real.shape)
            pairs = zip(example[name].shape[::-1], real.shape[::-1], strict=False)
            seen = {(axis, was): size for axis, (was, size) in enumerate(pairs)} | seen
    missing = {name: a for name, a in arguments.items() if isinstance(a, Example)}
    guesses: dict[tuple[int, int], list[Any]] = {}
    context = max([CONTEXT, *(dim.max for dim in graph.dims.values())])
    for operand in missing.values():
        for axis, was in enumerate(operand.shape[::-1]):
            options = [
                *([seen[axis, was]] if (axis, was) in seen else []),
                *([context] if operand.kind == "state" and axis == 2 else []),  # a cache's rows
                *(size for (_, other), size in seen.items() if other == was),
                was,
                *(size for (other, _), size in seen.items() if other == axis),
            ]
            guesses.setdefault((axis, was), list(dict.fromkeys(options)))

    known = (a.dtype for a in arguments.values() if isinstance(a, Value) and a.is_tensor)
    floats = dict.fromkeys(dtypes.FLOATS, next((d for d in known if d in dtypes.FLOATS), None))
    for picks in itertools.islice(itertools.product(*guesses.values()), _MAX_GUESSES):
        picked = dict(zip(guesses, picks, strict=True))
        new = {
            name: replace(
                operand,
                shape=(operand.kind == "input" and alike.get(operand.shape))
                or tuple(picked[key] for key in enumerate(operand.shape[::-1]))[::-1],
                dtype=floats.get(operand.dtype) or operand.dtype,
            )
            for name, operand in missing.items()
        }
        yield {**arguments, **new}
