"""ET-VK's time for the graph of one custom op, or of the plain ops that it replaces."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch

from ...base.errors import FallbackWarning, LabError
from ...base.options import Options
from ...graph.graph import Graph
from ...measure.noise import median_and_spread
from .native import native
from .runners import Runner


@contextlib.contextmanager
def _without_exported_patterns() -> Iterator[None]:
    """An exported op's module adds a pattern, which would replace the plain ops."""
    patterns = getattr(
        sys.modules.get("executorch.backends.vulkan.patterns"), "fusable_patterns", {}
    )
    hidden = {
        name: patterns.pop(name)
        for name, entry in [*patterns.items()]
        if not entry.create_replacement_fn.__module__.startswith("executorch.")
    }
    try:
        yield
    finally:
        patterns.update(hidden)


def time_natively(
    graph: Graph, inputs: Sequence[torch.Tensor], runner: Runner, options: Options
) -> tuple[int, float, float]:
    """How many shaders run, apart from staging, and their median and spread in microseconds."""
    chosen = {
        name: getattr(options, name) for name in ("storage", "packing", "precision", "limits")
    }
    with _without_exported_patterns(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        program = native(graph, runner, **chosen)
    with program:
        profile = program.profile(*inputs)
        # The copy back into an input that is written in place is a kind of staging.
        on_cpu = {*profile.table["kernel"][profile.table["kind"] == "cpu"]} - {"native_call_copy_"}
        if on_cpu:
            raise LabError(f"ExecuTorch leaves {', '.join(sorted(on_cpu))} on the CPU.")
        if not (report := program.check(*inputs)).ok:
            raise LabError(f"Its result is wrong: {report.problem}")
    events = profile.events[~profile.events["warm_up"] & profile.events["node"].notna()]
    if events.empty:
        raise LabError("It runs no shader.")
    runs = events.groupby("run")["us"]
    return int(runs.size().max()), *median_and_spread(runs.sum().to_numpy())
