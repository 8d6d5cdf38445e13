"""What a drawing of a graph shows: its boxes, and the arrows between them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from ..base import dtypes, sizes
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..ops.cases import ValueKind
from .repeats import repeated_layers

_MAX_WITH_CONSTANTS = 16
_MAX_EXPANDED = 40
_MAX_READERS = 8


@dataclass(frozen=True, eq=False)
class Box:
    kind: Literal["node", "collapsed", "input", "scalar", "constant", "state", "output"]
    name: str
    title: str
    detail: str
    tooltip: str
    members: tuple[str, ...] = ()
    """The nodes, or the one declared value, that the box stands for."""
    results: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrow:
    """From a value to what reads it, or from a node to the state that it writes."""

    source: Box
    target: Box
    value: Value


def _short_type(value: Value) -> str:
    if not value.is_tensor:
        return "int"
    dtype = "" if value.dtype == torch.float32 else f"{dtypes.name(value.dtype)} "
    return dtype + sizes.show_shape(value.shape)


def _declared_box(value: Value) -> Box:
    kind: ValueKind | Literal["scalar"] = value.kind if value.is_tensor else "scalar"
    detail = f"{kind} {_short_type(value)}" if value.is_tensor else kind
    names = (value.name,)
    return Box(kind, value.name, value.name, detail, f"{value.name}: {value.type}", names, names)


def _node_box(node: Node) -> Box:
    result = _short_type(node.outputs[0]) if node.outputs else ""
    more = f" +{len(node.outputs) - 1}" if len(node.outputs) > 1 else ""
    # A name such as "linear_3" says what the op is already.
    detail = f"{'' if node.name.startswith(node.label) else node.label} {result}{more}".strip()
    results = tuple(value.name for value in node.outputs)
    return Box("node", node.name, node.name, detail, repr(node), (node.name,), results)


def can_collapse(graph: Graph) -> bool:
    return len(graph.nodes) > _MAX_EXPANDED and bool(repeated_layers(graph.nodes))


def _collapsed(graph: Graph, opened: Collection[str]) -> dict[Node, Box]:
    """A stack's first layer stays open, as does each layer that has a node in `opened`."""
    collapsed: dict[Node, Box] = {}
    for stack in repeated_layers(graph.nodes):
        layers = [graph.nodes[span.start : span.stop] for span in stack[1:]]
        for is_open, group in itertools.groupby(
            layers, lambda layer: any(node.name in opened for node in layer)
        ):
            if is_open:
                continue
            closed = list(group)
            nodes = [node for layer in closed for node in layer]
            box = Box(
                "collapsed",
                nodes[0].name,
                f"{len(closed)} more layer{'s' if len(closed) > 1 else ''}",
                f"{len(nodes)} nodes, collapsed",
                f"{nodes[0].name} to {nodes[-1].name}",
                tuple(node.name for node in nodes),
            )
            collapsed |= dict.fromkeys(nodes, box)
    return collapsed


def boxes_and_arrows(
    graph: Graph, collapse: bool = True, opened: Collection[str] = ()
) -> tuple[list[Box], list[Arrow]]:
    collapsed = _collapsed(graph, opened) if collapse and can_collapse(graph) else {}
    box_of = {node: collapsed.get(node) or _node_box(node) for node in graph.nodes}
    readers: defaultdict[Value, dict[Box, None]] = defaultdict(dict)
    written = set()
    for node, box in box_of.items():
        written |= {(value, box) for value in node.mutated if value.kind == "state"}
        for value in node.inputs:
            readers[value][box] = None
    ends = {
        value: Box("output", value.name, "output", "", f"{value.name}: {value.type}")
        for value in graph.outputs
    }
    for value, box in ends.items():
        readers[value][box] = None

    def is_shown(value: Value) -> bool:
        if value.kind == "input" or not readers[value] or value in ends:
            return True
        if value.kind == "constant":
            return len(graph.nodes) <= _MAX_WITH_CONSTANTS
        return any(box.kind != "collapsed" for box in readers[value])

    declared = (value for value in graph.values.values() if value.kind != "node")
    sources = {value: _declared_box(value) for value in declared if is_shown(value)}
    sources |= {value: box for node, box in box_of.items() for value in node.outputs}
    arrows = []
    for value, source in sources.items():
        targets = [box for box in readers[value] if box is not source]
        # Arrows from a position or a mask to every layer would bury the rest.
        shown = targets if len(targets) <= _MAX_READERS else targets[:2]
        arrows += [
            Arrow(box, source, value) if (value, box) in written else Arrow(source, box, value)
            for box in shown
        ]
    return list(dict.fromkeys((*sources.values(), *box_of.values(), *ends.values()))), arrows
