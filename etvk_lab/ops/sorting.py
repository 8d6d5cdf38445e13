"""sort, argsort and topk: one stable merge sort, which for topk keeps only each run's front."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..base import sizes
from ..base.sizes import Size
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.thread_order import ELEMENTWISE_THREADS
from ..codegen.views import View
from .cases import Case, tensor
from .registry import ANY_TENSOR, Need, Op, Spec, register, torch_op
from .shapes import axis_of, with_length

# How many runs a pass merges. A thread searches each of them, and the first pass's are single
# elements, so it can take more: a router's 64 experts need only one dispatch.
_FIRST_WAYS, _WAYS = 64, 8


class _Sort(NamedTuple):
    """The arguments of any of these ops. The order is always sorted and stable."""

    gives_values: bool
    self: Any
    dim: int
    descending: bool = False
    stable: bool | None = True
    k: Size | None = None
    largest: bool = False
    sorted: bool = True

    @property
    def downwards(self) -> bool:
        return bool(self.descending or self.largest)


def _shape(need: Need, call: _Sort) -> Spec | list[Spec]:
    x, axis = call.self, axis_of(call.self, call.dim, 1)
    shape = x.shape
    if call.k is not None:
        length = x.shape[axis] if x.shape else 1
        need(call.k <= length, f"k must not pass the dim's length, {length}")
        need(call.k >= 0, "k must not be negative")
        shape = with_length(x, axis, call.k).shape if x.shape else ()
    indices = Spec(shape, torch.int64)
    return [Spec(shape, x.dtype), indices] if call.gives_values else indices


def _lower(build: Builder, out: View | tuple[View | None, View | None], call: _Sort) -> None:
    def as_rows(view: Any) -> Any:
        return view and (view.move_last(call.dim) if view.rank else view).rows()

    x, places = as_rows(call.self), None
    values, indices = map(as_rows, (None, out) if isinstance(out, View) else out)
    rows, length = x.shape
    wanted = (values or indices or x).shape[1]
    if not sizes.largest(wanted):
        return
    threads = min(ELEMENTWISE_THREADS, build.device.max_threads)

    def merge(writes: dict[str, View | None], keep: Size) -> None:
        runs = sizes.divide_up(length, span)
        body = shader_file(
            "sort",
            ROWS=rows,
            LENGTH=length,
            RUNS=runs,
            SPAN=span,
            PITCH=pitch,
            FIRST_STEP=1 << pitch.bit_length() - 1,
            WAYS=ways,
            KEEP=keep,
            DESCENDING=call.downwards,
        )
        build.dispatch(
            body,
            {"x": x, "places": places},
            writes,
            [sizes.divide_up(rows * runs * pitch, threads)],
            [threads],
        )

    span, pitch, ways = 1, 1, _FIRST_WAYS
    while build.when(length > span * ways):
        keep = min(span * ways, sizes.largest(wanted))
        shape = (rows, sizes.divide_up(length, span * ways) * keep)
        exact = x.format.stored == torch.float32
        runs = build.scratch(f"runs_of_{span * ways}", shape, x.dtype, exact=exact)
        origins = indices and build.scratch(f"places_of_{span * ways}", shape, torch.int32)
        merge({"out": runs, "indices": origins}, keep)
        x, places, span, pitch, ways = runs, origins, span * ways, keep, _WAYS
    merge({"out": values, "indices": indices}, wanted)


def _reference(name: str, parse: Callable[..., _Sort]) -> Callable[..., Any]:
    """PyTorch's op may leave ties in any order. Here the lowest index always comes first."""
    overload = torch_op(name)
    signature = Op(name, overload).signature

    def reference(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        call = parse(**arguments.arguments)
        values, indices = call.self.sort(stable=True, dim=call.dim, descending=call.downwards)
        if call.k is not None and values.dim():
            values, indices = (part.narrow(call.dim, 0, call.k) for part in (values, indices))
        return (values, indices) if call.gives_values else indices

    reference._schema = overload._schema  # type: ignore[attr-defined]
    return reference


_TIES = tensor(3, 70, dtype=torch.int32, low=-9, high=9)
_OPS: list[tuple[str, list[Case]]] = [
    ("topk", [Case(tensor(2, 3, 601), 5), Case(tensor(7, 5), 3, 0, False)]),
    ("sort", [Case(tensor(2, 67, 3), 1, True)]),
    ("sort.stable", [Case(_TIES, stable=True)]),
    ("argsort", [Case(tensor(2, 3, 5))]),
    ("argsort.stable", [Case(_TIES, stable=True, descending=True)]),
]
for _name, _cases in _OPS:
    _gives_values = not _name.startswith("argsort")
    _parse = partial(_Sort, _gives_values)
    register(
        f"aten.{_name}",
        _reference(f"aten.{_name}", _parse),
        features=ANY_TENSOR,
        parse=_parse,
        shape=_shape,
        lower=_lower,
        optional_outputs=(0, 1) if _gives_values else (),
        cases=_cases,
    )
