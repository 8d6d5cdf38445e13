"""Convolutions, norms and concatenations that copy nothing: right results, and few dispatches."""

import pytest
import torch
from support import KERNEL_OPS, STORAGES, as_list, assert_close, on_vulkan, run_eagerly
from torch import nn

import etvk_lab as lab
from etvk_lab.compiler import lowering
from etvk_lab.graph.examples import example_graph


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def seeded(build):
    torch.manual_seed(0)
    model = build().eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1)
    return model


def traced(model, shape, axis):
    """With `axis` dynamic, and inputs at two of its lengths."""
    shorter = list(shape)
    shorter[axis] -= 3
    dim = lab.Dim("L", min=shorter[axis], max=shape[axis] + 2)
    graph = lab.trace(model, (random(*shape),), dynamic_shapes=({axis: dim},))
    return graph, [random(*shape), random(*shorter, seed=1)]


def kernels(graph, model, inputs, **options):
    """Compares with PyTorch, also with NaN in the padding, and gives the dispatches' kernels."""
    with on_vulkan(graph, **options) as program:
        for x in inputs:
            assert_close(program(x), model(x), 2e-2 if "precision" in options else None)
        assert program.check(inputs[0]).ok
        return list(program.dispatches.kernel)


CONVOLUTIONS = {
    "bordered": (lambda: nn.Conv2d(8, 9, 3, 1, 1), (2, 7, 9)),
    "strided and dilated": (lambda: nn.Conv2d(8, 8, (3, 2), (2, 3), (3, 1), (2, 1)), (1, 9, 11)),
    "grouped": (lambda: nn.Conv2d(16, 6, 3, 1, 2, groups=2), (2, 1, 8)),
    "one tap": (lambda: nn.Conv2d(8, 5, 1, 2), (3, 5, 9)),
    "1-D": (lambda: nn.Conv1d(24, 7, 7, 1, 9, 3), (2, 37)),
    "3-D": (lambda: nn.Conv3d(8, 3, 2, 1, 1), (1, 3, 2, 7)),
    "transposed in place": (lambda: nn.ConvTranspose2d(8, 5, (2, 3), 1, (2, 0)), (2, 7, 7)),
    "upsampling": (lambda: nn.ConvTranspose1d(8, 12, 8, 4, 2), (2, 13)),
    "with gaps": (lambda: nn.ConvTranspose2d(6, 10, (2, 3), (3, 2), 1, 1, 2, True, 2), (2, 3, 7)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_makes_no_padded_copy(name):
    build, (batch, *space) = CONVOLUTIONS[name]
    model = seeded(lambda: nn.Sequential(nn.Tanh(), build(), nn.SiLU()))
    graph, inputs = traced(model, (batch, model[1].in_channels, *space), len(space) + 1)
    for options in ({"storage": "texture"}, {"precision": "fp16"}):
        assert "convolution_input" not in " ".join(kernels(graph, model, inputs, **options))


PADDED = {
    "even": ((1, 1, 2, 2), lambda: nn.Conv2d(8, 9, 3), (2, 7, 9)),
    "only after": ((0, 1, 0, 1), lambda: nn.Conv2d(8, 8, 3, 2), (1, 8, 10)),
    "beside its own": ((3, 0), lambda: nn.Conv2d(16, 6, (3, 2), 1, (1, 2), 2, 2), (2, 5, 8)),
    "depthwise": ((0, 2, 1, 3), lambda: nn.Conv2d(6, 12, 3, 2, groups=6), (1, 7, 9)),
    "odd channels": ((0, 4, 2, 0), lambda: nn.Conv2d(3, 5, 2, 2), (2, 5, 9)),
    "causal": ((6, 0, 0, 0), lambda: nn.Conv1d(24, 7, 4, dilation=2), (2, 7)),
    "3-D": ((1, 0, 0, 2, 0, 1), lambda: nn.Conv3d(8, 3, 2), (1, 3, 2, 7)),
}


@pytest.mark.parametrize("name", PADDED)
def test_a_pad_and_a_batch_norm_take_no_dispatch_beside_their_convolution(name):
    widths, build, (batch, *space) = PADDED[name]
    convolution = seeded(build)
    kind = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(space) - 1]
    norm = seeded(lambda: kind(convolution.out_channels))
    model = nn.Sequential(nn.Tanh(), nn.ConstantPad1d(widths, 0.0), convolution, norm, nn.SiLU())
    graph, inputs = traced(model, (batch, convolution.in_channels, *space), len(space) + 1)
    assert len(lab.rewrite(graph).after.nodes) == 2
    for options in ({"storage": "texture"}, {"precision": "fp16"}):
        kernels(graph, model, inputs, **options)


OTHER_PADS = {
    "of ones": (lambda x: nn.functional.pad(x, (1, 2), value=1.0), nn.Conv1d, 8, 3),
    "reflected": (lambda x: nn.functional.pad(x, (1, 2), "reflect"), nn.Conv1d, 8, 3),
    "that crops": (lambda x: nn.functional.pad(x, (-1, 2)), nn.Conv1d, 8, 3),
    "of the channels": (lambda x: nn.functional.pad(x, (1, 2, 0, 8)), nn.Conv1d, 16, 3),
    "of nothing": (lambda x: nn.functional.pad(x[..., :0], (2, 2)), nn.Conv1d, 8, 3),
    "before one tap": (lambda x: nn.functional.pad(x, (0, 2)), nn.Conv1d, 8, 1),
    "before a transposed": (lambda x: nn.functional.pad(x, (1, 2)), nn.ConvTranspose1d, 8, 3),
}


@pytest.mark.parametrize("name", OTHER_PADS)
def test_other_pads_stay_before_their_convolution(name):
    pad, kind, channels, taps = OTHER_PADS[name]
    convolution, x = seeded(lambda: kind(channels, 5, taps)), random(2, 8, 11)

    def function(x):
        return convolution(pad(x))

    graph = lab.trace(function, (x,))
    assert "pad_into_convolution" not in lab.rewrite(graph).applied
    kernels(graph, function, [x])


@pytest.mark.parametrize("build", [nn.Conv1d, nn.ConvTranspose1d])
def test_an_infinite_input_reaches_only_its_own_outputs(build):
    model, x = seeded(lambda: build(8, 4, 3, 2, 1)), random(1, 8, 11)
    x[0, 0, [0, 5, 10]] = torch.inf
    with on_vulkan(lab.trace(model, (random(1, 8, 11),))) as program:
        assert_close(program(x), model(x))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("channels", "width"), [(8, 9), (8, 135), (6, 135)])
def test_a_group_norm_and_its_activation_take_at_most_two_dispatches(channels, width, storage):
    model = seeded(
        lambda: nn.Sequential(nn.Conv2d(3, channels, 1), nn.GroupNorm(2, channels), nn.SiLU())
    )
    model[0].bias += 100  # a mean that would cancel the variance's digits
    graph, inputs = traced(model, (3, 3, 7, width), 3)
    found = [k for k in kernels(graph, model, inputs, storage=storage) if "convert" not in k]
    assert len(found) == (2 if width == 9 else 3), found


def test_a_norm_whose_statistics_are_read_keeps_them():
    def function(x):
        y, mean, _ = torch.native_layer_norm(x, [1], None, None, 1e-5)
        return y + mean

    x = random(5, 1)
    with on_vulkan(lab.trace(function, (x,))) as program:
        assert_close(program(x), function(x))


class DenseBlock(nn.ModuleList):
    def __init__(self, growth):
        super().__init__([nn.Conv2d(3, 8, 1)])
        for width in range(8, 8 + 3 * growth, growth):
            self.append(
                nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, growth, 1))
            )

    def forward(self, x):
        features = []
        for layer in self:
            features.append(layer(torch.cat(features, 1) if features else x))
        return torch.cat(features, 1).tanh()


@pytest.mark.parametrize(
    ("growth", "storage", "copies"), [(8, "buffer", 0), (5, "buffer", 3), (8, "texture", 3)]
)
def test_a_dense_block_concatenates_in_place(growth, storage, copies):
    model = seeded(lambda: DenseBlock(growth))
    graph, inputs = traced(model, (2, 3, 5, 9), 3)
    found = kernels(graph, model, inputs, storage=storage)
    assert sum(kernel.startswith("cat") for kernel in found) == copies, found
    assert found.count("batch_norm+relu:pointwise") == 3


CONCATENATIONS = {
    "a part twice": lambda x, a, b: torch.cat([a, b, a], 1) * 2,
    "a part in two": lambda x, a, b: (torch.cat([a, b], 2), torch.cat([b, a], 0)),
    "an input between": lambda x, a, b: torch.cat([a, x, b], -1),
    "a part that is returned": lambda x, a, b: (torch.cat([a, b], 1), a),
    "a part made from the whole": lambda x, a, b: torch.cat([a, b, torch.cat([a, b], 1).cos()], 1),
    "the same start on another dim": lambda x, a, b: (torch.cat([a, b]), torch.cat([a, b, x], 1)),
    "a part that is a view": lambda x, a, b: torch.cat([a.flip(0), b[:, 1:], b.sum(1, True)], 1),
    "nested": lambda x, a, b: torch.cat([torch.cat([a, b], 2), torch.cat([b.exp(), x], 2)], 0),
}


@pytest.mark.parametrize("name", CONCATENATIONS)
def test_parts_may_be_used_in_any_way(name):
    def function(x):
        return CONCATENATIONS[name](x, x.sin(), x.softmax(-1))

    graph, inputs = traced(function, (2, 7, 16), 1)
    assert "concatenate_in_place" in lab.rewrite(graph).applied
    kernels(graph, function, inputs)


@pytest.mark.large
@pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)
def test_any_op_can_write_into_a_concatenation(monkeypatch, op):
    # The cases have odd sizes, whose slices are ordinarily thought too slow to write.
    monkeypatch.setattr(lowering, "_has_whole_vectors", lambda view: True)
    for case in op.cases[:1] if op.formula else op.cases:
        graph = example_graph(op, case)
        parts = [v for v in graph.outputs if v.kind == "node" and v.shape and 0 not in v.shape]
        if not parts:
            continue
        graph.outputs = []
        for part in parts:
            other = graph.op("ones_like", part)
            graph.output(graph.op("cat", [other, part, other], -1))
        inputs = [value.data for value in graph.inputs]
        with on_vulkan(graph, fuse={"concatenate_in_place"}) as program:
            assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs))


def test_a_mask_that_is_built_in_place_is_a_constant():
    def function(x):
        mask = x.new_zeros(5, 7)
        mask[:2, 3:] = 1
        mask[3] = torch.ones_like(x[0, 0]).cumsum(0)
        return x + mask

    x = random(2, 5, 7)
    assert len(kernels(lab.trace(function, (x,)), function, [x])) == 1


BIAS, WINDOWS = random(3, 7, 7, seed=2), -100.0 * (random(2, 1, 7, 7, seed=3) > 0.5)
HIDDEN_ROW = torch.full((7, 7), -torch.inf).triu()
ATTENTIONS = {
    "scaled scores": (True, lambda q, k: (q @ k / 3).softmax(-1)),
    "scaled queries and a bias": (True, lambda q, k: ((q * 0.3) @ k + BIAS).softmax(3)),
    "a bias that is scaled too": (True, lambda q, k: ((q @ k).add(BIAS, alpha=2) / 2).softmax(-1)),
    "windows": (
        True,
        lambda q, k: ((q @ k + BIAS).view(2, 2, 3, 7, 7) + WINDOWS).view(4, 3, 7, 7).softmax(-1),
    ),
    "another dim": (False, lambda q, k: (q @ k).softmax(-2)),
    "a hidden row": (False, lambda q, k: (q @ k + HIDDEN_ROW).softmax(-1)),
    "scores read twice": (False, lambda q, k: ((s := q @ k) + s).softmax(-1)),
    "a number over the scores": (False, lambda q, k: (0.1 / (q @ k).exp()).softmax(-1)),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_plain_ops_is_found(name):
    matches, weights = ATTENTIONS[name]

    def function(x):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return weights(q, k.transpose(-1, -2)) @ v[..., :5]

    x = random(4, 7, 3, 3, 6)
    graph, inputs = lab.trace(function, (x,)), [x]
    if name == "scaled scores":
        graph, inputs = traced(function, (4, 71, 3, 3, 6), 1)
    assert ("decomposed_attention" in lab.rewrite(graph).applied) == matches
    for options in ({"storage": "texture"}, {"precision": "fp16"}) if matches else ():
        assert "softmax" not in " ".join(kernels(graph, function, inputs, **options))


@pytest.mark.parametrize("storage", STORAGES)
def test_windows_are_joined_and_shifted_back_by_the_sum_that_reads_them(storage):
    def function(x):
        image = x.view(2, 3, 3, 5, 7).transpose(1, 2).reshape(6, 15, 7).roll((2, -3), (0, 1))
        return image[:5] + x.view(6, 15, 7)[1:]

    x = random(6, 15, 7)
    assert len(kernels(lab.trace(function, (x,)), function, [x], storage=storage)) == 1


def in_windows(x):
    """[2, 6, 10, C] as shifted windows of 3 x 5."""
    grid = x.roll((-1, 2), (1, -2)).view(2, 2, 3, 2, 5, -1)
    return grid.permute(0, 1, 3, 2, 4, 5).reshape(8, 15, -1)


GAIN = random(12, seed=1)
NORMS = {
    "layer": lambda x: nn.functional.layer_norm(x, [12], GAIN),
    "rms": lambda x: x * torch.rsqrt(x.square().mean(-1, True) + 1e-5) * GAIN,
    "PyTorch's rms": lambda x: nn.functional.rms_norm(x, [12], GAIN),
    "native": lambda x: torch.native_layer_norm(x, [12], GAIN, None, 1e-5)[0],
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_reads_its_rows_in_the_order_of_the_windows(norm, storage):
    def function(x):
        return in_windows(NORMS[norm](x))

    x = random(2, 6, 10, 12)
    assert len(kernels(lab.trace(function, (x,)), function, [x], storage=storage)) == 1


AFTER_A_NORM = {
    "windows of odd rows": in_windows,
    "a transposition": lambda y: y.transpose(0, -2).flatten(0, 1),
    "a roll of the columns": lambda y: y.roll((1, 2), (1, -1)),
    "a roll of all elements": lambda y: y.roll(3),
    "columns that move": lambda y: y.permute(0, 1, 3, 2),
    "columns that are swapped": lambda y: y.transpose(-1, 1),
    "a second reader": lambda y: y.roll(1, 1) + y,
}


@pytest.mark.parametrize("name", AFTER_A_NORM)
@pytest.mark.parametrize("last_dims", [1, 2])
def test_only_whole_rows_move_ahead_of_a_norm(last_dims, name):
    x = random(2, 6, 10, 7)
    norm = seeded(lambda: nn.LayerNorm(x.shape[-last_dims:]))

    def function(x):
        return AFTER_A_NORM[name](norm(x))

    kernels(lab.trace(function, (x,)), function, [x])


def test_rows_that_move_ahead_of_a_norm_keep_values_beyond_fp16():
    x, offsets = random(2, 6, 10, 7), 1e6 * random(7)

    def function(x):
        return in_windows(nn.functional.layer_norm(x + offsets, [7]))

    kernels(lab.trace(function, (x,)), function, [x], precision="fp16")


def test_a_long_run_of_rolls_is_cut_by_copies():
    def function(x):
        for turn in range(12):
            x = x.roll(turn + 1, 0).t().reshape(5, 7)
        return x

    x = random(5, 7)
    assert 1 < len(kernels(lab.trace(function, (x,)), function, [x])) < 12
