"""Times a product, for what Vulkan does not tell: whether matrices are emulated, and the cores."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..base.capabilities import Capabilities
from ..base.files import replacing
from ..base.options import Options
from ..compiler.lowering import Plan, lower
from ..compiler.partition import partition
from ..gpu.cache import cache_folder
from ..gpu.commands import Commands
from ..gpu.device import Device
from ..graph.graph import Graph
from ..ops.tilings import PLAIN_TILES
from .persistent import PersistentTensors
from .specialization import Specialization

_SIDE = 1024  # enough to fill a laptop's GPU, in a tenth of a second on a slow one
_ROUNDS = 5
_LEAST_SECONDS = 1e-6  # a coarse clock may not tick at all


class ProductTimes(NamedTuple):
    """Seconds for one fp16 product."""

    matrices: float
    tiles: float


def without_matrices(capabilities: Capabilities) -> Capabilities:
    return replace(capabilities, cooperative_matrix=None, cooperative_matrix2=False)


def emulates_matrices(device: Device, capabilities: Capabilities) -> bool:
    """Whether the kernel for subgroup matrices would be chosen, and is slower than plain tiles."""
    if not capabilities.cooperative_matrix or capabilities.cooperative_matrix2:
        return False
    # A CPU driver is there to run a GPU's kernels, whichever would be the faster on it.
    if device.adapter.kind == "CPU" or not device.timestamp_bits:
        return False
    times = product_times(device)
    return times.matrices > times.tiles


def with_cores(device: Device, capabilities: Capabilities) -> Capabilities:
    """Where the driver gives no count, as many of an H100's cores as would be about as fast."""
    if device.adapter.cores or not device.timestamp_bits:
        return capabilities
    tile = PLAIN_TILES[0]
    one_core = tile.microseconds * 1e-6 * _SIDE**3 / (tile.rows * tile.columns * 64)
    # A power of two, so that noise seldom changes which kernels are chosen.
    doublings = round(math.log2(one_core / product_times(device).tiles))
    return replace(capabilities, cores=2 ** min(max(doublings, 0), 8))


@functools.cache
def product_times(device: Device) -> ProductTimes:
    """Measured once for a driver and these kernels, and kept on disk."""
    graph = Graph()
    operands = (graph.input(name, (_SIDE, _SIDE), torch.float16) for name in "xw")
    graph.output(graph.op("linear", *operands))
    own = replace(device.adapter.capabilities, cooperative_matrix2=False)
    plans = [lower(partition(graph, Options(), c), {}, {}) for c in (own, without_matrices(own))]
    sources = "".join(dispatch.shader.source for plan in plans for dispatch in plan.dispatches)
    digest = hashlib.sha256((device.adapter.cache_key + sources).encode()).hexdigest()[:32]
    path = cache_folder() / f"matrices-{digest}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return ProductTimes(*map(float, json.loads(path.read_bytes())))
    recordings = [_recording(device, plan) for plan in plans]
    # They take turns, so that rising clocks favour neither.
    rounds = [[_seconds(commands) for commands in recordings] for _ in range(_ROUNDS)]
    times = ProductTimes(*map(min, zip(*rounds, strict=True)))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(times))
    return times


def _recording(device: Device, plan: Plan) -> Commands:
    """The dispatches alone, over random operands."""
    limits = device.adapter.capabilities.max_workgroup_count
    specialization = Specialization(device, plan, PersistentTensors(device), (), limits, True)
    specialization.bind(specialization.storage.allocate(), None)
    halves = specialization.staging.buffer.bytes.view(np.float16)
    halves[:] = np.random.default_rng(0).random(len(halves), np.float32)
    (segment,) = plan.segments
    specialization.record(segment, {}).run()
    commands = Commands(device, timestamps=2)
    commands.timestamp()
    for phase in specialization.schedule.phases[segment]:
        specialization.record_phase(commands, phase, {})
    commands.timestamp()
    return commands.finish()


def _seconds(commands: Commands) -> float:
    """By the GPU's clock. The host's would count the wait behind other programs' work."""
    commands.run()
    return max(commands.intervals()[0] * 1e-6, _LEAST_SECONDS)
