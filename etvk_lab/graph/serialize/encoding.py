"""Sizes, arguments and options as JSON, and back. docs/saving.md specifies these forms."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import sympy
import torch

from ...base import sizes
from ...base.capabilities import Limits
from ...base.errors import LabError, suggest
from ...base.options import Layout, Options, SavedFolder
from ...base.sizes import Bounded, Size
from ..nodes import Value

# Each operator's name in a file, with its SymPy class and the function that builds it.
_OPERATORS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "+": (sympy.Add, sympy.Add),
    "*": (sympy.Mul, sympy.Mul),
    "//": (sizes.Quotient, sizes.divide),
    "min": (sizes.Minimum, sizes.minimum),
    "max": (sizes.Maximum, sizes.maximum),
    "==": (sympy.Eq, sympy.Eq),
    "!=": (sympy.Ne, sympy.Ne),
    "<": (sympy.Lt, operator.lt),
    "<=": (sympy.Le, operator.le),
    ">": (sympy.Gt, operator.gt),
    ">=": (sympy.Ge, operator.ge),
}
_ENUMERATIONS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def look_up(table: Mapping[str, Any], name: object, what: str) -> Any:
    if not isinstance(name, str) or name not in table:
        raise LabError(f"There is no {what} named {name!r}.{suggest(name, table)}")
    return table[name]


def encode_size(size: Size) -> Any:
    """An int, a symbol's name, or a list such as `["*", 2, "S"]`."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return size.name
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return ["*", *[encode_size(size.base)] * int(size.exp)]
    for name, (kind, _) in _OPERATORS.items():
        if isinstance(size, kind):
            return [name, *map(encode_size, size.args)]
    raise LabError(f"{size} is not an integer expression, so it cannot be saved.")


def decode_size(size: object, symbols: Mapping[str, Bounded]) -> Size:
    if type(size) is int:
        return size
    if not isinstance(size, list):
        return look_up(symbols, size, "dim or scalar")
    _, build = look_up(_OPERATORS, size[0], "operator")
    # Only ints and symbols may reach SymPy, which would evaluate a string as Python.
    result = build(*(decode_size(part, symbols) for part in size[1:]))
    return sizes.simplify(result) if isinstance(result, sympy.Expr) else result


def decode_enumeration(kind: str, name: object) -> Any:
    members = {key: item for key, item in vars(torch).items() if type(item) is _ENUMERATIONS[kind]}
    return look_up(members, name, kind)


def encode_argument(argument: object) -> Any:
    """What JSON lacks becomes an object whose one key tells its kind."""
    if isinstance(argument, Value):
        return {"value": argument.name}
    if isinstance(argument, float) and not math.isfinite(argument):
        return {"float": str(argument)}
    if argument is None or isinstance(argument, bool | int | float | str):
        return argument
    if isinstance(argument, list | tuple):
        return list(map(encode_argument, argument))
    if isinstance(argument, dict):
        return {"dict": {key: encode_argument(item) for key, item in argument.items()}}
    if isinstance(argument, complex):
        return {"complex": encode_argument([argument.real, argument.imag])}
    if argument is sympy.true or argument is sympy.false:
        return bool(argument)
    if isinstance(argument, sympy.Basic):
        return {"size": encode_size(argument)}
    for kind, enumeration in {**_ENUMERATIONS, "device": torch.device}.items():
        if isinstance(argument, enumeration):
            return {kind: str(argument).removeprefix("torch.")}
    raise LabError(f"An argument of type {type(argument).__name__} cannot be saved.")


def decode_argument(
    argument: object, values: Mapping[str, Value], symbols: Mapping[str, Bounded]
) -> Any:
    def decode(item: object) -> Any:
        if isinstance(item, list):
            return list(map(decode, item))
        if not isinstance(item, dict):
            return item
        [(kind, content)] = item.items()
        if kind in _ENUMERATIONS:
            return decode_enumeration(kind, content)
        return look_up(decoders, kind, "kind of argument")(content)

    decoders: dict[str, Callable[[Any], Any]] = {
        "value": lambda name: look_up(values, name, "earlier value"),
        "size": lambda size: decode_size(size, symbols),
        "float": float,
        "complex": lambda parts: complex(*decode(parts)),
        "dict": lambda items: {key: decode(item) for key, item in items.items()},
        "device": torch.device,
    }
    return decode(argument)


class LayoutEntry(TypedDict):
    storage: str
    packing: str
    pad: list[list[int | str]]
    """Pairs, because a key may be an axis, and JSON's keys are strings."""


def encode_layout(layout: Layout) -> LayoutEntry:
    pad = [[axis, multiple] for axis, multiple in layout.pad.items()]
    return {"storage": layout.storage, "packing": layout.packing, "pad": pad}


def decode_layouts(layouts: Mapping[str, Any]) -> dict[str, Layout]:
    return {
        name: Layout(**{**fields, "pad": dict(fields.get("pad", ()))})
        for name, fields in layouts.items()
    }


def normal_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same keywords, checked, and each in its normal form."""
    checked = Options.from_keywords(options)
    return {name: getattr(checked, name) for name in options}


def encode_options(options: Mapping[str, Any]) -> dict[str, Any]:
    def encode(option: object) -> Any:
        if isinstance(option, Layout):
            return encode_layout(option)
        if isinstance(option, SavedFolder):
            return str(option)
        if isinstance(option, Limits):
            return encode(dataclasses.asdict(option))
        if isinstance(option, dict):
            return {key: encode(item) for key, item in option.items()}
        return sorted(option) if isinstance(option, frozenset) else option

    return encode(normal_options(options))


def decode_options(options: Mapping[str, Any]) -> dict[str, Any]:
    decoded = dict(options)
    if "layouts" in options:
        decoded["layouts"] = decode_layouts(options["layouts"])
    if "limits" in options:
        decoded["limits"] = Limits(**options["limits"])
    return normal_options(decoded)
