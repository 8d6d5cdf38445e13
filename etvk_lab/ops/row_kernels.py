"""Launches a kernel in which a cluster of threads shares each row."""

from __future__ import annotations

from ..base import sizes
from ..base.sizes import Shape, Size
from ..codegen.bodies import ShaderFile
from ..codegen.builder import Builder
from ..codegen.dispatch import Report, Views

MAX_CLUSTER_SIZE = 256
_LONG_ROW = 32768


def power_of_two(size: Size, low: int, high: int) -> int:
    """The least power of two that `size` never passes, kept within [low, high]."""
    return min(max(1 << (max(sizes.largest(size), 1) - 1).bit_length(), low), high)


def _cluster_shape(
    build: Builder, rows: Size, length: Size, by_turns: bool
) -> tuple[int, int, int]:
    """The threads for each row, how many clusters interleave theirs, and a workgroup's threads."""
    device = build.device
    wide = device.subgroups and device.subgroup_size >= 8 and device.subgroup_range[0] >= 4
    interleave = 4 if by_turns and wide and sizes.largest(rows) >= 4 else 1
    # Each thread takes about two texels. With enough rows to occupy the GPU it takes four, as
    # smaller clusters need fewer barriers. Only a very long row repays the largest workgroup.
    crowded = sizes.largest(rows) >= 4 * device.subgroup_size**2
    most = MAX_CLUSTER_SIZE * (4 if sizes.largest(length) >= _LONG_ROW else min(interleave, 2))
    most = min(most, device.max_threads)
    wanted = sizes.divide_up(length, 16 if crowded else 8)
    widest = device.subgroup_size if crowded and device.narrow_subgroups else most
    cluster_size = power_of_two(wanted, 1, widest // interleave)
    return cluster_size, interleave, max(cluster_size * interleave, min(128, most))


def each_row(
    build: Builder,
    body: ShaderFile,
    reads: Views,
    writes: Views,
    shape: Shape,
    report: Report = Report(),
    partitions: int = 1,
    by_turns: bool = False,
) -> None:
    """Run a `main()` shader with a cluster of CLUSTER_SIZE threads for each of ROWS rows.

    With `partitions`, each takes the part `GROUP.y` of its row. `by_turns` gives neighbouring
    threads neighbouring rows, for rows that are woven together in memory, as a texture's are.
    """
    rows, length = shape
    by_turns |= any(view.format.is_texture for view in writes.values() if view)
    own = sizes.divide_up(length, partitions)
    cluster_size, interleave, threads = _cluster_shape(build, rows, own, by_turns)
    body = body.with_constants(
        ROWS=rows, LENGTH=length, CLUSTER_SIZE=cluster_size, INTERLEAVE=interleave
    )
    groups = [sizes.divide_up(rows, threads // cluster_size), partitions]
    build.dispatch(body, reads, writes, groups, [threads], report)
