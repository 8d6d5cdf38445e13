"""check names the first node that is wrong, and no other. read fetches any value."""

import math

import pytest
import torch
from support import STORAGES, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.compiler.passes import CUSTOM_RULES, Rule
from etvk_lab.ops.formulas import pointwise
from etvk_lab.ops.registry import REGISTRY


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def faulty():
    """A pointwise op whose shader is a little off."""
    yield pointwise("test.triple", "{0} * 3.01", lambda x: x * 3)
    del REGISTRY["test.triple.default"]


def rows(report):
    return report.table.set_index("node")


def traced(function, *inputs, **options):
    return on_vulkan(lab.trace(function, inputs), **options)


def chain(*ops):
    graph = lab.Graph()
    x = graph.input("x", (3, 7))
    for op in ops:
        x = graph.op(op, x)
    graph.output(graph.op("softmax", x, -1))
    return graph


@pytest.mark.parametrize("storage", STORAGES)
def test_own_error_is_told_from_inherited(faulty, storage):
    report = on_vulkan(chain("sin", faulty, "exp"), fuse=False, storage=storage).check()
    table = rows(report)
    assert (report.ok, report.first_bad) == (False, "triple")
    assert table.ok.tolist() == [True, False, True, True]
    assert table.own_error["triple"] == pytest.approx(0.01 / 3, rel=0.01)
    assert table.own_error["exp"] < 1e-5 < 1e-3 < table.total_error["exp"]
    assert "triple" in repr(report)


def test_a_fused_group_is_blamed_by_the_member_at_fault(faulty):
    report = on_vulkan(chain("sin", faulty, "exp")).check()
    table = rows(report)
    assert report.first_bad == "triple"
    assert table.ok.tolist() == [False, False, False, True]
    assert table.fused_into.tolist() == ["sin+triple+exp"] * 3 + [""]
    assert "unfused" in table.note["triple"]


def test_a_wrong_fusion_of_right_members_is_named_as_a_group(monkeypatch):
    def forget_the_sine(graph, node):
        if node.name == "exp":
            sine = graph.producer[node.inputs[0]]
            return graph.fuse([sine, node], node.op, sine.inputs, node.outputs)

    rule = Rule("wrong", forget_the_sine, "Drops a node.", builtin=False, backwards=True)
    monkeypatch.setitem(CUSTOM_RULES, "wrong", rule)
    report = on_vulkan(chain("sin", "exp"), fuse={"wrong"}).check()
    assert report.first_bad == "sin+exp"
    assert rows(report).ok.tolist() == [False, False, True]
    assert "its error is" in repr(report)


@pytest.mark.parametrize("fuse", [False, True])
def test_fp16_overflow_is_found(fuse):
    def model(x):
        return torch.softmax((x.sin() * 20).exp().abs() + 1, -1)

    x = torch.linspace(0, 1.5, 12).reshape(3, 4)
    assert traced(model, x, fuse=fuse).check().ok
    report = traced(model, x, fuse=fuse, precision="fp16").check()
    assert report.first_bad == "exp"
    assert "overflows fp16" in rows(report).note["exp"]
    assert rows(report).peak["exp"] == pytest.approx(math.exp(20 * math.sin(1.5)), rel=0.05)


def test_an_overflow_that_fusion_avoids_is_noted():
    program = traced(lambda x: (x * x).sqrt(), torch.full((4,), 300.0), precision="fp16")
    report = program.check()
    assert report.ok and "would overflow" in rows(report).note["mul"]


def test_an_input_that_overflows_is_named():
    report = traced(lambda x: x / 100, torch.tensor([1.0, 1e5]), precision="fp16").check()
    assert report.first_bad == "div" and "input 'x'" in rows(report).note["div"]


def test_a_nan_that_pytorch_makes_too_is_reported_but_passes():
    def model(x):
        return torch.softmax(x.masked_fill(x > 1, -torch.inf), -1).sub(0.3).log() * 2

    report = traced(model, torch.tensor([0.0, 2.0, -3.0])).check()
    assert (report.ok, report.first_non_finite) == (True, "log")
    assert "log" in repr(report)


def test_a_mask_may_become_minus_infinity_unless_that_matters():
    x, mask = torch.randn(2, 3), torch.tensor([[0, 0, -1e9], [0, -1e9, -1e9]])
    program = traced(lambda x, mask: (x + mask).softmax(-1), x, mask, precision="fp16")
    report = program.check()
    assert report.ok and "to no effect" in rows(report).note["add"]
    assert program.check(x, torch.full((2, 3), -1e9)).first_bad == "add"


def test_rounded_weights_are_no_fault():
    centre = torch.full((64,), 100.0) + torch.rand(64)
    assert traced(lambda x: x - centre, centre + torch.rand(64), precision="fp16").check().ok


def test_cancellation_is_no_fault():
    weight, x = torch.ones(8, 256), torch.randn(16, 256)

    def model(x):
        return torch.nn.functional.linear(x, weight).sign(), x.sum(-1)

    assert traced(model, x - x.mean(-1, keepdim=True)).check().ok


@pytest.mark.parametrize(("slip", "ok"), [("1e-6", True), ("0.01", False)])
def test_a_near_tie_in_a_fused_group_is_no_fault(slip, ok):
    inexact = pointwise("test.inexact", "{0} - " + slip, lambda x: x + 0)
    del REGISTRY[inexact.name]
    graph = lab.Graph()
    graph.output(graph.op("floor", graph.op(inexact, graph.input("x", (4,)))))
    report = on_vulkan(graph).check(torch.tensor([1.0, 2.005, 2.5, -3.0]))
    assert report.first_bad == (None if ok else "inexact")
    assert ("rounding explains" in rows(report).note["floor"]) == ok


def test_random_and_data_dependent_nodes_are_followed():
    def model(x):
        return (x + torch.rand(9))[x > 0].exp()

    with pytest.warns(lab.FallbackWarning):
        report = lab.compile(lab.trace(model, torch.randn(9))).check()
    assert report.ok and rows(report).total_error["exp"] < 1e-5
    assert report.compared_with == "PyTorch" and "random" in report.not_compared


def test_check_and_read_leave_state_and_inputs_alone():
    graph = lab.Graph()
    x, total = graph.input("x", (5,)), graph.state("total", (5,))
    graph.op("mul_", x, 2)
    graph.op("add_", total, graph.op("abs", graph.op("neg", graph.op("relu", x))))
    graph.output(graph.op("mul", total, 1))
    program, ones = on_vulkan(graph), torch.ones(5)
    program(ones.clone())
    assert program.check(ones).ok
    assert program.read("total", ones).tolist() == [4] * 5
    with pytest.warns(UserWarning, match="unfused twin"):
        assert program.read("neg", ones).tolist() == [-2] * 5
    assert ones.tolist() == [1] * 5 and program(ones).tolist() == [4] * 5


def test_read_gives_every_kind_of_value():
    graph, x = lab.Graph(), torch.randn(3, 4)
    given = graph.input("x", (lab.Dim("S", max=5), 4))
    largest, _ = graph.op("aten.max.dim", given, 1, name="best")
    graph.op("sym_size", given, 0, name="rows")
    graph.output(graph.op("add", largest, graph.constant("one", torch.ones(1))))
    program = on_vulkan(graph)
    assert program.read("rows", x) == 3 and program.read("one", x).tolist() == [1]
    assert_close(program.read(given, x), x)
    assert_close(program.read("best.0", x), x.amax(1))
    with pytest.raises(lab.LabError, match="Did you mean 'add'"):
        program.read("addd", x)


def test_seeded_inputs_suit_the_model():
    table = torch.randn(50, 4)

    def model(ids, scale):
        return table[ids - 1000] * scale.log().unsqueeze(-1)

    S = lab.Dim("S", max=7)
    graph = lab.trace(model, (torch.tensor([1003, 1049]), torch.rand(2)), ([S], [S]))
    program = on_vulkan(graph)
    report = program.check()
    assert report.ok and report.first_non_finite is None
    assert program.example_inputs(S=3)[0].tolist() == [1003, 1049, 1003]
    with pytest.raises(lab.LabError, match="no dim or scalar named 'T'"):
        program.example_inputs(T=3)
