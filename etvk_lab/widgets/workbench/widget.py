"""The widget. Python owns the graph: the page shows these traits, and sends requests."""

from __future__ import annotations

import os
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import traitlets
from IPython.core.getipython import get_ipython

from ...base import dtypes
from ...base.errors import LabError
from ...base.sizes import Dim
from ...display.boxes import can_collapse
from ...display.drawing import draw
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...models.presets import PRESETS
from ...ops.registry import REGISTRY
from ..assets import script, styles
from ..base import LabWidget
from . import results
from .charts import charts
from .experiment import Experiment
from .fills import FILLS
from .inspector import inspected
from .marks import COLOURINGS, Marker, fused_groups
from .palette import catalogue
from .picture import picture
from .ranges import size_ranges
from .requests import SHADER_FOLDER, Requests, ViewState
from .setups import Setup, effective_options

_STATIC = Path(__file__).with_name("static")
_MODULES = (
    "dom keyboard fields dialogs device toolbar controls viewport canvas results inspector palette "
    "compare curve main"
)
_TOGGLES = ("storage", "weight_storage", "packing", "precision", "attention", "align", "shaders")
_PICTURE_PATIENCE_SECONDS = 5
_PROGRESS_PERIOD_SECONDS = 0.1


def _explained(error: BaseException) -> str:
    """What is not a `LabError` is a fault in the lab or a custom op, so its place is given too."""
    if isinstance(error, LabError):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-2)).strip()


def _catalogue() -> dict[str, Any]:
    return {
        "ops": catalogue(),
        "presets": list(PRESETS),
        "dtypes": sorted(map(dtypes.name, dtypes.ALL)),
        "fills": list(FILLS),
        "colourings": list(COLOURINGS),
    }


class Workbench(Experiment, LabWidget):
    """Edit a graph, toggle how it is compiled, and see its latency, memory and error.

    `settings` are options of `compile`, dims and scalars: `Workbench(g, storage="texture", S=5)`.
    """

    _esm = script(*(_STATIC / f"{module}.js" for module in _MODULES.split()))
    _css = styles(_STATIC / "frame.css", _STATIC / "canvas.css", _STATIC / "panels.css")

    _catalogue = traitlets.Dict().tag(sync=True)
    _controls = traitlets.Dict().tag(sync=True)
    _values: Any = traitlets.List().tag(sync=True)
    _canvas = traitlets.Dict().tag(sync=True)
    _results = traitlets.Dict().tag(sync=True)
    _inspector = traitlets.Dict().tag(sync=True)
    _comparison = traitlets.Dict().tag(sync=True)
    _charts = traitlets.Dict().tag(sync=True)
    _status = traitlets.Dict().tag(sync=True)

    def __init__(self, graph: Graph | None = None, /, **settings: Any) -> None:
        LabWidget.__init__(self)
        self._view = ViewState()
        self._progress_sent = 0.0
        self._shown: dict[str, tuple[Any, ...]] = {}
        self._requests = Requests(self, self._view)
        Experiment.__init__(self, graph, **settings)
        self.on_msg(self._on_request)
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._after_cell)

    def close(self) -> None:
        """Free the device memory, and remove the widget from the page."""
        shell = get_ipython()
        if shell and self._after_cell in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("post_run_cell", self._after_cell)
        self.cancel()
        self.release()
        self.wait()
        LabWidget.close(self)

    def __del__(self) -> None:
        """An open widget is never collected, and a closed one has nothing left to free."""

    def _after_cell(self, _: object) -> None:
        """A cell may have defined an op or changed a shader."""
        with self._lock:
            self._refresh(may_run=not self._is_released)  # one that left the page stays idle
            self._changed()

    def _names_in_use(self) -> list[str]:
        variables = shell.user_ns if (shell := get_ipython()) else {}
        return [name for name, item in variables.items() if not isinstance(item, Value | Dim)]

    # Requests

    def _on_request(self, _: object, message: dict[str, Any], buffers: object) -> None:
        def reply(outcome: Future[Any]) -> None:
            error = outcome.exception()
            answer = {"error": _explained(error)} if error else {"result": outcome.result()}
            self.send({"id": message.get("id"), **answer})

        outcome: Future[Any] = Future()
        try:
            handler = self._requests._handler(message["request"])
            with self._lock:
                self._refresh(may_run=message["request"] != "release")
                result = handler(**message.get("details", {}))
                self._changed()
            if isinstance(result, Future):
                outcome = result
            else:
                outcome.set_result(result)
        except Exception as error:  # a comm handler's errors would reach only the log
            outcome.set_exception(error)
        outcome.add_done_callback(reply)

    # What the page shows

    def _adopted(self, graph: Graph, source: str = "") -> Setup:
        adopted = super()._adopted(graph, source)
        self._view.selected, self._view.opened = None, set()
        return adopted

    def _changed(self) -> None:
        setup, run = self._setup, self._run
        graph = setup.graph, setup.fingerprint
        current = run if self._is_current else None
        view = (
            self._view.colouring,
            self._view.collapsed,
            frozenset(self._view.opened),
            self._graphs_adopted,
        )
        parts = {
            "_catalogue": (
                tuple(REGISTRY.values()),
                _catalogue,
            ),
            "_values": ((graph,), self._listed_values),
            "_canvas": ((graph, run, *view), self._drawn),
            "_results": ((run,), lambda: results.summary(run, self._previous) if run else {}),
            "_inspector": (
                (graph, self._view.selected, current),
                lambda: inspected(setup.graph, self._view.selected, current),
            ),
            "_comparison": ((current, *self.pins), lambda: results.comparison(self.pins, current)),
            "_charts": ((self._curves, setup, *self.pins), self._charted),
        }
        with self.hold_sync():
            for trait, (sources, make) in parts.items():
                if self._shown.get(trait) != sources:
                    self._shown[trait] = sources
                    try:
                        setattr(self, trait, make())
                    except Exception as error:  # on the worker's thread, nobody else would see it
                        self._failure = error
            self._controls = self._control_values()
            self._send_status()
        pictured = (self._shown["_canvas"], self._curves, current)
        if not self._progress and self._shown.get("still") != pictured:
            self._shown["still"] = pictured
            self._refresh_still()

    def _progressed(self) -> None:
        if time.monotonic() > self._progress_sent + _PROGRESS_PERIOD_SECONDS or (
            self._progress and self._progress[0] != self._status.get("label")
        ):
            self._send_status()

    def _send_status(self) -> None:
        label, done = self._progress or ("", 0)
        self._progress_sent = time.monotonic()
        self._status = {
            "label": label,
            "done": done,
            "error": _explained(self._failure) if self._failure else "",
            "current": self._is_current,
            "runnable": self._is_runnable,
            "automatic": self.automatic,
            "can_undo": bool(self._past),
            "can_redo": bool(self._future),
        }

    def _listed_values(self) -> list[dict[str, Any]]:
        values = self.graph.values.values()
        return [{"name": v.name, "type": v.type, "tensor": v.is_tensor} for v in values]

    def _drawn(self) -> dict[str, Any]:
        run = self._run
        marker = Marker(run, self._view.colouring) if run else None
        groups = fused_groups(run) if run else ()
        svg = draw(
            self.graph,
            collapse=self._view.collapsed,
            opened=self._view.opened,
            groups=groups,
            mark=marker,
        )
        return {
            "svg": svg,
            "empty": not self.graph.values,
            "identity": self._graphs_adopted,
            "source": self._setup.source,
            "colouring": self._view.colouring,
            "legend": marker.legend if marker else [],
            "collapsed": self._view.collapsed,
            "collapsible": can_collapse(self.graph),
        }

    def _charted(self) -> dict[str, Any]:
        if self._curves is None:
            return {}
        return charts(self._curves) | {"current": self._curves.are_of(self.pins, self._setup)}

    def _control_values(self) -> dict[str, Any]:
        graph, options = self.graph, effective_options(self.graph)
        sliders = [
            {
                "name": name,
                "value": self.sizes[name],
                "min": min(allowed[0], self.sizes[name]),
                "max": max(allowed[-1], self.sizes[name]),
                "pad": options["pad"].get(name, 1) if name in graph.dims else None,
            }
            for name, allowed in size_ranges(graph, self.sizes).items()
        ]
        return {
            **{name: options[name] for name in _TOGGLES},
            "fuse": options["fuse"] if isinstance(options["fuse"], bool) else "chosen rules",
            "exported": bool(graph.exported),
            "edited": options["shaders"] or (SHADER_FOLDER if os.path.isdir(SHADER_FOLDER) else ""),
            "sliders": sliders,
        }

    def _settle(self) -> None:
        self.wait(_PICTURE_PATIENCE_SECONDS)

    def _still_html(self) -> str:
        with self._lock:
            plain = (item for item in self.options.items() if isinstance(item[1], str | int))
            settings = ", ".join(f"{name}={value}" for name, value in (*plain, *self.sizes.items()))
            shown = self._results if self._is_current else {}
            return picture(self._canvas.get("svg", ""), settings, shown, self._charts)

    def __repr__(self) -> str:
        return f"<Workbench of {len(self.graph.nodes)} nodes>"
