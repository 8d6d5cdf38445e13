"""Finds the values that are images, which suit another packing than rows of numbers do."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.options import Packing
from ..graph.nodes import Node, Value
from ..ops.convolution import lower_convolution

_PACKINGS: dict[int, Packing] = {3: "height", 4: "channels"}


def images(nodes: Sequence[Node]) -> dict[Value, Packing]:
    """The activations that convolutions read or write, and those made from them.

    Each has the packing that puts its channels side by side: [N, C, H, W] or [N, C, L].
    """
    found = {
        value
        for node in nodes
        for own in node.originals
        if own.op.lower is lower_convolution
        for value in (*node.inputs, *node.outputs)
        if value.kind == "node" and len(value.shape) in _PACKINGS
        if len(value.shape) == len(own.inputs[1].shape)  # or else it has no batch
    }
    for node in nodes:
        if "channels" not in node.op.features.output_packing:
            found.difference_update(node.outputs)
        elif not node.op.view:  # a view may move the channels
            ranks = {len(value.shape) for value in found.intersection(node.inputs)}
            found.update(value for value in node.outputs if len(value.shape) in ranks)
    return {value: _PACKINGS[len(value.shape)] for value in found}
