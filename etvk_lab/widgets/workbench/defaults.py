"""The arguments that an op usually has, after an input of a given shape.

An op's test cases are odd on purpose, so a form takes from them only what is not said here.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ...base import sizes
from ...base.sizes import Shape
from ...graph.nodes import Value
from ...ops.cases import Example, tensor, weight
from ...ops.registry import Op
from .fills import Fill

CONTEXT = 128
"""The rows of a new cache or rotary table."""
TABLES: dict[str, Fill] = {"cos": "cosines", "sin": "sines", "freqs_cis": "cos and sin"}
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt"), "a positive input"),
    **dict.fromkeys(("acos", "asin", "atanh"), "an input between -1 and 1"),
    "acosh": "an input of at least 1",
    "log1p": "an input above -1",
    "xlogy": "a positive second input",
    "pow": "a positive base, unless the exponent is whole",
}
"""For the ops that give NaN on ordinary numbers."""
_CHANNELS, _CLASSES, _HEADS = 16, 10, 4


def _dimensions(op: Op, otherwise: int) -> int:
    """How many axes an op such as conv2d slides over."""
    return int(found[1]) if (found := re.search(r"(\d)d", op.short_name)) else otherwise


def usual_shape(op: Op, case: Example) -> Shape:
    """For an op's input, if the graph has none to give it."""
    if re.search("conv|pool|upsample|_pad|(batch|group)_norm", op.short_name):
        return (1, 3, *[16] * _dimensions(op, 2))
    if re.search("rotary_emb(_hf)?$|sdpa_with", op.short_name):
        return (1, 8, _HEADS, 16)
    return (1, 8, 64) if op.formula or re.search("^linear$|norm", op.short_name) else case.shape


def suits(op: Op, value: Value) -> bool:
    """False for a first input that the op's shape rule may let through, and nobody means."""
    if re.search("^__|dequantize", op.short_name) and value.dtype.is_floating_point:
        return False
    if re.search("(batch|group)_norm", op.short_name) and sizes.symbols_in(*value.shape[1:2]):
        return False
    return len(value.shape) == _dimensions(op, len(value.shape) - 2) + 2


def usual_fill(op: Op, parameter: str) -> Fill:
    if parameter in TABLES and op.short_name.endswith("_hf"):
        return "HF cosines" if parameter == "cos" else "HF sines"
    is_gain = parameter == "weight" and "norm" in op.short_name
    is_positive = is_gain or parameter == "running_var" or "scale" in parameter
    return TABLES.get(parameter, "ones" if is_positive else "random")


def usual_arguments(op: Op, case: Mapping[str, Any], first: str, shape: Shape) -> dict[str, Any]:
    """`case` is a test case's arguments, and `first` the parameter whose tensor has the shape."""
    spatial = _dimensions(op, max(len(shape) - 2, 1))
    by_name = {"dim": -1, "dim0": -2, "dim1": -1, "axis": -1, "kernel_size": [2] * spatial}
    by_name |= {"normalized_shape": list(shape[-1:]), "momentum": 0.1}
    arguments = {}
    for name, given in case.items():
        if name in by_name:
            is_listed = isinstance(given, list | tuple) and isinstance(by_name[name], int)
            arguments[name] = [by_name[name]] if is_listed else by_name[name]
        elif op.signature.parameters[name].default is inspect.Parameter.empty:
            arguments[name] = given
    own = _own_arguments(op, shape, spatial)
    if op.formula:  # pointwise
        own |= {n: replace(a, shape=shape) for n, a in arguments.items() if isinstance(a, Example)}
    arguments |= {name: own[name] for name in own if name in op.signature.parameters}
    # A tensor that stays as in the case is later changed as the real input differs from the case's.
    tensors = {name for name, argument in arguments.items() if isinstance(argument, Example)}
    if first in tensors and tensors <= {first, *own}:
        arguments[first] = replace(case[first], shape=shape)
    return arguments


def _own_arguments(op: Op, shape: Shape, spatial: int) -> dict[str, Any]:
    name, rank = op.short_name.strip("_"), len(shape)
    *leading, width = shape or (1,)
    half = sizes.divide(width, 2)
    if name.startswith("conv") and rank > spatial:
        channels = shape[-spatial - 1]
        count = max(_CHANNELS, sizes.largest(channels))
        kernel, stride, padding = weight(count, channels, *[3] * spatial), 1, 1
        if "transpose" in name:
            kernel, stride, padding = weight(channels, count, *[2] * spatial), 2, 0
        steps = {"stride": stride, "padding": padding, "dilation": 1, "output_padding": 0}
        listed = {parameter: [step] * spatial for parameter, step in steps.items()}
        return {"weight": kernel, "bias": weight(count), "groups": 1, **listed}
    if re.search("(batch|group)_norm", name) and rank > 1:
        tensors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), weight(shape[1]))
        counts = {"N": shape[0], "C": shape[1], "HxW": sizes.product(shape[2:])}
        return tensors | counts | {"num_groups": 1, "group": 1, "eps": 1e-5}
    if name.endswith("_norm"):
        return {"weight": weight(width), "bias": weight(width), "eps": 1e-5}
    if name.startswith("adaptive"):
        return {"output_size": [1] * spatial}
    if name.startswith("upsample"):
        doubled = [2 * length for length in shape[-spatial:]]
        return {"scale_factors": [2.0] * spatial} if ".vec" in op.name else {"output_size": doubled}
    if "pad" in name:
        return {"pad": [1, 1], "padding": [1, 1] * spatial}
    if re.search("^rope|rotary_emb(_hf)?$|with_kv_cache", name) and rank == 4:
        batch, length, heads = shape[:3]
        rows, kv_heads = max(CONTEXT, sizes.largest(length)), 2 if heads == _HEADS else heads
        keys = tensor(batch, length, kv_heads, width)
        cache = tensor(batch, rows, kv_heads, width, kind="state")
        table = weight(
            length if name == "apply_rotary_emb" else rows, width if "_hf" in name else half
        )
        caches = {"k": keys, "v": keys, "k_cache": cache, "v_cache": cache}
        if name.startswith("compute"):  # the scores alone, which a causal mask makes infinite
            return caches | {"is_causal": False}
        return caches | {"xk": keys, "cos": table, "sin": table, "start_pos": 0}
    outputs = width if rank > 2 else _CLASSES
    alike, is_image = tensor(*shape), rank == 4
    # Into heads, or back from them.
    viewed = [*shape[:2], shape[2] * width] if is_image else [*leading, _HEADS, width // _HEADS]
    by_op: dict[str, dict[str, Any]] = {
        "linear": {"weight": weight(outputs, width), "bias": weight(outputs)},
        "matmul": {"other": weight(width, outputs)},
        "mm": {"mat2": weight(width, outputs)},
        "bmm": {"mat2": tensor(*shape[:1], width, width)},
        "scaled_dot_product_attention": {"key": alike, "value": alike},
        "sdpa": {"k": alike, "v": alike},
        "apply_rotary_emb_interleaved": {"freqs_cis": weight(*shape[1:2], half, 2)},
        "view": {"size": viewed if is_image or width % _HEADS == 0 else [-1]},
        "flatten": {"start_dim": 1},
        "unflatten": {"sizes": [_HEADS, -1]},
        "permute": {"dims": [0, 2, 1, 3] if is_image else [*range(rank - 2), -1, -2][-rank:]},
        "cat": {"dim": 1 if is_image else -1},
        "slice": {"start": 0, "end": half},
        "narrow": {"start": 0, "length": half},
        "split": {"split_size": half},
        "split_with_sizes": {"split_sizes": [half, width - half]},
        "squeeze": {"dim": 0},
        "unbind": {"dim": min(rank - 1, 1)},
        "arange": {"start": 0, "end": 8},
        "chunk": {"chunks": 2},
        "select": {"dim": min(rank - 1, 1)},
        "expand": {"size": [2, *shape]},
        "repeat": {"repeats": [*[1] * (rank - 1), 2]},
        "flip": {"dims": [-1]},
        "roll": {"shifts": [1], "dims": [-1]},
        "clamp": {"min": 0, "max": 6} if op.name.endswith("default") else {"min": alike},
        "masked_fill": {"value": 0.0},
        "pixel_unshuffle": {"downscale_factor": 2},
        "scalar_tensor": {"s": 1.0},
        "to": {"dtype": torch.float16},
        "to_copy": {"dtype": torch.float16},
    }
    return by_op.get(name, {})
