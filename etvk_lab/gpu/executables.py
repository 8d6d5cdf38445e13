"""What the driver made of a shader, through `VK_KHR_pipeline_executable_properties`."""

from __future__ import annotations

from typing import Any

from .api import check, enumerate_all, ffi, struct, text
from .instance import function
from .pipelines import Pipeline

_VALUE_FIELDS = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR


def _executables(pipeline: Pipeline) -> list[tuple[int, Any]]:
    """The subgroup size of each piece of machine code, and the struct that names it in a query."""
    found = enumerate_all(
        function("vkGetPipelineExecutablePropertiesKHR"),
        "VkPipelineExecutablePropertiesKHR",
        pipeline.device.handle,
        struct("VkPipelineInfoKHR", pipeline=pipeline.handle),
    )
    return [
        (
            found[index].subgroupSize,
            struct("VkPipelineExecutableInfoKHR", pipeline=pipeline.handle, executableIndex=index),
        )
        for index in range(len(found))
    ]


def statistics(pipeline: Pipeline) -> dict[str, float]:
    """By the driver's own names. The pipeline must have been built with `captures`."""
    found: dict[str, float] = {}
    query = function("vkGetPipelineExecutableStatisticsKHR")
    for index, (subgroup_size, info) in enumerate(_executables(pipeline)):
        suffix = f" ({index + 1})" if index else ""
        found[f"subgroup_size{suffix}"] = subgroup_size
        entries = enumerate_all(
            query, "VkPipelineExecutableStatisticKHR", pipeline.device.handle, info
        )
        for entry in entries:
            found[text(entry.name) + suffix] = getattr(entry.value, _VALUE_FIELDS[entry.format])
    if "Local Memory Size" in found:  # NVIDIA's driver 580 adds 2 ** 36 to it
        found["Local Memory Size"] %= 2**32
    return found


def listings(pipeline: Pipeline) -> list[str]:
    """The forms that the code takes in the driver, in order. The last is nearest to the machine."""
    found = []
    query = function("vkGetPipelineExecutableInternalRepresentationsKHR")
    kind, device = "VkPipelineExecutableInternalRepresentationKHR", pipeline.device.handle
    for _, info in _executables(pipeline):
        entries = enumerate_all(query, kind, device, info)  # with their sizes, and no text yet
        buffers = [ffi.new("char[]", entry.dataSize + 1) for entry in entries]
        for entry, buffer in zip(entries, buffers, strict=True):
            entry.pData = buffer
        check(query(device, info, ffi.new("uint32_t*", len(entries)), entries), "read the assembly")
        found += [text(ffi.cast("char*", entry.pData)) for entry in entries if entry.isText]
    return found
