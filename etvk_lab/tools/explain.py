"""Where each node runs in the lab, beside where ExecuTorch would run it on a device."""

from __future__ import annotations

import html
import importlib.util
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..etvk.pte.partitioner import (
    Refusal,
    Verdict,
    ask_about_nodes,
    ask_about_program,
    check_partitioner_options,
)
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..measure.tables import support_table
from ..program import graph_options
from ..runtime.planning import partition_for_device

_LEFT_BY_FILE = "the file leaves it on the CPU"


class Explanation(pd.DataFrame):
    """A program's `support`, with the columns `executorch_runs_on` and `executorch_reason`."""

    _metadata = ["delegates", "_refusals"]
    delegates: int
    """How many Vulkan delegates ExecuTorch makes of the model."""

    @property
    def support(self) -> pd.DataFrame:
        return pd.DataFrame(self)

    @property
    def graph_breaks(self) -> int:
        """How often a call leaves Vulkan for the CPU and comes back."""
        return max(self.delegates - 1, 0)

    @property
    def refusals(self) -> pd.DataFrame:
        """Each op that ExecuTorch leaves on the CPU, with those that the lab collapsed away."""
        return pd.DataFrame(self._refusals, columns=Refusal._fields)

    @property
    def summary(self) -> str:
        counts = {
            "Vulkan delegate": self.delegates,
            "graph break": self.graph_breaks,
            "op": len(self._refusals),
        }
        theirs = ", ".join(f"{n} {what}{'s' if n != 1 else ''}" for what, n in counts.items())
        ours = int((self["runs_on"] == "cpu").sum())
        return f"ExecuTorch: {theirs} on the CPU. The lab: {ours} of {len(self)} nodes on the CPU."

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.support!r}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.summary)}</p>{self.support._repr_html_()}"


def explain(
    graph: Graph, partitioner: Mapping[str, Any] | None = None, **options: Any
) -> Explanation:
    """ExecuTorch's verdict on each node beside the lab's, and the graph breaks on a device.

    `partitioner` holds the options of ExecuTorch's `VulkanPartitioner`, and `options` are
    `compile`'s. A graph from a `.pte` shows what the file has, unless `partitioner` is given.
    """
    check_partitioner_options(partitioner)
    split = partition_for_device(graph, graph_options(graph, options))
    table = support_table(split.original, split.reasons)
    verdict, origins = _verdict(graph, partitioner)
    reasons = _reasons(graph.nodes, origins, verdict.refusals)
    table["executorch_runs_on"] = ["cpu" if name in reasons else "vulkan" for name in table["node"]]
    table["executorch_reason"] = [reasons.get(name, "") for name in table["node"]]
    result = Explanation(table)
    result.delegates, result._refusals = verdict.delegates, verdict.refusals
    return result


def _verdict(graph: Graph, options: Mapping[str, Any] | None) -> tuple[Verdict, dict[str, str]]:
    """The verdict, and the name under which it knows each node."""
    names = {node.name: node.name for node in graph.nodes}
    if options is None and names.keys() <= graph.delegates.keys():
        return _from_file(graph), names
    if graph.source is not None:
        origins = {name: name.partition(".")[0] for name in names}
        # Nodes that were added after tracing are not in the source.
        if set(origins.values()) <= {node.name for node in graph.source.graph.nodes}:
            return ask_about_program(graph.source, options or {}), origins
    return ask_about_nodes(graph.nodes, options or {}), names


def _from_file(graph: Graph) -> Verdict:
    """A file holds verdicts without reasons. ExecuTorch, if it is installed, supplies those."""
    places = {node: graph.delegates[node.name] for node in graph.nodes}
    on_cpu = [node for node, delegate in places.items() if delegate is None]
    reasons = {}
    if on_cpu and importlib.util.find_spec("executorch"):
        reasons = {refusal.node: refusal.reason for refusal in ask_about_nodes(on_cpu, {}).refusals}
    refusals = [Refusal(n.name, n.op.name, reasons.get(n.name, _LEFT_BY_FILE)) for n in on_cpu]
    return Verdict(refusals, max((d + 1 for d in places.values() if d is not None), default=0))


def _reasons(
    nodes: Sequence[Node], origins: Mapping[str, str], refusals: Sequence[Refusal]
) -> dict[str, str]:
    """Both sides may split a call. A refused op goes to its twin among the parts, or to all."""
    parts = defaultdict(list)
    for node in nodes:
        parts[origins[node.name]].append(node)
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for origin, op, reason in refusals:
        twins = [node for node in parts[origin] if node.op.name == op.replace("_copy.", ".")]
        twins += [node for node in parts[origin] if node.op.name == op]
        for node in twins or parts[origin]:
            found[node.name][reason if twins else f"{op}: {reason}"] = None
    return {name: "; ".join(reasons) for name, reasons in found.items()}
