import pytest
import torch
from support import assert_close, run_eagerly

import etvk_lab as lab
from etvk_lab.graph.serialize.description import describe
from etvk_lab.widgets.workbench import edits
from etvk_lab.widgets.workbench.edits import Declaration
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
        (lambda g: edits.redeclare(g, Declaration("input", "x", "1, S, 7")), "input_layernorm"),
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
