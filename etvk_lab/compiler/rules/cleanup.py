"""Rules that remove work."""

from __future__ import annotations

from ...graph.nodes import Node
from ...graph.scalars import input_element
from ...ops.concatenation import CAT
from ...ops.padding import CONSTANT_PAD, PAD
from ...ops.scalars import ITEM, SELECT_AS_SYMINT
from ...ops.views import SELECT
from ..patterns.expressing import is_copy
from ..rewriter import Rewriter


def remove_copies(graph: Rewriter, node: Node) -> bool:
    """A copy that changes neither dtype nor shape is dropped, as is a border of no width."""
    adds_nothing = node.op in (PAD, CONSTANT_PAD) and all(n == 0 for n in node.arguments["pad"])
    joins_nothing = node.op is CAT and len(node.inputs) == 1
    if not (is_copy(node) or adds_nothing or joins_nothing) or not graph.can_move(node):
        return False
    source, copy = node.inputs[0], node.outputs[0]
    if (source.shape, source.dtype) != (copy.shape, copy.dtype) or copy.name in graph.keep:
        return False
    graph.bypass(node, source)
    return True


def select_as_symint(graph: Rewriter, node: Node) -> Node | None:
    """select + item on an integer input is read by the host, and nothing waits for the GPU."""
    if node.op is not ITEM:
        return None
    source, *ends = node.arguments.values()
    element = input_element(source, (), graph.producer, graph.mutable)
    if element is None:
        return None
    parts, select = [node], graph.producer.get(source)
    if select is not None and select.op is SELECT and graph.only_feeds(source, [node]):
        parts.append(select)
    return graph.fuse(parts, SELECT_AS_SYMINT, [*element, *ends], node.outputs, name=node.name)
