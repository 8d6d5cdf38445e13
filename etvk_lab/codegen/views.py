"""Tensors, and views: the ways in which a kernel may index one.

A view maps its own index (i0, i1, ...) to an address in the tensor: an offset in a buffer, or
(n, c, h, w) in a texture. Reshapes, slices, transposes and broadcasts only compose that map, so a
kernel written for one shape reads any of them, in any layout, without a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import sympy
import torch

from ..base import sizes
from ..base.sizes import Shape, Size
from .formats import Format

Role = Literal["weight", "state", "input", "activation", "scratch"]
Lanes = Literal["texel", "shared", "same", "apart"]
Inside = tuple[tuple[Size, Size], ...]
"""Positions, each with a length. An element is zero, and is not read, unless each is within it."""


class Index(sizes.Bounded):
    """One axis of a view's index."""


@functools.lru_cache(maxsize=4096)
def indices(shape: Shape) -> Shape:
    """The symbols i0, i1, ... that index a shape. An axis of length 1 has the constant 0."""
    ends = map(sizes.largest, shape)
    return tuple(Index(f"i{axis}", end - 1, 0) if end > 1 else 0 for axis, end in enumerate(ends))


def flat_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return sizes.expand(flat)


def split_index(flat: Size, shape: Sequence[Size]) -> list[Size]:
    """The inverse of `flat_index`, written so that flattening it again cancels exactly."""
    index = []
    for size in reversed(shape[1:]):
        outer = sizes.divide(flat, size)
        index.append(sizes.expand(flat - outer * size))
        flat = outer
    return [flat, *reversed(index)][: len(shape)]


@functools.lru_cache(maxsize=8192)
def _compose(shape: Shape, address: Shape, index: Shape) -> Shape:
    values = dict(zip(indices(shape), map(sizes.simplify, index), strict=True))
    return tuple(sizes.substitute(part, values) for part in address)


@functools.lru_cache(maxsize=8192)
def _reshaped_index(old: Shape, new: Shape) -> Shape:
    """Groups of axes with equal products map onto each other, so that few divisions are needed."""
    if 0 in old:
        return (0,) * len(old)
    new_ends = {sizes.product(new[:end]): end for end in range(len(new) + 1)}
    index: list[Size] = []
    start = 0
    for end in range(1, len(old) + 1):
        stop = len(new) if end == len(old) else new_ends.get(sizes.product(old[:end]))
        if stop is not None:
            flat = flat_index(indices(new)[start:stop], new[start:stop])
            index += split_index(flat, old[len(index) : end])
            start = stop
    return tuple(index)


@dataclass(frozen=True)
class IndexMap:
    shape: Shape
    address: Shape
    inside: Inside = field(default=(), kw_only=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def at(self, *index: Size) -> Shape:
        return _compose(self.shape, self.address, index)

    def remap(self, shape: Sequence[Size], source: Callable[..., Sequence[Size]]) -> Self:
        """A view of `shape` whose element [i, j, ...] is this one's `source(i, j, ...)`."""
        shape = tuple(map(sizes.simplify, shape))
        index = tuple(source(*indices(shape)))
        if shape == self.shape and index == indices(shape):
            return self
        inside = tuple((_compose(self.shape, (at,), index)[0], end) for at, end in self.inside)
        return replace(self, shape=shape, address=self.at(*index), inside=inside)

    def reshape(self, *shape: Size) -> Self:
        new = tuple(map(sizes.simplify, shape))
        return (
            self
            if new == self.shape
            else self.remap(new, lambda *_: _reshaped_index(self.shape, new))
        )

    def permute(self, *order: int) -> Self:
        axes = [axis % self.rank for axis in order]
        shape = [self.shape[axis] for axis in axes]
        return self.remap(shape, lambda *index: [index[axes.index(a)] for a in range(self.rank)])

    def move_last(self, axis: int) -> Self:
        return self.permute(*(a for a in range(self.rank) if a != axis % self.rank), axis)

    def broadcast(self, *shape: Size) -> Self:
        return self.remap(
            shape,
            lambda *index: [
                0 if size == 1 else position
                for size, position in zip(self.shape, index[len(shape) - self.rank :], strict=True)
            ],
        )

    def narrow(self, axis: int, start: Size, length: Size, step: int = 1) -> Self:
        axis %= self.rank
        return self.remap(
            (*self.shape[:axis], length, *self.shape[axis + 1 :]),
            lambda *index: (*index[:axis], start + step * index[axis], *index[axis + 1 :]),
        )

    def with_border(self, axis: int, before: int, length: Size) -> Self:
        """With zeros round an axis, to be read only. A vector must never straddle their edge."""
        view = self.narrow(axis, -before, length)
        if before <= 0 and sizes.decided(length - before <= self.shape[axis]):
            return view
        position = indices(view.shape)[axis] - before
        return replace(view, inside=(*view.inside, (position, self.shape[axis])))

    def rows(self) -> Self:
        """As a matrix: every axis but the last becomes one."""
        return self.reshape(sizes.product(self.shape[:-1]), *self.shape[-1:] or (1,))


@dataclass(eq=False)
class Tensor:
    """Memory on the device."""

    name: str
    format: Format
    role: Role
    note: str = ""
    data: Callable[[], torch.Tensor] | None = None
    """The contents of a weight, or the first contents of a state that does not start at zero."""

    @property
    def persistent(self) -> bool:
        return self.role in ("weight", "state")

    def view(self) -> View:
        index = indices(self.format.shape)
        return View(self.format.shape, _address(self.format, index), self)


@functools.lru_cache(maxsize=4096)
def _address(form: Format, index: Shape) -> Shape:
    if form.is_texture:
        return (0,) * (4 - len(index)) + index
    return (sizes.expand(sum(i * stride for i, stride in zip(index, form.strides, strict=True))),)


@dataclass(frozen=True)
class View(IndexMap):
    tensor: Tensor

    @property
    def format(self) -> Format:
        return self.tensor.format

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def strided(self) -> tuple[Size, Shape] | None:
        """The offset and strides of a view of a buffer, if it has any."""
        plain = not (self.format.is_texture or self.inside)
        return linear_terms(self.address[0], self.shape) if plain else None

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row is unbroken in a plain buffer, however the rows are ordered."""
        *outer, column = indices(self.shape)
        plain = self.in_buffer()
        return sizes.expand(plain.address[0] - plain.at(*outer, 0)[0]) == column

    def moved_to(self, twin: Tensor) -> View:
        """This view of a texture, over another tensor of the texture's shape."""
        index = self.address[4 - len(twin.format.shape) :]
        return replace(self, address=_address(twin.format, index), tensor=twin)

    def in_buffer(self) -> View:
        """The view as it would be if its texture were a plain buffer, as on the host."""
        form = self.format
        if not form.is_texture:
            return self
        plain = Format(form.shape, form.dtype, form.stored, "buffer", "width", form.shape)
        return self.moved_to(replace(self.tensor, format=plain))


@functools.lru_cache(maxsize=8192)
def linear_terms(address: Size, shape: Shape) -> tuple[Size, Shape] | None:
    """Split `offset + i0 * stride0 + ...` into its parts. None if it has another form."""
    address = sympy.sympify(address)
    if any(call.atoms(Index) for call in address.atoms(sympy.Function)):
        return None
    index = indices(shape)
    strides = tuple(0 if i == 0 else sizes.simplify(address.coeff(i)) for i in index)
    return sizes.substitute(address, dict.fromkeys(index, 0)), strides


def _steps(shape: Shape, address: Shape, length: int) -> tuple[Shape, list[list[Size]]]:
    """The address of any run of neighbours on the last axis, and how far the others lie from it."""
    outer = indices(shape)[:-1]
    run = Index("run", max(sizes.largest(shape[-1]) - 1, 0) // length, 0)
    first = _compose(shape, address, (*outer, length * run))
    terms = [linear_terms(part, shape) for part in address]
    strides = [part[1][-1] for part in terms if part]
    if len(strides) == len(address):  # most views, for which this is far quicker
        return first, [[lane * stride for stride in strides] for lane in range(1, length)]
    others = (_compose(shape, address, (*outer, length * run + lane)) for lane in range(1, length))
    return first, [[sizes.expand(a - b) for a, b in zip(at, first, strict=True)] for at in others]


@functools.lru_cache(maxsize=8192)
def lanes(form: Format, shape: Shape, address: Shape) -> Lanes:
    """Where four neighbours on a view's last axis lie, starting from a multiple of 4.

    "texel": they are one whole texel or vector. "shared": they lie in order in one, but it may
    hold other rows' elements too. "same": they are one element. "apart": anywhere else.
    """
    if not shape:
        return "apart"
    packed = form.packed_axis if form.is_texture else 0
    first, steps = _steps(shape, address, 4)
    if indices(shape)[-1] != 0:
        if not any(step != 0 for row in steps for step in row):
            return "same"
        for lane, row in enumerate(steps, 1):
            if row.pop(packed) != lane or any(step != 0 for step in row):
                return "apart"
    if not sizes.divisible(first[packed], 4):
        return "apart"
    width = ((1,) * 4 + form.shape)[packed]
    whole_rows = form.is_texture and (width == shape[-1] or sizes.largest(width) == shape[-1] == 1)
    return "texel" if whole_rows or sizes.divisible(shape[-1], 4) else "shared"


@functools.lru_cache(maxsize=8192)
def lies_in_runs(form: Format, shape: Shape, address: Shape, length: int) -> bool:
    """Whether each `length` neighbours on the last axis are adjacent and aligned, in one buffer."""
    if form.is_texture or form.page_elements or not sizes.divisible(shape[-1], length):
        return False
    start, steps = _steps(shape, address, length)
    return steps == [[lane] for lane in range(1, length)] and sizes.divisible(start[0], length)
