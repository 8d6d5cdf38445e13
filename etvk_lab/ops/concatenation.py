"""Ops whose result is pieced together: concatenation and replaced slices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..base import sizes
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.thread_order import each_element
from ..codegen.views import View
from .cases import Case, tensor
from .copies import as_dtype, cast_into
from .registry import ANY_TENSOR, REGISTRY, Need, Operand, Spec, register
from .shapes import need_shape
from .views import from_end, select_shape, slice_ends, slice_shape

_MAX_PIECES = 6
_X = tensor(2, 3, 5, 7)


class Piece(NamedTuple):
    view: View
    starts: Mapping[int, Size]
    """Where it begins in the result, on each axis that it does not span."""
    step: int = 1


def assemble(build: Builder, out: View, pieces: Sequence[Piece], fill: Any = 0) -> None:
    """Each element comes from the first piece that covers it, or else is `fill`."""
    pieces = [piece for piece in pieces if piece.view.numel != 0]
    views = {f"x{i}": as_dtype(build, piece.view, out.dtype) for i, piece in enumerate(pieces)}
    places = tuple(
        (
            tuple((axis % out.rank, sizes.simplify(at)) for axis, at in piece.starts.items()),
            piece.step,
        )
        for piece in pieces
    )
    filler = glsl.constant(fill, out.dtype)
    body = shader_file("pieces", places=places, rank=out.rank, FILL=filler)
    each_element(build, body, views, out)


def _cat(build: Builder, out: View, tensors: Sequence[View], dim: int) -> None:
    most, done = min(_MAX_PIECES, build.device.bindings - 1), 0
    runs: list[list[tuple[View, Size]]] = [[]]  # neighbouring parts, which one dispatch copies
    for part in (part for part in tensors if part.numel != 0):
        in_place = part == out.narrow(dim, done, part.shape[dim])
        if in_place or len(runs[-1]) == most:
            runs.append([])
        if not in_place:
            runs[-1].append((part, done))
        done += part.shape[dim]
    for run in filter(None, runs):
        first, length = run[0][1], sum(part.shape[dim] for part, _ in run)
        pieces = [Piece(part, {dim: start - first}) for part, start in run]
        assemble(build, out.narrow(dim, first, length), pieces)


CAT = register(
    "aten.cat",
    features=ANY_TENSOR,
    aliases=["aten.concat", "aten.concatenate"],
    lower=_cat,
    cases=[
        Case([_X, tensor(2, 3, 5, 2), tensor(0)], -1),
        Case([tensor(3, 5), tensor(2, 5, dtype=torch.int32)]),
        Case([tensor(2, 1 + i % 2, 3) for i in range(8)], 1),
    ],
)


def _stack(build: Builder, out: View, tensors: Sequence[View], dim: int) -> None:
    shape = list(out.shape)
    shape[dim] = 1
    _cat(build, out, [part.reshape(*shape) for part in tensors], dim)


register(
    "aten.stack", features=ANY_TENSOR, lower=_stack, cases=[Case([tensor(3, 5), tensor(3, 5)], -1)]
)


def _slice_scatter_shape(need: Need, x: Operand, source: Operand, *where: Any) -> Spec:
    need_shape(need, source, slice_shape(need, x, *where).shape)
    return Spec(x.shape, x.dtype)


def _slice_scatter(
    build: Builder, out: View, x: View, source: View, dim: int, start: Size, end: Size, step: int
) -> None:
    first, _ = slice_ends(x.shape[dim], start, end)
    assemble(build, out, [Piece(source, {dim: first}, step), Piece(x, {})])


register(
    "aten.slice_scatter",
    features=ANY_TENSOR,
    shape=_slice_scatter_shape,
    lower=_slice_scatter,
    cases=[Case(_X, tensor(2, 3, 5, 3), 3, -6, None, 2)],
)


def _assign_slice(
    state: torch.Tensor,
    value: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> None:
    torch.ops.aten.slice(state, dim, start, end, step).copy_(value)


def _assign_slice_shape(need: Need, *arguments: Any) -> tuple[()]:
    _slice_scatter_shape(need, *arguments)
    return ()


def _lower_assign_slice(
    build: Builder, out: Any, state: View, value: View, dim: int, start: Size, end: Size, step: int
) -> None:
    first, _ = slice_ends(state.shape[dim], start, end)
    cast_into(build, state.narrow(dim, first, value.shape[dim], step), value)


register(
    "lab.assign_slice",
    _assign_slice,
    features=ANY_TENSOR,
    shape=_assign_slice_shape,
    mutates=("state",),
    lower=_lower_assign_slice,
    cases=[Case(tensor(3, 7, 5, kind="state"), tensor(3, 2, 5), 1, 3, 5)],
)


REGISTRY["aten.slice_scatter.default"].in_place = REGISTRY["lab.assign_slice.default"]


def _select_scatter_shape(need: Need, x: Operand, source: Operand, dim: int, index: Size) -> Spec:
    need_shape(need, source, select_shape(need, x, dim, index).shape)
    return Spec(x.shape, x.dtype)


def _select_scatter(
    build: Builder, out: View, x: View, source: View, dim: int, index: Size
) -> None:
    piece = source.reshape(*x.narrow(dim, 0, 1).shape)
    assemble(build, out, [Piece(piece, {dim: from_end(index, x.shape[dim])}), Piece(x, {})])


register(
    "aten.select_scatter",
    features=ANY_TENSOR,
    shape=_select_scatter_shape,
    lower=_select_scatter,
    cases=[Case(_X, tensor(2, 5, 7), 1, -2)],
)
