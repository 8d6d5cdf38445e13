"""The rule that adds a residual inside the norm before it."""

from __future__ import annotations

from ...graph.nodes import Node
from ...ops.rms_norm import RMS_NORM, RMS_NORM_WITH_RESIDUAL
from ..rewriter import Rewriter
from .chains import pointwise_nodes


def residual_into_norm(graph: Rewriter, node: Node) -> Node | None:
    """A residual that is added to an RMS norm's result, as in Gemma, is added before the store."""
    if node.op.name != "aten.add.Tensor" or not pointwise_nodes(graph, node):
        return None
    kinds = {(value.shape, value.dtype) for value in (*node.inputs, *node.outputs)}
    if len(set(node.inputs)) != 2 or len(kinds) != 1 or node.arguments["alpha"] != 1:
        return None
    for normed, residual in (node.inputs, node.inputs[::-1]):
        norm = graph.absorbable(normed, node)
        if norm and norm.op is RMS_NORM:
            arguments = [*norm.arguments.values(), residual]
            return graph.fuse([norm, node], RMS_NORM_WITH_RESIDUAL, arguments, node.outputs)
    return None
