"""The widget, and its Python interface. The page shows these traits, and sends requests."""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import pandas as pd
import traitlets
from IPython.core.getipython import get_ipython

from ...base.errors import LabError, suggest
from ...base.files import Location, user_path
from ...base.options import OPTION_NAMES
from ...etvk.pte.to_pte import warn_of
from ...graph.graph import Graph
from ...importers.load import load
from ...measure.accesses import Accesses
from ...measure.check import Check
from ...measure.profile import Profile
from ..assets import script, styles
from ..base import LabWidget
from . import page
from .experiment import Experiment
from .files import save
from .picture import picture
from .ranges import adjustable
from .requests import Requests
from .runs import Run, comparison
from .state import State
from .traffic import Counts
from .worker import Cancelled

_STATIC = Path(__file__).with_name("static")
_MODULES = (
    "keyboard fields dialogs device toolbar controls viewport canvas results inspector palette "
    "compare curve main"
)
_PICTURE_PATIENCE_SECONDS = 5


class Workbench(LabWidget):
    """Edit a graph, toggle how it is compiled, and see its time, traffic, memory and error.

    `settings` are options of `compile`, dims and scalars: `Workbench(g, storage="texture", S=5)`.
    """

    _esm = script(*(_STATIC / f"{module}.js" for module in _MODULES.split()))
    _css = styles(_STATIC / "frame.css", _STATIC / "canvas.css", _STATIC / "panels.css")

    _catalogue = traitlets.Dict().tag(sync=True)
    _controls = traitlets.Dict().tag(sync=True)
    _values: Any = traitlets.List().tag(sync=True)
    _canvas = traitlets.Dict().tag(sync=True)
    _results = traitlets.Dict().tag(sync=True)
    _traffic = traitlets.Dict().tag(sync=True)
    _fault = traitlets.Dict().tag(sync=True)
    _inspector = traitlets.Dict().tag(sync=True)
    _comparison = traitlets.Dict().tag(sync=True)
    _charts = traitlets.Dict().tag(sync=True)
    _status = traitlets.Dict().tag(sync=True)

    def __init__(self, graph: Graph | None = None, /, **settings: Any) -> None:
        self._shown: dict[str, tuple[object, ...]] = {}
        self._faults: dict[str, Exception] = {}
        self._experiment = Experiment(self._show)
        self._requests = Requests(self._experiment)
        with self._experiment.lock:
            self.graph = Graph() if graph is None else graph
            self.set(**settings)
            self._experiment.update(past=())
            super().__init__()  # last, since a page may draw the traits that it is first sent
        self.on_msg(self._on_request)
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._after_cell)

    def __repr__(self) -> str:
        return f"<Workbench of {len(self.graph.nodes)} nodes>"

    # The graph, its options and its sizes

    @property
    def graph(self) -> Graph:
        """It carries the options, so `lab.compile(graph)` gives what is measured here."""
        return self._experiment.state.setup.graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._experiment.adopt(graph)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.graph.options)

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each dim and scalar."""
        return dict(self._experiment.state.setup.sizes)

    def set(self, /, **settings: Any) -> None:
        """Change options of `compile`, dims and scalars, as in `set(storage="texture", S=5)`."""
        with self._experiment.lock:
            known = adjustable(self.graph)
            if unexpected := settings.keys() - {*OPTION_NAMES, *known}:
                name = next(iter(unexpected))
                advice = suggest(name, [*OPTION_NAMES, *known])
                raise LabError(f"{name!r} is not an option, a dim or a scalar.{advice}")
            options = {name: settings.pop(name) for name in list(settings) if name not in known}
            self._experiment.set(options, settings)

    def undo(self) -> None:
        """Take back the last edit, or change of options or sizes."""
        self._experiment.undo()

    def redo(self) -> None:
        self._experiment.redo()

    def load(self, path: Location, data: Any = None) -> None:
        """Open what `lab.load` opens. `undo` brings back the graph that was here."""
        self._experiment.adopt(load(path, data), user_path(path).name)

    def save(self, path: Location, overwrite: bool = False) -> None:
        """Write the graph, its options and its sizes to an `.etvk` file, or export a `.pte`."""
        warn_of(save(self._experiment.state.setup, path, overwrite), stacklevel=2)

    def to_python(self) -> str:
        """Code that rebuilds the graph and compiles it with the options."""
        return self._requests.to_python()

    # Runs

    @property
    def automatic(self) -> bool:
        """Whether a change starts a run."""
        return self._experiment.state.automatic

    @automatic.setter
    def automatic(self, on: bool) -> None:
        self._experiment.update(automatic=bool(on))

    def start(self) -> None:
        """Begin a run, in place of any that is under way."""
        self._experiment.start()

    def cancel(self) -> None:
        """Drop the work that is under way. It stops when its present step ends."""
        self._experiment.cancel()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all work ended in time, the counting of traffic included."""
        return self._experiment.worker.wait(seconds, spare=True)

    def release(self) -> None:
        """Free the device memory. The next run compiles again."""
        self._experiment.release()

    def close(self) -> None:
        """Free the device memory, and remove the widget from the page."""
        shell = get_ipython()
        if shell and self._after_cell in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("post_run_cell", self._after_cell)
        self.cancel()
        self.release()
        self.wait()
        super().close()

    def __del__(self) -> None:
        """An open widget is never collected, and a closed one has nothing left to free."""

    @property
    def run(self) -> Run:
        """The measurements of the graph as it is now. It waits for them, or raises what failed."""
        self._experiment.refresh()
        for is_last_try in (False, True):
            self._experiment.worker.wait()
            state = self._experiment.state
            if state.failure:
                raise state.failure
            if state.current and state.current.is_complete:
                return state.current
            if not is_last_try:
                self.start()
        raise Cancelled

    @property
    def profile(self) -> Profile:
        return self.run.profile

    @property
    def check(self) -> Check:
        if (check := self.run.check) is None:
            raise LabError("An ETDump holds no results to check. start() runs the graph here.")
        return check

    @property
    def traffic(self) -> Accesses:
        """The current run's `program.accesses`. Unlike `run`, it waits for the count."""
        if (run := self.run).no_traffic:
            raise LabError(f"Traffic is {run.no_traffic}. start() runs the graph here.")
        found = self._counts().get(run, Cancelled())
        if isinstance(found, Exception):
            raise found
        return found

    def _counts(self) -> Counts:
        self._experiment.count()
        self.wait()
        return self._experiment.state.counts

    def run_native(self, runner: Location | None = None, adb: bool | str | None = None) -> Run:
        """Check and time the graph on ExecuTorch's runtime, as `lab.native` does.

        The lab's own run is pinned, so that the two stand side by side.
        """
        self._experiment.run_native(runner, adb).result()
        return self.run

    def workarounds(self) -> pd.DataFrame:
        """After a native run that differs or aborts: the table of `report.workarounds()`."""
        self._experiment.workarounds().result()
        fault = self._experiment.state.fault
        assert fault
        return fault.cures

    def show_etdump(self, path: Location) -> Run:
        """Show the run that an ETDump of this graph holds. `pin` keeps it."""
        self._experiment.show_dump(path).result()
        return self.run

    @property
    def pins(self) -> list[Run]:
        return list(self._experiment.state.pins.values())

    def pin(self, name: str = "") -> Run:
        """Keep the current run, to compare others with."""
        run = self.run
        self._experiment.apply(lambda state: state.pinned(run, name))
        return run

    def compare(self) -> pd.DataFrame:
        """A row for each pinned run: the settings that differ, and its time against the first's."""
        return comparison(self._experiment.state.pins, self._counts())

    def sweep(self, name: str, up_to: int | None = None, traffic: bool = True) -> pd.DataFrame:
        """Time, memory and traffic against a dim or scalar, for each pin and the settings now."""
        self._experiment.sweep(name, up_to, traffic).result()
        curves = self._experiment.state.curves
        assert curves
        return curves.table

    # The page

    def _after_cell(self, _: object) -> None:
        """A cell may have defined an op or changed a shader. One that left the page stays idle."""
        self._experiment.refresh(may_run=not self._experiment.state.is_released)
        self._experiment.update()

    def _on_request(self, _: object, message: dict[str, Any], buffers: object) -> None:
        def reply(outcome: Future[Any]) -> None:
            error = outcome.exception()
            answer = {"error": page.explained(error)} if error else {"result": outcome.result()}
            self.send({"id": message.get("id"), **answer})

        outcome: Future[Any] = Future()
        try:
            name = message["request"]
            with self._experiment.lock, self.hold_sync():
                self._experiment.refresh(may_run=name != "release")
                result = self._requests[name](**message.get("details", {}))
            if isinstance(result, Future):
                outcome = result
            else:
                outcome.set_result(result)
        except Exception as error:  # a comm handler's errors would reach only the log
            outcome.set_exception(error)
        outcome.add_done_callback(reply)

    def _show(self, state: State) -> None:
        with self.hold_sync():
            for trait, (sources, make) in page.parts(state).items():
                if self._shown.get(trait) != sources:
                    self._shown[trait] = sources
                    self._faults.pop(trait, None)
                    try:
                        setattr(self, trait, make())
                    except Exception as error:  # on the worker's thread, nobody else would see it
                        self._faults[trait] = error
            self._status = page.status(state, next(iter(self._faults.values()), None))
        pictured = (self._shown["_canvas"], self._shown["_charts"], state.current)
        if not state.progress and self._shown.get("still") != pictured:
            self._shown["still"] = pictured
            self._refresh_still()

    def _settle(self) -> None:
        self._experiment.worker.wait(_PICTURE_PATIENCE_SECONDS)

    def _still_html(self) -> str:
        with self._experiment.lock:
            return picture(self._canvas.get("svg", ""), self._experiment.state)
