"""Shows where a tensor's elements lie in a texture or a buffer."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..base import dtypes
from ..base.errors import LabError, check_choice
from ..base.options import PACKINGS, STORAGES, Layout
from ..base.sizes import show_shape
from ..base.text import counted
from ..codegen import host
from ..codegen.formats import choose_format, padding_multiples, stored_dtype
from ..display.style import COLOURS, ORANGE
from ..gpu.device import open_device
from .base import Payload
from .picture import Picture, mixed
from .picture_view import PictureView, Scene, Setting, choice

_MAX_SLOTS = 2048
_MAX_RANK = 8
_ROW = 20
_PAGE_WIDTH = 720
_HUES = [colour for colour in COLOURS if colour != ORANGE]  # orange means padding
_DTYPES = {dtypes.name(dtype): dtype for dtype in dtypes.ALL}


class LayoutView(PictureView):
    """A tensor of this shape, element by element, beside its memory on the device.

    `shape` may also be a tensor or a graph's value. `pad` maps an axis to a multiple. Each argument
    is an attribute too, and assigning to it redraws the view.
    """

    shape = Setting()
    storage = Setting()
    packing = Setting()
    pad = Setting()
    dtype = Setting()

    def __init__(
        self,
        shape: object = (3, 2, 5),
        storage: str = "texture",
        packing: str = "width",
        pad: Mapping[int, int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype is None:
            own = getattr(shape, "dtype", None)
            dtype = own if isinstance(own, torch.dtype) else torch.float32
        super().__init__(shape=shape, storage=storage, packing=packing, pad=pad, dtype=dtype)

    @property
    def wasted_bytes(self) -> int:
        """The padding that the layout asks for. A driver may add more of its own."""
        form = self._format
        return (form.elements - math.prod(form.shape)) * form.stored.itemsize

    def place(self, *index: int) -> int | tuple[int, int, int, int]:
        """An element's slot in a buffer, or its texel's x, y and z and its component there."""
        shape = self._format.shape
        try:
            element = np.ravel_multi_index(index, shape) if shape or index else 0
        except (TypeError, ValueError) as error:
            raise LabError(f"{list(index)} is not an index of {show_shape(shape)}.") from error
        slot = int(np.flatnonzero(self._contents == element)[0])
        return self._texel(slot) if self._format.is_texture else slot

    def _texel(self, slot: int) -> tuple[int, int, int, int]:
        z, y, x, component = map(int, np.unravel_index(slot, (*self._format.extents[::-1], 4)))
        return x, y, z, component

    @functools.cached_property
    def _contents(self) -> np.ndarray:
        """The element in each slot, or -1: found by packing their numbers as for an upload."""
        form = replace(self._format, stored=torch.float64)
        numbers = torch.arange(math.prod(form.shape), dtype=form.stored).view(form.shape)
        memory = torch.empty(form.elements, dtype=form.stored)
        host.pack(form, numbers, memory, {})
        return memory.nan_to_num(-1).long().numpy()

    def _requested(self, setting: str, value: Any) -> dict[str, Any]:
        if setting == "shape":
            words = re.findall(r"[^\s,x×()\[\]]+", value)
            shape = tuple(int(word) if word.isdecimal() else word for word in words)
            return {"shape": shape, "pad": {a: n for a, n in self.pad.items() if -a <= len(shape)}}
        if setting.startswith("pad "):
            return {"pad": self.pad | {int(setting.removeprefix("pad ")): value}}
        return {setting: _DTYPES[value] if setting == "dtype" else value}

    def _prepare(self) -> Scene:
        shape = _checked_shape(getattr(self.shape, "shape", self.shape))
        check_choice("storage", self.storage, STORAGES)
        check_choice("packing", self.packing, PACKINGS)
        check_choice("dtype", self.dtype, _DTYPES.values())
        rank, pad = len(shape), Layout(pad=self.pad).pad
        if unexpected := pad.keys() - range(-rank, rank):
            axis = next(iter(unexpected))
            raise LabError(f"pad names the axis {axis!r}, and the shape is {show_shape(shape)}.")
        multiples, device = padding_multiples(shape, pad), open_device().adapter.capabilities
        stored = stored_dtype(self.dtype, device, half=False)
        form, note = choose_format(
            shape, self.dtype, stored, self.storage, self.packing, multiples, device
        )
        self._format = form
        self.__dict__.pop("_contents", None)
        pad = {axis - rank: multiple for axis, multiple in enumerate(multiples) if multiple > 1}
        self._settings |= {"shape": shape, "pad": pad}

        total, name = form.elements * stored.itemsize, dtypes.name(self.dtype)
        geometry = "Extents (x, y, z)" if form.is_texture else "Strides"
        facts = {
            "Padded shape": show_shape(form.padded),
            geometry: str(form.extents) if form.is_texture else show_shape(form.strides),
            "Memory": f"{total:,} bytes",
            "Wasted": f"{self.wasted_bytes:,} bytes ({self.wasted_bytes / total:.0%})",
        }
        notes = [f"This is {note}."] if note else []
        if form.elements > _MAX_SLOTS:
            notes.append(f"Its {form.elements:,} slots are too many to draw: try {_MAX_SLOTS:,}.")
        controls: list[Payload] = [
            {"setting": "shape", "label": "Shape", "value": ", ".join(map(str, shape))},
            choice("storage", "Storage", STORAGES, self.storage),
            choice("packing", "Packed dim", PACKINGS, self.packing),
            *(
                choice(f"pad {axis}", f"Pad {label} to", (1, 4, 8), pad.get(axis, 1))
                for axis, label in ((-2, "H"), (-1, "W"))
                if -axis <= rank
            ),
            choice("dtype", "Type", {"float32": "fp32", "float16": "fp16", "int8": "int8"}, name),
        ]
        title = f"{name} {show_shape(shape)} in a {self.packing}-packed {form.storage}"
        return Scene(title, facts, "Point at an element or a slot.", " ".join(notes), controls)

    def _draw(self, picture: Picture) -> None:
        form = self._format
        if form.elements > _MAX_SLOTS:
            return
        width = 22 if math.prod(form.shape) <= 100 else 28
        picture.text(0, 10, f"The tensor, {show_shape(form.shape)}", bold=True)
        slots = np.argsort(self._contents)[(self._contents < 0).sum() :]
        leading, (rows, columns) = form.shape[:-2], (1, 1, *form.shape)[-2:]
        planes = slots.reshape(-1, rows, columns)
        corners = _flow(len(planes), columns * width, rows * _ROW, 36 if leading else 20)
        for index, plane, (x, y) in zip(np.ndindex(leading), planes, corners, strict=True):
            if leading:
                picture.text(x, y - 5, str(list(index)))
            for (row, column), slot in np.ndenumerate(plane):
                self._draw_slot(picture, int(slot), x + column * width, y + row * _ROW, width)
        top = picture.height + 28
        (self._draw_texture if form.is_texture else self._draw_buffer)(picture, top, width)

    def _draw_texture(self, picture: Picture, top: float, width: int) -> None:
        across, down, depth = self._format.extents
        texels = counted(across * down * depth, "texel")
        picture.text(0, top, f"The texture: {texels} of four components", bold=True)
        pitch, line = 4 * width + 8, _ROW + 8
        corners = list(_flow(depth, across * pitch - 4, down * line - 4, top + 26))
        for z, (x, y) in enumerate(corners):
            picture.text(x, y - 5, f"z = {z}")
        for slot in range(self._format.elements):
            column, row, z, component = self._texel(slot)
            x, y = corners[z][0] + column * pitch, corners[z][1] + row * line
            if component == 0:
                picture.outline(x + 0.5, y + 0.5, 4 * width + 2, _ROW + 2)
            self._draw_slot(picture, slot, x + 2 + component * width, y + 2, width)

    def _draw_buffer(self, picture: Picture, top: float, width: int) -> None:
        form = self._format
        picture.text(0, top, f"The buffer: {counted(form.elements, 'slot')}, in order", bold=True)
        # A line holds whole runs of the dim whose neighbours are adjacent.
        fit = (_PAGE_WIDTH - 36) // (width + 2)
        run = min((stride for stride in form.strides if stride > 1), default=form.elements)
        run = min(run, fit)
        line = fit // run * run
        for slot in range(form.elements):
            row, column = divmod(slot, line)
            y = top + 10 + row * (_ROW + 4)
            if column == 0:
                picture.text(28, y + 13, str(slot), "end")
            self._draw_slot(picture, slot, 36 + column * width + column // run * 5, y, width)

    def _draw_slot(self, picture: Picture, slot: int, x: float, y: float, width: int) -> None:
        form, element = self._format, int(self._contents[slot])
        box = (x, y, width - 1, _ROW - 1)
        hover: dict[str, Any]
        if form.is_texture:
            *texel, component = self._texel(slot)
            where, hover = (
                f"texel {tuple(texel)}, component {component}",
                {"group": slot // 4},
            )
        else:
            where, hover = f"slot {slot}, at byte {slot * form.stored.itemsize}", {}
        if element < 0:
            picture.cell(box, None, tip=f"Padding in {where}. It may hold anything.", **hover)
            return
        index = [int(i) for i in np.unravel_index(element, form.shape)]
        rows, columns = (1, 1, *form.shape)[-2:]
        plane, row = divmod(element // columns, rows)
        fill = mixed(_HUES[plane % len(_HUES)], "#ffffff", 0.65 if row % 2 else 0.4)
        tip = f"Element {index} lies in {where}."
        picture.cell(box, fill, str(element), tip=tip, link=slot, **hover)


def _checked_shape(shape: object) -> tuple[int, ...]:
    if (
        not isinstance(shape, Sequence)
        or len(shape) > _MAX_RANK
        or not all(isinstance(size, Integral) and int(size) > 0 for size in shape)
    ):
        raise LabError(f"A shape is up to {_MAX_RANK} positive ints, as in 3, 2, 5; got {shape}.")
    return tuple(map(int, shape))


def _flow(count: int, width: float, height: float, top: float) -> Iterator[tuple[float, float]]:
    """The corners of equal blocks, set like words on a page."""
    pitch = max(width, 44) + 20
    across = max(int((_PAGE_WIDTH + 20) // pitch), 1)
    return ((i % across * pitch, top + i // across * (height + 24)) for i in range(count))
