"""Running nodes in PyTorch: the CPU fallback, the oracle and the constant folder."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import sympy
import torch

from ..base import sizes
from ..base.errors import LabError
from ..ops.registry import torch_op
from .nodes import Node, Value, map_arguments


def run_node(
    node: Node,
    tensors: Mapping[Value, torch.Tensor],
    numbers: MutableMapping[str, int],
) -> dict[Value, torch.Tensor]:
    """The node's tensor outputs. The symbols that it defines are added to `numbers`."""

    def concrete(argument: object) -> Any:
        if isinstance(argument, Value):
            if argument.is_tensor:
                return tensors.get(argument, argument.data if argument.kind == "constant" else None)
            argument = argument.size
        return sizes.evaluate(argument, numbers) if isinstance(argument, sympy.Basic) else argument

    try:
        with torch.no_grad():
            result = node.op.call(map_arguments(concrete, node.arguments))
    except (RuntimeError, IndexError, ValueError) as error:
        raise LabError(f"{node.name} ({node.op.name}) failed in PyTorch: {error}") from error
    several = node.returns_list and node.outputs
    results = list(zip(node.outputs, result if several else [result], strict=False))
    if node.defines_symbol:
        for value, found in results:
            if value.is_tensor and found.dim() != len(value.shape):
                raise LabError(
                    f"{node.name} gave the shape {sizes.show_shape(found.shape)}, and PyTorch's "
                    f"rule for it says {sizes.show_shape(value.shape)}. If it has a negative dim, "
                    "count that from the front."
                )
            pairs = (
                zip(value.shape, found.shape, strict=True)
                if value.is_tensor
                else [(value.size, found)]
            )
            for symbol, number in pairs:
                if isinstance(symbol, sizes.Bounded):
                    if not symbol.min <= number <= symbol.max:
                        raise LabError(
                            f"{node.name} is {number}, outside {symbol.min} to {symbol.max}."
                        )
                    numbers[symbol.name] = number
    # Values are logically contiguous and share nothing, whatever views PyTorch returns.
    return {
        value: found.clone(memory_format=torch.contiguous_format)
        if found._is_view()
        or not found.is_contiguous()
        or any(found is tensors.get(v) for v in node.inputs)
        else found
        for value, found in results
        if value.is_tensor
    }


def is_view(node: Node) -> bool:
    """Whether, in PyTorch, its result would share its first input's memory."""
    return node.op.name.startswith("aten.") and torch_op(node.op.name).is_view


def is_random(node: Node) -> bool:
    """Whether two runs on the same inputs may differ."""
    tags = getattr(node.op.reference, "tags", ())
    # Attention carries the tag for the sake of its dropout.
    return torch.Tag.nondeterministic_seeded in tags and node.arguments.get("dropout_p") != 0
