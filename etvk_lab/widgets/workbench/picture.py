"""The Workbench as plain HTML, for readers without a kernel."""

from __future__ import annotations

from typing import Any

from ...display.cards import card_html
from ...display.style import GREEN, RED, escape, image_html


def picture(drawing: str, settings: str, results: dict[str, Any]) -> str:
    """The graph, and beside it the figures and bars of `results.summary`."""
    graph = image_html(drawing.encode(), "svg+xml", "The Workbench's graph")
    if not results:
        return graph
    time, peak, verdict = results["time"], results["peak"], results["verdict"]
    outcome = f"{verdict['value']} {'' if verdict['ok'] else 'from '}PyTorch: {verdict['note']}"
    plots = {
        f"{results['latency_title']}: {results['latency_note']}": results["latency"],
        "Tensors, with their padding fainter": results["memory"],
    }
    panel = card_html(
        f"{time['value']} on the GPU, {peak['value']} at peak",
        " · ".join(filter(None, (outcome, results["cpu_note"], settings, results["device"]))),
        "".join(f"<b>{escape(title)}</b>{bars}" for title, bars in plots.items()),
        GREEN if verdict["ok"] else RED,
    )
    column = "display:inline-block;vertical-align:top;max-height:760px;overflow:auto;width:"
    return (
        f'<div><div style="{column}40%">{graph}</div><div style="{column}59%">{panel}</div></div>'
    )
