"""The plot of a sweep's table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from ..base.errors import LabError, suggest
from ..base.text import byte_unit, counted
from ..measure.tables import SWEEP_RESULTS
from .figures import WIDTH, dressed, new_axes, plain, set_legend, set_title
from .style import COLOURS, INK, RED

_TIMES = {"gpu_ms": "GPU time", "wall_ms": "Time of a call"}
_BYTES = {"peak_bytes": "Peak memory", "bytes_moved": "Traffic"}
_MAX_IN_LEGEND = 16


def plot_sweep(
    table: pd.DataFrame | Sequence[pd.DataFrame],
    x: str | None = None,
    y: str = "gpu_ms",
    *,
    by: str | Sequence[str] | None = None,
    log: bool = False,
    ax: Any = None,
) -> Figure:
    """Plot one sweep, or a list of them, with a panel for each device.

    `x` is by default the axis with the most values, and each combination of the axes in `by`, by
    default all the others, is a curve. A band is as wide as the spread. `ax` needs an Axes for each
    device.
    """
    tables: list[Any] = list(table) if isinstance(table, list | tuple) else [table]
    if not tables or not all(isinstance(t, pd.DataFrame) for t in tables):
        raise LabError("plot_sweep takes the table that lab.sweep returns, or a list of them.")
    tables = list(map(_as_swept, tables))
    rows = pd.concat(tables, ignore_index=True)
    if rows.empty:
        raise LabError("The sweep has no rows to plot.")
    axes = list(dict.fromkeys(name for each in tables for name in _axes(each)))
    by = [by] if isinstance(by, str) else by
    for name in (x, y, *(by or ())):
        if name is not None and name not in rows:
            raise LabError(f"The sweep has no column {name!r}.{suggest(name, rows.columns)}")
    for name in (y, _spread_column(y)):
        if name in rows:
            rows[name] = _numbers(rows[name])
    words = rows.map(_word)
    x = x or max(axes, key=lambda name: words[name].nunique(), default="device")
    if by is None:
        by = [name for name in axes if name not in (x, y) and words[name].nunique() > 1]
    curves = pd.Series([", ".join(f"{n}={words[n][i]}" for n in by) for i in rows.index])
    is_number = pd.api.types.is_numeric_dtype(rows[x]) and not pd.api.types.is_bool_dtype(rows[x])
    if not is_number or rows[x].hasnans:  # None has no place on a number line
        rows[x] = words[x]
    styles = itertools.cycle(itertools.product(("-", "--", ":"), COLOURS))
    looks: dict[str, Any] = dict(zip(curves.unique(), styles, strict=False))

    # A point whose worker died has no device. It counts as a failure in the first panel.
    devices = rows["device"].bfill().ffill().fillna("no device")
    count = devices.nunique()
    if ax is None:
        panels = new_axes(3.5, count, max(WIDTH, 3.7 * count + 2.2))
    else:
        panels = [dressed(each) for each in (ax if hasattr(ax, "__len__") else [ax])]
        if len(panels) != count:
            raise LabError(f"The table has {counted(count, 'device')}; give ax= an Axes for each.")
    for panel, device in zip(panels, devices.unique(), strict=True):
        own = rows[devices == device]
        _draw_panel(panel, own, curves[own.index], looks, x, y, log)
        set_title(panel, device, most=70 if count == 1 else 42)
    if by:
        shown = list(looks.items())[:_MAX_IN_LEGEND]
        lines = [Line2D([], [], linestyle=dashes, color=colour) for _, (dashes, colour) in shown]
        set_legend(panels[-1], lines, [label for label, _ in shown])
    return panels[0].figure


def _as_swept(table: pd.DataFrame) -> pd.DataFrame:
    """The table without what a trip through a CSV file or a spreadsheet adds to it."""
    table = table.rename(columns=lambda name: str(name).strip())
    # That is pandas' name for a column with no heading, such as an index that was saved.
    table = table.loc[:, ~table.columns.astype(str).str.fullmatch(r"Unnamed: [\d.]+")]
    if "gpu_ms" not in table:
        raise LabError(
            "plot_sweep takes the table that lab.sweep returns, and this has no column 'gpu_ms'; "
            f"its columns are {list(table.columns)!s:.200}. If it was read from a file, "
            "give pd.read_csv the right sep=, and skiprows= for any lines above the headings."
        )
    if table.columns.has_duplicates:
        twice = table.columns[table.columns.duplicated()][0]
        raise LabError(f"The sweep has two columns named {twice!r}. Drop or rename one.")
    table = table.map(lambda cell: (cell.strip() or None) if isinstance(cell, str) else cell)
    table = table.dropna(how="all")
    return table.assign(**{name: None for name in ("error", "device") if name not in table})


def _axes(table: pd.DataFrame) -> list[str]:
    """A sweep lists its axes before its results. Columns after those are the user's own."""
    own = [name for name in table if name not in SWEEP_RESULTS]
    first_result = table.columns.get_loc("gpu_ms")
    return [name for name in own if table.columns.get_loc(name) < first_result] or own


def _spread_column(y: str) -> str:
    return y.removesuffix("_ms") + "_spread_ms"


def _numbers(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    texts = column[numbers.isna() & column.notna()]
    if len(texts):
        raise LabError(
            f"y must name a column of numbers, and {column.name!r} holds {texts.iloc[0]!r}. Mend "
            "that cell, or give pd.read_csv the file's decimal= or na_values=."
        )
    return numbers.astype(float)


def _word(value: object) -> str:
    """A table turns None into NaN, and the ints beside it into floats."""
    if isinstance(value, float):
        return "None" if pd.isna(value) else f"{value:.10g}"
    return "None" if value is pd.NA else str(value)


def _unit(y: str, largest: float) -> tuple[float, str]:
    if y in _TIMES:
        return (0.001, f"{_TIMES[y]} (µs)") if largest < 1 else (1, f"{_TIMES[y]} (ms)")
    if y in _BYTES or y.endswith("_bytes"):
        scale, unit = byte_unit(largest)
        name = _BYTES.get(y) or y.removesuffix("_bytes").replace("_", " ")
        return scale, f"{name} ({unit})"
    return 1, y


def _draw_panel(
    ax: Any, rows: pd.DataFrame, curves: pd.Series, looks: Any, x: str, y: str, log: bool
) -> None:
    scale, label = _unit(y, rows[y].fillna(0).max())
    spread = rows.get(_spread_column(y), 0)
    numeric = pd.api.types.is_numeric_dtype(rows[x])
    names = list(rows[x].unique())
    places = rows[x] if numeric else rows[x].map(names.index)
    points = pd.DataFrame({"x": places, "y": rows[y] / scale, "half": spread / scale / 2})
    groups = points.astype(float).groupby(curves, sort=False)
    for index, (curve, group) in enumerate(groups):
        dashes, colour = looks[curve]
        line = group.groupby("x").median()
        if numeric:
            marker = "o" if len(line) <= 24 or line["y"].isna().any() else ""
            ax.plot(line["y"], color=colour, linestyle=dashes, marker=marker, markersize=3.5)
            low, high = line["y"] - line["half"], line["y"] + line["half"]
            ax.fill_between(line.index, low, high, color=colour, alpha=0.2, linewidth=0)
        else:
            width = 0.8 / len(groups)
            centres = line.index - 0.4 + width * (index + 0.5)
            whiskers = line["half"] if line["half"].any() else None
            ax.bar(centres, line["y"], 0.9 * width, color=colour, yerr=whiskers, ecolor=INK)
    failed = places[rows["error"].notna()]
    floor = ax.get_xaxis_transform()
    ax.plot(failed, [0.03] * len(failed), "x", color=RED, transform=floor)
    note = f"   (× {counted(len(failed), 'point')} failed)" if len(failed) else ""
    ax.set(xlabel=plain(x) + note, ylabel=plain(label))
    ax.grid(axis="y")
    if not numeric:
        tilt = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 50 else {}
        ax.set_xticks(range(len(names)), [plain(name, 24) for name in names], **tilt)
    elif log and places.min() > 0:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    elif (places.dropna() % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    if log and (points["y"] > 0).any():
        ax.set_yscale("log")
        narrow = points["y"].max() < 300 * points["y"].min()
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
        ax.minorticks_off()
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    else:
        ax.set_ylim(min(0, points["y"].fillna(0).min()), None)
