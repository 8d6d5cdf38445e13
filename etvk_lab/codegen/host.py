"""The host's side of a layout: moves a tensor's elements to and from a copy of its memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from ..base import sizes
from ..base.sizes import Maximum, Minimum
from .formats import Format
from .views import Index, View

_MAX_ADDRESS_PARTS = 400  # each further roll or reshape may double them


def _logical(form: Format, memory: torch.Tensor, values: Mapping[str, int]) -> torch.Tensor:
    """A buffer's elements within its memory."""
    shape, strides = (sizes.evaluate_shape(part, values) for part in (form.shape, form.strides))
    return memory.as_strided(shape, strides)


def _lanes_by_index(form: Format, memory: torch.Tensor, values: Mapping[str, int]) -> torch.Tensor:
    """A texture's memory as (N, C, H, W), with the packed dim split into texel and lane."""
    texels = memory.view(*sizes.evaluate_shape(form.texels, values), 4)
    return texels.movedim(-1, form.packed_axis + 5)


def pack(form: Format, data: torch.Tensor, memory: torch.Tensor, values: Mapping[str, int]) -> None:
    """Write `data` into `memory`, a flat tensor of the stored dtype. Float padding becomes NaN."""
    filler = math.nan if form.stored.is_floating_point else 0x55
    if form.is_texture:
        target = _lanes_by_index(form, memory, values)
        padded = target.new_full(target.shape, filler)
        _unpadded(form, padded, values).copy_(data)
        target.copy_(padded)
    else:
        if memory.numel() != data.numel():
            memory.fill_(filler)
        _logical(form, memory, values).copy_(data)


def _unpadded(form: Format, split: torch.Tensor, values: Mapping[str, int]) -> torch.Tensor:
    shape = sizes.evaluate_shape(form.shape, values)
    merged = split.flatten(form.packed_axis + 4, form.packed_axis + 5)
    return merged[(0,) * (4 - len(shape)) + tuple(slice(size) for size in shape)]


def can_gather(view: View) -> bool:
    """Whether `unpack` reads it without strides: its address is short, and has fixed quotients."""
    address = sympy.sympify(view.in_buffer().address[0])
    parts = list(itertools.islice(sympy.preorder_traversal(address), _MAX_ADDRESS_PARTS))
    fixed = all(isinstance(s, Index) for s in sizes.symbols_in(address, *view.shape))
    return fixed and len(parts) < _MAX_ADDRESS_PARTS and not address.has(Minimum, Maximum)


def _offsets(view: View) -> torch.Tensor:
    grids = torch.meshgrid(*map(torch.arange, view.shape), indexing="ij")
    index: dict[str, Any] = {f"i{axis}": grid for axis, grid in enumerate(grids)}
    return sizes.evaluate(view.address[0], index)


def unpack(view: View, memory: torch.Tensor, values: Mapping[str, int]) -> torch.Tensor:
    """The elements of a view, given its tensor's memory. The result may alias `memory`."""
    form = view.format
    if form.is_texture:
        whole = _unpadded(form, _lanes_by_index(form, memory, values), values)
        if view == view.tensor.view():
            return whole
        view, memory = view.in_buffer(), whole.flatten().contiguous()
    if not view.strided:
        return memory[_offsets(view)]
    offset, strides = view.strided
    shape = sizes.evaluate_shape(view.shape, values)
    if 0 in shape:
        return memory.new_empty(shape)
    start = memory.storage_offset() + sizes.evaluate(offset, values)
    steps = sizes.evaluate_shape(strides, values)
    # PyTorch has no negative strides: walk those axes from their other end, and flip them.
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    start += sum(steps[axis] * (shape[axis] - 1) for axis in backwards)
    result = memory.as_strided(shape, [abs(step) for step in steps], start)
    return result.flip(backwards) if backwards else result


def strided_view(view: View, data: torch.Tensor) -> torch.Tensor:
    """The elements of a static view, given its whole tensor's."""
    if view == view.tensor.view():
        return data
    view = view.in_buffer()
    form = view.format
    if form.packing == "width" and form.padded == form.shape:
        return unpack(view, data.contiguous().view(-1), {})
    memory = data.new_empty(form.elements)
    _logical(form, memory, {}).copy_(data)
    return unpack(view, memory, {})
