"""Rules that fold what follows a convolution or a matrix product into it."""

from __future__ import annotations

from typing import Any

import torch

from ...graph.nodes import Node, Value
from ...ops.convolution import CONVOLUTIONS
from ...ops.matmul import TAKES_TAIL, WITH_TAIL
from ...ops.norms import BATCH_NORMS
from ..rewriter import Rewriter
from .merging import chain_steps, pointwise_nodes

_MOST_OPERANDS = 4  # with the product's own, within the 8 storage images of small devices


def _wide(value: Value | None, default: float) -> Any:
    return default if value is None or value.data is None else value.data.double()


def fold_batch_norm(graph: Rewriter, node: Node) -> Node | None:
    """A batch norm after a convolution becomes part of its weights and bias."""
    if node.op not in BATCH_NORMS or not graph.supported(node) or not graph.can_move(node):
        return None
    given, (result, *statistics) = node.arguments, node.outputs
    convolution = graph.absorbable(given["input"], node)
    if convolution is None or convolution.op not in CONVOLUTIONS or not given["running_mean"]:
        return None
    call = CONVOLUTIONS[convolution.op](*convolution.arguments.values())
    parameters = (*node.inputs[1:], *filter(None, (call.weight, call.bias)))
    if (
        any(value.kind != "constant" or value.name in graph.keep for value in parameters)
        or not all(graph.only_feeds(value, ()) for value in statistics)
        or (call.output_min, call.output_max) != (None, None)
        or len(result.shape) != len(call.weight.shape)  # without a batch, dim 1 is not the channels
    ):
        return None

    scale = _wide(given["weight"], 1) / (_wide(given["running_var"], 1) + given["eps"]).sqrt()
    bias = (_wide(call.bias, 0) - _wide(given["running_mean"], 0)) * scale + _wide(given["bias"], 0)
    by_filter = (1, -1) if call.transposed else (-1, 1)
    scale = scale.float().reshape(call.groups, *by_filter, *[1] * (len(result.shape) - 2))
    weight = (call.weight.data.unflatten(0, (call.groups, -1)) * scale).flatten(0, 1)
    folded = {"weight": weight.to(result.dtype), "bias": bias.to(result.dtype)}
    if not all(torch.stack(data.aminmax()).isfinite().all() for data in folded.values()):
        return None
    name = f"{convolution.name}+{node.name}"
    arguments = convolution.arguments | {
        role: Value(f"{name}.{role}", tuple(data.shape), data.dtype, "constant", data=data)
        for role, data in folded.items()
    }
    return graph.fuse([convolution, node], convolution.op, list(arguments.values()), [result])


def product_epilogue(graph: Rewriter, node: Node) -> Node | None:
    """An activation, scale or residual after a convolution or matmul runs before its store."""
    chain = pointwise_nodes(graph, node)
    if not chain or not node.outputs[0].dtype.is_floating_point:
        return None
    for value in reversed(node.inputs):
        product = graph.absorbable(value, node)
        if product is None or product.op not in TAKES_TAIL or value.shape != node.outputs[0].shape:
            continue
        steps, operands = chain_steps(chain, [value])
        if len(operands) <= _MOST_OPERANDS:
            arguments = [product.op, product.arguments, steps, operands]
            return graph.fuse([product, node], WITH_TAIL, arguments, node.outputs)
    return None
