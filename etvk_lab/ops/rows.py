"""Ops in which a team of threads shares one row: RMS norm and softmax."""

from __future__ import annotations

from typing import Any

import torch

from .. import sizes
from ..kernels.builder import Builder, Views
from ..kernels.views import View
from ..sizes import Size
from .cases import Case, tensor, weight
from .registry import FLOAT_ROWS, Need, OpFeatures, Spec, lowers

TEAM_THREADS = 256


def power_of_two(size: Size, low: int, high: int) -> int:
    """The least power of two that `size` never passes, kept within [low, high]."""
    return min(max(1 << (max(sizes.largest(size), 1) - 1).bit_length(), low), high)


def _team_shape(build: Builder, rows: Size, length: Size, texture: bool) -> tuple[int, int, int]:
    """Threads to a row, teams whose threads alternate, and threads to a workgroup."""
    device = build.device
    weaves = texture and device.subgroups and device.subgroup_size >= 8 and sizes.largest(rows) >= 4
    weave = 4 if weaves else 1
    most = min(TEAM_THREADS * min(weave, 2), device.max_threads)
    # About two texels to a thread; if rows alone fill the device, a subgroup spares barriers.
    crowded = sizes.largest(rows) >= 4 * device.subgroup_size**2
    widest = device.subgroup_size if crowded else most
    lanes = power_of_two(sizes.divide_up(length, 8), 1, widest // weave)
    return lanes, weave, max(lanes * weave, min(128, most))


def each_row(
    build: Builder, shader: str, reads: Views, writes: Views, rows: Size, length: Size, **how: Any
) -> None:
    """Give each row a team of LANES threads."""
    texture = any(view.format.is_texture for view in writes.values() if view)
    lanes, weave, threads = _team_shape(build, rows, length, texture)
    how |= {"ROWS": rows, "LENGTH": length, "LANES": lanes, "WEAVE": weave}
    build.dispatch(
        shader, reads, writes, [sizes.divide_up(rows, threads // lanes)], [threads], **how
    )


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-5
) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed if weight is None else normed * weight).to(x.dtype)


def _rms_norm_shape(need: Need, x: Any, weight: Any, eps: float) -> Spec:
    need(len(x.shape) > 0 and isinstance(eps, float | int), "it takes (x, weight, eps)")
    if weight is not None:
        message = f"the weight must be [{x.shape[-1]}], not {sizes.show_shape(weight.shape)}"
        need(len(weight.shape) == 1 and sizes.equal(weight.shape[0], x.shape[-1]), message)
    return Spec(x.shape, x.dtype)


@lowers(
    "et_vk.rms_norm",
    rms_norm,
    features=FLOAT_ROWS,
    shape=_rms_norm_shape,
    cases=[
        Case(tensor(2, 5, 7), weight(7), 1e-5),
        Case(tensor(3, 2051, low=-400, high=400), weight(2051), 1e-6),
        Case(tensor(5, 64)),
    ],
)
def lower_rms_norm(build: Builder, out: View, x: View, weight: View | None, eps: float) -> None:
    rows = x.rows()
    reads = {"x": rows, "weight": weight}
    each_row(
        build,
        "rms_norm",
        reads,
        {"out": out.rows()},
        *rows.shape,
        EPSILON=float(eps),
        flops=4 * x.numel,
    )


@lowers(
    "aten.rms_norm",
    features=FLOAT_ROWS,
    cases=[Case(tensor(2, 5, 7), [5, 7], weight(5, 7)), Case(tensor(3, 8), [8], None, 1e-3)],
)
def _lower_aten_rms_norm(
    build: Builder, out: View, x: View, shape: list[int], weight: View | None, eps: float | None
) -> None:
    matrix = (sizes.product(x.shape[: -len(shape)]), sizes.product(shape))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    lower_rms_norm(
        build, out.reshape(*matrix), x.reshape(*matrix), weight and weight.reshape(matrix[1]), eps
    )


def softmax(build: Builder, out: View, x: View, variant: str = "softmax", **how: Any) -> None:
    """Along the last axis. The "safe_softmax" of a row that is all -inf is zero, not NaN."""
    rows = x.rows()
    each_row(
        build,
        "softmax",
        {"x": rows},
        {"out": out.rows()},
        *rows.shape,
        variant=variant,
        flops=5 * x.numel,
        **how,
    )


def _softmax_op(name: str, variant: str, *extra: Any) -> None:
    cases = [
        Case(tensor(2, 3, 5, 7, low=-200, high=200), -1, *extra),
        Case(tensor(2, 9, 5), 1, *extra),
        Case(tensor(2, 1031), 1, *extra),
    ]

    @lowers(name, features=OpFeatures(supports_highdim=True), cases=cases)
    def lower(build: Builder, out: View, x: View, dim: int, *ignored: Any) -> None:
        out, x = (view.move_last(dim) if view.rank else view for view in (out, x))
        softmax(build, out, x, variant)


_softmax_op("aten._softmax", "softmax", False)
_softmax_op("aten.softmax.int", "softmax")
_softmax_op("aten._safe_softmax", "safe_softmax")
_softmax_op("aten._log_softmax", "log_softmax", False)
_softmax_op("aten.log_softmax.int", "log_softmax")
