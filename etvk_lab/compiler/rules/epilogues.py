"""Rules that run the pointwise ops after a product inside that product's shader."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.nodes import Node
from ...ops.epilogues import LINEAR_WITH_EPILOGUE, WITH_EPILOGUE
from ...ops.linear import FUSED_LINEAR, LINEAR, LINEAR_Q4
from ...ops.static_int8 import INT8_PRODUCTS
from ..rewriter import Rewriter
from .chains import chain_steps, pointwise_nodes
from .linears import as_linear, stacked, stacking_key

_MAX_OPERANDS = 4
_OWN_BINDINGS = 6  # x, the weight, its scales, a bias, a norm's weight or int8 sums, and the result


def _products(graph: Rewriter, node: Node, linears: bool) -> list[Node]:
    """The linears, or else the other products, that feed a pointwise node and nothing else."""
    if not pointwise_nodes(graph, node):
        return []
    whole = (value for value in dict.fromkeys(node.inputs) if value.shape == node.outputs[0].shape)
    producers = [p for value in whole if (p := graph.absorbable(value, node))]
    producers = [p for p in producers if not any(graph.users[other] for other in p.outputs[1:])]
    if not node.outputs[0].dtype.is_floating_point:  # kernels for floats store only floats
        producers = [p for p in producers if p.op in INT8_PRODUCTS]
    if linears:
        return [p for p in producers if p.op in (LINEAR, LINEAR_Q4) and as_linear(graph, p)]
    return [
        p
        for p in producers
        if p.op.takes_epilogue and p.op not in (LINEAR, LINEAR_Q4, FUSED_LINEAR)
    ]


def _fuse(graph: Rewriter, products: Sequence[Node], node: Node) -> Node | None:
    """Make `node` the epilogue of one product, or of several linears that are stacked."""
    results = [product.outputs[0] for product in products]
    steps, operands = chain_steps(pointwise_nodes(graph, node), results)
    op, arguments = products[0].op, products[0].arguments
    fused = LINEAR_WITH_EPILOGUE if op in (LINEAR, LINEAR_Q4) else WITH_EPILOGUE
    if fused is WITH_EPILOGUE and len(operands) > _MAX_OPERANDS:
        return None
    # Stacked linears have a bias each. What one kind of binding cannot take, the other does.
    bound = _OWN_BINDINGS + len(products) - 1 + len(operands)
    if bound > graph.device.max_buffer_bindings + graph.device.max_image_bindings:
        return None
    if len(products) > 1:
        op, arguments = FUSED_LINEAR, stacked(graph, products)._asdict()
    return graph.fuse([*products, node], fused, [op, arguments, steps, operands], node.outputs)


def gated_linears(graph: Rewriter, node: Node) -> Node | None:
    """Linears of one input that meet in one pointwise chain, as in SwiGLU, run with it as one."""
    linears = _products(graph, node, linears=True)
    keys = {stacking_key(graph, linear) for linear in linears}
    if len(linears) < 2 or len(keys) > 1 or None in keys:
        return None
    return _fuse(graph, linears, node)


def linear_epilogue(graph: Rewriter, node: Node) -> Node | None:
    """An activation, scale or residual after a linear is applied before its result is stored."""
    products = _products(graph, node, linears=True)
    return _fuse(graph, products[-1:], node) if products else None


def product_epilogue(graph: Rewriter, node: Node) -> Node | None:
    """An activation, scale or residual after a convolution, matmul or norm runs in its shader."""
    products = _products(graph, node, linears=False)
    return _fuse(graph, products[-1:], node) if products else None
