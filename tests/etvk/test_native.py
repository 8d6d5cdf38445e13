"""`native`, on stand-ins for the runner and for adb.

The wheel's runtime has no Vulkan back end, so the graphs are exported with every op on the CPU.
"""

import json
import os
import sys
import time
import tracemalloc
import types

import pytest
import torch
from pte_exports import Module, lower
from stand_ins import StandInAdb, StandInRunner
from support import assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.etvk.runtime import observation
from etvk_lab.runtime.calls import Signature

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")]
ON_CPU = {"partitioner": {"operator_allowlist": []}}


@pytest.fixture
def runner(tmp_path):
    stand_in = StandInRunner(tmp_path / "my runner; touch $HOME'x")
    yield stand_in
    stand_in.close()


@pytest.fixture
def adb(tmp_path, monkeypatch):
    stand_in = StandInAdb(tmp_path / "adb")
    monkeypatch.setenv("PATH", f"{stand_in.home}{os.pathsep}{os.environ['PATH']}")
    return stand_in


def plain(x):
    return (x.sin() * 3).cumsum(1)


@pytest.fixture(scope="module")
def plain_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "a model, $(touch y).pte"
    dynamic = (({0: torch.export.Dim("S", max=9)},),)
    module = Module(lambda self, x: plain(x))
    program = torch.export.export(module, (torch.randn(3, 5),), dynamic_shapes=dynamic)
    return lower(path, program, partitioned=False)


def chain():
    graph = lab.Graph()
    x = graph.input("x", (3, 5))
    for op in ("abs", "neg", "sin", "tanh", "exp"):
        x = graph.op(op, x)
    graph.output(x)
    return graph


def has_ended(pid):
    for _ in range(1000):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        time.sleep(0.01)
    return False


def test_a_file_runs_as_it_is_and_at_smaller_sizes(runner, plain_file):
    with lab.native(plain_file, runner.path) as program:
        for rows in (9, 1, 4):
            x = torch.randn(5, rows).T * 100
            assert_close(program(x), plain(x))
        with pytest.raises(lab.LabError, match="from 1 to 9"):
            program(torch.randn(10, 5))
    assert runner.models[0] == plain_file.read_bytes()
    assert os.getpid() not in runner.pids
    with pytest.raises(lab.LabError, match="closed"):
        program(x)


def test_a_phone_gets_each_file_once_and_is_left_clean(runner, adb, plain_file):
    with lab.native(plain_file, runner.path, adb=True) as program:
        assert "Model 9 (A1)" in program.device
        first, second = torch.randn(2, 9, 5)
        for x in (first, first, second):
            assert_close(program(x), plain(x))
    assert [name.rpartition(".")[2] for name in adb.pushed] == [
        "executor_runner",
        "pte",
        "bin",
        "bin",
    ]
    assert not list(adb.phone.iterdir())

    lab.native(plain_file, runner.path, adb="A1")(first)  # and so it is if the program is dropped
    assert not list(adb.phone.iterdir())


@pytest.mark.parametrize(
    ("attached", "choice", "message"),
    [
        ((), True, "No phone is ready"),
        (("A1\tunauthorized",), True, "(?s)No phone is ready.*unauthorized"),
        (("A1\tdevice", "B2\tdevice"), True, "(?s)several phones.*A1.*B2"),
        (("A1\tdevice",), "B2", "'B2' is not ready"),
    ],
)
def test_there_must_be_one_phone(runner, adb, plain_file, attached, choice, message):
    adb.attach(*attached)
    with pytest.raises(lab.LabError, match=message):
        lab.native(plain_file, runner.path, adb=choice)


def test_a_serial_may_hold_spaces_and_come_from_the_environment(
    runner, adb, plain_file, monkeypatch
):
    wireless = "adb-R5C (2)._adb-tls-connect._tcp"
    adb.attach(f"{wireless}\tdevice")
    assert wireless in lab.native(plain_file, runner.path, adb=True).device
    adb.attach("A1\tdevice", f"{wireless}\tdevice")
    monkeypatch.setenv("ANDROID_SERIAL", wireless)
    assert wireless in lab.native(plain_file, runner.path, adb=True).device
    assert "(A1)" in lab.native(plain_file, runner.path, adb="A1").device


def test_fits_asks_the_phone(adb):
    file, limits = lab.data_file("pte/convnet.pte"), {"maxImageDimension3D": 2048.0}
    printed = adb.home / "gpu-vkjson"
    printed.write_text(json.dumps({"devices": [{"properties": {"limits": limits}}]}))
    assert lab.fits(file, adb=True).empty
    assert set(lab.fits(lab.data_file("pte/to_dtype.pte"), adb="A1")["limit"]) >= {"fp16"}
    printed.write_text("Can't find service: gpu")
    with pytest.raises(lab.LabError, match="no Vulkan device.*find service"):
        lab.fits(file, adb=True)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_runner_that_prints_without_end_takes_little_memory(plain_file, tmp_path):
    loud = script(tmp_path / "loud", "yes E again | head -c 50000000; echo; echo F last; exit 1")
    program = lab.native(plain_file, loud)
    tracemalloc.start()
    with pytest.raises(lab.LabError, match="F last"):
        program(torch.ones(9, 5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_a_runner_gets_the_environments_vulkan_loader(plain_file, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libvulkan.so.1").write_text("the loader")
    (tmp_path / "lib" / "libstdc++.so.6").write_text("not for the runner")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    looking = script(tmp_path / "looking", 'cat "$LD_LIBRARY_PATH"/lib*; exit 1')
    with pytest.raises(lab.LabError, match="said:\nthe loader$"):
        lab.native(plain_file, looking)(torch.ones(9, 5))


def test_a_phone_that_is_unplugged_gives_adbs_message(runner, adb, plain_file):
    with lab.native(plain_file, runner.path, adb=True) as program:
        adb.attach()
        with pytest.raises(lab.LabError, match="device not found"):
            program(torch.ones(9, 5))


def test_an_abort_on_a_phone_is_told_from_its_log(runner, adb, plain_file):
    runner.rewrite = lambda model: model.replace(b"aten::sin", b"aten::nil")
    with pytest.raises(lab.LabError, match="status 134.*Model 9.*\nF .*0x:?14"):
        lab.native(plain_file, runner.path, adb=True)(torch.ones(9, 5))


@pytest.mark.parametrize("on_phone", [False, True])
def test_a_runner_that_hangs_is_ended(runner, adb, plain_file, on_phone):
    with lab.native(plain_file, runner.path, adb=on_phone) as program:
        runner.hangs, program._session.runner.timeout = True, 1
        with pytest.raises(lab.LabError, match="did not finish in 1 s"):
            program(torch.ones(9, 5))
        assert all(map(has_ended, runner.pids))


def test_what_is_missing_is_named(runner, plain_file, tmp_path):
    faults = [
        ({}, "no Vulkan back end.*runner="),
        ({"adb": True}, "needs runner="),
        ({"runner": tmp_path / "none"}, "no runner at"),
        ({"runner": runner.path, "timeout": 0}, "positive number"),
        ({"runner": runner.path, "storag": "buffer"}, "Did you mean 'storage'"),
    ]
    for arguments, message in faults:
        with pytest.raises(lab.LabError, match=message):
            lab.native(plain_file, **arguments)
    with pytest.raises(lab.LabError, match="Cannot start"):
        lab.native(plain_file, plain_file)(torch.ones(9, 5))


def test_the_installed_runtime_is_used_if_it_has_vulkan(plain_file, monkeypatch):
    from executorch.runtime import Runtime

    registry = types.SimpleNamespace(registered_backend_names=["VulkanBackend"])
    monkeypatch.setattr(Runtime.get(), "backend_registry", registry)
    x = torch.randn(4, 5)
    assert_close(lab.native(plain_file)(x), plain(x))


def test_a_file_may_take_and_return_channels_last(runner, tmp_path):
    x = torch.randn(2, 3, 4, 5)
    example = x.contiguous(memory_format=torch.channels_last)
    program = torch.export.export(Module(lambda self, x: (x.sin(), x.contiguous())), (example,))
    path = lower(tmp_path / "m.pte", program, partitioned=False)
    assert_close(lab.native(path, runner.path)(x), (x.sin(), x))


def test_a_part_of_a_file_or_one_with_new_weights_is_exported_again(runner, tmp_path):
    def sent(graph):
        with pytest.raises(lab.LabError, match="status 134"):  # the stand-in has no Vulkan
            lab.native(graph, runner.path)(x)
        (tmp_path / "sent.pte").write_bytes(runner.models[-1])
        return on_vulkan(lab.load(tmp_path / "sent.pte"))

    part, x = lab.load(lab.data_file("native/mixed.pte"), delegate=1), torch.randn(2, 8)
    assert_close(sent(part)(x), on_vulkan(part)(x))
    edited, x = lab.load(lab.data_file("pte/cpu_fallback.pte")), torch.randn(3, 12)
    edited["linear.weight"].data.neg_()
    assert_close(sent(edited)(x), on_vulkan(edited)(x))


def test_a_graph_runs_with_dims_scalars_and_a_written_input(runner):
    length, table = lab.Dim("S", max=4), torch.randn(9, 3)
    graph = lab.Graph()
    x, total = graph.input("x", (2 * length + 1, 3)), graph.input("total", (3,))
    start = graph.scalar("start", min=0, max=7)
    rows = graph.op("slice", graph.constant("table", table), 0, start, graph.op("add", start, 2))
    graph.op("copy_", total, graph.op("sum", x, [0]))
    graph.output(graph.op("cat", [x, rows]), graph.op("add", start, length))
    program = lab.native(graph, runner.path, **ON_CPU)
    for count, first in ((3, 7), (9, 0)):
        given, written = torch.randn(count, 3), torch.full((3,), torch.nan)
        found = program(given, written, first)
        assert_close(found, (torch.cat([given, table[first : first + 2]]), first + count // 2))
        assert_close(written, given.sum(0))


@pytest.mark.parametrize("on_phone", [False, True])
def test_state_carries_between_calls_or_it_says_why_not(runner, adb, on_phone):
    graph = lab.Graph()
    total = graph.state("total", (3,), initial=torch.ones(3))
    x = graph.input("x", (lab.Dim("S", max=4), 3))
    graph.assign(total, graph.op("add", total, graph.op("sum", x, [0])))
    graph.output(graph.op("neg", total))
    x = torch.randn(2, 3)
    with lab.native(graph, runner.path, adb=on_phone, **ON_CPU) as program:
        for calls in (1, 2):
            assert_close(program(x), -1 - calls * x.sum(0))
        with pytest.raises(lab.LabError, match="same shapes"):
            program(x[:1])
        if not on_phone:
            assert program.check(x).ok
        assert_close(program(x), -1 - 3 * x.sum(0))
        program.reset()
        assert_close(program(x[:1]), -1 - x[0])

        program.reset()
        program._session.runner.has_server_mode = False
        assert_close(program(x), -1 - x.sum(0))
        with pytest.raises(lab.LabError, match="cannot carry state"):
            program(x)
    assert all(map(has_ended, runner.pids))


def test_a_profile_comes_from_the_runners_dump(runner, adb, plain_file):
    runner.dump = lab.data_file("native/mixed.etdp")
    profile = lab.native(runner.dump.with_suffix(".pte"), runner.path, adb=True).profile()
    assert "Model 9" in profile.device and profile.dispatch_count == 6

    runner.dump = None
    with pytest.raises(lab.LabError, match="no shader events"):
        lab.native(plain_file, runner.path).profile()
    runner.lacks = ("etdump_path",)
    with pytest.raises(lab.LabError, match="EXECUTORCH_ENABLE_EVENT_TRACER"):
        lab.native(plain_file, runner.path).profile()


def test_check_names_a_wrong_kernel_and_cuts_it_out(runner):
    program, x = lab.native(chain(), runner.path, **ON_CPU), torch.randn(3, 5)
    report = program.check(x)
    assert report.ok and report.table["own_error"].notna().all()
    with pytest.raises(lab.LabError, match="No node is to blame"):
        report.minimal()

    runner.rewrite = lambda model: model.replace(b"aten::sin", b"aten::cos")
    report = program.check(x)
    assert report.first_bad == "sin" and list(report.table["ok"]) == [1, 1, 0, 1, 1]
    assert report.table["total_error"].iloc[-1] > 0.1 and "sin" in report._repr_html_()
    minimal = report.minimal()
    assert [node.name for node in minimal.nodes] == ["sin"]
    assert_close(lab.compile(minimal).example_inputs(), [-x.abs()])


@pytest.mark.parametrize(("positions", "left_out"), [([0], 0), ([0, 1], 0), ([1], 2), ([0, 2], 2)])
def test_what_depends_on_unwritten_cache_rows_is_not_judged(positions, left_out):
    """The stand-in cannot run ET-VK's attention, so this asks what the search would leave out."""
    graph, shape = lab.Graph(), (1, 1, 1, 4)
    q, k, v = (graph.input(name, shape) for name in "qkv")
    caches = [graph.state(name, (1, 3, 1, 4)) for name in ("keys", "values")]
    position = graph.scalar("position", min=0, max=2)
    attention = graph.op("sdpa_with_kv_cache", q, graph.op("neg", k), v, *caches, position, 1)
    graph.output(graph.op("sin", attention))
    calls = [Signature(graph, graph).bind([*torch.randn(3, *shape), at]) for at in positions]
    assert observation.undefined(graph, calls) == set([attention, *graph.outputs][:left_out])


def test_check_bisects_for_a_fault_that_returning_everything_hides(runner):
    def wrong_if_fused(model):
        from executorch.exir._serialize._program import deserialize_pte_binary

        outputs = deserialize_pte_binary(model).program.execution_plan[0].outputs
        fused = len(outputs) == 1 and b"aten::sin" in model
        return model.replace(b"aten::tanh", b"aten::cosh") if fused else model

    runner.rewrite = wrong_if_fused
    report = lab.native(chain(), runner.path, **ON_CPU).check()
    assert report.first_bad == "tanh" and "only after sin" in repr(report)
    assert [node.name for node in report.minimal().nodes] == ["sin", "tanh"]


def test_check_finds_the_node_that_the_runtime_fails_on(runner):
    runner.rewrite = lambda model: model.replace(b"aten::sin", b"aten::nil")
    program = lab.native(chain(), runner.path, **ON_CPU)
    with pytest.raises(lab.LabError, match="status 134.*\nF .*0x:?14") as failure:
        program(torch.ones(3, 5))
    assert "progress" not in str(failure.value)
    report = program.check()
    assert report.first_bad == "sin" and "the runtime fails on it" in repr(report)
    assert list(report.table["note"][3:]) == ["not reached"] * 2
    assert len(report.minimal().nodes) == 1


def test_check_blames_no_node_if_nothing_runs(runner):
    graph = lab.Graph()
    graph.output(graph.op("neg", graph.input("x", (3,))))
    with pytest.raises(lab.LabError, match="simplest model"):
        lab.native(graph, runner.path).check()  # the stand-in has no Vulkan back end


def test_a_file_with_another_back_end_runs_and_is_checked_round_it(runner, tmp_path, monkeypatch):
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    from etvk_lab.etvk.pte import lowering

    def model(x):
        return x.cumsum(1).sigmoid().sinh()

    x = torch.randn(3, 5)
    program = torch.export.export(Module(lambda self, x: model(x)), (x,))
    edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (tmp_path / "m.pte").write_bytes(edge.to_executorch().buffer)
    monkeypatch.setattr(lowering, "_partitioner_options", lambda *_: ON_CPU["partitioner"])
    program = lab.native(tmp_path / "m.pte", runner.path)
    assert_close(program(x), model(x))
    runner.rewrite = lambda model: model.replace(b"aten::sinh", b"aten::cosh")
    report = program.check(x)
    assert report.first_bad == "sinh"
    assert_close(report.minimal().inputs[0].data, x.cumsum(1).sigmoid())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A graph that has a real dump, and an export of it that the stand-in can run."""
    graph, path = lab.load(lab.data_file("pte/cpu_fallback.pte")), tmp_path_factory.mktemp("cpu")
    graph.to_pte(path / "m.pte", **ON_CPU)
    return graph, lab.data_file("native/cpu_fallback.etdp"), (path / "m.pte").read_bytes()


def test_a_sweep_puts_the_lab_and_the_runner_side_by_side(runner, adb, recorded):
    graph, runner.dump, on_cpu = recorded
    runner.rewrite = lambda model: on_cpu
    table = lab.sweep(graph, runner=[None, runner.path], adb=True, timeout=60, progress=False)
    assert table["error"].isna().all() and "Model 9" in table["device"][1]
    assert table["gpu_ms"][1] == lab.read_etdump(runner.dump, graph).gpu_ms != table["gpu_ms"][0]
    assert list(table["cpu_nodes"]) == [0, 1] and not list(adb.phone.iterdir())
    with pytest.raises(lab.LabError, match="adb= needs runner="):
        lab.sweep(graph, adb=True)


def test_the_workbench_pins_its_own_run_beside_the_runners(runner, recorded):
    graph, runner.dump, on_cpu = recorded
    runner.rewrite = lambda model: on_cpu
    bench = lab.Workbench(graph)
    own, run = bench.run, bench.run_native(runner.path)
    assert bench.pins == [own] and run.check.ok and "in ExecuTorch" in run.profile.device
    bench.pin()
    assert list(bench.compare()["dispatches"]) == [len(own.dispatches), 8]
    bench.close()
