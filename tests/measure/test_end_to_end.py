"""A check looks at every element, at the outputs as a whole, and at answers from elsewhere."""

import shutil
import threading

import numpy as np
import pytest
import torch
from support import on_vulkan
from torch import nn
from torch.nn import functional

import etvk_lab as lab
from etvk_lab.cli import main
from etvk_lab.measure.comparison import judge
from etvk_lab.ops.formulas import pointwise
from etvk_lab.ops.registry import REGISTRY


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def in_half(model, *inputs, **options):
    return on_vulkan(lab.trace(model, inputs), precision="fp16", **options).check(*inputs)


# Elements


@pytest.mark.slow
def test_one_wrong_half_among_millions():
    spiked = pointwise("test.spiked", "{0} + ({0} == 7.0 ? 5.0 : 0.0)", lambda x: x + 0)
    del REGISTRY[spiked.name]
    graph, x = lab.Graph(), torch.randn(1024, 2048)
    graph.output(graph.op(spiked, graph.input("x", x.shape)))
    x[1000, 3] = 7
    report = on_vulkan(graph, precision="fp16").check(x)
    assert report.first_bad == "spiked" and report.table.own_error[0] < 5e-3
    assert "1 of 2,097,152 elements differ; that at [1000, 3] is 12" in repr(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64, torch.int32])
def test_the_judge_marks_an_element_with_every_fault(dtype):
    expected = (torch.randn(4000) * 50).to(dtype)
    half, spiked = dtype == torch.float16, expected.clone()
    spiked[7] += 5
    assert not judge(expected.clone(), expected, half).fault
    assert (judge(spiked, expected, half).shares > 1).nonzero().tolist() == [[7]]
    for found in (spiked, expected * (1.006 if half else 1.00012), expected[1:]):
        verdict = judge(found, expected, half)
        assert verdict.fault and (verdict.shares > 1).any()


# Error that grows


def test_an_overflow_that_ends_finite_is_found():
    """As a force_fp16 file has it: casts at the ends, and halves between."""
    graph = lab.Graph()
    x = graph.op("_to_copy", graph.input("x", (2, 96)), dtype=torch.float16)
    squares = graph.op("mul", x, x, name="squares")
    scale = graph.op("rsqrt", graph.op("mean", squares, [-1], True))
    graph.output(graph.op("_to_copy", graph.op("mul", x, scale), dtype=torch.float32))
    program, large = on_vulkan(graph, fuse=False), 500 + torch.randn(2, 96)
    assert program.check(torch.randn(2, 96)).ok
    assert not program(large).any()
    report = program.check(large)
    assert report.first_bad == "squares" and report.output_error == pytest.approx(1)
    assert "overflows fp16" in repr(report) and "overflows fp16" in report._repr_html_()


def test_coordinates_too_fine_for_halves_are_reported():
    def model(image, shift):
        columns = torch.linspace(-1, 1, 1280) + shift
        grid = torch.stack((columns, torch.zeros_like(columns)), -1)[None, None]
        return functional.grid_sample(image, grid, align_corners=True)

    report = in_half(model, torch.randn(1, 2, 3, 1280), torch.tensor([0.01]))
    assert not report.ok and "grid_sample" in report.first_bad and "grows" in report.problem


def test_an_index_too_fine_for_halves_is_no_near_tie():
    table = torch.randn(20_000)
    assert not in_half(lambda x: table[(x * 19_000).long()], torch.rand(99)).ok


@pytest.mark.slow
def test_ordinary_rounding_in_a_deep_model_passes():
    layers = (
        layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32))
    )
    report = in_half(nn.Sequential(*layers), torch.randn(4, 32))
    assert report.ok and 1e-3 < report.output_error < 5e-2


def test_a_channel_that_cancels_in_a_folded_batch_norm_passes():
    model = nn.Sequential(nn.Conv2d(16, 256, 1), nn.BatchNorm2d(256)).eval()
    with torch.no_grad():
        model[1].running_mean[::8] = model[0].bias[::8] = 40 + torch.rand(32)
    assert in_half(model, torch.randn(1, 16, 8, 8)).ok


def test_near_ties_and_cancellation_pass_end_to_end():
    table, x = torch.randn(2, 8), torch.randn(16, 256)
    report = in_half(lambda x: table[(x > 1).long()] * 2, torch.tensor([0.5, 1.0002, 3]))
    assert report.ok and report.output_error > 0.1
    report = in_half(lambda x: x.sum(-1), x - x.mean(-1, keepdim=True))
    assert report.ok and report.output_error > 0.1


# Answers from elsewhere


def accumulator():
    graph = lab.Graph()
    x, total = graph.input("x", (3,)), graph.state("total", (3,))
    graph.op("add_", total, x)
    graph.output(graph.op("mul", total, 2, name="twice"))
    return graph


def test_expected_outputs():
    program, x = on_vulkan(accumulator()), torch.ones(3)
    program(x)
    report = program.check(x, expected=np.full(3, 4.0))
    assert report.ok and report.compared_with == "PyTorch and the expected outputs"
    for wrong in (torch.tensor([4, 4, 4.5]), torch.full((1, 3), 4.0)):
        report = program.check(x, expected=[wrong])
        assert report.first_bad == "twice" and "no kernel is at fault" in report.problem
        assert report.table.ok.tolist() == [True, False]
    with pytest.raises(lab.LabError, match="1 output, and expected= holds 2"):
        program.check(x, expected=(x, x))
    assert program(x).tolist() == [4, 4, 4]


def test_a_graph_that_is_not_its_module_fails():
    def model(x):  # export's tensors are of another type, so it cannot see this branch
        return x * 1 if type(x) is torch.Tensor and len(x) == 7 else -x

    graph = lab.trace(model, torch.ones(3), {0: lab.Dim("S", max=9)})
    program, reports = on_vulkan(graph), []
    assert "match PyTorch and the traced module" in repr(program.check(torch.ones(2)))
    thread = threading.Thread(target=lambda: reports.append(program.check(torch.ones(7))))
    thread.start()
    thread.join()
    for report in (program.check(torch.ones(7)), *reports):
        assert report.first_bad == "neg" and "differs from the traced module" in repr(report)
    graph.output(graph.op("exp", graph.outputs[0]))  # now it is the user's own graph
    assert on_vulkan(graph).check(torch.ones(7)).compared_with == "PyTorch"


def test_the_module_is_taken_as_it_was_traced():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).eval()
    program = on_vulkan(lab.trace(model, torch.randn(3)))
    model.train().half().append(nn.ReLU())
    report = program.check()
    assert report.ok and "traced module" in report.compared_with
    assert model.training and len(model) == 3 and model[0].weight.dtype == torch.float16


def save_with_calls(folder, second):
    accumulator().save(folder / "sum.etvk")
    arrays = {"step0_input_0": np.ones(3), "step0_output_0": np.full(3, 2.0)}
    np.savez(folder / "sum.npz", **arrays, step1_input_0=np.ones(3), **second)
    return folder / "sum.etvk"


def test_the_npz_beside_a_file(tmp_path, capsys):
    path = save_with_calls(tmp_path, {"step1_output_0": np.full(3, 4.0)})
    assert main(["profile", str(path), "--check"]) == 0
    assert "Matches PyTorch and sum.npz over 2 calls." in capsys.readouterr().out
    save_with_calls(tmp_path, {"step1_output_0": np.full(3, 2.0)})
    assert main(["profile", str(path), "--check"]) == 1
    assert "differs from sum.npz at call 2 of 2" in capsys.readouterr().out
    bench = lab.Workbench(lab.load(path))
    assert bench.check.first_bad == "twice"
    assert "Differs from PyTorch and sum.npz" in bench._repr_mimebundle_()[0]["text/html"]
    bench.close()


def test_an_npz_that_does_not_fit_is_never_passed_over_in_silence(tmp_path, capsys):
    path = save_with_calls(tmp_path, {})
    program = on_vulkan(lab.load(path))
    assert "Not compared with sum.npz: a call in it lacks output_0" in repr(program.check())
    np.savez(tmp_path / "sum.npz", input0=np.ones(4), output0=np.ones(4))
    assert "must have shape [3]" in program.check().not_compared
    (tmp_path / "sum.npz").write_bytes(b"PK\x03\x04 cut short")
    assert main(["profile", str(path), "--check"]) == 1
    assert "cannot be read" in capsys.readouterr().out


@pytest.mark.slow
def test_a_pte_with_a_changed_weight_fails_by_its_npz(tmp_path):
    for suffix in ("pte", "npz"):
        shutil.copy(lab.data_file(f"pte/mlp_buffer.{suffix}"), tmp_path)
    graph = lab.load(tmp_path / "mlp_buffer.pte")
    assert on_vulkan(graph).check().compared_with == "PyTorch and mlp_buffer.npz"
    bias = [value for value in graph.values.values() if value.kind == "constant"][-1]
    bias.data = bias.data.flip(0)
    assert "differs from mlp_buffer.npz" in on_vulkan(graph).check().problem
    report = on_vulkan(lab.load(lab.data_file("pte/llama_kv.pte"))).check()
    assert report.ok and "over 4 calls" in report.compared_with
