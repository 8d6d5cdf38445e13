"""All that a Workbench knows. A transition gives a new state, and does nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...base.errors import LabError
from ...measure.accesses import Accesses
from .curves import Curves
from .marks import Colouring
from .native_runs import Fault, NativeRun
from .runs import Run
from .setups import Fingerprint, Setup
from .traffic import Counts

_MAX_UNDONE = 100


@dataclass(frozen=True, eq=False)
class State:
    setup: Setup
    past: tuple[Setup, ...] = ()
    future: tuple[Setup, ...] = ()
    seen: Fingerprint = field(default_factory=dict)
    """The graph's fingerprint at the last look. That of a restored pin's setup may be older."""
    adopted: int = 0
    """How many graphs have been opened."""

    run: Run | None = None
    """The latest of these nodes, perhaps with other settings."""
    previous: Run | None = None
    failure: Exception | None = None
    pins: Mapping[str, Run] = field(default_factory=dict)
    curves: Curves | None = None
    counts: Counts = field(default_factory=dict)
    fault: Fault | None = None
    """Of the latest run on ExecuTorch's runtime, perhaps with other settings."""

    automatic: bool = True
    is_released: bool = False
    epoch: int = 0
    """Work that was submitted in an earlier epoch stops at its next step."""
    progress: tuple[str, float] | None = None
    counting: float | None = None
    """The share of a count that is done."""

    selected: str | None = None
    opened: frozenset[str] = frozenset()
    """Nodes whose layers are drawn in full, though the others are collapsed."""
    collapsed: bool = True
    chosen_colouring: Colouring | None = None
    on_cpu_driver: bool = False

    @property
    def is_runnable(self) -> bool:
        return bool(self.setup.graph.outputs or self.setup.graph.written)

    @property
    def current(self) -> Run | None:
        """The run, if it is of this very setup."""
        return self.run if self.run and self.run.is_same(self.setup) else None

    @property
    def traffic_leads(self) -> bool:
        """A CPU driver's times say nothing about a GPU, but its counts do."""
        return self.on_cpu_driver and not (self.run and self.run.no_traffic)

    @property
    def colouring(self) -> Colouring:
        return self.chosen_colouring or ("traffic" if self.traffic_leads else "latency")

    @property
    def uncounted(self) -> list[Run]:
        """The current run comes first. A pin may have been left before its count ended."""
        runs = (self.current, *self.pins.values())
        return [run for run in runs if run and not run.no_traffic and run not in self.counts]

    @property
    def current_fault(self) -> Fault | None:
        return self.fault if self.fault and self.fault.setup.is_same(self.setup) else None

    def committed(self, setup: Setup) -> State:
        if setup.is_same(self.setup):
            return replace(self, setup=setup)
        return replace(self, setup=setup, past=(*self.past, self.setup)[-_MAX_UNDONE:], future=())

    def undone(self) -> State:
        future = (*self.future, self.setup)
        return replace(self, setup=self.past[-1], past=self.past[:-1], future=future)

    def redone(self) -> State:
        past = (*self.past, self.setup)
        return replace(self, setup=self.future[-1], past=past, future=self.future[:-1])

    def arrived_at(self, setup: Setup) -> State:
        """With the best run that is known of the setup, and no work under way."""
        state = replace(self.cancelled(), setup=setup, seen=setup.fingerprint, failure=None)
        own = (pin for pin in self.pins.values() if pin.runtime == setup.runtime)
        if pinned := [pin for pin in own if pin.is_same(setup)]:
            return replace(state, run=pinned[-1], previous=None)
        if state.is_runnable and self.run and self.run.graph.nodes == setup.graph.nodes:
            return state
        return replace(state, run=None, previous=None)  # its figures belong on other nodes

    def restored(self, pin: Run, setup: Setup, seen: Fingerprint) -> State:
        return replace(
            self.committed(setup).arrived_at(setup).measured(pin), previous=None, seen=seen
        )

    def cancelled(self) -> State:
        return replace(self, epoch=self.epoch + 1, progress=None, counting=None)

    def measured(self, run: Run) -> State:
        fault = run.fault if isinstance(run, NativeRun) else self.fault
        return replace(self, run=run, previous=self.run, failure=None, fault=fault)

    def checked(self, timed: Run, run: Run) -> State:
        """The verdict comes after the times, which may have been pinned meanwhile."""
        pins = {name: run if pin is timed else pin for name, pin in self.pins.items()}
        return replace(self, run=run, pins=pins)

    def counts_with(self, run: Run, outcome: Accesses | Exception) -> Counts:
        """Without those of the runs that are gone."""
        shown = (self.run, self.previous, *self.pins.values())
        kept = {known: each for known, each in self.counts.items() if known in shown}
        return kept | {run: outcome}

    def pinned(self, run: Run, name: str = "") -> State:
        own = (known for known, pin in self.pins.items() if pin is run)
        numbered = (f"Pin {number}" for number in itertools.count(len(self.pins) + 1))
        key = next(own, None) or next(free for free in numbered if free not in self.pins)
        return replace(self, pins={**self.pins, key: run}).pin_renamed(key, name or key)

    def pin_renamed(self, old: str, new: str) -> State:
        if new != old and new in ("", "Now", *self.pins):
            raise LabError(f"{new!r} is empty or taken. Choose another name.")
        return replace(self, pins={new if n == old else n: pin for n, pin in self.pins.items()})

    def unpinned(self, name: str) -> State:
        return replace(self, pins={n: pin for n, pin in self.pins.items() if n != name})
