"""The elements of the constants that the editor makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, cast, get_args

import torch

from ...base.errors import LabError, check_choice
from ...models.decoder import rotary_angles

Table = Literal["cosines", "sines", "HF cosines", "HF sines", "cos and sin"]
"""For rotary embeddings. Hugging Face's hold each angle twice, and the last holds pairs."""
Fill = Literal["random", "ones", "zeros", Table]
TABLES, FILLS = get_args(Table), get_args(Fill)
_MAX_ELEMENTS = 2**28  # a slip of a finger should not exhaust the host's memory


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise LabError(
            f"A constant would have {math.prod(shape):,} elements. "
            "Make one that large in Python, with g.constant."
        )


def _new_generator() -> torch.Generator:
    """No two constants are equal, and the user's own seed is left alone."""
    generator = torch.Generator()
    generator.seed()
    return generator


def filled(fill: Fill, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    check_choice("fill", fill, FILLS)
    _check_size(shape)
    if fill in ("ones", "zeros"):
        return torch.full(shape, fill == "ones", dtype=dtype)
    if not dtype.is_floating_point:
        return torch.randint(2, shape, generator=_new_generator()).to(dtype)
    if fill in TABLES:
        return _table(fill, shape).to(dtype)
    scale = max(math.prod(shape[1:]), 1) ** -0.5  # so that a layer keeps its input's magnitude
    return (torch.randn(shape, generator=_new_generator()) * scale).to(dtype)


def _table(fill: Fill, shape: Sequence[int]) -> torch.Tensor:
    rank = 3 if fill == "cos and sin" and len(shape) > 2 else 2
    is_paired = fill not in ("cosines", "sines")
    if len(shape) < 2 or (is_paired and math.prod(shape[1 - rank :]) % 2):
        width = "an even width" if is_paired else "a width"
        raise LabError(f"A table of {fill} has a row for each position, and {width}.")
    count = math.prod(shape[1 - rank :]) // (2 if is_paired else 1)
    angles = rotary_angles(shape[-rank], 10000 ** -(torch.arange(count) / count))
    if fill == "cos and sin":
        table = torch.stack((angles.cos(), angles.sin()), -1)
    else:
        table = angles.cos() if fill.endswith("cosines") else angles.sin()
        table = table.repeat(1, 2) if is_paired else table
    return table.reshape(shape[-rank:]).expand(shape).contiguous()


def fill_of(data: torch.Tensor) -> Fill:
    """The fill that is most like a constant's elements."""
    if not data.numel() or data.is_complex():
        return "random"
    first = data[(0,) * (data.dim() - 1)]
    for number, fill, table in ((1, "ones", "cosines"), (0, "zeros", "sines")):
        if not (first == number).all():
            continue
        if (data == number).all():
            return cast(Fill, fill)
        if data.dim() == 2 and data.is_floating_point() and data.abs().max() <= 1:
            half = data.shape[1] // 2
            return cast(Fill, f"HF {table}" if data[:, :half].equal(data[:, half:]) else table)
    return "random"


def resized(data: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Elements of the same kind in another shape, of the same rank."""
    if (fill := fill_of(data)) != "random":
        return filled(fill, shape, data.dtype)
    _check_size(shape)
    if not data.is_floating_point():  # few integers are valid as indices or quantized weights
        picks = torch.randint(data.numel(), shape, generator=_new_generator())
        return data.flatten()[picks]
    spread, mean = torch.std_mean(data.float().nan_to_num(0, 0, 0), correction=0)
    drawn = torch.randn(shape, generator=_new_generator()) * spread + mean
    return (drawn.abs() if data.min() > 0 else drawn).to(data.dtype)  # a variance stays positive
