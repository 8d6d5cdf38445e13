"""Reductions, products, convolutions and resampling at changing sizes, and the rules on them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import LAYOUTS, STORAGES, assert_close, layout_id, on_vulkan

import etvk_lab as lab

SOME_LAYOUTS = pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[5]], ids=layout_id)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_a_long_row_is_spread_over_workgroups_and_a_short_one_is_not(storage):
    g = lab.Graph()
    x = g.input("x", (2, lab.Dim("N", max=70_001)))
    g.output(g.op("sum", x, [1], name="total"), g.op("max", x, 1), g.op("cumsum", x, 1))
    g.output(g.op("std", x, [1]))
    with on_vulkan(g, storage=storage) as program:
        for length, dispatches in [(70_001, 2), (5, 1), (16_390, 2)]:
            data = random(2, length).round() + 1  # whole numbers: sums are exact, and peaks tie
            assert_close(program(data), (data.sum(1), *data.max(1), data.cumsum(1), data.std(1)))
            table = program.dispatches
            own = table[(table["node"] == "total") & table["kernel"].str.endswith("reduce")]
            assert len(own) == dispatches


def test_variance_keeps_its_digits_beside_a_large_mean():
    data = random(3, 50) + 3000
    g = lab.Graph()
    g.output(g.op("var", g.input("x", data.shape), [1]))
    with on_vulkan(g) as program:
        assert_close(program(data), data.double().var(1).float())


def test_reductions_of_rank_8():
    data = random(2, 3, 1, 2, 3, 2, 1, 5)
    g = lab.Graph()
    x = g.input("x", data.shape)
    g.output(g.op("mean", x, [0, 4, -1], True), g.op("argmin", x, 3))
    with on_vulkan(g, storage="texture", packing="channels") as program:
        assert_close(program(data), (data.mean((0, 4, -1), True), data.argmin(3)))


@pytest.mark.slow
@SOME_LAYOUTS
def test_windows_follow_the_batch_height_and_width_of_each_call(layout):
    dense, depthwise, bias = random(6, 4, 3, 3), random(4, 1, 3, 2), random(6)
    g = lab.Graph()
    x = g.input("x", (lab.Dim("B", max=2), 4, lab.Dim("H", max=14), lab.Dim("W", max=9)))
    g.output(
        g.op("conv2d", x, dense, bias, 2, [1, 0]),
        g.op("conv2d", x, depthwise, None, 1, 1, 1, 4),
        g.op("conv_transpose2d", x, depthwise, None, 2, 1, 1, 2),
        g.op("max_pool2d_with_indices", x, 2, 2, 1, 1, True),
        g.op("avg_pool2d", x, 3, 2, 1, True, False),
        g.op("adaptive_avg_pool2d", x, [3, 2]),
        g.op("upsample_nearest2d", x, [46, 82]),
        g.op("upsample_bilinear2d.vec", x, None, False, [1.5, 2.0]),
        g.op("group_norm", x, 2),
    )
    with on_vulkan(g, pad={"W": 4}, **layout) as program:
        for shape in [(2, 4, 14, 9), (1, 4, 5, 6), (2, 4, 2, 3)]:
            data = random(*shape)
            expected = (
                F.conv2d(data, dense, bias, 2, (1, 0)),
                F.conv2d(data, depthwise, None, 1, 1, 1, 4),
                F.conv_transpose2d(data, depthwise, None, 2, 1, 1, 2),
                *F.max_pool2d(data, 2, 2, 1, 1, ceil_mode=True, return_indices=True),
                F.avg_pool2d(data, 3, 2, 1, True, False),
                F.adaptive_avg_pool2d(data, (3, 2)),
                F.interpolate(data, (46, 82)),
                F.interpolate(data, scale_factor=(1.5, 2.0), mode="bilinear"),
                F.group_norm(data, 2),
            )
            assert_close(program(data), expected)
        with pytest.raises(lab.LabError, match="conv2d.*a window of 3 does not fit"):
            program(random(1, 4, 5, 2))


@pytest.mark.slow
def test_grid_sampling_in_every_mode():
    data, grid = random(1, 2, 4, 5), 1.5 * random(1, 6, 7, 2)
    g = lab.Graph()
    inputs = g.input("x", data.shape), g.input("grid", grid.shape)
    modes = [(m, p, corners) for m in range(3) for p in range(3) for corners in (False, True)]
    g.output([g.op("grid_sampler_2d", *inputs, *mode) for mode in modes])
    with on_vulkan(g) as program:
        assert_close(program(data, grid), [torch.grid_sampler_2d(data, grid, *m) for m in modes])


@pytest.mark.slow
def test_et_vk_ops_agree_with_executorch():
    from executorch.backends.vulkan import custom_ops_lib
    from executorch.backends.vulkan._passes.fuse_quantized_ops import pack_4bit_weight_tensor

    data, filters, scales = random(1, 2, 3, 6), random(4, 2, 1, 3), random(5)
    nibbles = (4 * random(5, 6)).clamp(-8, 7).to(torch.int8)
    convolution = (filters, None, [1], [1], [1], False, [0], 1, -0.5, None)
    g = lab.Graph()
    x = g.input("x", data.shape)
    g.output(g.op("grid_priors", x, 8, 0.5), g.op("conv_with_clamp", x, *convolution))
    g.output(g.op("linear_qcs4w", x, pack_4bit_weight_tensor(nibbles), scales))
    expected = (
        custom_ops_lib.grid_priors_op(data, 8, 0.5),
        custom_ops_lib.conv_with_clamp_op(data, *convolution),
        F.linear(data, nibbles * scales[:, None]),
    )
    with on_vulkan(g) as program:
        assert_close(program(data), expected)


def test_a_convolution_needs_no_more_scratch_than_its_padded_input():
    g = lab.Graph()
    g.output(g.op("conv2d", g.input("x", (1, 4, 10, 10)), random(4, 4, 5, 5), None, 1, 2))
    with on_vulkan(g) as program:
        assert program.tensors["logical_bytes"].max() == 4 * 14 * 14 * 4


def block(convolution, filters, *settings, shown=False):
    """relu(batch_norm(convolution(x)) + x), as a graph, with its input and PyTorch's results."""
    data, statistics = random(2, 4, 5, 6), [*random(3, 4), random(4).abs()]
    g = lab.Graph()
    x = g.input("x", data.shape)
    y = g.op(convolution, x, filters, random(4), *settings)
    normed = g.op("batch_norm", y, *statistics, False, 0.1, 1e-3, False)
    g.output(g.op("relu", g.op("add", normed, x)), [y] * shown)
    first = getattr(F, convolution)(data, filters, random(4), *settings)
    last = (F.batch_norm(first, *statistics[2:], *statistics[:2], eps=1e-3) + data).relu()
    return g, data, (last, first) if shown else last


@pytest.mark.parametrize(
    "arguments",
    [
        ("conv2d", random(4, 4, 1, 1)),
        ("conv2d", random(4, 1, 3, 3), 1, 1, 1, 4),
        pytest.param(("conv_transpose2d", random(4, 2, 1, 1), 1, 0, 0, 2), marks=pytest.mark.slow),
    ],
)
def test_batch_norm_residual_and_activation_fold_into_a_convolution(arguments):
    g, data, expected = block(*arguments)
    assert {"fold_batch_norm", "product_epilogue"} <= set(lab.rewrite(g).applied)
    with on_vulkan(g) as program:
        assert_close(program(data), expected)
        assert program.check(data).ok
        assert program.dispatches["node"].nunique() == 1


def test_a_convolution_that_is_also_an_output_is_not_folded():
    g, data, expected = block("conv2d", random(4, 4, 1, 1), shown=True)
    with on_vulkan(g) as program:
        assert_close(program(data), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("conv2d", random(2, 5, 3, 3)), "the weight takes 5 channels, and the input has 4"),
        (("conv2d", random(2, 4, 7, 1)), "a window of 7 does not fit in 5"),
        (("conv2d", random(2, 4, 1, 1), None, 0), "stride must be 1 or 2 integers of at least 1"),
        (("conv2d", random(2, 4, 1, 1), random(3)), r"the bias must be \[2\]"),
        (("max_pool2d", 2, 2, 2), "at most half of the kernel"),
        (("upsample_nearest2d.vec", None, None), "output_size or scale_factors"),
        (("grid_sampler_2d", random(1, 2, 2, 3)), "points of 2 numbers"),
        (("layer_norm", [5]), "layer_norm"),
        (("group_norm", 3), "group_norm"),
        (("sum", [4]), "out of range"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(arguments, message):
    g = lab.Graph()
    with pytest.raises(lab.LabError, match=message):
        g.op(arguments[0], g.input("x", (1, 4, 5, 6)), *arguments[1:])
