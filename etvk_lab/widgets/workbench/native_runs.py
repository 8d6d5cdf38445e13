"""Runs on ExecuTorch's runtime, live or from an ETDump, in the form of the lab's own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ...base.errors import FallbackWarning, LabError
from ...base.files import Location
from ...etvk.pte.to_pte import LAB_ONLY_OPTIONS, open_runnable
from ...etvk.runtime.etdump import DumpProfile, read_etdump
from ...etvk.runtime.native import LEFT_ON_CPU, NativeCheck, NativeProgram
from ...etvk.runtime.runners import open_runner
from ...etvk.runtime.workarounds import workarounds
from ...measure.check import Check
from ...measure.tables import DispatchTable
from . import edits
from .runs import Run
from .setups import Setup
from .worker import Step


@dataclass(frozen=True, eq=False)
class Fault:
    """A check that blames a node. No runner stays open for it: `workarounds` opens its own."""

    setup: Setup
    check: NativeCheck
    runner: Location | None
    adb: bool | str | None
    cures: pd.DataFrame | None = None

    def workarounds(self, step: Step) -> pd.DataFrame:
        def on_try() -> None:
            step("Trying workarounds", 1 - 0.8 ** next(tries))  # their number is not known ahead

        assert self.check._trial
        tries = itertools.count(1)
        with contextlib.closing(open_runner(self.runner, self.adb)) as opened:
            trial = replace(self.check._trial, runner=opened)
            return workarounds(trial, str(self.check.first_bad), on_try)


@dataclass(frozen=True, eq=False, repr=False)
class NativeRun(Run):
    runtime = cpu_runtime = "ExecuTorch"
    staging_note = "with its staging shaders"
    latency_note = "ExecuTorch's shaders, and its ops and copies on the CPU. Warm-up is left out."
    no_traffic = "not counted for ExecuTorch"
    is_complete = True  # no verdict comes later

    applied: dict[str, Any]
    """The options of the export that ran."""
    fault: Fault | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.applied

    chosen_options = options

    @property
    def has_sizes(self) -> bool:
        return not (self.is_recording and self.sizes)


def _exportable(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in LAB_ONLY_OPTIONS}


def measure_natively(
    setup: Setup, runner: Location | None, adb: bool | str | None, step: Step
) -> NativeRun | Fault:
    """A fault comes alone if the runtime aborts, since nothing can then be timed."""
    graph = edits.with_options(setup.graph, _exportable(setup.graph.options))
    with contextlib.closing(open_runner(runner, adb)) as opened:
        step("Exporting", 0.15)
        method, settings, notes = open_runnable(graph, None, "forward", {})
        with NativeProgram(method, settings, opened, owns=True) as program:
            inputs = program.example_inputs(**setup.sizes)
            step("Checking on ExecuTorch", 0.4)
            check = program.check(*inputs)
            is_blamed = check.first_bad in set(check.table["node"])
            fault = Fault(setup, check, runner, adb) if is_blamed else None
            step("Timing on ExecuTorch", 0.8)
            try:
                profile = program.profile(*inputs)
            except LabError:
                if fault:
                    return fault
                if check.first_bad is None:
                    raise
                raise LabError(repr(check)) from None
    options = _exportable(vars(settings.options))
    return replace(_native_run(setup, profile, options, notes, check), fault=fault)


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
    assert profile.memory
    tensors = profile.memory.table
    stems = tensors["name"].str.replace(r" \([^()]*\)$", "", regex=True)  # as in "x (staging)"
    owners = {
        value.name: node.name
        for node in reversed(setup.graph.nodes)
        for value in (*node.inputs, *node.outputs)
        if value.kind in ("node", "constant")
    }
    return NativeRun(
        **vars(setup),
        profile=profile,
        check=check,
        memory=profile.memory,
        tensors=tensors.assign(owner=[owners.get(name, name) for name in stems]),
        dispatches=DispatchTable(table[table["kind"].isin(["shader", "staging"])]),
        members={name: (name,) for name in names},
        rewrites=None,
        on_cpu=dict.fromkeys(sorted(on_cpu), LEFT_ON_CPU),
        applied=options,
        notes=tuple(note for note in notes if not isinstance(note, FallbackWarning)),
    )
