"""A state as the data that the page shows."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import get_args

from ...base import dtypes
from ...base.errors import LabError
from ...display.boxes import can_collapse
from ...display.drawing import draw
from ...models.presets import PRESETS
from ...ops.registry import REGISTRY
from ..base import Payload
from . import results, traffic
from .charts import charts
from .controls import controls, shader_folder
from .files import examples
from .fills import FILLS
from .inspector import inspected
from .marks import Colouring, Marker, fused_groups
from .palette import catalogue
from .state import State


def parts(state: State) -> dict[str, tuple[tuple[object, ...], Callable[[], object]]]:
    """For each of the widget's traits: all that it depends on, and how to make it."""
    setup, run, current, pins = state.setup, state.run, state.current, [*state.pins.items()]
    view = state.colouring, state.collapsed, state.opened, state.adopted
    counts, leads = state.counts, state.traffic_leads
    is_counted = run in counts
    return {
        "_catalogue": (tuple(REGISTRY.values()), _catalogue),
        "_controls": (
            (setup, run, os.path.isdir(shader_folder(setup.graph))),
            lambda: controls(setup, current),
        ),
        "_values": ((setup.graph,), lambda: _values(state)),
        "_canvas": ((setup.fingerprint, run, is_counted, *view), lambda: _canvas(state)),
        "_results": ((run,), lambda: results.summary(run, state.previous) if run else {}),
        "_traffic": (
            (run, is_counted, leads),
            lambda: traffic.figure(counts, run, state.previous) | {"leads": leads},
        ),
        "_fault": ((state.current_fault, run), lambda: results.fault(state.current_fault, run)),
        "_inspector": (
            (setup.fingerprint, state.selected, current, is_counted),
            lambda: inspected(setup.graph, state.selected, current, counts),
        ),
        "_comparison": ((current, pins, [*counts], leads), lambda: results.comparison(state)),
        "_charts": ((state.curves, setup, pins, leads), lambda: _charts(state)),
    }


def explained(error: BaseException) -> str:
    """What is not a `LabError` is a fault in the lab or a custom op, so its place is given too."""
    if isinstance(error, LabError):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-2)).strip()


def status(state: State, fault: Exception | None) -> Payload:
    label, done = state.progress or ("", 0)
    failure = state.failure or fault
    return {
        "label": label,
        "done": round(done * 20) / 20,  # so that few steps are sent
        "counting": None if state.counting is None else 10 * round(state.counting * 10),
        "error": explained(failure) if failure else "",
        "current": bool(state.current),
        "runnable": state.is_runnable,
        "automatic": state.automatic,
        "can_undo": bool(state.past),
        "can_redo": bool(state.future),
        "epoch": state.epoch,
    }


def _catalogue() -> Payload:
    return {
        "ops": catalogue(),
        "presets": list(PRESETS),
        "dtypes": sorted(map(dtypes.name, dtypes.ALL)),
        "fills": list(FILLS),
        "examples": examples(),
        "colourings": list(get_args(Colouring)),
    }


def _values(state: State) -> list[Payload]:
    values = state.setup.graph.values.values()
    return [{"name": v.name, "type": v.type, "tensor": v.is_tensor} for v in values]


def _canvas(state: State) -> Payload:
    graph, run = state.setup.graph, state.run
    marker = Marker(run, state.colouring, traffic.report_of(state.counts, run)) if run else None
    groups = fused_groups(run) if run else ()
    svg = draw(graph, collapse=state.collapsed, opened=state.opened, groups=groups, mark=marker)
    return {
        "svg": svg,
        "empty": not graph.values,
        "identity": state.adopted,
        "source": state.setup.source,
        "colouring": state.colouring,
        "legend": marker.legend if marker else [],
        "collapsed": state.collapsed,
        "collapsible": can_collapse(graph),
    }


def _charts(state: State) -> Payload:
    if state.curves is None:
        return {}
    is_current = state.curves.are_of(state.pins, state.setup)
    return charts(state.curves, state.traffic_leads) | {"current": is_current}
