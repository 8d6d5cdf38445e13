"""Compares every node's result with PyTorch's. A runtime supplies only what it observed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Literal, NamedTuple

import pandas as pd
import torch

from ..base.dtypes import HALF_MAX
from ..base.errors import LabError
from ..graph.eager import is_random
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves
from .comparison import TOLERANCES, largest_magnitude, relative_error
from .reference import (
    Adjust,
    Step,
    Tensors,
    has_tensors,
    is_uninitialized,
    reference,
    run_in_pytorch,
    without_rounding,
)


@dataclass
class Observation:
    """What a runtime did in one call. Nodes go by their names."""

    numbers: dict[str, int]
    start: Tensors
    """The inputs and the state before the call."""
    stored: Mapping[tuple[str, Value], torch.Tensor] = field(default_factory=dict)
    """Each result that could be read, as its node left it."""
    outputs: Tensors = field(default_factory=dict)
    from_pytorch: Tensors = field(default_factory=dict)
    """Results that PyTorch itself made, or that are random, and so need no judging."""
    on_cpu: Collection[str] = ()
    groups: Mapping[str, str] = field(default_factory=dict)
    """For each node that was fused, the name of its group."""
    half: bool = False
    """Whether the GPU rounded float32 tensors to halves, apart from those in `wide`."""
    wide: Collection[Value] = ()
    approximates_gelu: bool = False
    """Whether it may use the tanh form for every GELU."""


@dataclass
class Row:
    node: str
    op: str
    runs_on: Literal["cpu", "vulkan"]
    own_error: float = math.nan
    total_error: float = math.nan
    peak: float = math.nan
    ok: bool = True
    note: str = ""
    fused_into: str = ""
    module: str = ""
    line: str = ""


class NodeVerdict(NamedTuple):
    error: float
    fault: str
    excuse: str = ""
    """Why a difference is no fault."""


class NodeCheck:
    """One call, followed node by node in PyTorch.

    `exact_state` is the state that PyTorch would have reached, if that is known.
    """

    def __init__(self, graph: Graph, seen: Observation, exact_state: Tensors | None = None) -> None:
        self.graph, self.seen, self.nodes = graph, seen, graph.nodes
        self._exact_start = seen.start | (exact_state or {})
        self.exact: dict[tuple[Node | None, Value], torch.Tensor] = {}
        """Each node's results in PyTorch, all the way from the inputs."""
        self.exact_ends = self.in_pytorch(lambda n, v, x: self.exact.setdefault((n, v), x))
        self.tensors = dict(seen.start)
        """The last contents of each value: the runtime's where it gave them, else PyTorch's."""
        self.steps = self._follow()
        written = {value for node in self.nodes for value in node.mutated}
        self.results = {
            value: tensor
            for step in self.steps.values()
            for value, tensor in step.found.items()
            if value in written
        } | seen.outputs
        """The outputs, and all that was written in place."""
        self.first_non_finite: str | None = None
        self.excused: set[Step] = set()
        """The steps that differ at a near-tie or a cancellation."""
        self.rows = {node: self._row(step) for node, step in self.steps.items()}

    def table(self) -> pd.DataFrame:
        columns = [column.name for column in fields(Row)]
        return pd.DataFrame(map(astuple, self.rows.values()), columns=columns)

    def in_pytorch(self, adjust: Adjust, wanted: Collection[Value] = ()) -> Tensors:
        """The outputs, inputs, state and `wanted` after the call in PyTorch, if it ends."""
        seen = self.seen
        choices = {value: tensor for (_, value), tensor in seen.stored.items()} | seen.from_pytorch

        def drawn(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
            is_drawn = node is not None and (is_random(node) or is_uninitialized(node))
            return adjust(node, value, choices.get(value, tensor) if is_drawn else tensor)

        # A traced model's halves are its own. In a file they stand for fp32, as after force_fp16.
        wide = self.graph.source is None
        kept = {*self.graph.outputs, *wanted}
        # The paths may part, as when rounding changes a data-dependent size.
        with contextlib.suppress(LabError):
            numbers = dict(seen.numbers)
            return run_in_pytorch(
                self.nodes, self._exact_start, numbers, kept, drawn, wide, choices
            )
        return {}

    def _follow(self) -> dict[Node, Step]:
        """Gives each node, in PyTorch, the inputs that it had in the runtime."""
        seen, tensors, steps = self.seen, self.tensors, {}
        hidden: dict[Value, Step] = {}
        for node in self.nodes:
            step = steps[node] = Step(
                node,
                seen.groups.get(node.name, ""),
                seen.half and node.name not in seen.on_cpu,
                seen.wide,
                {value: tensors[value] for value in node.inputs if value in tensors},
                {value: hidden[value] for value in node.inputs if value in hidden},
            )
            if node.outputs and not node.mutated and seen.from_pytorch.keys() >= {*node.outputs}:
                step.expected = {value: seen.from_pytorch[value] for value in node.outputs}
            elif node.mutated or node.defines_symbol or has_tensors(node):
                try:
                    step.expected = reference(node, step.operands(), seen.numbers)
                except LabError:
                    # An earlier node gave it what PyTorch refuses, such as an index out of range.
                    if not self.exact_ends:
                        raise
                    written = (v for v in (*node.outputs, *node.mutated) if v.is_tensor)
                    tensors |= {value: self.exact[node, value] for value in written}
                    step.refused = True
            for value, expected in step.expected.items():
                found = seen.stored.get((node.name, value))
                if value in seen.from_pytorch:
                    found = expected.to(value.dtype)
                if found is None:
                    tensors[value], hidden[value] = expected, step
                else:
                    tensors[value] = step.found[value] = found
                    hidden.pop(value, None)
        return steps

    def verdict(self, node: Node, found: Tensors) -> NodeVerdict:
        """On the node's results in `found`, which it made from the inputs that it had here."""
        step = self.steps[node]
        error, fault = step.verdict(found)
        if fault and self.seen.approximates_gelu and node.op.short_name == "gelu":
            approximate = replace(node, arguments=node.arguments | {"approximate": "tanh"})
            expected = reference(approximate, step.operands(), self.seen.numbers)
            if not replace(step, expected=expected).verdict(found)[1]:
                self.excused.add(step)
                return NodeVerdict(error, "", "computed by the tanh approximation")
        excuse = ""
        if fault and step in self._harmless:
            found, excuse = unclipped(step, found), "values below -65504 become -inf, to no effect"
            error, fault = step.verdict(found)
        if not fault:
            return NodeVerdict(error, "", excuse)
        left, still = step.verdict(without_rounding(step, found, self.seen.numbers))
        if still:
            return NodeVerdict(error, fault + _overflowed_input(step))
        if error < step.tolerance:  # only some small elements differed
            return NodeVerdict(error, "", excuse)
        self.excused.add(step)
        return NodeVerdict(left, "", f"differs by {error:.2g}, which rounding explains here")

    def _row(self, step: Step) -> Row:
        node = step.node
        row = Row(node.name, node.op.name, "cpu" if node.name in self.seen.on_cpu else "vulkan")
        row.fused_into, row.module, row.line = step.group, node.module, node.line
        peaks = (largest_magnitude(tensor) for tensor in step.expected.values())
        row.peak = max((peak for peak in peaks if not math.isnan(peak)), default=math.nan)
        if step.refused:
            row.note = "not judged: PyTorch refuses the inputs that it had"
        elif step.found:
            row.own_error, fault, excuse = self.verdict(node, step.found)
            row.ok, row.note = not fault, fault or excuse
            pairs = ((x, self.exact.get((node, value))) for value, x in step.found.items())
            errors = (relative_error(x, exact) for x, exact in pairs if exact is not None)
            row.total_error = max(errors, default=math.nan)
        elif step.rounds and step.group and row.peak > HALF_MAX:
            row.note = f"reaches {row.peak:.3g}, and would overflow fp16 if it were not fused"
        if _makes_non_finite(step, step.expected if row.ok else step.found):
            self.first_non_finite = self.first_non_finite or node.name
            halves = row.peak > HALF_MAX and any(v.dtype == torch.float16 for v in step.expected)
            cause = "overflows fp16" if halves else "makes NaN or infinite values"
            row.note = row.note or f"{cause}, as it does in PyTorch"
        return row

    @functools.cached_property
    def _harmless(self) -> set[Step]:
        """Steps whose overflow to -inf leaves the outputs as they were, as that of a mask does."""
        suspects = [
            step
            for step in self.steps.values()
            if step.rounds
            and any(x is not step.found[v] for v, x in unclipped(step, step.found).items())
        ]

        def harmless(steps: list[Step]) -> bool:
            clipped = {step.node for step in steps}

            def clip(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
                if node in clipped and tensor.is_floating_point():
                    return tensor.masked_fill(tensor < -HALF_MAX, -torch.inf)
                return tensor

            ends = self.in_pytorch(clip)
            return all(
                value in ends and relative_error(ends[value], exact) < TOLERANCES[torch.float16]
                for value, exact in self.exact_ends.items()
            )

        if not suspects or harmless(suspects):
            return set(suspects)
        return {step for step in suspects if len(suspects) > 1 and harmless([step])}

    def compares_nothing(self) -> bool:
        """Whether every output is all NaN or infinity, or is integers that come from such alone."""
        void: set[Value] = set()
        for step in self.steps.values():
            given = [value for value in step.node.inputs if value.is_tensor]
            void.update(value for value, x in step.inputs.items() if _has_no_number(x))
            for value, tensor in step.expected.items():
                inherits = given and not value.dtype.is_floating_point and void.issuperset(given)
                if inherits or _has_no_number(tensor):
                    void.add(value)
        outputs = [value for value, tensor in self.seen.outputs.items() if tensor.numel()]
        return bool(outputs) and all(
            _has_no_number(self.seen.outputs[v]) if v.dtype.is_floating_point else v in void
            for v in outputs
        )


def _has_no_number(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel() or not tensor.is_floating_point():
        return False
    return not math.isfinite(tensor.flatten()[0]) and not tensor.isfinite().any()


def unclipped(step: Step, found: Tensors) -> Tensors:
    """What was found, with the expected number wherever that overflowed to -inf."""
    results = dict(found)
    for value, tensor in found.items():
        expected = step.expected[value]
        if value.dtype == torch.float32 and tensor.shape == expected.shape:
            clipped = tensor.isneginf() & (expected < -HALF_MAX) & expected.isfinite()
            if clipped.any():
                results[value] = torch.where(clipped, expected, tensor)
    return results


def _overflowed_input(step: Step) -> str:
    for member in step.ancestry() if step.rounds else ():
        for value, tensor in member.inputs.items():
            if value not in member.hidden and (peak := largest_magnitude(tensor)) > HALF_MAX:
                return f"; its input {value.name!r} reaches {peak:.3g}, and overflows fp16"
    return ""


def _makes_non_finite(step: Step, results: Tensors) -> bool:
    """Whether it gives a NaN and was given none, or an infinity and was given neither."""
    made = [x.to(value.dtype) for value, x in results.items() if value.dtype.is_floating_point]
    if all(x.isfinite().all() for x in made):
        return False
    literals = (torch.tensor(a) for a in leaves(step.node.arguments) if isinstance(a, float))
    given = [*step.operands().values(), *literals]
    if any(x.isnan().any() for x in given):
        return False
    return any(x.isnan().any() for x in made) or all(x.isfinite().all() for x in given)
