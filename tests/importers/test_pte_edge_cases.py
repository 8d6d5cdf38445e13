"""Files that the lab once misread, or refused for the wrong reason.

An export takes many seconds, so they are stored. To write them, from `tests/`:

    python -m importers.test_pte_edge_cases
"""

import pytest
import torch
from pte_exports import Module, lower
from support import DATA, assert_close, on_vulkan
from torch import nn

import etvk_lab as lab

FOLDER = DATA / "pte_faults"
X = torch.linspace(-2, 2, 12).view(3, 4)
IMAGE = torch.linspace(-2, 2, 24).view(1, 2, 3, 4)


def circular_convolution():
    torch.manual_seed(0)
    layer = nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")
    return Module(lambda self, x: self.convolution(x), convolution=layer), IMAGE


def channels_last_strides():
    def forward(self, x):
        inner = x.tanh().contiguous(memory_format=torch.channels_last)
        return x.as_strided((3, 4), (4, 1)) * 2, inner.as_strided((2, 5), (1, 3), 1) * 2

    return Module(forward), IMAGE.contiguous(memory_format=torch.channels_last)


def written_clone(copy=torch.clone):
    def forward(self, x):
        y = x.tanh()
        z = copy(y)
        z[:, 1:3] *= 2
        return y, z

    return Module(forward), X


def written_product():
    """What the error about `written_clone` advises."""
    return written_clone(lambda y: y * 1)


def float8():
    scales = torch.ones(4).to(torch.float8_e4m3fn)
    return Module(lambda self, x: x.tanh() * self.scales.float(), scales=scales), X


def returned_twice():
    def forward(self, x):
        y = x.tanh()
        return y, y.clone()

    return Module(forward), X


def counting():
    def forward(self, x):
        self.count.add_(x)
        return self.count * 2

    return Module(forward, count=torch.zeros(3, 4)), X


def norm_in_fp16():
    """The squares overflow a half."""
    torch.manual_seed(0)
    return nn.RMSNorm(96).eval(), 500 + torch.randn(2, 96)


RIGHT = [circular_convolution, channels_last_strides, written_product]
REFUSED = {
    written_clone: r"writes into part of its clone\. Write y \* 1",
    float8: "dtype float8_e4m3fn",
    returned_twice: r"output count.*y and y\.clone",
    counting: "output count.*alias_buffer_mutations",
}


@pytest.mark.parametrize("make", RIGHT)
def test_a_file_gives_its_models_results(make):
    model, x = make()
    with on_vulkan(lab.load(FOLDER / f"{make.__name__}.pte")) as program:
        assert_close(program(x), model(x))


@pytest.mark.parametrize("make", REFUSED)
def test_a_file_is_refused_for_its_true_cause(make):
    with pytest.raises(lab.LabError, match=REFUSED[make]):
        lab.load(FOLDER / f"{make.__name__}.pte")


@pytest.mark.parametrize("fuse", [True, False])
def test_a_force_fp16_file_passes_only_if_it_is_right(fuse):
    model, x = norm_in_fp16()
    program = lab.compile(lab.load(FOLDER / "norm_in_fp16.pte"), fuse=fuse)
    assert program.check(x).ok == torch.allclose(program(x), model(x), 1e-2)


if __name__ == "__main__":
    for make in (*RIGHT, *REFUSED, norm_in_fp16):
        model, x = make()
        options = {"force_fp16": True} if make is norm_in_fp16 else None
        lower(FOLDER / f"{make.__name__}.pte", torch.export.export(model, (x,)), options)
