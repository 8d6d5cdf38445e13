"""Models that exercise the `.pte` format, and the call that lowers them with ExecuTorch.

`python tests/pte_exports.py [NAME...]` writes the installed ExecuTorch's fixtures to tests/data.
"""

import copy
import importlib.metadata
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from llama_export import export_llama
from torch import nn
from torch.export import Dim
from torch.nn import functional as F


def lower(path, programs, options=None, partitioned=True, config=None, blocked=None, **how):
    """`programs` is an exported program, or a dict of them by method."""
    from executorch import exir
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    edge = exir.to_edge_transform_and_lower(
        programs,
        partitioner=[VulkanPartitioner(options, blocked)] * partitioned,
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        **how,
    )
    program = edge.to_executorch(exir.ExecutorchBackendConfig(**(config or {})))
    Path(path).write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(Path(path).parent))
    return path


class Module(nn.Module):
    """`forward(self, *inputs)` as a module. Tensors among the parts become its buffers."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@dataclass
class Sample:
    """A model, with the inputs of successive calls. The first are the example for export."""

    model: nn.Module
    calls: list
    dynamic: tuple | None = None
    options: dict = field(default_factory=dict)
    blocked: list | None = None
    tolerance: float = 1e-4

    def write(self, path):
        """Export it, and return (inputs, PyTorch's outputs) for each call."""
        twin = copy.deepcopy(self.model)
        dynamic = self.dynamic and (self.dynamic,)
        program = torch.export.export(self.model, self.calls[0], dynamic_shapes=dynamic)
        lower(path, program, self.options, blocked=self.blocked)
        steps = []
        for inputs in self.calls:
            with torch.no_grad():
                results = torch.utils._pytree.tree_leaves(twin(*inputs))
            steps.append((inputs, [result.clone() for result in results]))
        return steps


SAMPLES = {}


def sample(make):
    def seeded():
        torch.manual_seed(0)
        return make()

    SAMPLES[make.__name__] = seeded
    return seeded


def _four_bit(model, group, activations=False):
    from torchao import quantization as ao

    how = {"weight_dtype": torch.int4}
    if activations:
        config = ao.Int8DynamicActivationIntxWeightConfig(
            weight_granularity=ao.PerGroup(group), **how
        )
    else:
        config = ao.IntxWeightOnlyConfig(granularity=ao.PerGroup(group), **how)
    ao.quantize_(model, config, lambda part, _: isinstance(part, nn.Linear | nn.Embedding))
    return model


@sample
def tour():
    """Dynamic shapes, an embedding, several delegates, and CPU calls with state between them."""

    def forward(self, tokens, scale):
        x = self.norm(self.table(tokens)) * scale.unsqueeze(-1)
        x = self.out(F.gelu(x).cumsum(1))
        self.total.copy_(torch.atan2(x.sum(1), self.total))
        return x.softmax(-1), self.total.cumsum(0)

    parts = {"table": nn.Embedding(11, 12), "norm": nn.LayerNorm(12), "out": nn.Linear(12, 5)}
    calls = [(torch.randint(11, (2, n)), torch.randn(2, n)) for n in (5, 9, 1)]
    return Sample(
        Module(forward, total=torch.zeros(2, 5), **parts), calls, ({1: Dim("S", max=9)},) * 2
    )


@sample
def images():
    """Three dynamic dims through convolutions, with channels that are not."""

    def forward(self, x):
        x = F.max_pool2d(F.hardswish(self.norm(self.conv(x))), 3, 1, 1)
        return self.out(torch.cat([x, -x], 1).mean((2, 3)))

    parts = {"conv": nn.Conv2d(3, 6, 3), "norm": nn.BatchNorm2d(6), "out": nn.Linear(12, 3)}
    dims = {0: Dim("B", max=3), 2: Dim("H", min=5, max=12), 3: Dim("W", min=5, max=12)}
    calls = [(torch.randn(2, 3, 9, 7),), (torch.randn(1, 3, 5, 12),)]
    return Sample(Module(forward, **parts), calls, (dims,))


@sample
def two_lengths():
    """Two dims with one bound that must stay apart, beside a static dim of that size too."""

    def forward(self, q, k, v):
        return (self.project(q) @ k.T).softmax(-1) @ v

    first, second = Dim("A", max=8), Dim("B", max=8)
    calls = [(torch.randn(a, 8), torch.randn(b, 8), torch.randn(b, 3)) for a, b in [(3, 5), (8, 2)]]
    dynamic = ({0: first}, {0: second}, {0: second})
    return Sample(Module(forward, project=nn.Linear(8, 8)), calls, dynamic)


@sample
def half_encoder():
    """force_fp16, with casts at every delegate's edges and a mask beyond the range of a half."""

    def forward(self, x):
        x = self.layer(x)
        return torch.where(x > 2, torch.full_like(x, -1e9), x).softmax(-1)

    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, activation="gelu")
    calls = [(torch.randn(2, 5, 16),)]
    return Sample(Module(forward, layer=layer), calls, options={"force_fp16": True}, tolerance=2e-2)


@sample
def aliased_state():
    """A buffer that the delegate itself keeps, and that does not start at zero."""

    def forward(self, x):
        self.average.copy_(self.average * 0.5 + self.project(x))
        return self.average * 2

    model = Module(forward, average=torch.randn(3, 5), project=nn.Linear(4, 5))
    calls = [(torch.randn(3, 4),) for _ in range(3)]
    return Sample(model, calls, options={"alias_buffer_mutations": True})


@sample
def cpu_calls():
    """Out variants with dtypes, lists and two results, and int64 that crosses into a delegate."""

    def forward(self, x, n):
        y = torch.erf(x.tanh()).view(4, 6).cumsum(0)
        top, place = y.view(2, 12).max(1)
        wide = torch.atan2(y, self.grid).view(3, 8)
        return top, place + 1, wide.prod(1), n.cumsum(0, dtype=torch.float32) * 1.0, n * 2

    calls = [(torch.randn(2, 3, 4), torch.arange(-2, 3))]
    model = Module(forward, grid=torch.randn(4, 6))
    return Sample(model, calls, options={"texture_limits": (1, 1, 1)})


@sample
def static_views():
    """Such a view between CPU calls is no call in the file. Nor is the read of a mutable buffer."""
    from executorch.exir.dialects._ops import ops

    def forward(self, x):
        self.seen.copy_(x.tanh().view(2, 6).cumsum(1).view(12).atan2(self.seen))
        return self.seen.view(4, 3).cumsum(0)

    calls, blocked = [(torch.randn(3, 4),) for _ in range(3)], [ops.edge.aten.view_copy.default]
    return Sample(Module(forward, seen=torch.zeros(12)), calls, blocked=blocked)


@sample
def unused_input():
    """The delegate gets the target of the copy, which the exporter then finds no use for."""

    def forward(self, x):
        return x.cumsum(0)[:2].cumsum(1).copy_(x[1:].tanh()) * 2

    return Sample(Module(forward), [(torch.randn(3, 4),)])


@sample
def four_bit_tied():
    """An output layer that shares the embedding's table, and sizes that the exporter pads."""

    def forward(self, tokens):
        return self.out(self.back(self.narrow(self.table(tokens)).relu()))

    parts = {"table": nn.Embedding(20, 64), "out": nn.Linear(64, 20)}
    parts |= {"narrow": nn.Linear(64, 32), "back": nn.Linear(32, 64, bias=False)}
    parts["out"].weight = parts["table"].weight
    calls = [(torch.randint(14, (1, n)),) for n in (6, 1)]
    return Sample(_four_bit(Module(forward, **parts), 32), calls, ({1: Dim("S", max=8)},))


@sample
def dynamic_8_bit():
    model = Module(lambda self, x: self.out(x), out=nn.Linear(36, 12))
    calls = [(torch.randn(1, n, 36),) for n in (7, 1)]
    return Sample(_four_bit(model, 12, activations=True), calls, ({1: Dim("S", max=8)},))


def save_steps(path, steps):
    arrays = {
        f"step{step}_{side}_{index}": tensor.numpy()
        for step, pair in enumerate(steps)
        for side, tensors in zip(("input", "output"), pair, strict=True)
        for index, tensor in enumerate(tensors)
    }
    np.savez_compressed(path, **arrays)


def write_llama(path):
    flags = ["-qmode", "8da4w", "-G", "32", "-E", "4,32"]
    model, steps = export_llama(path, *flags, n_layers=1, hidden_dim=64, vocab_size=16), []
    for position, tokens in {0: [5, 15, 0, 9], 4: [2], 5: [7, 7]}.items():
        inputs = torch.tensor([tokens]), torch.tensor([position])
        with torch.no_grad():
            steps.append((inputs, [model(inputs[0], {"input_pos": inputs[1]})]))
    return steps


if __name__ == "__main__":
    release = importlib.metadata.version("executorch").partition("+")[0]
    folder = Path(__file__).parent / "data" / f"executorch-{release}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or [*SAMPLES, "llama"]:
        write = write_llama if name == "llama" else SAMPLES[name]().write
        save_steps(folder / f"{name}.npz", write(folder / f"{name}.pte"))
