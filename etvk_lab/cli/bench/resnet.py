"""ResNet-50 with random weights, as a benchmark's vision model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn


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
