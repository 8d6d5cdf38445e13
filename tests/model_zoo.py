"""Runs small models of ordinary kinds through `lab.native`, against eager PyTorch.

    python tests/model_zoo.py --runner path/to/executor_runner [--only bert mistral]

It needs a runner with the Vulkan back end, and so is no part of CI. It prints a line for each
model, and fails unless each is right, or wrong at a node that `check` names.
"""

import argparse
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from decoders import TINY, TOKENS, with_noise
from pte_exports import Module
from torch import nn
from torch.utils import _pytree as pytree

import etvk_lab as lab
from etvk_lab.etvk.pte.quantizer import convert_to_int8
from etvk_lab.measure.comparison import relative_error

MODELS = {}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


class Entry(NamedTuple):
    graph: lab.Graph
    calls: list
    """Consecutive calls, each with its inputs and its right outputs."""
    tolerance: float = 2e-3  # ET-VK's GELU is always the tanh approximation


def model(build):
    MODELS[build.__name__] = build
    return build


def dim(name, most, least=1):
    return torch.export.Dim(name, min=least, max=most)


def traced(module, *calls, dynamic=None, **more):
    """The first call is also the example."""
    module = module if isinstance(module, torch.fx.GraphModule) else module.eval()
    graph = lab.trace(module.requires_grad_(False), calls[0], dynamic_shapes=dynamic)
    return Entry(graph, [(inputs, module(*inputs)) for inputs in calls], **more)


def wrapped(forward, **parts):
    """A module whose inputs are one tuple, as `dynamic_shapes` sees them."""
    return with_noise(Module(forward, **parts))


def from_config(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **fields)
    return with_noise(transformers.AutoModel.from_config(config))


def text_encoder(encoder, longest=24):
    def call(length):
        mask = (torch.arange(length) < max(1, length - 2)).long()[None]
        return torch.randint(3, 90, (1, length)), mask

    module = Module(lambda self, ids, mask: self.net(ids, mask).last_hidden_state, net=encoder)
    length = {1: dim("S", longest)}
    return traced(module, call(9), call(longest), call(1), dynamic=((length, length),))


def vision(net, size=32):
    module = Module(lambda self, x: self.net(x).last_hidden_state, net=net)
    return traced(module, (torch.randn(1, 3, size, size),))


@model
def bert():
    return text_encoder(from_config("bert", **SMALL, intermediate_size=48, vocab_size=99))


@model
def roberta():
    return text_encoder(from_config("roberta", **SMALL, intermediate_size=48, vocab_size=99))


@model
def t5_encoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    return text_encoder(from_config("t5", **sizes, vocab_size=99).encoder)


@model
def dinov2():
    return vision(from_config("dinov2", **SMALL, image_size=28, patch_size=7), 28)


@model
def whisper_encoder():
    sizes = {"d_model": 32, "encoder_ffn_dim": 48, "num_mel_bins": 10, "max_source_positions": 15}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    net = from_config("whisper", **sizes, **heads, encoder_layers=2, decoder_layers=1).encoder
    module = Module(lambda self, x: self.net(x).last_hidden_state, net=net)
    return traced(module, (torch.randn(1, 10, 30),))


@model
def resnet():
    return vision(from_config("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]))


@model
def convnext():
    return vision(from_config("convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]))


@model
def mobile_block():
    def forward(self, x):
        y = self.depthwise(F.hardswish(self.expand(x)))
        y = y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1)))
        return self.head(self.grouped(F.relu6(y)).mean((2, 3))).softmax(-1)

    parts = {
        "expand": nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12)),
        "depthwise": nn.Conv2d(12, 12, 5, 2, 2, groups=12),
        "gate": nn.Conv2d(12, 12, 1),
        "grouped": nn.Conv2d(12, 6, 3, groups=2),
        "head": nn.Linear(6, 5),
    }
    return traced(wrapped(forward, **parts), (torch.randn(1, 3, 17, 19),))


@model
def unet():
    def forward(self, x):
        skip = F.silu(self.norm(self.first(x)))
        low = F.relu(self.middle(F.max_pool2d(skip, 2)))
        up = F.interpolate(low, scale_factor=2) + self.up(low)
        up = up + F.interpolate(low, size=skip.shape[2:], mode="bilinear")
        return self.last(torch.cat([skip, up], 1))

    parts = {
        "first": nn.Conv2d(3, 8, 3, padding=1),
        "norm": nn.GroupNorm(2, 8),
        "middle": nn.Conv2d(8, 6, 3, padding=1),
        "up": nn.ConvTranspose2d(6, 6, 2, 2),
        "last": nn.Conv2d(14, 2, 1),
    }
    calls = [(torch.randn(1, 3, *size),) for size in ((10, 14), (32, 32), (4, 6))]
    dynamic = (({2: 2 * dim("H", 16, 2), 3: 2 * dim("W", 16, 2)},),)
    return traced(wrapped(forward, **parts), *calls, dynamic=dynamic)


@model
def detector_head():
    def forward(self, x):
        boxes, classes = self.head(x).flatten(2).mT.split([4, 3], -1)
        scores, labels = classes.sigmoid().max(-1)
        best, places = scores.topk(5)
        chosen = boxes.gather(1, places[..., None].expand(-1, -1, 4))
        return chosen.exp(), best, labels.gather(-1, places)

    return traced(wrapped(forward, head=nn.Conv2d(5, 7, 3)), (torch.randn(1, 5, 9, 11),))


@model
def streaming_convolution():
    def forward(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[:, :, -2:])
        return self.mix(self.conv(window).relu())

    module = wrapped(forward, conv=nn.Conv1d(3, 6, 3), mix=nn.Conv1d(6, 2, 1))
    module.register_buffer("past", torch.randn(1, 3, 2))
    return traced(module, *[(torch.randn(1, 3, 5),) for _ in range(4)])


@model
def conformer():
    def forward(self, x):
        x = self.attention(x)
        y = self.depthwise(F.glu(self.expand(self.norm(x).mT), 1))
        return x + self.project(F.silu(self.batch_norm(y))).mT

    parts = {
        "attention": nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        "norm": nn.LayerNorm(16),
        "expand": nn.Conv1d(16, 32, 1),
        "depthwise": nn.Conv1d(16, 16, 5, padding=2, groups=16),
        "batch_norm": nn.BatchNorm1d(16),
        "project": nn.Conv1d(16, 16, 1),
    }
    calls = [(torch.randn(1, length, 16),) for length in (7, 20, 2)]
    return traced(wrapped(forward, **parts), *calls, dynamic=(({1: dim("T", 20, 2)},),))


@model
def wav2vec2_conformer():
    front = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3)}
    fields = SMALL | front | {"num_hidden_layers": 1, "conv_depthwise_kernel_size": 5}
    net = from_config("wav2vec2-conformer", **fields, intermediate_size=48, max_source_positions=40)
    module = Module(lambda self, x: self.net(x).last_hidden_state, net=net)
    calls = [(torch.randn(1, length),) for length in (81, 200, 40)]
    length = torch.export.Dim.DYNAMIC(min=40, max=200)
    return traced(module, *calls, dynamic=(({1: length},),))


@model
def lstm():
    module = wrapped(lambda self, x: self.net(x)[0], net=nn.LSTM(5, 6, batch_first=True))
    return traced(module, (torch.randn(2, 3, 5),))


@model
def static_int8():
    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    calls = [(torch.randn(1, 4, height, 9),) for height in (7, 16, 4)]
    dynamic = ({2: dim("H", 16, 4)},)
    converted = convert_to_int8(net, calls[0], dynamic_shapes=dynamic)
    return traced(converted, *calls, dynamic=dynamic, tolerance=2e-2)


@model
def dynamic_int8():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    net, inputs = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).eval(), (torch.randn(3, 16),)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(net, inputs).module(), quantizer)
    prepared(*inputs)
    return traced(convert_pt2e(prepared), inputs, tolerance=2e-2)


def decoder(family, weights="fp32", quantize_embeddings=False, **fields):
    """Two tokens at a time, since a runner keeps state only between calls of one shape."""

    def build():
        special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        config = transformers.AutoConfig.for_model(family, **TINY | special | fields)
        graph = lab.llama(config, 16, 8, weights, quantize_embeddings)
        with lab.compile(graph) as program:  # tests/models holds this to transformers
            steps = [(TOKENS[:, pos : pos + 2], pos) for pos in range(0, 10, 2)]
            calls = [(inputs, program(*inputs)) for inputs in steps]
        return Entry(graph, calls, 1e-3 if weights == "fp32" else 3e-2)

    return build


_SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
MODELS |= {
    "llama": decoder("llama"),
    "llama_fp16": decoder("llama", "fp16"),
    "llama_int4": decoder("llama", "int4", True),
    "mistral": decoder("mistral", sliding_window=3),
    "qwen2": decoder("qwen2"),
    "qwen3": decoder("qwen3", head_dim=16),
    "smollm3": decoder("smollm3", no_rope_layers=[1, 0]),
    "phi3": decoder("phi3", partial_rotary_factor=0.75),
    "gemma3": decoder("gemma3_text", "fp16", head_dim=16, **_SLIDING),
}


def run(name, runner):
    """The outcome, and what there is to say about it."""
    torch.manual_seed(0)
    graph, calls, tolerance = MODELS[name]()
    try:
        with lab.native(graph, runner) as program:
            on_cpu = program.support.query("runs_on == 'cpu'")["node"]
            for inputs, expected in calls:
                pairs = zip(*map(pytree.tree_leaves, (program(*inputs), expected)), strict=True)
                error = max(relative_error(found, right) for found, right in pairs)
                if not error < tolerance:
                    program.reset()
                    report = program.check(*inputs)
                    return "wrong" if report.ok else "named", f"error {error:.2g}. {report!r}"
            return "right", f"on the CPU: {', '.join(on_cpu) or 'nothing'}"
    except lab.LabError as error:
        return "fails", str(error)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", required=True)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args(words)
    warnings.simplefilter("ignore")
    counts = Counter()
    for name in arguments.only:
        outcome, detail = run(name, arguments.runner)
        counts[outcome] += 1
        print(f"{outcome:6}{name}: {detail}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["fails"])


if __name__ == "__main__":
    sys.exit(main())
