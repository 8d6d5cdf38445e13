"""Static int8 linears and convolutions: bytes whose scales and zero points are fixed at export.

In ET-VK's names, q8ta is an 8-bit activation with one scale for the tensor, and q8csw an 8-bit
symmetric weight with one for each output channel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Shape
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.views import View
from .aligned_operands import aligned
from .cases import Case, Example, tensor, weight
from .convolution import Convolution, conv_with_clamp, convolution_shape, lower_convolution
from .epilogues import NO_EPILOGUE, Epilogue
from .int8_pointwise import byte_tensor, need_parameters, quantize
from .matmul import contract, row_sums
from .quantization import BYTE_LIMITS, Affine, lower_affine, quantize_code
from .registry import ANY_TENSOR, Need, Op, Spec, register
from .windows import per_axis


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
        call = Convolution(x, filters, None, *geometry, self.transposed, self.output_padding)
        return call._replace(zero_point=self.input_zero_point)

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
        x, real = quantize(x, call.input_scale, call.input_zero_point), x.dtype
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
    return quantize(y, call.output_scale, call.output_zero_point, call.limits)


def _product_shape(rank: int, quantizes: bool, need: Need, call: Int8Product) -> Spec:
    x, weights, groups = call.x, call.weights, call.groups
    need_parameters(need, call.input_scale, call.input_zero_point)
    if quantizes:
        need_parameters(need, call.output_scale, call.output_zero_point)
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


def _lower_product(
    build: Builder, out: View, call: Int8Product, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    x, zero, channels = call.x, call.input_zero_point, call.channels
    if x.dtype.is_floating_point:
        x = build.scratch("levels", x.shape, torch.int8, layout=Layout(x.format.storage))
        lower_affine(
            build, x, Affine(call.x, x.shape, call.input_scale, zero, x.dtype, BYTE_LIMITS)
        )
    scales = call.weight_scales.remap((channels,), lambda i: [sizes.remainder(i, call.scale_count)])
    operands = {"weight_scale": call.per_channel(scales, channels)}
    scale = f"precise_multiply(weight_scale, {glsl.literal(float(call.input_scale))})"
    value = f"precise_multiply(float(product0), {scale})"
    if call.bias is not None:
        value, operands["bias"] = f"{value} + bias", call.per_channel(call.bias, channels)
    if call.output_scale is None:
        epilogue = epilogue.converted("float", value, **operands)
    else:
        level = quantize_code(value, call.output_scale, call.output_zero_point, call.limits)
        epilogue = epilogue.converted("int", f"int({level})", **operands)
    if call.kernel_size:
        lower_convolution(build, out, call.convolution(x, call.filters()), epilogue)
        return
    weights = aligned(build, call.filters(), 16)
    sums = row_sums(build, weights) if zero else None
    epilogue = epilogue.after(f"product0 -= {zero} * weight_sum;", weight_sum=sums)
    x, weights = (view.reshape(1, *view.shape) for view in (x.rows(), weights))
    contract(build, out, x, weights, epilogue)


_PRODUCT: dict[str, Any] = {
    "features": replace(
        ANY_TENSOR,
        supports_prepacking=True,
        check=lambda call: None if call.weights.kind == "constant" else "its weights must be fixed",
    ),
    "lower": _lower_product,
    "takes_epilogue": True,
}
_FIELDS = inspect.signature(Int8Product).parameters


def _reference(names: Iterable[str], **fixed: Any) -> Callable[..., torch.Tensor]:
    """A reference that takes these fields of `Int8Product`."""
    signature = inspect.Signature([_FIELDS[name] for name in names])

    def reference(*args: Any, **kwargs: Any) -> torch.Tensor:
        return _product_reference(Int8Product(**signature.bind(*args, **kwargs).arguments, **fixed))

    reference.__signature__ = signature  # type: ignore[attr-defined]
    return reference


def _register_product(name: str, arguments: str, *cases: Case, **fixed: Any) -> Op:
    """`arguments` names the fields of `Int8Product` that the op takes after the first six."""
    return register(
        f"et_vk.{name}",
        _reference([*list(_FIELDS)[:6], *arguments.split()], **fixed),
        parse=partial(Int8Product, **fixed),
        shape=partial(_product_shape, 2 if "conv2d" in name else 0, "output_scale" in arguments),
        cases=cases,
        **_PRODUCT,
    )


def _case(x: Example, weights: tuple[int, ...], *window: Any, **keywords: Any) -> Case:
    """A window is the kernel size, and the arguments that follow it."""
    channels = sizes.round_up(weights[0 if len(weights) == 2 else -1], 4)
    sums, scales = weight(channels, dtype=torch.int32), weight(channels, low=1e-3, high=4e-3)
    output = (0.07, 9) if x.dtype == torch.int8 else ()
    data = weight(*weights, dtype=torch.int8, low=-127, high=128)
    return Case(x, 0.02, -17, data, sums, scales, *output, weight(channels), *window, **keywords)


_LINEAR = "output_scale output_zero_point bias activation"
_WINDOW = "output_scale output_zero_point bias kernel_size stride padding"
_CONVOLUTION = f"{_WINDOW} dilation groups activation"
_IMAGE = byte_tensor(2, 6, 7, 9)

INT8_PRODUCT = Op("lab.int8_product.default", _reference(_FIELDS), parse=Int8Product, **_PRODUCT)
"""What a traced model's linears and convolutions become: any rank, and any clamp after them."""

INT8_PRODUCTS = {
    INT8_PRODUCT,
    _register_product("linear_q8ta_q8csw", "bias", _case(tensor(2, 5, 36), (13, 36))),
    _register_product(
        "q8ta_linear", _LINEAR, _case(byte_tensor(9, 48), (13, 48), activation="relu")
    ),
    _register_product("q8ta_linear_gemv", _LINEAR, _case(byte_tensor(1, 67), (13, 67))),
    _register_product(
        "q8ta_conv2d", _CONVOLUTION, _case(_IMAGE, (10, 20), [3, 2], [2, 1], [1, 2], [1, 2], 2)
    ),
    _register_product(
        "q8ta_conv2d_pw", _CONVOLUTION, _case(byte_tensor(1, 16, 3, 5), (7, 16), [1, 1])
    ),
    _register_product(
        "q8ta_conv2d_dw", _CONVOLUTION, _case(_IMAGE, (3, 2, 6), [3, 2], [2], [1], [1], 6, "relu")
    ),
    _register_product(
        "q8ta_conv2d_transposed",
        f"{_WINDOW} output_padding dilation groups activation",
        _case(_IMAGE, (10, 20), [3, 2], [2, 1], [1, 0], [1, 0], [1, 2], 2),
        transposed=True,
    ),
}
