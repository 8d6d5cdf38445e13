"""Curves as SVG charts, small enough for the Workbench's side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

import pandas as pd

from ...base.text import byte_unit, counted, show_number
from ...display.style import COLOURS, INK, escape
from ..base import Payload
from .controls import caption, label_of
from .curves import Curves
from .marks import Key
from .setups import differing_settings, graph_names

_WIDTH, _HEIGHT = 380, 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 36, 368, 22, 114


def charts(curves: Curves, traffic_leads: bool) -> Payload:
    devices = ", ".join(curves.table["device"].unique())
    return {"charts": drawn(curves, traffic_leads), "legend": legend(curves), "devices": devices}


def _colours(curves: Curves) -> dict[str, str]:
    return dict(zip(curves.setups, itertools.cycle(COLOURS), strict=False))


def drawn(curves: Curves, traffic_leads: bool) -> list[str]:
    table, colours = curves.table, _colours(curves)
    if table.empty:
        return []
    per_ms, time_unit = (1, "ms") if table["gpu_ms"].max() >= 1 else (1000, "µs")
    per_unit, size_unit = byte_unit(table["activation_bytes"].max())
    times = table.assign(amount=table["gpu_ms"] * per_ms, spread=table["gpu_spread_ms"] * per_ms)
    sizes = table.assign(amount=table["activation_bytes"] / per_unit, spread=0)
    found = [
        _chart("GPU time", time_unit, curves.name, times, colours),
        _chart("Activations and scratch, padded", size_unit, curves.name, sizes, colours),
    ]
    if "bytes_moved" in table and len(table := table.dropna(subset="bytes_moved")):
        per_unit, unit = byte_unit(table["bytes_moved"].max())
        moved = table.assign(amount=table["bytes_moved"] / per_unit, spread=0)
        chart = _chart("Traffic, with no cache model", unit, curves.name, moved, colours)
        found.insert(0 if traffic_leads else 2, chart)
    return found


def legend(curves: Curves) -> list[Key]:
    setups, table, keys = list(curves.setups.values()), curves.table, list[Key]()
    for (label, colour), settings, graph in zip(
        _colours(curves).items(), differing_settings(setups), graph_names(setups), strict=True
    ):
        facts = [
            graph if n == "graph" else f"{label_of(n)} {caption(n, v)}" for n, v in settings.items()
        ]
        if on_cpu := max(table.loc[table["curve"] == label, "cpu_nodes"], default=0):
            facts.append(f"leaves out {counted(on_cpu, 'node')} on the CPU")
        for column, words in (("sampled", "is sampled"), ("partial", "is counted in part")):
            if column in table and table.loc[table["curve"] == label, column].any():
                facts.append(f"traffic {words}")
        if label in curves.left_out:
            facts.append(f"not swept: {curves.left_out[label]}")
        keys.append({"colour": colour, "text": f"{label}: {', '.join(facts)}" if facts else label})
    return keys


def _round_step(least: float) -> float:
    """The first of 1, 2, 5, 10, 20 and so on, at any scale, that reaches `least`."""
    decade = 10 ** math.floor(math.log10(least))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - low) / ((high - low) or 1), 1)


def _chart(
    title: str, unit: str, name: str, points: pd.DataFrame, colours: Mapping[str, str]
) -> str:
    low, high, most = points["value"].min(), points["value"].max(), points["amount"].max() or 1
    rise = _round_step(most / 4)
    levels = [rise * n for n in range(math.ceil(most / rise) + 1)]
    run = 2 ** max(math.ceil(math.log2(max(high - low, 1) / 8)), 0)  # as alignments are
    x, y = _scale(low, high, _LEFT, _RIGHT), _scale(0, levels[-1], _BOTTOM, _TOP)

    def path(values: pd.Series, amounts: pd.Series) -> str:
        pairs = zip(values, amounts.clip(0, levels[-1]), strict=True)
        return " ".join(f"{x(value)},{y(amount)}" for value, amount in pairs)

    heading = escape(f"{title} ({unit}) against {name}", 64)
    parts = [f'<text y="11" font-size="11" font-weight="600">{heading}</text>']
    grid = f'stroke="{INK}" stroke-opacity=".25"'
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" {grid}/>')
        place = f'x="{_LEFT - 5}" y="{y(level) + 3}" text-anchor="end"'
        parts.append(f"<text {place}>{show_number(level)}</text>")
    for tick in range(math.ceil(low / run) * run, high + 1, run):
        parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM + 3}" {grid}/>')
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 14}" text-anchor="middle">{tick}</text>')
    for label, curve in points.groupby("curve", sort=False):
        top, bottom = (curve["amount"] + side * curve["spread"] / 2 for side in (1, -1))
        band = f"{path(curve['value'], top)} {path(curve['value'][::-1], bottom[::-1])}"
        parts.append(f'<g class="curve" fill="{colours[label]}" stroke="{colours[label]}">')
        parts.append(f'<polygon points="{band}" stroke="none" opacity=".18"/>')
        line = path(curve["value"], curve["amount"])
        parts.append(f'<polyline points="{line}" fill="none" stroke-width="1.3"/>')
        for value, amount in zip(curve["value"], curve["amount"], strict=True):
            tip = escape(f"{label}, {name} = {value}: {show_number(amount)} {unit}")
            dot = f'cx="{x(value)}" cy="{y(amount)}" r="1.5" stroke="transparent" stroke-width="5"'
            parts.append(f"<circle {dot}><title>{tip}</title></circle>")
        parts.append("</g>")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="system-ui,sans-serif" font-size="10" '
        f'fill="{INK}">{"".join(parts)}</svg>'
    )
