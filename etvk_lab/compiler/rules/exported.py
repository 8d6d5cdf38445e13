"""Rules that clear what ExecuTorch's exporter leaves, so that the merging rules can apply.

It narrows an embedding's indices, and quantises an input again for each linear that shares it.
"""

from __future__ import annotations

import torch

from ...graph.nodes import Node, Value
from ...ops.copies import COPIES
from ...ops.linear import LINEAR_Q4
from ...ops.quantization import limits_of
from ...ops.quantized_activations import BYTE_LIMITS, CHOOSE_QPARAMS, DYNAMIC_LINEAR, ROUND_ROWS
from ...ops.scalars import on_host
from ..rewriter import Rewriter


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
