"""Upsampling by factors that give fractional sizes, against eager PyTorch."""

import math

import pytest
import torch
from support import assert_close, on_vulkan
from torch.nn.functional import interpolate

import etvk_lab as lab
from etvk_lab.base import sizes

pytestmark = pytest.mark.slow
FACTORS = (1.1, 2.1, 0.7, 1.5, 3.05)


@pytest.mark.parametrize(
    ("op", "mode", "space"),
    [
        ("upsample_nearest1d", "nearest", (9,)),
        ("upsample_nearest2d", "nearest", (7, 9)),
        ("upsample_nearest2d", "nearest", (9, 109)),  # 1.1 gives the largest small image
        ("upsample_nearest2d", "nearest", (9, 110)),
        ("upsample_nearest3d", "nearest", (3, 7, 9)),
        ("_upsample_nearest_exact1d", "nearest-exact", (9,)),
        ("_upsample_nearest_exact2d", "nearest-exact", (7, 9)),
        ("_upsample_nearest_exact3d", "nearest-exact", (3, 7, 9)),
        ("upsample_linear1d", "linear", (9,)),
        ("upsample_bilinear2d", "bilinear", (7, 9)),
        ("upsample_bilinear2d", "bilinear", (9, 130)),
        ("upsample_bicubic2d", "bicubic", (7, 9)),
        ("upsample_trilinear3d", "trilinear", (3, 7, 9)),
    ],
)
def test_fractional_factors(op, mode, space):
    x, g, expected = torch.randn(1, 2, *space), lab.Graph(), []
    value = g.input("x", x.shape)
    for factor in FACTORS:
        for corners in [[]] if "nearest" in mode else [[False], [True]]:
            g.output(g.op(f"{op}.vec", value, None, *corners, [factor] * len(space)))
            expected.append(interpolate(x, None, factor, mode, *corners))
    assert_close(on_vulkan(g)(x), expected)


@pytest.mark.parametrize("factor", [1.1, 2.1, 0.7])
def test_a_dynamic_height(factor):
    g = lab.Graph()
    value = g.input("x", (1, 2, lab.Dim("H", max=200, min=2), 9))
    g.output(g.op("relu", g.op("upsample_nearest2d.vec", value, None, [factor, factor])))
    program = on_vulkan(g)
    for height in (2, 9, 10, 89, 90, 170, 200):
        x = torch.randn(1, 2, height, 9)
        assert_close(program(x), interpolate(x, scale_factor=factor).relu())


def test_a_dynamic_height_in_an_op_without_a_kernel():
    g = lab.Graph()
    value = g.input("x", (1, 2, lab.Dim("H", max=200, min=2), 9))
    g.output(g.op("_upsample_bilinear2d_aa.vec", value, None, False, [0.7, 0.7]))
    with pytest.warns(lab.FallbackWarning):
        program = lab.compile(g)
    x = torch.randn(1, 2, 90, 9)
    assert_close(program(x), interpolate(x, None, 0.7, "bilinear", antialias=True))


@pytest.mark.parametrize("factor", [0.29, 0.7, 1.15, 4.35, 1 / 3, 1.0004, 1.9999, math.pi, 2.0])
def test_a_dynamic_length_is_rounded_as_pytorch_rounds_it(factor):
    g = lab.Graph()
    x = g.input("x", (1, 1, lab.Dim("S", max=5000)))
    length = g.op("upsample_nearest1d.vec", x, None, [factor]).shape[2]
    for n in range(1, 5001):
        assert sizes.evaluate(length, {"S": n}) == math.floor(n * factor), n
