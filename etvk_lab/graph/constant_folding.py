"""Computes, once, the parts of a graph that depend on no input and no state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..base import dtypes, sizes
from ..ops import registry
from ..ops.linear import LINEAR
from ..ops.quantization import DEQUANTIZE, DEQUANTIZE_BLOCKS, DEQUANTIZE_CHANNELS, Affine
from .eager import is_random, is_view, run_node
from .graph import Graph
from .nodes import Node, Value, leaves, map_arguments, with_sizes

_MAX_GROWTH = 1 << 20  # bytes that a folded result may take beyond the constants that it replaces
_MAX_TRANSIENT = 1 << 28  # the same for a result that is dropped again while folding
_TAKE_ONLY_A_TYPE = {
    f"aten.{form.format(filler)}.default"
    for form in ("new_{}", "{}_like")
    for filler in ("zeros", "ones", "full", "empty")
}


def fold_constants(graph: Graph) -> Graph:
    """The graph with constants in the place of nodes that read only constants.

    A node stays if its result would take much more memory than what it reads, as with an expand,
    a dequantisation, or the transpose of a weight that something else reads too.
    """
    allowances = _allowances(graph)
    weights = {node.inputs[1] for node in graph.nodes if node.op is LINEAR}
    quantized = _int8_weights(graph)
    quantized |= {n for n in allowances if n.outputs[0] in weights and four_bit_weights(n)}
    needed = set(graph.outputs)
    kept: list[Node] = []
    folded: set[Value] = set()
    for node in reversed(graph.nodes):
        results = [value for value in node.outputs if value in needed]
        can_fold = node in allowances and node not in quantized
        if can_fold and _is_worth_folding(node, results, allowances[node]):
            folded.update(results)
        else:
            kept.append(node)
            needed.update(node.inputs)
    constants = {
        value: Value(value.name, value.shape, value.dtype, "constant", data=data)
        for value, data in _evaluate(list(allowances), folded).items()
    }

    def swap(argument: object) -> object:
        return constants.get(argument, argument) if isinstance(argument, Value) else argument

    nodes = [
        node
        if folded.isdisjoint(node.inputs)
        else replace(node, arguments=map_arguments(swap, node.arguments))
        for node in reversed(kept)
    ]
    return graph.derive(nodes, map_arguments(swap, graph.outputs))


def _int8_weights(graph: Graph) -> set[Node]:
    """What dequantizes the weights of products whose input is int8 too. Those run on the bytes."""
    producers = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.op in (DEQUANTIZE, DEQUANTIZE_CHANNELS) and node.inputs[0].dtype == torch.int8
        if all(value.dtype in dtypes.ALL for value in node.inputs)
    }
    products = (node.inputs[:2] for node in graph.nodes if node.op.takes_epilogue)
    operands = (pair for pair in products if sum(value in producers for value in pair) == 2)
    return {producers[w] for x, w in operands if producers[x].inputs[0].kind != "constant"}


def four_bit_weights(node: Node) -> Affine | None:
    """The arguments of a dequantize of a constant matrix that the 4-bit kernels could read."""
    if node.op is not DEQUANTIZE_BLOCKS or any(v.kind != "constant" for v in node.inputs):
        return None
    (call,) = node.op.gather(node.arguments)
    in_groups = len(call.block) == 2 and call.block[0] == 1 and call.block[1] % 4 == 0
    if not in_groups or call.x.dtype != torch.int8 or not call.x.data.numel():
        return None
    if not {call.dtype, call.scale.dtype} <= dtypes.FLOATS:
        return None
    low, high = torch.aminmax(call.x.data)
    symmetric = call.zero is None or not call.zero.data.any()
    return call if symmetric and low >= -8 and high <= 7 else None


def _read(node: Node) -> list[Value]:
    """The tensors whose elements it reads. A mask that starts as `x.new_zeros` is a constant."""
    return [] if node.op.name in _TAKE_ONLY_A_TYPE else [v for v in node.inputs if v.is_tensor]


def _bytes(values: Iterable[Value]) -> int:
    return sum(sizes.product(value.shape) * value.dtype.itemsize for value in values)


def _is_worth_folding(node: Node, results: list[Value], allowance: float) -> bool:
    if node.op.lower is None or any(v.dtype not in dtypes.ALL for v in (*node.inputs, *results)):
        return True  # or else it would run on the CPU at every call
    if node.op.name in _TAKE_ONLY_A_TYPE:
        return False  # a shader has the one number for nothing
    source = node.inputs[:1]
    if is_view(node) and source[0].kind == "constant" and _bytes(results) >= _bytes(source):
        return _bytes(results) <= allowance
    return _bytes(results) <= allowance + _MAX_GROWTH


def _is_pure(node: Node) -> bool:
    """Whether every call gives the same tensors. An op from elsewhere might do anything."""
    known = node.op.name in registry.REGISTRY or node.op.name.startswith(("aten.", "prims."))
    if not known or not node.outputs or node.mutated or is_random(node):
        return False
    shapes = (size for value in node.outputs for size in value.shape)
    varies = sizes.symbols_in(*leaves(with_sizes(node.arguments)), *shapes)
    return not varies and all(value.is_tensor for value in node.outputs)


def _allowances(graph: Graph) -> dict[Node, float]:
    """The nodes that could be folded, each with its share of the constants' bytes behind it."""
    readers = Counter(value for node in graph.nodes for value in set(_read(node)))
    written = graph.written
    shares: dict[Value, float] = {
        value: _bytes([value]) for value in readers if value.kind == "constant"
    }
    allowances = {}
    for node in graph.nodes:
        tensors = set(_read(node))
        if not tensors <= shares.keys() or not _is_pure(node) or written & {*node.outputs}:
            continue
        allowance = sum(shares[value] / readers[value] for value in tensors)
        total = _bytes(node.outputs)
        if total <= allowance + _MAX_TRANSIENT:
            allowances[node] = allowance
            shares |= {v: allowance * _bytes([v]) / max(total, 1) for v in node.outputs}
    return allowances


def _evaluate(nodes: list[Node], wanted: set[Value]) -> dict[Value, torch.Tensor]:
    last_reader: dict[Value, Node] = {}
    chosen = []
    for node in reversed(nodes):
        if any(value in wanted or value in last_reader for value in node.outputs):
            chosen.append(node)
            for value in _read(node):
                last_reader.setdefault(value, node)
    tensors: dict[Value, torch.Tensor] = {}
    for node in reversed(chosen):
        given = tensors
        if node.op.name in _TAKE_ONLY_A_TYPE:
            given = {x: torch.empty(node.outputs[0].shape, dtype=x.dtype) for x in node.inputs}
        tensors |= run_node(node, given, {})
        for value in _read(node):
            if last_reader[value] is node and value not in wanted:
                tensors.pop(value, None)
    return {value: tensors[value] for value in wanted}
