"""The library's kernels have no race, divergent barrier, stray access or uninitialized read.

A device that runs them right does not show that. These checks stand in for those we cannot try.
"""

import functools
import re

import pytest
import torch
from shader_lint import CASES, KERNELS, graph_of
from support import on_vulkan

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.gpu.device import open_device
from etvk_lab.measure.hazards import hazards, outside
from etvk_lab.runtime.planning import partition_for_device
from etvk_lab.runtime.recorder import record_call

# These need NVIDIA's driver, which alone knows what the loads of workgroup matrices touch.
UNWATCHABLE = {"linear_workgroup_matrix", "attention_flash_matrix", "dequantize"}
PHONE = lab.Limits(without={"subgroups"})
WITHOUT_MATRIX2 = lab.Limits(without={"cooperative_matrix2"})
SETTINGS = {
    "buffer": {"limits": WITHOUT_MATRIX2},
    "fp16": {"limits": WITHOUT_MATRIX2, "precision": "fp16"},
    "phone": {"limits": PHONE, "storage": "texture"},
}


def modes(op):
    return ["staged", "flash"] if re.search("sdpa|attention", op.name) else ["auto"]


def check(graph, inputs=None, only=None, **options):
    """Returns the names of the shaders that it checked."""
    names = set()

    def visit(recorder):
        name = recorder.dispatch.body.name
        if only in (None, name):
            names.add(name)
            assert [f"{name}: {hazard.message}" for hazard in hazards(recorder)] == []
            # Nothing keeps the library's loads within their tensors but its own care.
            loads = recorder.record(lambda site: site.is_access and not site.is_shared, 1 << 20)
            assert not any(outside(recorder, events) for events in loads.events)

    with on_vulkan(graph, **{"fuse": False, **options}) as program:
        record_call(program._executor, inputs or [value.data for value in graph.inputs], visit)
    return names


@functools.cache
def first_cases():
    found = {}
    for op, case in (each for each in CASES if not each[0].formula):
        for mode in modes(op):
            for setting in ["buffer", "fp16"][: 2 if re.search("sdpa|linear", op.name) else 1]:
                options = {"attention": mode, **SETTINGS[setting]}
                split = partition_for_device(graph_of(op, case), Options(fuse=False, **options))
                for dispatch in lower(split, {}, {}).dispatches:
                    found.setdefault(dispatch.body.name, (graph_of(op, case), options))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in KERNELS} - UNWATCHABLE - {"attention_merge"})
)
def test_each_shader(name):
    if name not in first_cases() and re.search("matrix|fragments", name):
        pytest.skip("the device has no cooperative matrices")
    graph, options = first_cases()[name]
    assert check(graph, only=name, **options) == {name}


@pytest.mark.slow
@pytest.mark.parametrize("bindings", [None, 8])
def test_workgroups_that_share_a_decoding_step(bindings):
    """The last one to arrive joins their sums, or with few bindings, a second dispatch does."""
    g = lab.Graph()
    q, k, v = (
        g.input(name, (1, 1, heads, 24)) for name, heads in zip("qkv", (4, 2, 2), strict=True)
    )
    caches = [g.state(f"{name}_cache", (1, 2048, 2, 24)) for name in "kv"]
    g.output(g.op("sdpa_with_kv_cache", q, k, v, *caches, g.scalar("pos")))
    inputs = [*(torch.randn(value.shape) for value in (q, k, v)), 1500]
    names = check(g, inputs, attention="flash", limits=lab.Limits(max_buffer_bindings=bindings))
    assert "attention_decode" in names and (bindings is None or "attention_merge" in names)


@pytest.mark.skipif(
    not open_device().adapter.capabilities.cooperative_matrix2, reason="needs NVIDIA's driver"
)
@pytest.mark.parametrize("heads", [1, 140])
def test_flash_attention_on_cooperative_matrix2(heads):
    g = lab.Graph()
    values = [g.input(name, (1, heads, 150, 24), torch.float16) for name in "qkv"]
    g.output(g.op("scaled_dot_product_attention", *values))
    assert check(g, [torch.randn(x.shape).half() for x in values]) == {"attention_flash_matrix"}


@pytest.mark.large
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "op, case", CASES, ids=[f"{op.name}-{list(op.cases).index(case)}" for op, case in CASES]
)
def test_every_case(op, case, setting):
    for mode in modes(op):
        check(graph_of(op, case), attention=mode, **SETTINGS[setting])


@pytest.mark.large
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("length", [1, 37])
def test_a_fused_block(setting, length):
    with on_vulkan(graph := lab.llama_block()) as program:
        inputs = program.example_inputs(S=length, pos=70)
    assert len(check(graph, inputs, fuse=True, **SETTINGS[setting])) > 1
