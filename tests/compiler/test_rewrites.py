"""Each named rewrite: what it makes of a graph, its off switch, and what it refuses."""

import re
from collections import Counter
from random import Random

import pytest
import torch
from support import ROOT, STORAGES, as_list, assert_close, on_vulkan, run_eagerly

import etvk_lab as lab


def ops(graph):
    return [node.op.short_name for node in graph.nodes]


def random(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def assert_rewrites(graph, rule, op, inputs, numbers=None):
    """The rule makes one `op` and keeps the results, and without the rule there is none."""
    rewrite = lab.rewrite(graph, {rule})
    assert rewrite.applied == {rule: 1}, rewrite
    assert ops(rewrite.before).count(op) == 0 and ops(rewrite.after).count(op) == 1
    assert_close(run_eagerly(rewrite.after, inputs, numbers), run_eagerly(graph, inputs, numbers))
    rules = lab.rules()
    assert rule not in lab.rewrite(graph, set(rules.name[rules.builtin]) - {rule}).applied
    assert op not in ops(lab.rewrite(graph, False).after)
    return rewrite.after


def assert_refuses(graph, rule, **options):
    assert rule not in lab.rewrite(graph, **options).applied


# RMS norm


def meta_norm(x, w):
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 3e-2)).type_as(x) * w


def hf_norm(x, w):
    wide = x.to(torch.float32)
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, w):
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return (wide * scale * (1 + w.float())).type_as(x)


NORMS = {
    "meta": meta_norm,
    "hf": hf_norm,
    "gemma": gemma_norm,
    "divided": lambda x, w: w * x / (0.5 + (x**2).mean(2).unsqueeze(-1)).sqrt(),
    "summed": lambda x, w: x * (w.view(1, 1, -1) * ((x * x).sum(-1, True) / 7 + 0.1) ** -0.5),
}


@pytest.mark.parametrize(
    "spelling, dtype",
    [(name, torch.float32) for name in NORMS] + [(name, torch.half) for name in list(NORMS)[:3]],
)
def test_rms_norm_spellings(spelling, dtype):
    inputs = random((2, 3, 7), (7,), dtype=dtype)
    graph = lab.trace(NORMS[spelling], inputs)
    after = assert_rewrites(graph, "decomposed_rms_norm", "rms_norm", inputs)
    assert after.nodes[-1].op.short_name == "rms_norm"
    assert after.nodes[-1].arguments["weight"] is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
@pytest.mark.parametrize("eps", [None, 1e-3])
def test_pytorchs_rms_norm_merges_with_its_neighbours(eps, dtype):
    def block(x, gain, w):
        y = torch.nn.functional.linear(torch.rms_norm(x, [24], gain, eps), w)
        return x + torch.rms_norm(y, [24], None, eps)

    x, gain, w = random((1, 24), (24,), (24, 24), dtype=dtype)
    x = x * 3e-4  # so that eps counts
    graph = lab.trace(lambda x: block(x, gain, w), (x,))
    with on_vulkan(graph) as program:
        assert_close(program(x), block(x, gain, w))
        assert len(program.dispatches) == 2


def test_a_norm_of_two_dims_or_with_statistics_in_use_keeps_its_op():
    def function(x):
        y, mean, _ = torch.native_layer_norm(x, [7], None, None, 1e-5)
        return torch.rms_norm(y, [3, 7]) + mean

    assert_refuses(lab.trace(function, random((2, 3, 7))), "norms_of_rows")


def norm_nodes(g, x, eps=1e-3, axis=-1, between=lambda: None):
    mean = g.op("mean", g.op("mul", x, x), [axis], True, name="mean")
    between()
    return g.op("mul", g.op("rsqrt", g.op("add", mean, eps)), x)


def test_rms_norm_by_hand_with_dynamic_dims_runs_in_one_dispatch():
    g = lab.Graph()
    x = g.input("x", (lab.Dim("S", max=9), lab.Dim("D", max=33)))
    g.output(norm_nodes(g, x, eps=0.25))
    inputs = random((5, 13))
    after = assert_rewrites(g, "decomposed_rms_norm", "rms_norm", inputs, {"S": 5, "D": 13})
    assert after.nodes[0].arguments["eps"] == 0.25
    program = on_vulkan(g)
    assert program.check(*inputs).ok and len(program.dispatches) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * torch.rsqrt((x * x).mean(0, keepdim=True) + 1e-5),
        lambda x, y: x * torch.rsqrt((x * x).mean(-1) + 1e-5),
        lambda x, y: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-5),
        lambda x, y: y * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5),
        lambda x, y: x * torch.rsqrt((x * x.t()).mean(-1, keepdim=True) + 1e-5),
        lambda x, y: x * torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-5),
        lambda x, y: x * torch.rsqrt((x * x).mean(-1, keepdim=True).half().float() + 1e-5),
    ],
    ids=["axis", "no keepdim", "sum", "other tensor", "transposed", "sqrt", "rounded"],
)
def test_what_only_resembles_rms_norm_is_left(function):
    assert_refuses(lab.trace(function, random((4, 4), (4, 4))), "decomposed_rms_norm")


def test_a_weight_for_each_row_stays_outside_the_norm():
    inputs = random((4, 4), (4, 1))
    after = assert_rewrites(lab.trace(hf_norm, inputs), "decomposed_rms_norm", "rms_norm", inputs)
    assert ops(after) == ["rms_norm", "mul"]


def test_a_value_needed_elsewhere_stops_a_match():
    g = lab.Graph()
    g.output(norm_nodes(g, g.input("x", (3, 8))))
    assert_refuses(g, "decomposed_rms_norm", layouts={"mean": lab.Layout("texture")})
    g.output(g["mean"])
    assert_refuses(g, "decomposed_rms_norm")


def test_a_write_within_a_pattern_stops_the_match_and_one_after_it_does_not():
    def build(within):
        g = lab.Graph()
        x, state = g.input("x", (3, 8)), g.state("s", (3, 8), initial=random((3, 8))[0] + 1)
        g.output(norm_nodes(g, state, between=lambda: within and g.assign(state, x)))
        g.assign(state, x)
        return g

    assert_refuses(build(True), "decomposed_rms_norm")
    assert_rewrites(build(False), "decomposed_rms_norm", "rms_norm", random((3, 8)))


# Rotary embeddings


def meta_turn(x, cos, sin):
    real, imaginary = x.float().reshape(*x.shape[:-1], -1, 2).unbind(-1)
    cos, sin = (table.view(1, x.shape[1], 1, -1) for table in (cos, sin))
    pairs = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(pairs, -1).flatten(3).type_as(x)


def strided_turn(x, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([-b * sin + cos * a, cos * b + sin * a], 4).reshape(x.shape)


def half_turn(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def hf_turn(x, cos, sin):
    return half_turn(x, cos.unsqueeze(1), sin.unsqueeze(1))


def partial_turn(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([hf_turn(x[..., :width], cos, sin), x[..., width:]], -1)


def both(turn):
    return lambda q, k, cos, sin: (turn(q, cos, sin), turn(k, cos, sin))


def rope_inputs(table, heads_first=False, dtype=torch.float32):
    # S equals the number of Q heads, so that shapes alone cannot tell the two layouts apart.
    return random(
        (2, 3, 3, 8), (2, 1, 3, 8) if heads_first else (2, 3, 1, 8), table, table, dtype=dtype
    )


@pytest.mark.parametrize(
    "turn, dtype",
    [(meta_turn, torch.float32), (meta_turn, torch.half), (strided_turn, torch.float32)],
)
def test_meta_rope(turn, dtype):
    inputs = rope_inputs((3, 4), dtype=dtype)
    graph = lab.trace(both(turn), inputs)
    after = assert_rewrites(graph, "decomposed_rope", "apply_rotary_emb", inputs)
    assert len(after.nodes) == 1
    assert [value.name for value in after.nodes[0].inputs] == [v.name for v in graph.inputs]


@pytest.mark.parametrize(
    "turn, table, heads_first, views",
    [
        (hf_turn, (2, 3, 8), True, 4),
        (hf_turn, (1, 3, 8), True, 6),
        (lambda x, *tables: hf_turn(x.transpose(1, 2), *tables), (2, 3, 8), False, 2),
        (partial_turn, (3, 8), False, 0),
        (partial_turn, (3, 4), False, 0),
    ],
    ids=["tables per batch", "shared tables", "transposed", "executorch", "partial"],
)
def test_hugging_face_rope(turn, table, heads_first, views):
    inputs = rope_inputs(table, heads_first)
    graph = lab.trace(both(turn), inputs)
    after = assert_rewrites(graph, "decomposed_rope_hf", "apply_rotary_emb_hf", inputs)
    assert len(after.nodes) <= 1 + views


@pytest.mark.parametrize(
    "turn, table",
    [
        (lambda x, c, s: x * c[:, None] + torch.cat((x[..., 4:], -x[..., :4]), -1) * s[:, None], 8),
        (lambda x, c, s: x * c[:, None] + torch.cat((-x[..., 3:], x[..., :3]), -1) * s[:, None], 8),
        (lambda x, c, s: half_turn(x, c[:, None], s.flatten()[:8]), 8),
        (lambda x, c, s: torch.cat([(a := x[..., :4]) * c[:, None] - (b := x[..., 4:]) * s[:, None],
                                    a * s[:, None] + b * c[:, None]], -1)[..., 1:], 4),
    ],
    ids=["other sign", "uneven halves", "one angle", "halves with narrow tables"],
)  # fmt: skip
def test_what_only_resembles_rope_is_left(turn, table):
    applied = lab.rewrite(lab.trace(both(turn), rope_inputs((3, table)))).applied
    assert not {"decomposed_rope", "decomposed_rope_hf"} & set(applied)


def test_a_user_of_q_that_comes_before_k_is_moved_after_both():
    def function(q, k, cos, sin):
        return meta_turn(q, cos, sin).exp(), meta_turn(k.tanh(), cos, sin)

    inputs = rope_inputs((3, 4))
    after = assert_rewrites(
        lab.trace(function, inputs), "decomposed_rope", "apply_rotary_emb", inputs
    )
    assert ops(after) == ["tanh", "apply_rotary_emb", "exp"]


def test_two_rotations_in_a_row_are_not_a_pair():
    def function(q, k, cos, sin):
        return meta_turn(meta_turn(q, cos, sin).tanh(), cos, sin)

    assert_refuses(lab.trace(function, rope_inputs((3, 4))), "decomposed_rope")


def misspelt_block(seed):
    """A norm and a rotation in which any detail may be wrong. Equal lengths hide nothing."""
    chance, g = Random(seed), lab.Graph()

    def usually(right, *wrong):
        return chance.choice(wrong) if chance.random() < 0.05 else right

    def either_order(op, *pair):
        return g.op(op, *chance.sample(pair, 2))

    def norm(x):
        mean = g.op("mean", either_order("mul", x, usually(x, q, k)), [usually(-1, 1, 2)], True)
        scale = g.op(usually("rsqrt", "sqrt"), g.op("add", mean, 0.5, alpha=usually(1, 2)))
        weight = g.op("view", w, usually([4], [4, 1], [4, 1, 1]))
        return either_order("mul", either_order("mul", usually(x, q), scale), weight)

    def turn(x):
        if usually(False, True):
            x = g.op("permute", x, chance.choice([[0, 2, 1, 3], [0, 1, 3, 2]]))
        first = g.op("slice", x, 3, *usually((0, 2), (1, 3), (0, 4, 2)))
        second = g.op(usually("neg", "clone"), g.op("slice", usually(x, k), 3, 2, 4))
        partners = g.op("cat", usually([second, first], [first, second]), 3)
        c, s = (
            g.op("unsqueeze", usually(t, cos, sin), usually(axis, 1 - axis)) for t in (cos, sin)
        )
        terms = either_order("mul", x, c), either_order("mul", partners, s)
        return either_order(usually("add", "sub"), *terms)

    q, k = (g.input(name, (1, 4, 4, 4)) for name in "qk")
    cos, sin, w = g.input("cos", (4, 4)), g.input("sin", (4, 4)), g.input("w", (4,))
    axis = chance.choice([0, 1])
    g.output(turn(norm(q)), turn(norm(k)))
    return g


@pytest.mark.slow
def test_no_misspelling_is_fused_into_something_else():
    inputs, fused = random((1, 4, 4, 4), (1, 4, 4, 4), (4, 4), (4, 4), (4,)), Counter()
    for seed in range(100):
        graph = misspelt_block(seed)
        rewrite = lab.rewrite(graph, {"decomposed_rms_norm", "decomposed_rope_hf"})
        assert_close(run_eagerly(rewrite.after, inputs), run_eagerly(graph, inputs))
        fused.update(rewrite.applied)
    assert 20 < fused["decomposed_rope_hf"] < 80 and 100 < fused["decomposed_rms_norm"] < 200


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_a_hugging_face_llama_is_fused_at_every_length(storage):
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=20,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = LlamaModel(config).eval().layers

        def forward(self, x, cos, sin):
            for layer in self.layers:
                x = layer(x, position_embeddings=(cos, sin))
            return x

    model, length = Layers(), {1: torch.export.Dim("S", max=16)}
    graph = lab.trace(model, random((2, 5, 32), (2, 5, 8), (2, 5, 8)), [length] * 3)
    applied = lab.rewrite(graph).applied
    assert (applied["decomposed_rms_norm"], applied["decomposed_rope_hf"]) == (4, 2)
    inputs = random((2, 7, 32), (2, 7, 8), (2, 7, 8))
    program = on_vulkan(graph, storage=storage)
    assert_close(program(*inputs), model(*inputs).detach())
    assert program.check(*inputs).ok


# Caches, scalars and copies


def cached_attention(positions=lambda g, pos: (pos, pos, pos), peek=False):
    g = lab.Graph()
    q, k, v = (g.input(name, (1, 2, 2, 8)) for name in "qkv")
    k_pos, v_pos, read_pos = positions(g, g.scalar("pos"))
    k_cache, v_cache = (g.state(name, (1, 8, 2, 8)) for name in ("k_cache", "v_cache"))
    g.op("update_cache", k, k_cache, k_pos)
    if peek:
        g.output(g.op("neg", k_cache))
    g.op("update_cache", v, v_cache, v_pos)
    g.output(g.op("custom_sdpa", q, k_cache, v_cache, read_pos, is_causal=True))
    return g


def test_sdpa_with_kv_cache():
    g, inputs = cached_attention(), [*random(*[(1, 2, 2, 8)] * 3), 3]
    after = assert_rewrites(g, "sdpa_with_kv_cache", "sdpa_with_kv_cache", inputs)
    assert len(after.nodes) == 1
    assert_close(as_list(on_vulkan(g)(*inputs)), run_eagerly(g, inputs))


@pytest.mark.parametrize(
    "how",
    [
        {"positions": lambda g, pos: (pos, g.op("add", pos, 1), pos)},
        {"positions": lambda g, pos: (pos, pos, 0)},
        {"peek": True},
    ],
    ids=["writes differ", "read differs", "read between"],
)
def test_cache_writes_that_do_not_belong_to_the_attention_stay(how):
    assert_refuses(cached_attention(**how), "sdpa_with_kv_cache")


def selected_row(source=lambda g, positions: positions):
    g = lab.Graph()
    table, positions = g.input("table", (6, 4)), g.input("positions", (3,), torch.int64)
    g.output(g.op("select", table, 0, g.op("item", g.op("select", source(g, positions), 0, 1))))
    return g


def test_select_as_symint():
    g, inputs = selected_row(), [*random((6, 4)), torch.tensor([0, 4, 1])]
    after = assert_rewrites(g, "select_as_symint", "select_as_symint", inputs)
    assert ops(after) == ["select_as_symint", "select"]
    assert_close(on_vulkan(g)(*inputs), inputs[0][4])


def test_an_integer_that_the_gpu_computes_is_not_read_from_an_input():
    assert_refuses(selected_row(lambda g, positions: g.op("add", positions, 1)), "select_as_symint")


@pytest.mark.parametrize("copy", ["clone", "alias_copy", "_to_copy", "_to_dim_order_copy"])
def test_remove_copies(copy):
    g = lab.Graph()
    g.output(g.op("neg", g.op(copy, g.input("x", (3, 5)))))
    rewrite = lab.rewrite(g, {"remove_copies"})
    assert (ops(rewrite.before), ops(rewrite.after)) == ([copy, "neg"], ["neg"])
    assert ops(lab.rewrite(g, False).after) == [copy, "neg"]


def test_a_cast_and_a_copy_of_state_are_kept():
    g = lab.Graph()
    x, state = g.input("x", (3, 5)), g.state("s", (3, 5))
    before = g.op("clone", state)
    g.assign(state, x)
    g.output(before, g.op("_to_copy", g.op("_to_copy", x, dtype=torch.half), dtype=torch.float32))
    assert_refuses(g, "remove_copies")


def test_an_unknown_rule_is_refused_with_the_nearest_name():
    with pytest.raises(lab.LabError, match="Did you mean 'decomposed_rope'"):
        lab.rewrite(cached_attention(), {"decomposed_rop"})


def test_the_manual_lists_every_built_in_rule():
    page = (ROOT / "docs" / "rewrites.md").read_text(encoding="utf-8")
    rules = lab.rules()
    assert re.findall(r"^\| `(\w+)` \|", page, re.M) == list(rules.name[rules.builtin])
