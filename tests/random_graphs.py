"""Seeded random graphs, and random options to compile them with."""

import math
import random

import torch
from support import LAYOUTS

import etvk_lab as lab
from etvk_lab.base import sizes

S = lab.Dim("S", max=9)
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 12)
MOVES = []


def move(applies=lambda x: True, floats=True, exact=False, weight=1):
    """A way to grow a graph from a value. An `exact` move rounds nothing."""

    def register(function):
        def accepts(x):
            return (x.dtype.is_floating_point or not floats) and applies(x)

        MOVES.extend([(function, accepts, exact)] * weight)
        return function

    return register


def is_static(*lengths):
    return all(isinstance(length, int) for length in lengths)


def has_axes(x):
    return len(x.shape) > 0


def has_features(x):
    return has_axes(x) and is_static(x.shape[-1])


def is_image(x):
    return len(x.shape) in (3, 4) and is_static(x.shape[1])


class Grower(random.Random):
    def __init__(self, seed, steps=8):
        super().__init__(seed)
        self.graph = lab.Graph()
        self.dtype = self.choice([torch.float32] * 4 + [torch.float16])
        shape = [self.choice(LENGTHS) for _ in range(self.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 5]))]
        if shape and self.random() < 0.5:
            shape[self.randrange(len(shape))] = S
        self.values = [self.graph.input("x", shape, self.dtype)]
        # Only these may meet a comparison: rounding could flip it for the others.
        self.exact = set(self.values)
        while len(self.values) <= steps:
            x = self.choice(self.values[-2:] if self.random() < 0.8 else self.values)
            function, accepts, exact = self.choice(MOVES)
            first = len(self.graph.nodes)
            result = function(self, x) if accepts(x) else None
            if result is not None and 0 < sizes.largest(sizes.product(result.shape)) <= 20_000:
                self.values.append(result)
                read = {value for node in self.graph.nodes[first:] for value in node.inputs}
                if exact and read.intersection(self.values) <= self.exact:
                    self.exact.add(result)
        read = {value for node in self.graph.nodes for value in node.inputs}
        self.graph.output([v for v in self.values[1:] if v not in read or self.random() < 0.15])
        self.graph.outputs = self.graph.outputs or self.values[-1:]

    def op(self, *args, **kwargs):
        return self.graph.op(*args, **kwargs)

    def data(self, shape, dtype):
        """Eighths, which every float type holds exactly, and among which ties are common."""
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        return (torch.randint(-16, 17, shape, generator=generator) / 8).to(dtype)

    def operand(self, *shape, dtype=None, scale=1):
        name, dtype = self.graph.unique_name("w"), dtype or self.dtype
        if is_static(*shape) and (scale != 1 or self.random() < 0.6):
            return self.graph.constant(name, self.data(shape, dtype) * scale)
        self.exact.add(value := self.graph.input(name, shape, dtype))
        return value

    def partner(self, x):
        """A value that broadcasts to `x`."""
        alike = [v for v in self.values if (v.shape, v.dtype) == (x.shape, x.dtype)]
        if self.random() < 0.5:
            return self.choice(alike)
        shape = x.shape[self.randint(0, len(x.shape)) :]
        return self.operand(*(n if self.random() < 0.7 else 1 for n in shape), dtype=x.dtype)

    def axis(self, x):
        return self.randrange(-len(x.shape), len(x.shape))

    def flag(self):
        return self.random() < 0.5

    def inputs(self, length):
        shapes = (sizes.evaluate_shape(v.shape, {"S": length}) for v in self.graph.inputs)
        return [self.data(s, v.dtype) for s, v in zip(shapes, self.graph.inputs, strict=True)]

    def options(self):
        options = {**self.choice(LAYOUTS), "fuse": self.random() < 0.7, "reuse_memory": self.flag()}
        options["precision"] = self.choice([None, None, "fp16"])
        if self.graph.dims and self.flag():
            options["pad"] = {"S": self.choice([2, 3, 4, 16])}
        options["layouts"] = {
            v.name: lab.Layout(
                **self.choice(LAYOUTS),
                pad={self.axis(v): self.choice([1, 3, 8])} if v.shape else {},
            )
            for v in self.sample(self.values, self.choice([0, 0, 1, 3]))
        }
        limits = [
            {"without": set(self.sample(["fp16", "int8", "subgroups", "cooperative_matrix"], 2))},
            {"max_workgroup_count": 8, "max_texture_extent": 8},
        ]
        options["limits"] = lab.Limits(**self.choice([{}, {}, *limits]))
        return options | {"weight_storage": self.choice(["buffer", "texture"])}


@move(weight=3)
def activation(g, x):
    return g.op(g.choice(["relu", "neg", "abs", "sigmoid", "tanh", "silu", "gelu", "clone"]), x)


@move(weight=4)
def arithmetic(g, x):
    operands = g.sample([x, g.partner(x)], 2) if g.random() < 0.8 else [x, 0.75]
    return g.op(g.choice(["add", "sub", "mul"]), *operands)


@move(exact=True, weight=2)
def comparison(g, x):
    other = g.partner(x)
    if x in g.exact and (other in g.exact or other.kind == "constant"):
        mask = g.op(g.choice(["gt", "le", "eq"]), x, other)
        return mask if g.flag() else g.op("where", mask, x, g.partner(x))


@move(floats=False, exact=True, weight=2)
def cast(g, x):
    if not x.dtype.is_floating_point:
        return g.op("_to_copy", x, dtype=g.dtype)
    if x in g.exact:
        return g.op("_to_copy", x, dtype=g.choice([torch.bool, torch.int32, torch.int64]))


@move(floats=False, exact=True, weight=2)
def reshape(g, x):
    lengths = g.sample(x.shape, len(x.shape)) if g.flag() else list(x.shape)
    start = g.randint(0, len(lengths))
    end = g.randint(start, len(lengths))
    return g.op("view", x, [*lengths[:start], math.prod(lengths[start:end]), *lengths[end:]])


@move(has_axes, floats=False, exact=True, weight=3)
def permute(g, x):
    return g.op("permute", x, g.sample(range(len(x.shape)), len(x.shape)))


@move(has_axes, floats=False, exact=True, weight=2)
def cut(g, x):
    axis = g.axis(x)
    if g.random() < 0.3:
        return g.op("select", x, axis, g.choice([0, -1]))
    start = g.randrange(x.shape[axis]) if is_static(x.shape[axis]) else 0
    return g.op("slice", x, axis, start, g.choice([None, start + 4]), g.choice([1, 1, 2]))


@move(lambda x: len(x.shape) < 6, floats=False, exact=True)
def expand(g, x):
    return g.op("expand", x, [g.choice([1, 3]), *(4 if n == 1 else n for n in x.shape)])


@move(has_axes, floats=False, exact=True, weight=3)
def rearrange(g, x):
    axis = g.axis(x)
    match g.randrange(4):
        case 0:
            shape = list(x.shape)
            shape[axis] = g.choice(LENGTHS)
            return g.op("cat", g.sample([x, x, g.operand(*shape, dtype=x.dtype)], 2), axis)
        case 1:
            return g.op("constant_pad_nd", x, [g.randrange(4), g.randrange(4)], 1)
        case 2:
            return g.op("flip", x, [axis])
        case 3 if is_static(x.shape[axis]):
            return g.op("index_select", x, axis, torch.tensor(g.choices(range(x.shape[axis]), k=5)))


@move(has_axes, floats=False, weight=3)
def reduction(g, x):
    axes = g.sample(range(len(x.shape)), g.randint(1, min(2, len(x.shape))))
    names = ["sum", "amax", "amin", "mean" if x.dtype.is_floating_point else "any"]
    return g.op(g.choice(names), x, axes, g.flag())


@move(has_axes, exact=True)
def place_of_extreme(g, x):
    return g.op(g.choice(["argmax", "argmin"]), x, g.axis(x), g.flag()) if x in g.exact else None


@move(has_axes, weight=2)
def along_an_axis(g, x):
    return g.op(g.choice(["softmax", "log_softmax", "cumsum"]), x, g.axis(x))


# A large epsilon keeps nearly constant rows from magnifying rounding errors.
@move(has_features, weight=2)
def row_norm(g, x):
    length = x.shape[-1]
    if g.flag():
        return g.op("et_vk.rms_norm", x, g.operand(length), 0.5)
    return g.op("layer_norm", x, [length], g.operand(length), g.operand(length), 0.5)


@move(is_image)
def channel_norm(g, x):
    channels = x.shape[1]
    weight, bias, mean = (g.operand(channels) for _ in range(3))
    if g.flag():
        return g.op("group_norm", x, math.gcd(channels, 4), weight, bias, 0.5)
    variance = g.data([channels], g.dtype).abs()
    return g.op("batch_norm", x, weight, bias, mean, variance, False, 0.1, 0.5, False)


@move(has_features, weight=4)
def linears(g, x):
    depth, columns, biased = x.shape[-1], g.choice(LENGTHS), g.flag()
    results = [
        g.op("linear", x, g.operand(columns, depth, scale=1 / depth), bias)
        for bias in [g.operand(columns) if biased else None for _ in range(g.choice([1, 1, 2]))]
    ]
    if len(results) == 1:
        return results[0]
    return g.op("mul", g.op("silu", results[0]), results[1]) if g.flag() else g.op("cat", results)


@move(lambda x: len(x.shape) >= 2, weight=2)
def matmul(g, x):
    batch = x.shape[g.randint(0, len(x.shape) - 2) : -2]
    if g.flag():
        return g.op("matmul", g.operand(*batch, g.choice(LENGTHS), x.shape[-2]), x)
    return g.op("matmul", x, g.operand(*batch, x.shape[-1], g.choice(LENGTHS)))


@move(lambda x: len(x.shape) == 4 and has_features(x))
def attention(g, x):
    keys, values = (g.operand(*x.shape) if g.flag() else x for _ in range(2))
    return g.op("scaled_dot_product_attention", x, keys, values, is_causal=g.flag(), scale=0.1)


@move(is_image, weight=4)
def convolution(g, x):
    channels, rank = x.shape[1], len(x.shape) - 2
    groups = g.choice([1, 1, math.gcd(channels, 2), channels])
    filters, transposed = groups * g.choice([1, 2, 5]), g.random() < 0.25
    kernel, stride, dilation = (
        [g.choice(n) for _ in range(rank)] for n in ([1, 3], [1, 2], [1, 2])
    )
    padding = [size // 2 * d for size, d in zip(kernel, dilation, strict=True)]
    ends = (channels, filters // groups) if transposed else (filters, channels // groups)
    weight = g.operand(*ends, *kernel, scale=groups / channels / math.prod(kernel))
    bias = g.operand(filters) if g.flag() else None
    y = g.op("convolution", x, weight, bias, stride, padding, dilation, transposed, [0], groups)
    return channel_norm(g, y) if g.random() < 0.3 else y


@move(lambda x: len(x.shape) == 4, weight=2)
def resample(g, x):
    match g.randrange(5):
        case 0:
            return g.op("max_pool2d", x, 3, g.choice([1, 2]), 1, 1, g.flag())
        case 1:
            return g.op("avg_pool2d", x, [3, 2], g.choice([1, 2]), 1, g.flag(), g.flag())
        case 2:
            return g.op("adaptive_avg_pool2d", x, g.choice([1, 3]))
        case 3:
            return g.op("upsample_nearest2d", x, g.choices(LENGTHS, k=2))
        case 4:
            return g.op("upsample_bilinear2d.vec", x, None, g.flag(), [2.0, 1.5])


@move(lambda x: is_static(*x.shape))
def state(g, x):
    """Reads a state before and after it is overwritten."""
    memory = g.graph.state(g.graph.unique_name("state"), x.shape, x.dtype)
    old = g.op("view", memory, list(x.shape))
    g.graph.assign(memory, x)
    return g.op("sub", memory, g.op("mul", old, 0.5))
