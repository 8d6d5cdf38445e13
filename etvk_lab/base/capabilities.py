"""What a device can do, as plain data, so that kernels are chosen without touching Vulkan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .errors import LabError, check_choice

# Optional features, with the value that each has when it is absent.
FEATURES = {
    "fp16": False,
    "int8": False,
    "int64": False,
    "subgroups": False,
    "cooperative_matrix": None,
    "cooperative_matrix2": False,
}


@dataclass(frozen=True)
class Limits:
    """Plan and run as a smaller device would. A limit above the device's own has no effect."""

    max_buffer_bytes: int | None = None
    max_texture_extent: int | None = None
    max_workgroup_count: int | None = None
    without: frozenset[str] = frozenset()
    """Features to do without, such as `{"fp16", "subgroups"}`."""

    def __post_init__(self) -> None:
        floors = {"max_buffer_bytes": 64, "max_texture_extent": 1, "max_workgroup_count": 2}
        for field, floor in floors.items():
            value = getattr(self, field)
            if value is not None and (not isinstance(value, int) or value < floor):
                raise LabError(f"Limits.{field} must be an int of at least {floor}; got {value!r}.")
        without = [self.without] if isinstance(self.without, str) else self.without
        for feature in without:
            check_choice("feature", feature, FEATURES)
        object.__setattr__(self, "without", frozenset(without))


@dataclass(frozen=True)
class Capabilities:
    max_buffer_bytes: int
    max_texture_extent: int
    max_workgroup_count: tuple[int, ...]
    max_workgroup_size: tuple[int, ...]
    max_threads: int
    max_shared_bytes: int
    max_buffer_bindings: int
    subgroup_size: int
    fp16: bool
    int8: bool
    int64: bool
    subgroups: bool
    """Subgroup arithmetic and shuffles, in full subgroups of `subgroup_size`."""
    cooperative_matrix: tuple[int, int, int] | None
    """M, N and K of a subgroup's fp16 matrix product with fp32 sums."""
    cooperative_matrix2: bool
    keeps_nan: bool
    """Shaders can forbid the driver to assume that floats are finite."""

    @property
    def narrow_subgroups(self) -> bool:
        """Subgroups this narrow are a CPU's vector lanes."""
        return self.subgroup_size < 16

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
            **{feature: FEATURES[feature] for feature in without},  # type: ignore[arg-type]
        )
