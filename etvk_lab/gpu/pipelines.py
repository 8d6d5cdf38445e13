"""Compute pipelines, cached in memory by their source."""

from __future__ import annotations

import functools

from .api import NULL, VulkanError, chain, check, ffi, lib, struct, vk
from .cache import pipeline_cache
from .device import Device, Owner
from .shaderc import compile_glsl

DESCRIPTORS = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "image": vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
    "uniform": vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
}
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Pipeline(Owner):
    """A shader with the kinds of its bindings. A `robust` one cannot leave its memory."""

    def __init__(
        self, device: Device, source: str, bindings: tuple[str, ...], robust: bool
    ) -> None:
        super().__init__(device)
        self.bindings = bindings
        adapter = device.adapter
        for kind, most in (
            ("buffer", adapter.limits.maxPerStageDescriptorStorageBuffers),
            ("image", adapter.limits.maxPerStageDescriptorStorageImages),
        ):
            if bindings.count(kind) > most:
                raise VulkanError(
                    f"The shader binds {bindings.count(kind)} {kind}s, and {adapter.name} allows "
                    f"{most}. Try fuse=False, or another storage."
                )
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
        cache, handle = pipeline_cache(device), ffi.new("VkPipeline*")
        code = lib.vkCreateComputePipelines(device.handle, cache.handle, 1, info, NULL, handle)
        check(code, "build the shader")
        self.handle = self._own("Pipeline", handle[0])
        cache.save_soon()


# Recorded commands hold their pipelines, so dropping one from here never pulls it from under them.
pipeline = functools.lru_cache(maxsize=1024)(Pipeline)
