"""The vision rows: ResNet-50 with random weights, in fp16 and in static int8."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...base.capabilities import Limits
from ...etvk.quantizer import convert_to_int8
from ...graph.graph import Graph
from ...importers.export.trace import trace
from ...program import compile
from .timing import Measurement, Row, checked_error, torch_microseconds


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = _convolution(inputs, width, 1)
        self.spatial = _convolution(width, width, 3, stride)
        self.widen = _convolution(width, 4 * width, 1)
        # Small steps keep the activations of 16 untrained blocks in the range of trained ones.
        nn.init.constant_(self.widen.get_parameter("1.weight"), 0.25)
        keeps_shape = (inputs, stride) == (4 * width, 1)
        self.shortcut = nn.Identity() if keeps_shape else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.widen(self.spatial(self.narrow(x).relu()).relu())
        return (y + self.shortcut(x)).relu()


class ResNet(nn.Sequential):
    """Images [N, 3, H, W] to 1,000 logits. `depths` counts the blocks of each stage."""

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3)) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layers = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
            channels = 64
            for stage, depth in enumerate(depths):
                for block in range(depth):
                    stride = 2 if stage and not block else 1
                    layers.append(_Bottleneck(channels, 64 << stage, stride))
                    channels = 256 << stage
            layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
        super().__init__(*layers)
        self.eval().requires_grad_(False)


@functools.cache
def resnet_case(int8: bool, side: int = 224) -> tuple[Graph, torch.Tensor, torch.Tensor]:
    """ResNet-50's graph in fp16 or int8, an image, and the logits that PyTorch gives for it."""
    x = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    if int8:
        converted = convert_to_int8(ResNet(), (x,))
        return trace(converted, (x,)), x, converted(x)
    return trace(ResNet().half(), (x.half(),)), x.half(), ResNet()(x)


def _measure(
    int8: bool, limits: Limits, side: int, options: dict[str, Any], peer: str
) -> Measurement:
    graph, x, expected = resnet_case(int8, side)
    with compile(graph, fallback="error", limits=limits, **options) as program:
        # In int8, one result that rounds the other way moves many in the layers after it.
        error = checked_error(program(x), expected, 5e-2 if int8 else 1e-2)
        found, weights = program.profile(x), program.tensors.query("role == 'weight'")
    dtype = torch.float16 if peer == "cuda" else torch.float32
    model, image = ResNet().to(peer, dtype), x.to(peer, dtype)
    return Measurement(
        1000 * found.gpu_ms,
        1000 * found.gpu_spread_ms,
        torch_microseconds([lambda: model(image)], peer),
        error,
        int(weights.logical_bytes.sum()),
        int(found.table.flops.sum()),
    )


def resnet_rows(small: bool) -> Iterator[Row]:
    side = 32 if small else 224
    for name, int8, without in (
        ("fp16", False, ()),
        ("fp16, plain tiles", False, ("cooperative_matrix",)),
        ("int8", True, ()),
    ):
        measure = functools.partial(_measure, int8, Limits(without=frozenset(without)), side)
        yield Row(f"ResNet-50 {side} {name}", measure)
