"""The fused op in which the rotary embedding writes to the KV cache that attention then reads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..base import dtypes
from ..base.options import Layout
from ..codegen.builder import Builder
from ..codegen.views import View
from .attention import CacheCall, cache_rows, over_cache, sdpa_with_kv_cache
from .attention_kernels import attend
from .decoding_kernels import NewRow, decode, takes_new_row
from .registry import FLOAT_ROWS, Op
from .rms_norm import rms_norm
from .rotary import apply_rotary_emb, apply_rotary_emb_hf, rotate, rotation, rotation_operands


def _reference(
    tables: list[Any],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    settings: dict[str, Any],
    norms: dict[str, list[Any]],
) -> torch.Tensor:
    if norms:
        q, k = rms_norm(q, *norms["q"]), rms_norm(k, *norms["k"])
    q, k = (apply_rotary_emb if len(tables) == 2 else apply_rotary_emb_hf)(q, k, *tables)
    return sdpa_with_kv_cache(q, k, v, k_cache, v_cache, **settings)


def _lower(
    build: Builder,
    out: View,
    tables: list[Any],
    q: View,
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    settings: dict[str, Any],
    norms: dict[str, list[Any]],
) -> None:
    call = CacheCall(q, k_cache, v_cache, **settings)
    attention, rows = over_cache(call), cache_rows(call)
    cos, sin, pairing = rotation(q.shape[1], *tables)
    if takes_new_row(build, attention):
        reads, constants = rotation_operands(q.shape[:1], cos, sin, pairing, norms)
        decode(build, out, attention, NewRow({"k": k, "v": v, **reads}, rows, constants))
        return
    layout = Layout(out.format.storage, pad=build.options.pad)
    rotated = build.scratch("q", q.shape, q.dtype, layout=layout)
    tensors = {"q": (q, rotated), "k": (k, rows["k_out"]), "v": (v, rows["v_out"])}
    rotate(build, tensors, cos, sin, pairing, norms=norms)
    attend(build, out, replace(attention, q=rotated))


ROTARY_ATTENTION = Op(
    "fused.rotary_attention.default",
    _reference,
    replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
    _lower,
    mutates=("k_cache", "v_cache"),
)
"""`norms` is empty, or has the weight and epsilon of an RMS norm for the heads of "q" and "k"."""
