"""Attention without a cache, in PyTorch's layout: [..., H, S, D]."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..base import dtypes, sizes
from ..base.options import Layout
from ..base.sizes import Shape, Size
from ..codegen.builder import Builder, constant_data, is_constant
from ..codegen.views import View
from .attention import Mask, check_dropout
from .attention_kernels import attend
from .attention_operands import Attention
from .cases import Case, tensor
from .registry import FLOAT_ROWS, Need, Operand, Spec, register
from .shapes import need_broadcast


def _kv_heads(k: Shape, v: Shape) -> Size:
    return sizes.broadcast(k[-3:-2], v[-3:-2], (1,))[0]


def _heads_first_shape(
    need: Need, q: Operand, k: Operand, v: Operand, mask: Operand | None, *ignored: object
) -> Spec:
    shapes = ", ".join(sizes.show_shape(x.shape) for x in (q, k, v))
    message = (
        f"q, k and v must be [..., H, S, D], [..., Hkv, L, D] and [..., Hkv, L, Dv]; got {shapes}"
    )
    need(min(len(x.shape) for x in (q, k, v)) >= 2, message)
    need(sizes.equal(q.shape[-1], k.shape[-1]), message)
    need(sizes.equal(k.shape[-2], v.shape[-2]), message)
    batch = sizes.broadcast(*(x.shape[:-3] for x in (q, k, v)))
    kv_heads = _kv_heads(k.shape, v.shape)
    heads = kv_heads if q.shape[-3:-2] in ((), (1,)) else q.shape[-3]
    need(sizes.equal(sizes.remainder(heads, kv_heads), 0), message)
    for x, own_heads in ((q, heads), (k, kv_heads), (v, kv_heads)):
        need_broadcast(need, x, (*batch, own_heads, *x.shape[-2:]), message)
    rank = max(len(x.shape) for x in (q, k, v))
    rows = (*batch, heads, q.shape[-2])[1 - rank :]
    if mask is not None:
        wanted = (*rows, k.shape[-2])
        message = (
            f"the mask {sizes.show_shape(mask.shape)} must broadcast to {sizes.show_shape(wanted)}"
        )
        need_broadcast(need, mask, wanted, message)
    return Spec((*rows, v.shape[-1]), q.dtype)


def _changes_no_score(mask: View) -> bool:
    """Transformers' encoders export such a constant when they are given no mask."""
    neutral = mask.dtype == torch.bool  # true for a bool, and zero for a float
    return is_constant(mask) and bool((constant_data(mask) == neutral).all())


def _lower_heads_first(
    build: Builder,
    out: View,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View | None:
    batch, kv_heads = out.shape[:-3], _kv_heads(k.shape, v.shape)
    q = q.broadcast(*out.shape[:-1], q.shape[-1])
    k, v = (view.broadcast(*batch, kv_heads, *view.shape[-2:]) for view in (k, v))

    def four_axes(view: View) -> View:
        inner = (1, *view.shape)[-3:]
        return view.broadcast(*batch, *inner).reshape(sizes.product(batch), *inner)

    if mask and _changes_no_score(mask):
        mask = None
    mask = mask and four_axes(mask.broadcast(*q.shape[:-1], k.shape[-2]))
    q, k, v = (four_axes(view).permute(0, 2, 1, 3) for view in (q, k, v))
    attention = Attention(q, k, v, mask, 0 if is_causal else None, scale)
    if out.rank != 4 or not build.free_layout or not sizes.divisible(out.shape[3], 8):
        attend(build, four_axes(out).permute(0, 2, 1, 3), attention)
        return None
    # Models join each row's heads next. Stored in that order, the result needs no copy for it.
    batches, heads, length, depth = out.shape
    how = {"layout": Layout(out.format.storage), "exact": out.format.stored == torch.float32}
    rows = build.scratch("heads", (batches, length, heads * depth), out.dtype, **how)
    rows = rows.reshape(batches, length, heads, depth)
    attend(build, rows, attention)
    return rows.permute(0, 2, 1, 3)


register(
    "aten.scaled_dot_product_attention",
    features=replace(
        FLOAT_ROWS,
        input_dtypes=(*[dtypes.FLOATS] * 3, dtypes.FLOATS | {torch.bool}),
        check=lambda q, k, v, mask, dropout, *ignored: check_dropout(dropout),
    ),
    shape=_heads_first_shape,
    lower=_lower_heads_first,
    cases=[
        Case(tensor(2, 3, 37, 16), tensor(2, 3, 70, 16), tensor(2, 3, 70, 10), tensor(2, 1, 1, 70)),
        Case(
            tensor(1, 4, 5, 8),
            tensor(1, 2, 7, 8),
            tensor(1, 2, 7, 8),
            is_causal=True,
            enable_gqa=True,
        ),
        Case(tensor(3, 5, 6), tensor(3, 2, 6), tensor(3, 2, 6), tensor(5, 2, dtype=torch.bool)),
        Case(tensor(2, 2, 2, 1, 4), tensor(2, 2, 2, 99, 4), tensor(2, 2, 2, 99, 4), scale=4.0),
        Case(tensor(1, 1, 3, 8), tensor(2, 3, 5, 8), tensor(5, 6)),
    ],
)


def _sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: Mask = None,
    scale: float | None = None,
) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale)


def _lower_sdpa(
    build: Builder, out: View, q: View, k: View, v: View, mask: View | None, scale: float
) -> View | None:
    return _lower_heads_first(build, out, q, k, v, mask, scale=scale)


register(
    "et_vk.sdpa",
    _sdpa,
    features=FLOAT_ROWS,
    shape=_heads_first_shape,
    lower=_lower_sdpa,
    cases=[Case(*[tensor(1, 2, 5, 8)] * 3, tensor(5, 5), 0.5)],
)
