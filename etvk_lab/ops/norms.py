"""Layer, group and batch norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .cases import Case, tensor, weight
from .reduction_kernels import as_rows, average, count_partitions, spread
from .registry import FLOAT_ROWS, OpFeatures, register
from .row_kernels import each_row

_ANY_LAYOUT = OpFeatures(supports_highdim=True, supports_prepacking=True)


def _affine(build: Builder, out: View, scale: str, **operands: View | None) -> None:
    """out = (x - mean) * scale * weight + bias, where the last two are optional."""
    given = {name: view for name, view in operands.items() if view is not None}
    terms = {"weight": " * weight", "bias": " + bias"}
    affine = "".join(term for name, term in terms.items() if name in given)
    build.pointwise(
        out, f"result = (x - mean) * {scale}{affine};", given, Report(flops=4 * out.numel)
    )


def _normalize(
    build: Builder,
    out: View | Sequence[View | None],
    x: View,
    weight: View | None,
    bias: View | None,
    eps: float,
    arrange: Callable[[View], View],
) -> None:
    """By the statistics of each row of `arrange(x)`. `out` may include their means and scales."""
    result, *statistics = (out, None, None) if isinstance(out, View) else out
    assert result is not None
    weight, bias = (view and arrange(view.broadcast(*x.shape)) for view in (weight, bias))
    result, x = arrange(result), arrange(x)
    rows = x.shape[0]
    mean, scale = (view and view.reshape(rows) for view in statistics)
    if count_partitions(build, x) == 1:
        reads = {"x": x, "weight": weight, "bias": bias}
        writes = {"out": result, "mean": mean, "scale": scale}
        body = shader_file("normalize", EPSILON=float(eps))
        each_row(build, body, reads, writes, x.shape, Report(flops=7 * x.numel))
        return
    # Few, long rows: their statistics come from reductions, which spread a row over the GPU.
    scales = build.scratch("scale", (rows,), torch.float32, exact=True)
    means = spread(build, scales, x, f"inversesqrt({average(x)} + {glsl.literal(float(eps))})")
    columns = {"mean": means.reshape(rows, 1), "factor": scales.reshape(rows, 1)}
    _affine(build, result, "factor", x=x, weight=weight, bias=bias, **columns)
    for target, source in ((mean, means), (scale, scales)):
        if target is not None:
            build.copy(target, source)


def _by_channel(x: View, *views: View | None) -> list[View | None]:
    return [view and view.reshape(x.shape[1], *[1] * (x.rank - 2)) for view in views]


def _layer_norm(
    build: Builder,
    out: Any,
    x: View,
    shape: list[int],
    weight: View | None,
    bias: View | None,
    eps: float,
    *_: object,
) -> None:
    axes = range(x.rank - len(shape), x.rank)
    _normalize(build, out, x, weight, bias, eps, lambda view: as_rows(view, axes))


def _group_norm(
    build: Builder,
    out: Any,
    x: View,
    groups: int,
    weight: View | None,
    bias: View | None,
    eps: float,
    *_: object,
) -> None:
    batches, channels, *space = x.shape
    matrix = (batches * groups, sizes.product((sizes.divide(channels, groups), *space)))
    weight, bias = _by_channel(x, weight, bias)
    _normalize(build, out, x, weight, bias, eps, lambda view: view.reshape(*matrix))


def _native_group_norm(
    build: Builder, out: Any, x: View, weight: View | None, bias: View | None, *rest: Any
) -> None:
    *_, groups, eps = rest
    _group_norm(build, out, x, groups, weight, bias, eps)


def _check_batch_norm(given: dict[str, Any]) -> str | None:
    if len(given["input"].shape) < 2:  # PyTorch takes such an input only if it is empty
        return "its input has no dim of channels"
    updates = given.get("training") and given.get("running_mean") is not None
    return "in training mode it updates its running statistics" if updates else None


def _batch_norm(build: Builder, out: Any, given: dict[str, Any]) -> None:
    x = given["input"]
    names = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = _by_channel(x, *map(given.get, names))
    if mean is None:
        axes = [0, *range(2, x.rank)]
        _normalize(build, out, x, weight, bias, given["eps"], lambda view: as_rows(view, axes))
        return
    scale = f"inversesqrt(variance + {glsl.literal(float(given['eps']))})"
    result = out if isinstance(out, View) else out[0]  # the others are empty
    _affine(build, result, scale, x=x, mean=mean, variance=variance, weight=weight, bias=bias)


_X = tensor(2, 6, 5, 7)
_AFFINE = (weight(6), weight(6))
_RUNNING = (weight(6), weight(6, low=0.1))

register(
    "aten.native_layer_norm",
    features=FLOAT_ROWS,
    lower=_layer_norm,
    optional_outputs=(1, 2),
    cases=[
        Case(_X, [5, 7], weight(5, 7), weight(5, 7), 1e-5),
        Case(tensor(2, 17001), [17001], None, weight(17001), 1e-5),
    ],
)
register(
    "aten.layer_norm",
    features=FLOAT_ROWS,
    lower=_layer_norm,
    cases=[Case(tensor(3, 771, low=290, high=310), [771], weight(771))],
)
register(
    "aten.native_group_norm",
    features=_ANY_LAYOUT,
    lower=_native_group_norm,
    optional_outputs=(1, 2),
    cases=[Case(_X, *_AFFINE, 2, 6, 35, 3, 1e-5)],
)
register("aten.group_norm", features=_ANY_LAYOUT, lower=_group_norm, cases=[Case(_X, 2)])
BATCH_NORMS = [
    register(
        f"aten.{name}",
        features=replace(_ANY_LAYOUT, check=_check_batch_norm),
        parse=dict,
        lower=_batch_norm,
        optional_outputs=(1, 2),
        cases=[case],
    )
    for name, case in {
        "_native_batch_norm_legit_no_training": Case(_X, *_AFFINE, *_RUNNING, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": Case(_X, *_AFFINE, True, 0.1, 1e-5),
        "batch_norm": Case(tensor(5, 6), None, None, *_RUNNING, False, 0.1, 1e-3, False),
    }.items()
]
