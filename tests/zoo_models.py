"""The small models that `model_zoo.py` runs, each with its calls and their right outputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from decoders import TINY, TOKENS, with_noise
from pte_exports import Module
from torch import nn

import etvk_lab as lab
from etvk_lab.etvk.pte.quantizer import convert_to_int8

MODELS = {}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ONE_LAYER = SMALL | {"num_hidden_layers": 1, "intermediate_size": 48}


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


def from_config(kind, auto=transformers.AutoModel, **fields):
    """Transformers' own weights are so small that a wrong branch hides beside its residual."""
    net = with_noise(auto.from_config(transformers.AutoConfig.for_model(kind, **fields)))
    for weight in net.parameters():
        if weight.dim() > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
    return net


def images(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def hidden(net):
    return Module(lambda self, *inputs: self.net(*inputs).last_hidden_state, net=net)


def language_model(kind, **fields):
    """Without a cache, on a batch of two with a dynamic length."""
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    net = from_config(kind, vocab_size=99, use_cache=False, **special | fields)
    calls = [(torch.randint(99, (2, length)),) for length in (7, 16, 2)]
    return traced(hidden(net), *calls, dynamic=(({1: dim("S", 16, 2)},),))


def text_encoder(encoder, longest=24):
    def call(length):
        mask = (torch.arange(length) < max(1, length - 2)).long()[None]
        return torch.randint(3, 90, (1, length)), mask

    length = {1: dim("S", longest)}
    return traced(hidden(encoder), call(9), call(longest), call(1), dynamic=((length, length),))


def vision(net, size=32):
    return traced(hidden(net), (torch.randn(1, 3, size, size),))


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
    return traced(hidden(net), (torch.randn(1, 10, 30),))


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
    calls = [(torch.randn(1, length),) for length in (81, 200, 40)]
    length = torch.export.Dim.DYNAMIC(min=40, max=200)
    return traced(hidden(net), *calls, dynamic=(({1: length},),))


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


@model
def efficientnet():
    stages = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24]}
    stages |= {"strides": [1, 2], "num_block_repeats": [1, 1], "expand_ratios": [1, 6]}
    scale = {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320}
    return vision(from_config("efficientnet", **stages, **scale), 33)


@model
def convnext_v2_batch():
    net = from_config("convnextv2", num_stages=2, hidden_sizes=[6, 10], depths=[1, 1])
    return traced(hidden(net), *images((2, 3, 24, 40)))


@model
def swin():
    fields = {"embed_dim": 12, "depths": [2, 1], "num_heads": [2, 3], "window_size": 3}
    return vision(from_config("swin", **fields, image_size=24, patch_size=2), 24)


@model
def vit_dynamic_batch():
    net = from_config("vit", **ONE_LAYER, image_size=24, patch_size=8)
    calls = images((2, 3, 24, 24), (3, 3, 24, 24), (1, 3, 24, 24))
    return traced(hidden(net), *calls, dynamic=(({0: dim("B", 3)},),))


@model
def vit_fp16():
    net = from_config("vit", **ONE_LAYER, image_size=24, patch_size=8).half()
    return traced(hidden(net), (torch.randn(1, 3, 24, 24).half(),), tolerance=1e-2)


@model
def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 12], "strides": [4, 2]}
    stages |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    auto = transformers.AutoModelForSemanticSegmentation
    net = from_config("segformer", auto, num_encoder_blocks=2, decoder_hidden_size=10, **stages)
    return traced(Module(lambda self, x: self.net(x).logits, net=net), *images((1, 3, 40, 24)))


@model
def gpt2():
    return language_model("gpt2", n_embd=24, n_layer=1, n_head=2, n_positions=16)


@model
def bloom():
    return language_model("bloom", hidden_size=24, n_layer=1, n_head=3)


@model
def gpt_neox():
    return language_model("gpt_neox", **ONE_LAYER)


@model
def gemma2():
    fields = {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 4}
    return language_model("gemma2", **ONE_LAYER, **fields, attn_implementation="eager")


@model
def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    return text_encoder(from_config("deberta-v2", **ONE_LAYER, **relative, vocab_size=99))


@model
def clip_text():
    net = from_config("clip_text_model", **ONE_LAYER, vocab_size=99, bos_token_id=1, eos_token_id=2)
    module = Module(lambda self, ids: F.normalize(self.net(ids).pooler_output), net=net)
    return traced(module, (torch.randint(99, (3, 7)),))


@model
def t5_with_decoder():
    def forward(self, source, target):
        return self.net(source, decoder_input_ids=target, use_cache=False).last_hidden_state

    sizes = {"d_model": 20, "d_kv": 6, "d_ff": 28, "num_layers": 1, "num_heads": 3}
    net = from_config("t5", **sizes, vocab_size=99, feed_forward_proj="gated-gelu")
    lengths = ((7, 5), (12, 9), (3, 2))
    calls = [tuple(torch.randint(99, (1, n)) for n in pair) for pair in lengths]
    dynamic = (({1: dim("S", 12, 2)}, {1: dim("T", 9, 2)}),)
    return traced(Module(forward, net=net), *calls, dynamic=dynamic)


@model
def cross_attention_decoder():
    def forward(self, x, memory, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.net(x, memory, causal, memory_key_padding_mask=padding, tgt_is_causal=True)

    def call(length, frames):
        padding = torch.arange(frames) >= torch.tensor([[frames], [frames - 1]])
        return torch.randn(2, length, 18), torch.randn(2, frames, 18), padding

    net, frames = nn.TransformerDecoderLayer(18, 3, 22, batch_first=True), {1: dim("T", 11, 2)}
    dynamic = (({1: dim("S", 8, 2)}, frames, frames),)
    return traced(wrapped(forward, net=net), call(5, 7), call(8, 11), call(2, 3), dynamic=dynamic)


@model
def wav2vec2():
    front = {"conv_dim": (6, 6), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
    net = from_config("wav2vec2", **ONE_LAYER, **front, **positions)
    length = torch.export.Dim.DYNAMIC(min=60, max=300)
    return traced(hidden(net), *images((1, 133), (1, 300), (1, 60)), dynamic=(({1: length},),))


@model
def bidirectional_gru():
    net = nn.GRU(5, 7, batch_first=True, bidirectional=True)
    module = wrapped(lambda self, x: self.net(x)[0].log_softmax(-1), net=net)
    return traced(module, *images((3, 3, 5)))


@model
def streaming_lstm():
    def forward(self, x):
        h, c = self.cell(x, (self.h, self.c))
        self.h.copy_(h)
        self.c.copy_(c)
        return self.out(h).sigmoid()

    parts = {"cell": nn.LSTMCell(5, 7), "out": nn.Linear(7, 1)}
    module = wrapped(forward, **parts, h=torch.zeros(2, 7), c=torch.randn(2, 7))
    return traced(module, *images(*[(2, 5)] * 4))


@model
def ring_buffer():
    def forward(self, x):
        self.frames.index_copy_(0, self.count % 3, x)
        self.count.add_(1)
        self.average.lerp_(x, 0.25)
        return self.frames.sum(0) / self.count.clamp(max=3) - self.average

    state = {"frames": torch.zeros(3, 5), "average": torch.zeros(1, 5)}
    module = Module(forward, **state, count=torch.zeros(1, dtype=torch.int64))
    return traced(module, *images(*[(1, 5)] * 5))


@model
def vocoder():
    def forward(self, mel):
        x = self.up(F.leaky_relu(self.first(F.pad(mel, (3, 3), "reflect")), 0.1))
        x = x + self.dilated(x + (x * self.alpha).sin() ** 2 / self.alpha)
        return self.last(F.elu(x)).tanh()

    parts = {
        "first": nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 10, 7)),
        "up": nn.ConvTranspose1d(10, 6, 8, 4, 2),
        "dilated": nn.Conv1d(6, 6, 3, dilation=3, padding=3),
        "last": nn.Conv1d(6, 1, 7, padding=3),
        "alpha": torch.rand(1, 6, 1) + 0.5,
    }
    calls = images((1, 5, 9), (1, 5, 20), (1, 5, 4))
    return traced(wrapped(forward, **parts), *calls, dynamic=(({2: dim("T", 20, 4)},),))


@model
def temporal_convolutions_batch():
    net = nn.Sequential(
        *(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(3, 6, 3, dilation=2), nn.BatchNorm1d(6)),
        *(nn.ReLU(), nn.Conv1d(6, 6, 3, 2, groups=6), nn.PReLU(6), nn.Conv1d(6, 10, 1)),
        *(nn.MaxPool1d(2), nn.Conv1d(10, 4, 3, groups=2), nn.AdaptiveAvgPool1d(1)),
    )
    return traced(with_noise(net), *images((3, 3, 29)))


@model
def mel_front_end():
    def forward(self, wave):
        parts = self.basis(wave.unfold(-1, 16, 8) * self.window)
        power = parts[..., :9] ** 2 + parts[..., 9:] ** 2
        mel = (power @ self.filters).clamp(min=1e-10).log10()
        return torch.maximum(mel, mel.max() - 8), power.sum(-1), power.mean(1)

    parts = {"window": torch.hann_window(16), "filters": torch.rand(9, 5)}
    module = wrapped(forward, basis=nn.Linear(16, 18, bias=False), **parts)
    return traced(module, (torch.randn(2, 88) * 8000,))  # as 16-bit samples are


@model
def super_resolution():
    def forward(self, x):
        detail = F.pixel_shuffle(self.last(self.act(self.first(x))), 3)
        return (detail + F.interpolate(x, scale_factor=3, mode="bilinear")).clamp(0, 1)

    parts = {"first": nn.Conv2d(3, 10, 5, padding=2), "last": nn.Conv2d(10, 27, 3, padding=1)}
    calls = images((1, 3, 7, 9), (1, 3, 12, 12), (1, 3, 2, 3))
    dynamic = (({2: dim("H", 12, 2), 3: dim("W", 12, 2)},),)
    return traced(wrapped(forward, act=nn.PReLU(10), **parts), *calls, dynamic=dynamic)


@model
def style_transfer():
    net = nn.Sequential(
        *(nn.ReflectionPad2d(2), nn.Conv2d(3, 6, 5, 2), nn.InstanceNorm2d(6, affine=True)),
        *(nn.ReLU(), nn.ConvTranspose2d(6, 5, 3, 2, 1, 1), nn.InstanceNorm2d(5), nn.Mish()),
        *(nn.PixelUnshuffle(2), nn.Conv2d(20, 3, 3, padding="same"), nn.Tanh()),
    )
    module = wrapped(lambda self, x: self.net(x.permute(0, 3, 1, 2) / 255), net=net)
    return traced(module, (torch.randint(256, (1, 14, 18, 3), dtype=torch.uint8),))


@model
def segmentation_head():
    def forward(self, x):
        y = F.max_pool2d(self.first(x).relu(), 3, 2, ceil_mode=True)
        pooled = self.pooled(F.adaptive_avg_pool2d(y, 1)).expand_as(y)
        smooth = F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)
        y = self.last(torch.cat([self.atrous(y), pooled, smooth], 1))
        logits = F.interpolate(y, x.shape[2:], mode="bilinear", align_corners=True)
        return logits.argmax(1), logits.softmax(1)

    parts = {
        "first": nn.Conv2d(3, 6, 3),
        "atrous": nn.Conv2d(6, 5, 3, padding=3, dilation=3),
        "pooled": nn.Conv2d(6, 6, 1),
        "last": nn.Conv2d(17, 7, 1),
    }
    return traced(wrapped(forward, **parts), *images((1, 3, 22, 27)))


@model
def yolo_head():
    def forward(self, x):
        first, second = F.silu(self.stem(x)).chunk(2, 1)
        y = self.head(torch.cat([first, second, F.max_pool2d(second, 5, 1, 2)], 1))
        bins, classes = y.flatten(2).split([24, 3], 1)
        sides = self.expectation(bins.view(1, 4, 6, -1).transpose(1, 2).softmax(1))[:, 0]
        rows, columns = torch.meshgrid(*(torch.arange(n) + 0.5 for n in y.shape[2:]), indexing="ij")
        centres = torch.stack([columns, rows]).view(1, 2, -1)
        return torch.cat([centres - sides[:, :2], centres + sides[:, 2:], classes.sigmoid()], 1)

    parts = {"stem": nn.Conv2d(3, 10, 3, 2, 1), "head": nn.Conv2d(15, 27, 1)}
    module = wrapped(forward, expectation=nn.Conv2d(6, 1, 1, bias=False), **parts)
    calls = images((1, 3, 10, 14), (1, 3, 16, 16), (1, 3, 4, 6))
    return traced(module, *calls, dynamic=(({2: 2 * dim("H", 8, 2), 3: 2 * dim("W", 8, 2)},),))


@model
def shufflenet_block():
    def forward(self, x):
        kept, changed = self.stem(x).chunk(2, 1)
        x = F.channel_shuffle(torch.cat([kept, self.branch(changed)], 1), 2)
        weights = torch.cat([x.mean(1, True), x.amax(1, True)], 1)
        return (x * self.spatial(weights).sigmoid()).amax((2, 3))

    branch = nn.Sequential(nn.Conv2d(7, 7, 3, 1, 1, groups=7), nn.BatchNorm2d(7), nn.ReLU6())
    parts = {"stem": nn.Conv2d(3, 14, (1, 3), (2, 1)), "spatial": nn.Conv2d(2, 1, 7, padding=3)}
    return traced(wrapped(forward, branch=branch, **parts), *images((1, 3, 13, 11)))


@model
def diffusion_block():
    def forward(self, x, step):
        angles = step[:, None].float() * (-torch.arange(4) * 2.3).exp()
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1))
        scale, shift = time[:, :, None, None].chunk(2, 1)
        x = F.silu(self.norm(x) * (1 + scale) + shift)
        q, k, v = self.project(x).flatten(2).chunk(3, 1)
        weights = torch.einsum("bci,bcj->bij", q, k).softmax(-1)
        return x + torch.einsum("bij,bcj->bci", weights, v).reshape(x.shape)

    parts = {"time": nn.Linear(8, 12), "norm": nn.GroupNorm(3, 6), "project": nn.Conv2d(6, 18, 1)}
    return traced(wrapped(forward, **parts), (torch.randn(2, 6, 3, 5), torch.tensor([981, 20])))


@model
def flow_warp():
    def forward(self, image, other):
        flow = self.flow(torch.cat([image, other, other.roll(1, 3), other.flip(2)], 1))
        grid = F.affine_grid(torch.eye(2, 3)[None], image.shape, True) + flow.permute(0, 2, 3, 1)
        modes = ("border", "zeros")
        return [F.grid_sample(image, grid, padding_mode=m, align_corners=True) for m in modes]

    module = wrapped(forward, flow=nn.Conv2d(12, 2, 3, padding=1))
    return traced(module, (torch.randn(1, 3, 7, 9), torch.randn(1, 3, 7, 9)))


@model
def keypoints():
    def forward(self, x):
        heat = self.head(x)
        places = heat.flatten(2).argmax(-1)
        peaks = (F.max_pool2d(heat, 3, 1, 1) == heat) * heat
        soft = heat.flatten(2).softmax(-1).view_as(heat).sum(2) @ torch.arange(9.0)
        return places // 9, places % 9, peaks, soft

    return traced(wrapped(forward, head=nn.Conv2d(3, 5, 3)), *images((1, 3, 9, 11)))


@model
def recommender():
    def forward(self, dense, ids, history):
        rows = [self.dense(dense), self.table(history).mean(1), *self.table(ids).unbind(1)]
        features = torch.stack(rows, 1)
        first, second = torch.triu_indices(4, 4, 1)
        pairs = (features @ features.mT)[:, first, second]
        return self.top(torch.cat([rows[0], pairs], 1)).squeeze(1).sigmoid()

    parts = {"dense": nn.Linear(3, 6), "table": nn.Embedding(20000, 6), "top": nn.Linear(12, 1)}
    calls = [
        (torch.randn(n, 3), torch.randint(20000, (n, 2)), torch.randint(20000, (n, 5)))
        for n in (3, 9, 1)
    ]
    return traced(wrapped(forward, **parts), *calls, dynamic=(({0: dim("B", 9)},) * 3,))


@model
def mixture_of_experts():
    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        gates = (F.one_hot(chosen, 5) * (weights / weights.sum(-1, True))[..., None]).sum(-2)
        inner = F.silu(torch.einsum("bsd,edh->bseh", x, self.up))
        return torch.einsum("bseh,ehd,bse->bsd", inner, self.down, gates)

    parts = {"router": nn.Linear(6, 5), "up": torch.randn(5, 6, 7), "down": torch.randn(5, 7, 6)}
    calls = images((1, 5, 6), (1, 9, 6), (1, 2, 6))
    return traced(wrapped(forward, **parts), *calls, dynamic=(({1: dim("S", 9, 2)},),))


@model
def point_cloud():
    def forward(self, points):
        distances = (points[:, :, None] - points[:, None]).square().sum(-1)
        nearest = distances[0].topk(3, largest=False).indices
        edges = self.edge(points[0][nearest] - points[0][:, None]).relu().amax(1)
        return distances, edges.max(0).values, points.std(1), points.norm(dim=-1)

    calls = [(torch.randn(1, n, 3) * 300,) for n in (7, 13, 4)]  # in millimetres
    module = wrapped(forward, edge=nn.Linear(3, 10))
    return traced(module, *calls, dynamic=(({1: dim("N", 13, 4)},),))


@model
def graph_network():
    def forward(self, x, edges):
        source, target = edges
        messages = self.message(x).index_select(0, source)
        return torch.zeros_like(x).index_add(0, target, messages).relu().mean(0)

    module = wrapped(forward, message=nn.Linear(6, 6))
    return traced(module, (torch.randn(7, 6), torch.randint(7, (2, 15))))


@model
def sentence_pooling():
    def forward(self, x, mask):
        scores = self.score(x).squeeze(-1).masked_fill(mask == 0, -torch.inf).softmax(1)
        weights = mask[..., None].expand(x.shape).float()
        mean = F.normalize((x * weights).sum(1) / weights.sum(1).clamp(min=1e-9))
        return (scores[..., None] * x).sum(1), mean @ mean.T, x[:, -1], x.var(1)

    def call(batch, length):
        return torch.randn(batch, length, 10), torch.ones(batch, length).triu(-1).flip(0).int()

    axes = {0: dim("B", 4), 1: dim("S", 11, 3)}
    calls = call(3, 7), call(4, 11), call(1, 3)
    return traced(wrapped(forward, score=nn.Linear(10, 1)), *calls, dynamic=((axes, axes),))


@model
def video_block():
    def forward(self, clip):
        x = self.spatial(clip.flatten(0, 1)).unflatten(0, (1, 3))
        x = x - F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))
        return F.gelu(x).softmax(2).mean((1, 3, 4)), x.softmax(-1), x.sum(-1)

    return traced(wrapped(forward, spatial=nn.Conv2d(3, 5, 3)), *images((1, 3, 3, 7, 9)))


@model
def large_activations_fp16():
    def forward(self, x):
        return self.rms(x), self.norm(x), F.gelu(x), x.mean(-1), x.softmax(-1)

    module = wrapped(forward, rms=nn.RMSNorm(36), norm=nn.LayerNorm(36)).half()
    return traced(module, ((torch.randn(1, 5, 36) * 300).half(),), tolerance=1e-2)


@model
def tabular():
    def forward(self, x):
        x = torch.where(x.isnan(), 0, x)
        x = (x.sign() * x.abs().log1p()) ** self.powers
        return self.net(x)

    net = nn.Sequential(
        *(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.SELU(), nn.Linear(9, 10), nn.GLU()),
        *(nn.Softplus(), nn.Linear(5, 3), nn.LogSoftmax(1)),
    )
    module = wrapped(forward, net=net, powers=torch.tensor([1.0, 2, 3, 1, 2, 3, 0]))
    calls = [(torch.randn(n, 7).index_fill(1, torch.tensor(6), torch.nan),) for n in (5, 9, 1)]
    return traced(module, *calls, dynamic=(({0: dim("B", 9)},),))


@model
def text_convolutions():
    def forward(self, ids):
        x = self.table(ids).mT
        return torch.cat([self.narrow(x).relu().amax(2), self.wide(x).relu().amax(2)], 1)

    parts = {"narrow": nn.Conv1d(6, 5, 3, padding=1), "wide": nn.Conv1d(6, 5, 5, padding=2)}
    calls = [(torch.randint(99, (2, length)),) for length in (7, 16, 2)]
    module = wrapped(forward, table=nn.Embedding(99, 6), **parts)
    return traced(module, *calls, dynamic=(({1: dim("S", 16, 2)},),))


@model
def mobilenet_dynamic_size():
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 1), nn.ReLU6(), nn.Conv2d(6, 6, 3, 2, 1, groups=6), nn.Hardswish()),
        *(nn.Conv2d(6, 6, 7, 2, 3, groups=6), nn.BatchNorm2d(6), nn.Conv2d(6, 5, 1)),
    )
    sizes = {axis: torch.export.Dim.DYNAMIC(min=9, max=24) for axis in (2, 3)}
    calls = images((1, 3, 13, 17), (1, 3, 24, 24), (1, 3, 9, 10))
    return traced(with_noise(net), *calls, dynamic=(sizes,))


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
