"""Takes docs/images/workbench.png in real JupyterLab. Run it on a quiet machine."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser import open_jupyterlab  # noqa: E402

with (
    tempfile.TemporaryDirectory() as home,
    open_jupyterlab(Path(home), width=1366, height=1000, scale=1.5) as jupyterlab,
):
    page = jupyterlab.run(
        "bench = lab.Workbench(lab.llama_block())\n"
        "bench.wait()\n"
        "bench.set(storage='texture')\n"
        "bench.wait()\n"
        "bench"
    )
    widget = page.locator('.wb[data-state="current"]')
    widget.screenshot(path=ROOT / "docs" / "images" / "workbench.png", animations="disabled")
