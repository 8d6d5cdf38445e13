"""Compares every node's result on the GPU with PyTorch's, and finds the first that is wrong."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

import pandas as pd
import sympy
import torch

from ..base import sizes
from ..base.dtypes import HALF_MAX
from ..base.errors import LabError
from ..graph.arguments import Input
from ..graph.eager import is_random
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves, map_arguments, with_sizes
from ..runtime.capture import capture
from ..runtime.executor import Executor
from .comparison import TOLERANCES, eased, judge, largest_magnitude, relative_error
from .reference import (
    Adjust,
    Step,
    Tensors,
    has_tensors,
    is_uninitialized,
    reference,
    rounding_slack,
    run_in_pytorch,
)


@dataclass
class _Row:
    node: str
    op: str
    runs_on: str
    own_error: float = math.nan
    total_error: float = math.nan
    peak: float = math.nan
    ok: bool = True
    note: str = ""
    fused_into: str = ""


def rounds_to_half(executor: Executor) -> bool:
    return bool(executor.partition.options.precision) and executor.partition.device.fp16


class NodeCheck:
    """One call on the GPU, followed node by node in PyTorch.

    `exact_state` is the state that PyTorch would have reached, if that is known.
    """

    def __init__(
        self, executor: Executor, inputs: Sequence[Input], exact_state: Tensors | None = None
    ) -> None:
        self.partition, self.graph = executor.partition, executor.partition.original
        self.half = rounds_to_half(executor)
        with executor.trial(inputs) as (call, specialization):
            self.start = {value: tensor.clone() for value, tensor in call.tensors.items()}
            self.start |= executor.read_state()
            self.captured = capture(executor, call, specialization, specialization.plan.results)
            outputs = zip(self.graph.outputs, executor.outputs(call), strict=True)
        self.numbers, self.nodes = call.numbers, self.graph.pruned().nodes
        written = {value for node in self.nodes for value in node.mutated}
        self.on_host = {v: tensor for v, tensor in call.tensors.items() if v not in written}
        self._exact_start = self.start | (exact_state or {})
        self.exact: dict[tuple[Node | None, Value], torch.Tensor] = {}
        """Each node's results in PyTorch, all the way from the inputs."""
        self.exact_ends = self.in_pytorch(lambda n, v, x: self.exact.setdefault((n, v), x))
        self.steps = self._follow()
        self.results = {v: x for step in self.steps for v, x in step.found.items() if v in written}
        """The outputs, and all that was written in place."""
        self.results |= {value: x.to_dense() for value, x in outputs if value.is_tensor}
        self.first_non_finite: str | None = None
        self.excused: set[Step] = set()
        """The steps that differ at a near-tie or a cancellation."""
        self.rows = {step: self._row(step) for step in self.steps}

    def table(self) -> pd.DataFrame:
        columns = [column.name for column in fields(_Row)]
        return pd.DataFrame(map(astuple, self.rows.values()), columns=columns)

    def in_pytorch(self, adjust: Adjust) -> Tensors:
        """The outputs, inputs and state after the call in PyTorch, if it gets to the end."""

        def drawn(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
            is_drawn = node is not None and (is_random(node) or is_uninitialized(node))
            return adjust(node, value, self.on_host.get(value, tensor) if is_drawn else tensor)

        # A traced model's halves are its own. In a file they stand for fp32, as after force_fp16.
        wide = self.graph.source is None
        start, numbers, outputs = self._exact_start, dict(self.numbers), self.graph.outputs
        # The paths may part, as when rounding changes a data-dependent size.
        with contextlib.suppress(LabError):
            return run_in_pytorch(self.nodes, start, numbers, outputs, drawn, wide)
        return {}

    def _follow(self) -> list[Step]:
        """Gives each node, in PyTorch, the inputs that it had on the GPU."""
        hosts = defaultdict(list)
        for host in self.partition.graph.nodes:
            for node in dict.fromkeys(host.originals):
                hosts[node.name].append(host)
        tensors, steps = dict(self.start), []
        hidden: dict[Value, Step] = {}
        wide = self.partition.wide if self.half else ()
        for node in self.nodes:
            on_cpu = node.name in self.partition.reasons
            fused = (host for host in reversed(hosts[node.name]) if len({*host.originals}) > 1)
            step = Step(
                node,
                next(fused, None),
                self.half and not on_cpu,
                wide,
                {value: tensors[value] for value in node.inputs if value in tensors},
                {value: hidden[value] for value in node.inputs if value in hidden},
            )
            steps.append(step)
            if on_cpu and not node.mutated and self.on_host.keys() >= set(node.outputs):
                step.expected = {value: self.on_host[value] for value in node.outputs}
            elif node.mutated or has_tensors(node):
                step.expected = reference(node, step.operands(), dict(self.numbers))
            for value, expected in step.expected.items():
                places = ((host.name, value) for host in reversed(hosts[node.name]))
                found = next((self.captured[p] for p in places if p in self.captured), None)
                found = expected.to(value.dtype) if on_cpu else found
                if found is None:
                    tensors[value], hidden[value] = expected, step
                else:
                    tensors[value] = step.found[value] = found
                    hidden.pop(value, None)
        return steps

    # One node

    def _row(self, step: Step) -> _Row:
        node = step.node
        row = _Row(
            node.name, node.op.name, "cpu" if node.name in self.partition.reasons else "vulkan"
        )
        row.fused_into = step.group.name if step.group else ""
        peaks = (largest_magnitude(tensor) for tensor in step.expected.values())
        row.peak = max((peak for peak in peaks if not math.isnan(peak)), default=math.nan)
        if step.found:
            found, excuse = step.found, ""
            if self._verdict(step, found)[1] and step in self._harmless:
                found, excuse = unclipped(step), "values below -65504 become -inf, to no effect"
            if self._verdict(step, found)[1]:
                error = self._verdict(step, found)[0]
                nearer = _without_rounding(step, found, self.numbers)
                if self._only_strays(step, nearer):
                    nearer = _without_rounding(step, found, self.numbers, thorough=True)
                if not self._verdict(step, nearer)[1]:
                    found = nearer
                    self.excused.add(step)
                    excuse = f"differs by {error:.2g}, which rounding explains here"
            row.own_error, fault = self._verdict(step, found)
            row.ok, row.note = not fault, fault + self._overflowed_input(step) if fault else excuse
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

    def _verdict(self, step: Step, found: dict[Value, torch.Tensor]) -> tuple[float, str]:
        verdicts = [
            judge(x, step.expected[v].to(v.dtype), step.rounds or v.dtype == torch.float16)
            for v, x in found.items()
        ]
        faults = dict.fromkeys(verdict.fault for verdict in verdicts if verdict.fault)
        return max(verdict.error for verdict in verdicts), "; ".join(faults)

    def _only_strays(self, step: Step, found: Tensors) -> bool:
        """Whether floats are right as a whole, and wrong in some elements."""
        error, fault = self._verdict(step, found)
        dtypes = (torch.float16 if step.rounds else value.dtype for value in found)
        return bool(fault) and error < max(TOLERANCES.get(dtype, 0) for dtype in dtypes)

    def _overflowed_input(self, step: Step) -> str:
        for member in step.ancestry() if step.rounds else ():
            for value, tensor in member.inputs.items():
                if value not in member.hidden and (peak := largest_magnitude(tensor)) > HALF_MAX:
                    return f"; its input {value.name!r} reaches {peak:.3g}, and overflows fp16"
        return ""

    @functools.cached_property
    def _harmless(self) -> set[Step]:
        """Steps whose overflow to -inf leaves the outputs as they were, as that of a mask does."""
        suspects = [
            step
            for step in self.steps
            if step.rounds and any(x is not step.found[v] for v, x in unclipped(step).items())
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

    # Fused groups

    def blame_groups(self) -> str | None:
        """Marks every member of each group that fails, and gives the first node that is wrong."""
        failed = [step for step in self.steps if not self.rows[step].ok]
        faults = {step.group: self.rows[step].note for step in reversed(failed) if step.group}
        for step in self.steps:
            row = self.rows[step]
            if step.group in faults and row.ok:
                row.ok, row.note = False, f"its fused group is wrong: {faults[step.group]}"
        first = next((step for step in self.steps if not self.rows[step].ok), None)
        if first is None or first.group is None:
            return first.node.name if first else None
        last = max(i for i, step in enumerate(self.steps) if step.group is first.group)
        for step in self.steps[: last + 1]:
            if (
                step.group is None and not self.rows[step].ok
            ):  # it stands between the group's members
                return step.node.name
            if step.group is first.group:
                row, alone = self.rows[step], self._alone(step)
                if alone and not alone.ok:
                    row.own_error, row.note = alone.own_error, f"{alone.note} (run unfused)"
                    return step.node.name
        return first.group.name

    def _alone(self, step: Step) -> _Row | None:
        """The row of an unfused twin: the node on the same inputs, in a program of its own."""
        node, graph, inputs = step.node, Graph(), []
        if not step.expected:
            return None

        def declare(argument: object) -> Any:
            if isinstance(argument, sympy.Basic):
                return sizes.evaluate(argument, self.numbers)
            if not isinstance(argument, Value):
                return argument
            if argument.kind == "constant" and argument.name not in graph.values:
                graph.constant(argument.name, argument.data)
            elif argument.name not in graph.values:
                inputs.append(step.inputs[argument].to(argument.dtype))
                graph.input(argument.name, inputs[-1].shape, argument.dtype)
            return graph[argument.name]

        arguments = map_arguments(declare, with_sizes(node.arguments))
        graph.output(graph.add_node(node.op, *node.op.split(arguments), node.name))
        options = self.partition.options
        storage = "auto" if options.storage == "exported" else options.storage
        options = replace(options, storage=storage, fuse=False, layouts={}, pad={})
        with Executor(graph, options) as twin:
            return next(iter(NodeCheck(twin, inputs).rows.values()))


def unclipped(step: Step) -> dict[Value, torch.Tensor]:
    """What was found, with the expected number wherever that overflowed to -inf."""
    results = dict(step.found)
    for value, found in step.found.items():
        if value.dtype == torch.float32:
            expected = step.expected[value]
            clipped = found.isneginf() & (expected < -HALF_MAX) & expected.isfinite()
            if clipped.any():
                results[value] = torch.where(clipped, expected, found)
    return results


def _without_rounding(
    step: Step, found: dict[Value, torch.Tensor], numbers: dict[str, int], thorough: bool = False
) -> dict[Value, torch.Tensor]:
    """What was found, with the expected number wherever rounding explains the difference."""
    return {
        value: eased(found[value], step.expected[value].to(value.dtype), slack)
        for value, slack in rounding_slack(step, numbers, thorough).items()
    }


def _makes_non_finite(step: Step, results: dict[Value, torch.Tensor]) -> bool:
    """Whether it gives a NaN and was given none, or an infinity and was given neither."""
    made = [x.to(value.dtype) for value, x in results.items() if value.dtype.is_floating_point]
    if all(x.isfinite().all() for x in made):
        return False
    literals = (torch.tensor(a) for a in leaves(step.node.arguments) if isinstance(a, float))
    given = [*step.operands().values(), *literals]
    if any(x.isnan().any() for x in given):
        return False
    return any(x.isnan().any() for x in made) or all(x.isfinite().all() for x in given)
