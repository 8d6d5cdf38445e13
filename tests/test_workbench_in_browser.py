"""The Workbench in real JupyterLab, driven with the mouse and the keyboard."""

# ruff: noqa: F811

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
    assert in_buffers < bars.count() == int(bench.execute("print(len(w.run.dispatches))"))

    bench.label("S").press("ArrowRight")
    bench.expect(bench.label("Value of S")).to_have_value("17")
    bench.toggle("Pad S", "16")
    bench.measured()
    assert bench.execute("print(w.profile.sizes['S'], w.options['pad'])") == "17 {'S': 16}"

    bench.box("sdpa").click()
    bench.root.get_by_role("button", name="Shader").first.click()
    bench.shows(".wb-code", "void main")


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

    bench.connect("xq", "attention", "v")
    bench.shows(".wb-toast", "attention cannot take that")
    assert bench.execute("print(w.graph)") == built
    bench.connect("xk", "attention", "v")
    bench.expect(bench.root.locator('[data-value="xk"][data-target="attention"]')).to_have_count(1)
    bench.press("Undo")
    bench.expect(bench.root.locator('[data-value="v"][data-target="attention"]')).to_have_count(1)

    bench.measured()
    bench.root.get_by_label("Auto-run").uncheck()
    bench.toggle("Storage", "texture")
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

    bench.box("attention").click()
    bench.expect(bench.label("Name")).to_be_visible()
    bench.page.keyboard.press("Delete")
    bench.expect(bench.box("attention")).to_have_count(0)
    bench.page.keyboard.press("Control+z")
    bench.expect(bench.box("attention")).to_be_visible()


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
    width = bench.box("layer9.silu").bounding_box()["width"]
    bench.press("Zoom in")
    assert bench.box("layer9.silu").bounding_box()["width"] == pytest.approx(1.3 * width, rel=0.01)

    bench.page.evaluate("window.jupyterapp.commands.execute('notebook:clear-cell-output')")
    assert any(bench.execute("w.wait(); print(w._programs.held)") == "None" for _ in range(100))
