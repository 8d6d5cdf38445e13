"""Integers that the host computes, so that shapes and positions never wait on the GPU."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from ..base import dtypes, sizes
from ..base.errors import LabError
from ..base.sizes import INT_MAX, Size
from .registry import Need, Operand, OpFeatures, Unknown, register

_HOST = OpFeatures(dtypes.ALL, dtypes.ALL, supports_highdim=True)


def on_host(*ignored: object) -> None:
    """The `lower` of an op that needs no dispatch, because its result is an expression."""


def as_integer(number: Any) -> Any:
    """A comparison as a size that is 0 or 1. Any other number stays as it is."""
    if isinstance(number, sympy.logic.boolalg.BooleanAtom):
        return int(bool(number))
    if not isinstance(number, sympy.Rel):
        return number
    gap = sizes.simplify(number.lhs - number.rhs)
    above, below = (sizes.minimum(sizes.maximum(side, 0), 1) for side in (gap, -gap))
    forms = {">": above, "<": below, ">=": 1 - below, "<=": 1 - above, "!=": above + below}
    return sizes.expand(forms.get(number.rel_op, 1 - above - below))


def _integer_shape(name: str, symbolic: Callable[..., Any], need: Need, *numbers: Size) -> Size:
    numbers = tuple(map(as_integer, numbers))
    need(all(isinstance(x, int | sympy.Expr) for x in numbers), "it takes integers")
    if name in ("floordiv", "mod"):
        need(sympy.Ne(numbers[1], 0), "the divisor must not be zero")
    if name == "pow":
        need(isinstance(numbers[1], int) and numbers[1] >= 0, "the exponent must be fixed")
    result = symbolic(*numbers)
    return bool(result) if isinstance(result, sympy.logic.boolalg.BooleanAtom) else result


def _logical(combine: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Any]:
    def symbolic(a: Size, b: Size) -> Any:
        if any(not {*sizes.bounds(x)} <= {0, 1} for x in (a, b)):
            raise LabError("it takes comparisons, not the bits of integers")
        return combine(a, b) > 0

    return symbolic


# Each op's function on ints, and on expressions.
_INTEGER_OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{
        name: (getattr(operator, name), getattr(operator, name))
        for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "neg")
    },
    "floordiv": (operator.floordiv, sizes.divide),
    "mod": (operator.mod, sizes.remainder),
    "eq": (operator.eq, sizes.equal),
    "ne": (operator.ne, sympy.Ne),
    "abs": (operator.abs, lambda a: sizes.maximum(a, -a)),
    "sym_min": (lambda a, b: min(a, b), sizes.minimum),
    "sym_max": (lambda a, b: max(a, b), sizes.maximum),
    "and_": (operator.and_, _logical(sizes.minimum)),
    "or_": (operator.or_, _logical(sizes.maximum)),
    "sym_not": (operator.not_, lambda a: sizes.equal(a, 0)),
    "sym_ite": (lambda a, b, c: b if a else c, lambda a, b, c: a * b + (1 - a) * c),
}
for _name, (_reference, _symbolic) in _INTEGER_OPS.items():
    _shape = partial(_integer_shape, _name, _symbolic)
    register(f"sym.{_name}", _reference, features=_HOST, lower=on_host, shape=_shape)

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
    need(sympy.Ne(condition, 0) if isinstance(condition, sympy.Expr) else condition, message)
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


def _item_shape(need: Need, x: Operand, low: int, high: int) -> Unknown:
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
    unsupported_reason=(
        "the host must wait for this value (select_as_symint reads a graph input at once)"
    ),
)


def _select_as_symint(
    x: torch.Tensor, dim: int = 0, index: int = 0, min: int = -INT_MAX, max: int = INT_MAX
) -> int:
    return int((x.select(dim, index) if x.dim() else x).item())


def _select_shape(need: Need, x: Operand, dim: int, index: int, low: int, high: int) -> Unknown:
    if x.kind != "input" or x.dtype not in dtypes.ALL - dtypes.FLOATS:
        raise LabError(f"it reads an integer graph input, and {x.name!r} is not one; use item")
    length = x.shape[dim] if x.shape else 1
    need(sizes.equal(sizes.product(x.shape), length), "the selection must be one element")
    need((index if index >= 0 else -index - 1) < length, f"index {index} is outside the tensor")
    return Unknown(low, high)


SELECT_AS_SYMINT = register(
    "et_vk.select_as_symint", _select_as_symint, features=_HOST, lower=on_host, shape=_select_shape
)
