"""Checks and times one file on a runner, on calls that the user made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...base import sizes
from ...base.errors import LabError
from ...graph.arguments import Input
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...importers.pte import Method
from ...importers.pte.files import ForeignCall
from ...measure.check import Check
from ...measure.end_to_end import calls_in_pytorch
from ...measure.noise import Samples
from ...runtime.calls import Call, Signature
from ..pte.settings import Settings
from .diagnosis import Search
from .etdump import read_runs, samples_of
from .observation import Runs
from .runners import Runner, RuntimeFailure
from .session import Session

_RUNS_AT_OTHER_SIZES = 2
_EXPECTED_SHOWINGS = 5  # a fault that is expected this often is missed less than once in 100
_TIMED_RUNS = 5  # the first is the warm-up
_MAX_STEPS = 64  # up from a size that the graph refuses


@dataclass
class Trial:
    method: Method
    settings: Settings
    runner: Runner
    calls: Sequence[Call]
    """All those since the state was new."""
    smaller: Sequence[Call]
    """The first call at other sizes. Each starts from a new state."""
    repeats: int
    probes: dict[int, Method] = field(default_factory=dict)
    """The exports that return every result, which the next check of this file can use again."""
    least_repeats: int = 1
    """At any size. `check` raises it for a fault that comes and goes, so no cure passes by luck."""

    @functools.cached_property
    def _runs(self) -> list[Callable[[], Runs]]:
        """Of the calls, and then of smaller ones. Each is made when it is first needed."""

        def run(calls: Sequence[Call], repeats: int) -> Runs:
            with contextlib.closing(Session(self.method, self.runner)) as session:
                return Runs(session, self.settings, calls, max(repeats, self.least_repeats))

        plan = [(self.calls, self.repeats)]
        fewer = min(self.repeats, _RUNS_AT_OTHER_SIZES)
        plan += [([call], fewer) for call in self.smaller]
        return [functools.cache(functools.partial(run, *each)) for each in plan]

    def _at_each_size(self) -> Iterator[tuple[str, Runs]]:
        """The runs, each after the words that begin a verdict on them."""
        for place, run in enumerate(self._runs):
            at = ", ".join(f"{name} = {length}" for name, length in run().calls[0].dims.items())
            yield f"at {at}, though not at the given sizes, " if place else "", run()

    def output_fault(self) -> str:
        """What is wrong with the outputs. Unlike `check`, it needs no further export."""
        for where, runs in self._at_each_size():
            if failures := [each for each in runs.outcomes if isinstance(each, RuntimeFailure)]:
                return f"{where}{failures[0]}"
            if difference := runs.first_difference(runs.outcomes, runs.unprobed)[1]:
                return where + difference.describe(runs.graph, "PyTorch's", len(runs.calls))
        return ""

    @functools.cached_property
    def check(self) -> tuple[Check, Graph | None]:
        """The verdict, and the smallest graph that shows the fault."""
        reports = []
        for where, runs in self._at_each_size():
            search = Search(runs, self.probes)
            reports.append(report := search.report())
            if report.first_bad:
                if runs.differing:
                    needed = _EXPECTED_SHOWINGS * runs.count // runs.differing
                    self.least_repeats = max(self.least_repeats, needed)
                return replace(report, problem=where + report.problem), search.minimal
        return reports[0], None


def timed(method: Method, runner: Runner, call: Call) -> Samples:
    with contextlib.closing(Session(method, runner)) as session:
        return samples_of(read_runs(session.dump(call, _TIMED_RUNS)))


def smaller_calls(session: Session, call: Call) -> Iterator[Call]:
    """The call cut to an odd size, and to the smallest. ET-VK resizes its tensors for those."""
    graph, seen = session.method.graph, [call.dims]
    if any(isinstance(each, ForeignCall) for each in session.method.body.calls):
        return  # such a file runs only at its largest shapes
    for share in (0.5, 0):
        for step in range(_MAX_STEPS):
            dims = {
                name: min(max(int(share * length) | 1, graph.dims[name].min) + step, length)
                for name, length in call.dims.items()
            }
            if dims in seen:
                break
            if smaller := _cut(graph, call, dims):
                seen.append(dims)
                if session.takes(smaller):
                    yield smaller
                break


def _cut(graph: Graph, call: Call, dims: dict[str, int]) -> Call | None:
    numbers = call.numbers | dims

    def cut(value: Value) -> Input:
        if not value.is_tensor:
            return numbers[value.name]
        ends = sizes.evaluate_shape(value.shape, numbers)
        return call.tensors[value][tuple(map(slice, ends))].clone()

    try:
        inputs = [cut(value) for value in graph.inputs]
        calls_in_pytorch(graph, [inputs])  # cut short, an input may index past another's end
        return Signature(graph, graph).bind(inputs)
    except LabError:
        return None
