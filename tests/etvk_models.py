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
        self.op = op or (lambda x, y, shift: shift + y * F.silu(x))
        self.y = torch.nn.Parameter(torch.linspace(-2, 2, 3).view(3, 1))
        self.dynamic = ({1: LENGTH},)

    def forward(self, x):
        return self.op(x.tanh(), self.y, 1.0).neg()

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
        total = update + x
        return total, weight * (total * torch.rsqrt(total.pow(2).mean(2, keepdim=True) + eps))

    def forward(self, x, update):
        total, normed = self.op(x, update, self.weight, 0.25)
        return total.abs(), normed

    def inputs(self, length, step=0):
        return 3 * torch.randn(2, length, 70), torch.randn(2, length, 70)


class Cached(torch.nn.Module):
    def __init__(self, op=None):
        super().__init__()
        self.op = op or self.plain
        self.register_buffer("cache", torch.zeros(20, 2, 24))
        self.dynamic = ({0: LENGTH}, {0: LENGTH}, {0: LENGTH}, None)

    @staticmethod
    def plain(k, cos, sin, cache, pos):
        a, b = k.chunk(2, -1)
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        cache[pos : pos + k.shape[0]] = torch.cat([a * cos - b * sin, b * cos + a * sin], 2)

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


class Averaged(torch.nn.Module):
    """The plain ops of `above_average`: a copy, a derived number, and a number in `where`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(9, 5))
        self.dynamic = (None,)

    def forward(self, x):
        self.average.copy_(0.9 * self.average + (1 - 0.9) * x)
        return torch.where(x > self.average, x, -7.0)

    def inputs(self, length, step=0):
        return (torch.randn(length, 5),)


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
    return Together(Gated(), Normed(), NearlyNormed(), Cached(), Averaged())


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
    importlib.import_module("above_average_etvk")
    # Many nodes with dynamic dims are slow to lower, so this model is static.
    (folder / "plain.pte").write_bytes(lowered(in_plain_ops(), texture_limits=(0, 0, 0)))
