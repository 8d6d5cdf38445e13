"""An open device, its queue, and the ownership of what is created on it."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import Counter, deque
from typing import Any

from ..base.errors import LabError
from .adapter import Adapter, choose
from .api import NULL, VulkanError, array, check, create, enumerate_all, ffi, lib, struct, vk
from .instance import FORKED, check_process

live_objects: Counter[str] = Counter()
"""Vulkan objects that exist now, by kind."""
created_objects: Counter[str] = Counter()
"""Vulkan objects ever created, by kind."""

# A minute on a GPU means a shader that never ends. A CPU driver may need far longer for real work.
_GPU_TIMEOUT_S, _CPU_TIMEOUT_S = 60.0, 1800.0
_WAIT_SLICE_NS = 100_000_000  # between slices Python can see an interrupt
_POLL_S = 0.01  # a sleeping wait wakes 100 to 400 µs late, which short work would feel
_GRACE_S = 1.0  # for work that has had its time already
_LOST = (
    "The Vulkan device was lost, most likely to a shader that ran too long or left its memory. "
    "Compile the graph again to reopen the device; if that fails too, restart the kernel."
)

Handles = list[tuple[str, Any]]

_open: dict[int, Device] = {}
_opening = threading.Lock()


def open_device(device: int | str | None = None) -> Device:
    check_process()
    with _opening:
        adapter = choose(device)
        if adapter.index not in _open or _open[adapter.index].failure:
            _open[adapter.index] = Device(adapter)
        return _open[adapter.index]


def _disown_devices() -> None:
    for device in _open.values():
        device.failure = FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_devices)


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.failure: str | None = None
        """Why the device can no longer be used."""
        self.timeout = _CPU_TIMEOUT_S if adapter.kind == "CPU" else _GPU_TIMEOUT_S
        """Seconds to wait for one submission."""
        self.polls = adapter.kind != "CPU"  # a CPU driver's threads need the core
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
        self._queue = handle[0]
        self._queue_lock = threading.Lock()
        self.memory = struct("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self.memory)

        # Vulkan cannot cancel work. What an interrupt or a timeout walks away from runs on, and
        # until it ends nothing may be destroyed, and nothing that it reads may be overwritten.
        self._abandoned: deque[_Abandoned] = deque()
        self._condemned: deque[Handles] = deque()
        self._settling = threading.Lock()

    def run(self, submission: Any, fences: Any) -> None:
        """Submit, and wait for the one fence in `fences`."""
        self.settle()
        deadline = time.monotonic() + self.timeout
        try:
            with self._queue_lock:
                code = lib.vkQueueSubmit(self._queue, 1, submission, fences[0])
            if code or not self._wait(fences, deadline):
                self._check(code)
                raise VulkanError(
                    f"{self.adapter.name} did not finish within {self.timeout:g} s. Most likely a "
                    "shader loops for ever: mend it, and restart the kernel to free the device. "
                    "If the work is only slow, raise the limit with "
                    "`etvk_lab.gpu.device.open_device().timeout = seconds`."
                )
            lib.vkResetFences(self.handle, 1, fences)
        except BaseException:
            self._abandoned.append(_Abandoned(fences, deadline))
            raise

    def _wait(self, fences: Any, deadline: float) -> bool:
        if self.polls:
            handle, fence, until = self.handle, fences[0], time.monotonic() + _POLL_S
            while (code := lib.vkGetFenceStatus(handle, fence)) > 0 and time.monotonic() < until:
                pass
            if not code:
                return True
        while code := lib.vkWaitForFences(self.handle, 1, fences, 1, _WAIT_SLICE_NS):
            self._check(code)
            if time.monotonic() > deadline:
                return False
        return True

    def _check(self, code: int) -> None:
        if code == vk.VK_ERROR_DEVICE_LOST:
            self.failure = _LOST
            raise VulkanError(_LOST, code)
        check(code, "run the commands")

    def settle(self) -> None:
        """Raise if the device is unusable, and wait for any abandoned work."""
        if self.failure:
            raise VulkanError(self.failure)
        if self._abandoned:
            with self._settling:
                while self._abandoned:
                    self._outwait(self._abandoned[0])
                    self._abandoned.popleft()
                self.release([])

    def _outwait(self, work: _Abandoned) -> None:
        # An interrupt may have come before the submission or after the reset, and then the work's
        # own fence never signals. An empty submission's does, once all before it have ended.
        if work.marker is None:
            marker = array("VkFence", [create("Fence", self.handle, struct("VkFenceCreateInfo"))])
            with self._queue_lock:
                self._check(lib.vkQueueSubmit(self._queue, 0, NULL, marker[0]))
            work.marker = marker
        if not self._wait(work.marker, max(work.deadline, time.monotonic() + _GRACE_S)):
            raise VulkanError(
                f"{self.adapter.name} is still busy with a call that timed out. Try again later, "
                "or restart the kernel to stop it."
            )
        marker, work.marker = work.marker, None
        lib.vkDestroyFence(self.handle, marker[0], NULL)
        lib.vkResetFences(self.handle, 1, work.fences)

    def release(self, handles: Handles) -> None:
        """Destroy objects as soon as that is safe. The collector calls this, so it never waits."""
        if self.failure == FORKED:
            return
        self._condemned.append(handles)
        while self.failure or not self._abandoned:
            try:
                handles = self._condemned.popleft()
            except IndexError:
                return
            for kind, handle in reversed(handles):
                name = "vkFreeMemory" if kind == "Memory" else f"vkDestroy{kind}"
                getattr(lib, name)(self.handle, handle, NULL)
                live_objects[kind] -= 1


class _Abandoned:
    def __init__(self, fences: Any, deadline: float) -> None:
        self.fences, self.deadline = fences, deadline
        self.marker: Any = None


class Owner:
    """Holds Vulkan handles, and destroys them on `close` or when it is collected."""

    def __init__(self, device: Device) -> None:
        if device.failure:
            raise VulkanError(device.failure)
        self.device = device
        self._handles: Handles = []
        self.close = weakref.finalize(self, device.release, self._handles)
        self.close.atexit = False  # the driver may be unloaded by then

    def _own(self, kind: str, handle: Any) -> Any:
        self._handles.append((kind, handle))
        live_objects[kind] += 1
        created_objects[kind] += 1
        return handle

    def _create(self, kind: str, **fields: Any) -> Any:
        info = struct(f"Vk{kind}CreateInfo", **fields)
        return self._own(kind, create(kind, self.device.handle, info))
