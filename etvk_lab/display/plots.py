"""Plots of profiles, memory, checks and sweeps. Each function returns a matplotlib Figure."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..base.text import byte_unit, show_bytes, show_microseconds
from ..measure.check import Check
from ..measure.comparison import TOLERANCES
from ..measure.memory import MemoryReport
from ..measure.profile import Profile
from .bars import latency_bars
from .cards import profile_summary
from .figures import axes_or_new, plain, plot_time_bars, set_legend, set_title
from .style import BLUE, GREY, INK, KIND_COLOURS, ORANGE, RED

_USED, _PADDING = "#9cc4ec", "#f3c29c"  # opaque, so that black names read on them in any theme
_KIND_COLOURS = KIND_COLOURS | {"activations": _USED}
_MAX_BARS = 20
_MAX_NAMES = 30
_EXACT = 1e-9  # where a logarithmic axis shows an error of zero


def plot_profile(profile: Profile, ax: Axes | None = None) -> Figure:
    """A bar for each dispatch. In a long program, those that repeat by layer share a bar."""
    bars = latency_bars(profile, _MAX_BARS)
    ax = axes_or_new(ax, 1.5 + 0.25 * max(len(bars), 2))
    alone = f"Timed one by one, the bars add up to {show_microseconds(profile.table['us'].sum())}"
    set_title(ax, profile_summary(profile), alone, profile.device, most=64)
    if not bars:
        return _nothing(ax, "No dispatch ran on the GPU")
    plot_time_bars(ax, bars, "Time of each dispatch alone")
    return ax.figure


def _nothing(ax: Any, message: str) -> Figure:
    ax.text(0.5, 0.5, message, ha="center", va="center", color=INK, transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax.figure


def plot_memory(report: MemoryReport, ax: Axes | None = None) -> Figure:
    """All the memory by kind, and under it when and where each activation lives."""
    ax = axes_or_new(ax, 4)
    table = report.table
    strip = ax.inset_axes((0, 1.05, 1, 0.07))
    strip.set_axis_off()
    set_title(strip, f"{show_bytes(report.peak_bytes)} at the peak", report.device)
    kinds = report.by_kind
    colours = [_KIND_COLOURS[kind] for kind in kinds.index]
    strip.barh(0, kinds, left=kinds.cumsum() - kinds, color=colours)
    strip.set_xlim(0, kinds.sum() or 1)

    live = table[table["kind"] == "activations"]
    labels = [f"{kind}: {show_bytes(size)}" for kind, size in kinds.items()]
    handles = [Patch(color=colour) for colour in (*colours, _PADDING, "none")]
    labels.append(f"padding, all kinds: {show_bytes(table['padding_bytes'].sum())}")
    labels.append(f"reuse saves {show_bytes(report.saved_bytes)}")
    set_legend(ax, handles, labels, bbox_to_anchor=(1, 1.15), handlelength=1)
    if live.empty:
        return _nothing(ax, "No activations")

    top = max(kinds["activations"], 1)
    scale, unit = byte_unit(top)
    left, right = live["first_phase"] - 0.45, live["last_phase"] + 0.45
    low = live["offset"] / scale
    middle, high = (low + live[size] / scale for size in ("logical_bytes", "allocated_bytes"))
    for bottom, ceiling, colour in ((low, middle, _USED), (middle, high, _PADDING)):
        corners = np.array([[left, bottom], [right, bottom], [right, ceiling], [left, ceiling]])
        boxes = corners.transpose(2, 0, 1)[(ceiling > bottom).to_numpy()]
        ax.add_collection(PolyCollection(list(boxes), facecolor=colour, linewidth=0))
    outlines = np.array([[left, low], [right, low], [right, high], [left, high]]).transpose(2, 0, 1)
    width = 0.7 if len(live) < 100 else 0.2
    ax.add_collection(PolyCollection(list(outlines), facecolor="none", edgecolor=BLUE, lw=width))
    phases = table["last_phase"].max() + 1
    for name, start, end, bottom, ceiling in zip(live["name"], left, right, low, high, strict=True):
        letters = int(76 * (end - start) / phases)
        if len(name) > letters and name.rpartition(".")[2].isidentifier():
            name = name.rpartition(".")[2]
        if letters >= min(len(name), 7) and (ceiling - bottom) * scale > 0.045 * top:
            centre = (start + end) / 2, (bottom + ceiling) / 2
            ax.text(
                *centre, plain(name, letters), ha="center", va="center", color="k", fontsize=7.5
            )
    ax.set(xlim=(-0.6, phases - 0.4), ylim=(0, 1.02 * top / scale))
    ax.set(xlabel="Phase (dispatches between two barriers)", ylabel=f"Activations' memory ({unit})")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax.figure


def plot_check(check: Check, ax: Axes | None = None) -> Figure:
    """Each node's own error, and the error that has built up by then."""
    table = check.table.reset_index(drop=True)
    shown = table[table["own_error"].notna() | ~table["ok"].astype(bool)]
    named = len(shown) <= _MAX_NAMES
    ax = axes_or_new(ax, 3.8 if named else 3.2)
    verdict = f"Every node matches {check.compared_with}"
    if not check.ok:
        verdict = f"First wrong: {check.first_bad}" if check.first_bad else "Not compared"
    set_title(ax, verdict[:160], check.device)
    if shown.empty:
        return _nothing(ax, "No node left a result on the GPU")
    places = np.arange(len(shown)) if named else shown.index.to_numpy()
    errors = shown[["own_error", "total_error"]].astype(float)
    top = 10 * max(np.nanmax(errors.where(np.isfinite(errors), 0)), 0.01)
    own, total = (_drawable(errors[column], top) for column in errors)
    good, size = shown["ok"].to_numpy(bool), 5 if named else 2.5
    marks = {
        "with inherited error": ax.plot(places, total, color=GREY, linewidth=1)[0],
        "own error": ax.plot(places[good], own[good], "o", color=BLUE, markersize=size)[0],
    }
    if not good.all():
        marks["wrong"] = ax.plot(places[~good], own[~good], "X", color=RED, markersize=8)[0]
    for (dtype, limit), dashes in zip(TOLERANCES.items(), ("--", ":"), strict=False):
        label = f"limit for fp{8 * dtype.itemsize}"
        marks[label] = ax.axhline(limit, color=ORANGE, linestyle=dashes, linewidth=1)
    set_legend(ax, list(marks.values()), list(marks))
    ax.set(yscale="log", ylim=(_EXACT / 3, 3 * top), ylabel="Relative L2 error")
    highest = int(np.log10(top / 3) + 30) - 30
    ticks = {10.0**p: f"1e{p}" for p in range(highest, -8, -max((highest + 8) // 5, 1))}
    ticks |= {_EXACT: "≤ 1e-9"} | ({top: "not finite"} if np.isinf(errors).any(axis=None) else {})
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.minorticks_off()
    if named:
        names = [plain(name, 20) for name in shown["node"]]
        ax.set_xticks(places, names, rotation=40, ha="right", rotation_mode="anchor", fontsize=8)
    else:
        ax.set_xlabel("Node, in order")
    return ax.figure


def _drawable(errors: pd.Series, top: float) -> np.ndarray:
    return errors.fillna(top).clip(_EXACT, top).to_numpy()
