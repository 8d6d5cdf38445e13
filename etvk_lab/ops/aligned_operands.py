"""Operands and results whose rows are aligned, for wide loads and for workgroup matrices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Size
from ..codegen import mirrors
from ..codegen.builder import Builder, has_aligned_rows
from ..codegen.views import Tensor, View, lanes, lies_in_runs

_DRIVER_SHARED_BYTES = 8192  # what a driver keeps for itself, in a shader with workgroup matrices


def aligned(build: Builder, view: View, multiple: int) -> View:
    """The view, or a copy, as one buffer with adjacent columns and aligned rows."""
    if has_aligned_rows(view, multiple):
        return view
    mirrored = _mirrored(build, view, multiple) if view.format.is_texture else None
    return mirrored or build.converted(view, Layout("buffer", "width", {-1: multiple}))


def is_gathered(view: View) -> bool:
    """Whether its rows, along axis 1, overlap or are not evenly spaced, as an image's patches."""
    strided = view.strided
    return not strided or not (view.shape[1] == 1 or sizes.decided(strided[1][1] >= view.shape[-1]))


def is_gathered_in_words(build: Builder, view: View) -> bool:
    """Whether it is gathered, eight elements at a time. A texture is judged by its mirror."""
    if view.format.is_texture:
        view = view.moved_to(_new_mirror(build, view.tensor, 8))
    return is_gathered(view) and lies_in_runs(view.format, view.shape, view.address, 8)


def as_matrices(build: Builder, view: View) -> View:
    """`aligned` for workgroup matrices, whose rows must also not overlap."""
    rows = aligned(build, view, 8)
    return build.converted(view, Layout("buffer", "width", {-1: 8})) if is_gathered(rows) else rows


def from_mirror(build: Builder, view: View) -> View:
    """The view over its texture's mirror, if that has one already."""
    mirror = build.mirrors.get(view.tensor)
    return view.moved_to(mirror) if mirror else view


def fits_matrices(build: Builder, *shapes: Sequence[Size]) -> bool:
    """Workgroup matrices go straight to memory, so each tensor must be one binding."""
    padded = (sizes.product((*shape[:-1], sizes.round_up(shape[-1], 8))) for shape in shapes)
    fits = 4 * max(map(sizes.largest, padded)) <= build.device.max_buffer_bytes
    return build.device.cooperative_matrix2 and fits


def in_rows(build: Builder, constant: View) -> View:
    """A constant, or a copy in the same storage, whose rows can be read in whole vectors."""
    form = constant.format
    if not form.is_texture:
        return aligned(build, constant, 8 if form.stored == torch.float16 else 4)
    if lanes(form, constant.shape, constant.address) == "texel":
        return constant
    return build.converted(constant, Layout("texture", "width"))


def _new_mirror(build: Builder, texture: Tensor, multiple: int) -> Tensor:
    form = texture.format
    layout = Layout("buffer", form.packing, {form.packed_axis: multiple})
    name, exact = f"{texture.name}.mirror", form.stored == torch.float32
    return build.tensor(name, form.shape, form.dtype, "scratch", layout, exact, mirrors.NOTE)


def _mirrored(build: Builder, view: View, multiple: int) -> View | None:
    """A view of a texture, over its mirror, if it can have one with aligned rows."""
    texture = view.tensor
    mirror = build.mirrors.get(texture)
    if mirror is None:
        # What the host wrote, or an earlier call, would be missing from a mirror.
        writers = build.writers.get(texture, [])
        if len(writers) != 1 or texture.persistent or texture in build.overwritten:
            return None
        mirror = _new_mirror(build, texture, multiple)
    moved = view.moved_to(mirror)
    if not has_aligned_rows(moved, multiple):
        return None
    if texture not in build.mirrors and not mirrors.add_mirror(writers[0], texture, mirror):
        return None
    build.mirrors[texture] = mirror
    return moved


@contextlib.contextmanager
def aligned_output(build: Builder, view: View, multiple: int) -> Iterator[View]:
    """`aligned` for a view that a kernel writes whole."""
    if has_aligned_rows(view, multiple):
        yield view
        return
    if view.format.is_texture and view.numel == sizes.product(view.format.shape):
        # What is converted from stays as the mirror, so the next product need not wait for that.
        mirror = _new_mirror(build, view.tensor, multiple)
        if has_aligned_rows(target := view.moved_to(mirror), multiple):
            yield target
            build.convert(view.tensor.view(), mirror.view())
            build.mirrors[view.tensor] = mirror
            return
    layout = Layout("buffer", "width", {-1: multiple})
    exact = view.format.stored == torch.float32
    target = build.scratch("result", view.shape, view.dtype, layout=layout, exact=exact)
    yield target
    build.convert(view, target)


def matrix_output(
    build: Builder, view: View, rows: int, columns: int
) -> AbstractContextManager[View]:
    """`aligned_output` for workgroup matrices, whose tiles can reach a texture of halves."""
    form, needed = view.format, 2 * rows * (columns + 8) + _DRIVER_SHARED_BYTES
    in_texels = form.is_texture and lanes(form, view.shape, view.address) == "texel"
    if in_texels and form.stored == torch.float16 and needed <= build.device.max_shared_bytes:
        return contextlib.nullcontext(view)
    return aligned_output(build, view, 8)
