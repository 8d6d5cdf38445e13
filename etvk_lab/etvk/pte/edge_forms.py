"""Equal forms of the ops that are left once ExecuTorch has decomposed a graph. See `forms.py`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from .gaps import REDUCTIONS, Site, pads_wrongly, short_name
from .partitioner import site_of
from .toolchain import op_name

# The places of the arguments that give a number for each of an image's two axes.
_POOLS = {"avg_pool2d": (1, 2, 3), "max_pool2d_with_indices": (1, 2, 3, 4)}
_PAIRS = _POOLS | {"convolution": (3, 4, 5, 7)}
_NEARLY_LOWEST = -3.4e38
_NEARLY_ONE = 1 - 2**-21  # it takes the lowest float above ET-VK's first maximum, -3.402823e38


def in_plain_order(edge: Any) -> Any:
    """A decomposition may end in a copy to channels last, and a delegate ignores such an order."""
    from executorch.exir.pass_base import ExportPass

    nodes = edge.exported_program().graph.nodes
    orders = {node: node.kwargs.get("dim_order") or [] for node in nodes}
    reordering = [node for node, order in orders.items() if order != sorted(order)]
    for node in reordering:
        node.update_kwarg("dim_order", sorted(orders[node]))
    return edge.transform([ExportPass()]) if reordering else edge  # it works out the strides again


def respell(module: torch.fx.GraphModule) -> None:
    """Each node keeps its result, so nothing has to be traced again."""
    from executorch.exir.dialects._ops import ops

    for node in list(module.graph.nodes):
        if node.op == "call_function" and op_name(node).startswith("aten."):
            name = short_name(op_name(node))
            _respell(node, name, ops.edge.aten)
            if name in _FORMS:
                _FORMS[name](node, site_of(node, {}), ops.edge.aten)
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


def _before(node: Node, target: Any, *args: Any) -> Node:
    """A new call, with the origin of the node that will read it."""
    with node.graph.inserting_before(node):
        made = node.graph.call_function(target, args)
    with enable_python_dispatcher():  # or the op may fix a dynamic dim
        values = torch.fx.map_arg(args, lambda each: each.meta["val"])
        made.meta = node.meta | {"val": target(*values)}
    return made


def _reduction(node: Node, site: Site, aten: Any) -> None:
    """In a texture, it must keep its dims."""
    is_float = site[0].dtype == site.out.dtype and site.out.dtype.is_floating_point
    if is_float and 0 < site.rank <= 4 and site[1] and not site[2]:
        kept = _before(node, node.target, node.args[0], sorted(site.axes), True)
        node.target, node.args, node.kwargs = aten.squeeze_copy.dims, (kept, kept.args[1]), {}
        _squeeze(node, site_of(node, {}), aten)


def _squeeze(node: Node, site: Site, aten: Any) -> None:
    if site.dynamic and len(site[1]) == site.rank - len(site.out.shape) > 0:
        x, (first, *others) = node.args[0], sorted(site[1])
        for dim in reversed(others):
            x = _before(node, aten.select_copy.int, x, dim, 0)
        node.target, node.args = aten.select_copy.int, (x, first, 0)


def _convolution(node: Node, site: Site, aten: Any) -> None:
    """One of int8 has other shaders, and after a pad it would not be recognised."""
    is_quantized = any("dequantize" in op_name(each) for each in node.all_input_nodes)
    is_for_the_cpu = site.rank == 4 and site[0].shape[0] > 1
    if pads_wrongly(site) and not is_quantized and not is_for_the_cpu:
        sides = [side for each in reversed(site[4]) for side in (each, each)]
        node.update_arg(0, _before(node, aten.constant_pad_nd.default, node.args[0], sides, 0.0))
        node.update_arg(4, [0] * len(site[4]))


def _where(node: Node, site: Site, aten: Any) -> None:
    for _ in range(len(site.out.shape) - site.rank if site.dynamic else 0):
        node.update_arg(0, _before(node, aten.unsqueeze_copy.default, node.args[0], 0))


def _equality(node: Node, site: Site, aten: Any) -> None:
    if site[0].dtype == site[1].dtype in (torch.int32, torch.float16, torch.float32):
        bounds = [_before(node, op.Tensor, *node.args) for op in (aten.le, aten.ge)]
        node.target, node.args = aten.logical_and.default, tuple(bounds)


def _pad(node: Node, site: Site, aten: Any) -> None:
    """The CPU's kernel takes no negative padding."""
    if all(type(side) is int for side in site[1]):
        for place, side in enumerate(site[1]):
            if side < 0:
                dim, ends = site.rank - 1 - place // 2, (0, side) if place % 2 else (-side, None)
                node.update_arg(0, _before(node, aten.slice_copy.Tensor, node.args[0], dim, *ends))
        node.update_arg(1, [max(side, 0) for side in site[1]])


def _softmax(node: Node, site: Site, aten: Any) -> None:
    """It gives zeros for a row that holds only the lowest float, as a fully masked one does."""
    (scores,) = node.all_input_nodes
    if scores.target == aten.where.self and len(scores.users) == 1:
        for fill in scores.all_input_nodes:
            is_own = fill.target == aten.full.default and len(fill.users) == 1
            if is_own and fill.args[1] == torch.finfo(torch.float32).min:
                fill.update_arg(1, _NEARLY_LOWEST)
    elif scores.target == aten.add.Tensor:
        # The mask is the term that is broadcast, or else the second. A clamp would lose its -inf.
        terms = site_of(scores, {})
        if [each.dtype for each in terms.tensors if each.shape] == [torch.float32] * 3:
            place = int(terms[0].shape == terms.out.shape)
            mask = scores.args[place]
            factor = _before(scores, aten.full_like.default, mask, _NEARLY_ONE)
            scores.update_arg(place, _before(scores, aten.mul.Tensor, mask, factor))


_FORMS = dict.fromkeys(REDUCTIONS, _reduction) | {
    "squeeze_copy.dims": _squeeze,
    "_softmax": _softmax,
    "convolution": _convolution,
    "where.self": _where,
    "eq.Tensor": _equality,
    "constant_pad_nd": _pad,
}
