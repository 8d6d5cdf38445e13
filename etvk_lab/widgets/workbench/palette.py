"""The ops on offer, and the fields and sockets that a node's parameters make."""

from __future__ import annotations

import inspect
from typing import NotRequired, TypedDict

from ...base.errors import LabError
from ...graph.nodes import Node, Value
from ...ops.cases import Example
from ...ops.registry import REGISTRY, Op
from ..base import Payload
from .notation import show_argument

_COMMON = (
    *("linear", "add", "mul", "silu", "gelu", "rms_norm", "softmax", "apply_rotary_emb"),
    *("sdpa_with_kv_cache", "view", "permute", "slice", "cat", "embedding", "conv2d"),
    *("batch_norm", "relu", "max_pool2d", "flatten"),
)


class Field(TypedDict):
    parameter: str
    tensor: bool
    optional: bool
    usual: bool
    """Whether it is at the op's default."""
    text: NotRequired[str]
    new: NotRequired[dict[str, str]]
    """In place of `text`: the fields of a `Declaration`."""


def catalogue() -> list[Payload]:
    """Every op that runs on Vulkan or as host arithmetic, the user's own first."""

    def rank(op: Op) -> tuple[bool, int, bool, str, bool]:
        is_rare = op.name.startswith("sym.") or op.short_name.startswith("_")
        is_variant = not op.name.endswith((".Tensor", ".default", ".int", ".using_ints"))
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


def node_fields(node: Node) -> list[Field]:
    return [
        field(node.op, parameter, argument) | {"text": show_argument(argument)}
        for parameter, argument in node.arguments.items()
    ]


def field(op: Op, parameter: str, argument: object) -> Field:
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
