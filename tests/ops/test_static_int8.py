"""Static int8 models, from .pte files and traced, against the converted PT2E model."""

import functools
import importlib

import numpy as np
import pytest
import torch
from pte_exports import Module, lower
from support import DATA, LAYOUTS, STORAGES, in_turns, layout_id, on_vulkan, run_eagerly
from torch import nn
from torch.nn import functional as F

import etvk_lab as lab
from etvk_lab.cli.bench.networks import ResNet, network_case
from etvk_lab.etvk.pte.quantizer import convert_to_int8

FILES = DATA / "static_int8"


def recorded(name):
    """A file's graph, an input, and what the converted model gave for it."""
    arrays = np.load(FILES / f"{name}.npz")
    x, expected = (torch.from_numpy(arrays[key]) for key in ("input0", "output0"))
    return lab.load(FILES / f"{name}.pte"), x, expected


@pytest.mark.parametrize("name", ["int8_convnet", "int8_linear"])
@pytest.mark.parametrize("with_executorch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cpu_fallback_matches_the_converted_model(name, with_executorch):
    """ExecuTorch's own reference reads a convolution's weights in another order than it writes."""
    if with_executorch:
        importlib.import_module("executorch.backends.vulkan.custom_ops_lib")
    graph, x, expected = recorded(name)
    assert torch.equal(run_eagerly(graph, [x])[0], expected)


@pytest.mark.parametrize("name", ["int8_convnet", "int8_linear"])
@pytest.mark.parametrize("storage", [*STORAGES, "exported"])
def test_a_file_matches_the_converted_model(name, storage):
    graph, x, expected = recorded(name)
    with on_vulkan(graph, storage=storage) as program:
        assert torch.equal(program(x), expected)
        assert program.check(x).ok


def test_tensors_take_a_byte_and_name_the_files_layouts(tmp_path):
    graph = recorded("int8_convnet")[0]
    graph.save(tmp_path / "saved.etvk")
    with on_vulkan(lab.load(tmp_path / "saved.etvk"), storage="exported") as program:
        rows = program.tensors.set_index("name").loc[["q8ta_conv2d_dw", "q8ta_add"]]
    assert set(rows.dtype) == {"int8"} and set(rows.logical_bytes) == {16 * 8 * 8}
    assert set(rows.packing) == {"channels"}
    assert list(rows.exported_packing) == ["PACKED_INT8_4W4C", "PACKED_INT8_CONV2D"]


def assert_within_a_step(found, converted, x):
    """At most one level of the model's last quantize off, in under 1% of the elements."""
    last = [node for node in converted.graph.nodes if "dequantize_per_tensor" in str(node.target)]
    steps = ((found - converted(x)) / last[-1].args[1]).abs()
    assert steps.max() < 1.01 and (steps > 0.01).float().mean() < 0.01


def residual(self, x):
    x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
    y = (self.left(x) + self.right(x)).relu()
    return self.head(torch.cat([y, x], 1).flatten(1))


# A model, and the shape of its input.
MODELS = {
    "odd channels": lambda: (nn.Conv2d(5, 7, (3, 2), padding=(1, 2)), (2, 5, 9, 11)),
    "groups": lambda: (nn.Conv2d(6, 9, 3, (2, 1), 1, (1, 2), groups=3, bias=False), (1, 6, 13, 12)),
    "whole words": lambda: (nn.Conv2d(32, 72, 3, 2, 1, groups=2), (1, 32, 17, 19)),
    "split K": lambda: (nn.Conv2d(128, 12, 3, padding=1), (1, 128, 7, 7)),
    "strided 1x1": lambda: (nn.Sequential(nn.Conv2d(16, 9, 1, 2), nn.ReLU()), (2, 16, 9, 9)),
    "depthwise": lambda: (nn.Conv2d(8, 8, 3, 2, 2, 2, groups=8), (1, 8, 13, 15)),
    "multiplier": lambda: (
        nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, groups=3), nn.Hardtanh(-0.3, 0.5)),
        (1, 3, 9, 9),
    ),
    "transposed": lambda: (
        nn.ConvTranspose2d(5, 7, (3, 2), 2, 1, (1, 0), 1, True, 2),
        (2, 5, 5, 6),
    ),
    "shuffle": lambda: (
        nn.Sequential(
            nn.ConvTranspose2d(5, 16, 3, 2, 1, 1), nn.PixelShuffle(2), nn.Conv2d(4, 3, 1)
        ),
        (1, 5, 4, 3),
    ),
    "conv1d": lambda: (nn.Conv1d(5, 6, 4, 3, 2), (2, 5, 50)),
    "linear": lambda: (nn.Sequential(nn.Linear(37, 67), nn.ReLU()), (2, 35, 37)),
    "one row": lambda: (nn.Linear(1040, 301), (1, 1040)),
    "residual": lambda: (
        Module(
            residual,
            stem=nn.Conv2d(3, 8, 5, 2, 2),
            left=nn.Conv2d(8, 8, 3, padding=1),
            right=nn.Conv2d(8, 8, 1),
            head=nn.Linear(16 * 25, 150),
        ),
        (2, 3, 19, 19),
    ),
}


@functools.cache
def converted_model(name):
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    x = torch.randn(shape) * 3 + 1
    converted = convert_to_int8(model.eval(), (x,))
    return converted, lab.trace(converted, (x,)), x * 1.2  # some inputs now saturate


def int8_kernels(program):
    """The dispatches that multiply, and whether each one sums integers."""
    table = program.dispatches
    products = table[table.kernel.str.contains("linear_|depthwise")]
    return ["int product0" in table.source(i) for i in products.index]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "storage"), in_turns(MODELS, STORAGES))
def test_a_traced_model_runs_on_its_bytes(name, storage):
    converted, graph, x = converted_model(name)
    with on_vulkan(graph, storage=storage) as program:
        assert program.check(x).ok
        assert_within_a_step(program(x), converted, x)
        assert set(int8_kernels(program)) == {True}
        activations = program.tensors.query("role == 'activation' and dtype != 'int8'")
        assert list(activations.name) == [graph.outputs[0].name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({"limits": "android-15"}, False),
        ({"limits": lab.Limits(max_buffer_bytes=2**14, without={"int8", "subgroups"})}, True),
        ({"fuse": False}, False),
        ({"fuse": {"int8_products"}, "packing": "width"}, True),
    ],
    ids=["plain dot products", "pages of int32", "unfused", "one rule"],
)
def test_other_devices_and_options(options, packed):
    converted, graph, x = converted_model("residual")
    with on_vulkan(graph, **options) as program:
        assert_within_a_step(program(x), converted, x)
        sources = "".join(map(program.dispatches.source, program.dispatches.index))
    assert ("dot_bytes" in sources) == (options.get("fuse") is not False)
    assert ("packed_dot" in sources) == packed


@pytest.mark.slow
def test_fp16_leaves_the_scales_and_biases_as_they_are():
    converted, graph, x = converted_model("whole words")
    with on_vulkan(graph, precision="fp16") as program:
        assert program.check(x).ok
        step = graph.nodes[-1].arguments["scale"]
        levels = (program(x.half().float()) / step).round()
    assert_within_a_step(levels * step, converted, x.half().float())


@pytest.mark.slow
def test_one_scale_for_all_weights_and_a_dynamic_length():
    torch.manual_seed(0)
    x, length = torch.randn(2, 35, 48), torch.export.Dim("S", max=40)
    converted = convert_to_int8(nn.Linear(48, 67), (x,), False, ({1: length},))
    with on_vulkan(lab.trace(converted, (x,), ({1: length},))) as program:
        for rows in (35, 2):
            assert_within_a_step(program(x[:, :rows]), converted, x[:, :rows])
            assert int8_kernels(program) == [True]


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("weight_zero", [0, 3])
def test_a_transposed_convolution_in_groups(storage, weight_zero):
    """PT2E's quantizer skips these. Weights with a zero point of their own stay floats."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    ops, byte = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def forward(self, x):
        x = ops.dequantize_per_tensor(x, 0.03, 11, *byte)
        weight = ops.dequantize_per_channel(self.levels, self.scales, self.zeros, 1, *byte)
        y = F.conv_transpose2d(x, weight, self.bias, 2, 1, 1, groups=2)
        return ops.quantize_per_tensor(y, 0.05, -7, *byte)

    torch.manual_seed(0)
    x, levels = (torch.randint(-127, 128, s).to(byte[2]) for s in [(1, 6, 7, 6), (6, 5, 3, 3)])
    parts = {"scales": torch.rand(5) / 200, "zeros": torch.full((5,), weight_zero)}
    model = Module(forward, levels=levels, bias=torch.randn(10), **parts)
    with on_vulkan(lab.trace(model, (x,)), storage=storage) as program:
        steps = (program(x).int() - model(x)).abs()
        assert int8_kernels(program) == [weight_zero == 0]
    assert steps.max() <= 1 and steps.float().mean() < 0.01


def test_sums_are_exact_beyond_a_floats_24_bits():
    """The products cancel but for one, which a float sum would lose."""
    depth = 8192
    weights = torch.full((5, depth), 127, dtype=torch.int8)
    weights[:, depth // 2 :] = -127
    weights[:, 0] = torch.arange(122, 127)
    for rows in (1, 7):
        graph = lab.Graph()
        x = graph.input("x", (rows, depth), torch.int8)
        sums = weights.sum(1, dtype=torch.int32)
        graph.output(graph.op("linear_q8ta_q8csw", x, 1.0, -128, weights, sums, torch.ones(5)))
        with on_vulkan(graph) as program:
            found = program(torch.full((rows, depth), 127, dtype=torch.int8))
        assert found.tolist() == [[-255 * n for n in (5, 4, 3, 2, 1)]] * rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_scale": 0.0}, "scale must be above 0"),
        ({"output_zero_point": 200}, "zero point must be from"),
        ({"activation": "gelu"}, "activation must be"),
        ({"kernel_size": [3, 2]}, "must have 18 elements"),
        ({"groups": 2}, "groups must divide 3"),
        ({"bias": torch.zeros(3)}, "needs 16 floats"),
    ],
)
def test_bad_arguments_are_named(change, message):
    graph = recorded("int8_convnet")[0]
    node = next(node for node in graph.nodes if node.name == "q8ta_conv2d")
    with pytest.raises(lab.LabError, match=message):
        graph.op("q8ta_conv2d", **node.arguments | change)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("odd channels", "conv2d"),
        ("whole words", "conv2d"),
        ("depthwise", "conv2d_dw"),
        ("shuffle", "conv2d_transposed"),
        ("shuffle", "pixel_shuffle"),
        ("one row", "linear_gemv"),
        ("residual", "add"),
    ],
)
def test_a_fresh_export(name, op, tmp_path):
    """The exporter leaves the other models' activations as floats."""
    converted, _, x = converted_model(name)
    graph = lab.load(lower(tmp_path / "model.pte", torch.export.export(converted, (x,))))
    assert f"q8ta_{op}" in [node.op.short_name for node in graph.nodes]
    for storage in (*STORAGES, "exported"):
        with on_vulkan(graph, storage=storage) as program:
            assert_within_a_step(program(x), converted, x)


@pytest.mark.large
@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
@pytest.mark.parametrize("name", MODELS)
def test_every_layout(name, layout):
    converted, graph, x = converted_model(name)
    with on_vulkan(graph, **layout) as program:
        assert_within_a_step(program(x), converted, x)


@pytest.mark.large
@pytest.mark.parametrize("storage", STORAGES)
def test_resnet(storage):
    """A level that differs spreads through the later layers, so each node is checked alone."""
    graph, x, _ = network_case(ResNet, (1, 3, 224, 224), int8=True)
    with on_vulkan(graph, storage=storage) as program:
        assert program.check(x).ok
        assert int8_kernels(program) == [True] * 54


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_per_token_ops_match_pytorchs(storage):
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    ops, byte = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def round_trip(x):
        scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        levels = ops.quantize_per_token(x, scales, zeros, *byte)
        return zeros, levels, ops.dequantize_per_token(levels, scales, zeros, *byte, x.dtype)

    x = torch.randn(2, 4, 37, generator=torch.Generator().manual_seed(0)) * 50
    x[0, 0], x[0, 1], x[0, 2] = 0, x[0, 1].abs(), -x[0, 2].abs()
    x[0, 3] = torch.tensor([-1, 254, *torch.arange(35) + 0.5])  # ties, with an odd zero point
    with on_vulkan(lab.trace(round_trip, (x,)), storage=storage) as program:
        for found, expected in zip(program(x), round_trip(x), strict=True):
            torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_chosen_parameters_leave_a_traced_model_in_pytorchs_dtypes():
    importlib.import_module("torch.ao.quantization.fx._decomposed")

    def choose(x):
        ops = torch.ops.quantized_decomposed
        scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        return scales, zeros + 128, *ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)

    x = torch.randn(3, 37, generator=torch.Generator().manual_seed(0))
    with pytest.warns(lab.FallbackWarning), lab.compile(lab.trace(choose, (x,))) as program:
        assert (program.support.runs_on == "cpu").sum() == 2  # the casts to float64
        torch.testing.assert_close(program(x), choose(x), rtol=1e-6, atol=0)
