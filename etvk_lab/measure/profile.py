"""Times a program on the GPU's own clock."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from ..base import sizes
from ..base.display_hook import display
from ..base.errors import LabError
from ..base.files import writing
from ..gpu.commands import Commands
from ..graph.arguments import Input
from ..runtime.calls import Call
from ..runtime.executor import Executor
from ..runtime.specialization import Specialization
from .noise import Samples, median_and_spread
from .sources import with_sources

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# An idle H100 runs at a fifth of its speed, and needs up to 0.3 s of work before its clocks rise.
_COLD_WARM_UP, _WARM_UP, _COOLING_SECONDS = 0.4, 0.02, 0.5
_last_warm: dict[str, float] = {}
_SAMPLE_SECONDS = 0.05
_MIN_SAMPLES, _MAX_SAMPLES = 3, 25
_STACKED_DISPATCHES, _STACKED_MICROSECONDS = 32, 20_000

Rewind = Callable[[], None] | None
"""Puts back the state that a run moves on, such as a position, before each sample."""


@dataclass(frozen=True, repr=False)
class Profile:
    """Times are medians, and a spread is the range of the middle half of the samples."""

    gpu_ms: float
    """The dispatches alone, warm, without staging."""
    gpu_spread_ms: float
    wall_ms: float
    """A whole call."""
    wall_spread_ms: float
    table: pd.DataFrame
    """Each dispatch timed alone. Timestamps cost time, so these add up to more than `gpu_ms`."""
    device: str
    sizes: dict[str, int]
    shaders: tuple[str, ...] = ()
    """For each row of `table`, its kernel's name without its op's."""

    @property
    def dispatch_count(self) -> int:
        return len(self.table)

    def by_shader(self) -> pd.DataFrame:
        """`table`, with each dispatch's `shader`."""
        known = len(self.shaders) == len(self.table)
        return self.table.assign(shader=list(self.shaders) if known else self.table["kernel"])

    def by_module(self, depth: int | None = None) -> pd.DataFrame:
        """Each module's time, slowest first. `depth` cuts the paths: 2 totals "layers.0"."""
        if depth is not None and not (isinstance(depth, int) and depth > 0):
            raise LabError(f"depth must be a positive int, or None for whole paths; got {depth!r}.")
        paths = self.table["module"].map(lambda path: ".".join(path.split(".")[:depth]))
        totals = self.table.groupby(paths)["us"].agg(us="sum", dispatches="size").reset_index()
        totals["share"] = totals["us"] / totals["us"].sum()
        return totals.sort_values("us", ascending=False, ignore_index=True)

    def plot(self, ax: Axes | None = None) -> Figure:
        return display("plots").plot_profile(self, ax)

    def _repr_html_(self) -> str:
        return display("cards").profile_html(self)

    def __repr__(self) -> str:
        return (
            f"{self.gpu_ms:.4g} ms on the GPU (spread {self.gpu_spread_ms:.2g}) and "
            f"{self.wall_ms:.4g} ms a call, in {self.dispatch_count} dispatches, on {self.device}"
        )

    def to_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the dispatches as a Chrome trace, which Perfetto opens."""
        starts = self.table["us"].cumsum() - self.table["us"]
        events = [
            {
                "name": row.node,
                "cat": row.kernel,
                "ph": "X",
                "ts": start,
                "dur": row.us,
                "pid": 0,
                "tid": 0,
            }
            for row, start in zip(self.table.itertuples(), starts, strict=True)
        ]
        trace = {"traceEvents": events, "otherData": {"device": self.device}}
        with writing(path, ".json") as file:
            file.write_text(json.dumps(trace))


def sample(measure: Callable[[], Any], fewest: int = _MIN_SAMPLES) -> np.ndarray:
    """Repeat a measurement: often if it is quick, and a few times if it is slow."""
    samples: list[Any] = []
    deadline = time.perf_counter() + _SAMPLE_SECONDS * min(fewest / _MIN_SAMPLES, 1)
    while len(samples) < fewest or (len(samples) < _MAX_SAMPLES and time.perf_counter() < deadline):
        samples.append(measure())
    return np.array(samples)


def _intervals(commands: Commands, rewind: Rewind) -> list[float]:
    if rewind:
        rewind()
    commands.run()
    return commands.intervals()


def _warm_up(commands: Commands) -> None:
    name, start = commands.device.adapter.name, time.perf_counter()
    cold = start - _last_warm.get(name, -math.inf) > _COOLING_SECONDS
    while time.perf_counter() - start < (_COLD_WARM_UP if cold else _WARM_UP):
        commands.run()
    _last_warm[name] = time.perf_counter()


def _stacked(runs: Sequence[tuple[Specialization, Call]], repeats: int) -> Commands:
    commands = Commands(runs[0][0].device, timestamps=2)
    commands.timestamp()
    for specialization, call in [*runs] * repeats:
        for phases in specialization.schedule.phases.values():
            for phase in phases:
                specialization.record_phase(commands, phase, call.dims)
    commands.timestamp()
    return commands.finish()


def gpu_microseconds(
    runs: Sequence[tuple[Specialization, Call]], fewest: int = _MIN_SAMPLES, rewind: Rewind = None
) -> np.ndarray:
    """Samples of the mean time of runs played back to back. Each must have just been called."""
    device = runs[0][0].device
    software = device.adapter.kind == "CPU"
    commands, repeats = _stacked(runs, 1), 1
    # One short run would mostly measure the timestamps, so short ones are stacked.
    dispatches = sum(len(specialization.dispatches) for specialization, _ in runs)
    most = _STACKED_DISPATCHES // max(dispatches, 1)
    if most > 1 and not software and not rewind:
        (once,) = _intervals(commands, None)
        repeats = min(most, math.ceil(_STACKED_MICROSECONDS / max(once, 1)))
        commands = _stacked(runs, repeats)
    if not software:
        _warm_up(commands)
    return sample(lambda: _intervals(commands, rewind)[0], fewest) / (repeats * len(runs))


def time_on_gpu(
    executor: Executor, inputs: Sequence[Input], fewest: int = _MIN_SAMPLES
) -> tuple[float, float]:
    """The median and the spread of a call's dispatches, in microseconds."""
    with executor.trial(inputs) as (call, specialization):
        executor.run(call, specialization)
        return median_and_spread(gpu_microseconds([(specialization, call)], fewest))


def _each_dispatch(specialization: Specialization, call: Call, rewind: Rewind) -> np.ndarray:
    commands = Commands(specialization.device, timestamps=len(specialization.dispatches) + 1)
    commands.timestamp()
    for dispatch in specialization.dispatches:
        specialization.record_phase(commands, [dispatch], call.dims)
        commands.timestamp()
    commands.finish()
    return np.median(sample(lambda: _intervals(commands, rewind)), axis=0)


def _wall_milliseconds(
    executor: Executor, inputs: Sequence[Input], rewind: Rewind, fewest: int = _MIN_SAMPLES
) -> np.ndarray:
    def timed() -> float:
        if rewind:
            rewind()
        own = [
            torch.as_tensor(given).clone() if value in executor.signature.written else given
            for value, given in zip(executor.graph.inputs, inputs, strict=True)
        ]
        start = time.perf_counter()
        executor(own)
        return (time.perf_counter() - start) * 1000

    timed()  # records the commands
    return sample(timed, fewest)


@contextlib.contextmanager
def _repeatable(
    executor: Executor, inputs: Sequence[Input]
) -> Iterator[tuple[Specialization, Call, Rewind]]:
    with executor.trial(inputs) as (call, specialization):
        # Integer state counts positions, which repeated runs would take past the end of a cache.
        counters = [t for t in executor.persistent.states if not t.format.dtype.is_floating_point]
        rewind = executor.snapshot(counters) if counters else None
        executor.run(call, specialization)
        yield specialization, call, rewind


def samples(executor: Executor, inputs: Sequence[Input]) -> Samples:
    """A short turn of timing, as one of several rounds."""
    with _repeatable(executor, inputs) as (specialization, call, rewind):
        gpu = gpu_microseconds([(specialization, call)], 1, rewind) / 1000
        specialization.fault[0] = 0  # warming up is not rewound
        wall = _wall_milliseconds(executor, inputs, rewind, 1)
    return Samples(gpu, wall, len(specialization.dispatches))


def profile(executor: Executor, inputs: Sequence[Input]) -> Profile:
    with _repeatable(executor, inputs) as (specialization, call, rewind):
        gpu = gpu_microseconds([(specialization, call)], rewind=rewind) / 1000
        microseconds = _each_dispatch(specialization, call, rewind)
        specialization.fault[0] = 0
        wall = _wall_milliseconds(executor, inputs, rewind)
    rows = [
        (
            d.node,
            d.kernel,
            sizes.evaluate(sizes.simplify(d.bytes_moved), call.numbers),
            sizes.evaluate(sizes.simplify(d.flops), call.numbers),
            d.note,
        )
        for d in specialization.dispatches
    ]
    table = pd.DataFrame(rows, columns=["node", "kernel", "bytes", "flops", "note"])
    table.insert(2, "us", microseconds)
    table.insert(3, "gb_per_s", table["bytes"] / table["us"] / 1000)
    table.insert(4, "gflop_per_s", table["flops"] / table["us"] / 1000)
    table = with_sources(table, [*executor.partition.original.nodes, *executor.graph.nodes])
    device = executor.device.adapter.label
    shaders = tuple(dispatch.shader_name for dispatch in specialization.dispatches)
    times = (*median_and_spread(gpu), *median_and_spread(wall))
    return Profile(*times, table, device, call.numbers, shaders)
