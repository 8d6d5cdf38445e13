"""Ops and sizes that the lab once got wrong or refused, each beside its neighbours."""

import pytest
import torch
from support import STORAGES, as_list, assert_close, on_vulkan
from torch.nn import functional as F

import etvk_lab as lab

ON_CPU = pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_traces(function, *inputs, fallback="error"):
    graph = lab.trace(function, inputs)
    for storage in STORAGES:
        with lab.compile(graph, storage=storage, fallback=fallback) as program:
            assert_close(as_list(program(*inputs)), as_list(function(*inputs)))


# Norms under precision="fp16"

NORMS = {
    "norm": lambda x: (x.norm(), x.norm(p=3, dim=-1), torch.linalg.matrix_norm(x)),
    "normalize": lambda x: [F.normalize(x, p) for p in (1, 2, torch.inf)],
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(1)),
    "distances": lambda x: (F.pairwise_distance(x, -x, eps=0), torch.dist(x, -x)),
    "products": lambda x: [
        (x * x).sum(-1).sqrt(),
        ((x - x.flip(1)) * (x - x.flip(1))).sum(-1) ** 0.5,
        torch.dot(x[0], x[0]).sqrt(),
        torch.einsum("ij,ij->i", x, x).sqrt(),
        (x[:, 0] ** 2 + x[:, 1] ** 2).sqrt(),
    ],
    "scaled": lambda x: [
        x * torch.rsqrt(x.square().sum(-1) + 1e-12).unsqueeze(-1),
        x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12),
        x * 9 / ((x * 9).var(-1, keepdim=True) + 1e-12).sqrt(),
        x.renorm(2, 0, 1.0),
    ],
    "pools": lambda x: (F.lp_pool1d(x, 2, 2), F.local_response_norm(x[..., None], 2)),
    "matrices": lambda x: [
        torch.cdist(x, -x[:1], compute_mode="use_mm_for_euclid_dist"),
        (x @ x.T).diagonal().sqrt(),
        torch.stack([x[:, 0] ** 2, x[:, 1] ** 2]).cumsum(0).sqrt(),
    ],
    "after_a_linear": lambda x: F.normalize(F.linear(x, torch.eye(2))),
    "of_halves": lambda x: x.half().norm(dim=-1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_accumulates_in_fp32(name):
    """The rows' squares overflow a half, underflow it, and are zero."""
    x = torch.tensor([[300.0, 400.0], [2.0**-13, -(2.0**-14)], [0.0, 0.0]])
    graph, expected = lab.trace(NORMS[name], x), NORMS[name](x)
    for options in ({"storage": "buffer"}, {"storage": "texture", "fuse": False}):
        with on_vulkan(graph, precision="fp16", **options) as program:
            torch.testing.assert_close(program(x), expected, rtol=3e-3, atol=1e-7)
            assert program.check(x).ok


def test_a_norm_that_is_one_node_accumulates_in_fp32():
    g = lab.Graph()
    g.output(g.op("linalg_vector_norm", g.input("x", (2,))))
    with on_vulkan(g, precision="fp16") as program:
        assert program(torch.tensor([300.0, 400.0])) == 500


def test_what_is_round_a_norm_stays_half():
    def model(x):
        gated = x.relu() * x.sigmoid()
        return F.normalize(gated + x.pow(3).tanh()).softmax(-1)

    with on_vulkan(lab.trace(model, noise(3, 8)), precision="fp16", fuse=False) as program:
        table = program.tensors
    wide = table[table["note"].str.contains("kept as float32")]["name"]
    assert len(wide) >= 3
    assert all(name.startswith(("linalg_vector_norm", "clamp_min", "expand_as")) for name in wide)


# Ops


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
def test_a_pad_that_also_crops(mode):
    x = torch.arange(20.0).view(1, 4, 5)
    widths = [(-1, 1, 0, 0), (2, -1, -1, 3), (-2, -1, 1, -2), (-1, 4, 2, 1)]
    assert_traces(lambda x: tuple(F.pad(x, each, mode) for each in widths), x)


def test_a_circular_pad_wraps_round_what_is_left():
    g = lab.Graph()
    g.output(g.op("pad", g.input("x", (1, lab.Dim("S", max=9))), [-1, 1], "circular"))
    with on_vulkan(g) as program:
        assert program(torch.arange(4.0)[None]).tolist() == [[1, 2, 3, 1]]
        with pytest.raises(lab.LabError, match="border"):
            program(torch.ones(1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "leading",
    [
        [(1, 3), (2, 3), (2, 3)],
        [(2, 1), (2, 3), (2, 3)],
        [(2, 3), (1, 3), (2, 1)],
        [(), (2, 3), (3,)],
        [(2, 3), (), ()],
        [(1,), (4,), (4,)],
        [(2, 1, 3), (1, 2, 3), (3,)],
    ],
    ids=str,
)
def test_attention_broadcasts_its_leading_dims(leading):
    q, k, v = (noise(*a, *b) for a, b in zip(leading, [(2, 8), (5, 8), (5, 6)], strict=True))
    assert_traces(F.scaled_dot_product_attention, q, k, v, noise(2, 5))


@ON_CPU
@pytest.mark.parametrize("shapes", [((4,), (3, 4)), ((3, 1), (4,)), ((3, 4), (4,))], ids=str)
def test_masked_select_broadcasts(shapes):
    x, mask = noise(*shapes[0]), noise(*shapes[1]) > -1
    assert_traces(lambda x, mask: x.masked_select(mask) * 2, x, mask, fallback="cpu")


@ON_CPU
@pytest.mark.parametrize("name", ["unique", "unique_consecutive"])
def test_unique_along_the_last_dim(name):
    x = torch.tensor([[1, 1, 2, 1], [3, 3, 4, 3]])
    assert_traces(lambda x: getattr(x, name)(dim=-1, return_counts=True), x, fallback="cpu")


def test_a_half_that_overflows_only_in_pytorch_is_traced():
    x, y = torch.tensor([5.0, 1.0]).half(), torch.tensor([-4.0, 1.0]).half()
    assert F.soft_margin_loss(x, y).isinf()
    with pytest.warns(UserWarning, match="could not be compared.*overflows float16"):
        graph = lab.trace(F.soft_margin_loss, (x, y))
    with on_vulkan(graph) as program:
        assert_close(program(x, y), F.soft_margin_loss(x.float(), y.float()).half())


def test_elements_that_a_model_never_writes_do_not_fail_its_trace():
    def model(x):
        torch.full((2, 64), 7.0)  # the allocator is likely to hand this memory out again
        out = torch.empty(2, 64)
        out[0] = x
        return out, torch.empty_strided((5, 5), (2, 1), dtype=torch.int32)

    x = noise(64)
    with on_vulkan(lab.trace(model, x)) as program:
        assert torch.equal(program(x)[0][0], x)


def test_adaptive_max_pool3d():
    assert_traces(lambda x: F.adaptive_max_pool3d(x, (2, 3, None), True), noise(3, 4, 4, 6))


@ON_CPU
def test_a_decomposition_that_gives_other_results_is_not_used():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    assert_traces(lambda q, k: flash(q, k, k), noise(1, 2, 3, 8), noise(1, 2, 6, 8), fallback="cpu")
    assert_traces(lambda x: (x + 1, torch.tril_indices(20, 0)), noise(3), fallback="cpu")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: torch.histogramdd(x, (2, 3)), "is a list"),
    ],
)
def test_a_result_that_no_graph_can_hold_is_refused(function, cause):
    with pytest.raises(lab.LabError, match=cause):
        lab.trace(function, noise(5, 2))


# Sizes


@pytest.mark.parametrize(
    "function",
    [
        lambda x, S: x.sum() / (S * S),
        lambda x, S: x[:2].long() - S * S,
        lambda x, S: x[:2] * (S * S // 7),
        lambda x, S: x[:2] * (S * S) ** -0.5,
    ],
)
def test_a_size_beyond_32_bits_is_refused_and_not_wrapped(function):
    def model(x):
        return function(x, x.shape[0])

    graph = lab.trace(model, torch.ones(9), ({0: lab.Dim("S", max=50_000, min=3)},))
    with on_vulkan(graph) as program:
        assert_close(program(torch.ones(46_340)), model(torch.ones(46_340)))
        with pytest.raises(lab.LabError, match=r"S\*\*2 in 32 bits.*S = 50000"):
            program(torch.ones(50_000))


def test_a_sum_of_scalars_beyond_32_bits_is_refused_only_in_a_shader():
    g = lab.Graph()
    total = g.op("add", g.scalar("a"), g.scalar("b"))
    g.output(total)
    with on_vulkan(g) as program:
        assert program(2**31 - 1, 5) == 2**31 + 4
    g.output(g.op("full", [1], total, dtype=torch.int64))
    with on_vulkan(g) as program, pytest.raises(lab.LabError, match="32 bits"):
        program(2**31 - 1, 5)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["outputs", "relu"])
def test_many_linears_of_one_input_share_few_shaders(use):
    weights, x = noise(100, 8, 16), noise(1, 16)
    g = lab.Graph()
    given = g.input("x", x.shape)
    products = [g.op("linear", given, weight) for weight in weights]
    g.output([g.op("relu", y) for y in products] if use == "relu" else products)
    with on_vulkan(g) as program:
        expected = (weights @ x[0]).unsqueeze(1)
        assert_close(program(x), list(expected.relu() if use == "relu" else expected))
        table = program.dispatches
    assert len(set(map(table.source, table.index))) <= 16


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"context": 2**30}, "context must be at most"),
        ({"hidden": 2**50}, "ran out of memory"),
        ({"hidden": 2**62}, "ran out of memory"),
        ({"heads": 0}, "heads must be"),
    ],
)
def test_a_block_that_cannot_be_built_is_a_lab_error(sizes, cause):
    with pytest.raises(lab.LabError, match=cause):
        lab.llama_block(**sizes)
