"""Everything measured of one program at one set of sizes, and how two such runs differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...base.options import Options
from ...base.text import show_number
from ...graph.graph import Graph
from ...measure.check import Check
from ...measure.memory import MemoryReport
from ...measure.profile import Profile
from ...measure.tables import DispatchTable, allocations
from ...program import Program

Step = Callable[[str, float], None]
"""Is told what comes next, and the share of the work that is done. It may raise, to stop there."""

_LEAST_NOISE = 0.05  # samples taken together agree better than runs taken seconds apart


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """It holds no device memory, and so outlives its program."""

    graph: Graph
    """With the options that it was compiled with, as `graph.options`."""
    sizes: dict[str, int]
    profile: Profile
    check: Check
    memory: MemoryReport
    tensors: pd.DataFrame
    """`program.tensors`, with each one's `owner`: a compiled node, an input or a state."""
    dispatches: DispatchTable
    members: dict[str, tuple[str, ...]]
    """For each compiled node, the graph's own nodes that it stands for."""
    on_cpu: dict[str, str]
    """The reason for each node that runs in PyTorch."""

    @property
    def error(self) -> float:
        """The largest of the nodes' own errors."""
        return float(max(self.check.table["own_error"].dropna(), default=0))

    def __repr__(self) -> str:
        return f"{self.profile!r}\n{self.memory!r}\n{self.check!r}"


@dataclass(frozen=True)
class Difference:
    """How a run's GPU time compares with a baseline's."""

    ratio: float
    within_noise: bool

    def __str__(self) -> str:
        if self.within_noise:
            return "within the noise"
        factor = show_number(max(self.ratio, 1 / self.ratio))
        return f"{factor}× {'slower' if self.ratio > 1 else 'faster'}"


def difference(baseline: Profile, other: Profile) -> Difference:
    """The noise is the two spreads together, and at least 5% of the longer time."""
    times = baseline.gpu_ms, other.gpu_ms
    if not min(times):
        return Difference(1.0, True)
    noise = max(baseline.gpu_spread_ms + other.gpu_spread_ms, _LEAST_NOISE * max(times))
    return Difference(other.gpu_ms / baseline.gpu_ms, abs(times[0] - times[1]) <= noise)


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, its value of each option and size on which the runs disagree."""
    graphs = [(*map(repr, run.graph.inputs), *map(repr, run.graph.nodes)) for run in runs]
    settings = [
        {"graph": list(dict.fromkeys(graphs)).index(graph) + 1}
        | vars(Options(**run.graph.options))
        | run.sizes
        for run, graph in zip(runs, graphs, strict=True)
    ]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [n for n in names if any(each.get(n) != settings[0].get(n) for each in settings)]
    return [{name: each.get(name) for name in differing} for each in settings]


def comparison(runs: Sequence[Run]) -> pd.DataFrame:
    rows = [
        {
            **settings,
            "gpu_ms": run.profile.gpu_ms,
            "gpu_spread_ms": run.profile.gpu_spread_ms,
            "against_first": str(difference(runs[0].profile, run.profile)) * (run is not runs[0]),
            "dispatches": len(run.dispatches),
            "peak_bytes": run.memory.peak_bytes,
            "error": run.error,
            "device": run.profile.device,
        }
        for run, settings in zip(runs, differing_settings(runs), strict=True)
    ]
    return pd.DataFrame(rows)


def measure_run(program: Program, graph: Graph, sizes: Mapping[str, int], step: Step) -> Run:
    executor = program._executor
    inputs = program.example_inputs(**sizes)
    specialization = executor.specialization({name: sizes[name] for name in executor.dims})
    for done, dispatch in enumerate(specialization.dispatches):
        step("Compiling shaders", 0.15 + 0.45 * done / len(specialization.dispatches))
        specialization.pipeline(dispatch)
    step("Timing", 0.6)
    profile = program.profile(*inputs)
    step("Checking against PyTorch", 0.8)
    check = program.check(*inputs)

    specialization = executor.specialization(executor.dims)
    first_user = {t: d.node for d in reversed(specialization.dispatches) for t in d.tensors}
    owners = {
        name: tensor.name if tensor.role in ("input", "state") else first_user.get(tensor, "")
        for name, tensor, _, _ in allocations(specialization)
    }
    tensors = program.tensors
    tensors["owner"] = tensors["name"].map(owners)
    members = {
        node.name: tuple(dict.fromkeys(own.name for own in node.originals))
        for node in executor.partition.graph.nodes
    }
    on_cpu = dict(executor.partition.reasons)
    memory, dispatches = program.memory, program.dispatches
    return Run(graph, dict(sizes), profile, check, memory, tensors, dispatches, members, on_cpu)
