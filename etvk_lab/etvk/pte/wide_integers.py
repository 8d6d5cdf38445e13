"""Finds the ops that would go wrong because ET-VK narrows int64 to int32."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch.fx import Node

from ...base.sizes import INT_MAX
from ...graph.nodes import leaves
from .toolchain import op_name

_LENGTH = 1 << 15
"""What a length or a position is taken to be. The product of two still fits."""
_SUMS = ("add", "sub", "rsub")
_MOVES = (
    *("view_copy", "permute_copy", "expand_copy", "squeeze_copy", "unsqueeze_copy", "alias_copy"),
    *("slice_copy", "select_copy", "cat", "repeat", "flip", "clone", "_clone_dim_order"),
)
_CASTS = ("_to_copy", "_to_dim_order_copy")
_GROWING = ("pow", "prod", "cumprod", "bitwise_left_shift", "mm", "bmm", "scatter_add", "index_put")
# The place of the argument whose values must be small for the call to be valid, or are not read.
_INDEX_PLACES = {"embedding": 1, "embedding_4bit": 5, "embedding_q4gsw": 3, "index": 1}
_INDEX_PLACES |= {"gather": 2, "index_select": 2, "_local_scalar_dense": 0, "sym_size": 0}


def _kind(node: Node) -> str:
    return [*op_name(node).split("."), ""][1]


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _magnitude(node: Node, known: Mapping[Node, float]) -> float:
    """A bound on an int64 result, from those on its operands."""
    kind = _kind(node)
    if node.op == "placeholder" or kind in _GROWING:
        return math.inf
    if kind in _CASTS and _dtype(source := node.all_input_nodes[0]) != torch.int64:
        return {torch.bool: 1, torch.int32: INT_MAX}.get(_dtype(source), math.inf)  # type: ignore[arg-type]
    operands = [
        known.get(a, INT_MAX if _dtype(a) == torch.int32 else _LENGTH)
        if isinstance(a, Node)
        else abs(a)
        for a in leaves(node.args[:1] if kind in _MOVES else node.args)
        if isinstance(a, Node | int)
    ]
    if kind in _SUMS:
        return sum(operands) * abs(node.kwargs.get("alpha", 1))  # type: ignore[arg-type, operator]
    largest = max(operands, default=_LENGTH)
    if kind in ("sum", "cumsum"):
        return largest * _LENGTH
    return math.prod(max(each, 1) for each in operands) if kind == "mul" else largest


def ops_on_wide_integers(graph: torch.fx.Graph, constants: Mapping[str, torch.Tensor]) -> set[Node]:
    """An int64 may hold anything, unless it is bounded by how it was made, or ends as an index.

    Sums and products on the way to an index may wrap round, since their low 32 bits stay right.
    """
    magnitudes: dict[Node, float] = {}
    for node in graph.nodes:
        data = constants.get(node.name)
        if _dtype(node) == torch.int64 and data is not None:
            magnitudes[node] = float(data.double().abs().max()) if data.numel() else 0
        elif _dtype(node) == torch.int64:
            magnitudes[node] = _magnitude(node, magnitudes)
        elif isinstance(node.meta.get("val"), list | tuple):  # as from a split or a topk
            magnitudes[node] = max((magnitudes.get(a, 0) for a in node.all_input_nodes), default=0)
            magnitudes[node] = max(magnitudes[node], _LENGTH)
    only_indices: set[Node] = set()

    def may_narrow(operand: Node, user: Node) -> bool:
        if (place := _INDEX_PLACES.get(_kind(user))) is not None:
            return operand in leaves(user.args[place]) and (not place or operand != user.args[0])
        return user in only_indices and _kind(user) in (*_MOVES, *_CASTS, *_SUMS, "mul")

    for node in reversed(graph.nodes):
        is_integer = _dtype(node) in (torch.int32, torch.int64)
        if is_integer and all(may_narrow(node, user) for user in node.users):
            only_indices.add(node)
    wide = [node for node, magnitude in magnitudes.items() if magnitude > INT_MAX]
    readers = {user for node in wide for user in node.users if not may_narrow(node, user)}
    return readers | (set(wide) - only_indices)
