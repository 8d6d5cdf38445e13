"""What an export is asked for, and what earlier attempts at it have taught."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import LabError, check_choice, suggest
from ...base.options import Layout, Options
from ...graph.graph import Graph
from ...graph.nodes import Node
from ...program import graph_options

EXPORT_OPTIONS = ("on_cpu", "decompose", "in_fp32", "partitioner", "verbatim")
"""The options of an export that `compile` lacks."""
NAMED = "on_cpu= names it"


@dataclass(frozen=True)
class Settings:
    options: Options
    partitioner: Mapping[str, Any]
    on_cpu: Mapping[str, str] = field(default_factory=dict)
    """The reason for each node that must stay out of the delegates."""
    ops_on_cpu: frozenset[str] = frozenset()
    """The same for ops, which may also be those into which ExecuTorch decomposes a node."""
    plain: frozenset[str] = frozenset()
    """The nodes that are written in plain ATen ops, and not as one of ET-VK's own."""
    state_on_cpu: bool = False
    verbatim: bool = False
    """Write the nodes as they are, even those that ET-VK aborts on, to reproduce a file."""
    decompose: tuple[str, ...] = ()
    in_fp32: tuple[str, ...] = ()

    def keywords(self, exactly: bool = False) -> dict[str, Any]:
        """Those of `to_pte` that ask for this. `exactly` adds what a file or a search decided."""
        defaults = vars(Options())
        chosen = {name: each for name, each in vars(self.options).items() if each != defaults[name]}
        nodes = [name for name, why in self.on_cpu.items() if exactly or why == NAMED]
        own = {
            "on_cpu": [*nodes, *sorted(self.ops_on_cpu)],
            "decompose": [*self.decompose, *(sorted(self.plain) if exactly else ())],
            "in_fp32": list(self.in_fp32),
            "partitioner": dict(self.partitioner),
            "verbatim": exactly and self.verbatim,
        }
        return chosen | {name: each for name, each in own.items() if each}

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

    def reason_for_cpu(self, node: str, op: str) -> str | None:
        return self.on_cpu.get(node) or (NAMED if self.ops_on_cpu & spellings(op) else None)


def spellings(op: str) -> set[str]:
    """An op as `aten.add.Tensor`, `aten.add`, `add.Tensor` and `add`."""
    words = op.split(".")
    return {op, ".".join(words[:2]), ".".join(words[1:]), ".".join(words[1:2])}


def names_of(node: Node) -> set[str]:
    return {node.name, *spellings(node.op.name)}


def settings_for(graph: Graph, options: Mapping[str, Any]) -> Settings:
    given = {**graph.export_options, **options}
    on_cpu, decompose, in_fp32 = (_names(key, given.pop(key, None)) for key in EXPORT_OPTIONS[:3])
    partitioner, verbatim = given.pop("partitioner", None), given.pop("verbatim", False)
    check_choice("value of verbatim=", verbatim, (True, False))
    if not isinstance(partitioner, Mapping | None):
        raise LabError(
            "partitioner= takes VulkanPartitioner's options as a dict, such as "
            f"{{'require_dynamic_shapes': True}}; got {partitioner!r}."
        )
    chosen = graph_options(graph, given)
    for name in chosen.layouts:
        graph[name]  # it says which names there are
    # A traced node is often named as its op is, and then the name is the node's.
    nodes = {node.name: NAMED for node in graph.nodes if node.name in on_cpu}
    ops = frozenset(on_cpu).difference(nodes)
    own = {"verbatim": verbatim, "decompose": decompose, "in_fp32": in_fp32}
    return Settings(chosen, partitioner or {}, nodes, ops, **own)


def _names(option: str, given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else () if given is None else given
    if isinstance(names, list | tuple | set | frozenset) and all(type(n) is str for n in names):
        return tuple(names)
    raise LabError(f"{option}= takes a list of names of nodes or ops; got {given!r}.")


def check_names(graph: Graph, settings: Settings, lowered_ops: set[str]) -> None:
    """`on_cpu` may also name the ops into which ExecuTorch decomposed the nodes."""
    own = {name for node in graph.nodes for name in names_of(node)}
    lowered = {name for op in lowered_ops for name in spellings(op)}
    for option in EXPORT_OPTIONS[:3]:
        known = own | lowered if option == "on_cpu" else own
        names = settings.ops_on_cpu if option == "on_cpu" else getattr(settings, option)
        # A graph that was cut from another keeps that one's names.
        for name in {*names} - known - {*graph.export_options.get(option, ())}:
            hint = suggest(name, sorted(known - {""}))
            raise LabError(f"{option}= names {name!r}, which is no node or op of the graph.{hint}")
