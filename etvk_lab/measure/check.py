"""Compares every node's result on the GPU with PyTorch's, and finds the first that is wrong."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import sympy
import torch

from ..base import sizes
from ..base.display_hook import display
from ..base.dtypes import HALF_MAX
from ..graph.arguments import Input
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves, map_arguments, with_sizes
from ..runtime.capture import capture
from ..runtime.executor import Executor
from .comparison import TOLERANCES, eased, judge, largest_magnitude, relative_error
from .reference import Step, all_in_pytorch, has_tensors, reference, rounding_slack

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Check:
    table: pd.DataFrame
    """A row for each node.

    `own_error` is against PyTorch on the inputs that the node really had, and `total_error` against
    PyTorch all the way, so it includes what the node inherited. Both are relative L2 errors, and
    NaN for a result that is never stored. `peak` is the largest magnitude that it should reach.
    """
    first_bad: str | None
    """The first node that differs, or its fused group if each member is right on its own."""
    device: str
    first_non_finite: str | None = None
    """The first node that makes a NaN or an infinity of its own, even if PyTorch does too."""
    compared_with: str = "PyTorch"
    """What the verdict rests on, such as "PyTorch and the traced module"."""
    problem: str = ""
    """What is wrong and where, as a sentence. It is empty if all is well."""
    output_error: float = math.nan
    """The largest relative L2 error of an output, end to end."""

    @property
    def ok(self) -> bool:
        return self.first_bad is None

    def plot(self, ax: Axes | None = None) -> Figure:
        return display("plots").plot_check(self, ax)

    def _repr_html_(self) -> str:
        return display("cards").check_html(self)

    def __repr__(self) -> str:
        table = self.table
        if self.problem:
            return f"On {self.device}, {self.problem}"
        if not self.ok:
            rows = table[
                (table["node"] == self.first_bad) | (table["fused_into"] == self.first_bad)
            ]
            note = rows.sort_values("own_error", ascending=False)["note"].iloc[0]
            return f"{self.first_bad} first differs from PyTorch on {self.device}: {note}"
        worst = max(table["own_error"].dropna(), default=0)
        text = f"All {len(table)} nodes match {self.compared_with} on {self.device}"
        text += f" (worst error {worst:.1e})"
        if self.first_non_finite:
            text += f"; in both, NaN or infinity first appears at {self.first_non_finite}"
        return text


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


def check(executor: Executor, inputs: Sequence[Input]) -> Check:
    run = _Run(executor, inputs)
    first_bad = run.blame_groups()
    table = pd.DataFrame(map(astuple, run.rows.values()), columns=[f.name for f in fields(_Row)])
    return Check(table, first_bad, executor.device.adapter.label, run.first_non_finite)


class _Run:
    """One call on the GPU, followed node by node in PyTorch."""

    def __init__(self, executor: Executor, inputs: Sequence[Input]) -> None:
        self.executor, self.partition = executor, executor.partition
        self.half = bool(self.partition.options.precision) and self.partition.device.fp16
        with executor.trial(inputs) as (call, specialization):
            self.start = {value: tensor.clone() for value, tensor in call.tensors.items()}
            self.start |= executor.read_state()
            self.captured = capture(executor, call, specialization, specialization.plan.results)
        self.numbers, self.nodes = call.numbers, self.partition.original.pruned().nodes
        written = {value for node in self.nodes for value in node.mutated}
        self.on_host = {v: tensor for v, tensor in call.tensors.items() if v not in written}
        self.exact = self._in_pytorch()
        self.steps = self._follow()
        self.first_non_finite: str | None = None
        self.rows = {step: self._row(step) for step in self.steps}

    def _in_pytorch(self, clipped: Sequence[Node] = ()) -> dict[tuple[Node, Value], torch.Tensor]:
        return all_in_pytorch(self.nodes, self.start, self.numbers, self.on_host, clipped)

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
                found, excuse = _unclipped(step), "values below -65504 become -inf, to no effect"
            if self._verdict(step, found)[1]:
                error = self._verdict(step, found)[0]
                nearer = _without_rounding(step, found, self.numbers)
                if not self._verdict(step, nearer)[1]:
                    found = nearer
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
            if step.rounds and any(x is not step.found[v] for v, x in _unclipped(step).items())
        ]
        graph = self.partition.original
        ends = {*graph.outputs, *graph.states, *graph.inputs}

        def harmless(steps: list[Step]) -> bool:
            results = self._in_pytorch([step.node for step in steps])
            return all(
                key in results and relative_error(results[key], exact) < TOLERANCES[torch.float16]
                for key, exact in self.exact.items()
                if key[1] in ends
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
            return next(iter(_Run(twin, inputs).rows.values()))


def _unclipped(step: Step) -> dict[Value, torch.Tensor]:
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
    step: Step, found: dict[Value, torch.Tensor], numbers: dict[str, int]
) -> dict[Value, torch.Tensor]:
    """What was found, with the expected number wherever rounding explains the difference."""
    return {
        value: eased(found[value], step.expected[value].to(value.dtype), slack)
        for value, slack in rounding_slack(step, numbers).items()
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
