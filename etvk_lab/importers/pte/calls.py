"""Matches a file's calls to ops, and restores what serialising took from their arguments."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...base import dtypes
from ...base.errors import LabError
from ...base.sizes import INT_MAX
from ...graph.nodes import Value, leaves, map_arguments
from ...ops import registry
from ...ops.registry import Op
from .files import SCALAR_TYPES, Stored

_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "dim_order"}
_RESULT_DTYPES = ("dtype", "out_dtype", "output_dtype")
_EMPTY = "dim_order_ops._empty_dim_order.default"
_FILLERS = {"fill_value", "s", "value", "min", "max", "min_val", "max_val"}


class Parameter(NamedTuple):
    name: str
    type: str
    by_keyword: bool


class Target(NamedTuple):
    """An op, and the parameters in which a file lists its arguments."""

    op: Op
    parameters: tuple[Parameter, ...]


# A call that becomes two: each op, and which of the call's arguments it takes. None stands for the
# first op's result. As plain ops, the two can merge with the product before them.
PAIRS: dict[str, list[tuple[str, list[int | None]]]] = {
    "et_vk.swiglu.default": [("aten.silu.default", [0]), ("aten.mul.Tensor", [None, 1])],
}
for _name in ("add", "sub", "mul", "div"):  # from ExecuTorch 1.0
    PAIRS[f"et_vk.binary_{_name}_with_clamp.default"] = [
        (f"aten.{_name}.Tensor", [0, 1]),
        ("aten.clamp.default", [None, 2, 3]),
    ]


def _aten(name: str) -> Any:
    """The overload, or None for any name outside ATen."""
    *namespace, short, overload = name.split(".")
    packet = getattr(torch.ops.aten, short, None) if namespace in ([], ["aten"]) else None
    known = isinstance(packet, torch._ops.OpOverloadPacket) and overload in packet.overloads()
    return getattr(packet, overload) if known else None


def _schema_parameters(overload: Any) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(argument.name, str(argument.real_type), argument.kwarg_only)
        for argument in overload._schema.arguments
        if not argument.is_out
    )


def _find(name: str) -> Op:
    try:
        return registry.candidates(name)[0]
    except LabError:
        raise LabError(
            f"it calls {name}, which the lab does not know. If a library defines that op for "
            "PyTorch, import it first, and the op will run on the CPU. ET-VK's own are in "
            "executorch.backends.vulkan.custom_ops_lib. For an op that the lab exported, run its "
            "lab.custom_op first."
        ) from None


def target(name: str) -> Target:
    """A delegate writes integer arithmetic as bare names, and leaves out some namespaces."""
    if name.startswith("executorch_prim."):
        name = "aten.view.default" if ".et_view." in name else name.split(".")[1]
    if name == _EMPTY:
        name = "aten.empty.memory_format"
    overload = _aten(name) if "." in name else None
    if overload is not None:
        return Target(registry.from_torch(overload), _schema_parameters(overload))
    op = _find(name if "." in name else f"sym.{name}")
    if hasattr(op.reference, "_schema"):
        return Target(op, _schema_parameters(op.reference))
    parameters = (
        Parameter(p.name, str(p.annotation), p.kind == p.KEYWORD_ONLY)
        for p in op.signature.parameters.values()
    )
    return Target(op, tuple(parameters))


def is_out_variant(name: str) -> bool:
    overload = _aten(name)
    if overload is None:
        return name.endswith("out")
    return any(argument.is_out for argument in overload._schema.arguments)


def is_in_place(name: str) -> bool:
    short = name.split(".")[1]
    return _aten(name) is not None and short.endswith("_") and not short.endswith("__")


def functional_target(name: str) -> Target:
    """The op that returns what an out variant, or an in-place op, writes."""
    namespace, short, overload = name.split(".", 2)
    if (given := _aten(name)) is None:
        plain = overload.removesuffix("out").rstrip("_") or "default"
        found = target(f"{namespace}.{short}.{plain}")
        if namespace != "dim_order_ops":
            return found
        # These leave their dtype to the result, and concern only memory otherwise.
        placement = [Parameter("dim_order", "", True)] * 2
        return Target(found.op, (found.parameters[0], *placement))

    def essence(candidate: Any) -> list[str]:
        kept = (p for p in _schema_parameters(candidate) if p.name not in {*_PLACEMENT, "dtype"})
        return [p.type for p in kept]

    packet = getattr(torch.ops.aten, short.removesuffix("_") if is_in_place(name) else short, None)
    for candidate in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        if not candidate._schema.is_mutable and essence(candidate) == essence(given):
            return Target(registry.from_torch(candidate), _schema_parameters(given))
    raise LabError(f"it calls {name}, and PyTorch has no form of that which returns its result.")


def without_padding(op: Op, given: dict[str, Any], result: Any) -> dict[str, Any]:
    """The exporter pads 4-bit weights, with their scales and biases, to whole texels."""
    weights, scales = (given.get(name) for name in ("weights", "weight_scales"))
    if op.short_name not in ("linear_q4gsw", "linear_dq8ca_q4gsw") or not isinstance(
        result, Stored
    ):
        return {}
    if not isinstance(weights, Stored) or not isinstance(scales, Stored):
        return {}
    columns, groups = slice(result.shape[-1]), slice(None)
    parts = {
        "weights": (columns, slice(scales.shape[0] * int(given["group_size"]) // 2)),
        "weight_scales": (groups, columns),
        "weight_sums": (groups, columns),
        "bias": (columns,),
    }
    return {
        name: replace(stored, shape=tuple(stored.data[part].shape), data=stored.data[part])
        for name, part in parts.items()
        if isinstance(stored := given.get(name), Stored) and stored.data is not None
    }


def _number(parameter: Parameter, wants_float: bool, half: bool, number: Any) -> Any:
    """Numbers that Python calls equal share one entry, so a dim can arrive as 1.0."""
    if type(number) not in (int, float):
        return number
    kind = parameter.type.lower()
    if "scalartype" in kind or parameter.name.endswith("dtype"):
        return SCALAR_TYPES[int(number)]
    if abs(number) == sys.float_info.max:  # how the exporter writes an open end of a clamp
        return math.copysign(math.inf, number)
    if half and parameter.name in _FILLERS and dtypes.HALF_MAX < abs(number) < math.inf:
        return dtypes.HALF_MAX if number > 0 else -dtypes.HALF_MAX  # as constants are clamped
    is_element = "number" in kind or "tensor" in kind
    if "float" in kind or (is_element and wants_float and parameter.name != "alpha"):
        return float(number)
    return int(number) if abs(number) <= INT_MAX and number == int(number) else number


def restored(
    found: Target, arguments: Sequence[Any], dtype: torch.dtype | None
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments for the op. `dtype` is that of the declared result."""
    tensors = [a for a in leaves(arguments) if isinstance(a, Value) and a.is_tensor]
    is_float = dtype is not None and dtype.is_floating_point
    wants_float = is_float and not any(tensor.dtype.is_floating_point for tensor in tensors)
    given = {
        parameter: map_arguments(
            functools.partial(_number, parameter, wants_float, dtype == torch.float16), argument
        )
        for parameter, argument in zip(found.parameters, arguments, strict=False)
        if not (parameter.by_keyword and parameter.name in _PLACEMENT)
    }
    positional = [parameter for parameter in given if not parameter.by_keyword]
    keywords = {p.name: a for p, a in given.items() if p.by_keyword and a is not None}
    # A delegate stores every dtype argument as None.
    for name in _RESULT_DTYPES:
        own = found.op.signature.parameters.get(name)
        if own and dtype and (not tensors or tensors[0].dtype != dtype or own.default is own.empty):
            place = next((p for p in positional if p.name == name), None)
            if place is None:
                keywords.setdefault(name, dtype)
            elif given[place] is None:
                given[place] = dtype
    return [given[parameter] for parameter in positional], keywords
