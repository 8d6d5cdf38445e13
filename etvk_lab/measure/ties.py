"""Where equal elements leave PyTorch free, every valid answer is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..graph.nodes import Node, Value
from ..ops.registry import torch_op
from .comparison import unmasked

_SORTS = {"topk", "sort", "argsort"}
_FREE = _SORTS | {"kthvalue", "median", "nanmedian", "mode"}
_RANKINGS = _FREE | {"argmax", "argmin", "max", "min"}  # these four promise the first index
_LEAST_ROUNDING = 1e-5


def is_ranking(node: Node) -> bool:
    """Whether it gives the places of a tensor's largest, smallest or middle elements."""
    is_aten = node.op.name.startswith("aten.") and node.op.short_name in _RANKINGS
    return is_aten and "self" in node.arguments and node.outputs[-1].dtype == torch.int64


def with_ties_as_in(
    found: Mapping[Value, torch.Tensor],
    node: Node,
    operands: Mapping[Value, torch.Tensor],
    results: dict[Value, torch.Tensor],
    same_operands: bool = False,
) -> dict[Value, torch.Tensor]:
    """PyTorch's `results` for the node, with the choices in `found` if those are as valid.

    Unless both were made from the very same operands, elements within rounding count as tied.
    """
    if not is_ranking(node) or "dim" not in node.arguments:
        return results
    arguments, (*values, indices) = node.arguments, node.outputs
    x, theirs = operands.get(arguments["self"], arguments["self"].data), results[indices]
    if x is None or not x.dim() or not theirs.numel():
        return results
    is_exact = same_operands or arguments["self"].kind != "node" or not x.is_floating_point()
    if is_exact and (node.op.short_name not in _FREE or arguments.get("stable")):
        return results
    dim, is_unordered = arguments["dim"], arguments.get("sorted") is False
    if dim is None:
        x, dim = x.flatten(), 0

    def chosen(places: torch.Tensor) -> torch.Tensor:
        places = places.unsqueeze(dim) if places.dim() < x.dim() else places
        return x.gather(dim, places.flatten() if x.dim() == 1 else places)

    ours = found.get(indices)
    if ours is None and is_unordered and values[0] in found:
        if found[values[0]].shape != theirs.shape:
            return results
        ranks = found[values[0]].argsort(dim).argsort(dim)  # only the order of the values is known
        ours = theirs.gather(dim, chosen(theirs).argsort(dim).gather(dim, ranks))
    if ours is None or ours.shape != theirs.shape or not _are_places(ours, dim, x):
        return results
    ours = ours.long()
    first, second = (
        chosen(each).sort(dim).values if is_unordered else chosen(each) for each in (ours, theirs)
    )
    rounding = 0 if is_exact else max(_LEAST_ROUNDING, 4 * torch.finfo(x.dtype).eps)
    near_zero = rounding and rounding * float(x[unmasked(x)].abs().median().nan_to_num())
    if not torch.allclose(first, second, rounding, near_zero, equal_nan=True):
        return results
    if is_unordered:
        results = results | {values[0]: chosen(ours).to(results[values[0]].dtype)}
    return results | {indices: ours}


def _are_places(indices: torch.Tensor, dim: int, x: torch.Tensor) -> bool:
    """Whether they lie within the tensor's dim, and none comes twice."""
    if indices.is_floating_point() or indices.min() < 0 or indices.max() >= x.shape[dim]:
        return False
    return indices.dim() < x.dim() or bool(indices.sort(dim).values.diff(dim=dim).all())


def with_eager_ties(node: Node) -> Node:
    """The node as a model runs it. The lab's own reference for a sort keeps ties in their order."""
    if node.op.short_name in _SORTS and is_ranking(node):
        return replace(node, op=replace(node.op, reference=torch_op(node.op.name)))
    return node
