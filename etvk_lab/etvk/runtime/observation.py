"""What ExecuTorch's runtime returned for a sequence of calls, as the judge needs it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ...graph.eager import is_random
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...measure.node_check import NodeCheck, Observation
from ...measure.reference import Tensors, run_in_pytorch
from ...runtime.calls import Call
from ...runtime.executor import initial_state
from ..pte.replay import kv_caches


def follow(
    graph: Graph,
    calls: Sequence[Call],
    results: Sequence[Tensors],
    on_cpu: Collection[str],
    half: bool,
) -> list[NodeCheck]:
    """A check of each call. A result that was not returned counts as fused into its readers."""
    state = exact_state = {value: initial_state(value) for value in graph.states}
    checks = []
    for call, found in zip(calls, results, strict=True):
        made = [(node, value) for node in graph.nodes for value in node.outputs if value in found]
        seen = Observation(
            dict(call.numbers),
            state | call.tensors,
            stored={(node.name, value): found[value] for node, value in made},
            outputs={value: found[value] for value in graph.outputs if value in found},
            from_pytorch={value: found[value] for node, value in made if is_random(node)},
            on_cpu=on_cpu,
            groups={n.name: n.name for n in graph.nodes if found.keys().isdisjoint(n.outputs)},
            half=half,
            approximates_gelu=True,
        )
        check = NodeCheck(graph, seen, exact_state)
        state = {value: check.tensors[value].to(value.dtype) for value in state}
        exact_state = {value: check.exact_ends.get(value, state[value]) for value in state}
        checks.append(check)
    return checks


def undefined(graph: Graph, calls: Sequence[Call]) -> set[Value]:
    """The results that depend on rows of a KV cache that no call wrote. ET-VK leaves junk there."""
    generator = torch.Generator().manual_seed(0)
    junk = {v: initial_state(v).uniform_(-1, 1, generator=generator) for v in kv_caches(graph)}
    clean = {value: initial_state(value) for value in graph.states}
    dirty, results = clean | junk, {value for node in graph.nodes for value in node.outputs}
    found: set[Value] = set()
    for call in calls if junk else ():
        clean, dirty = (
            run_in_pytorch(graph.nodes, start | call.tensors, dict(call.numbers), results)
            for start in (clean, dirty)
        )
        found.update(
            value
            for value in results & clean.keys()
            if not torch.allclose(clean[value], dirty[value], rtol=0, atol=0, equal_nan=True)
        )
    return found
