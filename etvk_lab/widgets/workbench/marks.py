"""Colours the graph by what a run measured."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, NotRequired, TypedDict

from ...base.text import show_bytes, show_microseconds
from ...codegen.dispatch import CONVERSION
from ...display.boxes import Box
from ...display.drawing import Mark
from ...display.style import BLUE, GREEN, ORANGE, RED
from ...measure.accesses import Accesses
from .runs import Run
from .traffic import show_moved

Colouring = Literal["latency", "traffic", "memory", "error", "runs on", "plain"]
_ERROR_DECADES = (-8, -2)


class Key(TypedDict):
    """An entry of a legend."""

    text: str
    colour: NotRequired[str]
    kind: NotRequired[Literal["fused", "badge"]]


def fused_groups(run: Run) -> list[tuple[str, ...]]:
    """No node is in two of them, as frames cannot overlap."""
    groups, taken = [], set[str]()
    for members in run.members.values():
        if len(members) > 1 and taken.isdisjoint(members):
            groups.append(members)
            taken.update(members)
    return groups


class Marker:
    """A fused group has one cost. All its members get the tint, and the last gets the figure."""

    def __init__(self, run: Run, colouring: Colouring, traffic: Accesses | None) -> None:
        self.run, self.colouring, self.traffic = run, colouring, traffic
        self.moved = traffic.by_node.to_dict() if traffic else {}
        self.hosts: defaultdict[str, list[str]] = defaultdict(list)
        for host, members in run.members.items():
            for member in members:
                self.hosts[member].append(host)
        table = run.profile.by_shader()
        self.conversions = table[table["shader"] == CONVERSION]["node"].value_counts().to_dict()
        self.microseconds = table.groupby("node")["us"].sum().to_dict()
        self.bytes = run.tensors.groupby("owner")["allocated_bytes"].sum().to_dict()
        self.verdicts = {row.node: row for row in run.check.table.itertuples()} if run.check else {}

    def __call__(self, box: Box) -> Mark:
        hosts = {host for name in box.members for host in self.hosts.get(name, [name])}
        members = set(box.members)
        ending = {host for host in hosts if self.run.members.get(host, [host])[-1] in members}
        count = sum(self.conversions.get(host, 0) for host in ending)

        def cost(costs: Mapping[str, float], colour: str, show: Callable[[float], str]) -> Mark:
            shared, own = (sum(costs.get(host, 0) for host in each) for each in (hosts, ending))
            if not shared:
                return Mark()
            return Mark(
                colour, min(shared / max(costs.values()), 1) ** 0.7, show(own) if own else ""
            )

        mark, on_cpu = Mark(), len(members & self.run.on_cpu.keys())
        if self.colouring == "latency":
            mark = cost(self.microseconds, ORANGE, show_microseconds)
        elif self.colouring == "traffic" and self.traffic:
            rows = self.traffic.dispatches
            mark = cost(self.moved, ORANGE, lambda _: show_moved(rows[rows["node"].isin(ending)]))
        elif self.colouring == "memory":
            mark = cost(self.bytes, BLUE, show_bytes)
        elif self.colouring == "error":
            mark = self._error(box)
        elif self.colouring == "runs on" and box.kind in ("node", "collapsed"):
            mark = Mark(RED, 0.8) if on_cpu else Mark(GREEN, 0.5)
        if on_cpu:  # work that is not on the GPU must show, whatever the colouring
            mark = replace(mark, figure=f"{on_cpu} on CPU" if box.kind == "collapsed" else "CPU")
        return replace(mark, badge=f"⇄{count}" if count else "")

    def _error(self, box: Box) -> Mark:
        rows = [self.verdicts[name] for name in box.members if name in self.verdicts]
        errors = [row.own_error for row in rows if not math.isnan(row.own_error)]
        if not errors:
            return Mark()
        figure = f"{max(errors):.0e}" if max(errors) else "exact"
        if not all(row.ok for row in rows):
            return Mark(RED, 1.3, figure)
        low, high = _ERROR_DECADES
        share = (math.log10(max(*errors, 10.0**low)) - low) / (high - low)
        return Mark(ORANGE, min(share, 1), figure)

    @property
    def legend(self) -> list[Key]:
        missing = self.run.no_traffic or "not counted yet"
        keys = {
            "traffic": [(ORANGE, "more traffic" if self.traffic else missing)],
            "latency": [(ORANGE, "more time")],
            "memory": [(BLUE, "more bytes")],
            "error": [(ORANGE, "more error"), (RED, "differs from PyTorch")],
            "runs on": [(GREEN, "Vulkan"), (RED, f"{self.run.cpu_runtime} on the CPU")],
        }
        legend = [Key(colour=colour, text=text) for colour, text in keys.get(self.colouring, ())]
        if fused_groups(self.run):
            legend.append({"kind": "fused", "text": "fused"})
        return legend + ([Key(kind="badge", text="conversions")] if self.conversions else [])
