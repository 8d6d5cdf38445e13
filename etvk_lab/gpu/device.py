"""An open device, its queue, and the ownership of what is created on it."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from typing import Any

from ..errors import LabError
from .adapter import Adapter, choose
from .api import NULL, create, enumerate_all, ffi, lib, struct, vk

live_objects: Counter[str] = Counter()
"""Vulkan objects that exist now, by kind."""
created_objects: Counter[str] = Counter()
"""Vulkan objects ever created, by kind."""

_open: dict[int, Device] = {}
_opening = threading.Lock()


def open_device(device: int | str | None = None) -> Device:
    with _opening:
        adapter = choose(device)
        if adapter.index not in _open or _open[adapter.index].lost:
            _open[adapter.index] = Device(adapter)
        return _open[adapter.index]


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.lost = False
        self.queue_lock = threading.RLock()
        families = enumerate_all(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", adapter.handle
        )
        compute = [i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if not compute:
            raise LabError(f"{adapter.name} has no compute queue. Choose another with device=.")
        self.family = compute[0]
        self.timestamp_bits = families[self.family].timestampValidBits
        queue = struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=[1.0],
        )
        info = struct(
            "VkDeviceCreateInfo",
            pNext=adapter.feature_chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(adapter.extensions),
            ppEnabledExtensionNames=sorted(adapter.extensions),
        )
        self.handle = create("Device", adapter.handle, info)
        handle = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, self.family, 0, handle)
        self.queue = handle[0]
        self.memory = struct("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self.memory)
        self.abandoned: list[Any] = []
        """Fences of submitted work that an interrupt stopped waiting for."""

    def settle(self) -> None:
        """Wait for abandoned work, so that nothing it uses is freed or overwritten under it."""
        if self.abandoned:
            with self.queue_lock:
                lib.vkQueueWaitIdle(self.queue)
                while self.abandoned:
                    lib.vkResetFences(self.handle, 1, [self.abandoned.pop()])


class Owner:
    """Holds Vulkan handles, and destroys them on `close` or when it is collected."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._handles: list[tuple[str, Any]] = []
        self.close = weakref.finalize(self, _destroy, device, self._handles)
        self.close.atexit = False  # the driver may be unloaded by then

    def _own(self, kind: str, handle: Any) -> Any:
        self._handles.append((kind, handle))
        live_objects[kind] += 1
        created_objects[kind] += 1
        return handle

    def _create(self, kind: str, **fields: Any) -> Any:
        info = struct(f"Vk{kind}CreateInfo", **fields)
        return self._own(kind, create(kind, self.device.handle, info))


def _destroy(device: Device, handles: list[tuple[str, Any]]) -> None:
    device.settle()
    for kind, handle in reversed(handles):
        destroy = lib.vkFreeMemory if kind == "Memory" else getattr(lib, f"vkDestroy{kind}")
        destroy(device.handle, handle, NULL)
        live_objects[kind] -= 1
