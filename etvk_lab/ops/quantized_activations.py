"""Activations that are quantised at each call, and the 4-bit linear that takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..base import dtypes, sizes
from ..base.options import Layout
from ..base.sizes import Shape, Size
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report, Views
from ..codegen.views import View
from .cases import Case, tensor, weight
from .linear import LINEAR_Q4, linear_q4gsw
from .quantization import (
    BYTE_LIMITS,
    Affine,
    affine_reference,
    affine_shape,
    block_counts,
    limits_of,
    lower_affine,
    need_blocks,
    row_block,
)
from .registry import FLOAT_ROWS, Need, Op, Operand, OpFeatures, Spec, register
from .row_kernels import each_row

_MAPPINGS = ("ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR")
_PER_TOKEN = "PER_TOKEN"
"""Asymmetric, but where the scale is its floor, the row's larger end may set the zero point."""
_TOKEN_EPSILON = torch.finfo(torch.float32).eps
_CHOOSER = OpFeatures(output_dtypes=dtypes.NUMBERS, supports_highdim=True)


def _blocks_as_rows(x: Any, block: Sequence[Size]) -> Any:
    """A tensor or a view, as [blocks, elements of a block]."""
    counts, rank = block_counts(x.shape, block), len(block)
    split = x.reshape(*(n for pair in zip(counts, block, strict=True) for n in pair))
    ordered = split.permute(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    return ordered.reshape(sizes.product(counts), sizes.product(block))


def _factor_shape(shape: Shape, block: Sequence[Size], keepdim: bool) -> Shape:
    counted = zip(block_counts(shape, block), block, strict=True)
    return tuple(count for count, step in counted if keepdim or count != 1 or step == 1)


def choose_qparams_affine(
    input: torch.Tensor,
    mapping_type: str,
    block_size: list[int],
    target_dtype: torch.dtype | None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point_dtype: torch.dtype | None = None,
    keepdim: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = limits_of(target_dtype, quant_min, quant_max)
    least = torch.finfo(input.dtype).smallest_normal if eps is None else eps
    rows = _blocks_as_rows(input.float(), block_size)
    above, below = rows.amax(1).clamp(min=0), -rows.amin(1).clamp(max=0)
    if mapping_type == "ASYMMETRIC":
        scale = ((above + below) / (high - low)).clamp(min=least)
        zero = (low + (below / scale).round()).clamp(low, high)
    elif mapping_type == _PER_TOKEN:
        scale = ((above + below) / (high - low)).clamp(min=least)
        above, below = above / scale, below / scale
        from_low = (low - below) + (high + above) > 0
        zero = torch.where(from_low, low + below, high - above).clamp(low, high).round()
    else:
        if mapping_type == "SYMMETRIC":
            scale = torch.maximum(above, below) / ((high - low) / 2)
        else:
            scale = torch.maximum(-below / low, above / high)
        scale, zero = scale.clamp(min=least), torch.full_like(scale, int((high + low + 1) / 2))
    shape = _factor_shape(input.shape, block_size, keepdim)
    return (
        scale.reshape(shape).to(scale_dtype or input.dtype),
        zero.reshape(shape).to(zero_point_dtype or torch.int32),
    )


def _choose_shape(
    need: Need, x: Operand, mapping: str, block: list[Size], *rest: Any
) -> list[Spec]:
    *_, scale_dtype, zero_dtype, keepdim = rest
    need(mapping in _MAPPINGS, f"the mapping must be one of {', '.join(_MAPPINGS)}")
    need(len(x.shape) > 0, "the input must have a dim")
    need_blocks(need, x, block)
    need(sizes.product(block) > 0, "an empty block has no range")
    for count, step in zip(block_counts(x.shape, block), block, strict=True):
        if not (keepdim or step == 1 or isinstance(count, int)):
            need(count > 1, "a single block would lose its dim; pass keepdim=True")
    shape = _factor_shape(x.shape, block, keepdim)
    return [Spec(shape, scale_dtype or x.dtype), Spec(shape, zero_dtype or torch.int32)]


def _scan(
    build: Builder, rows: View, writes: Views, mapping: str, limits: tuple[int, int], eps: Any
) -> None:
    # A scale that is stored as a half must not round to zero.
    narrowest = scales.format.stored if (scales := writes.get("scales")) else rows.dtype
    eps = torch.finfo(narrowest).smallest_normal if eps is None else float(eps)
    body = shader_file(
        "choose_qparams",
        MAPPING=(*_MAPPINGS, _PER_TOKEN).index(mapping),
        LOW=limits[0],
        HIGH=limits[1],
        EPSILON=eps,
    )
    each_row(
        build,
        body,
        {"x": rows},
        {"scales": None, "zeros": None, "rounded": None, **writes},
        rows.shape,
        Report(flops=2 * rows.numel),
    )


def _lower_choose(
    build: Builder,
    out: tuple[View, View],
    x: View,
    mapping: str,
    block: Sequence[Size],
    dtype: torch.dtype | None,
    low: int | None,
    high: int | None,
    eps: float | None,
    *ignored: object,
) -> None:
    scales, zeros = (view.reshape(view.numel) for view in out)
    writes = {"scales": scales, "zeros": zeros}
    _scan(build, _blocks_as_rows(x, block), writes, mapping, limits_of(dtype, low, high), eps)


CHOOSE_QPARAMS = register(
    "torchao.choose_qparams_affine",
    choose_qparams_affine,
    features=_CHOOSER,
    shape=_choose_shape,
    lower=_lower_choose,
    cases=[
        Case(tensor(2, 3, 67, low=-1), "ASYMMETRIC", [1, 1, 67], torch.int8),
        Case(tensor(6, 10), "SYMMETRIC", [2, 5], torch.int8, -8, 7, keepdim=True),
        Case(tensor(3, 9), "SYMMETRIC_NO_CLIPPING_ERR", [3, 1], torch.int8),
    ],
)


def _choose_per_tensor(
    input: torch.Tensor, quant_min: int, quant_max: int, eps: float, dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As in ET-VK, the results have 32 bits where PyTorch's have 64."""
    how = (dtype, quant_min, quant_max, eps, torch.float32, torch.int32, True)
    return choose_qparams_affine(input.flatten(), "ASYMMETRIC", [input.numel()], *how)


register(
    "quantized_decomposed.choose_qparams.tensor",
    _choose_per_tensor,
    features=_CHOOSER,
    shape=lambda need, *_: [Spec((1,), torch.float32), Spec((1,), torch.int32)],
    requires=lambda need, x, *_: need(sizes.product(x.shape) > 0, "an empty tensor has no range"),
    lower=lambda build, out, x, low, high, eps, dtype: _lower_choose(
        build, out, x.reshape(x.numel), "ASYMMETRIC", [x.numel], dtype, low, high, eps
    ),
    cases=[Case(tensor(3, 5, 7, high=1), -128, 127, 1e-7, torch.int8)],
)


def _choose_per_token(
    input: torch.Tensor, dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels are int8's whatever the dtype, as in PyTorch. The results have 32 bits."""
    how = (torch.int8, None, None, _TOKEN_EPSILON, torch.float32, torch.int32, True)
    return choose_qparams_affine(input, _PER_TOKEN, row_block(input), *how)


def _per_token_shape(need: Need, x: Operand, dtype: object) -> list[Spec]:
    return _choose_shape(need, x, "ASYMMETRIC", row_block(x), torch.float32, torch.int32, True)


register(
    "quantized_decomposed.choose_qparams_per_token_asymmetric",
    _choose_per_token,
    features=_CHOOSER,
    shape=_per_token_shape,
    lower=lambda build, out, x, dtype: _lower_choose(
        build, out, x, _PER_TOKEN, row_block(x), torch.int8, None, None, _TOKEN_EPSILON
    ),
    cases=[Case(tensor(3, 5, 7, high=1), torch.int8)],
)


def _by_rows(x: Any, scales: Any, zeros: Any) -> Affine:
    return Affine(x, row_block(x), scales, zeros, x.dtype, BYTE_LIMITS)


def _rounded(x: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    call = _by_rows(x, scales, zeros)
    return affine_reference(call._replace(x=affine_reference(call), limits=None))


def linear_dq8ca_q4gsw(
    input: torch.Tensor,
    input_scales: torch.Tensor,
    input_zp: torch.Tensor,
    weights: torch.Tensor,
    weight_sums: torch.Tensor,
    weight_scales: torch.Tensor,
    group_size: int,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row is rounded to its 256 levels. Only integer kernels need `weight_sums`."""
    rounded = _rounded(input, input_scales, input_zp)
    return linear_q4gsw(rounded, weights, weight_scales, group_size, bias)


def _dynamic_shape(
    need: Need,
    x: Operand,
    scales: Operand,
    zeros: Operand | None,
    weights: Operand,
    sums: Operand,
    *rest: Any,
) -> Spec:
    affine_shape(need, _by_rows(x, scales, zeros))
    assert LINEAR_Q4.shape
    return LINEAR_Q4.shape(need, x, weights, *rest)


def _check_dynamic(
    x: Operand, scales: Operand, zeros: Operand | None, weights: Operand, sums: Operand, *rest: Any
) -> Any:
    assert LINEAR_Q4.features.check
    return LINEAR_Q4.features.check(x, weights, *rest)


def _lower_dynamic(
    build: Builder, out: View, x: View, scales: View, zeros: View, weights: View, *rest: Any
) -> None:
    rounded = build.scratch("rounded", x.shape, x.dtype, layout=Layout(x.format.storage))
    lower_affine(build, rounded, _by_rows(x, scales, zeros), and_back=True)
    assert LINEAR_Q4.lower
    LINEAR_Q4.lower(build, out, rounded, weights, *rest[1:])


def _dynamic_case(rows: int) -> Case:
    return Case(
        tensor(rows, 64),
        tensor(rows, low=0.01, high=0.2),
        tensor(rows, dtype=torch.int8, low=-20, high=20),
        weight(13, 32, dtype=torch.uint8, low=0, high=256),
        weight(2, 13, dtype=torch.int32),
        weight(2, 13, low=-0.1, high=0.1),
        32,
        weight(13),
    )


DYNAMIC_LINEAR = register(
    "et_vk.linear_dq8ca_q4gsw",
    linear_dq8ca_q4gsw,
    features=replace(
        FLOAT_ROWS,
        input_dtypes=(dtypes.FLOATS, dtypes.FLOATS, dtypes.NUMBERS),
        check=_check_dynamic,
    ),
    shape=_dynamic_shape,
    lower=_lower_dynamic,
    cases=[_dynamic_case(1), _dynamic_case(9)],
)


def _round_rows(x: torch.Tensor, mapping: str, eps: float | None) -> torch.Tensor:
    return _rounded(x, *choose_qparams_affine(x, mapping, row_block(x), torch.int8, eps=eps))


ROUND_ROWS = Op(
    "fused.round_rows.default",
    _round_rows,
    FLOAT_ROWS,
    lambda build, out, x, mapping, eps: _scan(
        build, x.rows(), {"rounded": out.rows()}, mapping, BYTE_LIMITS, eps
    ),
)
