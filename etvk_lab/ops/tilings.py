"""Chooses the tile of a matrix product, and into how many partitions to split its K.

Large tiles do the most work in a given time, but a small product has too few of them to occupy a
GPU. Splitting K makes more, for the price of a dispatch that adds them. Each choice is priced
for the device's number of cores, with times measured on an H100's, and the cheapest is taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.sizes import Shape, Size
from ..codegen.builder import Builder

_STORED_PER_US = 4000  # elements of a tile
_DISPATCH_US, _ADDED_PER_US = 2.8, 1.5e6  # the dispatch that adds partitions, and its elements
_CPU_PARTITION = 512
_ROW_BOUNDS = (32, 64, 128, 256, 512, 1024)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    microseconds: float
    """For a busy core to sum 64 of K for one tile."""
    crowd: float = 1.0
    """The workgroups that make a core busy. Fewer take as long, since each waits for its loads."""

    start: float = 0.2
    """The microseconds until its sums begin. In a network, some tiles start slowly."""

    after: float = 0.0
    """The microseconds of a conversion that must follow it, unless K is split."""

    @property
    def constants(self) -> dict[str, int]:
        return {"TILE_M": self.rows, "TILE_N": self.columns, "TILE_K": self.depth}

    def counts(self, shape: Shape) -> list[Size]:
        """The workgroups for a result [batch, M, N]."""
        batches, rows, columns = shape
        return [sizes.divide_up(rows, self.rows), sizes.divide_up(columns, self.columns), batches]


class Tiling(NamedTuple):
    tile: Tile
    splits: int
    most_rows: int
    """The M that it was priced at, which the real one never passes."""


SQUARE_TILE = Tile(64, 64, 16, 128, 1.9, 2.4)
"""A plain tile that every device can run."""
PLAIN_TILES = (Tile(128, 128, 8, 256, 6.5, 1.4), SQUARE_TILE, Tile(32, 64, 16, 64, 1.1, 3.0))
# Sides of 96 and 192 can fill the cores once where powers of two would need a second wave.
WORKGROUP_MATRIX_TILES = (
    Tile(128, 256, 64, 256, 1.85),
    Tile(128, 192, 64, 256, 1.35),
    Tile(96, 192, 64, 256, 1.15),
    Tile(128, 128, 64, 256, 1.0),
    Tile(96, 64, 128, 128, 0.4, start=2.5),
    Tile(96, 64, 64, 256, 0.46, start=1.1),
    Tile(64, 64, 64, 128, 0.36, 1.4),
    Tile(64, 32, 64, 128, 0.2, 1.4),
    Tile(32, 32, 128, 128, 0.15, 1.4),
    Tile(32, 32, 64, 128, 0.18, 1.4),
)


def subgroup_matrix_tiles(device: Capabilities) -> list[Tile]:
    """Four subgroups share each of these. A device that cannot run that gets none."""
    if not device.cooperative_matrix or 4 * device.subgroup_size > device.max_threads:
        return []
    rows, columns, _ = device.cooperative_matrix
    threads, side = 4 * device.subgroup_size, 4 * min(rows, columns)
    # Sixteen matrices to a subgroup pay only if they are large, and there are registers for them.
    if min(rows, columns) < 16 or device.few_registers:
        return [Tile(side, side, 32, threads, 0.5)]
    tiles = (
        Tile(128, 128, 64, threads, 1.05),
        Tile(128, 128, 32, threads, 1.3),
        Tile(64, 64, 64, threads, 0.38),
        Tile(64, 64, 32, threads, 0.5),
        Tile(128, 32, 32, threads, 0.5, 1.4),
        Tile(32, 32, 128, threads, 0.19),
    )
    room = device.max_shared_bytes - 16 * rows * columns  # the results leave through the rest
    return [tile for tile in tiles if 2 * (tile.rows + tile.columns) * (tile.depth + 8) <= room]


def conversion_microseconds(elements: Size) -> float:
    return _DISPATCH_US + 3 * sizes.largest(elements) / _ADDED_PER_US


def _most_rows(build: Builder, rows: Size) -> int:
    """A changing M is priced at the next of a few bounds, so that lengths share their shaders."""
    most = sizes.largest(rows)
    return min(most, next((bound for bound in _ROW_BOUNDS if build.when(rows <= bound)), most))


def _microseconds(tile: Tile, splits: int, shape: Shape, depth: int, cores: int) -> float:
    waves = sizes.divide_up(splits * sizes.product(tile.counts(shape)), cores)
    summing = sizes.round_up(depth // splits, tile.depth) / 64 * tile.microseconds
    ends = tile.start + tile.rows * tile.columns / _STORED_PER_US
    adding = _DISPATCH_US + splits * sizes.product(shape) / _ADDED_PER_US
    return max(waves, tile.crowd) * summing + waves * ends + (adding if splits > 1 else tile.after)


def choose_tiling(
    build: Builder, shape: Shape, depth: Size, tiles: Sequence[Tile], most_splits: int
) -> Tiling:
    """For a result [batch, M, N]."""
    rows = _most_rows(build, shape[1])
    if build.device.narrow_subgroups:  # a CPU has few cores to occupy
        most_splits = min(most_splits, sizes.largest(depth) // _CPU_PARTITION)
    largest = sizes.largest(shape[0]), rows, sizes.largest(shape[2])
    choices = [
        (tile, splits)
        for tile in tiles
        if tile.threads <= build.device.max_threads
        for splits in (1, 2, 3, 4, 6, 8)
        if splits == 1 or (splits <= most_splits and sizes.divisible(depth, splits * tile.depth))
    ]
    longest, cores = sizes.largest(depth), build.device.cores
    prices = {(tile, n): _microseconds(tile, n, largest, longest, cores) for tile, n in choices}
    return Tiling(*min(prices, key=prices.__getitem__), rows)
