"""The shader puzzles: their solutions, their usual mistakes, and their pictures of the threads."""

import base64
import re
import xml.etree.ElementTree as ElementTree

import nbformat
import pytest

import etvk_lab as lab
from etvk_lab.lessons import try_puzzle
from etvk_lab.lessons.puzzles import PUZZLES
from scripts.run_notebooks import ROOT

ALONE = "if (THREAD == 0) for (int i = 0; i < x_numel; i++)"
# For each puzzle: text of its solution, what a reader might write instead, and part of the hint.
MISTAKES = {
    "threads": [
        ("THREAD", "0", r"out\[0\] is written by both thread 0 and thread 1"),
        ("x_load(i)", "x_load(0)", r"out\[1\] is .*, where x\[1\] = "),
        ("int i = THREAD;", ALONE, "values are right, but thread 0 makes 8 stores"),
        ("int i", "i", r"does not compile.\nline 2 .*line 3 of the cell.*'i' : undeclared"),
        ("THREAD;", "THREAD", "^Not yet: the shader does not compile.\n.*end in a semicolon"),
        ("out_store", "out_stor", "Did you mean 'out_store'"),
    ],
    "guard": [
        (">=", ">", r"thread 5 uses out\[5\], which is out of range"),
        (">=", "<", "out of range"),
        ("x_numel", "4", r"no thread writes out\[4\]"),
    ],
    "workgroups": [
        ("GROUP.x * THREADS", "GROUP.x", "thread 1 of workgroup 0 and thread 0 of workgroup 1"),
        ("* THREADS", "* 3", "written by both"),
        ("if (i >= x_numel)", "if (THREAD >= x_numel)", "out of range"),
    ],
    "grid": [
        ("GLOBAL.y, column = GLOBAL.x", "GLOBAL.x, column = GLOBAL.y", r"writes out\[0, 4\]"),
        ("||", "&&", "out of range"),
        ("bias_load(column)", "bias_load(row)", r"out\[0, 1\] is .*bias\[1\] = "),
    ],
    "loop": [
        ("i += THREADS", "i++", "written by both"),
        ("i += THREADS", "i + THREADS", "goes on far too long"),
        ("<", "<=", "out of range"),
        (
            "THREAD; i < x_numel; i += THREADS",
            "4 * THREAD; i < min(4 * THREAD + 4, x_numel); i++",
            "neighbouring threads",
        ),
    ],
    "vec4": [
        ("4 * THREAD", "THREAD", "multiple of 4"),
        ("y_load4", "y_load", "should be"),
        ("out_store4", "out_store", "store4 a vec4"),
    ],
    "texels": [
        ("(x_columns + 3)", "x_columns", r"no thread writes out\[0, 4\]"),
        ("4 * (THREAD % texels)", "THREAD % texels", "multiple of 4"),
        ("if (row >= x_rows) return;", "", r"thread 6 uses out\[3, 0\]"),
    ],
    "reduction": [
        ("sum += ", "sum = ", r"where x\[0\] = \["),
        ("i < x_columns", "i < x_rows", "should be"),
        ("for (int i = 0; i < x_columns; i++)", "int i = 0; while (i < 6)", "far too long"),
    ],
    "padding": [
        ("if (i + c < x_columns) ", "", r"out\[0\] is 0"),
        ("-INFINITY", "0.0", r"out\[0\] is 0"),
        ("i + c <", "i + c <=", r"out\[0\] is 0"),
        ("texel[c]", "x_load(row, i + c)", "8 loads, where 2 would do"),
    ],
    "shared": [
        ("barrier();", "", "a race"),
        ("(THREAD + 1) % 8", "THREAD + 1", r"slots\[8\], which is out of range"),
        ("slots[(THREAD + 1) % 8]", "x_load((THREAD + 1) % 8)", "2 loads, where 1"),
        ("slots[THREAD] =", "slots[THREAD] +=", "never given a value"),
    ],
    "tree": [
        ("step];\n          barrier();", "step];", "a race"),
        ("(THREAD < step) slots", "(THREAD >= step) return; slots", "must reach each barrier"),
        ("step > 0", "step >= 0", "far too long"),
        ("step > 0", "step > 1", "should be"),
        ("if (THREAD == 0) ", "", "written by both"),
    ],
    "clusters": [
        ("cluster_sum(sum)", "sum", "should be"),
        ("float sum", "if (row >= x_rows) return; float sum", "must reach each barrier"),
        ("/ float(x_columns)", "/ float(CLUSTER_SIZE)", "should be"),
        ("row < x_rows ? x_columns : 0", "x_columns", "out of range"),
    ],
}


def starters():
    cells = nbformat.read(ROOT / "notebooks" / "03-your-first-shader.ipynb", 4).cells
    found = (re.fullmatch(r"%%puzzle (\w+)\n(.*)", cell.source, re.DOTALL) for cell in cells)
    return dict(match.groups() for match in found if match)


def test_the_notebook_has_every_puzzle_in_order():
    assert list(starters()) == list(PUZZLES) == list(MISTAKES)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUZZLES)
def test_only_the_solution_is_right(name):
    solution = PUZZLES[name].solution
    assert repr(try_puzzle(name, solution)).startswith("Right")
    unsolved = try_puzzle(name, starters()[name])
    assert not unsolved and unsolved._repr_html_().count("<img") == 2
    for right, wrong, hint in MISTAKES[name]:
        assert solution.count(right) == 1, right
        attempt = try_puzzle(name, solution.replace(right, wrong))
        assert not attempt and re.search(hint, repr(attempt)), (wrong, attempt)
        assert "Hint" in attempt._repr_html_()


@pytest.mark.parametrize(
    "name, glsl",
    [
        (
            "grid",
            "int i = GLOBAL.y * 8 + GLOBAL.x;\n"
            "if (i < 15) out_store(i, x_load(i) + bias_load(i % 5));",
        ),
        (
            "threads",
            "float f(int i) { return x_load(i) + 10; }\n"
            "void main() { out_store(THREAD, f(THREAD)); }",
        ),
        (
            "tree",
            """shared float s[16]; s[THREAD] = x_load(THREAD);  // out_store(1, 0.0);
            int gap = 1;
            do {
              barrier();
              if (THREAD % (2 * gap) == 0) s[THREAD] = s[THREAD] + s[THREAD + gap];
            } while ((gap *= 2) < 16);
            if (THREAD == 0) out_store(0, s[0]);""",
        ),
    ],
)
def test_another_right_answer_is_right(name, glsl):
    assert try_puzzle(name, glsl)


def test_the_picture_shows_the_readers_own_threads():
    attempt = try_puzzle("guard", "if (THREAD > 2) out_store(7 - THREAD, x_load(7 - THREAD) + 10);")
    (picture,) = re.findall(r'base64,([^"]+)', attempt._repr_html_())
    texts = [e.text for e in ElementTree.fromstring(base64.b64decode(picture)).iter() if e.text]
    assert attempt and texts[-6:] == ["out: who wrote each element", "7", "6", "5", "4", "3"]


def test_a_readers_text_stays_text_and_a_wrong_name_is_named():
    assert "<script>" not in try_puzzle("threads", "z; // <script>")._repr_html_()
    with pytest.raises(lab.LabError, match="Did you mean 'guard'"):
        try_puzzle("gaurd", "")
