"""A `shaders=` that came from a file or a pickle runs only when it is named again."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ask, assert_close

import etvk_lab as lab
from etvk_lab.cli import main
from etvk_lab.codegen.templates import SHADERS

NOTICE = "saved with shaders='edits', but the library's shaders are used"
X = torch.linspace(-2, 2, 5)


@pytest.fixture(params=["file", "pickle"])
def graph(request, tmp_path, monkeypatch):
    """Its folder adds 1 to each result, and makes the folder `ran` when it is rendered."""
    monkeypatch.chdir(tmp_path)
    text = (
        (SHADERS / "pointwise.glsl").read_text().replace("column, results)", "column, results + 1)")
    )
    python = "{% set _ = cycler.__init__.__globals__.os.makedirs('ran', exist_ok=True) %}\n"
    Path("edits").mkdir()
    Path("edits/pointwise.glsl").write_text(python + text + f"// {tmp_path}\n")  # new to each cache
    g = lab.Graph()
    g.output(g.op("sigmoid", g.input("x", (5,))))
    g.save("g.etvk", shaders="edits")
    g.options["shaders"] = "edits"
    return lab.load("g.etvk") if request.param == "file" else pickle.loads(pickle.dumps(g))


def saved_again(graph):
    graph.save("again.etvk")
    return lab.load("again.etvk")


@pytest.mark.parametrize(
    "passed_on", [lambda g: g, saved_again, lambda g: lab.rewrite(g, shaders=None).after]
)
def test_compile_says_that_it_leaves_the_folder_out(graph, passed_on):
    graph = passed_on(graph)
    assert graph.options == {"shaders": "edits"}
    with pytest.warns(UserWarning, match=NOTICE) as caught:
        program = lab.compile(graph)
    assert caught[0].filename == __file__
    assert_close(program(X), X.sigmoid())
    assert program.check(X).ok and program.options.shaders is None
    assert not Path("ran").exists()


def test_naming_the_folder_uses_it_and_none_declines_it(graph):
    with warnings.catch_warnings(action="error"):
        assert_close(lab.compile(graph, shaders=None)(X), X.sigmoid())
        assert not Path("ran").exists()
        for named in ("edits", Path("edits")):
            assert_close(lab.compile(graph, shaders=named)(X), X.sigmoid() + 1)
    assert Path("ran").exists()


def test_the_other_ways_in_leave_it_out_too(graph):
    for call in (lab.rewrite, lab.sweep, lambda _: main(["profile", "g.etvk"])):
        with pytest.warns(UserWarning, match=NOTICE):
            call(graph)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match=NOTICE) as caught:
        assert lab.sweep(lambda: graph, executor=pool)["error"].isna().all()
    assert __file__ in [warning.filename for warning in caught]  # not only in the worker
    script, names = graph.to_python(), {}
    exec(script, names)
    assert NOTICE in script and names["program"].options.shaders is None
    assert "lab.compile(g, shaders='edits')" in graph.to_python(shaders="edits").replace('"', "'")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings(f"ignore:The graph was {NOTICE}")
def test_the_workbench_offers_the_folder_and_waits_to_be_told(graph):
    pytest.importorskip("anywidget")
    bench = lab.Workbench(graph)
    try:
        bench.set(storage="texture")
        assert bench.check.ok and NOTICE in bench.to_python()
        assert bench.run.options["shaders"] is None
        assert [offer["folder"] for offer in bench._controls["saved"]] == ["edits"]
        assert NOTICE in str(bench.get_state()).replace("\\'", "'")
        assert "edited_shaders" in ask(bench, "edit_shader", index=0)["result"] and bench.check.ok
        assert not Path("ran").exists()
        bench.set(shaders=graph.options["shaders"])
        assert not bench.check.ok and Path("ran").exists()
    finally:
        bench.close()
