"""A new node's form, accepted as it is offered."""

import pytest
import torch
from support import ask, run_eagerly

import etvk_lab as lab
from etvk_lab.graph.serialize.description import find_op
from etvk_lab.widgets.workbench import edits, forms, palette
from etvk_lab.widgets.workbench.draft import Declaration

pytest.importorskip("anywidget", reason="a bare GPU host has no widgets")

STARTS = {"nothing": None, "image": (1, 3, 16, 16), "sequence": (1, lab.Dim("S", max=64), 64)}


def offered(form):
    return {f["parameter"]: f.get("new") or f["text"] for f in form["fields"] if not f["usual"]}


def accepted(graph, op):
    """The graph with the op added, or None if its form asks for more; and the form's note."""
    form = forms.form(graph, find_op(op), graph.outputs, {})
    if "Name them below" in form["note"]:
        return None, form["note"]
    given = {n: Declaration(**a) if isinstance(a, dict) else a for n, a in offered(form).items()}
    return edits.add_node(graph, op, given), form["note"]


def after(shape):
    graph = lab.Graph()
    if shape:
        graph.output(graph.op("neg", graph.input("first", shape), name="source"))
    return graph


def every_form(start):
    """Each op's graph, unless its form says that it needs numbers from a range."""
    for entry in palette.catalogue():
        op = find_op(entry["op"])
        graph, note = accepted(after(STARTS[start]), op.name)
        if graph is None:  # integers, and lists of tensors, are values that the graph has already
            assert not op.cases or op.short_name.strip("_") in (
                "cat",
                "stack",
                "index",
                "index_put",
            )
            continue
        node = graph.nodes[-1]
        if STARTS[start] and graph["source"] not in node.inputs and node.inputs:
            assert "needs an input such as" in note, op.name
        if "NaN" not in note:
            yield op.name, graph


@pytest.mark.slow
@pytest.mark.parametrize("start", STARTS)
def test_every_form_gives_a_finite_graph_or_says_what_it_needs(start):
    torch.manual_seed(0)
    count = 0
    for name, graph in every_form(start):
        inputs = []
        for value in graph.inputs:
            shape = [length if isinstance(length, int) else 16 for length in value.shape]
            draw = torch.randn if value.dtype.is_floating_point else torch.ones
            inputs.append(draw(shape).to(value.dtype) if value.is_tensor else 0)
        outputs = run_eagerly(graph, inputs, {"S": 16})
        assert "empty" in name or all(output.isfinite().all() for output in outputs), name
        count += 1
    assert count > 340


@pytest.mark.large
@pytest.mark.parametrize("start", ["image", "sequence"])
def test_every_form_gives_a_graph_that_matches(start):
    wrong = {}
    for name, graph in every_form(start):
        try:
            with lab.compile(graph) as program:
                check = program.check(*program.example_inputs(**dict.fromkeys(graph.dims, 16)))
            if not check.ok or check.first_non_finite:
                wrong[name] = repr(check)
        except (lab.LabError, lab.FallbackWarning) as error:
            wrong[name] = str(error)
    assert not wrong, "\n".join(f"{name}: {why}" for name, why in wrong.items())


@pytest.mark.parametrize(
    ("op", "start", "shapes"),
    [
        ("aten.convolution", "image", [(16, 3, 3, 3), (16,), (1, 16, 16, 16)]),
        ("aten.conv2d", "image", [(16, 3, 3, 3), (16,), (1, 16, 16, 16)]),
        ("aten.batch_norm", "image", [(3,)] * 4 + [(1, 3, 16, 16)]),
        ("aten.max_pool2d", "image", [(1, 3, 8, 8)]),
        ("aten.flatten.using_ints", "image", [(1, 768)]),
        ("aten.cat", "image", [(1, 3, 16, 16), (1, 6, 16, 16)]),
        ("aten.add.Tensor", "image", [(1, 3, 16, 16)] * 2),
    ],
)
def test_defaults_are_everyday_ones(op, start, shapes):
    graph, note = accepted(after(STARTS[start]), op)
    source, *others = graph.nodes[-1].inputs
    assert source.name == "source" and not note
    assert [value.shape for value in (*others, *graph.nodes[-1].outputs)] == shapes


def test_an_op_that_does_not_fit_says_what_it_needs():
    note = accepted(after(STARTS["sequence"]), "aten.conv2d")[1]
    assert "such as float32 [1, 3, 16, 16], and source is float32 [1, S, 64]" in note
    assert "a positive input" in accepted(after(STARTS["image"]), "aten.log")[1]


@pytest.fixture
def bench():
    workbench = lab.Workbench()
    workbench.automatic = False
    yield workbench
    workbench.close()


def add(bench, *ops, wire=None):
    for op in ops:
        form = ask(bench, "draft", op=op, chosen={}, wire=wire)["result"]
        reply = ask(bench, "add_node", op=op, name="", arguments=offered(form), wire=wire)
        assert not form["note"] and "error" not in reply, (form["note"], reply)


def shapes(bench, *names):
    return [bench.graph[name].shape for name in names]


def test_a_finished_network_follows_its_image_kernel_and_pool(bench):
    add(bench, "aten.conv2d", "aten.batch_norm", "aten.relu", "aten.max_pool2d")
    add(bench, "aten.flatten.using_ints", "aten.linear")
    assert shapes(bench, "weight_2") == [(10, 1024)]
    changes = [
        ("redeclare", {"kind": "input", "name": "x", "shape": "1, 3, 21, 30"}, 16 * 10 * 15),
        ("redeclare", {"kind": "constant", "name": "weight", "shape": "8, 3, 5, 5"}, 8 * 9 * 14),
        (
            "set_arguments",
            {"node": "max_pool2d", "arguments": {"kernel_size": "[3, 3]"}},
            8 * 6 * 9,
        ),
        ("set_arguments", {"node": "conv2d", "arguments": {"stride": "[2, 2]"}}, 8 * 3 * 4),
    ]
    for request, details, features in changes:
        assert "weight_2" in ask(bench, request, **details)["result"]
        assert shapes(bench, "weight_2") == [(10, features)]
    add(bench, "aten.avg_pool2d", wire=["batch_norm", "relu"])
    assert [node.name for node in bench.graph.nodes[1:4]] == ["batch_norm", "avg_pool2d", "relu"]
    assert shapes(bench, "x", "weight_2") == [(1, 3, 21, 30), (10, 8 * 1 * 2)]
    assert [value.name for value in bench.graph.outputs] == ["linear"]
    assert bench.check.ok and not bench.check.first_non_finite and not bench.run.on_cpu


def test_attention_after_dynamic_rotary_with_nothing_selected(bench):
    ask(bench, "declare", kind="input", name="q", shape="1, S<=8, 4, 16")
    add(bench, "et_vk.apply_rotary_emb")
    ask(bench, "select", name=None)
    add(bench, "llama.sdpa_with_kv_cache")
    graph, turned = bench.graph, "apply_rotary_emb"
    assert [v.name for v in graph.nodes[-1].inputs[:2]] == [f"{turned}.0", f"{turned}.1"]
    with lab.compile(graph) as program:
        q, *others = program.example_inputs(S=3, pos=50)
        rotated = program.read(f"{turned}.0", q, *others)
    torch.testing.assert_close(rotated.norm(dim=-1), q.norm(dim=-1))
    assert not torch.allclose(rotated[:, 0], q[:, 0], atol=0.1)  # the tables start at pos

    ask(bench, "redeclare", kind="input", name="q", shape="1, S<=8, 4, 32")
    assert {shape[-1] for shape in shapes(bench, "xk", "v", "k_cache", "v_cache")} == {32}
    ask(bench, "delete", name="sdpa_with_kv_cache")
    assert not bench.graph.states
    ask(bench, "delete", name=turned)
    assert not bench.graph.nodes and all(v.kind == "input" for v in bench.graph.values.values())


def test_a_blocks_head_size_reaches_keys_and_values():
    for edited in (
        edits.redeclare(lab.llama_block(), Declaration("state", "k_cache", "1, 128, 2, 64")),
        edits.set_arguments(lab.llama_block(), "k_view", {"size": "[1, S, 2, 64]"}),
    ):
        assert edited["v_cache"].shape == edited["k_cache"].shape == (1, 128, 2, 64)
        assert edited["v_proj.weight"].shape == (128, 128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rotary_tables_survive_copy_as_python(dtype):
    angles = torch.arange(700.0).outer(500000 ** -(torch.arange(16) / 16))
    tables = {
        "cos": angles.cos(),
        "sin": angles.sin().repeat(1, 2)[None],
        "pairs": torch.stack((angles.cos(), angles.sin()), -1),
    }
    graph = lab.Graph()
    for name, table in {
        **tables,
        "other": torch.rand(50, 9).index_fill(0, torch.tensor(0), 1),
    }.items():
        graph.constant(name, table.to(dtype))
    scope = {}
    exec(graph.to_python(), scope)
    assert list(scope["weights"]) == ["other"]
    for name, table in tables.items():
        torch.testing.assert_close(scope["g"][name].data, table.to(dtype), rtol=0, atol=2e-3)
