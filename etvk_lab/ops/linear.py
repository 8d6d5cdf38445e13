"""Linear layers, with float or 4-bit weights, alone or with what was fused into them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..base import dtypes, sizes
from ..base.options import Layout
from ..base.sizes import Shape, Size
from ..codegen.builder import Builder, is_constant
from ..codegen.views import View
from .aligned_operands import in_rows
from .cases import Case, tensor, weight
from .epilogues import NO_EPILOGUE, Epilogue
from .four_bit import dequantize_4bit
from .matmul_kernels import Weights, is_matvec, matvec, multiply
from .registry import FLOAT_ROWS, Need, Op, Operand, Spec, register
from .rms_norm import lower_rms_norm, rms_norm
from .shapes import need_broadcast


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.linear(
        x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    )


def linear_q4gsw(
    x: torch.Tensor,
    weights: torch.Tensor,
    weight_scales: torch.Tensor,
    group_size: int,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    return linear(x, dequantize_4bit(weights, weight_scales, group_size), bias)


def _result(need: Need, x: Operand, columns: Shape, depth: Size, bias: Operand | None) -> Spec:
    message = f"the input {sizes.show_shape(x.shape)} must end in the weight's K, {depth}"
    need(len(x.shape) > 0 and sizes.equal(x.shape[-1], depth), message)
    shape = (*x.shape[:-1], *columns)
    if bias is not None:
        message = (
            f"the bias must be {sizes.show_shape(columns)}, not {sizes.show_shape(bias.shape)}"
        )
        need_broadcast(need, bias, shape, message)
    return Spec(shape, x.dtype)


def _linear_shape(need: Need, x: Operand, weight: Operand, bias: Operand | None) -> Spec:
    need(
        len(weight.shape) in (1, 2),
        f"the weight must be [N, K], not {sizes.show_shape(weight.shape)}",
    )
    return _result(need, x, weight.shape[:-1], weight.shape[-1], bias)


def _q4_shape(
    need: Need, x: Operand, weights: Operand, scales: Operand, group_size: int, bias: Operand | None
) -> Spec:
    need(
        len(weights.shape) == 2 and weights.dtype == torch.uint8,
        "the weights must be uint8 [N, K/2]",
    )
    need(len(x.shape) > 0 and group_size > 0, "it takes a tensor and a positive group size")
    columns, depth = weights.shape[0], 2 * weights.shape[1]
    wanted = (sizes.divide_up(depth, group_size), columns)
    need(scales.shape == wanted, f"the scales must be [K/group, N] = {sizes.show_shape(wanted)}")
    return _result(need, x, (columns,), depth, bias)


def _check_q4(
    x: Operand, weights: Operand, scales: Operand, group_size: int, bias: Operand | None
) -> str | None:
    if weights.kind != "constant" or scales.kind != "constant":
        return "its weights and scales must be constants"
    return (
        f"its group size is {group_size}, and must be a multiple of 4" if group_size % 4 else None
    )


def _stacked(build: Builder, views: Sequence[View]) -> View:
    """Constants joined along their first axis."""
    if len(views) == 1:
        return views[0]
    shape = (sum(view.shape[0] for view in views), *views[0].shape[1:])
    exact = any(view.format.stored == torch.float32 for view in views)
    return build.prepack(
        "stacked", views, shape, views[0].dtype, lambda *w: torch.cat(w), exact=exact
    )


def float_weights(build: Builder, weights: Sequence[View]) -> Weights:
    values = _stacked(build, [view.rows() for view in weights])
    if is_constant(values) and not values.format.page_elements:
        values = in_rows(build, values)
    return Weights(values.reshape(1, *values.shape))


def packed_weights(
    build: Builder, weights: Sequence[View], scales: Sequence[View], group_size: int
) -> Weights:
    """ET-VK's 4-bit weights as whole words, and their scales with a weight row's side by side."""
    columns = sum(view.shape[0] for view in weights)
    words = sizes.round_up(sizes.divide_up(weights[0].shape[1], 4), 4)

    def pack_words(*parts: torch.Tensor) -> torch.Tensor:
        padding = (0, 4 * words - parts[0].shape[1])
        return torch.nn.functional.pad(torch.cat(parts), padding, value=0x88).view(torch.int32)

    values = build.prepack("words", weights, (columns, words), torch.int32, pack_words)
    shape, dtype = (columns, scales[0].shape[0]), scales[0].dtype
    by_row = build.prepack("by_row", scales, shape, dtype, lambda *parts: torch.cat(parts, 1).T)
    return Weights(values.reshape(1, columns, words), by_row, group_size)


def lower_linear(
    build: Builder,
    out: View,
    x: View,
    weights: Weights,
    biases: Sequence[View | None],
    norm: tuple[View | None, float] | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """`weights` stacks one matrix for each bias, and `epilogue` turns their products into `out`."""
    rows = x.rows()
    parts = len(biases)
    matrix = (1, rows.shape[0], sizes.divide(weights.values.shape[1], parts))
    named = dict(epilogue.operands)
    named |= {f"bias{i}": bias for i, bias in enumerate(biases) if bias is not None}
    lines = [f"product{i} += bias{i};" for i in range(parts) if f"bias{i}" in named]
    statement = "\n".join([*lines, epilogue.statement])
    shaped = {name: view.broadcast(*out.shape).reshape(*matrix) for name, view in named.items()}
    epilogue = Epilogue(statement, shaped)
    out = out.reshape(*matrix)
    if is_matvec(build, rows.shape[0]):
        matvec(build, out, rows.reshape(1, *rows.shape), weights, epilogue, norm)
        return
    # With many rows, every tile would repeat the norm.
    if norm is not None:
        normed = build.scratch("normed", rows.shape, x.dtype, layout=Layout(x.format.storage))
        lower_rms_norm(build, normed, rows, *norm)
        rows = normed
    multiply(build, out, rows.reshape(1, *rows.shape), weights, epilogue)


def _lower_float(
    build: Builder, out: View, x: View, w: View, bias: View | None, epilogue: Epilogue = NO_EPILOGUE
) -> View | None:
    # Sequence-first models have results [S, 1, N]. As a texture that is one texel high, and slow.
    thin = out.format.is_texture and out.rank > 2 and out.shape[-2] == 1 and out.shape[0] != 1
    target = out
    if thin and build.free_layout and epilogue is NO_EPILOGUE:
        how: dict[str, Any] = {
            "layout": Layout("texture"),
            "exact": out.format.stored == torch.float32,
        }
        target = build.scratch("rows", out.rows().shape, out.dtype, **how).reshape(*out.shape)
    lower_linear(build, target, x, float_weights(build, [w]), [bias], epilogue=epilogue)
    return None if target is out else target


_Q4_TYPES = (dtypes.FLOATS, frozenset({torch.uint8}), dtypes.FLOATS)


def _q4_case(rows: int, depth: int, columns: int, group: int) -> Case:
    packed = weight(columns, depth // 2, dtype=torch.uint8, low=0, high=256)
    scales = weight(depth // group, columns, low=-0.1, high=0.1)
    return Case(tensor(rows, depth), packed, scales, group, weight(columns))


LINEAR = register(
    "aten.linear",
    lambda input, weight, bias=None: linear(input, weight, bias),
    features=FLOAT_ROWS,
    shape=_linear_shape,
    lower=_lower_float,
    takes_epilogue=True,
    cases=[
        Case(tensor(1, 1, 67), weight(13, 67), weight(13)),
        Case(tensor(3, 1096), weight(21, 1096)),
        Case(tensor(2, 35, 37), weight(67, 37), weight(67)),
        Case(tensor(9, 2048), weight(24, 2048), weight(24)),
        Case(tensor(7, 16), tensor(5, 16)),
        Case(tensor(5), tensor(3, 5)),
    ],
)
LINEAR_Q4 = register(
    "et_vk.linear_q4gsw",
    linear_q4gsw,
    features=replace(FLOAT_ROWS, input_dtypes=_Q4_TYPES, check=_check_q4),
    shape=_q4_shape,
    lower=lambda build, out, x, w, scales, group, bias, **fused: lower_linear(
        build, out, x, packed_weights(build, [w], [scales], group), [bias], **fused
    ),
    takes_epilogue=True,
    cases=[
        _q4_case(1, 192, 13, 64),
        _q4_case(2, 36, 7, 12),
        _q4_case(37, 96, 35, 32),
        _q4_case(259, 12, 5, 4),
    ],
)


def _fused_reference(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    scales: list[torch.Tensor] | None,
    group_size: int,
    biases: list[torch.Tensor | None],
    norm: list[Any] | None,
) -> list[torch.Tensor]:
    x = rms_norm(x, *norm) if norm else x
    if scales:
        weights = [dequantize_4bit(*pair, group_size) for pair in zip(weights, scales, strict=True)]
    return [linear(x, *pair) for pair in zip(weights, biases, strict=True)]


def _lower_fused(
    build: Builder,
    out: View | tuple[View, ...],
    x: View,
    weights: list[View],
    scales: list[View] | None,
    group_size: int,
    biases: list[View | None],
    norm: Any,
    epilogue: Epilogue = NO_EPILOGUE,
) -> list[View] | None:
    stacked = (
        packed_weights(build, weights, scales, group_size)
        if scales
        else float_weights(build, weights)
    )
    if isinstance(out, View):
        lower_linear(build, out, x, stacked, biases, norm, epilogue)
        return None
    # Siblings with outputs of their own: one wide product, of which each output is a slice.
    widths = [view.shape[0] for view in weights]
    layout = Layout(out[0].format.storage, pad=build.options.pad)
    wide = build.scratch("products", (*x.shape[:-1], sum(widths)), x.dtype, layout=layout)
    bias = _stacked(build, biases) if biases[0] else None  # type: ignore[arg-type]
    lower_linear(build, wide, x, stacked, [bias], norm)
    starts = itertools.accumulate(widths, initial=0)
    return [wide.narrow(-1, start, width) for start, width in zip(starts, widths, strict=False)]


FUSED_LINEAR = Op(
    "fused.linear.default",
    _fused_reference,
    replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
    _lower_fused,
    takes_epilogue=True,
)
"""Linears of one input as one product, with an optional RMS norm before them."""
