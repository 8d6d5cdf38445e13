"""Rules that run a PT2E model on its bytes.

Such a model is a float one with a quantize and a dequantize between each two of its ops.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import fields

import torch

from ...graph.nodes import Node, Value, map_arguments
from ...ops.convolution import Convolution
from ...ops.linear import LINEAR
from ...ops.quantization import (
    BYTE_LIMITS,
    DEQUANTIZE,
    DEQUANTIZE_CHANNELS,
    QUANTIZE,
    Affine,
    affine_reference,
)
from ...ops.static_int8 import INT8_PRODUCT, INT8_PRODUCTS, Int8Product
from ..rewriter import Rewriter

# Each element of their results is an element of their input, whatever the scale.
_SELECTING = {"max_pool2d", "cat", "clone", "pixel_shuffle", "pixel_unshuffle"}


def int8_product_in(node: Node) -> Node | None:
    """The int8 linear or convolution that a node is, or that was fused into it."""
    if node.op in INT8_PRODUCTS:
        return node
    return next(filter(None, map(int8_product_in, node.parts)), None)


def int8_images(nodes: Iterable[Node]) -> set[Value]:
    """The int8 activations [N, C, H, W] that convolutions read or write."""
    return {
        value
        for node in nodes
        if (product := int8_product_in(node)) and product.arguments.get("kernel_size")
        for value in (*node.inputs, *node.outputs)
        if (value.kind, value.dtype, len(value.shape)) == ("node", torch.int8, 4)
    }


def _static(graph: Rewriter, node: Node | None) -> Affine | None:
    """The arguments of a quantize to int8, or a dequantize from it, with plain numbers for both."""
    if node is None or node.op not in (QUANTIZE, DEQUANTIZE) or not graph.can_move(node):
        return None
    (call,) = node.op.gather(node.arguments)
    stored = call.dtype if node.op is QUANTIZE else call.x.dtype
    if stored != torch.int8 or len(node.inputs) != 1 or not graph.supported(node):
        return None
    return call if 0 < call.scale < math.inf and -128 <= call.zero <= 127 else None


def _dequantized(graph: Rewriter, value: Value) -> Affine | None:
    producer = graph.producer.get(value)
    return _static(graph, producer) if producer and producer.op is DEQUANTIZE else None


def _only_user(graph: Rewriter, node: Node) -> Node | None:
    user = next(iter(graph.users[node.outputs[0]]), None)
    return user if user and graph.absorbable(node.outputs[0], user) else None


def _ending_in(graph: Rewriter, node: Node) -> list[Node]:
    """The dequantize nodes that nothing but this node reads."""
    producers = {graph.producer.get(v) for v in node.inputs if graph.only_feeds(v, [node])}
    return [p for p in producers if p is not None and p.op in (DEQUANTIZE, DEQUANTIZE_CHANNELS)]


def _symmetric_weights(graph: Rewriter, weight: Value, axis: int) -> tuple[Value, Value] | None:
    """The bytes behind a dequantized constant, and a scale for each place along `axis`."""
    node = graph.producer.get(weight)
    if node is None or node.op not in (DEQUANTIZE, DEQUANTIZE_CHANNELS):
        return None
    (call,) = node.op.gather(node.arguments)
    if call.x.dtype != torch.int8 or any(value.kind != "constant" for value in node.inputs):
        return None
    if torch.as_tensor(getattr(call.zero, "data", call.zero or 0)).any():
        return None
    count = weight.shape[axis]
    if node.op is DEQUANTIZE_CHANNELS:
        is_by_output = node.arguments["axis"] % len(weight.shape) == axis
        return (call.x, call.scale) if is_by_output and call.scale.shape == (count,) else None
    scales = torch.full((count,), float(getattr(call.scale, "data", call.scale)))
    return call.x, Value(f"{node.name}.scales", (count,), scales.dtype, "constant", data=scales)


def _as_matrix(weights: Value, call: Convolution) -> Value:
    """A convolution's weights in the order in which ET-VK's ops take them."""
    assert weights.data is not None
    grouped = weights.data.unflatten(0, (call.groups, -1))
    data = grouped.movedim(1 if call.transposed else 2, -1).flatten(0, 1).flatten(1)
    return Value(f"{weights.name}.matrix", tuple(data.shape), data.dtype, "constant", data=data)


def _clamp_bounds(node: Node) -> list[float] | None:
    """The bounds of an activation that only clamps."""
    if node.op.name.startswith("aten.") and len(node.inputs) == 1:
        if node.op.short_name in ("relu", "relu6"):
            return [0, 6 if node.op.short_name == "relu6" else math.inf]
        if node.op.short_name in ("hardtanh", "clamp"):
            _, low, high = node.arguments.values()
            return [-math.inf if low is None else low, math.inf if high is None else high]
    return None


def _output(graph: Rewriter, product: Node) -> tuple[list[Node], dict[str, object]]:
    """The quantize after a product, with any clamp before it, as arguments of the int8 op."""
    nodes, bounds = [], [-math.inf, math.inf]
    last = _only_user(graph, product)
    if last and (clamped := _clamp_bounds(last)):
        nodes, bounds, last = [last], clamped, _only_user(graph, last)
    call = _static(graph, last)
    if last is None or call is None or not bounds[0] <= bounds[1]:
        return [], {}
    # Quantizing keeps order, so a clamp before it is the same as narrower limits.
    limits = affine_reference(call._replace(x=torch.tensor(bounds), block=[2])).tolist()
    output = {"output_scale": call.scale, "output_zero_point": call.zero, "output_limits": limits}
    return [*nodes, last], output


def int8_products(graph: Rewriter, node: Node) -> Node | None:
    """A linear or convolution of dequantized int8 tensors multiplies their bytes instead."""
    if not node.op.takes_epilogue or not graph.supported(node) or not graph.can_move(node):
        return None
    call = node.op.gather(node.arguments)[0]
    is_convolution = isinstance(call, Convolution) and "output_min" not in node.arguments
    if not is_convolution and (node.op is not LINEAR or len(node.inputs[1].shape) != 2):
        return None
    (x, weight), bias = node.inputs[:2], node.arguments["bias"]
    source = _dequantized(graph, x)
    packed = _symmetric_weights(graph, weight, int(is_convolution and call.transposed))
    if source is None or packed is None or 0 in weight.shape:
        return None
    if not isinstance(x.shape[1 - len(weight.shape)], int):
        return None
    weights, scales = packed
    after, arguments = _output(graph, node)
    if is_convolution:
        weights = _as_matrix(weights, call)
        shared = ("stride", "padding", "output_padding", "dilation", "groups", "transposed")
        arguments |= {name: getattr(call, name) for name in shared}
        arguments["kernel_size"] = list(weight.shape[2:])
    elif bias is not None and bias.shape != weight.shape[:1]:
        return None
    product = Int8Product(
        source.x,
        source.scale,
        source.zero,
        weights,
        None,
        scales,
        bias=bias,
        **arguments,  # type: ignore[arg-type]
    )
    values = [getattr(product, field.name) for field in fields(product)]
    parts = [*_ending_in(graph, node), node, *after]
    name = "+".join(part.name for part in (node, *after))
    return graph.fuse(parts, INT8_PRODUCT, values, parts[-1].outputs, name=name)


def int8_selections(graph: Rewriter, node: Node) -> Node | None:
    """A view, a max pool or a concatenation between equal scales works on the bytes."""
    selects = node.op.view is not None or node.op.short_name in _SELECTING
    if not selects or node.op.lower is None or len(node.outputs) != 1:
        return None
    last = _only_user(graph, node)
    result = _static(graph, last)
    if last is None or result is None or result.limits != BYTE_LIMITS:
        return None
    sources = {value: _dequantized(graph, value) for value in node.inputs if value.is_tensor}
    if not all(s and (s.scale, s.zero) == (result.scale, result.zero) for s in sources.values()):
        return None

    def as_bytes(argument: object) -> object:
        source = sources.get(argument) if isinstance(argument, Value) else None
        return source.x if source else argument

    arguments = map_arguments(as_bytes, node.arguments).values()
    parts = [*_ending_in(graph, node), node, last]
    return graph.fuse(
        parts, node.op, list(arguments), last.outputs, name=f"{node.name}+{last.name}"
    )
