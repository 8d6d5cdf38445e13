"""Judges a call's results against full precision, and finds where their error grew."""

from __future__ import annotations

import math

import torch

from ..base.dtypes import HALF_MAX, HALVES
from ..graph.nodes import Node, Value
from .comparison import END_TO_END, eased, judge, relative_error
from .end_to_end import Difference, end_to_end_limit, first_difference, has_halves, noise_slack
from .node_check import NodeCheck, unclipped
from .reference import Adjust, Step, Tensors
from .ties import is_ranking

_ROUNDINGS = {"floor", "ceil", "round", "trunc", "sign", "frac", "remainder", "fmod", "div"}
_HALF_NOISE = 1000
"""Rounding to a half, as a multiple of the noise that stands for fp32's."""


def drift(run: NodeCheck, results: Tensors) -> tuple[float, Difference | None]:
    """The largest error of the results against full precision, and the first that is too far."""
    half = run.seen.half or has_halves(run.graph)
    limit = end_to_end_limit(run.graph, half)

    def compare(found: Tensors, exact: Tensors) -> tuple[float, Difference | None]:
        expected = {value: exact[value].to(value.dtype) for value in found if value in exact}
        return first_difference([found], [expected], half, limit)

    error, difference = compare(results, {value: x for (_, value), x in run.exact.items()})
    if difference is None:
        return error, None

    def in_pytorch(noise: Adjust | None = None) -> list[Tensors]:
        ends = run.in_pytorch(_following_ties(run, limit, noise), results)
        return [{value: ends.get(value, found) for value, found in results.items()}]

    (exact,) = in_pytorch()
    if compare(results, exact)[1] is None:
        return error, None
    (slacks,) = noise_slack(run.graph, [exact], in_pytorch)
    nearer = {}
    for value, slack in slacks.items():
        if half and value.dtype.is_floating_point:
            # The rounding of halves may explain a few stray elements, and a sum that cancels to
            # nothing even in fp32. If the tensor is wrong as a whole, halves are too coarse for it.
            is_near = judge(results[value], exact[value], half, limit).error < limit
            slack = slack.where((slack < exact[value].abs()) & (not is_near), slack * _HALF_NOISE)
        nearer[value] = eased(results[value], exact[value], slack)
    return error, compare(nearer, exact)[1]


def _following_ties(run: NodeCheck, limit: float, noise: Adjust | None) -> Adjust:
    """Has PyTorch break each near-tie as the GPU did, since both ways are right."""
    theirs: Tensors = {}

    def follow(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
        step = run.steps.get(node) if node else None
        ours = step.found.get(value, step.expected.get(value)) if step else None
        if step and ours is not None and _breaks_ties(run, step, ours, tensor):
            given = ((x, theirs[v]) for v, x in step.inputs.items() if v in theirs)
            if all(relative_error(*pair) < limit for pair in given):
                tensor = ours.to(tensor.dtype)
        theirs[value] = noise(node, value, tensor) if noise else tensor
        return theirs[value]

    return follow


def _breaks_ties(run: NodeCheck, step: Step, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    # A ranking or a NaN that full precision would not give is no matter of rounding.
    is_grave = is_ranking(step.node) or ours.isnan().sum() > theirs.isnan().sum()
    if is_grave and _loses_precision(run, step):
        return False
    if step in run.excused:
        return True
    name = step.node.op.short_name
    if not any(value.dtype.is_floating_point for value in step.node.inputs):
        return False
    if ours.is_floating_point():
        if name not in _ROUNDINGS or (name == "div" and "rounding_mode" not in step.node.arguments):
            return False
    elif is_ranking(step.node) or ours.shape != theirs.shape:
        return True
    # Where many elements fall the other way, it is precision that lacks, as for a pixel's index.
    jumps = (ours.double() - theirs.double()).abs() > 0.5
    return int(jumps.sum()) <= max(2, 0.05 * ours.numel())


def _loses_precision(run: NodeCheck, step: Step) -> bool:
    """Whether the runtime used halves where the full-precision result does not."""
    reads_halves = any(value.dtype in HALVES for value in step.node.inputs)
    return run.graph.source is None if reads_halves else run.seen.half


def where_it_grew(run: NodeCheck, value: Value) -> tuple[Node, str] | None:
    """Follows the largest error back from a result, to the node that was given far less."""
    errors: dict[Step, float] = {}
    makers: dict[Value, Step] = {}
    sources: dict[Step, list[Step]] = {}
    for step in run.steps.values():
        sources[step] = [makers[v] for v in step.node.inputs if v in makers]
        ours = step.expected | unclipped(step, step.found)
        pairs = ((x, run.exact.get((step.node, v))) for v, x in ours.items())
        errors[step] = max((relative_error(x, y) for x, y in pairs if y is not None), default=0)
        makers |= dict.fromkeys(step.expected, step)
    if value not in makers:
        return None
    step = makers[value]
    while True:
        source = max(sources[step], key=errors.__getitem__, default=None)
        if source is None or errors[source] < min(errors[step], END_TO_END[torch.float16]) / 3:
            break
        step = source
    given = f"from {errors[source]:.2g} " if source else ""
    note = f"the error grows {given}to {errors[step]:.2g}"
    peak = run.rows[step.node].peak
    if math.isinf(errors[step]) and peak > HALF_MAX:
        note = f"it overflows fp16: values reach {peak:.3g}, and a half holds {HALF_MAX:.0f}"
    elif math.isinf(errors[step]):
        note = "it makes NaN or infinity where full precision does not, or the reverse"
    elif is_ranking(step.node) and _loses_precision(run, step):
        note = "fp16 changes the ranking"
    return step.node, note
