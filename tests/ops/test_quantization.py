"""The quantised ops, against torchao's and ExecuTorch's own."""

import pytest
import torch
from support import STORAGES, as_list, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.ops.four_bit import dequantize_4bit, quantize_4bit
from etvk_lab.ops.registry import torch_op


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


X, SCALES = noise(3, 10, 12) * 40, noise(10).abs() + 0.1
Q, ZEROS = X.clamp(-128, 127).to(torch.int8), torch.arange(-5, 5, dtype=torch.int32)
BYTES, TOKENS = Q[0].view(torch.uint8), torch.tensor([[9, 0, 3]])
GROUPS, BYTE = noise(10, 2), (-128, 127, torch.int8)
CALLS = [
    ("torchao.choose_qparams_affine", X, "ASYMMETRIC", [1, 1, 12], torch.int8),
    ("torchao.choose_qparams_affine", X.abs(), "ASYMMETRIC", [1, 5, 4], torch.uint8, 0, 15),
    ("torchao.choose_qparams_affine", X, "SYMMETRIC", [3, 1, 6], torch.int8, -8, 7, None)
    + (torch.float32, torch.int8),
    ("torchao.quantize_affine", X, [3, 1, 12], SCALES, ZEROS, torch.int8),
    ("torchao.dequantize_affine", Q, [3, 2, 6], SCALES, ZEROS, torch.int8),
    ("quantized_decomposed.quantize_per_tensor", X, 0.3, 7, *BYTE),
    ("quantized_decomposed.dequantize_per_tensor", Q, 0.3, 7, *BYTE),
    ("quantized_decomposed.quantize_per_channel", X, SCALES, ZEROS, 1, *BYTE),
    ("quantized_decomposed.dequantize_per_channel", Q, SCALES, ZEROS, 1, *BYTE),
    ("quantized_decomposed.embedding_4bit", BYTES, GROUPS, None, -8, 7, TOKENS),
    ("quantized_decomposed.embedding_byte", Q[0], GROUPS, GROUPS.round(), -128, 127, TOKENS),
    ("et_vk.embedding_q4gsw", BYTES, GROUPS, 12, TOKENS, False),
    ("et_vk.embedding_q4gsw", BYTES, GROUPS, 12, TOKENS, True),
]


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_against_upstream(call):
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401 (defines the oracles)

    name, *arguments = call
    graph = lab.Graph()
    graph.output(graph.op(name, *arguments))
    with on_vulkan(graph) as program:
        assert len(program.dispatches) > 0
        assert_close(as_list(program()), as_list(torch_op(name)(*arguments)))


@pytest.mark.parametrize("fuse", [True, False])
def test_activations_are_really_quantised(fuse):
    """One outlier makes the levels 4 apart, so the small values must vanish."""
    x = torch.cat([torch.tensor([[1020.0]]), noise(1, 31).abs().clamp(max=1.9)], 1)
    packed, scales = quantize_4bit(noise(5, 32), 16)
    graph = lab.Graph()
    source = graph.input("x", x.shape)
    factors = graph.op("choose_qparams_affine", source, "ASYMMETRIC", [1, 32], torch.int8)
    sums = torch.zeros(2, 5, dtype=torch.int32)
    graph.output(graph.op("linear_dq8ca_q4gsw", source, *factors, packed, sums, scales, 16))
    with on_vulkan(graph, fuse=fuse) as program:
        assert_close(program(x), 1020 * dequantize_4bit(packed, scales, 16)[None, :, 0])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_tied_table_is_stored_once(storage):
    packed, scales = quantize_4bit(noise(40, 64), 32)
    graph, table = lab.Graph(), dequantize_4bit(packed, scales, 32)
    tokens, weight = graph.input("tokens", (3,), torch.int64), graph.constant("table", packed)
    x = graph.op("embedding_q4gsw", weight, scales.T.contiguous(), 32, tokens, True)
    graph.output(graph.op("linear_q4gsw", x, weight, scales, 32))
    with on_vulkan(graph, storage=storage) as program:
        assert_close(program(TOKENS[0]), table[TOKENS[0]] @ table.T)
        assert sum(name.startswith("table") for name in program.tensors.name) == 1
        with pytest.raises(lab.LabError, match="outside the table's 40 rows"):
            program(torch.tensor([1, 40, 2]))
