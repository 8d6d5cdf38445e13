"""Real JupyterLab in a headless browser.

    def test_a_widget(jupyterlab):
        page = jupyterlab.run("lab.Workbench()")
        page.get_by_role("button", name="Run").click()

Import `jupyterlab` and `jupyterlab_session` into the test's module. One server, page and kernel
serve all of a module's tests. A test fails if the page logs an error or asks for anything outside.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 90
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
RUN_CELL = """async (code) => {
    const panel = window.jupyterapp.shell.currentWidget;
    await panel.sessionContext.ready;
    panel.content.activeCellIndex = 0;
    const cell = panel.content.activeCell.model;
    cell.sharedModel.setSource(code);
    await window.jupyterapp.commands.execute("notebook:run-cell");
    return cell.outputs.toJSON().filter((output) => output.output_type === "error");
}"""
EVALUATE = """async (code) => {
    const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const future = kernel.requestExecute({ code });
    let printed = "";
    future.onIOPub = ({ content }) => { printed += content.name === "stdout" ? content.text : ""; };
    return [(await future.done).content, printed];
}"""


class JupyterLab:
    """A notebook of one cell, whose kernel has `lab` and `torch`. `folder` is its directory."""

    def __init__(self, page, address, token, folder):
        self.page, self.folder, self.problems = page, folder, []
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", lambda error: self.problems.append(f"uncaught: {error}"))
        page.on("console", self._on_console)
        page.route(lambda url: not url.startswith(address), self._refuse)
        page.goto(f"{address}lab/tree/test.ipynb?token={token}")
        self.wait_for_kernel()
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        self.execute("import torch, etvk_lab as lab")

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            "?.status === 'idle'"
        )

    def command(self, name):
        """Run one of JupyterLab's commands, such as "docmanager:save"."""
        self.page.evaluate(
            "async (name) => { await window.jupyterapp.commands.execute(name) }", name
        )

    def _on_console(self, message):
        if message.type == "error":
            self.problems.append(f"console: {message.text} ({message.location['url']})")

    def _refuse(self, route):
        self.problems.append(f"outside request: {route.request.url}")
        route.abort()

    def run(self, code):
        """Run the code in the cell, in place of what it held, and return the page."""
        errors = self.page.evaluate(RUN_CELL, code)
        assert not errors, "\n".join(errors[0]["traceback"])
        return self.page

    def execute(self, code):
        """Run the code in the kernel, leaving the cell alone, and return what it prints."""
        reply, printed = self.page.evaluate(EVALUATE, code)
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        return printed.strip()

    def set_theme(self, theme):
        """`theme` is "Light" or "Dark"."""
        name = f"JupyterLab {theme}"
        self.page.evaluate(
            "(theme) => window.jupyterapp.commands.execute('apputils:change-theme', { theme })",
            name,
        )
        self.page.wait_for_selector(f'body[data-jp-theme-name="{name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


@contextlib.contextmanager
def _server(home):
    """Yields the address, token and folder of a server on loopback, with settings of its own."""
    folder, token = home / "work", secrets.token_hex(16)
    folder.mkdir()
    cell = {"cell_type": "code", "id": "only", "metadata": {}, "source": "", "outputs": []}
    notebook = {
        "cells": [{**cell, "execution_count": None}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    (folder / "test.ipynb").write_text(json.dumps(notebook))
    for plugin, settings in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    private = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "JUPYTER_TOKEN": token}
    environment |= {name: str(home / place) for name, place in private.items()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LanguageServerManager.autodetect=False",
    ]
    log = home / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        # The server writes its address to a file just after it says that it is running.
        while not (infos := [f for f in home.glob("runtime/jpserver-*.json") if f.stat().st_size]):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        info = json.loads(infos[0].read_text())
        yield f"http://127.0.0.1:{info['port']}/", token, folder
    finally:
        server.terminate()
        server.wait(PATIENCE_SECONDS)


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"Browser tests need {what}. Put chromium on PATH, or run `playwright install chromium`."
    )


@contextlib.contextmanager
def open_jupyterlab(home, width=1280, height=900, scale=1):
    """`home` is an empty directory."""
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        _missing("Playwright and Chromium")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        choices = ("chromium", "chromium-browser", playwright.chromium.executable_path)
        path = next(filter(None, map(shutil.which, choices)), None) or _missing("Chromium")
        with (
            _server(home) as server,
            playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as chromium,
        ):
            viewport = {"width": width, "height": height}
            page = chromium.new_page(viewport=viewport, device_scale_factor=scale)
            yield JupyterLab(page, *server)


@pytest.fixture(scope="module")
def jupyterlab_session(tmp_path_factory):
    with open_jupyterlab(tmp_path_factory.mktemp("jupyterlab")) as session:
        yield session


@pytest.fixture
def jupyterlab(jupyterlab_session):
    yield jupyterlab_session
    problems = jupyterlab_session.problems[:]
    jupyterlab_session.problems.clear()
    assert not problems, "\n".join(problems)
