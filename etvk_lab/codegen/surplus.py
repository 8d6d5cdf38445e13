"""What to do when a shader binds more buffers, or more images, than the device allows.

The two kinds are counted apart, so an operand of the crowded kind is read from a copy of the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from .accessors import Binding, Descriptor
from .views import View, flat_index, indices, split_index


class Crowding(NamedTuple):
    kind: Descriptor
    bound: int
    allowed: int


def crowding(descriptors: Sequence[Descriptor], device: Capabilities) -> Crowding | None:
    limits: dict[Descriptor, int] = {
        "buffer": device.max_buffer_bindings,
        "image": device.max_image_bindings,
    }
    kinds: list[Descriptor] = ["image" if kind == "sampler" else kind for kind in descriptors]
    counts = (Crowding(kind, kinds.count(kind), most) for kind, most in limits.items())
    return next((count for count in counts if count.bound > count.allowed), None)


def operand_to_move(crowded: Crowding, bindings: Iterable[Binding]) -> str:
    """The name of the smallest of these operands that is of the crowded kind."""
    movable = [
        binding
        for binding in bindings
        if binding.format.is_texture == (crowded.kind == "image")
        and binding.format.stored != torch.int64
        and sizes.largest(binding.format.elements)
    ]
    if not movable:
        raise LabError(
            f"its shader binds more tensors than the device allows: {crowded.bound} "
            f"{crowded.kind}s, where the limit is {crowded.allowed}. Try fuse=False."
        )
    return min(movable, key=lambda binding: sizes.largest(binding.format.elements)).name


def folded(view: View, extent: int) -> View:
    """All of a view's buffer, in a shape that a texture can hold. Its last element fills it up."""
    count = sizes.largest(view.format.elements)
    width = min(count, 4 * extent)
    rows = sizes.divide_up(count, width)
    shape = (sizes.divide_up(rows, extent), min(rows, extent), width)
    offset = flat_index(indices(shape), shape)
    if sizes.product(shape) > count:
        offset = sizes.minimum(offset, count - 1)
    return View(shape, (offset,), view.tensor)


def unfolded(view: View, copy: View) -> View:
    """A view of a buffer, over a copy of what `folded` gave."""
    index = split_index(view.address[0], copy.shape)
    return View(view.shape, copy.at(*index), copy.tensor, inside=view.inside)
