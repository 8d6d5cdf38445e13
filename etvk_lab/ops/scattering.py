"""Writing the elements that index tensors select, in a copy or in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import IndexMap, View, indices
from .cases import Case, tensor
from .copies import amended
from .indexing import (
    Selection,
    advanced,
    advanced_shape,
    along,
    at_least_1d,
    example_index,
    has_mask,
    need_advanced,
    need_along,
    slices,
    slices_shape,
)
from .registry import ANY_TENSOR, Need, Op, Operand, Spec, register
from .shapes import need_broadcast, need_shape

_THREADS = 64
_MAX_STEPS = 32768  # lavapipe ends a shader's loops after 65,535 steps


class _Update(NamedTuple):
    selection: Selection
    values: Any
    """A view that broadcasts to the selection, or a number."""
    combine: str = "value"
    """GLSL for the new element, from `old` and `value`."""


def _put(build: Builder, target: View, update: _Update) -> None:
    selection, values, combine = update
    shape = selection.shape
    # Elements that differ on a whole axis never collide. A thread takes all the others, in order.
    whole = [place for place in selection.places if isinstance(place, int)]
    indexed = [axis for axis in range(len(shape)) if axis not in whole]
    lines, steps = (sizes.product(shape[axis] for axis in axes) for axes in (whole, indexed))
    reads = dict(selection.lookups)
    if isinstance(values, View):
        reads["values"] = values.broadcast(*shape)

    def arrange(view: Any) -> Any:
        return view.permute(*whole, *indexed).reshape(lines, steps)

    constants = selection.constants(arrange(IndexMap(shape, indices(shape))).address)
    for first in range(0, sizes.largest(steps), _MAX_STEPS):
        end = sizes.minimum(steps, first + _MAX_STEPS)
        body = shader_file(
            "put",
            number=None if "values" in reads else glsl.constant(values, target.dtype),
            combine=glsl.cast(combine, target.dtype),
            LINES=lines,
            FIRST=first,
            END=end,
            **constants,
        )
        report = Report(
            bytes_moved=2 * lines * sizes.maximum(end - first, 0) * target.format.stored.itemsize,
            fault=selection.fault(target),
        )
        build.dispatch(
            body,
            {name: arrange(view) for name, view in reads.items()},
            {"x": target},
            [sizes.divide_up(lines, _THREADS)],
            [_THREADS],
            report,
        )


def _write(build: Builder, out: View, x: View, update: _Update | None) -> None:
    """Make `out` hold `x` with the update. They may be one view."""
    target = out
    if out.format.is_texture and update:  # a texel's lanes cannot be written one by one
        exact = out.format.stored == torch.float32
        target = build.scratch("as_buffer", out.shape, out.dtype, exact=exact)
    if target != x:
        build.copy(target, x)
    if update:
        _put(build, at_least_1d(target), update)
    if target != out:
        build.convert(out, target)


def _need_same_dtype(need: Need, x: Operand, values: Operand) -> None:
    need(values.dtype == x.dtype, f"{values.name!r} must have the dtype of {x.name!r}")


# index_put


def _put_shape(
    need: Need, x: Operand, given: Sequence[Any], values: Operand, accumulate: bool
) -> Spec:
    _need_same_dtype(need, x, values)
    if not has_mask(given):
        need_advanced(need, x, given)
        shape = advanced_shape(x, given)
        need_broadcast(need, values, (1,) * (len(values.shape) - len(shape)) + shape)
    elif all(index is None for index in given[:-1]):
        need_shape(need, given[-1], x.shape[len(given) - 1 :][: len(given[-1].shape)])
    return Spec(x.shape, x.dtype)


def _refuse_masks(
    x: Operand, given: Sequence[Any], values: Operand, accumulate: bool
) -> str | None:
    simple = all(index is None for index in given[:-1]) and sizes.product(values.shape) == 1
    if has_mask(given) and not simple:
        return "with a mask, it takes no other index and a single value"
    return None


def _index_put(
    build: Builder, out: View, x: View, given: Sequence[Any], values: View, accumulate: bool
) -> None:
    combine = "old + value" if accumulate else "value"
    if has_mask(given):
        after = x.rank - (len(given) - 1) - given[-1].rank
        mask = given[-1].reshape(*given[-1].shape, *(1,) * after)
        statement = f"result = mask != 0 ? {glsl.cast(combine, x.dtype)} : old;"
        build.pointwise(out, statement, {"old": x, "mask": mask, "value": values.reshape()})
        return
    selection = advanced(build, x, given, wraps=True)
    values = values.reshape(*values.shape[max(values.rank - len(selection.shape), 0) :])
    _write(build, out, x, _Update(selection, values, combine))


# Whole slices


def _slices_shape(
    need: Need, x: Operand, dim: int, index: Operand, source: Operand, *ignored: object
) -> Spec:
    shape = slices_shape(need, x, dim, index).shape
    _need_same_dtype(need, x, source)
    need_shape(need, source, shape)
    return Spec(x.shape, x.dtype)


def _index_copy(build: Builder, out: View, x: View, dim: int, index: View, source: View) -> None:
    _write(build, out, x, _Update(slices(build, at_least_1d(x), dim, index), source))


def _index_add(
    build: Builder, out: View, x: View, dim: int, index: View, source: View, alpha: Any
) -> None:
    combine = f"old + {glsl.constant(alpha, x.dtype)} * value"
    _write(build, out, x, _Update(slices(build, at_least_1d(x), dim, index), source, combine))


def _fill_shape(need: Need, x: Operand, dim: int, index: Operand, value: Any) -> Spec:
    slices_shape(need, x, dim, index)
    need(not hasattr(value, "shape"), "the value must be a number")
    return Spec(x.shape, x.dtype)


def _index_fill(build: Builder, out: View, x: View, dim: int, index: View, value: Any) -> None:
    _write(build, out, x, _Update(slices(build, at_least_1d(x), dim, index, wraps=True), value))


# Single elements along an axis

_REDUCTIONS = {
    None: "value",
    "sum": "old + value",
    "prod": "old * value",
    "amax": "value > old || value != value ? value : old",
    "amin": "value < old || value != value ? value : old",
}


def _scatter_shape(
    need: Need, x: Operand, dim: int, index: Operand, source: Any, *ignored: object
) -> Spec:
    need_along(need, x, dim, index)
    if hasattr(source, "shape") and 0 not in index.shape:
        _need_same_dtype(need, x, source)
        ours, theirs = index.shape or (1,), source.shape or (1,)
        message = f"the index {sizes.show_shape(ours)} must fit within {sizes.show_shape(theirs)}"
        need(len(ours) == len(theirs), message)
        for length, limit in zip(ours, theirs, strict=True):
            need(length <= limit, message)
    return Spec(x.shape, x.dtype)


def _scatter(
    build: Builder,
    out: View,
    x: View,
    dim: int,
    index: View,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> None:
    if index.numel == 0:
        return _write(build, out, x, None)
    selection = along(build, at_least_1d(x), dim, at_least_1d(index))
    if isinstance(source, View):
        source = at_least_1d(source).remap(selection.shape, lambda *position: position)
    _write(build, out, x, _Update(selection, source, _REDUCTIONS[reduce]))


def _refuse_reduction(*arguments: Any) -> str | None:
    *_, reduce, include_self = arguments
    known = reduce in _REDUCTIONS and include_self
    return None if known else "allowed: sum, prod, amax and amin, with include_self=True"


def _in_place_form(op: Op) -> Op:
    """Registers `index_put_` for `index_put`, and so on."""
    name, shape, lower = op.name.replace(op.short_name, f"{op.short_name}_"), op.shape, op.lower
    assert shape and lower

    def no_result(need: Need, *arguments: object) -> tuple[()]:
        shape(need, *arguments)
        return ()

    target, *rest = op.cases[0].args
    return register(
        name,
        amended(name, lambda _: None),
        features=op.features,
        shape=no_result,
        lower=lambda build, out, x, *arguments: lower(build, x, x, *arguments),
        mutates=("self",),
        cases=[Case(replace(target, kind="state"), *rest, **op.cases[0].kwargs)],
    )


_X, _SLICES = tensor(2, 3, 5, 7), tensor(2, 3, 2, 7)
_ROWS, _PLACES = example_index(2, below=5), example_index(2, 2, 4, 6, below=5)
_add = functools.partial(_scatter, reduce="sum")
_OPS = [
    register(
        "aten.index_put",
        aliases=["aten._unsafe_index_put", "aten.index_put.hacked_twin"],
        features=replace(ANY_TENSOR, check=_refuse_masks),
        shape=_put_shape,
        lower=_index_put,
        cases=[
            Case(_X, [None, None, example_index(3, low=-5, below=5)], tensor(2, 3, 3, 7)),
            Case(_X, [example_index(9, below=2), None, example_index(9, below=5)], tensor(7), True),
            Case(_X, [None, tensor(3, 5, dtype=torch.bool)], tensor()),
        ],
    ),
    register(
        "aten.scatter_reduce.two",
        features=replace(ANY_TENSOR, check=_refuse_reduction),
        shape=_scatter_shape,
        lower=_scatter,
        cases=[Case(_X, 2, _PLACES, _X, "amax")],
    ),
    *(
        register(f"aten.{name}", features=ANY_TENSOR, shape=shape, lower=lower, cases=[case])
        for name, shape, lower, case in [
            ("index_copy", _slices_shape, _index_copy, Case(_X, 2, _ROWS, _SLICES)),
            ("index_add", _slices_shape, _index_add, Case(_X, -2, _ROWS, _SLICES, alpha=2)),
            ("index_fill.int_Scalar", _fill_shape, _index_fill, Case(_X, 2, _ROWS, 1.5)),
            ("scatter.src", _scatter_shape, _scatter, Case(_X, 2, _PLACES, _X)),
            ("scatter.value", _scatter_shape, _scatter, Case(_X, -1, _PLACES, 2.5)),
            ("scatter_add", _scatter_shape, _add, Case(_X, 3, _PLACES, _X)),
        ]
    ),
]
for _op in _OPS:
    _op.in_place = _in_place_form(_op)
