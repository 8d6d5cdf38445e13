"""A traced graph runs only at the sizes where its trace holds."""

import math

import pytest
import torch
from support import assert_close, on_vulkan
from torch import nn
from torch.export import Dim
from torch.nn import functional

import etvk_lab as lab

B, S = lab.Dim("B", max=4), lab.Dim("S", max=9)
AUTO = Dim.AUTO(max=9)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lengths_that_run(graph, model, lengths=range(1, 10)):
    """The others must be refused, and these must be right."""
    program, found = on_vulkan(graph), []
    for length in lengths:
        x = torch.randn(length, 4)
        try:
            result = program(x)
        except lab.LabError:
            continue
        assert_close(result, model(x))
        found.append(length)
    return found


@pytest.mark.parametrize(
    ("model", "dim", "refused"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x + 100, S, {1}),
        (lambda x: x * 2 if x.shape[0] < 2 else x + 1, S, {1}),  # they agree on the example
        (lambda x: x if x.shape[0] - 1 else x.clamp(max=50), S, {1}),
        (lambda x: x.squeeze().softmax(0), S, {1}),
        (lambda x: x.squeeze(0), AUTO, {1}),
        (lambda x: x[1:].squeeze().softmax(0), AUTO, {2}),
        (lambda x: x * 2 if (x.shape[0] == 3) | (x.shape[0] > 5) else x, AUTO, {1, 2, 4, 5}),
        (lambda x: x * 2 if x.shape[0] / 2.5 > 1.9 else x, AUTO, {1, 2, 3, 4}),
        (lambda x: x * 2 if x.shape[0] ** 0.5 > 2 else x, AUTO, {1, 2, 3, 4}),
        (lambda x: x[: int(x.shape[0] ** 0.5)] if x.shape[0] ** 0.5 < 3 else x, AUTO, {1, 2, 3, 9}),
        (lambda x: x if x.shape[0] == 1 else x.cumsum(0), S, set()),
        (lambda x: x.squeeze().sum(), S, set()),
    ],
)
def test_each_length_is_right_or_refused(model, dim, refused):
    graph = lab.trace(model, torch.ones(7, 4), {0: dim})
    assert set(range(1, 10)) - set(lengths_that_run(graph, model)) == refused


def test_only_the_sizes_that_differ_are_refused_and_with_the_reason():
    def model(x):
        return -x if x.shape[0] == 1 and x.shape[1] == 1 else x

    program = on_vulkan(lab.trace(model, torch.ones(2, 3), {0: B, 1: S}))
    assert program(torch.ones(1, 2)).sum() == program(torch.ones(2, 1)).sum() == 2
    with pytest.raises(lab.LabError, match="tracing assumed.*differs from the model's"):
        program(torch.ones(1, 1))


def test_a_branch_at_length_one_that_only_later_positions_take():
    def model(x, pos):
        return -x if x.shape[0] == 1 and pos > 50 else x + pos

    shapes = {"x": {0: S}, "pos": lab.Dim("pos", min=0, max=99)}
    with pytest.raises(lab.LabError, match="tracing assumed"):
        on_vulkan(lab.trace(model, (torch.ones(3), 0), shapes))(torch.ones(1), 60)


def test_attention_that_skips_its_mask_for_one_token_runs_there():
    def model(x):
        n, q = x.shape[0], x[None, None]
        mask = None if n == 1 else torch.ones(n, n, dtype=torch.bool).tril()
        return functional.scaled_dot_product_attention(q, q, q, mask)

    graph = lab.trace(model, torch.randn(3, 4), {0: S})
    assert lengths_that_run(graph, model, (1, 5)) == [1, 5]


def test_a_squeeze_of_a_length_that_depends_on_data():
    graph = lab.trace(lambda x: x.nonzero().squeeze(), torch.ones(3))
    with pytest.warns(lab.FallbackWarning):
        program = lab.compile(graph)
    assert program(torch.tensor([1.0, 0, 1])).tolist() == [0, 2]
    with pytest.raises(lab.LabError, match="drops axis 0"):
        program(torch.tensor([0.0, 0, 1]))


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: x * 2 if x.shape[0] % 2 else x, [1, 3, 5, 7, 9]),
        (lambda x: x * 2 if len(x) % 2 else x, [7]),
        (lambda x: (x * 1).add_(1) if x.shape[0] != 4 else x, [1, 2, 3, 5, 6, 7, 8, 9]),
        (lambda x: x * 2 if math.floor(x.shape[0] / 2.5) > 1 else x, [5, 6, 7, 8, 9]),
        (lambda x: x.squeeze().softmax(0), [2, 3, 4, 5, 6, 7, 8, 9]),
    ],
)
def test_an_exported_program_keeps_its_guards(function, lengths, tmp_path):
    path = tmp_path / "model.pt2"
    exported = torch.export.export(
        Function(function), (torch.ones(7, 4),), None, dynamic_shapes=[{0: AUTO}]
    )
    torch.export.save(exported, path)
    for graph in (lab.load(path), lab.trace(torch.export.load(path))):
        assert lengths_that_run(graph, function) == lengths


def test_guards_on_nested_and_variadic_inputs(tmp_path):
    class Model(nn.Module):
        def forward(self, *xs, more):
            return xs[1] * (2 if xs[1].shape[0] > more["a"][0].shape[0] else 3)

    path, x = tmp_path / "model.pt2", torch.ones
    shapes = {"xs": (None, {0: AUTO}), "more": {"a": [{0: AUTO}]}}
    exported = torch.export.export(
        Model(), (x(1), x(5)), {"more": {"a": [x(3)]}}, dynamic_shapes=shapes
    )
    torch.export.save(exported, path)
    program = on_vulkan(lab.load(path))
    assert program(x(1), x(3), x(2)).tolist() == [2, 2, 2]
    with pytest.raises(lab.LabError, match="the model needs"):
        program(x(1), x(3), x(3))


def test_a_size_that_an_op_takes_as_a_float_runs_on_the_cpu_or_is_refused():
    def variance(x):
        return x.var(0, correction=min(x.shape[0] - 1, 1))

    with pytest.warns(lab.FallbackWarning, match="its correction is"):
        program = lab.compile(lab.trace(variance, torch.randn(6, 4), {0: S}))
    assert_close(program(x := torch.randn(9, 4)), variance(x))
    with pytest.raises(lab.LabError, match="must equal 1"):
        program(x[:1])
