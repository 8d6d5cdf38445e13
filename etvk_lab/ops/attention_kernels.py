"""How attention runs: staged through score tensors, or flash, with none."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Size
from ..codegen.builder import Builder
from ..codegen.views import View
from .row_kernels import power_of_two
from .softmax import softmax

DEFAULT_ALIGN = 4
_BUSY_WORKGROUPS = 256
_MAX_SPLITS = 32


@dataclass(frozen=True)
class Attention:
    q: View
    """[B, S, H, D]"""
    k: View
    """[B, L, KV_HEADS, D]"""
    v: View
    """[B, L, KV_HEADS, DV]"""
    mask: View | None
    """[B, H, S, L]: floats to add, or bools that are true where a key counts."""
    position: Size | None
    """Row s sees keys up to position + s. None if it sees all."""
    scale: float | None
    window: int | None = None
    """Row s sees only this many keys, which end at position + s."""

    @property
    def constants(self) -> dict[str, Any]:
        batches, length, heads, depth = self.q.shape
        scale = "inversesqrt(float(D))" if self.scale is None else float(self.scale)
        return {
            "B": batches,
            "S": length,
            "H": heads,
            "D": depth,
            "L": self.k.shape[1],
            "KV_HEADS": self.k.shape[2],
            "DV": self.v.shape[3],
            "POSITION": self.position,
            "WINDOW": self.window,
            "SCALE": scale,
        }

    @property
    def scores_shape(self) -> tuple[Size, ...]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]

    def flops(self, depth: Size) -> Size:
        return 2 * sizes.product(self.scores_shape) * depth

    def rows(self, start: int, count: Size) -> Attention:
        return replace(
            self,
            q=self.q.narrow(1, start, count),
            mask=self.mask and self.mask.narrow(2, start, count),
            position=None if self.position is None else self.position + start,
        )


def attend(build: Builder, out: View, attention: Attention) -> None:
    """Write [B, S, H, DV]."""
    options = build.options
    if 0 in out.shape:
        return
    staged = options.attention == "staged" or (options.attention == "auto" and options.align)
    if staged or not _flash_tile(build, attention):
        _staged(build, out, attention)
    elif _suits_matrices(build, attention):
        _flash_matrices(build, out, attention)
    else:
        _flash(build, out, attention)


def scores_layout(build: Builder, storage: str) -> Layout:
    align = build.options.align or DEFAULT_ALIGN
    return Layout(storage, "width", {-2: align, -1: align})


def write_scores(build: Builder, out: View, attention: Attention) -> None:
    """Write [B, H, S, L]: scaled and masked, before the softmax."""
    batches, heads, rows, keys = attention.scores_shape
    reads = {"q": attention.q, "k": attention.k, "mask": attention.mask}
    how = {"flops": attention.flops(attention.q.shape[3]), **attention.constants}
    if build.options.attention == "auto" and build.options.align:
        how["note"] = "staged attention, because align is set; without it, flash would run"
    texels = sizes.divide_up(keys, 4)
    if build.when(rows <= 1):
        cluster_size = power_of_two(sizes.divide_up(attention.q.shape[3], 4), 1, 16)
        groups = [sizes.divide_up(texels, 64 // cluster_size), rows, batches * heads]
        build.dispatch(
            "attention_scores_cooperative",
            reads,
            {"out": out},
            groups,
            [64],
            CLUSTER_SIZE=cluster_size,
            **how,
        )
    else:
        groups = [sizes.divide_up(texels, 16), sizes.divide_up(rows, 64), batches * heads]
        build.dispatch("attention_scores_tiled", reads, {"out": out}, groups, [128], **how)


def _staged(build: Builder, out: View, attention: Attention) -> None:
    layout = scores_layout(build, out.format.storage)
    align = layout.pad[-1]
    batches, heads, rows, keys = attention.scores_shape
    row_bytes = 4 * sizes.largest(batches * heads * sizes.round_up(keys, max(align, 4)))
    most = max(build.device.max_buffer_bytes // max(row_bytes, 1) // align, 1) * align
    sliced = sizes.largest(rows) > most
    note = f"holds {most} rows at a time, to fit one buffer" if sliced else ""
    shape = (batches, heads, sizes.minimum(rows, most), keys)
    # A half would overflow, or round a score of 50 by 2% of its weight.
    scores = build.scratch("scores", shape, torch.float32, layout=layout, exact=True, note=note)
    weights = build.scratch("softmax", shape, out.dtype, layout=layout, note=note)
    for start in range(0, sizes.largest(rows), most):
        if start and build.when(rows <= start):
            break
        count = sizes.minimum(sizes.maximum(rows - start, 0), most)
        part = attention.rows(start, count)
        write_scores(build, scores.narrow(2, 0, count), part)
        softmax(build, weights.narrow(2, 0, count), scores.narrow(2, 0, count), "safe_softmax")
        _write_output(build, out.narrow(1, start, count), weights.narrow(2, 0, count), part)


def _write_output(build: Builder, out: View, weights: View, attention: Attention) -> None:
    batches, rows, heads, depth = out.shape
    # The fewer the rows, the more threads must share each one's keys to fill the device.
    cluster_size, tile = (
        (32, 1) if build.when(rows <= 1) else (8 if build.when(rows <= 256) else 1, 8)
    )
    cluster_size = min(cluster_size, build.device.subgroup_size)
    clusters = sizes.divide_up(rows, tile) * sizes.divide_up(depth, 4)
    build.dispatch(
        "attention_output",
        {"weights": weights, "v": attention.v},
        {"out": out},
        [sizes.divide_up(clusters, 128 // cluster_size), heads, batches],
        [128],
        flops=attention.flops(depth),
        CLUSTER_SIZE=cluster_size,
        TILE_ROWS=tile,
        **attention.constants,
    )


def _flash_tile(build: Builder, attention: Attention, rows: int = 8) -> int:
    """The most keys whose rows of K and V fit in shared memory beside the queries, or 0."""
    key, value = (
        16 * (sizes.largest(sizes.divide_up(view.shape[3], 4)) + 1)
        for view in (attention.k, attention.v)
    )
    for keys in (64, 32, 16, 8):
        if keys * (key + value) + rows * (key + 4 * keys) + 1024 <= build.device.max_shared_bytes:
            return keys
    return 0


def _flash(build: Builder, out: View, attention: Attention) -> None:
    batches, length, heads, depth = out.shape
    keys, key_heads = attention.k.shape[1:3]
    # Heads that share a K and V share a workgroup, so the cache is read once for all of them.
    rows = length * sizes.divide(heads, key_heads)
    decoding = build.when(length <= 1)
    tile_rows = power_of_two(sizes.divide(heads, key_heads), 4, 8) if decoding else 8
    tile_keys = _flash_tile(build, attention)
    tiles = sizes.divide_up(rows, tile_rows)
    # A decode step has too few rows to fill a GPU, so the context is split as well.
    splits = 1
    if decoding:
        room = _BUSY_WORKGROUPS // sizes.largest(batches * key_heads)
        splits = max(min(sizes.largest(sizes.divide_up(keys, tile_keys)), room, _MAX_SPLITS), 1)
    partition_keys = sizes.round_up(sizes.divide_up(sizes.maximum(keys, 1), splits), tile_keys)
    writes: dict[str, View | None] = {"out": out, "partial": None, "totals": None}
    if splits > 1:
        partial, totals = (
            build.scratch(name, (batches, heads, splits, width), torch.float32, exact=True)
            for name, width in (("partial", depth), ("totals", 2))
        )
        writes = {"out": None, "partial": partial, "totals": totals}
    cluster_size = min(32 if decoding else 16, tile_keys, build.device.max_threads // tile_rows)
    build.dispatch(
        "attention_flash",
        {"q": attention.q, "k": attention.k, "v": attention.v, "mask": attention.mask},
        writes,
        [splits, tiles, batches * key_heads],
        [tile_rows * cluster_size],
        flops=attention.flops(attention.q.shape[3] + depth),
        note="flash attention: no scores are stored",
        CLUSTER_SIZE=cluster_size,
        TILE_ROWS=tile_rows,
        TILE_KEYS=tile_keys,
        PARTITION_KEYS=partition_keys,
        **attention.constants,
    )
    if splits > 1:
        cluster_size = power_of_two(splits, 1, _MAX_SPLITS)
        build.dispatch(
            "attention_merge",
            {"partial": partial, "totals": totals},
            {"out": out},
            [sizes.divide_up(sizes.divide_up(depth, 4), 128 // cluster_size), heads, batches],
            [128],
            CLUSTER_SIZE=cluster_size,
            PARTITION_KEYS=partition_keys,
            **attention.constants,
        )


def _suits_matrices(build: Builder, attention: Attention) -> bool:
    views = (attention.q, attention.k, attention.v)
    return (
        build.device.cooperative_matrix2
        and all(view.format.stored == torch.float16 for view in views)
        and all(isinstance(view.shape[3], int) and view.shape[3] <= 128 for view in views)
        and all(4 * sizes.largest(view.numel) <= build.device.max_buffer_bytes for view in views)
        and not build.when(attention.q.shape[1] <= 1)
    )


def _flash_matrices(build: Builder, out: View, attention: Attention) -> None:
    batches, length, heads, _ = out.shape
    reads: dict[str, View | None] = {
        name: build.aligned(getattr(attention, name), 8) for name in "qkv"
    }
    with build.matrix_output(out, 64, sizes.round_up(out.shape[3], 32)) as target:
        build.dispatch(
            "attention_flash_matrix",
            {**reads, "mask": attention.mask},
            {"out": target},
            [heads, sizes.divide_up(length, 64), batches],
            [128],
            flops=attention.flops(attention.q.shape[3] + out.shape[3]),
            note="flash attention: no scores are stored",
            TILE_ROWS=64,
            TILE_KEYS=64,
            **attention.constants,
        )
