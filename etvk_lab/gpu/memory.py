"""Device memory, and the buffers and images that are bound into it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .api import NULL, WHOLE_SIZE, VulkanError, check, ffi, lib, struct, vk
from .device import Device, Owner

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT

# By GLSL's name. Every Vulkan device must support these as storage images.
_FORMATS = {
    "rgba32f": vk.VK_FORMAT_R32G32B32A32_SFLOAT,
    "rgba16f": vk.VK_FORMAT_R16G16B16A16_SFLOAT,
    "rgba16ui": vk.VK_FORMAT_R16G16B16A16_UINT,
    "rgba32i": vk.VK_FORMAT_R32G32B32A32_SINT,
    "rgba32ui": vk.VK_FORMAT_R32G32B32A32_UINT,
    "rgba8i": vk.VK_FORMAT_R8G8B8A8_SINT,
    "rgba8ui": vk.VK_FORMAT_R8G8B8A8_UINT,
}
WHOLE_IMAGE = {"aspectMask": vk.VK_IMAGE_ASPECT_COLOR_BIT, "levelCount": 1, "layerCount": 1}


def _memory_type(device: Device, allowed: int, *preferences: int) -> int:
    for flags in preferences:
        for index in range(device.memory.memoryTypeCount):
            offered = device.memory.memoryTypes[index].propertyFlags
            if allowed >> index & 1 and offered & flags == flags:
                return index
    raise VulkanError(f"{device.adapter.name} has no suitable memory type.")


def _by_heap(device: Device, preferred: int, allowed: int) -> dict[int, int]:
    """A memory type in each heap that tensors may use, with the preferred one first.

    An integrated GPU's heaps are all the same RAM, and its device-local one may be a small part.
    """
    types = device.memory.memoryTypes
    found = {types[preferred].heapIndex: preferred}
    if device.adapter.kind == "integrated GPU":
        for index in range(device.memory.memoryTypeCount):
            ordinary = not types[index].propertyFlags & ~(_LOCAL | _MAPPED | _CACHED)
            if ordinary and allowed >> index & 1:
                found.setdefault(types[index].heapIndex, index)
    return found


def available(device: Device) -> int:
    """Bytes of the tensors' heaps that nothing uses now, in this process or another."""
    heaps = _by_heap(device, _memory_type(device, ~0, _LOCAL, 0), ~0)
    return sum(map(device.adapter.free_bytes, heaps))


class Memory(Owner):
    """Of `memory_type`, or if its heap is full, of a type among the bits of `allowed`."""

    def __init__(self, device: Device, size: int, memory_type: int, allowed: int = 0) -> None:
        super().__init__(device)
        self.size, self.memory_type = size, memory_type
        device.settle()  # memory that is waiting to be freed may be needed here
        adapter, types = device.adapter, _by_heap(device, memory_type, allowed)
        totals = {heap: device.memory.memoryHeaps[heap].size for heap in types}
        if size > (most := min(max(totals.values()), adapter.max_allocation_bytes)):
            raise VulkanError(
                f"The graph needs {size:,} bytes in one piece, and {adapter.name} gives at "
                f'most {most:,}. Lower the max of its dims, or use precision="fp16".'
            )
        heaps = [heap for heap in types if size <= totals[heap]]
        if len(heaps) > 1:
            heaps.sort(key=lambda heap: adapter.free_bytes(heap) < size)
        handle = ffi.new("VkDeviceMemory*")
        for heap in heaps:
            info = struct("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=types[heap])
            if not (code := lib.vkAllocateMemory(device.handle, info, NULL, handle)):
                self.handle, self.granted_type = self._own("Memory", handle[0]), types[heap]
                return
        raise VulkanError(
            f"{adapter.name} could not allocate {size:,} bytes, with "
            f"{max(map(adapter.free_bytes, heaps)):,} available. Free other programs with "
            "program.close(), or lower the max of the graph's dims.",
            code,
        )


class Resource(Owner):
    """A buffer or an image. It exists, and knows what memory it needs, before it is given any."""

    handle: Any

    def _measure(self, query: Any, *preferences: int) -> None:
        needs = struct("VkMemoryRequirements")
        query(self.device.handle, self.handle, needs)
        self.allocated_bytes: int = needs.size
        # Buffers and images that share memory must keep this far apart.
        granularity = self.device.adapter.limits.bufferImageGranularity
        self.alignment: int = max(needs.alignment, granularity)
        self.allowed_types: int = needs.memoryTypeBits
        self.memory_type = _memory_type(self.device, needs.memoryTypeBits, *preferences)

    def bind(self, memory: Memory, offset: int) -> None:
        raise NotImplementedError


class Buffer(Resource):
    _preferences: tuple[int, ...] = (_LOCAL, 0)

    def __init__(self, device: Device, size: int) -> None:
        super().__init__(device)
        self.size = size
        self.handle = self._create(
            "Buffer",
            size=size,
            usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT,
        )
        self._measure(lib.vkGetBufferMemoryRequirements, *self._preferences)

    def bind(self, memory: Memory, offset: int) -> None:
        self.memory = memory
        code = lib.vkBindBufferMemory(self.device.handle, self.handle, memory.handle, offset)
        check(code, "bind a buffer")


class BufferRange(NamedTuple):
    """A part of a buffer, to bind as a uniform block."""

    buffer: Buffer
    offset: int
    size: int


class HostBuffer(Buffer):
    """A buffer that the host sees as `bytes`. That array must not be used after `close`."""

    _preferences = (_MAPPED | _CACHED, _MAPPED)  # reading uncached memory is many times slower

    def __init__(self, device: Device, size: int) -> None:
        super().__init__(device, size)
        self.bind(Memory(device, self.allocated_bytes, self.memory_type), 0)
        pointer = ffi.new("void**")
        code = lib.vkMapMemory(device.handle, self.memory.handle, 0, WHOLE_SIZE, 0, pointer)
        check(code, "map memory")
        self.bytes = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)
        self.memory.close.detach()
        self._handles[:0] = self.memory._handles


class Image(Resource):
    """A texture of four-lane texels. A 2-D one has three extents too, of which the last is 1."""

    def __init__(
        self, device: Device, extents: tuple[int, ...], texel_format: str, dimensions: int = 3
    ) -> None:
        super().__init__(device)
        self.extents, self.texel_format, self._flat = extents, texel_format, dimensions == 2
        self.handle = self._create(
            "Image",
            imageType=vk.VK_IMAGE_TYPE_2D if self._flat else vk.VK_IMAGE_TYPE_3D,
            format=_FORMATS[texel_format],
            extent=extents,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            tiling=vk.VK_IMAGE_TILING_OPTIMAL,
            usage=vk.VK_IMAGE_USAGE_STORAGE_BIT
            | vk.VK_IMAGE_USAGE_SAMPLED_BIT
            | vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT
            | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT,
        )
        self._measure(lib.vkGetImageMemoryRequirements, _LOCAL, 0)

    def bind(self, memory: Memory, offset: int) -> None:
        self.memory = memory
        code = lib.vkBindImageMemory(self.device.handle, self.handle, memory.handle, offset)
        check(code, "bind an image")
        self.view = self._create(
            "ImageView",
            image=self.handle,
            viewType=vk.VK_IMAGE_VIEW_TYPE_2D if self._flat else vk.VK_IMAGE_VIEW_TYPE_3D,
            format=_FORMATS[self.texel_format],
            subresourceRange=WHOLE_IMAGE,
        )
