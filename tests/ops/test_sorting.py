"""topk, sort and argsort against PyTorch, with ties, NaN and rows as long as a vocabulary."""

import math

import pytest
import torch
from support import STORAGES, on_vulkan

import etvk_lab as lab

SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 6e-5, -6e4]


def rows(*shape, dtype=torch.float32):
    """Many ties, among them the extremes of the dtype."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-40, 40, shape, generator=generator).to(dtype)
    if dtype == torch.bool:
        return x & (torch.rand(shape, generator=generator) < 0.5)
    special = SPECIAL if x.is_floating_point() else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    chosen = torch.tensor(special, dtype=dtype)[x.long() % len(special)]
    return torch.where(torch.rand(shape, generator=generator) < 0.2, chosen, x)


def assert_same(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, equal_nan=True)


def all_three(x, k, dim, **options):
    graph = lab.Graph()
    given = graph.input("x", x.shape, x.dtype)
    graph.output(graph.op("sort", given, dim), graph.op("argsort", given, dim, True))
    graph.output(graph.op("topk", given, k, dim), graph.op("topk", given, k, dim, False))
    with on_vulkan(graph, **options) as program:
        assert program.check(x).ok
        found = program(x)
    up, down = (x.sort(stable=True, dim=dim, descending=flag) for flag in (False, True))
    assert_same(found[:3], (*up, down.indices))
    if x.dtype != torch.bool:  # which PyTorch's topk refuses
        assert_same(found[3::2], (x.topk(k, dim).values, x.topk(k, dim, False).values))
    assert_same(found[4::2], (order.indices.narrow(dim, 0, k) for order in (down, up)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dim", "k", "dtype", "storage"),
    [
        ((5, 1), -1, 1, torch.float32, "buffer"),
        ((3, 64), -1, 8, torch.float16, "texture"),
        ((2, 513, 3), 1, 100, torch.float32, "texture"),
        ((2, 65), 1, 65, torch.int64, "buffer"),
        ((130, 2), 0, 1, torch.uint8, "texture"),
        ((1, 70), 1, 3, torch.bool, "buffer"),
        ((0, 70), 1, 3, torch.float32, "buffer"),
        ((2, 7), 1, 0, torch.float32, "buffer"),
    ],
)
def test_ties_and_nan(shape, dim, k, dtype, storage):
    all_three(rows(*shape, dtype=dtype), k, dim, storage=storage)


@pytest.mark.large
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(2, 151936), (1, 262144), (300, 4097)])
def test_whole_vocabularies(shape, dtype, storage):
    all_three(rows(*shape, dtype=dtype), 50, -1, storage=storage)
    all_three(torch.randn(shape).to(dtype), 1000, -1, storage=storage)


@pytest.mark.slow
def test_top_k_of_a_vocabulary():
    x = torch.randn(1, 128257)
    with on_vulkan(
        lab.trace(lambda x: x.topk(40), (x,)), limits=lab.Limits(max_threads=128)
    ) as program:
        assert_same(program(x), x.topk(40))


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_a_dynamic_length_and_k(storage):
    graph = lab.Graph()
    x = graph.input("x", (2, lab.Dim("S", max=600)))
    graph.output(graph.op("topk", x, graph.scalar("k", max=80)))
    with on_vulkan(graph, storage=storage) as program:
        for length, k in ((600, 80), (513, 7), (65, 65), (3, 1), (90, 0)):
            data = rows(2, length)
            expected = data.sort(stable=True, descending=True)
            assert_same(program(data, k), (part[:, :k] for part in expected))
        with pytest.raises(lab.LabError, match="k must not pass"):
            program(rows(2, 3), 4)


def test_a_scalar_and_a_wrong_dim():
    graph = lab.Graph()
    x = graph.input("x", ())
    graph.output(graph.op("sort", x), graph.op("topk", x, 1))
    with on_vulkan(graph) as program:
        assert [part.item() for part in program(torch.tensor(2.5))] == [2.5, 0, 2.5, 0]
    with pytest.raises(lab.LabError, match="has no dim 1"):
        graph.op("argsort", x, 1)
