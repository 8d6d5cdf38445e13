"""The Workbench as plain HTML, for readers without a kernel."""

from __future__ import annotations

from ...base.text import counted, show_bytes
from ...display.cards import card_html
from ...display.style import BLUE, GREEN, ORANGE, RED, escape, image_html
from . import charts, results, traffic
from .state import State

_COLOURS = {"good": GREEN, "warning": ORANGE, "bad": RED, "": BLUE}


def _section(title: str, note: str, html: str) -> str:
    heading = f'<b>{escape(title)}</b><div style="opacity:.7">{escape(note)}</div>'
    return f'<div style="margin-bottom:10px;font-size:12px">{heading}{html}</div>'


def picture(drawing: str, state: State) -> str:
    """The graph, and beside it the current run's figures, bars and curves."""
    graph = image_html(drawing.encode(), "svg+xml", "The Workbench's graph")
    if (run := state.current) is None:
        return graph
    body = [_section(plot["title"], plot["note"], plot["bars"]) for plot in results.plots(run)]
    if state.curves and state.curves.are_of(state.pins, state.setup):
        keys = (
            f'<div><span style="color:{key["colour"]}">■</span> {escape(key["text"])}</div>'
            for key in charts.legend(state.curves)
        )
        curves = charts.drawn(state.curves, state.traffic_leads)
        drawn = (image_html(svg.encode(), "svg+xml", "A curve") for svg in curves)
        body.insert(0, _section("Curves", "", "".join((*keys, *drawn))))
    title = f"{results.show_time(run.profile.gpu_ms)} on the GPU"
    if report := traffic.report_of(state.counts, run):
        moved = f"{traffic.show_traffic(report)} of traffic (no cache model)"
        title = f"{moved}, {title}" if state.traffic_leads else f"{title}, {moved}"
    title += f", {show_bytes(run.peak_bytes)} at peak{' (computed)' * run.memory.computed}"
    verdict = results.verdict(run)
    settings = (*run.chosen_options.items(), *(run.sizes.items() if run.has_sizes else ()))
    facts = (
        verdict["sentence"],
        f"{counted(len(run.on_cpu), 'node')} on the CPU" if run.on_cpu else "",
        ", ".join(f"{name}={value}" for name, value in settings if isinstance(value, str | int)),
        run.profile.device,
    )
    colour = _COLOURS[verdict["tone"]]
    panel = card_html(title, " · ".join(filter(None, facts)), "".join(body), colour)
    column = "display:inline-block;vertical-align:top;max-height:760px;overflow:auto;width:"
    return (
        f'<div><div style="{column}40%">{graph}</div><div style="{column}59%">{panel}</div></div>'
    )
