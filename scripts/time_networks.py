"""Times networks beyond those of `./lab bench`, and the wait for their first compile.

    python scripts/time_networks.py [PART OF A NAME ...]

The wait is a cold one only if XDG_CACHE_HOME names an empty folder, and each network has its own
process: the lab and the drivers keep compiled shaders there, and networks share some.
Swin-T needs torchvision.
"""

import argparse
import functools
import time

import torch
from torch import nn
from torch.nn import functional

import etvk_lab as lab
from etvk_lab.cli.bench.networks import measure_network, network_case


def normed_convolution(inputs, outputs):
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = normed_convolution(inputs, outputs)
        self.second = normed_convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.shortcut(x) + self.second(self.first(x))


class UNet(nn.Module):
    """One level of a diffusion model's UNet, with the narrower images' levels inside it."""

    def __init__(self, inputs, width, *deeper):
        super().__init__()
        self.down = nn.Sequential(ResidualBlock(inputs, width), ResidualBlock(width, width))
        self.inner = deeper and nn.Sequential(
            nn.Conv2d(width, width, 3, 2, 1),
            UNet(width, *deeper),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(deeper[0], width, 3, 1, 1),
        )
        joined = 2 * width if deeper else width
        self.up = nn.Sequential(ResidualBlock(joined, width), ResidualBlock(width, width))

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([self.inner(x), x], 1) if self.inner else x)


def unet():
    levels = UNet(128, 128, 256, 512)
    return nn.Sequential(nn.Conv2d(4, 128, 3, 1, 1), levels, normed_convolution(128, 4))


class DilatedBlock(nn.Module):
    def __init__(self, width, size, dilation):
        super().__init__()
        self.dilated = nn.Conv1d(width, width, size, 1, size // 2 * dilation, dilation)
        self.plain = nn.Conv1d(width, width, size, 1, size // 2)

    def forward(self, x):
        y = self.dilated(functional.leaky_relu(x, 0.1))
        return x + self.plain(functional.leaky_relu(y, 0.1))


def vocoder():
    layers, width = [nn.Conv1d(80, 512, 7, 1, 3)], 512
    for factor in (8, 8, 2, 2):
        upsample = nn.ConvTranspose1d(width, width // 2, 2 * factor, factor, factor // 2)
        width //= 2
        blocks = (DilatedBlock(width, *shape) for shape in ((3, 1), (7, 3), (11, 5)))
        layers += [nn.LeakyReLU(0.1), upsample, *blocks]
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, 1, 3), nn.Tanh())


class WhisperEncoder(nn.Module):
    def __init__(self):
        from transformers import WhisperConfig, WhisperModel

        super().__init__()
        heads = {"encoder_attention_heads": 8, "decoder_attention_heads": 8}
        config = WhisperConfig(d_model=512, encoder_layers=6, encoder_ffn_dim=2048, **heads)
        self.encoder = WhisperModel(config).encoder

    def forward(self, x):
        return self.encoder(x).last_hidden_state


def activated_convolution(inputs, outputs, size):
    layer = nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), layer)


class DenseBlock(nn.ModuleList):
    def __init__(self, inputs, depth):
        super().__init__(
            nn.Sequential(activated_convolution(width, 128, 1), activated_convolution(128, 32, 3))
            for width in range(inputs, inputs + 32 * depth, 32)
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet():
    layers = [nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    width = 64
    for depth in (6, 12, 24):
        wide = width + 32 * depth
        layers += [DenseBlock(width, depth), activated_convolution(wide, wide // 2, 1)]
        layers.append(nn.AvgPool2d(2))
        width = wide // 2
    layers += [DenseBlock(width, 16), nn.BatchNorm2d(1024), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 1000))


def swin():
    from torchvision.models import swin_t

    return swin_t()


IMAGE = (1, 3, 224, 224)
NETWORKS = {
    "UNet": (unet, (1, 4, 64, 64)),
    "vocoder": (vocoder, (1, 80, 400)),
    "Whisper-base encoder": (WhisperEncoder, (1, 80, 3000)),
    "DenseNet-121": (densenet, IMAGE),
    "depthwise 7x7": (functools.partial(nn.Conv2d, 192, 192, 7, 1, 3, 1, 192), (1, 192, 56, 56)),
    "Swin-T": (swin, IMAGE),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("only", nargs="*", default=[""])
    words = parser.parse_args().only
    peer = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{lab.devices()}\nbeside PyTorch on {peer}")
    for name, case in NETWORKS.items():
        if not any(word.lower() in name.lower() for word in words):
            continue
        graph = network_case(*case, False)[0]
        for storage in ("buffer", "texture"):
            start = time.perf_counter()
            lab.compile(graph, storage=storage).close()
            wait = time.perf_counter() - start
            found = measure_network(*case, False, {"storage": storage}, peer)
            print(
                f"{name:22}{storage:9}compiled in {wait:4.1f} s, {found.microseconds:9,.1f} µs, "
                f"{found.microseconds / found.torch_microseconds:.2f} of PyTorch's time"
            )


if __name__ == "__main__":
    main()
