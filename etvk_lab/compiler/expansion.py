"""Replaces each ATen node that has no kernel with its pieces, if the device runs them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..base import sizes
from ..base.errors import LabError
from ..graph.decomposition import add_pieces, can_decompose
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves, map_arguments


def expand(graph: Graph, refusal: Callable[[Node], str | None]) -> tuple[Graph, dict[str, str]]:
    """The graph with those pieces, and by node name, why others' pieces would not do.

    Each piece has the user's node as its part, and the last ones make that node's own outputs.
    """
    nodes: list[Node] = []
    reasons: dict[str, str] = {}
    scratch = graph.derive(graph.nodes, graph.outputs)
    for node in graph.nodes:
        pieces = _pieces(scratch, node) if can_decompose(node.op, node.arguments) else []
        for piece in pieces:
            if reason := refusal(piece):
                reasons[node.name] = f"it decomposes to {piece.op.name}, whose {reason}"
                pieces = []
                break
        nodes += pieces or [node]
    return graph.derive(nodes, graph.outputs), reasons


def _pieces(scratch: Graph, node: Node) -> list[Node]:
    first = len(scratch.nodes)
    try:
        results = list(leaves(add_pieces(scratch, node.name, node.op, node.arguments)))
    except LabError:  # a piece's shape rule may be stricter than PyTorch's
        return []
    made = {value for piece in scratch.nodes[first:] for value in piece.outputs}
    own: dict[Value, Value] = {}
    for output, result in zip(node.outputs, results, strict=False):
        if not isinstance(result, Value) or not _agree(output, result):
            return []
        if result not in made or result in own:
            result = scratch.op("aten.clone", result, name=scratch.unique_name(f"{node.name}.copy"))
        own[result] = output

    def renamed(argument: object) -> object:
        return own.get(argument, argument) if isinstance(argument, Value) else argument

    return [
        replace(
            piece,
            arguments=map_arguments(renamed, piece.arguments),
            outputs=tuple(own.get(value, value) for value in piece.outputs),
            parts=(node,),
        )
        for piece in scratch.nodes[first:]
    ]


def _agree(first: Value, second: Value) -> bool:
    """Two rules may spell one size in different ways, so this goes by the largest."""
    ours, theirs = ([*map(sizes.largest, value.shape)] for value in (first, second))
    return first.is_tensor and (ours, first.dtype) == (theirs, second.dtype)
