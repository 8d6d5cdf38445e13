"""A file with a Vulkan, an XNNPACK and another Vulkan delegate."""

import numpy as np
import pytest
import torch
from support import assert_close, on_vulkan

import etvk_lab as lab

MIXED = lab.data_file("native/mixed.pte")


def test_the_refusal_lists_the_vulkan_delegates():
    listing = r"(?s)XnnpackBackend.*delegate=0: 1 op \(aten.linear.*\[2, 8\].*delegate=1: "
    with pytest.raises(lab.LabError, match=listing):
        lab.load(MIXED)


def test_the_delegates_together_give_the_stored_output():
    stored = np.load(MIXED.with_suffix(".npz"))
    first, second = (lab.load(MIXED, delegate=n) for n in (0, 1))
    between = on_vulkan(first)(stored["input_0"]).sigmoid()  # XNNPACK's part
    assert_close(on_vulkan(second)(between), torch.from_numpy(stored["output_0"]))
    assert set(second.delegates.values()) == {1}


def test_a_delegate_of_a_plain_file_opens_too():
    graph = lab.load(lab.data_file("pte/cpu_fallback.pte"), delegate=1)
    assert [node.op.short_name for node in graph.nodes] == ["linear", "tanh"]


@pytest.mark.parametrize("delegate", [2, -1, True, "0"])
def test_a_delegate_that_does_not_exist_is_refused(delegate):
    with pytest.raises(lab.LabError, match="has 2 Vulkan delegates"):
        lab.load(MIXED, delegate=delegate)
