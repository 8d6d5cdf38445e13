"""Flash attention for one row, which can also rotate that row and write it to the caches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base import sizes
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.glsl import ROUNDING
from ..codegen.views import View
from .attention_operands import FLASH_NOTE, Attention
from .row_kernels import power_of_two

_MAX_DEPTH = 512
_MAX_PARTITIONS = 32
_SHORT_CACHE = 4096
_BUSY_WORKGROUPS = 512
_BINDINGS = 16  # as many as a step with everything merged into it can need


@dataclass(frozen=True)
class NewRow:
    """A step's own key and value, which follow those in the caches."""

    reads: Mapping[str, View]
    """`k` and `v`, and what `include/rotation.glsl` reads if q and k are still to be rotated."""
    writes: Mapping[str, View]
    """`k_out` and `v_out`: their rows in the caches."""
    constants: Mapping[str, Any] = field(default_factory=dict)


def can_decode(build: Builder, attention: Attention) -> bool:
    depths = (sizes.largest(view.shape[3]) for view in (attention.k, attention.v))
    return (
        not build.options.stages_attention
        and max(depths) <= _MAX_DEPTH
        and build.when(attention.q.shape[1] <= 1)
    )


def takes_new_row(build: Builder, attention: Attention) -> bool:
    """Whether `decode` can write the caches. With a mask, the new row need not be the last."""
    roomy = build.device.bindings >= _BINDINGS
    has_heads = build.when(attention.q.shape[2] > 0)  # their workgroups do the writing
    return roomy and has_heads and attention.mask is None and can_decode(build, attention)


def _shape(build: Builder, attention: Attention) -> tuple[int, int, int]:
    """The threads of a cluster and of a workgroup, and the heads that a workgroup serves."""
    device = build.device
    depth = max(sizes.largest(view.shape[3]) for view in (attention.k, attention.v))
    cluster_size = power_of_two(sizes.divide_up(depth, 8), 4, _MAX_DEPTH // 8)
    # A long cache is bound by bandwidth, so heads that share it are read together. A short one is
    # bound by latency, which a head to each workgroup keeps lowest.
    long = sizes.largest(attention.k.shape[1]) > _SHORT_CACHE
    roomy = device.max_shared_bytes >= 32768 and not device.few_registers
    sharing = sizes.divide(attention.q.shape[2], attention.k.shape[2])
    rows = 2 if long and roomy and sizes.divisible(sharing, 2) else 1
    return cluster_size, min(256 if long else 128, device.max_threads), rows


def _arrivals(build: Builder, batches: int, heads: int) -> View:
    """Counters that start at zero, and that every dispatch leaves so."""
    return build.persistent(
        ("arrivals", batches, heads),
        lambda: build.tensor(f"{build.node}.arrivals", (batches, heads), torch.int32, "weight"),
    )


def _rounding(cache: View, row: View | None) -> str:
    """The GLSL function that gives a new row as this cache would hold it, if that is narrower."""
    if row is None or (row.dtype, row.format.stored) == (cache.dtype, cache.format.stored):
        return ""
    return ROUNDING.get(cache.dtype) or ROUNDING.get(cache.format.stored, "")


def decode(build: Builder, out: View, attention: Attention, new: NewRow | None = None) -> None:
    """Write [B, 1, H, DV]."""
    device, (batches, _, heads, depth) = build.device, out.shape
    keys = attention.k.shape[1] - 1 if new else attention.k.shape[1]
    cluster_size, threads, rows = _shape(build, attention)
    tiles, pass_keys = sizes.divide(heads, rows), 4 * threads // cluster_size
    room = _BUSY_WORKGROUPS // max(sizes.largest(batches * tiles), 1)
    partitions = max(min(sizes.largest(sizes.divide_up(keys, pass_keys)), room, _MAX_PARTITIONS), 1)
    partial = arrivals = None
    if partitions > 1:
        shape = (batches, heads, partitions, 4 + sizes.round_up(depth, 4))
        partial = build.scratch("partial", shape, torch.float32, exact=True)
        # The last workgroup to arrive can join the partitions, if it may read what others wrote.
        if device.device_scope and device.bindings >= _BINDINGS:
            arrivals = _arrivals(build, sizes.largest(batches), sizes.largest(heads))
    merges = partial is None or arrivals is not None
    partitioning = {"CACHED_KEYS": keys, "PASS_KEYS": pass_keys, "PARTITIONS": partitions}
    reads = {"q": attention.q, "keys": attention.k, "values": attention.v, "mask": attention.mask}
    writes = {"out": out if merges else None, "partial": partial, "arrivals": arrivals}
    new = new or NewRow({}, {})
    body = shader_file(
        "attention_decode",
        CLUSTER_SIZE=cluster_size,
        TILE_ROWS=rows,
        halves=attention.k.format.stored == attention.v.format.stored == torch.float16,
        roundings=(
            _rounding(attention.k, new.reads.get("k")),
            _rounding(attention.v, new.reads.get("v")),
        ),
        **partitioning,
        **new.constants,
    )
    build.dispatch(
        attention.given_to(body),
        {**reads, "k": None, "cosine": None, **new.reads},
        {**writes, **new.writes},
        [tiles, partitions, batches],
        [threads],
        Report(flops=attention.flops(attention.q.shape[3] + depth), note=FLASH_NOTE),
    )
    if not merges:
        cluster_size = power_of_two(partitions, 1, 32)
        groups = [sizes.divide_up(sizes.divide_up(depth, 4), 128 // cluster_size), heads, batches]
        body = shader_file("attention_merge", CLUSTER_SIZE=cluster_size, **partitioning)
        build.dispatch(attention.given_to(body), {"partial": partial}, {"out": out}, groups, [128])
