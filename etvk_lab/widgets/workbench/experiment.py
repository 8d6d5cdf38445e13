"""The owner of a Workbench's state. It measures the graph again whenever that changes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ...base.errors import LabError, check_choice
from ...base.files import Location
from ...base.options import over_saved
from ...graph.graph import Graph
from . import edits, traffic
from .curves import counted_curves, measure_curves, swept_values
from .native_runs import Fault, measure_natively, read_dump
from .ranges import checked_sizes
from .runs import check_run, time_run
from .setups import Setup, fingerprint, ingredient, with_its_shaders
from .state import State
from .worker import Cancelled, Result, Step, Worker

_PAUSE_SECONDS = 0.2  # before a count, so that changes in quick succession never wait for one


class Experiment:
    """Hold `lock` from reading the state until the change that rests on it."""

    def __init__(self, on_change: Callable[[State], None]) -> None:
        self.lock, self.worker = threading.RLock(), Worker()
        self._state, self._on_change = State(Setup.now(Graph(), {}, "")), on_change

    @property
    def state(self) -> State:
        return self._state

    def apply(self, transition: Callable[[State], State]) -> None:
        """Every change of the state goes through here."""
        with self.lock:
            self._state = transition(self._state)
            self._on_change(self._state)

    def update(self, **fields: Any) -> None:
        self.apply(lambda state: replace(state, **fields))

    # The graph, its options and its sizes

    def move(self, transition: Callable[[State], State], may_run: bool = True) -> None:
        """A transition to another setup, which takes its ops, files and weights as they are now."""
        with self.lock:
            state = transition(self.state)
            self.apply(lambda _: state.arrived_at(state.setup.changed()))
            if not self.state.is_runnable:
                self.release()
            elif self.state.automatic and may_run:
                self._measure()

    def edit(self, graph: Graph, renamed: Mapping[str, str] | None = None) -> None:
        setup, names = self.state.setup, renamed or {}
        asked = {names.get(name, name): n for name, n in (setup.sizes | setup.asked).items()}
        edited = replace(setup, asked=asked).changed(graph, asked)
        self.move(lambda state: state.committed(edited))

    def set(self, options: Mapping[str, Any], numbers: Mapping[str, int]) -> None:
        setup = self.state.setup
        graph, wanted = setup.graph, setup.sizes | setup.asked
        sizes = checked_sizes(graph, wanted, numbers) if numbers else setup.sizes
        if options:
            graph = edits.with_options(graph, over_saved(graph.options, options))
        changed = replace(setup.changed(graph, sizes), asked={**wanted, **numbers})
        self.move(lambda state: state.committed(changed))

    def adopt(self, graph: Graph, source: str = "") -> None:
        if not isinstance(graph, Graph):
            raise LabError(
                f"Expected a lab.Graph; got {type(graph).__name__}. "
                "lab.trace makes one from a module, and lab.load from a file."
            )
        with self.lock:
            options, count = self.state.setup.graph.options, self.state.adopted + 1
            device = {"device": options["device"]} if "device" in options else {}
            # Staged attention has real score tensors, so that their alignment shows.
            own = edits.with_options(graph, {"attention": "staged", **device, **graph.options})
            setup = Setup.now(own, graph.saved_sizes, source or f"Graph {count}")
            view: dict[str, Any] = {"adopted": count, "selected": None, "opened": frozenset()}
            self.move(lambda state: replace(state.committed(setup), **view))

    def undo(self) -> None:
        if self.state.past:
            self.move(State.undone)

    def redo(self) -> None:
        if self.state.future:
            self.move(State.redone)

    def restore(self, name: str) -> str:
        """Go back to a pin. It shows its own results, and this says what has changed since."""
        check_choice("pin", name, self.state.pins)
        pin = self.state.pins[name]
        setup = with_its_shaders(pin.setup)
        seen = fingerprint(setup.graph)
        self.apply(lambda state: state.restored(pin, setup, seen))
        if changed := [ingredient(key) for key in seen if seen[key] != pin.fingerprint.get(key)]:
            return (
                f"These are {name}'s own results. Run, or any change, measures the present "
                f"{' and '.join(changed)}."
            )
        if (folder := setup.options["shaders"]) != pin.setup.options["shaders"]:
            return f"Your shaders have changed since {name}. Its own are now in {folder}, and run."
        return ""

    def refresh(self, may_run: bool = True) -> None:
        """Notice what has changed under the graph: a shader, a tuning, a weight or a file."""
        with self.lock:
            if fingerprint(self.state.setup.graph) != self.state.seen:
                self.move(lambda state: state, may_run)

    # Work in the background

    def submit(self, label: str, work: Callable[[Step], Result]) -> Future[Result]:
        """To change the state, `work` takes the lock and then a step, which may cancel it."""

        def step(label: str, done: float) -> None:
            with self.lock:
                if epoch != self.state.epoch:
                    raise Cancelled
                self.update(progress=(label, done))

        def job() -> Result:
            try:
                step(label, 0.05)
                return work(step)
            finally:
                with self.lock:
                    if epoch == self.state.epoch:
                        if not self.state.is_released:
                            self.count()
                        self.update(progress=None)

        with self.lock:
            epoch = self.state.epoch
            self.update(progress=self.state.progress or (label, 0))
            return self.worker.submit(job)

    def count(self) -> None:
        """Count the runs' traffic. It gives way to any other work, after which it starts again."""

        def job(wanted: threading.Event) -> None:
            def step(done: float) -> None:
                with self.lock:
                    if epoch != self.state.epoch or wanted.is_set():
                        raise Cancelled
                    self.update(counting=done)

            wanted.wait(_PAUSE_SECONDS)
            with contextlib.suppress(Cancelled):
                while runs := self.state.uncounted:
                    found = traffic.count(self.worker.program_as_new, runs[0], step)
                    with self.lock:
                        self.update(counts=self.state.counts_with(runs[0], found))
            if self.state.is_released:
                self.worker.close_program()
            self.update(counting=None)

        with self.lock:
            epoch = self.state.epoch
            if self.state.uncounted:
                self.update(counting=0.0)
                self.worker.submit_spare(job)

    def _deliver(self, step: Step, done: float, transition: Callable[[State], State]) -> None:
        with self.lock:
            step("Drawing", done)
            self.apply(transition)

    def cancel(self) -> None:
        self.apply(State.cancelled)

    def release(self) -> None:
        with self.lock:
            self.worker.submit(self.worker.close_program)
            self.update(is_released=True)

    def start(self) -> None:
        with self.lock:
            if self.state.current:  # what the user has changed, if anything, cannot be seen
                self.release()
            self.move(lambda state: state, may_run=False)
            self._measure()

    def _measure(self) -> None:
        def work(step: Step) -> None:
            timed = None
            try:
                program = self.worker.program_as_new(setup)
                run = timed = time_run(program, setup, step)
                on_cpu = program._executor.device.adapter.kind == "CPU"
                self._deliver(step, 0.7, lambda s: replace(s.measured(run), on_cpu_driver=on_cpu))
                checked = check_run(program, run, step)
                self._deliver(step, 1, lambda state: state.checked(run, checked))
            except Exception as error:  # whatever it is, the user must get to see it
                failure = error
                self._deliver(step, 1, lambda state: replace(state, run=timed, failure=failure))

        setup = self.state.setup
        self.update(is_released=False)
        self.submit("Compiling", work)

    def run_native(self, runner: Location | None, adb: bool | str | None) -> Future[None]:
        """The lab's own run is pinned, so that the two stand side by side."""

        def work(step: Step) -> None:
            run = measure_natively(setup, runner, adb, step)
            if isinstance(run, Fault):
                self._deliver(step, 1, lambda state: replace(state, fault=run))
                raise LabError(repr(run.check))  # it names the node that the runtime fails on
            with self.lock:
                if (own := self.state.current) and own.runtime != run.runtime:
                    self._deliver(step, 1, lambda state: state.pinned(own))
                self._deliver(step, 1, lambda state: state.measured(run))

        setup = self._present_setup()
        return self.submit("Starting the runner", work)

    def workarounds(self) -> Future[None]:
        def work(step: Step) -> None:
            assert fault
            cures = fault.workarounds(step) if fault.cures is None else fault.cures
            tried = replace(fault, cures=cures)
            self._deliver(step, 1, lambda state: replace(state, fault=tried))

        if (fault := self.state.current_fault) is None:
            raise LabError("No run on ExecuTorch's runtime has blamed a node with these settings.")
        return self.submit("Trying workarounds", work)

    def show_dump(self, path: Location) -> Future[None]:
        def work(step: Step) -> None:
            run = read_dump(setup, path)
            self._deliver(step, 1, lambda state: state.measured(run))

        setup = self._present_setup()
        return self.submit("Reading the dump", work)

    def sweep(self, name: str, up_to: int | None, with_traffic: bool = True) -> Future[None]:
        def work(step: Step) -> None:
            try:
                timed = measure_curves(self.worker, pins, setup, name, values, step)
                self._deliver(step, 1, lambda state: replace(state, curves=timed))
                if with_traffic:
                    counted = counted_curves(self.worker, timed, step)
                    self._deliver(step, 1, lambda state: replace(state, curves=counted))
            finally:
                self.worker.close_program()  # it has grown to serve every size

        setup, pins = self._present_setup(), self.state.pins
        values = swept_values(setup, name, up_to)
        return self.submit("Sweeping", work)

    def _present_setup(self) -> Setup:
        if fingerprint(self.state.setup.graph) != self.state.setup.fingerprint:
            self.move(lambda state: state)
        return self.state.setup
