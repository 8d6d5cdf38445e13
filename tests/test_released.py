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
from support import ROOT, as_list, assert_close, on_vulkan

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


STATEFUL_OPTIONS = {
    "precision": None,
    "attention": "staged",
    "reuse_memory": False,
    "weight_storage": "texture",
    "layouts": {"even": lab.Layout("texture", "height", {0: 4})},
    "limits": lab.Limits(max_buffer_bytes=1 << 20, max_threads=128, without={"fp16", "subgroups"}),
}


def assert_calls_as_recorded(program, name, calls):
    recorded = np.load(RELEASED / f"{name}.npz")
    for call in range(calls):
        inputs, outputs = (
            [recorded[key] for key in sorted(recorded) if key.startswith(f"call_{call}_{part}")]
            for part in ("input", "output")
        )
        found = program(*(x if x.ndim else int(x) for x in inputs))
        assert_close(as_list(found), list(map(torch.from_numpy, outputs)))


@pytest.mark.parametrize("suffix", ["etvk", "pickle"])
def test_state_and_derived_sizes_open_whole(suffix):
    file = RELEASED / f"stateful.{suffix}"
    if suffix == "etvk":
        graph = lab.load(file)
    else:
        graph, limits = pickle.loads(file.read_bytes())
        assert limits == lab.Limits.named("android-15")
    length = lab.Dim("S", max=6, min=2)
    assert [value.shape for value in graph.inputs] == [(length, 4), (2 * length + 1, 4), ()]
    assert (graph.options, graph.saved_sizes) == (STATEFUL_OPTIONS, {"S": 3, "pos": 2})
    assert_calls_as_recorded(on_vulkan(graph), "stateful", 3)


def test_int8_and_bfloat16_open_whole():
    graph = lab.load(RELEASED / "narrow.etvk")
    assert (graph["bytes"].dtype, graph["gains"].dtype) == (torch.int8, torch.bfloat16)
    assert graph.options == {"limits": lab.Limits.named("android-2025")}
    assert_calls_as_recorded(on_vulkan(graph), "narrow", 1)


def test_a_saved_folder_of_shaders_opens(tmp_path):
    graph = lab.load(RELEASED / "edited.etvk")
    assert graph.options == {"shaders": "edits", "storage": "texture"}
    assert_calls_as_recorded(on_vulkan(graph, shaders=tmp_path), "edited", 1)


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
            # A parameter that was required may gain a default.
            required = {item for item in items if "=" not in item}
            today_items = [
                item.partition("=")[0] if item.partition("=")[0] in required else item
                for item in today[name]
            ]
            items = [item for item in items if item not in removed or item in today_items]
            assert [item for item in today_items if item in items] == items, name
            if name.endswith("()"):
                added = [item for item in today_items if item not in items]
                assert all("=" in item or "*" in item for item in added), name
                positional = [item for item in items if not item.startswith("**")]
                assert today_items[: len(positional)] == positional, name
