"""Plots and rich displays."""

import html
import io
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from matplotlib import pyplot

import etvk_lab as lab
from etvk_lab.base.text import short_name

NAME = r"$\nope$<img onerror=x>"


def texts(figure):
    svg = io.StringIO()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    root = ElementTree.fromstring(svg.getvalue())
    return ["".join(each.itertext()) for each in root.findall(".//{*}text")]


@pytest.fixture(scope="module")
def graph():
    graph = lab.Graph()
    x = graph.op("mul", graph.input("x", (6, 5)), 1e6, name=NAME)
    graph.output(x, graph.op("add", x, graph.constant("weight", torch.ones(6, 5))))
    return graph


@pytest.fixture(scope="module")
def program(graph):
    with lab.compile(graph, storage="texture", precision="fp16", fuse=False) as program:
        yield program


def test_names_stay_text_and_the_device_is_named(program, graph):
    profile, check = program.profile(), program.check()
    assert check.first_bad == NAME
    for report in (profile, check, program.memory):
        shown = texts(report.plot())
        assert any(NAME in text for text in shown)
        assert program.device in " ".join(shown)
    for report in (profile, check, program):
        assert html.escape(NAME) in report._repr_html_() and "<img" not in report._repr_html_()
    assert lab.rewrite(graph)._repr_html_().count("<img") == 2


def test_a_plot_shows_once_or_goes_in_the_axes_given(program):
    bundle, _ = program.memory.plot()._repr_mimebundle_()
    assert bundle["image/png"].startswith(b"\x89PNG") and not pyplot.get_fignums()
    figure, ax = pyplot.subplots()
    assert program.memory.plot(ax) is figure and ax.collections
    pyplot.close(figure)


def test_the_memory_plot_draws_each_activation_where_it_lies(program):
    report = program.memory
    live = report.table[report.table["kind"] == "activations"]
    ax = report.plot().axes[0]
    assert "(bytes)" in ax.get_ylabel() or "(KiB)" in ax.get_ylabel()
    scale = 1024 if "KiB" in ax.get_ylabel() else 1
    for path, row in zip(ax.collections[-1].get_paths(), live.itertuples(), strict=True):
        box = path.get_extents()
        assert (box.y0 * scale, box.height * scale) == (row.offset, row.allocated_bytes)
        assert (round(box.x0), round(box.x1)) == (row.first_phase, row.last_phase)


def test_a_thousand_dispatches_stay_readable(program):
    profile = program.profile()
    table = pd.concat([profile.table] * 500, ignore_index=True).assign(us=1.0, kernel="linear")
    table["node"] = [
        f"layers.{i // 25}.{'abcdefghijklmnopqrstuvwxy'[i % 25] * 60}" for i in range(1000)
    ]
    ax = replace(profile, table=table).plot().axes[0]
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert len(labels) == 20 and max(map(len, labels)) < 48
    assert labels[0].startswith("layers.*.") and labels[0].endswith("×40")
    assert sum(bar.get_width() for bar in ax.patches) == 1000
    assert replace(profile, table=table)._repr_html_().count("<tr ") == 16


def test_a_long_fused_name_says_its_layer_once():
    name = "layers.7.self_attn.o_proj+layers.7.attention_add"
    assert short_name(name, 40) == "layers.7: o_proj+attention_add"
    assert short_name(name, 100) == name


def test_a_program_without_dispatches_displays():
    graph = lab.Graph()
    graph.output(graph.input("x", (2,)))
    with lab.compile(graph) as program:
        for report in (program.profile(), program.check(), program.memory):
            assert texts(report.plot()) and report._repr_html_()
        assert "0 dispatches" in program._repr_html_()
    assert "closed" in program._repr_html_()


def test_a_check_that_passes_still_shows_where_nan_began():
    graph = lab.Graph()
    graph.output(graph.op("log", graph.input("x", (8,)), name="culprit"))
    with lab.compile(graph) as program:
        assert "first appears at culprit" in program.check(torch.arange(8.0) - 3)._repr_html_()


def test_saved_options_are_defaults(graph, tmp_path):
    graph.save(tmp_path / "saved.etvk", storage="texture", fuse=False)
    saved = lab.load(tmp_path / "saved.etvk")
    assert lab.compile(saved).options.storage == "texture"
    assert lab.compile(saved, storage="buffer").options.storage == "buffer"
    block = lab.llama_block(S=1)
    block.options = {"fuse": False}
    assert not lab.rewrite(block).applied and lab.rewrite(block, True).applied


def test_sweep_plots():
    rows = [(s, NAME, k, s * 2.0, 1.0, 4096 * s, None, "GPU") for s in (1, 2, 4) for k in "ab"]
    columns = ["S", "fixed", NAME, "gpu_ms", "gpu_spread_ms", "peak_bytes", "error", "device"]
    table = pd.DataFrame(rows, columns=columns)
    figure = lab.plot_sweep(table)
    ax = figure.axes[0]
    assert ax.lines[0].get_xydata().tolist() == [[1, 2], [2, 4], [4, 8]]
    assert ax.collections[0].get_paths()[0].get_extents().intervaly.tolist() == [1.5, 8.5]
    assert {"GPU time (ms)", "GPU", "S", f"{NAME}=a"} <= set(texts(figure))
    bars = lab.plot_sweep(table, x=NAME, y="peak_bytes", log=True)
    assert "Peak memory (KiB)" in texts(bars)
    assert [bar.get_height() for bar in bars.axes[0].patches] == [4, 4, 8, 8, 16, 16]
    failed = table.assign(gpu_ms=float("nan"), error="no", device=None)
    assert any("6 points failed" in text for text in texts(lab.plot_sweep(failed, log=True)))
    with pytest.raises(lab.LabError, match="Did you mean 'gpu_ms'"):
        lab.plot_sweep(table, y="gpu")


def test_data_files():
    assert lab.data_file("README.md").is_file()
    with pytest.raises(lab.LabError, match="Did you mean 'README.md'"):
        lab.data_file("../README.md")
