"""PyTorch's side of a check: what each node should give, and how far rounding could move that."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..base.dtypes import HALF_MAX, HALVES
from ..base.errors import LabError
from ..graph.eager import run_node
from ..graph.nodes import Node, Value
from .comparison import TOLERANCES, as_half, eased, judge, same_kind, unmasked
from .ties import is_ranking, with_ties_as_in

Tensors = dict[Value, torch.Tensor]
Adjust = Callable[[Node | None, Value, torch.Tensor], torch.Tensor]
"""Is given each of a node's results, and gives what later nodes read. An input has no node."""

# Relative noise that stands for rounding: several units in the last place, well within tolerance.
_NOISE = {False: 1e-5, True: 1e-3}
_BFLOAT_NOISE = 4e-3
_NOISE_PAIRS = 3
_THOROUGH_PAIRS, _THOROUGH_MARGIN = 8, 4
# These read an element's bits, or use the limits of its dtype.
_KNOWS_ITS_DTYPE = re.compile(r"view\w*\.dtype|nan_to_num|nextafter")
_HAS_SOFTMAX = re.compile("softmax|sdpa|attention|attn")


def reference(
    node: Node, tensors: Mapping[Value, torch.Tensor], numbers: dict[str, int], wide: bool = False
) -> Tensors:
    """All that the node makes or writes, as new tensors. Halves sum in fp32, as in the kernels.

    With `wide`, halves stay in fp32 through casts and comparisons too.
    """
    written = (*node.outputs, *node.mutated)
    can_widen = node.op.lower is not None and not _KNOWS_ITS_DTYPE.search(node.op.name)
    widens = can_widen and (wide or any(v.dtype in HALVES for v in written))
    if widens and wide and node.arguments.get("dtype") in HALVES:
        node = replace(node, arguments=node.arguments | {"dtype": torch.float32})
    operands = {}
    for value in node.inputs:
        if value.is_tensor:
            dtype = torch.float32 if widens and value.dtype in HALVES else value.dtype
            tensor = tensors.get(value, value.data)
            assert tensor is not None
            operands[value] = tensor.to(dtype, copy=value in node.mutated)
    results = run_node(node, operands, numbers)
    return results | {value: operands[value] for value in node.mutated}


def run_in_pytorch(
    nodes: Sequence[Node],
    start: Tensors,
    numbers: dict[str, int],
    outputs: Collection[Value],
    adjust: Adjust | None = None,
    wide: bool = False,
    choices: Tensors | None = None,
) -> Tensors:
    """The `outputs`, and what becomes of `start`, with no GPU at all.

    Where ties leave PyTorch free, it chooses as the tensors in `choices` do.
    """
    adjust = adjust or (lambda node, value, tensor: tensor)
    tensors = {value: adjust(None, value, tensor) for value, tensor in start.items()}
    last_reader = {value: node for node in nodes for value in node.inputs}
    for node in nodes:
        if node.mutated or node.defines_symbol or has_tensors(node):
            results = reference(node, tensors, numbers, wide)
            for value, tensor in with_ties_as_in(choices or {}, node, tensors, results).items():
                stays_wide = wide and value.dtype in HALVES
                tensors[value] = adjust(
                    node, value, tensor if stays_wide else tensor.to(value.dtype)
                )
        for value in node.inputs:
            if last_reader[value] is node and value not in outputs and value not in start:
                tensors.pop(value, None)
    return tensors


def has_tensors(node: Node) -> bool:
    return any(value.is_tensor for value in node.outputs)


def is_uninitialized(node: Node) -> bool:
    return "empty" in node.op.short_name.split("_")


@dataclass(eq=False)
class Step:
    """One node of the user's graph, in one call."""

    node: Node
    group: str
    """The name of the fused group that it is a member of, if any."""
    rounds: bool
    """Whether it reads its float32 operands as halves, apart from those in `wide`."""
    wide: Collection[Value]
    inputs: Tensors
    """What it really read, apart from constants."""
    hidden: dict[Value, Step]
    """For inputs that were never stored, and so are PyTorch's, the steps that made them."""
    expected: Tensors = field(default_factory=dict)
    found: Tensors = field(default_factory=dict)
    refused: bool = False
    """Whether PyTorch fails on its inputs."""

    @property
    def tolerance(self) -> float:
        """The error allowed in its results. Integers must be exact."""
        limits = TOLERANCES | ({torch.float32: TOLERANCES[torch.float16]} if self.rounds else {})
        return min(limits.get(value.dtype, 0) for value in self.expected)

    def operands(self) -> Tensors:
        constants = {v: v.data for v in self.node.inputs if v.kind == "constant"}
        return {
            value: as_half(tensor) if self._is_rounded(value) else tensor
            for value, tensor in (constants | self.inputs).items()
            if tensor is not None
        }

    def _is_rounded(self, value: Value) -> bool:
        return self.rounds and value not in self.wide and not self.is_fused(value)

    def is_fused(self, value: Value) -> bool:
        return value in self.hidden and bool(self.hidden[value].group)

    def ancestry(self) -> list[Step]:
        """The steps whose work ends in this one's results, in an order in which they can run."""
        ordered: dict[Step, None] = {}

        def visit(step: Step) -> None:
            if step not in ordered:
                for earlier in step.hidden.values():
                    visit(earlier)
                ordered[step] = None

        visit(self)
        return list(ordered)

    def verdict(self, found: Tensors) -> tuple[float, str]:
        """The largest error among these results of the node, and what is wrong with them."""
        operands = self.operands() if is_ranking(self.node) else {}
        expected = with_ties_as_in(found, self.node, operands, self.expected, same_operands=True)
        verdicts = [
            judge(x, expected[v].to(v.dtype), self.rounds or v.dtype == torch.float16)
            for v, x in found.items()
        ]
        faults = dict.fromkeys(verdict.fault for verdict in verdicts if verdict.fault)
        return max(verdict.error for verdict in verdicts), "; ".join(faults)


def without_rounding(step: Step, found: Tensors, numbers: Mapping[str, int]) -> Tensors:
    """What was found, with the expected number wherever rounding explains the difference."""
    for thorough in (False, True):
        slack = _rounding_slack(step, numbers, thorough)
        nearer = {v: eased(x, step.expected[v].to(v.dtype), slack[v]) for v, x in found.items()}
        error, fault = step.verdict(nearer)
        if not fault or error >= step.tolerance:  # more runs could excuse only stray elements
            break
    return nearer


def _rounding_slack(step: Step, numbers: Mapping[str, int], thorough: bool) -> Tensors:
    """For each element of the step's results, how far rounding errors on the way could move it.

    This is large at a near-tie or a cancellation, where a right kernel may differ from PyTorch.
    A few runs tell that for most elements. `thorough` gives a bound that holds for millions.
    """
    slack = {value: torch.zeros(x.shape).double() for value, x in step.expected.items()}
    # A mask is exact. Noise in it would decide a fully masked row, and so excuse any result there.
    has_masks = any(_HAS_SOFTMAX.search(member.node.op.name) for member in step.ancestry())
    for trial in range(2 * (_THOROUGH_PAIRS if thorough else _NOISE_PAIRS)):
        # Each noise is tried with both signs, so one of the two breaks a near-tie the other way.
        generator, sign = torch.Generator().manual_seed(trial // 2), (-1) ** trial
        shaken: Tensors = {}
        for member in step.ancestry():
            operands = member.operands() | {v: shaken[v] for v in member.hidden}
            for value, tensor in operands.items():
                if tensor.is_floating_point() and tensor.numel():
                    size = _noise_size(member, value, tensor)
                    noise = sign * torch.randn(tensor.shape, generator=generator)
                    if has_masks:
                        noise[tensor <= -HALF_MAX] = 0
                    operands[value] = tensor + (noise * size).nan_to_num(0, 0, 0)
            try:
                shaken |= reference(member.node, operands, dict(numbers))
            except LabError:
                return slack
        for value in slack:
            slack[value] = slack[value].maximum(movement(shaken[value], step.expected[value]))
    return {value: x * _THOROUGH_MARGIN for value, x in slack.items()} if thorough else slack


def movement(moved: torch.Tensor, unmoved: torch.Tensor) -> torch.Tensor:
    """How far each element moved. Between a number and NaN or infinity, that is infinite."""
    moved, unmoved = (x if x.is_complex() else x.double() for x in (moved, unmoved))
    gap = (moved - unmoved).abs().nan_to_num(0, 0)
    return gap.where(same_kind(moved, unmoved), torch.inf)


def _noise_size(step: Step, value: Value, tensor: torch.Tensor) -> torch.Tensor | float:
    magnitude = tensor.float().abs()
    if step.is_fused(value):  # its error follows the terms that made it, even where it is small
        half = step.rounds or value.dtype == torch.float16
        noise = _BFLOAT_NOISE if value.dtype == torch.bfloat16 else _NOISE[half]
        return (magnitude + magnitude[unmasked(magnitude)].median().nan_to_num()) * noise
    # A stored operand is exact. Only sums over it round, and those make floats, except in a
    # custom op, which may go on to quantize them.
    floats = step.node.op.example or all(v.dtype.is_floating_point for v in step.node.outputs[:1])
    if step.node.op.formula is not None or not floats or is_ranking(step.node):
        return 0.0
    return magnitude * _NOISE[step.rounds and value.kind == "constant"]
