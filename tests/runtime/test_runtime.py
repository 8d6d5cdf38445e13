"""Memory reuse, barriers, recordings, state, and the reports on them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORAGES, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.base import sizes
from etvk_lab.compiler.schedule import Request, place
from etvk_lab.gpu.device import created_objects


def ladder(steps, shape=(64, 64)):
    graph = lab.Graph()
    x = graph.input("x", shape)
    for _ in range(steps):
        x = graph.op("sigmoid", x)
    graph.output(x)
    return graph


@pytest.mark.parametrize("storage", STORAGES)
def test_reuse_shares_real_memory(storage):
    x, results, held = torch.randn(64, 64), [], []
    for reuse in (True, False):
        program = on_vulkan(ladder(12), storage=storage, fuse=False, reuse_memory=reuse)
        results.append(program(x))
        held.append(program.memory.by_kind["activations"] / program.tensors.allocated_bytes[0])
    assert torch.equal(*results)
    assert held == [3, 13]


def test_barriers_stand_only_at_conflicts():
    graph = lab.Graph()
    x = graph.input("x", (8,))
    graph.output(graph.op("add", graph.op("neg", x), graph.op("sigmoid", x)))
    assert on_vulkan(graph, fuse=False).dispatches.phase.tolist() == [1, 1, 2]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 99),
            st.sampled_from([1, 4, 32]),
            st.integers(0, 1),
            st.integers(0, 6),
            st.integers(0, 3),
        )
    )
)
def test_tensors_that_live_together_never_overlap(drawn):
    requests = {
        i: Request(*head, first, first + span) for i, (*head, first, span) in enumerate(drawn)
    }
    placement = place(requests, block_bytes=256)
    for key, request in requests.items():
        block, offset = placement.places[key]
        memory_type, size = placement.blocks[block]
        assert offset % request.alignment == 0 and offset + request.size <= size <= 256
        assert memory_type == request.memory_type
        for other_key, other in list(requests.items())[:key]:
            other_block, other_offset = placement.places[other_key]
            together = request.first <= other.last and other.first <= request.last
            apart = offset + request.size <= other_offset or other_offset + other.size <= offset
            assert block != other_block or apart or not together


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-9, 9), min_size=3, max_size=3),
    st.integers(1, 12),
    st.integers(1, 9),
    st.integers(-5, 5),
)
def test_simplified_sizes_keep_their_values_and_bounds(factors, divisor, length, scalar):
    dim, offset = lab.Dim("S", max=9), sizes.Bounded("pos", 5, -5)
    a, b, c = factors
    linear, number = a * dim + b * offset + c, a * length + b * scalar + c
    for size, expected in (
        (sizes.divide(linear, divisor), number // divisor),
        (sizes.remainder(linear, divisor), number % divisor),
        (sizes.divide(linear * dim + offset, dim), (number * length + scalar) // length),
        (
            sizes.minimum(sizes.round_up(sizes.simplify(linear), divisor), dim),
            min(-(-number // divisor) * divisor, length),
        ),
    ):
        assert sizes.evaluate(size, {"S": length, "pos": scalar}) == expected
        assert sizes.bounds(size)[0] <= expected <= sizes.bounds(size)[1]


def test_lengths_share_shaders_and_each_is_recorded_once():
    program = on_vulkan(ladder(2, (lab.Dim("S", max=99), 3)), fuse=False)
    program(torch.ones(99, 3))
    pipelines = created_objects["Pipeline"]
    for lengths, recordings in (([1, 50, 7], 3), ([7, 99, 1, 50], 0)):
        before = created_objects["CommandPool"]
        for length in lengths:
            x = torch.randn(length, 3)
            assert_close(program(x), x.sigmoid().sigmoid())
        assert created_objects["CommandPool"] - before == recordings
    assert created_objects["Pipeline"] == pipelines


def test_results_are_the_callers_own():
    graph = lab.Graph()
    x, weight = graph.input("x", (3,)), graph.constant("weight", torch.ones(3))
    y = graph.op("neg", x)
    graph.output(y, y, x, weight)
    program, given = on_vulkan(graph), torch.ones(3)
    first = program(given)
    program(torch.zeros(3))
    assert first[0].tolist() == [-1, -1, -1]
    pointers = [tensor.data_ptr() for tensor in (*first, given, weight.data)]
    assert len(set(pointers)) == len(pointers)


def accumulator(dtype=torch.float32):
    graph = lab.Graph()
    total = graph.state("total", (5,), dtype, initial=torch.arange(5))
    before = graph.op("view", total, [1, 5], name="before")
    graph.assign(total, graph.op("add", total, graph.input("x", (5,), dtype)))
    graph.output(before, total)
    return graph


@pytest.mark.parametrize("storage", STORAGES)
def test_state_lasts_in_program_order_and_reports_leave_it_alone(storage):
    program, x = on_vulkan(accumulator(), storage=storage), torch.ones(5)
    for step in range(3):
        assert program.check(x).ok
        program.profile(x)
        assert program.read("total", x)[0] == step + 1
        assert_close(program(x), (torch.arange(5.0)[None] + step, torch.arange(5.0) + step + 1))
    program.reset()
    assert program(x)[0].flatten().tolist() == [0, 1, 2, 3, 4]


def test_state_of_a_dtype_that_the_gpu_lacks_stays_on_the_host():
    with pytest.warns(lab.FallbackWarning, match="float64"):
        program = lab.compile(accumulator(torch.float64))
    x = torch.ones(5, dtype=torch.float64)
    assert [program(x)[1][0] for _ in range(2)] == [1, 2]
    program.reset()
    assert program(x)[1][0] == 1


def test_reports_of_a_block(tmp_path):
    program = on_vulkan(lab.llama_block(), align=4)
    profile = program.profile(*program.example_inputs(S=3, pos=2))
    assert profile.gpu_ms > 0 and profile.wall_ms > 0 and profile.device == program.device
    assert profile.table.kernel.tolist() == program.dispatches.kernel.tolist()
    assert (profile.table[["us", "gb_per_s"]] > 0).all(axis=None)
    down = profile.table[profile.table.node.str.contains("down_proj")]
    assert down.flops.tolist() == [2 * 3 * 256 * 128]
    profile.to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events] == profile.table.us.tolist()
    assert program.memory.by_kind["caches"] == 2 * 128 * 2 * 32 * 4
    assert program.memory.peak_bytes >= program.memory.by_kind.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "off",
    [
        "elementwise_chains",
        "gated_linears",
        "linear_epilogue",
        "sibling_linears",
        "norm_into_linear",
        "rotary_into_cache",
    ],
)
def test_each_fusion_has_an_off_switch(off):
    graph = lab.llama_block(1)
    others = set(lab.rules().query("builtin").name) - {off}
    assert off in lab.rewrite(graph).applied and off not in lab.rewrite(graph, others).applied
    fused, partly = on_vulkan(graph), on_vulkan(graph, fuse=others)
    assert len(partly.dispatches) > len(fused.dispatches)
    inputs = fused.example_inputs(pos=3)
    assert_close(partly(*inputs), fused(*inputs))


def test_only_the_indices_that_are_used_must_be_in_range():
    table = torch.arange(8.0).view(2, 4)
    rows = torch.tensor([[1, 50, 60], [2, 70, 80]])
    graph = lab.trace(lambda rows: table.gather(1, rows[:, :1].expand(2, 3)), rows)
    assert on_vulkan(graph)(rows).tolist() == [[1, 1, 1], [6, 6, 6]]


def test_an_input_that_is_written():
    graph = lab.Graph()
    rows = graph.input("rows", (2,), torch.int64)
    graph.assign(rows, graph.op("sub", rows, 10))
    graph.output(graph.op("embedding", torch.eye(3), rows))
    program, given = on_vulkan(graph), torch.tensor([12, 10])
    assert program(given).tolist() == [[0, 0, 1], [1, 0, 0]] and given.tolist() == [2, 0]
    with pytest.raises(lab.LabError, match="expanded"):
        program(torch.tensor([11]).expand(2))
    frozen = np.broadcast_to(np.array([11, 12]), (2,))
    with pytest.raises(lab.LabError, match="read-only"):
        program(frozen)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_state_lies_as_every_op_that_writes_it_needs(storage):
    graph = lab.Graph()
    cache = graph.state("cache", (1, 3, 2, 5))
    graph.op("update_cache", graph.input("rows", (1, 1, 2, 5)), cache, graph.scalar("pos"))
    graph.assign(cache, graph.op("mul", cache, 0.5))
    graph.output(cache)
    program = on_vulkan(graph, storage=storage, packing="channels")
    program(torch.ones(1, 1, 2, 5), 0)
    assert program(torch.ones(1, 1, 2, 5), 2).mean((0, 2, 3)).tolist() == [0.25, 0, 0.5]


def test_profiling_does_not_run_a_counter_past_its_cache():
    graph = lab.Graph()
    count, cache = graph.state("count", (1,), torch.int64), graph.state("cache", (2, 3))
    graph.assign(cache, graph.op("index_copy", cache, 0, count, graph.input("row", (1, 3))))
    graph.assign(count, graph.op("add", count, 1))
    program, row = on_vulkan(graph), torch.ones(1, 3)
    assert program.profile(row).gpu_ms > 0
    program(row)
    assert program.read("count", row) == 2
    program(row)
    with pytest.raises(lab.LabError, match="may have changed state"):
        program(row)


def test_fp16_spares_positions_and_inputs_that_are_written():
    def model(x, y):
        y[0] = 1
        return torch.sin(torch.arange(3000.0, 3003) * x)

    program = on_vulkan(lab.trace(model, (torch.ones(3), torch.ones(3))), precision="fp16")
    y = torch.tensor([5, 1.2345678, 1e6])
    assert_close(program(torch.ones(3), y), torch.arange(3000.0, 3003).sin(), 1e-3)
    assert y.tolist() == torch.tensor([1, 1.2345678, 1e6]).tolist()


def test_select_as_symint_refuses_an_input_that_is_written():
    graph = lab.Graph()
    position = graph.input("position", (1,), torch.int64)
    graph.assign(position, graph.op("add", position, 1))
    graph.output(graph.op("select_as_symint", position, 0, 0))
    with pytest.raises(lab.LabError, match="Use item"):
        lab.compile(graph)
