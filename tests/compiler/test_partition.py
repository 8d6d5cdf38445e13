"""Where each node runs, why, and how an op without a kernel is decomposed."""

import cProfile
import gc
import pstats

import pytest
import torch
from support import STORAGES, assert_close, on_vulkan
from torch.nn import functional

import etvk_lab as lab
from etvk_lab.ops.registry import REGISTRY, register


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def with_fallback(graph, **options):
    with pytest.warns(lab.FallbackWarning) as warnings:
        program = lab.compile(graph, **options)
    assert len(warnings) == 1
    return program


def reasons(program):
    table = program.support
    assert (table.runs_on == "cpu").equals(table.reason != "")
    return dict(table[table.runs_on == "cpu"][["node", "reason"]].values)


@torch.library.custom_op("lab_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


reverse.register_fake(torch.empty_like)


@torch.library.custom_op("lab_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


# Fallback


@pytest.mark.parametrize("storage", STORAGES)
def test_unknown_ops_run_between_gpu_segments(storage):
    def model(x):
        y = x.sin()
        return torch.linalg.inv(reverse(y).exp() + 9 * torch.eye(3)) * y

    x = torch.randn(2, 3, 3)
    graph = lab.trace(model, x)
    program = with_fallback(graph, storage=storage)
    assert reasons(program).keys() == {"reverse", "linalg_inv"}
    assert "no Vulkan kernel" in reasons(program)["reverse"]
    assert len(program.dispatches) >= 3
    assert_close(program(x), model(x))
    assert program.check().ok
    with pytest.raises(lab.LabError, match="2 nodes cannot run on Vulkan(?s:.*)reverse"):
        on_vulkan(graph)


def test_a_cpu_node_may_write_state_that_the_gpu_reads():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2, 3))

        def forward(self, x):
            before = self.total * 2
            accumulate(self.total, x.exp())
            accumulate(self.total[:1], x[:1])
            return self.total - before

    model = Model()
    program = with_fallback(lab.trace(model, torch.ones(2, 3)))
    for x in torch.randn(3, 2, 3):
        assert_close(program(x), model(x))


def test_data_dependent_shapes():
    def model(x, y):
        chosen = x > 0
        return (x[chosen] * 2).sum(), chosen.nonzero() + 1, torch.unique(y) * 3

    program = with_fallback(lab.trace(model, (torch.randn(9), torch.arange(6))))
    assert all("the data" in reason for reason in reasons(program).values())
    for x in (torch.randn(9), -torch.ones(9), torch.ones(9)):
        y = torch.randint(3, (6,))
        assert_close(program(x, y), model(x, y))


def test_a_computed_integer_makes_the_host_wait():
    def model(x):
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= 6)
        return x[:count] + 1

    program = with_fallback(lab.trace(model, torch.randn(6)))
    assert list(reasons(program)) == ["item"] and "must wait" in reasons(program)["item"]
    for x in torch.randn(3, 6):
        assert_close(program(x), model(x))


# OpFeatures


@pytest.fixture
def picky():
    def check(x):
        return "its last dim is odd" if x.shape[-1] % 2 else None

    features = lab.OpFeatures(supports_resize=False, check=check)
    yield register(
        "test.picky", lambda x: -x, features=features, lower=REGISTRY["aten.neg.default"].lower
    )
    del REGISTRY["test.picky.default"]


_S = lab.Dim("S", max=3)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        (
            (_S, 1, 1, 1, 3),
            torch.int32,
            "input 0 (x) has dtype int32; allowed: bfloat16, float16, float32",
        ),
        ((_S, 1, 1, 1, 3), torch.float32, "its last dim is odd"),
        ((_S, 1, 1, 1, 2), torch.float32, "input 0 (x) has rank 5; allowed: at most 4"),
        (
            (_S, 2),
            torch.float32,
            "input 0 (x) has the dynamic shape [S, 2]; allowed: static shapes",
        ),
    ],
)
def test_refusals_come_in_order_and_say_what_is_allowed(picky, shape, dtype, reason):
    graph = lab.Graph()
    graph.output(graph.op(picky, graph.input("x", shape, dtype)))
    program = with_fallback(graph)
    assert reasons(program) == {"picky": reason}
    (x,) = program.example_inputs()
    assert_close(program(x), -x)


def test_an_op_is_registered_once(picky):
    with pytest.raises(lab.LabError, match="twice"):
        register(picky.name, picky.reference)


@pytest.mark.parametrize(
    ("x", "limits", "reason"),
    [
        (torch.ones([2] + [1] * 8), None, "rank 9; allowed: at most 8"),
        (torch.ones(3).double(), None, "dtype float64"),
        (torch.tensor([2**40]), lab.Limits(without={"int64"}), "the device lacks"),
    ],
)
def test_what_no_kernel_takes_stays_exact_on_the_cpu(x, limits, reason):
    program = with_fallback(lab.trace(lambda x: x + 1, x), limits=limits)
    assert reason in reasons(program)["add"]
    assert torch.equal(program(x), x + 1)


# Decomposition


@pytest.mark.parametrize("storage", STORAGES)
def test_hand_built_composites_run_as_pieces_under_their_own_names(storage):
    graph = lab.Graph()
    x = graph.input("x", (lab.Dim("S", max=7), 6))
    similarity = graph.op("cosine_similarity", x, graph.op("dropout", x, 0.5, False))
    graph.output(graph.op("outer", similarity, graph.op("einsum", "ij,ij->i", [x, x])))
    assert not any(node.op.lower for node in graph.nodes if node.name != "dropout")
    program = on_vulkan(graph, storage=storage)
    names = [node.name for node in graph.nodes]
    assert program.support.node.tolist() == names
    for x in (torch.randn(7, 6), torch.randn(1, 6)):
        squares = x.square().sum(1)
        assert_close(program(x), torch.outer(functional.cosine_similarity(x, x), squares))
    report = program.check(x)
    assert report.ok and report.table.node.tolist() == names
    assert_close(program.read("einsum", x), squares)


def test_a_piece_that_the_device_refuses_keeps_its_node_whole():
    graph = lab.Graph()
    x = graph.input("x", (3,), torch.float64)
    graph.output(graph.op("outer", x, x))
    assert "decomposes to" in reasons(with_fallback(graph))["outer"]


def test_the_conditions_of_pieces_are_checked():
    graph = lab.Graph()
    x, start = graph.input("x", (40,)), graph.scalar("start", min=0, max=99)
    graph.output(graph.op("diff", graph.op("narrow", x, 0, start, 8)))
    program, x = on_vulkan(graph), torch.randn(40)
    assert_close(program(x, 32), x[32:].diff())
    with pytest.raises(lab.LabError, match="narrow"):
        program(x, 33)


def test_in_place_ops_write_the_state_on_the_gpu():
    graph = lab.Graph()
    x, total = graph.input("x", (3,)), graph.state("total", (2, 3))
    assert graph.op("add_", total, x) is total
    graph.output(graph.op("neg", graph.op("mul_", total, 2)))
    program = on_vulkan(graph)
    assert [program(torch.ones(3))[1, 2].item() for _ in range(3)] == [-2, -6, -14]
    with pytest.raises(lab.LabError, match="shape in place"):
        graph.op("t_", total)
    graph.op("copy_", graph.op("select", total, 0, 1), x)
    with pytest.raises(lab.LabError, match="a view of 'total'.*g.assign"):
        lab.compile(graph)


# Scale


def calls_to_compile(blocks):
    graph = lab.Graph()
    x = graph.input("x", (lab.Dim("S", max=8), 16))
    gain = graph.constant("gain", torch.ones(16))
    for index in range(blocks):
        weight = graph.constant(f"weight{index}", torch.zeros(16, 16))
        y = graph.op("linear", graph.op("et_vk.rms_norm", x, gain, 1e-5), weight)
        y = graph.op("softmax", graph.op("mul", graph.op("silu", y), y), -1)
        x = graph.op("add", x, y)
    graph.output(x)
    gc.disable()  # the finalizers of other tests' garbage would count
    try:
        with cProfile.Profile() as profile:
            on_vulkan(graph).close()
    finally:
        gc.enable()
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
def test_compiling_takes_work_in_proportion_to_the_nodes():
    calls_to_compile(2)  # fills the caches
    few, some, many = map(calls_to_compile, (10, 30, 130))
    assert (many - some) / 100 < 1.02 * (some - few) / 20  # the cost of one more block
