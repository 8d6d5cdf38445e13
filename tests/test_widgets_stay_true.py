"""What a widget shows in real JupyterLab is true, whatever has happened round it."""

# ruff: noqa: F811

import pytest
from browser import jupyterlab, jupyterlab_session  # noqa: F401
from workbench_page import open_workbench  # noqa: F401

pytestmark = pytest.mark.slow

SESSION = "window.jupyterapp.shell.currentWidget.sessionContext"


def test_without_their_kernel_widgets_say_so_and_reopen_as_pictures(jupyterlab):
    from playwright.sync_api import expect

    page = jupyterlab.run("print('above'); display(lab.LayoutView((3, 2, 5))); lab.Workbench()")
    widgets, stills = page.locator(".etvk-card:visible"), page.locator(".etvk-still:visible")
    warnings = page.get_by_role("alert").filter(has_text="Run the cell again")
    page.get_by_label("Presets").select_option("One linear layer")
    page.locator(".etvk-picture").get_by_role("button", name="channels").click()
    expect(page.locator(".etvk-still").last).to_contain_text("Matches PyTorch")
    assert (widgets.count(), stills.count(), warnings.count()) == (2, 0, 0)
    jupyterlab.command("docmanager:save")

    page.evaluate(f"{SESSION}.restartKernel()")
    expect(warnings).to_have_count(2)
    expect(page.locator(".etvk-card[inert]")).to_have_count(2)

    page.reload()
    jupyterlab.wait_for_kernel()
    expect(page.get_by_text("model not found")).to_have_count(2)
    expect(stills).to_have_count(2)
    shown = page.locator(".jp-OutputArea").inner_text()
    assert "widget" not in shown and "above" in shown
    assert "40 bytes (25%)" in shown and "Matches PyTorch" in shown  # as they were last left
    jupyterlab.problems[:] = [text for text in jupyterlab.problems if "not found" not in text]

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
