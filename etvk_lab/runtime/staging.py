"""Host-visible memory through which tensors reach the device and come back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from ..base import sizes
from ..codegen import host
from ..codegen.views import Index, Tensor, View
from ..gpu.commands import Commands
from ..gpu.device import Device
from ..gpu.memory import Buffer, HostBuffer, Image, Resource

Numbers = Mapping[str, int]
_ALIGNMENT = 64
# PyTorch shares a copy among its threads above the first size. Waking them can take 300 µs, which
# pays only above the second.
_SERIAL_ELEMENTS, _THREADED_ELEMENTS = 1 << 15, 1 << 19


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if _SERIAL_ELEMENTS < source.numel() < _THREADED_ELEMENTS and source.is_contiguous():
        pieces = (tensor.view(-1).split(_SERIAL_ELEMENTS) for tensor in (target, source))
        for part, data in zip(*pieces, strict=True):
            part.copy_(data)
        return target
    return target.copy_(source)


def staged_bytes(tensor: Tensor, dims: Numbers) -> int:
    """What a copy must move at these dims, whatever the scalars turn out to be."""
    form = tensor.format
    if form.is_texture:
        return 4 * sizes.product(_extents(tensor, dims)) * form.stored.itemsize
    return max(sizes.largest_given(form.elements, dims), 0) * form.stored.itemsize


def _extents(tensor: Tensor, dims: Numbers) -> list[int]:
    return [max(sizes.largest_given(extent, dims), 0) for extent in tensor.format.extents]


class Staging:
    """A slot for each tensor, after `reserved` bytes that are the caller's own."""

    def __init__(
        self,
        device: Device,
        tensors: Iterable[Tensor],
        dims: Numbers,
        reserved: int = 0,
        reuse: HostBuffer | None = None,
    ) -> None:
        self._offsets: dict[Tensor, int] = {}
        end = sizes.round_up(reserved + 1, _ALIGNMENT)
        for tensor in dict.fromkeys(tensors):
            self._offsets[tensor] = end
            end += sizes.round_up(staged_bytes(tensor, dims), _ALIGNMENT)
        self.buffer = reuse if reuse and reuse.size >= end else HostBuffer(device, end)
        self._bytes = torch.from_numpy(self.buffer.bytes)

    def record(
        self,
        commands: Commands,
        tensor: Tensor,
        parts: Sequence[Resource],
        dims: Numbers,
        upload: bool,
    ) -> None:
        offset, remaining = self._offsets[tensor], staged_bytes(tensor, dims)
        for part in parts:
            if isinstance(part, Image) and remaining:
                commands.copy_texels(part, _extents(tensor, dims), self.buffer, offset, upload)
            elif isinstance(part, Buffer) and (size := min(part.size, remaining)):
                ends = ((self.buffer, offset), (part, 0))
                source, target = ends if upload else ends[::-1]
                commands.copy(*source, *target, size)
                offset, remaining = offset + size, remaining - size

    def _memory(self, tensor: Tensor, dims: Numbers, numbers: Numbers) -> torch.Tensor:
        """The part of a tensor's slot that is in use at these sizes."""
        form, start = tensor.format, self._offsets[tensor]
        slot = self._bytes[start : start + staged_bytes(tensor, dims)].view(form.stored)
        if not form.is_texture:
            return slot[: sizes.evaluate(form.elements, numbers)]
        width, height, depth = sizes.evaluate_shape(form.extents, numbers)
        return slot.view(*_extents(tensor, dims)[::-1], 4)[:depth, :height, :width]

    def _window(self, view: View, dims: Numbers) -> torch.Tensor | None:
        """The view's elements in place, if they are contiguous there whatever the scalars are."""
        form = view.format
        symbols = sizes.symbols_in(*form.shape, *view.shape, *view.address)
        if any(not isinstance(s, Index) and s.name not in dims for s in symbols):
            return None
        memory = self._memory(view.tensor, dims, dims)
        window = host.unpack(view, memory, dims)
        whole = window.numel() == memory.numel() and window.data_ptr() == memory.data_ptr()
        return window if whole and window.is_contiguous() else None

    def writer(self, view: View, dims: Numbers) -> Callable[[torch.Tensor, Numbers], object]:
        """A function that fills the slot of a whole tensor. What can be worked out early is."""
        window = self._window(view, dims)
        if window is None:
            return lambda data, numbers: host.pack(
                view.format, data, self._memory(view.tensor, dims, numbers), numbers
            )
        return lambda data, numbers: _copy(window, data)

    def reader(self, view: View, dims: Numbers) -> Callable[[Numbers], torch.Tensor]:
        """A function that gives a copy of the view's elements, in their logical dtype."""
        window, dtype = self._window(view, dims), view.dtype
        as_stored = window is not None and window.dtype == dtype != torch.bfloat16  # NumPy lacks it
        if window is not None and as_stored and window.numel() < _THREADED_ELEMENTS:
            array = window.numpy()
            return lambda numbers: torch.from_numpy(array.copy())

        def read(numbers: Numbers) -> torch.Tensor:
            found = window
            if found is None:
                found = host.unpack(view, self._memory(view.tensor, dims, numbers), numbers)
            return _copy(torch.empty(found.shape, dtype=dtype), found)

        return read

    def padded_reader(self, view: View, dims: Numbers) -> Callable[[Numbers], torch.Tensor]:
        form = view.format
        whole = Tensor("", replace(form, shape=form.padded), view.tensor.role).view()
        return lambda numbers: host.unpack(
            whole, self._memory(view.tensor, dims, numbers), numbers
        ).to(form.dtype, copy=True)
