"""Attention with a KV cache, against ExecuTorch's own CPU kernels."""

import functools
from dataclasses import replace

import pytest
import torch
from shader_lint import DESKTOP, lint
from support import STORAGES, assert_close, in_turns, on_a_gpu, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu.device import created_objects, open_device
from etvk_lab.ops import attention_kernels

# ET-VK's own test shapes: (D, Hq, Hkv), and the lengths of successive calls.
SEQUENCES = {
    (4, 8, 4): [3, 1, 1, 5, 1, 1, 2],
    (8, 6, 2): [3, 1, 1, 5, 1, 1],
    (128, 24, 8): [111, 1, 1, 1, 57, 1, 1],
}
MODES = ["fused", "decomposed", "weights"]


def attention_graph(
    mode, depth, heads, kv_heads, longest, context, batch=1, dtype=torch.float32, **how
):
    graph, length = lab.Graph(), lab.Dim("S", max=longest)
    q = graph.input("q", (batch, length, heads, depth), dtype)
    k, v = (graph.input(name, (batch, length, kv_heads, depth), dtype) for name in "kv")
    pos = graph.scalar("pos")
    # Rows that no call has written must never reach a result.
    shape = (batch, context, kv_heads, depth)
    caches = [
        graph.state(f"{name}_cache", shape, dtype, torch.full(shape, torch.nan)) for name in "kv"
    ]
    if mode == "decomposed":
        graph.op("update_cache", k, caches[0], pos)
        graph.op("update_cache", v, caches[1], pos)
        graph.output(graph.op("custom_sdpa", q, *caches, pos, **how))
    else:
        name = "sdpa_with_kv_cache" if mode == "fused" else "compute_attn_weight_with_kv_cache"
        graph.output(graph.op(name, q, k, v, *caches, pos, **how))
    return graph


def random_qkv(length, depth, heads, kv_heads, batch=1):
    return [torch.randn(batch, length, count, depth) for count in (heads, kv_heads, kv_heads)]


def in_pytorch(q, keys, values, scale=None, window=None):
    """Causal attention of the last rows, and its scores."""
    q, keys, values = (x.transpose(1, 2).double() for x in (q, keys, values))
    keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = q @ keys.mT * (scale or q.shape[-1] ** -0.5)
    rows, columns = scores.shape[-2:]
    scores += torch.full((rows, columns), -torch.inf).triu(columns - rows + 1)
    if window:
        scores += torch.full((rows, columns), -torch.inf).tril(columns - rows - window)
    return (scores.softmax(-1) @ values).transpose(1, 2).float(), scores.float()


@functools.cache
def sequence(shape):
    """The inputs of each step, with PyTorch's output and scores."""
    torch.manual_seed(0)
    steps, keys, values = [], [], []
    for length in SEQUENCES[shape]:
        pos = sum(k.shape[1] for k in keys)
        q, k, v = random_qkv(length, *shape)
        keys.append(k)
        values.append(v)
        steps.append(((q, k, v, pos), *in_pytorch(q, torch.cat(keys, 1), torch.cat(values, 1))))
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("shape", SEQUENCES)
def test_expected_values_are_executorchs(shape):
    """So the sequences below hold the lab to ExecuTorch, even on a host where it cannot load."""
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    caches = [torch.zeros(1, sum(SEQUENCES[shape]) + 128, shape[2], shape[0]) for _ in "kv"]
    for (q, k, v, pos), expected, _ in sequence(shape):
        theirs = torch.ops.llama.sdpa_with_kv_cache(
            q, k, v, *caches, pos, q.shape[1], None, 0.0, True
        )
        assert_close(theirs, expected, 2e-5)
        assert_close(torch.ops.llama.custom_sdpa(q, *caches, pos, None, 0.0, True), expected, 2e-5)


@pytest.mark.parametrize(
    "align",
    [pytest.param(1, marks=pytest.mark.slow), 4, pytest.param(16, marks=pytest.mark.slow), None],
)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "shape", [pytest.param(s, marks=[pytest.mark.slow] * (s[0] != 8)) for s in SEQUENCES], ids=str
)
def test_upstream_sequences(shape, storage, align):
    lengths = SEQUENCES[shape]
    for mode in MODES:
        graph = attention_graph(mode, *shape, max(lengths), sum(lengths) + 128)
        with on_vulkan(graph, storage=storage, align=align, fuse=False) as program:
            for inputs, output, scores in sequence(shape):
                assert_close(program(*inputs), scores if mode == "weights" else output)
            assert set(program.tensors.storage[program.tensors.role == "state"]) == {storage}


@pytest.mark.parametrize("storage", STORAGES)
def test_alignment_pads_shape_and_allocation(storage):
    graph = attention_graph("fused", 8, 6, 2, 5, 21)
    allocated = []
    for align, padded in ((4, (1, 6, 8, 24)), (16, (1, 6, 16, 32))):
        scores = (
            on_vulkan(graph, storage=storage, align=align)
            .tensors.set_index("name")
            .loc["sdpa_with_kv_cache.scores"]
        )
        assert (scores["shape"], scores["padded_shape"]) == ((1, 6, 5, 21), padded)
        assert scores["allocated_bytes"] >= 4 * torch.Size(padded).numel()
        allocated.append(scores["allocated_bytes"])
    assert allocated[0] < allocated[1]


def test_stages_and_kernels_follow_the_length():
    program = on_vulkan(attention_graph("fused", 8, 6, 2, 5, 149), align=4)
    for length, first in ((1, "scores_cooperative"), (3, "scores_tiled")):
        program(*random_qkv(length, 8, 6, 2), 0)
        kernels = [kernel for kernel in program.dispatches.kernel if "update_cache" not in kernel]
        assert [k.split(":")[1] for k in kernels] == [
            f"attention_{first}",
            "softmax",
            "attention_output",
        ]
    assert not on_vulkan(program.graph, attention="flash").tensors.name.str.contains("scores").any()


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["staged", "flash"])
@pytest.mark.parametrize(
    ("shape", "form"),
    in_turns(
        [(64, 9, 3), (22, 2, 2), (128, 10, 1)],
        [("buffer", torch.float16), ("texture", torch.float16), ("buffer", torch.float32)],
    ),
    ids=str,
)
def test_batches_a_scale_and_large_scores(shape, form, attention):
    (depth, heads, kv_heads), (storage, dtype) = shape, form
    torch.manual_seed(1)
    graph = attention_graph(
        "fused", depth, heads, kv_heads, 131, 401, batch=2, dtype=dtype, scale=2.0
    )
    program = on_vulkan(graph, storage=storage, attention=attention)
    keys, values, pos = [], [], 0
    for length in (1, 131, 1, 67, 2, 1):
        q, k, v = (x.to(dtype) for x in random_qkv(length, depth, heads, kv_heads, 2))
        keys.append(k)
        values.append(v)
        expected, _ = in_pytorch(q, torch.cat(keys, 1), torch.cat(values, 1), 2.0)
        assert_close(program(q, k, v, pos), expected.to(dtype))
        pos += length


DEVICE = open_device().adapter.capabilities
ON_GPU = on_a_gpu()


@pytest.mark.slow
@pytest.mark.parametrize(
    "without", [(), "cooperative_matrix"] + ["cooperative_matrix2"] * ON_GPU, ids=str
)
@pytest.mark.parametrize(("depth", "size"), [(80, 1), (24, 9000)] + [(128, 1), (64, 30)] * ON_GPU)
def test_flash_tiers_with_whole_and_ragged_tiles(depth, size, without):
    """Scores in the billions leave one key with all the weight, and must not overflow it."""
    torch.manual_seed(3)
    length = 1100 if ON_GPU else 150
    q, k, v = (x.half() for x in random_qkv(length, depth, 6, 2))
    q, k = q * size, k * size
    graph = attention_graph("fused", depth, 6, 2, length, length, dtype=torch.float16)
    program = on_vulkan(graph, limits=lab.Limits(without=without))
    expected = in_pytorch(q, k, v)[0].half()
    for rows in (slice(0, 9), slice(9, length)):
        assert_close(program(q[:, rows], k[:, rows], v[:, rows], rows.start), expected[:, rows])


def plain_attention(inputs, **how):
    graph = lab.Graph()
    values = [graph.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(inputs)]
    graph.output(graph.op("scaled_dot_product_attention", *values, **how))
    return graph


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["bool", "float"] + ["none", "causal"] * ON_GPU)
@pytest.mark.parametrize("heads", [2] + [70] * ON_GPU)  # so many take the taller tiles
@pytest.mark.parametrize("depths", [(10, 20)] + [(64, 64), (40, 8), (104, 72), (128, 128)] * ON_GPU)
def test_flash_in_halves_with_masks_and_unequal_depths(depths, heads, mask):
    torch.manual_seed(5)
    rows, keys = 131, 267
    shapes = (rows, depths[0]), (keys, depths[0]), (keys, depths[1])
    inputs = [(3 * torch.randn(2, heads, *shape)).half() for shape in shapes]
    if mask in ("bool", "float"):
        given = torch.randn(2, 1, rows, keys).half()
        given[..., 5, :200] = -torch.inf  # whole tiles have no key for this row
        inputs.append(given > 0 if mask == "bool" else given)
    exact = (x.double() if x.is_floating_point() else x for x in inputs)
    how = {"is_causal": mask == "causal"}
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, **how).half()
    for storage in STORAGES if ON_GPU else ["buffer"]:
        with on_vulkan(plain_attention(inputs, **how), storage=storage) as program:
            assert_close(program(*inputs), expected)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_constant_mask_is_read_only_if_it_changes_a_score(dtype, changed):
    mask = torch.full((1, 7), dtype == torch.bool, dtype=dtype)
    mask[0, 6] = (dtype == torch.bool) != changed
    inputs = [torch.randn(1, 2, rows, 8) for rows in (5, 7, 7)]
    program = on_vulkan(plain_attention(inputs, attn_mask=mask))
    assert_close(program(*inputs), torch.nn.functional.scaled_dot_product_attention(*inputs, mask))
    assert ("mask_load" in program.dispatches.source(0)) == changed


@pytest.mark.parametrize("depth", [10, 48, 64, 80, 112, 128])
@pytest.mark.parametrize(("heads", "rows"), [(2, 64), (70, 128)])
def test_tiles_on_cooperative_matrix2_fit_and_are_shared_evenly(heads, rows, depth):
    graph = plain_attention([torch.empty(1, heads, 131, depth, dtype=torch.float16)] * 3)
    dispatch = lower(partition(graph, Options(), DESKTOP), {}, {}).dispatches[-1]
    tile = {name: value for name, _, value in dispatch.body.constants}
    assert dispatch.body.name == "attention_flash_matrix" and tile["TILE_ROWS"] == rows
    for length in (rows, tile["TILE_KEYS"]):
        assert length * tile["DEPTH"] % (8 * dispatch.threads[0]) == 0
    lint(dispatch, replace(DESKTOP, max_shared_bytes=attention_kernels._MATRIX_SHARED_BYTES))


@pytest.mark.slow
@pytest.mark.parametrize("bindings", [None, 8])
@pytest.mark.parametrize(
    ("depth", "context", "dtype"),
    [(64, 4500, torch.float16), (10, 700, torch.float32), (264, 90, torch.float16)],
)
def test_decoding_joins_its_partitions(depth, context, dtype, bindings):
    """In the same dispatch where the device allows it. A race would show as a changing result."""
    torch.manual_seed(4)
    graph = attention_graph("fused", depth, 4, 2, 1, context, batch=2, dtype=dtype)
    program = on_vulkan(graph, limits=lab.Limits(max_buffer_bindings=bindings))
    _, keys, values = (x.to(dtype) for x in random_qkv(context, depth, 4, 2, 2))
    for pos in (context - 1, 0, 65, context // 2):
        caches = [x.clone() for x in (keys, values)]
        for cache in caches:
            cache[:, pos:] = torch.nan
        program._executor.write_state(dict(zip(graph.states, caches, strict=True)))
        q, new = torch.randn(2, 1, 4, depth).to(dtype), slice(pos, pos + 1)
        inputs = (q, keys[:, new], values[:, new], pos)
        result = program(*inputs)
        assert_close(result, in_pytorch(q, keys[:, : pos + 1], values[:, : pos + 1])[0].to(dtype))
        assert all(program(*inputs).equal(result) for _ in range(300 if ON_GPU else 1))
        written = program._executor.read_state().values()
        for cache, whole in zip(written, (keys, values), strict=True):
            assert cache[:, : pos + 1].equal(whole[:, : pos + 1])
            assert cache[:, pos + 1 :].isnan().all()
    assert (len(program.dispatches) == 1) == (bindings is None and DEVICE.device_scope)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "mode", "dtype", "options"),
    [
        (70, "fused", torch.float16, {}),
        (1, "fused", torch.float32, {"storage": "texture"}),
        (9, "decomposed", torch.float16, {"storage": "texture", "align": 4, "fuse": False}),
        (
            70,
            "decomposed",
            torch.float32,
            {"align": 4, "limits": lab.Limits(max_buffer_bytes=1 << 18)},
        ),
    ],
)
def test_a_sliding_window(window, mode, dtype, options):
    torch.manual_seed(2)
    graph = attention_graph(mode, 24, 6, 2, 203, 401, dtype=dtype, window=window)
    program = on_vulkan(graph, **options)
    q, k, v = (x.to(dtype) for x in random_qkv(401, 24, 6, 2))
    expected, pos = in_pytorch(q, k, v, window=window)[0].to(dtype), 0
    for length in (1, 67, 1, 1, 1, 203, 1, 125, 1):
        rows = slice(pos, pos + length)
        assert_close(program(q[:, rows], k[:, rows], v[:, rows], pos), expected[:, rows])
        pos += length


@pytest.mark.parametrize("how", [{"window": 0}, {"window": 2.5}, {"window": 4, "is_causal": False}])
def test_a_bad_window_is_refused(how):
    with pytest.raises(lab.LabError, match="window (must|needs)"):
        attention_graph("fused", 8, 6, 2, 5, 21, **how)


@pytest.mark.parametrize("storage", STORAGES)
def test_scores_run_in_slices_under_a_buffer_limit(storage):
    limits = lab.Limits(max_buffer_bytes=16384)
    program = on_vulkan(
        attention_graph("fused", 8, 4, 2, 50, 64), storage=storage, align=4, limits=limits
    )
    tensors = program.tensors
    assert (tensors.allocated_bytes[tensors.storage == "buffer"] <= 16384).all()
    for length, slices in ((50, 4), (17, 2), (3, 1)):
        q, k, v = random_qkv(length, 8, 4, 2)
        assert_close(program(q, k, v, 0), in_pytorch(q, k, v)[0])
        assert program.dispatches.kernel.str.contains("scores").sum() == slices


@pytest.mark.slow
def test_32_heads_of_2048_under_128_mib():
    limits = lab.Limits(max_buffer_bytes=128 << 20)
    program = on_vulkan(attention_graph("fused", 4, 32, 8, 2048, 2048), align=4, limits=limits)
    q, k, v = random_qkv(2048, 4, 32, 8)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, enable_gqa=True
    )
    assert_close(program(q, k, v, 0), expected.transpose(1, 2))
    assert program.tensors.allocated_bytes.max() <= 128 << 20


@pytest.mark.parametrize("options", [{}, {"storage": "texture", "align": 4}], ids=str)
def test_decoding_records_and_compiles_nothing_after_the_first_step(options):
    program = on_vulkan(attention_graph("fused", 8, 6, 2, 5, 201), **options)
    q, k, v = random_qkv(201, 8, 6, 2)
    steps = [program(q[:, :1], k[:, :1], v[:, :1], 0)]
    before = dict(created_objects)
    steps += [program(*(x[:, pos : pos + 1] for x in (q, k, v)), pos) for pos in range(1, 201)]
    assert dict(created_objects) == before
    assert_close(torch.cat(steps, 1), in_pytorch(q, k, v)[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pos", [147, 149, -1])
def test_a_write_outside_the_cache_raises_and_writes_nothing(mode, pos):
    program = on_vulkan(attention_graph(mode, 8, 6, 2, 5, 149), align=4)
    with pytest.raises(lab.LabError, match=f"pos = {pos}"):
        program(*random_qkv(3, 8, 6, 2), pos)
    assert all(cache.isnan().all() for cache in program._executor.read_state().values())


def test_caches_start_at_zero_are_never_staged_and_reset():
    graph = lab.Graph()
    cache = graph.state("cache", (1, 4096, 2, 8))
    graph.op("update_cache", graph.input("rows", (1, 1, 2, 8)), cache, graph.scalar("pos"))
    program = on_vulkan(graph, storage="texture")
    rows = torch.ones(1, 1, 2, 8)
    program(rows, 7)
    assert program.read("cache", rows, 9).sum((0, 2, 3)).nonzero().flatten().tolist() == [7, 9]
    assert program.memory.by_kind["staging"] < 1024
    program.reset()
    assert program.read("cache", rows, 9).sum() == 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length", [1, 3])
def test_an_infinite_value_stays_infinite(length, dtype):
    """Threads past the last key must not multiply it by a weight of zero."""
    q, k, v = (torch.rand(1, 2, rows, 8).to(dtype) for rows in (length, 5, 5))
    v[:, :, -1, 0] = torch.inf
    graph = lab.Graph()
    given = (graph.input(name, x.shape, dtype) for name, x in zip("qkv", (q, k, v), strict=True))
    graph.output(graph.op("scaled_dot_product_attention", *given))
    expected = (q.float() @ k.float().mT / 8**0.5).softmax(-1) @ v.float()
    assert_close(on_vulkan(graph)(q, k, v), expected.to(dtype))


def test_buffer_activations_with_texture_caches():
    layouts = {name: lab.Layout("texture") for name in ("k_cache", "v_cache")}
    program = on_vulkan(
        attention_graph("fused", 8, 6, 2, 5, 140), storage="buffer", layouts=layouts
    )
    for inputs, output, _ in sequence((8, 6, 2)):
        assert_close(program(*inputs), output)
    assert set(program.tensors.name[program.tensors.storage == "texture"]) == set(layouts)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_step_sees_its_own_row_as_a_narrower_cache_holds_it(narrow, rotates, storage):
    generator, g = torch.Generator().manual_seed(0), lab.Graph()
    q, k, v = (g.input(name, (1, 1, 2, 12)) for name in "qkv")
    inputs = [torch.randn(1, 1, 2, 12, generator=generator) + shift for shift in (0, 300, 300)]
    past = 300 + torch.randn(1, 8, 2, 12, generator=generator)
    caches = [g.state(name, past.shape, narrow, past) for name in ("keys", "values")]
    if rotates:
        q, k = g.op("apply_rotary_emb_hf", q, k, torch.ones(8, 12), torch.zeros(8, 12), 3)
    g.output(g.op("sdpa_with_kv_cache", q, k, v, *caches, 3))
    program = on_vulkan(g, storage=storage)
    assert (program(*inputs) - run_eagerly(g, inputs)[0]).abs().max() < 2e-3
    assert program.dispatches.kernel.str.contains("decode").sum() == 1
