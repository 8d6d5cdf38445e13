"""Counts of memory accesses, against figures that are worked out by hand."""

import re

import pandas as pd
import pytest
import torch
from prototypes import forget_ops  # noqa: F401
from shader_lint import DESKTOP
from support import DATA, ROOT, assert_close, on_vulkan, product_graph

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.measure import accesses as counting
from etvk_lab.runtime.instrumented import recording

COPY = "if (GLOBAL.x < out_numel) out_store(GLOBAL.x, x_load(GLOBAL.x));"
TRANSPOSE = """shared float tile[32][PITCH];
int column = THREAD % 32;
for (int row = THREAD / 32; row < 32; row += 4) tile[row][column] = x_load(row, column);
barrier();
for (int row = THREAD / 32; row < 32; row += 4) out_store(row, column, tile[column][row]);"""


def op_of(glsl, function=torch.clone, **settings):
    @lab.custom_op(glsl=glsl, **settings)
    def counted(x):
        return function(x)

    return counted


def row_of(report, tensor, action="load"):
    table = report.table
    (row,) = table[(table["tensor"] == tensor) & (table["action"] == action)].itertuples()
    return row


@pytest.mark.parametrize("lanes, requests, moved", [(32, 32, 12_288), (1, 1024, 32_768)])
def test_a_stride_of_three_moves_three_times_the_bytes(lanes, requests, moved):
    op = op_of(
        "\nfloat value = x_load(3 * GLOBAL.x);\nout_store(GLOBAL.x, value);",
        lambda x: x[::3] + 0,
        example=(torch.ones(3072),),
    )
    report = op.accesses(lanes=lanes)
    load, store = row_of(report, "x"), row_of(report, "out", "store")
    assert (load.line, load.requests, load.bytes_moved) == (2, requests, moved)
    assert load.efficiency == pytest.approx(4096 / moved) and pd.isna(load.bank_passes)
    assert (store.line, store.bytes_moved) == (3, 4096 if lanes == 32 else moved)
    assert report.bytes_moved == report.by_node.sum() == moved + store.bytes_moved
    assert not report.sampled and not report.notes and report.idle == 0


@pytest.mark.parametrize("packing, moved", [("width", 4096), ("channels", 16_384)])
def test_a_texture_moves_whole_texels(packing, moved):
    report = op_of(COPY).accesses(torch.ones(1, 4, 8, 32), storage="texture", packing=packing)
    load = row_of(report, "x")
    assert (load.bytes_moved, load.efficiency) == (moved, 4096 / moved)


@pytest.mark.parametrize("pitch, passes", [(32, 32), (33, 1), (34, 2)])
def test_a_column_of_a_tile_conflicts_unless_it_is_padded(pitch, passes):
    settings = {"threads": 128, "workgroup": 128, "example": (torch.ones(32, 32),)}
    report = op_of(TRANSPOSE, torch.t, tune={"PITCH": pitch}, **settings).accesses()
    load, store = row_of(report, "tile"), row_of(report, "tile", "store")
    assert (load.line, load.requests, load.bank_passes, load.bytes_moved) == (5, 32, passes, 0)
    assert (store.line, store.bank_passes, report.bytes_moved) == (3, 1, 8192)


def test_threads_share_a_request_only_in_the_same_turn_of_a_loop():
    body = """float sum = 0.0;
    for (int turn = 0; turn < 4; turn++) if (THREAD % 4 == turn) sum += x_load(THREAD);
    for (int turn = 0; turn < THREAD % 3; turn++) sum += 0.0;
    out_store(THREAD, sum);"""
    report = op_of(body, threads=32, workgroup=32).accesses(torch.ones(32))
    load = row_of(report, "x")
    assert (load.requests, load.bytes_moved, row_of(report, "out", "store").requests) == (4, 512, 1)


def test_idle_threads_and_loads_outside_are_shown():
    body = "if (GLOBAL.x < 48) out_store(GLOBAL.x, x_load(GLOBAL.x + 8)); // <script>"
    report = op_of(body, workgroup=64).accesses(torch.ones(48))
    load = row_of(report, "x")
    assert (report.idle, load.outside, load.bytes_moved) == (0.25, 8, 160)
    page = report._repr_html_()
    for shown in (repr(report), page):
        assert "8 outside" in shown and "x_load(GLOBAL.x + 8)" in shown and "any cache" in shown
    assert "<script>" not in page
    threads, addresses = report.plot().axes[1].collections[0].get_offsets().T
    assert threads.tolist() == list(range(40)) and (addresses == 32 + 4 * threads).all()


def test_every_kind_of_body_is_counted_at_its_own_lines():
    @lab.custom_op(elementwise="out = 2.0 * x;")
    def twice(x):
        return 2 * x

    bind = {"t_out": "out", "t_in": "x", "factor": 2.0, "count": 1024, "shift": 0}

    @lab.custom_op(template=DATA / "templates" / "scale.glsl", bind=bind, workgroup=64)
    def scale(x):
        return 2 * x

    g = lab.Graph()
    g.output(g.op("relu", g.input("x", (1024,))))
    x = torch.ones(1024)
    for report, file, text in [
        (twice.accesses(x), "pointwise.glsl", "x_load4("),
        (scale.accesses(x), "scale.glsl", "t_in[i]"),
        (on_vulkan(g).accesses(x), "pointwise.glsl", "_load4("),
    ]:
        load = row_of(report, "x")
        assert (load.file, load.bytes_moved, report.bytes_moved) == (file, 4096, 8192)
        (line,) = (line for line, _ in report.annotated(0) if line[:2] == (file, load.line))
        assert text in line.text


def test_addresses_come_from_real_data_and_state_is_left_alone():
    g = lab.Graph()
    x, cache = g.input("x", (1, 1, 1, 32)), g.state("cache", (1, 4, 1, 32))
    index = g.op("mul", g.input("index", (32,), torch.int32), 8)
    g.op("update_cache", x, cache, g.scalar("pos"))
    g.output(g.op("index_select", g.input("table", (256,)), 0, index), g.op("neg", cache))
    program, x, table = on_vulkan(g), torch.ones(1, 1, 1, 32), torch.ones(256)
    same, apart = torch.zeros(32, dtype=torch.int32), torch.arange(32, dtype=torch.int32)
    moved = [row_of(program.accesses(x, index, 1, table), "table") for index in (same, apart)]
    assert [row.bytes_moved for row in moved] == [32 * moved[0].requests, 32 * 32]
    assert_close(program(0 * x, same, 0, table)[1], torch.zeros(1, 4, 1, 32))


def test_a_large_dispatch_is_sampled_and_marked(monkeypatch):
    op, x = op_of(COPY, workgroup=64), torch.ones(64 * 101)
    exact = op.accesses(x)
    monkeypatch.setattr(counting, "_TENSOR_EVENTS", 1024)
    sampled = op.accesses(x)
    assert exact.bytes_moved == sampled.bytes_moved == 2 * x.nbytes
    assert sampled.sampled and sampled.table["sampled"].all() and "~" in repr(sampled)
    assert not exact.sampled


def test_what_cannot_be_counted_is_named():
    endless = op_of(f"int n = 0; while (x_load(0) > 0.0 && n < 70000) n++; {COPY}", workgroup=1)
    report = endless.accesses(torch.ones(1))
    assert report.table.empty and "not counted, because thread 0 is in a loop" in repr(report)
    assert "not counted" in report._repr_html_()
    g = lab.Graph()
    g.output(g.op(torch.ops.aten.special_bessel_j0.default, g.input("x", (4,)), name="bessel"))
    with pytest.warns(lab.FallbackWarning):
        program = lab.compile(g)
    report = program.accesses()
    assert report.notes == ("bessel runs on the CPU, and is not counted.",)
    assert report.bytes_moved == 0 and "bessel" in report._repr_html_()
    with pytest.raises(lab.LabError, match="lanes must be a positive int"):
        program.accesses(lanes=0)


def test_names_that_end_as_the_accessors_do_are_kept_apart():
    @lab.custom_op(
        glsl="int i = THREAD; out_store(i, x_load(i + 1) + x_2d_load(i + 2) + a_load_load(i + 3));",
        workgroup=32,
        example=(torch.ones(32),) * 3,
    )
    def shifted(x, x_2d, a_load):
        return x + x_2d + a_load

    report = shifted.accesses(lanes=2**40)
    assert [row_of(report, name).outside for name in ("x", "x_2d", "a_load")] == [1, 2, 3]


def test_a_sweep_gives_traffic():
    g = lab.Graph()
    g.output(g.op("relu", g.input("x", (lab.Dim("S", max=64), 64))))
    table = lab.sweep(g, S=[1, 64], traffic=True, progress=False)
    assert table["bytes_moved"].tolist() == [512, 32_768] and not table["sampled"].any()
    assert "Traffic" in lab.plot_sweep(table, y="bytes_moved").axes[0].get_ylabel()


@pytest.mark.slow
def test_workgroup_matrices_are_known_to_be_uncounted():
    """No driver here runs them, so only the rewriting is tried."""
    split = partition(product_graph(256, 256, 64), Options(precision="fp16"), DESKTOP)
    (product,) = (d for d in lower(split, {}, {}).dispatches if "matrix" in d.body.name)
    sites = recording(product.body, product.shader, (1, 3), 128, len(product.tensors)).sites
    unknown = {product.shader.names[site.slot] for site in sites if site.action == "unknown"}
    assert unknown == {"x", "w", "out"}


def test_the_manuals_example_gives_what_it_shows(capsys):
    page = (ROOT / "docs" / "accesses.md").read_text(encoding="utf-8")
    code, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(code.partition("program = ")[0], {})
    assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())
