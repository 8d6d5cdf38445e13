"""Models around the ops of `prototypes.py`. Run as a script, it lowers them with no lab present.

python etvk_models.py FOLDER    # the folder that the ops were exported to
"""

import gc
import importlib
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

LENGTH = torch.export.Dim("S", min=1, max=9)


class Gated(torch.nn.Module):
    def __init__(self, op=None):
        super().__init__()
        self.op = op or (lambda x, y, shift: F.silu(x) * y + shift)
        self.y = torch.nn.Parameter(torch.linspace(-2, 2, 3).view(3, 1))
        self.dynamic = ({1: LENGTH},)

    def forward(self, x):
        return self.op(x.tanh(), self.y, 1.5).neg()

    def inputs(self, length, step=0):
        return (3 * torch.randn(2, length, 3, 7),)


class Normed(torch.nn.Module):
    def __init__(self, op=None):
        super().__init__()
        self.op = op or self.plain
        self.weight = torch.nn.Parameter(torch.linspace(-2, 2, 70))
        self.dynamic = ({1: LENGTH}, {1: LENGTH})

    @staticmethod
    def plain(x, update, weight, eps):
        total = x + update
        return total, total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight

    def forward(self, x, update):
        total, normed = self.op(x, update, self.weight, 0.25)
        return total.abs(), normed

    def inputs(self, length, step=0):
        return 3 * torch.randn(2, length, 70), torch.randn(2, length, 70)


class Cached(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op
        self.register_buffer("cache", torch.zeros(20, 2, 24))
        self.dynamic = ({0: LENGTH}, {0: LENGTH}, {0: LENGTH}, None)

    def forward(self, k, cos, sin, position):
        pos = position[0].item()
        torch._check(cos.shape[0] == k.shape[0])
        torch._check(sin.shape[0] == k.shape[0])
        torch._check(pos >= 0)
        torch._check(pos + k.shape[0] <= 20)
        self.op(k, cos, sin, self.cache, pos)
        return self.cache.neg()

    def inputs(self, length, step=0):
        tables = torch.randn(2, length, 12)
        return 3 * torch.randn(length, 2, 24), *tables, torch.tensor([5 * step])


class NearlyNormed(Normed):
    """The ops of `add_norm`, along another dim. It must not be taken for it."""

    @staticmethod
    def plain(x, update, weight, eps):
        total = x + update
        return total, total * torch.rsqrt(total.pow(2).mean(0, keepdim=True) + eps) * weight


class Layers(torch.nn.Module):
    """`linear_gelu` twice in a row, at a higher rank than its example's, and two near misses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        widths = [(10, 7), (7, 12), (12, 5)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in widths)
        self.dynamic = ({1: LENGTH},)

    def forward(self, x):
        first, second, third = self.layers
        x = F.gelu(second(F.gelu(first(x))))
        return F.gelu(F.linear(x, third.weight)), F.gelu(third(x), approximate="tanh")

    def inputs(self, length, step=0):
        return (3 * torch.randn(2, length, 10),)


class Capped(torch.nn.Module):
    """`capped` with a number of its own, and two near misses, whose `erf` must stay on the CPU."""

    dynamic = (None,)

    def forward(self, x):
        cases = [(0.1, 1 - 0.1, 0.5), (0.1, 0.8, 0.5), (0.1, 1 - 0.1, 0.50001)]
        return tuple((torch.erf(a * x) * b).clamp(max=most) for a, b, most in cases)

    def inputs(self, length, step=0):
        return (9 * torch.randn(4, 5),)


class Together(torch.nn.Module):
    """Models side by side, since each lowering costs seconds however small it is."""

    def __init__(self, *models):
        super().__init__()
        self.models = torch.nn.ModuleList(models)

    def forward(self, *inputs):
        outputs, rest = [], iter(inputs)
        for model in self.models:
            results = model(*(next(rest) for _ in model.dynamic))
            outputs += results if isinstance(results, tuple) else [results]
        return tuple(outputs)

    def inputs(self, length, step=0):
        return tuple(x for model in self.models for x in model.inputs(length, step))


def calling(gate, add_norm, rope_cache):
    return Together(Gated(gate), Normed(add_norm), Cached(rope_cache))


def in_plain_ops():
    return Together(Gated(), Normed(), NearlyNormed(), Capped(), Layers())


def lowered(model, shapes=None, **options):
    from executorch.backends.vulkan import VulkanPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    program = torch.export.export(model, model.inputs(9), dynamic_shapes=shapes)
    partitioner = VulkanPartitioner(options)
    # The check cannot follow a slice at a run-time position, so language models go without it.
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
    return edge.to_executorch().buffer


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in conftest.py
    folder = Path(sys.argv[1])
    sys.modules["etvk_lab"] = None  # so that importing it fails
    sys.path.append(str(folder))
    names = "gate", "add_norm", "rope_cache"
    model = calling(*(getattr(importlib.import_module(f"{n}_etvk"), n) for n in names))
    shapes = tuple(dims for part in model.models for dims in part.dynamic)
    (folder / "called.pte").write_bytes(lowered(model, (shapes,)))
    for name in ("linear_gelu", "capped"):
        importlib.import_module(f"{name}_etvk")
    # Many nodes with dynamic dims are slow to lower, so only the last model has one.
    model = in_plain_ops()
    *others, last = (dims for part in model.models for dims in part.dynamic)
    shapes = (*[None] * len(others), last)
    (folder / "plain.pte").write_bytes(lowered(model, (shapes,), texture_limits=(0, 0, 0)))
