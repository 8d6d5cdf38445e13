"""Rotary position embeddings: ET-VK's, Hugging Face's and Cadence's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from ..base import dtypes, sizes
from ..base.sizes import Size
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .cases import Case, tensor, weight
from .registry import FLOAT_ROWS, Need, Operand, Spec, register
from .row_kernels import power_of_two

Pair = tuple[torch.Tensor, torch.Tensor]
Pairing = Literal["neighbours", "halves", "neighbours_to_halves"]
MAX_NORMED_DEPTH = 512
"""A head's norm takes a thread for each texel, and every device has 128 to a workgroup."""


def _rotate_neighbours(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Pair:
    a, b = x[..., 0::2].float(), x[..., 1::2].float()
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)


def _interleaved(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return torch.stack(_rotate_neighbours(x, cos, sin), -1).flatten(-2)


def apply_rotary_emb(
    xq: torch.Tensor, xk: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Pair:
    return _interleaved(xq, cos, sin), _interleaved(xk, cos, sin)


def apply_rotary_emb_hf(
    xq: torch.Tensor, xk: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, start_pos: int = 0
) -> Pair:
    cos, sin = (table.narrow(-2, start_pos, xq.shape[1]).unsqueeze(-2) for table in (cos, sin))
    width = cos.shape[-1]

    def rotate_head(x: torch.Tensor) -> torch.Tensor:
        first, second = x[..., :width].float().chunk(2, -1)
        rotated = x[..., :width].float() * cos + torch.cat((-second, first), -1) * sin
        return torch.cat((rotated.to(x.dtype), x[..., width:]), -1)

    return rotate_head(xq), rotate_head(xk)


def rope(
    x: torch.Tensor,
    sin: torch.Tensor,
    cos: torch.Tensor,
    pos: torch.Tensor | None = None,
    interleaved: bool = True,
) -> torch.Tensor:
    rows = torch.arange(x.shape[1]) if pos is None else pos
    sin, cos = sin.index_select(0, rows), cos.index_select(0, rows)
    pair = _rotate_neighbours(x.flatten(3), cos, sin)
    return (torch.stack(pair, -1) if interleaved else torch.cat(pair, -1)).reshape(x.shape)


def apply_rotary_emb_interleaved(x: torch.Tensor, freqs_cis: torch.Tensor) -> torch.Tensor:
    cos, sin = freqs_cis.reshape(x.shape[1], -1, 2).unbind(-1)
    return _interleaved(x.unsqueeze(2), cos, sin).squeeze(2)


def _pair_shape(
    need: Need, xq: Operand, xk: Operand, cos: Operand, sin: Operand
) -> tuple[Spec, Spec]:
    """The checks that both forms share. Tables may have a leading batch dim."""
    shapes = f"got {sizes.show_shape(xq.shape)} and {sizes.show_shape(xk.shape)}"
    message = f"xq must be [B, S, Hq, D] and xk [B, S, Hkv, D]; {shapes}"
    need(len(xq.shape) == len(xk.shape) >= 4, message)
    for axis in (*range(len(xq.shape) - 2), -1):
        need(sizes.equal(xq.shape[axis], xk.shape[axis]), message)
    need(sizes.divisible(xq.shape[-1], 2), f"D must be even; got {xq.shape[-1]}")
    need(
        cos.shape == sin.shape and len(cos.shape) in (2, 3),
        "cos and sin must be tables of one shape",
    )
    if len(cos.shape) == 3 and cos.shape[0] != 1:
        need(sizes.equal(cos.shape[0], xq.shape[-4]), "the tables' batch must be 1 or xq's")
    return Spec(xq.shape, xq.dtype), Spec(xk.shape, xk.dtype)


def _interleaved_shape(
    need: Need, xq: Operand, xk: Operand, cos: Operand, sin: Operand
) -> tuple[Spec, Spec]:
    specs = _pair_shape(need, xq, xk, cos, sin)
    wanted = (xq.shape[-3], sizes.divide(xq.shape[-1], 2))
    message = "the tables must be [S, D/2] = {}, not {}".format(
        *map(sizes.show_shape, (wanted, cos.shape))
    )
    for ours, theirs in zip(cos.shape[-2:], wanted, strict=True):
        need(sizes.equal(ours, theirs), message)
    return specs


def _hf_shape(
    need: Need, xq: Operand, xk: Operand, cos: Operand, sin: Operand, start: Size
) -> tuple[Spec, Spec]:
    specs = _pair_shape(need, xq, xk, cos, sin)
    rows, width = cos.shape[-2:]
    need(len(xq.shape) == 4, "xq must be [B, S, Hq, D]")
    need(
        sizes.divisible(width, 2) and width <= xq.shape[-1],
        "the tables' width must be even and at most D",
    )
    need(start >= 0, "start_pos must not be negative")
    need(start + xq.shape[1] <= rows, f"start_pos + S passes the {rows} rows of the tables")
    return specs


def _rope_shape(
    need: Need, x: Operand, sin: Operand, cos: Operand, pos: Any, interleaved: bool
) -> Spec:
    need(len(x.shape) in (4, 5), f"x must have rank 4 or 5; got {sizes.show_shape(x.shape)}")
    need(sizes.equal(x.shape[0], 1), f"x must have a batch of 1; got {x.shape[0]}")
    length, depth = x.shape[1], sizes.product(x.shape[3:])
    need(sizes.divisible(depth, 2), f"D must be even; got {depth}")
    message = f"sin and cos must be [T, {sizes.divide(depth, 2)}]; got {sin.type} and {cos.type}"
    need(sin.shape == cos.shape and len(sin.shape) == 2 and 2 * sin.shape[1] == depth, message)
    if pos is None:
        need(length <= sin.shape[0], f"S passes the {sin.shape[0]} rows of the tables")
    else:
        message = f"pos must be integers of shape [{length}]; got {sizes.show_shape(pos.shape)}"
        integers = len(pos.shape) == 1 and not pos.dtype.is_floating_point
        need(integers and sizes.equal(pos.shape[0], length), message)
    return Spec(x.shape, x.dtype)


def rotation_operands(
    batch: Sequence[Size],
    cos: View,
    sin: View,
    pairing: Pairing,
    norms: Mapping[str, Sequence[Any]],
) -> tuple[dict[str, View], dict[str, Any]]:
    """The views and the constants that `include/rotation.glsl` needs."""
    rows, width = cos.shape[-2:]
    reads = {
        name: table.broadcast(*batch, rows, width).reshape(sizes.product(batch), rows, width)
        for name, table in {"cosine": cos, "sine": sin}.items()
    }
    reads |= {f"{name}_weight": weight for name, (weight, _) in norms.items()}
    epsilons = tuple((name, float(eps)) for name, (_, eps) in norms.items())
    return reads, {"pairing": pairing, "epsilons": epsilons, "TABLE_WIDTH": width}


def rotate(
    build: Builder,
    tensors: Mapping[str, tuple[View, View]],
    cos: View,
    sin: View,
    pairing: Pairing,
    positions: View | None = None,
    norms: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """One dispatch for all the (source, target) pairs [..., S, H, D]. "v" is only copied.

    A device that cannot bind them all gets one for each.

    `norms` has the weight and epsilon of an RMS norm to apply first to a tensor's heads.
    """
    norms = norms or {}
    bound = 2 * len(tensors) + len(norms) + 2
    if (
        bound > max(build.device.max_buffer_bindings, build.device.max_image_bindings)
        and len(tensors) > 1
    ):
        for name, pair in tensors.items():
            own = {name: norms[name]} if name in norms else {}
            rotate(build, {name: pair}, cos, sin, pairing, positions, own)
        return
    *batch, length, _, depth = next(iter(tensors.values()))[0].shape
    batches = sizes.product(batch)

    def by_batch(view: View) -> View:
        return view.reshape(batches, *view.shape[-3:])

    reads, constants = rotation_operands(batch, cos, sin, pairing, norms)
    sources = {name: by_batch(source) for name, (source, _) in tensors.items()}
    targets = {f"{name}_out": by_batch(target) for name, (_, target) in tensors.items()}
    heads = tuple(view.shape[2] for view in sources.values())
    cluster_size = power_of_two(sizes.divide_up(depth, 4), 1, MAX_NORMED_DEPTH) if norms else None
    texels = batches * length * sum(heads) * (cluster_size or sizes.divide_up(depth, 4))
    threads = min(256, build.device.max_threads)
    outside = f"a position lies outside the {cos.shape[-2]} rows of the tables"
    if positions is not None:
        build.require_range(positions, 0, cos.shape[-2], outside)
    body = shader_file(
        "rotary",
        heads=tuple(zip(sources, heads, strict=True)),
        CLUSTER_SIZE=cluster_size,
        B=batches,
        S=length,
        D=depth,
        HEADS=sum(heads),
        TABLE_ROWS=cos.shape[-2],
        **constants,
    )
    build.dispatch(
        body,
        {**sources, **reads, "positions": positions},
        targets,
        [sizes.divide_up(texels, threads)],
        [threads],
        Report(flops=12 * texels, fault=outside),
    )


def rotation(
    length: Size, cos: View, sin: View, start: Size | None = None
) -> tuple[View, View, Pairing]:
    """The tables and pairing for `rotate`: only Hugging Face's form has a `start`."""
    if start is None:
        return cos, sin, "neighbours"
    return cos.narrow(-2, start, length), sin.narrow(-2, start, length), "halves"


def _lower_pair(build: Builder, out: tuple[View, View], xq: View, xk: View, *tables: Any) -> None:
    rotate(build, {"q": (xq, out[0]), "k": (xk, out[1])}, *rotation(xq.shape[-3], *tables))


def _pair_case(batch: int, length: int, heads: tuple[int, int], depth: int, *tables: Any) -> Case:
    return Case(*(tensor(batch, length, count, depth) for count in heads), *tables)


register(
    "et_vk.apply_rotary_emb",
    apply_rotary_emb,
    features=FLOAT_ROWS,
    shape=_interleaved_shape,
    lower=_lower_pair,
    cases=[
        _pair_case(1, 3, (32, 8), 64, weight(3, 32), weight(3, 32)),
        _pair_case(2, 5, (2, 3), 6, tensor(5, 3), tensor(5, 3)),
        Case(tensor(2, 2, 3, 2, 4), tensor(2, 2, 3, 1, 4), tensor(3, 2), tensor(3, 2)),
    ],
)
register(
    "et_vk.apply_rotary_emb_hf",
    apply_rotary_emb_hf,
    features=FLOAT_ROWS,
    shape=_hf_shape,
    lower=_lower_pair,
    cases=[
        _pair_case(1, 3, (4, 2), 16, weight(9, 16), weight(9, 16), 5),
        _pair_case(2, 5, (3, 1), 10, tensor(5, 6), tensor(5, 6), 0),
        _pair_case(2, 2, (1, 1), 12, tensor(2, 4, 8), tensor(2, 4, 8), 1),
    ],
)


def _lower_rope(
    build: Builder, out: View, x: View, sin: View, cos: View, pos: View | None, interleaved: bool
) -> None:
    shape = (*x.shape[:3], sizes.product(x.shape[3:]))
    pairing: Pairing = "neighbours" if interleaved else "neighbours_to_halves"
    rotate(build, {"q": (x.reshape(*shape), out.reshape(*shape))}, cos, sin, pairing, pos)


register(
    "cadence.rope",
    rope,
    features=replace(FLOAT_ROWS, input_dtypes=(*[dtypes.FLOATS] * 3, dtypes.INTEGERS)),
    shape=_rope_shape,
    lower=_lower_rope,
    cases=[
        Case(tensor(1, 3, 2, 8), tensor(5, 4), tensor(5, 4)),
        Case(
            tensor(1, 3, 2, 3, 2),
            weight(7, 3),
            weight(7, 3),
            tensor(3, dtype=torch.int64, low=0, high=7),
        ),
        Case(tensor(1, 3, 2, 10), tensor(3, 5), tensor(3, 5), interleaved=False),
    ],
)


def _lower_single(build: Builder, out: View, x: View, frequencies: View) -> None:
    batches, length, depth = x.shape
    table = frequencies.reshape(length, depth)
    cos, sin = (table.narrow(1, start, sizes.divide(depth, 2), step=2) for start in (0, 1))
    shape = (batches, length, 1, depth)
    rotate(build, {"q": (x.reshape(*shape), out.reshape(*shape))}, cos, sin, "neighbours")


register(
    "et_vk.apply_rotary_emb_interleaved",
    apply_rotary_emb_interleaved,
    features=FLOAT_ROWS,
    lower=_lower_single,
    requires=lambda need, x, _: need(len(x.shape) == 3, "x must be [B, S, D]"),
    cases=[Case(tensor(2, 5, 6), tensor(1, 5, 3, 2)), Case(tensor(1, 3, 8), weight(3, 8))],
)
