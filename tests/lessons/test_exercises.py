"""Each exercise, as its notebook has it, refuses plausible wrong answers with a hint."""

import re

import nbformat
import numpy as np
import pytest
import torch

import etvk_lab as lab
from etvk_lab import lessons
from etvk_lab.custom import op as op_module
from etvk_lab.lessons.verdicts import MARKS
from scripts.run_notebooks import NOTEBOOKS, SOLUTION

# For each notebook: text of its solution, what a reader might write instead, and part of the hint.
MISTAKES = {
    "01": [
        ('packing="width"', 'packing="channels"', "✗ no dispatch is a conversion"),
        ('"flash"', '"staged"', "✗ attention stores no scores.*✓ numbers are stored as halves"),
        ('"fp16"', "None", "✗ numbers are stored as halves"),
        ('"texture"', '"buffer"', "✗ the input is a texture"),
    ],
    "02": [
        ("((C + 3) // 4)", "2", "How many texels"),
        ("((C + 3) // 4)", "(C // 4 + 1)", "C = 4.*How many texels"),
        ("((C + 3) // 4)", "(C // 4)", "How many texels"),
        ("n * ((C + 3) // 4) + c // 4", "(n * C + c) // 4", "How many texels"),
        ("((C + 3) // 4) + c // 4, c % 4", "C // 4 + c // 4, (n * C + c) % 4", "How many texels"),
        ("c // 4", "c / 4", "use //"),
        ("return w, h", "return h, w", "x runs along the width"),
        ("c % 4", "w % 4", "Four channels"),
        (", c % 4", "", "four numbers"),
        ("w, h, n * ((C + 3) // 4) + c // 4,", "(w, h, n * ((C + 3) // 4) + c // 4),", "four numb"),
        ("return w, h", "return w % 4, h", "x runs along the width"),
        (", w, C)", ", w)", "takes 4 positional arguments"),
        ("(C + 3)", "(channels + 3)", "NameError.*channels"),
    ],
    "05": [
        ("[*range(0, D, 2), *range(1, D, 2)]", "list(range(D))", r"x\[0\] and x\[8\]"),
        ("*range(0, D, 2), *range(1, D, 2)", "*range(1, D, 2), *range(0, D, 2)", "a and b of pair"),
        ("*range(0, D, 2), *range(1, D, 2)", "i // 2 + i % 2 * 8 for i in range(D)", "pair 0"),
        ("*range(0, D, 2), *range(1, D, 2)", "range(0, D, 2), range(1, D, 2)", "one flat list"),
        ("*range(1, D, 2)", "range(1, D, 2)", "one flat list"),
        (", *range(1, D, 2)", "", "each of 0 to 15"),
        ("[*range(0, D, 2), *range(1, D, 2)]", "2", "one flat list"),
    ],
    "06": [
        ("    starts =", "    return program(q, k, v, 0)\n    starts =", r"had \[12\] tokens"),
        ("    starts =", "    chunk = 1\n    starts =", r"should have \[5, 5, 2\]"),
        ("q.shape[1], chunk", "q.shape[1] - chunk + 1, chunk", r"had \[5, 5\] tokens"),
        ("v)), i)", "v)), 0)", "already in the cache"),
        ("v)), i)", "v)), i // chunk)", "already in the cache"),
        ("starts], 1)", "starts][:1])", "join the outputs"),
        ("in (q, k, v)", "in (q, v, k)", "differs from one call"),
        ("starts], 1)", "starts])", "RuntimeError"),
        ("v)), i)", "v)))", r"program\(q, k, v, pos\)"),
        ("v)), i)", "v)), pos=i)", "with no names"),
    ],
    "07": [
        ("-(-context // align) * align", "context", "context is padded too"),
        ("-(-context // align) * align", "(context // align) * align", "context is padded too"),
        ("-(-context // align) * align", "(context // align + 1) * align", "fits 32.*no padding"),
        ("-(-context // align) * align", "-(-context // 4) * 4", "the compiler fits"),
        (" // align * align", "", "multiples of align"),
        ("limit_bytes // row_bytes // align", "-(-(limit_bytes // row_bytes) // align)", "round"),
        ("// row_bytes // align", "/ row_bytes / align", "only in part"),
        ("align * 4", "align", "4 bytes each"),
        ("32 * ", "", "each head"),
        ("return limit_bytes", "return [1, 2], limit_bytes", "must give one number"),
    ],
    "08": [
        (".abs()", "", r"level [\d.]{1,6}\. The element .* may be negative"),
        ("int8), scales", "int8), scales.max()", "1 scale for 3 rows. Each row needs one"),
        (".abs().amax(1)", ".amax(1).abs()", "may be negative"),
        (".amax(1)", ".max().expand(len(weight))", "a scale of its own"),
        ("/ 127", "/ 128", "level 127"),
        ("/ 127", "/ 255", "level 127"),
        (".round()", "", "nearest level"),
        (".round()", ".floor()", "nearest level"),
        (".to(torch.int8)", "", "dtype torch.int8"),
        ("int8), scales", "int8), 1 / scales", "level 127"),
        ("int8), scales", "int8)", "two tensors"),
        ("int8), scales", "int8), None", "kind of answer"),
    ],
    "10": [
        (", dtype=np.float32", "", "first one's dtype"),
        ("np.float32", "np.float16", "no longer"),
        ("np.float32", "np.int32", "no longer"),
        ('g.op("mul", x, ramp)', "x", "no longer"),
        ("(4, 8))", "(4, 8), torch.float64)", "the CPU runs"),
        ("    return g", "", "gives None"),
        ("8, dtype=np.float32)", "8).float()", "AttributeError"),
    ],
    "11": [
        (".abs()", "", "below zero"),
        (".abs().max()", ".max().abs()", "below zero"),
        ("65504", "100000", "largest half is 65504"),
        ("65504", "2**16", "largest half is 65504"),
        ("65504", "60000", "65504 itself"),
        ("> 65504", ">= 65504", "65504 itself"),
        (".max()", ".sum()", "its largest element"),
        ("program.support.node", "program.support.node[::-1]", "the first such"),
        ('"none"', "None", 'give "none"'),
        (', "none"', "", "StopIteration"),
        (".max()", "", "RuntimeError"),
    ],
    "12": [
        ("gate * sigmoid(gate)", "sigmoid(gate)", "Both loops"),
        (
            "dot(gated(row, i), gated(row, i))",
            "dot(x_load4(row, i), x_load4(row, i))",
            "Both loops",
        ),
        ("gated(row, i) * scale", "x_load4(row, i) * scale", "Both loops"),
        ("x * F.silu(gate)", "x", "change the GLSL"),
        ("sigmoid(gate)", "silu(gate)", r"line 4 of the GLSL.*write x \* sigmoid"),
        (" + eps", "", "Keep eps"),
    ],
    "09": [
        ("layers * 2", "layers", "both keys and values"),
        ("head_dim * 2", "head_dim * 4", "two bytes"),
        ("layers * 2", "2", "Every layer"),
        ("* kv_heads", "* layers", "every KV head"),
        ("* kv_heads", "* 2", "every KV head"),
        ("* context", "* tokens", "NameError"),
    ],
    "13": [
        ("total = 0.0;", "kept[x_columns], total = 0.0;", "cannot be exported"),
        ("total = 0.0;", "kept[2048], total = kept[x_columns - 1] = 0.0;", "its own arrays"),
        (
            "total = 0.0;",
            "kept[1024], total = 0.0; for (int i = 0; i < x_columns; i++) kept[i] = 0.0;",
            r"kept\[1024\], which is out of range",
        ),
        ("total = 0.0;", "kept[32768], total = kept[x_columns] = 0.0;", "longer still"),
        ("total / x_columns", "total", "is wrong at"),
        ("x - x.mean(-1, keepdim=True)", "x + 0", "change the GLSL"),
    ],
    "14": [
        ('events[~events["warm_up"]]', "events", "only in warm-ups"),
        ('~events["warm_up"]', "events.run > 0", "only in warm-ups"),
        ('~events["warm_up"]', "events.run > 1", "only in warm-ups"),
        ('~events["warm_up"]', "events.warm_up", "only in warm-ups"),
        ('~events["warm_up"]', "events.run == events.run.max()", "in one run"),
        ('warm.groupby("node")["us"].sum()', "events.node.value_counts()", "the most shaders"),
        (".sum()", ".count()", "the most shaders"),
        (".sum()", ".median()", "may have several"),
        ('"node"', '"kernel"', "name of a node"),
        ('warm.groupby("node")["us"].sum().idxmax()', '"attention"', "it is not 'attention'"),
        (".sum()", ".max()", "may have several"),
        (".sum()", ".mean()", "may have several"),
        (".idxmax()", ".max()", "name of a node"),
    ],
}


def cells_of(number):
    (path,) = (path for path in NOTEBOOKS if path.name.startswith(f"{number}-"))
    return nbformat.read(path, 4).cells


def earlier_cells(number):
    """What the exercise needs from the cells above it."""
    names = {"lab": lab, "lessons": lessons, "np": np, "torch": torch, "F": torch.nn.functional}
    names["D"] = 16
    if number == "01":
        names["trial"] = lab.Workbench(lab.llama_block())
    if number == "06":
        exec(next(c.source for c in cells_of("06") if "def attention" in c.source), names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("number", MISTAKES)
def test_only_the_solution_is_right(number, capsys, tmp_path):
    cells, names = cells_of(number), earlier_cells(number)
    (check,) = (cell.source for cell in cells if "check" in cell.metadata.get("tags", ()))
    (solution,) = SOLUTION.findall("\n".join(cell.source for cell in cells))

    def verdict(answer):
        capsys.readouterr()
        file = tmp_path / f"answer{hash(answer):x}.py"  # an export needs the function's source
        file.write_text(f"{answer}\n{check}", encoding="utf-8")
        exec(compile(file.read_bytes(), file, "exec"), names)
        for op in list(op_module._DEFINED.values()):
            op.remove()
        return capsys.readouterr().out

    assert verdict(solution).startswith("Right")
    for right, wrong, hint in MISTAKES[number]:
        assert solution.count(right) == 1, right
        said = verdict(solution.replace(right, wrong))
        assert said.startswith("Not yet") and "Right" not in said, (wrong, said)
        assert re.search(hint, said, re.DOTALL) and len(said.splitlines()) < 10, (wrong, said)
        assert not re.search(r"_Watched|__\w+__|inhomogeneous", said), (wrong, said)


@pytest.mark.parametrize(
    "check, answer",
    [
        (lessons.check_order, torch.arange(16).reshape(8, 2).T.flatten()),
        (lessons.check_locate, lambda n, c, h, w, C: [w, h, n * np.ceil(C / 4) + (c >> 2), c & 3]),
        (lessons.check_order, np.argsort(np.arange(16) % 2, kind="stable")),
        (lessons.check_most_rows, lambda n, c, a: a * np.floor(n / 128 / np.ceil(c / a) / a**2)),
        (lessons.check_cache_bytes, lambda *sizes: 4 * torch.tensor(sizes).prod()),
        (lessons.check_slowest_node, lambda e: (e.us * ~e.warm_up).groupby(e.node).sum().idxmax()),
        (
            lessons.check_slowest_node,
            lambda e: e[~e.warm_up].pivot_table("us", "run", "node", "sum").mean().idxmax(),
        ),
        (
            lessons.check_quantize,
            lambda w: ((w / (s := w.abs().amax(1, True) / 127) + 0.5).floor().char(), s),
        ),
    ],
)
def test_a_right_answer_in_another_form_is_right(check, answer, capsys):
    check(answer)
    assert capsys.readouterr().out.startswith("Right")


def test_a_notebook_ends_with_the_latest_verdicts(capsys, monkeypatch):
    for name in list(MARKS):
        monkeypatch.delitem(MARKS, name)

    def ending(notebook):
        capsys.readouterr()
        lessons.passed(notebook)
        return capsys.readouterr().out

    assert ending(5) == "Notebook 05: 0 of 1 passed.\n✗ order (not run)\n"
    lessons.check_order([*range(0, 16, 2), *range(1, 16, 2)])
    assert ending(5) == "Notebook 05: 1 of 1 passed.\n✓ order\n"
    lessons.check_order(range(16))
    assert ending(5) == "Notebook 05: 0 of 1 passed.\n✗ order\n"
    lessons.try_puzzle("threads", "out_store(THREAD, x_load(THREAD) + 10);")
    lessons.try_puzzle("guard", "does not compile")
    assert "1 of 12 passed.\n✓ puzzle 1, threads\n✗ puzzle 2, guard\n✗ puzzle 3" in ending(3)
