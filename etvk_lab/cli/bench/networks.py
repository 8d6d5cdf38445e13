"""The network rows: encoders and image classifiers with random weights."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...etvk.pte.quantizer import convert_to_int8
from ...graph.graph import Graph
from ...importers.export.trace import trace
from ...program import compile
from .timing import NO_MATRICES, Measurement, Row, checked_error, torch_microseconds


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


class _Classifier(nn.Module):
    """One of transformers' image classifiers, by its `model_type`."""

    def __init__(self, model_type: str, depthwise_gain: float = 1, **config: Any) -> None:
        from transformers import AutoConfig, AutoModelForImageClassification

        super().__init__()
        described = AutoConfig.for_model(model_type, num_labels=1000, **config)
        with torch.device("meta"):
            self.model = AutoModelForImageClassification.from_config(described)
        # With transformers' own first weights, activations fade below the range of fp16. The gain
        # makes up for what a block's activations take away, so that the input reaches the logits.
        for name, tensor in self.to_empty(device="cpu").state_dict().items():
            if tensor.dim() > 1:
                gain = depthwise_gain if tensor.shape[1] == 1 else 1
                tensor.normal_(std=gain * tensor[0].numel() ** -0.5)
            elif name.endswith(("weight", "running_var", "layer_scale_parameter")):
                tensor.uniform_(0.8, 1.2)
            else:
                tensor.copy_(0.1 * torch.randn(tensor.shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def _encoder(layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


@functools.lru_cache(maxsize=1)
def seeded_network(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build().eval().requires_grad_(False)


@functools.lru_cache(maxsize=1)
def network_case(
    build: Callable[[], nn.Module], shape: tuple[int, ...], int8: bool = False
) -> tuple[Graph, torch.Tensor, torch.Tensor]:
    """A network's graph in fp16 or int8, an input, and what PyTorch gives for it."""
    model = seeded_network(build)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if int8:
        converted = convert_to_int8(copy.deepcopy(model), (x,))
        return trace(converted, (x,)), x, converted(x)
    return trace(copy.deepcopy(model).half(), (x.half(),)), x.half(), model(x)


def measure_network(
    build: Callable[[], nn.Module],
    shape: tuple[int, ...],
    int8: bool,
    options: dict[str, Any],
    peer: str,
) -> Measurement:
    graph, x, expected = network_case(build, shape, int8)
    with compile(graph, fallback="error", **options) as program:
        # In int8, one result that rounds the other way moves many in the layers after it.
        error = checked_error(program(x), expected, 5e-2 if int8 else 1e-2)
        found, weights = program.profile(x), program.tensors.query("role == 'weight'")
    dtype = torch.float16 if peer == "cuda" else torch.float32
    model, given = copy.deepcopy(seeded_network(build)).to(peer, dtype), x.to(peer, dtype)
    return Measurement(
        1000 * found.gpu_ms,
        1000 * found.gpu_spread_ms,
        torch_microseconds([lambda: model(given)], peer, stacked=1),
        error,
        int(weights.logical_bytes.sum()),
        int(found.table.flops.sum()),
    )


def networks(small: bool) -> dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]]:
    """By name, what builds each network and the shape of its input."""
    side, length = (32, 150) if small else (224, 1500)
    image, classifier = (1, 3, side, side), functools.partial(functools.partial, _Classifier)
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return {
        "encoder 6 layers, S=128": (functools.partial(_encoder, 6), (1, 128, 384)),
        f"encoder 4 layers, S={length}": (functools.partial(_encoder, 4), (1, length, 384)),
        f"ViT-B/16 {side}": (classifier("vit", image_size=side), image),
        f"ConvNeXt-T {side}": (classifier("convnext"), image),
        f"MobileNetV2 {side}": (classifier("mobilenet_v2", 2), image),
        f"EfficientNet-B0 {side}": (classifier("efficientnet", 4, **b0), image),
        f"ResNet-50 {side} batch 8": (ResNet, (8, *image[1:])),
        f"ResNet-50 {side}": (ResNet, image),
    }


def network_rows(small: bool) -> Iterator[Row]:
    for name, case in networks(small).items():
        measure = functools.partial(measure_network, *case, False)
        yield Row(name, measure)
    # The last is ResNet-50.
    yield Row(f"{name} (no matrices)", measure, options=NO_MATRICES)
    yield Row(f"{name} (int8)", functools.partial(measure_network, *case, True))
