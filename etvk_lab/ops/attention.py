"""Attention with a KV cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..base import dtypes, sizes
from ..base.options import Layout
from ..base.sizes import Size
from ..codegen.builder import Builder
from ..codegen.views import View
from .attention_kernels import Attention, attend, scores_layout, write_scores
from .cases import Case, tensor
from .registry import FLOAT_ROWS, Need, Op, OpFeatures, Spec, lowers
from .rotary import apply_rotary_emb, apply_rotary_emb_hf, rotate, rotation

Mask = torch.Tensor | None


def update_cache(value: torch.Tensor, cache: torch.Tensor, pos: int) -> None:
    cache.narrow(1, pos, value.shape[1]).copy_(value)


def _scores(
    q: torch.Tensor, k: torch.Tensor, pos: int, mask: Mask, is_causal: bool, scale: float | None
) -> torch.Tensor:
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("bshd,blhd->bhsl", q.float(), k.float())
    scores *= q.shape[3] ** -0.5 if scale is None else scale
    if mask is not None:
        mask = mask[..., : k.shape[1]]
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    if is_causal:
        future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(pos + 1)
        scores.masked_fill_(future, -torch.inf)
    return scores


def _context(q: Any, pos: Size, mask: Any) -> Size:
    """The keys that count: pos + S, or as in ExecuTorch, all that a mask spans."""
    return pos + q.shape[1] if mask is None or mask.shape[-1] == 1 else mask.shape[-1]


def custom_sdpa(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    pos: int,
    mask: Mask = None,
    dropout: float = 0.0,
    is_causal: bool = True,
    scale: float | None = None,
) -> torch.Tensor:
    keys = _context(q, pos, mask)
    scores = _scores(q, k_cache[:, :keys], pos, mask, is_causal, scale)
    v = v_cache[:, :keys].repeat_interleave(q.shape[2] // v_cache.shape[2], 2)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return torch.einsum("bhsl,blhd->bshd", weights, v.float()).to(q.dtype)


def _with_kv_cache(weights_only: bool) -> Any:
    def reference(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        pos: int,
        seq_len: int | None = None,
        mask: Mask = None,
        dropout: float = 0.0,
        is_causal: bool = True,
        scale: float | None = None,
    ) -> torch.Tensor:
        update_cache(k, k_cache, pos)
        update_cache(v, v_cache, pos)
        if weights_only:
            return _scores(q, k_cache[:, : pos + q.shape[1]], pos, mask, is_causal, scale).to(
                q.dtype
            )
        return custom_sdpa(q, k_cache, v_cache, pos, mask, dropout, is_causal, scale)

    return reference


def _fits_cache(need: Need, cache: Any, pos: Size, length: Size) -> None:
    need(pos >= 0, "the position must not be negative")
    need(
        pos + length <= cache.shape[1],
        f"pos + S passes the {cache.shape[1]} rows of the cache {cache.name!r}; "
        "start again from an earlier position, or build a larger cache",
    )


def _agree(need: Need, first: Any, second: Any, axes: tuple[int, ...], layout: str) -> None:
    message = (
        f"{first.name!r} {sizes.show_shape(first.shape)} and {second.name!r} "
        f"{sizes.show_shape(second.shape)} do not fit {layout}"
    )
    need(len(first.shape) == len(second.shape) == 4, message)
    for axis in axes:
        need(sizes.equal(first.shape[axis], second.shape[axis]), message)


def _update_shape(need: Need, value: Any, cache: Any, pos: Size) -> tuple[()]:
    _agree(need, value, cache, (0, 2, 3), "[B, S, H, D] and [B, C, H, D]")
    _fits_cache(need, cache, pos, value.shape[1])
    return ()


def _sdpa_shape(need: Need, q: Any, k: Any, v: Any, pos: Size, mask: Any, *ignored: Any) -> Spec:
    _agree(need, q, k, (0, 3), "[B, S, Hq, D] and [B, C, Hkv, D]")
    _agree(need, k, v, (0, 1, 2), "[B, C, Hkv, D]")
    message = f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} KV heads"
    need(sizes.equal(sizes.remainder(q.shape[2], k.shape[2]), 0), message)
    _fits_cache(need, k, pos, q.shape[1])
    if mask is not None:
        message = (
            f"the mask {sizes.show_shape(mask.shape)} must broadcast to [B, Hq, S, L], "
            "with pos + S <= L <= C"
        )
        need(1 <= len(mask.shape) <= 4, message)
        for ours, theirs in zip(
            mask.shape[-2::-1], (q.shape[1], q.shape[2], q.shape[0]), strict=False
        ):
            need(ours == 1 or sizes.equal(ours, theirs), message)
        need(_context(q, pos, mask) >= pos + q.shape[1], message)
        need(_context(q, pos, mask) <= k.shape[1], message)
    return Spec((*q.shape[:3], v.shape[3]), q.dtype)


def _cached_shape(
    need: Need, q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, pos: Size, _: Any, *rest: Any
) -> Spec:
    _update_shape(need, k, k_cache, pos)
    _update_shape(need, v, v_cache, pos)
    _agree(need, q, k, (1,), "[B, S, Hq, D] and [B, S, Hkv, D]")
    _agree(need, k, v, (1,), "[B, S, Hkv, D]")
    need(k_cache is not v_cache, "the K and V caches must be two states")
    return _sdpa_shape(need, q, k_cache, v_cache, pos, *rest)


def _weights_shape(
    need: Need, q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, pos: Size, *rest: Any
) -> Spec:
    _cached_shape(need, q, k, v, k_cache, v_cache, pos, *rest)
    keys = sizes.minimum(pos + q.shape[1], k_cache.shape[1])
    return Spec((q.shape[0], q.shape[2], q.shape[1], keys), q.dtype)


def attention_features(tensors: int, dropout_at: int) -> OpFeatures:
    def check(*arguments: Any) -> str | None:
        dropout = arguments[dropout_at]
        return f"its dropout is {dropout}, and only 0 is supported" if dropout else None

    floats_then_mask = (*[dtypes.FLOATS] * tensors, dtypes.FLOATS | {torch.bool})
    return replace(FLOAT_ROWS, input_dtypes=floats_then_mask, check=check)


def _over_cache(
    q: View,
    k_cache: View,
    v_cache: View,
    pos: Size,
    mask: View | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    keys: Size | None = None,
) -> Attention:
    keys = sizes.minimum(_context(q, pos, mask), k_cache.shape[1]) if keys is None else keys
    if mask is not None:
        mask = mask if mask.shape[-1] == 1 else mask.narrow(-1, 0, keys)
        mask = mask.broadcast(q.shape[0], q.shape[2], q.shape[1], keys)
    k, v = k_cache.narrow(1, 0, keys), v_cache.narrow(1, 0, keys)
    return Attention(q, k, v, mask, pos if is_causal else None, scale)


def _cache_case(
    batch: int, length: int, heads: int, key_heads: int, depth: int, pos: int, **how: Any
) -> Case:
    q, k = tensor(batch, length, heads, depth), tensor(batch, length, key_heads, depth)
    cache = tensor(batch, pos + length + 3, key_heads, depth, kind="state")
    return Case(q, k, k, cache, cache, pos, **how)


_CACHE_CASES = [
    _cache_case(1, 5, 8, 2, 64, 0),
    _cache_case(2, 1, 6, 2, 10, 149),
    _cache_case(1, 67, 3, 1, 32, 9, scale=1.5),
    _cache_case(2, 3, 2, 2, 7, 2, mask=tensor(3, 5), is_causal=False),
]
_CACHE = tensor(2, 9, 2, 6, kind="state")


@lowers(
    "llama.update_cache",
    update_cache,
    features=replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
    shape=_update_shape,
    mutates=("cache",),
    cases=[Case(tensor(2, 3, 2, 6), _CACHE, 5)],
)
def _lower_update_cache(
    build: Builder, out: tuple[()], value: View, cache: View, pos: Size
) -> None:
    build.copy(cache.narrow(1, pos, value.shape[1]), value, kernel="update_cache")


@lowers(
    "llama.custom_sdpa",
    custom_sdpa,
    features=attention_features(3, dropout_at=5),
    shape=_sdpa_shape,
    cases=[
        Case(tensor(2, 3, 4, 6), _CACHE, _CACHE, 4),
        Case(tensor(2, 1, 2, 6), _CACHE, _CACHE, 4, tensor(1, 9, dtype=torch.bool), 0.0, False),
    ],
)
def _lower_custom_sdpa(build: Builder, out: View, *arguments: Any) -> None:
    attend(build, out, _over_cache(*arguments))


def _update_both(build: Builder, k: View, v: View, k_cache: View, v_cache: View, pos: Size) -> None:
    _lower_update_cache(build, (), k, k_cache, pos)
    _lower_update_cache(build, (), v, v_cache, pos)


@lowers(
    "llama.sdpa_with_kv_cache",
    _with_kv_cache(weights_only=False),
    features=attention_features(5, dropout_at=8),
    shape=_cached_shape,
    mutates=("k_cache", "v_cache"),
    cases=_CACHE_CASES,
)
def _lower_cached(
    build: Builder,
    out: View,
    q: View,
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    pos: Size,
    _: Any,
    *rest: Any,
) -> None:
    _update_both(build, k, v, k_cache, v_cache, pos)
    attend(build, out, _over_cache(q, k_cache, v_cache, pos, *rest))


@lowers(
    "llama.compute_attn_weight_with_kv_cache",
    _with_kv_cache(weights_only=True),
    features=attention_features(5, dropout_at=8),
    shape=_weights_shape,
    mutates=("k_cache", "v_cache"),
    cases=_CACHE_CASES,
)
def _lower_weights(
    build: Builder,
    out: View,
    q: View,
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    pos: Size,
    _: Any,
    *rest: Any,
) -> View:
    _update_both(build, k, v, k_cache, v_cache, pos)
    layout = scores_layout(build, out.format.storage)
    scores = build.scratch("scores", out.shape, out.dtype, layout=layout)
    write_scores(build, scores, _over_cache(q, k_cache, v_cache, pos, *[*rest, out.shape[3]]))
    return scores


def _rotary_attention(
    tables: list[Any], q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, rest: list[Any]
) -> torch.Tensor:
    q, k = (apply_rotary_emb if len(tables) == 2 else apply_rotary_emb_hf)(q, k, *tables)
    return _with_kv_cache(weights_only=False)(q, k, v, k_cache, v_cache, *rest)


def _lower_rotary_attention(
    build: Builder,
    out: View,
    tables: list[Any],
    q: View,
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    rest: list[Any],
) -> None:
    pos, _, *how = rest
    length = q.shape[1]
    turned = build.scratch(
        "q", q.shape, q.dtype, layout=Layout(out.format.storage, pad=build.options.pad)
    )
    k_rows, v_rows = (cache.narrow(1, pos, length) for cache in (k_cache, v_cache))
    rotate(
        build, {"q": (q, turned), "k": (k, k_rows), "v": (v, v_rows)}, *rotation(length, *tables)
    )
    attend(build, out, _over_cache(turned, k_cache, v_cache, pos, *how))


ROTARY_ATTENTION = Op(
    "fused.rotary_attention.default",
    _rotary_attention,
    replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
    _lower_rotary_attention,
    mutates=("k_cache", "v_cache"),
)
