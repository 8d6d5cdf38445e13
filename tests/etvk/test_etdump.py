"""ETDumps that ExecuTorch's own Vulkan runtime recorded."""

import json
import math
import random
import re

import pytest
import torch

import etvk_lab as lab
from etvk_lab.etvk.pte.gaps import short_name


def dump(name):
    return lab.data_file(f"native/{name}.etdp")


def model(name):
    return lab.data_file(f"{'native' if name == 'mixed' else 'pte'}/{name}.pte")


@pytest.mark.parametrize(
    ("name", "shaders", "microseconds"), [("cpu_fallback", 8, 2082.5), ("convnet", 12, 1790.8)]
)
def test_the_times_are_the_dumps_without_the_warm_up(name, shaders, microseconds):
    graph = lab.load(model(name))
    profile = lab.read_etdump(dump(name), graph)
    runs = profile.events.groupby("run")["us"]
    assert list(runs.count()) == [shaders] * 3
    assert runs.sum()[2] == pytest.approx(microseconds, abs=0.05)
    assert 1000 * profile.gpu_ms == pytest.approx(runs.sum()[1:].mean())
    assert profile.wall_ms > profile.gpu_ms and f"{name}.etdp" in profile.device
    for row in profile.events.itertuples():
        assert (row.node is None) == ("nchw" in row.kernel)
        assert row.node is None or row.node in {node.name for node in graph.nodes}


def test_each_delegate_has_its_own_nodes_and_the_cpu_shows(tmp_path):
    profile = lab.read_etdump(dump("cpu_fallback"), model("cpu_fallback"), device="a phone")
    work = profile.table.query("kind in ('shader', 'cpu')")
    assert list(work["node"]) == ["linear", "relu", "cumsum", "linear_1", "tanh"]
    assert list(profile.table["kind"]).count("copy") == 4
    assert "8 dispatches, on a phone" in repr(profile) and "cumsum" in profile._repr_html_()
    assert profile.plot().axes
    profile.to_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 13


def test_the_first_run_at_each_shape_is_a_warm_up():
    profile = lab.read_etdump(dump("llama_kv"), model("llama_kv"))
    assert list(profile.events.groupby("run")["warm_up"].first()) == [True, True, False, False]
    assert profile.gpu_ms < 20  # the step that compiled the decoding shaders took 329 ms
    assert profile.table.query("node == 'sdpa_with_kv_cache'").shape[0] == 5


@pytest.mark.parametrize("name", ["convnet", "cpu_fallback", "llama_kv", "mixed"])
def test_a_dump_from_before_1_5_is_matched_by_order(name, tmp_path):
    """Its events differ only in lacking `delegate_node_id`."""
    content = dump(name).read_bytes()
    older = re.sub(rb'"delegate_node_id": \d+, ', lambda field: b" " * len(field[0]), content)
    assert older != content
    (tmp_path / "older.etdp").write_bytes(older)
    table = lab.read_etdump(tmp_path / "older.etdp", model(name)).table
    assert table.equals(lab.read_etdump(dump(name), model(name)).table)
    with pytest.raises(lab.LabError, match="another model"):
        lab.read_etdump(tmp_path / "older.etdp", model("mlp_texture"))


def test_a_dump_comes_with_the_memory_that_etvk_allocates():
    """The real runtime allocates 184,432 bytes on lavapipe, which pads these tiny images."""
    memory = lab.read_etdump(dump("llama_kv"), model("llama_kv")).memory
    graph = lab.load(model("llama_kv"))
    assert memory.computed and "computed" in repr(memory) and memory.plot().axes
    assert 0.75 * 184_432 < memory.peak_bytes == memory.by_kind.sum() < 184_432
    assert memory.by_kind["caches"] == sum(4 * math.prod(v.shape) for v in graph.states)
    scores = memory.table[memory.table["name"].str.endswith(("(scores)", "(probabilities)"))]
    assert len(scores) == 4 and scores["offset"].nunique() == 2  # both layers use the same two
    assert memory.saved_bytes > 0
    assert {"apply_rotary_emb.0", "apply_rotary_emb.1"} <= {*memory.table["name"]}


def test_memory_is_computed_for_an_attention_that_has_no_cache_of_its_own(monkeypatch):
    """ET-VK also has `llama.custom_sdpa`, which this file's attention is made to pass for."""
    monkeypatch.setattr(
        "etvk_lab.etvk.pte.memory.short_name",
        lambda op: short_name(op).replace("sdpa_with_kv_cache", "custom_sdpa"),
    )
    memory = lab.read_etdump(dump("llama_kv"), model("llama_kv")).memory
    assert memory.by_kind["caches"] == 0 < memory.by_kind["activations"]


def test_each_shader_has_its_bandwidth():
    table = lab.read_etdump(dump("convnet"), model("convnet")).table
    shaders = table.query("kind != 'copy'").set_index("kernel")
    assert shaders["bytes"]["binary_add_texture3d_float"] == 3 * 10 * 5 * 5 * 4
    assert shaders["bytes"].iloc[0] == 2 * 3 * 19 * 17 * 4
    assert list(shaders["gb_per_s"]) == pytest.approx(list(shaders["bytes"] / shaders["us"] / 1e3))
    attention = lab.read_etdump(dump("llama_kv"), model("llama_kv")).table
    rates = attention.query("node == 'sdpa_with_kv_cache'")["gb_per_s"]
    assert rates.min() == pytest.approx(rates.max()) and rates.min() > 0


def test_a_mixed_file_is_read_whole_or_by_delegate():
    whole = lab.read_etdump(dump("mixed"), model("mixed")).table
    work = whole.query("kind in ('shader', 'cpu')")
    assert list(work["node"]) == ["linear", "XnnpackBackend", "linear_1"]
    part = lab.read_etdump(dump("mixed"), lab.load(model("mixed"), delegate=1)).table
    assert list(part["us"]) == list(whole["us"][-5:])


@pytest.mark.slow
def test_a_hand_built_graph_gets_its_own_names():
    """It exports to the calls of cpu_fallback.pte."""
    loaded, graph = lab.load(model("cpu_fallback")), lab.Graph()
    x = graph.op("linear", graph.input("x", (3, 12)), torch.ones(16, 12), torch.ones(16), name="a")
    x = graph.op("cumsum", graph.op("relu", x, name="b"), 1, name="c")
    x = graph.op("linear", x, *(v.data for v in loaded.nodes[3].inputs[1:]), name="d")
    graph.output(graph.op("tanh", x, name="e"))
    table = lab.read_etdump(dump("cpu_fallback"), graph).table
    assert list(table.query("kind in ('shader', 'cpu')")["node"]) == list("abcde")


@pytest.mark.parametrize(
    ("recorded", "given"),
    [("convnet", "cpu_fallback"), ("cpu_fallback", "mixed"), ("convnet", "mlp_texture")],
)
def test_a_dump_of_another_model_is_refused(recorded, given):
    with pytest.raises(lab.LabError, match="another model"):
        lab.read_etdump(dump(recorded), model(given))


def test_a_damaged_dump_is_refused(tmp_path):
    content, graph = dump("cpu_fallback").read_bytes(), lab.load(model("cpu_fallback"))
    path = tmp_path / "damaged.etdp"
    for length in (*range(16), *range(16, len(content), 997), len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(lab.LabError, match=r"damaged\.etdp is .*cut"):
            lab.read_etdump(path, graph)
    path.write_bytes(content.replace(b'{"', b'("'))
    with pytest.raises(lab.LabError, match="no shader events"):
        lab.read_etdump(path, graph)
    with pytest.raises(lab.LabError, match="not an ETDump"):
        lab.read_etdump(model("convnet"), graph)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no run after the warm-up")
def test_a_corrupted_dump_is_read_or_refused(tmp_path):
    """A changed time is still sound, so not all are refused."""
    content, graph = dump("cpu_fallback").read_bytes(), lab.load(model("cpu_fallback"))
    generator, path, refused = random.Random(0), tmp_path / "damaged.etdp", 0
    for _ in range(150):
        damaged = bytearray(content)
        for _ in range(3):
            damaged[generator.randrange(len(content))] ^= generator.choice([1, 2, 16, 255])
        path.write_bytes(damaged)
        try:
            lab.read_etdump(path, graph)
        except lab.LabError:
            refused += 1
    assert 30 < refused < 150


@pytest.mark.slow
def test_the_workbench_shows_a_dump_and_compares_two(tmp_path):
    bench = lab.Workbench(lab.load(model("cpu_fallback")))
    own, drawn = bench.run, bench._canvas["svg"]
    for name in ("before.etdp", "after.etdp"):
        (tmp_path / name).write_bytes(dump("cpu_fallback").read_bytes())
        run = bench.show_etdump(tmp_path / name)
        bench.wait()
        assert bench.pin() is run and name in bench._results["device"]
    assert not bench._status["error"] and bench._canvas["svg"] != drawn
    assert list(run.on_cpu) == ["cumsum"] and bench._results["verdict"]["value"] == "Not checked"
    assert list(bench.compare()["against_first"]) == ["", "within the noise"]
    assert "on the GPU" in bench._still_html()
    assert run.memory.computed and bench._results["peak"]["note"] == "computed"
    assert set(bench.compare()["peak_bytes"]) == {run.profile.memory.peak_bytes}
    assert "(staging)" in bench._results["plots"][1]["bars"]
    assert bench._traffic["note"] == "not counted for ExecuTorch"
    with pytest.raises(lab.LabError, match="another model"):
        bench.show_etdump(dump("convnet"))
    bench.start()
    assert bench.run.profile.device == own.profile.device and bench.check.ok
    bench.close()


@pytest.mark.slow
def test_a_dump_is_not_taken_to_be_at_the_workbenchs_sizes():
    bench = lab.Workbench(lab.load(model("llama_kv")), S=2)
    bench.pin()
    bench.show_etdump(dump("llama_kv"))
    bench.pin()
    table = bench.compare()
    assert list(table["S"]) == [2, "unknown"] and "not comparable" in table["against_first"][1]
    bench.close()
