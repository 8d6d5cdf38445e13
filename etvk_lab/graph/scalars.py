"""The integers that the host reads from a graph's inputs, such as a position in a KV cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..base import dtypes
from ..base.sizes import Bounded
from ..ops.copies import COPIES
from ..ops.scalars import ITEM, SELECT_AS_SYMINT
from ..ops.views import SELECT
from .core import BaseGraph
from .nodes import Node, Value


def input_element(
    source: Value,
    place: Sequence[object],
    producers: Mapping[Value, Node],
    written: Collection[Value] = (),
) -> tuple[Value, int, int] | None:
    """The input, dim and index that an `.item()` comes down to, so that it needs no GPU work.

    `place` is the dim and index of a select that is applied to `source` first, if there is one.
    None means that the GPU computes the element, and the host must wait for it.
    """
    while (
        (node := producers.get(source))
        and source not in written
        and source.dtype not in dtypes.FLOATS
    ):
        if node.op is SELECT and not place:
            source, *place = node.arguments.values()
        elif node.op in COPIES and source.dtype.itemsize >= 4:  # a narrower cast may wrap
            source = node.inputs[0]
        else:
            break
    dim, index = place[:2] or (0, 0)
    if source.kind != "input" or source.dtype.is_floating_point or source in written:
        return None
    if not isinstance(dim, int) or not isinstance(index, int):
        return None
    length = source.shape[dim] if source.shape else 1
    if index < 0 and isinstance(length, int):
        index += length
    return source, dim % max(len(source.shape), 1), index


def scalar_inputs(graph: BaseGraph) -> dict[str, Bounded]:
    """The symbol of each int input, and of each tensor input from which the host reads an int."""
    symbols = {value.name: value.size for value in graph.inputs if value.size is not None}
    producers = {value: node for node in graph.nodes for value in node.outputs}
    for node in graph.nodes:
        if node.op in (ITEM, SELECT_AS_SYMINT) and (
            found := input_element(node.inputs[0], (), producers)
        ):
            symbols.setdefault(found[0].name, node.outputs[0].size)
    return symbols
