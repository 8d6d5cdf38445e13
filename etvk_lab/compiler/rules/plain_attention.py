"""The rule that finds attention written as two matrix products and a softmax."""

from __future__ import annotations

import math

import torch

from ...base import sizes
from ...graph.eager import run_node
from ...graph.nodes import Node, Value
from ...ops.attention_kernels import MAX_MATRIX_DEPTH
from ...ops.registry import REGISTRY
from ...ops.views import TRANSPOSE
from ..patterns.expressing import is_copy
from ..rewriter import Rewriter

_SDPA = REGISTRY["et_vk.sdpa.default"]
_PRODUCTS = ("aten.matmul.default", "aten.bmm.default")
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default")
_MAX_MASK_ELEMENTS = 1 << 22
_MAX_OFFSET = 1000  # of a row's highest mask value. Beyond it, adding the mask loses the scores.


def _factor(node: Node | None) -> float | None:
    """What the node multiplies by, if that is a positive number."""
    if node is None or node.op.name not in ("aten.mul.Tensor", "aten.div.Tensor"):
        return None
    other = node.arguments["other"]
    if not isinstance(other, int | float) or not 1e-6 < other < 1e6:
        return None
    return other if node.op.short_name == "mul" else 1 / other


def _adds_constant(node: Node) -> bool:
    adds = node.op.name == "aten.add.Tensor" and len(node.inputs) == 2
    return adds and node.inputs[1].kind == "constant" and node.inputs[1].is_tensor


def _mask(steps: list[Node], scores: Value) -> torch.Tensor | None:
    """What the steps add to the scores, or None if that is too large or hides a whole row."""
    shape = scores.shape if any(step.op.name in _RESHAPES for step in steps) else ()
    shapes = (value.shape for step in steps for value in step.outputs if shape)
    if any(sizes.symbols_in(*s) or sizes.product(s) > _MAX_MASK_ELEMENTS for s in shapes):
        return None
    tensors = {scores: torch.zeros(shape, dtype=scores.dtype)}
    for step in steps:
        tensors |= run_node(step, tensors, {})
    mask = tensors[steps[-1].outputs[0]]
    # Such a row is NaN after a softmax, and zero after attention.
    return mask if mask.numel() and (mask.amax(-1).abs() < _MAX_OFFSET).all() else None


def decomposed_attention(graph: Rewriter, node: Node) -> Node | None:
    """softmax(q @ k.T * scale + constant masks) @ v becomes attention, and stores no scores."""
    if node.op.name not in _PRODUCTS or not graph.supported(node) or not graph.can_move(node):
        return None
    parts = [node]

    def earlier() -> Node | None:
        """Add the node that gives the first one its first input, and nothing else."""
        value, *others = parts[0].inputs
        producer = None if value in others else graph.absorbable(value, parts[0])
        if producer is None or not producer.inputs:
            return None
        parts.insert(0, producer)
        return producer

    softmax = earlier()
    if softmax and is_copy(softmax) and softmax.inputs[0].dtype == torch.float32:
        softmax = earlier()
    if softmax is None or softmax.op.name not in ("aten.softmax.int", "aten._softmax.default"):
        return None
    steps: list[Node] = []
    while (step := earlier()) and step.op.name not in _PRODUCTS:
        if not (_factor(step) or _adds_constant(step) or step.op.name in _RESHAPES):
            return None
        steps.insert(0, step)
    if step is None:
        return None
    (q, keys), v, scores, product = step.inputs, node.inputs[1], step.outputs[0], step
    rank, depths = len(scores.shape), (q.shape[-1], v.shape[-1])
    tensors = (q, keys, v, *node.outputs, *(each.outputs[0] for each in steps))
    if (
        rank < 3
        or softmax.arguments["dim"] % rank != rank - 1
        or softmax.inputs[0].shape != scores.shape
        or any(value.shape[:-2] != scores.shape[:-2] for value in (q, keys, v))
        or any(value.dtype != scores.dtype for value in tensors)
        or not all(isinstance(depth, int) and 0 < depth <= MAX_MATRIX_DEPTH for depth in depths)
        or not graph.mutable.isdisjoint(tensors)
    ):
        return None
    mask = None
    if any(map(_adds_constant, steps)):
        named = (value.name in graph.keep for each in steps for value in each.inputs)
        if any(named) or (data := _mask(steps, scores)) is None:
            return None
        mask = Value(f"{softmax.name}.mask", tuple(data.shape), data.dtype, "constant", data=data)
    scaling = graph.absorbable(q, product) if q is not keys else None
    if scaling and _factor(scaling) and scaling.inputs[0].dtype == q.dtype:
        q, parts = scaling.inputs[0], [scaling, *parts]
    scale = math.prod(_factor(part) or 1.0 for part in parts)
    k = Value(f"{product.name}.k", (*keys.shape[:-2], *keys.shape[:-3:-1]), keys.dtype, "node")
    graph.fuse([product], TRANSPOSE, [keys, -1, -2], [k], name=k.name).parts = ()
    others = [part for part in parts if part is not product]
    name = "+".join(part.name for part in parts)
    fused = graph.fuse(others, _SDPA, [q, k, v, mask, scale], node.outputs, name=name)
    fused.parts = tuple(parts)
    return fused
