"""`to_pte` and `fits`. The lab's own reader and kernels run what was written."""

import warnings

import pytest
import torch
from support import assert_close, on_vulkan
from torch import nn

import etvk_lab as lab

slow = pytest.mark.slow


def written(graph, path, **options):
    with warnings.catch_warnings(action="error"):
        graph.to_pte(path, **options)
    return lab.load(path)


def unary(shape, op="tanh", dtype=torch.float32):
    graph = lab.Graph()
    graph.output(graph.op(op, graph.input("x", shape, dtype), name="y"))
    return graph


@slow
def test_a_block_keeps_its_dim_and_its_caches(tmp_path):
    graph = lab.llama_block(lab.Dim("S", max=5), dim=16, heads=2, kv_heads=1, hidden=8, context=9)
    limits = lab.Limits(max_texture_extent=8)  # too small for the caches
    loaded = written(graph, tmp_path / "block.pte", limits=limits)
    assert lab.fits(loaded, limits).empty
    assert set(loaded.delegates.values()) == {0} and len(loaded.states) == 2
    ours, theirs = on_vulkan(graph), on_vulkan(loaded)
    for position, length in ((0, 5), (5, 1), (6, 3)):
        x = torch.randn(1, length, 16)
        assert_close(theirs(x, torch.tensor([position])), ours(x, position))


@slow
def test_a_traced_and_edited_model_is_written_as_it_is_now(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU()).eval(), torch.randn(1, 3, 7, 9)
    graph = lab.trace(model, (x,))
    graph.output(graph.op("neg", graph.outputs[0]))
    with pytest.warns(
        UserWarning, match=r"(?s)storage='buffer'.*conv2d.*weight_s.*align="
    ) as caught:
        graph.to_pte(tmp_path / "m.pte", storage="buffer", align=8, weight_storage="texture")
    assert caught[0].filename == __file__
    expected = model(x).detach()
    assert_close(on_vulkan(lab.load(tmp_path / "m.pte"))(x), (expected, -expected))


@slow
@pytest.mark.parametrize(
    ("options", "layout", "dtype"),
    [
        ({"packing": "height", "precision": "fp16"}, ("texture", "height"), torch.float16),
        ({"limits": lab.Limits(max_texture_extent=2)}, ("buffer", "width"), torch.float32),
    ],
)
def test_options_reach_the_file(tmp_path, options, layout, dtype):
    loaded = written(unary((3, 5, 7)), tmp_path / "m.pte", **options)
    assert set(loaded.exported.values()) == {lab.Layout(*layout)}
    assert loaded["tanh"].dtype == dtype


@slow
@pytest.mark.parametrize("returned", [False, True])
def test_state_keeps_its_first_value(tmp_path, returned):
    graph, first = lab.Graph(), torch.randn(3, 5)
    total = graph.state("total", (3, 5), initial=first)
    added = graph.op("add", total, graph.input("x", (3, 5)))
    graph.assign(total, added)
    graph.output(added if returned else graph.op("mul", added, 2.0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        graph.to_pte(tmp_path / "m.pte")
    assert any("stays on the CPU" in str(each.message) for each in caught) == returned
    program, x = on_vulkan(lab.load(tmp_path / "m.pte")), torch.randn(3, 5)
    for calls in (1, 2):
        assert_close(program(x), (first + calls * x) * (1 if returned else 2))


@slow
def test_the_workbench_saves_with_its_options_and_no_false_warning(tmp_path):
    bench = lab.Workbench(unary((3, 5)), storage="buffer")
    with warnings.catch_warnings(action="error"):
        bench.save(tmp_path / "m.pte")
    with pytest.raises(lab.LabError, match="exists"):
        bench.save(tmp_path / "m.pte")
    bench.close()
    assert set(lab.load(tmp_path / "m.pte").exported.values()) == {lab.Layout("buffer", "width")}


@slow
def test_four_bit_weights_stay_in_the_delegate(tmp_path):
    graph = lab.load(lab.data_file("pte/linear_4w.pte"))
    again = written(graph, tmp_path / "m.pte")
    assert "linear_q4gsw" in again.values
    inputs = on_vulkan(graph).example_inputs()
    assert_close(on_vulkan(again)(*inputs), on_vulkan(graph)(*inputs))


@slow
def test_an_op_on_the_cpu_is_told_and_a_refusal_loses_nothing(tmp_path):
    path, graph = tmp_path / "m.pte", unary((3,), "sinh")
    with pytest.warns(lab.FallbackWarning, match="y: aten.sinh.default: no operator"):
        graph.to_pte(path)
    before = path.read_bytes()
    for options in ({"fallback": "error"}, {"storage": "image"}, {"partitioner": 3}):
        with pytest.raises(lab.LabError):
            graph.to_pte(path, **options)
    with pytest.raises(lab.LabError, match="no outputs"):
        lab.Graph().to_pte(path)
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def rows(table):
    return set(table[["name", "limit", "needed", "allowed"]].itertuples(index=False, name=None))


def test_a_file_is_judged_on_each_axis_without_executorch():
    """Its input is [1, 3, 19, 17], packed along the channels."""
    path = lab.data_file("pte/convnet.pte")
    assert lab.fits(path, "android-2022").empty
    assert lab.fits(path, lab.Limits(max_texture_extent=19, max_buffer_bytes=2**40)).empty
    table = lab.fits(lab.load(path), lab.Limits(max_texture_extent=16))
    assert rows(table) == {("input_0", "max_texture_extent", n, 16) for n in (17, 19)}
    assert table["suggestion"].str.contains("texture_limits").all()
    staged = ("input_0", "max_buffer_bytes", 4 * 3 * 19 * 17, 3000)
    assert staged in rows(lab.fits(path, lab.Limits(max_buffer_bytes=3000)))


def test_a_cache_counts_though_the_file_gives_it_no_layout():
    table = lab.fits(lab.data_file("pte/llama_kv.pte"), lab.Limits(max_texture_extent=31))
    assert {(f"{x}_cache", "max_texture_extent", 32, 31) for x in "kv"} <= rows(table)


def test_a_mixed_file_is_judged_whole():
    table = lab.fits(lab.data_file("native/mixed.pte"), lab.Limits(max_texture_extent=1))
    assert {"linear", "linear_1"} <= set(table["name"])


@slow
def test_a_graph_is_judged_as_it_would_be_exported_and_the_suggestion_cures_it(tmp_path):
    graph, phone = unary((600, 2, 3)), lab.Limits.named("android-2022")
    found = lab.fits(graph, phone, precision="fp16", packing="width")
    assert rows(found) == {
        *((name, "max_texture_extent", 600, 512) for name in "xy"),
        ("x", "fp16", 1, 0),
    }
    assert lab.fits(written(graph, tmp_path / "m.pte", limits=phone), phone).empty


@slow
def test_eight_bit_tensors_need_the_feature():
    graph = lab.Graph()
    graph.output(graph.op("gt", graph.input("x", (3, 5)), graph.input("y", (3, 5)), name="mask"))
    assert rows(lab.fits(graph, "android-2022")) == {("mask", "int8", 1, 0)}
