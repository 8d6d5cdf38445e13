"""Floats to integers and back: q = clamp(round(x / scale) + zero), and x = (q - zero) * scale.

Every form of these ops gives one scale to each block of a tensor. They differ in how they say so.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..base import dtypes, sizes
from ..base.sizes import Shape, Size
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor, weight
from .formulas import Formula
from .registry import ANY_TENSOR, REGISTRY, Need, Operand, Spec, register

BYTE_LIMITS = (-128, 127)


class Affine(NamedTuple):
    """One call in common terms. `scale` and `zero` are numbers, or have one element to a block."""

    x: Any
    block: Sequence[Size]
    scale: Any
    zero: Any
    dtype: torch.dtype
    limits: tuple[int, int] | None = None
    """Set to quantise."""
    adds_zero_first: bool = False
    """Whether the zero point is added before rounding. An odd one then sends ties the other way."""


def limits_of(dtype: torch.dtype | None, low: int | None, high: int | None) -> tuple[int, int]:
    whole = torch.iinfo(dtype or torch.int8)
    return whole.min if low is None else low, whole.max if high is None else high


def block_counts(shape: Sequence[Size], block: Sequence[Size]) -> Shape:
    return tuple(1 if n == b else sizes.divide(n, b) for n, b in zip(shape, block, strict=True))


def need_blocks(need: Need, x: Operand, block: Sequence[Size]) -> None:
    message = f"blocks of {sizes.show_shape(block)} must tile {sizes.show_shape(x.shape)}"
    need(len(block) == len(x.shape), message)
    for length, step, count in zip(x.shape, block, block_counts(x.shape, block), strict=True):
        need(sizes.equal(count * step, length), message)


def affine_reference(call: Affine) -> torch.Tensor:
    counts = block_counts(call.x.shape, call.block)

    def per_block(factor: Any) -> Any:
        if not isinstance(factor, torch.Tensor):
            return factor or 0
        return factor.float().reshape([n for count in counts for n in (count, 1)])

    x = call.x.float().reshape([n for pair in zip(counts, call.block, strict=True) for n in pair])
    scale, zero = per_block(call.scale), per_block(call.zero)
    if call.limits and call.adds_zero_first:
        result = (x * (1.0 / scale) + zero).round().clamp(*call.limits)
    elif call.limits:
        result = ((x * (1.0 / scale)).round() + zero).clamp(*call.limits)
    else:
        result = (x - zero) * scale
    return result.reshape(call.x.shape).to(call.dtype)


def affine_shape(need: Need, call: Affine) -> Spec:
    need_blocks(need, call.x, call.block)
    blocks = sizes.product(block_counts(call.x.shape, call.block))
    for factor in (call.scale, call.zero):
        if hasattr(factor, "shape"):
            message = f"{factor.name!r} must have {blocks} elements, one to a block"
            need(sizes.equal(sizes.product(factor.shape), blocks), message)
    return Spec(call.x.shape, call.dtype)


def quantize_code(x: str, scale: str | float, zero: str | int, limits: Sequence[int]) -> str:
    """GLSL for the level of the float `x`, as a float. The scale is GLSL or a number."""
    low, high = (glsl.literal(float(limit)) for limit in limits)
    inverse = f"precise_divide(1.0, {scale})" if isinstance(scale, str) else glsl.literal(1 / scale)
    return f"clamp(roundEven(({x}) * {inverse}) + {zero}, {low}, {high})"


def dequantize_code(level: str, scale: str | float, zero: str | int) -> str:
    return f"precise_multiply({level} - {zero}, {glsl.literal(scale)})"


def lower_affine(build: Builder, out: View, call: Affine, and_back: bool = False) -> None:
    """`and_back` leaves floats that were rounded to the quantised levels."""
    counts, operands = block_counts(out.shape, call.block), {"x": call.x}

    def block_of(*index: Size) -> list[Size]:
        places = zip(index, call.block, counts, strict=True)
        return [0 if count == 1 else sizes.divide(i, step) for i, step, count in places]

    def express(name: str, factor: Any) -> Any:
        if not isinstance(factor, View):
            return factor or 0
        operands[name] = factor.reshape(*counts).remap(out.shape, block_of)
        return f"float({name})"

    value, scale, zero = "float(x)", express("scale", call.scale), express("zero", call.zero)
    if call.limits and call.adds_zero_first:
        value = f"precise_multiply({value}, precise_divide(1.0, {scale})) + {zero}"
        value = quantize_code(value, 1.0, 0, call.limits)
    elif call.limits:
        value = quantize_code(value, scale, zero, call.limits)
    if and_back or not call.limits:
        value = dequantize_code(value, scale, zero)
    build.pointwise(out, f"result = {glsl.value_type(out.dtype)}({value});", operands)


def _reference(parse: Callable[..., Affine]) -> Callable[..., torch.Tensor]:
    """A reference with the signature of the function that reads the op's arguments."""

    def reference(*args: Any, **kwargs: Any) -> torch.Tensor:
        return affine_reference(parse(*args, **kwargs))

    reference.__signature__ = inspect.signature(parse)  # type: ignore[attr-defined]
    return reference


def _quantize_formula(
    dtype: torch.dtype, x: object, scale: object, zero: object, *rest: Any
) -> str:
    factor = scale if isinstance(scale, float) else "{1:float}"
    return quantize_code("{0:float}", factor, "{2:float}", rest[:2])


def _across(x: Any, axis: int) -> list[Size]:
    block = list(x.shape)
    block[axis] = 1
    return block


def row_block(x: Any) -> list[Size]:
    return [*[1] * (len(x.shape) - 1), *x.shape[-1:]]


_X, _Q = tensor(3, 5, 6), tensor(3, 5, 6, dtype=torch.int8, low=-128, high=128)
_BYTE = (-128, 127, torch.int8)


def _factors(*shape: int) -> tuple[Any, Any]:
    return weight(*shape, low=0.01, high=0.1), weight(*shape, dtype=torch.int32, low=-9, high=9)


def _quantize_affine(
    input: Any,
    block_size: list[int],
    scale: Any,
    zero_point: Any,
    output_dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Affine:
    limits = limits_of(output_dtype, quant_min, quant_max)
    return Affine(input, block_size, scale, zero_point, output_dtype, limits)


def _dequantize_affine(
    input: Any,
    block_size: list[int],
    scale: Any,
    zero_point: Any,
    input_dtype: torch.dtype | None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: torch.dtype | None = None,
) -> Affine:
    return Affine(input, block_size, scale, zero_point, output_dtype or torch.float32)


def _quantize_per_tensor(
    input: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Affine:
    return Affine(input, input.shape, scale, zero_point, dtype, (quant_min, quant_max))


def _dequantize_per_tensor(
    input: Any,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Affine:
    return Affine(input, input.shape, scale, zero_point, out_dtype or torch.float32)


def _quantize_per_channel(
    input: Any,
    scales: Any,
    zero_points: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Affine:
    return Affine(input, _across(input, axis), scales, zero_points, dtype, (quant_min, quant_max))


def _dequantize_per_channel(
    input: Any,
    scales: Any,
    zero_points: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Affine:
    return Affine(input, _across(input, axis), scales, zero_points, out_dtype or torch.float32)


def _quantize_per_token(
    input: Any, scales: Any, zero_points: Any, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Affine:
    return Affine(input, row_block(input), scales, zero_points, dtype, (quant_min, quant_max), True)


def _dequantize_per_token(
    input: Any,
    scales: Any,
    zero_points: Any,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    output_dtype: torch.dtype | None = None,
) -> Affine:
    return Affine(input, row_block(input), scales, zero_points, output_dtype or torch.float32)


_OPS: dict[str, tuple[Callable[..., Affine], list[Case]]] = {
    "torchao.quantize_affine": (
        _quantize_affine,
        [Case(_X, [1, 5, 2], *_factors(3, 3), torch.int8, -8, 7)],
    ),
    "torchao.dequantize_affine": (
        _dequantize_affine,
        [Case(_Q, [1, 1, 3], *_factors(3, 5, 2), torch.int8)],
    ),
    "quantized_decomposed.quantize_per_tensor": (
        _quantize_per_tensor,
        [Case(_X, 0.02, -3, *_BYTE), Case(_X, *_factors(1), 0, 255, torch.uint8)],
    ),
    "quantized_decomposed.dequantize_per_tensor": (
        _dequantize_per_tensor,
        [Case(_Q, 0.02, -3, *_BYTE)],
    ),
    "quantized_decomposed.quantize_per_channel": (
        _quantize_per_channel,
        [Case(_X, *_factors(5), 1, *_BYTE)],
    ),
    "quantized_decomposed.dequantize_per_channel": (
        _dequantize_per_channel,
        [Case(_Q, _factors(6)[0], None, -1, *_BYTE)],
    ),
    "quantized_decomposed.quantize_per_token": (
        _quantize_per_token,
        [Case(_X, *_factors(3, 5, 1), *_BYTE)],
    ),
    "quantized_decomposed.dequantize_per_token": (
        _dequantize_per_token,
        [Case(_Q, *_factors(3, 5, 1), *_BYTE)],
    ),
}
# With one scale for the tensor they are pointwise, and can join chains and epilogues.
_FORMULAS: dict[object, Formula] = {
    _quantize_per_tensor: _quantize_formula,
    _dequantize_per_tensor: dequantize_code("{0:float}", "{1:float}", "{2:float}"),
}
for _name, (_parse, _cases) in _OPS.items():
    register(
        _name,
        _reference(_parse),
        aliases=[f"{_name}.tensor"] if _name.endswith("per_tensor") else [],
        features=replace(ANY_TENSOR, input_dtypes=dtypes.NUMBERS, output_dtypes=dtypes.NUMBERS),
        parse=_parse,
        shape=affine_shape,
        lower=lower_affine,
        formula=_FORMULAS.get(_parse),
        cases=_cases,
    )
QUANTIZE = REGISTRY["quantized_decomposed.quantize_per_tensor.default"]
DEQUANTIZE = REGISTRY["quantized_decomposed.dequantize_per_tensor.default"]
QUANTIZE_BLOCKS = REGISTRY["torchao.quantize_affine.default"]
DEQUANTIZE_BLOCKS = REGISTRY["torchao.dequantize_affine.default"]
DEQUANTIZE_CHANNELS = REGISTRY["quantized_decomposed.dequantize_per_channel.default"]
