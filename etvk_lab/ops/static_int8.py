"""ET-VK's static int8 ops, whose tensors are bytes with a scale and a zero point fixed at export.

In their names, q8ta is an 8-bit activation with one scale for the tensor, and q8csw an 8-bit
symmetric weight with one for each output channel.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..base import sizes
from ..base.sizes import Shape
from .convolution import Convolution, conv_with_clamp, convolution_shape
from .quantization import BYTE_LIMITS, Affine, affine_reference
from .registry import Need, Spec, register
from .windows import per_axis


def _quantize(x: torch.Tensor, scale: float, zero: int, limits: Any = BYTE_LIMITS) -> torch.Tensor:
    return affine_reference(Affine(x, x.shape, scale, zero, torch.int8, limits))


def _dequantize(x: torch.Tensor, scale: float, zero: int) -> torch.Tensor:
    return (x.float() - zero) * scale


@dataclass(frozen=True)
class Int8Product:
    """The arguments of any int8 linear or convolution.

    The weights are [out channels, kernel * in channels of a group], or for a depthwise convolution
    [*kernel, channels]. The exporter pads their rows, the scales and the bias to multiples of 4.
    """

    x: Any
    input_scale: float
    input_zero_point: int
    weights: Any
    weight_sums: Any
    """Not read: the lab sums the weights itself."""
    weight_scales: Any
    output_scale: float | None = None
    """None leaves the result as floats."""
    output_zero_point: int = 0
    bias: Any = None
    kernel_size: Sequence[int] = ()
    """Empty for a linear."""
    stride: Any = 1
    padding: Any = 0
    output_padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    activation: str = "none"
    transposed: bool = False
    output_limits: Sequence[int] = BYTE_LIMITS

    @property
    def channels(self) -> int:
        return self.weights.shape[0 if len(self.weights.shape) == 2 else -1]

    @property
    def depth(self) -> int:
        """The input channels that one filter sees."""
        return sizes.divide(self.x.shape[-1 - len(self.kernel_size)], self.groups)

    @property
    def scale_count(self) -> int:
        """A transposed weight is quantized along its second axis, which all groups share."""
        return self.channels // self.groups if self.transposed else self.channels

    @property
    def limits(self) -> tuple[int, int]:
        """Of the result's levels. A relu only raises the lower one."""
        low, high = self.output_limits
        return max(low, self.output_zero_point) if self.activation == "relu" else low, high

    def convolution(self, x: Any, filters: Any) -> Convolution:
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return Convolution(x, filters, None, *geometry, self.transposed, self.output_padding)

    def filters(self) -> Any:
        """The weights, a tensor or a view, without padding and in the order that PyTorch has."""
        weights, kernel, rank = self.weights, self.kernel_size, len(self.kernel_size)
        if len(weights.shape) != 2:
            return weights.permute(-1, *range(rank)).reshape(self.channels, 1, *kernel)
        weights = weights.narrow(1, 0, sizes.product(kernel) * self.depth)
        weights = weights.reshape(self.groups, self.channels // self.groups, *kernel, self.depth)
        order = (-1, 1) if self.transposed else (1, -1)
        return weights.permute(0, *order, *range(2, 2 + rank)).reshape(*self.filter_shape)

    @property
    def filter_shape(self) -> Shape:
        if self.transposed:
            return (self.groups * self.depth, self.scale_count, *self.kernel_size)
        return (self.channels, self.depth, *self.kernel_size)

    def per_channel(self, vector: Any, count: int) -> Any:
        """The first `count` elements of a tensor or a view, to broadcast over the result."""
        return vector.narrow(0, 0, count).reshape(count, *[1] * len(self.kernel_size))


def _product_reference(call: Int8Product) -> torch.Tensor:
    """Doubles hold the integer sums exactly. The later steps round as the kernels' do."""
    x, real = call.x, torch.float32
    if x.is_floating_point():
        x, real = _quantize(x, call.input_scale, call.input_zero_point), x.dtype
    x, filters = x.double() - call.input_zero_point, call.filters().double()
    if call.kernel_size:
        geometry = (call.stride, call.padding, call.dilation, call.transposed, call.output_padding)
        sums = conv_with_clamp(x, filters, None, *geometry, call.groups)
    else:
        sums = x @ filters.T
    scales = call.weight_scales[: call.scale_count].repeat(call.channels // call.scale_count)
    y = sums.float() * (call.per_channel(scales.float(), call.channels) * call.input_scale)
    if call.bias is not None:
        y = y + call.per_channel(call.bias.float(), call.channels)
    if call.output_scale is None:
        return y.to(real)
    return _quantize(y, call.output_scale, call.output_zero_point, call.limits)


def _need_parameters(need: Need, scale: object, zero: object) -> None:
    need(isinstance(scale, int | float) and 0 < scale < torch.inf, "a scale must be above 0")
    need(isinstance(zero, int) and -128 <= zero <= 127, "a zero point must be from -128 to 127")


def _product_shape(rank: int, quantizes: bool, need: Need, call: Int8Product) -> Spec:
    x, weights, groups = call.x, call.weights, call.groups
    _need_parameters(need, call.input_scale, call.input_zero_point)
    if quantizes:
        _need_parameters(need, call.output_scale, call.output_zero_point)
    takes_floats = x.dtype.is_floating_point and not quantizes
    need(x.dtype == torch.int8 or takes_floats, "x must be int8")
    need(call.activation in ("none", "relu"), 'the activation must be "none" or "relu"')
    need(len(x.shape) == 4 if rank else len(x.shape) > 0, f"x cannot have {len(x.shape)} dims")
    if rank:
        kernel = per_axis("kernel_size", call.kernel_size, rank, 1)
        need(call.kernel_size == list(kernel), "kernel_size must be a height and a width")
    channels = x.shape[-1 - rank]
    need(isinstance(channels, int) and channels > 0, "x must have a fixed number of channels")
    need(weights.dtype == torch.int8 and 0 not in weights.shape, "the weights must hold int8")
    need(groups > 0 and channels % groups == 0, f"groups must divide {channels}")
    if len(weights.shape) == 2:
        length = sizes.product(call.kernel_size) * call.depth
        fits = weights.shape[1] in (length, sizes.round_up(length, 4))
        need(fits, f"each row of the weights must have {length} elements")
        need(call.channels % groups == 0, f"groups must divide {call.channels}")
    else:
        fits = weights.shape == (*call.kernel_size, channels) and groups == channels
        need(rank > 0 and fits, "the weights must be a matrix, or if depthwise [H, W, channels]")
    for vector, count in ((call.weight_scales, call.scale_count), (call.bias, call.channels)):
        if vector is not None:
            fits = len(vector.shape) == 1 and vector.shape[0] >= count
            need(fits and vector.dtype.is_floating_point, f"{vector.name!r} needs {count} floats")
    shape = (*x.shape[:-1], call.channels)
    if rank:
        shape = convolution_shape(need, call.convolution(x, Spec(call.filter_shape, x.dtype))).shape
    return Spec(shape, x.dtype if quantizes or takes_floats else torch.float32)


def _register_product(name: str, arguments: str, **fixed: Any) -> None:
    """`arguments` names the fields of `Int8Product` that the op takes after the first six."""
    fields = inspect.signature(Int8Product).parameters
    signature = inspect.Signature([fields[each] for each in (*[*fields][:6], *arguments.split())])
    parse = partial(Int8Product, **fixed)

    def reference(*args: Any, **kwargs: Any) -> torch.Tensor:
        return _product_reference(parse(**signature.bind(*args, **kwargs).arguments))

    reference.__signature__ = signature  # type: ignore[attr-defined]
    shape = partial(_product_shape, 2 if "conv2d" in name else 0, "output_scale" in arguments)
    register(f"et_vk.{name}", reference, parse=parse, shape=shape)


_OUTPUT = "output_scale output_zero_point bias"
_WINDOW = f"{_OUTPUT} kernel_size stride padding"
_register_product("linear_q8ta_q8csw", "bias")
for _name in ("q8ta_linear", "q8ta_linear_gemv"):
    _register_product(_name, f"{_OUTPUT} activation")
for _name in ("q8ta_conv2d", "q8ta_conv2d_pw", "q8ta_conv2d_dw"):
    _register_product(_name, f"{_WINDOW} dilation groups activation")
_register_product(
    "q8ta_conv2d_transposed",
    f"{_WINDOW} output_padding dilation groups activation",
    transposed=True,
)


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
    return _quantize(a + alpha * b, output_scale, output_zero_point)


def q8ta_relu(
    input: torch.Tensor,
    input_scale: float,
    input_zero_point: int,
    output_scale: float,
    output_zero_point: int,
) -> torch.Tensor:
    x = _dequantize(input, input_scale, input_zero_point)
    return _quantize(x.relu(), output_scale, output_zero_point)


def q8ta_pixel_shuffle(
    input: torch.Tensor,
    input_scale: float,
    input_zero_point: int,
    output_inv_scale: float,
    output_zero_point: int,
    upscale_factor: int,
) -> torch.Tensor:
    x = torch.pixel_shuffle(_dequantize(input, input_scale, input_zero_point), upscale_factor)
    return _quantize(x, 1 / output_inv_scale, output_zero_point)


for _reference in (q8ta_add, q8ta_relu, q8ta_pixel_shuffle):
    register(f"et_vk.{_reference.__name__}", _reference)
