"""The partitioner: which nodes the device can run, and why not the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ..base import dtypes, sizes
from ..base.capabilities import Capabilities
from ..graph.nodes import Node, Value, with_sizes
from ..ops.registry import DtypeSets, Op
from ..ops.scalars import on_host

MAX_RANK = 8


def unsupported_reason(node: Node, device: Capabilities, half: bool = False) -> str | None:
    """Why the node runs on the CPU, or None. The checks are dtype, arguments, rank and resize.

    `half` tells whether float32 tensors are kept as halves.
    """
    if node.op.lower is None:
        if node.defines_symbol and node.outputs[0].is_tensor:
            return "the shape of its result depends on the data, so the host must wait for it"
        return node.op.unsupported_reason
    if node.op.lower is on_host:
        return None
    return next(_reasons(node, device, half), None)


def _reasons(node: Node, device: Capabilities, half: bool) -> Iterator[str]:
    features = node.op.features
    inputs, outputs = ([v for v in values if v.is_tensor] for values in (node.inputs, node.outputs))
    yield from _dtype_reasons("input", inputs, features.input_dtypes, device)
    yield from _dtype_reasons("output", outputs, features.output_dtypes, device)
    if "fp32" not in features.precisions:
        if not device.fp16:
            yield "its shader takes only fp16, which the device lacks"
        elif not half and any(value.dtype == torch.float32 for value in (*inputs, *outputs)):
            yield 'its shader takes only fp16; compile with precision="fp16"'
    arguments = with_sizes(node.arguments)
    if not (node.op.formula or node.op.tuned):  # those take any number at the call
        for name, argument in arguments.items():
            if sizes.symbols_in(argument) and _is_float(node.op, name):
                yield f"its {name} is {argument}, and the shader needs a constant"
    if features.check and (reason := features.check(*node.op.gather(arguments))):
        yield reason
    places = [
        (f"{side} {position} ({value.name})", value)
        for side, values in (("input", inputs), ("output", outputs))
        for position, value in enumerate(values)
    ]
    most = MAX_RANK if features.supports_highdim else 4
    for place, value in places:
        if len(value.shape) > most:
            yield f"{place} has rank {len(value.shape)}; allowed: at most {most}"
    for place, value in places:
        if sizes.symbols_in(*value.shape) and not features.supports_resize:
            shape = sizes.show_shape(value.shape)
            yield f"{place} has the dynamic shape {shape}; allowed: static shapes"
        if any(sizes.largest(size) >= sizes.INT_MAX for size in value.shape):
            yield f"{place} has a length with no upper bound; give its scalar a max"


def _is_float(op: Op, parameter: str) -> bool:
    """A variance's correction is a float too, though its schema says only that it is a number."""
    return parameter == "correction" or "float" in str(
        op.signature.parameters[parameter].annotation
    )


def _dtype_reasons(
    side: str, values: Sequence[Value], accepted: DtypeSets, device: Capabilities
) -> Iterator[str]:
    for position, value in enumerate(values):
        allowed = (
            accepted
            if isinstance(accepted, frozenset)
            else accepted[min(position, len(accepted) - 1)]
        )
        found = f"{side} {position} ({value.name}) has dtype {dtypes.name(value.dtype)}"
        if value.dtype not in allowed:
            other_float = value.dtype.is_floating_point and value.dtype not in dtypes.FLOATS
            advice = " (.float() converts a model or a tensor)" if other_float else ""
            yield f"{found}; allowed: {dtypes.names(allowed)}{advice}"
        elif value.dtype == torch.int64 and not device.int64:
            yield f"{found}, which the device lacks (shaderInt64); narrowing it could change values"
