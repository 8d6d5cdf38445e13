"""The driver's compiled code, kept on disk between processes. Losing it costs only time."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import threading
from pathlib import Path
from typing import Any

import platformdirs

from ..base.files import replacing
from .api import NULL, VulkanError, check, create, ffi, lib, struct
from .device import Device, Owner

_MAX_BYTES = 64 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
# Jupyter often kills a kernel, so saving cannot wait for the exit. The delay gathers a burst.
SAVE_DELAY_S = 5.0

_caches: dict[Device, PipelineCache] = {}
_creating = threading.Lock()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("etvk_lab")


def pipeline_cache(device: Device) -> PipelineCache:
    with _creating:
        if device not in _caches:
            path = cache_folder() / f"pipelines-{device.adapter.cache_key}.bin"
            _caches[device] = PipelineCache(device, path)
            atexit.register(_caches[device].save)
        return _caches[device]


class PipelineCache(Owner):
    def __init__(self, device: Device, path: Path) -> None:
        super().__init__(device)
        self.path = path
        data = _read(path)
        self.loaded_bytes = len(data)
        self.handle = self._own("PipelineCache", _create(device, data))
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def save_soon(self) -> None:
        with self._lock:
            if self._timer is None:
                self._timer = threading.Timer(SAVE_DELAY_S, self.save)
                self._timer.daemon = True
                self._timer.start()

    def save(self) -> None:
        if self.device.failure:
            return
        with self._lock, contextlib.suppress(OSError, VulkanError):
            if self._timer is None:
                return
            self._timer.cancel()
            self._timer = None
            # Another process may have written the file since, so add to what is there now.
            stored = _read(self.path)
            data = self._merged_with(stored)
            if len(data) > _MAX_BYTES:
                self.path.unlink()  # the next process starts afresh
            elif len(data) != len(stored):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self.path) as temporary:
                    temporary.write_bytes(hashlib.sha256(data).digest() + data)

    def _merged_with(self, stored: bytes) -> bytes:
        device, size = self.device.handle, ffi.new("size_t*")
        merged = _create(self.device, stored)
        try:
            check(lib.vkMergePipelineCaches(device, merged, 1, [self.handle]), "merge the caches")
            check(lib.vkGetPipelineCacheData(device, merged, size, NULL), "measure the cache")
            data = ffi.new("char[]", size[0])
            check(lib.vkGetPipelineCacheData(device, merged, size, data), "read the cache")
            return bytes(ffi.buffer(data, size[0]))
        finally:
            lib.vkDestroyPipelineCache(device, merged, NULL)


def _create(device: Device, data: bytes) -> Any:
    info = struct(
        "VkPipelineCacheCreateInfo", initialDataSize=len(data), pInitialData=ffi.from_buffer(data)
    )
    return create("PipelineCache", device.handle, info)


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Drivers trust this data, and may crash on a damaged file.
        if hashlib.sha256(data := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return data
    return b""
