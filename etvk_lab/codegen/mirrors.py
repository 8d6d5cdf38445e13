"""Mirrors: copies of textures in buffers, for matrix units, which can load from nothing else.

The dispatch that writes the texture fills the mirror too, so this conversion needs no dispatch.
"""

from __future__ import annotations

from dataclasses import replace

from . import source, surplus
from .accessors import MIRROR, Binding
from .dispatch import Dispatch
from .views import Tensor, View

NOTE = "a mirror, for matrix units"


def add_mirror(writer: Dispatch, texture: Tensor, mirror: Tensor) -> bool:
    """Make `writer` store to `mirror` all that it stores to `texture`, if its shader can."""
    if writer.key is None or writer.tensors.count(texture) != 1:
        return False
    own = writer.bindings[writer.tensors.index(texture)]
    view = View(own.shape, own.address, texture).moved_to(mirror)
    key = replace(
        writer.key, mirrors=(*writer.key.mirrors, Binding.of(own.name + MIRROR, view, True))
    )
    shader = source.assemble(key)
    if surplus.crowding(shader.descriptors, key.device):
        return False
    writer.key, writer.shader, writer.bindings = key, shader, key.bindings + key.mirrors
    writer.tensors += (mirror,)
    writer.bytes_moved += view.numel * view.format.stored.itemsize
    writer.note = "; ".join(filter(None, (writer.note, f"also fills {mirror.name}")))
    return True
