"""Folding the rows of a matrix: the kernels under reductions, cumulative sums and statistics."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.views import View
from .row_kernels import TEAM_THREADS, power_of_two

_RUN_PER_THREAD = 64  # fewer elements than this do not repay a second dispatch
_BUSY_WORKGROUPS = 64


@dataclass(frozen=True)
class Fold:
    kind: str
    """One of "sum", "prod", "max" and "min"."""
    dtype: torch.dtype
    """What the elements are converted to. Halves are folded in fp32."""
    term: str = "x"
    """GLSL for what the element `x` of `row` contributes."""
    finish: str = "total"
    """GLSL for the result, given the folded `total`."""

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


def _teams(build: Builder, x: View) -> tuple[int, int, bool]:
    """Teams to a workgroup, threads to a team, and whether rows are neighbours in memory."""
    rows, length = x.shape
    most = min(TEAM_THREADS, build.device.max_threads)
    across = x.strided is not None and x.strided[1][0] == 1
    widest = most // power_of_two(rows, 1, 32) if across else most
    lanes = power_of_two(sizes.divide_up(length, 8), 1, widest)
    return power_of_two(rows, 1, most // lanes), lanes, across


def count_runs(build: Builder, x: View) -> int:
    """Into how many runs to cut each row, when a team to a row would leave most of a GPU idle."""
    rows, length = x.shape
    teams, lanes, _ = _teams(build, x)
    enough = lanes * _RUN_PER_THREAD
    if build.when(length > enough) and build.when(rows <= teams * _BUSY_WORKGROUPS):
        return power_of_two(sizes.divide_up(length, enough), 2, 256)
    return 1


def _launch(
    build: Builder,
    shader: str,
    x: View,
    fold: Fold,
    runs: int,
    writes: dict[str, View | None],
    **reads: View | None,
) -> None:
    rows, length = x.shape
    teams, lanes, across = _teams(build, x)
    out = writes["out"]
    constants: dict[str, Any] = {
        "ROWS": rows,
        "LENGTH": length,
        "RUN": sizes.round_up(sizes.divide_up(length, runs), 4),
        "TEAMS": teams,
        "LANES": lanes,
        "VALUE": glsl.value_type(fold.dtype),
        "IDENTITY": glsl.constant(fold.identity, fold.dtype),
        "fold": fold.kind,
        "term": glsl.cast(fold.term, fold.dtype),
        "finish": out and glsl.cast(fold.finish, out.dtype),
        "across": across,
        "note": f"each row is cut into {runs} runs" * (runs > 1),
    }
    groups = [sizes.divide_up(rows, teams), runs]
    build.dispatch(
        shader, {"x": x, **reads}, writes, groups, [teams * lanes], flops=x.numel, **constants
    )


def _for_runs(build: Builder, name: str, x: View, runs: int, dtype: torch.dtype) -> View:
    """Scratch for a value from each run. Only few rows are ever cut into runs."""
    rows = sizes.minimum(x.shape[0], _teams(build, x)[0] * _BUSY_WORKGROUPS)
    dtype = torch.float32 if dtype.is_floating_point else dtype
    return build.scratch(name, (rows, runs), dtype, exact=True).narrow(0, 0, x.shape[0])


def reduce(
    build: Builder,
    out: View | None,
    x: View,
    fold: Fold,
    indices: View | None = None,
    center: View | None = None,
    name: str = "runs",
) -> None:
    """Fold each row of `x` into an element of `out`. `indices` gets the place of each extreme."""
    out, indices = (view and view.reshape(x.shape[0], 1) for view in (out, indices))
    runs, places = count_runs(build, x), None
    if runs > 1:
        totals = _for_runs(build, name, x, runs, fold.dtype)
        places = indices and _for_runs(build, "places", x, runs, torch.int32)
        first, writes = Fold(fold.kind, fold.dtype, fold.term), {"out": totals, "indices": places}
        _launch(build, "reduce", x, first, runs, writes, center=center, places=None)
        x, fold, center = totals, Fold(fold.kind, fold.dtype, finish=fold.finish), None
    writes = {"out": out, "indices": indices}
    _launch(build, "reduce", x, fold, 1, writes, center=center, places=places)


def scan(build: Builder, out: View, x: View, fold: Fold) -> None:
    """Give each element of `out` the fold of its row of `x`, up to and including its own place."""
    runs, totals = count_runs(build, x), None
    if runs > 1:
        totals = _for_runs(build, "runs", x, runs, fold.dtype)
        _launch(build, "reduce", x, fold, runs, {"out": totals, "indices": None}, places=None)
    _launch(build, "scan", x, fold, runs, {"out": out}, earlier=totals)


def average(x: View, correction: float = 0) -> str:
    """GLSL for `total` over the length of a row. GLSL leaves division by zero undefined."""
    count = f"(float({glsl.literal(x.shape[1])}) - {glsl.literal(float(correction))})"
    return f"({count} > 0.0 ? total / {count} : total > 0.0 ? INFINITY : NAN)"


def spread(build: Builder, out: View, x: View, finish: str) -> View:
    """Fold the squared distances from each row's mean into `out`, and return the means.

    Two passes keep the digits that mean(x^2) - mean(x)^2 loses when the mean is large.
    """
    mean = build.scratch("mean", x.shape[:1], torch.float32, exact=True)
    reduce(build, mean, x, Fold("sum", torch.float32, finish=average(x)), name="sums")
    term = "(x - center_load(row)) * (x - center_load(row))"
    reduce(build, out, x, Fold("sum", torch.float32, term, finish), center=mean)
    return mean
