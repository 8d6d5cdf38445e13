"""The ops on offer, and a first guess at a new node's arguments, drawn from the op's example."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...base import dtypes, sizes
from ...base.errors import LabError
from ...base.sizes import Shape
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, leaves, map_arguments
from ...ops.cases import Example
from ...ops.registry import REGISTRY, Op
from .notation import show_argument

_COMMON = (
    *("linear", "add", "mul", "silu", "gelu", "rms_norm", "softmax", "apply_rotary_emb"),
    *("sdpa_with_kv_cache", "view", "permute", "slice", "cat", "embedding", "convolution"),
)
_POSITIONS = ("pos", "start_pos")
_CACHE_LENGTH = 128
_MAX_GUESSES = 24


def catalogue() -> list[dict[str, Any]]:
    """Every op that runs on Vulkan or as host arithmetic, the likeliest first."""

    def rank(op: Op) -> tuple[Any, ...]:
        is_rare = op.name.startswith("sym.") or op.short_name.startswith("_")
        is_variant = not op.name.endswith((".Tensor", ".default", ".int"))
        is_common = op.short_name in _COMMON and not (is_rare or is_variant)
        place = _COMMON.index(op.short_name) if is_common else len(_COMMON)
        return place, is_rare, op.short_name, is_variant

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


def draft_fields(
    graph: Graph, op: Op, sources: Sequence[Value], chosen: Mapping[str, str]
) -> list[dict[str, Any]]:
    """A field for each parameter, with either `text` or a `new` value to declare.

    Tensors are the `chosen` ones, or else `sources` in turn, or else those named as the parameter.
    """
    case = op.cases[0] if op.cases else None
    example = op.signature.bind_partial(*case.args, **case.kwargs).arguments if case else {}
    arguments, spare = {}, list(sources)
    for name, parameter in op.signature.parameters.items():
        required = parameter.default is inspect.Parameter.empty
        argument = example.get(name, None if required else parameter.default)
        if isinstance(argument, list | tuple) and sources:
            argument = map_arguments(
                lambda a: sources[0] if isinstance(a, Example) else a, argument
            )
        if chosen.get(name) in graph.values:
            argument = graph[chosen[name]]
        elif required and name not in chosen and takes_tensor(op, name, argument) and spare:
            argument = spare.pop(0)
        elif required and name not in chosen and name in graph.values:
            is_tensor = takes_tensor(op, name, argument)
            argument = graph[name] if graph[name].is_tensor == is_tensor else argument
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
                "kind": "input" if sizes.symbols_in(*shapes[name]) else argument.kind,
                "shape": sizes.show_shape(shapes[name])[1:-1],
                "dtype": dtypes.name(dtype),
                "fill": {"cos": "cosines", "sin": "sines"}.get(name, "random")
                if len(shapes[name]) == 2
                else "random",
            }
        elif name in _POSITIONS and isinstance(argument, int):
            field["new"], field["usual"] = {"kind": "scalar"}, False
        else:
            is_known = not any(isinstance(leaf, Example) for leaf in leaves(argument))
            field["text"] = show_argument(argument) if is_known else "[]"
        fields.append(field)
    return fields


def _guessed_shapes(
    graph: Graph, op: Op, example: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Shape]:
    """The example's shapes, changed as the real tensors differ from it, until the op takes them."""
    seen: dict[tuple[int, int], Any] = {}
    for name, real in arguments.items():
        if isinstance(real, Value) and isinstance(example.get(name), Example):
            pairs = zip(example[name].shape[::-1], real.shape[::-1], strict=False)
            seen = {(axis, was): size for axis, (was, size) in enumerate(pairs)} | seen
    missing = {name: a for name, a in arguments.items() if isinstance(a, Example)}
    guesses: dict[tuple[int, int], list[Any]] = {}
    for operand in missing.values():
        for axis, was in enumerate(operand.shape[::-1]):
            options = [
                *([seen[axis, was]] if (axis, was) in seen else []),
                *([_CACHE_LENGTH] if operand.kind == "state" and axis == 2 else []),
                *(size for (_, other), size in seen.items() if other == was),
                *(sizes.divide(size, 2) for (_, other), size in seen.items() if other == 2 * was),
                was,
            ]
            guesses.setdefault((axis, was), list(dict.fromkeys(options)))

    def shapes(picks: Sequence[Any]) -> dict[str, Shape]:
        picked = dict(zip(guesses, picks, strict=True))
        return {
            name: tuple(picked[key] for key in enumerate(operand.shape[::-1]))[::-1]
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
