"""`explain`, against what ExecuTorch really writes to a file."""

import subprocess
import sys

import pytest
import torch
from pte_exports import Module
from support import ROOT
from torch import nn

import etvk_lab as lab

pytestmark = pytest.mark.slow


def refused(explanation):
    rows = explanation.support.query("executorch_runs_on == 'cpu'")
    return dict(zip(rows.node, rows.executorch_reason, strict=True))


def test_a_file_is_explained_quietly_and_logging_is_left_alone():
    code = """
import gc; gc.disable()
import logging, etvk_lab as lab
table = lab.explain(lab.load("data/pte/cpu_fallback.pte"))
print(table.delegates, table.graph_breaks, table.refusals.values.tolist(), set(table.runs_on))
print(logging.root.level, logging.root.handlers, logging.root.manager.disable)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, text=True, capture_output=True)
    assert run.stderr == ""
    assert run.stdout.splitlines() == [
        "2 1 [['cumsum', 'aten.cumsum.default', 'no operator implementation']] {'vulkan'}",
        "30 [] 0",
    ]


def test_a_traced_model_agrees_with_its_own_file(tmp_path):
    def forward(self, x):
        y = self.project(x)
        return nn.functional.scaled_dot_product_attention(y, y, y).cumsum(-1).tanh()

    graph = lab.trace(Module(forward, project=nn.Linear(8, 8)), (torch.ones(1, 2, 5, 8),))
    traced = lab.explain(graph)
    with pytest.warns(lab.FallbackWarning):
        graph.to_pte(tmp_path / "same.pte")
    loaded = lab.explain(tmp_path / "same.pte")
    assert traced.graph_breaks == loaded.graph_breaks >= 1
    assert sorted(traced.refusals.op) == sorted(loaded.refusals.op)
    assert refused(traced) == refused(loaded) == {"cumsum": "no operator implementation"}
    assert traced.summary in repr(traced) and "graph break" in traced._repr_html_()


def test_a_hand_built_graph_with_state_and_scalars():
    explanation = lab.explain(lab.llama_block())
    assert (refused(explanation), explanation.delegates) == ({}, 1)


def test_reasons_and_options_of_both_sides():
    graph = lab.Graph()
    x = graph.op("relu", graph.input("x", (2, 3, 4)), name="first")
    flags = graph.op("gt", x, graph.op("neg", x), name="flags")
    tall = graph.op("tanh", graph.op("view", x, [1, 2, 3, 2, 2]), name="tall")
    graph.output(flags, tall, graph.op("linalg_pinv", x, name="inverse"))
    plain = lab.explain(graph)
    assert refused(plain)["tall"] == "op does not support high dim tensors"
    assert refused(plain).keys() == {"tall", "inverse"}
    assert list(plain.query("runs_on == 'cpu'").node) == ["inverse"]
    assert "bool" in refused(lab.explain(graph, {"skip_bool_tensors": True}))["flags"]


def test_bad_arguments():
    with pytest.raises(lab.LabError, match="lab.trace"):
        lab.explain(nn.ReLU())
    with pytest.raises(lab.LabError, match="partitioner= takes"):
        lab.explain(lab.llama_block(), "vulkan")
