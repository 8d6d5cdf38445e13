"""Rotary embeddings, against ExecuTorch's own references."""

import pytest
import torch
from support import STORAGES, assert_close, on_vulkan

import etvk_lab as lab


def program_for(op, *arguments, storage="buffer", **keywords):
    graph = lab.Graph()
    values = [
        graph.input(f"x{i}", a.shape, a.dtype) if torch.is_tensor(a) else a
        for i, a in enumerate(arguments)
    ]
    graph.output(graph.op(op, *values, **keywords))
    return on_vulkan(graph, storage=storage)


def run(op, *arguments, **keywords):
    return program_for(op, *arguments, **keywords)(*filter(torch.is_tensor, arguments))


@pytest.fixture(scope="module")
def et_vk():
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    return torch.ops.et_vk


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "depth", "length"),
    [(4, 2, 8, 1), (32, 8, 64, 1), (32, 8, 64, 3), (3, 5, 6, 7)],
)
def test_against_et_vk(et_vk, storage, heads, kv_heads, depth, length):
    q, k = (50 * torch.randn(1, length, count, depth) for count in (heads, kv_heads))
    arguments = (q, k, *torch.randn(2, length, depth // 2))
    program = program_for("apply_rotary_emb", *arguments, storage=storage)
    assert_close(program(*arguments), et_vk.apply_rotary_emb(*arguments))
    assert len(program.dispatches) == 1
    arguments = (q, k, *torch.randn(2, length + 4, depth), 3)
    assert_close(
        run("apply_rotary_emb_hf", *arguments, storage=storage),
        et_vk.apply_rotary_emb_hf(*arguments),
    )


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_against_cadence(storage):
    from executorch.backends.cadence.aot import ops_registrations, ref_implementations  # noqa: F401

    for shape, pos in (((1, 3, 2, 10), None), ((1, 3, 2, 5, 2), torch.tensor([6, 0, 2]))):
        x, (sin, cos) = torch.randn(shape), torch.randn(2, 3 if pos is None else 7, 5)
        assert_close(
            run("rope", x, sin, cos, pos, storage=storage), torch.ops.cadence.rope(x, sin, cos, pos)
        )


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("sin", "cos", "interleaved", "expected"),
    [
        ([0, 0], [1, 1], True, [1, 2, 3, 4]),
        ([0, 0], [1, 1], False, [1, 3, 2, 4]),
        ([0, 1], [1, 0], True, [1, 2, -4, 3]),
        ([0, 1], [1, 0], False, [1, -4, 2, 3]),
    ],
)
def test_both_output_orders(storage, sin, cos, interleaved, expected):
    x, tables = torch.arange(1.0, 5).view(1, 1, 1, 4), torch.tensor([[sin], [cos]]).float()
    assert (
        run("rope", x, *tables, storage=storage, interleaved=interleaved).flatten().tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("x", "table", "pos", "message"),
    [
        ((3, 2, 8), (3, 4), None, "rank 4 or 5"),
        ((2, 3, 2, 8), (3, 4), None, "batch of 1"),
        ((1, 3, 2, 7), (3, 3), None, "even"),
        ((1, 3, 2, 8), (3, 8), None, r"\[T, 4\]"),
        ((1, 3, 2, 8), (2, 4), None, "2 rows"),
        ((1, 3, 2, 8), (5, 4), (2,), "pos must be"),
    ],
)
def test_wrong_shapes_are_named(x, table, pos, message):
    with pytest.raises(lab.LabError, match=message):
        program_for(
            "rope",
            torch.zeros(x),
            *torch.zeros(2, *table),
            pos and torch.zeros(pos, dtype=torch.int64),
        )


@pytest.mark.parametrize("outside", [5, -1, 2**40])
def test_a_position_outside_the_table_raises_before_state_is_written(outside):
    graph = lab.Graph()
    x, pos = graph.input("x", (1, 2, 1, 4)), graph.input("pos", (2,), torch.int64)
    last = graph.state("last", x.shape)
    graph.assign(last, x)
    graph.output(graph.op("rope", x, torch.ones(5, 2), torch.ones(5, 2), pos))
    program = on_vulkan(graph)
    with pytest.raises(lab.LabError, match=f"outside the 5 rows.*{outside}"):
        program(torch.ones(x.shape), torch.tensor([0, outside]))
    assert not program._executor.read_state()[last].any()


def test_a_computed_position_outside_the_table_raises():
    graph = lab.Graph()
    pos = graph.op("add", graph.input("pos", (1,), torch.int32), 3)
    graph.output(
        graph.op("rope", graph.input("x", (1, 1, 1, 4)), torch.zeros(5, 2), torch.ones(5, 2), pos)
    )
    program, x = on_vulkan(graph), torch.randn(1, 1, 1, 4)
    with pytest.raises(lab.LabError, match="rope: a position lies outside"):
        program(torch.tensor([2], dtype=torch.int32), x)
    assert_close(program(torch.tensor([1], dtype=torch.int32), x), x)


def test_start_pos_past_the_table_raises():
    graph = lab.Graph()
    q = graph.input("q", (1, 3, 1, 4))
    graph.output(
        graph.op(
            "apply_rotary_emb_hf", q, q, torch.ones(8, 4), torch.ones(8, 4), graph.scalar("pos")
        )
    )
    with pytest.raises(lab.LabError, match="8 rows.*pos = 6"):
        on_vulkan(graph)(torch.ones(q.shape), 6)
