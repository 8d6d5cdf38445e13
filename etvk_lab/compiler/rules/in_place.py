"""Rules that undo the copies with which torch.export expresses a write to state."""

from __future__ import annotations

from ...graph.nodes import Node
from ...ops.registry import REGISTRY
from ..rewriter import Rewriter

_ASSIGN, _COPY = REGISTRY["lab.assign.default"], REGISTRY["aten.copy.default"]


def forward_copies(graph: Rewriter, node: Node) -> bool:
    """copy(target, source) is the source itself, if that has the target's shape and dtype."""
    if node.op is not _COPY:
        return False
    source, copy = node.arguments["src"], node.outputs[0]
    if (source.shape, source.dtype) != (copy.shape, copy.dtype) or not source.is_tensor:
        return False
    if copy.name in graph.keep or not graph.mutable.isdisjoint((source, copy)):
        return False
    graph.bypass(node, source)
    return True


def update_in_place(graph: Rewriter, node: Node) -> Node | None:
    """A changed copy of a state that is assigned back, as in a KV cache, is written in place."""
    if node.op is not _ASSIGN:
        return None
    state, value = node.arguments.values()
    update = graph.producer.get(value)
    if update is None or update.op.in_place is None or not graph.supported(update):
        return None
    if update.inputs[0] is not state or update.inputs.count(state) > 1:
        return None
    if not graph.only_feeds(value, graph.users[value]):
        return None
    # From the update on, nothing may need the state's old contents, or change its new ones.
    first, last = graph.position[update], graph.position[node]
    for user in graph.users[state].keys() - {update, node}:
        if first < graph.position[user] and (graph.position[user] < last or state in user.mutated):
            return None
    arguments = list(update.arguments.values())
    fused = graph.fuse(
        [update, node], update.op.in_place, arguments, (), at=update, name=update.name
    )
    graph.forward(value, state)
    return fused
