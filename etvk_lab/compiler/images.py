"""Finds the values that are images, which suit another packing than rows of numbers do."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.nodes import Node, Value
from ..ops.convolution import lower_convolution


def images(nodes: Sequence[Node]) -> set[Value]:
    """The activations [N, C, H, W] that convolutions read or write, and those made from them."""
    found = {
        value
        for node in nodes
        if any(own.op.lower is lower_convolution for own in node.originals)
        for value in (*node.inputs, *node.outputs)
        if value.kind == "node" and len(value.shape) == 4
    }
    for node in nodes:
        if "channels" not in node.op.features.output_packing:
            found.difference_update(node.outputs)
        elif not node.op.view and not found.isdisjoint(node.inputs):  # a view may move the channels
            found.update(value for value in node.outputs if len(value.shape) == 4)
    return found
