"""A traced node keeps its module's path and the user's line, through to tables and verdicts."""

import inspect
import pickle
from pathlib import Path

import pytest
import torch
from decoders import TINY
from IPython.core.interactiveshell import InteractiveShell
from support import on_vulkan
from torch import nn

import etvk_lab as lab


def squashed(x):
    return torch.nn.functional.softsign(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        return squashed(self.query(x).relu_())


def line_of(function):
    return f"{Path(__file__).name}:{inspect.getsourcelines(function)[1] + 1}"


def sources(graph):
    return [(node.module, node.line) for node in graph.nodes]


MODEL, X = nn.Sequential(Block(), nn.Sequential(Block())), torch.randn(2, 8)


@pytest.fixture(scope="module")
def graph():
    return lab.trace(MODEL, X)


def test_each_node_has_its_module_and_line(graph):
    inner, outer = line_of(squashed), line_of(Block.forward)
    expected = [[(f"{path}.query", outer), (path, outer), (path, inner)] for path in ("0", "1.0")]
    assert list(dict.fromkeys(sources(graph))) == [*expected[0], *expected[1]]


def test_a_function_has_lines_and_the_modules_that_it_calls():
    layer = nn.Linear(8, 8)

    def model(x):
        return layer(x).sin()

    assert sources(lab.trace(model, X)) == [("layer", line_of(model)), ("", line_of(model))]


def test_they_survive_files_which_name_no_folder(graph, tmp_path):
    graph.save(tmp_path / "model.etvk")
    assert sources(lab.load(tmp_path / "model.etvk")) == sources(graph)
    assert sources(pickle.loads(pickle.dumps(graph))) == sources(graph)
    assert str(Path(__file__).parent).encode() not in pickle.dumps(graph)
    torch.export.save(torch.export.export(MODEL, (X,)), tmp_path / "model.pt2")
    loaded = lab.load(tmp_path / "model.pt2")
    assert sources(loaded) == [(node.module, line_of(Block.forward)) for node in graph.nodes]


def test_tables_and_totals(graph):
    program, modules = on_vulkan(graph), [node.module for node in graph.nodes]
    assert list(program.support["module"]) == list(program.check(X).table["module"]) == modules
    profile = program.profile(X)
    assert {"0.query", "1.0.query"} <= set(profile.table["module"]) <= set(modules)
    totals = profile.by_module(depth=1)
    assert set(totals["module"]) == {"0", "1"}
    assert totals["us"].sum() == pytest.approx(profile.table["us"].sum())


def test_a_verdict_gives_the_module_and_the_line(graph):
    report = on_vulkan(graph).check(X, expected=X)
    assert repr(report).count(f"comes from 1.0, {line_of(squashed)}") == 1
    assert line_of(squashed) in report._repr_html_()


def test_a_decoder_has_the_paths_of_transformers():
    modules = {node.module for node in lab.llama(TINY).nodes}
    inner = {"", ".self_attn", ".self_attn.q_proj", ".mlp", ".input_layernorm"}
    assert {"embed_tokens", "norm", "lm_head", *(f"layers.0{path}" for path in inner)} <= modules


def test_a_notebooks_cell_is_named_by_its_prompt(tmp_path, monkeypatch):
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    cell = "def sine(x):\n    return x.sin()\ndef bad(x):\n    return x.numpy()"
    shell.run_cell(cell, store_history=True)
    assert sources(lab.trace(shell.user_ns["sine"], X)) == [("", "In[1]:2")]
    with pytest.raises(lab.LabError, match=r"In\[1\], line 4"):
        lab.trace(shell.user_ns["bad"], X)
