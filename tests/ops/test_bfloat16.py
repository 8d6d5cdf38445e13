"""bfloat16 runs on Vulkan, in two bytes, with its range and its dtypes."""

import pytest
import torch
from decoders import TOKENS, assert_same_logits, random_model
from support import LAYOUTS, STORAGES, as_list, assert_close, layout_id, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.graph.examples import example_graph
from etvk_lab.measure.comparison import relative_error
from etvk_lab.ops.registry import REGISTRY
from etvk_lab.ops.scalars import on_host

BFLOAT = torch.bfloat16
OPTIONS = [
    *LAYOUTS[::3],
    LAYOUTS[5],
    {"storage": "texture", "limits": lab.Limits(without={"fp16"})},
]


@pytest.mark.parametrize("options", OPTIONS, ids=["buffer", "texture", "channels", "no fp16"])
def test_every_value_is_read_and_every_tie_rounded_as_in_pytorch(options):
    every = torch.arange(-(2**15), 2**15).short().view(BFLOAT)
    every = every[(every == 0) | ~(every.abs() < 2**-126)]  # a GPU may flush subnormals
    narrow = every[: 3 * 109 * 199].view(3, 109, 199)
    wide = (
        narrow.float().view(torch.int32) + torch.tensor([0x7FFF, 0x8000, 0xFFFF]).view(3, 1, 1)
    ).int()
    wide = wide.view(torch.float32)
    wide[wide.abs() < 2**-126] = 0
    graph = lab.Graph()
    graph.output(graph.op("_to_copy", graph.input("a", narrow.shape, BFLOAT), dtype=torch.float32))
    graph.output(graph.op("_to_copy", graph.input("b", wide.shape), dtype=BFLOAT))
    found = on_vulkan(graph, **options)(narrow, wide)
    torch.testing.assert_close(
        found, (narrow.float(), wide.bfloat16()), rtol=0, atol=0, equal_nan=True
    )


def test_rounding_inside_a_fused_chain_is_kept():
    def function(x):
        rounded = x.bfloat16()
        return rounded.float() - x, rounded * 3 == 0.9, (x * 1000).bfloat16().int()

    x = torch.tensor([0.3, 0.1, -1.7, 257.3, 3.0])
    assert_close(on_vulkan(lab.trace(function, x))(x), function(x), 1e-6)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_range_state_and_bytes(storage, precision):
    torch.manual_seed(0)
    weight = (torch.randn(36, 44) * 1e12).bfloat16()
    graph = lab.Graph()
    x, total = (
        graph.input("x", (lab.Dim("M", max=9), 44), BFLOAT),
        graph.state("total", (36,), BFLOAT),
    )
    y = graph.op("linear", x, graph.constant("weight", weight))
    graph.assign(total, graph.op("add", total, graph.op("select", y, 0, 0)))
    graph.output(y, total)
    program, running = on_vulkan(graph, storage=storage, precision=precision), 0
    for rows, size in ((9, 1e-30), (1, 1e15), (5, 1e15)):
        x = (torch.randn(rows, 44) * size).bfloat16()
        expected = (x.double() @ weight.double().T).bfloat16()
        running = running + expected[0]
        for found, wanted in zip(program(x), (expected, running), strict=True):
            assert found.dtype == BFLOAT and relative_error(found, wanted) < 4e-3
    assert program.check(x).ok
    assert program.tensors.set_index("name").allocated_bytes["weight"] < 3 * weight.numel()


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["buffer", pytest.param("texture", marks=pytest.mark.large)])
def test_a_model_as_from_pretrained_gives_it(storage, tmp_path):
    from transformers import AutoModelForCausalLM

    random_model("qwen3", head_dim=16, num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    tokens = TOKENS[:, :13]
    graph = lab.trace(lambda tokens: model(tokens, use_cache=False).logits, tokens)
    program = on_vulkan(graph, storage=storage)
    logits, eager = program(tokens), model(tokens).logits
    assert logits.dtype == eager.dtype == BFLOAT
    assert (report := program.check(tokens)).ok, report
    exact = model.float()(tokens).logits
    assert relative_error(logits, exact) < 1.5 * relative_error(eager, exact)
    built = on_vulkan(lab.llama(tmp_path, 40, 19, "bf16"), storage=storage)
    assert_same_logits(built, model, 4e-2, (1, 1, 1))


@pytest.mark.parametrize(("factor", "right"), [("2.0", True), ("2.1", False)])
def test_check_tells_a_right_custom_op_from_a_wrong_one(factor, right):
    @lab.custom_op(elementwise=f"out = {factor} * x;")
    def doubled(x):
        return 2 * x

    x, graph = torch.linspace(-1e30, 1e30, 35).view(5, 7).bfloat16(), lab.Graph()
    graph.output(graph.op(doubled, graph.input("x", x.shape, BFLOAT)))
    assert on_vulkan(graph).check(x).ok == right


@pytest.mark.large
@pytest.mark.parametrize("layout", LAYOUTS[::3], ids=layout_id)
@pytest.mark.parametrize(
    "name", [n for n, op in REGISTRY.items() if op.lower not in (None, on_host)]
)
def test_every_op(name, layout):
    graph = example_graph(REGISTRY[name], REGISTRY[name].cases[0], BFLOAT)
    inputs = [value.data for value in graph.inputs]
    with on_vulkan(graph, fuse=False, **layout) as program:
        assert (report := program.check(*inputs)).ok, report
        assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs), 4e-2)
