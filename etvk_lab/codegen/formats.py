"""The physical form of a tensor: storage, packing, padding and element type."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..base import dtypes, sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..base.options import Packing, Storage
from ..base.sizes import Shape, Size

PACKED_AXES = {"width": -1, "height": -2, "channels": -3}
_SLACK_BYTES = 32  # buffers end on a whole vector of any type, so a load at the tail stays inside
_MAX_PAGES = 64


@dataclass(frozen=True)
class Format:
    shape: Shape
    dtype: torch.dtype
    stored: torch.dtype
    """Differs from `dtype` under `precision="fp16"`, and where the device lacks a narrow type."""
    storage: Storage
    packing: Packing
    padded: Shape
    page_elements: int = 0
    """A buffer larger than one binding is cut into pages this long. 0 for any other."""
    dimensions: Literal[2, 3] = 3
    """Of a texture. Only ET-VK's templates ask for 2, which holds a width-packed matrix."""

    @property
    def is_texture(self) -> bool:
        return self.storage == "texture"

    @property
    def packed_axis(self) -> int:
        """Counted from the end. A tensor of lower rank is taken to have leading dims of 1."""
        return PACKED_AXES[self.packing]

    @functools.cached_property
    def strides(self) -> Shape:
        """Of a buffer. Neighbours along the packed dim are adjacent."""
        rank = len(self.shape)
        strides, step = [0] * rank, 1
        for axis in sorted(range(rank), key=lambda a: (a - rank != self.packed_axis, -a)):
            strides[axis], step = step, sizes.expand(step * self.padded[axis])
        return tuple(strides)

    @functools.cached_property
    def texels(self) -> Shape:
        """(N, C, H, W) of a texture, with the packed dim counted in texels."""
        counts = [1] * (4 - len(self.shape)) + list(self.padded)
        counts[self.packed_axis] = sizes.divide_up(counts[self.packed_axis], 4)
        return tuple(counts)

    @functools.cached_property
    def extents(self) -> Shape:
        batch, channels, height, width = self.texels
        return width, height, sizes.product((batch, channels))

    @functools.cached_property
    def elements(self) -> Size:
        """Slots in memory, padding included."""
        return sizes.product((*self.extents, 4) if self.is_texture else self.padded)

    @functools.cached_property
    def page_bytes(self) -> tuple[int, ...]:
        """The size of each buffer to allocate."""
        total = max(sizes.largest(self.elements), 1) * self.stored.itemsize
        page = self.page_elements * self.stored.itemsize or total
        lengths = (min(page, total - start) for start in range(0, total, page))
        return tuple(sizes.round_up(length, _SLACK_BYTES) for length in lengths)


def stored_dtype(dtype: torch.dtype, device: Capabilities, half: bool) -> torch.dtype:
    if dtype == torch.bfloat16:  # never as halves, which would save nothing and lose its range
        return dtype if device.fp16 else torch.float32
    if dtype in dtypes.FLOATS:
        return torch.float16 if device.fp16 and (half or dtype == torch.float16) else torch.float32
    if dtype.itemsize == 1:
        return torch.int32 if not device.int8 else torch.uint8 if dtype == torch.bool else dtype
    return dtype


def padding_multiples(shape: Shape, pad: Mapping[Any, int]) -> tuple[int, ...]:
    """The multiple for each axis, from a map keyed by axes and by the names of Dims."""
    rank = len(shape)
    return tuple(
        pad.get(axis) or pad.get(axis - rank) or pad.get(getattr(size, "name", None), 1)
        for axis, size in enumerate(shape)
    )


@functools.lru_cache(maxsize=4096)
def choose_format(
    shape: Shape,
    dtype: torch.dtype,
    stored: torch.dtype,
    storage: Storage,
    packing: Packing,
    multiples: tuple[int, ...],
    device: Capabilities,
    dimensions: Literal[2, 3] = 3,
) -> tuple[Format, str]:
    """The format nearest to the one asked for, and a note on any difference."""
    padded = [
        sizes.round_up(size, multiple) for size, multiple in zip(shape, multiples, strict=True)
    ]
    form = Format(shape, dtype, stored, "buffer", packing, tuple(padded))
    notes = []
    if stored.itemsize > dtype.itemsize:
        notes.append(f"kept as {dtypes.name(stored)}: the device lacks {dtypes.name(dtype)}")
    if storage == "texture":
        if len(shape) >= -form.packed_axis:
            padded[form.packed_axis] = sizes.round_up(padded[form.packed_axis], 4)
        texture = replace(form, storage="texture", padded=tuple(padded), dimensions=dimensions)
        reason = _why_not_a_texture(texture, device)
        if not reason:
            return texture, "; ".join(notes)
        notes.append(f"a buffer, because {reason}")
    elements = sizes.largest(form.elements)
    page = device.max_buffer_bytes // _SLACK_BYTES * _SLACK_BYTES // stored.itemsize
    most = min(sizes.INT_MAX, page * min(_MAX_PAGES, device.max_buffer_bindings // 2))
    if elements > most:
        raise LabError(
            f"a tensor of shape {sizes.show_shape(shape)} needs {elements * stored.itemsize:,} "
            f"bytes, and {most * stored.itemsize:,} are available to one tensor. Make it smaller, "
            "or lower the max of its dims."
        )
    if elements > page:
        form = replace(form, page_elements=page)
        notes.append(
            f"in {len(form.page_bytes)} parts: a buffer holds {device.max_buffer_bytes:,} bytes"
        )
    return form, "; ".join(notes)


def _why_not_a_texture(form: Format, device: Capabilities) -> str:
    if len(form.shape) > 4:
        return f"its rank is {len(form.shape)} and a texture's is at most 4"
    if form.stored == torch.int64:
        return "textures have no int64 format"
    extents = tuple(map(sizes.largest, form.extents))
    if 0 in extents:
        return "it is empty"
    most = device.max_texture_extent if form.dimensions == 3 else device.max_texture_extent_2d
    if max(extents) > most:
        return f"its extents {extents} pass the texture limit of {most}"
    return ""
