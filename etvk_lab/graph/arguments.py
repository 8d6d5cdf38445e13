"""Checks what a user hands to a graph: tensors, shapes, op names and their arguments."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Shape
from ..ops import registry
from ..ops.registry import Op
from .nodes import map_arguments

Input: TypeAlias = torch.Tensor | np.ndarray | int
"""What a program takes for each of its graph's inputs."""


def as_tensor(data: object, what: str) -> torch.Tensor:
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "biuf":
        # PyTorch takes neither negative strides, nor read-only or byte-swapped arrays.
        return torch.from_numpy(
            np.require(np.asarray(data), data.dtype.newbyteorder("="), ["C", "W"])
        )
    if not isinstance(data, torch.Tensor):
        kind = f"an array of {data.dtype}" if isinstance(data, np.ndarray) else type(data).__name__
        raise LabError(f"{what} must be a tensor or a NumPy array; got {kind}.")
    if data.is_meta:
        raise LabError(f"{what} is on the meta device, so it has no elements.")
    if data.layout is not torch.strided or data.is_nested:
        raise LabError(
            f"{what} is sparse or nested. Make it an ordinary tensor, as .to_dense() does."
        )
    return data.detach().cpu()


def checked_shape(name: str, shape: Any, dtype: Any) -> Shape:
    if not isinstance(dtype, torch.dtype):
        raise LabError(
            f"The dtype of {name!r} must be a torch dtype such as torch.float32; got {dtype!r}."
        )
    try:
        checked = tuple(
            int(n) if isinstance(n, numbers.Integral) else sizes.simplify(n) for n in shape
        )
        if all(sizes.bounds(n)[0] >= 0 for n in checked):
            return checked
    except (TypeError, AttributeError, ValueError):
        pass
    raise LabError(
        f"The shape of {name!r} must hold non-negative ints and lab.Dims; got {shape!r}."
    )


def choices_for(op: Any, has_tensors: bool) -> list[Op]:
    """The ops that `op` may mean, in the order in which they are tried."""
    op = getattr(op, "definition", op)  # a custom op
    if isinstance(op, Op):
        return [op]
    if isinstance(op, torch._ops.OpOverload):
        return [registry.from_torch(op)]
    if not isinstance(op, str | torch._ops.OpOverloadPacket):
        raise LabError(f"An op is a name such as 'linear', or a custom op; got {op!r}.")
    found = registry.candidates(str(op))
    return sorted(found, key=lambda choice: choice.name.startswith("sym.") == has_tensors)


def bind(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with defaults filled in."""
    bound = op.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = map_arguments(lambda argument: argument, dict(bound.arguments))
    for name, argument in arguments.items():
        kind = op.signature.parameters[name].annotation
        if kind in ("List[int]", "Optional[List[int]]") and isinstance(argument, int):
            arguments[name] = [argument]
    return arguments
