"""A model and an example on a CUDA device trace, and the model stays where it was."""

import copy

import pytest
import torch
from torch import nn

import etvk_lab as lab
from etvk_lab.importers.export.devices import OnCpu

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
S = lab.Dim("S", max=9)


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.head = nn.Linear(4, 4, device=device), nn.Linear(4, 4, device=device)
        self.head.weight = self.layer.weight
        self.register_buffer("total", torch.zeros(4, device=device))
        self.pair = (torch.randn(4, device=device), torch.randn(8, device=device)[2:6])
        self.last, self.on_cpu = torch.zeros(4, device=device), torch.randn(4)
        self.device = torch.device(device)

    def forward(self, x):
        self.total += x.sum(0)
        last, self.last = self.last, x[0] * 2
        steps = torch.arange(x.shape[0], device=x.device)[:, None]
        y = self.head(self.layer(x)) * self.pair[0] + self.pair[1] + steps + self.total + last
        return y + self.on_cpu.to(x.device) + torch.ones(4, device=self.device)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected.detach().cpu(), rtol=1e-3, atol=1e-3)


@needs_cuda
def test_a_module_stays_on_its_device():
    model = Model("cuda")
    twin, tensors = copy.deepcopy(model), [*model.parameters(), model.total, *model.pair]
    addresses = [x.data_ptr() for x in tensors]
    program = lab.compile(lab.trace(model, torch.randn(3, 4, device="cuda"), {0: S}))
    for length in (3, 1, 9):
        x = torch.randn(length, 4, device="cuda")
        assert_same(program(x), twin(x))
    report = program.check(x)
    assert report.ok and "the traced module" in report.compared_with
    assert [x.data_ptr() for x in tensors] == addresses and all(x.is_cuda for x in tensors)
    assert model.last.is_cuda and not model.total.any() and not model.on_cpu.is_cuda


@needs_cuda
def test_a_closure_that_names_the_device():
    table, norm = torch.randn(4, device="cuda"), nn.BatchNorm1d(4).cuda().eval()

    def model(x):
        y = norm(x.cuda()) * table + torch.tensor([1.0, 2, 3, 4], device="cuda")
        return y + torch.ones(4).to("cuda:0") + x.new_ones(4).to(device=0, dtype=torch.half)

    x = torch.randn(2, 4, device="cuda")
    assert_same(lab.compile(lab.trace(model, x))(x), model(x))
    assert table.is_cuda and norm.running_mean.is_cuda


@needs_cuda
def test_a_failure_leaves_the_model_on_its_device():
    layer = nn.Linear(5, 2).cuda()
    with pytest.raises(lab.LabError):
        lab.trace(layer, torch.ones(4, device="cuda"))
    assert layer(torch.ones(5, device="cuda")).is_cuda


@needs_cuda
def test_a_program_that_was_exported_there(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.arange(2, device=x.device).to(x.dtype)

    model, x, path = Scaled(4, 2).cuda(), torch.randn(3, 4, device="cuda"), tmp_path / "model.pt2"
    exported = torch.export.export(model, (x,))
    torch.export.save(exported, path)
    for graph in (lab.trace(exported), lab.load(path)):
        program = lab.compile(graph)
        assert_same(program(x), model(x))
        assert program.check(x).ok
    assert model.weight.is_cuda


@needs_cuda
def test_a_write_to_an_input_there_is_not_lost():
    x = torch.ones(3, device="cuda")
    program = lab.compile(lab.trace(lambda x: x.add_(1) * 2, x))
    with pytest.raises(lab.LabError, match="not on the CPU"):
        program(x)


def test_every_way_to_name_a_device_gives_the_cpu():
    def model(x):
        with OnCpu():
            y = x.cuda() + x.to("cuda") + x.to(torch.device("cuda"), torch.half) + x.to(device=0)
            return y + torch.ones(3, device="cuda:1") + torch.tensor([1, 2, 3], device="cuda")

    x = torch.ones(3)
    assert lab.compile(lab.trace(model, x))(x).tolist() == [6, 7, 8]
