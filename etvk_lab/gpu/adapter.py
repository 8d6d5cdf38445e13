"""Physical devices: what each offers, and which one a name or an index means."""

from __future__ import annotations

import functools
from typing import Any, Literal

import cffi

from ..base.capabilities import Capabilities
from ..base.errors import LabError
from .api import NULL, chain, enumerate_all, ffi, lib, struct, text, vk
from .instance import NO_DRIVER, function, instance

DeviceKind = Literal["discrete GPU", "integrated GPU", "virtual GPU", "other", "CPU"]
_KINDS: dict[int, DeviceKind] = {
    2: "discrete GPU",
    1: "integrated GPU",
    3: "virtual GPU",
    0: "other",
    4: "CPU",
}
_MATRIX = "VK_KHR_cooperative_matrix"
_MATRIX2 = "VK_NV_cooperative_matrix2"
_ROBUSTNESS = "VK_EXT_pipeline_robustness"
_BUDGET = "VK_EXT_memory_budget"
_EXECUTABLES = "VK_KHR_pipeline_executable_properties"

# The features that the lab turns on where they exist, by the version or extension that has them.
_WANTED: dict[str, tuple[Any, str]] = {
    "Vulkan11": ((1, 2), "storageBuffer16BitAccess"),
    "Vulkan12": (
        (1, 2),
        "shaderFloat16 shaderInt8 storageBuffer8BitAccess shaderSubgroupExtendedTypes "
        "vulkanMemoryModel vulkanMemoryModelDeviceScope bufferDeviceAddress",
    ),
    "Vulkan13": (
        (1, 3),
        "maintenance4 subgroupSizeControl computeFullSubgroups robustImageAccess "
        "shaderIntegerDotProduct",
    ),
    "CooperativeMatrixFeaturesKHR": (_MATRIX, "cooperativeMatrix"),
    "PipelineRobustnessFeaturesEXT": (_ROBUSTNESS, "pipelineRobustness"),
    "PipelineExecutablePropertiesFeaturesKHR": (_EXECUTABLES, "pipelineExecutableInfo"),
}

# The `vulkan` package predates some structs. Each is a header, and then up to seven words.
_extra = cffi.FFI()
_extra.cdef("typedef struct { int sType; void* pNext; uint32_t words[7]; } Words;")
_MATRIX2_FEATURES_TYPE = 1000593000
# The extensions that count a GPU's cores: their struct's type, and the count's word in it.
_CORE_COUNTS = {
    "VK_NV_shader_sm_builtins": (1000154001, 0),
    "VK_AMD_shader_core_properties2": (1000227000, 1),
    "VK_ARM_shader_core_builtins": (1000497001, 2),
}


class Adapter:
    """A device before it is opened."""

    def __init__(self, index: int, handle: Any) -> None:
        self.index, self.handle = index, handle
        self._properties = struct("VkPhysicalDeviceProperties")
        lib.vkGetPhysicalDeviceProperties(handle, self._properties)
        self.limits = self._properties.limits
        self.name = text(self._properties.deviceName)
        self.kind = _KINDS[self._properties.deviceType]
        self.cache_key = (
            f"{self._properties.deviceID:x}-{bytes(self._properties.pipelineCacheUUID).hex()}"
        )
        version = self._properties.apiVersion
        self.version = min((version >> 22, version >> 12 & 0x3FF), (1, 3))
        offered = enumerate_all(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
        )
        wanted = {
            _MATRIX,
            _MATRIX2,
            _ROBUSTNESS,
            _BUDGET,
            _EXECUTABLES,
            "VK_KHR_portability_subset",
        }
        names = {text(entry.extensionName) for entry in offered}
        self.extensions = wanted & names
        if self.version >= (1, 2):
            self.cores = self._query_cores(names)
            self._query_features()
            self._query_properties()

    @property
    def label(self) -> str:
        """The name to print beside a timing."""
        return f"{self.name}, a CPU driver (lavapipe)" if "llvmpipe" in self.name else self.name

    @property
    def describes_shaders(self) -> bool:
        """Whether the driver tells what it made of a shader."""
        return "pipelineExecutableInfo" in self.features

    @property
    def varies_subgroups(self) -> bool:
        return bool(self.capabilities.subgroup_sizes) and "subgroupSizeControl" in self.features

    def _query_cores(self, extensions: set[str]) -> int | None:
        for name in extensions & _CORE_COUNTS.keys():
            kind, word = _CORE_COUNTS[name]
            counts = _extra.new("Words*", {"sType": kind})
            properties = struct("VkPhysicalDeviceProperties2", pNext=ffi.cast("void*", counts))
            lib.vkGetPhysicalDeviceProperties2(self.handle, properties)
            return counts.words[word] or None
        # A CPU driver is there to run the kernels that a GPU would.
        return Capabilities.cores if self.kind == "CPU" else None

    def _query_features(self) -> None:
        """Fill `features` with the names to turn on, and `feature_chain` with the same."""
        parts = {
            f"VkPhysicalDevice{name}{'Features' * name.startswith('Vulkan')}": names.split()
            for name, (need, names) in _WANTED.items()
            if (need in self.extensions if isinstance(need, str) else self.version >= need)
        }
        found = [struct(name) for name in parts]
        root = chain(struct("VkPhysicalDeviceFeatures2"), *found)
        self._matrix2 = _extra.new("Words*", {"sType": _MATRIX2_FEATURES_TYPE})
        matrix2 = ffi.cast("void*", self._matrix2) if _MATRIX2 in self.extensions else NULL
        found[-1].pNext = matrix2
        lib.vkGetPhysicalDeviceFeatures2(self.handle, root)

        core = ("shaderInt64", "shaderInt16", "robustBufferAccess")
        self.features = {name for name in core if getattr(root.features, name)} | {
            name
            for wanted, offered in zip(parts.values(), found, strict=True)
            for name in wanted
            if getattr(offered, name)
        }
        self.has_robust_images = "robustImageAccess" in self.features
        # Users' shaders must not leave their memory. Bounds checks cost time, so the lab's own
        # kernels go without them wherever each pipeline can choose.
        if "pipelineRobustness" in self.features:
            self.features -= {"robustBufferAccess", "robustImageAccess"}

        def turned_on(names: Any) -> dict[str, int]:
            return dict.fromkeys(self.features.intersection(names), 1)

        enabled = [struct(name, **turned_on(wanted)) for name, wanted in parts.items()]
        enabled[-1].pNext = matrix2
        root = struct("VkPhysicalDeviceFeatures2", features=turned_on(core))
        self.feature_chain = chain(root, *enabled)

    def _query_properties(self) -> None:
        names = ("11", "12", "13")[: self.version[1]]
        parts = [struct(f"VkPhysicalDeviceVulkan{name}Properties") for name in names]
        lib.vkGetPhysicalDeviceProperties2(
            self.handle, chain(struct("VkPhysicalDeviceProperties2"), *parts)
        )
        first, second = parts[:2]
        self.driver = f"{text(second.driverName)} {text(second.driverInfo)}"
        self.max_allocation_bytes = first.maxMemoryAllocationSize
        # Some GPUs vary the subgroup size by shader, and not all of those let a shader require one.
        varies = len(parts) == 3 and parts[2].minSubgroupSize != parts[2].maxSubgroupSize
        subgroup_sizes = (parts[2].minSubgroupSize, parts[2].maxSubgroupSize) if varies else None
        pins_subgroups = bool(
            varies
            and {"subgroupSizeControl", "computeFullSubgroups"} <= self.features
            and parts[2].requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )
        operations = vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        subgroups = bool(
            first.subgroupSupportedOperations & operations == operations
            and first.subgroupSupportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and self.version >= (1, 3)  # before SPIR-V 1.6, a driver may leave subgroups part full
        )
        # Lavapipe gives each lane one of a matrix's eight columns. With 16 lanes it still offers
        # matrices, and its compiler crashes on the columns that are not there.
        if second.driverID == vk.VK_DRIVER_ID_MESA_LLVMPIPE and first.subgroupSize != 8:
            self.features.discard("cooperativeMatrix")
        fp16 = {"shaderFloat16", "storageBuffer16BitAccess"} <= self.features
        matrices = (
            fp16
            and subgroups
            and (pins_subgroups or not varies)
            and {"cooperativeMatrix", "vulkanMemoryModel"} <= self.features
        )
        limits = self.limits
        self.capabilities = Capabilities(
            max_buffer_bytes=min(limits.maxStorageBufferRange, self.max_allocation_bytes),
            max_texture_extent=limits.maxImageDimension3D,
            max_texture_extent_2d=limits.maxImageDimension2D,
            max_workgroup_count=tuple(limits.maxComputeWorkGroupCount),
            max_workgroup_size=tuple(limits.maxComputeWorkGroupSize),
            max_threads=limits.maxComputeWorkGroupInvocations,
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_buffer_bindings=limits.maxPerStageDescriptorStorageBuffers,
            max_image_bindings=limits.maxPerStageDescriptorStorageImages,
            subgroup_size=first.subgroupSize,
            fp16=fp16,
            int8={"shaderInt8", "storageBuffer8BitAccess"} <= self.features,
            int64="shaderInt64" in self.features,
            subgroups=subgroups,
            cooperative_matrix=self._matrix_size() if matrices else None,
            device_scope="vulkanMemoryModelDeviceScope" in self.features,
            cooperative_matrix2=matrices and all(self._matrix2.words),
            keeps_nan=bool(second.shaderSignedZeroInfNanPreserveFloat32),
            integer_dot_product="shaderIntegerDotProduct" in self.features,
            subgroup_sizes=subgroup_sizes,
            pins_subgroups=pins_subgroups,
            cores=self.cores or Capabilities.cores,
        )

    def free_bytes(self, heap: int) -> int:
        """What can still be allocated, where the driver tells; otherwise the heap's size."""
        budget = struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
        known = _BUDGET in self.extensions
        properties = chain(struct("VkPhysicalDeviceMemoryProperties2"), *[budget] * known)
        lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, properties)
        if known:
            return max(budget.heapBudget[heap] - budget.heapUsage[heap], 0)
        return properties.memoryProperties.memoryHeaps[heap].size

    def _matrix_size(self) -> tuple[int, int, int] | None:
        query = function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        offered = enumerate_all(query, "VkCooperativeMatrixPropertiesKHR", self.handle)
        sizes = [
            (entry.MSize, entry.NSize, entry.KSize)
            for entry in offered
            if (entry.AType, entry.BType, entry.CType, entry.ResultType)
            == (half, half, single, single)
            and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and {entry.MSize, entry.NSize, entry.KSize} <= {8, 16}
        ]
        return max(sizes, default=None)


@functools.cache
def adapters() -> list[Adapter]:
    handles = enumerate_all(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance())
    found = [Adapter(index, handle) for index, handle in enumerate(handles)]
    usable = [adapter for adapter in found if adapter.version >= (1, 2)]
    if not usable:
        raise LabError(
            f"{found[0].name} lacks Vulkan 1.2: update its driver." if found else NO_DRIVER
        )
    return usable


def choose(device: int | str | None) -> Adapter:
    """The adapter with this index or this part of a name; by default, the best GPU."""
    ranked = sorted(adapters(), key=lambda adapter: list(_KINDS.values()).index(adapter.kind))
    for adapter in ranked:
        if device in (None, adapter.index) or (
            isinstance(device, str) and device.lower() in adapter.label.lower()
        ):
            return adapter
    listing = "; ".join(f"{adapter.index}: {adapter.label}" for adapter in adapters())
    raise LabError(f"No Vulkan device matches {device!r}. The devices are {listing}.")
