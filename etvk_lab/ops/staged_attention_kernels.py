"""Staged attention: scores, their softmax and the weighted sum, through real tensors."""

from __future__ import annotations

import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.options import Layout, Storage
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .attention_operands import Attention
from .row_kernels import power_of_two
from .softmax import softmax
from .tilings import SQUARE_TILE

DEFAULT_ALIGN = 4
_MAX_SLICES = 256  # each has three shaders of its own, and their number grows as S squared
_FEW_ROWS = 256  # up to this many, large tiles would leave most of a GPU idle


def scores_layout(build: Builder, storage: Storage) -> Layout:
    align = build.options.align or DEFAULT_ALIGN
    return Layout(storage, "width", {-2: align, -1: align})


def write_scores(build: Builder, out: View, attention: Attention) -> None:
    """Write [B, H, S, L]: scaled and masked, before the softmax."""
    batches, heads, rows, keys = attention.scores_shape
    reads = {"q": attention.q, "k": attention.k, "mask": attention.mask}
    note = ""
    if build.options.attention == "auto" and build.options.align:
        note = "staged attention, because align is set; without it, flash would run"
    texels = sizes.divide_up(keys, 4)
    if build.when(rows <= 1):
        cluster_size = power_of_two(sizes.divide_up(attention.q.shape[3], 4), 1, 16)
        groups = [sizes.divide_up(texels, 64 // cluster_size), rows, batches * heads]
        body, threads = shader_file("attention_scores_cooperative", CLUSTER_SIZE=cluster_size), 64
    else:
        tile = SQUARE_TILE
        groups = [
            sizes.divide_up(keys, tile.columns),
            sizes.divide_up(rows, tile.rows),
            batches * heads,
        ]
        body, threads = shader_file("attention_scores_tiled", **tile.constants), tile.threads
    report = Report(flops=attention.flops(attention.q.shape[3]), note=note)
    build.dispatch(attention.given_to(body), reads, {"out": out}, groups, [threads], report)


def attend_in_stages(build: Builder, out: View, attention: Attention) -> None:
    layout = scores_layout(build, out.format.storage)
    align = layout.pad[-1]
    batches, heads, rows, keys = attention.scores_shape
    row_bytes = 4 * sizes.largest(batches * heads * sizes.round_up(keys, max(align, 4)))
    most = max(build.device.max_buffer_bytes // max(row_bytes, 1) // align, 1) * align
    if (slices := sizes.divide_up(sizes.largest(rows), most)) > _MAX_SLICES:
        raise LabError(
            f"staged attention would need {slices:,} slices to fit its scores in a buffer, and "
            f'takes {_MAX_SLICES}. Use attention="flash", or fewer rows in a call.'
        )
    note = f"holds {most} rows at a time, to fit one buffer" if slices > 1 else ""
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
    reads = {"weights": weights, "v": attention.v}
    report = Report(flops=attention.flops(depth))
    if build.when(rows > _FEW_ROWS):
        tile = SQUARE_TILE
        groups = [
            heads * sizes.divide_up(depth, tile.columns),
            sizes.divide_up(rows, tile.rows),
            batches,
        ]
        body = attention.given_to(shader_file("attention_output_tiled", **tile.constants))
        build.dispatch(body, reads, {"out": out}, groups, [tile.threads], report)
        return
    # The fewer the rows, the more threads must share each one's keys to fill the device.
    cluster_size, tile_rows = (32, 1) if build.when(rows <= 1) else (8, 8)
    cluster_size = min(cluster_size, build.device.subgroup_size)
    clusters = sizes.divide_up(rows, tile_rows) * sizes.divide_up(depth, 4)
    groups = [sizes.divide_up(clusters, 128 // cluster_size), heads, batches]
    body = shader_file("attention_output", CLUSTER_SIZE=cluster_size, TILE_ROWS=tile_rows)
    build.dispatch(attention.given_to(body), reads, {"out": out}, groups, [128], report)
