"""Chooses how attention runs, and launches the flash kernels for many rows."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..base import sizes
from ..base.sizes import Size
from ..codegen.bodies import ShaderFile, shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .aligned_operands import aligned
from .attention_operands import FLASH_NOTE, Attention
from .decoding_kernels import can_decode, decode
from .staged_attention_kernels import attend_in_stages

MAX_MATRIX_DEPTH = 128  # beyond it, the sums no longer fit in registers
_MATRIX_THREADS, _MATRIX_SHARED_BYTES = 256, 36864  # the most that attention_flash_matrix needs
_SHARED_SLACK = 2048  # bytes, for the clusters' reductions


def attend(build: Builder, out: View, attention: Attention) -> None:
    """Write [B, S, H, DV]."""
    if 0 in out.shape:
        return
    if can_decode(build, attention):
        decode(build, out, attention)
    elif build.options.stages_attention or not (shape := _flash_shape(build, attention)):
        attend_in_stages(build, out, attention)
    elif _suits_matrices(attention) and _suits_matrix2(build, out):
        _on_matrix2(build, out, attention)
    elif _suits_matrices(attention) and (fragments := _fragment_shape(build, attention)):
        _on_fragments(build, out, attention, *fragments)
    else:
        _flash(build, out, attention, *shape)


def _launch(
    build: Builder,
    body: ShaderFile,
    out: View,
    attention: Attention,
    groups: list[Size],
    threads: int,
) -> None:
    build.dispatch(
        attention.given_to(body),
        {"q": attention.q, "k": attention.k, "v": attention.v, "mask": attention.mask},
        {"out": out},
        [*groups, out.shape[0]],
        [threads],
        Report(flops=attention.flops(attention.q.shape[3] + out.shape[3]), note=FLASH_NOTE),
    )


def _flash_shape(build: Builder, attention: Attention) -> tuple[int, int, int] | None:
    """The most rows and keys whose tiles fit in shared memory, and the threads for four rows."""
    key, value = (
        16 * (sizes.largest(sizes.divide_up(view.shape[3], 4)) + 1)
        for view in (attention.k, attention.v)
    )
    for rows, keys, cluster_size in ((64, 32, 8), (32, 32, 16), (16, 16, 16), (8, 8, 8)):
        needed = keys * (key + value) + rows * (key + 4 * keys)
        few_sums = value <= 16 * (2 * cluster_size + 1) or rows < 64  # or they would spill
        if few_sums and needed + _SHARED_SLACK <= build.device.max_shared_bytes:
            return rows, keys, cluster_size
    return None


def _flash(
    build: Builder, out: View, attention: Attention, rows: int, keys: int, cluster_size: int
) -> None:
    length, heads, key_heads = *out.shape[1:3], attention.k.shape[2]
    # Heads that share a K and V share a workgroup, so the cache is read once for all of them.
    groups = [key_heads, sizes.divide_up(length * sizes.divide(heads, key_heads), rows)]
    body = shader_file("attention_flash", TILE_ROWS=rows, TILE_KEYS=keys, CLUSTER_SIZE=cluster_size)
    _launch(build, body, out, attention, groups, rows // 4 * cluster_size)


def _suits_matrices(attention: Attention) -> bool:
    return all(
        view.format.stored == torch.float16
        and isinstance(view.shape[3], int)
        and 0 < view.shape[3] <= MAX_MATRIX_DEPTH
        for view in (attention.q, attention.k, attention.v)
    )


def _depths(attention: Attention, multiple: int) -> dict[str, int]:
    views = {"DEPTH": attention.k, "VALUE_DEPTH": attention.v}
    return {name: sizes.round_up(view.shape[3], multiple) for name, view in views.items()}


def _fragment_shape(build: Builder, attention: Attention) -> tuple[int, int] | None:
    """The rows and keys of a tile on KHR matrices, if the device has them and one fits."""
    device = build.device
    if not device.cooperative_matrix or device.few_registers:
        return None
    fragment_rows, *others = device.cooperative_matrix
    rows, cluster_size = 4 * fragment_rows, device.subgroup_size // fragment_rows
    halves = sum(_depths(attention, max(others)).values()) + 16  # of a key and a value, padded
    for keys in (64, 32) if halves <= 144 else (32,):  # wide heads leave fewer registers for a tile
        needed = 2 * keys * halves + rows * (6 * keys + 40)  # a score and a weight take six bytes
        runs = 8 <= 8 * cluster_size <= keys and rows * cluster_size <= device.max_threads
        if runs and needed <= device.max_shared_bytes:
            return rows, keys
    return None


def _on_fragments(build: Builder, out: View, attention: Attention, rows: int, keys: int) -> None:
    device = build.device
    assert device.cooperative_matrix
    cluster_size = device.subgroup_size // device.cooperative_matrix[0]
    body = shader_file(
        "attention_flash_fragments",
        TILE_ROWS=rows,
        TILE_KEYS=keys,
        CLUSTER_SIZE=cluster_size,
        **_depths(attention, max(device.cooperative_matrix[1:])),
    )
    groups = [out.shape[2], sizes.divide_up(out.shape[1], rows)]
    _launch(build, body, out, attention, groups, rows * cluster_size)


def _suits_matrix2(build: Builder, out: View) -> bool:
    device = build.device
    fits = device.max_threads >= _MATRIX_THREADS and device.max_shared_bytes >= _MATRIX_SHARED_BYTES
    return device.cooperative_matrix2 and fits and out.format.stored == torch.float16


def _matrix2_shape(build: Builder, attention: Attention) -> tuple[int, int, int]:
    """The rows, keys and depth of a tile. Each row has two threads."""
    batches, length, heads, _ = attention.q.shape
    depth = max(_depths(attention, 16).values())
    # Twice the rows share each load of the keys, which pays once small tiles would crowd the cores.
    # Causal tiles differ in length, so they can crowd more before the longest is held up.
    room = build.device.cores * (1 if attention.position is None else 2)
    crowded = build.when(batches * heads * sizes.divide_up(length, 64) > room)
    if not crowded or build.when(length <= 64):
        return 64, 64, depth
    # Deep heads leave no registers for more keys, and their threads must still share a tile evenly.
    return (128, 128, depth) if depth <= 64 else (128, 64, sizes.round_up(depth, 32))


def _on_matrix2(build: Builder, out: View, attention: Attention) -> None:
    rows, keys, depth = _matrix2_shape(build, attention)
    # From a texture, a thread would have to wait for each load to pack it as halves.
    q, k, v = (aligned(build, view, 8) for view in (attention.q, attention.k, attention.v))
    body = shader_file("attention_flash_matrix", TILE_ROWS=rows, TILE_KEYS=keys, DEPTH=depth)
    groups = [out.shape[2], sizes.divide_up(out.shape[1], rows)]
    _launch(build, body, out, replace(attention, q=q, k=k, v=v), groups, 2 * rows)
