"""Ops that only rearrange elements. Each returns a view, which in a buffer costs no dispatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base import sizes
from ..base.sizes import Dim, Size
from ..codegen.views import IndexMap
from .cases import Case, tensor
from .registry import ANY_TENSOR, REGISTRY, Need, Operand, Spec, register
from .shapes import axis_of, with_length


def copy_form(name: str) -> list[str]:
    """The name of an ATen view's `_copy` twin, if it has one. To the lab they are one op."""
    short, dot, overload = name.partition(".")
    return [f"aten.{short}_copy{dot}{overload}"] if hasattr(torch.ops.aten, f"{short}_copy") else []


def reshaped(out: IndexMap, x: IndexMap, *ignored: object) -> IndexMap:
    return x.reshape(*out.shape)


def _view_shape(need: Need, x: Operand, shape: Sequence[Size]) -> Spec:
    total, known = sizes.product(x.shape), sizes.product(size for size in shape if size != -1)
    result = tuple(sizes.divide(total, known) if size == -1 else size for size in shape)
    message = f"{sizes.show_shape(x.shape)} cannot be seen as {sizes.show_shape(shape)}"
    need(list(shape).count(-1) <= (known != 0), message)
    need(sizes.equal(sizes.product(result), total), message)
    for size in result:
        need(size >= 0, message)
    return Spec(result, x.dtype)


def from_end(index: Size, length: Size) -> Size:
    """A negative index counts from the end. One given at the call is taken not to be negative."""
    return sizes.expand(index + length) if sizes.largest(index) < 0 else index


def _is_per_call(size: Size) -> bool:
    return any(not isinstance(symbol, Dim) for symbol in sizes.symbols_in(size))


def slice_ends(length: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    """PyTorch clamps the ends. Those that come from scalars are not clamped, but must fit."""

    def place(index: Size) -> Size:
        index = from_end(index, length)
        return index if _is_per_call(index) else sizes.minimum(sizes.maximum(index, 0), length)

    return place(start or 0), length if end is None else place(end)


def slice_shape(need: Need, x: Operand, dim: int, start: Size, end: Size, step: int) -> Spec:
    need(step > 0, "the step must be positive")
    shape, dim = list(x.shape), axis_of(x, dim)
    first, last = slice_ends(shape[dim], start, end)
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


def _slice(out: IndexMap, x: IndexMap, dim: int, start: Size, end: Size, step: int) -> IndexMap:
    return x.narrow(dim, slice_ends(x.shape[dim], start, end)[0], out.shape[dim], step)


def select_shape(need: Need, x: Operand, dim: int, index: Size) -> Spec:
    shape = list(x.shape)
    length = shape.pop(axis_of(x, dim))
    position = from_end(index, length)
    for condition in (position >= 0, position < length):
        need(condition, f"index {index} is outside {x.name!r}, whose length is {length}")
    return Spec(tuple(shape), x.dtype)


def _select(out: IndexMap, x: IndexMap, dim: int, index: Size) -> IndexMap:
    return x.narrow(dim, from_end(index, x.shape[dim]), 1).reshape(*out.shape)


def _narrow_shape(need: Need, x: Operand, dim: int, start: Size, length: Size) -> Spec:
    whole = x.shape[axis_of(x, dim)]
    first = from_end(start, whole)
    for condition in (first >= 0, length >= 0, first + length <= whole):
        need(condition, f"{length} from {start} on must lie within {x.name!r}, of length {whole}")
    return with_length(x, dim, sizes.minimum(length, sizes.largest(whole)))


def _narrow(out: IndexMap, x: IndexMap, dim: int, start: Size, length: Size) -> IndexMap:
    return x.narrow(dim, from_end(start, x.shape[dim]), out.shape[dim])


def _sizes_shape(need: Need, x: Operand, lengths: Sequence[Size], dim: int) -> list[Spec]:
    whole = x.shape[axis_of(x, dim)]
    message = f"the parts {sizes.show_shape(lengths)} must make up the length {whole}"
    for condition in (sizes.equal(sum(lengths), whole), *(length >= 0 for length in lengths)):
        need(condition, message)
    return [with_length(x, dim, length) for length in lengths]


def _equal_parts(need: Need, x: Operand, length: Size, count: int, dim: int) -> list[Spec]:
    """The last part may be shorter. A graph has the same number of parts at every call."""
    whole = x.shape[dim]
    last = sizes.expand(whole - (count - 1) * length)
    for condition in (last >= int(whole != 0 and count > 1), last <= length):
        need(condition, f"the length {whole} must split into {count} parts of up to {length}")
    return [with_length(x, dim, part) for part in [length] * (count - 1) + [last]]


def _part_count(whole: Size, length: Size) -> int:
    at_most = {symbol.name: symbol.max for symbol in sizes.symbols_in(whole, length)}
    return max(sizes.divide_up(*sizes.evaluate_shape((whole, length), at_most)), 1)


def _split_shape(need: Need, x: Operand, length: Size, dim: int) -> list[Spec]:
    whole = x.shape[axis_of(x, dim)]
    need(length >= int(whole != 0), "the length of a part must be positive")
    return _equal_parts(need, x, length, _part_count(whole, length), dim)


def _chunk_shape(need: Need, x: Operand, chunks: int, dim: int) -> list[Spec]:
    need(chunks > 0, "the number of chunks must be positive")
    whole = x.shape[axis_of(x, dim)]
    length = sizes.divide_up(whole, chunks)
    return _equal_parts(need, x, length, chunks if whole == 0 else _part_count(whole, length), dim)


def _split(outs: Sequence[IndexMap], x: IndexMap, how: Any, dim: int) -> list[IndexMap]:
    lengths = [out.shape[dim] for out in outs]
    return [x.narrow(dim, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def _unbind_shape(need: Need, x: Operand, dim: int) -> list[Spec]:
    count = x.shape[axis_of(x, dim)]
    need(isinstance(count, int), f"the number of results, {count}, must not be dynamic")
    return [select_shape(need, x, dim, 0) for _ in range(count)]


def _unbind(outs: Sequence[IndexMap], x: IndexMap, dim: int) -> list[IndexMap]:
    return [_select(out, x, dim, index) for index, out in enumerate(outs)]


def _transpose(out: IndexMap, x: IndexMap, first: int = 0, second: int = -1) -> IndexMap:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(*order)


def _broadcast(out: IndexMap, x: IndexMap, *ignored: object) -> IndexMap:
    return x.broadcast(*out.shape)


_X = tensor(2, 3, 5, 7)

VIEW = register(
    "aten.view",
    lambda x, size: x.reshape(size),
    aliases=["aten.view_copy", "aten.reshape", "aten._unsafe_view"],
    features=ANY_TENSOR,
    shape=_view_shape,
    view=reshaped,
    cases=[Case(_X, [7, -1, 3]), Case(tensor(3, 5, 8), [15, 2, 4])],
)
_SYNONYMS = {
    "view_as": ["aten.reshape_as"],
    "expand": ["aten.broadcast_to"],
    "transpose.int": ["aten.swapaxes"],
}
# A shape rule of None leaves the shape to PyTorch.
_OPS: list[tuple[str, Callable[..., Any], Callable[..., Any] | None, list[Case]]] = [
    (
        "slice.Tensor",
        _slice,
        slice_shape,
        [Case(_X, -1, 1, 100, 2), Case(_X, 1, -2), Case(tensor(3, 12), 1, 4, 10)],
    ),
    ("select.int", _select, select_shape, [Case(_X, 1, -1), Case(_X, 3, 2)]),
    ("permute", lambda out, x, dims: x.permute(*dims), None, [Case(_X, [3, 0, -2, 1])]),
    ("unsqueeze", reshaped, None, [Case(_X, 2)]),
    ("squeeze.dims", reshaped, None, [Case(tensor(3, 1, 5, 1), [1, 3])]),
    ("squeeze.dim", reshaped, None, [Case(tensor(3, 1, 5), -2)]),
    ("squeeze", reshaped, None, [Case(tensor(1, 3, 1, 5))]),
    ("flatten.using_ints", reshaped, None, [Case(_X, 1, 2)]),
    ("unflatten.int", reshaped, None, [Case(tensor(3, 10), 1, [-1, 5])]),
    ("view_as", reshaped, None, [Case(tensor(3, 10), tensor(6, 5))]),
    ("expand", _broadcast, None, [Case(tensor(3, 1), [2, -1, 5])]),
    ("expand_as", _broadcast, None, [Case(tensor(5), tensor(3, 5))]),
    ("t", _transpose, None, [Case(tensor(3, 5))]),
    ("transpose.int", _transpose, None, [Case(_X, 1, -1)]),
    ("narrow", _narrow, _narrow_shape, [Case(_X, 2, -4, 3)]),
    ("split_with_sizes", _split, _sizes_shape, [Case(_X, [2, 0, 5], -1)]),
    ("split.Tensor", _split, _split_shape, [Case(_X, 3, 2)]),
    ("chunk", _split, _chunk_shape, [Case(tensor(3, 4), 3, 1)]),
    ("unbind.int", _unbind, _unbind_shape, [Case(tensor(3, 2, 5), 1)]),
]
for _name, _view, _shape, _cases in _OPS:
    register(
        f"aten.{_name}",
        aliases=[*_SYNONYMS.get(_name, ()), *copy_form(_name)],
        features=ANY_TENSOR,
        shape=_shape,
        view=_view,
        cases=_cases,
    )
SELECT = REGISTRY["aten.select.int"]
PERMUTE, TRANSPOSE = REGISTRY["aten.permute.default"], REGISTRY["aten.transpose.int"]
