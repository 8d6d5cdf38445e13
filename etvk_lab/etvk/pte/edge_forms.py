"""Equal forms of the ops that are left once ExecuTorch has decomposed a graph. See `forms.py`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import Node

from .gaps import short_name
from .toolchain import op_name

# The places of the arguments that give a number for each of an image's two axes.
_POOLS = {"avg_pool2d": (1, 2, 3), "max_pool2d_with_indices": (1, 2, 3, 4)}
_PAIRS = _POOLS | {"convolution": (3, 4, 5, 7)}


def respell(module: torch.fx.GraphModule) -> None:
    """Each node keeps its result, so nothing has to be traced again."""
    from executorch.exir.dialects._ops import ops

    for node in list(module.graph.nodes):
        if node.op == "call_function" and op_name(node).startswith("aten."):
            _respell(node, short_name(op_name(node)), ops.edge.aten)
    module.recompile()


def _respell(node: Node, name: str, aten: Any) -> None:
    args: list[Any] = list(node.args)
    if name == "scalar_tensor":  # before 1.6 the partitioner does not recognise it
        node.target, node.args = aten.full.default, ([], args[0])
        node.kwargs = {"dtype": node.meta["val"].dtype}
    x = args[0].meta.get("val") if args and isinstance(args[0], Node) else None
    if not isinstance(x, torch.Tensor) or not (rank := x.dim()):
        return
    dynamic = not all(isinstance(length, int) for length in x.shape)
    if name in _POOLS:
        args += [[], [0], [1]][len(args) - 2 : len(_POOLS[name]) - 1]
        args[2] = args[2] or args[1]
    if name in _POOLS or (name == "convolution" and rank == 4):
        for place in _PAIRS[name]:
            numbers = [args[place]] if isinstance(args[place], int) else args[place]
            args[place] = [numbers[0], numbers[-1]]
    elif name == "logical_not" and x.dtype == torch.bool:
        node.target = aten.bitwise_not.default
    elif name == "gather":
        args[1] %= rank
    elif name in ("permute_copy", "squeeze_copy.dims"):
        args[1] = [dim % rank for dim in args[1]]
    if (
        name == "squeeze_copy.dims"
        and dynamic
        and len(args[1]) == rank - node.meta["val"].dim() == 1
    ):
        node.target, args = aten.select_copy.int, [args[0], args[1][0], 0]
    node.args = tuple(args)
    is_split = name == "split_with_sizes_copy" and all(isinstance(n, int) for n in args[1])
    if is_split and (dynamic or len(args[1]) == 1):  # the partitioner fails on a single part
        ends, dim = [0, *itertools.accumulate(args[1])], [*args, 0][2]
        for part in list(node.users):
            index: Any = part.args[1]
            part.target, part.args = (
                aten.slice_copy.Tensor,
                (args[0], dim, *ends[index : index + 2]),
            )
        node.graph.erase_node(node)
