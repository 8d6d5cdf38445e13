"""Ops that only rearrange elements. Each returns a view, which in a buffer costs no dispatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import sizes
from ..kernels.views import View
from ..sizes import Dim, Size
from .cases import Case, tensor
from .registry import ANY_TENSOR, Need, Op, Spec, register


def view_op(name: str, view: Callable[..., Any], *cases: Case, **fields: Any) -> Op:
    """`view(out, *arguments)` gives the result. The op's `_copy` form, if any, is the same op."""
    namespace, short, *overload = name.split(".")
    fields.setdefault("aliases", []).append(".".join([namespace, f"{short}_copy", *overload]))
    return register(
        name,
        features=ANY_TENSOR,
        lower=lambda build, *arguments: view(*arguments),
        cases=cases,
        **fields,
    )


def reshaped(out: View, x: View, *ignored: Any) -> View:
    return x.reshape(*out.shape)


def _view_shape(need: Need, x: Any, shape: Sequence[Size]) -> Spec:
    total, known = sizes.product(x.shape), sizes.product(size for size in shape if size != -1)
    result = tuple(sizes.divide(total, known) if size == -1 else size for size in shape)
    message = f"{sizes.show_shape(x.shape)} cannot be seen as {sizes.show_shape(shape)}"
    need(list(shape).count(-1) <= (known != 0), message)
    need(sizes.equal(sizes.product(result), total), message)
    for size in result:
        need(size >= 0, message)
    return Spec(result, x.dtype)


def _from_end(index: Size, length: Size) -> Size:
    """A negative index counts from the end. One given at the call is taken not to be negative."""
    return sizes.expand(index + length) if sizes.largest(index) < 0 else index


def _is_per_call(size: Size) -> bool:
    return any(not isinstance(symbol, Dim) for symbol in sizes.symbols_in(size))


def _slice_ends(length: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    """PyTorch clamps the ends. Those that come from scalars are not clamped, but must fit."""

    def place(index: Size) -> Size:
        index = _from_end(index, length)
        return index if _is_per_call(index) else sizes.minimum(sizes.maximum(index, 0), length)

    return place(start or 0), length if end is None else place(end)


def _slice_shape(need: Need, x: Any, dim: int, start: Size, end: Size, step: int) -> Spec:
    need(step > 0, "the step must be positive")
    shape = list(x.shape)
    first, last = _slice_ends(shape[dim], start, end)
    count = sizes.expand(last - first)
    if _is_per_call(first) or _is_per_call(last):
        message = (
            f"the slice {first}:{last} must lie within {x.name!r}, whose length is {shape[dim]}"
        )
        for condition in (first >= 0, count >= 0, last <= shape[dim]):
            need(condition, message)
        count = sizes.minimum(count, sizes.largest(shape[dim]))
    else:
        count = sizes.maximum(count, 0)
    shape[dim] = sizes.divide_up(count, step)
    return Spec(tuple(shape), x.dtype)


def _slice(out: View, x: View, dim: int, start: Size, end: Size, step: int) -> View:
    return x.narrow(dim, _slice_ends(x.shape[dim], start, end)[0], out.shape[dim], step)


def _select_shape(need: Need, x: Any, dim: int, index: Size) -> Spec:
    shape = list(x.shape)
    length = shape.pop(dim)
    position = _from_end(index, length)
    for condition in (position >= 0, position < length):
        need(condition, f"index {index} is outside {x.name!r}, whose length is {length}")
    return Spec(tuple(shape), x.dtype)


def _select(out: View, x: View, dim: int, index: Size) -> View:
    return x.narrow(dim, _from_end(index, x.shape[dim]), 1).reshape(*out.shape)


_X = tensor(2, 3, 5, 7)

VIEW = view_op(
    "aten.view",
    reshaped,
    Case(_X, [7, -1, 3]),
    Case(tensor(3, 5, 8), [15, 2, 4]),
    reference=lambda x, size: x.reshape(size),
    shape=_view_shape,
    aliases=["aten.reshape", "aten._unsafe_view"],
)
SLICE = view_op(
    "aten.slice.Tensor",
    _slice,
    Case(_X, -1, 1, 100, 2),
    Case(_X, 1, -2),
    Case(tensor(3, 12), 1, 4, 10),
    shape=_slice_shape,
)
SELECT = view_op("aten.select.int", _select, Case(_X, 1, -1), Case(_X, 3, 2), shape=_select_shape)
view_op("aten.permute", lambda out, x, dims: x.permute(*dims), Case(_X, [3, 0, -2, 1]))
view_op("aten.unsqueeze", reshaped, Case(_X, 2))
view_op("aten.squeeze.dims", reshaped, Case(tensor(3, 1, 5, 1), [1, 3]))
view_op("aten.expand", lambda out, x, *_: x.broadcast(*out.shape), Case(tensor(3, 1), [2, -1, 5]))
