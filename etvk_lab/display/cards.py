"""Reports as HTML. It sets no text colour or background, so it follows the page's theme."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

from ..base.text import counted, shortened, show_bytes, show_microseconds
from ..measure.check import Check
from ..measure.memory import MemoryReport
from ..measure.profile import Profile
from .bars import bars_html, latency_bars, latency_note
from .style import BLUE, GREEN, ORANGE, RED, image_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROWS = 16


def _cell(content: object, tag: str, right: bool) -> str:
    text, short = str(content), shortened(content, 44 if " " not in str(content) else 200)
    shown = (
        escape(text) if short == text else f'<span title="{escape(text)}">{escape(short)}</span>'
    )
    return f'<{tag} style="text-align:{"right" if right else "left"}">{shown}</{tag}>'


def table_html(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[int] = ()
) -> str:
    """The first rows, as text. `numbers` are the columns to align on the right."""
    head = "".join(_cell(text, "th", i in numbers) for i, text in enumerate(headings))
    lines = ["".join(_cell(c, "td", i in numbers) for i, c in enumerate(row)) for row in rows]
    if len(lines) > _MAX_ROWS:
        more = f"and {len(lines) - _MAX_ROWS:,} more"
        lines[_MAX_ROWS:] = [f'<td colspan="{len(headings)}" style="text-align:left">{more}</td>']
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return (
        '<table style="margin-left:0;table-layout:auto">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def card_html(title: str, detail: str, body: str = "", colour: str = BLUE) -> str:
    """A heading, a line of detail and a `body`, which alone is HTML."""
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # a name may hold dollar signs
        f'<div style="border-left:3px solid {colour};padding:2px 10px;margin:4px 0 8px">'
        f"<b>{escape(title)}</b><br>{escape(detail)}</div>{body}</div>"
    )


def profile_summary(profile: Profile) -> str:
    gpu, spread, wall = (
        show_microseconds(1000 * time)
        for time in (profile.gpu_ms, profile.gpu_spread_ms, profile.wall_ms)
    )
    return f"{gpu} on the GPU (spread {spread}), {wall} a call"


def profile_html(profile: Profile) -> str:
    detail = counted(profile.dispatch_count, "dispatch")
    if profile.sizes:
        detail += " at " + ", ".join(f"{name} = {size}" for name, size in profile.sizes.items())
    bars = bars_html(latency_bars(profile, _MAX_ROWS))
    bars += f'<div style="opacity:.7">{latency_note(profile)}</div>'
    return card_html(profile_summary(profile), f"{detail} on {profile.device}", bars)


def check_html(check: Check) -> str:
    table = check.table
    if check.ok:
        worst = table["own_error"].max()
        detail = f"The largest relative error is {worst:.1e}, on" if pd.notna(worst) else "On"
        checked = counted(len(table) - check.left_out, "node")
        title = f"Matches {check.compared_with}: {checked} checked"
        if check.first_non_finite:
            title += f". In both, NaN or infinity first appears at {check.first_non_finite}"
        colour = ORANGE if check.first_non_finite or check.not_compared else GREEN
        detail = ". ".join(filter(None, (f"{detail} {check.device}", check.not_compared)))
        return card_html(title, detail, colour=colour)
    if check.first_bad is None:
        return card_html("Not compared", f"{check!r}.", colour=ORANGE)
    bad = table[~table["ok"].astype(bool)]
    rows = (
        (row.node, row.op, f"{row.own_error:.1e}", f"{row.total_error:.1e}", row.note)
        for row in bad.itertuples()
    )
    return card_html(
        f"Differs from {check.compared_with}, first at {shortened(check.first_bad, 80)}",
        f"{check.problem}. Wrong: {len(bad):,} of {counted(len(table), 'node')}, on {check.device}",
        table_html(("node", "op", "own error", "with inherited", "what is wrong"), rows, (2, 3)),
        RED,
    )


def figure_html(figure: Figure, description: str) -> str:
    from .figures import PIXELS_PER_INCH, WIDTH, to_png  # matplotlib loads with the first figure

    return image_html(to_png(figure), "png", description, round(WIDTH * PIXELS_PER_INCH))


def memory_html(report: MemoryReport) -> str:
    return figure_html(report.plot(), repr(report))


def memory_summary(report: MemoryReport) -> str:
    kinds = ", ".join(f"{kind} {show_bytes(size)}" for kind, size in report.by_kind.items() if size)
    return f"{show_bytes(report.peak_bytes)} ({kinds})"


def pictures_html(pictures: dict[str, str]) -> str:
    """SVG drawings side by side, each under its caption. Tall ones scroll."""
    panels = "".join(
        '<div style="display:inline-block;vertical-align:top;margin-right:24px;max-width:100%">'
        f'<b>{escape(caption)}</b><div style="max-height:900px;overflow:auto">'
        f"{image_html(svg.encode(), 'svg+xml', caption)}</div></div>"
        for caption, svg in pictures.items()
    )
    return f"<div>{panels}</div>"
