"""A graph that is measured again, in the background, whenever it or its options change."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import pandas as pd

from ...base.errors import LabError, suggest
from ...base.files import Location, user_path
from ...base.options import OPTION_NAMES
from ...etvk.pte.to_pte import warn_of
from ...graph.graph import Graph
from ...graph.serialize.python_source import to_python
from ...importers.load import load
from ...measure.check import Check
from ...measure.profile import Profile
from . import edits
from .curves import Curves, measure_curves, swept_values
from .native_runs import NativeRun, measure_natively, read_dump, save_pte
from .programs import ProgramCache
from .ranges import adjustable, checked_sizes, settled_sizes
from .runs import Run, comparison, measure_run
from .setups import Setup, fingerprint
from .worker import Cancelled, Step, Worker

_MAX_UNDONE = 100


class Experiment(Worker):
    """The Workbench's graph, undo history and runs."""

    def __init__(self, graph: Graph | None = None, /, **settings: Any) -> None:
        Worker.__init__(self)
        self.pins: list[Run] = []
        self.automatic = True
        """Whether a change starts a run."""
        self._setup = Setup(Graph(), {}, source="", fingerprint={})
        self._past: deque[Setup] = deque(maxlen=_MAX_UNDONE)
        self._future: list[Setup] = []
        self._run: Run | None = None
        self._previous: Run | None = None
        self._curves: Curves | None = None
        self._failure: Exception | None = None
        self._programs = ProgramCache()
        self._is_released = False
        self._graphs_adopted = 0
        with self._lock:
            self._setup = self._adopted(Graph() if graph is None else graph)
            self.set(**settings)
            self._past.clear()

    # The graph, its options and its sizes

    @property
    def graph(self) -> Graph:
        """It carries the options, so `lab.compile(graph)` gives what is measured here."""
        return self._setup.graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._adopt(graph)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.graph.options)

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each dim and scalar."""
        return dict(self._setup.sizes)

    def set(self, /, **settings: Any) -> None:
        """Change options of `compile`, dims and scalars, as in `set(storage="texture", S=5)`."""
        with self._lock:
            known = adjustable(self.graph)
            if unexpected := settings.keys() - {*OPTION_NAMES, *known}:
                name = next(iter(unexpected))
                advice = suggest(name, [*OPTION_NAMES, *known])
                raise LabError(f"{name!r} is not an option, a dim or a scalar.{advice}")
            options = {name: settings[name] for name in settings if name not in known}
            self._set(options, {name: settings[name] for name in settings if name in known})

    def _set(self, options: dict[str, Any], numbers: dict[str, Any]) -> None:
        graph, sizes = self.graph, checked_sizes(self.graph, self.sizes, numbers)
        if graph.options | options != graph.options:
            graph = edits.with_options(graph, graph.options | options)
        self._commit(replace(self._setup, graph=graph, sizes=sizes))

    def _adopted(self, graph: Graph, source: str = "") -> Setup:
        if not isinstance(graph, Graph):
            raise LabError(
                f"Expected a lab.Graph; got {type(graph).__name__}. "
                "lab.trace makes one from a module, and lab.load from a file."
            )
        # Staged attention has real score tensors, so that their alignment shows.
        device = {name: value for name, value in self.options.items() if name == "device"}
        own = edits.with_options(graph, {"attention": "staged", **device, **graph.options})
        sizes = settled_sizes(own, graph.saved_sizes, {})
        self._graphs_adopted += 1
        return Setup(own, sizes, source=source or f"Graph {self._graphs_adopted}", fingerprint={})

    def _adopt(self, graph: Graph, source: str = "") -> None:
        with self._lock:
            self._commit(self._adopted(graph, source))

    def _edit(self, graph: Graph) -> None:
        self._commit(replace(self._setup, graph=graph))

    def _commit(self, setup: Setup) -> None:
        if setup.graph is not self.graph or setup.sizes != self.sizes:
            self._past.append(self._setup)
            self._future.clear()
        self._show(setup)

    def _show(self, setup: Setup, may_run: bool = True) -> None:
        graph = setup.graph
        with contextlib.suppress(LabError):  # the run then fails with the reason
            graph = edits.with_current_ops(graph)
        sizes = settled_sizes(graph, setup.sizes, {})
        self._setup = Setup(graph, sizes, source=setup.source, fingerprint=fingerprint(graph))
        self._failure = None
        if pinned := [pin for pin in self.pins if pin.is_same(self._setup) and not pin.is_native]:
            self._run, self._previous = pinned[-1], None
        if (self._run and self._run.graph.nodes != graph.nodes) or not self._is_runnable:
            self._run = self._previous = None  # its figures belong on other nodes
        if not self._is_runnable:
            self.release()
        if isinstance(setup, NativeRun):  # a run of the lab's would take its place
            self._run, self._previous, may_run = setup, None, False
        if self.automatic and self._is_runnable and may_run:
            self._start()
        else:
            self.cancel()

    def _refresh(self, may_run: bool = True) -> None:
        """Notice what has changed under the graph: a shader, a tuning, a weight or a file."""
        with self._lock:
            if fingerprint(self.graph) != self._setup.fingerprint:
                self._show(self._setup, may_run)

    def undo(self) -> None:
        """Take back the last edit, or change of options or sizes."""
        with self._lock:
            if self._past:
                self._future.append(self._setup)
                self._show(self._past.pop())

    def redo(self) -> None:
        with self._lock:
            if self._future:
                self._past.append(self._setup)
                self._show(self._future.pop())

    # Files

    def load(self, path: str | os.PathLike[str], data: Any = None) -> None:
        """Open what `lab.load` opens. `undo` brings back the graph that was here."""
        self._adopt(load(path, data), user_path(path).name)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the graph, its options and its sizes to an `.etvk` file, or export a `.pte`."""
        file = user_path(path)
        if file.suffix not in (".etvk", ".pte"):
            raise LabError(f"A saved graph's name ends in .etvk or .pte; got {file.name!r}.")
        if os.path.lexists(file) and not overwrite:
            raise LabError(f"{path} exists. Choose another name, or pass overwrite=True.")
        if file.suffix == ".pte":
            warn_of(save_pte(self.graph, file), stacklevel=2)
            return
        twin = edits.with_options(self.graph, self.options)
        twin.saved_sizes = self.sizes
        twin.save(file)

    def to_python(self) -> str:
        """Code that rebuilds the graph and compiles it with the options."""
        return to_python(self.graph, taken=self._names_in_use())

    def _names_in_use(self) -> list[str]:
        """For a view: the user's variables, which generated code must leave alone."""
        return []

    # Runs

    @property
    def _is_runnable(self) -> bool:
        return bool(self.graph.outputs or any(node.mutated for node in self.graph.nodes))

    @property
    def _is_current(self) -> bool:
        return bool(self._run and self._run.is_same(self._setup))

    def start(self) -> None:
        """Begin a run, in place of any that is under way."""
        with self._lock:
            self._refresh(may_run=False)
            if self._is_current:  # what the user has changed, if anything, cannot be seen from here
                self.release()
            self._start()

    def _start(self) -> None:
        def work(step: Step) -> None:
            run, failure = None, None
            try:
                run = measure_run(self._programs.get_as_new(setup), setup, step)
            except Exception as error:  # whatever it is, the user must get to see it
                failure = error
            with self._lock:
                step("Drawing", 1)
                self._previous, self._run, self._failure = self._run, run, failure

        setup, self._failure, self._is_released = self._setup, None, False
        self._epoch += 1
        self._submit("Compiling", work)

    def release(self) -> None:
        """Free the device memory. The next run compiles again."""
        with self._lock:
            self._job, self._is_released = self._thread.submit(self._programs.close), True

    @property
    def run(self) -> Run:
        """The measurements of the graph as it is now. It waits for them, or raises what failed."""
        self._refresh()
        self.wait()
        if not self._is_current and self._failure is None:
            self.start()
            self.wait()
        if self._failure is not None:
            raise self._failure
        if self._run is None or not self._is_current:
            raise Cancelled
        return self._run

    @property
    def profile(self) -> Profile:
        return self.run.profile

    @property
    def check(self) -> Check:
        if (check := self.run.check) is None:
            raise LabError("An ETDump holds no results to check. start() runs the graph here.")
        return check

    def run_native(self, runner: Location | None = None, adb: bool | str | None = None) -> Run:
        """Check and time the graph on ExecuTorch's runtime, as `lab.native` does.

        The lab's own run is pinned, so that the two stand side by side.
        """
        self.wait()
        self._start_native(runner, adb).result()
        return self.run

    def show_etdump(self, path: Location) -> Run:
        """Show the run that an ETDump of this graph holds. `pin` keeps it."""
        self._start_dump(path).result()
        return self.run

    def _start_native(self, runner: Location | None, adb: bool | str | None) -> Future[None]:
        measure = functools.partial(measure_natively, runner=runner, adb=adb)
        return self._start_other("Starting the runner", measure, pins_own=True)

    def _start_dump(self, path: Location) -> Future[None]:
        return self._start_other("Reading the dump", lambda setup, step: read_dump(setup, path))

    def _start_other(
        self, label: str, measure: Callable[..., Run], pins_own: bool = False
    ) -> Future[None]:
        def work(step: Step) -> None:
            run = measure(setup, step=step)
            with self._lock:
                step("Drawing", 1)
                own = self._run if self._is_current else None
                if pins_own and own and not own.is_native and own not in self.pins:
                    self.pins.append(own)
                self._previous, self._run, self._failure = own, run, None

        with self._lock:
            self._refresh()
            setup = self._setup
            return self._submit(label, work)

    def _read(self, setup: Setup, name: str) -> tuple[Any, list[str]]:
        """A value's elements for a run's inputs, and any warnings about where they came from."""
        if setup.graph[name].kind == "constant":
            return setup.graph[name].data, []
        program = self._programs.get_as_new(setup)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as log:
            elements = program.read(name, *program.example_inputs(**setup.sizes))
        return elements, [str(warning.message) for warning in log]

    def pin(self) -> Run:
        """Keep the current run, to compare others with."""
        run = self.run
        with self._lock:
            if run not in self.pins:
                self.pins.append(run)
            self._changed()
        return run

    def compare(self) -> pd.DataFrame:
        """A row for each pinned run: the settings that differ, and its time against the first's."""
        return comparison(self.pins)

    def sweep(self, name: str, up_to: int | None = None) -> pd.DataFrame:
        """Time and memory against a dim or scalar, for each pin and the current settings."""
        self._start_sweep(name, up_to).result()
        assert self._curves
        return self._curves.table

    def _start_sweep(self, name: str, up_to: int | None) -> Future[None]:
        def work(step: Step) -> None:
            try:
                curves = measure_curves(self._programs, pins, setup, name, values, step)
            finally:
                self._programs.close()  # it has grown to serve every size
            with self._lock:
                self._curves = curves

        with self._lock:
            self._refresh()
            pins, setup = tuple(self.pins), self._setup
            values = swept_values(setup, name, up_to)
            return self._submit("Sweeping", work)
