"""A Workbench's run is what its label says."""

import re
import threading

import pytest
import torch
from support import ask

import etvk_lab as lab

pytest.importorskip("anywidget", reason="a bare GPU host has no widgets")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = lab.Graph()
    graph.output(graph.op("sigmoid", graph.input("x", (1, lab.Dim("S", max=30), 6))))
    workbench = lab.Workbench(graph)
    workbench.wait()
    yield workbench
    workbench.close()


def rows(bench):
    sections = bench._comparison["sections"]
    return {row["label"]: row["texts"] for section in sections for row in section["rows"]}


def test_a_dump_never_takes_the_toggles_values(bench):
    bench.automatic = False
    bench.load(lab.data_file("pte/convnet.pte"))
    for settings in ({"storage": "exported"}, {"storage": "buffer", "precision": "fp16"}):
        bench.set(**settings)
        bench.show_etdump(lab.data_file("native/convnet.etdp"))
        bench.pin()
    assert not {"storage", "precision"} & set(bench.compare())
    text = re.sub("<[^>]*>", " ", bench._still_html())
    assert "storage=as exported" in text and "fp16" not in text and "=buffer" not in text


def test_a_pin_runs_the_shader_text_that_it_ran(bench, tmp_path):
    library = bench.pin()
    file = tmp_path / ask(bench, "edit_shader", index=0)["result"]
    original = file.read_text()
    file.write_text(original.replace("column, results)", "column, -results)"))
    wrong = bench.pin("negated")
    file.write_text(later := original + "// B\n")
    assert bench.check.ok and not wrong.check.ok
    assert rows(bench)["Shaders"] == ["library", "edit 1", "edit 2"]

    assert "earlier-1" in ask(bench, "restore", name="negated")["result"]
    assert bench.run is wrong
    bench.set(S=3)
    assert not bench.check.ok and "-results" in bench.run.dispatches.source(0)
    assert file.read_text() == later
    ask(bench, "restore", name="Pin 1")
    assert bench.run is library


def test_a_pin_whose_weights_have_changed_shows_its_own_results(bench):
    graph, weight = lab.Graph(), torch.ones(3, 4)
    graph.output(graph.op("linear", graph.input("x", (2, 4)), weight, name="y"))
    bench.graph = graph
    pinned = bench.pin()
    weight.zero_()
    assert bench.run is not pinned
    assert "the present weights" in ask(bench, "restore", name="Pin 1")["result"]
    assert bench.run is pinned and "have changed" in ask(bench, "values", name="y")["error"]
    bench.start()
    assert bench.run is not pinned and rows(bench)["weights"] == ["version 1", "version 2"]


def test_there_and_back_changes_nothing(bench):
    bench.pin()
    bench.set(storage="texture")
    bench.set(storage="auto")
    assert set(bench.sweep("S", up_to=2)["curve"]) == {"Pin 1"}
    for _ in range(2):
        assert "error" not in ask(bench, "unpin", name="Pin 1")

    bench.automatic, bench.graph = False, lab.llama_block()
    bench.set(pos=100)
    assert "pos is 64, as 100 does not fit" in ask(bench, "resize", name="S", value=64)["result"]
    ask(bench, "rename", old="pos", new="start")
    assert bench.sizes == {"S": 64, "start": 64}
    assert not ask(bench, "resize", name="S", value=16)["result"]
    assert bench.sizes == {"S": 16, "start": 100}


def test_time_and_memory_come_before_the_verdict(bench, monkeypatch):
    started, resumed, check = threading.Event(), threading.Event(), lab.Program.check

    def held(program, *inputs):
        started.set()
        resumed.wait(60)
        return check(program, *inputs)

    monkeypatch.setattr(lab.Program, "check", held)
    bench.set(S=3)
    assert started.wait(60) and bench._status["current"]
    assert "B" in bench._results["peak"]["value"] and not bench._results["verdict"]["tone"]
    bench._requests.pin()
    resumed.set()
    assert [bench.run] == bench.pins and bench._results["verdict"]["value"] == "✓ Matches"


def test_nothing_finite_is_neither_a_match_nor_a_difference(bench):
    graph = lab.Graph()
    negative = graph.op("neg", graph.op("exp", graph.input("x", (4,))))
    graph.output(graph.op("log", negative, name="spoilt"))
    bench.graph = graph
    bench.pin()
    verdict = bench._results["verdict"]
    assert verdict["value"] == "Not compared" and "spoilt" in verdict["sentence"]
    assert rows(bench)["worst error"] == ["not compared"]
    assert not re.search("Matches|Differs", bench._still_html())


def test_saved_shaders_wait_until_they_are_named(bench, tmp_path):
    file = tmp_path / ask(bench, "edit_shader", index=0)["result"]
    file.write_text(file.read_text().replace("column, results)", "column, -results)"))
    ask(bench, "rename", old="x", new="y")
    assert not bench.check.ok  # an edit does not take back the naming
    bench.save("saved.etvk")
    bench.load("saved.etvk")
    ask(bench, "rename", old="y", new="x")
    assert bench.check.ok and bench._controls["saved"][0]["folder"] == "edited_shaders"
    assert ask(bench, "edit_shader", index=0)["result"].startswith("my_") and bench.check.ok
    bench.undo()
    ask(bench, "option", name="shaders", value="edited_shaders")
    assert not bench.check.ok and not bench._controls["saved"]


@pytest.mark.slow
def test_a_saved_pte_reopens_with_its_names_and_sliders(bench):
    pytest.importorskip("executorch")
    bench.automatic = False
    ask(bench, "preset", name="RoPE and attention")
    inputs = {value.name: value.type for value in bench.graph.inputs}
    assert "error" not in ask(bench, "save", path="attention.pte")
    assert "error" not in ask(bench, "open", path="attention.pte")
    assert list(bench.sizes) == ["S", "pos"]
    in_file = inputs | {"pos": "int64 [1]"}  # ExecuTorch takes a position as a tensor
    assert {value.name: value.type for value in bench.graph.inputs} == in_file
