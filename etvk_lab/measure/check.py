"""Says whether a program is right: node by node, end to end, and against where it came from."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from ..base.display_hook import display
from ..base.errors import LabError
from ..base.text import counted
from ..graph.arguments import Input, as_tensor
from ..graph.nodes import leaves
from ..graph.origin import KnownCall
from ..runtime.executor import Executor
from .drift import drift, where_it_grew
from .end_to_end import (
    calls_in_pytorch,
    copied,
    end_to_end_limit,
    first_difference,
    has_halves,
    import_difference,
    results_of,
)
from .node_check import NodeCheck
from .observation import first_wrong, observe, rounds_to_half
from .reference import Tensors

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GIVEN = "the expected outputs"


@dataclass(frozen=True, repr=False)
class Check:
    table: pd.DataFrame
    """A row for each node.

    `own_error` is against PyTorch on the inputs that the node really had, and `total_error` against
    PyTorch all the way, so it includes what the node inherited. Both are relative L2 errors, and
    NaN for a result that is never stored. `peak` is the largest magnitude that it should reach.
    """
    first_bad: str | None
    """The first node that differs, or its fused group if each member is right on its own.

    If only the outputs are wrong, the node at which the error grew, or else the wrong output's.
    """
    device: str
    first_non_finite: str | None = None
    """The first node that makes a NaN or an infinity of its own, even if PyTorch does too."""
    compared_with: str = "PyTorch"
    """What the verdict rests on, such as "PyTorch and the traced module"."""
    problem: str = ""
    """What is wrong and where, or why nothing could be compared. It is empty if all is well."""
    output_error: float = math.nan
    """The largest relative L2 error of an output, end to end."""
    not_compared: str = ""
    """What the verdict leaves out, and why: the graph's module or `.npz`, or some nodes."""
    left_out: int = 0
    """How many nodes could not be judged."""

    def __post_init__(self) -> None:
        """Every verdict that blames a node says where the model has it."""
        table = self.table
        blamed = table[(table["node"] == self.first_bad) | (table["fused_into"] == self.first_bad)]
        for row in blamed[:1].itertuples():
            place = ", ".join(filter(None, (row.module, row.line)))
            if place and (sentence := f". {row.node} comes from {place}") not in self.problem:
                object.__setattr__(self, "problem", self.problem.rstrip(".") + sentence)

    @property
    def ok(self) -> bool:
        return self.first_bad is None and not self.problem

    def plot(self, ax: Axes | None = None) -> Figure:
        return display("plots").plot_check(self, ax)

    def _repr_html_(self) -> str:
        return display("cards").check_html(self)

    def __repr__(self) -> str:
        if not self.ok:
            return f"On {self.device}, {self.problem or f'{self.first_bad} differs'}"
        worst = max(self.table["own_error"].dropna(), default=0)
        count = len(self.table)
        some = f"{count - self.left_out} of" if self.left_out else "All"
        text = f"{some} {count} nodes match {self.compared_with} on {self.device}"
        text += f" (worst error {worst:.1e})"
        if self.first_non_finite:
            text += f"; in both, NaN or infinity first appears at {self.first_non_finite}"
        return f"{text}. {self.not_compared}" if self.not_compared else text


def check(executor: Executor, inputs: Sequence[Input], expected: Any = None) -> Check:
    graph = executor.partition.original
    with executor.lock:
        tensors = executor.signature.bind(inputs).tensors
        inputs = [tensors.get(value, x) for value, x in zip(graph.inputs, inputs, strict=True)]
        if expected is not None:
            call = KnownCall(inputs, _as_outputs(expected, len(graph.outputs)))
            return _compared(executor, _own_check(executor, inputs), _GIVEN, [call], reset=False)
        report = _own_check(executor, inputs)
        for origin in graph.origins:
            if report.first_bad or not origin.describes(graph.inputs, graph.outputs):
                continue
            try:
                calls = origin.calls(inputs)
                for call in calls:
                    executor.signature.bind(call.inputs)
            except LabError as error:
                reason = f"Not compared with {origin.name}: {str(error).rstrip('.')}."
                report = replace(report, not_compared=reason)
                continue
            report = _compared(executor, report, origin.name, calls, reset=True)
        return report


def _as_outputs(expected: Any, count: int) -> list[torch.Tensor]:
    given = leaves(list(expected.values()) if isinstance(expected, Mapping) else expected)
    outputs = [
        torch.tensor(x) if isinstance(x, int | float) else as_tensor(x, "An expected output")
        for x in given
        if x is not None
    ]
    if len(outputs) != count:
        raise LabError(
            f"The program gives {counted(count, 'output')}, and expected= holds {len(outputs)}. "
            "Give a tensor or an array for each, in order."
        )
    return outputs


def _own_check(
    executor: Executor,
    inputs: Sequence[Input],
    exact_state: Tensors | None = None,
    results: Tensors | None = None,
) -> Check:
    """Against the graph's own ops in PyTorch. `results` are from another run of the same call."""
    run = NodeCheck(executor.partition.original.pruned(), observe(executor, inputs), exact_state)
    label = executor.device.adapter.label
    first_bad = first_wrong(executor, run)
    if first_bad is None:
        return end_to_end_check(run, results or run.results, label)
    rows = [row for row in run.rows.values() if first_bad in (row.node, row.fused_into)]
    worst = max(rows, key=lambda row: -1 if math.isnan(row.own_error) else row.own_error)
    problem = f"{first_bad} first differs from PyTorch: {worst.note}"
    return Check(run.table(), first_bad, label, run.first_non_finite, problem=problem)


def end_to_end_check(run: NodeCheck, results: Tensors, device: str) -> Check:
    """The report on a call in which each node is right on its own inputs."""
    error, difference = drift(run, results)
    first_bad, problem = None, ""
    if difference:
        first_bad = difference.value.name
        problem = difference.describe(run.graph, "the full-precision result")
        if found := where_it_grew(run, difference.value):
            row = run.rows[found[0]]
            first_bad, row.ok, row.note = row.node, False, found[1]
            problem += f". Each node is right on its own inputs; at {row.node}, {row.note}"
    elif run.compares_nothing():
        start = f"at {run.first_non_finite}" if run.first_non_finite else "in the inputs or weights"
        problem = (
            "nothing could be compared: the outputs rest on NaN or infinity alone, here and in "
            f"PyTorch. That starts {start}"
        )
    return Check(run.table(), first_bad, device, run.first_non_finite, "PyTorch", problem, error)


def _compared(
    executor: Executor, report: Check, name: str, calls: Sequence[KnownCall], reset: bool
) -> Check:
    """The report, with the verdict on consecutive calls added. `reset` starts the state anew."""
    graph = executor.partition.original
    half = rounds_to_half(executor) or has_halves(graph)
    limit = end_to_end_limit(graph, half)
    with _aside(executor, calls, reset):
        found = [_results(executor, calls[0].inputs)]
        with contextlib.suppress(LabError):  # the program may refuse a call, as with a full cache
            for call in calls[1:]:
                found.append(_results(executor, call.inputs))
    calls = calls[: len(found)]
    expected = [results_of(graph, call) for call in calls]
    if graph.outputs and expected[0].keys().isdisjoint(graph.outputs):
        return replace(report, not_compared=f"Not compared with {name}: the outputs are random.")
    error, difference = first_difference(found, expected, half, limit)
    over = f" over {len(calls)} calls" if len(calls) > 1 else ""
    verdict: dict[str, Any] = {
        "compared_with": f"{report.compared_with} and {name}{over}",
        "output_error": error,
    }
    if difference is None or report.first_bad:
        return replace(report, **verdict)

    # The GPU may have parted from the graph in that call, or the graph from the right answers.
    problem, at = difference.describe(graph, name, len(calls)), difference.call
    state = None if reset else executor.read_state()
    if reset:
        before = [call.inputs for call in calls[:at]]
        with _aside(executor, calls, reset):
            for inputs in before:
                executor(copied(inputs))
            exact_state = calls_in_pytorch(graph, before)[1]
            there = _own_check(executor, calls[at].inputs, exact_state, found[at])
    else:
        there = _own_check(executor, calls[at].inputs, results=found[at])
    if there.first_bad:
        return replace(there, **verdict, problem=f"{problem}. In that call, {there.problem}")
    if not (difference := import_difference(graph, calls, limit, state)):
        return replace(report, **verdict)  # they broke a near-tie differently
    problem = difference.describe(graph, name, len(calls))
    problem += ". The graph differs when PyTorch runs it too, so no kernel is at fault"
    makers = (n.name for n in reversed(graph.nodes) if difference.value in n.outputs + n.mutated)
    first_bad, table = next(makers, difference.value.name), report.table.copy()
    table.loc[table["node"] == first_bad, ["ok", "note"]] = [False, f"differs from {name}"]
    return replace(report, **verdict, table=table, first_bad=first_bad, problem=problem)


@contextlib.contextmanager
def _aside(executor: Executor, calls: Sequence[KnownCall], reset: bool) -> Iterator[None]:
    """For calls that leave no trace in the program."""
    dims = executor.dims
    try:
        with executor.trial(calls[0].inputs):
            if reset:
                executor.reset()
            yield
    finally:
        executor.dims = dims


def _results(executor: Executor, inputs: Sequence[Input]) -> Tensors:
    given = copied(inputs)
    return results_of(executor.partition.original, KnownCall(inputs, executor(given), given))
