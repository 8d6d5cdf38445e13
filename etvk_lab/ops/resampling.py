"""Upsampling, grid sampling and a detector's grid of priors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import each_element
from ..codegen.views import View
from .cases import Case, tensor
from .registry import Need, Operand, OpFeatures, Spec, register


def _scaled(length: Size, factor: float) -> Size:
    """floor(length * factor), where the product is a double, as in PyTorch."""
    if isinstance(length, int):
        return math.floor(length * factor)
    most = max(sizes.largest(length), 1)
    fraction = Fraction(factor).limit_denominator(most)
    top, bottom = fraction.as_integer_ratio()
    scaled = sizes.divide(length * top, bottom)
    if factor >= fraction:
        return scaled
    # The double may fall just short of a whole number, as 90 * 0.7 does. Such lengths come in
    # runs of multiples of `bottom`, at most one between two powers of two.
    counts = np.arange(1, most // bottom + 1)
    short = counts * bottom * factor < counts * top
    runs = np.flatnonzero(np.diff(short, prepend=False, append=False)).reshape(-1, 2).tolist()
    for start, end in runs:
        first, last = (start + 1) * bottom, end * bottom
        outside = sizes.maximum(first - length, 0) + sizes.maximum(length - last, 0)
        scaled += sizes.minimum(outside + sizes.remainder(length, bottom), 1) - 1
    return scaled


def _step(length: Size, wanted: Size, factor: float | None, align_corners: bool) -> float | str:
    """The distance in the input between neighbours of the output, rounded as PyTorch rounds it."""
    if align_corners:
        length, wanted = length - 1, wanted - 1
    elif factor:
        return 1 / factor
    if isinstance(length, int) and isinstance(wanted, int):
        return float(np.float32(length) / np.float32(wanted)) if wanted else 0.0
    return f"ratio({glsl.literal(length)}, {glsl.literal(wanted)})"


class _Upsample(NamedTuple):
    """The arguments of any form of upsampling."""

    rank: int
    taps: int
    """Input elements along each axis that make one output: 1 is nearest, 2 linear and 4 cubic."""
    exact: bool
    x: Any
    size: Sequence[Size] | None
    factors: Sequence[Any] | None
    align_corners: bool


def _parse(rank: int, taps: int, exact: bool, **given: Any) -> _Upsample:
    """The `.vec` overloads take a size or factors. The others take a size, and a scale per axis."""
    size, corners = given["output_size"], given.get("align_corners", False)
    if "scale_factors" not in given:
        scales = [given["scales_h"], given["scales_w"]]
        return _Upsample(rank, taps, exact, given["self"], size, scales, corners)
    if (size is None) == (given["scale_factors"] is None):
        raise LabError("give output_size or scale_factors")
    return _Upsample(rank, taps, exact, given["input"], size, given["scale_factors"], corners)


def _upsample_shape(need: Need, call: _Upsample) -> Spec:
    x, rank, factors = call.x, call.rank, call.factors or ()
    need(len(x.shape) == rank + 2, f"the input must have {rank + 2} dims")
    need(len(call.size or factors) == rank, f"it takes {rank} sizes or scale factors")
    need(
        call.size is not None or all(0 < f < math.inf for f in factors), "factors must be positive"
    )
    space = call.size or list(map(_scaled, x.shape[2:], factors))
    for length in (*x.shape[2:], *space):
        need(length > 0, "the input and the output must not be empty")
    return Spec((*x.shape[:2], *space), x.dtype)


def _lower_upsample(build: Builder, out: View, call: _Upsample) -> None:
    axes = zip(call.x.shape[2:], out.shape[2:], call.factors or [None] * call.rank, strict=True)
    centred = call.exact or (call.taps > 1 and not call.align_corners)
    body = shader_file(
        "upsample",
        TAPS=call.taps,
        steps=tuple(_step(*axis, call.align_corners) for axis in axes),
        is_nearest_2d=call.rank == 2 and call.taps == 1 and not call.exact,
        shift=0.5 if centred else 0.0,
        space=out.shape[2:],
    )
    each_element(
        build, body, {"x": call.x}, out, Report(flops=2 * call.taps**call.rank * out.numel)
    )


_X = tensor(2, 3, 5, 7)
_LINE, _VOLUME = tensor(2, 3, 7), tensor(1, 2, 3, 4, 5)

for _name, _rank, _taps, _case in [
    ("upsample_nearest1d.vec", 1, 1, Case(_LINE, [23], None)),
    ("upsample_nearest2d.vec", 2, 1, Case(_X, None, [2.0, 1.5])),
    ("upsample_nearest2d", 2, 1, Case(_X, [3, 21])),
    ("upsample_nearest3d.vec", 3, 1, Case(_VOLUME, None, [2.0, 2.0, 0.5])),
    ("_upsample_nearest_exact1d.vec", 1, 1, Case(_LINE, None, [1.7])),
    ("_upsample_nearest_exact2d.vec", 2, 1, Case(_X, [8, 3], None)),
    ("_upsample_nearest_exact3d.vec", 3, 1, Case(_VOLUME, [4, 3, 7], None)),
    ("upsample_linear1d.vec", 1, 2, Case(_LINE, [4], False, None)),
    ("upsample_bilinear2d.vec", 2, 2, Case(_X, None, False, [2.0, 1.7])),
    ("upsample_bilinear2d", 2, 2, Case(_X, [1, 12], True)),
    ("upsample_trilinear3d.vec", 3, 2, Case(_VOLUME, [4, 4, 7], True, None)),
    ("upsample_bicubic2d.vec", 2, 4, Case(_X, [11, 6], False, None)),
]:
    register(
        f"aten.{_name}",
        features=OpFeatures(supports_highdim=True),
        parse=partial(_parse, _rank, _taps, "exact" in _name),
        shape=_upsample_shape,
        lower=_lower_upsample,
        cases=[_case],
    )

_TAPS = (2, 1, 4)  # by PyTorch's numbers for bilinear, nearest and bicubic
_PADDINGS = ("zeros", "border", "reflection")
_GRID = tensor(2, 4, 3, 2, low=-2.5, high=2.5)


def _grid_sample_shape(
    need: Need, x: Operand, grid: Operand, mode: int, padding: int, _: bool
) -> Spec:
    need(len(x.shape) == len(grid.shape) == 4, "it takes x [N, C, H, W] and a grid [N, I, J, 2]")
    need(grid.shape[3] == 2, "it takes points of 2 numbers")
    need(sizes.product(x.shape[2:]) > 0, "the image must not be empty")
    need(sizes.equal(x.shape[0], grid.shape[0]), "the input and the grid must share their batch")
    need({mode, padding} <= {0, 1, 2}, "the interpolation and padding modes are 0, 1 or 2")
    return Spec((*x.shape[:2], *grid.shape[1:3]), x.dtype)


def grid_sampler_2d(
    input: torch.Tensor,
    grid: torch.Tensor,
    interpolation_mode: int = 0,
    padding_mode: int = 0,
    align_corners: bool = False,
) -> torch.Tensor:
    """PyTorch's own kernel would compute the points in halves."""
    modes = (interpolation_mode, padding_mode, align_corners)
    wide = torch.promote_types(input.dtype, torch.float32)
    return torch.grid_sampler_2d(input.to(wide), grid.to(wide), *modes).to(input.dtype)


def _lower_grid_sample(
    build: Builder, out: View, x: View, grid: View, mode: int, padding: int, align_corners: bool
) -> None:
    body = shader_file(
        "grid_sample", TAPS=_TAPS[mode], padding=_PADDINGS[padding], align_corners=align_corners
    )
    each_element(
        build, body, {"x": x, "grid": grid}, out, Report(flops=2 * _TAPS[mode] ** 2 * out.numel)
    )


register(
    "aten.grid_sampler_2d",
    grid_sampler_2d,
    shape=_grid_sample_shape,
    lower=_lower_grid_sample,
    cases=[Case(_X, _GRID, 0, 0, False), Case(_X, _GRID, 1, 1, True), Case(_X, _GRID, 2, 2, False)],
)


def grid_priors(x: torch.Tensor, stride: int, offset: float) -> torch.Tensor:
    down, across = ((torch.arange(length) + float(offset)) * stride for length in x.shape[-2:])
    return torch.cartesian_prod(down, across).flip(1)


def _grid_priors_shape(need: Need, x: Operand, stride: int, offset: float) -> Spec:
    need(len(x.shape) >= 2, "the input must end in [H, W]")
    return Spec((sizes.product(x.shape[-2:]), 2), torch.float32)


def _lower_grid_priors(build: Builder, out: View, x: View, stride: int, offset: float) -> None:
    step = glsl.constant(stride, out.dtype)
    body = shader_file("grid_priors", STRIDE=step, OFFSET=float(offset))
    each_element(build, body, {}, out, shape=(*x.shape[-2:], 2))


register(
    "et_vk.grid_priors",
    grid_priors,
    shape=_grid_priors_shape,
    lower=_lower_grid_priors,
    cases=[Case(_X, 8, 0.5)],
)
