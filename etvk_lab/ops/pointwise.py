"""Pointwise ops: one line each. The functions that the formulas call are in `prelude.glsl`."""

from __future__ import annotations

from typing import Any

import torch

from .cases import Case, tensor
from .formulas import Formula, pointwise, typed

_X, _Y = tensor(2, 3, 5, 7), tensor(3, 1, 7)
_MASK = tensor(5, 1, dtype=torch.bool)
_INTEGERS = tensor(3, 5, dtype=torch.int32, low=-99, high=99)
_COUNTS = tensor(5, dtype=torch.int32, low=1, high=9)


def _op(names: str, formula: Formula, *example: Any, **keywords: Any) -> None:
    """`names` share a formula, and an example call."""
    for name in names.split():
        pointwise(f"aten.{name}", formula, cases=[Case(*example or [_X], **keywords)])


def _binary(name: str, formula: Formula, x: Any = _X, y: Any = _Y, number: Any = 2.5) -> None:
    _op(f"{name}.Tensor", formula, x, y)
    _op(f"{name}.Scalar", formula, x, number)


# Arithmetic

_DIVISIONS = {
    None: "precise_divide({0}, {1})",
    "trunc": typed(
        "trunc(precise_divide({0:rounded}, {1:rounded}))", "integer_trunc_quotient({0}, {1})"
    ),
    "floor": typed("floor_quotient({0:rounded}, {1:rounded})", "integer_floor_quotient({0}, {1})"),
}
_REMAINDER = typed("floor_remainder({0:rounded}, {1:rounded})", "integer_floor_remainder({0}, {1})")
_FMOD = typed("trunc_remainder({0:rounded}, {1:rounded})", "integer_trunc_remainder({0}, {1})")
_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "precise_sqrt({0})",
    -0.5: "precise_rsqrt({0})",
}


def _divide(dtype: torch.dtype, x: object, y: object, mode: str | None) -> str:
    formula = _DIVISIONS[mode]
    return formula(dtype) if callable(formula) else formula


def _power(dtype: torch.dtype, base: Any, exponent: Any) -> str:
    integers = "long_power" if dtype == torch.int64 else "int_power"
    function = "precise_pow" if dtype.is_floating_point else integers
    return _POWERS.get(exponent, function + "({0}, {1})")


_binary("add", "{0} + {2} * {1}")
_binary("sub", "{0} - {2} * {1}")
_binary("rsub", "{1} - {2} * {0}")
_binary("mul", "{0} * {1}")
_binary("div", _DIVISIONS[None])
_binary("remainder", _REMAINDER)
_binary("fmod", _FMOD)
_binary("copysign", "copy_sign({0}, {1})")
_op("div.Tensor_mode", _divide, _INTEGERS, _COUNTS, rounding_mode="floor")
_op("div.Scalar_mode", _divide, _INTEGERS, -7, rounding_mode="trunc")
_op("floor_divide", _DIVISIONS["floor"], _X, _Y)
_op("floor_divide.Scalar", _DIVISIONS["floor"], _INTEGERS, -7)
_op("remainder.Scalar_Tensor", _REMAINDER, -17, _COUNTS)
_op("pow.Tensor_Tensor", _power, tensor(3, 7, low=0.1), tensor(7))
_op("pow.Tensor_Scalar", _power, _X, 3)
_op("pow.Scalar", _power, 2.5, _X)
_op("square", _POWERS[2])
_op("neg", "-{0}")
_op("abs", "abs({0})")
_op("sign sgn", typed("float({0:rounded} > 0.0) - float({0:rounded} < 0.0)", "sign({0})"))
_op("reciprocal", "precise_divide(1.0, {0})")
_op("addcmul", "{0} + {3} * {1} * {2}", _X, _Y, _Y, value=0.5)
_op("addcdiv", "{0} + {3} * {1} / {2}", _X, _Y, tensor(7, low=1), value=0.5)
_op("lerp.Tensor", "lerp({0}, {1}, {2})", _X, _Y, tensor(7))
_op("lerp.Scalar", "lerp({0}, {1}, {2})", _X, _Y, 0.7)
_op("deg2rad", "radians({0})")
_op("rad2deg", "degrees({0})")

# Rounding

_op("floor", typed("floor({0:rounded})", "{0}"))
_op("ceil", typed("ceil({0:rounded})", "{0}"))
_op("trunc", typed("trunc({0:rounded})", "{0}"))
_op("round", typed("roundEven({0:rounded})", "{0}"))
_op("frac", "{0:rounded} - trunc({0:rounded})")


def _round(dtype: torch.dtype, x: object, decimals: int) -> str:
    scale = f"1e{abs(decimals)}"
    if decimals < 0:
        return f"roundEven(precise_divide({{0:rounded}}, {scale})) * {scale}"
    return f"precise_divide(roundEven({{0:rounded}} * {scale}), {scale})"


_op("round.decimals", _round, _X, decimals=1)

# Roots, exponentials and trigonometry

_POSITIVE, _UNIT = tensor(3, 5, 7, low=0.01, high=9), tensor(3, 5, 7, low=-0.99, high=0.99)

_op("sqrt", _POWERS[0.5], _POSITIVE)
_op("rsqrt", _POWERS[-0.5], _POSITIVE)
_op("hypot", "hypotenuse({0}, {1})", _X, _Y)
_op("exp", "exp({0})")
_op("exp2", "exp2({0})")
_op("expm1", "expm1({0})")
_op("log", "precise_log({0})", _POSITIVE)
_op("log2", "precise_log2({0})", _POSITIVE)
_op("log10", "0.301029996 * precise_log2({0})", _POSITIVE)
_op("log1p", "log1p({0})", _POSITIVE)
_op("logaddexp", "log_add_exp({0}, {1})", _X, _Y)
_op("xlogy.Tensor", "{0} == 0.0 && !isnan({1}) ? 0.0 : {0} * precise_log({1})", _Y, _POSITIVE)
_op("sin", "sin_cos({0}).x")
_op("cos", "sin_cos({0}).y")
_op("tan", "precise_tan({0})", _UNIT)
_op("asin", "precise_atan({0}, other_leg({0}))", _UNIT)
_op("acos", "precise_atan(other_leg({0}), {0})", _UNIT)
_op("atan", "precise_atan({0}, 1.0)")
_op("atan2", "precise_atan({0}, {1})", _X, _Y)
_op("sinh", "precise_sinh({0})")
_op("cosh", "precise_cosh({0})")
_op("tanh", "precise_tanh({0})")
_op("asinh", "precise_asinh({0})")
_op("acosh", "precise_acosh({0})", tensor(3, 5, low=1, high=9))
_op("atanh", "precise_atanh({0})", _UNIT)
_op("erf", "erf({0})")
_op("erfc", "erfc({0})")

# Comparisons and logic

for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _binary(_name, f"{{0}} {_sign} {{1}}", tensor(3, 5, 7, dtype=torch.int32), _Y, 1)
for _name, _sign in {"and": "&", "or": "|", "xor": "^"}.items():
    _binary(f"bitwise_{_name}", f"{{0}} {_sign} {{1}}", _INTEGERS, _COUNTS, 6)
    _binary(f"__{_name}__", f"{{0}} {_sign} {{1}}", _MASK, tensor(7, dtype=torch.bool), True)
    _op(f"bitwise_{_name}.Scalar_Tensor", f"{{0}} {_sign} {{1}}", 6, _INTEGERS)
    _op(
        f"logical_{_name}",
        f"bool({{0}}) {_sign * 2} bool({{1}})",
        _MASK,
        tensor(7, dtype=torch.int8),
    )


def _shift(side: str) -> Formula:
    return lambda dtype, *_: f"shift_{side}({{0}}, {{1}}, {max(8 * dtype.itemsize, 32)})"


for _name in ("left", "right"):
    _binary(f"__{_name[0]}shift__", _shift(_name), _INTEGERS, _COUNTS, 3)
    _op(f"bitwise_{_name}_shift.Tensor", _shift(_name), _INTEGERS, _COUNTS)
    _op(f"bitwise_{_name}_shift.Tensor_Scalar", _shift(_name), _INTEGERS, 3)
    _op(f"bitwise_{_name}_shift.Scalar_Tensor", _shift(_name), -99, _COUNTS)

_op("bitwise_not", lambda dtype, x: "1 - {0}" if dtype == torch.bool else "~{0}", _INTEGERS)
_op("logical_not", "!bool({0})", _MASK)
_op("isnan", typed("isnan({0})", "false"))
_op("isinf", typed("isinf({0})", "false"))
_op("isposinf", typed("{0} == INFINITY", "false"))
_op("isneginf", typed("{0} == -INFINITY", "false"))
_op("isfinite", typed("is_finite({0})", "true"))
_op("signbit", typed("sign_bit({0})", "{0} < 0"))

# Choices


def _clamp(dtype: torch.dtype, x: object, low: object, high: object) -> str:
    prefix = "nan_" if dtype.is_floating_point else ""
    formula = "{0}" if low is None else prefix + "max({0}, {1})"
    return formula if high is None else f"{prefix}min({formula}, {{2}})"


def _nan_to_num(dtype: torch.dtype, x: object, *replacements: float | None) -> str:
    if not dtype.is_floating_point:
        return "{0}"
    defaults = (0.0, torch.finfo(dtype).max, torch.finfo(dtype).min)
    nan, high, low = (
        f"{defaults[i]:.9e}" if given is None else f"{{{i + 1}}}"
        for i, given in enumerate(replacements)
    )
    return f"isnan({{0}}) ? {nan} : !isinf({{0:rounded}}) ? {{0}} : {{0}} > 0.0 ? {high} : {low}"


_MAXIMUM = typed("nan_max({0}, {1})", "max({0}, {1})")
_MINIMUM = typed("nan_min({0}, {1})", "min({0}, {1})")
_WHERE, _MASKED = "bool({0}) ? {1} : {2}", "bool({1}) ? {2} : {0}"

_op("maximum max.other clamp_min.Tensor", _MAXIMUM, _X, _Y)
_op("minimum min.other clamp_max.Tensor", _MINIMUM, _X, _Y)
_op("clamp_min", _MAXIMUM, _X, 0.5)
_op("clamp_max", _MINIMUM, _X, 0.5)
_op("fmax", typed("{0} > {1} || isnan({1}) ? {0} : {1}", "max({0}, {1})"), _X, _Y)
_op("fmin", typed("{0} < {1} || isnan({1}) ? {0} : {1}", "min({0}, {1})"), _X, _Y)
_op("clamp hardtanh", _clamp, _X, -1, 2)
_op("clamp.Tensor", _clamp, _X, None, _Y)
_op("where.self", _WHERE, _MASK, _X, _Y)
_op("where.ScalarSelf", _WHERE, _MASK, 2.5, _Y)
_op("where.ScalarOther", _WHERE, _MASK, _X, 2.5)
_op("where.Scalar", _WHERE, _MASK, 1, 2.5)
_op("masked_fill.Scalar", _MASKED, _X, _MASK, -torch.inf)
_op("masked_fill.Tensor", _MASKED, _X, _MASK, tensor())
_op("nan_to_num", _nan_to_num)

# Activations


def _gelu(dtype: torch.dtype, x: object, approximate: str) -> str:
    return "gelu_tanh({0})" if approximate == "tanh" else "gelu({0})"


_WIDE = tensor(2, 3, 5, 7, low=-90, high=90)

_op("relu", typed("nan_max({0}, 0.0)", "{0} < 0 ? 0 : {0}"))
_op("relu6", "{0} < 0 ? 0 : {0} > 6 ? 6 : {0}", _WIDE)
_op("leaky_relu", "{0} > 0.0 ? {0} : {0} * {1}", _X, 0.2)
_op("_prelu_kernel", "{0} > 0.0 ? {0} : {0} * {1}", _X, _Y)
_op("threshold", "{0:rounded} <= {1} ? {2} : {0}", _X, 0.5, -2)
_op("sigmoid", "sigmoid({0})", _WIDE)
_op("silu", "{0} * sigmoid({0})", _WIDE)
_op("gelu", _gelu)
_op("elu", "{2} * elu({0}, {1}, {3})", _X, 0.5, 2, 1.5)
_op("celu", "elu({0}, {1}, 1.0 / {1})", _X, 0.5)
_op("selu", "1.050700987 * elu({0}, 1.673263242, 1.0)")
_op("softplus", "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}", _WIDE, 0.5)
_op("mish", "{0} * precise_tanh(log1p(exp({0})))", _WIDE)
_op("log_sigmoid", "-log_add_exp(-{0}, 0.0)", _WIDE)
_op("hardsigmoid", "hard_sigmoid({0})")
_op("hardswish", "{0} * hard_sigmoid({0})")
_op("hardshrink", "abs({0:rounded}) <= {1:rounded} ? 0.0 : {0}")
_op("softshrink", "abs({0}) <= {1} ? 0.0 : {0} - copy_sign({1}, {0})")
