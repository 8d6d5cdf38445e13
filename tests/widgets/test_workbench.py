"""The Workbench from Python, and through the requests that its page sends."""

import base64
import gc
import itertools
import re
import threading
from dataclasses import replace
from xml.etree import ElementTree

import psutil
import pytest
import torch
from support import ask

import etvk_lab as lab
from etvk_lab.gpu.device import live_objects
from etvk_lab.widgets.workbench import worker
from etvk_lab.widgets.workbench.runs import difference

pytest.importorskip("anywidget", reason="a bare GPU host has no widgets")
from etvk_lab.models.presets import PRESETS


@pytest.fixture
def bench():
    workbench = lab.Workbench()
    yield workbench
    workbench.close()


def small_graph():
    graph = lab.Graph()
    x = graph.input("x", (1, lab.Dim("S", max=30), 6))
    graph.output(graph.op("sigmoid", graph.op("mul", x, 3.0)))
    return graph


def test_toggles_reach_the_device_and_undo_takes_them_back(bench):
    graph = small_graph()
    bench.graph = graph
    assert (bench.options, bench.sizes) == ({"attention": "staged"}, {"S": 16})
    assert set(bench.run.tensors["storage"]) == {"buffer"}
    bench.set(storage="texture", pad={"S": 8}, S=5)
    assert set(bench.run.tensors["storage"]) == {"texture"}
    assert set(bench.run.tensors["padded_shape"]) == {(1, 32, 8)}
    assert bench.profile.sizes["S"] == 5 and bench.check.ok
    bench.undo()
    assert set(bench.run.tensors["storage"]) == {"buffer"}
    bench.redo()
    assert bench.options["storage"] == "texture" and graph.options == {}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"storge": "x"}, "'storage'"), ({"storage": "disk"}, "disk"), ({"S": 31}, "1 to 30")],
)
def test_bad_settings_change_nothing(bench, settings, reason):
    bench.graph = small_graph()
    with pytest.raises(lab.LabError, match=reason):
        bench.set(precision="fp16", **settings)
    assert (bench.options, bench.sizes) == ({"attention": "staged"}, {"S": 16})


def test_a_position_stops_where_the_cache_does(bench):
    bench.automatic = False
    bench.graph = lab.llama_block(context=100)
    bench.set(pos=84)
    assert bench._controls["sliders"][1]["max"] == 84
    bench.set(S=64)
    assert bench.sizes == {"S": 64, "pos": 36}


def test_a_position_in_a_tensor_gets_a_slider_and_sizes_start_valid(bench):
    graph = lab.Graph()
    x = graph.input("x", (1, lab.Dim("S", max=64), 2, 4))
    pos = graph.op("select_as_symint", graph.input("where", (1,), torch.int64))
    graph.op("update_cache", x, graph.state("cache", (1, 10, 2, 4)), pos)
    bench.graph = graph
    assert bench.sizes == {"S": 10, "where": 0}
    bench.set(S=3, where=7)
    assert bench._controls["sliders"][1]["max"] == 7
    assert bench.profile.sizes["select_as_symint"] == 7 and bench.check.ok


def test_a_failure_shows_in_the_widget_and_raises_in_python(bench):
    bench.graph = small_graph()
    bench.set(fuse={"no_such_rule"})
    with pytest.raises(lab.LabError, match="no_such_rule"):
        bench.run  # noqa: B018
    assert "no_such_rule" in bench._status["error"] and not bench._results
    bench.undo()
    assert bench.check.ok and not bench._status["error"]
    assert "no request" in ask(bench, "_edit")["error"]


def test_cancel_drops_a_run_and_the_next_one_works(bench, monkeypatch):
    started, resumed = threading.Event(), threading.Event()

    def held(graph, **options):
        started.set()
        resumed.wait(60)
        return lab.compile(graph, **options)

    monkeypatch.setattr(worker, "compile", held)
    bench.graph = small_graph()
    assert started.wait(60) and bench._status["label"] == "Compiling"
    bench.cancel()
    resumed.set()
    bench.wait()
    assert not (bench._results or bench._status["label"] or bench._status["error"])
    assert bench.check.ok


def test_cpu_nodes_and_wrong_results_are_named(bench):
    graph = lab.Graph()
    large = graph.op("mul", graph.input("x", (4, 8)), 1e6, name="large")
    graph.output(graph.op("aten.special_bessel_j0", large, name="bessel"))
    bench.graph = graph
    bench.set(precision="fp16")
    for colouring in ("memory", "error", "runs on", "plain"):
        ask(bench, "colour", colouring=colouring)
        assert ">CPU<" in bench._canvas["svg"]
    assert bench._results["verdict"]["node"] == "large"
    assert [entry["node"] for entry in bench._results["on_cpu"]] == ["bessel"]


def test_inspecting_a_tensor(bench):
    bench.graph = small_graph()
    ask(bench, "select", name="mul")
    assert bench._inspector["partners"] == ["sigmoid"] and 'class="fused"' in bench._canvas["svg"]
    x = torch.tensor(
        [list(map(float, row)) for row in ask(bench, "values", name="x")["result"]["rows"]]
    )
    values = ask(bench, "values", name="mul")["result"]
    shown = torch.tensor([list(map(float, row)) for row in values["rows"]])
    torch.testing.assert_close(shown, 3 * x, rtol=0.02, atol=0)
    assert "fused away" in values["notes"][0]
    ask(bench, "layout", name="mul", storage="texture", pad=[1, 16, 1])
    assert "texture of [1, 32, 8]" in bench._inspector["value"]["stored"]
    assert "image3D" in ask(bench, "shader", index=0)["result"]


def test_pins_are_compared_with_their_noise(bench):
    bench.graph = small_graph()
    first = bench.pin()
    bench.set(fuse=False)
    bench.pin()
    table = bench.compare()
    assert list(table["fuse"]) == [True, False] and list(table["dispatches"]) == [1, 2]
    assert "storage" not in table and bench._comparison["columns"] == ["Pin 1", "Pin 2"]
    ask(bench, "restore", name="Pin 1")
    assert bench.graph is first.graph

    def timed(milliseconds, spread):
        return replace(first.profile, gpu_ms=milliseconds, gpu_spread_ms=spread)

    assert str(difference(timed(10, 2), timed(13, 2))) == "within the noise"
    assert str(difference(timed(10, 0), timed(10.3, 0))) == "within the noise"
    assert str(difference(timed(10, 1), timed(13, 1))) == "1.3× slower"
    assert str(difference(timed(10, 1), timed(5, 1))) == "2× faster"


def test_files_and_python_carry_the_graph_and_its_options(bench, tmp_path):
    bench.graph = small_graph()
    bench.set(storage="texture")
    path = tmp_path / "graph.etvk"
    path.write_text("precious")
    with pytest.raises(lab.LabError, match="exists"):
        bench.save(path)
    assert ask(bench, "save", path=str(tmp_path / "graph"))["result"]["exists"]
    assert "graph.etvk" in ask(bench, "open", path=str(path))["error"]
    assert path.read_text() == "precious" and bench.check.ok
    bench.save(path, overwrite=True)
    bench.graph = lab.Graph()
    bench.load(path)
    assert repr(bench.graph) == repr(small_graph()) and bench.options["storage"] == "texture"
    scope = {}
    exec(bench.to_python(), scope)
    assert repr(scope["g"]) == repr(bench.graph) and scope["program"].options.storage == "texture"


def test_sizes_are_checked_undone_and_saved(bench, tmp_path):
    bench.automatic = False
    bench.graph = lab.llama_block()
    bench.set(S=5, pos=100)
    for position in (124, -1):
        with pytest.raises(lab.LabError, match=f"cannot run at S = 5, pos = {position}"):
            bench.set(pos=position)
    bench.set(S=64)
    bench.undo()
    assert bench.sizes == {"S": 5, "pos": 100}
    assert ask(bench, "save", path=str(tmp_path / "v1.5"))["result"]["path"].endswith("5.etvk")
    bench.graph = small_graph()
    assert "error" not in ask(bench, "open", path=str(tmp_path / "v1.5"))
    assert bench.sizes == {"S": 5, "pos": 100}


def test_a_scalar_may_have_an_options_name(bench):
    graph = small_graph()
    graph.scalar("align")
    bench.automatic, bench.graph = False, graph
    ask(bench, "option", name="align", value=8)
    ask(bench, "resize", name="align", value=3)
    assert (bench.options["align"], bench.sizes["align"]) == (8, 3)


def test_a_changed_weight_or_file_makes_the_program_again(bench, tmp_path, monkeypatch):
    graph, weight = lab.Graph(), torch.ones(3, 4)
    graph.output(graph.op("linear", graph.input("x", (2, 4)), weight, name="y"))
    monkeypatch.setattr(graph.nodes[0].op, "files", [tmp_path])
    bench.graph = graph
    first = bench.pin()
    assert bench.run is first
    weight.zero_()
    second = bench.pin()
    assert second is not first and second.check.ok
    assert "from 0 to 0" in ask(bench, "values", name="y")["result"]["summary"]
    program = bench._experiment.worker.held[1]
    (tmp_path / "linear.glsl").write_text("// edited")
    assert bench.pin() is not second and bench._experiment.worker.held[1] is not program
    table = bench.compare()
    assert list(table["weights"]) == ["version 1", "version 2", "version 2"]
    assert list(table["linear shader"]) == ["version 1", "version 1", "version 2"]


def test_a_sweep_shows_the_steps_of_padding(bench):
    bench.graph = small_graph()
    bench.pin()
    bench.set(pad={"S": 4})
    table = bench.sweep("S", up_to=6).set_index("curve")
    row = 2 * 6 * 4  # of the input and the output, in bytes
    assert list(table.loc["Pin 1", "activation_bytes"]) == [row * n for n in range(1, 7)]
    assert list(table.loc["Now", "activation_bytes"]) == [row * n for n in (4, 4, 4, 4, 8, 8)]
    assert (table["gpu_ms"] > 0).all() and set(table["device"]) == {bench.profile.device}
    for name, up_to in (("T", None), ("S", 31)):
        with pytest.raises(lab.LabError):
            bench.sweep(name, up_to)


def test_the_static_picture_has_the_plots_and_the_device(bench):
    bench.graph = small_graph()
    device = bench.profile.device
    html = bench._repr_mimebundle_()[0]["text/html"]
    svg = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]+)', html)[1]))
    assert "sigmoid" in " ".join(svg.itertext())
    text = re.sub("<[^>]*>", " ", html)
    assert device[:20] in text and "Latency per dispatch" in text and "Matches PyTorch" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PRESETS if name != "Empty graph"])
def test_presets_run_on_vulkan(bench, name):
    assert "error" not in ask(bench, "preset", name=name)
    assert bench.check.ok and not bench.run.on_cpu


@pytest.mark.slow
def test_two_hundred_toggles_leak_nothing(bench):
    bench.graph = small_graph()
    toggles = itertools.cycle(itertools.product(("buffer", "texture"), (True, False)))

    def after(count):
        for storage, fuse in itertools.islice(toggles, count):
            bench.set(storage=storage, fuse=fuse)
            assert bench.check.ok
        assert bench.traffic.bytes_moved
        gc.collect()
        return +live_objects, psutil.Process().memory_info().rss

    objects, resident = after(20)
    later_objects, later_resident = after(200)
    assert later_objects == objects
    assert later_resident - resident < 8 * 2**20
    bench.close()
    assert live_objects["Memory"] < objects["Memory"]


def test_a_copy_of_a_shader_is_edited_and_measured(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench.graph = small_graph()
    bench.wait()
    file = tmp_path / ask(bench, "edit_shader", index=0)["result"]
    assert file.name == "pointwise.glsl" and bench.check.ok
    edited = file.read_text().replace("column, results)", "column, -results)")
    file.write_text(edited)
    ask(bench, "refresh")
    assert "-results" in ask(bench, "shader", index=0)["result"] and not bench.check.ok
    ask(bench, "edit_shader", index=0)
    assert file.read_text() == edited
    bench.save("bench.etvk")
    assert lab.load("bench.etvk").options["shaders"] == "edited_shaders"
