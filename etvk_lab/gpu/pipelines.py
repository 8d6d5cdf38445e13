"""Compute pipelines, cached in memory by their source."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

from .api import NULL, VulkanError, chain, check, ffi, lib, struct, vk
from .cache import pipeline_cache
from .device import Device, Owner
from .shaderc import compile_glsl
from .spirv import check_shared_bytes

DESCRIPTORS = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "image": vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
    "uniform": vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
    "sampler": vk.VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER,
}
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_CAPTURE = (
    vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
    | vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
)


class Interface(NamedTuple):
    """What a shader may declare otherwise than most of the lab's own do."""

    slots: tuple[int, ...] = ()
    """The number of each binding. By default they count from 0."""
    constants: tuple[tuple[int, bytes], ...] = ()
    """Specialization constants: the id, and the value."""
    push_bytes: int = 4
    vulkan: tuple[int, int] | None = None
    """The version to compile for. By default, the device's."""
    pinned: bool = False
    """Whether to require the device's usual subgroup size."""
    captures: bool = False
    """Whether the driver should keep its statistics and assembly, for `executables.py`."""


GENERATED = Interface()


def _specialization(constants: tuple[tuple[int, bytes], ...]) -> Any:
    entries, data = [], b""
    for number, value in constants:
        entries.append((number, len(data), len(value)))
        data += value
    return struct(
        "VkSpecializationInfo",
        mapEntryCount=len(entries),
        pMapEntries=entries,
        dataSize=len(data),
        pData=ffi.from_buffer(data),
    )


class _Sampler(Owner):
    """The defaults are ET-VK's: the nearest texel, with coordinates that repeat."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.handle = self._create("Sampler")


_sampler = functools.cache(_Sampler)  # a device may allow as few as 4,000


class Pipeline(Owner):
    """GLSL or SPIR-V, with the kinds of its bindings. A `robust` one cannot leave its memory."""

    def __init__(
        self,
        device: Device,
        source: str | bytes,
        bindings: tuple[Literal["buffer", "image", "sampler", "uniform"], ...],
        robust: bool,
        interface: Interface = GENERATED,
    ) -> None:
        super().__init__(device)
        self.bindings, self.slots = bindings, interface.slots or range(len(bindings))
        adapter = device.adapter
        for kind, most in (
            ("buffer", adapter.limits.maxPerStageDescriptorStorageBuffers),
            ("image", adapter.limits.maxPerStageDescriptorStorageImages),
            ("uniform", adapter.limits.maxPerStageDescriptorUniformBuffers),
            ("sampler", adapter.limits.maxPerStageDescriptorSamplers),
        ):
            if bindings.count(kind) > most:
                raise VulkanError(
                    f"The shader binds {bindings.count(kind)} {kind}s, and {adapter.name} allows "
                    f"{most}. Try fuse=False, or another storage."
                )
        if interface.push_bytes > (most := adapter.limits.maxPushConstantsSize):
            raise VulkanError(
                f"The shader's push constants take {interface.push_bytes} bytes, and "
                f"{adapter.name} allows {most}. Move some to a uniform block."
            )
        vulkan = interface.vulkan or adapter.version
        spirv = compile_glsl(source, vulkan) if isinstance(source, str) else source
        # NVIDIA's driver builds a shader that has too much, and loses the device when it runs.
        check_shared_bytes(spirv, adapter.limits.maxComputeSharedMemorySize)
        if b"SPV_KHR_cooperative_matrix" in spirv and "cooperativeMatrix" not in adapter.features:
            raise VulkanError(f"The shader uses cooperative matrices, which {adapter.name} lacks.")
        self.sampler = _sampler(device) if "sampler" in bindings else None
        self.set_layout = self._create(
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=[
                (slot, DESCRIPTORS[kind], 1, _COMPUTE, NULL)
                for slot, kind in zip(self.slots, bindings, strict=True)
            ],
        )
        self.layout = self._create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=[self.set_layout],
            pushConstantRangeCount=1,
            pPushConstantRanges=[(_COMPUTE, 0, interface.push_bytes)],
        )
        code = ffi.from_buffer("uint32_t[]", spirv)
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            stage=_COMPUTE,
            module=self._create("ShaderModule", codeSize=len(spirv), pCode=code),
            pName="main",
            pSpecializationInfo=_specialization(interface.constants)
            if interface.constants
            else NULL,
        )
        if interface.pinned:
            size = struct(
                "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
                requiredSubgroupSize=adapter.capabilities.subgroup_size,
            )
            chain(stage, size)
        elif adapter.varies_subgroups and not interface.vulkan:
            # SPIR-V 1.6 implies this, but without it MoltenVK makes gl_SubgroupSize a constant.
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_ALLOW_VARYING_SUBGROUP_SIZE_BIT
        info = struct("VkComputePipelineCreateInfo", stage=stage, layout=self.layout)
        if robust and "pipelineRobustness" in adapter.features:  # otherwise every shader is robust
            buffers = vk.VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS_EXT
            images = vk.VK_PIPELINE_ROBUSTNESS_IMAGE_BEHAVIOR_ROBUST_IMAGE_ACCESS_EXT
            behaviour = struct(
                "VkPipelineRobustnessCreateInfoEXT",
                storageBuffers=buffers,
                uniformBuffers=buffers,
                images=images * adapter.has_robust_images,
            )
            chain(info, behaviour)
        cache = pipeline_cache(device)
        if interface.captures:
            info.flags |= _CAPTURE
        self._info = info
        self._cache = NULL if interface.captures else cache.handle  # cached code has lost its text
        if interface.captures or adapter.kind == "CPU":
            self.handle = self._own("Pipeline", self._build())
        else:
            lib.vkDestroyPipeline(device.handle, self._build(), NULL)  # the cache keeps its code
        cache.save_soon()

    @functools.cached_property
    def handle(self) -> Any:
        """On a GPU, built again from the cache at its first use.

        Threads finish their shaders in any order. A network whose code reached an H200 in that
        order ran up to 3% slower than with the order of its dispatches.
        """
        return self._own("Pipeline", self._build())

    def _build(self) -> Any:
        device, handle = self.device.handle, ffi.new("VkPipeline*")
        code = lib.vkCreateComputePipelines(device, self._cache, 1, self._info, NULL, handle)
        check(code, "build the shader")
        return handle[0]


# Recorded commands hold their pipelines, so dropping one from here never pulls it from under them.
pipeline = functools.lru_cache(maxsize=1024)(Pipeline)
