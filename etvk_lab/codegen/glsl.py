"""Dtypes, numbers and sizes as GLSL."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import sympy
import torch

from ..base import sizes
from ..base.sizes import Size
from .views import Index

# In memory: the scalar type, its vector, and the image format.
STORED = {
    torch.float32: ("float", "vec4", "rgba32f"),
    torch.float16: ("float16_t", "f16vec4", "rgba16f"),
    torch.bfloat16: ("uint16_t", "u16vec4", "rgba16ui"),  # the upper half of a float's bits
    torch.int32: ("int", "ivec4", "rgba32i"),
    torch.uint32: ("uint", "uvec4", "rgba32ui"),  # an int32's bits, for a template that asks
    torch.int64: ("int64_t", "i64vec4", ""),
    torch.int8: ("int8_t", "i8vec4", "rgba8i"),
    torch.uint8: ("uint8_t", "u8vec4", "rgba8ui"),
}
VECTORS = {"float": "vec4", "int": "ivec4", "int64_t": "i64vec4"}
ROUNDING = {torch.float16: "round_half", torch.bfloat16: "round_bfloat"}
"""For each narrow float, the function that rounds a float to its nearest value."""


def value_type(dtype: torch.dtype) -> str:
    """The type that shaders compute in. Halves are floats there, and a bool is the int 0 or 1."""
    return "float" if dtype.is_floating_point else "int64_t" if dtype == torch.int64 else "int"


def cast(code: str, dtype: torch.dtype) -> str:
    """Convert any scalar to `dtype`'s values as PyTorch does: narrow integers wrap."""
    pattern = {
        torch.bool: "int(bool({}))",
        torch.int8: "bitfieldExtract(int({}), 0, 8)",
        torch.uint8: "(int({}) & 255)",
    }
    return pattern.get(dtype, value_type(dtype) + "({})").format(code)


def symbol_name(symbol: sizes.Bounded) -> str:
    """A user's name for a dim never reaches GLSL unless it is a plain word."""
    if isinstance(symbol, Index):
        return symbol.name
    plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", symbol.name)
    return f"size_{symbol.name if plain else symbol.name.encode().hex()}"


def _quotient(quotient: Any) -> str:
    signed = any(sizes.bounds(part)[0] < 0 for part in quotient.args)
    return "floor_divide({}, {})" if signed else "divide({}, {})"


def literal(value: object) -> str:
    """GLSL for a number or a size. Text is taken to be GLSL already."""
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, int) and abs(value) > sizes.INT_MAX:
        if value == -(2**31):
            return "(-2147483647 - 1)"
        return f"int64_t({value % 2**64:#x}ul)"
    if isinstance(value, int | sympy.Basic):
        return sizes.to_code(value, symbol_name, _quotient)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        if math.isnan(single):
            return "NAN"
        digits = "INFINITY" if math.isinf(single) else str(abs(single))
        return f"(-{digits})" if math.copysign(1, single) < 0 else digits
    return str(value)


def constant(value: Size | float, dtype: torch.dtype) -> str:
    """A Python number or a size as a value of `dtype`."""
    if isinstance(value, sympy.Basic):
        return cast(literal(value), dtype)
    if dtype.is_floating_point:
        return literal(float(value))
    if dtype == torch.bool:
        return literal(bool(value))
    wrapped = torch.tensor(int(value)).to(dtype).item()
    return f"int64_t({literal(wrapped)})" if dtype == torch.int64 else literal(wrapped)
