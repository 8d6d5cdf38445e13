"""What a device can do, as plain data, so that kernels are chosen without touching Vulkan."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from .errors import LabError, check_choice
from .profiles import BASELINES, Offer, read_profile

# Optional features, with the value that each has when it is absent.
FEATURES = {
    "fp16": False,
    "int8": False,
    "int64": False,
    "subgroups": False,
    "cooperative_matrix": None,
    "cooperative_matrix2": False,
    "integer_dot_product": False,
}
# What a Vulkan profile must list for each of them.
_VULKAN_FEATURES = {
    "fp16": ("shaderFloat16", "storageBuffer16BitAccess"),
    "int8": ("shaderInt8", "storageBuffer8BitAccess"),
    "int64": ("shaderInt64",),
    "subgroups": ("subgroupSupportedOperations",),
    "cooperative_matrix": ("cooperativeMatrix",),
    "cooperative_matrix2": ("cooperativeMatrixWorkgroupScope",),
    "integer_dot_product": ("shaderIntegerDotProduct",),
}
# The least that each limit may be. The last four are Vulkan's own minimums.
_FLOORS = {
    "max_buffer_bytes": 64,
    "max_texture_extent": 1,
    "max_workgroup_count": 2,
    "max_shared_bytes": 16384,
    "max_threads": 128,
    "max_buffer_bindings": 4,
    "max_image_bindings": 4,
}


@dataclass(frozen=True)
class Limits:
    """A device's limits: to plan and run as a smaller device would, or to ask what fits on one.

    In `compile`, a limit above the device's own has no effect.
    """

    max_buffer_bytes: int | None = None
    max_texture_extent: int | None = None
    max_workgroup_count: int | None = None
    without: frozenset[str] = frozenset()
    """Features to do without, such as `{"fp16", "subgroups"}`."""
    max_shared_bytes: int | None = None
    max_threads: int | None = None
    """In one workgroup."""
    max_buffer_bindings: int | None = None
    """Storage buffers bound to one shader."""
    max_image_bindings: int | None = None
    """Storage images bound to one shader."""

    def __post_init__(self) -> None:
        for field, floor in _FLOORS.items():
            value = getattr(self, field)
            if value is not None and (not isinstance(value, int) or value < floor):
                raise LabError(f"Limits.{field} must be an int of at least {floor}; got {value!r}.")
        without = [self.without] if isinstance(self.without, str) else self.without
        for feature in without:
            check_choice("feature", feature, FEATURES)
        object.__setattr__(self, "without", frozenset(without))

    @classmethod
    def named(cls, name: str) -> Limits:
        """A baseline: "android-2022", "android-2025", "android-15" or "android-16"."""
        check_choice("baseline", name, BASELINES)
        return cls.from_offer(BASELINES[name])

    @classmethod
    def from_json(cls, path: str | os.PathLike[str], profile: str | None = None) -> Limits:
        """Read a Vulkan profile, as from `vulkaninfo --json`, or `adb shell cmd gpu vkjson`.

        `profile` chooses among several in one file.
        """
        return cls.from_offer(read_profile(path, profile))

    @classmethod
    def from_offer(cls, offer: Offer) -> Limits:
        """From limits and features by their Vulkan names."""
        return cls(
            max_buffer_bytes=offer["maxStorageBufferRange"],
            max_texture_extent=offer["maxImageDimension3D"],
            max_workgroup_count=offer["maxComputeWorkGroupCount"],
            without=frozenset(
                feature
                for feature, needs in _VULKAN_FEATURES.items()
                if not all(offer[need] for need in needs)
            ),
            max_shared_bytes=offer["maxComputeSharedMemorySize"],
            max_threads=offer["maxComputeWorkGroupInvocations"],
            max_buffer_bindings=offer["maxPerStageDescriptorStorageBuffers"],
            max_image_bindings=offer["maxPerStageDescriptorStorageImages"],
        )


def as_limits(limits: object) -> Limits:
    """What a user passed as `limits`: a `Limits`, a baseline's name, or None."""
    if isinstance(limits, str):
        return Limits.named(limits)
    if not isinstance(limits, Limits | None):
        raise LabError(f"limits must be a lab.Limits or a baseline's name; got {limits!r}.")
    return limits or Limits()


@dataclass(frozen=True)
class Capabilities:
    max_buffer_bytes: int
    max_texture_extent: int
    max_workgroup_count: tuple[int, ...]
    max_workgroup_size: tuple[int, ...]
    max_threads: int
    max_shared_bytes: int
    max_buffer_bindings: int
    max_image_bindings: int
    subgroup_size: int
    """The usual one, and the one that a shader gets if it requires any."""
    fp16: bool
    int8: bool
    int64: bool
    subgroups: bool
    """Subgroup arithmetic and shuffles, in full subgroups."""
    cooperative_matrix: tuple[int, int, int] | None
    """M, N and K of a subgroup's fp16 matrix product with fp32 sums."""
    cooperative_matrix2: bool
    keeps_nan: bool
    """Shaders can forbid the driver to assume that floats are finite."""
    integer_dot_product: bool
    """One instruction multiplies four pairs of bytes and adds the products."""
    subgroup_sizes: tuple[int, int] | None = None
    """The least and the most, where the driver picks a size for each shader."""
    pins_subgroups: bool = False
    """Whether a shader can then require a size."""
    device_scope: bool = False
    """Whether the device promises that one workgroup can pass data to another of its dispatch."""
    cores: int = 132
    """Its multiprocessors, or compute units, among which tiles are shared. By default an H100's."""
    max_texture_extent_2d: int = 4096

    @property
    def subgroup_range(self) -> tuple[int, int]:
        return self.subgroup_sizes or (self.subgroup_size, self.subgroup_size)

    @property
    def bindings(self) -> int:
        """The tensors that one shader can bind, however they are stored."""
        return min(self.max_buffer_bindings, self.max_image_bindings)

    @property
    def narrow_subgroups(self) -> bool:
        """Subgroups this narrow are a CPU's vector lanes."""
        return self.subgroup_size < 16

    @property
    def few_registers(self) -> bool:
        """A driver narrows its subgroups, as Intel's does, because its threads run out of them."""
        return self.subgroup_sizes is not None and self.subgroup_sizes[0] < 32

    def within(self, limits: Limits) -> Capabilities:
        without = set(limits.without)
        if without & {"fp16", "subgroups", "cooperative_matrix"}:
            without |= {"cooperative_matrix", "cooperative_matrix2"}

        def lower(own: int, asked: int | None) -> int:
            return min(own, asked or own)

        return replace(
            self,
            max_buffer_bytes=lower(self.max_buffer_bytes, limits.max_buffer_bytes),
            max_texture_extent=lower(self.max_texture_extent, limits.max_texture_extent),
            max_workgroup_count=tuple(
                lower(count, limits.max_workgroup_count) for count in self.max_workgroup_count
            ),
            max_workgroup_size=tuple(
                lower(size, limits.max_threads) for size in self.max_workgroup_size
            ),
            max_threads=lower(self.max_threads, limits.max_threads),
            max_shared_bytes=lower(self.max_shared_bytes, limits.max_shared_bytes),
            max_buffer_bindings=lower(self.max_buffer_bindings, limits.max_buffer_bindings),
            max_image_bindings=lower(self.max_image_bindings, limits.max_image_bindings),
            **{feature: FEATURES[feature] for feature in without},  # type: ignore[arg-type]
        )
