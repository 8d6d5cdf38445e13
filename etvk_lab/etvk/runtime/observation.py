"""What ExecuTorch's runtime returns for a sequence of calls, as the judge needs it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from ...base.errors import LabError
from ...graph.eager import is_random
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...importers.pte import Method, translated
from ...importers.pte.files import ForeignCall
from ...importers.pte.translation import FOREIGN, foreign_results
from ...measure.comparison import judge
from ...measure.drift import drift
from ...measure.end_to_end import Difference, calls_in_pytorch, has_halves
from ...measure.node_check import NodeCheck, Observation
from ...measure.reference import Tensors, run_in_pytorch
from ...runtime.calls import Call
from ...runtime.executor import initial_state
from ..pte.replay import kv_caches
from ..pte.settings import Settings
from .runners import RuntimeFailure
from .session import Session

Outcome = list[Tensors] | RuntimeFailure
"""What each call returned, or how the runtime failed."""


class Runs:
    """A file, run `count` times on all the calls since its state was new."""

    def __init__(
        self, session: Session, settings: Settings, calls: Sequence[Call], count: int
    ) -> None:
        self.method, self.runner, self.settings = session.method, session.runner, settings
        first = self._run(self.method, calls)
        self.graph, self.calls = _without_foreign(session, calls, first)
        self.undefined = undefined(self.graph, self.calls)
        self.outcomes = [self._defined(first)]
        """One of each kind that the runs gave."""
        tallies = [1]
        for _ in range(0 if any(map(is_random, self.graph.nodes)) else count - 1):
            outcome = self._defined(self._run(self.method, calls))
            for kind, known in enumerate(self.outcomes):
                if self._agree(outcome, known):
                    tallies[kind] += 1
                    break
            else:
                self.outcomes.append(outcome)
                tallies.append(1)
            if isinstance(outcome, RuntimeFailure) and len(tallies) == 1:
                break  # it may be the time limit that it fails by
        self.count = sum(tallies)
        self.differing = self.count - max(tallies)
        """How many did not give the commonest result."""

    def of(self, method: Method, calls: Sequence[Call]) -> Iterator[Outcome]:
        """The outcomes of another export. A fault that comes and goes takes many runs to show."""
        known: list[Outcome] = []
        for _ in range(2 * self.count if self.differing else 1):
            outcome = self._defined(self._run(method, calls))
            if not any(self._agree(outcome, other) for other in known):
                known.append(outcome)
                yield outcome
            if len(known) > 2:
                return

    def _run(self, method: Method, calls: Sequence[Call]) -> Outcome:
        with contextlib.closing(Session(method, self.runner)) as session:
            try:
                return [session.step(c) for c in calls] if calls[1:] else [session.run(calls[0])]
            except RuntimeFailure as failure:
                return failure

    def _defined(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, RuntimeFailure):
            return outcome
        return [{v: x for v, x in found.items() if v not in self.undefined} for found in outcome]

    def _agree(self, first: Outcome, second: Outcome) -> bool:
        if isinstance(first, RuntimeFailure) or isinstance(second, RuntimeFailure):
            return type(first) is type(second)
        return self._between(first, second)[1] is None

    def _between(
        self, first: list[Tensors], second: list[Tensors]
    ) -> tuple[int, Difference | None]:
        half = self.settings.half or has_halves(self.graph)
        for turn, (ours, theirs) in enumerate(zip(first, second, strict=True)):
            for value, tensor in ours.items():
                other = theirs[value]
                if not tensor.equal(other) and (fault := judge(tensor, other, half).fault):
                    return turn, Difference(turn, value, fault)
        return 0, None

    def first_difference(
        self, outcomes: Sequence[Outcome], checks: Sequence[NodeCheck]
    ) -> tuple[int, Difference | None]:
        """The first call whose results differ from PyTorch's, or else between these runs."""
        ran = [outcome for outcome in outcomes if not isinstance(outcome, RuntimeFailure)]
        for outcome in () if any(map(is_random, self.graph.nodes)) else ran:
            for turn, (check, found) in enumerate(zip(checks, outcome, strict=True)):
                if difference := drift(check, found)[1]:
                    return turn, difference
        return self._between(ran[1], ran[0]) if ran[1:] else (0, None)

    @functools.cached_property
    def unprobed(self) -> list[NodeCheck]:
        """A check of each call that knows none of the runtime's results."""
        return self.follow([{} for _ in self.calls])

    def follow(self, results: Sequence[Tensors]) -> list[NodeCheck]:
        """A check of each call. A result that was not returned counts as fused into its readers."""
        graph, nodes = self.graph, self.method.nodes.items()
        delegated = {name for (_, inner), name in nodes if inner is not None}
        state = exact_state = {value: initial_state(value) for value in graph.states}
        checks = []
        for call, found in zip(self.calls, results, strict=True):
            made = [(node, v) for node in graph.nodes for v in node.outputs if v in found]
            seen = Observation(
                dict(call.numbers),
                state | call.tensors,
                stored={(node.name, value): found[value] for node, value in made},
                outputs={value: found[value] for value in graph.outputs if value in found},
                from_pytorch={value: found[value] for node, value in made if is_random(node)},
                on_cpu={name for _, name in nodes} - delegated,
                groups={n.name: n.name for n in graph.nodes if found.keys().isdisjoint(n.outputs)},
                half=self.settings.half,
                approximates_gelu=True,
            )
            check = NodeCheck(graph, seen, exact_state)
            state = {value: check.tensors[value].to(value.dtype) for value in state}
            exact_state = {value: check.exact_ends.get(value, state[value]) for value in state}
            checks.append(check)
        return checks

    def is_wrong_in_the_lab(self) -> bool:
        """Whether the file differs from its graph when PyTorch runs both."""
        method, graph = self.method, self.method.graph
        if self.settings.verbatim or self.settings.half:  # it is the file, or is meant to differ
            return False
        inputs = [
            [
                c.tensors[v] if v.is_tensor else torch.tensor([c.numbers[v.name]])
                for v in graph.inputs
            ]
            for c in self.calls
        ]
        with contextlib.suppress(LabError):
            read = translated(method.reader, method.name, method.body).graph
            ends = list(zip(reversed(graph.outputs), reversed(read.outputs), strict=False))
            outcome = [
                {ours: results[theirs] for ours, theirs in ends if ours.is_tensor}
                for results in calls_in_pytorch(read, inputs)[0]
            ]
            return self.first_difference([self._defined(outcome)], self.unprobed)[1] is not None
        return False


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


def _without_foreign(
    session: Session, calls: Sequence[Call], shipped: Outcome
) -> tuple[Graph, list[Call]]:
    """Other back ends' delegates have no reference, so what they really gave becomes an input."""
    method, graph = session.method, session.method.graph.pruned()
    foreign = {node.name: node for node in graph.nodes if node.op.name.startswith(FOREIGN)}
    if not foreign:
        return graph, list(calls)
    if isinstance(shipped, RuntimeFailure):
        raise LabError(
            f"{shipped}\nTo find a node that is to blame, check each Vulkan delegate alone: "
            "lab.native(lab.load(path, delegate=n), ...)."
        )
    if len(calls) > 1:
        raise LabError("A file with several back ends is checked from its first state: reset() it.")
    call = Call(calls[0].key, calls[0].dims, dict(calls[0].tensors))
    call.numbers = calls[0].numbers
    graph = graph.derive([node for node in graph.nodes if node.name not in foreign], graph.outputs)
    for each in method.body.calls:
        if isinstance(each, ForeignCall) and method.nodes[each.id, None] in foreign:
            values = foreign[method.nodes[each.id, None]].outputs
            for value, index in zip(values, foreign_results(method.body, each), strict=True):
                call.tensors[value] = session.value_after(calls[0], each.id, index)
                graph.inputs.append(value)
    return graph, [call]
