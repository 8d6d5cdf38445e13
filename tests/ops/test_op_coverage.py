"""The registry against ET-VK's own, against real models, and against its page in the docs."""

import csv
import runpy

import pytest
import torch
from support import ROOT

import etvk_lab as lab
from etvk_lab.base import dtypes
from etvk_lab.ops.registry import REGISTRY, candidates
from etvk_lab.ops.scalars import on_host

NOT_OPS = {"getitem"}  # a node with several results has a value for each


def table(name):
    lines = (ROOT / "tests" / "data" / name).read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return [row for row in rows if row["op"] not in NOT_OPS]


def registered(name):
    """Upstream's bare names are Python's operators on integers."""
    op = candidates(name if "." in name or "::" in name else f"sym.{name}")[0]
    assert REGISTRY.get(op.name) is op, f"{name} is not in the registry"
    return op


def may_be_refused(name):
    kinds = ("_backward", "linear_dW", "fused_ce", "adamw_step", "requant")
    return any(kind in name for kind in kinds)


@pytest.mark.parametrize("row", table("upstream_ops.csv"), ids=lambda row: row["op"])
def test_upstream_op_is_implemented_to_its_floor_or_refused_by_name(row):
    op = registered(row["op"])
    if may_be_refused(op.name):
        assert op.lower is None and "training ops" in op.unsupported_reason
        return
    assert op.lower
    if op.lower is on_host:
        return
    features = op.features
    assert features.input_storage == features.output_storage == {"buffer", "texture"}
    assert features.supports_resize or row["supports_resize"] == "no"
    assert features.supports_highdim or row["supports_highdim"] == "no"
    ours = features.input_dtypes
    ours = [ours] if isinstance(ours, frozenset) else ours
    for position, names in enumerate(row["input_dtypes"].split(" | ")):
        wanted = {getattr(torch, name) for name in names.split() if name != "any"}
        assert wanted <= ours[min(position, len(ours) - 1)] & dtypes.ALL


def test_every_op_of_the_models_runs_on_vulkan():
    assert [row["op"] for row in table("model_ops.csv") if not registered(row["op"]).lower] == []


def test_a_refused_op_says_why():
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401 (defines the op for PyTorch)

    graph = lab.Graph()
    gradient, x = graph.input("gradient", (2, 3)), graph.input("x", (2, 4))
    graph.output(graph.op("linear_dW", gradient, x))
    with pytest.raises(lab.LabError, match="linear_dW.*training ops"):
        lab.compile(graph, fallback="error")
    with pytest.warns(lab.FallbackWarning), lab.compile(graph) as program:
        assert program(torch.ones(2, 3), torch.ones(2, 4)).tolist() == [[2] * 4] * 3


def test_the_page_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_ops_page.py"))
    page = (ROOT / "docs" / "ops.md").read_text()
    assert page == script["page"](), "Run `./lab python docs/make_ops_page.py`."
