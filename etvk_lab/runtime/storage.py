"""Device memory for tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..base import sizes
from ..base.errors import LabError
from ..codegen.glsl import STORED
from ..codegen.views import Tensor
from ..compiler.schedule import Request, place
from ..gpu.device import Device
from ..gpu.memory import Buffer, Image, Memory, Resource, available

_BLOCK_BYTES = 1 << 30  # every Vulkan device can allocate this much at once


@dataclass
class Allocation:
    """One buffer or image of a tensor, and where it lies."""

    resource: Resource
    block: Memory
    offset: int


def _create(device: Device, tensor: Tensor) -> list[Resource]:
    form = tensor.format
    if form.is_texture:
        extents = tuple(map(sizes.largest, form.extents))
        return [Image(device, extents, STORED[form.stored][2], form.dimensions)]
    return [Buffer(device, size) for size in form.page_bytes]


class Storage:
    """Tensors that are created, placed and freed together."""

    def __init__(
        self,
        device: Device,
        tensors: Iterable[Tensor],
        lifetime: Callable[[Tensor], tuple[int, int]],
    ) -> None:
        self.device = device
        self._resources = {tensor: _create(device, tensor) for tensor in tensors}
        self._placement = place(
            {
                part: Request(
                    part.allocated_bytes, part.alignment, part.memory_type, *lifetime(tensor)
                )
                for tensor, parts in self._resources.items()
                for part in parts
            },
            _BLOCK_BYTES,
        )
        self._allowed_types = ~0
        for part in self._placement.places:
            self._allowed_types &= part.allowed_types
        self.bytes = sum(size for _, size in self._placement.blocks)
        self.blocks: list[Memory] = []
        self.allocations: dict[Tensor, list[Allocation]] = {}

    def fits(self, blocks: Sequence[Memory]) -> bool:
        needed = self._placement.blocks
        return len(blocks) >= len(needed) and all(
            block.memory_type == memory_type
            and block.size >= size
            and (block.granted_type == memory_type or self._allowed_types >> block.granted_type & 1)
            for block, (memory_type, size) in zip(blocks, needed, strict=False)
        )

    def allocate(self, at_least: Sequence[Memory] = ()) -> list[Memory]:
        """New blocks that suit these tensors, and whatever the blocks `at_least` suited."""
        floors = {(i, block.memory_type): block.size for i, block in enumerate(at_least)}
        return [
            Memory(
                self.device,
                max(size, floors.get((i, memory_type), 0)),
                memory_type,
                self._allowed_types,
            )
            for i, (memory_type, size) in enumerate(self._placement.blocks)
        ]

    def bind(self, blocks: Sequence[Memory]) -> None:
        self.blocks = list(blocks)
        for tensor, parts in self._resources.items():
            places = (self._placement.places[part] for part in parts)
            self.allocations[tensor] = [
                Allocation(part, blocks[block], offset)
                for part, (block, offset) in zip(parts, places, strict=True)
            ]
            for allocation in self.allocations[tensor]:
                allocation.resource.bind(allocation.block, allocation.offset)

    def close(self) -> None:
        for parts in self._resources.values():
            for part in parts:
                part.close()


def check_room(device: Device, needed: int) -> None:
    if needed > (free := available(device)):
        raise LabError(
            f"The graph needs {needed:,} bytes, and {device.adapter.name} has {free:,} available. "
            'Lower the max of its dims, or use precision="fp16".'
        )
