"""The rule that merges a border of zeros into the convolution after it."""

from __future__ import annotations

from ...base import sizes
from ...graph.nodes import Node
from ...ops.convolution import PADDED_CONVOLUTION, lower_convolution
from ...ops.padding import CONSTANT_PAD, PAD
from ..rewriter import Rewriter


def _zero_border(node: Node, rank: int) -> list[int] | None:
    """The widths that a pad adds to the last `rank` dims, if that is all it does, with zeros."""
    given = node.arguments
    if node.op not in (PAD, CONSTANT_PAD) or given.get("mode", "constant") != "constant":
        return None
    widths = [*given["pad"], *[0] * 2 * rank]
    if given["value"] not in (None, 0) or not all(isinstance(n, int) and n >= 0 for n in widths):
        return None
    # A convolution takes no empty input, though it takes a border round one.
    if any(widths[2 * rank :]) or not all(sizes.decided(n > 0) for n in node.inputs[0].shape):
        return None
    return widths[: 2 * rank]


def pad_into_convolution(graph: Rewriter, node: Node) -> Node | None:
    """A border of zeros before a convolution, even or not, becomes that convolution's padding."""
    if node.op.lower is not lower_convolution:
        return None
    if not graph.supported(node) or not graph.can_move(node):
        return None
    (call,) = node.op.gather(node.arguments)
    window, pad = call.window, graph.absorbable(call.input, node)
    rank = len(window.size)
    if pad is None or node.inputs.count(call.input) != 1 or len(call.input.shape) != rank + 2:
        return None
    widths = _zero_border(pad, rank)
    if widths is None or call.transposed or not sizes.decided(sizes.product(window.size) > 1):
        return None  # a single tap reads its input in place, and checks no border
    before, after = (
        [own + added for own, added in zip(window.padding, side[::-1], strict=True)]
        for side in (widths[::2], widths[1::2])
    )
    given = call._replace(input=pad.inputs[0], padding=before)._asdict() | {"after": after}
    arguments = [given[name] for name in PADDED_CONVOLUTION.signature.parameters]
    return graph.fuse([pad, node], PADDED_CONVOLUTION, arguments, node.outputs)
