"""Attention with a KV cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..base import dtypes, sizes
from ..base.sizes import Size
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .attention_kernels import attend
from .attention_operands import Attention
from .cases import Case, tensor
from .decoding_kernels import NewRow, decode, takes_new_row
from .registry import FLOAT_ROWS, Need, Operand, Spec, register
from .shapes import need_broadcast
from .staged_attention_kernels import scores_layout, write_scores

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
    window: int | None = None,
) -> torch.Tensor:
    keys = _context(q, pos, mask)
    scores = _scores(q, k_cache[:, :keys], pos, mask, is_causal, scale)
    if window is not None:
        past = torch.ones(scores.shape[2:], dtype=torch.bool).tril(pos - window)
        scores.masked_fill_(past, -torch.inf)
    v = v_cache[:, :keys].repeat_interleave(q.shape[2] // v_cache.shape[2], 2)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return torch.einsum("bhsl,blhd->bshd", weights, v.float()).to(q.dtype)


def sdpa_with_kv_cache(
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
    window: int | None = None,
) -> torch.Tensor:
    update_cache(k, k_cache, pos)
    update_cache(v, v_cache, pos)
    return custom_sdpa(q, k_cache, v_cache, pos, mask, dropout, is_causal, scale, window)


def compute_attn_weight_with_kv_cache(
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
    """The scores before the softmax, for debugging attention."""
    update_cache(k, k_cache, pos)
    update_cache(v, v_cache, pos)
    return _scores(q, k_cache[:, : pos + q.shape[1]], pos, mask, is_causal, scale).to(q.dtype)


class CacheCall(NamedTuple):
    """The arguments of any op that attends over caches. `k` and `v` are the rows to write first."""

    q: Any
    k_cache: Any
    v_cache: Any
    pos: Size
    mask: Any
    dropout: float
    is_causal: bool
    scale: float | None
    k: Any = None
    v: Any = None
    seq_len: Size | None = None
    window: int | None = None


def _fits_cache(need: Need, cache: Operand, pos: Size, length: Size) -> None:
    need(pos >= 0, "the position must not be negative")
    need(
        pos + length <= cache.shape[1],
        f"pos + S passes the {cache.shape[1]} rows of the cache {cache.name!r}; "
        "start again from an earlier position, or build a larger cache",
    )


def _agree(need: Need, first: Operand, second: Operand, axes: tuple[int, ...], layout: str) -> None:
    message = (
        f"{first.name!r} {sizes.show_shape(first.shape)} and {second.name!r} "
        f"{sizes.show_shape(second.shape)} do not fit {layout}"
    )
    need(len(first.shape) == len(second.shape) == 4, message)
    for axis in axes:
        need(sizes.equal(first.shape[axis], second.shape[axis]), message)


def _update_shape(need: Need, value: Operand, cache: Operand, pos: Size) -> tuple[()]:
    _agree(need, value, cache, (0, 2, 3), "[B, S, H, D] and [B, C, H, D]")
    _fits_cache(need, cache, pos, value.shape[1])
    return ()


def _sdpa_shape(need: Need, call: CacheCall) -> Spec:
    q, k, v, pos, mask = call.q, call.k_cache, call.v_cache, call.pos, call.mask
    _agree(need, q, k, (0, 3), "[B, S, Hq, D] and [B, C, Hkv, D]")
    _agree(need, k, v, (0, 1, 2), "[B, C, Hkv, D]")
    message = f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} KV heads"
    need(sizes.equal(sizes.remainder(q.shape[2], k.shape[2]), 0), message)
    _fits_cache(need, k, pos, q.shape[1])
    if call.window is not None:
        need(type(call.window) is int and call.window > 0, "the window must be a positive int")
        need(bool(call.is_causal), "a window needs is_causal")
    if mask is not None:
        message = (
            f"the mask {sizes.show_shape(mask.shape)} must broadcast to [B, Hq, S, L], "
            "with pos + S <= L <= C"
        )
        need(len(mask.shape) > 0, message)
        need_broadcast(need, mask, (q.shape[0], q.shape[2], q.shape[1], mask.shape[-1]), message)
        need(_context(q, pos, mask) >= pos + q.shape[1], message)
        need(_context(q, pos, mask) <= k.shape[1], message)
    return Spec((*q.shape[:3], v.shape[3]), q.dtype)


def _cached_shape(need: Need, call: CacheCall) -> Spec:
    _update_shape(need, call.k, call.k_cache, call.pos)
    _update_shape(need, call.v, call.v_cache, call.pos)
    _agree(need, call.q, call.k, (1,), "[B, S, Hq, D] and [B, S, Hkv, D]")
    _agree(need, call.k, call.v, (1,), "[B, S, Hkv, D]")
    need(call.k_cache is not call.v_cache, "the K and V caches must be two states")
    return _sdpa_shape(need, call)


def _weights_shape(need: Need, call: CacheCall) -> Spec:
    batches, length, heads, _ = _cached_shape(need, call).shape
    keys = sizes.minimum(call.pos + length, call.k_cache.shape[1])
    return Spec((batches, heads, length, keys), call.q.dtype)


def check_dropout(dropout: float) -> str | None:
    return f"its dropout is {dropout}, and only 0 is supported" if dropout else None


def over_cache(call: CacheCall, keys: Size | None = None) -> Attention:
    """The attention of `q` over the rows of the caches that are in use."""
    q, mask = call.q, call.mask
    if keys is None:
        keys = sizes.minimum(_context(q, call.pos, mask), call.k_cache.shape[1])
    first, position = 0, call.pos
    window = call.window if call.window and call.window < call.k_cache.shape[1] else None
    if window:
        # Rows before the first query's window are left out, so a step's cost stops growing.
        first = sizes.maximum(call.pos - (window - 1), 0)
        position = sizes.minimum(call.pos, window - 1)
        keys = sizes.minimum(keys, q.shape[1] + window - 1)
    if mask is not None:
        mask = mask if mask.shape[-1] == 1 else mask.narrow(-1, first, keys)
        mask = mask.broadcast(q.shape[0], q.shape[2], q.shape[1], keys)
    k, v = call.k_cache.narrow(1, first, keys), call.v_cache.narrow(1, first, keys)
    return Attention(q, k, v, mask, position if call.is_causal else None, call.scale, window)


def _lower_update(build: Builder, out: tuple[()], value: View, cache: View, pos: Size) -> None:
    build.copy(cache.narrow(1, pos, value.shape[1]), value, Report(kernel="update_cache"))


def cache_rows(call: CacheCall) -> dict[str, View]:
    """Where the call's own keys and values go."""
    caches = {"k_out": call.k_cache, "v_out": call.v_cache}
    return {name: cache.narrow(1, call.pos, call.q.shape[1]) for name, cache in caches.items()}


def _write_caches(build: Builder, call: CacheCall) -> None:
    if call.k is not None:
        _lower_update(build, (), call.k, call.k_cache, call.pos)
        _lower_update(build, (), call.v, call.v_cache, call.pos)


def _lower_attention(build: Builder, out: View, call: CacheCall) -> None:
    attention = over_cache(call)
    if call.k is not None and takes_new_row(build, attention):
        decode(build, out, attention, NewRow({"k": call.k, "v": call.v}, cache_rows(call)))
        return
    _write_caches(build, call)
    attend(build, out, attention)


def _lower_weights(build: Builder, out: View, call: CacheCall) -> View:
    _write_caches(build, call)
    layout = scores_layout(build, out.format.storage)
    scores = build.scratch("scores", out.shape, out.dtype, layout=layout)
    write_scores(build, scores, over_cache(call, keys=out.shape[3]))
    return scores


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


_FEATURES = replace(FLOAT_ROWS, check=lambda call: check_dropout(call.dropout))
_MASKS = dtypes.FLOATS | {torch.bool}
_WITH_NEW_ROWS = replace(_FEATURES, input_dtypes=(*[dtypes.FLOATS] * 5, _MASKS))

UPDATE_CACHE = register(
    "llama.update_cache",
    update_cache,
    features=replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
    shape=_update_shape,
    lower=_lower_update,
    mutates=("cache",),
    cases=[Case(tensor(2, 3, 2, 6), _CACHE, 5)],
)
CUSTOM_SDPA = register(
    "llama.custom_sdpa",
    custom_sdpa,
    features=replace(_FEATURES, input_dtypes=(*[dtypes.FLOATS] * 3, _MASKS)),
    parse=CacheCall,
    shape=_sdpa_shape,
    lower=_lower_attention,
    cases=[
        Case(tensor(2, 3, 4, 6), _CACHE, _CACHE, 4),
        Case(tensor(2, 1, 2, 6), _CACHE, _CACHE, 4, tensor(1, 9, dtype=torch.bool), 0.0, False),
    ],
)
SDPA_WITH_KV_CACHE = register(
    "llama.sdpa_with_kv_cache",
    sdpa_with_kv_cache,
    features=_WITH_NEW_ROWS,
    parse=CacheCall,
    shape=_cached_shape,
    lower=_lower_attention,
    mutates=("k_cache", "v_cache"),
    cases=[*_CACHE_CASES, _cache_case(1, 7, 4, 2, 6, 9, window=5), _cache_case(1, 259, 1, 1, 6, 2)],
)
register(
    "llama.compute_attn_weight_with_kv_cache",
    compute_attn_weight_with_kv_cache,
    features=_WITH_NEW_ROWS,
    parse=CacheCall,
    shape=_weights_shape,
    lower=_lower_weights,
    mutates=("k_cache", "v_cache"),
    cases=_CACHE_CASES,
)
