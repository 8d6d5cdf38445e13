"""Profiles from ETDump files, which ExecuTorch's event tracer writes.

Field numbers are those of its etdump_schema_flatcc.fbs. Times in the file are in nanoseconds.
"""

from __future__ import annotations

import json
import math
import re
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ...base import sizes
from ...base.errors import LabError
from ...base.files import Location, user_path
from ...base.text import counted
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...importers.pte import Data, Method
from ...importers.pte.files import Body, Call, DelegateCall, ForeignCall, Members, Stored
from ...importers.pte.flat import INT, READ_ERRORS, ULONG, Damaged, Table, part
from ...importers.pte.mapping import File
from ...measure.memory import MemoryReport
from ...measure.noise import Samples, median_and_spread
from ...measure.profile import Profile
from ...measure.sources import with_sources
from ..pte.memory import computed_memory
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
    memory: MemoryReport | None = None
    """What ET-VK allocates for the file that was run, computed from that file."""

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
    kind: Literal["shader", "staging", "cpu", "copy"]
    bytes: int = 0
    """Those of its op's tensors, at their largest sizes."""
    call: tuple[int, int] | None = None
    """The delegate and the op in it that a shader belongs to."""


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
    table = _table([rows[run] for run in chosen], method.graph, numbers)
    table = with_sources(table, method.graph.nodes)
    gpu, wall, _ = _samples([runs[run] for run in chosen])
    times = (*median_and_spread(gpu), *median_and_spread(wall))
    sized, memory = dict(numbers or {}), computed_memory(method)
    return DumpProfile(*times, table, device, sized, events=events, memory=memory)


def samples_of(runs: list[list[_Event]]) -> Samples:
    """The times of one call that was repeated, without the warm-up."""
    if not runs:
        raise LabError("The dump holds no run.")
    return _samples(runs[1:] or runs)


def _samples(runs: list[list[_Event]]) -> Samples:
    shaders = [[event.us for event in run if event.name.startswith("{")] for run in runs]
    wall = [next(event.us for event in run if event.name == "Method::execute") for run in runs]
    return Samples(
        np.array([sum(run) for run in shaders]) / 1000, np.array(wall) / 1000, len(shaders[0])
    )


def _choose_runs(rows: list[list[_Row]]) -> tuple[set[int], list[int]]:
    """The warm-up runs, and those to summarise: the most that ran the same shaders after one.

    A dump does not hold each run's shapes, but a run that compiles shaders has a new list of them.
    """
    alike: dict[tuple[Any, ...], list[int]] = {}
    for run, listed in enumerate(rows):
        alike.setdefault(tuple((row.node, row.kernel) for row in listed), []).append(run)
    most = max(reversed(alike.values()), key=len)
    return {runs[0] for runs in alike.values()}, most[1:] or most


def _table(runs: list[list[_Row]], graph: Graph, numbers: Mapping[str, int] | None) -> pd.DataFrame:
    """The columns of the lab's own profiles. A dump counts no operations."""
    notes = {"shader": "", "staging": "staging", "cpu": "on the CPU", "copy": "copy on the CPU"}
    rows = runs[0]
    us = pd.Series(np.median([[row.us for row in run] for run in runs], axis=0))
    # The shaders of one op share its bytes in proportion to their times.
    op_us = us.groupby([str(row.call or index) for index, row in enumerate(rows)]).transform("sum")
    used = _used_shares(graph, numbers)
    moved = us / op_us * [row.bytes * used.get(row.node, 1) for row in rows]
    return pd.DataFrame(
        {
            "node": [row.node or f"({row.kind})" for row in rows],
            "kernel": [row.kernel for row in rows],
            "us": us,
            "gb_per_s": moved.where(moved > 0) / us / 1000,
            "gflop_per_s": np.nan,
            "bytes": moved.fillna(0).round().astype(int),
            "flops": 0,
            "note": [notes[row.kind] for row in rows],
            "kind": [row.kind for row in rows],
        }
    )


def _used_shares(graph: Graph, numbers: Mapping[str, int] | None) -> dict[str | None, float]:
    """An event has the largest sizes. By node, how much of those a call with `numbers` uses."""

    def share(values: Sequence[Value]) -> float:
        size = sum(math.prod(v.shape) * v.dtype.itemsize for v in values if v.is_tensor)
        if not numbers or any(symbol.name not in numbers for symbol in sizes.symbols_in(size)):
            return 1
        return sizes.evaluate(size, numbers) / (sizes.largest(size) or 1)

    shares: dict[str | None, float] = {None: share([*graph.inputs, *graph.outputs])}
    return shares | {node.name: share([*node.inputs, *node.outputs]) for node in graph.nodes}


def _rows(events: list[_Event], method: Method) -> list[_Row]:
    calls = {call.id: call for call in method.body.calls}
    ran = {e.instruction for e in events if e.name in ("DELEGATE_CALL", "OPERATOR_CALL")}
    if not calls.keys() <= ran or (method.whole and ran != calls.keys()):
        made = counted(len(ran), "call")
        raise _OtherModel(f"it has {made} of delegates or CPU ops, and the model {len(calls)}")
    shaders: dict[int, list[_Event]] = {}
    for event in events:
        if event.name.startswith("{") and event.instruction in calls:
            shaders.setdefault(event.instruction, []).append(event)
    shader_rows = {at: _shader_rows(own, calls[at], method) for at, own in shaders.items()}
    rows = []
    for event in events:
        call, node = calls.get(event.instruction), method.nodes.get((event.instruction, None))
        if call is None:
            continue
        if event.name.startswith("{"):
            rows.append(shader_rows[call.id].pop(0))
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


def _shader_rows(events: list[_Event], delegate: Any, method: Method) -> list[_Row]:
    """A row for each shader that one delegate ran."""
    if not isinstance(delegate, DelegateCall):
        raise _OtherModel("it ran a shader where the model has no Vulkan delegate")
    body, rows = delegate.body, []
    by_id = {call.id: call for call in body.calls}
    by_order = dict(enumerate(body.calls))
    # Staging shaders come in the order of the tensors that they copy.
    staged = {
        is_input: [body.values[index] for index in ends if isinstance(body.values[index], Stored)]
        for is_input, ends in ((True, body.inputs), (False, body.outputs))
    }
    try:
        shaders = [json.loads(re.sub(r"(?<=[ \[])-?(inf|nan)\b", "null", e.name)) for e in events]
        for event, shader in zip(events, shaders, strict=True):
            kernel, operator = shader["kernel_name"], shader.get("operator")
            if operator is None or _STAGING.search(kernel):  # that operator is an unrelated one
                tensors = staged[kernel.startswith("nchw")]
                moved = 2 * _bytes(tensors.pop(0)) if tensors else 0
                rows.append(_Row(None, kernel, event.us, "staging", moved))
                continue
            if "delegate_node_id" in operator:
                own = by_id.get(operator["delegate_node_id"])
            else:
                # Up to 1.4, ops have only a running number, which goes on from the inputs' staging.
                first = shaders[0]["operator_id"] + shaders[0]["kernel_name"].startswith("nchw")
                own = by_order.get(shader["operator_id"] - first)
            if not isinstance(own, Call) or own.name != operator["name"]:
                found = own.name if isinstance(own, Call) else "nothing"
                raise _OtherModel(f"it ran {operator['name']} where the model has {found}")
            key, moved = (delegate.id, own.id), _op_bytes(own, operator.get("args", ()), body)
            rows.append(
                _Row(method.nodes.get(key, own.name), kernel, event.us, "shader", moved, key)
            )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LabError(f"A shader's event in the dump is damaged: {error!r}") from None
    return rows


def _op_bytes(call: Call, arguments: Sequence[Mapping[str, Any]], body: Body) -> int:
    """Of the tensors that it reads and writes, whose sizes in the event must be the model's."""
    tensors = set()
    for index, argument in zip(call.arguments, arguments, strict=False):
        stored, shape = body.values[index], argument.get("sizes")
        if isinstance(stored, Stored) and shape is not None and stored.shape != tuple(shape):
            raise _OtherModel(f"its {call.name} has {shape}, and the model's {list(stored.shape)}")
        tensors.update(stored.ids if isinstance(stored, Members) else [index])
    stored = (body.values[index] for index in tensors if index >= 0)
    return sum(_bytes(tensor) for tensor in stored if isinstance(tensor, Stored))


def _bytes(tensor: Stored) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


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
