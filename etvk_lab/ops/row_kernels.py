"""Launches a kernel in which a cluster of threads shares each row."""

from __future__ import annotations

from typing import Any

from ..base import sizes
from ..base.sizes import Size
from ..codegen.builder import Builder, Views

TEAM_THREADS = 256


def power_of_two(size: Size, low: int, high: int) -> int:
    """The least power of two that `size` never passes, kept within [low, high]."""
    return min(max(1 << (max(sizes.largest(size), 1) - 1).bit_length(), low), high)


def _team_shape(build: Builder, rows: Size, length: Size, texture: bool) -> tuple[int, int, int]:
    """Threads to a row, teams whose threads alternate, and threads to a workgroup."""
    device = build.device
    weaves = texture and device.subgroups and device.subgroup_size >= 8 and sizes.largest(rows) >= 4
    weave = 4 if weaves else 1
    most = min(TEAM_THREADS * min(weave, 2), device.max_threads)
    # About two texels to a thread; if rows alone fill the device, a subgroup spares barriers.
    crowded = sizes.largest(rows) >= 4 * device.subgroup_size**2
    widest = device.subgroup_size if crowded else most
    lanes = power_of_two(sizes.divide_up(length, 8), 1, widest // weave)
    return lanes, weave, max(lanes * weave, min(128, most))


def each_row(
    build: Builder, shader: str, reads: Views, writes: Views, rows: Size, length: Size, **how: Any
) -> None:
    """Give each row a team of LANES threads."""
    texture = any(view.format.is_texture for view in writes.values() if view)
    lanes, weave, threads = _team_shape(build, rows, length, texture)
    how |= {"ROWS": rows, "LENGTH": length, "LANES": lanes, "WEAVE": weave}
    build.dispatch(
        shader, reads, writes, [sizes.divide_up(rows, threads // lanes)], [threads], **how
    )
