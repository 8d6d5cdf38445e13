"""Replaces each ATen node that has no kernel with its parts, if the device runs them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..base.errors import LabError
from ..graph.decomposition import add_decomposed, agree, can_decompose
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves, map_arguments


def expand(
    graph: Graph, unsupported_reason: Callable[[Node], str | None]
) -> tuple[Graph, dict[str, str]]:
    """The graph with those parts, and by node name, why others' parts would not do.

    Each part has the user's node as its part, and the last ones make that node's own outputs.
    """
    nodes: list[Node] = []
    reasons: dict[str, str] = {}
    scratch = graph.derive(graph.nodes, graph.outputs)
    for node in graph.nodes:
        parts = _decomposed(scratch, node) if can_decompose(node.op, node.arguments) else []
        for part in parts:
            if reason := unsupported_reason(part):
                reasons[node.name] = f"it decomposes to {part.op.name}, whose {reason}"
                parts = []
                break
        nodes += parts or [node]
    return graph.derive(nodes, graph.outputs), reasons


def _decomposed(scratch: Graph, node: Node) -> list[Node]:
    first = len(scratch.nodes)
    try:
        results = list(leaves(add_decomposed(scratch, node.name, node.op, node.arguments)))
    except LabError:  # a part's shape rule may be stricter than PyTorch's
        return []
    made = {value for part in scratch.nodes[first:] for value in part.outputs}
    own: dict[Value, Value] = {}
    for output, result in zip(node.outputs, results, strict=False):
        if not isinstance(result, Value) or not output.is_tensor or not agree(output, result):
            return []
        if result not in made or result in own:
            result = scratch.op("aten.clone", result, name=scratch.unique_name(f"{node.name}.copy"))
        own[result] = output

    def renamed(argument: object) -> object:
        return own.get(argument, argument) if isinstance(argument, Value) else argument

    return [
        replace(
            part,
            arguments=map_arguments(renamed, part.arguments),
            outputs=tuple(own.get(value, value) for value in part.outputs),
            parts=(node,),
        )
        for part in scratch.nodes[first:]
    ]
