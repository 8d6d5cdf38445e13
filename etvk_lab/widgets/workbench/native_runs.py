"""Runs on ExecuTorch's runtime, live or from an ETDump, in the form of the lab's own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ...base.errors import FallbackWarning, LabError
from ...base.files import Location
from ...etvk.pte.to_pte import LAB_ONLY_OPTIONS, open_runnable, write_pte
from ...etvk.runtime.etdump import DumpProfile, read_etdump
from ...etvk.runtime.native import NativeProgram
from ...etvk.runtime.runners import open_runner
from ...graph.graph import Graph
from ...measure.check import Check
from ...measure.tables import DispatchTable
from . import edits
from .runs import Run
from .setups import Setup
from .worker import Step


@dataclass(frozen=True, eq=False, repr=False)
class NativeRun(Run):
    """ExecuTorch reports no memory, and a dump holds no results to check."""

    is_native = True
    notes: tuple[Warning, ...] = ()
    """What did not take effect in the export."""

    @property
    def has_sizes(self) -> bool:
        return self.check is not None or not self.sizes


def _exportable(graph: Graph) -> Graph:
    kept = {name: value for name, value in graph.options.items() if name not in LAB_ONLY_OPTIONS}
    return edits.with_options(graph, kept)


def save_pte(graph: Graph, path: Location) -> list[Warning]:
    """What did not take effect. The Workbench's own device and staged attention are no news."""
    return write_pte(graph, path, {"attention": "auto", "device": None})


def measure_natively(
    setup: Setup, runner: Location | None, adb: bool | str | None, step: Step
) -> NativeRun:
    with contextlib.closing(open_runner(runner, adb)) as opened:
        step("Exporting", 0.15)
        method, settings, notes = open_runnable(_exportable(setup.graph), None, "forward", {})
        with NativeProgram(method, settings, opened, owns=True) as program:
            inputs = program.example_inputs(**setup.sizes)
            step("Checking on ExecuTorch", 0.4)
            check = program.check(*inputs)
            step("Timing on ExecuTorch", 0.8)
            try:
                return _native_run(setup, program.profile(*inputs), check, notes)
            except LabError:
                if check.ok:
                    raise
                raise LabError(repr(check)) from None  # it names the node that the runtime fails on


def read_dump(setup: Setup, path: Location) -> NativeRun:
    """The dump may be of the file that was opened, or of an export with the present options."""
    graph = _exportable(setup.graph)
    if graph.file and graph.file.describes(graph) and graph.options:
        with contextlib.suppress(LabError):
            return _native_run(setup, read_etdump(path, edits.with_options(graph, {})))
    return _native_run(setup, read_etdump(path, graph))


def _native_run(
    setup: Setup, profile: DumpProfile, check: Check | None = None, notes: Sequence[Warning] = ()
) -> NativeRun:
    table = profile.table
    names = {node.name for node in setup.graph.nodes}
    on_cpu = names & set(table["node"][table["kind"] == "cpu"])
    return NativeRun(
        setup.graph,
        dict(setup.sizes),
        profile,
        check,
        memory=None,
        tensors=pd.DataFrame(columns=["name", "owner", "allocated_bytes"]),
        dispatches=DispatchTable(table[table["kind"].isin(["shader", "staging"])]),
        members={name: (name,) for name in names},
        on_cpu=dict.fromkeys(sorted(on_cpu), "ExecuTorch leaves it there; see lab.explain"),
        notes=tuple(note for note in notes if not isinstance(note, FallbackWarning)),
        source=setup.source,
        fingerprint=setup.fingerprint,
    )
