"""Launches a thread for each texel of a result, in the order in which that lies in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.sizes import Size
from .bodies import ShaderFile
from .dispatch import Report, Views
from .views import Index, IndexMap, View, indices

ELEMENTWISE_THREADS = 256
PATCH_ROWS = 8


class Dispatcher(Protocol):
    """A `Builder`, which imports this module for its own copies."""

    device: Capabilities

    @property
    def dispatch(self) -> Callable[..., None]: ...


def each_texel(
    build: Dispatcher,
    body: ShaderFile,
    reads: Views,
    out: View,
    report: Report,
    threads: int | None = None,
    patch: int = 1,
) -> None:
    """Run a shader with a thread for each texel of a matrix: see include/own_texel.glsl."""
    rows, columns = out.shape
    threads = threads or min(ELEMENTWISE_THREADS, build.device.max_threads)
    # A texture's neighbours in memory form a patch, so a workgroup covers several rows.
    patch = max(patch, PATCH_ROWS if out.format.is_texture else 1)
    patch = patch if sizes.largest(rows) >= patch else 1
    texels = sizes.round_up(rows, patch) * sizes.divide_up(columns, 4)
    body = body.with_constants(OUT_ROWS=rows, OUT_COLUMNS=columns, PATCH_ROWS=patch)
    build.dispatch(body, reads, {"out": out}, [sizes.divide_up(texels, threads)], [threads], report)


def each_element(
    build: Dispatcher,
    body: ShaderFile,
    reads: Views,
    out: View,
    report: Report = Report(),
    shape: Sequence[Size] | None = None,
) -> None:
    """Run a shader that gives `element(i0, ...)` of `out`, seen as `shape`, in any layout."""
    seen = tuple(map(sizes.simplify, out.shape if shape is None else shape))
    arrange = _texel_order(out)
    index = arrange(IndexMap(seen, indices(seen)).reshape(*out.shape)).address
    each_texel(build, body.with_constants(element_index=index), reads, arrange(out), report)


def each_broadcast(
    build: Dispatcher,
    body: ShaderFile,
    operands: Mapping[str, View],
    out: View,
    report: Report,
    threads: int | None = None,
) -> None:
    """`each_texel` for any shape, with operands that broadcast to `out`."""
    operands = {name: view.broadcast(*out.shape) for name, view in operands.items()}
    down = _transposed_axis(out, operands.values())
    arrange, patch = _texel_order(out, down), 1
    if down is not None:  # a patch then reads along its columns, and writes along its rows
        patch = PATCH_ROWS
    elif all(view.strided for view in (out, *operands.values())):
        flat = [arrange(view).reshape(1, out.numel) for view in (out, *operands.values())]
        if all(view.strided for view in flat):  # then ragged rows can still move as vectors
            out, operands = flat[0], dict(zip(operands, flat[1:], strict=True))
            arrange = View.rows
    reads = {name: arrange(view) for name, view in operands.items()}
    each_texel(build, body, reads, arrange(out), report, threads, patch)


def packed_axis(view: View) -> int | None:
    """The view's axis along which neighbours share a texel, or are adjacent in a buffer."""
    if view.format.is_texture:
        packed = sizes.symbols_in(view.address[view.format.packed_axis])
        index = indices(view.shape)
        axes = [axis for axis, i in enumerate(index) if isinstance(i, Index) and i in packed]
    else:
        strides = view.strided[1] if view.strided else ()
        axes = [axis for axis, stride in enumerate(strides) if stride == 1]
    return axes[-1] if axes else None


def _transposed_axis(out: View, operands: Iterable[View]) -> int | None:
    """The packed axis of an operand that is read across its packing, if there is one."""
    along = packed_axis(out)
    if along is None:
        return None
    column = sizes.symbols_in(indices(out.shape)[along])
    varying = (view for view in operands if column & sizes.symbols_in(*view.address))
    return next((axis for axis in map(packed_axis, varying) if axis not in (None, along)), None)


def _texel_order(out: View, down: int | None = None) -> Callable[[Any], Any]:
    """Rearranges views of `out`'s shape as matrices whose rows run along its packed dim.

    Successive rows step along the axis `down`.
    """
    along = packed_axis(out)
    if along is None and (out.format.is_texture or not out.rank):
        return lambda view: view.reshape(out.numel, 1)
    last = [axis for axis in (down, out.rank - 1 if along is None else along) if axis is not None]
    order = [*(axis for axis in range(out.rank) if axis not in last), *last]
    return lambda view: view.permute(*order).rows()
