"""Where each node runs in the lab, beside where ExecuTorch would run it on a device."""

from __future__ import annotations

import contextlib
import html
import importlib.util
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..base.options import Options
from ..etvk.pte.gaps import gaps_in
from ..etvk.pte.lowering import Export
from ..etvk.pte.partitioner import Refusal
from ..etvk.pte.settings import EXPORT_OPTIONS, Settings
from ..etvk.pte.to_pte import LEFT_BY_FILE, Model, open_model
from ..etvk.pte.toolchain import Fault
from ..graph.graph import Graph
from ..importers.pte import Method
from ..measure.tables import support_table
from ..program import graph_options
from ..runtime.planning import partition_for_device

Verdict = tuple[list[Refusal], int, dict[str, str]]
"""The ops on the CPU, the number of delegates, and why each node that cannot run at all fails."""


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
    graph: Model, partitioner: Mapping[str, Any] | None = None, **options: Any
) -> Explanation:
    """ExecuTorch's verdict on each node beside the lab's, and the graph breaks on a device.

    The options are those of `to_pte`, and the verdict is on the file that it would write. A graph
    from a `.pte` shows what that file has, unless an option changes an export.
    """
    given = options | {"partitioner": partitioner}
    graph, file, settings = open_model(graph, None, "forward", given)
    if file and partitioner is not None:
        file, settings = None, replace(settings, on_cpu={}, verbatim=False)
    ours = graph_options(graph, {name: options[name] for name in options.keys() - EXPORT_OPTIONS})
    partition = partition_for_device(graph, ours)
    table = support_table(partition.original, partition.reasons)
    refusals, delegates, failures = _of_file(graph, file) if file else _of_export(graph, settings)
    reasons = _reasons(graph, refusals)
    places = dict.fromkeys(failures, "fails") | dict.fromkeys(reasons, "cpu")
    table["executorch_runs_on"] = [places.get(name, "vulkan") for name in table["node"]]
    table["executorch_reason"] = [(reasons | failures).get(name, "") for name in table["node"]]
    result = Explanation(table)
    result.delegates, result._refusals = delegates, refusals
    return result


def _of_export(graph: Graph, settings: Settings, proves: bool = True) -> Verdict:
    export = Export(graph, settings, proves)
    try:
        export.run()
    except Fault as fault:
        if not export.ops or "" in fault.reasons:  # there is no verdict on the other nodes
            raise
        return export.refusals, export.delegates, fault.reasons
    return export.refusals, export.delegates, {}


def _of_file(graph: Graph, file: Method) -> Verdict:
    """A file holds verdicts without reasons. ExecuTorch, if it is installed, supplies those."""
    places = {node: graph.delegates[node.name] for node in graph.nodes}
    on_cpu = [node for node, delegate in places.items() if delegate is None]
    results = [value for node in on_cpu for value in node.outputs if value.is_tensor]
    reasons = {}
    if results and importlib.util.find_spec("executorch"):
        with contextlib.suppress(Fault):
            afresh = _of_export(graph, Settings(Options(), {}), proves=False)
            reasons = {refusal.node: refusal.reason for refusal in afresh[0]}
    refusals = [Refusal(n.name, n.op.name, reasons.get(n.name, LEFT_BY_FILE)) for n in on_cpu]
    delegates = max((place + 1 for place in places.values() if place is not None), default=0)
    return refusals, delegates, {name: gap.reason for name, _, gap in gaps_in(file)}


def _reasons(graph: Graph, refusals: Sequence[Refusal]) -> dict[str, str]:
    """A reason names its op if that is only a part into which ExecuTorch split the node."""
    ops = {node.name: node.op.name for node in graph.nodes}
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for name, op, reason in refusals:
        is_whole = ops.get(name) in (op, op.replace("_copy.", "."))
        found[name][reason if is_whole else f"{op}: {reason}"] = None
    return {name: "; ".join(reasons) for name, reasons in found.items()}
