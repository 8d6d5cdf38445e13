"""The rule that runs neighbouring pointwise ops as one shader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...graph.nodes import Node, Value, with_sizes
from ...ops.formulas import CHAIN, Slot, Step
from ..rewriter import Rewriter

_MAX_STEPS = 32
_MAX_OPERANDS = 6


def pointwise_nodes(graph: Rewriter, node: Node | None) -> Sequence[Node]:
    """The plain nodes of a chain, or the node alone if it could start one."""
    if node is not None and node.op is CHAIN:
        return node.parts
    if node is None or node.op.formula is None or not graph.supported(node):
        return []
    # A quantize may have its one scale in a tensor of any rank.
    broadcasts = all(len(value.shape) <= len(node.outputs[0].shape) for value in node.inputs)
    return [node] if broadcasts and graph.can_move(node) else []


def chain_steps(
    nodes: Sequence[Node], products: Sequence[Value] = ()
) -> tuple[list[Step], list[Value]]:
    """The nodes as a chain, and the tensors that it reads besides `products`."""
    names = {value: f"product{i}" for i, value in enumerate(products)}
    operands: list[Value] = []

    def slot(argument: object) -> Any:
        if not isinstance(argument, Value):
            return argument
        if argument not in names:
            names[argument] = f"x{len(operands)}"
            operands.append(argument)
        return Slot(names[argument], argument.dtype, len(argument.shape))

    steps = []
    for index, node in enumerate(nodes):
        arguments = tuple(map(slot, with_sizes(node.arguments).values()))
        names[node.outputs[0]] = f"y{index}"
        steps.append(Step(node.op, arguments, slot(node.outputs[0])))
    return steps, operands


def elementwise_chains(graph: Rewriter, node: Node) -> bool:
    """Pointwise nodes whose results only feed each other run as one shader."""
    nodes = pointwise_nodes(graph, node)
    most_operands = min(_MAX_OPERANDS, graph.device.bindings - 1)
    for value in node.inputs if nodes else ():
        producer = graph.absorbable(value, node)
        earlier = pointwise_nodes(graph, producer)
        # A broadcast operand would be computed again for every copy of it.
        if producer is None or not earlier or value.shape != node.outputs[0].shape:
            continue
        steps, operands = chain_steps([*earlier, *nodes])
        if len(steps) <= _MAX_STEPS and len(operands) <= most_operands:
            chain = graph.fuse([producer, node], CHAIN, [steps, operands], node.outputs)
            chain.parts = (*earlier, *nodes)
            elementwise_chains(graph, chain)
            return True
    return False
