"""An op's time beside that of the nodes which it replaces, of another op, and of ET-VK."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch

from ..base.errors import LabError
from ..base.files import Location
from ..etvk.runtime.op_timing import time_natively
from ..etvk.runtime.runners import Runner, open_runner
from ..graph.graph import Graph
from ..measure.noise import Samples, in_turn, pooled
from ..measure.op_reports import (
    BUILT_IN,
    CUSTOM,
    ETVK_EXPORTED,
    ETVK_PLAIN,
    UNFUSED,
    Comparison,
    Verification,
)
from ..measure.profile import samples
from ..program import rewrite
from ..runtime.executor import Executor
from .fusing import traced
from .trials import Request, running
from .verify import verify

_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


class _Row(NamedTuple):
    dispatches: int
    us: float
    spread_us: float
    bytes: float = math.nan
    flops: float = math.nan


def _timed(runs: dict[str, tuple[Executor, Request]]) -> dict[str, _Row]:
    taken: dict[str, list[Samples]] = {label: [] for label in runs}
    for label in in_turn([*runs]):
        executor, request = runs[label]
        taken[label].append(samples(executor, request.inputs))
    rows = {}
    for label, (executor, _) in runs.items():
        dispatches = executor.specialization(executor.dims).dispatches
        moved = sum(int(dispatch.bytes_moved) for dispatch in dispatches)
        flops = sum(int(dispatch.flops) for dispatch in dispatches)
        times = pooled(taken[label])
        median, spread = 1000 * times["gpu_ms"], 1000 * times["gpu_spread_ms"]
        rows[label] = _Row(len(dispatches), median, spread, moved, flops)
    return rows


def _in_the_lab(own: Request, other: Request | None, notes: list[str]) -> dict[str, _Row]:
    runs: dict[str, tuple[Executor, Request]] = {}
    with contextlib.ExitStack() as stack:

        def add(label: str, graph: Graph, request: Request, fuse: bool = False) -> None:
            executor = running(graph, replace(request.options, fuse=fuse))
            runs[label] = stack.enter_context(executor), request

        try:
            plain = traced(own.kernel.reference, own.arguments, own.kernel.prepack)
            add(UNFUSED, plain, own)
            add(BUILT_IN, plain, own, fuse=True)
        except LabError as error:
            notes.append(f"The function's own ops have no GPU time to compare with. {error}")
            runs.clear()
        if other:
            add(other.kernel.name, other.graph(), other)
        add(CUSTOM, own.graph(), own)
        return _timed(runs)


def _plain_for_etvk(own: Request) -> tuple[Graph, list[torch.Tensor]]:
    """ET-VK takes a layer's weight and bias only as constants, and needs an output."""
    reference, device = own.kernel.reference, own.options.device
    whole = rewrite(traced(reference, own.arguments), {"decomposed_rms_norm"}, device=device).after
    used = [node.arguments.get(key) for node in whole.nodes for key in _PARAMETERS]
    names = zip(reference.tensors, whole.inputs, strict=True)
    constants = {*own.kernel.prepack, *(name for name, value in names if value in used)}
    graph = traced(reference, own.arguments, constants)
    if not graph.outputs:
        graph.output(*graph.written)
    return graph, [own.arguments[name] for name in reference.tensors if name not in constants]


def _in_etvk(own: Request, runner: Runner, exported: object, notes: list[str]) -> dict[str, _Row]:
    name, rows = own.kernel.name, {}
    graphs = {ETVK_PLAIN: lambda: _plain_for_etvk(own)}
    if exported:
        graphs[ETVK_EXPORTED] = lambda: (own.graph(str(exported)), own.inputs)
    else:
        notes.append(f"To time the exported op too, import {name}_etvk first.")
    for label, graph in graphs.items():
        try:
            rows[label] = _Row(*time_natively(*graph(), runner, own.options))
        except LabError as error:
            lacks = label == ETVK_EXPORTED and "Missing operator" in str(error)
            reason = "The runner was built without it." if lacks else " ".join(str(error).split())
            notes.append(f'"{label}" has no time. {reason}')
    if rows:
        notes.append(f"ET-VK's times are sums of shaders, on {runner.device}.")
    return rows


def _verified(request: Request) -> Verification:
    return verify(request.kernel, request.constants, request.trials(every_layout=False))


def compare(
    own: Request,
    other: Request | None,
    runner: Location | None,
    adb: bool | str | None,
    exported: object,
) -> Comparison:
    """`exported` is the PyTorch op that an export of this one defines, if that is imported."""
    if other and not (report := _verified(other)):
        raise LabError(f"The op in against= is wrong, so it has no speed: {report!r}")
    notes: list[str] = []
    opened = open_runner(runner, adb) if runner is not None or adb else None
    with contextlib.closing(opened) if opened else contextlib.nullcontext():
        verification = _verified(own)
        rows = _in_the_lab(own, other, notes) if verification.ok else {}
        if rows and opened:
            rows |= _in_etvk(own, opened, exported, notes)
    table = pd.DataFrame(rows.values(), index=[*rows], columns=_Row._fields)
    # The lab cannot count a body's arithmetic, so every row is credited with the plain ops'.
    table["flops"] = table["flops"].get(UNFUSED, math.nan)
    table["gb_per_s"] = table["bytes"] / table["us"] / 1000
    table["gflop_per_s"] = table["flops"] / table["us"] / 1000
    shapes, against = own.kernel.reference.show(own.arguments), other and other.kernel.name
    return Comparison(verification, table, shapes, own.options, " ".join(notes), against)
