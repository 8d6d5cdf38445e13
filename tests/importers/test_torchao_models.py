"""Models straight from `torchao.quantize_` trace, match, and reach the 4-bit kernels."""

import pytest
import torch
from support import assert_close, on_vulkan
from torch import nn

import etvk_lab as lab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ao():
    import torchao.quantization

    return torchao.quantization


class Block(nn.Module):
    """One layer is used twice, and two read the same input."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 32), nn.Linear(64, 32, bias=False)
        self.mix, self.head = nn.Linear(32, 32), nn.Linear(32, 7)

    def forward(self, x):
        return self.head(self.mix(self.mix(self.gate(x).relu() * self.up(x))))


def quantized(ao, scheme, **settings):
    torch.manual_seed(0)
    model = Block().eval()
    if scheme == "8da4w":
        config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(16))
    else:
        config = ao.IntxWeightOnlyConfig(**{"weight_dtype": torch.int4} | settings)
    ao.quantize_(model, config)
    return model


@pytest.mark.parametrize(("scheme", "group"), [("4w", 16), ("4w", None), ("8da4w", 16)])
def test_four_bit_linears_run_packed(ao, scheme, group):
    model = quantized(ao, scheme, granularity=ao.PerGroup(group) if group else ao.PerAxis(0))
    weight = model.gate.weight
    graph = lab.trace(model, torch.randn(1, 3, 64), {1: lab.Dim("S", max=9)})
    assert model.gate.weight is weight
    rewrite = lab.rewrite(graph, {"four_bit_linears", "quantize_once"})
    ops = [node.op.short_name for node in rewrite.after.nodes]
    assert ops.count("linear_q4gsw") == 5 and "dequantize_affine" not in ops
    program = on_vulkan(graph)
    for length in (1, 9):
        x = torch.randn(1, length, 64) * 30
        assert_close(program(x), model(x).detach())
    report = program.check(x)
    assert report.ok and "traced module" in report.compared_with
    assert on_vulkan(graph, precision="fp16").check().ok


@pytest.mark.parametrize("kind", ["asymmetric", "8 bits"])
def test_weights_that_do_not_fit_the_kernel_are_still_right(ao, kind):
    settings = {"mapping_type": ao.MappingType.ASYMMETRIC}
    model = quantized(ao, "4w", **({"weight_dtype": torch.int8} if kind == "8 bits" else settings))
    x = torch.randn(2, 64)
    graph = lab.trace(model, x)
    assert "four_bit_linears" not in lab.rewrite(graph).applied
    assert_close(on_vulkan(graph)(x), model(x).detach())


def test_a_dtype_that_is_left_out_takes_its_schemas_default(ao):
    def model(q):
        return torch.ops.torchao.dequantize_affine(q, [1, 4], scale, None, torch.int8)

    q, scale = torch.tensor([[2, 5, 3, -7]], dtype=torch.int8), torch.tensor([0.1])
    assert_close(on_vulkan(lab.trace(model, q))(q), torch.tensor([[0.2, 0.5, 0.3, -0.7]]))
