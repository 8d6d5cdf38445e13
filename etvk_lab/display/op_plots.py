"""The pictures in a custom op's reports."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from ..base import sizes
from ..base.errors import LabError
from ..base.text import show_number
from ..measure.op_reports import (
    BUILT_IN,
    CUSTOM,
    UNFUSED,
    Comparison,
    Tuning,
    Verification,
    show_constants,
)
from .bars import Bar
from .figures import new_axes, plot_time_bars, set_title
from .style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED

_FAULT_COLOURS = {"wrong": RED, "unwritten": ORANGE, "varies": PURPLE}
_ROW_STYLES = {UNFUSED: (GREY, "s"), BUILT_IN: (BLUE, "D"), CUSTOM: (GREEN, "o")}
_MAX_CELLS = 128
_MAX_BARS = 24


def plot_findings(report: Verification) -> Figure:
    findings = [
        (finding, finding.where) for finding in report.findings if finding.where is not None
    ]
    if not findings:
        raise LabError(f"There are no faulty elements to show: {report!r}")
    for ax, (finding, where) in zip(axes := new_axes(2.6, len(findings)), findings, strict=True):
        matrix = where.reshape(-1, where.shape[-1] if where.dim() else 1).float()
        rows, columns = matrix.shape
        # Shrinking by the maximum keeps a single faulty element in sight.
        size = (min(rows, _MAX_CELLS), min(columns, _MAX_CELLS))
        cells = torch.nn.functional.adaptive_max_pool2d(matrix[None], size)[0]
        edges = [
            np.linspace(-0.5, n - 0.5, m + 1) for n, m in ((columns, size[1]), (rows, size[0]))
        ]
        colours = ListedColormap([to_rgba(GREY, 0.22), to_rgba(_FAULT_COLOURS[finding.kind])])
        lines: dict[str, Any] = {"edgecolors": [to_rgba(GREY, 0.3)], "linewidth": 0.3}
        ax.pcolormesh(
            *edges, cells, cmap=colours, vmin=0, vmax=1, **lines if max(size) <= 64 else {}
        )
        ax.invert_yaxis()
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set(xlabel="last index", ylabel="row")
        shape = sizes.show_shape(where.shape)
        set_title(ax, f"{finding.output} {shape}: {finding.kind} where coloured")
    return axes[0].figure


def _time_bars(ax: Axes, labels: list[str], table: pd.DataFrame, colours: list[str]) -> None:
    rows = zip(labels, table["us"], table["spread_us"], colours, strict=True)
    bars = [Bar(label, us, "", colour=colour, spread=spread) for label, us, spread, colour in rows]
    plot_time_bars(ax, bars, "Median time")


def plot_comparison(comparison: Comparison) -> Figure:
    table = comparison.table
    counted = table["flops"].gt(0).all()
    bars, *roofline = new_axes(2.9, 2 if counted else 1)
    styles = _ROW_STYLES | {comparison.against: (ORANGE, "^")}
    styles = {label: styles.get(label, (PURPLE, "")) for label in table.index}  # or ET-VK's
    _time_bars(bars, list(table.index), table, [colour for colour, _ in styles.values()])
    set_title(bars, comparison.device, most=40)
    for ax in roofline:
        top, intensity = comparison.roofline_peaks, table["flops"] / table["bytes"]
        across = np.geomspace(intensity.min() / 4, intensity.max() * 4, 200)
        ax.loglog(across, np.minimum(across * top.gb_per_s, top.gflop_per_s), color=INK, lw=1.2)
        for label, rate in table["gflop_per_s"].items():
            colour, marker = styles[label]
            ax.plot(intensity[label], rate, marker, color=colour, markersize=7, alpha=0.9)
        ax.set(xlabel="FLOPs per byte moved", ylabel="GFLOP/s")
        for axis in (ax.xaxis, ax.yaxis):
            axis.get_major_locator().set_params(subs=(1, 3))
            axis.set_major_formatter(FuncFormatter(lambda number, _: show_number(number)))
            axis.set_minor_formatter(NullFormatter())
        ax.grid(True)
        limits = f"{show_number(top.gb_per_s)} GB/s, {show_number(top.gflop_per_s)} GFLOP/s"
        set_title(ax, f"Roofline: {limits}", "Data that stays in a cache can pass it", most=48)
    return bars.figure


def plot_tuning(tuning: Tuning) -> Figure:
    timed = tuning.table[tuning.table["status"] == "ok"]
    shown = timed[:_MAX_BARS]
    (ax,) = new_axes(1.1 + 0.25 * max(len(shown), 2))
    variants = [{name: row[name] for name in tuning.best} for row in shown.to_dict("records")]
    winners = [tuning.best, *tuning.tied]
    colours = [GREEN if variant in winners else BLUE for variant in variants]
    _time_bars(ax, [*map(show_constants, variants)], shown, colours)
    fastest = f", the fastest {len(shown)} of {len(timed)}" if len(shown) < len(timed) else ""
    set_title(ax, f"{tuning.name}{fastest}", tuning.device, most=64)
    return ax.figure
