"""PyTorch's verdict on what ExecuTorch's runtime returned for a sequence of calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ...graph.eager import is_random
from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from ...measure.comparison import END_TO_END, eased, judge
from ...measure.reference import Step, Tensors, has_tensors, reference, rounding_slack
from ...runtime.calls import Call
from ...runtime.executor import initial_state
from ..pte.replay import kv_caches


@dataclass
class Trace:
    """One call in PyTorch, in which each node reads the runtime's tensors where it gave them."""

    numbers: dict[str, int]
    steps: dict[Node, Step] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)
    """The last contents of each value."""

    def verdict(self, node: Node, found: Tensors) -> tuple[float, str]:
        """The error of the node's results among `found`, and what is wrong with them."""
        step = self.steps[node]
        found = {value: found[value] for value in node.outputs if value in found}
        if not found or is_random(node):
            return math.nan, ""
        error, fault = self._judged(step, found)
        if fault and node.op.short_name == "gelu":  # ET-VK has only the tanh approximation
            approximate = replace(node, arguments=node.arguments | {"approximate": "tanh"})
            other = replace(step, expected=reference(approximate, step.operands(), self.numbers))
            fault = self._judged(other, found)[1] and fault
        if fault:  # a near-tie or a cancellation may explain it
            step.found, before = found, step.found
            slack = rounding_slack(step, self.numbers)
            step.found = before
            nearer = {v: eased(x, step.expected[v].to(v.dtype), slack[v]) for v, x in found.items()}
            if not self._judged(step, nearer)[1]:
                fault = ""
        return error, fault

    @staticmethod
    def _judged(step: Step, found: Tensors) -> tuple[float, str]:
        halves = step.rounds or any(v.dtype == torch.float16 for v in (*found, *step.node.inputs))
        verdicts = [judge(x, step.expected[v].to(v.dtype), halves) for v, x in found.items()]
        faults = dict.fromkeys(verdict.fault for verdict in verdicts if verdict.fault)
        return max(verdict.error for verdict in verdicts), "; ".join(faults)


def follow(
    graph: Graph,
    calls: Sequence[Call],
    results: Sequence[Tensors],
    rounding: set[str],
    first: Tensors | None = None,
) -> list[Trace]:
    """A trace for each call. The nodes named in `rounding` read their floats as halves.

    `first` replaces the first values of some states.
    """
    state = {value: initial_state(value) for value in graph.states} | (first or {})
    traces = []
    for call, found in zip(calls, results, strict=True):
        trace = Trace(dict(call.numbers), tensors=state | call.tensors)
        tensors = trace.tensors
        hidden: dict[Value, Step] = {}
        for node in graph.nodes:
            inputs = {value: tensors[value] for value in node.inputs if value in tensors}
            earlier = {value: hidden[value] for value in node.inputs if value in hidden}
            is_hidden = found.keys().isdisjoint(node.outputs)
            step = Step(
                node, node if is_hidden else None, node.name in rounding, (), inputs, earlier
            )
            trace.steps[node] = step
            if is_hidden:
                hidden |= dict.fromkeys((value for value in node.outputs if value.is_tensor), step)
            if node.mutated or node.defines_symbol or has_tensors(node):
                step.expected = reference(node, step.operands(), trace.numbers)
            step.found = {value: found[value] for value in node.outputs if value in found}
            tensors |= {v: x.to(v.dtype) for v, x in step.expected.items()} | step.found
        state = {value: tensors[value] for value in state}
        traces.append(trace)
    return traces


def undefined(graph: Graph, calls: Sequence[Call], exact: Sequence[Trace]) -> set[Value]:
    """The results that depend on rows of a KV cache that no call wrote. ET-VK leaves junk there."""
    generator = torch.Generator().manual_seed(0)
    junk = {v: initial_state(v).uniform_(-1, 1, generator=generator) for v in kv_caches(graph)}
    if not junk:
        return set()
    others = follow(graph, calls, [{} for _ in calls], set(), junk)
    return {
        value
        for trace, other in zip(exact, others, strict=True)
        for value, tensor in trace.tensors.items()
        if value.kind == "node"
        and not torch.allclose(tensor, other.tensors[value], rtol=0, atol=0, equal_nan=True)
    }


def end_to_end(found: Tensors, expected: Tensors, half: bool) -> dict[Value, tuple[float, str]]:
    """The error and the fault of each tensor, allowing for the rounding of many ops."""
    tolerance = END_TO_END[torch.float16 if half else torch.float32]
    return {
        value: judge(tensor, expected[value], half, tolerance)[:2]
        for value, tensor in found.items()
        if value in expected
    }
