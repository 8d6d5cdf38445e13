"""The core on a device that lacks one optional feature."""

import warnings

import pytest
import torch
from support import OP_FAMILIES, STORAGES, as_list, assert_close, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.base.capabilities import FEATURES
from etvk_lab.graph.examples import example_graph

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "feature",
        [name for name in FEATURES if name not in ("cooperative_matrix2", "integer_dot_product")],
    ),
]
SPELLINGS = {
    "fp16": "float16_t",
    "int8": "int8_t",
    "int64": "int64_t",
    "subgroups": "GL_KHR_shader_subgroup",
    "cooperative_matrix": "coopmat",
}
# One op for each file of the registry and each way of lowering in it.


def uses(program, feature):
    dispatches = program.dispatches
    return any(SPELLINGS[feature] in dispatches.source(i) for i in dispatches.index)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_block_prefills_and_decodes(feature, storage):
    graph = lab.llama_block(dim=32, heads=2, kv_heads=1, hidden=48, dtype=torch.float16)
    align = 4 if storage == "texture" else None
    program = on_vulkan(graph, storage=storage, align=align, limits=lab.Limits(without={feature}))
    for length, pos in ((7, 0), (1, 7)):
        inputs = program.example_inputs(S=length, pos=pos)
        assert program.check(*inputs).ok
        program(*inputs)
        assert not uses(program, feature)


def test_every_family_runs_or_is_refused_for_int64(feature):
    for op in OP_FAMILIES.values():
        graph = example_graph(
            op, op.cases[0], torch.float16 if feature == "fp16" else torch.float32
        )
        inputs = [value.data for value in graph.inputs]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lab.FallbackWarning)
            program = lab.compile(graph, fuse=False, limits=lab.Limits(without={feature}))
        reasons = program.support.query("runs_on == 'cpu'").reason
        assert all(feature == "int64" and "shaderInt64" in reason for reason in reasons), op.name
        assert not uses(program, feature), op.name
        assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs))
