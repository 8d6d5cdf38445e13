"""What the page shows of the selected node or tensor."""

from __future__ import annotations

import math
import warnings

import torch

from ...base import dtypes, sizes
from ...base.options import Layout
from ...base.text import show_bytes, show_microseconds, show_number
from ...codegen.formats import padding_multiples
from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from ...measure.accesses import Accesses
from ..base import Payload
from .fills import fill_of
from .palette import node_fields
from .runs import Run
from .setups import Setup
from .traffic import Counts, report_of, show_moved
from .worker import Worker

_ROWS_SHOWN = _COLUMNS_SHOWN = _READERS_SHOWN = 8


def selection(graph: Graph, name: str | None) -> tuple[Node | None, Value | None]:
    """The node and the value that a name stands for. A node stands for its first result too."""
    value = graph.values.get(name or "")
    for node in graph.nodes:
        if node.name == name or value in node.outputs:
            return node, value or next(iter(node.outputs), None)
    return None, value


def place_of(node: Node) -> str:
    """Where the user's model has it."""
    return ", ".join(filter(None, (node.module, node.line)))


def inspected(graph: Graph, name: str | None, run: Run | None, counts: Counts) -> Payload:
    """`run` is None unless it is of this very graph."""
    node, value = selection(graph, name)
    subject = node or value
    if subject is None:
        return {}
    shown: Payload = {"name": subject.name, "value": value and _value(graph, value, run)}
    if node:
        return shown | {
            "kind": node.op.name.removesuffix(".default"),
            "place": place_of(node),
            "fields": node_fields(node),
            "results": [result.name for result in node.outputs],
            **(_measured(node, run, report_of(counts, run)) if run else {}),
        }
    assert value
    if not value.is_tensor:
        return shown | {"kind": "scalar"}
    shape = (f"{n}<={n.max}" if isinstance(n, sizes.Dim) else str(n) for n in value.shape)
    declared = {"kind": value.kind, "shape": ", ".join(shape), "dtype": dtypes.name(value.dtype)}
    if value.kind == "constant" and value.data is not None:
        declared["fill"] = fill_of(value.data)
    return shown | {"kind": value.kind, "declared": declared}


def _value(graph: Graph, value: Value, run: Run | None) -> Payload:
    layout = graph.options.get("layouts", {}).get(value.name, Layout())
    multiples = padding_multiples(value.shape, layout.pad)
    stored = ""
    if run and not run.memory.computed and value.is_tensor:
        rows = run.tensors[run.tensors["name"] == value.name]
        stored = "Has no memory of its own: it is fused away, a view, repacked or unused."
        for row in rows.head(1).itertuples():
            stored = (
                f"Stored in a {row.packing}-packed {row.dtype} {row.storage} of "
                f"{list(row.padded_shape)}: {show_bytes(rows['allocated_bytes'].sum())}"
                f"{f' ({row.note})' if row.note else ''}."
            )
    return {
        "name": value.name,
        "type": value.type,
        "tensor": value.is_tensor,
        "readers": [node.name for node in graph.nodes if value in node.inputs][:_READERS_SHOWN],
        "output": value in graph.outputs,
        "storage": layout.storage,
        "packing": layout.packing,
        "axes": [
            {"size": str(n), "multiple": m} for n, m in zip(value.shape, multiples, strict=True)
        ],
        "stored": stored,
        "other_runtime": run.runtime if run and run.runtime != Setup.runtime else "",
    }


def _measured(node: Node, run: Run, traffic: Accesses | None) -> Payload:
    hosts = [host for host, members in run.members.items() if node.name in members]
    partners = {name: None for host in hosts for name in run.members[host] if name != node.name}
    notes = []
    if reason := run.on_cpu.get(node.name):
        text = f"Runs in {run.cpu_runtime} on the CPU: {reason}."
        notes.append({"tone": "warning", "text": text})
    verdicts = run.check.table.itertuples() if run.check else ()
    for row in (row for row in verdicts if row.node == node.name):
        if not row.ok:
            notes.append({"tone": "bad", "text": f"Differs from PyTorch: {row.note}."})
        elif not math.isnan(row.own_error):
            text = (
                f"Matches PyTorch: error {row.own_error:.2g}, or {row.total_error:.2g} end to end."
            )
            notes.append({"tone": "good", "text": text})
    table = run.profile.by_shader()
    counted = traffic.dispatches.groupby(level=0) if traffic else ()
    moved = {index: show_moved(row) for index, row in counted if row["node"].iloc[0] in hosts}
    dispatches = [
        {
            "index": index if run.dispatches.has_sources else None,
            "kernel": row["shader"],
            "note": row["note"] or _rate(row["gb_per_s"]),
            "traffic": moved.get(index, ""),
            "time": show_microseconds(row["us"]),
        }
        for index, row in table[table["node"].isin(hosts)].iterrows()
    ]
    return {"notes": notes, "partners": list(partners), "dispatches": dispatches}


def _rate(gb_per_s: float) -> str:
    return "" if math.isnan(gb_per_s) else f"{show_number(gb_per_s)} GB/s"


def values(worker: Worker, setup: Setup, name: str) -> Payload:
    """A value's elements for a run's inputs, and any warnings about where they came from."""
    if (value := setup.graph[name]).kind == "constant":
        return _preview(value.data, [])
    program = worker.program_as_new(setup)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as log:
        elements = program.read(name, *program.example_inputs(**setup.sizes))
    return _preview(elements, [str(warning.message) for warning in log])


def _preview(elements: object, notes: list[str]) -> Payload:
    """A tensor's first matrix, cut to a corner, and statistics of the whole."""
    tensor = torch.as_tensor(elements)
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.numel():
        return {"summary": "It is empty.", "rows": [], "notes": notes}
    finite = tensor[tensor.isfinite()].double()
    facts = [str(list(tensor.shape))]
    if finite.numel():
        facts.append(f"from {finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.3g}")
    if finite.numel() < tensor.numel():
        facts.append(f"{tensor.numel() - finite.numel():,} NaN or infinite")
    leading = (0,) * max(tensor.dim() - 2, 0)
    corner = torch.atleast_2d(tensor[leading])[:_ROWS_SHOWN, :_COLUMNS_SHOWN]
    ends = (f":{length}" for length in corner.shape[2 - min(tensor.dim(), 2) :])
    form = ".3g" if tensor.is_floating_point() else "d"
    return {
        "summary": ", ".join(facts),
        "corner": f"[{', '.join([*map(str, leading), *ends])}]",
        "rows": [[format(number, form) for number in row] for row in corner.tolist()],
        "notes": notes,
    }
