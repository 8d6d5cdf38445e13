"""Every notebook runs, its solution passes its check, and it reads without a kernel."""

import ast
import json
import re
import shutil
from collections import Counter

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell

from etvk_lab.cli import main
from etvk_lab.lessons.notebooks import student_copy
from scripts.run_notebooks import NOTEBOOKS, ROOT, SOLUTION, WIDGET, execute

BOLD = r"(?s)\*\*(.+?)\*\*"
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def prose(path):
    cells = nbformat.read(path, 4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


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
    ending = next(cell for cell in notebook.cells if "lessons.passed(" in cell.source)
    listing = new_code_cell("import os; print(os.listdir())")
    notebook.cells = [
        sooner,
        *notebook.cells,
        *solved,
        again := new_code_cell(ending.source),
        listing,
    ]
    execute(notebook)
    assert not any("Right" in printed(cell) for cell in checks)
    assert all("Right" in printed(cell) for cell in solved)
    assert ": 0 of " in printed(ending) and f": {len(solved)} of " in printed(again)
    assert printed(listing) == "[]\n", "it leaves files behind"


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


@each_notebook
def test_it_opens_and_ends_as_a_lesson(path):
    cells, number = nbformat.read(path, 4).cells, int(path.name[:2])
    assert NOTEBOOKS[number - 1] == path
    (needs,) = re.findall(
        r"\*Teaches:\* .+\n- \*Needs:\* (.+)\n- \*Takes:\* about", cells[0].source
    )
    assert all(int(earlier) < number for earlier in re.findall(r"\[(\d\d)\]", needs))
    assert [cell for cell in cells if cell.cell_type == "code"][
        -1
    ].source == f"lessons.passed({number})"
    links = re.findall(r"\]\(([^)#]+)", prose(path))
    assert all((path.parent / link).exists() for link in links)
    assert all(
        "Next: [" in cells[-1].source and n.name in cells[-1].source for n in NOTEBOOKS[number:][:1]
    )


def test_the_students_copy_has_all_the_work_and_no_answers(tmp_path):
    assert main(["notebooks", str(tmp_path), "--student"]) == 0
    for path in NOTEBOOKS:
        full, copy = nbformat.read(path, 4), nbformat.read(tmp_path / path.name, 4)
        nbformat.validate(copy)
        given, kept = ([c for c in n.cells if c.cell_type == "code"] for n in (full, copy))
        assert [cell.source for cell in kept] == [cell.source for cell in given]
        assert not any(cell.outputs or cell.execution_count for cell in kept)
        before, after = prose(path), prose(tmp_path / path.name)
        assert "Solution" in before and "Solution" not in after and "```" not in after
        assert after.count("<summary>Hint") == before.count("<summary>Hint")
        answers = [c for c in copy.cells if "answer" in c.metadata.get("tags", ())]
        assert all(cell.source.startswith("<details>") for cell in answers)
        assert answers or "Predict" not in before


def test_every_link_in_the_students_copy_leads_to_another_notebook():
    text = "".join(map(student_copy, NOTEBOOKS))
    links = set(re.findall(r"\]\(([^)]+\.(?:md|ipynb))", text))
    assert links == {path.name for path in NOTEBOOKS}
    assert "`docs/glossary.md`" in text


def test_the_glossary_has_each_bold_term_once():
    def stem(term):
        return re.sub(r"[`.]|(?<!s)s$", "", " ".join(term.lower().split()))

    glossary = (ROOT / "docs" / "glossary.md").read_text(encoding="utf-8")
    entries = re.findall(r"(?m)^\| (?!Term \|)(.+?) \|", glossary)
    terms = [stem(term) for entry in entries for term in entry.split(", ")]
    terms += map(stem, re.findall(BOLD, glossary))
    assert not [term for term, count in Counter(terms).items() if count > 1]
    bold = {term for path in NOTEBOOKS for term in re.findall(BOLD, prose(path))}
    sentences = {term for term in bold if term.endswith((".", "?"))} | {"Predict"}
    assert not {term for term in bold - sentences if stem(term) not in terms}


@pytest.mark.parametrize(
    "term",
    [
        *("thread", "shader", "kernel", "dispatch", "workgroup", "barrier", "cluster", "GLSL"),
        *("SPIR-V", "staging", "delegate", ".pte", "Cadence", "texel", "component", "phase"),
        *("specialization", "epilogue"),
    ],
)
def test_a_term_is_in_bold_where_it_is_first_used(term):
    cells = (cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells)
    openings = r"(?m)^- \*(Teaches|Needs):.*"  # these name what is to come
    texts = (re.sub(openings, "", cell.source) for cell in cells if cell.cell_type == "markdown")
    word = rf"(?i)`?{re.escape(term)}(e?s)?\b`?"
    first = next(text for text in texts if re.search(word, text))
    assert any(re.fullmatch(word, bold) for bold in re.findall(BOLD, first))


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
