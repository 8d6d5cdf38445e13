"""Convolutions in 1 to 3 dims, as matrix products over a view of the input's patches."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Shape, Size
from ..codegen import glsl
from ..codegen.bodies import ShaderFile, shader_file
from ..codegen.builder import Builder, is_constant
from ..codegen.dispatch import Report
from ..codegen.thread_order import each_element, each_texel
from ..codegen.views import View, lanes
from .aligned_operands import aligned, in_rows
from .cases import Case, tensor, weight
from .epilogues import NO_EPILOGUE, Epilogue
from .matmul import contract, row_sums
from .registry import Need, Op, OpFeatures, Spec, register
from .windows import Window, per_axis


class Convolution(NamedTuple):
    """The arguments of any form of convolution."""

    input: Any
    weight: Any
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    transposed: bool = False
    output_padding: Any = 0
    output_min: float | None = None
    output_max: float | None = None
    rank: int | None = None
    """The number of spatial dims, where the op's name fixes it. Such an op may omit the batch."""
    zero_point: int = 0
    """What stands for 0 in an int8 input."""

    @property
    def window(self) -> Window:
        return Window.of(self.weight.shape[2:], self.stride, self.padding, self.dilation)


def convolution_shape(need: Need, call: Convolution) -> Spec:
    x, w, groups = call.input, call.weight, call.groups
    rank = len(w.shape) - 2 if call.rank is None else call.rank
    need(len(w.shape) == rank + 2, f"the weight must have {rank + 2} dims")
    need(call.rank is not None or len(x.shape) == rank + 2, f"x must have {rank + 2} dims")
    need(1 <= rank <= 3, "the weight must be [out, in / groups, *kernel], with 1 to 3 kernel dims")
    need(len(x.shape) - rank in (1, 2), f"the input must be [batch, channels] and {rank} more dims")
    need(x.dtype == w.dtype, "the input and the weight must have one dtype")
    need(0 not in w.shape, "the weight must not be empty")
    need(groups > 0 and sizes.divisible(w.shape[0], groups), f"groups must divide {w.shape[0]}")
    *batch, channels = x.shape[:-rank]
    reads, writes = (w.shape[1] * groups, w.shape[0])[:: -1 if call.transposed else 1]
    message = f"the weight takes {reads} channels, and the input has {channels}"
    need(sizes.equal(channels, reads), message)
    for length in x.shape[-rank:]:
        need(length > 0, "the input must not be empty along a spatial dim")
    need(call.bias is None or call.bias.shape == (writes,), f"the bias must be [{writes}]")
    space = _transposed_space(need, call) if call.transposed else None
    return Spec((*batch, writes, *(space or call.window.places(need, x.shape[-rank:]))), x.dtype)


def _transposed_space(need: Need, call: Convolution) -> Shape:
    window, space = call.window, []
    rank = len(window.size)
    for axis, extra in enumerate(per_axis("output_padding", call.output_padding, rank, 0)):
        stride, dilation = window.stride[axis], window.dilation[axis]
        need(extra < max(stride, dilation), "output_padding must be below the stride or dilation")
        length = (call.input.shape[axis - rank] - 1) * stride + window.spans[axis] + extra
        length = sizes.expand(length - 2 * window.padding[axis])
        need(length > 0, "the padding leaves nothing of the output")
        space.append(sizes.maximum(length, 0))
    return tuple(space)


def _filters(build: Builder, w: View, row_axes: int) -> View:
    """[groups, ...] as a matrix for each group, whose rows are the first `row_axes` of the rest."""
    shape = (w.shape[0], *map(sizes.product, (w.shape[1:][:row_axes], w.shape[1:][row_axes:])))
    if not is_constant(w):
        return w.reshape(*shape)
    layout = Layout(pad={-1: 16 if w.dtype == torch.int8 else 8})
    exact = w.format.stored == torch.float32
    return build.prepack("filters", [w], shape, w.dtype, lambda w: w.reshape(shape), layout, exact)


def _channels_last(build: Builder, x: View) -> View:
    """[batch, *space, channels], over a copy unless eight channels can be read as vectors."""
    x = x.move_last(1)
    if x.format.is_texture and not build.device.cooperative_matrix and _in_texels(x):
        return x
    return aligned(build, x, 8)


def _in_texels(view: View) -> bool:
    return lanes(view.format, view.shape, view.address) == "texel"


def _patches(build: Builder, x: View, call: Convolution, space: Shape) -> View:
    """[batch * groups, places, kernel * channels of a group], over at most one copy of `x`."""
    window, groups = call.window, call.groups
    rank, (batches, channels) = len(space), x.shape[:2]
    border, depth = window.padding, sizes.divide(channels, groups)
    if (
        call.transposed
    ):  # with a stride of 1, that is an ordinary convolution with its taps reversed
        border = tuple(span - 1 - p for span, p in zip(window.spans, border, strict=True))
    ends = zip(space, window.stride, window.spans, strict=True)
    lengths = [sizes.maximum((n - 1) * s + span, 0) for n, s, span in ends]
    single_tap = not (call.transposed or any(border) or sizes.product(window.size) != 1)
    in_eights = sizes.divisible(depth, 8) and x.dtype != torch.int8
    # A 1 x 1 convolution reads each element once, so a copy with channels last would gain nothing.
    if single_tap and not (in_eights and max(window.stride) > 1 and _in_texels(x.move_last(1))):
        source = x.move_last(1)
    elif in_eights:
        source = _channels_last(build, x)
        for axis, (before, length) in enumerate(zip(border, lengths, strict=True), 1):
            source = source.with_border(axis, before, length)
    else:
        shape = (batches, *lengths, channels)
        source = build.scratch("padded", shape, x.dtype, exact=x.format.stored == torch.float32)
        body = shader_file("convolution_input", before=border, ZERO_POINT=call.zero_point)
        each_element(build, body, {"x": x}, source)

    def element(n: Size, group: Size, *rest: Size) -> list[Size]:
        places, taps = rest[:rank], rest[rank:-1]
        if call.transposed:
            taps = tuple(size - 1 - k for size, k in zip(window.size, taps, strict=True))
        steps = zip(places, window.stride, taps, window.dilation, strict=True)
        return [n, *(p * s + k * d for p, s, k, d in steps), group * depth + rest[-1]]

    patches = source.remap((batches, groups, *space, *window.size, depth), element)
    return patches.reshape(batches * groups, *map(sizes.product, (space, (*window.size, depth))))


def _each_place(
    build: Builder,
    body: ShaderFile,
    reads: dict[str, View],
    out: View,
    call: Convolution,
    epilogue: Epilogue,
    flops: Size,
) -> None:
    """Run a kernel with a thread for each four channels of each place: see include/places.glsl."""
    views = {**epilogue.operands, "out": out}
    views = {name: view.broadcast(*out.shape).move_last(1).rows() for name, view in views.items()}
    target, window = views.pop("out"), call.window
    body = body.with_constants(
        space=out.shape[2:],
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        **epilogue.constants,
    )
    # Where channels lie apart, neighbouring threads take neighbouring places instead.
    patch = 32 if lanes(target.format, target.shape, target.address) == "apart" else 1
    each_texel(build, body, reads | views, target, Report(flops=flops), threads=128, patch=patch)


def _depthwise(build: Builder, out: View, x: View, call: Convolution, epilogue: Epilogue) -> None:
    channels, width = out.shape[1], call.window.size[-1]
    multiplier, x = sizes.divide(channels, call.groups), x.move_last(1)
    if _in_texels(out.move_last(1)) and not _in_texels(x):  # or each tap would take four loads
        x = build.converted(x, Layout(x.format.storage, "width", {-1: 4}))
    x = x.remap((*x.shape[:-1], channels), lambda *at: [*at[:-1], sizes.divide(at[-1], multiplier)])
    w = call.weight.reshape(channels, *call.window.size).move_last(0)
    run = width if isinstance(width, int) and width <= 8 else 1
    body = shader_file("convolution_depthwise", ZERO_POINT=call.zero_point, RUN=run)
    reads = {"x": x, "w": in_rows(build, w) if is_constant(w) else w}
    flops = 2 * out.numel * sizes.product(call.window.size)
    _each_place(build, body, reads, out, call, epilogue, flops)


def _upsampling(build: Builder, out: View, x: View, call: Convolution, epilogue: Epilogue) -> None:
    """A transposed convolution with a stride: each place times each tap, and then their sums."""
    batches, _, *space = x.shape
    groups, kernel, channels = call.groups, call.window.size, call.weight.shape[1]
    w = call.weight.reshape(groups, sizes.divide(x.shape[1], groups), *call.weight.shape[1:])
    filters = _filters(build, w.move_last(2).move_last(1), len(kernel) + 1)
    places, (columns, depth) = sizes.product((batches, *space)), filters.shape[1:]
    dtype = torch.int32 if x.dtype == torch.int8 else torch.float32
    terms = build.scratch("terms", (groups, places, columns), dtype, exact=True)
    unshifted = NO_EPILOGUE
    if call.zero_point:
        sums = row_sums(build, filters).reshape(groups, 1, columns)
        unshifted = unshifted.after(f"product0 -= {call.zero_point} * weight_sum;", weight_sum=sums)
    rows = x.move_last(1).reshape(places, groups, depth).permute(1, 0, 2)
    contract(build, terms, rows, filters, unshifted)
    taps = sizes.product(kernel)
    terms = terms.reshape(groups, places, taps, channels).permute(1, 2, 0, 3)
    reads = {"x": terms.reshape(batches, *space, *kernel, out.shape[1])}
    _each_place(build, shader_file("convolution_overlap"), reads, out, call, epilogue, terms.numel)


def lower_convolution(
    build: Builder, out: View, call: Convolution, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    if 0 in out.shape:
        return
    x, w = call.input, call.weight
    if x.rank < w.rank:
        out, x = (view.reshape(1, *view.shape) for view in (out, x))
    batches, channels, *space = out.shape
    for bound, passes in ((call.output_max, ">"), (call.output_min, "<")):
        if bound is not None:  # a comparison lets NaN through, and min and max may not
            limit = glsl.constant(bound, torch.float32)
            epilogue = epilogue.after(f"if (product0 {passes} {limit}) product0 = {limit};")
    bias = call.bias and call.bias.reshape(channels, *[1] * len(space))
    epilogue = epilogue.after("product0 += bias;", bias=bias)
    if w.shape[1] == 1 and call.groups > 1 and not call.transposed:
        _depthwise(build, out, x, call, epilogue)
        return
    if call.transposed and max(call.window.stride) > 1:
        _upsampling(build, out, x, call, epilogue)
        return
    w = w.reshape(call.groups, sizes.divide(w.shape[0], call.groups), *w.shape[1:])
    filters = _filters(build, w.move_last(1 if call.transposed else 2), 1)
    if call.zero_point:
        sums = row_sums(build, filters).reshape(channels, *[1] * len(space))
        epilogue = epilogue.after(f"product0 -= {call.zero_point} * weight_sum;", weight_sum=sums)
    patches = _patches(build, x, call, tuple(space))
    if call.groups == 1 and out.format.packed_axis == 1 - out.rank:
        # The images of a batch are then simply more rows, which fill their tiles better.
        operands = {n: v.broadcast(*out.shape).move_last(1) for n, v in epilogue.operands.items()}
        rows = patches.reshape(1, *patches.rows().shape)
        contract(build, out.move_last(1), rows, filters, Epilogue(epilogue.statement, operands))
        return
    filters = filters.broadcast(batches, *filters.shape)
    filters = filters.reshape(batches * call.groups, *filters.shape[2:])
    contract(build, out, filters, patches, epilogue)


def conv_with_clamp(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    groups: int = 1,
    output_min: float | None = None,
    output_max: float | None = None,
) -> torch.Tensor:
    lists = (stride, padding, dilation, output_padding)
    stride, padding, dilation, extra = ([n] if isinstance(n, int) else n for n in lists)
    y = torch.convolution(input, weight, bias, stride, padding, dilation, transposed, extra, groups)
    # A .pte file writes "no bound" as the largest double, which `clamp` cannot narrow by itself.
    bounds = (output_min, output_max)
    low, high = (None if bound is None else torch.tensor(bound).to(y) for bound in bounds)
    return y if low is None and high is None else y.clamp(low, high)


def _padded_convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: list[int],
    after: list[int],
    dilation: Any,
    groups: int,
    output_min: float | None,
    output_max: float | None,
) -> torch.Tensor:
    widths = [width for pair in zip(padding[::-1], after[::-1], strict=True) for width in pair]
    x = torch.nn.functional.pad(input, widths)
    bounds = (output_min, output_max)
    return conv_with_clamp(x, weight, bias, stride, 0, dilation, False, 0, groups, *bounds)


_FEATURES = OpFeatures(supports_highdim=True, supports_prepacking=True)

PADDED_CONVOLUTION = Op(
    "fused.convolution.default",
    _padded_convolution,
    _FEATURES,
    lower_convolution,
    parse=lambda after, **call: Convolution(**call),
    takes_epilogue=True,
)
"""With `padding` zeros before each axis, and `after` behind it. The kernels need only the first:
they compute the places that the output has, and read zeros wherever the input ends."""

_X = tensor(2, 6, 7, 9)

_SHARED: dict[str, Any] = {
    "features": _FEATURES,
    "shape": convolution_shape,
    "lower": lower_convolution,
    "takes_epilogue": True,
}
register(
    "aten.convolution",
    parse=Convolution,
    cases=[
        Case(_X, weight(10, 3, 3, 2), weight(10), [2, 1], [1, 2], [1, 2], False, [0], 2),
        Case(_X, weight(12, 1, 3, 3), weight(12), [2], [1], [1], False, [0], 6),
    ],
    **_SHARED,
)
_CLAMPED = Case(
    tensor(1, 8, 5, 7), weight(12, 8, 3, 3), weight(12), 1, 1, output_min=0.0, output_max=6.0
)
register("et_vk.conv_with_clamp", conv_with_clamp, parse=Convolution, cases=[_CLAMPED], **_SHARED)
for _name, _rank, _case in [
    ("conv1d", 1, Case(tensor(3, 19), tensor(5, 3, 4), None, [3], [2])),
    ("conv2d", 2, Case(_X, weight(7, 6, 1, 1), weight(7), [2, 2])),
    ("conv3d", 3, Case(tensor(1, 2, 4, 5, 6), weight(3, 2, 2, 3, 2), padding=[1])),
]:
    register(f"aten.{_name}", parse=partial(Convolution, rank=_rank), cases=[_case], **_SHARED)
for _name, _rank, _case in [
    ("conv_transpose1d", 1, Case(tensor(2, 3, 5), weight(3, 5, 2), None, [3], [2])),
    (
        "conv_transpose2d.input",
        2,
        Case(_X, weight(6, 5, 3, 2), weight(10), [2, 1], [1, 0], [1, 0], 2, [1, 2]),
    ),
]:
    _parse = partial(Convolution, rank=_rank, transposed=True)
    register(f"aten.{_name}", parse=_parse, cases=[_case], **_SHARED)
