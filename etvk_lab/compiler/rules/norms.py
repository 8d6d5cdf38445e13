"""Rules that give a norm its usual form, and add a residual inside it."""

from __future__ import annotations

from ...graph.nodes import Node
from ...ops.norms import LAYER_NORM, NATIVE_LAYER_NORM
from ...ops.rms_norm import ATEN_RMS_NORM, RMS_NORM, RMS_NORM_WITH_RESIDUAL, aten_epsilon
from ..rewriter import Rewriter
from .chains import pointwise_nodes


def norms_of_rows(graph: Rewriter, node: Node) -> Node | None:
    """nn.RMSNorm and native_layer_norm over the last dim become the ops that later rules merge."""
    if node.op not in (ATEN_RMS_NORM, NATIVE_LAYER_NORM) or not graph.supported(node):
        return None
    (x, shape, weight, *rest), (result, *statistics) = node.arguments.values(), node.outputs
    if len(shape) != 1 or not all(graph.only_feeds(value, ()) for value in statistics):
        return None
    if node.op is ATEN_RMS_NORM:
        return graph.fuse([node], RMS_NORM, [x, weight, aten_epsilon(*rest)], [result])
    return graph.fuse([node], LAYER_NORM, [x, shape, weight, *rest, False], [result])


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
