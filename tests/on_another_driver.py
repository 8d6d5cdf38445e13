"""What `gpu/test_other_drivers.py` runs, in a process that has loaded the driver under test."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from support import KERNEL_OPS, OP_FAMILIES, STORAGES, as_list, assert_close, on_vulkan, run_eagerly

import etvk_lab as lab
from etvk_lab.gpu.device import open_device
from etvk_lab.graph.examples import example_graph
from etvk_lab.graph.nodes import map_arguments
from etvk_lab.ops.cases import Case, Example

CASES = [(op, case) for op in KERNEL_OPS for case in op.cases]


def test_the_driver_is_the_one_asked_for():
    adapter = open_device().adapter
    assert os.environ["EXPECTED_DEVICE"] in adapter.name
    assert adapter.capabilities.subgroup_size == int(os.environ["EXPECTED_SUBGROUP_SIZE"])


def narrowed(case):
    def narrow(argument):
        if isinstance(argument, Example) and argument.dtype == torch.int64:
            return replace(argument, dtype=torch.int32)
        return argument

    args, kwargs = map_arguments(narrow, [case.args, case.kwargs])
    return Case(*args, **kwargs)


def assert_right(graph, storage):
    """Gives whether Vulkan ran it. Only the lack of 64-bit integers may keep it from that."""
    inputs = [value.data for value in graph.inputs]
    with warnings.catch_warnings(action="ignore", category=lab.FallbackWarning):
        program = lab.compile(graph, fuse=False, storage=storage)
    with program:
        reasons = program.support.query("runs_on == 'cpu'").reason
        assert all("shaderInt64" in reason for reason in reasons)
        report = program.check(*inputs)
        assert report.ok, report
        assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs))
    return reasons.empty


@pytest.mark.parametrize("index", range(len(CASES)), ids=[op.name for op, _ in CASES])
def test_every_case(index):
    assert_case_is_right(*CASES[index], STORAGES[index % 2])


@pytest.mark.parametrize("op", OP_FAMILIES.values(), ids=lambda op: op.name)
def test_a_case_of_every_lowering(op):
    assert_case_is_right(op, op.cases[0], STORAGES[len(op.name) % 2])


def assert_case_is_right(op, case, storage):
    if not assert_right(example_graph(op, case), storage):
        try:
            graph = example_graph(op, narrowed(case))
            run_eagerly(graph, [value.data for value in graph.inputs])
        except (lab.LabError, RuntimeError, IndexError):
            pytest.skip("PyTorch takes only int64 here")
        if not assert_right(graph, storage):
            pytest.skip("its result is int64")


@pytest.mark.parametrize("op", OP_FAMILIES.values(), ids=lambda op: op.name)
def test_every_family_in_fp16(op):
    assert assert_right(example_graph(op, op.cases[0], torch.float16), STORAGES[len(op.name) % 2])


@pytest.mark.parametrize(("storage", "attention"), [("buffer", "flash"), ("texture", "staged")])
def test_a_block_prefills_and_decodes(storage, attention):
    graph = lab.llama_block(dim=64, heads=4, kv_heads=2, hidden=96, dtype=torch.float16)
    program = on_vulkan(graph, storage=storage, attention=attention)
    for length, pos in ((37, 0), (1, 70)):
        inputs = program.example_inputs(S=length, pos=pos)
        report = program.check(*inputs)
        assert report.ok, report
        program(*inputs)


def test_matrices_that_would_crash_the_driver_are_refused():
    @lab.custom_op(
        glsl="""coopmat<float, gl_ScopeSubgroup, 8, 8, gl_MatrixUseAccumulator> sums;
        coopmat<float16_t, gl_ScopeSubgroup, 8, 8, gl_MatrixUseA> a;
        coopmat<float16_t, gl_ScopeSubgroup, 8, 8, gl_MatrixUseB> b;
        out_store(0, coopMatMulAdd(a, b, sums)[0]);"""
    )
    def on_matrix_units(x):
        return x.clone()

    g = lab.Graph()
    x = g.input("x", (40, 64), torch.float16)
    g.output(g.op("linear", x, x))
    assert on_vulkan(g).check().ok
    g.output(g.op(on_matrix_units, x))
    with pytest.raises(lab.LabError, match="cooperative matrices, which .* lacks"):
        on_vulkan(g)
