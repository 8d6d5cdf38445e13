"""Rules that merge neighbouring dispatches, whatever model they come from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...base import sizes
from ...graph.nodes import Node, Value, with_sizes
from ...ops.formulas import CHAIN, Slot, Step
from ...ops.linear import FUSED_LINEAR, LINEAR, LINEAR_Q4
from ...ops.matmul_kernels import MATVEC_ROWS
from ...ops.registry import REGISTRY
from ..rewriter import Rewriter

_MOST_STEPS = 32
_MOST_OPERANDS = 6  # with the output, within the 8 storage images that small devices can bind
_RMS_NORM = REGISTRY["et_vk.rms_norm.default"]


def pointwise_nodes(graph: Rewriter, node: Node | None) -> Sequence[Node]:
    """The plain nodes of a chain, or the node alone if it could start one."""
    if node is not None and node.op is CHAIN:
        return node.parts
    usable = node is not None and node.op.formula is not None and graph.supported(node)
    return [node] if usable and graph.can_move(node) else []  # type: ignore[arg-type,list-item]


def chain_steps(
    nodes: Sequence[Node], products: Sequence[Value] = ()
) -> tuple[list[Step], list[Value]]:
    """The nodes as a chain, and the tensors that it reads besides `products`."""
    names = {value: f"product{i}" for i, value in enumerate(products)}
    operands: list[Value] = []

    def slot(argument: Any) -> Any:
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
    for value in node.inputs if nodes else ():
        producer = graph.absorbable(value, node)
        earlier = pointwise_nodes(graph, producer)
        # A broadcast operand would be computed again for every copy of it.
        if producer is None or not earlier or value.shape != node.outputs[0].shape:
            continue
        steps, operands = chain_steps([*earlier, *nodes])
        if len(steps) <= _MOST_STEPS and len(operands) <= _MOST_OPERANDS:
            chain = graph.fuse([producer, node], CHAIN, [steps, operands], node.outputs)
            chain.parts = (*earlier, *nodes)
            elementwise_chains(graph, chain)
            return True
    return False


class _Linear(NamedTuple):
    """The arguments of `FUSED_LINEAR`."""

    x: Value
    weights: list[Value]
    scales: list[Value] | None
    group_size: int
    biases: list[Value | None]
    norm: list[Any] | None = None
    steps: Sequence[Step] = ()
    operands: Sequence[Value] = ()


def _as_linear(graph: Rewriter, node: Node | None) -> _Linear | None:
    if node is None or node.op not in (LINEAR, LINEAR_Q4, FUSED_LINEAR):
        return None
    if not graph.supported(node) or not graph.can_move(node):
        return None
    x, weight, *rest = node.arguments.values()
    if node.op is FUSED_LINEAR:
        return _Linear(x, weight, *rest)
    if node.op is LINEAR_Q4:
        return _Linear(x, [weight], [rest[0]], rest[1], [rest[2]])
    return _Linear(x, [weight], None, 0, rest) if len(weight.shape) == 2 else None


def _family(graph: Rewriter, node: Node | None) -> Any:
    """Equal for plain linears whose weights can be stacked into one matrix, and None for others."""
    linear = _as_linear(graph, node)
    if node is None or linear is None or node.op is FUSED_LINEAR:
        return None
    (weight,), (bias,) = linear.weights, linear.biases
    # A weight that something else reads would be stored twice.
    if weight.kind != "constant" or not graph.only_feeds(weight, [node]):
        return None
    if bias is not None and (bias.kind != "constant" or bias.shape != weight.shape[:1]):
        return None
    return linear.x, node.op, weight.dtype, linear.group_size, bias and bias.dtype


def _stacked(graph: Rewriter, nodes: Sequence[Node]) -> _Linear:
    linears = [linear for node in nodes if (linear := _as_linear(graph, node))]
    return linears[0]._replace(
        weights=[linear.weights[0] for linear in linears],
        scales=[linear.scales[0] for linear in linears if linear.scales] or None,
        biases=[linear.biases[0] for linear in linears],
    )


def _feeding_linears(graph: Rewriter, node: Node) -> list[Node]:
    """The plain linears that feed a pointwise node, and nothing else."""
    if not pointwise_nodes(graph, node) or not node.outputs[0].dtype.is_floating_point:
        return []
    whole = (value for value in dict.fromkeys(node.inputs) if value.shape == node.outputs[0].shape)
    producers = (graph.absorbable(value, node) for value in whole)
    return [p for p in producers if p and p.op is not FUSED_LINEAR and _as_linear(graph, p)]


def _with_epilogue(graph: Rewriter, linears: Sequence[Node], node: Node) -> Node:
    steps, operands = chain_steps(
        pointwise_nodes(graph, node), [linear.outputs[0] for linear in linears]
    )
    fused = _stacked(graph, linears)._replace(steps=steps, operands=operands)
    return graph.fuse([*linears, node], FUSED_LINEAR, fused, node.outputs)


def gated_linears(graph: Rewriter, node: Node) -> Node | None:
    """Linears of one input that meet in one pointwise chain, as in SwiGLU, run with it as one."""
    linears = _feeding_linears(graph, node)
    families = {_family(graph, linear) for linear in linears}
    if len(linears) < 2 or len(families) > 1 or None in families:
        return None
    return _with_epilogue(graph, linears, node)


def linear_epilogue(graph: Rewriter, node: Node) -> Node | None:
    """An activation, scale or residual after a linear is applied before its result is stored."""
    linears = _feeding_linears(graph, node)
    return _with_epilogue(graph, linears[-1:], node) if linears else None


def sibling_linears(graph: Rewriter, node: Node) -> Node | None:
    """Linears of one input, such as Q, K and V, run as one wide product."""

    def family(linear: Node) -> Any:
        # A result is a slice of the product: it must start on a texel, and have no set layout.
        found = _family(graph, linear)
        result = found and linear.outputs[0]
        return (
            found
            if result and result.name not in graph.keep and result.shape[-1] % 4 == 0
            else None
        )

    own = family(node)
    siblings = [user for user in graph.users[own[0]] if family(user) == own] if own else []
    if len(siblings) < 2:
        return None
    siblings.sort(key=graph.position.__getitem__)
    outputs = [sibling.outputs[0] for sibling in siblings]
    return graph.fuse(siblings, FUSED_LINEAR, _stacked(graph, siblings), outputs, at=siblings[0])


def norm_into_linear(graph: Rewriter, node: Node) -> Node | None:
    """For a few rows, an RMS norm is computed by the mat-vec that reads it."""
    linear = _as_linear(graph, node)
    norm = graph.absorbable(linear.x, node) if linear and node.inputs.count(linear.x) == 1 else None
    if linear is None or norm is None or norm.op is not _RMS_NORM:
        return None
    x, *settings = norm.arguments.values()
    if sizes.bounds(sizes.product(x.shape[:-1]))[0] > MATVEC_ROWS:
        return None
    fused = linear._replace(x=x, norm=settings)
    return graph.fuse([norm, node], FUSED_LINEAR, fused, node.outputs)
