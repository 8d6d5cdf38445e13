"""The geometry of a window that slides over the last axes of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Shape, Size
from .registry import Need


def per_axis(name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    """An argument that is one integer for all the axes, or one for each."""
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if len(values) not in (1, rank) or not all(isinstance(n, int) and n >= least for n in values):
        raise LabError(f"{name} must be 1 or {rank} integers of at least {least}, not {given!r}")
    return values * (rank // len(values))


class Window(NamedTuple):
    size: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, size: Shape, stride: Any, padding: Any, dilation: Any) -> Window:
        return cls(
            size,
            per_axis("stride", stride, len(size), 1),
            per_axis("padding", padding, len(size), 0),
            per_axis("dilation", dilation, len(size), 1),
        )

    @property
    def spans(self) -> Shape:
        """From the first element that the window touches to the last."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def places(self, need: Need, space: Sequence[Size], ceil_mode: bool = False) -> Shape:
        """How many windows fit along each axis. With `ceil_mode` the last may overhang."""
        counts = []
        for length, span, stride, padding in zip(
            space, self.spans, self.stride, self.padding, strict=True
        ):
            room = sizes.expand(length + 2 * padding - span + (stride - 1) * ceil_mode)
            need(room >= 0, f"a window of {span} does not fit in {length}, padded by {padding}")
            count = sizes.divide(room, stride) + 1
            if ceil_mode:  # but it may not start in the padding
                count = sizes.minimum(count, sizes.divide_up(length + padding, stride))
            counts.append(sizes.maximum(count, 0))
        return tuple(counts)
