"""Fetches any intermediate of a call."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..base import sizes
from ..base.errors import LabError, suggest
from ..codegen.dispatch import Dispatch
from ..codegen.views import View
from ..graph.arguments import Input
from ..runtime.capture import capture
from ..runtime.executor import Executor
from ..runtime.specialization import Specialization


def _locate(specialization: Specialization, name: str) -> tuple[View, Dispatch | None] | None:
    """Where the last write of a value, or of a tensor in `.tensors`, leaves it."""
    for (_, value), place in reversed(specialization.plan.results.items()):
        if value.name == name and place[0].tensor in specialization.schedule.first:
            return place
    for tensor in specialization.schedule.first:
        if tensor.name == name:
            writers = [
                dispatch for dispatch in specialization.dispatches if tensor in dispatch.written
            ]
            return tensor.view(), writers[-1] if writers else None
    return None


def read(executor: Executor, name: str, inputs: Sequence[Input], padded: bool = False) -> Any:
    graph = executor.partition.original
    if not isinstance(name, str):
        name = getattr(name, "name", repr(name))  # a Value
    node = next((node for node in graph.nodes if node.name == name), None)
    if node is not None and name not in graph.values:  # it has several results, or writes in place
        values = node.outputs or node.mutated
        results = tuple(read(executor, value.name, inputs, padded) for value in values)
        return results[0] if len(results) == 1 else results
    with executor.trial(inputs) as (call, specialization):
        place = _locate(specialization, name)
        if place is not None:
            return capture(executor, call, specialization, {name: place}, padded)[name]
        if name not in graph.values:
            names = [*graph.values, *(tensor.name for tensor in specialization.schedule.first)]
            raise LabError(f"The program has no tensor named {name!r}.{suggest(name, names)}")
        value = graph[name]
        if value.kind == "constant" and value.data is not None:
            return value.data.clone()
        state = executor.read_state()
        capture(executor, call, specialization, {})
        if not value.is_tensor:
            return sizes.evaluate(value.size, call.numbers)
        if value in call.tensors:
            return call.tensors[value].clone()
    if padded:
        raise LabError(
            f"{name!r} is never stored, so it has no padding. Compile with fuse=False to see it."
        )
    if value.kind == "node":
        warnings.warn(
            f"{name!r} was fused away or is unused, so it comes from an unfused twin program.",
            stacklevel=3,
        )
    options = replace(executor.partition.options, fuse=False, layouts={})
    with Executor(graph.derive(graph.nodes, [value]), options) as twin:
        twin.write_state(state)
        with twin.trial(inputs) as (call, specialization):
            twin.run(call, specialization)
            return twin.outputs(call)[0]
