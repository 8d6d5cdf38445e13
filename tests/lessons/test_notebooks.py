"""Every notebook runs, its solution passes its check, and it reads without a kernel."""

import ast
import json
import re
import shutil

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell

from scripts.run_notebooks import NOTEBOOKS, ROOT, SOLUTION, WIDGET, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.mark.slow
@each_notebook
def test_it_runs_unsolved_and_solved(path):
    notebook = nbformat.read(path, 4)
    checks = [cell for cell in notebook.cells if "check" in cell.metadata.get("tags", ())]
    solutions = SOLUTION.findall("\n".join(cell.source for cell in notebook.cells))
    solved = [new_code_cell(f"{s}\n{c.source}") for c in checks for s in solutions]
    assert len(solved) == len(checks)
    sooner = new_code_cell("import gc; gc.set_threshold(50_000); del gc")  # as in conftest.py
    notebook.cells = [sooner, *notebook.cells, *solved]
    execute(notebook)
    assert not any("Right" in printed(cell) for cell in checks)
    assert all("Right" in printed(cell) for cell in solved)


@each_notebook
def test_the_committed_copy_is_clean_and_has_pictures(path):
    text = path.read_text(encoding="utf-8")
    assert len(text) < 600_000 and WIDGET not in text
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert "image/" in json.dumps(outputs)
    assert not re.findall(r"[\s\"'(]/(?:home|tmp|Users|root|work)/|site-packages", text)


@pytest.mark.parametrize(
    "term",
    [
        *("thread", "shader", "kernel", "dispatch", "workgroup", "barrier", "cluster", "GLSL"),
        *("SPIR-V", "staging", "delegate", ".pte", "Cadence", "texel", "component", "phase"),
        *("specialization", "epilogue"),
    ],
)
def test_a_term_is_in_bold_where_it_is_first_used_and_in_the_glossary(term):
    cells = (cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells)
    prose = (cell.source for cell in cells if cell.cell_type == "markdown")
    word = rf"(?i)`?{re.escape(term)}(e?s)?\b`?"
    first = next(text for text in prose if re.search(word, text))
    assert any(re.fullmatch(word, bold) for bold in re.findall(r"\*\*(.+?)\*\*", first, re.S))
    assert re.search(word, (ROOT / "docs" / "glossary.md").read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, beside", [("llama_kv", None), ("rope_meta", ".npz"), ("mlp_external", ".ptd")]
)
def test_the_pte_notebook_runs_on_a_readers_own_file(name, beside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for suffix in filter(None, (".pte", beside)):
        shutil.copy(ROOT / "data" / "pte" / f"{name}{suffix}", f"mine{suffix}")
    cells = nbformat.read(ROOT / "notebooks" / "11-your-own-pte.ipynb", 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    code = re.sub(r"(?m)^path = .*", 'path = "mine.pte"', code)
    if beside == ".ptd":
        code = code.replace("data = None", 'data = "mine.ptd"')
    names = {}
    with pd.option_context("display.max_colwidth", None):
        exec(code, names)
    assert names["model"] is names["g"] and names.get("difference", 0) < 1e-4
    assert ("difference" in names) == (beside == ".npz")


def test_the_recorded_sweeps_use_the_notebooks_builders():
    script = (ROOT / "scripts" / "record_sweeps.py").read_text(encoding="utf-8")
    builders = {f.name: f for f in ast.parse(script).body if isinstance(f, ast.FunctionDef)}
    del builders["main"]
    copies = [
        statement
        for path in NOTEBOOKS
        for cell in nbformat.read(path, 4).cells
        if cell.cell_type == "code" and cell.source.startswith("def ")
        for statement in ast.parse(cell.source).body
        if getattr(statement, "name", None) in builders and "h100-" in path.read_text("utf-8")
    ]
    assert {copy.name for copy in copies} == builders.keys()
    for copy in copies:
        assert ast.dump(copy) == ast.dump(builders[copy.name])


@pytest.mark.parametrize("name", ["packing", "decode", "align", "llama"])
def test_the_recorded_sweeps_are_whole_and_labelled(name):
    table = pd.read_csv(ROOT / "data" / f"h100-{name}.csv")
    assert table["device"].str.contains("H100").all()
    assert table["error"].isna().all() and (table["cpu_nodes"] == 0).all()
