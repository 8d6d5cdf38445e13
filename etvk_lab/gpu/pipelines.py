"""Compute pipelines, cached in memory by their source and on disk by the driver's own format."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path

import platformdirs

from .api import NULL, chain, check, ffi, lib, struct, vk
from .device import Device, Owner
from .shaderc import compile_glsl

DESCRIPTORS = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "image": vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
    "uniform": vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
}
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_MAX_CACHE_BYTES = 64 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return platformdirs.user_cache_path("etvk_lab")


class PipelineCache(Owner):
    """The driver's compiled code, kept between processes. Losing it costs only time."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.path = cache_folder() / f"pipelines-{device.adapter.cache_key}.bin"
        self.changed = False
        self._lock = threading.Lock()
        data = b""
        with contextlib.suppress(OSError):
            stored = self.path.read_bytes()
            # Drivers trust this data, and may crash on a damaged file.
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                data = stored[_DIGEST_BYTES:]
        self.handle = self._create(
            "PipelineCache", initialDataSize=len(data), pInitialData=ffi.from_buffer(data)
        )

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self.changed:
                return
            self.changed = False
            size = ffi.new("size_t*")
            lib.vkGetPipelineCacheData(self.device.handle, self.handle, size, NULL)
            if size[0] > _MAX_CACHE_BYTES:
                self.path.unlink()  # the next process starts afresh
                return
            data = bytearray(size[0])
            lib.vkGetPipelineCacheData(self.device.handle, self.handle, size, ffi.from_buffer(data))
            del data[size[0] :]
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(file.name, self.path)


@functools.cache
def pipeline_cache(device: Device) -> PipelineCache:
    cache = PipelineCache(device)
    atexit.register(cache.save)
    return cache


class Pipeline(Owner):
    """A shader with the kinds of its bindings. A `robust` one cannot leave its buffers."""

    def __init__(
        self, device: Device, source: str, bindings: tuple[str, ...], robust: bool
    ) -> None:
        super().__init__(device)
        self.bindings = bindings
        adapter = device.adapter
        spirv = compile_glsl(source, adapter.version)
        self.set_layout = self._create(
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=[
                (i, DESCRIPTORS[kind], 1, _COMPUTE, NULL) for i, kind in enumerate(bindings)
            ],
        )
        self.layout = self._create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=[self.set_layout],
            pushConstantRangeCount=1,
            pPushConstantRanges=[(_COMPUTE, 0, 4)],
        )
        code = ffi.from_buffer("uint32_t[]", spirv)
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            stage=_COMPUTE,
            module=self._create("ShaderModule", codeSize=len(spirv), pCode=code),
            pName="main",
        )
        if adapter.pins_subgroups:
            size = struct(
                "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
                requiredSubgroupSize=adapter.capabilities.subgroup_size,
            )
            chain(stage, size)
        info = struct("VkComputePipelineCreateInfo", stage=stage, layout=self.layout)
        if robust and "pipelineRobustness" in adapter.features:
            behaviour = vk.VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS_EXT
            chain(info, struct("VkPipelineRobustnessCreateInfoEXT", storageBuffers=behaviour))
        cache, handle = pipeline_cache(device), ffi.new("VkPipeline*")
        code = lib.vkCreateComputePipelines(device.handle, cache.handle, 1, info, NULL, handle)
        check(code, "build the shader")
        self.handle = self._own("Pipeline", handle[0])
        cache.changed = True


# Recorded commands hold their pipelines, so one that drops out of here is never pulled from under them.
pipeline = functools.lru_cache(maxsize=1024)(Pipeline)
