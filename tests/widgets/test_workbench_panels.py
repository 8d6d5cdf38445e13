"""The Workbench's traffic, its nodes' modules, and its workarounds for a runtime's faults."""

import threading

import pytest
import torch
from stand_ins import StandInRunner
from support import ask, assert_close

import etvk_lab as lab

pytest.importorskip("anywidget", reason="a bare GPU host has no widgets")
from etvk_lab.measure import accesses
from etvk_lab.widgets.workbench import traffic


@pytest.fixture
def bench():
    workbench = lab.Workbench()
    yield workbench
    workbench.close()


def negation(shape=(1, 4, 8, 32)):
    graph = lab.Graph()
    graph.output(graph.op("neg", graph.input("x", shape), name="<b>"))
    return graph


def traffic_row(bench):
    rows = (row for section in bench._comparison["sections"] for row in section["rows"])
    return next(row["texts"] for row in rows if row["label"].startswith("traffic"))


def test_traffic_is_a_figure_a_colouring_a_row_and_beside_the_lines(bench):
    bench.graph = negation()
    assert bench.traffic.bytes_moved == 2 * 4096
    assert bench._traffic["value"] == "8 KiB" and "no cache model" in bench._traffic["note"]
    on_cpu_driver = bench._experiment.worker.held[1]._executor.device.adapter.kind == "CPU"
    assert bench._traffic["leads"] == on_cpu_driver == (bench._canvas["colouring"] == "traffic")
    ask(bench, "colour", colouring="traffic")
    assert ">8 KiB<" in bench._canvas["svg"]
    ask(bench, "select", name="<b>")
    assert bench._inspector["dispatches"][0]["traffic"] == "8 KiB"
    lines = ask(bench, "annotated", index=0)["result"]["html"]
    assert "load x: " in lines and "4 KiB, 100% used" in lines and "<b>" not in lines
    bench.pin()
    bench.set(precision="fp16")
    bench.pin()
    assert list(bench.compare()["bytes_moved"]) == [8192, 4096]
    assert traffic_row(bench) == ["8 KiB", "4 KiB"] and bench._traffic["change"] == "2× less"
    assert "4 KiB of traffic" in bench._still_html()


def test_a_curve_has_each_points_traffic(bench):
    bench.graph = negation((lab.Dim("S", max=3), 32))
    assert list(bench.sweep("S")["bytes_moved"]) == [256, 512, 768]
    assert sum("Traffic" in chart for chart in bench._charts["charts"]) == 1
    assert "bytes_moved" not in bench.sweep("S", traffic=False)


def test_counting_comes_last_and_gives_way(bench, monkeypatch):
    started, resumed, count, ended = threading.Event(), threading.Event(), traffic.count, []

    def held(program, setup, step):
        started.set()
        resumed.wait(60)
        report = count(program, setup, step)
        ended.append(setup.options["precision"])
        return report

    monkeypatch.setattr(traffic, "count", held)
    bench.graph = negation()
    assert started.wait(60) and bench.check.ok and bench._status["counting"] == 0
    assert not bench._status["label"] and "value" not in bench._traffic
    bench.pin()
    bench.set(precision="fp16")
    resumed.set()
    bench.wait()
    assert ended == ["fp16", None]  # the pin's count was dropped, and made after the new run's
    assert traffic_row(bench) == ["8 KiB", "4 KiB"] and bench._status["counting"] is None


def test_sampled_partial_and_failed_counts_are_marked(bench, monkeypatch):
    monkeypatch.setattr(accesses, "_TENSOR_EVENTS", 256)
    bench.graph = graph = negation((64, 256))
    assert bench.traffic.sampled and bench._traffic["value"].startswith("~")
    graph.output(graph.op("aten.special_bessel_j0", graph.outputs[0], name="bessel"))
    bench.graph = graph
    bench.wait()
    assert bench._traffic["value"].startswith("≥") and "bessel" in bench._traffic["left_out"][0]
    monkeypatch.setattr(traffic, "_LANES", 0)
    bench.start()
    with pytest.raises(lab.LabError, match="lanes"):
        _ = bench.traffic
    assert bench.check.ok and not bench._status["error"] and "value" not in bench._traffic


def test_nodes_are_found_and_labelled_by_their_modules(bench):
    model = torch.nn.Sequential()
    model.add_module("<i>query", torch.nn.Linear(8, 8))
    model.add_module("scores", torch.nn.Softmax(-1))
    bench.graph = lab.trace(model, (torch.randn(2, 8),))
    first = bench.run.graph.nodes[0]
    found = ask(bench, "search", text="<i>query linear")["result"]
    assert first.name in [match["name"] for match in found]
    ask(bench, "select", name=first.name)
    assert bench._inspector["place"].startswith("<i>query")
    for plot in bench._results["plots"]:
        assert ">&lt;i&gt;query<" in plot["bars"] and "<i>" not in plot["bars"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")
def test_an_abort_is_worked_round_with_no_runner_left_open(bench, tmp_path, monkeypatch):
    graph, x = lab.Graph(), torch.randn(3, 5)
    graph.output(graph.op("sigmoid", graph.input("x", x.shape)))
    graph.export_options = {"partitioner": {"operator_allowlist": []}}
    bench.graph = graph
    with pytest.raises(lab.LabError, match="No run"):
        bench.workarounds()
    runner = StandInRunner(tmp_path / "runner")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runner.rewrite = lambda model: model.replace(b"aten::sigmoid", b"aten::sigmoix")
    try:
        assert "sigmoid" in ask(bench, "run_native", runner=str(runner.path), adb=None)["error"]
        assert "sigmoid" in bench._fault["sentence"] and not bench._fault["rows"]
        assert bench.workarounds()["cure"][0] == "sigmoid decomposed"
        assert not list(tmp_path.glob("etvk_lab-*"))
        assert [row["ok"] for row in bench._fault["rows"]] == [True, False]
        ask(bench, "save", path=str(tmp_path / "cured.pte"), cure=0)
        monkeypatch.chdir(tmp_path)
        with pytest.warns(UserWarning, match="attention="):
            exec(ask(bench, "cure_to_python", row=0)["result"], {"g": bench.graph, "lab": lab})
        for name in ("cured.pte", "model.pte"):
            with lab.native(name, runner.path) as program:
                assert_close(program(x), x.sigmoid())
    finally:
        runner.close()
    bench.set(storage="texture")
    assert not bench._fault and "other settings" in ask(bench, "cure_to_python", row=0)["error"]
