"""The ops on offer, and a first guess at a new node's arguments, drawn from the op's example."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...base import dtypes, sizes
from ...base.errors import LabError
from ...base.sizes import Shape
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, leaves, map_arguments
from ...ops.cases import Example, tensor
from ...ops.registry import REGISTRY, Op
from .draft import Arguments, Declaration, Draft
from .notation import show_argument

_COMMON = (
    *("linear", "add", "mul", "silu", "gelu", "rms_norm", "softmax", "apply_rotary_emb"),
    *("sdpa_with_kv_cache", "view", "permute", "slice", "cat", "embedding", "convolution"),
)
_POSITIONS = ("pos", "start_pos")
_TABLES = {"cos": "cosines", "sin": "sines", "freqs_cis": "cos and sin"}
_CACHE_LENGTH = 128
_MAX_GUESSES = 24


def catalogue() -> list[dict[str, Any]]:
    """Every op that runs on Vulkan or as host arithmetic, the user's own first."""

    def rank(op: Op) -> tuple[Any, ...]:
        is_rare = op.name.startswith("sym.") or op.short_name.startswith("_")
        is_variant = not op.name.endswith((".Tensor", ".default", ".int"))
        is_common = op.short_name in _COMMON and not (is_rare or is_variant)
        place = _COMMON.index(op.short_name) if is_common else len(_COMMON)
        return not op.example, place, is_rare, op.short_name, is_variant

    ops = (op for op in REGISTRY.values() if op.lower and not op.name.startswith("fused."))
    return [
        {
            "op": op.name,
            "name": op.short_name,
            "origin": op.name.removesuffix(".default"),
            "parameters": ", ".join(op.signature.parameters),
        }
        for op in sorted(ops, key=rank)
    ]


def takes_tensor(op: Op, parameter: str, argument: object = None) -> bool:
    """Whether the parameter takes one tensor. `argument` is one that it is known to accept."""
    if isinstance(argument, Example) or (isinstance(argument, Value) and argument.is_tensor):
        return True
    kind = str(op.signature.parameters[parameter].annotation)
    named = parameter in ("bias", "weight") or "Tensor" in kind or "Mask" in kind
    return named and argument is None and "list" not in kind.lower()


def node_fields(node: Node) -> list[dict[str, Any]]:
    return [
        _field(node.op, parameter, argument) | {"text": show_argument(argument)}
        for parameter, argument in node.arguments.items()
    ]


def _field(op: Op, parameter: str, argument: object) -> dict[str, Any]:
    default = op.signature.parameters[parameter].default
    return {
        "parameter": parameter,
        "tensor": takes_tensor(op, parameter, argument),
        "optional": default is None,
        "usual": default is not inspect.Parameter.empty
        and show_argument(argument) == show_argument(default),
    }


def sockets(node: Node, value: Value) -> list[dict[str, str]]:
    """The ways to connect a value to a node: each one's `argument` for its `parameter`."""
    found = []

    def offer(label: str, now: str, argument: object) -> None:
        text = show_argument(argument)
        found.append({"parameter": parameter, "label": label, "now": now, "argument": text})

    for parameter, argument in node.arguments.items():
        kind = str(node.op.signature.parameters[parameter].annotation)
        if isinstance(argument, list | tuple):
            if value.is_tensor and any(isinstance(a, Value) and a.is_tensor for a in argument):
                offer(parameter, "as one more", [*argument, value])
                for n, item in enumerate(argument):
                    replaced = [*argument[:n], value, *argument[n + 1 :]]
                    offer(f"{parameter}[{n}]", f"now {show_argument(item)}", replaced)
        elif takes_tensor(node.op, parameter, argument) == value.is_tensor and (
            value.is_tensor or "int" in kind.lower()
        ):
            offer(parameter, f"now {show_argument(argument)}", value)
    if not found:
        raise LabError(f"{node.name} takes no {'tensor' if value.is_tensor else 'integer'}.")
    return found


def _example(op: Op) -> dict[str, Any]:
    if op.cases:
        return op.signature.bind_partial(*op.cases[0].args, **op.cases[0].kwargs).arguments
    return {
        name: tensor(*item.shape, dtype=item.dtype) if isinstance(item, torch.Tensor) else item
        for name, item in op.example.items()
    }


def _position(graph: Graph) -> Value | None:
    """The integer that the graph's nodes use as a position, or else one named like it."""
    used = (node.arguments.get(name) for node in reversed(graph.nodes) for name in _POSITIONS)
    found = (*used, *map(graph.values.get, _POSITIONS))
    return next((a for a in found if isinstance(a, Value) and not a.is_tensor), None)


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


def draft_fields(
    graph: Graph, op: Op, sources: Sequence[Value], chosen: Arguments
) -> list[dict[str, Any]]:
    """A field for each parameter, with either `text` or a `new` value to declare.

    Tensors are the `chosen` ones, or else `sources` in turn, or else new ones that suit those.
    """
    graph, names = _with_new_values(graph, chosen)
    example, spare = _example(op), list(sources)
    arguments: dict[str, Any] = {}
    for name, parameter in op.signature.parameters.items():
        required = parameter.default is inspect.Parameter.empty
        argument = example.get(name, None if required else parameter.default)
        if isinstance(argument, list | tuple) and sources:
            argument = map_arguments(
                lambda a: sources[0] if isinstance(a, Example) else a, argument
            )
        if names.get(name) in graph.values:
            argument = graph[names[name]]
        elif name in _POSITIONS and isinstance(argument, int):
            argument = _position(graph) or argument
        elif name == "normalized_shape" and isinstance(arguments.get("input"), Value):
            argument = list(arguments["input"].shape[-len(example.get(name, [1])) :])
        elif required and name not in chosen:
            is_activation = takes_tensor(op, name, argument) and (
                name == next(iter(op.signature.parameters)) or _kind(name, argument) == "input"
            )
            if is_activation and spare:
                argument = spare.pop(0)
            else:
                argument = _namesake(graph, op, name, argument) or argument
        arguments[name] = argument
    shapes = _guessed_shapes(graph, op, example, arguments)
    known = [
        a.dtype for a in arguments.values() if isinstance(a, Value) and a.dtype in dtypes.FLOATS
    ]

    fields = []
    for name, argument in arguments.items():
        field = _field(op, name, argument)
        if isinstance(argument, Example):
            dtype = known[0] if known and argument.dtype in dtypes.FLOATS else argument.dtype
            field["new"] = {
                "kind": "input" if sizes.symbols_in(*shapes[name]) else _kind(name, argument),
                "shape": sizes.show_shape(shapes[name])[1:-1],
                "dtype": dtypes.name(dtype),
                "fill": _fill(op, name),
            }
        elif name in _POSITIONS and isinstance(argument, int):
            field["new"], field["usual"] = {"kind": "scalar"}, False
        else:
            is_known = not any(isinstance(leaf, Example) for leaf in leaves(argument))
            field["text"] = show_argument(argument) if is_known else "[]"
        fields.append(field)
    return fields


def _kind(parameter: str, argument: object) -> str:
    return "constant" if parameter in _TABLES else getattr(argument, "kind", "input")


def _fill(op: Op, parameter: str) -> str:
    fill = _TABLES.get(parameter, "random")
    return f"HF {fill}" if parameter in _TABLES and op.short_name.endswith("_hf") else fill


def _position_axis(op: Op, parameter: str, operand: Example) -> int | None:
    """The axis that a position indexes, counted from the last."""
    if operand.kind == "state":
        return 2
    has_position = any(name in op.signature.parameters for name in _POSITIONS)
    return 1 if has_position and parameter in _TABLES else None


def _guessed_shapes(
    graph: Graph, op: Op, example: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Shape]:
    """The example's shapes, changed as the real tensors differ from it, until the op takes them."""
    seen: dict[tuple[int, int], Any] = {}
    alike: dict[Shape, Shape] = {}
    for name, real in arguments.items():
        if isinstance(real, Value) and isinstance(example.get(name), Example):
            alike.setdefault(example[name].shape, real.shape)
            pairs = zip(example[name].shape[::-1], real.shape[::-1], strict=False)
            seen = {(axis, was): size for axis, (was, size) in enumerate(pairs)} | seen
    missing = {name: a for name, a in arguments.items() if isinstance(a, Example)}
    guesses: dict[tuple[int, int], list[Any]] = {}
    context = max([_CACHE_LENGTH, *(dim.max for dim in graph.dims.values())])
    for name, operand in missing.items():
        for axis, was in enumerate(operand.shape[::-1]):
            options = [
                *([seen[axis, was]] if (axis, was) in seen else []),
                *([context] if axis == _position_axis(op, name, operand) else []),
                *(size for (_, other), size in seen.items() if other == was),
                *(sizes.divide(size, 2) for (_, other), size in seen.items() if other == 2 * was),
                was,
                *(size for (other, _), size in seen.items() if other == axis),
            ]
            guesses.setdefault((axis, was), list(dict.fromkeys(options)))

    def shapes(picks: Sequence[Any]) -> dict[str, Shape]:
        picked = dict(zip(guesses, picks, strict=True))
        return {
            name: (operand.kind == "input" and alike.get(operand.shape))
            or tuple(picked[key] for key in enumerate(operand.shape[::-1]))[::-1]
            for name, operand in missing.items()
        }

    tries = list(map(shapes, itertools.islice(itertools.product(*guesses.values()), _MAX_GUESSES)))
    for guess in tries if len(tries) > 1 else ():
        trial = graph.derive(graph.nodes, ())
        trial.values = dict(graph.values)
        with contextlib.suppress(LabError):
            new = {
                name: trial.input(trial.unique_name(name), shape, missing[name].dtype)
                for name, shape in guess.items()
            }
            trial.add_node(op, (), {**arguments, **new})
            return guess
    return tries[0]
