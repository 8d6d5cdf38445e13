"""What the lab's own runtime does in a call, as the judge needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..graph.arguments import Input
from ..graph.isolation import isolated
from ..graph.nodes import Node, Value
from ..runtime.capture import capture
from ..runtime.executor import Executor
from .node_check import NodeCheck, Observation, Row
from .reference import Tensors


def rounds_to_half(executor: Executor) -> bool:
    return bool(executor.partition.options.precision) and executor.partition.device.fp16


def observe(executor: Executor, inputs: Sequence[Input]) -> Observation:
    """Run a call's real dispatches, and leave the state as it was."""
    partition, graph = executor.partition, executor.partition.original
    with executor.trial(inputs) as (call, specialization):
        start = {value: tensor.clone() for value, tensor in call.tensors.items()}
        start |= executor.read_state()
        captured = capture(executor, call, specialization, specialization.plan.results)
        outputs = zip(graph.outputs, executor.outputs(call), strict=True)
    captured_by_host: dict[str, Tensors] = defaultdict(dict)
    for (name, value), tensor in captured.items():
        captured_by_host[name][value] = tensor
    stored: dict[tuple[str, Value], torch.Tensor] = {}
    groups = {}
    for host in partition.graph.nodes:
        for node in host.originals:
            stored |= {(node.name, v): tensor for v, tensor in captured_by_host[host.name].items()}
            if len({*host.originals}) > 1:
                groups[node.name] = host.name
    written = {value for node in graph.nodes for value in node.mutated}
    from_pytorch = {
        value: call.tensors[value]
        for node in graph.nodes
        for value in node.outputs
        if node.name in partition.reasons and value in call.tensors and value not in written
    }
    half = rounds_to_half(executor)
    return Observation(
        dict(call.numbers),
        start,
        stored,
        {value: tensor.to_dense() for value, tensor in outputs if value.is_tensor},
        from_pytorch,
        partition.reasons,
        groups,
        half,
        partition.wide if half else (),
    )


def first_wrong(executor: Executor, run: NodeCheck) -> str | None:
    """Marks every member of each fused group that fails, and gives the first node that is wrong."""
    rows = list(run.rows.values())
    faults = {row.fused_into: row.note for row in reversed(rows) if row.fused_into and not row.ok}
    for row in rows:
        if row.fused_into in faults and row.ok:
            row.ok, row.note = False, f"its fused group is wrong: {faults[row.fused_into]}"
    first = next((row for row in rows if not row.ok), None)
    if first is None or not first.fused_into:
        return first.node if first else None
    last = max(index for index, row in enumerate(rows) if row.fused_into == first.fused_into)
    for node, row in list(run.rows.items())[: last + 1]:
        if not row.fused_into and not row.ok:  # it stands between the group's members
            return row.node
        if row.fused_into == first.fused_into and run.steps[node].expected:
            alone = _alone(executor, run, node)
            if not alone.ok:
                row.own_error, row.note = alone.own_error, f"{alone.note} (run unfused)"
                return row.node
    return first.fused_into


def _alone(executor: Executor, run: NodeCheck, node: Node) -> Row:
    """The row of an unfused twin: the node on the same inputs, in a program of its own."""
    graph = isolated([node], run.steps[node].inputs, run.seen.numbers)
    options = executor.partition.options
    storage = "auto" if options.storage == "exported" else options.storage
    options = replace(options, storage=storage, fuse=False, layouts={}, pad={})
    with Executor(graph, options) as twin:
        inputs = [value.data for value in graph.inputs if value.data is not None]
        return next(iter(NodeCheck(graph, observe(twin, inputs)).rows.values()))
