"""PyTorch's side of a check: what each node should give, and how far rounding could move that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ..base.dtypes import HALF_MAX
from ..base.errors import LabError
from ..graph.eager import is_random, run_node
from ..graph.nodes import Node, Value
from .comparison import as_half, same_kind

Tensors = dict[Value, torch.Tensor]

# Relative noise that stands for rounding: several units in the last place, well within tolerance.
_NOISE = {False: 1e-5, True: 1e-3}
_NOISE_PAIRS = 3


def reference(
    node: Node, tensors: Mapping[Value, torch.Tensor], numbers: dict[str, int]
) -> Tensors:
    """All that the node makes or writes, as new tensors. Halves sum in fp32, as in the kernels."""
    written = (*node.outputs, *node.mutated)
    widens = node.op.lower is not None and any(v.dtype == torch.float16 for v in written)
    operands = {}
    for value in node.inputs:
        if value.is_tensor:
            dtype = torch.float32 if widens and value.dtype == torch.float16 else value.dtype
            tensor = tensors.get(value, value.data)
            assert tensor is not None
            operands[value] = tensor.to(dtype, copy=value in node.mutated)
    results = run_node(node, operands, numbers)
    return results | {value: operands[value] for value in node.mutated}


def all_in_pytorch(
    nodes: Sequence[Node],
    start: Tensors,
    numbers: Mapping[str, int],
    drawn: Tensors,
    clipped: Collection[Node] = (),
) -> dict[tuple[Node, Value], torch.Tensor]:
    """Each node's results with no GPU at all, as far as PyTorch gets.

    Random nodes give what they gave in `drawn`. In the results of `clipped` nodes, numbers below a
    half's range become -inf.
    """
    tensors, numbers, results = dict(start), dict(numbers), {}
    for node in nodes:
        if not node.mutated and not node.defines_symbol and not has_tensors(node):
            continue
        try:
            made = reference(node, tensors, numbers)
        except LabError:  # the paths may part, as when rounding changes a data-dependent size
            break
        for value, tensor in made.items():
            tensor = drawn.get(value, tensor) if is_random(node) else tensor.to(value.dtype)
            if node in clipped and tensor.is_floating_point():
                tensor = tensor.masked_fill(tensor < -HALF_MAX, -torch.inf)
            tensors[value] = results[node, value] = tensor
    return results


def has_tensors(node: Node) -> bool:
    return any(value.is_tensor for value in node.outputs)


@dataclass(eq=False)
class Step:
    """One node of the user's graph, in one call."""

    node: Node
    group: Node | None
    """The fused node that it is a member of."""
    rounds: bool
    """Whether it reads its float32 operands as halves, apart from those in `wide`."""
    wide: Collection[Value]
    inputs: Tensors
    """What it really read, apart from constants."""
    hidden: dict[Value, Step]
    """For inputs that were never stored, and so are PyTorch's, the steps that made them."""
    expected: Tensors = field(default_factory=dict)
    found: Tensors = field(default_factory=dict)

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
        return value in self.hidden and self.hidden[value].group is not None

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


def rounding_slack(step: Step, numbers: Mapping[str, int]) -> Tensors:
    """For each element of the step's results, how far rounding errors on the way could move it.

    This is large at a near-tie or a cancellation, where a right kernel may differ from PyTorch.
    """
    slack = {value: torch.zeros(found.shape).double() for value, found in step.found.items()}
    for trial in range(2 * _NOISE_PAIRS):
        # Each noise is tried with both signs, so one of the two breaks a near-tie the other way.
        generator, sign = torch.Generator().manual_seed(trial // 2), (-1) ** trial
        shaken: Tensors = {}
        for member in step.ancestry():
            operands = member.operands() | {v: shaken[v] for v in member.hidden}
            for value, tensor in operands.items():
                if tensor.is_floating_point() and tensor.numel():
                    size = _noise_size(member, value, tensor)
                    noise = sign * torch.randn(tensor.shape, generator=generator)
                    operands[value] = tensor + (noise * size).nan_to_num(0, 0, 0)
            try:
                shaken |= reference(member.node, operands, dict(numbers))
            except LabError:
                return slack
        for value in slack:
            moved, expected = shaken[value].double(), step.expected[value].double()
            gap = (moved - expected).abs().nan_to_num(0, 0)
            slack[value] = slack[value].maximum(gap.where(same_kind(moved, expected), torch.inf))
    return slack


def _noise_size(step: Step, value: Value, tensor: torch.Tensor) -> torch.Tensor | float:
    magnitude = tensor.float().abs()
    if step.is_fused(value):  # its error follows the terms that made it, even where it is small
        half = step.rounds or value.dtype == torch.float16
        return (magnitude + magnitude.nanmedian().nan_to_num(0, 0)) * _NOISE[half]
    # A stored operand is exact. Only sums over it round, and those make floats.
    floats = all(v.dtype.is_floating_point for v in step.node.outputs[:1])
    if step.node.op.formula is not None or not floats:
        return 0.0
    return magnitude * _NOISE[step.rounds and value.kind == "constant"]
