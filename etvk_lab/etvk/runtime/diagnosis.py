"""Finds the first node that is wrong on ExecuTorch's runtime, or that makes it abort.

The runtime cannot show intermediates, so the graph is exported again to return them all. That
export (the probe) may have other fusions and layouts, which can hide a fault or add one.
So a suspect must be wrong alone or in a prefix too, and a hidden fault is found by bisection.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ...base.errors import LabError
from ...base.options import Layout
from ...graph.eager import is_random
from ...graph.graph import Graph
from ...graph.isolation import isolated
from ...graph.nodes import Node
from ...importers.pte import Method
from ...importers.pte.files import ForeignCall
from ...importers.pte.translation import FOREIGN, foreign_results
from ...measure.check import Check, end_to_end_check
from ...measure.drift import drift
from ...measure.node_check import NodeCheck
from ...measure.reference import Tensors
from ...runtime.calls import Call, Signature
from ..pte import subgraphs
from ..pte.lowering import Settings
from ..pte.tensors import gpu_tensors
from ..pte.to_pte import export_quietly
from .observation import follow, undefined
from .runners import RuntimeFailure
from .session import Session

_MAX_DISMISSED = 4
_GROUP_SIZES = (1, 2, 3, 4, 6, 8, 12)

Outcome = list[Tensors] | RuntimeFailure
"""What each call returned, or how the runtime failed."""


@dataclass(frozen=True, repr=False)
class NativeCheck(Check):
    _minimal: Graph | None = None

    def minimal(self) -> Graph:
        """The first wrong node alone, with the inputs that it really had as its inputs' examples.

        If it goes wrong only together with the nodes before it, the graph has those too.
        """
        if self._minimal is None:
            raise LabError(f"No node is to blame, so there is nothing to cut down. {self!r}")
        return self._minimal


def diagnose(
    session: Session, settings: Settings, calls: Sequence[Call], probes: dict[int, Method]
) -> NativeCheck:
    """`calls` are all those since the state was new. `probes` keeps exports for the next check."""
    return _Search(session, settings, calls).report(probes)


class _Search:
    def __init__(self, session: Session, settings: Settings, calls: Sequence[Call]) -> None:
        self.method, self.runner, self.settings = session.method, session.runner, settings
        shipped = self._run(self.method, calls)
        self.graph, self.calls = _without_foreign(session, calls, shipped)
        graph, nodes = self.graph, self.method.nodes
        self.on_cpu = {name for (_, inner), name in nodes.items() if inner is None}
        self.on_cpu -= {name for (_, inner), name in nodes.items() if inner is not None}
        self.cuts = [node for node in graph.nodes if subgraphs.results_of(node)]
        called, returned = set(nodes.values()), set(graph.outputs)
        self.fused = {
            n for n in self.cuts if n.name not in called and returned.isdisjoint(n.outputs)
        }
        """The nodes that have no call of their own in the file."""
        self.undefined = undefined(graph, self.calls)
        self.shipped = self._defined(shipped)
        self.probed: list[NodeCheck] = []
        """A check of each call, on an export that returns every result."""
        self.faults: dict[Node, str] = {}
        self.notes = dict.fromkeys(self.fused, "fused, and judged with the node that reads it")
        self.not_compared = ""
        self.minimal: Graph | None = None
        self.group: list[Node] = []
        self.turn = len(calls) - 1
        """The call that the report is about: the first with a wrong node, or else the last."""

    @functools.cached_property
    def unprobed(self) -> list[NodeCheck]:
        return self._follow([{} for _ in self.calls])

    @property
    def checks(self) -> list[NodeCheck]:
        return self.probed or self.unprobed

    def _follow(self, results: Sequence[Tensors]) -> list[NodeCheck]:
        return follow(self.graph, self.calls, results, self.on_cpu, self.settings.half)

    def report(self, probes: dict[int, Method]) -> NativeCheck:
        failure = self.shipped if isinstance(self.shipped, RuntimeFailure) else None
        aborting = self._aborting_node(failure) if failure else None
        count = self.graph.nodes.index(aborting) if aborting else len(self.graph.nodes)
        wrong = self._wrong_in_probe(count, probes)
        if aborting:
            self.notes |= dict.fromkeys(self.graph.nodes[count + 1 :], "not reached")
            said = failure.said if failure else ""
            self.faults[aborting] = f"the runtime fails on it: {said}"
            if wrong is None:
                self._cut_down(aborting, lambda outcome, _: isinstance(outcome, RuntimeFailure))
        elif wrong is None and self._output_fault(self.shipped) and not self._probe_drifts():
            self._find_hidden_fault()
        return self._result()

    # Running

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

    def _attempt(self, method: Method, calls: Sequence[Call]) -> Outcome:
        return self._defined(self._run(method, calls))

    def _attempt_graph(self, graph: Graph) -> Outcome:
        return self._attempt(export_quietly(graph, self.settings), self.calls)

    def _attempt_alone(self, graph: Graph) -> Outcome:
        """A graph of its own, on its inputs' examples."""
        options = replace(self.settings.options, layouts=graph.options.get("layouts", {}))
        method = export_quietly(graph, replace(self.settings, options=options))
        call = Signature(graph, graph).bind([value.data for value in graph.inputs])  # type: ignore[misc]
        return self._attempt(method, [call])

    def _output_fault(self, outcome: Outcome) -> str:
        """What is wrong with the first call whose results are, which the report is then about."""
        if isinstance(outcome, RuntimeFailure) or any(map(is_random, self.graph.nodes)):
            return ""
        for turn, (check, found) in enumerate(zip(self.checks, outcome, strict=True)):
            if difference := drift(check, found)[1]:
                self.turn = turn
                return difference.fault
        return ""

    def _probe_drifts(self) -> bool:
        """Whether error grows on the way to the outputs, though each node is right."""
        return any(drift(check, check.seen.outputs)[1] for check in self.probed)

    # Searching

    def _aborting_node(self, failure: RuntimeFailure) -> Node:
        def aborts(node: Node) -> bool:
            outcome = self._attempt_graph(subgraphs.prefix(self.graph, node))
            return isinstance(outcome, RuntimeFailure)

        place = bisect.bisect_left(self.cuts, True, key=aborts)
        if place == len(self.cuts):
            raise LabError(f"{failure}\nNo node is to blame: a new export of this graph runs.")
        if place == 0 and isinstance(self._attempt_alone(_trivial(self.cuts[0])), RuntimeFailure):
            raise LabError(f"{failure}\nNo node is to blame: it fails on the simplest model too.")
        return self.cuts[place]

    def _wrong_in_probe(self, count: int, probes: dict[int, Method]) -> Node | None:
        """Judge the graph's first nodes one by one, and give the first that is really wrong."""
        probe = subgraphs.probe(self.graph, count, self.fused)
        if not probe.outputs:
            return None
        try:
            if count not in probes:
                probes[count] = export_quietly(probe, self.settings)
            outcome = self._attempt(probes[count], self.calls)
        except LabError:  # the graph itself was exported, so only the probe is at fault
            outcome = RuntimeFailure()
        if isinstance(outcome, RuntimeFailure):
            note = "not judged alone: the export that returns every result does not run"
            self.notes = dict.fromkeys(self.graph.nodes[:count], note)
            self.not_compared = f"Only the outputs were compared, and the nodes were {note}."
            return None
        self.probed = self._follow(outcome)
        dismissed: set[Node] = set()
        for turn, check in enumerate(self.probed):
            suspects = [node for node, row in check.rows.items() if not row.ok]
            suspects = [node for node in suspects if node not in dismissed]
            for place, node in enumerate(suspects):
                self.turn = turn
                if self._confirm(node, check) or len(dismissed) == _MAX_DISMISSED:
                    self.faults = {each: check.rows[each].note for each in suspects[place:]}
                    return node
                dismissed.add(node)
                self.notes[node] = "differs only in the export that returns every result"
        self.turn = len(self.calls) - 1
        if dismissed:  # such a probe is no second opinion on the outputs
            self.probed = []
        return None

    def _confirm(self, node: Node, check: NodeCheck) -> bool:
        def is_wrong(outcome: Outcome, graph: Graph) -> bool:
            if isinstance(outcome, RuntimeFailure):
                return False
            found = {v: outcome[0][graph[v.name]] for v in check.steps[node].found}
            return bool(check.verdict(node, found).fault)

        if self._cut_down(node, is_wrong, _GROUP_SIZES[:1]):
            return True
        outcome = self._attempt_graph(subgraphs.prefix(self.graph, node))
        last = {} if isinstance(outcome, RuntimeFailure) else outcome[self.turn]
        found = {value: last[value] for value in node.outputs if value in last}
        if not found or check.verdict(node, found).fault:
            self._cut_down(node, is_wrong, _GROUP_SIZES[1:])
            return True
        self.minimal = None
        return False

    def _find_hidden_fault(self) -> None:
        faults: dict[Node, str] = {}

        def is_wrong(node: Node) -> bool:
            faults[node] = self._output_fault(
                self._attempt_graph(subgraphs.prefix(self.graph, node))
            )
            return bool(faults[node])

        def is_wrong_alone(outcome: Outcome, graph: Graph) -> bool:
            if isinstance(outcome, RuntimeFailure):
                return False
            found = {self.graph[value.name]: tensor for value, tensor in outcome[0].items()}
            return drift(self.checks[self.turn], found)[1] is not None

        place = bisect.bisect_left(self.cuts, True, key=is_wrong)
        if place < len(self.cuts):
            node = self.cuts[place]
            self.faults[node] = f"{faults[node]} (found by bisection)"
            self._cut_down(node, is_wrong_alone)
            return
        assert not isinstance(self.shipped, RuntimeFailure)
        fault = self._output_fault(self.shipped)
        difference = drift(self.checks[self.turn], self.shipped[self.turn])[1]
        makers = (node for node in self.cuts if difference and difference.value in node.outputs)
        self.faults[next(makers, self.cuts[-1])] = (
            f"{fault}. A new export of this graph is right, so the cause lies in how the file was "
            "exported, and may be at an earlier node"
        )

    def _cut_down(
        self,
        node: Node,
        reproduces: Callable[[Outcome, Graph], bool],
        counts: Sequence[int] = _GROUP_SIZES,
    ) -> bool:
        """Find the fewest nodes up to this one that show its fault, or else take it alone."""
        ancestors = subgraphs.ancestors(self.graph, node)
        self.minimal = self._isolated([node])
        for count in dict.fromkeys(min(count, len(ancestors)) for count in counts):
            group = ancestors[:count][::-1]
            graph = self._isolated(group)
            with contextlib.suppress(LabError):  # out of its context, it may not export
                if reproduces(self._attempt_alone(graph), graph):
                    self.minimal, self.group = graph, group
                    return True
        return False

    def _isolated(self, nodes: Sequence[Node]) -> Graph:
        """With the layouts that the file gave them, which their neighbours may have decided."""
        check = self.checks[self.turn]
        inputs = {v: x for node in reversed(nodes) for v, x in check.steps[node].inputs.items()}
        graph = isolated(nodes, inputs, check.seen.numbers)
        results = {value.name for node in nodes for value in node.outputs}
        layouts: dict[str, Layout] = {
            tensor.name: tensor.layout
            for tensor in gpu_tensors(self.method)
            if tensor.layout and tensor.name in results
        }
        graph.options = {"layouts": layouts, "precision": "fp16" if self.settings.half else None}
        return graph

    # Reporting

    def _result(self) -> NativeCheck:
        check = self.checks[self.turn]
        first = next((node for node in self.graph.nodes if node in self.faults), None)
        group = self.group if len(self.group) > 1 else []
        if unjudged := [n for n in self.graph.nodes if self.undefined.intersection(n.outputs)]:
            self.notes |= dict.fromkeys(unjudged, "not judged: it depends on unwritten cache rows")
            self.not_compared = (
                f"What follows from {unjudged[0].name} was not judged: it reads rows of a KV cache "
                "that no call wrote, and ET-VK does not clear them. Call from position 0 first."
            )
        for node, row in check.rows.items():
            row.ok = node not in self.faults
            row.fused_into = group[-1].name if node in group else ""
            row.note = self.faults.get(node) or self.notes.get(node, row.note)
        device = self.runner.device
        if first or isinstance(self.shipped, RuntimeFailure):
            assert first
            report = Check(check.table(), first.name, device, check.first_non_finite)
            report = replace(report, problem=self._problem(first))
        else:
            report = end_to_end_check(check, self.shipped[self.turn], device)
        report = replace(report, not_compared=self.not_compared, left_out=len(unjudged))
        return NativeCheck(**vars(report), _minimal=self.minimal)

    def _problem(self, node: Node) -> str:
        text = f"{node.name} is the first wrong node"
        if len(self.calls) > 1:
            text += f", in call {self.turn + 1} of {len(self.calls)}"
        if len(self.group) > 1:
            text += f", and only after {', '.join(each.name for each in self.group[:-1])}"
        elif self.minimal is not None and not self.group:
            text += ", though it is right alone"
        return f"{text}: {self.faults[node]}"


def _trivial(suspect: Node) -> Graph:
    """A model that any runtime with the Vulkan back end runs, and that lacks the suspect's op."""
    graph = Graph()
    x = graph.input("x", (4,))
    x.data = torch.ones(4)
    graph.output(graph.op("abs" if suspect.op.short_name == "neg" else "neg", x))
    return graph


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
