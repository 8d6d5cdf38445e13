"""The judge finds planted faults and reports no plain rounding, however the values are spread."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import on_vulkan

import etvk_lab as lab
from etvk_lab.measure.comparison import END_TO_END, judge
from etvk_lab.measure.node_check import NodeCheck, Observation
from etvk_lab.ops.formulas import pointwise
from etvk_lab.ops.registry import REGISTRY

SHAPES = [(120,), (7, 33), (3, 40, 257)]


def masked(share, value):
    def draw(shape):
        x = torch.randn(shape)
        x.view(-1)[torch.randperm(x.numel())[: max(1, int(share * x.numel()))]] += value
        return x

    return draw


SPREADS = {
    "dense": torch.randn,
    "small": lambda shape: torch.randn(shape) / 50,
    "large": lambda shape: torch.randn(shape) * 3000,
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.08),
    "one mask value": masked(0, -1e9),
    "half masked": masked(0.5, -1e4),
    "mostly masked": masked(0.97, -1e9),
    "masked by infinity": masked(0.6, -torch.inf),
    "cauchy": lambda shape: torch.empty(shape).cauchy_().clamp(-6e4, 6e4),
    "log-normal": lambda shape: torch.randn(shape).mul(2.5).exp().clamp(max=6e4),
}


def trials(spread, half):
    """Seeded tensors, each with the places of its ordinary elements from the smallest up."""
    for seed, shape in itertools.product(range(6), SHAPES):
        torch.manual_seed(seed)
        x = SPREADS[spread](shape)
        if half and "mask" in spread:
            x = x.where(x.isinf(), x.clamp(min=-6e4))
        size = x.flatten().abs()
        is_ordinary = (size > 0) & (size < (100 if "mask" in spread else torch.inf))
        yield x, is_ordinary.nonzero()[:, 0][size[is_ordinary].argsort()]


def planted(x, places):
    middle = places[len(places) // 2]
    for name, where, change in [
        ("all negated", places, torch.neg),
        ("all a tenth too large", places, lambda values: values * 1.1),
        ("the smaller half lost", places[: len(places) // 2 + 1], torch.zeros_like),
        ("one negated", middle, torch.neg),
        ("one lost", middle, torch.zeros_like),
        ("one NaN", places[0], lambda values: values * torch.nan),
        ("junk in the smallest", x.abs().argmin(), lambda values: values + x.view(-1)[places[-1]]),
    ]:
        faulty = x.clone()
        faulty.view(-1)[where] = change(x.view(-1)[where])
        yield name, faulty


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("spread", SPREADS)
def test_planted_faults_are_all_found(spread, half):
    for x, places in trials(spread, half):
        for name, faulty in planted(x, places):
            assert judge(faulty, x, half).fault, name
            if not half:
                assert judge(faulty, x, half, END_TO_END[torch.float32]).fault, name


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("spread", SPREADS)
def test_plain_rounding_is_never_reported(spread, half):
    for x, _ in trials(spread, half):
        rounded = x * (1 + 3e-7 * torch.randn(x.shape))
        if spread in ("dense", "small", "large"):  # as sums, they keep their terms' rounding
            rounded += (2e-4 if half else 1e-6) * x.std() * torch.randn(x.shape)
        for tolerance in (None, END_TO_END[torch.float16 if half else torch.float32]):
            assert not judge(rounded.half().float() if half else rounded, x, half, tolerance).fault


@pytest.mark.parametrize(("scale", "mask"), [(0, -1e4), (0, -1e9), (500, -1e9), (1e5, -1e12)])
def test_a_mask_hides_no_fault_among_zeros_or_large_values(scale, mask):
    above = torch.ones(32, 32).triu(1).bool()
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) * scale
    right, wrong = x.masked_fill(above, mask), (7 - x).masked_fill(above, mask)
    for half, tolerance in itertools.product([False, True], [None, END_TO_END[torch.float16]]):
        assert judge(wrong, right, half, tolerance).fault
        assert not judge(right * (1 + 3e-7), right, half, tolerance).fault


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("spread", SPREADS)
def test_a_kernel_is_judged_the_same_way(spread, precision):
    graph, names = lab.Graph(), {"right": "{0}", "wrong": "abs({0}) < 99.0 ? -{0} : {0}"}
    given = graph.input("x", SHAPES[1])
    for name, formula in names.items():
        op = pointwise(f"test.{name}", formula, lambda x: x + 0)
        del REGISTRY[op.name]
        graph.output(*graph.outputs, graph.op(op, given))
    x, _ = list(trials(spread, bool(precision)))[1]
    report = on_vulkan(graph, precision=precision, fuse=False).check(x)
    assert report.table["ok"].tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["staged", "flash"])
def test_a_cache_that_is_mostly_zeros_passes(attention):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    program = on_vulkan(lab.llama(config, context=256), attention=attention)
    report = program.check(*program.example_inputs(S=16, pos=0))
    assert report.ok, report


def checked(model, *inputs, **options):
    return on_vulkan(lab.trace(model, inputs), **options).check(*inputs)


def test_a_nan_that_only_halves_cause_fails():
    def entropy(x):
        p = x.softmax(0)
        return -(p * p.log()).sum()

    x = torch.tensor([0.0, -20])
    assert checked(entropy, x).ok
    report = checked(entropy, x, precision="fp16")
    assert report.first_bad == "log" and "where full precision does not" in report.problem


@pytest.mark.parametrize(
    "rank", [torch.argmax, lambda x: x.topk(2)[1], lambda x: torch.eye(3)[x.argsort()]]
)
def test_a_ranking_that_only_halves_change_fails(rank):
    x = torch.tensor([1.0002, 1.0004, 1.0])
    assert checked(lambda x: rank(x), x).ok
    report = checked(lambda x: rank(x), x, precision="fp16")
    assert not report.ok and "fp16 changes the ranking" in report.problem


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.topk(20),
        lambda x: x.argsort(descending=True),
        lambda x: x.topk(9, sorted=False),
        lambda x: (x + torch.arange(70) / 100).topk(9, sorted=False)[0],
        lambda x: torch.arange(70.0).sin()[x.topk(20)[1]].cumsum(1),
    ],
)
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_ties_trace_and_pass(model, precision):
    torch.manual_seed(0)
    report = checked(model, torch.randint(4, (2, 70)).float(), precision=precision)
    assert report.ok and "traced module" in report.compared_with, report


def test_only_valid_answers_pass_at_a_tie():
    x = torch.tensor([5.0, 1, 5, 5])
    program = on_vulkan(lab.trace(lambda x: x.topk(2)[1], x))
    answers = [(3, 2), (2, 0), (0, 1), (2, 2), (0, 4)]
    verdicts = [program.check(x, expected=torch.tensor(each)).ok for each in answers]
    assert verdicts == [True, True, False, False, False]
    stable = on_vulkan(lab.trace(lambda x: x.sort(stable=True)[1], x))
    assert not stable.check(x, expected=torch.tensor([1, 2, 0, 3])).ok


@pytest.mark.parametrize("last", [torch.exp, torch.argmax])
def test_outputs_that_are_all_nan_are_not_a_match(last):
    report = checked(lambda x: last((x - 9).sqrt()), torch.rand(5))
    assert (report.ok, report.first_bad, report.first_non_finite) == (False, None, "sqrt")
    for text in (repr(report), report._repr_html_()):
        assert "nothing could be compared" in text and "at sqrt" in text and "Matches" not in text


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min])
def test_rounding_does_not_excuse_a_fully_masked_row(mask):
    scores = torch.randn(3, 5)
    scores[1] = mask
    graph = lab.trace(lambda x: x.softmax(-1), scores)
    (node,), (x,), (y,) = graph.nodes, graph.inputs, graph.outputs
    right, wrong = scores.softmax(-1), scores.softmax(-1).index_fill(0, torch.tensor(1), 0)
    for found in (right, wrong):
        seen = Observation({}, {x: scores}, {(node.name, y): found}, {y: found})
        assert NodeCheck(graph, seen).rows[node].ok == (found is right)

    q, bias = torch.randn(1, 2, 3, 8), scores[:, :3].contiguous()
    graph = lab.trace(lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias), (q, bias))
    assert on_vulkan(graph).check(q, bias).ok
    assert not on_vulkan(graph, precision="fp16").check(q, bias).ok  # the row becomes -inf
