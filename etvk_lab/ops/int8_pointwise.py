"""ET-VK's static int8 ops that sum nothing: each dequantizes, computes, and quantizes again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..base import sizes
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, Example, tensor
from .formulas import pointwise
from .quantization import BYTE_LIMITS, Affine, affine_reference, dequantize_code, quantize_code
from .rearranging import pixel_shuffle
from .registry import ANY_TENSOR, Need, Operand, Spec, register
from .shapes import need_broadcast


def quantize(
    x: torch.Tensor, scale: float, zero: int, limits: tuple[int, int] = BYTE_LIMITS
) -> torch.Tensor:
    return affine_reference(Affine(x, x.shape, scale, zero, torch.int8, limits))


def _dequantize(x: torch.Tensor, scale: float, zero: int) -> torch.Tensor:
    return (x.float() - zero) * scale


def need_parameters(need: Need, scale: object, zero: object) -> None:
    need(isinstance(scale, int | float) and 0 < scale < torch.inf, "a scale must be above 0")
    need(isinstance(zero, int) and -128 <= zero <= 127, "a zero point must be from -128 to 127")


def byte_tensor(*shape: int) -> Example:
    return tensor(*shape, dtype=torch.int8, low=-128, high=128)


def _shape(need: Need, operands: Sequence[Operand], parameters: Sequence[Any]) -> Spec:
    """`parameters` are scales and zero points by turns."""
    for scale, zero in zip(parameters[::2], parameters[1::2], strict=True):
        need_parameters(need, scale, zero)
    shape = sizes.broadcast(*(x.shape for x in operands))
    for x in operands:
        need(x.dtype == torch.int8, f"{x.name!r} must be int8")
        need_broadcast(need, x, shape, "the shapes do not broadcast")
    return Spec(shape, torch.int8)


def q8ta_add(
    input_a: torch.Tensor,
    input_b: torch.Tensor,
    input_a_scale: float,
    input_a_zero_point: int,
    input_b_scale: float,
    input_b_zero_point: int,
    output_scale: float,
    output_zero_point: int,
    alpha: float,
) -> torch.Tensor:
    a = _dequantize(input_a, input_a_scale, input_a_zero_point)
    b = _dequantize(input_b, input_b_scale, input_b_zero_point)
    return quantize(a + alpha * b, output_scale, output_zero_point)


def _add_formula(dtype: torch.dtype, *arguments: Any) -> str:
    a = dequantize_code("{0:float}", *arguments[2:4])
    b = dequantize_code("{1:float}", *arguments[4:6])
    scale, zero = arguments[6:8]
    return quantize_code(f"{a} + precise_multiply({{8:float}}, {b})", scale, zero, BYTE_LIMITS)


pointwise(
    "et_vk.q8ta_add",
    _add_formula,
    q8ta_add,
    shape=lambda need, *arguments: _shape(need, arguments[:2], arguments[2:8]),
    cases=[Case(byte_tensor(2, 3, 5, 7), byte_tensor(3, 1, 7), 0.02, -9, 0.03, 5, 0.037, 3, -0.7)],
)


def q8ta_relu(
    input: torch.Tensor,
    input_scale: float,
    input_zero_point: int,
    output_scale: float,
    output_zero_point: int,
) -> torch.Tensor:
    x = _dequantize(input, input_scale, input_zero_point)
    return quantize(x.relu(), output_scale, output_zero_point)


def _relu_formula(
    dtype: torch.dtype, x: object, scale: float, zero: int, new_scale: float, new_zero: int
) -> str:
    value = dequantize_code("{0:float}", scale, zero)
    return quantize_code(value, new_scale, new_zero, (new_zero, BYTE_LIMITS[1]))


pointwise(
    "et_vk.q8ta_relu",
    _relu_formula,
    q8ta_relu,
    shape=lambda need, x, *parameters: _shape(need, [x], parameters),
    cases=[Case(byte_tensor(2, 3, 5, 7), 0.02, -9, 0.013, -100)],
)


def q8ta_pixel_shuffle(
    input: torch.Tensor,
    input_scale: float,
    input_zero_point: int,
    output_inv_scale: float,
    output_zero_point: int,
    upscale_factor: int,
) -> torch.Tensor:
    x = torch.pixel_shuffle(_dequantize(input, input_scale, input_zero_point), upscale_factor)
    return quantize(x, 1 / output_inv_scale, output_zero_point)


def _shuffle_shape(need: Need, x: Operand, *arguments: Any) -> Spec:
    *parameters, factor = arguments
    need(len(x.shape) >= 3 and factor > 0, "it takes x [..., C, H, W] and a positive factor")
    *batch, channels, height, width = _shape(need, [x], parameters).shape
    need(sizes.divisible(channels, factor**2), f"{factor**2} must divide the channels")
    shape = (*batch, sizes.divide(channels, factor**2), height * factor, width * factor)
    return Spec(shape, torch.int8)


def _lower_shuffle(
    build: Builder,
    out: View,
    x: View,
    scale: float,
    zero: int,
    inverse: float,
    new_zero: int,
    factor: int,
) -> None:
    level = quantize_code(dequantize_code("x", scale, zero), 1 / inverse, new_zero, BYTE_LIMITS)
    build.pointwise(out, f"result = int({level});", {"x": pixel_shuffle(build, out, x, factor)})


register(
    "et_vk.q8ta_pixel_shuffle",
    q8ta_pixel_shuffle,
    features=ANY_TENSOR,
    shape=_shuffle_shape,
    lower=_lower_shuffle,
    cases=[Case(byte_tensor(2, 12, 3, 5), 0.02, -9, 41.0, 3, 2)],
)
