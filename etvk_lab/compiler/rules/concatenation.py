"""Rules that spare a concatenation its copies."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...base import sizes
from ...base.sizes import Size
from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from ...ops.concatenation import CAT
from ..rewriter import Rewriter

_CAT_IN_PLACE = replace(CAT, name="fused.cat.default")


class Part(NamedTuple):
    """Where a value lies in a concatenation's result."""

    whole: Value
    dim: int
    start: Size


def _dim(node: Node) -> int:
    return node.arguments["dim"] % len(node.outputs[0].shape)


def _is_plain(graph: Rewriter, node: Node) -> bool:
    """Whether it is a concatenation that converts nothing, and whose tensors never change."""
    kinds = {(value.dtype, len(value.shape)) for value in (*node.inputs, *node.outputs)}
    return node.op is CAT and len(kinds) == 1 and graph.supported(node) and graph.can_move(node)


def extend_concatenations(graph: Rewriter, node: Node) -> Node | None:
    """A concatenation that starts with all the parts of an earlier one takes that one's result."""
    if not _is_plain(graph, node):
        return None

    def is_start(other: Node) -> bool:
        earlier = graph.position[other] < graph.position[node]
        begins = len(other.inputs) > 1 and other.inputs == parts[: len(other.inputs)]
        return earlier and begins and _is_plain(graph, other) and _dim(other) == _dim(node)

    parts = node.inputs
    while start := next(filter(is_start, graph.users[parts[0]]), None):
        parts = (*start.outputs, *parts[len(start.inputs) :])
    if parts == node.inputs:
        return None
    return graph.fuse([node], CAT, [list(parts), _dim(node)], node.outputs)


def concatenate_in_place(graph: Rewriter, node: Node) -> Node | None:
    """In buffers, the nodes that compute a concatenation's parts write them into its result."""
    if not _is_plain(graph, node) or not any(value in graph.producer for value in node.inputs):
        return None
    # Its memory is addressed before it runs, when the sizes that other nodes find are unknown.
    if not all(isinstance(s, sizes.Dim) for s in sizes.symbols_in(*node.outputs[0].shape)):
        return None
    return graph.fuse([node], _CAT_IN_PLACE, [list(node.inputs), _dim(node)], node.outputs)


def concatenated_parts(graph: Graph) -> dict[Value, Part]:
    """The values that could be written straight into a concatenation's result."""
    # A user's kernel may take its result to be a whole tensor.
    own = (node for node in graph.nodes if node.op.name.startswith(("aten.", "fused.")))
    movable = {value for node in own for value in node.outputs}.difference(graph.outputs)
    parts: dict[Value, Part] = {}
    for node in graph.nodes:
        start = 0
        for value in node.inputs if node.op is _CAT_IN_PLACE else ():
            if value in movable:
                parts.setdefault(value, Part(node.outputs[0], _dim(node), start))
            start += value.shape[_dim(node)]
    return parts
