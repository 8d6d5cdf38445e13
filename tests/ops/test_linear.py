"""Every tier of the matrix product, at odd sizes, and what fuses into it."""

import pytest
import torch
from support import STORAGES, assert_close, on_a_gpu, on_vulkan
from torch.nn import functional

import etvk_lab as lab
from etvk_lab.gpu.device import open_device
from etvk_lab.ops import matmul_kernels, tilings
from etvk_lab.ops.four_bit import dequantize_4bit, quantize_4bit
from etvk_lab.runtime.matrix_units import product_times

ON_GPU = on_a_gpu()
# Each mask takes away the best tier that is left.
MASKS = [(), ("cooperative_matrix",), ("subgroups",)] + [("cooperative_matrix2",)] * ON_GPU
# The last ones reach split K, and on a GPU, the largest tiles with ragged edges.
SIZES = [(1, 1027, 131), (4, 72, 5), (67, 75, 131), (33, 2048, 40)]
SIZES += [(1, 8200, 2050), (129, 584, 8200), (1031, 1099, 4100), (517, 4096, 131)] * ON_GPU


@pytest.mark.slow
@pytest.mark.parametrize("without", MASKS, ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_tiers_with_an_epilogue(rows, depth, columns, without):
    torch.manual_seed(0)
    x, residual = (8 * torch.randn(rows, width).half() for width in (depth, columns))
    weight, bias = (torch.randn(columns, depth) * depth**-0.5).half(), torch.randn(columns).half()
    graph = lab.Graph()
    product = graph.op("linear", graph.input("x", x.shape, x.dtype), weight, bias)
    graph.output(
        graph.op("add", graph.op("silu", product), graph.input("residual", residual.shape, x.dtype))
    )
    expected = (
        functional.silu(functional.linear(x.float(), weight.float(), bias.float())) + residual
    )
    for storage in STORAGES if ON_GPU or not without else ["buffer"]:
        with on_vulkan(graph, storage=storage, limits=lab.Limits(without=without)) as program:
            assert program.check(x, residual).ok
            assert_close(program(x, residual), expected.half())


DEVICE = open_device().adapter.capabilities
TILES = [("cooperative_matrix", tile) for tile in tilings.PLAIN_TILES]
if DEVICE.cooperative_matrix:
    TILES += [("cooperative_matrix2", tile) for tile in tilings.subgroup_matrix_tiles(DEVICE)]
if DEVICE.cooperative_matrix2:
    TILES += [((), tile) for tile in tilings.WORKGROUP_MATRIX_TILES]


@pytest.mark.slow
@pytest.mark.parametrize(("without", "tile"), TILES, ids=str)
def test_every_tile_at_ragged_edges(without, tile, monkeypatch):
    """Alone, with K split, and as a gate's two products."""
    torch.manual_seed(0)
    if ON_GPU:
        product_times(open_device())  # or the lab's own timed products would get this tile too
    rows, columns = tile.rows + 5, tile.columns + 12
    for depth, splits, parts in ((2 * tile.depth + 7, 1, 1), (6 * tile.depth, 3, 1), (72, 1, 2)):
        if parts * tile.columns > 256:
            continue
        tiling = tilings.Tiling(tile, splits, rows)
        monkeypatch.setattr(matmul_kernels, "choose_tiling", lambda *_, chosen=tiling: chosen)
        x = 8 * torch.randn(rows, depth).half()
        weights = [(torch.randn(columns, depth) * depth**-0.5).half() for _ in range(parts)]
        graph = lab.Graph()
        given = graph.input("x", x.shape, x.dtype)
        first, *others = (graph.op("linear", given, weight) for weight in weights)
        graph.output(graph.op("mul", graph.op("sigmoid", first), *others or [2.0]))
        products = [x.float() @ weight.float().T for weight in weights]
        expected = products[0].sigmoid() * (products[1] if others else 2.0)
        for storage in STORAGES if ON_GPU else ["buffer"]:
            with on_vulkan(graph, storage=storage, limits=lab.Limits(without=without)) as program:
                assert program.check(x).ok
                assert_close(program(x), expected.half())


def kernels(rows, dtype, without=()):
    graph = lab.Graph()
    graph.output(
        graph.op(
            "linear",
            graph.input("x", (lab.Dim("M", max=rows), 64), dtype),
            torch.ones(64, 64, dtype=dtype),
        )
    )
    return on_vulkan(graph, limits=lab.Limits(without=without)).dispatches.kernel.tolist()


def test_kernels_are_chosen_by_features_and_shapes():
    best = (
        "workgroup_matrix"
        if DEVICE.cooperative_matrix2
        else "subgroup_matrix"
        if DEVICE.cooperative_matrix
        else "tiled"
    )
    assert kernels(1, torch.float16) == ["linear_matvec"]
    assert kernels(64, torch.float16) == [f"linear_{best}"]
    assert kernels(64, torch.float16, {"cooperative_matrix"}) == ["linear_tiled"]
    assert kernels(64, torch.float32) == ["linear_tiled"]  # matrix units would round its inputs


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("depth", "columns", "group"),
    [(384, 37, 128), (96, 130, 8), (36, 9, 12)] + [(2048, 8195, 128)] * ON_GPU,
)
def test_4bit_against_et_vk(storage, depth, columns, group):
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    packed = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
    scales, bias = torch.randn(depth // group, columns) / 30, torch.randn(columns)
    graph = lab.Graph()
    graph.output(
        graph.op(
            "linear_q4gsw",
            graph.input("x", (lab.Dim("M", max=301), depth)),
            packed,
            scales,
            group,
            bias,
        )
    )
    for precision, tolerance in ((None, 1e-4), ("fp16", 5e-3)):
        program = on_vulkan(graph, storage=storage, precision=precision)
        for rows in (1, 131, 301) if ON_GPU else (1, 131):
            x = torch.randn(rows, depth)
            assert_close(
                program(x), torch.ops.et_vk.linear_q4gsw(x, packed, scales, group, bias), tolerance
            )


def test_quantising_keeps_weights_close():
    weight = torch.randn(16, 128)
    weight[0] = 0
    restored = dequantize_4bit(*quantize_4bit(weight, 32), 32)
    assert (restored - weight).norm() / weight.norm() < 0.09
    assert not restored[0].any()


def test_a_weight_larger_than_one_buffer():
    weight, graph = torch.randn(301, 40), lab.Graph()
    graph.output(graph.op("linear", graph.input("x", (lab.Dim("M", max=9), 40)), weight))
    program = on_vulkan(graph, limits=lab.Limits(max_buffer_bytes=16000, max_workgroup_count=4))
    for rows in (1, 9):
        x = torch.randn(rows, 40)
        assert_close(program(x), x @ weight.T)
    assert program.tensors.allocated_bytes.max() <= 16000
