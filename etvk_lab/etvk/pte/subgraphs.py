"""What a search for a fault exports: a prefix of a graph, or a probe of every result."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from .replay import is_identity


def results_of(node: Node) -> list[Value]:
    """The tensors that an export can return. One that repeats another would break the file."""
    return [] if is_identity(node) else [value for value in node.outputs if value.is_tensor]


def prefix(graph: Graph, last: Node) -> Graph:
    """The graph as far as `last`. It returns what is still needed then, so fusions stay whole."""
    count = graph.nodes.index(last) + 1
    later = {*graph.outputs, *(value for node in graph.nodes[count:] for value in node.inputs)}
    for node in reversed(graph.nodes[:count]):
        if is_identity(node) and node.outputs[0] in later:
            later.add(node.inputs[0])
    live = [value for node in graph.nodes[:count] for value in results_of(node) if value in later]
    return _returning(graph, count, live or results_of(last))


def probe(graph: Graph, count: int, fused: Collection[Node]) -> Graph:
    """The graph's first nodes, returning each result that something reads.

    It leaves out those of `fused` nodes, since returning them would undo the fusion.
    """
    kept = [node for node in graph.nodes[:count] if node not in fused]
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    results = [value for node in kept for value in results_of(node) if value in read]
    return _returning(graph, count, results)


def _returning(graph: Graph, count: int, outputs: Sequence[Value]) -> Graph:
    """ET-VK fuses a cache's write with the attention that reads it, and has no lone write."""
    nodes = graph.nodes[:count]
    read = {value for node in nodes if node.outputs for value in node.inputs}
    return graph.derive([n for n in nodes if n.outputs or read & set(n.mutated)], outputs)


def ancestors(graph: Graph, last: Node) -> list[Node]:
    """`last`, and the nodes whose tensors lead to it, the latest first."""
    needed, found = set(last.inputs), [last]
    for node in reversed(graph.nodes[: graph.nodes.index(last)]):
        if any(value.is_tensor and value in needed for value in (*node.outputs, *node.mutated)):
            needed.update(node.inputs)
            found.append(node)
    return found
