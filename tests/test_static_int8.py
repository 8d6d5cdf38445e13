"""Static int8 models, from .pte files and traced, against the converted PT2E model."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_eagerly

import etvk_lab as lab

FILES = Path(__file__).parent / "data" / "static_int8"


def recorded(name):
    """A file's graph, an input, and what the converted model gave for it."""
    arrays = np.load(FILES / f"{name}.npz")
    x, expected = (torch.from_numpy(arrays[key]) for key in ("input0", "output0"))
    return lab.load(FILES / f"{name}.pte"), x, expected


@pytest.mark.parametrize("name", ["int8_convnet", "int8_linear"])
@pytest.mark.parametrize("with_executorch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cpu_fallback_matches_the_converted_model(name, with_executorch):
    """ExecuTorch's own reference reads a convolution's weights in another order than it writes."""
    if with_executorch:
        importlib.import_module("executorch.backends.vulkan.custom_ops_lib")
    graph, x, expected = recorded(name)
    assert torch.equal(run_eagerly(graph, [x])[0], expected)
