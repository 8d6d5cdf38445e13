"""Views with an index map of their own: flips, windows, repeats and shuffles.

Those that strides can describe cost no dispatch in a buffer. The compiler copies the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base import sizes
from ..base.sizes import Size
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .registry import ANY_TENSOR, REGISTRY, Need, Operand, Spec, register
from .shapes import axis_of
from .views import copy_form

_X = tensor(2, 3, 5, 7)


def _along(x: View, axis: int, length: Size, source: Callable[[Size], Size]) -> View:
    """A view whose position i on one axis is `x`'s position `source(i)`."""
    axis %= x.rank
    return x.remap(
        (*x.shape[:axis], length, *x.shape[axis + 1 :]),
        lambda *index: (*index[:axis], source(index[axis]), *index[axis + 1 :]),
    )


def _flip(build: Builder, out: View, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.rank else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _cycle(x: View, axis: int, length: Size, shift: Size) -> View:
    period = x.shape[axis]
    start = sizes.remainder(-shift, period)
    return _along(x, axis, length, lambda i: sizes.remainder(i + start, period))


def _roll(build: Builder, out: View, x: View, shifts: Sequence[Size], dims: Sequence[int]) -> View:
    if not dims or not x.rank:
        x, dims = x.reshape(x.numel), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        x = _cycle(x, dim, x.shape[dim], shift)
    return x.reshape(*out.shape)


def _repeat(build: Builder, out: View, x: View, repeats: Any) -> View:
    x = x.reshape(*(1,) * (out.rank - x.rank), *x.shape)
    return x.remap(
        out.shape,
        lambda *index: [
            i if length == period else sizes.remainder(i, period)
            for i, length, period in zip(index, out.shape, x.shape, strict=True)
        ],
    )


def _repeat_interleave(
    build: Builder, out: View, x: View, repeats: Size, dim: int | None, *ignored: object
) -> View:
    if dim is None or not x.rank:
        x, dim = x.reshape(x.numel), 0
    return _along(x, dim, out.shape[dim], lambda i: sizes.divide(i, repeats))


def _unfold_shape(need: Need, x: Operand, dim: int, size: int, step: int) -> Spec:
    shape, axis = list(x.shape or (1,)), axis_of(x, dim, 1)
    need(step > 0 and size >= 0, "the step must be positive, and the size not negative")
    need(size <= shape[axis], f"a window of {size} must fit in the length {shape[axis]}")
    shape[axis] = sizes.maximum(sizes.divide(shape[axis] - size, step) + 1, 0)
    return Spec((*shape[: len(x.shape)], size), x.dtype)


def _unfold(build: Builder, out: View, x: View, dim: int, size: int, step: int) -> View:
    if not x.rank:
        return x.broadcast(*out.shape)
    axis = dim % x.rank
    return x.remap(out.shape, lambda *i: (*i[:axis], step * i[axis] + i[-1], *i[axis + 1 : -1]))


def _diagonal_shape(need: Need, x: Operand, offset: int, first: int, second: int) -> Spec:
    first, second = axis_of(x, first), axis_of(x, second)
    need(first != second, "the two dims must differ")
    length = sizes.minimum(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0))
    others = (size for axis, size in enumerate(x.shape) if axis not in (first, second))
    return Spec((*others, sizes.maximum(length, 0)), x.dtype)


def _diagonal(build: Builder, out: View, x: View, offset: int, first: int, second: int) -> View:
    pair = (first % x.rank, second % x.rank)
    x = x.permute(*(axis for axis in range(x.rank) if axis not in pair), *pair)
    return x.remap(out.shape, lambda *i: (*i[:-1], i[-1] - min(offset, 0), i[-1] + max(offset, 0)))


def _as_strided_reference(
    x: torch.Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> torch.Tensor:
    """The strides count the elements of `x` in their logical order, whatever its memory."""
    return x.flatten().clone().as_strided(size, stride, storage_offset or 0)


def _as_strided_shape(
    need: Need, x: Operand, shape: Any, strides: Any, offset: Size | None
) -> Spec:
    need(len(shape) == len(strides), "it takes one stride for each size")
    for number in (*shape, *strides, offset or 0):
        need(number >= 0, "sizes, strides and the offset must not be negative")
    last = (offset or 0) + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    total = sizes.product(x.shape)
    need(0 in shape or last < total, f"it reaches element {last}, and {x.name!r} has {total}")
    return Spec(tuple(shape), x.dtype)


def _as_strided(
    build: Builder, out: View, x: View, shape: Any, strides: Any, offset: Size | None
) -> View:
    return x.reshape(x.numel).remap(
        out.shape,
        lambda *index: [(offset or 0) + sum(i * n for i, n in zip(index, strides, strict=True))],
    )


def pixel_shuffle(build: Builder, out: View, x: View, factor: int) -> View:
    batch, (height, width) = sizes.product(out.shape[:-2]), x.shape[-2:]
    blocks = x.reshape(batch, factor, factor, height, width)
    return blocks.permute(0, 3, 1, 4, 2).reshape(*out.shape)


def _pixel_unshuffle(build: Builder, out: View, x: View, factor: int) -> View:
    batch, (height, width) = sizes.product(x.shape[:-2]), out.shape[-2:]
    blocks = x.reshape(batch, height, factor, width, factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(*out.shape)


# A shape rule of None leaves the shape to PyTorch.
_OPS: list[tuple[str, Callable[..., Any], Callable[..., Any] | None, list[Case]]] = [
    ("flip", _flip, None, [Case(_X, [1, -1])]),
    ("roll", _roll, None, [Case(_X, [2, -9], [1, 3]), Case(tensor(3, 5), [4])]),
    ("repeat", _repeat, None, [Case(tensor(3, 1, 5), [2, 1, 3, 2])]),
    ("tile", _repeat, None, [Case(tensor(3, 5), [2])]),
    ("repeat_interleave.self_int", _repeat_interleave, None, [Case(_X, 3, 1)]),
    ("unfold", _unfold, _unfold_shape, [Case(tensor(2, 9, 3), 1, 4, 2)]),
    ("diagonal", _diagonal, _diagonal_shape, [Case(_X, -1, 3, 1)]),
    ("as_strided", _as_strided, _as_strided_shape, [Case(_X, [3, 5], [11, 2], 4)]),
    ("pixel_shuffle", pixel_shuffle, None, [Case(tensor(2, 12, 3, 5), 2)]),
    ("pixel_unshuffle", _pixel_unshuffle, None, [Case(tensor(2, 6, 9), 3)]),
]
for _name, _lower, _shape, _cases in _OPS:
    register(
        f"aten.{_name}",
        _as_strided_reference if _name == "as_strided" else None,
        aliases=copy_form(_name),
        features=ANY_TENSOR,
        shape=_shape,
        lower=_lower,
        cases=_cases,
    )
ROLL = REGISTRY["aten.roll.default"]
