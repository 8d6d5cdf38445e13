"""Chooses a kernel variant for a matrix product. Linears, matmuls and convolutions come here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base import sizes
from ..base.options import Layout
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.builder import Builder, has_aligned_rows
from ..codegen.views import View, lies_in_runs
from .epilogues import NO_EPILOGUE, Epilogue
from .row_kernels import power_of_two

MATVEC_ROWS = 4
"""Up to this many rows, it is faster to read the weights again for each row than to fill a tile."""
_BUSY_WORKGROUPS = 128  # about as many as keep a large GPU busy
_HALF = torch.float16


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
    """out[b, m, n] = epilogue(sum over k of x[b, m, k] * w[b, n, k])."""
    device = build.device
    if 0 in out.shape:
        return
    halves = x.format.stored == _HALF and (w.scales or w.values).format.stored == _HALF
    if is_matvec(build, x.shape[1]) or x.shape[2] == 0:
        matvec(build, out, x, w, epilogue)
    elif halves and device.cooperative_matrix2 and _fit_buffers(build, out, x, w):
        _workgroup_matrices(build, out, x, w, epilogue)
    elif halves and device.cooperative_matrix:
        _subgroup_matrices(build, out, x, w, epilogue)
    else:
        _tiles(build, out, x, w, epilogue)


def is_int8(x: View, w: Weights) -> bool:
    """Whether the product is of bytes. Its epilogue then gets an exact int as `product0`."""
    return x.dtype == w.values.dtype == torch.int8


def _depth(x: View, w: Weights) -> Size:
    """K as the shaders count it: in words of four, for bytes."""
    return sizes.divide_up(x.shape[2], 4) if is_int8(x, w) else x.shape[2]


def _run(
    build: Builder, shader: str, out: View, x: View, w: Weights, epilogue: Epilogue, **how: Any
) -> None:
    batches, rows, columns = out.shape
    if is_int8(x, w):
        operands = {"x": x, "w": w.values}.items()
        wide = (n for n, v in operands if v.format.stored == torch.int8 and lies_in_runs(v, 16))
        how |= {"INT8_LENGTH": x.shape[2], "in_words": tuple(wide)}
    build.dispatch(
        shader,
        {"x": x, **w.reads, **epilogue.operands, **how.pop("reads", {})},
        {"out": out},
        flops=2 * x.numel * w.values.shape[1],
        M=rows,
        N=columns,
        K=_depth(x, w),
        GROUP_SIZE=w.group or None,
        **epilogue.constants,
        **how,
    )


def matvec(
    build: Builder,
    out: View,
    x: View,
    w: Weights,
    epilogue: Epilogue,
    norm: tuple[View | None, float] | None = None,
) -> None:
    """For few rows. `norm` is the weight and epsilon of an RMS norm to apply to `x` first.

    `w` may stack several matrices of the output's width: the epilogue then gets a product of each.
    """
    batches, rows, columns = out.shape
    depth, values = _depth(x, w), w.values
    parts = sizes.divide(values.shape[1], columns)
    # A thread reads its weights 16 bytes at a time where the layout allows.
    if w.scales is not None:
        chunk = 32 if w.group % 32 == 0 else 4
    else:
        wide = values.format.stored == _HALF and sizes.divisible(depth, 8)
        chunk = 8 if wide and has_aligned_rows(values, 8) else 4
    cluster_size, each, threads = _matvec_shape(
        build, sizes.divide_up(depth, chunk), columns, w, out
    )
    _run(
        build,
        "linear_matvec",
        out,
        x,
        w,
        epilogue,
        groups=[sizes.divide_up(columns, threads // cluster_size * each), rows, batches],
        threads=[threads],
        reads={"norm_weight": norm and norm[0]},
        EPSILON=norm and float(norm[1]),
        CLUSTER_SIZE=cluster_size,
        COLUMNS=each,
        CHUNK=chunk,
        PARTS=parts,
    )


def _matvec_shape(
    build: Builder, chunks: Size, columns: Size, w: Weights, out: View
) -> tuple[int, int, int]:
    """The threads in a cluster, the columns that it computes, and the threads in a workgroup."""
    device = build.device
    if device.narrow_subgroups:  # barriers and loads cost the most there
        return device.subgroup_size, 4, min(128, device.max_threads)
    # Each thread does only one or two loads, so that many memory requests overlap.
    wanted = sizes.largest(chunks) if w.scales else sizes.largest(chunks) // 4 + 1
    cluster_size = power_of_two(wanted, 4, min(device.max_threads, 256))
    # In a large layer a cluster takes four 4-bit rows, so that it converts x a quarter as often.
    shares_x = w.scales is not None and sizes.largest(columns) * cluster_size >= 2**18
    each = 4 if shares_x or out.format.is_texture else 1  # a texel must be written whole
    return cluster_size, each, max(cluster_size, min(256 if shares_x else 128, device.max_threads))


def _tile_counts(out: View, rows: int, columns: int) -> list[Size]:
    return [
        sizes.divide_up(out.shape[1], rows),
        sizes.divide_up(out.shape[2], columns),
        out.shape[0],
    ]


def _fills(build: Builder, out: View, rows: int, columns: int) -> bool:
    """Whether tiles of this size are numerous enough, and not mostly empty."""
    count = sizes.product(_tile_counts(out, rows, columns))
    if sizes.largest(out.shape[2]) <= columns // 2:
        return False
    return build.when(out.shape[1] > rows // 2) and build.when(count >= _BUSY_WORKGROUPS)


def _split(build: Builder, out: View, x: View, w: Weights, tile: tuple[int, int], step: int) -> int:
    """How many partitions to split K into, when the tiles alone would leave most of a GPU idle."""
    depth = x.shape[2]
    if out.shape[0] != 1 or w.scales is not None or not isinstance(depth, int):
        return 1
    count = sizes.product(_tile_counts(out, *tile))
    step *= 4 if is_int8(x, w) else 1
    for splits in (8, 4, 2):
        worthwhile = depth % (splits * step) == 0 and depth // splits >= 512
        if worthwhile and build.when(count * splits <= _BUSY_WORKGROUPS):
            return splits
    return 1


def _in_tiles(
    build: Builder,
    shader: str,
    out: View,
    x: View,
    w: Weights,
    epilogue: Epilogue,
    tile: tuple[int, int, int],
    **how: Any,
) -> None:
    how |= dict(zip(("TILE_M", "TILE_N", "TILE_K"), tile, strict=True))
    splits = _split(build, out, x, w, tile[:2], tile[2])
    while splits > 1 and splits + len(epilogue.operands) >= build.device.max_buffer_bindings:
        splits //= 2  # the dispatch that adds them binds each one
    if splits == 1:
        _run(build, shader, out, x, w, epilogue, groups=_tile_counts(out, *tile[:2]), **how)
        return

    # Split-K: the shader takes each partition of K as a batch, and a second dispatch adds them.
    def partitioned(view: View) -> View:
        return view.reshape(view.shape[1], splits, view.shape[2] // splits).permute(1, 0, 2)

    shape = (
        splits,
        sizes.minimum(out.shape[1], tile[0] * _BUSY_WORKGROUPS // splits),
        out.shape[2],
    )
    layout = Layout(pad={-1: 8})
    dtype = torch.int32 if is_int8(x, w) else torch.float32
    partial = build.scratch("partial", shape, dtype, layout=layout, exact=True)
    how |= {"groups": _tile_counts(partial, *tile[:2]), "note": f"K is split in {splits}"}
    _run(
        build,
        shader,
        partial,
        partitioned(x),
        replace(w, values=partitioned(w.values)),
        NO_EPILOGUE,
        **how,
    )
    partial = partial.narrow(1, 0, out.shape[1])
    sums = {f"partial{i}": partial.narrow(0, i, 1) for i in range(splits)}
    statement = f"{glsl.value_type(dtype)} product0 = {' + '.join(sums)};\n{epilogue.statement}"
    build.pointwise(out, statement, {**sums, **epilogue.operands}, shader_name="sum_runs")


def _tiles(build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue) -> None:
    side = 128 if build.device.max_threads >= 256 and _fills(build, out, 128, 128) else 64
    _in_tiles(
        build, "linear_tiled", out, x, w, epilogue, (side, side, 16), threads=[(side // 8) ** 2]
    )


def _subgroup_matrices(build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue) -> None:
    assert build.device.cooperative_matrix
    rows, columns, depth = build.device.cooperative_matrix
    # Sixteen matrices to a subgroup pay only if they are large; small ones just bloat the code.
    large = min(rows, columns) >= 16 and _fills(build, out, 128, 128)
    side = 128 if large else 4 * max(rows, columns)
    _in_tiles(
        build,
        "linear_subgroup_matrix",
        out,
        x,
        w,
        epilogue,
        (side, side, 32),
        threads=[4 * build.device.subgroup_size],
        FRAGMENT_M=rows,
        FRAGMENT_N=columns,
        FRAGMENT_K=depth,
    )


def _fit_buffers(build: Builder, out: View, x: View, w: Weights) -> bool:
    """Workgroup matrices load straight from memory, so each operand must be one binding."""
    weights = sizes.product((*w.values.shape[:2], x.shape[2]))
    largest = max(map(sizes.largest, (out.numel, x.numel, weights)))
    # A gathered operand, such as a convolution's patches, would have to be written out whole.
    if any(not view.strided and sizes.largest(view.numel) > 2**26 for view in (x, w.values)):
        return False
    # Matrices are stored as halves or floats.
    return out.dtype != torch.bfloat16 and 4 * largest <= build.device.max_buffer_bytes


def _workgroup_tile(build: Builder, out: View) -> tuple[tuple[int, int, int], int]:
    for rows, columns, threads in ((128, 128, 256), (128, 64, 128)):
        if _fills(build, out, rows, columns):
            return (rows, columns, 64), threads
    return (64, 64, 64), 128


def _workgroup_matrices(build: Builder, out: View, x: View, w: Weights, epilogue: Epilogue) -> None:
    values = w.values
    if w.scales is not None:
        shape = (*values.shape[:2], x.shape[2])
        values = build.scratch("weights", shape, _HALF, layout=Layout(pad={-1: 8}))
        groups = sizes.divide_up(values.numel, 4 * 256)
        how: dict[str, Any] = {"N": shape[1], "K": shape[2], "GROUP_SIZE": w.group}
        build.dispatch("dequantize", w.reads, {"out": values}, [groups], [256], **how)
    x, values = build.aligned(x, 8), build.aligned(values, 8)
    tile, threads = _workgroup_tile(build, out)
    with build.matrix_output(out, *tile[:2]) as target:
        shader = "linear_workgroup_matrix"
        _in_tiles(build, shader, target, x, Weights(values), epilogue, tile, threads=[threads])
