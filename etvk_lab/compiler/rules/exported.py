"""Rules that clear what ExecuTorch's exporter leaves, so that the merging rules can apply.

It flattens a linear's input to a matrix and unflattens the result, and it repeats that work, and
any quantising of the input, for each of the linears that share it.
"""

from __future__ import annotations

import torch

from ...codegen.views import IndexMap, flat_index, indices
from ...graph.nodes import Node, Value, with_sizes
from ...ops.copies import COPIES
from ...ops.linear import LINEAR, LINEAR_Q4
from ...ops.quantization import limits_of
from ...ops.quantized_activations import BYTE_LIMITS, CHOOSE_QPARAMS, DYNAMIC_LINEAR, ROUND_ROWS
from ...ops.registry import REGISTRY
from ...ops.scalars import on_host
from ...ops.views import VIEW
from ..rewriter import Rewriter

_RMS_NORM = REGISTRY["et_vk.rms_norm.default"]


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


def remove_index_casts(graph: Rewriter, node: Node) -> bool:
    """Embeddings take int64 indices as they are, where ET-VK first narrows them to int32."""
    if node.op not in COPIES or not graph.supported(node) or not graph.can_move(node):
        return False
    wide, narrow = node.inputs[0], node.outputs[0]
    readers = [
        user
        for user in graph.users[narrow]
        if user.op.lower is on_host or user.arguments.get("indices") is narrow
    ]
    if (wide.dtype, narrow.dtype) != (torch.int64, torch.int32) or wide.shape != narrow.shape:
        return False
    if not graph.only_feeds(narrow, readers):
        return False
    graph.bypass(node, wide)
    return True


def quantize_once(graph: Rewriter, node: Node) -> bool:
    """Linears with 8-bit activations share one dispatch that rounds their input, row by row."""
    if node.op is not CHOOSE_QPARAMS or not graph.supported(node) or not graph.can_move(node):
        return False
    x, mapping, block, dtype, low, high, eps, *_ = node.arguments.values()
    linears = [user for user in graph.users[node.outputs[0]] if user.op is DYNAMIC_LINEAR]
    by_rows = block == [*[1] * (len(x.shape) - 1), x.shape[-1]]
    if not (linears and by_rows and limits_of(dtype, low, high) == BYTE_LIMITS):
        return False
    if not all(graph.only_feeds(value, linears) for value in node.outputs) or not all(
        linear.inputs[:3] == (x, *node.outputs) and graph.supported(linear) for linear in linears
    ):
        return False
    wanted = [x, mapping, eps]
    shared = [u for u in graph.users[x] if u.op is ROUND_ROWS and [*u.arguments.values()] == wanted]
    if shared:
        graph.remove(node)
        shared[0].parts += (node,)
    else:
        rounded = Value(f"{node.name}.rounded", x.shape, x.dtype, "node")
        shared = [graph.fuse([node], ROUND_ROWS, wanted, [rounded])]
    for linear in linears:
        _, _, _, weights, _, *rest = linear.arguments.values()
        graph.fuse([linear], LINEAR_Q4, [shared[0].outputs[0], weights, *rest], linear.outputs)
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
        source, x = x, Value(f"{node.name}.input", shape, x.dtype, "node")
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


def view_before_norm(graph: Rewriter, node: Node) -> bool:
    """A view after an RMS norm moves ahead, so that the norm can merge with a linear."""
    view = _view_of_rows(graph, node) if node.op is _RMS_NORM else None
    return view is not None and _view_first(graph, node, view)
