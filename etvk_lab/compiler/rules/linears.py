"""Rules that stack linears of one input, and move a norm into them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...base import sizes
from ...graph.nodes import Node, Value
from ...ops.epilogues import LINEAR_WITH_EPILOGUE
from ...ops.linear import FUSED_LINEAR, LINEAR, LINEAR_Q4
from ...ops.matmul_kernels import MATVEC_ROWS
from ...ops.rms_norm import RMS_NORM
from ..rewriter import Rewriter

# Whatever reads a slice of the product is compiled for that slice's offset. With few offsets,
# any number of linears share few shaders.
_MAX_SIBLINGS = 8


class _Linear(NamedTuple):
    """The arguments of `FUSED_LINEAR`."""

    x: Value
    weights: list[Value]
    scales: list[Value] | None
    group_size: int
    biases: list[Value | None]
    norm: list[Any] | None = None


def as_linear(graph: Rewriter, node: Node | None) -> _Linear | None:
    """Any kind of linear that is free to be merged, without its epilogue."""
    if node is None or node.op not in (LINEAR, LINEAR_Q4, FUSED_LINEAR, LINEAR_WITH_EPILOGUE):
        return None
    if not graph.supported(node) or not graph.can_move(node):
        return None
    op, arguments = node.op, node.arguments
    if op is LINEAR_WITH_EPILOGUE:
        op, arguments = arguments["op"], arguments["arguments"]
    if op is FUSED_LINEAR:
        return _Linear(**arguments)
    if op is LINEAR_Q4:
        x, weight, scales, group_size, bias = arguments.values()
        return _Linear(x, [weight], [scales], group_size, [bias])
    x, weight, bias = arguments.values()
    return _Linear(x, [weight], None, 0, [bias]) if len(weight.shape) == 2 else None


def stacking_key(graph: Rewriter, node: Node | None) -> Any:
    """Equal for plain linears whose weights can be stacked into one matrix, and None for others."""
    linear = as_linear(graph, node)
    if node is None or linear is None or node.op not in (LINEAR, LINEAR_Q4):
        return None
    (weight,), (bias,) = linear.weights, linear.biases
    # A weight that something else reads would be stored twice.
    if weight.kind != "constant" or not graph.only_feeds(weight, [node]):
        return None
    if bias is not None and (bias.kind != "constant" or bias.shape != weight.shape[:1]):
        return None
    return linear.x, node.op, weight.dtype, linear.group_size, bias and bias.dtype


def stacked(graph: Rewriter, nodes: Sequence[Node]) -> _Linear:
    linears = [linear for node in nodes if (linear := as_linear(graph, node))]
    return linears[0]._replace(
        weights=[linear.weights[0] for linear in linears],
        scales=[linear.scales[0] for linear in linears if linear.scales] or None,
        biases=[linear.biases[0] for linear in linears],
    )


def sibling_linears(graph: Rewriter, node: Node) -> Node | None:
    """Linears of one input, such as Q, K and V, run as one wide product."""

    def family(linear: Node) -> Any:
        # A result is a slice of the product: it must start on a texel, and have no set layout.
        found = stacking_key(graph, linear)
        result = found and linear.outputs[0]
        return (
            found
            if result and result.name not in graph.keep and result.shape[-1] % 4 == 0
            else None
        )

    own = family(node)
    if not own:
        return None
    others = (user for user in graph.users[own[0]] if user is not node and family(user) == own)
    siblings = [node, *itertools.islice(others, _MAX_SIBLINGS - 1)]
    if len(siblings) < 2:
        return None
    siblings.sort(key=graph.position.__getitem__)
    outputs = [sibling.outputs[0] for sibling in siblings]
    return graph.fuse(siblings, FUSED_LINEAR, stacked(graph, siblings), outputs, at=siblings[0])


def norm_into_linear(graph: Rewriter, node: Node) -> Node | None:
    """For a few rows, an RMS norm is computed by the mat-vec that reads it."""
    linear = as_linear(graph, node)
    norm = graph.absorbable(linear.x, node) if linear and node.inputs.count(linear.x) == 1 else None
    if linear is None or norm is None or norm.op is not RMS_NORM:
        return None
    x, *settings = norm.arguments.values()
    if sizes.bounds(sizes.product(x.shape[:-1]))[0] > MATVEC_ROWS:
        return None
    fused = linear._replace(x=x, norm=settings)
    if node.op is LINEAR_WITH_EPILOGUE:
        arguments = node.arguments | {"op": FUSED_LINEAR, "arguments": fused._asdict()}
        return graph.fuse([norm, node], node.op, list(arguments.values()), node.outputs)
    return graph.fuse([norm, node], FUSED_LINEAR, fused, node.outputs)
