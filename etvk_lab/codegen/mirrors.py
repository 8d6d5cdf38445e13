"""Mirrors: copies of textures in buffers, for matrix units, which can load from nothing else.

The dispatch that writes the texture fills the mirror too, so this conversion needs no dispatch.
"""

from __future__ import annotations

from dataclasses import replace

from . import surplus
from .accessors import MIRROR, Binding
from .dispatch import Dispatch
from .views import Tensor, View

NOTE = "a mirror, for matrix units"


def add_mirror(writer: Dispatch, texture: Tensor, mirror: Tensor) -> bool:
    """Make `writer` store to `mirror` all that it stores to `texture`, if its shader can."""
    if writer.tensors.count(texture) != 1:
        return False
    own = writer.bindings[writer.tensors.index(texture)]
    view = View(own.shape, own.address, texture).moved_to(mirror)
    added = Binding.of(own.name + MIRROR, view, True)
    frame = replace(writer.frame, mirrors=(*writer.frame.mirrors, added))
    shader = writer.body.adapted(frame)
    if shader is None or surplus.crowding(shader.descriptors, frame.device):
        return False
    writer.frame, writer.shader = frame, shader
    writer.tensors += (mirror,)
    writer.bytes_moved += view.numel * view.format.stored.itemsize
    writer.note = "; ".join(filter(None, (writer.note, f"also fills {mirror.name}")))
    return True
