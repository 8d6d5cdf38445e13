"""A command buffer that is recorded once and submitted many times."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .api import NULL, WHOLE_SIZE, VulkanError, array, check, ffi, lib, struct, vk
from .device import Device, Owner
from .memory import WHOLE_IMAGE, Buffer, BufferRange, Image, Resource
from .pipelines import DESCRIPTORS, Pipeline

# What a command does, as Vulkan's (stage, access).
_USES = {
    "compute": (
        vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
        vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
    ),
    "transfer": (
        vk.VK_PIPELINE_STAGE_TRANSFER_BIT,
        vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    ),
    "host": (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT),
}
EVERYTHING = ("compute", "transfer")
_GENERAL = vk.VK_IMAGE_LAYOUT_GENERAL
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_SETS_PER_POOL = 256
SUBMISSION_S = 0.5
"""The most work to submit at once. A desktop resets a GPU that spends two seconds on one."""
_MEASURED_SUBMISSION_S = 0.1  # pieces are grouped by their mean time, and some take far longer


class Commands(Owner):
    """Owns its pools and fence, so that threads share nothing but the queue."""

    def __init__(self, device: Device, timestamps: int = 0) -> None:
        super().__init__(device)
        self._used: list[Any] = []  # must outlive the recording
        self._sets: dict[tuple[Any, ...], Any] = {}
        self._room: Counter[str] = Counter()
        self._fences = array("VkFence", [self._create("Fence")])
        self._command_pool = self._create("CommandPool", queueFamilyIndex=device.family)
        self._pieces: list[Any] = []  # command buffers, each short enough for one submission
        self._begin_piece()
        self._stamps = 0
        if timestamps:
            if not device.timestamp_bits:
                raise VulkanError(f"{device.adapter.name} has no GPU timestamps to profile with.")
            self._queries = self._create(
                "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=timestamps
            )
            lib.vkCmdResetQueryPool(self.handle, self._queries, 0, timestamps)

    def _begin_piece(self) -> None:
        info = struct(
            "VkCommandBufferAllocateInfo", commandPool=self._command_pool, commandBufferCount=1
        )
        handle = ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self.device.handle, info, handle), "allocate commands")
        self.handle, self._expected_s = handle[0], 0.0
        self._pieces.append(self.handle)
        begin = struct("VkCommandBufferBeginInfo")
        check(lib.vkBeginCommandBuffer(self.handle, begin), "begin commands")

    def expect(self, seconds: float) -> None:
        """Say how long the next dispatch may take, so that long work is recorded in pieces."""
        if self._expected_s and self._expected_s + seconds > SUBMISSION_S:
            check(lib.vkEndCommandBuffer(self.handle), "record commands")
            self._begin_piece()
        self._expected_s += seconds

    def barrier(
        self,
        before: Sequence[str] = ("compute",),
        after: Sequence[str] = ("compute",),
        fresh: Sequence[Image] = (),
    ) -> None:
        """Order all earlier work before all later work. `fresh` images lose their contents."""
        (source, written), (target, accessed) = (
            map(sum, zip(*(_USES[use] for use in uses), strict=True)) for uses in (before, after)
        )
        # Only copies write uniforms. Between two dispatches, clearing their cache would cost time.
        if "transfer" in before and "compute" in after:
            accessed |= vk.VK_ACCESS_UNIFORM_READ_BIT
        masks = {"srcAccessMask": written, "dstAccessMask": accessed}
        images = [
            struct(
                "VkImageMemoryBarrier",
                **masks,
                oldLayout=vk.VK_IMAGE_LAYOUT_UNDEFINED,
                newLayout=_GENERAL,
                srcQueueFamilyIndex=self.device.family,
                dstQueueFamilyIndex=self.device.family,
                image=image.handle,
                subresourceRange=WHOLE_IMAGE,
            )
            for image in fresh
        ]
        self._used += fresh
        memory = struct("VkMemoryBarrier", **masks)
        transitions = array("VkImageMemoryBarrier", images)
        lib.vkCmdPipelineBarrier(
            self.handle, source, target, 0, 1, memory, 0, NULL, len(images), transitions
        )

    def dispatch(
        self,
        pipeline: Pipeline,
        resources: Sequence[Resource | BufferRange],
        groups: Sequence[int],
        push: bytes = bytes(4),
    ) -> None:
        """Run a shader, with `push` as its push constants."""
        key = (pipeline, *resources)
        if key not in self._sets:
            self._sets[key] = self._descriptor_set(pipeline, resources)
        lib.vkCmdBindPipeline(self.handle, _COMPUTE, pipeline.handle)
        lib.vkCmdBindDescriptorSets(
            self.handle, _COMPUTE, pipeline.layout, 0, 1, self._sets[key], 0, NULL
        )
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        lib.vkCmdPushConstants(
            self.handle, pipeline.layout, stage, 0, len(push), ffi.from_buffer(push)
        )
        lib.vkCmdDispatch(self.handle, *groups)

    def _descriptor_set(
        self, pipeline: Pipeline, resources: Sequence[Resource | BufferRange]
    ) -> Any:
        needs = Counter((*pipeline.bindings, "set"))
        if not needs <= self._room:
            each = 4 * _SETS_PER_POOL
            self._room = Counter(dict.fromkeys(DESCRIPTORS, each) | {"set": _SETS_PER_POOL})
            self._pool = self._create(
                "DescriptorPool",
                maxSets=_SETS_PER_POOL,
                poolSizeCount=len(DESCRIPTORS),
                pPoolSizes=[(kind, each) for kind in DESCRIPTORS.values()],
            )
        self._room -= needs
        info = struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._pool,
            descriptorSetCount=1,
            pSetLayouts=[pipeline.set_layout],
        )
        handle = ffi.new("VkDescriptorSet*")
        check(lib.vkAllocateDescriptorSets(self.device.handle, info, handle), "allocate bindings")
        writes, details = ffi.new("VkWriteDescriptorSet[]", len(resources)), []
        for write, resource, slot, kind in zip(
            writes, resources, pipeline.slots, pipeline.bindings, strict=True
        ):
            write.sType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.dstSet, write.dstBinding, write.descriptorCount = handle[0], slot, 1
            write.descriptorType = DESCRIPTORS[kind]
            if isinstance(resource, Image):
                sampler = pipeline.sampler.handle if pipeline.sampler else NULL
                detail = ffi.new("VkDescriptorImageInfo*", (sampler, resource.view, _GENERAL))
                write.pImageInfo = detail
            else:
                buffer, *span = (
                    resource if isinstance(resource, BufferRange) else (resource, 0, WHOLE_SIZE)
                )
                detail = ffi.new("VkDescriptorBufferInfo*", (buffer.handle, *span))
                write.pBufferInfo = detail
            details.append(detail)
        lib.vkUpdateDescriptorSets(self.device.handle, len(resources), writes, 0, NULL)
        return handle

    def copy(
        self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int
    ) -> None:
        self._used += (source, target)
        region = ffi.new("VkBufferCopy*", (source_offset, target_offset, size))
        lib.vkCmdCopyBuffer(self.handle, source.handle, target.handle, 1, region)

    def copy_texels(
        self, image: Image, extents: Sequence[int], buffer: Buffer, offset: int, to_image: bool
    ) -> None:
        """Copy the corner of an image that `extents` spans to or from a buffer, x fastest."""
        self._used += (image, buffer)
        region = struct(
            "VkBufferImageCopy",
            bufferOffset=offset,
            imageSubresource={"aspectMask": vk.VK_IMAGE_ASPECT_COLOR_BIT, "layerCount": 1},
            imageExtent=tuple(extents),
        )
        if to_image:
            lib.vkCmdCopyBufferToImage(
                self.handle, buffer.handle, image.handle, _GENERAL, 1, region
            )
        else:
            lib.vkCmdCopyImageToBuffer(
                self.handle, image.handle, _GENERAL, buffer.handle, 1, region
            )

    def fill(self, resource: Resource, poison: bool = False) -> None:
        """Clear every bit, or set every bit, which makes each float a NaN."""
        self._used.append(resource)
        word = 0xFFFFFFFF * poison
        if isinstance(resource, Image):
            word &= {"rgba8ui": 0xFF, "rgba16ui": 0xFFFF}.get(resource.texel_format, word)
            colour = ffi.new("VkClearColorValue*", {"uint32": [word] * 4})
            whole = ffi.new("VkImageSubresourceRange*", WHOLE_IMAGE)
            lib.vkCmdClearColorImage(self.handle, resource.handle, _GENERAL, colour, 1, whole)
        else:
            lib.vkCmdFillBuffer(self.handle, resource.handle, 0, WHOLE_SIZE, word)

    def timestamp(self) -> None:
        """Note the time at which all earlier commands have finished."""
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdWriteTimestamp(self.handle, stage, self._queries, self._stamps)
        self._stamps += 1

    def finish(self) -> Commands:
        self.barrier(EVERYTHING, (*EVERYTHING, "host"))
        check(lib.vkEndCommandBuffer(self.handle), "record commands")
        self._group_pieces(1)
        return self

    def _group_pieces(self, count: int) -> None:
        groups = (self._pieces[at : at + count] for at in range(0, len(self._pieces), count))
        self._submissions = [
            struct("VkSubmitInfo", commandBufferCount=len(group), pCommandBuffers=group)
            for group in groups
        ]

    def run(self) -> None:
        """Submit, and wait. Pieces go one by one at first, then as the last run's time allows."""
        if len(self._pieces) == 1:
            self.device.run(self._submissions[0], self._fences)
            return
        start = time.perf_counter()
        for submission in self._submissions:
            self.device.run(submission, self._fences)
        each = (time.perf_counter() - start) / len(self._pieces)
        count = min(max(int(_MEASURED_SUBMISSION_S / each), 1), len(self._pieces))
        if count != self._submissions[0].commandBufferCount:
            self._group_pieces(count)

    def intervals(self) -> list[float]:
        """Microseconds between successive timestamps of the last run."""
        ticks = ffi.new("uint64_t[]", self._stamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        code = lib.vkGetQueryPoolResults(
            self.device.handle, self._queries, 0, self._stamps, ffi.sizeof(ticks), ticks, 8, flags
        )
        check(code, "read timestamps")
        period, wrap = self.device.adapter.limits.timestampPeriod, 1 << self.device.timestamp_bits
        return [(ticks[i] - ticks[i - 1]) % wrap * period / 1000 for i in range(1, self._stamps)]
