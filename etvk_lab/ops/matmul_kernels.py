"""Chooses a kernel variant for a matrix product. Linears, matmuls and convolutions come here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.bodies import ShaderFile, shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report, Views
from ..codegen.views import View, lies_in_runs
from .aligned_operands import (
    aligned_output,
    as_matrices,
    fits_matrices,
    from_mirror,
    is_gathered_in_words,
    matrix_output,
)
from .epilogues import NO_EPILOGUE, Epilogue
from .row_kernels import power_of_two
from .tilings import (
    PLAIN_TILES,
    WORKGROUP_MATRIX_TILES,
    Tile,
    Tiling,
    choose_tiling,
    conversion_microseconds,
    subgroup_matrix_tiles,
)

MATVEC_ROWS = 4
"""Up to this many rows, it is faster to read the weights again for each row than to fill a tile."""
_HALF = torch.float16
_EXPANDED_ROWS = (
    256  # only more rows repay expanding 4-bit weights in memory, for workgroup matrices
)
_VOCABULARY = 32768
_TEXTURE_TILE_SUMS, _LARGE_RESULT = 64 * 64, 1 << 19


@dataclass(frozen=True)
class Weights:
    """The right operand, as [batch, N, K]."""

    values: View
    """With `scales`, int32 words [batch, N, K / 8] of eight 4-bit values each, offset by 8."""
    scales: View | None = None
    """[N, K / group]"""
    group: int = 0

    @property
    def reads(self) -> dict[str, View | None]:
        return {"w": self.values, "scales": self.scales}


def is_matvec(build: Builder, rows: Size) -> bool:
    return build.when(rows <= MATVEC_ROWS)


def multiply(
    build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    """out[b, m, n] = epilogue(sum over k of x[b, m, k] * w[b, n, k]).

    `w` may stack several matrices of the output's width: the epilogue then gets a product of each.
    """
    if 0 in out.shape:
        return
    if is_matvec(build, x.shape[1]) or x.shape[2] == 0:
        matvec(build, out, x, w, epilogue)
        return
    halves = x.format.stored == _HALF and (w.scales or w.values).format.stored == _HALF
    if halves and _suits_workgroup_matrices(build, out, x, w):
        _workgroup_matrices(build, out, x, w, epilogue)
    elif _parts(out, w) > 1:
        _side_by_side(build, out, x, w, epilogue)
    elif halves and (tiles := subgroup_matrix_tiles(build.device)):
        tiling = _tiling(build, out, x, w, epilogue, tiles)
        _in_tiles(build, shader_file("linear_subgroup_matrix"), out, x, w, epilogue, tiling)
    else:
        tiling = _tiling(build, out, x, w, epilogue, PLAIN_TILES)
        _in_tiles(build, shader_file("linear_tiled"), out, x, w, epilogue, tiling)


def _parts(out: View, w: Weights) -> int:
    """How many matrices `w` stacks."""
    return 1 if w.values.shape[1] == out.shape[2] else w.values.shape[1] // out.shape[2]


def _side_by_side(build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue) -> None:
    """Where a tile would hold too many sums for several parts, a second dispatch joins them."""
    shape, width = (*out.shape[:2], w.values.shape[1]), out.shape[2]
    wide = build.scratch("products", shape, x.dtype, layout=Layout(out.format.storage))
    multiply(build, wide, x, w)
    products = {f"product{i}": wide.narrow(2, i * width, width) for i in range(_parts(out, w))}
    build.pointwise(out, epilogue.statement, {**products, **epilogue.operands})


def is_int8(x: View, w: Weights) -> bool:
    """Whether the product is of bytes. Its epilogue then gets an exact int as `product0`."""
    return x.dtype == w.values.dtype == torch.int8


def _depth(x: View, w: Weights) -> Size:
    """K as the shaders count it: in words of four, for bytes."""
    return sizes.divide_up(x.shape[2], 4) if is_int8(x, w) else x.shape[2]


class _Launch(NamedTuple):
    """What differs among the kernels of a product."""

    body: ShaderFile
    groups: Sequence[Size]
    threads: int
    reads: Views = {}
    note: str = ""


def _run(
    build: Builder, launch: _Launch, out: View, x: View, w: Weights, epilogue: Epilogue
) -> None:
    body = launch.body.with_constants(
        M=out.shape[1],
        N=out.shape[2],
        K=_depth(x, w),
        PARTS=_parts(out, w),
        **epilogue.constants,
    )
    if w.group:
        body = body.with_constants(GROUP_SIZE=w.group)
    if is_int8(x, w):
        wide = (
            name
            for name, view in {"x": x, "w": w.values}.items()
            if view.format.stored == torch.int8
            and lies_in_runs(view.format, view.shape, view.address, 16)
        )
        body = body.with_constants(INT8_LENGTH=x.shape[2], in_words=tuple(wide))
    reads = {"x": x, **w.reads, **epilogue.operands, **launch.reads}
    report = Report(flops=2 * x.numel * w.values.shape[1], note=launch.note)
    build.dispatch(body, reads, {"out": out}, launch.groups, [launch.threads], report)


def matvec(
    build: Builder,
    out: View,
    x: View,
    w: Weights,
    epilogue: Epilogue,
    norm: tuple[View | None, float] | None = None,
) -> None:
    """For few rows. `norm` is the weight and epsilon of an RMS norm to apply to `x` first."""
    batches, rows, columns = out.shape
    depth = _depth(x, w)
    # A thread reads its weights 16 bytes at a time where the layout allows.
    wide = 32 if w.scales else 8 if w.values.format.stored == _HALF else 4
    chunk = wide if sizes.divisible(depth, wide) and w.group % wide == 0 else 4
    cluster_size, each, threads = _matvec_shape(
        build, sizes.largest(sizes.divide_up(depth, chunk)), w, out, norm is not None
    )
    body = shader_file(
        "linear_matvec",
        EPSILON=norm and float(norm[1]),
        CLUSTER_SIZE=cluster_size,
        COLUMNS=each,
        CHUNK=chunk,
        FEW_PASSES=isinstance(depth, int) and depth <= 8 * chunk * cluster_size,
        B=batches,
    )
    groups = [sizes.divide_up(columns, threads // cluster_size * each), rows, batches]
    launch = _Launch(body, groups, threads, {"norm_weight": norm and norm[0]})
    _run(build, launch, out, x, w, epilogue)


def _matvec_shape(
    build: Builder, chunks: int, w: Weights, out: View, normed: bool
) -> tuple[int, int, int]:
    """The threads in a cluster, the columns that it computes, and the threads in a workgroup."""
    device = build.device
    if device.narrow_subgroups:  # barriers and loads cost the most there
        return device.subgroup_size, 4, min(128, device.max_threads)
    # With one or two loads to a thread, the most requests overlap. A layer as wide as a vocabulary
    # has enough of them anyway, and gains more from the shorter sums of small clusters.
    most = min(256 if chunks > 512 or w.scales else 128, device.max_threads)
    if sizes.largest(out.shape[2]) >= _VOCABULARY:
        chunks //= 2 if w.scales else 4
    cluster_size = power_of_two(chunks, 4, most)
    # Columns share the work on x, which is much for a norm, or beside 4-bit weights if there are
    # threads to spare. A texel must be written whole.
    many = w.scales is not None and sizes.largest(out.shape[2]) * cluster_size >= 2**17
    each = 4 if many or out.format.is_texture else 2 if normed and _parts(out, w) == 1 else 1
    return cluster_size, each, max(cluster_size, min(128, device.max_threads))


def _tiling(
    build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue, tiles: Sequence[Tile]
) -> Tiling:
    parts = _parts(out, w)
    tiles = [
        tile._replace(microseconds=parts * tile.microseconds)
        for tile in tiles
        if parts * tile.columns <= 256  # more sums than that do not fit in registers
    ]
    whole = isinstance(x.shape[2], int) and x.shape[2] % 4 == 0
    can_split = whole and out.shape[0] == parts == 1 and w.scales is None
    room = build.device.max_buffer_bindings - len(epilogue.operands) - 1  # the sum binds each one
    return choose_tiling(build, out.shape, _depth(x, w), tiles, room if can_split else 1)


def _in_tiles(
    build: Builder,
    body: ShaderFile,
    out: View,
    x: View,
    w: Weights,
    epilogue: Epilogue,
    tiling: Tiling,
) -> None:
    tile, splits, most_rows = tiling
    body = body.with_constants(**tile.constants)
    if splits == 1:
        _run(build, _Launch(body, tile.counts(out.shape), tile.threads), out, x, w, epilogue)
        return

    # Split-K: the shader takes each partition of K as a batch, and a second dispatch adds them.
    def partitioned(view: View) -> View:
        return view.reshape(view.shape[1], splits, view.shape[2] // splits).permute(1, 0, 2)

    shape = (splits, sizes.minimum(out.shape[1], most_rows), out.shape[2])
    dtype = torch.int32 if is_int8(x, w) else torch.float32
    partial = build.scratch(
        "partial", shape, dtype, layout=Layout("buffer", pad={-1: 8}), exact=True
    )
    launch = _Launch(body, tile.counts(partial.shape), tile.threads, note=f"K is split in {splits}")
    weights = replace(w, values=partitioned(w.values))
    _run(build, launch, partial, partitioned(x), weights, NO_EPILOGUE)
    partial = partial.narrow(1, 0, out.shape[1])
    sums = {f"partial{i}": partial.narrow(0, i, 1) for i in range(splits)}
    statement = f"{glsl.value_type(dtype)} product0 = {' + '.join(sums)};\n{epilogue.statement}"
    report = Report(flops=out.numel, shader_name="sum_runs")
    build.pointwise(out, statement, {**sums, **epilogue.operands}, report)


def _suits_workgroup_matrices(build: Builder, out: View, x: View, w: Weights) -> bool:
    if not fits_matrices(build, out.shape, x.shape, (*w.values.shape[:2], x.shape[2])):
        return False
    if out.dtype == torch.bfloat16 or _parts(out, w) > 2:  # they store halves or floats
        return False
    # A gathered operand, such as a convolution's patches, would have to be written out whole.
    # Subgroup matrices read it where it lies, which pays if they can take 16 bytes at a time.
    if subgroup_matrix_tiles(build.device) and is_gathered_in_words(build, x):
        return False
    if any(not view.strided and sizes.largest(view.numel) > 2**26 for view in (x, w.values)):
        return False
    return w.scales is None or build.when(x.shape[1] > _EXPANDED_ROWS)


def _workgroup_matrices(build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue) -> None:
    values = w.values
    if w.scales is not None:
        shape = (*values.shape[:2], x.shape[2])
        values = build.scratch("weights", shape, _HALF, layout=Layout(pad={-1: 8}))
        groups = sizes.divide_up(shape[1] * sizes.divide_up(shape[2], 8), 256)
        body = shader_file("dequantize", N=shape[1], K=shape[2], GROUP_SIZE=w.group)
        build.dispatch(body, w.reads, {"out": values}, [groups], [256])
    x, values = as_matrices(build, x), as_matrices(build, values)
    w = Weights(values)
    # These matrices read a residual one element at a time, which is slow from a texture.
    operands = {name: from_mirror(build, view) for name, view in epilogue.operands.items()}
    epilogue = replace(epilogue, operands=operands)
    # A tile reaches a texture through shared memory. A large one would take that from the driver's
    # own loads and halve their speed, so it goes to a buffer, which is then converted.
    # So does a large result, whose conversion runs beside the next product.
    most = _TEXTURE_TILE_SUMS // _parts(out, w) if sizes.largest(out.numel) < _LARGE_RESULT else 0
    after = conversion_microseconds(out.numel) if out.format.is_texture else 0.0
    tiles = [
        tile._replace(after=after) if tile.rows * tile.columns > most else tile
        for tile in WORKGROUP_MATRIX_TILES
    ]
    tiling = _tiling(build, out, x, w, epilogue, tiles)
    tile = tiling.tile
    # A small tile gains too little from unrolling for the time that it takes to compile.
    body = shader_file(
        "linear_workgroup_matrix",
        UNROLL=32 if tile.rows >= 128 else 16,
        whole_m=build.when(out.shape[1] >= tile.rows),
        whole_n=sizes.divisible(out.shape[2], 4) and build.when(out.shape[2] >= tile.columns),
    )
    output: AbstractContextManager[View] = nullcontext(out)  # the sum of partitions writes any view
    if tiling.splits == 1:
        output = (
            aligned_output(build, out, 8) if tile.after else matrix_output(build, out, *tile[:2])
        )
    with output as target:
        _in_tiles(build, body, target, x, w, epilogue, tiling)
