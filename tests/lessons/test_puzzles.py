"""The shader puzzles: their solutions, their usual mistakes, and their pictures of the threads."""

import base64
import re
import xml.etree.ElementTree as ElementTree

import nbformat
import pandas as pd
import pytest

import etvk_lab as lab
from etvk_lab.display.style import RED
from etvk_lab.lessons import try_puzzle
from etvk_lab.lessons.notebooks import puzzle_solutions
from etvk_lab.lessons.puzzles import FAST_PUZZLES, PUZZLES
from scripts.run_notebooks import NOTEBOOKS

SOLUTIONS = puzzle_solutions()
ALONE = "if (THREAD == 0) for (int i = 0; i < x_numel; i++)"
# For each puzzle: text of its solution, what a reader might write instead, and part of the hint.
MISTAKES = {
    "threads": [
        ("THREAD", "0", r"out\[0\] is written by both thread 0 and thread 1, on line 2. Give it"),
        ("x_load(i)", "x_load(0)", r"out\[1\] is .*, where x\[1\] = "),
        ("int i = THREAD;", ALONE, "values are right, but thread 0 makes 8 stores"),
        ("int i", "i", r"does not compile.\nline 1: 'i' : undeclared"),
        ("out_store(i, x_load(i) + 10.0)", "out[i] = x_load(i) + 10.0", "write out_store"),
        ("x_load(i)", "x[i]", r"write x_load\(i\)"),
        ("x_load(i) + 10.0", "int(x_load(i)) + 10", "with fractions as inputs"),
        ("THREAD;", "THREAD", "^Not yet: the shader does not compile.\n.*end in a semicolon"),
        ("out_store", "out_stor", "Did you mean 'out_store'"),
    ],
    "guard": [
        (">=", ">", r"thread 5 uses out\[5\], which is out of range"),
        (">=", "<", "out of range"),
        ("if (i >= x_numel) return;", "float v = x_load(i); if (i > 4) return;", r"uses x\[5\]"),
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
        ("sum += ", "sum = ", r"where x\[0\] = \[(-\d+, ){5}-\d+\]"),
        ("i < x_columns", "i < x_rows", "should be"),
        ("i < x_columns", "i <= x_columns", r"thread 0 uses x\[0, 6\], which is out of range"),
        ("int i = 0", "int i = -1", "out of range"),
        ("x_load(row, i)", "round(x_load(row, i))", "with fractions"),
        ("for (int i = 0; i < x_columns; i++)", "int i = 0; while (i < 6)", "far too long"),
    ],
    "padding": [
        ("if (i + c < x_columns) ", "", r"out\[0\] is 0"),
        ("-INFINITY", "0.0", r"out\[0\] is 0"),
        ("-INFINITY", "-1e9", "far below zero"),
        ("i + c < x_columns", "texel[c] != 0.0", "with zeros and ties.*should be 0"),
        ("i < x_columns; i += 4", "i < 12; i += 4", "out of range"),
        *(("i + c < x_columns", f"i + c < 6 && i + c != {n}", "should be") for n in range(6)),
        ("i + c <", "i + c <=", r"out\[0\] is 0"),
        ("texel[c]", "x_load(row, i + c)", "8 loads, where 2 would do"),
    ],
    "shared": [
        ("barrier();", "", "a race"),
        ("(THREAD + 1) % 8", "THREAD + 1", r"slots\[8\], which is out of range"),
        ("slots[(THREAD + 1) % 8]", "x_load((THREAD + 1) % 8)", "2 loads, where 1"),
        ("slots[THREAD] + slots", "x_load(THREAD) + slots", "2 loads, where 1"),
        ("x_load(THREAD)", "x_load4(THREAD / 4 * 4)[THREAD % 4]", "loaded more than once"),
        ("slots[THREAD] =", "slots[THREAD] +=", "never given a value"),
    ],
    "tree": [
        ("step];\n  barrier();", "step];", "a race"),
        ("(THREAD < step) slots", "(THREAD >= step) return; slots", "must reach each barrier"),
        ("step > 0", "step >= 0", "far too long"),
        ("step > 0", "step > 1", "should be"),
        ("if (THREAD == 0) ", "", "written by both"),
        (
            "8; step > 0; step /= 2) {\n  if (THREAD < step) slots[THREAD] += slots[THREAD + step]",
            "15; step > 0; step--) {\n  if (THREAD == step - 1) slots[THREAD] += slots[step]",
            "takes 15 steps, one after another, where 4 would do",
        ),
    ],
    "clusters": [
        ("cluster_sum(sum)", "sum", r"should be .*, where x\[0\] = \[(-\d+, ){9}-\d+\]"),
        ("float sum", "if (row >= x_rows) return; float sum", "must reach each barrier"),
        ("/ float(x_columns)", "/ float(CLUSTER_SIZE)", "should be"),
        ("row < x_rows ? x_columns : 0", "x_columns", "out of range"),
    ],
    "coalesce": [
        ("GLOBAL.y, column = GLOBAL.x", "GLOBAL.x, column = GLOBAL.y", "moves 262,144 bytes"),
        ("value + 10.0", "0.5 * (value + x_load(row, column)) + 10.0", "budget is 32,768"),
        ("x_load(row, column)", "x_load(column, row)", "should be"),
    ],
    "wide": [
        ("4 * i", "i", "multiple of 4"),
        ("sum4(x_load4(4 * i))", "x_load4(4 * i).x", "should be"),
        ("sum4(x_load4(4 * i))", "dot(x_load4(4 * i).xyz, vec3(1)) + x_load(4 * i + 3)", "line 2"),
    ],
    "transpose": [
        ("barrier();", "", "a race"),
        ("tile[across][down]", "tile[down][across]", "should be"),
        ("left + down, top + across", "top + down, left + across", "out of range"),
        (
            "left + down, top + across, tile[across][down]",
            "left + across, top + down, tile[down][across]",
            r"costliest is line 9, which moves 196,608 bytes.\n> +9 \| +out_store",
        ),
    ],
    "banks": [
        ("[32][33]", "[32][32]", "takes 6,336 bank passes.*line 9, which takes 6,144"),
        ("[32][33]", "[33][32]", "takes 6,336 bank passes"),
        ("[32][33]", "[32][34]", "takes 576 bank passes"),
    ],
    "matmul": [
        ("GLOBAL.y, column = GLOBAL.x", "GLOBAL.x, column = GLOBAL.y", "costliest is line 3"),
        ("k < a_columns", "k < b_columns", "out of range"),
        ("k = 0", "k = 1", "should be"),
    ],
    "tiled": [
        ("[x];\n  barrier();", "[x];", "a race.* the end of one turn to the start of the next"),
        ("column);\n  barrier();", "column);", "a race, even if it worked here.\n"),
        ("b_tile[k][x]", "b_tile[x][k]", "should be"),
        ("b_tile[k][x]", "b_load(start + k, column)", "costliest is line 9"),
    ],
    "blocked": [
        ("from_a[i] * from_b[j]", "a_tile[y + 16 * i][k] * from_b[j]", "bank passes.*line 19"),
        ("from_b[j]", "from_b[i]", "should be"),
        ("64 * GROUP.y", "16 * GROUP.y", "written by both"),
    ],
    "softmax": [
        ("sum * exp(old - top)", "sum", "should be"),
        ("sum * exp(top - row_top)", "sum", "should be"),
        ("-INFINITY", "0.0", "far below zero"),
        ("max(top, value)", "0.0", "with large inputs"),
        ("exp(value - top)", "exp(x_load(row, i) - top)", "moves 65,536 bytes"),
    ],
    "flash": [
        ("result[d] * shrink", "result[d]", "should be"),
        ("  }\n  barrier();", "  }", "a race"),
        ("-INFINITY", "0.0", "far below zero"),
        ("v_tile[key][d]", "v_load4(start + key, 4 * d)", "costliest is line 20"),
    ],
}


def starters():
    cells = (cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells)
    found = (re.fullmatch(r"%%puzzle (\w+)\n(.*)", cell.source, re.DOTALL) for cell in cells)
    return dict(match.groups() for match in found if match)


def test_the_notebooks_have_every_puzzle_in_order():
    assert list(starters()) == list(PUZZLES) == list(SOLUTIONS) == list(MISTAKES)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUZZLES)
def test_only_the_solution_is_right(name):
    solution = SOLUTIONS[name]
    assert repr(try_puzzle(name, solution)).startswith("Right")
    unsolved = try_puzzle(name, starters()[name])
    assert not unsolved and unsolved._repr_html_().count("<img") == 2 * (name not in FAST_PUZZLES)
    for right, wrong, hint in MISTAKES[name]:
        assert solution.count(right) == 1, right
        attempt = try_puzzle(name, solution.replace(right, wrong))
        assert not attempt and re.search(hint, repr(attempt)), (wrong, attempt)
        assert "Not yet" in attempt._repr_html_()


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
        (
            "padding",
            """if (THREAD >= 3) return;
            vec2 rest = x_load4(THREAD, 4).xy;
            out_store(THREAD, max(max4(x_load4(THREAD, 0)), max(rest.x, rest.y)));""",
        ),
        (
            "shared",
            """shared float s[8]; float own = s[(THREAD + 7) % 8] = x_load(THREAD);
            barrier();
            out_store(THREAD, own + s[THREAD]);""",
        ),
        ("coalesce", "int i = GLOBAL.y * 64 + GLOBAL.x; out_store(i, x_load(i) + 10);"),
        ("wide", "out_store(GLOBAL.x, dot(x_load4(4 * GLOBAL.x), vec4(1)));"),
        (
            "banks",
            """shared float t[1024];  // swizzled, with no spare column
            int c = THREAD % 32, top = 32 * GROUP.y, left = 32 * GROUP.x;
            for (int r = THREAD / 32; r < 32; r += 4)
              t[32 * r + (c ^ r)] = x_load(top + r, left + c);
            barrier();
            for (int r = THREAD / 32; r < 32; r += 4)
              out_store(left + r, top + c, t[32 * c + (c ^ r)]);
            """,
        ),
        (
            "matmul",
            """float sum = 0;
            for (int k = 0; k < 32; k += 4) {
              vec4 left = a_load4(GLOBAL.y, k);
              for (int c = 0; c < 4; c++) sum += left[c] * b_load(k + c, GLOBAL.x);
            }
            out_store(GLOBAL.y, GLOBAL.x, sum);""",
        ),
        (
            "blocked",
            """shared float a[64][33]; shared vec4 b[32][16];  // all of k at once, and vec4s
            int x = THREAD % 16, y = THREAD / 16, top = 64 * GROUP.y, left = 64 * GROUP.x + 4 * x;
            for (int r = THREAD / 32; r < 64; r += 8)
              a[r][THREAD % 32] = a_load(top + r, THREAD % 32);
            for (int k = y; k < 32; k += 16) b[k][x] = b_load4(k, left);
            barrier();
            mat4 sums = mat4(0);
            for (int k = 0; k < 32; k++) {
              vec4 row = b[k][x];
              for (int i = 0; i < 4; i++) sums[i] += a[4 * y + i][k] * row;
            }
            for (int i = 0; i < 4; i++) out_store4(top + 4 * y + i, left, sums[i]);""",
        ),
        (
            "softmax",
            """vec4 a = x_load4(GROUP.x, 4 * THREAD), b = x_load4(GROUP.x, 4 * THREAD + 512);
            float top = cluster_max(max4(max(a, b)));
            a = exp(a - top), b = exp(b - top);
            float sum = cluster_sum(sum4(a + b));
            out_store4(GROUP.x, 4 * THREAD, a / sum);
            out_store4(GROUP.x, 4 * THREAD + 512, b / sum);""",
        ),
    ],
)
def test_another_right_answer_is_right(name, glsl):
    attempt = try_puzzle(name, glsl)
    assert attempt, attempt


@pytest.mark.parametrize(
    "name, right, wrong, heading",
    [
        ("shared", "barrier();", "", "red is a race"),
        ("tree", "step];\n  barrier();", "step];", "red is a race"),
        ("tree", "(THREAD < step) slots", "(THREAD >= step) return; slots", "never come"),
        ("clusters", "float sum", "if (row >= x_rows) return; float sum", "never come"),
    ],
)
def test_a_missing_or_divergent_barrier_is_drawn(name, right, wrong, heading):
    html = try_puzzle(name, SOLUTIONS[name].replace(right, wrong))._repr_html_()
    own, goal = (base64.b64decode(svg).decode() for svg in re.findall(r'base64,([^"]+)', html))
    assert heading in own and RED in own and RED not in goal


@pytest.mark.parametrize(
    "line, advice",
    [
        ("# my index", "A comment starts with //"),
        ("int texels = (x_columns + 3) // 4;", "To divide two ints"),
        ("if (THREAD > 3 or THREAD < 0) return;", "|| for 'or'"),
        ("for i in range(8):", "Write a loop as"),
        ("for (int i = 0, i < 8, i++) return;", "Write a loop as"),
        ("if THREAD >= x_numel: return", "Write a condition as"),
        ("int n = len(x);", "x_numel, x_rows and x_columns"),
        ("int i = GROUP * THREADS;", "as in GROUP.x"),
        ("int i = z;  // for one or more, if any", "does not compile.\n"),
    ],
)
def test_a_newcomers_slip_is_named(line, advice):
    assert advice in repr(try_puzzle("threads", f"{line}\nout_store(THREAD, x_load(THREAD));"))


def test_a_workgroup_of_a_grid_is_named_in_plain_numbers():
    column_each = """if (GLOBAL.y > 0 || GLOBAL.x >= 5) return;
    for (int row = 0; row < 3; row++)
      out_store(row, GLOBAL.x, x_load(row, GLOBAL.x) + bias_load(GLOBAL.x));"""
    assert "thread 0 of workgroup (0, 0) makes 3 stores" in repr(try_puzzle("grid", column_each))


def test_the_given_softmax_is_blamed_for_a_line_that_can_be_saved():
    assert "top = max(top" in repr(try_puzzle("softmax", starters()["softmax"]))


def test_the_recorded_times_are_of_todays_solutions_and_are_quoted():
    table = pd.read_csv(lab.data_file("gpu-puzzles.csv")).query("shader == 'after'")
    assert list(table.puzzle) == list(FAST_PUZZLES)
    assert list(table.bytes_moved) == [p.limit.bytes_moved for p in FAST_PUZZLES.values()]
    html = try_puzzle("coalesce", starters()["coalesce"])._repr_html_()
    assert re.search(r"NVIDIA H100 80GB HBM3 with x \[8192, 8192\]: .*s before, .*s after", html)
    assert "12% used" in html


def test_the_picture_shows_the_readers_own_threads():
    attempt = try_puzzle("guard", "if (THREAD > 2) out_store(7 - THREAD, x_load(7 - THREAD) + 10);")
    (picture,) = re.findall(r'base64,([^"]+)', attempt._repr_html_())
    texts = [e.text for e in ElementTree.fromstring(base64.b64decode(picture)).iter() if e.text]
    assert attempt and texts[-6:] == ["out: who wrote each element", "7", "6", "5", "4", "3"]


def test_a_readers_text_stays_text_and_a_wrong_name_is_named():
    assert "<script>" not in try_puzzle("threads", "z; // <script>")._repr_html_()
    with pytest.raises(lab.LabError, match="Did you mean 'guard'"):
        try_puzzle("gaurd", "")
