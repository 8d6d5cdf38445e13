"""Profiles from ETDump files, which ExecuTorch's event tracer writes.

Field numbers are those of its etdump_schema_flatcc.fbs. Times in the file are in nanoseconds.
"""

from __future__ import annotations

import json
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...base.errors import LabError
from ...base.files import Location, user_path
from ...base.text import counted
from ...importers.pte import Data, Method
from ...importers.pte.files import Call, DelegateCall, ForeignCall, Stored
from ...importers.pte.flat import INT, READ_ERRORS, ULONG, Damaged, Table, part
from ...importers.pte.mapping import File
from ...measure.profile import Profile, median_and_spread
from ..pte.to_pte import Model, open_method

_STAGING = re.compile(r"^nchw_to_|_to_nchw")
_COPIES = {"ETVK_COPY_INPUTS": "copy inputs", "ETVK_COPY_OUTPUTS": "copy outputs"}
_CPU_OP = "native_call_"


@dataclass(frozen=True, repr=False)
class DumpProfile(Profile):
    """A profile from ExecuTorch's runtime. Its `gpu_ms` is the sum of a run's shaders.

    `table` also has the CPU's ops and copies, which its column `kind` tells from the shaders.
    """

    events: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each shader in each run, the warm-up included. A staging shader has no `node`."""

    @property
    def dispatch_count(self) -> int:
        return int(self.table["kind"].isin(["shader", "staging"]).sum())


class _Event(NamedTuple):
    name: str
    instruction: int
    us: float


class _Row(NamedTuple):
    node: str | None
    kernel: str
    us: float
    kind: str
    """One of "shader", "staging", "cpu" and "copy"."""


class _OtherModel(Exception):
    """An event does not match the method. It says how."""


def read_etdump(
    path: Location,
    graph: Model,
    *,
    device: str | None = None,
    data: Data = None,
    method: str = "forward",
    **options: Any,
) -> DumpProfile:
    """The profile in an ETDump, under the names of the graph's nodes.

    `graph` is the `.pte` that was run, the graph loaded from it, or the graph that
    `to_pte(**options)` wrote it from. A dump does not name its device, so `device` can.
    """
    path = user_path(path)
    runs = read_runs(path)
    found, *_ = open_method(graph, data, method, options)
    return profile_of(runs, found, device or f"the device that recorded {path.name}", path.name)


def read_runs(path: Path) -> list[list[_Event]]:
    """The events of each run. The dump's first block, which is the loading, is left out."""
    file = File(path).bytes
    if bytes(file[8:12]) != b"ED00":
        raise LabError(f"{path} is not an ETDump, or is cut: it lacks the mark ED00.")
    try:
        root = Table.root(part(file, 4, struct.unpack_from("<I", file)[0]))
        blocks = [list(_events(block)) for block in root.tables(1)]
    except READ_ERRORS as error:
        cause = error if isinstance(error, Damaged) else "an offset in it is impossible"
        raise LabError(f"{path} is cut or corrupted: {cause}. Copy or record it again.") from error
    return [events for events in blocks if any(e.name == "Method::execute" for e in events)]


def _events(block: Table) -> Iterator[_Event]:
    for event in block.tables(3):
        if timed := event.table(0):
            nanoseconds = timed.number(7, ULONG) - timed.number(6, ULONG)
            yield _Event(
                timed.text(4) or timed.text(0), timed.number(2, INT, -1), nanoseconds / 1e3
            )


def profile_of(
    runs: list[list[_Event]],
    method: Method,
    device: str,
    label: str,
    numbers: Mapping[str, int] | None = None,
) -> DumpProfile:
    """`label` is what messages call the dump."""
    if not any(event.name.startswith("{") for events in runs for event in events):
        raise LabError(
            f"{label} has no shader events. They come from a Vulkan delegate that has run, in a "
            "runtime built with EXECUTORCH_ENABLE_EVENT_TRACER=ON."
        )
    try:
        rows = [_rows(events, method) for events in runs]
    except _OtherModel as error:
        raise LabError(
            f"{label} was recorded from another model, or from another export of this one: "
            f"{error}. Pass the .pte that was run."
        ) from None
    warm_ups, chosen = _choose_runs(rows)
    if chosen[0] in warm_ups:
        warnings.warn(
            f"{label} has no run after the warm-up, so its times include compiling the shaders. "
            "Record it with --num_executions=5.",
            stacklevel=3,
        )
    events = pd.DataFrame(
        [
            (run, row.node, row.kernel, row.us, run in warm_ups)
            for run, listed in enumerate(rows)
            for row in listed
            if row.kind in ("shader", "staging")
        ],
        columns=["run", "node", "kernel", "us", "warm_up"],
        dtype=object,  # so that a missing node stays None
    ).astype({"run": int, "us": float, "warm_up": bool})
    gpu = events.groupby("run")["us"].sum()[chosen].to_numpy() / 1000
    wall = [next(e.us for e in runs[run] if e.name == "Method::execute") / 1000 for run in chosen]
    table = _table([rows[run] for run in chosen])
    times = (*median_and_spread(gpu), *median_and_spread(np.array(wall)))
    return DumpProfile(*times, table, device, dict(numbers or {}), events=events)


def _choose_runs(rows: list[list[_Row]]) -> tuple[set[int], list[int]]:
    """The warm-up runs, and those to summarise: the most that ran the same shaders after one.

    A dump does not hold each run's shapes, but a run that compiles shaders has a new list of them.
    """
    alike: dict[tuple[Any, ...], list[int]] = {}
    for run, listed in enumerate(rows):
        alike.setdefault(tuple((row.node, row.kernel) for row in listed), []).append(run)
    most = max(reversed(alike.values()), key=len)
    return {runs[0] for runs in alike.values()}, most[1:] or most


def _table(runs: list[list[_Row]]) -> pd.DataFrame:
    """The columns of the lab's own profiles. A dump counts neither bytes nor operations."""
    notes = {"shader": "", "staging": "staging", "cpu": "on the CPU", "copy": "copy on the CPU"}
    return pd.DataFrame(
        {
            "node": [row.node or f"({row.kind})" for row in runs[0]],
            "kernel": [row.kernel for row in runs[0]],
            "us": np.median([[row.us for row in rows] for rows in runs], axis=0),
            **dict.fromkeys(("gb_per_s", "gflop_per_s"), np.nan),
            **dict.fromkeys(("bytes", "flops"), 0),
            "note": [notes[row.kind] for row in runs[0]],
            "kind": [row.kind for row in runs[0]],
        }
    )


def _rows(events: list[_Event], method: Method) -> list[_Row]:
    calls = {call.id: call for call in method.body.calls}
    ran = {e.instruction for e in events if e.name in ("DELEGATE_CALL", "OPERATOR_CALL")}
    if not calls.keys() <= ran or (method.whole and ran != calls.keys()):
        made = counted(len(ran), "call")
        raise _OtherModel(f"it has {made} of delegates or CPU ops, and the model {len(calls)}")
    operators = {
        (call.id, inner.id): inner
        for call in calls.values()
        if isinstance(call, DelegateCall)
        for inner in call.body.calls
    }
    rows = []
    for event in events:
        call, node = calls.get(event.instruction), method.nodes.get((event.instruction, None))
        if call is None:
            continue
        if event.name.startswith("{"):
            rows.append(_shader_row(event, call, operators, method))
        elif event.name in _COPIES:
            rows.append(_Row(None, _COPIES[event.name], event.us, "copy"))
        elif event.name.startswith(_CPU_OP):
            if not isinstance(call, Call):
                raise _OtherModel(f"it has {event.name} where the model has a delegate")
            rows.append(_Row(node, event.name, event.us, "cpu"))
        elif event.name == "DELEGATE_CALL" and isinstance(call, ForeignCall):
            rows.append(_Row(node, call.backend, event.us, "cpu"))
    _check_outputs_were_made(rows, method)
    return rows


def _shader_row(event: _Event, call: Any, operators: Mapping[Any, Any], method: Method) -> _Row:
    try:
        shader = json.loads(re.sub(r"(?<=[ \[])-?(inf|nan)\b", "null", event.name))
        kernel, operator = shader["kernel_name"], shader.get("operator")
    except (ValueError, LookupError):
        raise LabError(f"A shader's event in the dump is damaged: {event.name[:80]}") from None
    if not isinstance(call, DelegateCall):
        raise _OtherModel(f"it ran {kernel} where the model has no Vulkan delegate")
    if operator is None or _STAGING.search(kernel):  # that operator would be an unrelated one
        return _Row(None, kernel, event.us, "staging")
    if "delegate_node_id" not in operator:
        raise LabError("The dump's shader events name no node. Record it with a newer ExecuTorch.")
    key = (call.id, operator["delegate_node_id"])
    own = operators.get(key)
    if own is None or own.name != operator["name"]:
        found = own.name if own else "nothing"
        raise _OtherModel(f"it ran {operator['name']} where the model has {found}")
    for index, argument in zip(own.arguments, operator.get("args", ()), strict=False):
        stored, shape = call.body.values[index], argument.get("sizes")
        if isinstance(stored, Stored) and shape is not None and stored.shape != tuple(shape):
            raise _OtherModel(f"its {own.name} has {shape}, and the model's {list(stored.shape)}")
    return _Row(method.nodes.get(key, own.name), kernel, event.us, "shader")


def _check_outputs_were_made(rows: list[_Row], method: Method) -> None:
    """A dump of a model's first nodes matches at every event, but stops too soon."""
    seen = {row.node for row in rows}
    for delegate in method.body.calls:
        if isinstance(delegate, DelegateCall):
            body = delegate.body
            for call in body.calls:
                assert isinstance(call, Call)
                result, node = call.arguments[-1], method.nodes.get((delegate.id, call.id))
                computed = isinstance(body.values[result], Stored) and result in body.outputs
                if computed and node and node not in seen and "prepack" not in call.name:
                    raise _OtherModel(f"it has no shader for {node}")
