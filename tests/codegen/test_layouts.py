"""Toggles are physical: each changes real memory, and none changes a result."""

import math

import pytest
import torch
from shader_lint import DESKTOP, lint
from support import LAYOUTS, STORAGES, assert_close, layout_id, on_vulkan

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.ops.aligned_operands import aligned
from etvk_lab.ops.registry import REGISTRY


def doubled(shape, dtype=torch.float32):
    graph = lab.Graph()
    x = graph.input("x", shape, dtype)
    graph.output(graph.op("add", x, x, name="y"))
    return graph


def row(program, name):
    return program.tensors.set_index("name").loc[name]


@pytest.mark.parametrize(
    ("packing", "padded"),
    [("width", (2, 3, 5, 8)), ("height", (2, 3, 8, 7)), ("channels", (2, 4, 5, 7))],
)
def test_a_texture_pads_its_packed_dim_to_whole_texels(packing, padded):
    program = on_vulkan(doubled((2, 3, 5, 7)), storage="texture", packing=packing)
    found = row(program, "y")
    assert (found.storage, found.packing, found.padded_shape) == ("texture", packing, padded)
    assert (
        found.logical_bytes == 4 * 210 and found.allocated_bytes >= 4 * torch.Size(padded).numel()
    )
    assert "image3D" in program.dispatches.source(0)


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_padding_of_a_named_dim_moves_rows_and_holds_no_result(layout):
    graph = doubled((2, lab.Dim("S", max=9), 3))
    program = on_vulkan(graph, pad={"S": 8}, **layout)
    assert row(program, "y").padded_shape[1] == 16
    for length in (9, 1, 5):
        x = torch.randn(2, length, 3)
        assert_close(program(x), x + x)
    raw = program.read("x", x, padded=True)
    assert raw.shape[1] == 8 and raw[:, 5:].isnan().all()
    assert_close(raw[:2, :5, :3], x)


def test_one_tensor_can_have_a_layout_of_its_own_and_is_not_fused_away():
    graph = lab.Graph()
    hidden = graph.op("sigmoid", graph.input("x", (3, 5)), name="hidden")
    graph.output(graph.op("mul", hidden, 2))
    program = on_vulkan(graph, layouts={"hidden": lab.Layout("texture", "height", pad={-1: 3})})
    found = row(program, "hidden")
    assert (found.storage, found.packing, found.padded_shape) == ("texture", "height", (4, 6))
    assert row(program, "x").storage == "buffer"
    x = torch.randn(3, 5)
    assert_close(program(x), 2 * x.sigmoid())


@pytest.mark.parametrize(
    ("shape", "dtype", "why"),
    [
        ((1, 2, 1, 3, 2), torch.float32, "rank is 5"),
        ((9, 3), torch.float32, "limit of 8"),
        ((3,), torch.int64, "int64"),
    ],
)
def test_what_cannot_be_a_texture_is_a_buffer_and_says_why(shape, dtype, why):
    program = on_vulkan(
        doubled(shape, dtype), storage="texture", limits=lab.Limits(max_texture_extent=8)
    )
    assert row(program, "y").storage == "buffer" and why in row(program, "y").note
    x = torch.randint(-9, 9, shape).to(dtype)
    assert_close(program(x), x + x)


def test_conversions_show_as_dispatches():
    graph = lab.Graph()
    graph.output(graph.op("rms_norm", graph.input("x", (3, 5, 6))))
    assert len(on_vulkan(graph, storage="texture").dispatches) == 1
    program = on_vulkan(graph, storage="texture", packing="channels")
    assert program.dispatches.note.tolist() == [
        "channels texture to width texture",
        "",
        "width texture to channels texture",
    ]
    assert program.check().ok


@pytest.mark.parametrize("storage", STORAGES)
def test_views_are_free(storage):
    graph = lab.Graph()
    x = graph.op("view", graph.input("x", (6, 10)), [2, 1, 3, 1, 10])
    x = graph.op("permute", x, [4, 1, 0, 3, 2], name="turned")
    graph.output(graph.op("neg", graph.op("squeeze", graph.op("slice", x, 0, 1, 9, 3))))
    data, program = torch.randn(6, 10), on_vulkan(graph, storage=storage)
    turned = data.view(2, 1, 3, 1, 10).permute(4, 1, 0, 3, 2)
    assert len(program.dispatches) == 1 and set(program.tensors.storage) == {storage}
    assert_close(program(data), -turned[1:9:3].squeeze())
    assert_close(program.read("turned", data), turned)


@pytest.mark.parametrize("width", [16, 13])
def test_a_textures_writer_fills_its_mirror(width, monkeypatch):
    """Lavapipe lacks workgroup matrices, so `clone` asks for aligned rows in their place."""

    def from_rows(build, out, x, *ignored):
        build.copy(out, aligned(build, x, 8))

    monkeypatch.setattr(REGISTRY["aten.clone.default"], "lower", from_rows)
    graph = lab.Graph()
    x = graph.input("x", (3, lab.Dim("S", max=9), width), torch.float16)
    y = graph.op("neg", x, name="y")
    graph.output(*(graph.op("clone", v) for v in (x, y, graph.op("transpose", y, 0, 1))))
    program, data = on_vulkan(graph, storage="texture", fuse=False), torch.randn(3, 7, width).half()
    assert_close(program(data), (data, -data, -data.transpose(0, 1)))
    assert program.check(data).ok
    assert program.dispatches.kernel.str.endswith("convert").sum() == 1  # for the input
    assert row(program, "y").storage == "texture" and row(program, "y.mirror").storage == "buffer"


@pytest.mark.parametrize("without", [(), ["cooperative_matrix"]], ids=["matrices", "tiles"])
def test_a_network_in_textures_takes_no_more_dispatches_than_in_buffers(without):
    graph = lab.Graph()

    def weight(*shape):
        return (torch.randn(shape) / math.prod(shape[1:]) ** 0.5).half()

    x = graph.op("neg", graph.input("x", (1, 8, 7, 9), torch.float16))
    x = graph.op("relu", graph.op("conv2d", x, weight(24, 8, 3, 3), weight(24), [1], [1]))
    x = graph.op("conv2d", x, weight(40, 24, 1, 1))
    x = graph.op("transpose", graph.op("flatten", x, 2), 1, 2)
    x = graph.op("view", graph.op("linear", x, weight(144, 40)), [1, 63, 3, 2, 24])
    heads = graph.op("unbind", graph.op("permute", x, [2, 0, 3, 1, 4]))
    x = graph.op("scaled_dot_product_attention", *heads)
    graph.output(graph.op("linear", x, weight(13, 24)))
    limits = lab.Limits(without=without)
    splits = (partition(graph, Options(s, limits=limits), DESKTOP) for s in STORAGES)
    buffers, textures = (lower(split, {}, {}).dispatches for split in splits)
    assert len(textures) <= len(buffers)
    for dispatch in textures:
        lint(dispatch, DESKTOP)
    program = on_vulkan(graph, storage="texture", weight_storage="texture", limits=limits)
    assert program.check().ok
    assert set(program.tensors.query("role == 'activation'").storage) == {"texture"}


@pytest.mark.parametrize("weights", ["fp32", "int4"])
def test_weights_can_be_textures(weights, tmp_path):
    config = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "vocab_size": 50}
    lab.llama(config, 16, weights=weights).save(tmp_path / "m.etvk", weight_storage="texture")
    program = on_vulkan(lab.load(tmp_path / "m.etvk"))
    assert program.check(torch.tensor([[7]]), 3).ok
    stored = program.tensors.query("role == 'weight' and storage == 'buffer'")
    assert stored.note.str.startswith("a buffer, because").all()
    assert program.tensors.query("storage == 'texture'").logical_bytes.sum() > 20000


@pytest.mark.parametrize("storage", STORAGES)
def test_fp16_stores_halves_and_keeps_the_interface(storage):
    program = on_vulkan(doubled((4, 1000)), storage=storage, precision="fp16")
    assert set(program.tensors.dtype) == {"float16"} and row(program, "y").logical_bytes == 8000
    x = torch.randn(4, 1000) * torch.logspace(-8, 5, 1000)
    assert torch.equal(program(x), (x.half() + x.half()).float())


@pytest.mark.parametrize("storage", STORAGES)
def test_a_mask_of_huge_numbers_survives_fp16(storage):
    graph = lab.Graph()
    x, hidden = graph.input("x", (2, 3)), graph.input("hidden", (2, 3))
    graph.output(graph.op("softmax", graph.op("add", x, graph.op("mul", hidden, -1e9)), -1))
    x, hidden = torch.zeros(2, 3), torch.tensor([[0.0, 1, 0], [1, 1, 1]])
    program = on_vulkan(graph, storage=storage, precision="fp16", fuse=False)
    assert_close(program(x, hidden), (x + hidden * -1e9).softmax(-1), 1e-3)


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[2], LAYOUTS[3]], ids=layout_id)
def test_tensors_past_the_buffer_and_grid_limits(layout):
    limits = lab.Limits(max_buffer_bytes=20000, max_workgroup_count=3)
    program = on_vulkan(doubled((3, lab.Dim("S", max=170), 33)), limits=limits, **layout)
    for length in (170, 41):
        x = torch.randn(3, length, 33)
        assert_close(program(x), x + x)
        assert max(program.dispatches.workgroups[0]) <= 3


def test_a_dims_name_never_becomes_glsl():
    name = "S; } // é"
    program = on_vulkan(doubled((lab.Dim(name, max=4), 3)))
    assert_close(program(torch.ones(2, 3)), torch.full((2, 3), 2.0))
    assert name not in program.dispatches.source(0)


def test_a_border_of_no_width_is_no_dispatch():
    graph = lab.Graph()
    x = graph.op("pad", graph.input("x", (3, 5)), [0, 0, 0, 0])
    graph.output(graph.op("neg", graph.op("constant_pad_nd", x, [1, -1])))
    data, program = torch.randn(3, 5), on_vulkan(graph)
    assert len(program.dispatches) == 2
    assert_close(program(data), -torch.nn.functional.pad(data, [1, -1]))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_transposition_runs_in_patches(storage):
    graph = lab.Graph()
    x, y = graph.input("x", (2, 37, 3, 21)), graph.input("y", (21, 1, 1))
    graph.output(graph.op("add", y, graph.op("permute", x, [0, 3, 2, 1])))
    x, y, program = (
        torch.randn(2, 37, 3, 21),
        torch.randn(21, 1, 1),
        on_vulkan(graph, storage=storage),
    )
    assert "#define PATCH_ROWS 1\n" not in program.dispatches.source(0)
    assert_close(program(x, y), y + x.permute(0, 3, 2, 1))


@pytest.mark.parametrize(("packing", "dims"), [("channels", [2, 3]), ("width", [3])])
def test_a_reduction_stores_whole_texels(packing, dims):
    graph = lab.Graph()
    graph.output(graph.op("mean", graph.input("x", (2, 12, 7, 9)), dims, True))
    x, program = torch.randn(2, 12, 7, 9), on_vulkan(graph, storage="texture", packing=packing)
    assert len(program.dispatches) == 1
    assert_close(program(x), x.mean(dims, True))
