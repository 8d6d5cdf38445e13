"""The most that a device was seen to do: the two edges of a roofline."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..base.options import Options
from ..gpu.commands import SUBMISSION_S
from ..gpu.device import Device, open_device
from ..graph.graph import Graph
from ..runtime.executor import Executor
from .inputs import seeded_inputs
from .profile import time_on_gpu

_LARGEST_SIDE = 4096


@dataclass(frozen=True)
class RooflinePeaks:
    gb_per_s: float
    """A copy between buffers too large for any cache, counting bytes read and written."""
    gflop_per_s: float
    """The lab's own large matrix product: in fp16 on a GPU, and in fp32 on a CPU driver."""
    device: str


def _microseconds(device: Device, graph: Graph) -> float:
    options = Options(fuse=False, fallback="error", device=device.adapter.index)
    with Executor(graph, options) as executor:
        return time_on_gpu(executor, seeded_inputs(executor))[0]


def _product_microseconds(device: Device, side: int, dtype: torch.dtype) -> float:
    graph = Graph()
    graph.output(graph.op("linear", *(graph.input(name, (side, side), dtype) for name in "xw")))
    return _microseconds(device, graph)


@functools.cache
def _measure(device: Device) -> RooflinePeaks:
    software = device.adapter.kind == "CPU"
    elements = min(2 ** (22 if software else 26), device.adapter.capabilities.max_buffer_bytes // 4)
    copy = Graph()
    copy.output(copy.op("clone", copy.input("x", (elements,))))
    side, dtype = (256, torch.float32) if software else (1024, torch.float16)
    product = _product_microseconds(device, side, dtype)
    # Twice the side is eight times the work, and one dispatch cannot be split among submissions.
    while not software and side < _LARGEST_SIDE and 8 * product < SUBMISSION_S * 1e6:
        side *= 2
        product = _product_microseconds(device, side, dtype)
    return RooflinePeaks(
        8 * elements / _microseconds(device, copy) / 1000,
        2 * side**3 / product / 1000,
        device.adapter.label,
    )


def roofline_peaks(device: int | str | None = None) -> RooflinePeaks:
    """Measured once in a process."""
    return _measure(open_device(device))
