"""The Workbench as plain HTML, for readers without a kernel."""

from __future__ import annotations

from typing import Any

from ...display.cards import card_html
from ...display.style import BLUE, GREEN, RED, escape, image_html


def _section(title: str, note: str, html: str) -> str:
    heading = f'<b>{escape(title)}</b><div style="opacity:.7">{escape(note)}</div>'
    return f'<div style="margin-bottom:10px;font-size:12px">{heading}{html}</div>'


def picture(drawing: str, settings: str, results: dict[str, Any], curves: dict[str, Any]) -> str:
    """The graph, and beside it the figures and bars of `results.summary`, and any `charts`."""
    graph = image_html(drawing.encode(), "svg+xml", "The Workbench's graph")
    if not results:
        return graph
    time, peak, verdict = results["time"], results["peak"], results["verdict"]
    outcome, colour = "", BLUE  # a run from an ETDump has no verdict
    if verdict:
        verb, colour = ("Matches", GREEN) if verdict["ok"] else ("Differs from", RED)
        outcome = f"{verb} {verdict['against']}: {verdict['note']}"
    title = f"{time['value']} on the GPU"
    body = [_section(results["latency_title"], results["latency_note"], results["latency"])]
    if "memory" in results:
        title += f", {peak['value']} at peak"
        body.append(_section("Memory per tensor", results["memory_note"], results["memory"]))
    if curves.get("current"):
        keys = (
            f'<div><span style="color:{key["colour"]}">■</span> {escape(key["text"])}</div>'
            for key in curves["legend"]
        )
        charts = (image_html(svg.encode(), "svg+xml", "A curve") for svg in curves["charts"])
        body.insert(0, _section("Curves", "", "".join((*keys, *charts))))
    panel = card_html(
        title,
        " · ".join(filter(None, (outcome, results["cpu_note"], settings, results["device"]))),
        "".join(body),
        colour,
    )
    column = "display:inline-block;vertical-align:top;max-height:760px;overflow:auto;width:"
    return (
        f'<div><div style="{column}40%">{graph}</div><div style="{column}59%">{panel}</div></div>'
    )
