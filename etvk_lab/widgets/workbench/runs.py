"""Everything measured of one program at one set of sizes, and how two such runs differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pandas as pd

from ...base.text import show_number
from ...display.bars import latency_note
from ...measure.check import Check
from ...measure.memory import MemoryReport
from ...measure.noise import within_noise
from ...measure.profile import Profile
from ...measure.tables import DispatchTable, allocations
from ...program import Program, Runnable
from . import traffic
from .setups import Setup, differing_settings, graph_names
from .worker import Step


@dataclass(frozen=True, eq=False, repr=False)
class Run(Setup):
    """It holds no device memory, and so outlives its program.

    Another runtime's runs override what their figures mean, so that no panel needs to ask.
    """

    cpu_runtime: ClassVar[str] = "PyTorch"
    """Who runs the nodes that are on the CPU."""
    staging_note: ClassVar[str] = "without staging"

    profile: Profile
    check: Check | None
    """None for a run from an ETDump, and for the lab's own until it has been checked."""
    memory: MemoryReport
    """For a run on ExecuTorch's runtime, it is `computed`."""
    tensors: pd.DataFrame
    """`program.tensors`, or a native run's `memory.table`, with each one's `owner`."""
    dispatches: DispatchTable
    members: dict[str, tuple[str, ...]]
    """For each compiled node, the graph's own nodes that it stands for."""
    rewrites: dict[str, int] | None
    """How often each rule applied. None if the lab's rules had no part in it."""
    on_cpu: dict[str, str]
    """The reason for each node that runs on the CPU."""
    notes: tuple[Warning, ...]
    """What did not take effect."""

    @property
    def setup(self) -> Setup:
        return Setup(self.graph, self.sizes, self.source, self.fingerprint, self.asked)

    @property
    def is_complete(self) -> bool:
        return self.check is not None

    @property
    def is_recording(self) -> bool:
        """It was read from a file that holds only times."""
        return self.is_complete and self.check is None

    @property
    def chosen_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in self.graph.options}

    @property
    def latency_note(self) -> str:
        return latency_note(self.profile)

    @property
    def peak_bytes(self) -> int:
        return self.memory.peak_bytes

    @property
    def error(self) -> float:
        """The largest of the nodes' own errors."""
        if self.check is None:
            return math.nan
        return float(max(self.check.table["own_error"].dropna(), default=0))

    def __repr__(self) -> str:
        return "\n".join(repr(part) for part in (self.profile, self.memory, self.check) if part)


def difference(baseline: Profile, other: Profile) -> str:
    """How a run's GPU time compares with a baseline's."""
    less, more = sorted((baseline.gpu_ms, other.gpu_ms))
    if not less or within_noise(less, more, baseline.gpu_spread_ms + other.gpu_spread_ms):
        return "within the noise"
    return f"{show_number(more / less)}× {'slower' if more == other.gpu_ms else 'faster'}"


def verdict_on_time(baseline: Run, other: Run) -> str:
    """GPU time leaves out the nodes on the CPU, so it compares only runs that agree on those."""
    is_one_graph = baseline.graph.nodes == other.graph.nodes
    if baseline.on_cpu.keys() != other.on_cpu.keys() or (other.on_cpu and not is_one_graph):
        return "not comparable: work on the CPU"
    if baseline.has_sizes != other.has_sizes:
        return "not comparable: a dump has no sizes"
    return difference(baseline.profile, other.profile)


def comparison(pins: Mapping[str, Run], counts: traffic.Counts) -> pd.DataFrame:
    runs = list(pins.values())
    rows = [
        {
            **settings,
            "gpu_ms": run.profile.gpu_ms,
            "gpu_spread_ms": run.profile.gpu_spread_ms,
            "against_first": "" if run is runs[0] else verdict_on_time(runs[0], run),
            "dispatches": len(run.dispatches),
            "peak_bytes": run.peak_bytes,
            "error": run.error,
            "device": run.profile.device,
            "source": name,
            "cpu_nodes": len(run.on_cpu),
            "wall_ms": run.profile.wall_ms,
            **traffic.columns(counts.get(run)),
        }
        for run, name, settings in zip(
            runs, graph_names(runs), differing_settings(runs), strict=True
        )
    ]
    return pd.DataFrame(rows).assign(pin=list(pins))


def time_run(program: Program, setup: Setup, step: Step) -> Run:
    executor, sizes = program._executor, setup.sizes
    inputs = program.example_inputs(**sizes)
    specialization = executor.specialization({name: sizes[name] for name in executor.dims})
    for done, dispatch in enumerate(specialization.dispatches):
        step("Compiling shaders", 0.15 + 0.45 * done / len(specialization.dispatches))
        specialization.pipeline(dispatch)
    step("Timing", 0.6)
    profile = program.profile(*inputs)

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
    return Run(
        **vars(setup),
        profile=profile,
        check=None,
        memory=program.memory,
        tensors=tensors,
        dispatches=program.dispatches,
        members=members,
        rewrites=executor.partition.applied,
        on_cpu=dict(executor.partition.reasons),
        notes=(),
    )


def check_run(program: Runnable, run: Run, step: Step) -> Run:
    step("Checking against PyTorch", 0.8)
    return replace(run, check=program.check(*program.example_inputs(**run.sizes)))
