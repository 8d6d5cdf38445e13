"""Rules that drop views, or move them from between two ops that could merge.

ExecuTorch's exporter flattens the input of each linear to a matrix, and unflattens the result.
Window attention puts the rows of a norm's result in another order.
"""

from __future__ import annotations

from ...codegen.views import IndexMap, flat_index, indices
from ...graph.nodes import Node, Value, with_sizes
from ...ops.linear import LINEAR, LINEAR_Q4
from ...ops.norms import LAYER_NORM
from ...ops.rearranging import ROLL
from ...ops.rms_norm import RMS_NORM
from ...ops.views import PERMUTE, TRANSPOSE, VIEW
from ..rewriter import Rewriter


def _is_plain_view(graph: Rewriter, node: Node | None) -> bool:
    if node is None or node.op is not VIEW or not graph.can_move(node):
        return False
    return node.outputs[0].name not in graph.keep


def remove_views(graph: Rewriter, node: Node) -> bool:
    """A view that changes nothing, or that repeats an earlier one, is dropped."""
    if not _is_plain_view(graph, node):
        return False
    source, view = node.inputs[0], node.outputs[0]
    earlier = (
        user.outputs[0]
        for user in graph.users[source]
        if _is_plain_view(graph, user) and graph.position[user] < graph.position[node]
    )
    same = next((value for value in (source, *earlier) if value.shape == view.shape), None)
    if same is None:
        return False
    graph.bypass(node, same)
    return True


def _keeps_order(graph: Rewriter, node: Node) -> bool:
    """Whether a node is a reshape by any name, such as a transposition of an axis of length 1."""
    if node.op is VIEW:
        return _is_plain_view(graph, node)
    if not node.op.view or node.returns_list or len(node.inputs) != 1 or not graph.can_move(node):
        return False
    (result,), (_, *rest) = node.outputs, with_sizes(node.arguments).values()
    x, out = (
        IndexMap(shape, (flat_index(indices(shape), shape),))
        for shape in (node.inputs[0].shape, result.shape)
    )
    same = out.numel == x.numel and node.op.view(out, x, *rest) == out
    return same and result.name not in graph.keep


def _feeds_pointwise(graph: Rewriter, value: Value) -> bool:
    return any(
        user.op.formula or (_keeps_order(graph, user) and _feeds_pointwise(graph, user.outputs[0]))
        for user in graph.users[value]
    )


def _view_of_rows(graph: Rewriter, node: Node) -> Node | None:
    """The view that alone reads a node's result, if it leaves the last dim as it is."""
    result = node.outputs[0]
    view = next(iter(graph.users[result]), None)
    if view is None or not _keeps_order(graph, view) or graph.absorbable(result, view) is None:
        return None
    return view if result.shape and view.outputs[0].shape[-1:] == result.shape[-1:] else None


def _view_first(graph: Rewriter, node: Node, view: Node) -> bool:
    """The node works on each row alone, so it may as well take its input in the view's shape."""
    x, *rest = node.arguments.values()
    shape = (*view.outputs[0].shape[:-1], x.shape[-1])
    earlier = graph.producer.get(x)
    if earlier is not None and _is_plain_view(graph, earlier):
        if graph.only_feeds(x, [node]) and node.inputs.count(x) == 1:
            graph.remove(earlier)
        x = earlier.inputs[0]
    if x.shape == shape:
        graph.remove(node)
    else:
        source, x = x, Value(f"{view.name}.early", shape, x.dtype, "node")
        graph.fuse([node], VIEW, [source, list(shape)], [x], name=x.name).parts = ()
    graph.fuse([view], node.op, [x, *rest], view.outputs, name=node.name).parts = (node, view)
    return True


def view_before_linear(graph: Rewriter, node: Node) -> bool:
    """A view between a linear and a pointwise op moves ahead, so that those two can merge."""
    if node.op not in (LINEAR, LINEAR_Q4) or len(node.inputs[1].shape) != 2:
        return False
    view, bias = _view_of_rows(graph, node), node.arguments["bias"]
    if view is None or (bias is not None and len(bias.shape) > 1):
        return False
    return _feeds_pointwise(graph, view.outputs[0]) and _view_first(graph, node, view)


def _only_moves_rows(node: Node) -> bool:
    """Whether a node permutes or rolls any dims but the last."""
    given, rank = node.arguments, len(node.inputs[0].shape)
    if node.op is PERMUTE:
        dims = [dim for place, dim in enumerate(given["dims"]) if dim % rank != place]
    elif node.op is TRANSPOSE:
        dims = [given["dim0"], given["dim1"]]
    else:
        dims = given["dims"] if node.op is ROLL else []
    return bool(dims) and len(node.inputs) == 1 and all(dim % rank < rank - 1 for dim in dims)


def _reorder_first(graph: Rewriter, node: Node) -> bool:
    """The node works on each row alone, so it may as well take its rows in their final order."""
    move = next(iter(graph.users[node.outputs[0]]), None)
    if move is None or not _only_moves_rows(move):
        return False
    if not graph.absorbable(node.outputs[0], move) or not graph.can_move(move):
        return False
    (x, *rest), (_, *how) = node.arguments.values(), move.arguments.values()
    moved = Value(f"{move.name}.early", move.outputs[0].shape, x.dtype, "node")
    graph.fuse([node], move.op, [x, *how], [moved], name=moved.name).parts = ()
    graph.fuse([move], node.op, [moved, *rest], move.outputs, name=node.name).parts = (node, move)
    return True


def view_before_norm(graph: Rewriter, node: Node) -> bool:
    """A view of a norm's rows moves ahead, so that it needs no copy, and the norm can merge."""
    over_rows = node.op is LAYER_NORM and len(node.arguments["normalized_shape"]) == 1
    if not over_rows and node.op is not RMS_NORM:
        return False
    view = _view_of_rows(graph, node)
    return _view_first(graph, node, view) if view else _reorder_first(graph, node)
