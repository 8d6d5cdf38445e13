"""Reduces or scans the rows of a matrix, for reductions, cumulative sums and statistics."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View, lanes
from .row_kernels import MAX_CLUSTER_SIZE, power_of_two

_MIN_PER_THREAD = 64  # fewer elements than this do not repay a second dispatch
_BUSY_WORKGROUPS = 64
ReductionKind = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Reduction:
    kind: ReductionKind
    dtype: torch.dtype
    """What the elements are converted to. Halves are reduced in fp32."""
    term: str = "x"
    """GLSL for what the element `x` of `row` contributes."""
    finish: str = "total"
    """GLSL for the result, given the reduced `total`."""

    @property
    def identity(self) -> float:
        if self.kind in ("sum", "prod") or self.dtype == torch.bool:
            return self.kind in ("prod", "min")
        if self.dtype.is_floating_point:
            return math.inf if self.kind == "min" else -math.inf
        return torch.iinfo(self.dtype).max if self.kind == "min" else torch.iinfo(self.dtype).min


def as_rows(view: View, axes: Collection[int]) -> View:
    """As a matrix, with `axes` merged into its columns and the others into its rows."""
    kept = [axis for axis in range(view.rank) if axis not in axes]
    lengths = (sizes.product(view.shape[axis] for axis in group) for group in (kept, axes))
    return view.permute(*kept, *sorted(axes)).reshape(*lengths)


def _in_texels(view: View) -> bool:
    return view.format.is_texture and lanes(view.format, view.shape, view.address) == "texel"


def _clusters(build: Builder, x: View) -> tuple[int, int, bool]:
    """The clusters in a workgroup, their size, and whether rows are neighbours in memory."""
    rows, length = x.shape
    most = min(MAX_CLUSTER_SIZE, build.device.max_threads)
    if x.format.is_texture:  # only the four rows of a texel are neighbours
        across, neighbours = _in_texels(x.permute(1, 0)), 4
    else:
        across, neighbours = x.strided is not None and x.strided[1][0] == 1, 32
    widest = most // power_of_two(rows, 1, neighbours) if across else most
    cluster_size = power_of_two(sizes.divide_up(length, 8), 1, widest)
    return power_of_two(rows, 1, most // cluster_size), cluster_size, across


def count_partitions(build: Builder, x: View) -> int:
    """How many partitions to split each row into, so that a few long rows still occupy the GPU."""
    rows, length = x.shape
    clusters, cluster_size, _ = _clusters(build, x)
    enough = cluster_size * _MIN_PER_THREAD
    if build.when(length > enough) and build.when(rows <= clusters * _BUSY_WORKGROUPS):
        return power_of_two(sizes.divide_up(length, enough), 2, 256)
    return 1


def _launch(
    build: Builder,
    shader: str,
    x: View,
    reduction: Reduction,
    partitions: int,
    writes: dict[str, View | None],
    **reads: View | None,
) -> None:
    rows, length = x.shape
    clusters, cluster_size, across = _clusters(build, x)
    out = writes["out"]
    in_texels = False
    if shader == "reduce" and out and partitions == 1 and clusters % 4 == 0:
        in_texels = _in_texels(out.reshape(rows))
        writes = writes | {"out": out.reshape(rows) if in_texels else out}
    body = shader_file(
        shader,
        ROWS=rows,
        LENGTH=length,
        PARTITION_LENGTH=sizes.round_up(sizes.divide_up(length, partitions), 4),
        CLUSTERS=clusters,
        CLUSTER_SIZE=cluster_size,
        VALUE=glsl.value_type(reduction.dtype),
        IDENTITY=glsl.constant(reduction.identity, reduction.dtype),
        reduction=reduction.kind,
        term=glsl.cast(reduction.term, reduction.dtype),
        finish=out and glsl.cast(reduction.finish, out.dtype),
        across=across,
    )
    if shader == "reduce":
        body = body.with_constants(in_texels=in_texels)
    note = f"each row is cut into {partitions} partitions" if partitions > 1 else ""
    groups, threads = [sizes.divide_up(rows, clusters), partitions], [clusters * cluster_size]
    build.dispatch(
        body, {"x": x, **reads}, writes, groups, threads, Report(flops=x.numel, note=note)
    )


def _partition_results(
    build: Builder, name: str, x: View, partitions: int, dtype: torch.dtype
) -> View:
    """Scratch for a value from each partition. Only few rows are ever cut into partitions."""
    rows = sizes.minimum(x.shape[0], _clusters(build, x)[0] * _BUSY_WORKGROUPS)
    dtype = torch.float32 if dtype.is_floating_point else dtype
    return build.scratch(name, (rows, partitions), dtype, exact=True).narrow(0, 0, x.shape[0])


def reduce(
    build: Builder,
    out: View | None,
    x: View,
    reduction: Reduction,
    indices: View | None = None,
    center: View | None = None,
    name: str = "partitions",
) -> None:
    """Reduce each row of `x` to an element of `out`. `indices` gets where each extreme lies."""
    out, indices = (view and view.reshape(x.shape[0], 1) for view in (out, indices))
    partitions, places = count_partitions(build, x), None
    if partitions > 1:
        totals = _partition_results(build, name, x, partitions, reduction.dtype)
        places = indices and _partition_results(build, "places", x, partitions, torch.int32)
        first, writes = (
            Reduction(reduction.kind, reduction.dtype, reduction.term),
            {"out": totals, "indices": places},
        )
        _launch(build, "reduce", x, first, partitions, writes, center=center, places=None)
        x, reduction, center = (
            totals,
            Reduction(reduction.kind, reduction.dtype, finish=reduction.finish),
            None,
        )
    writes = {"out": out, "indices": indices}
    _launch(build, "reduce", x, reduction, 1, writes, center=center, places=places)


def scan(build: Builder, out: View, x: View, reduction: Reduction) -> None:
    """Give each element of `out` the reduction of its row of `x` up to its own place."""
    partitions, totals = count_partitions(build, x), None
    if partitions > 1:
        totals = _partition_results(build, "partitions", x, partitions, reduction.dtype)
        _launch(
            build, "reduce", x, reduction, partitions, {"out": totals, "indices": None}, places=None
        )
    _launch(build, "scan", x, reduction, partitions, {"out": out}, earlier=totals)


def average(x: View, correction: float = 0) -> str:
    """GLSL for `total` over the length of a row. GLSL leaves division by zero undefined."""
    count = f"(float({glsl.literal(x.shape[1])}) - {glsl.literal(float(correction))})"
    return f"({count} > 0.0 ? total / {count} : total > 0.0 ? INFINITY : NAN)"


def spread(build: Builder, out: View, x: View, finish: str) -> View:
    """Sum the squared distances from each row's mean into `out`, and return the means.

    Two passes keep the digits that mean(x^2) - mean(x)^2 loses when the mean is large.
    """
    mean = build.scratch("mean", x.shape[:1], torch.float32, exact=True)
    reduce(build, mean, x, Reduction("sum", torch.float32, finish=average(x)), name="sums")
    term = "(x - center_load(row)) * (x - center_load(row))"
    reduce(build, out, x, Reduction("sum", torch.float32, term, finish), center=mean)
    return mean
