"""Files that the installed ExecuTorch exports as the tests run."""

import pytest
import torch
from llama_export import export_llama
from pte_exports import SAMPLES, Module, lower
from support import as_list, assert_close, on_vulkan
from torch import nn

import etvk_lab as lab

pytestmark = pytest.mark.slow
X = torch.linspace(-2, 2, 12).view(3, 4)


def exported(forward, **parts):
    return torch.export.export(Module(forward, **parts), (X,))


@pytest.mark.large
@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, tmp_path):
    sample, path = SAMPLES[name](), tmp_path / "sample.pte"
    calls = sample.write(path)
    for storage in ("buffer", "texture", "exported"):
        with on_vulkan(lab.load(path), storage=storage) as program:
            for inputs, outputs in calls:
                assert_close(as_list(program(*inputs)), outputs, sample.tolerance)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (["--vulkan-force-fp16", "-qmode", "4w", "-G", "32", "-E", "4,32"], 2e-2),
        pytest.param([], 1e-4, marks=pytest.mark.large),
        pytest.param(["--vulkan-force-fp16"], 2e-2, marks=pytest.mark.large),
        pytest.param(["-qmode", "8da4w", "-G", "32", "-E", "8,0"], 2e-2, marks=pytest.mark.large),
    ],
)
def test_export_llama(flags, tolerance, tmp_path):
    model, position = export_llama(tmp_path / "llama.pte", *flags, n_layers=1), 0
    with on_vulkan(lab.load(tmp_path / "llama.pte")) as program, torch.no_grad():
        for tokens in ([5, 71, 0, 9, 33], [2], [40, 41]):
            inputs = torch.tensor([tokens]), torch.tensor([position])
            expected = model(inputs[0], {"input_pos": inputs[1]})
            assert_close(program(*inputs), expected, tolerance)
            position += len(tokens)


def test_methods_and_external_constants(tmp_path):
    torch.manual_seed(0)
    layer, grid = nn.Linear(4, 5), torch.randn(3, 5)
    methods = {
        "encode": exported(lambda self, x: self.layer(x).atan2(self.grid), layer=layer, grid=grid),
        "decode": exported(lambda self, x: x.tanh()),
    }
    path = lower(
        tmp_path / "two.pte",
        methods,
        {"external_constants_max_data_bytes": 1 << 20},
        config={"external_constants": True},
        constant_methods={"get_length": 7},
    )
    data = sorted(tmp_path.glob("*.ptd"))
    assert len(data) == 2
    expected = {"encode": layer(X).atan2(grid), "decode": X.tanh()}
    for method, result in expected.items():
        with on_vulkan(lab.load(path, data, method)) as program:
            assert_close(program(X), result)
    with on_vulkan(lab.load(path, data, "get_length")) as program:
        assert program() == 7


def test_a_file_without_delegates_says_how_to_export(tmp_path):
    path = lower(tmp_path / "cpu.pte", exported(lambda self, x: x.tanh()), partitioned=False)
    with pytest.raises(lab.LabError, match="no delegate.*VulkanPartitioner"):
        lab.load(path)
