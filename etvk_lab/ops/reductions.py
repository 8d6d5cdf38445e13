"""Reductions over any set of dims, and cumulative sums and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .reduction_kernels import Fold, as_rows, average, reduce, scan, spread
from .registry import ANY_TENSOR, OpFeatures, register

_FLOATS = OpFeatures(supports_highdim=True)
# `(build, out, rows, arguments)`: the reduced dims are the columns of `rows`.
Kernel = Callable[[Builder, Any, View, dict[str, Any]], None]


def _axes(x: View, dim: int | list[int] | None) -> set[int]:
    """None means every dim. A 0-d tensor accepts dim 0, and has no axis for it."""
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return {axis % x.rank for axis in dims if x.rank}


def _reduction(name: str, kernel: Kernel, *cases: Case, features: OpFeatures = ANY_TENSOR) -> None:
    def lower(build: Builder, out: Any, x: View, *rest: Any) -> None:
        arguments: dict[str, Any] = dict(zip(op.signature.parameters, (x, *rest), strict=True))
        dim = arguments.get("dim")
        if dim == [] and not name.endswith(".dims"):  # only any and all take no dims to mean none
            dim = None
        kernel(build, out, as_rows(x, _axes(x, dim)), arguments)

    op = register(f"aten.{name}", features=features, lower=lower, cases=cases)


def _plain(kind: str, dtype: torch.dtype | None = None) -> Kernel:
    return lambda build, out, x, _: reduce(build, out, x, Fold(kind, dtype or out.dtype))


def _mean(build: Builder, out: View, x: View, arguments: dict[str, Any]) -> None:
    reduce(build, out, x, Fold("sum", out.dtype, finish=average(x)))


def _extreme(kind: str) -> Kernel:
    def kernel(build: Builder, out: Any, x: View, arguments: dict[str, Any]) -> None:
        values, indices = (None, out) if isinstance(out, View) else out
        reduce(build, values, x, Fold(kind, x.dtype), indices)

    return kernel


def _variance(finish: str) -> Kernel:
    def kernel(build: Builder, out: Any, x: View, arguments: dict[str, Any]) -> None:
        result, *means = [out] if isinstance(out, View) else out
        correction = 1 if arguments["correction"] is None else arguments["correction"]
        mean = spread(build, result, x, finish.format(average(x, correction)))
        for view in means:
            build.copy(view, mean.reshape(*view.shape))

    return kernel


def _cumulative(name: str, kind: str, *cases: Case) -> None:
    def lower(build: Builder, out: View, x: View, dim: int, dtype: torch.dtype | None) -> None:
        out, x = (as_rows(view, _axes(x, dim)) for view in (out, x))
        scan(build, out, x, Fold(kind, out.dtype))

    register(f"aten.{name}", features=ANY_TENSOR, lower=lower, cases=cases)


_X = tensor(2, 3, 5, 7)
_INTEGERS = tensor(3, 37, dtype=torch.int32, low=-9, high=9)
_FLAGS = tensor(5, 3, 2, dtype=torch.bool)

_reduction("sum", _plain("sum"), Case(_FLAGS))
_reduction("sum.dim_IntList", _plain("sum"), Case(_X, [1, 3], True), Case(tensor(1100, 33), [0]))
_reduction("prod", _plain("prod"), Case(tensor(3, 3, dtype=torch.int8, low=1, high=90)))
_reduction("prod.dim_int", _plain("prod"), Case(_X, 1))
_reduction("mean", _mean, Case(tensor(131, 129, low=0)))
_reduction("mean.dim", _mean, Case(_X, [-1, -2], True))
_reduction("amax", _plain("max"), Case(tensor(2, 3, 5, low=-9, high=-1), [0, 2]))
_reduction("amin", _plain("min"), Case(_INTEGERS, [1]))
_reduction("max", _plain("max"), Case(_INTEGERS))
_reduction("min", _plain("min"), Case(tensor(3, 5, low=1)))
_reduction("max.dim", _extreme("max"), Case(_X, 2))
_reduction("min.dim", _extreme("min"), Case(_INTEGERS, 1, True))
_reduction("argmax", _extreme("max"), Case(tensor(2, 17001), -1))
_reduction("argmin", _extreme("min"), Case(_X))
for _name, _kind in (("any", "max"), ("all", "min")):
    _reduction(_name, _plain(_kind, torch.bool), Case(_INTEGERS))
    _reduction(f"{_name}.dim", _plain(_kind, torch.bool), Case(_FLAGS, -1, True))
    _reduction(f"{_name}.dims", _plain(_kind, torch.bool), Case(_FLAGS, [1, 2]))
_reduction("var.correction", _variance("{}"), Case(_X, [0, 2]), features=_FLOATS)
_reduction("var_mean.correction", _variance("{}"), Case(_X, [3], correction=0), features=_FLOATS)
_reduction("std.correction", _variance("sqrt({})"), Case(_X), features=_FLOATS)
_cumulative("cumsum", "sum", Case(_INTEGERS, 0), Case(tensor(2, 17001, low=0, high=1), 1))
_cumulative("cumprod", "prod", Case(_X, -2))
