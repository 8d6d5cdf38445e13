"""Reductions over any set of dims, and cumulative sums and products."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .reduction_kernels import Reduction, ReductionKind, as_rows, average, reduce, scan, spread
from .registry import ANY_TENSOR, Need, OpFeatures, register

_FLOATS = OpFeatures(supports_highdim=True)


class _Call(NamedTuple):
    x: View
    axes: set[int]
    correction: float

    def rows(self, view: View | None = None) -> View:
        """`x`, or another view of its shape, as a matrix whose columns are the reduced dims."""
        return as_rows(view or self.x, self.axes)


def _parse(
    self: View,
    dim: int | list[int] | None = None,
    correction: float | None = None,
    **ignored: object,
) -> _Call:
    """None and [] mean every dim. A 0-d tensor accepts dim 0, and has no axis for it."""
    rank = len(self.shape)
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    axes = {axis % rank for axis in dims if rank}
    return _Call(self, axes, 1 if correction is None else correction)


def _parse_dims(self: View, dim: list[int] | None, keepdim: bool) -> _Call:
    """Only `any` and `all` take [] to mean no dim."""
    return _Call(self, set(), 0) if dim == [] else _parse(self, dim)


def _has_elements(need: Need, call: _Call) -> None:
    for axis in call.axes:
        need(call.x.shape[axis] > 0, f"dim {axis} is empty, so it has no extreme")


def _plain(kind: ReductionKind, build: Builder, out: View, call: _Call) -> None:
    reduce(build, out, call.rows(), Reduction(kind, out.dtype))


def _logical(kind: ReductionKind, build: Builder, out: View, call: _Call) -> None:
    reduce(build, out, call.rows(), Reduction(kind, torch.bool))


def _mean(build: Builder, out: View, call: _Call) -> None:
    reduce(build, out, call.rows(), Reduction("sum", out.dtype, finish=average(call.rows())))


def _extreme(
    kind: ReductionKind, build: Builder, out: View | tuple[View, View], call: _Call
) -> None:
    values, indices = (None, out) if isinstance(out, View) else out
    reduce(build, values, call.rows(), Reduction(kind, call.x.dtype), indices)


def _variance(finish: str, build: Builder, out: View | tuple[View, View], call: _Call) -> None:
    result, *means = [out] if isinstance(out, View) else out
    rows = call.rows()
    mean = spread(build, result, rows, finish.format(average(rows, call.correction)))
    for view in means:
        build.copy(view, mean.reshape(*view.shape))


def _cumulative(kind: ReductionKind, build: Builder, out: View, call: _Call) -> None:
    scan(build, call.rows(out), call.rows(), Reduction(kind, out.dtype))


_X = tensor(2, 3, 5, 7)
_INTEGERS = tensor(3, 37, dtype=torch.int32, low=-9, high=9)
_FLAGS = tensor(5, 3, 2, dtype=torch.bool)

for _name, _lower, *_cases in [
    ("sum", partial(_plain, "sum"), Case(_FLAGS)),
    (
        "sum.dim_IntList",
        partial(_plain, "sum"),
        Case(_X, [1, 3], True),
        Case(tensor(1100, 33), [0]),
    ),
    ("prod", partial(_plain, "prod"), Case(tensor(3, 3, dtype=torch.int8, low=1, high=90))),
    ("prod.dim_int", partial(_plain, "prod"), Case(_X, 1)),
    ("mean", _mean, Case(tensor(131, 129, low=0))),
    ("mean.dim", _mean, Case(_X, [-1, -2], True)),
    ("amax", partial(_plain, "max"), Case(tensor(2, 3, 5, low=-9, high=-1), [0, 2])),
    ("amin", partial(_plain, "min"), Case(_INTEGERS, [1])),
    ("max", partial(_plain, "max"), Case(_INTEGERS)),
    ("min", partial(_plain, "min"), Case(tensor(3, 5, low=1))),
    ("max.dim", partial(_extreme, "max"), Case(_X, 2)),
    ("min.dim", partial(_extreme, "min"), Case(_INTEGERS, 1, True)),
    ("argmax", partial(_extreme, "max"), Case(tensor(2, 17001), -1)),
    ("argmin", partial(_extreme, "min"), Case(_X)),
    ("any", partial(_logical, "max"), Case(_INTEGERS)),
    ("all", partial(_logical, "min"), Case(_INTEGERS)),
    ("any.dim", partial(_logical, "max"), Case(_FLAGS, -1, True)),
    ("all.dim", partial(_logical, "min"), Case(_FLAGS, -1, True)),
    (
        "cumsum",
        partial(_cumulative, "sum"),
        Case(_INTEGERS, 0),
        Case(tensor(2, 17001, low=0, high=1), 1),
    ),
    ("cumprod", partial(_cumulative, "prod"), Case(_X, -2)),
]:
    register(
        f"aten.{_name}",
        features=ANY_TENSOR,
        parse=_parse,
        requires=_has_elements if "max" in str(_name) or "min" in str(_name) else None,
        lower=_lower,
        cases=_cases,
    )

for _name, _lower, *_cases in [
    ("any.dims", partial(_logical, "max"), Case(_FLAGS, [1, 2])),
    ("all.dims", partial(_logical, "min"), Case(_FLAGS, [1, 2])),
]:
    register(f"aten.{_name}", features=ANY_TENSOR, parse=_parse_dims, lower=_lower, cases=_cases)

for _name, _lower, *_cases in [
    ("var.correction", partial(_variance, "{}"), Case(_X, [0, 2])),
    ("var_mean.correction", partial(_variance, "{}"), Case(_X, [3], correction=0)),
    ("std.correction", partial(_variance, "sqrt({})"), Case(_X)),
]:
    register(f"aten.{_name}", features=_FLOATS, parse=_parse, lower=_lower, cases=_cases)
