"""Borders round a tensor's last dims: a constant, or the tensor's own elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..base import sizes
from ..base.errors import check_choice
from ..base.sizes import Size
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .concatenation import Piece, assemble
from .registry import ANY_TENSOR, Need, Operand, Spec, register


def _reflect(i: Size, length: Size) -> Size:
    distance = sizes.maximum(i, -i)
    return sizes.minimum(distance, 2 * (length - 1) - distance)


# The position that each mode reads for position i, which may lie outside the tensor.
_SOURCES: dict[str, Callable[[Size, Size], Size]] = {
    "reflect": _reflect,
    "replicate": lambda i, length: sizes.minimum(sizes.maximum(i, 0), length - 1),
    "circular": lambda i, length: sizes.remainder(i + length, length),
}


def _cropped(length: Size, widths: Sequence[Size], pair: int) -> tuple[Size, Size]:
    """The start and length of what a pair of widths leaves of a dim."""
    before, after = (sizes.minimum(width, 0) for width in widths[2 * pair : 2 * pair + 2])
    return -before, sizes.expand(length + before + after)


def _pad_shape(
    need: Need, x: Operand, widths: Sequence[Size], mode: str, value: Any = None
) -> Spec:
    """`widths` go before and after the last dim, then the one before it. Negative ones crop."""
    check_choice("mode", mode, ["constant", *_SOURCES])
    count, shape = len(widths) // 2, list(x.shape)
    need(len(widths) == 2 * count and count <= len(shape), "it takes two widths for each dim")
    for place, width in enumerate(widths):
        length = x.shape[-1 - place // 2]
        shape[-1 - place // 2] += width
        need(mode == "constant" or length > 0, "an empty dim has no border")
        if mode in ("reflect", "circular"):
            room = length - 1 if mode == "reflect" else _cropped(length, widths, place // 2)[1]
            need(width <= room, f"a border of {width} must be shorter: at most {room}")
    for length in shape:
        need(length >= 0, f"the padded length {length} must not be negative")
    return Spec(tuple(shape), x.dtype)


_X = tensor(2, 3, 5, 7)


def _pad(
    build: Builder, out: View, x: View, widths: Sequence[Size], mode: str, value: Any = None
) -> None:
    before = dict(zip(range(x.rank - 1, -1, -1), widths[::2], strict=False))
    if mode == "constant":
        return assemble(build, out, [Piece(x, before)], value or 0)
    if mode == "circular":  # it wraps round what the cropping leaves, unlike the other modes
        for pair, axis in enumerate(before):
            x = x.narrow(axis, *_cropped(x.shape[axis], widths, pair))
            before[axis] = sizes.maximum(before[axis], 0)

    def source(*index: Size) -> list[Size]:
        return [
            _SOURCES[mode](i - before[axis], x.shape[axis]) if axis in before else i
            for axis, i in enumerate(index)
        ]

    build.copy(out, x.remap(out.shape, source))


PAD = register(
    "aten.pad",
    features=ANY_TENSOR,
    shape=_pad_shape,
    lower=_pad,
    cases=[
        Case(_X, [7, 2, 0, 3], "circular"),
        Case(_X, [-1, 2, 3, -2], "circular"),
        Case(tensor(3, 5), [1, 2]),
    ],
)


CONSTANT_PAD = register(
    "aten.constant_pad_nd",
    features=ANY_TENSOR,
    shape=lambda need, x, widths, value: _pad_shape(need, x, widths, "constant"),
    lower=lambda build, out, x, widths, value: _pad(build, out, x, widths, "constant", value),
    cases=[Case(_X, [2, 1, -1, 3], 1.5)],
)
_CASES = [Case(tensor(3, 5), [4, 2]), Case(_X, [2, -1, 0, 3]), Case(_X, [1, 0, 2, 1, 1, 2])]
for _stem, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    for _rank, _case in enumerate(_CASES, 1):
        register(
            f"aten.{_stem}_pad{_rank}d",
            features=ANY_TENSOR,
            shape=partial(_pad_shape, mode=_mode),
            lower=partial(_pad, mode=_mode),
            cases=[_case],
        )
