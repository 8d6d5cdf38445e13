"""Embedding tables of 4 or 8 bits, with a scale for each group of a row."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..base import dtypes, sizes
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import each_element
from ..codegen.views import View
from .cases import Case, Example, tensor, weight
from .linear import packed_weights
from .registry import ANY_TENSOR, Need, Operand, Spec, register

_INDICES = frozenset({torch.int32, torch.int64})


def _nibbles(packed: torch.Tensor, high_first: bool) -> torch.Tensor:
    halves = (packed >> 4, packed & 15) if high_first else (packed & 15, packed >> 4)
    return torch.stack(halves, -1).flatten(-2).float() - 8


def _look_up(
    table: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    indices: torch.Tensor,
    bits: int,
    high_first: bool,
) -> torch.Tensor:
    def rows(of: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(indices, of.reshape(len(table), -1))

    values = _nibbles(rows(table), high_first) if bits == 4 else rows(table).float()
    factors = rows(scales).float().unsqueeze(-1)
    groups = values.unflatten(-1, (factors.shape[-2], -1))
    return ((groups if zeros is None else groups - rows(zeros).unsqueeze(-1)) * factors).flatten(-2)


def _result(need: Need, table: Any, scales: Any, indices: Any, bits: int, dtype: Any) -> Spec:
    kinds = (torch.uint8,) if bits == 4 else (torch.uint8, torch.int8)
    wanted = "uint8 [V, K/2]" if bits == 4 else "int8 or uint8 [V, K]"
    need(len(table.shape) == 2 and table.dtype in kinds, f"the weight must be {wanted}")
    need(indices.dtype in _INDICES, "the indices must be int32 or int64")
    depth = table.shape[1] * 8 // bits
    groups = sizes.product(scales.shape[1:])
    need(
        len(scales.shape) in (1, 2)
        and scales.shape[0] == table.shape[0]
        and 0 < groups <= depth
        and sizes.divisible(depth, groups),
        f"the scales must be [V, K/group] with V = {table.shape[0]} and K = {depth}, "
        f"not {sizes.show_shape(scales.shape)}",
    )
    return Spec((*indices.shape, depth), dtype)


def _check(table: Operand, scales: Operand, *ignored: object) -> str | None:
    return None if table.kind == "constant" else "its weight must be a constant"


_FEATURES = replace(ANY_TENSOR, output_dtypes=dtypes.FLOATS, supports_prepacking=True, check=_check)


def _lower(
    build: Builder,
    out: View,
    table: View,
    scales: View,
    zeros: View | None,
    indices: View,
    bits: int,
    high_first: bool,
) -> None:
    vocabulary, depth = table.shape[0], out.shape[-1]
    by_row = (vocabulary, sizes.product(scales.shape[1:]))
    scales, group = scales.reshape(*by_row), depth // by_row[1]
    if bits == 4:
        # The words are those of a 4-bit linear, so a tied output layer shares their memory.
        words = packed_weights(build, [table], [scales.permute(1, 0)], group).values
        table = words.reshape(*words.shape[1:])
    message = f"an index is outside the table's {vocabulary} rows"
    build.require_range(indices, 0, vocabulary, message)
    reads = {
        "w": table,
        "scales": scales,
        "zeros": zeros and zeros.reshape(*by_row),
        "indices": indices.reshape(indices.numel),
    }
    body = shader_file(
        "embedding_quantized",
        BITS=bits,
        VOCABULARY=vocabulary,
        GROUP_SIZE=group,
        high_first=high_first,
    )
    report = Report(
        fault=message,
        flops=out.numel,
        bytes_moved=out.numel * out.format.stored.itemsize + sizes.divide(out.numel * bits, 8),
    )
    each_element(build, body, reads, out, report, shape=(indices.numel, depth))


def embedding_q4gsw(
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    group_size: int,
    indices: torch.Tensor,
    is_linear_weight: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A linear's bytes hold their first value in the low half, and an embedding's in the high."""
    rows = _look_up(weight, weight_scales, None, indices, 4, not is_linear_weight)
    return rows.to(dtype or torch.float32)


def _q4_shape(
    need: Need,
    table: Operand,
    scales: Operand,
    group_size: int,
    indices: Operand,
    _: bool,
    dtype: torch.dtype | None,
) -> Spec:
    result = _result(need, table, scales, indices, 4, dtype or torch.float32)
    need(
        group_size * sizes.product(scales.shape[1:]) == result.shape[-1],
        f"scales of {sizes.show_shape(scales.shape)} do not cover K in groups of {group_size}",
    )
    return result


def _bytes(*shape: int) -> Example:
    return weight(*shape, dtype=torch.uint8, low=0, high=256)


def _tokens(*shape: int, dtype: torch.dtype = torch.int64) -> Example:
    return tensor(*shape, dtype=dtype, low=0, high=11)


def _lower_q4(
    build: Builder,
    out: View,
    table: View,
    scales: View,
    group_size: int,
    indices: View,
    is_linear_weight: bool,
    dtype: torch.dtype | None,
) -> None:
    _lower(build, out, table, scales, None, indices, 4, not is_linear_weight)


register(
    "et_vk.embedding_q4gsw",
    embedding_q4gsw,
    features=_FEATURES,
    shape=_q4_shape,
    lower=_lower_q4,
    cases=[
        Case(_bytes(11, 32), weight(11, 2), 32, _tokens(2, 5), True),
        Case(_bytes(11, 9), weight(11, 3), 6, _tokens(7, dtype=torch.int32), dtype=torch.float16),
    ],
)


# The forms that ExecuTorch's own CPU kernels run. The result defaults to the scales' dtype.


def _portable_reference(
    bits: int,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    weight_zero_points: torch.Tensor | None,
    weight_quant_min: int,
    weight_quant_max: int,
    indices: torch.Tensor,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    rows = _look_up(weight, weight_scales, weight_zero_points, indices, bits, True)
    return rows.to(dtype or weight_scales.dtype)


def _portable_shape(
    bits: int,
    need: Need,
    table: Operand,
    scales: Operand,
    zeros: Operand | None,
    low: int,
    high: int,
    indices: Operand,
    dtype: torch.dtype | None,
) -> Spec:
    need(zeros is None or zeros.shape == scales.shape, "each scale needs one zero point")
    return _result(need, table, scales, indices, bits, dtype or scales.dtype)


def _lower_portable(
    bits: int,
    build: Builder,
    out: View,
    table: View,
    scales: View,
    zeros: View | None,
    low: int,
    high: int,
    indices: View,
    dtype: torch.dtype | None,
) -> None:
    _lower(build, out, table, scales, zeros, indices, bits, True)


_SIGNED = weight(11, 7, dtype=torch.int8, low=-128, high=128)
for _name, _bits, _case in [
    ("embedding_4bit", 4, Case(_bytes(11, 10), weight(11, 2), weight(11, 2), -8, 7, _tokens(1, 3))),
    ("embedding_byte", 8, Case(_SIGNED, weight(11), None, 0, 0, _tokens(5))),
]:
    register(
        f"quantized_decomposed.{_name}",
        partial(_portable_reference, _bits),
        aliases=[f"quantized_decomposed.{_name}.dtype"],
        features=_FEATURES,
        shape=partial(_portable_shape, _bits),
        lower=partial(_lower_portable, _bits),
        cases=[_case],
    )
