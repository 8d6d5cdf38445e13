"""A graph that is measured again, in the background, whenever it or its options change."""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, TypeVar

import pandas as pd

from ...base.errors import FallbackWarning, LabError, suggest
from ...base.files import user_path
from ...base.options import OPTION_NAMES
from ...graph.graph import Graph
from ...importers.load import load
from ...measure.check import Check
from ...measure.profile import Profile
from ...program import Program, compile
from . import edits
from .ranges import adjustable, settled_sizes
from .runs import Run, Step, comparison, measure_run

Result = TypeVar("Result")
_MAX_UNDONE = 100


class Cancelled(LabError):
    def __init__(self) -> None:
        super().__init__("Cancelled.")


class Experiment:
    """The Workbench's graph, undo history and runs. One worker thread does all device work."""

    def __init__(self, graph: Graph | None = None, /, **settings: Any) -> None:
        self.pins: list[Run] = []
        self.automatic = True
        """Whether a change starts a run."""
        self._graph, self._sizes = Graph(), dict[str, int]()
        self._past: deque[Graph] = deque(maxlen=_MAX_UNDONE)
        self._future: list[Graph] = []
        self._run: Run | None = None
        self._previous: Run | None = None
        self._failure: Exception | None = None
        self._progress: tuple[str, float] | None = None
        self._compiled: tuple[Graph, Program] | None = None
        self._lock = threading.RLock()
        self._worker = futures.ThreadPoolExecutor(1, "etvk_lab")
        self._job: futures.Future[Any] = self._worker.submit(int)
        self._epoch = 0
        """Work that was submitted in an earlier epoch stops at its next step."""
        with self._lock:
            self._set(self._adopted(Graph() if graph is None else graph), settings)
            self._past.clear()
            self._changed()

    def _changed(self) -> None:
        """For a view: anything may have changed. The lock is held."""

    def _progressed(self) -> None:
        """For a view: `_progress` has changed. The lock is held."""

    # The graph, its options and its sizes

    @property
    def graph(self) -> Graph:
        """It carries the options, so `lab.compile(graph)` gives what is measured here."""
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        with self._lock:
            adopted, self._sizes = self._adopted(graph), {}
            self._commit(adopted)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self._graph.options)

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each dim and scalar."""
        return dict(self._sizes)

    def set(self, /, **settings: Any) -> None:
        """Change options of `compile`, dims and scalars, as in `set(storage="texture", S=5)`."""
        with self._lock:
            self._set(self._graph, settings)

    def _set(self, graph: Graph, settings: Mapping[str, Any]) -> None:
        known = adjustable(graph)
        numbers = {name: settings[name] for name in settings.keys() & known.keys()}
        options = {name: settings[name] for name in settings if name not in known}
        if unexpected := options.keys() - OPTION_NAMES:
            name = next(iter(unexpected))
            advice = suggest(name, [*OPTION_NAMES, *known])
            raise LabError(f"{name!r} is not an option, a dim or a scalar.{advice}")
        for name, number in numbers.items():
            low, high = known[name].min, known[name].max
            if type(number) is not int or not low <= number <= high:
                raise LabError(f"{name} must be an int from {low} to {high}; got {number!r}.")
        if graph.options | options != graph.options:
            graph = edits.with_options(graph, graph.options | options)
        self._commit(graph, numbers)

    def _adopted(self, graph: Graph) -> Graph:
        if not isinstance(graph, Graph):
            raise LabError(
                f"Expected a lab.Graph; got {type(graph).__name__}. "
                "lab.trace makes one from a module, and lab.load from a file."
            )
        # Staged attention has real score tensors, so that their alignment shows.
        device = {name: value for name, value in self.options.items() if name == "device"}
        return edits.with_options(graph, {"attention": "staged", **device, **graph.options})

    def _commit(self, graph: Graph, numbers: Mapping[str, int] | None = None) -> None:
        with self._lock:
            if graph is not self._graph:
                self._past.append(self._graph)
                self._future.clear()
            self._show(graph, numbers)

    def _show(self, graph: Graph, numbers: Mapping[str, int] | None = None) -> None:
        self._graph, self._sizes = graph, settled_sizes(graph, self._sizes, numbers or {})
        self._failure = None
        if not self._is_runnable:
            self._run = self._previous = None
            self.release()
        if self.automatic and self._is_runnable:
            self.start()
        else:
            self.cancel()

    def undo(self) -> None:
        """Take back the last edit or change of options."""
        with self._lock:
            if self._past:
                self._future.append(self._graph)
                self._show(self._past.pop())

    def redo(self) -> None:
        with self._lock:
            if self._future:
                self._past.append(self._graph)
                self._show(self._future.pop())

    # Files

    def load(self, path: str | os.PathLike[str], data: Any = None) -> None:
        """Open what `lab.load` opens. `undo` brings back the graph that was here."""
        self.graph = load(path, data)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the graph and its options to an `.etvk` file."""
        file = user_path(path)
        if file.suffix != ".etvk":
            raise LabError(f"A saved graph's name ends in .etvk; got {file.name!r}.")
        if os.path.lexists(file) and not overwrite:
            raise LabError(f"{path} exists. Choose another name, or pass overwrite=True.")
        self._graph.save(file)

    def to_python(self) -> str:
        """Code that rebuilds the graph and compiles it with the options."""
        return self._graph.to_python()

    # Background work

    @property
    def _is_runnable(self) -> bool:
        return bool(self._graph.outputs or any(node.mutated for node in self._graph.nodes))

    @property
    def _is_current(self) -> bool:
        return bool(self._run and self._run.graph is self._graph and self._run.sizes == self._sizes)

    def _submit(self, label: str, work: Callable[[Step], Result]) -> futures.Future[Result]:
        def step(label: str, done: float) -> None:
            with self._lock:
                if epoch != self._epoch:
                    raise Cancelled
                self._progress = label, done
                self._progressed()

        def job() -> Result:
            try:
                step(label, 0.05)
                return work(step)
            finally:
                with self._lock:
                    if epoch == self._epoch:
                        self._progress = None
                        self._changed()

        with self._lock:
            epoch, self._progress = self._epoch, self._progress or (label, 0)
            self._job = self._worker.submit(job)
            self._changed()
            return self._job

    def _program(self, graph: Graph) -> Program:
        if self._compiled is None or self._compiled[0] is not graph:
            self._close_program()
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                self._compiled = graph, compile(graph)  # a run names its CPU nodes
        return self._compiled[1]

    def _close_program(self) -> None:
        if self._compiled:
            self._compiled[1].close()
            self._compiled = None

    def start(self) -> None:
        """Begin a run, in place of any that is under way."""

        def work(step: Step) -> None:
            run, failure = None, None
            try:
                run = measure_run(self._program(graph), graph, sizes, step)
            except Exception as error:  # whatever it is, the user must get to see it
                failure = error
            with self._lock:
                step("Drawing", 1)
                self._previous, self._run, self._failure = self._run, run, failure

        with self._lock:
            graph, sizes, self._failure = self._graph, self._sizes, None
            self._epoch += 1
            self._submit("Compiling", work)

    def cancel(self) -> None:
        """Drop the work that is under way. It stops when its present step ends."""
        with self._lock:
            self._epoch += 1
            self._progress = None
            self._changed()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all work ended in time."""
        while True:
            job = self._job
            if futures.wait([job], seconds).not_done:
                return False
            if job is self._job:
                return True

    def release(self) -> None:
        """Free the device memory. The next run compiles again."""
        with self._lock:
            self._job = self._worker.submit(self._close_program)

    # Results

    @property
    def run(self) -> Run:
        """The measurements of the graph as it is now. It waits for them, or raises what failed."""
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
        return self.run.check

    def _read(self, graph: Graph, sizes: Mapping[str, int], name: str) -> tuple[Any, list[str]]:
        """A value's elements for a run's inputs, and any warnings about where they came from."""
        if graph[name].kind == "constant":
            return graph[name].data, []
        program = self._program(graph)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as log:
            elements = program.read(name, *program.example_inputs(**sizes))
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
