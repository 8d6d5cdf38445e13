"""What a shader's author is told about a mistake, and what survives it."""

import pandas as pd
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from support import assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.custom import op as op_module
from etvk_lab.custom.diagnosis import inputs_at
from etvk_lab.measure.op_reports import Tuning

TRIPLE = "if (GLOBAL.x < x_numel) out_store(GLOBAL.x, 3.0 * x_load(GLOBAL.x));"
DEFINITION = "@lab.custom_op({})\ndef triple(x): return 3 * x"
X = torch.linspace(-4, 4, 15).reshape(3, 5)


@pytest.fixture(autouse=True)
def no_op_outlives_its_test():
    yield
    for op in list(op_module._DEFINED.values()):
        op.remove()


@pytest.fixture
def shell(tmp_path, monkeypatch):
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={"lab": lab})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    shell.extension_manager.load_extension("etvk_lab")
    shell.run_cell(DEFINITION.format('elementwise="out = 3.0 * x;"')).raise_error()
    return shell


def graph_of(op):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", X.shape)))
    return g


@pytest.mark.parametrize(
    "cell",
    ["%%glsl triple\nout = 3.0 * z;", DEFINITION.format('elementwise="out = 3.0 * z;"')],
    ids=["magic", "decorator"],
)
def test_a_typo_prints_a_few_lines_and_keeps_the_op(shell, capsys, cell):
    working, graph = shell.user_ns["triple"], graph_of("triple")
    assert not shell.run_cell(cell).success
    shown = capsys.readouterr().out.strip()
    assert len(shown.splitlines()) <= 4 and "'z' : undeclared" in shown and "etvk_lab" not in shown
    assert shell.user_ns["triple"] is working
    for holder in (graph, graph_of("triple")):
        assert_close(on_vulkan(holder)(X), 3 * X)


def test_an_error_in_the_users_function_keeps_its_line(shell, capsys):
    shell.run_cell("def broken(x):\n    return x.view(7)\n")
    shell.run_cell("%%glsl broken\nout = x;")
    assert "line 2 of a cell: return x.view(7)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "right, wrong, advice",
    [
        ("out_store", "out_stor", "Did you mean 'out_store'"),
        ("out_store", "out_Store", "Did you mean 'out_store'"),
        ("x_load", "x_laod", "Did you mean 'x_load'"),
        ("GLOBAL.x <", "GLOBL.x <", "Did you mean 'GLOBAL'"),
        ("3.0 *", "sum4(3.0) *", r"There is float sum4\(vec4 x\)"),
        ("x_load", "x_load4", "load4 and store4 a vec4"),
    ],
)
def test_a_misspelt_name_is_named_with_what_was_meant(shell, right, wrong, advice):
    with pytest.raises(lab.LabError, match=advice):
        shell.run_cell_magic("glsl", "triple", TRIPLE.replace(right, wrong))


@pytest.mark.slow
def test_the_magic_says_which_launch_it_keeps(shell):
    shell.run_cell(DEFINITION.format("glsl='', threads=1, workgroup=256")).raise_error()
    report = shell.run_cell_magic("glsl", "triple", TRIPLE)
    for shown in (repr(report), report._repr_html_()):
        assert not report and "threads= is kept" in shown and "workgroup= is kept" in shown
    report = shell.run_cell_magic("glsl", "triple threads=None", TRIPLE)
    assert report and "threads=" not in repr(report)


@pytest.mark.parametrize(
    "name, function, own",
    [
        ("sigmoid", torch.sigmoid, ""),
        ("sigmoid", torch.sigmoid, "  vec4 sigmoid(vec4 v) { return 1.0 / (1.0 + exp(-v)); }"),
        ("gelu", torch.nn.functional.gelu, ""),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh"), ""),
        ("erf", torch.erf, ""),
        ("expm1", torch.expm1, ""),
        ("log1p", torch.log1p, ""),
    ],
)
def test_activations_take_a_vec4(name, function, own):
    main = f"if (GLOBAL.x < 4) out_store4(4 * GLOBAL.x, {name}(x_load4(4 * GLOBAL.x)));"

    @lab.custom_op(glsl=f"{own}\nvoid main() {{ {main} }}")
    def activation(x):
        return function(x)

    x = X.abs() if name == "log1p" else X
    assert_close(on_vulkan(graph_of(activation))(x), function(x))


@pytest.mark.slow
def test_a_wrong_value_comes_with_its_inputs():
    @lab.custom_op(
        elementwise="out = x == 7.0 ? 0.0 : x + y;",
        example=(torch.tensor([[1.0, 2.0], [7.0, 4.0]]), torch.tensor([0.5, 0.25])),
    )
    def add(x, y):
        return x + y

    message = add.verify().findings[0].message
    assert "out[1, 0] is 0, and PyTorch gives 7.5, where x[1, 0] = 7, y[0] = 0.5" in message


def test_a_reductions_input_is_given_by_its_row():
    arguments = {"x": torch.arange(12.0).reshape(2, 6), "other": torch.ones(3, 3), "eps": 0.5}
    for shape, at in [((2,), (1,)), ((2, 1), (1, 0))]:
        assert inputs_at(arguments, shape, at) == ", where x[1] = [6, 7, 8, 9, …]"


@pytest.mark.parametrize(
    "time, spread, tie", [(103.0, 0.0, True), (120.0, 25.0, True), (120.0, 1.0, False)]
)
def test_tuning_says_when_its_winner_is_a_tie(time, spread, tie):
    rows = [(8, 100.0, 1.0, "ok", ""), (4, time, spread, "ok", ""), (2, None, None, "wrong", "")]
    table = pd.DataFrame(rows, columns=["TILE", "us", "spread_us", "status", "reason"])
    tuning = Tuning("op", "a device", "x [4]", {"TILE": 8}, table)
    assert tuning.tied == ([{"TILE": 4}] if tie else [])
    assert ("a tie" in repr(tuning)) == tie and ("fastest" in tuning.headline) != tie


def test_keywords_that_do_not_parse_are_reported_in_words(shell):
    with pytest.raises(lab.LabError, match=r"keywords after triple: [^<>]+\.$") as caught:
        shell.run_cell_magic("glsl", "triple threads=lambda x: (x.rows", TRIPLE)
    assert "SyntaxError" not in str(caught.value)
