"""What was released keeps working: its files, its pickles and its interface.

Everything in data/released was written by the release itself, and is never written again.
"""

import json
import pickle
import re
from pathlib import Path

import interface
import numpy as np
import pytest
import torch
from support import ROOT, assert_close, on_vulkan

import etvk_lab as lab

RELEASED = Path(__file__).with_name("data") / "released"


def assert_runs_as_recorded(graph, name):
    recorded = np.load(RELEASED / f"{name}.npz")
    inputs = [recorded[f"input_{i}"] for i in range(len(graph.inputs))]
    assert_close(on_vulkan(graph)(*inputs), torch.from_numpy(recorded["output_0"]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("traced", {"storage": "texture", "packing": "channels"}),
        ("from_pte", {"storage": "exported"}),
        (
            "attention",
            {
                "align": 8,
                "pad": {"S": 4},
                "fuse": {"linear_epilogue", "product_epilogue"},
                "limits": lab.Limits(max_texture_extent=64),
            },
        ),
    ],
)
def test_a_saved_graph_opens_whole(name, options):
    graph = lab.load(RELEASED / f"{name}.etvk")
    assert graph.options == options
    assert_runs_as_recorded(graph, name)


def test_a_pickle_opens():
    graph, dim, limits, layout, error = pickle.loads((RELEASED / "attention.pickle").read_bytes())
    assert (dim, limits, layout) == (
        lab.Dim("S", max=6),
        lab.Limits(without={"fp16"}),
        lab.Layout("texture"),
    )
    assert graph.options == {"layouts": {"q": layout}, "limits": limits}
    assert type(graph) is lab.Graph and type(error) is lab.LabError
    assert_runs_as_recorded(graph, "attention")


def test_the_timeout_is_where_the_manual_says():
    from etvk_lab.gpu.device import open_device

    assert open_device().timeout >= 60


@pytest.mark.slow
def test_the_interface_only_grows():
    """Parameters keep their places and defaults. New parameters and columns may follow.

    Only what the changelog gives an upgrade step for may go.
    """
    today = interface.describe()
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"(?m)^\|([^|]*)", changelog))
    removed = set(re.findall(r"`([\w.]+)(?:\(\))?`", first_cells))
    for record in RELEASED.glob("interface-*.json"):
        for name, items in json.loads(record.read_text()).items():
            if name.removesuffix("()") in removed:
                continue
            assert name in today
            items = [item for item in items if item not in removed or item in today[name]]
            assert [item for item in today[name] if item in items] == items, name
            if name.endswith("()"):
                added = [item for item in today[name] if item not in items]
                assert all("=" in item or "*" in item for item in added), name
                positional = [item for item in items if not item.startswith("**")]
                assert today[name][: len(positional)] == positional, name
