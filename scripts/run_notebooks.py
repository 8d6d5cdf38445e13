"""Executes notebooks in place, and leaves them fit to commit.

python scripts/run_notebooks.py [notebooks/02-buffers-and-textures.ipynb ...]
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
SOLUTION = re.compile(r"<summary>Solution</summary>\s*```python\n(.*?)```", re.DOTALL)


def execute(notebook):
    """Run it in an empty folder, as a copy from an installed package would be."""
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook,
            timeout=600,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
        )
        client.execute(cwd=folder, env={**os.environ, "PYTHONPATH": str(ROOT)})


def tidy(notebook):
    """Without a kernel a widget is an error message, so only its still picture stays."""
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
    }
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        kept = []
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)
            if output.get("name") == "stderr":
                print(f"Left out a warning:\n{output.text}", file=sys.stderr)
            elif output.get("data") != {}:  # as a widget is now, or a progress bar that has ended
                kept.append(output)
        cell.outputs = kept


def main():
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        start, notebook = time.perf_counter(), nbformat.read(path, 4)
        execute(notebook)
        tidy(notebook)
        nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
