"""Runs on ExecuTorch's runtime, live or from an ETDump, in the form of the lab's own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...base.errors import FallbackWarning, LabError
from ...base.files import Location
from ...etvk.pte.to_pte import LAB_ONLY_OPTIONS, open_runnable
from ...etvk.runtime.etdump import DumpProfile, read_etdump
from ...etvk.runtime.native import LEFT_ON_CPU, NativeProgram
from ...etvk.runtime.runners import open_runner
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
    applied: dict[str, Any]
    """The options of the export that ran."""
    notes: tuple[Warning, ...]
    """What did not take effect in the export."""

    @property
    def options(self) -> dict[str, Any]:
        return self.applied

    @property
    def has_sizes(self) -> bool:
        return self.check is not None or not self.sizes


def _exportable(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in LAB_ONLY_OPTIONS}


def measure_natively(
    setup: Setup, runner: Location | None, adb: bool | str | None, step: Step
) -> NativeRun:
    graph = edits.with_options(setup.graph, _exportable(setup.graph.options))
    with contextlib.closing(open_runner(runner, adb)) as opened:
        step("Exporting", 0.15)
        method, settings, notes = open_runnable(graph, None, "forward", {})
        with NativeProgram(method, settings, opened, owns=True) as program:
            inputs = program.example_inputs(**setup.sizes)
            step("Checking on ExecuTorch", 0.4)
            check = program.check(*inputs)
            step("Timing on ExecuTorch", 0.8)
            try:
                profile = program.profile(*inputs)
            except LabError:
                if check.first_bad is None:
                    raise
                raise LabError(repr(check)) from None  # it names the node that the runtime fails on
    return _native_run(setup, profile, _exportable(vars(settings.options)), notes, check)


def read_dump(setup: Setup, path: Location) -> NativeRun:
    """The dump may be of the file that was opened, or of an export with the present options.

    That its nodes match either says nothing of its layouts, so it never takes the toggles' values.
    """
    graph = edits.with_options(setup.graph, _exportable(setup.graph.options))
    options = dict.fromkeys(("storage", "packing", "precision"), "as exported")
    notes = [UserWarning("A dump has its file's settings. The toggles and sliders do not apply.")]
    if graph.file and graph.file.describes(graph) and graph.options:
        with contextlib.suppress(LabError):
            return _native_run(
                setup, read_etdump(path, edits.with_options(graph, {})), options, notes
            )
    return _native_run(setup, read_etdump(path, graph), options, notes)


def _native_run(
    setup: Setup,
    profile: DumpProfile,
    options: dict[str, Any],
    notes: Sequence[Warning],
    check: Check | None = None,
) -> NativeRun:
    table = profile.table
    names = {node.name for node in setup.graph.nodes}
    on_cpu = names & set(table["node"][table["kind"] == "cpu"])
    return NativeRun(
        **vars(setup),
        profile=profile,
        check=check,
        memory=None,
        tensors=pd.DataFrame(columns=["name", "owner", "allocated_bytes"]),
        dispatches=DispatchTable(table[table["kind"].isin(["shader", "staging"])]),
        members={name: (name,) for name in names},
        rewrites={},
        on_cpu=dict.fromkeys(sorted(on_cpu), LEFT_ON_CPU),
        applied=options,
        notes=tuple(note for note in notes if not isinstance(note, FallbackWarning)),
    )
