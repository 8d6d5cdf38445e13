from xml.etree import ElementTree

import etvk_lab as lab
from etvk_lab.display.drawing import draw
from etvk_lab.display.repeats import repeated_layers


def drawn(svg, kind):
    groups = ElementTree.fromstring(svg).iterfind("{*}g")
    return [group for group in groups if kind in group.get("class").split()]


def names(svg, kind):
    return [box.get("data-name") for box in drawn(svg, kind)]


def stack_of(layers):
    graph = lab.Graph()
    x = graph.op("neg", graph.input("x", (2, 3)))
    for layer in range(layers):
        y = graph.op("sigmoid", graph.op("mul", graph.op("silu", x, name=f"silu{layer}"), 2.0))
        x = graph.op("add", x, y)
    graph.output(graph.op("neg", x))
    return graph


def test_every_node_and_connection_is_drawn():
    graph = lab.llama_block()
    svg = draw(graph)
    assert names(svg, "node") == [node.name for node in graph.nodes]
    arrows = {(a.get("data-value"), a.get("data-target")) for a in drawn(svg, "arrow")}
    for node in graph.nodes:
        read = (value for value in node.inputs if value.kind in ("node", "input"))
        assert {(value.name, node.name) for value in read} <= arrows
    assert ("k_cache", "k_cache") in arrows  # a write points at the state


def test_names_stay_text():
    awkward = ['<img src=x onerror="alert(1)">', 'a" -> b; }', "\\N &amp; ]]>", "nul\x00\x1b"]
    graph = lab.Graph()
    x = graph.input(awkward[0], (2,))
    for name in awkward[1:]:
        x = graph.op("neg", x, name=name)
    graph.output(x)
    root = ElementTree.fromstring(draw(graph))
    tags = {element.tag.rpartition("}")[2] for element in root.iter()}
    assert tags <= {"svg", "g", "title", "rect", "text", "path", "polygon", "circle"}
    assert set(awkward[:3]) <= {text.text for text in root.iterfind(".//{*}text")}


def test_a_thousand_nodes_fold_to_one_layer_and_open_again():
    graph = stack_of(250)
    [stack] = repeated_layers(graph.nodes)
    assert stack == [range(first, first + 4) for first in range(1, 1001, 4)]
    assert (len(names(draw(graph), "node")), names(draw(graph), "collapsed")) == (6, ["silu1"])
    opened = draw(graph, opened={"silu100"})
    assert "silu100" in names(opened, "node") and names(opened, "collapsed") == ["silu1", "silu101"]
    assert len(names(draw(graph, collapse=False), "node")) == 1002


def test_an_empty_graph_and_a_repeated_operand():
    graph = lab.Graph()
    assert not drawn(draw(graph), "box")
    x = graph.input("x", (2,))
    graph.output(graph.op("mul", x, x), x)
    assert len(drawn(draw(graph), "arrow")) == 3
