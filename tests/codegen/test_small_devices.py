"""Results on a device with Vulkan's least limits, and on one that picks its own subgroup size."""

from dataclasses import replace

import pytest
import torch
from decoders import TINY, assert_same_logits, random_model
from shader_lint import ANDROID, lint_launch
from support import STORAGES, as_list, assert_close, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu.device import open_device
from etvk_lab.graph.examples import example_graph
from etvk_lab.ops.registry import REGISTRY

# Each binds more than four tensors.
CROWDED = [
    "aten.cat.default",
    "aten.native_layer_norm.default",
    "aten._native_batch_norm_legit_no_training.default",
    "aten.scaled_dot_product_attention.default",
    "et_vk.apply_rotary_emb_hf.default",
    "et_vk.embedding_q4gsw.default",
    "et_vk.linear_q4gsw.default",
    "et_vk.q8ta_conv2d.default",
    "llama.sdpa_with_kv_cache.default",
]


def assert_right(graph, inputs, **options):
    with on_vulkan(graph, **options) as program:
        assert program.check(*inputs).ok
        assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs))
        return [program.dispatches.source(i) for i in program.dispatches.index]


def crowded_fusions():
    """Products and chains, each with all that the rules could merge into it."""
    g = lab.Graph()
    generator = torch.Generator().manual_seed(0)

    def constant(*shape):
        return g.constant(f"c{len(g.values)}", torch.randn(shape, generator=generator))

    def and_more(value, count):
        for _ in range(count):
            value = g.op("add", value, g.input(f"x{len(g.values)}", value.shape))
        return value

    for count in (1, 2, 3, 7):
        x = g.op("rms_norm", g.input(f"row{count}", (1, 24)), constant(24), 1e-5)
        gate, up = (g.op("linear", x, constant(12, 24), constant(12)) for _ in range(2))
        gated = and_more(g.op("mul", g.op("silu", gate), up), count)
        image = g.input(f"image{count}", (1, 3, 5, 5))
        convolved = and_more(g.op("conv2d", image, constant(4, 3, 3, 3), constant(4)), count)
        g.output(gated, convolved)
    return g


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_every_fusion_plans_within_android_2022(storage):
    decoders = [lab.llama_block(dim=1024, heads=8, kv_heads=1, hidden=2048)]
    for family in ("qwen2", "qwen3", "gemma3_text"):
        config = TINY | {"model_type": family, "head_dim": 16, "num_hidden_layers": 1}
        decoders += [lab.llama(config, 64, 16, weights) for weights in ("fp16", "int4")]
    applied = set()
    for graph in (crowded_fusions(), *decoders):
        split = partition(graph, Options(storage=storage), ANDROID)
        applied |= split.applied.keys()
        for length in (1, 9) if graph.dims else (1,):
            for dispatch in lower(split, dict.fromkeys(graph.dims, length), {}).dispatches:
                lint_launch(dispatch, ANDROID)
    assert applied >= {
        "elementwise_chains",
        "gated_linears",
        "linear_epilogue",
        "norm_into_linear",
        "norms_into_rotary",
        "product_epilogue",
        "residual_into_norm",
        "rotary_into_cache",
        "sibling_linears",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", CROWDED)
def test_an_op_with_many_tensors_is_right_with_four_bindings(name):
    op = REGISTRY[name]
    limits = lab.Limits(max_buffer_bindings=4, max_image_bindings=4, max_threads=128)
    for index, case in enumerate(op.cases):
        graph = example_graph(op, case)
        inputs = [value.data for value in graph.inputs]
        assert_right(graph, inputs, limits=limits, storage=STORAGES[index % 2])


@pytest.mark.parametrize("length", [64, 67, 1031])
def test_a_moved_operand_may_be_longer_than_a_texture(length):
    g = lab.Graph()
    x, *others = (g.input(name, (3, length)[i > 0 :]) for i, name in enumerate("xabcd"))
    g.output(
        g.op("batch_norm", x, others[0], others[1], others[2], others[3], False, 0.1, 1e-5, False)
    )
    inputs = [torch.randn(3, length), *torch.rand(4, length)]
    limits = lab.Limits(max_texture_extent=8, max_buffer_bindings=4)
    assert any("texture" in source for source in assert_right(g, inputs, limits=limits))


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_a_decoder_is_right_within_android_2022(storage, tmp_path):
    model = random_model("qwen3", head_dim=16, num_hidden_layers=1)
    limits = replace(lab.Limits.named("android-2022"), without={"fp16", "subgroups"})
    model.save_pretrained(tmp_path)
    program = on_vulkan(lab.llama(tmp_path, 32, 8, "fp32"), limits=limits, storage=storage)
    assert_same_logits(program, model, lengths=(7, 1))


@pytest.fixture
def unknown_subgroup_size(monkeypatch):
    """The device says what MoltenVK says, and runs at a size of its own."""
    adapter = open_device(None).adapter
    widest = max(32, adapter.capabilities.subgroup_range[1])
    claimed = replace(
        adapter.capabilities,
        subgroup_size=widest,
        subgroup_sizes=(4, widest),
        pins_subgroups=False,
        cooperative_matrix=None,
        cooperative_matrix2=False,
    )
    monkeypatch.setattr(adapter, "capabilities", claimed)


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("length", [13, 50, 200, 1500])
def test_rows_are_reduced_at_any_subgroup_size(unknown_subgroup_size, length, storage):
    g = lab.Graph()
    x, w = g.input("x", (5, length)), g.input("w", (7, length))
    g.output(
        g.op("softmax", x, -1), g.op("amax", x, [-1]), g.op("linear", g.op("slice", x, 0, 0, 1), w)
    )
    sources = assert_right(g, [3 * torch.randn(5, length), torch.randn(7, length)], storage=storage)
    assert any("gl_SubgroupSize" in source for source in sources)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["flash", "staged"])
def test_a_block_is_right_at_any_subgroup_size(unknown_subgroup_size, attention):
    program = on_vulkan(
        lab.llama_block(dim=64, heads=4, kv_heads=2, hidden=96), attention=attention
    )
    for length, pos in ((64, 0), (1, 70)):
        inputs = program.example_inputs(S=length, pos=pos)
        assert program.check(*inputs).ok
        program(*inputs)


def test_a_users_shader_is_told_the_size_that_it_runs_at(unknown_subgroup_size):
    @lab.custom_op(
        glsl="""float total = 0.0;
        int lane = int(gl_SubgroupInvocationID);
        for (int i = lane; i < x_numel; i += SUBGROUP_SIZE) total += x_load(i);
        total = subgroupAdd(total);
        if (GLOBAL.x < x_numel) out_store(GLOBAL.x, x_load(GLOBAL.x) - total);""",
    )
    def minus_sum(x):
        return x - x.sum()

    g = lab.Graph()
    g.output(g.op(minus_sum, g.input("x", (101,))))
    assert_right(g, [torch.randn(101)])
    minus_sum.remove()
