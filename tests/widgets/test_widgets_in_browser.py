"""What a widget shows in real JupyterLab is true, whatever has happened round it."""

# ruff: noqa: F811

import pytest
from browser import ROOT, jupyterlab, jupyterlab_session  # noqa: F401
from workbench_page import open_workbench  # noqa: F401

from etvk_lab.base.text import show_bytes, show_microseconds

pytestmark = pytest.mark.slow

LLAMA = ROOT / "tests" / "data" / "executorch-1.4.1" / "llama.pte"
ALL_FIT = "(all) => all.every((each) => each.scrollWidth <= each.parentElement.clientWidth)"
SESSION = "window.jupyterapp.shell.currentWidget.sessionContext"


def test_a_new_shader_is_what_gets_measured(open_workbench):
    bench = open_workbench()
    bench.execute(
        "@lab.custom_op(elementwise='out = 2.0 * x;')\n"
        "def twice(x): return 2 * x\n"
        "g = lab.Graph(); g.output(g.op(twice, g.input('x', (3, 5)))); w.graph = g"
    )
    bench.measured()
    bench.press("Pin run")
    bench.root.get_by_label("Auto-run").uncheck()
    bench.execute("%%glsl twice\nout = 2.0 * x + 100.0;")
    bench.shows(".wb-status", "Not measured yet")
    bench.press("Run")
    bench.shows(".wb-tiles", "Differs")
    bench.expect(bench.row("twice shader")).to_have_text(["version 1", "version 2"])

    bench.root.get_by_label("Auto-run").check()
    bench.execute(
        "@lab.custom_op(elementwise='out = 2.0 * x + 100.0;')\ndef twice(x): return 2 * x + 100"
    )
    bench.measured()
    bench.execute("twice.remove()")


def test_a_pin_keeps_its_shader_and_its_name(open_workbench, jupyterlab):
    bench = open_workbench()
    bench.execute("g = lab.Graph(); g.output(g.op('neg', g.input('x', (3, 5)))); w.graph = g")
    bench.measured()
    bench.press("Pin run")
    bench.press("Results", "tab")
    bench.label("Latency").get_by_text("pointwise").click()
    bench.press("Edit a copy")
    bench.expect(bench.page.locator(".jp-FileEditor")).to_contain_text("void main")
    jupyterlab.command("application:close")
    bench.shows(".wb-toast", "now compiles edited_shaders/")

    file = jupyterlab.folder / "edited_shaders" / "pointwise.glsl"
    original = file.read_text()
    for text, verdict in (
        (original.replace(", results)", ", -results)"), "Differs"),
        (original, "Matches"),
    ):
        file.write_text(text)
        bench.execute("pass")
        bench.shows(".wb-tiles", verdict)
        bench.press("Pin run")
    bench.expect(bench.row("Shaders")).to_have_text(["library", "edit 1", "edit 2"])
    bench.press("Rename Pin 2")
    bench.type("Pin's name", "negated")
    bench.page.keyboard.press("Enter")
    bench.press("negated")
    bench.shows(".wb-tiles", "Differs")
    bench.label("Unpin Pin 1").dblclick(delay=200)
    bench.toggle("Shaders", "library")
    bench.measured()
    assert bench.execute("print(*w.compare()['pin'], w.options['shaders'])") == "negated Pin 3 None"
    assert file.read_text() == original


def test_the_same_settings_give_the_same_memory_and_bars_explain_their_sums(open_workbench):
    bench = open_workbench("lab.llama_block(), storage='buffer'")
    bench.measured()
    bench.press("Pin run")
    for length in ("1", "16"):
        bench.label("S").fill(length)
        bench.expect(bench.label("pos")).to_have_attribute("max", str(128 - int(length)))
        bench.measured()
    first, now = bench.row("peak memory").all_inner_texts()
    assert first == now

    bench.press("Results", "tab")
    total = float(bench.execute("print(w.profile.table['us'].sum())"))
    bench.shows(".wb-plot.latency", f"timed alone: {show_microseconds(total)} in all")
    size = int(bench.execute("print(w.run.tensors['allocated_bytes'].sum())"))
    bench.shows(".wb-plot.memory", f"before reuse: {show_bytes(size)} in all")


def test_grouped_bars_have_names_and_lead_to_the_slowest_node(open_workbench):
    bench = open_workbench(f"lab.load({str(LLAMA)!r}), storage='exported', fuse=False")
    bench.measured()
    labels = bench.label("Latency").locator("td:first-child").all_text_contents()
    assert not any("* fused" in label for label in labels)
    assert any("×" in label for label in labels) and all(label[0].isalpha() for label in labels)
    # Only the start of a name may be cut, and what is left tells it from the others.
    ends = bench.label("Latency").locator("td:first-child span span:last-child")
    assert len(set(ends.all_text_contents())) == len(set(labels))
    assert ends.evaluate_all(ALL_FIT) and bench.root.locator(".wb-tile > *").evaluate_all(ALL_FIT)
    slowest = bench.execute("print(w.profile.table.groupby('node')['us'].sum().idxmax())")
    bench.root.locator(".wb-plot.latency .wb-heading button").click()
    bench.expect(bench.label("Name")).to_have_value(slowest)


def test_pins_keep_their_own_graph_and_times(open_workbench):
    bench = open_workbench()
    bench.label("Presets").select_option("One linear layer")
    bench.measured()
    figure = bench.box("linear").locator(".figure-text")
    pinned = figure.text_content()
    bench.press("Pin run")
    bench.toggle("Align scores", "4")
    bench.expect(bench.row("graph")).to_have_count(2)
    assert bench.row("Align scores").count() == 0

    bench.execute(
        "g = lab.Graph(); x = g.input('x', (3, 5))\n"
        "g.output(g.op('aten.special_bessel_j0', x, name='linear')); w.graph = g"
    )
    bench.expect(figure).to_have_text("CPU")
    bench.press("Compare", "tab")
    bench.expect(bench.row("graph")).to_have_text(["One linear layer", "Graph 3"])
    bench.expect(bench.row("CPU nodes")).to_have_text(["0 of 1", "1 of 1"])
    bench.expect(bench.row("against Pin 1").last).to_contain_text("not comparable")

    bench.root.get_by_label("Auto-run").uncheck()
    bench.press("Pin 1")
    bench.expect(figure).to_have_text(pinned)
    bench.press("Undo")
    bench.expect(bench.box("weight")).to_have_count(0)
    assert figure.count() == 0


def test_a_sweep_draws_each_pin_and_all_fits_a_narrow_page(open_workbench, jupyterlab):
    # An op with no scratch, so that the memory is its input and output whatever kernel runs.
    jupyterlab.execute(
        "g = lab.Graph(); g.output(g.op('neg', g.input('x', (1, lab.Dim('S', max=64), 256))))"
    )
    bench = open_workbench("g")
    bench.measured()
    for multiple in ("4", "8", "16"):
        bench.press("Pin run")
        bench.toggle("Pad S", multiple)
        bench.measured()
    jupyterlab.command("application:toggle-left-area")
    last = bench.rectangle(bench.row("peak memory").nth(3))
    side = bench.rectangle(bench.root.locator(".wb-side"))
    assert last["x"] + last["width"] <= side["x"] + side["width"]
    toolbar, tools, frame = (
        bench.rectangle(bench.root.locator(part))
        for part in (".wb-toolbar", ".wb-tools", ".wb-frame")
    )
    assert toolbar["height"] < 45
    assert tools["y"] + tools["height"] <= frame["y"]
    jupyterlab.command("application:toggle-left-area")

    bench.press("Curve", "tab")
    bench.type("Sweep up to", "5")
    bench.press("Sweep")
    bench.expect(bench.root.locator(".wb-charts circle")).to_have_count(3 * 4 * 5)
    bench.shows(".wb-charts", "Pin 2: Pad S: 4")
    bench.shows(".wb-charts", "Pin 1, S = 5: 10 KiB")
    bench.shows(".wb-charts", "Pin 2, S = 5: 16 KiB")
    bench.toggle("Storage", "texture")
    bench.expect(bench.root.get_by_text("changed since this sweep")).to_be_visible()


def test_the_views_in_jupyterlab(jupyterlab):
    from playwright.sync_api import expect

    page = jupyterlab.run("view = lab.LayoutView((3, 2, 5)); view")
    card, tip = page.locator(".etvk-picture"), page.locator(".etvk-picture-tip")
    expect(card).to_contain_text("72 bytes (38%)")
    card.get_by_role("button", name="channels").click()
    expect(card).to_contain_text("40 bytes (25%)")
    card.locator('[data-tip^="Element [2, 1, 3]"]').first.hover()
    expect(tip).to_have_text("Element [2, 1, 3] lies in texel (3, 1, 0), component 2.")
    expect(card.locator(".linked")).to_have_count(2)
    expect(card.locator(".grouped")).to_have_count(7)

    shape = card.get_by_role("textbox", name="Shape")
    shape.fill("<img/onerror=alert(1)>")
    shape.press("Enter")
    expect(card.get_by_role("alert")).to_contain_text("<img/onerror=alert")
    assert card.locator("img").count() == 0
    shape.fill("4 x 1 x 1")
    shape.press("Enter")
    expect(card).to_contain_text("0 bytes (0%)")
    expect(card.get_by_role("alert")).to_be_hidden()
    assert jupyterlab.execute("print(view.shape, view.packing)") == "(4, 1, 1) channels"

    jupyterlab.run("lab.AttentionView()")
    card.get_by_role("button", name="decode").first.click()
    expect(card).to_contain_text("[1, 4, 1, 6] in [1, 4, 4, 8]")
    card.get_by_role("group", name="Align").get_by_role("button", name="1").click()
    expect(card).to_contain_text("[1, 4, 1, 6] in [1, 4, 1, 6]")


def test_without_their_kernel_widgets_say_so_and_reopen_as_pictures(jupyterlab):
    from playwright.sync_api import expect

    page = jupyterlab.run(
        "@lab.custom_op(elementwise='out = -x;')\ndef negated(x): return -x\n"
        "negated.tune(); print('above'); display(lab.LayoutView((3, 2, 5))); lab.Workbench()"
    )
    widgets, stills = page.locator(".etvk-card:visible"), page.locator(".etvk-still:visible")
    warnings = page.get_by_role("alert").filter(has_text="Run the cell again")
    page.get_by_label("Presets").select_option("One linear layer")
    page.locator(".etvk-picture").get_by_role("button", name="channels").click()
    expect(page.locator(".etvk-still").last).to_contain_text("Matches PyTorch")
    assert (widgets.count(), stills.count(), warnings.count()) == (2, 0, 0)
    jupyterlab.command("docmanager:save")

    page.reload()  # the kernel lives on, and the pictures must still follow the widgets
    jupyterlab.wait_for_kernel()
    page.locator(".wb").get_by_label("Storage").get_by_role("button", name="texture").click()
    expect(page.locator(".etvk-still").last).to_contain_text("storage=texture")
    jupyterlab.command("docmanager:save")

    page.evaluate(f"{SESSION}.restartKernel()")
    expect(warnings).to_have_count(2)
    expect(page.locator(".etvk-card[inert]")).to_have_count(2)

    page.reload()
    jupyterlab.wait_for_kernel()
    expect(page.get_by_text("model not found")).to_have_count(2)
    expect(stills).to_have_count(2)
    shown = page.locator(".jp-OutputArea").inner_text()
    assert "widget" not in shown and "variant" not in shown and "above" in shown
    assert "storage=texture" in shown
    assert "40 bytes (25%)" in shown and "Matches PyTorch" in shown  # as they were last left

    # A driver that crashes takes the kernel with it, and the host marks no widget for that.
    jupyterlab.run("import etvk_lab as lab; lab.LayoutView((2, 3))")
    expect(widgets).to_have_count(1)
    page.evaluate(
        f"void {SESSION}.session.kernel.requestExecute({{code: 'import os; os._exit(1)'}})"
    )
    page.get_by_role("button", name="Ok").click()
    expect(warnings).to_have_count(1)
    jupyterlab.wait_for_kernel()
    jupyterlab.execute("import torch, etvk_lab as lab")

    # JupyterLab's own parts, such as its debugger, may have asked something of a kernel that ended.
    expected = ("not found", "Canceled future for")
    jupyterlab.problems[:] = [t for t in jupyterlab.problems if not any(e in t for e in expected)]


def test_progress_does_not_undo_a_click_on_auto_run(open_workbench):
    bench = open_workbench()
    box = bench.root.get_by_label("Auto-run")
    box.evaluate("(box) => { box.checked = false }")  # as after a click that Python has yet to hear
    bench.label("Presets").select_option("One linear layer")
    bench.measured()
    assert not box.is_checked()
