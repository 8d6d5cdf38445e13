"""A mistake gets a quick LabError that names it, and unusual but valid input just works."""

import resource

import numpy as np
import pytest
import torch
from support import assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.gpu.device import created_objects

S = lab.Dim("S", max=8)
X, Y = torch.ones(3, 4), torch.ones(3, 4)


def difference():
    g = lab.Graph()
    g.output(g.op("sub", g.input("x", (S, 4)), g.input("y", (S, 4))))
    g.scalar("n", max=9, min=0)
    return g


@pytest.fixture(scope="module")
def program():
    with on_vulkan(difference()) as program:
        yield program


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X, Y), r"takes 3 inputs \(x, y, n\); got 2"),
        ((X, Y, 0, 0), "got 4"),
        ((X[0], Y, 0), r"'x' must have shape \[S, 4\]; got \[4\]"),
        ((X, Y[:2], 0), r"'y' must have shape \[S, 4\] with S = 3; got \[2, 4\]"),
        ((torch.ones(9, 4), torch.ones(9, 4), 0), "S from 1 to 8"),
        ((X[:0], Y[:0], 0), "S from 1 to 8"),
        ((X.half(), Y, 0), "'x' must have dtype float32; got float16"),
        ((X, np.ones((3, 4)), 0), "'y' must have dtype float32; got float64"),
        ((X.tolist(), Y, 0), "'x' must be a tensor or a NumPy array; got list"),
        ((X, None, 0), "'y' must be a tensor"),
        ((X, np.full((3, 4), "a"), 0), "'y' must be a tensor.*<U1"),
        ((X.to("meta"), Y, 0), "'x' is on the meta device"),
        ((X.to_sparse(), Y, 0), "'x' is sparse"),
        ((X, Y, 1.5), "'n' must be an int"),
        ((X, Y, 10), "'n' must lie from 0 to 9; got 10"),
    ],
)
def test_a_bad_call(program, inputs, message):
    with pytest.raises(lab.LabError, match=message):
        program(*inputs)
    assert_close(program(X * 3, Y, 0), X * 2)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "disguise",
    [
        lambda t: t.T.contiguous().T,
        lambda t: torch.stack([t, t], -1)[..., 1],
        lambda t: torch.nn.Parameter(t),
        lambda t: t.numpy(),
        lambda t: np.asfortranarray(t.numpy()),
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: t.numpy().astype(">f4"),
        lambda t: read_only(t.numpy()),
    ],
)
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_strided_tensors_and_arrays(disguise, storage):
    x, weight, row = torch.randn(3, 4), torch.randn(3, 4), torch.randn(4)
    g = lab.Graph()
    product = g.op("mul", g.input("x", (3, 4)), g.constant("w", disguise(weight)))
    g.output(g.op("sub", product, g.input("y", (3, 4))))
    assert_close(on_vulkan(g, storage=storage)(disguise(x), row.expand(3, 4)), x * weight - row)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storge": "buffer"}, "no option 'storge'. Did you mean 'storage'"),
        ({"storage": "textures"}, "Did you mean 'texture'"),
        ({"precision": torch.float16}, "'fp16'"),
        ({"align": 0}, "align must be an int of at least 1"),
        ({"pad": {"T": 4}}, "'T'.*'S'"),
        ({"pad": 4}, "pad must map dims"),
        ({"layouts": {"subb": lab.Layout()}}, "Did you mean 'sub'"),
        ({"layouts": {"sub": "texture"}}, "lab.Layout"),
        ({"fuse": {"bultin"}}, "Did you mean 'builtin'"),
        ({"device": "no such card"}, "The devices are 0: "),
        ({"limits": {"max_buffer_bytes": 64}}, "lab.Limits"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(lab.LabError, match=message):
        lab.compile(difference(), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.op("linaer", g["x"], g["y"]), "Did you mean 'linear'"),
        (lambda g: g.op("linear", g["x"], torch.ones(2, 5)), r"linear.*\[S, 4\].*\[2, 5\]"),
        (lambda g: g.op("softmax", g["x"]), "Its arguments are"),
        (lambda g: g.op("softmax", g["x"], 2), "softmax.*range"),
        (lambda g: g.op("add", g["x"], difference()["x"]), "another graph"),
        (lambda g: g.op("silu", g["x"], name="y"), "already has something named 'y'"),
        (lambda g: g.op("view", g["x"], [lab.Dim("T", max=3), -1]), "No input.*'T'"),
        (lambda g: g.input("z", (2, -1)), "non-negative"),
        (lambda g: g.input("z", (2.5,)), "non-negative ints"),
        (lambda g: g.input("z", "S"), "non-negative ints"),
        (lambda g: g.input("z", 4), "non-negative ints"),
        (lambda g: g.input("z", (2,), "float32"), "torch dtype"),
        (lambda g: g.input("z", (lab.Dim("S", max=9),)), "two dims or scalars named 'S'"),
        (lambda g: g.input("z", (lab.Dim("y", max=9),)), "already has something named 'y'"),
        (lambda g: g.input("z", (lab.Dim("z", max=9),)), "already has something named 'z'"),
        (lambda g: g.scalar("z", max=2.5), "integers"),
        (lambda g: g.state("z", (S, 4)), "cannot have a Dim"),
        (lambda g: g.state("z", (4,), initial=torch.ones(5)), r"\[4\].*\[5\]"),
        (lambda g: g.constant("z", [1, 2]), "tensor or a NumPy array"),
        (lambda g: g.output(g["x"], "sub"), "takes values of the graph; got str"),
        (lambda g: g["subb"], "Did you mean 'sub'"),
    ],
)
def test_a_bad_edit_changes_nothing(mistake, message):
    g = difference()
    with pytest.raises(lab.LabError, match=message):
        mistake(g)
    assert repr(g) == repr(difference())
    assert (list(g.values), list(g.symbols)) == (["x", "y", "sub", "n"], ["S", "n"])


def huge_input(g, length):
    g.output(g.op("silu", g.input("x", (length, 1 << 20))))


def huge_dim(g, length):
    g.output(g.op("silu", g.input("x", (lab.Dim("S", max=length), 1 << 20))))


def huge_state(g, length):
    state = g.state("cache", (length, 1 << 20))
    g.assign(state, g.op("add", state, g.input("x", (1,))))


def many_states(g, length):
    x = g.input("x", (1,))
    for index in range(100):
        state = g.state(f"cache{index}", (1 << 29,))
        g.assign(state, g.op("add", state, x))


def huge_constant(g, length):
    weight = g.constant("w", torch.ones(1).expand(length, 1 << 20))
    g.output(g.op("linear", g.input("x", (1, 1 << 20)), weight))


def huge_fill(g, length):
    g.output(g.op("add", g.input("x", (1,)), g.op("full", [length, 1 << 20], 1.0)))


@pytest.mark.parametrize(
    "build", [huge_input, huge_dim, huge_state, many_states, huge_constant, huge_fill]
)
@pytest.mark.parametrize("length", [1 << 16, 1 << 30])
def test_a_graph_that_is_too_large_is_refused_before_anything_is_made(build, length):
    g = lab.Graph()
    build(g, length)
    peak, created = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, created_objects["Memory"]
    with pytest.raises(
        lab.LabError, match=r"needs .*[\d,]{14,} bytes.* [\d,]{9,} (are )?available"
    ):
        lab.compile(g)
    assert created_objects["Memory"] == created
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * peak
