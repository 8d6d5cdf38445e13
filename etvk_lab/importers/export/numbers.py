"""Python's arithmetic on sizes, as it appears in an exported graph.

Integers and comparisons stay expressions, and cost no node. A float becomes a 0-d tensor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._ops import OpOverload

from ...base import sizes
from ...base.errors import LabError
from ...graph.inference import infer
from ...graph.nodes import Value, leaves
from ...ops import registry
from ...ops.scalars import as_integer

aten = torch.ops.aten

_ON_TENSORS = {
    **{
        name: f"{name}.Tensor" for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")
    },
    "truediv": "div.Tensor",
    "floordiv": "floor_divide",
    "mod": "remainder.Tensor",
    "pow": "pow.Tensor_Tensor",
    "sym_min": "minimum",
    "sym_max": "maximum",
    "and_": "logical_and",
    "or_": "logical_or",
    "sym_not": "logical_not",
}
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    "sym_float": lambda number: number,
}


class Numbers:
    def __init__(self, add: Callable[..., Any]) -> None:
        self._add = add
        """`add(overload, *args, **kwargs)` puts a call in the graph."""
        self._fractions: dict[Value, Any] = {}
        """The floats that are ratios of sizes, from which an integer can be had again."""

    def call(self, function: Any, args: list[Any], example: Any) -> Any:
        """`example` is export's result, which tells floats from integers."""
        name = function.__name__
        if name == "sym_sum":
            return sizes.expand(sum(leaves(args)))
        if name in ("floor", "ceil", "trunc", "sym_int", "round") and not _is_float(example):
            return self._rounded(name, args[0])
        if not _is_float(example) and not any(isinstance(a, Value | float) for a in args):
            return self._integer(name, args)
        result = self._on_tensors(name, args)
        fractions = list(map(self._fraction, args))
        if name in _EXACT and None not in fractions:
            self._fractions[result] = _EXACT[name](*fractions)
        return result

    def _integer(self, name: str, args: list[Any]) -> Any:
        op = registry.REGISTRY.get(f"sym.{name}.default")
        if op is None:
            raise LabError(f"the lab cannot apply {name} to a dynamic size; use + - * // or %")
        result = infer(op, dict(zip(op.signature.parameters, args, strict=True)))[0]
        return sizes.simplify(result) if isinstance(result, sympy.Expr) else result

    def _fraction(self, number: object) -> Any:
        if isinstance(number, Value):
            return self._fractions.get(number)
        if isinstance(number, float):  # products with any others are rounded
            return sympy.Rational(number) if (number * 1024).is_integer() else None
        return sympy.sympify(as_integer(number))

    def _rounded(self, name: str, number: object) -> Any:
        fraction = self._fraction(number)
        if fraction is None:
            raise LabError(
                "a size comes from a float that the lab cannot follow exactly. "
                "Compute it with integers, as in S * 3 // 10"
            )
        top, bottom = map(sizes.simplify, fraction.as_numer_denom())
        down, up = sizes.divide(top, bottom), sizes.divide_up(top, bottom)
        if name == "round":  # to the nearest, and a tie to the even one
            near = sizes.divide(2 * top + bottom, 2 * bottom)
            tie = as_integer(sizes.equal(sizes.remainder(2 * top + bottom, 2 * bottom), 0))
            return sizes.expand(near - tie * sizes.remainder(near, 2))
        towards_zero = sizes.maximum(down, sizes.minimum(up, 0))
        return {"floor": down, "ceil": up}.get(name, towards_zero)

    def tensor(self, number: object, dtype: torch.dtype = torch.float32) -> Value:
        if isinstance(number, Value):
            return number
        return self._add(aten.scalar_tensor.default, as_integer(number), dtype=dtype)

    def _on_tensors(self, name: str, args: list[Any]) -> Value:
        tensors = list(map(self.tensor, args))
        if name == "sym_float":
            return tensors[0]
        aten_name = _ON_TENSORS.get(name, name.rpartition("sym_")[2])
        try:
            overload = registry.torch_op(f"aten.{aten_name}")
        except AttributeError:
            raise LabError(f"the lab cannot apply {name} to a dynamic float") from None
        return self._add(overload, *tensors)

    def pass_floats(
        self, overload: OpOverload, args: list[Any], kwargs: Any, dtype: torch.dtype
    ) -> Any:
        """Call an op with 0-d tensors where the model passed it floats."""
        packet, cast = overload.overloadpacket, functools.partial(self._cast, dtype=dtype)
        if packet is aten.scalar_tensor:
            return cast(args[0])
        if packet in (aten.full, aten.full_like, aten.new_full):
            shape = args[0].shape if packet is aten.full_like else args[-2]
            return self._add(aten.expand.default, cast(args[-1]), list(shape))
        for other in (overload, *(getattr(packet, name) for name in packet.overloads())):
            tensors = ["Tensor" in str(argument.type) for argument in other._schema.arguments]
            pairs = list(zip(args, tensors, strict=False))
            rest = [*(a for a, is_tensor in pairs if not is_tensor), *kwargs.values()]
            alike = len(tensors) == len(overload._schema.arguments) and not other._schema.is_mutable
            if alike and not any(isinstance(a, Value) for a in leaves(rest)):
                given = (self.tensor(a) if wanted and a is not None else a for a, wanted in pairs)
                return cast(self._add(other, *given, **kwargs))
        raise LabError(
            f"{overload} takes a float that changes from call to call, and has no form that "
            "takes a tensor there. Apply it to the tensor yourself"
        )

    def _cast(self, value: Value, dtype: torch.dtype) -> Value:
        same = value.dtype == dtype
        return value if same else self._add(aten._to_copy.default, value, dtype=dtype)


def _is_float(example: Any) -> bool:
    return isinstance(example, float | torch.SymFloat)
