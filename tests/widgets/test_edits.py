import pytest
import torch
from support import assert_close, run_eagerly

import etvk_lab as lab
from etvk_lab.graph.serialize.description import describe, find_op
from etvk_lab.widgets.workbench import edits, forms
from etvk_lab.widgets.workbench.draft import Declaration
from etvk_lab.widgets.workbench.notation import parse_argument, show_argument

X = torch.linspace(-2, 2, 6).reshape(2, 3)


def two_branches():
    graph = lab.Graph()
    x = graph.input("x", (2, 3))
    graph.output(graph.op("silu", graph.op("neg", x)), graph.op("sigmoid", x))
    return graph


def test_a_graph_built_from_nothing_computes_what_it_says():
    graph = edits.declare(lab.Graph(), Declaration("input", "x", "S<=8, 3"))
    weight = Declaration("constant", shape="4, 3")
    graph = edits.add_node(graph, "aten.linear.default", {"input": "x", "weight": weight})
    graph = edits.add_node(graph, "aten.view.default", {"x": "linear", "size": "[2 * S, 2]"})
    assert [value.type for value in graph.outputs] == ["float32 [2*S, 2]"]
    assert_close(run_eagerly(graph, [X], {"S": 2}), [(X @ graph["weight"].data.T).view(4, 2)])


def test_rewiring_to_a_later_node_reorders():
    graph = edits.set_arguments(two_branches(), "neg", {"self": "sigmoid"})
    assert [node.name for node in graph.nodes] == ["sigmoid", "neg", "silu"]
    assert_close(run_eagerly(graph, [X])[0], torch.nn.functional.silu(-X.sigmoid()))


def test_rewiring_never_moves_a_read_past_a_write():
    graph = lab.Graph()
    x, total = graph.input("x", (2, 3)), graph.state("total", (2, 3))
    before = graph.op("add", total, x, name="before")
    graph.assign(total, x)
    graph.output(before, graph.op("neg", x))
    moved = edits.set_arguments(graph, "before", {"other": "neg"})
    assert_close(run_eagerly(moved, [X])[0], -X)


def test_deleting_bridges_the_gap_and_keeps_an_output():
    bridged = edits.delete(two_branches(), "neg")
    assert_close(run_eagerly(bridged, [X])[0], torch.nn.functional.silu(X))
    assert {value.name for value in edits.delete(two_branches(), "silu").outputs} == {
        "neg",
        "sigmoid",
    }


def test_options_follow_renames_and_deletions():
    layout = lab.Layout("texture")
    graph = edits.with_options(lab.llama_block(), {"layouts": {"rotary.1": layout, "silu": layout}})
    graph = edits.delete(edits.rename(graph, "rotary", "turn, <b>"), "silu")
    assert graph.options["layouts"] == {"turn, <b>.1": layout}
    assert edits.node_named(graph, "sdpa").arguments["k"].name == "turn, <b>.1"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda g: edits.set_arguments(g, "q_proj", {"input": "mlp_add"}), "cycle"),
        (
            lambda g: edits.set_arguments(g, "o_proj", {"input": "k_proj"}),
            "o_proj cannot take that",
        ),
        (lambda g: edits.set_arguments(g, "q_view", {"size": "[1, T]"}), "size: .* named 'T'"),
        (lambda g: edits.set_arguments(g, "q_view", {"size": "print(1)"}), "Cannot read"),
        (lambda g: edits.delete(g, "k_proj"), "read by k_view"),
        (lambda g: edits.delete(g, "x"), "read by input_layernorm"),
        (lambda g: edits.rename(g, "silu", "mul"), "taken"),
        (lambda g: edits.declare(g, Declaration("input", "x", "2")), "already has"),
        (lambda g: edits.declare(g, Declaration("input", "y", "T, 2")), "S<=64"),
        (lambda g: edits.declare(g, Declaration("input", "y", "1.5")), "whole numbers"),
        (lambda g: edits.declare(g, Declaration("constant", "w", "S, 2")), "without dims"),
        (lambda g: edits.declare(g, Declaration("constant", "w", "99999, 99999")), "that large"),
        (lambda g: edits.redeclare(g, Declaration("input", "x", "7, 1, S, 7")), "input_layernorm"),
        (
            lambda g: edits.redeclare(g, Declaration("constant", "q_proj.weight", "7, 128")),
            "q_view",
        ),
        (lambda g: edits.declare(g, Declaration("input", "y", "S<=8")), "declared as S<=64"),
        (lambda g: edits.disconnect(g, "silu", "gate_proj"), "cannot do without gate_proj"),
    ],
)
def test_a_bad_edit_gives_its_reason_and_changes_nothing(edit, reason):
    graph = lab.llama_block()
    before = describe(graph)[0]
    with pytest.raises(lab.LabError, match=reason):
        edit(graph)
    assert describe(graph)[0] == before


def test_arguments_read_back_as_they_are_shown():
    graph = lab.llama_block()
    for node, described in zip(graph.nodes, describe(graph)[0]["nodes"], strict=True):
        for name, argument in node.arguments.items():
            assert parse_argument(show_argument(argument), graph) == described["arguments"][name]
    assert parse_argument("[rotary.0, 'x', -inf, torch.float16, -1]", graph) == [
        {"value": "rotary.0"},
        "x",
        {"float": "-inf"},
        {"dtype": "float16"},
        -1,
    ]


def changed_shapes(before, after):
    declared = (value for value in after.values.values() if value.kind != "node")
    return {v.name: v.shape for v in declared if v.shape != before[v.name].shape}


@pytest.mark.parametrize(
    ("kind", "name", "shape", "others"),
    [
        ("constant", "gate_proj.weight", "300, 128", {"up_proj.weight", "down_proj.weight"}),
        ("constant", "down_proj.weight", "128, 50", {"up_proj.weight", "gate_proj.weight"}),
        ("constant", "q_proj.weight", "256, 128", {"o_proj.weight"}),
        ("state", "v_cache", "1, 200, 2, 32", {"k_cache", "cos_table", "sin_table"}),
        ("state", "k_cache", "1, 128, 4, 32", {"v_cache", "k_proj.weight", "v_proj.weight"}),
    ],
)
def test_a_new_length_carries_through_a_block(kind, name, shape, others):
    block = lab.llama_block()
    edited = edits.redeclare(block, Declaration(kind, name, shape))
    assert changed_shapes(block, edited).keys() == {name, *others}
    torch.testing.assert_close(
        edited["cos_table"].data ** 2 + edited["sin_table"].data ** 2,
        torch.ones(edited["cos_table"].shape),
    )


def test_a_blocks_width_and_dtype_can_be_changed():
    block = lab.llama_block()
    edited = edits.redeclare(block, Declaration("input", "x", "1, S<=9, 72", "float16"))
    assert [value.type for value in edited.outputs] == ["float16 [1, S, 72]"]
    assert edited["q_proj.weight"].shape == (128, 72) and edited.dims["S"].max == 9
    assert edited["input_layernorm.weight"].data.mean() == pytest.approx(1, abs=0.2)


def added_as_drafted(graph, op, **chosen):
    sources = [] if chosen else graph.outputs[-1:]
    fields = forms.form(graph, find_op(op), sources, chosen)["fields"]
    drafted = {
        field["parameter"]: Declaration(**field["new"]) if "new" in field else field["text"]
        for field in fields
        if not field["usual"]
    }
    return edits.add_node(graph, op, drafted | chosen)


@pytest.mark.parametrize(
    "op",
    ["et_vk.apply_rotary_emb", "et_vk.apply_rotary_emb_hf", "et_vk.apply_rotary_emb_interleaved"]
    + ["cadence.rope"],
)
def test_default_tables_are_rotations(op):
    graph = added_as_drafted(lab.Graph(), op)
    inputs = [torch.randn(value.shape) if value.is_tensor else 3 for value in graph.inputs]
    turned = run_eagerly(graph, inputs)[0]
    torch.testing.assert_close(turned.norm(dim=-1), inputs[0].norm(dim=-1))
    assert not torch.allclose(turned, inputs[0])


def test_any_field_of_a_form_may_use_the_dim_that_another_declares():
    arguments = {"self": Declaration("input", shape="S, 3")}
    arguments["other"] = Declaration("input", shape="S<=8, 3")
    assert edits.add_node(lab.Graph(), "aten.add.Tensor", arguments).dims["S"].max == 8
    arguments = {"x": Declaration("input", shape="S<=8, 4"), "size": "[2 * S, 2]"}
    assert edits.add_node(lab.Graph(), "aten.view.default", arguments).outputs[0].shape[1] == 2


def test_a_reshape_drops_the_padding_of_axes_that_are_gone():
    layouts = {"x": lab.Layout(pad={1: 4}), "neg": lab.Layout("texture", pad={0: 2, 1: 4})}
    graph = edits.with_options(two_branches(), {"layouts": layouts})
    graph = edits.redeclare(graph, Declaration("input", "x", "6"))
    assert graph.options["layouts"] == {"neg": lab.Layout("texture", pad={0: 2})}


@pytest.mark.parametrize("op", ["aten.layer_norm", "aten.rms_norm", "aten.linear"])
def test_a_draft_fits_the_node_that_it_follows(op):
    graph = added_as_drafted(lab.llama_block(), op)
    assert graph.nodes[-1].inputs[1].shape[-1] == 128
