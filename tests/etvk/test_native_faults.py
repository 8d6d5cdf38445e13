"""`native.check` on faults that hide, and the `workarounds` for them, on a stand-in runner.

Every op runs on the stand-in's CPU. A fault is planted by renaming an op in the file's bytes.
"""

import itertools

import pytest
import torch
from stand_ins import StandInRunner
from support import assert_close

import etvk_lab as lab
from etvk_lab.etvk.pte import forms, replay
from etvk_lab.etvk.pte.to_pte import open_method
from etvk_lab.etvk.runtime import workarounds
from etvk_lab.etvk.runtime.checking import Trial
from etvk_lab.etvk.runtime.diagnosis import Search
from etvk_lab.etvk.runtime.observation import Runs
from etvk_lab.runtime.calls import Signature

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")]
ON_CPU = {"partitioner": {"operator_allowlist": []}}


@pytest.fixture
def runner(tmp_path):
    stand_in = StandInRunner(tmp_path / "runner")
    yield stand_in
    stand_in.close()


def chain(*ops, shape=(3, 5), dtype=torch.float32):
    graph = lab.Graph()
    x = graph.input("x", shape, dtype)
    for op in ops:
        x = graph.op(op, x, -1) if "softmax" in op else graph.op(op, x)
    graph.output(x)
    return graph


def test_a_fault_in_one_run_of_four(runner):
    program, turns = (
        lab.native(chain("abs", "sin", "tanh"), runner.path, **ON_CPU),
        itertools.count(),
    )
    runner.rewrite = lambda m: m.replace(b"aten::sin", b"aten::cos") if next(turns) % 4 == 2 else m
    report = program.check()
    assert report.first_bad == "sin" and "runs differ: 3 of 12" in report.problem
    assert "export is at fault" not in report.problem
    assert report.minimal().export_options == ON_CPU
    with pytest.raises(lab.LabError, match="runs must be"):
        program.check(runs=0)


def test_a_fault_only_below_the_largest_size(runner):
    graph = chain("sin", "tanh", shape=(lab.Dim("S", max=8), 5))
    program = lab.native(graph, runner.path, **ON_CPU)

    def wrong_if_smaller(model):
        from executorch.exir._serialize._program import deserialize_pte_binary

        plan = deserialize_pte_binary(model).program.execution_plan[0]
        x = plan.values[plan.inputs[0]].val
        is_resized = x.shape_dynamism and x.sizes[0] < 8
        return model.replace(b"aten::sin", b"aten::cos") if is_resized else model

    runner.rewrite = wrong_if_smaller
    report = program.check(torch.randn(8, 5), runs=1)
    assert report.first_bad == "sin" and report.problem.startswith("at S = 5, though not")
    small = report.minimal()
    assert len(small.nodes) == 1 and small.inputs[0].data.shape == (5, 5) and "S" in small.dims


def test_smaller_sizes_are_left_out_if_the_export_has_fixed_the_dim(runner, monkeypatch):
    monkeypatch.setattr(replay, "_dim", lambda size: torch.export.Dim.STATIC)
    with pytest.warns(UserWarning, match="takes it only at"):
        program = lab.native(chain("sin", shape=(lab.Dim("S", max=8), 5)), runner.path, **ON_CPU)
    assert program.check(runs=1).ok


def test_a_wrong_index_gives_a_report(runner):
    graph = lab.Graph()
    places = graph.op("bitwise_and", *(graph.input(name, (4,), torch.int64) for name in "ab"))
    graph.output(graph.op("embedding", torch.randn(4, 3), places))
    program = lab.native(graph, runner.path, **ON_CPU)
    runner.rewrite = lambda model: model.replace(b"bitwise_and", b"bitwise_xor")
    report = program.check(torch.tensor([1, 2, 3, 99]), torch.full((4,), 3), runs=1)
    assert report.first_bad == "bitwise_and"


def test_the_export_is_blamed_if_the_file_is_wrong_in_the_lab_too(runner, monkeypatch):
    monkeypatch.setattr(forms, "decomposed", lambda node: lambda x: x.clamp(max=50).sin())
    program = lab.native(chain("sin"), runner.path, decompose=["sin"], **ON_CPU)
    report = program.check(torch.full((3, 5), 60.0), runs=1)
    assert report.first_bad == "sin" and "the export is at fault" in report.problem


def without_two_kernels(model):
    model = model.replace(b"aten::_log_softmax", b"aten::_nil_softmax")
    return model.replace(b"aten::sigmoid", b"aten::sigmoix")


def test_workarounds_go_on_to_a_second_fault(runner, tmp_path):
    graph, x = chain("log_softmax", "neg", "sigmoid"), torch.randn(3, 5)
    runner.rewrite = without_two_kernels
    with lab.native(graph, runner.path, **ON_CPU) as program:
        report = program.check(x, runs=1)
        table = report.workarounds()
    assert list(table["ok"]) == sorted(table["ok"], reverse=True) and table["ok"].sum() == 1
    assert table["options"][0] == {**ON_CPU, "decompose": ["log_softmax", "sigmoid"]}
    assert table["problem"][1:].all()
    graph.to_pte(tmp_path / "cured.pte", **table["options"][0])
    assert_close(lab.native(tmp_path / "cured.pte", runner.path)(x), (-x.log_softmax(-1)).sigmoid())
    with pytest.raises(lab.LabError, match="before closing"):
        report.workarounds()


def test_two_faults_that_alternate_are_cured_in_every_layer(runner, monkeypatch):
    monkeypatch.setattr(workarounds, "_MAX_FAULTS", 4)
    graph = lab.Graph()
    x = graph.input("x", (3, 5))
    for layer in range(3):
        x = graph.op("sigmoid", graph.op("log_softmax", x, -1, name=f"a{layer}"), name=f"b{layer}")
    graph.output(x)
    runner.rewrite = without_two_kernels
    with lab.native(graph, runner.path, **ON_CPU) as program:
        best = program.check(runs=1).workarounds().iloc[0]
    assert best["ok"] and sorted(best["options"]["decompose"]) == [
        n + i for n in "ab" for i in "012"
    ]


def test_the_cure_for_every_layer_is_the_one_for_the_layer_that_is_still_wrong():
    graph = chain("softmax", "neg", "softmax")
    first, _, last = graph.nodes
    layouts = {first.outputs[0].name: lab.Layout("buffer")}
    method, settings, _ = open_method(
        graph, None, "forward", {"storage": "texture", "layouts": layouts}
    )
    trial = Trial(method, settings, None, [], [], 1)
    cures = dict(workarounds._cures(trial, last, [first, last], settings.keywords()))
    assert {"every softmax in buffers", "all in buffers"} <= cures.keys()


def test_no_cure_passes_by_luck_or_takes_a_saved_option_that_was_overridden(runner):
    graph, turns = chain("sigmoid"), itertools.count()
    graph.options = {"reuse_memory": False}
    runner.rewrite = lambda model: without_two_kernels(model) if next(turns) % 2 else model
    with lab.native(graph, runner.path, reuse_memory=True, **ON_CPU) as program:
        report = program.check(runs=2)
        # Two runs of a cure would now seldom show the fault.
        turns = itertools.cycle([0] * 7 + [1])
        table = report.workarounds()
    assert dict(zip(table["cure"], table["ok"], strict=True)) == {
        "sigmoid decomposed": True,
        "sigmoid on the CPU": False,
    }
    assert all(options["reuse_memory"] for options in table["options"])


def test_a_node_that_minimal_leaves_out_does_not_take_its_op_to_the_cpu(runner):
    graph = chain("sin", "cos", "sin")
    x = torch.zeros(3, 5)
    program = lab.native(graph, runner.path, on_cpu=["sin"], **ON_CPU)
    runs = Runs(program._session, program._settings, [Signature(graph, graph).bind([x])], 1)
    search = Search(runs, {})
    assert search._isolated(graph.nodes[2:], dynamic=False).export_options == ON_CPU
    assert search._isolated(graph.nodes[:1], dynamic=False).export_options["on_cpu"] == ["sin"]


def test_in_fp32_widens_one_node_of_a_half_model(tmp_path):
    graph = chain("exp", "neg", dtype=torch.float16)
    graph.to_pte(tmp_path / "m.pte", in_fp32="exp")
    read = {n.op.short_name: n.outputs[0].dtype for n in lab.load(tmp_path / "m.pte").nodes}
    assert (read["exp"], read["neg"]) == (torch.float32, torch.float16)
    with pytest.raises(lab.LabError, match="in_fp32= names 'expp'.*Did you mean 'exp'"):
        graph.to_pte(tmp_path / "m.pte", in_fp32=["expp"])
