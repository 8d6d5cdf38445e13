"""Tensors whose elements follow from a number, or from their own index."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch

from ..base import dtypes, sizes
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import each_element
from ..codegen.views import View
from .cases import Case, tensor
from .copies import amended
from .formulas import pointwise, typed
from .registry import ANY_TENSOR, Need, Spec, register

_X, _SHAPE = tensor(2, 3, 5), [2, 3, 5]
_ZERO, _ONE = typed("0.0", "0"), typed("1.0", "1")

pointwise("aten.full", "{1}", cases=[Case(_SHAPE, -2.5), Case([3], 2**40 + 1)])
pointwise("aten.full_like", "{1}", cases=[Case(_X, 7, dtype=torch.int8)])
pointwise("aten.fill.Scalar", "{1}", cases=[Case(_X, 2.5)])
pointwise("aten.fill.Tensor", "{1}", cases=[Case(_X, tensor())])
pointwise("aten.scalar_tensor", "{0}", cases=[Case(-2.5)])
pointwise("aten.zeros", _ZERO, cases=[Case(_SHAPE, dtype=torch.bool)])
pointwise("aten.zeros_like", _ZERO, cases=[Case(_X)])
pointwise("aten.ones", _ONE, cases=[Case(_SHAPE)])
pointwise("aten.ones_like", _ONE, cases=[Case(_X, dtype=torch.int64)])

# PyTorch leaves these undefined. Zeros make runs repeatable, and checks meaningful.
for _name, _case in {
    "aten.empty.memory_format": Case(_SHAPE),
    "aten.empty_like": Case(_X),
    "aten.empty_strided": Case([3, 5], [1, 3]),
    "aten.empty_permuted": Case([3, 5], [1, 0]),
}.items():
    pointwise(_name, _ZERO, amended(_name, torch.zeros_like), cases=[_case])


def _lower_new(build: Builder, out: View, fill_value: float) -> None:
    build.pointwise(out, f"result = {glsl.constant(fill_value, out.dtype)};", {}, Report())


# These take only a dtype from their tensor. It need not broadcast, so they join no chain.
for _name, _reference, _parse, _case in [
    ("aten.new_full", None, lambda fill_value, **_: fill_value, Case(_X, [7], 2.5)),
    ("aten.new_ones", None, lambda **_: 1, Case(_X, [], dtype=torch.bool)),
    ("aten.new_zeros", None, lambda **_: 0, Case(_X, [7, 2])),
    ("aten.new_empty", amended("aten.new_empty", torch.zeros_like), lambda **_: 0, Case(_X, [7])),
]:
    register(_name, _reference, features=ANY_TENSOR, parse=_parse, lower=_lower_new, cases=[_case])


def _by_index(build: Builder, out: View, value: str, x: View | None = None) -> None:
    """`value` is GLSL over `row`, `column` and `x`, with `out` seen as a batch of matrices."""
    shape = (sizes.product(out.shape[:-2]), *(1, *out.shape)[-2:])
    reads = {"x": None if x is None else x.reshape(*shape)}
    body = shader_file("by_index", value=glsl.cast(value, out.dtype))
    each_element(build, body, reads, out, shape=shape)


def _arange_shape(
    need: Need, start: Any, end: Any, step: Any, dtype: torch.dtype | None, *ignored: object
) -> Spec:
    ends = (start, end, step)
    if dtype is None:
        dtype = torch.float32 if any(isinstance(n, float) for n in ends) else torch.int64
    if not sizes.symbols_in(*ends):
        return Spec(tuple(torch.arange(*ends, dtype=dtype, device="meta").shape), dtype)
    start, end, step = (sympy.Rational(str(n)) if isinstance(n, float) else n for n in ends)
    if sizes.decided(step < 0):
        start, end, step = end, start, -step
    need(step > 0, f"the step {step} must lead from the start to the end")
    span, stride = (sympy.sympify(end - start) / step).as_numer_denom()
    need(span >= 0, f"the range from {ends[0]} to {ends[1]} runs against its step")
    return Spec(
        (sizes.maximum(sizes.divide_up(sizes.simplify(span), sizes.simplify(stride)), 0),), dtype
    )


def _arange(build: Builder, out: View, start: Any, step: Any) -> None:
    # Integers count exactly, and are rounded once if the result is a float.
    fits = all(
        not isinstance(n, float) and max(map(abs, sizes.bounds(n))) < 2**31 for n in (start, step)
    )
    whole = fits and max(map(abs, sizes.bounds(sizes.expand(start + step * out.numel)))) < 2**31
    dtype = torch.int32 if whole else out.dtype
    _by_index(build, out, f"{glsl.constant(start, dtype)} + {glsl.constant(step, dtype)} * column")


register(
    "aten.arange.start_step",
    features=ANY_TENSOR,
    lower=lambda build, out, start, end, step, *_: _arange(build, out, start, step),
    shape=_arange_shape,
    cases=[Case(9, -8, -3), Case(0.5, 3, 0.25)],
)
register(
    "aten.arange.start",
    features=ANY_TENSOR,
    lower=lambda build, out, start, *_: _arange(build, out, start, 1),
    shape=lambda need, start, end, *rest: _arange_shape(need, start, end, 1, *rest),
    cases=[Case(2**40, 2**40 + 5)],
)
register(
    "aten.arange",
    features=ANY_TENSOR,
    lower=lambda build, out, *_: _arange(build, out, 0, 1),
    shape=lambda need, end, *rest: _arange_shape(need, 0, end, 1, *rest),
    cases=[Case(7, dtype=torch.float32)],
)


# PyTorch truncates doubles for an integer result, and floats would miss some of those by one.
def _linspace(
    build: Builder, out: View, start: Any, end: Any, steps: Any, *ignored: object
) -> None:
    first, last, count = (glsl.constant(n, torch.float32) for n in (start, end, steps))
    step = f"precise_divide({last} - {first}, max({count} - 1.0, 1.0))"
    # Counting from the nearer end makes both ends exact.
    forwards, backwards = f"{first} + {step} * column", f"{last} - {step} * ({count} - 1 - column)"
    _by_index(build, out, f"2 * column + 1 < {count} || column == 0 ? {forwards} : {backwards}")


register(
    "aten.linspace",
    features=replace(ANY_TENSOR, output_dtypes=dtypes.FLOATS),
    lower=_linspace,
    cases=[Case(-1, 2.5, 7)],
)


def _eye(build: Builder, out: View, *ignored: object) -> None:
    _by_index(build, out, "row == column")


register("aten.eye", features=ANY_TENSOR, lower=_eye, cases=[Case(5)])
register("aten.eye.m", features=ANY_TENSOR, lower=_eye, cases=[Case(3, 5, dtype=torch.int32)])


def _lower_triangle(build: Builder, out: View, x: View, diagonal: Size) -> None:
    _by_index(build, out, f"column - row <= {glsl.literal(diagonal)} ? x : 0", x)


def _upper_triangle(build: Builder, out: View, x: View, diagonal: Size) -> None:
    _by_index(build, out, f"column - row >= {glsl.literal(diagonal)} ? x : 0", x)


register("aten.tril", features=ANY_TENSOR, lower=_lower_triangle, cases=[Case(_X, 1)])
register("aten.triu", features=ANY_TENSOR, lower=_upper_triangle, cases=[Case(_X, 1)])
