"""Integers that the host computes, so that shapes and positions never wait on the GPU."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .. import dtypes, sizes
from ..errors import LabError
from ..sizes import INT_MAX, Size
from .registry import Need, OpFeatures, Unknown, register

_HOST = OpFeatures(dtypes.ALL, dtypes.ALL, supports_highdim=True)


def on_host(*ignored: Any) -> None:
    """The `lower` of an op that needs no dispatch, because its result is an expression."""


def _binary(
    name: str, plain: Callable[..., Any], symbolic: Callable[..., Any] | None = None
) -> None:
    def reference(a: int, b: int) -> int:
        return plain(a, b)

    def shape(need: Need, a: Size, b: Size) -> Size:
        need(all(isinstance(x, int | sympy.Expr) for x in (a, b)), "it takes two integers")
        if plain in (operator.floordiv, operator.mod):
            need(sympy.Ne(b, 0), "the divisor must not be zero")
        return (symbolic or plain)(a, b)

    register(f"sym.{name}", reference, features=_HOST, lower=on_host, shape=shape)


for _name in ("add", "sub", "mul", "lt", "le", "gt", "ge"):
    _binary(_name, getattr(operator, _name))
_binary("floordiv", operator.floordiv, sizes.divide)
_binary("mod", operator.mod, sizes.remainder)
_binary("eq", operator.eq, sizes.equal)
_binary("ne", operator.ne, sympy.Ne)
_binary("sym_min", min, sizes.minimum)
_binary("sym_max", max, sizes.maximum)

register(
    "aten.sym_size.int",
    features=_HOST,
    lower=on_host,
    shape=lambda need, x, dim: x.shape[dim],
)
register(
    "aten.sym_numel", features=_HOST, lower=on_host, shape=lambda need, x: sizes.product(x.shape)
)


def _assert_scalar(need: Need, condition: Any, message: str) -> tuple[()]:
    need(condition, message)
    return ()


def _constrain(need: Need, size: Size, low: int | None, high: int | None) -> tuple[()]:
    need(low is None or size >= low, f"{size} must be at least {low}")
    need(high is None or size <= high, f"{size} must be at most {high}")
    return ()


register("aten._assert_scalar", features=_HOST, lower=on_host, shape=_assert_scalar)
register("aten.sym_constrain_range", features=_HOST, lower=on_host, shape=_constrain)
register(
    "aten.sym_constrain_range_for_size",
    features=_HOST,
    lower=on_host,
    shape=lambda need, size, low, high: _constrain(need, size, low or 0, high),
)


def _item(x: torch.Tensor, min: int = -INT_MAX, max: int = INT_MAX) -> int:
    return int(x.item())


def _item_shape(need: Need, x: Any, low: int, high: int) -> Unknown:
    need(
        not x.dtype.is_floating_point, "only an integer can become a scalar; keep floats in tensors"
    )
    need(sizes.equal(sizes.product(x.shape), 1), "the tensor must have one element")
    return Unknown(low, high)


ITEM = register(
    "aten.item",
    _item,
    aliases=["aten._local_scalar_dense"],
    shape=_item_shape,
    refusal="the host must wait for this value (select_as_symint reads a graph input without waiting)",
)


def _select_as_symint(
    x: torch.Tensor, dim: int = 0, index: int = 0, min: int = -INT_MAX, max: int = INT_MAX
) -> int:
    return int((x.select(dim, index) if x.dim() else x).item())


def _select_shape(need: Need, x: Any, dim: int, index: int, low: int, high: int) -> Unknown:
    if x.kind != "input" or x.dtype not in dtypes.INTEGERS:
        raise LabError(f"it reads an integer graph input, and {x.name!r} is not one; use item")
    length = x.shape[dim] if x.shape else 1
    need(sizes.equal(sizes.product(x.shape), length), "the selection must be one element")
    need((index if index >= 0 else -index - 1) < length, f"index {index} is outside the tensor")
    return Unknown(low, high)


SELECT_AS_SYMINT = register(
    "et_vk.select_as_symint", _select_as_symint, features=_HOST, lower=on_host, shape=_select_shape
)
