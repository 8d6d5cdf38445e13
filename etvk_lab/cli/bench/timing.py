"""What a benchmark row is, and the clocks that rows share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...base.capabilities import Limits
from ...base.errors import LabError
from ...measure.comparison import judge
from ...measure.profile import sample

_WARM_UP_SECONDS = 0.3  # until an idle GPU's clocks have risen
SAMPLES = {"cuda": 25, "cpu": 3}
KHR_MATRICES: dict[str, Any] = {"limits": Limits(without=frozenset({"cooperative_matrix2"}))}
NO_MATRICES: dict[str, Any] = {"limits": Limits(without=frozenset({"cooperative_matrix"}))}


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    spread: float
    torch_microseconds: float
    error: float
    bytes_moved: int
    """The least that any kernel must move."""
    flops: int


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[dict[str, Any], str], Measurement]
    """Takes compile options, and the device for PyTorch."""
    tokens: int = 0
    """How many a call handles, for a row that is reported in tokens a second."""
    options: dict[str, Any] = field(default_factory=dict)
    """The compile options that set it apart from another row."""


def checked_error(found: Any, expected: Any, tolerance: float) -> float:
    """No wrong result gets a timing."""
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True)
    verdicts = [
        judge(ours, theirs.cpu().reshape(ours.shape), True, tolerance) for ours, theirs in pairs
    ]
    if fault := next((verdict.fault for verdict in verdicts if verdict.fault), ""):
        raise LabError(f"the result differs from PyTorch's, so it was not timed: {fault}")
    return max(verdict.error for verdict in verdicts)


def captured(calls: Sequence[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    """A CUDA graph of the calls, which leaves Python out of their time as a recording does."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def wall_microseconds(call: Callable[[], Any], fewest: int) -> np.ndarray:
    def timed() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    warm = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm:
        call()
    return sample(timed, fewest)


def torch_microseconds(calls: Sequence[Callable[[], Any]], peer: str, stacked: int = 32) -> float:
    """The median time of a call, in rotation: on the GPU's clock for CUDA."""
    if peer == "cpu":
        return float(np.median(wall_microseconds(calls[0], SAMPLES[peer])))
    calls = [*calls] * max(stacked // len(calls), 1)
    graph = captured(calls)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / len(calls)

    sample(timed, 50)
    return float(np.median(sample(timed, SAMPLES[peer])))
