"""Finds the first node that is wrong on ExecuTorch's runtime, or that makes it abort.

The runtime cannot show intermediates, so the graph is exported again to return them all. That
export (the probe) may have other fusions and layouts, which can hide a fault or add one.
So a suspect must be wrong alone or in a prefix too, and a hidden fault is found by bisection.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from ...base.errors import LabError
from ...base.options import OPTION_NAMES
from ...graph.graph import Graph
from ...graph.isolation import isolated
from ...graph.nodes import Node
from ...importers.pte import Method
from ...measure.check import Check, end_to_end_check
from ...measure.drift import drift
from ...measure.node_check import NodeCheck
from ...runtime.calls import Signature
from ..pte import subgraphs
from ..pte.tensors import gpu_tensors
from ..pte.to_pte import export_quietly
from .observation import Outcome, Runs
from .runners import RuntimeFailure

_MAX_DISMISSED = 4
_GROUP_SIZES = (1, 2, 3, 4, 6, 8, 12)


class Search:
    """`probes` keeps exports for the next search of the same file."""

    def __init__(self, runs: Runs, probes: dict[int, Method]) -> None:
        self.runs, self.graph, self._probes = runs, runs.graph, probes
        self.cuts = [node for node in self.graph.nodes if subgraphs.results_of(node)]
        called, returned = set(runs.method.nodes.values()), set(self.graph.outputs)
        self.fused = {
            n for n in self.cuts if n.name not in called and returned.isdisjoint(n.outputs)
        }
        """The nodes that have no call of their own in the file."""
        self.probed: list[NodeCheck] = []
        """A check of each call, on an export that returns every result."""
        self.faults: dict[Node, str] = {}
        self.notes = dict.fromkeys(self.fused, "fused, and judged with the node that reads it")
        self.not_compared = ""
        self.minimal: Graph | None = None
        self.group: list[Node] = []
        self.turn = len(runs.calls) - 1
        """The call that the report is about: the first with a wrong node, or else the last."""

    @property
    def checks(self) -> list[NodeCheck]:
        return self.probed or self.runs.unprobed

    def report(self) -> Check:
        failure = next((o for o in self.runs.outcomes if isinstance(o, RuntimeFailure)), None)
        aborting = self._aborting_node(failure) if failure else None
        count = self.graph.nodes.index(aborting) if aborting else len(self.graph.nodes)
        wrong = self._wrong_in_probe(count)
        if aborting and failure:
            self.notes |= dict.fromkeys(self.graph.nodes[count + 1 :], "not reached")
            self.faults[aborting] = f"the runtime fails on it: {failure.said}"
            if wrong is None:
                self._cut_down(aborting, lambda outcome, _: isinstance(outcome, RuntimeFailure))
        elif wrong is None and self._fault_in(self.runs.outcomes) and not self._probe_drifts():
            self._find_hidden_fault()
        return self._result()

    def _attempt(self, graph: Graph) -> Iterator[Outcome]:
        return self.runs.of(export_quietly(graph, self.runs.settings), self.runs.calls)

    def _attempt_alone(self, graph: Graph) -> Iterator[Outcome]:
        """A graph of its own, on its inputs' examples."""
        settings = self.runs.settings
        options = replace(settings.options, layouts=graph.options.get("layouts", {}))
        method = export_quietly(graph, replace(settings, options=options))
        inputs = [value.data for value in graph.inputs if value.data is not None]
        return self.runs.of(method, [Signature(graph, graph).bind(inputs)])

    def _fault_in(self, outcomes: Sequence[Outcome]) -> str:
        """What is wrong with these results, whose call the report is then about."""
        turn, difference = self.runs.first_difference(outcomes, self.checks)
        self.turn = turn if difference else self.turn
        return difference.fault if difference else ""

    def _probe_drifts(self) -> bool:
        """Whether error grows on the way to the outputs in every run, though each node is right."""
        grows = any(drift(check, check.seen.outputs)[1] for check in self.probed)
        return grows and not self.runs.differing

    def _aborting_node(self, failure: RuntimeFailure) -> Node:
        def aborts(outcomes: Iterator[Outcome]) -> bool:
            return any(isinstance(outcome, RuntimeFailure) for outcome in outcomes)

        def prefix_aborts(node: Node) -> bool:
            return aborts(self._attempt(subgraphs.prefix(self.graph, node)))

        place = bisect.bisect_left(self.cuts, True, key=prefix_aborts)
        if place == len(self.cuts):
            raise LabError(f"{failure}\nNo node is to blame: a new export of this graph runs.")
        if place == 0 and aborts(self._attempt_alone(_trivial(self.cuts[0]))):
            raise LabError(f"{failure}\nNo node is to blame: it fails on the simplest model too.")
        return self.cuts[place]

    def _wrong_in_probe(self, count: int) -> Node | None:
        """Judge the graph's first nodes one by one, and give the first that is really wrong."""
        probe = subgraphs.probe(self.graph, count, self.fused)
        if not probe.outputs:
            return None
        with contextlib.suppress(LabError):  # the graph itself exports, so the probe is at fault
            if count not in self._probes:
                self._probes[count] = export_quietly(probe, self.runs.settings)
            for outcome in self.runs.of(self._probes[count], self.runs.calls):
                if not isinstance(outcome, RuntimeFailure):
                    self.probed = self.runs.follow(outcome)
                    if not all(row.ok for check in self.probed for row in check.rows.values()):
                        break
        if not self.probed:
            note = "not judged alone: the export that returns every result does not run"
            self.notes = dict.fromkeys(self.graph.nodes[:count], note)
            self.not_compared = f"Only the outputs were compared, and the nodes were {note}."
        dismissed: set[Node] = set()
        for turn, check in enumerate(self.probed):
            self.turn = turn
            suspects = [n for n, row in check.rows.items() if not row.ok and n not in dismissed]
            for place, node in enumerate(suspects):
                if self._confirm(node, check) or len(dismissed) == _MAX_DISMISSED:
                    self.faults = {each: check.rows[each].note for each in suspects[place:]}
                    return node
                dismissed.add(node)
                self.notes[node] = "differs only in the export that returns every result"
        if dismissed:  # such a probe is no second opinion on the outputs
            self.probed = []
        return None

    def _confirm(self, node: Node, check: NodeCheck) -> bool:
        def is_wrong(outcome: Outcome, graph: Graph, turn: int = 0) -> bool:
            if isinstance(outcome, RuntimeFailure):
                return False
            returned = {value.name: tensor for value, tensor in outcome[turn].items()}
            found = {v: returned[v.name] for v in check.steps[node].found if v.name in returned}
            return bool(found and check.verdict(node, found).fault)

        if self._cut_down(node, is_wrong, _GROUP_SIZES[:1]):
            return True
        prefix = subgraphs.prefix(self.graph, node)
        for outcome in self._attempt(prefix):
            if isinstance(outcome, RuntimeFailure) or is_wrong(outcome, prefix, self.turn):
                self._cut_down(node, is_wrong, _GROUP_SIZES[1:])
                return True
        self.minimal = None
        return False

    def _find_hidden_fault(self) -> None:
        faults: dict[Node, str] = {}

        def is_wrong(node: Node) -> bool:
            faults[node] = self._fault_in(list(self._attempt(subgraphs.prefix(self.graph, node))))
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
        self.turn, difference = self.runs.first_difference(self.runs.outcomes, self.checks)
        assert difference is not None
        node = next((n for n in self.cuts if difference.value in n.outputs), self.cuts[-1])
        self.faults[node] = (
            f"{difference.fault}. The cause may be at an earlier node: no new export of this graph "
            "shows the fault, so it could not be followed"
        )

    def _cut_down(
        self,
        node: Node,
        reproduces: Callable[[Outcome, Graph], bool],
        counts: Sequence[int] = _GROUP_SIZES,
    ) -> bool:
        """Find the fewest nodes up to this one that show its fault, or else take it alone."""
        ancestors = subgraphs.ancestors(self.graph, node)
        self.minimal = self._isolated([node], dynamic=False)
        # A fault may lie in how ET-VK resizes a tensor, which a static graph never does.
        dims = self.runs.calls[self.turn].dims
        is_small = any(dims[name] < dim.max for name, dim in self.graph.dims.items())
        for count in dict.fromkeys(min(count, len(ancestors)) for count in counts):
            group = ancestors[:count][::-1]
            for dynamic in (False, True) if is_small else (False,):
                with contextlib.suppress(LabError):  # out of its context, it may not export
                    graph = self._isolated(group, dynamic)
                    if any(reproduces(outcome, graph) for outcome in self._attempt_alone(graph)):
                        self.minimal, self.group = graph, group
                        return True
        return False

    def _isolated(self, nodes: Sequence[Node], dynamic: bool) -> Graph:
        """With the file's options and layouts, which their neighbours may have decided."""
        check = self.checks[self.turn]
        inputs = {v: x for node in reversed(nodes) for v, x in check.steps[node].inputs.items()}
        graph = isolated(nodes, inputs, check.seen.numbers, dynamic)
        results = {value.name for node in nodes for value in node.outputs}
        layouts = {
            tensor.name: tensor.layout
            for tensor in gpu_tensors(self.runs.method)
            if tensor.layout and tensor.name in results
        }
        # The name of a node that is left out, such as "add", would now stand for every such op.
        settings, kept = self.runs.settings, {node.name for node in nodes}
        on_cpu = {name: why for name, why in settings.on_cpu.items() if name in kept}
        settings = replace(settings, on_cpu=on_cpu, plain=settings.plain & kept)
        keywords = settings.keywords(exactly=True) | {"layouts": layouts}
        if keywords.get("storage") == "exported":
            del keywords["storage"]
        graph.options = {name: each for name, each in keywords.items() if name in OPTION_NAMES}
        graph.export_options = {n: each for n, each in keywords.items() if n not in OPTION_NAMES}
        return graph

    def _result(self) -> Check:
        check, runs = self.checks[self.turn], self.runs
        group = self.group if len(self.group) > 1 else []
        if unjudged := [n for n in self.graph.nodes if runs.undefined.intersection(n.outputs)]:
            self.notes |= dict.fromkeys(unjudged, "not judged: it depends on unwritten cache rows")
            self.not_compared = (
                f"What follows from {unjudged[0].name} was not judged: it reads rows of a KV cache "
                "that no call wrote, and ET-VK does not clear them. Call from position 0 first."
            )
        for node, row in check.rows.items():
            row.ok = node not in self.faults
            row.note = self.faults.get(node) or self.notes.get(node, row.note)
            row.fused_into = group[-1].name if node in group else ""
        shipped = runs.outcomes[0]
        outputs = {} if isinstance(shipped, RuntimeFailure) else shipped[self.turn]
        if first := next((node for node in self.graph.nodes if node in self.faults), None):
            report = Check(
                check.table(),
                first.name,
                runs.runner.device,
                check.first_non_finite,
                problem=self._problem(first),
                output_error=drift(check, outputs)[0] if outputs else torch.nan,
            )
        else:
            report = end_to_end_check(check, outputs, runs.runner.device)
        return replace(report, not_compared=self.not_compared, left_out=len(unjudged))

    def _problem(self, node: Node) -> str:
        runs, text = self.runs, f"{node.name} is the first wrong node"
        if runs.differing:
            text = f"runs differ: {runs.differing} of {runs.count} gave another result. {text}"
        if len(runs.calls) > 1:
            text += f", in call {self.turn + 1} of {len(runs.calls)}"
        if len(self.group) > 1:
            text += f", and only after {', '.join(each.name for each in self.group[:-1])}"
        elif self.minimal is not None and not self.group:
            text += ", though it is right alone"
        text += f": {self.faults[node]}"
        if runs.is_wrong_in_the_lab():
            text += ". The file is wrong in the lab too, so the export is at fault"
        return text


def _trivial(suspect: Node) -> Graph:
    """A model that any runtime with the Vulkan back end runs, and that lacks the suspect's op."""
    graph = Graph()
    x = graph.input("x", (4,))
    x.data = torch.ones(4)
    graph.output(graph.op("abs" if suspect.op.short_name == "neg" else "neg", x))
    return graph
