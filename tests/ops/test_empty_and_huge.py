"""Tensors with no elements or too many: a call gives PyTorch's result, or a LabError."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import (
    KERNEL_OPS,
    LAYOUTS,
    OP_FAMILIES,
    as_list,
    assert_close,
    layout_id,
    on_vulkan,
    run_eagerly,
)

import etvk_lab as lab
from etvk_lab.graph.examples import example_graph
from etvk_lab.graph.nodes import leaves, map_arguments
from etvk_lab.ops.cases import Case, Example

# On empty tensors, PyTorch's CPU kernels for these give other shapes than its own shape rules.
SHAPES_DISAGREE = ("pixel_unshuffle", "scaled_dot_product_attention")
# This one's kills the process in PyTorch 2.11, which divides by the number of heads.
SHAPES_DISAGREE += ("sdpa",) * (torch.__version__ < "2.12")
HUGE = 2**44  # no host has room for it


def emptied(case):
    """The case with each of its lengths as 0 in turn, and with every tensor as [0]."""
    examples = [a for a in leaves([case.args, case.kwargs]) if isinstance(a, Example)]
    for length in [*sorted({n for example in examples for n in example.shape}), None]:

        def empty(argument, length=length):
            if not isinstance(argument, Example):
                return argument
            shape = tuple(0 if n == length else n for n in argument.shape) if length else (0,)
            return replace(argument, shape=shape)

        args, kwargs = map_arguments(empty, [case.args, case.kwargs])
        yield Case(*args, **kwargs)


@pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")
@pytest.mark.parametrize(
    "ops",
    [
        pytest.param(OP_FAMILIES.values(), id="families", marks=pytest.mark.slow),
        pytest.param(KERNEL_OPS, id="all", marks=pytest.mark.large),
    ],
)
def test_empty_tensors(ops):
    compared = 0
    for op in ops:
        for case in (empty for whole in op.cases for empty in emptied(whole)):
            try:
                graph = example_graph(op, case)
                inputs = [value.data for value in graph.inputs]
                with lab.compile(graph) as program:
                    found = as_list(program(*inputs))
            except lab.LabError:
                continue
            # Where PyTorch refuses empty channels or heads, the lab may give an empty result.
            with contextlib.suppress(lab.LabError, ZeroDivisionError):
                if op.short_name not in SHAPES_DISAGREE:
                    assert_close(found, run_eagerly(graph, inputs))
                    compared += 1
    assert compared > 200


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_a_dim_of_at_most_one(layout):
    g, length = lab.Graph(), lab.Dim("S", max=1, min=0)
    g.output(
        g.op("neg", g.input("x", (length, 3, length))), g.op("neg", g.input("y", (2, length, 5)))
    )
    program = on_vulkan(g, **layout)
    for n in (1, 0):
        x, y = torch.randn(n, 3, n), torch.randn(2, n, 5)
        assert_close(program(x, y), (-x, -y))


def test_batch_norm_of_an_empty_vector():
    g, statistics = lab.Graph(), torch.ones(3)
    x = g.input("x", (0,))
    g.output(g.op("batch_norm", x, None, None, statistics, statistics, False, 0.1, 1e-5, False))
    with pytest.warns(lab.FallbackWarning, match="no dim of channels"):
        assert lab.compile(g)(torch.empty(0)).shape == (0,)


@pytest.mark.parametrize(
    ("op", "args"), [("max", ()), ("min", (0,)), ("amax", ([0],)), ("argmin", ())]
)
def test_an_empty_dim_has_no_extreme(op, args):
    g = lab.Graph()
    with pytest.raises(lab.LabError):
        g.op(op, g.input("none", (0, 3)), *args)
    g = lab.Graph()
    g.output(g.op(op, g.input("x", (lab.Dim("S", max=4, min=0), 3)), *args))
    program, x = on_vulkan(g), torch.randn(2, 3)
    assert_close(program(x), getattr(torch, op)(x, *args))
    with pytest.raises(lab.LabError, match="dim 0"):
        program(x[:0])


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("adaptive_avg_pool2d", ([2, 2],)),
        ("grid_sampler_2d", (torch.zeros(1, 2, 2, 2), 0, 0, False)),
        ("choose_qparams.tensor", (-128, 127, 1e-7, torch.int8)),
    ],
)
def test_a_call_with_an_empty_image_is_refused(op, args):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", (1, 2, lab.Dim("H", max=4, min=0), 3)), *args))
    with pytest.raises(lab.LabError, match="empty"):
        on_vulkan(g)(torch.empty(1, 2, 0, 3))


@pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("kind", ["state", "initial", "input"])
def test_what_the_host_cannot_hold_is_refused(kind, dtype):
    g, initial = lab.Graph(), torch.zeros(1).expand(HUGE) if kind == "initial" else None
    with pytest.raises(lab.LabError, match="out of memory|bytes"):
        x = (
            g.input("x", (HUGE,), dtype)
            if kind == "input"
            else g.state("x", (HUGE,), dtype, initial)
        )
        g.output(g.op("neg", x))
        lab.compile(g).check()


def negated(declare):
    g = lab.Graph()
    g.output(g.op("neg", declare(g)))
    return g


@pytest.mark.filterwarnings("ignore::etvk_lab.FallbackWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda size: negated(lambda g: g.state("x", (size,), initial=torch.ones(1).expand(size))),
        lambda size: lab.compile(negated(lambda g: g.state("x", (size,), torch.float64))).check(),
        lambda size: lab.compile(negated(lambda g: g.input("x", (size,)))).check(),
        lambda size: lab.llama_block(hidden=size // 128),
        lambda size: lab.llama_block(context=size // 16),
    ],
    ids=["initial", "state", "input", "weight", "rotary table"],
)
def test_a_host_that_would_grant_too_much_is_not_asked(make, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**20))
    make(2**16)
    with pytest.raises(lab.LabError, match="ran out of memory"):
        make(2**19)


def test_staged_attention_over_a_million_rows_is_refused():
    g = lab.Graph()
    q = g.input("q", (1, 1, lab.Dim("S", max=10**6), 4))
    g.output(g.op("scaled_dot_product_attention", q, q, q))
    with pytest.raises(lab.LabError, match='slices.*attention="flash"'):
        lab.compile(g, attention="staged")
