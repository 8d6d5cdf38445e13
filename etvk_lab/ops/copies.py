"""Casts, copies, and writes to state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..base import dtypes, sizes
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .cases import Case, tensor
from .formulas import pointwise
from .registry import ANY_TENSOR, Need, Operand, register, torch_op
from .shapes import need_broadcast


def amended(name: str, finish: Callable[[torch.Tensor], Any]) -> Callable[..., Any]:
    """A reference with the signature of PyTorch's op, whose result goes through `finish`."""
    overload = torch_op(name)

    def reference(*args: Any, **kwargs: Any) -> Any:
        return finish(overload(*args, **kwargs))

    reference._schema = overload._schema  # type: ignore[attr-defined]
    return reference


def cast_into(build: Builder, out: View, x: View, *ignored: object) -> None:
    value = "x" if x.dtype == out.dtype else glsl.cast("x", out.dtype)
    build.pointwise(out, f"result = {value};", {"x": x}, Report())


def as_dtype(build: Builder, x: View, dtype: torch.dtype) -> View:
    if x.dtype == dtype:
        return x
    converted = build.scratch(f"cast_{len(build.dispatches)}", x.shape, dtype, exact=True)
    cast_into(build, converted, x)
    return converted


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
    pointwise("aten.to.dtype", "{0}", cases=[Case(tensor(3, 5), torch.int32)]),
    pointwise("aten.to.dtype_layout", "{0}", cases=_CASTS[1:2]),
    pointwise("aten.to.device", "{0}", cases=[Case(tensor(3, 5), torch.device("cpu"), torch.int8)]),
    pointwise("aten.contiguous", "{0}", cases=_PLAIN),
    pointwise("aten.positive", "{0}", cases=_PLAIN),
    pointwise("aten.clone", "{0}", cases=_PLAIN, aliases=["aten.lift_fresh_copy"]),
    pointwise(
        "aten.alias_copy",
        "{0}",
        cases=_PLAIN,
        aliases=["aten.alias", "aten.detach", "aten.detach_copy", "et_vk.prepack"],
    ),
)

_LIKE = [Case(tensor(3, 5), tensor(2, dtype=torch.int32))]
register("aten.to.other", features=ANY_TENSOR, lower=cast_into, cases=_LIKE)
register("aten.type_as", features=ANY_TENSOR, lower=cast_into, cases=_LIKE)
pointwise("aten.copy", "{1}", cases=[Case(tensor(2, 3, 5), tensor(3, 1, dtype=torch.int32))])


def _copy_shape(need: Need, target: Operand, source: Operand, non_blocking: bool) -> tuple[()]:
    need_broadcast(need, source, target.shape)
    return ()


def _lower_copy(
    build: Builder, out: tuple[()], target: View, source: View, *ignored: object
) -> None:
    if source != target:
        cast_into(build, target, source)


register(
    "aten.copy_",
    amended("aten.copy_", lambda _: None),
    features=ANY_TENSOR,
    shape=_copy_shape,
    mutates=("self",),
    lower=_lower_copy,
    cases=[Case(tensor(3, 5, kind="state"), tensor(5, dtype=torch.int32))],
)


def _assign(state: torch.Tensor, value: torch.Tensor) -> None:
    state.copy_(value)


def _assign_shape(need: Need, state: Operand, value: Operand) -> tuple[()]:
    ours, theirs = (f"{dtypes.name(x.dtype)} {sizes.show_shape(x.shape)}" for x in (state, value))
    message = f"the state is {ours}, and the value is {theirs}"
    need(state.dtype == value.dtype and len(state.shape) == len(value.shape), message)
    for first, second in zip(state.shape, value.shape, strict=True):
        need(sizes.equal(first, second), message)
    return ()


def _lower_assign(build: Builder, out: tuple[()], state: View, value: View) -> None:
    if value != state:
        build.copy(state, value)


register(
    "lab.assign",
    _assign,
    features=ANY_TENSOR,
    shape=_assign_shape,
    mutates=("state",),
    lower=_lower_assign,
    cases=[Case(tensor(3, 5, kind="state"), tensor(3, 5))],
)
