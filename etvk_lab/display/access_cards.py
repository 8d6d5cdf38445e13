"""Shaders' source as HTML, with each line's memory accesses beside it."""

from __future__ import annotations

import math
from html import escape

from ..base.text import show_bytes
from ..measure.accesses import Accesses
from .cards import card_html
from .style import BLUE, ORANGE

_MAX_DISPATCHES = 12
_CODE = "white-space:pre;font-family:monospace"
_CELL = "padding:0 8px;text-align:left;vertical-align:top"


def listing_html(report: Accesses, dispatch: int) -> str:
    """One dispatch's source. Of the files that it includes, only those that access memory."""
    lines = report.annotated(dispatch)
    files = {line.file for line, figures in lines if figures} | {line.file for line, _ in lines[:1]}
    rows, file = [], ""
    for line, figures in (each for each in lines if each[0].file in files):
        if file != (file := line.file):
            rows.append(f'<tr><th colspan="3" style="{_CELL}">{escape(file)}</th></tr>')
        colour = f"{BLUE}22" if figures else "none"
        rows.append(
            f'<tr style="background:{colour}">'
            f'<td style="{_CELL};white-space:nowrap">{"<br>".join(map(escape, figures))}</td>'
            f'<td style="{_CELL};opacity:.6">{line.number}</td>'
            f'<td style="{_CELL};{_CODE}">{escape(line.text)}</td></tr>'
        )
    table = f'<table style="margin-left:0;table-layout:auto">{"".join(rows)}</table>'
    return f'<div style="overflow:auto;max-height:600px">{table}</div>'


def accesses_html(report: Accesses) -> str:
    shown = report.costliest(_MAX_DISPATCHES)
    body = "".join(f"<div>{escape(note)}</div>" for note in report.notes)
    for row in report.dispatches.loc[shown].itertuples():
        moved = f"{'~' * row.sampled}{show_bytes(row.bytes_moved)}, {row.idle:.0%} idle"
        figures = "not counted in full" if math.isnan(row.idle) else moved
        title = f"{row.Index}. {row.node} ({row.kernel}): {figures}"
        opened = " open" * (report.costliest(1) == [row.Index])
        listing = listing_html(report, row.Index)
        body += f"<details{opened}><summary>{escape(title)}</summary>{listing}</details>"
    if rest := len(report.dispatches) - len(shown):
        body += f"<div>The other {rest:,} move less: see table.</div>"
    return card_html(report.headline, report.detail, body, ORANGE if report.notes else BLUE)
