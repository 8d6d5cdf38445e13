"""Upsampling, grid sampling and a detector's grid of priors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ..base import sizes
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .registry import Need, OpFeatures, Spec, lowers, register


def _scaled(length: Size, factor: float) -> Size:
    if isinstance(length, int):
        return math.floor(length * factor)
    fraction = Fraction(factor).limit_denominator(1000)
    return sizes.divide(length * fraction.numerator, fraction.denominator)


def _step(length: Size, wanted: Size, factor: float | None, align_corners: bool) -> float | str:
    """The distance in the input between neighbours of the output, rounded as PyTorch rounds it."""
    if align_corners:
        length, wanted = length - 1, wanted - 1
    elif factor:
        return 1 / factor
    if isinstance(length, int) and isinstance(wanted, int):
        return float(np.float32(length) / np.float32(wanted)) if wanted else 0.0
    return f"ratio({glsl.literal(length)}, {glsl.literal(wanted)})"


def _upsample(name: str, rank: int, taps: int, *cases: Case) -> None:
    def read(arguments: Sequence[Any]) -> tuple[Any, Any, bool]:
        """The output's size, the scale factors, and whether corners are aligned."""
        given = dict(zip(op.signature.parameters, arguments, strict=True))
        factors = given.get("scale_factors", arguments[-rank:])
        return given["output_size"], factors, given.get("align_corners", False)

    def shape(need: Need, x: Any, *rest: Any) -> Spec:
        space, factors, _ = read((x, *rest))
        need(len(x.shape) == rank + 2, f"the input must have {rank + 2} dims")
        if name.endswith(".vec"):
            need((space is None) != (factors is None), "give output_size or scale_factors")
        need(len(space or factors) == rank, f"it takes {rank} sizes or scale factors")
        space = space or list(map(_scaled, x.shape[2:], factors))
        for length in (*x.shape[2:], *space):
            need(length > 0, "the input and the output must not be empty")
        return Spec((*x.shape[:2], *space), x.dtype)

    def lower(build: Builder, out: View, x: View, *rest: Any) -> None:
        _, factors, align_corners = read((x, *rest))
        axes = zip(x.shape[2:], out.shape[2:], factors or [None] * rank, strict=True)
        centred = "exact" in name or (taps > 1 and not align_corners)
        build.map(
            "upsample",
            out,
            {"x": x},
            TAPS=taps,
            steps=tuple(_step(*axis, align_corners) for axis in axes),
            shift=0.5 * centred,
            space=out.shape[2:],
            flops=2 * taps**rank * out.numel,
        )

    features = OpFeatures(supports_highdim=True)
    op = register(f"aten.{name}", features=features, shape=shape, lower=lower, cases=cases)


_X = tensor(2, 3, 5, 7)
_LINE, _VOLUME = tensor(2, 3, 7), tensor(1, 2, 3, 4, 5)

_upsample("upsample_nearest1d.vec", 1, 1, Case(_LINE, [23], None))
_upsample("upsample_nearest2d.vec", 2, 1, Case(_X, None, [2.0, 1.5]))
_upsample("upsample_nearest2d", 2, 1, Case(_X, [3, 21]))
_upsample("upsample_nearest3d.vec", 3, 1, Case(_VOLUME, None, [2.0, 2.0, 0.5]))
_upsample("_upsample_nearest_exact2d.vec", 2, 1, Case(_X, [8, 3], None))
_upsample("upsample_linear1d.vec", 1, 2, Case(_LINE, [4], False, None))
_upsample("upsample_bilinear2d.vec", 2, 2, Case(_X, None, False, [2.0, 1.7]))
_upsample("upsample_bilinear2d", 2, 2, Case(_X, [1, 12], True))
_upsample("upsample_trilinear3d.vec", 3, 2, Case(_VOLUME, [4, 4, 7], True, None))
_upsample("upsample_bicubic2d.vec", 2, 4, Case(_X, [11, 6], False, None))

_TAPS = (2, 1, 4)  # by PyTorch's numbers for bilinear, nearest and bicubic
_PADDINGS = ("zeros", "border", "reflection")
_GRID = tensor(2, 4, 3, 2, low=-2.5, high=2.5)


def _grid_sample_shape(need: Need, x: Any, grid: Any, mode: int, padding: int, _: bool) -> Spec:
    need(len(x.shape) == len(grid.shape) == 4, "it takes x [N, C, H, W] and a grid [N, I, J, 2]")
    need(grid.shape[3] == 2 and 0 not in x.shape[2:], "it takes points of 2 numbers, in an image")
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


@lowers(
    "aten.grid_sampler_2d",
    grid_sampler_2d,
    shape=_grid_sample_shape,
    cases=[Case(_X, _GRID, 0, 0, False), Case(_X, _GRID, 1, 1, True), Case(_X, _GRID, 2, 2, False)],
)
def _lower_grid_sample(
    build: Builder, out: View, x: View, grid: View, mode: int, padding: int, align_corners: bool
) -> None:
    build.map(
        "grid_sample",
        out,
        {"x": x, "grid": grid},
        TAPS=_TAPS[mode],
        padding=_PADDINGS[padding],
        align_corners=align_corners,
        flops=2 * _TAPS[mode] ** 2 * out.numel,
    )


def grid_priors(x: torch.Tensor, stride: int, offset: float) -> torch.Tensor:
    down, across = ((torch.arange(length) + float(offset)) * stride for length in x.shape[-2:])
    return torch.cartesian_prod(down, across).flip(1)


def _grid_priors_shape(need: Need, x: Any, stride: int, offset: float) -> Spec:
    need(len(x.shape) >= 2, "the input must end in [H, W]")
    return Spec((sizes.product(x.shape[-2:]), 2), torch.float32)


@lowers("et_vk.grid_priors", grid_priors, shape=_grid_priors_shape, cases=[Case(_X, 8, 0.5)])
def _lower_grid_priors(build: Builder, out: View, x: View, stride: int, offset: float) -> None:
    step = glsl.constant(stride, out.dtype)
    build.map("grid_priors", out, {}, (*x.shape[-2:], 2), STRIDE=step, OFFSET=float(offset))
