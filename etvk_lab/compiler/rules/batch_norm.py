"""The rule that merges a batch norm into the convolution before it."""

from __future__ import annotations

from typing import Any

import torch

from ...graph.nodes import Node, Value
from ...ops.convolution import lower_convolution
from ...ops.norms import BATCH_NORMS
from ..rewriter import Rewriter


def _wide(value: Value | None, default: float) -> Any:
    return default if value is None or value.data is None else value.data.double()


def fold_batch_norm(graph: Rewriter, node: Node) -> Node | None:
    """A batch norm after a convolution becomes part of its weights and bias."""
    if node.op not in BATCH_NORMS or not graph.supported(node) or not graph.can_move(node):
        return None
    given, (result, *statistics) = node.arguments, node.outputs
    convolution = graph.absorbable(given["input"], node)
    if convolution is None or convolution.op.lower is not lower_convolution:
        return None
    if not given.get("running_mean"):
        return None
    (call,) = convolution.op.gather(convolution.arguments)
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
    merged = {"weight": weight.to(result.dtype), "bias": bias.to(result.dtype)}
    if not all(torch.stack(data.aminmax()).isfinite().all() for data in merged.values()):
        return None
    name = f"{convolution.name}+{node.name}"
    arguments = convolution.arguments | {
        role: Value(f"{name}.{role}", tuple(data.shape), data.dtype, "constant", data=data)
        for role, data in merged.items()
    }
    return graph.fuse([convolution, node], convolution.op, list(arguments.values()), [result])
