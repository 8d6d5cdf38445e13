"""Layer, group and batch norms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import packed_axis
from ..codegen.views import View
from .cases import Case, tensor, weight
from .epilogues import NO_EPILOGUE, Epilogue
from .reduction_kernels import as_rows
from .registry import FLOAT_ROWS, OpFeatures, register
from .row_kernels import each_row, power_of_two

_ANY_LAYOUT = OpFeatures(supports_highdim=True, supports_prepacking=True)
_FEW_ROWS, _PARTITION_LENGTH, _MAX_PARTITIONS = 256, 1024, 256
_LONG_ROW, _LONG_SCATTERED_ROW = 16384, 2048  # shorter ones do not repay a second dispatch


def _affine(epilogue: Epilogue, weight: View | None, bias: View | None) -> Epilogue:
    epilogue = epilogue.after("product0 += bias;", bias=bias)
    return epilogue.after("product0 *= weight;", weight=weight)


def _normalize(
    build: Builder,
    out: View | Sequence[View | None],
    x: View,
    epilogue: Epilogue,
    eps: float,
    arrange: Callable[[View], View],
) -> None:
    """By the statistics of each row of `arrange(x)`. `out` may include their means and scales."""
    result, *statistics = (out, None, None) if isinstance(out, View) else out
    views = {"out": result, **epilogue.operands}
    matrices = {name: arrange(view.broadcast(*x.shape)) for name, view in views.items() if view}
    reads = {name: view.reshape(1, *view.shape) for name, view in matrices.items()}
    x = arrange(x)
    rows, length = x.shape
    mean, scale = (view and view.reshape(rows) for view in statistics)
    scattered = x.format.packing != "width" if x.format.is_texture else not x.has_whole_rows
    long = _LONG_SCATTERED_ROW if scattered else _LONG_ROW
    partitions, partial = 1, None
    if build.when(length > long) and build.when(rows <= _FEW_ROWS):
        partitions = power_of_two(sizes.divide_up(length, _PARTITION_LENGTH), 2, _MAX_PARTITIONS)
    launch = functools.partial(
        each_row, build, shape=x.shape, partitions=partitions, by_turns=scattered
    )
    if partitions > 1:
        shape = (sizes.minimum(rows, _FEW_ROWS), partitions, 4)
        partial = build.scratch("moments", shape, torch.float32, exact=True)
        report = Report(flops=4 * x.numel, note=f"each row is cut into {partitions} partitions")
        body = shader_file("moments", PARTITIONS=partitions)
        launch(body, {"x": x}, {"partial": partial}, report=report)
    body = shader_file("normalize", EPSILON=float(eps), PARTITIONS=partitions, **epilogue.constants)
    writes = {"out": reads.pop("out"), "mean": mean, "scale": scale}
    launch(body, {"x": x, "partial": partial, **reads}, writes, report=Report(flops=7 * x.numel))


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
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    axes = range(x.rank - len(shape), x.rank)
    epilogue = _affine(epilogue, weight, bias)
    _normalize(build, out, x, epilogue, eps, lambda view: as_rows(view, axes))


def _group_norm(
    build: Builder,
    out: Any,
    x: View,
    groups: int,
    weight: View | None,
    bias: View | None,
    eps: float,
    *_: object,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    batches, channels, *space = x.shape
    shape = (batches * groups, sizes.divide(channels, groups), sizes.product(space))
    order = (0, 2, 1) if packed_axis(x) == 1 else (0, 1, 2)  # a row follows the order in memory

    def arrange(view: View) -> View:
        return as_rows(view.reshape(*shape).permute(*order), (1, 2))

    _normalize(build, out, x, _affine(epilogue, *_by_channel(x, weight, bias)), eps, arrange)


def _native_group_norm(
    build: Builder,
    out: Any,
    x: View,
    weight: View | None,
    bias: View | None,
    *rest: Any,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    *_, groups, eps = rest
    _group_norm(build, out, x, groups, weight, bias, eps, epilogue=epilogue)


def _check_batch_norm(given: dict[str, Any]) -> str | None:
    if len(given["input"].shape) < 2:  # PyTorch takes such an input only if it is empty
        return "its input has no dim of channels"
    updates = given.get("training") and given.get("running_mean") is not None
    return "in training mode it updates its running statistics" if updates else None


def _batch_norm(
    build: Builder, out: Any, given: dict[str, Any], epilogue: Epilogue = NO_EPILOGUE
) -> None:
    x = given["input"]
    names = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = _by_channel(x, *map(given.get, names))
    epilogue = _affine(epilogue, weight, bias)
    if mean is None or variance is None:
        axes = [0, *range(2, x.rank)]
        _normalize(build, out, x, epilogue, given["eps"], lambda view: as_rows(view, axes))
        return
    scale = f"inversesqrt(variance + {glsl.literal(float(given['eps']))})"
    result = out if isinstance(out, View) else out[0]  # the others are empty
    statement = f"float product0 = (x - mean) * {scale};\n{epilogue.statement}"
    operands = {"x": x, "mean": mean, "variance": variance, **epilogue.operands}
    build.pointwise(result, statement, operands, Report(flops=4 * x.numel))


_X = tensor(2, 6, 5, 7)
_AFFINE = (weight(6), weight(6))
_RUNNING = (weight(6), weight(6, low=0.1))

NATIVE_LAYER_NORM = register(
    "aten.native_layer_norm",
    features=FLOAT_ROWS,
    lower=_layer_norm,
    takes_epilogue=True,
    optional_outputs=(1, 2),
    cases=[
        Case(_X, [5, 7], weight(5, 7), weight(5, 7), 1e-5),
        Case(tensor(2, 17001), [17001], None, weight(17001), 1e-5),
    ],
)
LAYER_NORM = register(
    "aten.layer_norm",
    features=FLOAT_ROWS,
    lower=_layer_norm,
    takes_epilogue=True,
    cases=[Case(tensor(3, 771, low=290, high=310), [771], weight(771))],
)
register(
    "aten.native_group_norm",
    features=_ANY_LAYOUT,
    lower=_native_group_norm,
    takes_epilogue=True,
    optional_outputs=(1, 2),
    cases=[Case(_X, *_AFFINE, 2, 6, 35, 3, 1e-5)],
)
register(
    "aten.group_norm",
    features=_ANY_LAYOUT,
    lower=_group_norm,
    takes_epilogue=True,
    cases=[Case(_X, 2)],
)
BATCH_NORMS = [
    register(
        f"aten.{name}",
        features=replace(_ANY_LAYOUT, check=_check_batch_norm),
        parse=dict,
        lower=_batch_norm,
        takes_epilogue=True,
        optional_outputs=(1, 2),
        cases=[case],
    )
    for name, case in {
        "_native_batch_norm_legit_no_training": Case(_X, *_AFFINE, *_RUNNING, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": Case(_X, *_AFFINE, True, 0.1, 1e-5),
        "batch_norm": Case(tensor(5, 6), None, None, *_RUNNING, False, 0.1, 1e-3, False),
    }.items()
]
