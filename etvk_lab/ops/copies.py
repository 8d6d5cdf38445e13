"""Casts, copies, and writes to state."""

from __future__ import annotations

from typing import Any

import torch

from .. import dtypes, sizes
from ..kernels.builder import Builder
from ..kernels.views import View
from .cases import Case, tensor
from .formulas import pointwise
from .registry import ANY_TENSOR, Need, lowers


def _to_dim_order_copy(
    x: torch.Tensor,
    dtype: torch.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: bool = False,
    dim_order: Any = None,
) -> torch.Tensor:
    """`dim_order` concerns memory alone, and the lab's values are logical."""
    return x.to(dtype or x.dtype, copy=True)


def _clone_dim_order(
    x: torch.Tensor, non_blocking: bool = False, dim_order: Any = None
) -> torch.Tensor:
    return x.clone()


_PLAIN = [Case(tensor(2, 3, 5))]
_CASTS = [
    Case(
        tensor(2, 3, 5, dtype=source, low=0 if target == torch.uint8 else -120, high=120),
        dtype=target,
    )
    for source, target in [
        (torch.float32, torch.float16),
        (torch.float16, torch.int32),
        (torch.int32, torch.bool),
        (torch.int8, torch.int64),
        (torch.int64, torch.uint8),
        (torch.uint8, torch.int8),
        (torch.bool, torch.float32),
    ]
]

# These do nothing but convert, so one that changes no dtype can be removed.
COPIES = (
    pointwise("aten._to_copy", "{0}", cases=_CASTS[:1]),
    pointwise("dim_order_ops._to_dim_order_copy", "{0}", _to_dim_order_copy, cases=_CASTS),
    pointwise("dim_order_ops._clone_dim_order", "{0}", _clone_dim_order, cases=_PLAIN),
    pointwise("aten.clone", "{0}", cases=_PLAIN, aliases=["aten.lift_fresh_copy"]),
    pointwise(
        "aten.alias_copy",
        "{0}",
        cases=_PLAIN,
        aliases=["aten.alias", "aten.detach", "aten.detach_copy", "et_vk.prepack"],
    ),
)


def _assign(state: torch.Tensor, value: torch.Tensor) -> None:
    state.copy_(value)


def _assign_shape(need: Need, state: Any, value: Any) -> tuple[()]:
    ours, theirs = (f"{dtypes.name(x.dtype)} {sizes.show_shape(x.shape)}" for x in (state, value))
    message = f"the state is {ours}, and the value is {theirs}"
    need(state.dtype == value.dtype and len(state.shape) == len(value.shape), message)
    for first, second in zip(state.shape, value.shape, strict=True):
        need(sizes.equal(first, second), message)
    return ()


@lowers(
    "lab.assign",
    _assign,
    features=ANY_TENSOR,
    shape=_assign_shape,
    mutates=("state",),
    cases=[Case(tensor(3, 5, kind="state"), tensor(3, 5))],
)
def _lower_assign(build: Builder, out: tuple[()], state: View, value: View) -> None:
    if value != state:
        build.copy(state, value)
