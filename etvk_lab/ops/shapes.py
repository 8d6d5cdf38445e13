"""What many shape rules check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Size
from .registry import Need, Operand, Spec


def axis_of(x: Any, dim: int, least_rank: int = 0) -> int:
    """`dim`, counted from the front. Some ops take a 0-d tensor as having `least_rank` 1."""
    rank = max(len(x.shape), least_rank)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise LabError(f"a tensor of shape {sizes.show_shape(x.shape)} has no dim {dim!r}")
    return dim % rank


def with_length(x: Any, dim: int, length: Size) -> Spec:
    shape = list(x.shape)
    shape[dim] = length
    return Spec(tuple(shape), x.dtype)


def need_shape(need: Need, x: Operand, shape: Sequence[Size]) -> None:
    message = f"{x.name!r} is {sizes.show_shape(x.shape)}, and must be {sizes.show_shape(shape)}"
    need(len(x.shape) == len(shape), message)
    for found, wanted in zip(x.shape, shape, strict=True):
        need(sizes.equal(found, wanted), message)


def need_broadcast(need: Need, x: Operand, shape: Sequence[Size], message: str = "") -> None:
    usual = f"{sizes.show_shape(x.shape)} does not broadcast to {sizes.show_shape(shape)}"
    for condition in sizes.broadcast_conditions(x.shape, shape):
        need(condition, message or usual)
