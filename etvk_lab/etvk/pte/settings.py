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
_ASKED = "on_cpu= names it"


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
    decompose: tuple[str, ...] = ()
    in_fp32: tuple[str, ...] = ()

    def keywords(self, exactly: bool = False) -> dict[str, Any]:
        """Those of `to_pte` that ask for this. `exactly` adds what a file or a search decided."""
        defaults = vars(Options())
        chosen = {name: each for name, each in vars(self.options).items() if each != defaults[name]}
        own = {
            "on_cpu": [name for name, why in self.on_cpu.items() if exactly or why == _ASKED],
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

    def reason_for_cpu(self, node: Node) -> str | None:
        return next((self.on_cpu[name] for name in names_of(node) if name in self.on_cpu), None)


def spellings(op: str) -> tuple[str, ...]:
    """An op as `aten.add.Tensor`, `aten.add`, `add.Tensor` and `add`."""
    words = op.split(".")
    return op, ".".join(words[:2]), ".".join(words[1:]), ".".join(words[1:2])


def names_of(node: Node) -> tuple[str, ...]:
    return node.name, *spellings(node.op.name)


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
    reasons = dict.fromkeys(on_cpu, _ASKED)
    return Settings(
        chosen, partitioner or {}, reasons, verbatim=verbatim, decompose=decompose, in_fp32=in_fp32
    )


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
        # A graph that was cut from another keeps that one's names.
        for name in {*getattr(settings, option)} - known - {*graph.export_options.get(option, ())}:
            hint = suggest(name, sorted(known - {""}))
            raise LabError(f"{option}= names {name!r}, which is no node or op of the graph.{hint}")
