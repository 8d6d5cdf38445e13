"""What an export is asked for, and what earlier attempts at it have taught."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import LabError, suggest
from ...base.options import Layout, Options
from ...graph.graph import Graph
from ...graph.nodes import Node
from ...program import graph_options

EXPORT_OPTIONS = ("on_cpu", "partitioner")
"""The options of an export that `compile` lacks."""


@dataclass(frozen=True)
class Settings:
    options: Options
    partitioner: Mapping[str, Any]
    on_cpu: Mapping[str, str] = field(default_factory=dict)
    """The reason for each node or op that must stay out of the delegates."""
    plain: frozenset[str] = frozenset()
    """The nodes that are written in plain ATen ops, and not as one of ET-VK's own."""
    state_on_cpu: bool = False
    verbatim: bool = False
    """Write the nodes as they are, even those that ET-VK aborts on, to reproduce a file."""

    @property
    def half(self) -> bool:
        asked = self.options.precision == "fp16" and "fp16" not in self.options.limits.without
        return self.partitioner.get("force_fp16", asked)

    def layout(self, graph: Graph, name: str) -> Layout:
        """The layout that is wanted for a value."""
        options = self.options
        if name in options.layouts:
            return options.layouts[name]
        if options.storage == "exported":
            return graph.exported.get(name, Layout())
        return Layout(options.storage, options.packing)

    def reason_for_cpu(self, node: Node) -> str | None:
        return next((self.on_cpu[name] for name in names_of(node) if name in self.on_cpu), None)


def spellings(op: str) -> tuple[str, ...]:
    """An op as `aten.add.Tensor`, `aten.add`, `add.Tensor` and `add`."""
    words = op.split(".")
    return op, ".".join(words[:2]), ".".join(words[1:]), ".".join(words[1:2])


def names_of(node: Node) -> tuple[str, ...]:
    return node.name, *spellings(node.op.name)


def settings_for(graph: Graph, options: Mapping[str, Any]) -> Settings:
    given = dict(options)
    on_cpu, partitioner = (given.pop(name, None) for name in EXPORT_OPTIONS)
    if not isinstance(partitioner, Mapping | None):
        raise LabError(
            "partitioner= takes VulkanPartitioner's options as a dict, such as "
            f"{{'require_dynamic_shapes': True}}; got {partitioner!r}."
        )
    names = [on_cpu] if isinstance(on_cpu, str) else () if on_cpu is None else on_cpu
    is_listed = isinstance(names, list | tuple | set | frozenset)
    if not is_listed or not all(isinstance(name, str) for name in names):
        raise LabError(f"on_cpu= takes a list of names of nodes or ops; got {on_cpu!r}.")
    chosen = graph_options(graph, given)
    for name in chosen.layouts:
        graph[name]  # it says which names there are
    return Settings(chosen, partitioner or {}, dict.fromkeys(names, "on_cpu= names it"))


def check_names(graph: Graph, settings: Settings, lowered_ops: set[str]) -> None:
    """`on_cpu` may also name the ops into which ExecuTorch decomposed the nodes."""
    known = {name for node in graph.nodes for name in names_of(node)}
    known |= {name for op in lowered_ops for name in spellings(op)}
    for name in settings.on_cpu:
        if name not in known:
            hint = suggest(name, sorted(known - {""}))
            raise LabError(f"on_cpu= names {name!r}, which is no node or op of the graph.{hint}")
