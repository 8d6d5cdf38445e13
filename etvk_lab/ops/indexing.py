"""Reading the elements that index tensors select."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base import sizes
from ..base.sizes import Shape
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import ELEMENTWISE_THREADS, each_element
from ..codegen.views import View, indices
from .cases import Case, tensor, weight
from .registry import ANY_TENSOR, Need, Operand, Spec, Unknown, register
from .shapes import axis_of, need_broadcast, need_shape, with_length


@dataclass(frozen=True)
class Selection:
    """Some elements of a tensor, arranged as `shape`."""

    shape: Shape
    places: tuple[int | View, ...]
    """For each axis of the tensor: the axis of `shape` that runs along it, or its index tensor."""
    wraps: bool = False
    """Whether a negative index counts from the end."""

    @property
    def lookups(self) -> Mapping[str, View]:
        return {
            f"index{a}": place for a, place in enumerate(self.places) if isinstance(place, View)
        }

    def constants(self, position: Shape) -> dict[str, Any]:
        """What `include/lookup.glsl` needs. `position` is an element's index within `shape`."""
        return {
            "places": tuple(None if isinstance(p, View) else position[p] for p in self.places),
            "wraps": self.wraps,
        }

    def fault(self, x: View) -> str:
        """What it means when the shader finds an index out of range."""
        lengths = [
            n for n, place in zip(x.shape, self.places, strict=True) if isinstance(place, View)
        ]
        return f"an index is out of range for the length {' or '.join(map(str, lengths))}"


def _require_within(build: Builder, index: View, length: Any, wraps: bool = False) -> None:
    message = f"an index is out of range for the length {length}"
    build.require_range(index, -length if wraps else 0, length, message)


def at_least_1d(x: View) -> View:
    return x if x.rank else x.reshape(1)


def need_index(need: Need, index: Operand) -> None:
    message = f"the index {index.name!r} must be int32 or int64"
    need(index.dtype in (torch.int32, torch.int64), message)


def need_along(need: Need, x: Operand, dim: int, index: Operand) -> None:
    """The rule of gather and scatter: off `dim`, the index is no longer than the tensor."""
    need_index(need, index)
    axis, ours, theirs = axis_of(x, dim, 1), index.shape or (1,), x.shape or (1,)
    message = f"the index {sizes.show_shape(ours)} must fit within {sizes.show_shape(theirs)}"
    if 0 not in ours:
        need(len(ours) == len(theirs), message)
        for other in set(range(len(ours))) - {axis}:
            need(ours[other] <= theirs[other], message)


def along(build: Builder, x: View, dim: int, index: View) -> Selection:
    """As in gather: one index for each element, along one axis."""
    _require_within(build, index, x.shape[dim])
    places = (index if axis == dim % x.rank else axis for axis in range(x.rank))
    return Selection(index.shape, tuple(places))


def advanced_axes(x: Any, given: Sequence[Any]) -> tuple[list[int], Shape, int]:
    """NumPy's indexing: the axes left whole, the indices' common shape, and where that goes."""
    used = [axis for axis, index in enumerate(given) if index is not None]
    common = sizes.broadcast(*(given[axis].shape for axis in used))
    adjacent = used[-1] - used[0] == len(used) - 1
    return [a for a in range(len(x.shape)) if a not in used], common, used[0] if adjacent else 0


def advanced_shape(x: Any, given: Sequence[Any]) -> Shape:
    whole, common, first = advanced_axes(x, given)
    lengths = [x.shape[axis] for axis in whole]
    return (*lengths[:first], *common, *lengths[first:])


def need_advanced(need: Need, x: Operand, given: Sequence[Any]) -> None:
    used = [index for index in given if index is not None]
    need(bool(used) and len(given) <= len(x.shape), f"it takes 1 to {len(x.shape)} indices")
    for index in used:
        need_index(need, index)
        need_broadcast(need, index, advanced_axes(x, given)[1])


def advanced(build: Builder, x: View, given: Sequence[View | None], wraps: bool) -> Selection:
    """As in `x[:, rows, columns]`. None stands for a colon."""
    whole, common, first = advanced_axes(x, given)
    shape = advanced_shape(x, given)
    places: dict[int, int | View] = {
        axis: i if i < first else i + len(common) for i, axis in enumerate(whole)
    }
    for axis, index in enumerate(given):
        if index is not None:
            _require_within(build, index, x.shape[axis], wraps)
            places[axis] = index.reshape(*index.shape, *(1,) * (len(whole) - first)).broadcast(
                *shape
            )
    return Selection(shape, tuple(places[axis] for axis in range(x.rank)), wraps)


def slices(build: Builder, x: View, dim: int, index: View, wraps: bool = False) -> Selection:
    """As in index_select: whole slices along one axis."""
    return advanced(build, x, [*[None] * (dim % x.rank), at_least_1d(index)], wraps)


def slices_shape(need: Need, x: Operand, dim: int, index: Operand) -> Spec:
    need_index(need, index)
    need(len(index.shape) <= 1, f"the index {index.name!r} must be a vector")
    axis, count = axis_of(x, dim, 1), sizes.product(index.shape)
    if x.shape:
        return with_length(x, axis, count)
    need(sizes.equal(count, 1), "a 0-d tensor takes one index")
    return Spec((), x.dtype)


def _take(build: Builder, out: View, x: View, selection: Selection) -> None:
    constants = selection.constants(indices(selection.shape))
    reads = {"x": x, **selection.lookups}
    moved = 2 * out.numel * out.format.stored.itemsize
    report = Report(bytes_moved=moved, fault=selection.fault(x))
    each_element(build, shader_file("take", **constants), reads, out, report, selection.shape)


def example_index(*shape: int, below: int, low: int = 0, **how: Any) -> Any:
    return tensor(*shape, low=low, high=below, **{"dtype": torch.int64, **how})


_X = tensor(2, 3, 5, 7)


def _gather_shape(need: Need, x: Operand, dim: int, index: Operand, sparse_grad: bool) -> Spec:
    need_along(need, x, dim, index)
    return Spec(index.shape, x.dtype)


def _gather(build: Builder, out: View, x: View, dim: int, index: View, sparse_grad: bool) -> None:
    if out.numel != 0:
        x = at_least_1d(x)
        _take(build, out, x, along(build, x, dim, at_least_1d(index)))


register(
    "aten.gather",
    features=ANY_TENSOR,
    shape=_gather_shape,
    lower=_gather,
    cases=[Case(_X, 2, example_index(2, 2, 9, 6, below=5))],
)


def _index_select(build: Builder, out: View, x: View, dim: int, index: View) -> None:
    x = at_least_1d(x)
    _take(build, out, x, slices(build, x, dim, index))


register(
    "aten.index_select",
    features=ANY_TENSOR,
    shape=slices_shape,
    lower=_index_select,
    cases=[Case(_X, -3, example_index(5, below=3, dtype=torch.int32))],
)


def has_mask(given: Sequence[Any]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in given)


def _index_shape(need: Need, x: Operand, given: Sequence[Any]) -> Spec:
    """Fake tensors drop a dim when a 0-d index comes last, so they cannot be the rule."""
    if not has_mask(given):
        need_advanced(need, x, given)
        return Spec(advanced_shape(x, given), x.dtype)
    # A mask acts as one vector of indices for each of its dims.
    plain: list[Any] = []
    for index in given:
        if has_mask([index]):
            need_shape(need, index, x.shape[len(plain) :][: len(index.shape)])
            plain += [Spec((1,), torch.int64)] * len(index.shape)
        else:
            plain.append(index)
    _, common, first = advanced_axes(x, plain)
    shape = list(advanced_shape(x, plain))
    if common[-1] == 1:
        most = max(sizes.largest(sizes.product(i.shape)) for i in given if has_mask([i]))
        shape[first + len(common) - 1] = Unknown(0, most)
    return Spec(tuple(shape), x.dtype)


def _refuse_masks(x: Operand, given: Sequence[Any]) -> str | None:
    return "only the data can tell how many elements a mask selects" if has_mask(given) else None


def _index(build: Builder, out: View, x: View, given: Sequence[View | None]) -> None:
    _take(build, out, x, advanced(build, x, given, wraps=True))


register(
    "aten.index.Tensor",
    features=replace(ANY_TENSOR, check=_refuse_masks),
    shape=_index_shape,
    aliases=["aten._unsafe_index.Tensor", "aten.index.Tensor_hacked_twin"],
    lower=_index,
    cases=[
        Case(_X, [None, example_index(4, 1, low=-3, below=3), example_index(6, below=5)]),
        Case(_X, [None, example_index(6, below=3), None, example_index(low=-7, below=0)]),
    ],
)


def _embedding_shape(need: Need, table: Operand, index: Operand, *ignored: object) -> Spec:
    need(len(table.shape) == 2, f"the table {table.name!r} must be a matrix")
    need_index(need, index)
    return Spec((*index.shape, table.shape[1]), table.dtype)


def _embedding(build: Builder, out: View, table: View, index: View, *ignored: object) -> None:
    if out.format.packing != "width":
        return _take(build, out, table, advanced(build, table, [index], wraps=False))
    (count, width), rows = table.shape, index.numel
    _require_within(build, index, count)
    threads = min(ELEMENTWISE_THREADS, build.device.max_threads)
    body = shader_file("embedding", ROWS=rows, WIDTH=width, TABLE_ROWS=count)
    report = Report(
        bytes_moved=out.numel * (table.format.stored.itemsize + out.format.stored.itemsize),
        fault=f"an index is out of range for the length {count}",
    )
    build.dispatch(
        body,
        {"table": table, "index": index.reshape(rows)},
        {"out": out.rows()},
        [sizes.divide_up(rows * sizes.divide_up(width, 4), threads)],
        [threads],
        report,
    )


register(
    "aten.embedding",
    features=ANY_TENSOR,
    shape=_embedding_shape,
    lower=_embedding,
    cases=[
        Case(weight(11, 24), example_index(2, 5, below=11)),
        Case(tensor(11, 7), example_index(3, below=11, dtype=torch.int32)),
    ],
)


def _masked_select_shape(need: Need, x: Operand, mask: Operand) -> Spec:
    """PyTorch's own rule forgets that the mask may broadcast `x`."""
    need(mask.dtype == torch.bool, "the mask must be bool")
    shape = sizes.broadcast(x.shape, mask.shape)
    for operand in (x, mask):
        need_broadcast(need, operand, shape)
    return Spec((Unknown(0, min(sizes.largest(sizes.product(shape)), sizes.INT_MAX)),), x.dtype)


register(
    "aten.masked_select",
    shape=_masked_select_shape,
    unsupported_reason="the shape of its result depends on the data",
)
