"""Compares a whole graph's results with right answers, over consecutive calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..base import sizes
from ..base.dtypes import HALVES
from ..base.errors import LabError
from ..graph.arguments import Input
from ..graph.eager import is_random
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.origin import KnownCall
from ..runtime.calls import Signature
from ..runtime.executor import initial_state
from .comparison import END_TO_END, eased, judge, unmasked
from .reference import Adjust, Tensors, is_uninitialized, movement, run_in_pytorch
from .ties import is_ranking, with_eager_ties

_NOISE_RUNS = 4
_NOISE_MARGIN = 3


class Difference(NamedTuple):
    call: int
    value: Value
    fault: str

    def describe(self, graph: Graph, other: str, calls: int = 1) -> str:
        value, when = self.value, f" at call {self.call + 1} of {calls}" if calls > 1 else ""
        what = f"output {graph.outputs.index(value)}" if value in graph.outputs else value.kind
        return f"{what} ({value.name}) differs from {other}{when}: {self.fault}"


def has_halves(graph: Graph) -> bool:
    return any(value.dtype in HALVES for value in graph.values.values())


def end_to_end_limit(graph: Graph, half: bool) -> float:
    """The error allowed in the graph's outputs. `half` says that fp16 is used to make them."""
    if any(value.dtype == torch.bfloat16 for value in graph.values.values()):
        return END_TO_END[torch.bfloat16]
    return END_TO_END[torch.float16 if half else torch.float32]


def copied(inputs: Iterable[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def results_of(graph: Graph, call: KnownCall) -> Tensors:
    """The call's outputs and written inputs, apart from those that differ from run to run."""
    pairs = [
        *zip(graph.inputs, call.inputs_after, strict=False),
        *zip(graph.outputs, call.outputs, strict=True),
    ]
    chance = _left_to_chance(graph)
    return {
        value: _dense(result)
        for value, result in pairs
        if value not in chance and (value.is_tensor or value in graph.outputs)
    }


def _dense(result: Any) -> torch.Tensor:
    return torch.as_tensor(result).detach().to_dense()


def _left_to_chance(graph: Graph) -> set[Value]:
    """The values that depend on random numbers, or on integers that may never be written."""
    found: set[Value] = set()
    count = -1
    while count != len(found):  # state carries them back to earlier nodes
        count = len(found)
        for node in graph.nodes:
            integers = any(not value.dtype.is_floating_point for value in node.outputs)
            drawn = is_random(node) or (integers and is_uninitialized(node))
            if drawn or not found.isdisjoint(node.inputs):
                found.update(node.outputs, node.mutated)
    return found


def first_difference(
    found: Sequence[Tensors], expected: Sequence[Tensors], half: bool, tolerance: float
) -> tuple[float, Difference | None]:
    """The largest error in the calls up to the first result that is wrong, and that result."""
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        for value in theirs:
            verdict = judge(ours[value], theirs[value], half, tolerance)
            worst = max(worst, verdict.error)
            if verdict.fault:
                return worst, Difference(index, value, verdict.fault)
    return worst, None


def calls_in_pytorch(
    graph: Graph,
    calls: Sequence[Sequence[Input]],
    state: Tensors | None = None,
    adjust: Adjust | None = None,
    choices: Sequence[Tensors] = (),
) -> tuple[list[Tensors], Tensors]:
    """The results of consecutive calls with no GPU at all, and the state after them.

    `choices` has, for each call, the results to follow where ties leave PyTorch free.
    """
    signature, nodes = Signature(graph, graph), graph.pruned().nodes
    state, results = state or {value: initial_state(value) for value in graph.states}, []
    for inputs, chosen in itertools.zip_longest(calls, choices):
        call = signature.bind(copied(inputs))
        start = state | call.tensors
        tensors = run_in_pytorch(nodes, start, call.numbers, graph.outputs, adjust, choices=chosen)
        state = {value: tensors[value] for value in state}
        results.append(
            {
                value: _dense(_contents(value, tensors, call.numbers))
                for value in (*graph.inputs, *graph.outputs)
            }
        )
    return results, state


def _contents(value: Value, tensors: Tensors, numbers: Mapping[str, int]) -> Any:
    if value.is_tensor:
        return tensors.get(value, value.data)
    return sizes.evaluate(value.size, numbers)


def import_difference(
    graph: Graph, calls: Sequence[KnownCall], tolerance: float, state: Tensors | None = None
) -> Difference | None:
    """The first result in which the graph itself, run in PyTorch, is not what the calls say."""
    inputs, half = [call.inputs for call in calls], has_halves(graph)
    expected = [results_of(graph, call) for call in calls]

    def run(graph: Graph, noise: Adjust | None = None) -> list[Tensors]:
        return calls_in_pytorch(graph, inputs, state, noise, expected)[0]

    found = run(graph)
    if first_difference(found, expected, half, tolerance)[1] is None:
        return None
    if any(map(is_ranking, graph.nodes)):  # the calls may rest on a choice that they do not show
        eager = graph.derive([with_eager_ties(node) for node in graph.nodes], graph.outputs)
        if first_difference(run(eager), expected, half, tolerance)[1] is None:
            return None
    slacks = noise_slack(graph, found, lambda noise: run(graph, noise))
    nearer = [
        {value: eased(ours[value], theirs[value], slack[value]) for value in theirs}
        for ours, theirs, slack in zip(found, expected, slacks, strict=True)
    ]
    return first_difference(nearer, expected, half, tolerance)[1]


def noise_slack(
    graph: Graph, results: Sequence[Tensors], run: Callable[[Adjust], Sequence[Tensors]]
) -> list[Tensors]:
    """How far PyTorch's own rounding could move each element of the results that `run` gives.

    This is large at a near-tie or a cancellation, where there is no one right answer.
    """
    slacks = [{v: torch.zeros(x.shape).double() for v, x in each.items()} for each in results]
    for trial in range(_NOISE_RUNS):
        try:
            shaken = run(_noise(trial))
        except LabError:  # noise may push an index out of range
            continue
        for slack, moved, unmoved in zip(slacks, shaken, results, strict=True):
            for value in slack:
                if moved[value].shape == unmoved[value].shape:
                    slack[value] = slack[value].maximum(movement(moved[value], unmoved[value]))
    # Ties have been followed already, and how far an index moves says nothing of its validity.
    rankings = {node.outputs[-1] for node in graph.nodes if is_ranking(node)}
    # A flipped tie moves all that follows it, and so few runs may leave an element where it was.
    for slack, unmoved in zip(slacks, results, strict=True):
        for value, own in slack.items():
            if value in rankings:
                own.zero_()
            elif value.dtype.is_floating_point:
                usual = own[unmasked(unmoved[value])].median().nan_to_num(0, 0)
                slack[value] = _NOISE_MARGIN * (own + usual)
    return slacks


def _noise(trial: int) -> Adjust:
    """Each noise comes with both signs, so one of the two breaks a near-tie the other way."""
    generator, sign = torch.Generator().manual_seed(trial // 2), (-1) ** trial

    def shake(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
        if node and is_uninitialized(node) and tensor.is_floating_point():
            return torch.full_like(tensor, torch.nan if sign > 0 else 1)  # it may hold anything
        if tensor.dtype not in (torch.float32, *HALVES) or tensor.layout != torch.strided:
            return tensor
        size = 1e-6 if tensor.dtype == torch.float32 else torch.finfo(tensor.dtype).eps
        noise = torch.randn(tensor.shape, generator=generator)
        return (tensor * (1 + sign * size * noise)).to(tensor.dtype)

    return shake
