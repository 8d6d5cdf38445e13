"""The Workbench as one SVG, for readers without a kernel. It reads on light and dark pages."""

from __future__ import annotations

import re
from typing import Any

from ...display.drawing import FONT, escape
from ...display.style import BLUE, GREEN, INK, ORANGE, PURPLE

_COLOURS = {"conversion": ORANGE, "weights": PURPLE, "caches": GREEN}
_PANEL, _LABELS, _BARS, _LINE = 430, 210, 160, 17
_MOST_DISPATCHES, _MOST_TENSORS = 36, 10


def picture(drawing: str, settings: str, results: dict[str, Any]) -> str:
    """The graph, and beside it the plots of `results.summary`."""
    if not results:
        return drawing
    width, height = map(int, re.findall(r'(?:width|height)="(\d+)"', drawing)[:2])
    parts: list[str] = []
    y = 4

    def line(text: str, style: str = "", gap: int = 0) -> None:
        nonlocal y
        y += _LINE + gap
        parts.append(f'<text y="{y}" {style}>{escape(text, 76)}</text>')

    def plot(title: str, bars: list[dict[str, Any]], most: int) -> None:
        line(title, 'font-weight="700"', gap=14)
        longest = max((bar["amount"] for bar in bars), default=0) or 1
        for bar in bars[:most]:
            line(f"{bar['label'][:24]} · {bar['detail']}"[:40], 'font-size="10.5"')
            length = max(_BARS * bar["amount"] / longest, 1)
            solid = length * (1 - bar.get("padding", 0) / (bar["amount"] or 1))
            colour, end = _COLOURS.get(bar["kind"], BLUE), _LABELS + length + 5
            shape = f'x="{_LABELS}" y="{y - 10}" height="12" fill="{colour}"'
            parts.append(
                f'<rect {shape} width="{length:.1f}" opacity=".35"/>'
                f'<rect {shape} width="{solid:.1f}"/>'
                f'<text x="{end:.1f}" y="{y}" font-size="10.5">{bar["text"]}</text>'
            )
        if len(bars) > most:
            line("…")

    time, peak, verdict = results["time"], results["peak"], results["verdict"]
    line(f"{time['value']} on the GPU, {peak['value']} at peak", 'font-size="15" font-weight="700"')
    line(f"{verdict['value']} {'' if verdict['ok'] else 'from '}PyTorch: {verdict['note']}", gap=2)
    for text in filter(None, (results["cpu_note"], settings, results["device"])):
        line(text)
    plot(
        f"{results['latency_title']}: {results['latency_note']}",
        results["latency"],
        _MOST_DISPATCHES,
    )
    plot("Largest tensors, with their padding fainter", results["memory"], _MOST_TENSORS)
    size = width + _PANEL + 16, max(height, y + 10)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[0]}" height="{size[1]}" '
        f'viewBox="0 0 {size[0]} {size[1]}" font-family="{FONT}">{drawing}'
        f'<g transform="translate({width + 16})" fill="{INK}" font-size="12">'
        f"{''.join(parts)}</g></svg>"
    )
