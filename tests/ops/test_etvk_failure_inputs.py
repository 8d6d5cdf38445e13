"""Inputs of the kinds that have broken ET-VK, in every layout.

Each graph below gathers one kind: the reported input with its known answer, and others like it,
whose answers are PyTorch's.
"""

import functools
import math

import pytest
import torch
from support import LAYOUTS, as_list, assert_close, layout_id, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.gpu.device import open_device

NAN, INF = math.nan, math.inf
EVERY_LAYOUT = pytest.mark.parametrize(
    "layout",
    [pytest.param(layout, marks=[pytest.mark.slow] * (layout != LAYOUTS[3])) for layout in LAYOUTS],
    ids=layout_id,
)


class Sheet(lab.Graph):
    """A graph that keeps its inputs' data, and the known answers of some outputs."""

    def __init__(self):
        super().__init__()
        self.data, self.answers, self.compile_options = [], {}, {}

    def given(self, data, dtype=None):
        self.data.append(torch.as_tensor(data, dtype=dtype))
        return self.input(self.unique_name("x"), self.data[-1].shape, self.data[-1].dtype)

    def expect(self, value, answer):
        self.output(value)
        self.answers[value] = torch.as_tensor(answer, dtype=value.dtype).expand(value.shape)


def padding_lanes_leak(g):
    for axis in range(3):
        shape = [3 if other == axis else 1 for other in range(3)]
        ratio = g.op("div", g.given(torch.ones(shape)), g.given(torch.ones(shape)))
        g.expect(g.op("sum", ratio, [axis]), 3)
    ratio = g.op("div", g.given(torch.ones(1, 3)), g.given(torch.ones(1, 3)))
    g.expect(g.op("sum", ratio, -1), 3)
    inverse = g.op("reciprocal", g.given(torch.arange(1.0, 31).reshape(2, 3, 5)))
    g.output(g.op("prod", inverse, 1), g.op("var", inverse, [0, 2]), g.op("amin", inverse, [2]))
    g.output(g.op("all", inverse), g.op("layer_norm", inverse, [3, 5]))
    g.output(g.op("matmul", inverse, g.op("permute", inverse, [0, 2, 1])))


def idle_threads_join_a_maximum(g):
    low = g.given(torch.full((1, 5), -200.0))
    g.expect(g.op("softmax", low, -1), 0.2)
    g.expect(g.op("log_softmax", low, -1), -math.log(5))
    g.expect(g.op("amax", low, [1]), -200)
    g.expect(g.op("argmax", g.given([[-INF] * 5]), 1), 0)
    g.expect(g.op("max_pool2d", g.given(torch.full((1, 1, 3, 3), -200.0)), 3, 2, 1), -200)
    g.expect(g.op("amax", g.given([-(2**63), -(2**63) + 1])), -(2**63) + 1)


def lanes_collapse_in_a_comparison(g):
    g.expect(g.op("gt", g.given([1, 2, 3]), g.given([0, 5, 0])), [True, False, True])
    a, b = g.given([1.0, 2.0, 3.0, NAN, -0.0]), g.given([0.0, 5.0, 0.0, NAN, 0.0])
    g.expect(g.op("gt", a, b), [True, False, True, False, False])
    g.output(g.op("eq", a, b), g.op("ne", a, b), g.op("where", g.op("le", a, b), a, b))


def broadcast_judged_on_padded_sizes(g):
    rows = g.given([[1.0, 2, 3], [4, 5, 6]])
    g.expect(g.op("add", rows, g.given([[10.0], [20]])), [[11, 12, 13], [24, 25, 26]])
    cube = g.given(torch.arange(18.0).reshape(3, 2, 3))
    for shape in [(3, 1, 1), (1, 2, 1), ()]:
        g.output(g.op("sub", g.given(torch.arange(math.prod(shape)).reshape(shape) + 0.5), cube))


def several_reduced_axes(g):
    x = g.given(torch.arange(30.0).reshape(1, 5, 2, 3))
    g.expect(g.op("mean", x, [1, 3]), [[13, 16]])
    g.output(g.op("sum", x, [2, 1], True), g.op("amax", x, [-1, -2]))


def exp_overflows(g):
    q, v = g.given(torch.full((1, 1, 2, 4), 8.0)), g.given(torch.arange(8.0).reshape(1, 1, 2, 4))
    attended = g.op("scaled_dot_product_attention", q, q, v, is_causal=True)
    g.expect(attended, [[0, 1, 2, 3], [2, 3, 4, 5]])
    large = g.given([-1e4, -100.0, 100.0, 1e4])
    g.output([g.op(name, large) for name in ("tanh", "sigmoid", "silu", "softplus")])
    g.output(g.op("log_softmax", large, 0))


def fp16_intermediate_overflows(g):
    x = g.given(torch.full((1, 8), 300.0), torch.float16)
    g.expect(g.op("rms_norm", x, g.given(torch.ones(8), torch.float16), 1e-5), 1)
    swings = g.given([[300.0, -300] * 4], torch.float16)
    g.expect(g.op("layer_norm", swings, [8]), [1, -1] * 4)
    g.expect(g.op("linear", x, swings), 0)
    large = g.given(torch.full((1, 3, 3), 60000.0), torch.float16)
    g.expect(g.op("mean", large), 60000)
    g.expect(g.op("avg_pool2d", large, 2), 60000)


def constant_narrowed_to_infinity(g):
    g.compile_options = {"precision": "fp16"}
    zeros = g.given(torch.zeros(1, 2))
    mask = g.op("mul", g.given([0.0, 1.0]), -1e5)
    g.expect(g.op("softmax", g.op("add", zeros, mask), -1), [1, 0])
    mask = g.op("mul", g.given([0.0, 1.0]), torch.tensor(-1e5))
    g.expect(g.op("softmax", g.op("add", zeros, mask), -1), [1, 0])
    g.expect(g.op("mul", g.given([2.0**-10]), torch.tensor([2.0**20])), 1024)


def approximation_misused(g):
    x = g.given([-20, -2.7, 20])
    g.expect(g.op("gelu", x), [0, -0.0093608, 20])
    g.expect(g.op("gelu", x, approximate="tanh"), [0, -0.0088876, 20])
    g.output(g.op("pow", x, 3), g.op("round", g.given([0.5, 1.5, -2.5])))


def mixed_dtypes(g):
    steps = g.given(torch.arange(3))
    g.expect(g.op("add", steps, g.given([0.5, 0.5, 0.5])), [0.5, 1.5, 2.5])
    g.expect(g.op("add", g.op("arange", 3), g.given([0.5, 0.5, 0.5])), [0.5, 1.5, 2.5])
    flags, bytes_ = g.given([True, False, True]), g.given([200, 100, 250], torch.uint8)
    g.output(g.op("div", steps, 2), g.op("mul", flags, 2.5), g.op("cat", [bytes_, flags]))
    g.output(
        g.op("sum", bytes_), g.op("cumsum", flags, 0), g.op("mean", steps, dtype=torch.float32)
    )


def accepted_but_no_shader(g):
    x = g.given([0, 1, 256, -1], torch.int32)
    g.expect(g.op("_to_copy", x, dtype=torch.bool), [False, True, True, True])
    g.output(g.op("_to_copy", x, dtype=torch.int8), g.op("any", g.given([0, 2**32])))
    g.output(g.op("_to_copy", g.given([0.0, 0.25, NAN]), dtype=torch.bool))


def int64_narrowed(g):
    g.expect(g.op("add", g.given([2**31 - 1]), 1), 2**31)
    x = g.given([2**53 + 1, 2**53 + 2, -(2**40)])
    g.output(g.op("sum", x), g.op("argmax", x), g.op("cumsum", x, 0), g.op("eq", x, 2**53 + 1))
    g.output(g.op("sum", g.given([2**31 - 1] * 3, torch.int32)))


def default_arguments(g):
    x = g.given(-torch.arange(1.0, 7).reshape(2, 3))
    g.expect(g.op("amax", x), -1)
    g.output([g.op(name, x) for name in ("sum", "mean", "std", "argmin", "min", "any")])
    g.output(g.op("sum", x, []), g.op("any", x, []), g.op("argmax", x, keepdim=True))


def rank_0_and_no_elements(g):
    m, empty = g.given(5.0), g.given(torch.zeros(0, 3))
    g.expect(g.op("sub", m, g.op("sub", m, 1)), 1)
    g.expect(g.op("sum", empty, [0]), [0, 0, 0])
    g.output([g.op(name, m, 0) for name in ("sum", "argmax", "cumsum", "softmax")])
    g.output(g.op("mean", empty, [0]), g.op("prod", empty), g.op("all", empty))
    g.output(g.op("sum", empty, [1]), g.op("layer_norm", empty, [3]), g.op("cumsum", empty, 0))
    g.output(g.op("mm", g.op("permute", empty, [1, 0]), empty))


def nan_is_lost(g):
    x = g.given([[[1.0, NAN, 3.0, NAN, 2.0], [4.0, INF, -INF, INF, 0.0]]])
    g.output(g.op("amax", x, [2]), g.op("min", x, 2), g.op("argmax", x, 2), g.op("relu", x))
    g.output(g.op("max_pool2d_with_indices", x, [1, 3], [1, 2]), g.op("cumsum", x, 2))
    g.output(g.op("conv_with_clamp", x, torch.ones(1, 2, 1), output_min=0.0, output_max=1.7e308))
    g.output(g.op("addmm", g.given([NAN]), g.given([[2.0]]), g.given([[3.0]]), beta=0))


KINDS = [
    padding_lanes_leak,
    idle_threads_join_a_maximum,
    lanes_collapse_in_a_comparison,
    broadcast_judged_on_padded_sizes,
    several_reduced_axes,
    exp_overflows,
    fp16_intermediate_overflows,
    constant_narrowed_to_infinity,
    approximation_misused,
    mixed_dtypes,
    accepted_but_no_shader,
    int64_narrowed,
    default_arguments,
    rank_0_and_no_elements,
    nan_is_lost,
]


@functools.cache
def sheet_of(kind):
    kind(sheet := Sheet())
    return sheet


@EVERY_LAYOUT
@pytest.mark.parametrize("kind", KINDS)
def test_kind_of_fault(kind, layout):
    sheet = sheet_of(kind)
    with on_vulkan(sheet, **sheet.compile_options, **layout) as program:
        print(program.check(*sheet.data))  # this leaves NaN in all the padding
        found = as_list(program(*sheet.data))
    eager = run_eagerly(sheet, sheet.data)
    for value, result, expected in zip(sheet.outputs, found, eager, strict=True):
        print(value)
        assert_close(result, expected)
        if value in sheet.answers:
            torch.testing.assert_close(result, sheet.answers[value], rtol=1e-3, atol=1e-6)


@EVERY_LAYOUT
def test_past_a_device_limit(layout):
    limits = lab.Limits(max_texture_extent=64, max_buffer_bytes=1024, max_workgroup_count=4)
    table = torch.arange(65 * 6.0).reshape(65, 6)
    g = lab.Graph()
    given, index = g.input("table", table.shape), g.input("index", (1,), torch.int64)
    g.output(g.op("embedding", given, index), g.op("embedding", table, index))
    g.output(g.op("cumsum", given, 1), g.op("amax", given, [0]))
    with on_vulkan(g, limits=limits, **layout) as program:
        expected = (table[-1:], table[-1:], table.cumsum(1), table[-1])
        assert_close(program(table, torch.tensor([64])), expected)


@EVERY_LAYOUT
def test_past_the_real_texture_limit(layout):
    rows = open_device(None).adapter.capabilities.max_texture_extent + 1
    table = torch.arange(rows * 3.0).reshape(rows, 3)
    g = lab.Graph()
    g.output(g.op("embedding", g.input("table", table.shape), g.input("index", (1,), torch.int64)))
    with on_vulkan(g, **layout) as program:
        assert torch.equal(program(table, torch.tensor([rows - 1])), table[-1:])


@EVERY_LAYOUT
def test_sizes_stuck_at_the_bound(layout):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(11, 5, generator=generator)
    g = lab.Graph()
    rows = g.op("embedding", table, g.input("tokens", (1, lab.Dim("T", max=8)), torch.int64))
    g.output(g.op("sum", rows, [1]), g.op("mean", rows, [1]), g.op("softmax", rows, 1))
    with on_vulkan(g, **layout) as program:
        for length in (8, 3, 7):
            tokens = torch.randint(11, (1, length), generator=generator)
            x = table[tokens]
            assert_close(program(tokens), (x.sum(1), x.mean(1), x.softmax(1)))


@EVERY_LAYOUT
def test_races_under_memory_reuse(layout):
    generator = torch.Generator().manual_seed(0)
    expected = data = torch.randn(9, 13, generator=generator)
    g = lab.Graph()
    x = g.input("x", data.shape)
    for weight in torch.randn(6, 13, 13, generator=generator) / 4:
        x = g.op("add", g.op("relu", g.op("mm", x, weight)), x)
        expected = (expected @ weight).relu() + expected
    g.output(x)
    for fuse in (True, False):
        with on_vulkan(g, reuse_memory=False, fuse=fuse, **layout) as program:
            apart = program(data)
        assert_close(apart, expected)
        with on_vulkan(g, fuse=fuse, **layout) as program:
            assert all(torch.equal(program(data), apart) for _ in range(50))
