"""Horizontal bars: what they show, and how they look in HTML. `figures.py` plots them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..base.text import counted, short_name, show_microseconds, show_number
from ..codegen.dispatch import CONVERSION
from ..measure.profile import Profile
from .style import BLUE, PURPLE, escape


@dataclass(frozen=True)
class Bar:
    label: str
    amount: float
    text: str
    """The amount, with its unit."""
    detail: str = ""
    colour: str = BLUE
    faint: float = 0
    """How much of the amount is drawn fainter, as padding is."""
    spread: float = 0
    tooltip: str = ""
    target: str = ""
    """The node or value that a click on the bar selects."""
    dispatch: int | None = None
    """The one whose shader a click on the detail shows."""


def layer_pattern(names: pd.Series) -> pd.Series:
    """Names without their numbers, so that those which repeat from layer to layer are equal."""
    stems = names.str.replace(r"_\d+(?=$|[+. ])", "", regex=True)
    return stems.str.replace(r"(?<![A-Za-z\d])\d+(?!\d* fused)", "*", regex=True)


def summed(rows: pd.DataFrame, by: list[str], amounts: list[str]) -> pd.DataFrame:
    """A row for each group, the largest first, with a `count` of its members.

    `amounts` are added up, and other columns are those of the group's largest member.
    """
    rows = rows.assign(count=1).sort_values(amounts[0], ascending=False, kind="stable")
    how = dict.fromkeys(rows.columns.difference(by), "first") | dict.fromkeys(
        [*amounts, "count"], "sum"
    )
    groups = rows.groupby(by, sort=False, as_index=False).agg(how)
    return groups.sort_values(amounts[0], ascending=False, kind="stable", ignore_index=True)


def latency_bars(
    profile: Profile,
    limit: int,
    name: Callable[[str], tuple[str, str]] = lambda node: (node, node),
    longest: int = 40,
) -> list[Bar]:
    """A bar for each dispatch, in order. `name` gives a compiled node's label and target.

    If there are over `limit`, those that repeat by layer share a bar, the slowest come first, and
    the last bar is all the rest.
    """
    rows = profile.by_shader().assign(count=1, dispatch=range(len(profile.table)))
    named = [name(node) for node in rows["node"]]
    rows["label"], rows["target"] = [label for label, _ in named], [target for _, target in named]
    if len(rows) > limit:
        rows["pattern"] = layer_pattern(rows["label"])
        rows = summed(rows, ["pattern", "kernel"], ["us", "bytes", "flops"])
        rows["label"] = rows["label"].where(rows["count"] == 1, rows["pattern"])
    shown = rows if len(rows) <= limit else rows[: limit - 1]
    bars = [
        Bar(
            _times(short_name(row["label"], longest), row["count"]),
            row["us"],
            show_microseconds(row["us"]),
            row["shader"],
            PURPLE if row["shader"] == CONVERSION else BLUE,
            tooltip="\n".join(
                filter(None, (_member(row), row["kernel"], _rates(row), row["note"]))
            ),
            target=row["target"],
            dispatch=row["dispatch"],
        )
        for row in shown.to_dict("records")
    ]
    if len(rest := rows[len(shown) :]):
        time = rest["us"].sum()
        bars.append(Bar(_times("all others", rest["count"].sum()), time, show_microseconds(time)))
    return bars


def latency_note(profile: Profile) -> str:
    """Why the bars do not add up to the GPU time."""
    total, whole = map(show_microseconds, (profile.table["us"].sum(), 1000 * profile.gpu_ms))
    if profile.table.empty:
        return "No dispatch ran on the GPU."
    count = counted(len(profile.table), "dispatch")
    return f"{count}, timed alone: {total} in all. Run together: {whole}."


def _times(label: str, count: int) -> str:
    return f"{label} ×{count}" if count > 1 else label


def _member(row: dict[str, Any]) -> str:
    return f"The slowest of these is {row['node']}" if row["count"] > 1 else row["node"]


def _rates(row: dict[str, float]) -> str:
    amounts = {"GB/s": row["bytes"], "GFLOP/s": row["flops"]} if row["us"] else {}
    return ", ".join(
        f"{show_number(n / row['us'] / 1000)} {unit}" for unit, n in amounts.items() if n
    )


def _endings(label: str) -> list[str]:
    """From its last word that has a letter, to the whole of a dotted name."""
    starts = [0, *(found.end() for found in re.finditer(r"\.(?=.*[^\W\d])|: ", label))]
    return [label[start:] for start in reversed(starts)]


def _label_html(label: str, counts: Counter[str]) -> str:
    """Where it does not fit, only what comes before the end that tells it apart is cut."""
    tail = next((ending for ending in _endings(label) if counts[ending] == 1), label)
    head = escape(label.removesuffix(tail))
    return (
        '<span style="display:flex;white-space:pre">'
        f'<span style="overflow:hidden;text-overflow:ellipsis">{head}</span>'
        '<span style="flex:none;max-width:100%;white-space:pre-wrap;overflow-wrap:anywhere">'
        f"{escape(tail)}</span></span>"
    )


def bars_html(bars: Sequence[Bar]) -> str:
    """A table that needs no stylesheet, so that it also shows in an untrusted notebook."""
    longest = max((bar.amount for bar in bars), default=0) or 1
    counts = Counter(end for label in {bar.label for bar in bars} for end in _endings(label))
    cell = "padding:0 3px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis;text-align:"

    def part(amount: float, colour: str, opacity: float) -> str:
        width = f"width:{100 * amount / longest:.2f}%"
        shape = f"display:inline-block;vertical-align:middle;height:11px;{width}"
        return f'<span style="{shape};background-color:{colour};opacity:{opacity}"></span>'

    rows = "".join(
        f'<tr title="{"&#10;".join(map(escape, bar.tooltip.splitlines()))}" '
        f'data-target="{escape(bar.target)}" '
        f'data-dispatch="{"" if bar.dispatch is None else bar.dispatch}">'
        f'<td style="{cell}left;width:32%">{_label_html(bar.label, counts)}</td>'
        f'<td style="{cell}left;width:23%;opacity:.7">{escape(bar.detail)}</td>'
        f'<td style="{cell}left;text-overflow:clip">'
        f"{part(bar.amount - bar.faint, bar.colour, 1)}{part(bar.faint, bar.colour, 0.35)}</td>"
        f'<td style="{cell}right;width:5.3em">{escape(bar.text)}</td></tr>'
        for bar in bars
    )
    style = "table-layout:fixed;width:100%;max-width:760px;margin:0;border-collapse:collapse"
    return f'<table style="{style}"><tbody>{rows}</tbody></table>'
