"""lab.trace: the forms that models, inputs and results take, and what it says when it cannot."""

import copy
import functools
import math

import pytest
import torch
from support import as_list, assert_close, on_vulkan
from torch import nn
from torch.export import Dim
from torch.nn import functional

import etvk_lab as lab


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def agrees(model, *calls, dynamic_shapes=None):
    """Traces at the first call's inputs, and compares every call with PyTorch."""
    graph = lab.trace(model, calls[0], dynamic_shapes)
    with on_vulkan(graph) as program, torch.no_grad():
        for inputs in calls:
            assert_close(program(*inputs), model(*inputs))
    return graph


def ops(graph):
    return [node.op.short_name for node in graph.nodes]


# Models and their arguments


def test_module_keeps_its_names():
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(7, 3))
    graph = agrees(model.eval(), (torch.randn(2, 5),))
    assert [value.name for value in graph.inputs] == ["input"]
    assert graph["3.weight"].data.data_ptr() == model[3].weight.data_ptr()
    fx_names = {node.name for node in graph.source.graph.nodes}
    assert {node.name.partition(".")[0] for node in graph.nodes} <= fx_names


def test_functions_of_every_kind():
    x, table, layer = torch.randn(3, 4), torch.randn(4), nn.Linear(4, 4)
    assert "table" in agrees(lambda x: x * table, (x,)).values
    assert "layer.weight" in agrees(lambda x: layer(x) * table, (x,)).values
    assert "weight" in agrees(layer.forward, (x,)).values
    agrees(functools.partial(torch.mul, other=table), (x,))
    agrees(torch.sigmoid, (x,))
    graph = agrees(lambda *terms: terms[0] - terms[1], (x, x), (x, x + 1))
    assert [value.name for value in graph.inputs] == ["terms_0", "terms_1"]


def test_keyword_nested_and_fixed_arguments():
    def model(x, pair=None, scale=1.0, mode="plain", bias=None, flip=False):
        y = (x + pair[0]) * pair[1] * scale
        return {"y": -y if flip and mode == "odd" else y, "nothing": None, "more": [y + 1]}

    x, a, b = torch.randn(3, 2, 5)
    example = {"scale": 2.5, "pair": (a, b.numpy()), "mode": "odd", "x": x, "flip": True}
    graph = lab.trace(model, example)
    assert [value.name for value in graph.inputs] == ["pair_0", "pair_1", "x"]
    assert torch.equal(graph["x"].data, x)
    y = (x + a) * b * 2.5
    assert_close(on_vulkan(graph)(a, b, x), (-y, y + 1))


def test_an_int_is_fixed_unless_it_has_a_dim():
    table = torch.randn(16, 4)

    def model(x, start):
        return x + table[start : start + 3] * start

    x = torch.randn(3, 4)
    program = on_vulkan(agrees(model, (x, 2)))
    with pytest.raises(lab.LabError, match="traced for start = 2.*dynamic_shapes"):
        program(x, 3)
    start = lab.Dim("start", min=0, max=13)
    graph = agrees(model, (x, 0), (x, 1), (x, 13), dynamic_shapes={"start": start})
    with pytest.raises(lab.LabError, match="start"):
        on_vulkan(graph)(x, 14)


def test_a_branch_on_an_int_is_checked_at_each_call():
    def model(x, count, mode):
        return x[:count] * (2 if mode == 5 else 3)

    x, shapes = torch.randn(9), {"count": lab.Dim("count", max=9), "mode": Dim.DYNAMIC}
    graph = agrees(model, (x, 4, 2), (x, 1, 0), (x, 9, 7), dynamic_shapes=shapes)
    with pytest.raises(lab.LabError, match="the model needs.*mode"):
        on_vulkan(graph)(x, 4, 5)


def test_an_input_may_be_named_as_its_dim():
    graph = lab.trace(lambda batch: batch + 1, torch.ones(2), {0: Dim("batch", max=4)})
    assert on_vulkan(graph, pad={"batch": 4})(torch.ones(3)).tolist() == [2, 2, 2]


def test_tied_weights_are_one_constant():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(5000, 64), nn.Linear(64, 5000, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            return self.head(self.embed(ids)), self.embed(ids) @ self.embed.weight.T

    graph = lab.trace(Tied(), torch.tensor([1, 4999]))
    assert sum(value.kind == "constant" for value in graph.values.values()) == 1


def test_no_grad_and_autocast_regions():
    def model(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = x.sin()
        with torch.autocast("cpu", dtype=torch.float16):
            return y, functional.linear(y, x)

    agrees(model, (torch.randn(3, 8),))


def test_cond_selects_between_both_branches():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,))

    program = on_vulkan(lab.trace(model, torch.ones(3)))
    assert program(torch.ones(3)).tolist() == [2, 2, 2]
    assert program(-torch.ones(3)).tolist() == [-2, -2, -2]


# Dynamic shapes


@pytest.mark.parametrize("T", [Dim("T", max=9), lab.Dim("T", max=9)], ids=["torch", "lab"])
def test_dims_keep_their_names(T):
    def model(x, y):
        return torch.cat([x, x, x[:1]]) * y + x.shape[0]

    calls = [(torch.randn(n, 3), torch.randn(2 * n + 1, 3)) for n in (4, 1, 9)]
    graph = agrees(model, *calls, dynamic_shapes=({0: T}, [2 * T + 1, None]))
    assert graph.dims == {"T": lab.Dim("T", max=9)}
    padded = on_vulkan(graph, pad={"T": 4}).tensors.set_index("name")
    assert padded.padded_shape["x"] == (12, 3)


@pytest.mark.parametrize(("dim", "name"), [(Dim("S"), "S"), (Dim.AUTO, "x_dim0")])
def test_a_dim_without_a_bound_gets_one_and_says_so(dim, name):
    with pytest.warns(UserWarning, match=f"{name}.*planned for 80"):
        graph = lab.trace(lambda x: x * 2, torch.randn(20), {"x": {0: dim}})
    with pytest.raises(lab.LabError, match="from 1 to 80"):
        on_vulkan(graph)(torch.randn(81))


def test_a_branch_on_an_automatic_dim_is_checked_at_each_call():
    def model(x):
        return x * 2 if x.shape[0] % 3 == 0 else x

    shapes = {"x": {0: Dim.AUTO(max=12)}}
    graph = agrees(model, (torch.randn(6),), (torch.randn(9),), dynamic_shapes=shapes)
    with pytest.raises(lab.LabError, match="the model needs"):
        on_vulkan(graph)(torch.randn(7))


def test_floats_and_comparisons_of_sizes():
    def model(x):
        n = x.shape[0]
        return (
            x / torch.sym_sqrt(n) + x * n**-0.5 + (n + 1) / 3,
            torch.full((math.ceil(n / 4) + 1,), 1 / n) * x.max().item(),
            x.clamp(-0.5, 2 / n) * (n > 4),
            n * 2,
        )

    calls = [(torch.randn(n),) for n in (6, 3, 9)]
    agrees(model, *calls, dynamic_shapes={"x": {0: Dim("S", max=9)}})


def test_item_takes_its_range_and_needs_no_wait():
    table = torch.randn(12, 4)

    def model(x, position):
        first, again = position[0].item(), position[0].item()
        torch._check(first >= 0)
        torch._check(again >= 0)
        torch._check(first <= 9)
        return x + table.narrow(0, first, 3) * again

    x = torch.randn(3, 4)
    graph = agrees(model, *((x, torch.tensor([n, 77])) for n in (2, 0, 9)))
    assert [(symbol.min, symbol.max) for symbol in graph.symbols.values()] == [(0, 9)]
    with pytest.raises(lab.LabError, match="outside 0 to 9"):
        on_vulkan(graph)(x, torch.tensor([10, 0]))


# Mutation


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))
        self.register_buffer("last", torch.zeros(2, 3))
        self.calls, self.seen, self.table = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        before = self.last.clone()
        self.last.copy_(self.total)
        self.total.copy_(before)
        self.total[0] += x
        x.mul_(2)
        return self.total * 1, before


def test_buffers_become_state_and_the_module_is_untouched():
    model = Counter()
    twin, example = copy.deepcopy(model), torch.ones(3)
    program = on_vulkan(lab.trace(model, example))
    assert (model.calls, model.seen, model.training) == (0, [], True)
    assert model.total.eq(1).all() and example.eq(1).all()
    assert {state.name for state in program.graph.states} == {"total", "last"}
    for x in torch.randn(3, 3):
        ours, theirs = x.clone(), x.clone()
        assert_close(program(ours), twin(theirs))
        assert_close(ours, theirs)


def test_a_captured_tensor_that_is_written_becomes_state():
    total = torch.ones(3)
    program = on_vulkan(lab.trace(lambda x: total.add_(1).add_(x) * 2, torch.ones(3)))
    assert [state.name for state in program.graph.states] == ["total"]
    assert [program(torch.ones(3))[0].item() for _ in range(2)] == [6, 10]
    assert total.tolist() == [1, 1, 1]


class Cached(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form
        self.register_buffer("keys", torch.zeros(1, 16, 2, 8))
        self.register_buffer("values", torch.zeros(1, 16, 2, 8))

    def forward(self, q, k, v, position):
        llama = torch.ops.llama

        def start(index=0):
            return position[index].item()

        if self.form == "whole":
            arguments = (self.keys, self.values, start(), q.shape[1], None, 0.0, True)
            return llama.sdpa_with_kv_cache(q, k, v, *arguments)
        llama.update_cache(k, self.keys, start())
        llama.update_cache(v, self.values, start())
        causal = (None, 0.0, True) * (self.form == "causal")
        keys = self.keys.transpose(1, 2).permute(0, 2, 1, 3)  # as ExecuTorch's own model does
        return llama.custom_sdpa(q, keys, self.values, start(-1), *causal)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["whole", "causal", "default"])
def test_llama_ops_update_their_caches_in_place(form, tmp_path):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    def step(length, start):
        return (*(torch.randn(1, length, heads, 8) for heads in (4, 2, 2)), torch.tensor([start]))

    model, S = Cached(form), Dim("S", max=8)
    graph = lab.trace(model, step(3, 0), ({1: S}, {1: S}, {1: S}, None))
    assert not {"assign", "clone"} & {*ops(graph)}
    assert "sdpa_with_kv_cache" in ops(lab.rewrite(graph).after)
    program = on_vulkan(graph)
    for inputs in (step(5, 0), step(1, 5), step(3, 6)):
        assert_close(program(*inputs), model(*inputs))


@pytest.mark.slow
def test_executorch_ops_stay_whole():
    import executorch.backends.cadence.aot.ops_registrations  # noqa: F401
    import executorch.backends.cadence.aot.ref_implementations  # noqa: F401
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    def model(q, k, cos, sin):
        q, k = torch.ops.et_vk.apply_rotary_emb(q, k, cos, sin)
        return torch.ops.cadence.rope(q, sin, cos, None), torch.ops.et_vk.rms_norm(
            k, q[0, 0, 0], 0.1
        )

    inputs = (torch.randn(1, 3, 4, 8), torch.randn(1, 3, 2, 8), *torch.randn(2, 3, 4))
    assert {"apply_rotary_emb", "rope", "rms_norm"} <= {*ops(agrees(model, inputs))}


# Folding


def test_constant_subgraphs_fold_within_reason():
    def model(x):
        mask = torch.ones(2048, 2048).tril()[:4, :4] * torch.arange(4)
        return x * mask, x[0, 0] + torch.ones(1).expand(1024, 1024), torch.zeros_like(x)

    graph = lab.trace(model, torch.randn(4, 4))
    assert not {"tril", "arange", "slice"} & {*ops(graph)}
    assert sum(v.data.numel() for v in graph.values.values() if v.kind == "constant") == 17
    assert graph.outputs[2].kind == "node"
    x = torch.randn(4, 4)
    assert_close(on_vulkan(graph)(x), model(x))


def test_random_ops_are_not_folded():
    with pytest.warns(lab.FallbackWarning, match="rand"):
        program = lab.compile(lab.trace(lambda x: x + torch.rand(9), torch.zeros(9)))
    assert not torch.equal(program(torch.zeros(9)), program(torch.zeros(9)))


def test_a_generator_of_torchs_is_refused_by_name():
    with pytest.raises(lab.LabError, match=r"cannot hold a torch\.Generator"):
        lab.trace(lambda x: x + torch.rand(9, generator=torch.Generator()), torch.zeros(9))


# Files


def test_pt2_files_open(tmp_path):
    model, path = Counter(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Counter(), (torch.ones(3),)), path)
    program = on_vulkan(lab.load(path))
    for x in torch.randn(2, 3):
        assert_close(program(x.clone()), model(x))

    layer, shapes = nn.Linear(4, 2), ({0: Dim("B", max=6)},)
    exported = torch.export.export(layer, (torch.randn(3, 4),), dynamic_shapes=shapes)
    torch.export.save(exported.run_decompositions(), path)
    x = torch.randn(6, 4)
    for graph in (lab.load(path), lab.trace(exported)):
        assert_close(as_list(on_vulkan(graph)(x)), [layer(x).detach()])


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("broken.pt2", {}, "broken.pt2 cannot be read.*torch.export.save"),
        ("broken.pt2", {"method": "other"}, "are for .pte files"),
        ("weights.ptd", {}, "only weights"),
        ("model.onnx", {}, "cannot open model.onnx"),
    ],
)
def test_load_refuses_what_it_cannot_open(tmp_path, name, keywords, message):
    with pytest.raises(lab.LabError, match="no file"):
        lab.load(tmp_path / name)
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(lab.LabError, match=message):
        lab.load(tmp_path / name, **keywords)


# Refusals


def branches(x):
    return x if x.sum() > 0 else -x


_S = Dim("S", max=8)
_X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("model", "inputs", "shapes", "message"),
    [
        (torch.relu, torch.ones(1, 4), [{0: _S}], "axis 0 of .* at least 2"),
        (branches, _X, None, r"test_trace.py, line \d+: return x if.*torch.where"),
        (nn.Dropout(), _X, None, r"model.eval\(\)"),
        (nn.BatchNorm1d(4), _X, None, r"model.eval\(\)"),
        (nn.Linear(4, 2), _X, [{1: _S}], "does not allow all the sizes.*S = 4"),
        (nn.Linear(5, 2), _X, None, "runs on these example inputs"),
        (nn.Linear(4, 2), (_X, _X), None, r"do not fit the model's \(input\)"),
        (nn.Linear(4, 2), _X, {"inputs": {0: _S}}, "Did you mean 'input'"),
        (nn.Linear(4, 2), _X, [{2: _S}], "names axis 2"),
        (nn.Linear(4, 2), _X, [{0: "S"}], "Give a Dim"),
        (nn.Linear(4, 2), torch.ones(9, 4), [{0: _S}], "length 9.*1 to 8"),
        (nn.Linear(4, 2, device="meta"), _X, None, "weight|device"),
        (torch.add, (_X, _X), [{0: _S}, {1: _S}], "two Dims"),
        (lambda x: None, _X, None, "returns no tensor"),
        (lambda x: torch.from_numpy(x.numpy()), _X, None, "NumPy"),
        ("model.pte", _X, None, "lab.load"),
    ],
)
def test_a_refusal_gives_the_way_out_briefly(model, inputs, shapes, message, capfd):
    with pytest.raises(lab.LabError, match=message) as caught:
        lab.trace(model, inputs, shapes)
    assert len(str(caught.value)) < 900
    assert capfd.readouterr() == ("", "")


# What Python does besides the ops


@pytest.mark.parametrize("as_buffer", [True, False])
def test_a_reassigned_tensor_becomes_state(as_buffer):
    class Fibonacci(nn.Module):
        def __init__(self):
            super().__init__()
            for name in "ab":
                (self.register_buffer if as_buffer else self.__setattr__)(name, torch.ones(3))

        def forward(self, x):
            self.a, self.b = self.b, self.a + self.b + x
            return self.a * 2

    graph = agrees(Fibonacci(), *[(torch.randn(3),)] * 4)
    assert len(graph.states) == 2


def test_a_buffer_that_grows_is_refused():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))

        def forward(self, x):
            self.seen = torch.cat((self.seen, x))
            return self.seen.sum()

    with pytest.raises(lab.LabError, match="changes 'seen'"):
        lab.trace(Growing(), torch.ones(2))


def test_a_branch_on_unequal_lengths_is_checked_at_each_call():
    def model(q, k):
        return q * 2 if q.shape[0] == k.shape[0] else q + k.sum()

    automatic = {0: Dim.AUTO(max=9)}
    program = on_vulkan(lab.trace(model, (torch.ones(3), torch.ones(5)), (automatic, automatic)))
    assert_close(program(torch.ones(2), torch.ones(7)), torch.full((2,), 8.0))
    with pytest.raises(lab.LabError, match="assumption"):
        program(torch.ones(4), torch.ones(4))
