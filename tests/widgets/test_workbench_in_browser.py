"""The Workbench in real JupyterLab, driven with the mouse and the keyboard."""

# ruff: noqa: F811

import re

import pytest
from browser import jupyterlab, jupyterlab_session  # noqa: F401
from workbench_page import open_workbench  # noqa: F401

pytestmark = pytest.mark.slow


def test_flipping_storage_changes_the_plots(open_workbench):
    bench = open_workbench("lab.llama_block()")
    bench.measured()
    bench.shows(".wb-device", bench.execute("print(w.profile.device)"))
    bars = bench.label("Latency").get_by_role("row")
    in_buffers = bars.count()
    assert "texture" not in bench.label("Memory").inner_text()
    bench.press("Pin run")
    bench.shows(".wb-comparison", "Pin 1")
    bench.toggle("Storage", "texture")
    bench.shows(".wb-comparison", "texture")
    bench.press("Results", "tab")
    assert "texture" in bench.label("Memory").inner_text()
    assert bars.count() == in_buffers
    bench.toggle("Packing", "channels")
    bench.shows(".wb-plot.latency", "convert")
    assert in_buffers < bars.count() == int(bench.execute("print(len(w.run.dispatches))"))

    bench.label("S").press("ArrowRight")
    bench.expect(bench.label("Value of S")).to_have_value("17")
    bench.toggle("Pad S", "16")
    bench.measured()
    assert bench.execute("print(w.profile.sizes['S'], w.options['pad'])") == "17 {'S': 16}"

    bench.box("sdpa").click()
    bench.root.get_by_role("button", name="Shader").first.click()
    bench.shows(".wb-code", "void main")
    bench.shows(".wb-statistics", re.compile("subgroup_size|offers no statistics"))
    bench.press("Close")

    # The controls take two rows, and the whole width shows every bar without scrolling.
    assert bench.rectangle(bench.root.locator(".wb-settings"))["height"] < 70
    bench.toggle("Fusion", "off")
    bench.toggle("Attention", "flash")
    bench.shows(".wb-control.idle", "only for staged")
    bench.press("More")
    bench.shows(".wb-fold", "Fusion off, Attention flash")
    bench.measured()
    bench.press("Results", "tab")
    bench.root.locator(".wb-widen").click()
    side, last = bench.rectangle(bench.root.locator(".wb-side")), bench.rectangle(bars.last)
    assert bars.count() > 30 and side["width"] > 0.99 * bench.rectangle(bench.root)["width"]
    assert last["y"] + last["height"] <= side["y"] + side["height"]


def test_rope_and_attention_are_built_by_clicking(open_workbench):
    bench = open_workbench()
    bench.type("Search ops", "rope")
    bench.press("et_vk.apply_rotary_emb")
    bench.type("xq shape", "1, 3, 4, 64")
    bench.type("xk shape", "1, 3, 2, 64")
    bench.type("New name", "rope")
    bench.press("Add to graph")
    bench.expect(bench.box("rope")).to_be_visible()
    bench.type("Search ops", "attention")
    bench.press("llama.sdpa_with_kv_cache")
    bench.type("New name", "attention")
    bench.press("Add to graph")
    bench.expect(bench.box("k_cache")).to_be_visible()
    bench.measured()
    built = bench.execute("print(w.graph)")
    assert "sdpa_with_kv_cache(rope.0, rope.1, v, k_cache, v_cache, pos" in built

    bench.connect("xq", "attention", "vnow")
    bench.shows(".wb-toast", "attention cannot take that")
    assert bench.execute("print(w.graph)") == built
    bench.connect("xk", "attention", "vnow")
    bench.expect(bench.arrow("xk", "attention")).to_have_count(1)
    bench.press("Undo")
    bench.expect(bench.arrow("v", "attention")).to_have_count(1)

    bench.measured()
    bench.root.get_by_label("Auto-run").uncheck()
    bench.toggle("Storage", "texture")
    bench.toggle("Weights", "texture")
    bench.shows(".wb-status", "Not measured yet")
    bench.press("Run")
    bench.measured()

    bench.press("Save…")
    bench.type("Path", "rope")
    bench.press("Save")
    bench.shows(".wb-toast", "Saved rope.etvk")
    bench.press("Save…")
    bench.press("Save")
    bench.shows(".wb-sheet", "rope.etvk exists")
    bench.press("Close")
    bench.label("Presets").select_option("Empty graph")
    bench.expect(bench.root.locator(".box")).to_have_count(0)
    bench.press("Open…")
    bench.press("rope.etvk")
    bench.press("Open")
    bench.expect(bench.box("attention")).to_be_visible()
    assert bench.execute("print(w.graph)") == built
    assert bench.execute("print(w.options['storage'], w.check.ok)") == "texture True"
    assert bench.execute("print(w.options['weight_storage'])") == "texture"

    bench.box("attention").click()
    bench.expect(bench.label("Name")).to_be_visible()
    bench.page.keyboard.press("Delete")
    bench.expect(bench.box("attention")).to_have_count(0)
    assert bench.box("k_cache").count() == 0
    bench.page.keyboard.press("Control+z")
    bench.expect(bench.box("attention")).to_be_visible()


def test_a_dump_tints_the_graph_and_is_pinned(open_workbench):
    bench = open_workbench("lab.load(lab.data_file('pte/cpu_fallback.pte'))")
    bench.measured()
    bench.press("On device…")
    bench.type("Runner", "nowhere")
    bench.press("Run there")
    bench.shows(".wb-sheet", "There is no runner at")
    bench.press("Close")

    bench.press("Open…")
    bench.press("The lab's examples…")
    bench.press("native/cpu_fallback.etdp")
    bench.press("Open")
    bench.shows(".wb-device", "cpu_fallback.etdp")
    bench.expect(bench.box("linear_1")).to_contain_text("982 µs")
    bench.press("Pin run")
    bench.box("linear_1").click()
    bench.shows(".wb-inspector", "as the lab computes them, not ExecuTorch")
    bench.press("Compare", "tab")
    bench.toggle("Storage", "buffer")
    bench.expect(bench.row("runtime")).to_have_text(["ExecuTorch", "the lab"])
    bench.expect(bench.row("Storage")).to_have_text(["as exported", "buffer"])
    bench.expect(bench.row("Precision")).to_have_text(["as exported", "native"])

    bench.press("Open…")
    bench.press("The lab's examples…")
    bench.press("native/mixed.pte")
    bench.press("Open")
    bench.root.get_by_role("button", name="Delegate 0").click()
    bench.expect(bench.root.get_by_role("dialog")).to_have_count(0)
    bench.press("Compare", "tab")
    bench.expect(bench.row("graph").last).to_have_text("mixed.pte, delegate 0")


def test_markup_in_a_name_shows_as_text(open_workbench):
    name = "<img src=x onerror=window.ran=1>"
    bench = open_workbench()
    bench.label("Presets").select_option("One linear layer")
    bench.box("linear").click()
    bench.type("Name", name)
    bench.label("Name").press("Enter")
    bench.shows(".box.node .title", name)
    bench.measured()
    bench.press("Show values")
    bench.shows(".wb-inspector", f"{name}[0, :8, :8]")
    bench.type("Find a node", "img")
    bench.shows(".wb-matches", name)
    bench.press("Results", "tab")
    bench.shows(".wb-bars", name)
    bench.press("Copy as Python")
    bench.shows(".wb-code", name)
    assert bench.root.locator("img").count() == 0
    assert bench.page.evaluate("window.ran") is None


def test_folded_layers_open_and_clearing_the_cell_frees_the_program(open_workbench):
    bench = open_workbench()
    bench.label("Presets").select_option("Twelve residual layers")
    bench.shows(".box.collapsed", "11 more layers")
    bench.measured()
    bench.root.locator(".box.collapsed").click()
    bench.shows(".box.collapsed", "10 more layers")
    bench.type("Find a node", "layer9.silu")
    bench.shows(".wb-matches button", "layer9.silu")
    bench.label("Find a node").press("Enter")
    bench.expect(bench.box("layer9.silu")).to_be_in_viewport()
    bench.expect(bench.label("Name")).to_have_value("layer9.silu")
    bench.counted()
    width = bench.rectangle(bench.box("layer9.silu"))["width"]
    bench.press("Zoom in")
    zoomed = bench.rectangle(bench.box("layer9.silu"))["width"]
    assert zoomed == pytest.approx(1.3 * width, rel=0.01)

    bench.page.evaluate("window.jupyterapp.commands.execute('notebook:clear-cell-output')")
    held = "w.wait(); print(w._experiment.worker.held)"
    assert any(bench.execute(held) == "None" for _ in range(100))


def test_a_later_custom_op_is_offered_and_survives_copy_as_python(open_workbench):
    bench = open_workbench()
    bench.label("Presets").select_option("One linear layer")
    bench.execute(
        "@lab.custom_op(elementwise='out = gate * up * scale;')\n"
        "def gated(gate, up, scale: float = 0.5): return gate * up * scale\n"
        "linear = 'mine'"
    )
    bench.measured()
    bench.press("Add", "tab")
    bench.expect(bench.root.locator(".wb-ops button b").first).to_have_text("gated")
    bench.root.locator(".wb-ops button").first.click()
    bench.expect(bench.label("gate")).to_have_value("value:linear")
    bench.expect(bench.label("up shape")).to_have_value("1, S, 256")
    bench.press("Add to graph")
    bench.expect(bench.box("gated")).to_be_visible()
    bench.measured()

    bench.press("Copy as Python")
    bench.execute(bench.root.locator(".wb-code").inner_text())
    kept = bench.execute("print(gated.name, linear, repr(g) == repr(w.graph)); gated.remove()")
    assert kept == "gated mine True"


def test_layers_get_their_own_weights_and_can_be_resized(open_workbench):
    bench = open_workbench()
    bench.add("linear", "aten.linear", input="S<=8, 6", weight="10, 6")
    bench.add("linear", "aten.linear", weight="10, 10")
    constants = "v in w.graph.values.values() if v.kind == 'constant'"
    shapes = f"print(*(v.name + str(list(v.shape)) for {constants}))"
    assert bench.execute(shapes) == "weight[10, 6] bias[10] weight_1[10, 10] bias_1[10]"

    bench.box("weight").click()
    bench.type("shape", "7, 6")
    bench.press("Replace its elements")
    bench.shows(".wb-toast", "Changed to match: bias, weight_1")
    assert bench.execute(shapes) == "weight[7, 6] bias[7] weight_1[10, 7] bias_1[10]"
    bench.box("weight_1").click()
    bench.expect(bench.label("shape")).to_have_value("10, 7")
    bench.type("shape", "7, 6")
    bench.label("shape").press("Enter")
    bench.expect(bench.box("weight_1")).to_contain_text("[7, 6]")
    bench.box("weight").click()
    bench.expect(bench.label("shape")).to_have_value("6, 6")
    bench.measured()


def test_a_convolution_network_is_built_from_defaults_and_then_changed(open_workbench):
    bench = open_workbench()
    bench.label("Search ops").fill("conv2d")
    bench.press("aten.conv2d")
    bench.shows(".wb-add", "1, S<=64, 128")
    bench.press("Add to graph")
    bench.expect(bench.box("conv2d")).to_be_visible()
    bench.add("BatchNorm", "aten.batch_norm")
    bench.add("flatten", "aten.flatten.using_ints")
    bench.add("linear", "aten.linear")
    bench.measured()

    bench.select("batch_norm")
    bench.press("Insert before flatten")
    bench.add("maxpool", "aten.max_pool2d")
    bench.expect(bench.arrow("max_pool2d", "flatten")).to_have_count(1)
    bench.shows(".wb-toast", "Changed to match: weight_2")
    bench.select("x")
    bench.type("shape", "1, 3, 20, 20")
    bench.label("shape").press("Enter")
    bench.expect(bench.box("weight_2")).to_contain_text("[10, 1600]")
    bench.measured()
    bench.page.keyboard.press("Control+z")
    bench.expect(bench.box("weight_2")).to_contain_text("[10, 1024]")

    bench.type("shape", "1, 3")
    bench.label("shape").press("Enter")
    bench.shows(".wb-inspector .bad", "conv2d cannot take that")
    bench.press("Redo")
    bench.expect(bench.root.locator(".etvk-note.bad, .wb-toast *")).to_have_count(0)


def test_attention_layers_share_only_their_position(open_workbench):
    bench = open_workbench()
    bench.add("rope", "et_vk.apply_rotary_emb_hf", xq="1, S<=8, 4, 16")
    for _ in range(2):
        bench.add("attention", "llama.sdpa_with_kv_cache")
    bench.measured()
    found = bench.execute(
        "g = w.graph; print(len(g.states), [v.name for v in g.inputs if not v.is_tensor])\n"
        "inputs = (program := lab.compile(g)).example_inputs(S=3, pos=50)\n"
        "turned = program.read(g.nodes[0].outputs[0].name, *inputs); program.close()\n"
        "print(torch.allclose(turned.norm(dim=-1), inputs[0].norm(dim=-1)))"
    )
    assert found.splitlines() == ["4 ['pos']", "True"]

    bench.box("k_cache").click()
    bench.type("shape", "1, 40, 2, 16")
    bench.press("Apply")
    bench.expect(bench.label("pos")).to_have_attribute("max", "32")
    for name in ("cos", "sin"):
        bench.box(name).click()
        bench.expect(bench.label("Name")).to_have_value(name)
        bench.label("contents").select_option("random")
        bench.press("Replace its elements")
        bench.expect(bench.root.get_by_role("button", name="Replace its elements")).to_be_hidden()
    bench.measured()
    assert bench.execute("print(w.graph['cos'].data.equal(w.graph['sin'].data))") == "False"


def test_clicks_and_keys_do_what_they_seem_to(open_workbench):
    bench = open_workbench()
    bench.add("linear", "aten.linear")
    bench.label("Search ops").fill("cat")
    bench.press("aten.cat")
    bench.root.get_by_role("button", name="Add to graph").dblclick()
    bench.expect(bench.box("cat")).to_be_visible()
    bench.measured()
    nodes = "print(*(node.name for node in w.graph.nodes), len(w.graph.outputs))"
    assert bench.execute(nodes) == "linear cat 1"
    bench.page.keyboard.press("Control+z")  # the button that had the focus is gone
    bench.expect(bench.box("cat")).to_have_count(0)
    bench.press("Redo")
    bench.expect(bench.root.get_by_role("button", name="Redo")).to_be_disabled()
    bench.page.keyboard.press("Control+z")
    bench.expect(bench.box("cat")).to_have_count(0)
    bench.press("Redo")

    bench.box("cat").click()
    bench.expect(bench.label("tensors")).to_have_value("[linear, x]")
    bench.measured()
    bench.connect("linear", "cat", "as one more")
    bench.expect(bench.label("tensors")).to_have_value("[linear, x, linear]")
    bench.measured()

    def delete(part):
        bench.counted()
        box = bench.rectangle(part)
        bench.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        bench.page.keyboard.press("Delete")

    delete(bench.arrow("x", "cat").locator(".line"))
    bench.expect(bench.label("tensors")).to_have_value("[linear, linear]")
    bench.measured()
    delete(bench.arrow("linear", "cat").locator(".line"))
    bench.shows(".wb-toast", "cat cannot do without linear")
    delete(bench.arrow("bias", "linear").locator(".line"))
    bench.expect(bench.arrow("bias", "linear")).to_have_count(0)
    bench.measured()
    delete(bench.root.locator(".box.output"))
    bench.expect(bench.root.locator(".box.output")).to_have_count(0)
    assert bench.execute(nodes) == "linear cat 0"


def test_a_slider_keeps_every_key_and_refuses_what_cannot_run(open_workbench):
    bench = open_workbench("lab.llama_block()")
    bench.measured()
    bench.label("S").focus()
    for _ in range(12):
        bench.page.keyboard.press("ArrowRight", delay=15)
    for _ in range(5):
        bench.page.keyboard.down("ArrowRight")
    bench.page.keyboard.up("ArrowRight")
    bench.expect(bench.label("pos")).to_have_attribute("max", str(128 - 33))
    bench.page.keyboard.press("Control+z")
    bench.expect(bench.label("Value of S")).to_have_value("28")
    bench.type("Value of pos", "500")
    bench.label("Value of pos").press("Enter")
    bench.shows(".wb-toast", "cannot run at S = 28, pos = 500")
    bench.expect(bench.label("Value of pos")).to_have_value("0")
    bench.label("pos").fill("100")
    for length, position in (("64", "64"), ("28", "100")):
        bench.label("S").fill(length)
        bench.expect(bench.label("Value of pos")).to_have_value(position)
        bench.expect(bench.root.get_by_text("does not fit now")).to_have_count(int(length == "64"))


def test_the_layout_view_keeps_the_click_that_ends_the_typing(jupyterlab):
    from playwright.sync_api import expect

    card = jupyterlab.run("lab.LayoutView((3, 2, 5))").locator(".etvk-picture")
    card.get_by_role("textbox", name="Shape").fill("4, 1, 1")
    card.get_by_role("button", name="channels").click(delay=700)
    expect(card).to_contain_text("0 bytes (0%)")


def test_traffic_is_shown_down_to_the_line(open_workbench):
    bench = open_workbench("lab.trace(torch.nn.Sequential(torch.nn.Tanh()), (torch.ones(1024),))")
    bench.shows(".wb-tile.traffic", "8 KiB")
    bench.root.locator(".wb-tile.traffic").click()
    bench.shows(".box.node", "8 KiB")
    bench.root.locator(".wb-plot.latency td:nth-child(2)").click()
    bench.shows(".wb-annotated", "4 KiB, 100% used")
    bench.press("As compiled")
    bench.shows(".wb-code", "#version")
    bench.press("Close")


def test_a_late_proposal_does_not_join_what_is_typed(open_workbench):
    bench = open_workbench()
    bench.label("Search ops").fill("linear")
    bench.press("aten.linear")
    weight = bench.label("weight shape")
    # In one step, so that Python's answer comes only after the focus has moved.
    bench.label("input shape").evaluate(
        """(box, next) => {
            box.value = "3, 7";
            box.dispatchEvent(new Event("input"));
            next.select();
            next.focus();
        }""",
        weight.element_handle(),
    )
    bench.expect(weight).to_have_value(re.compile(", 7$"))
    bench.page.keyboard.type("5, 7")
    bench.expect(weight).to_have_value("5, 7")
