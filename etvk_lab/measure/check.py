"""Compares every node's result on the GPU with PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from ..graph.eager import run_node
from ..graph.nodes import Node, Value
from ..runtime.capture import capture
from ..runtime.executor import Executor

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3}


@dataclass(frozen=True, repr=False)
class Check:
    table: pd.DataFrame
    """A row for each node.

    `own_error` is against PyTorch on the inputs that the node really had, and `total_error` against
    PyTorch all the way, so it includes what the node inherited. Both are relative L2 errors.
    """
    first_bad: str | None
    device: str

    @property
    def ok(self) -> bool:
        return self.first_bad is None

    def plot(self, ax: Any = None) -> Any:
        from .plots import plot_check

        return plot_check(self, ax)

    def _repr_html_(self) -> str:
        from .display import check_html

        return check_html(self)

    def __repr__(self) -> str:
        if self.ok:
            worst = self.table["own_error"].max() if len(self.table) else 0
            return f"All {len(self.table)} nodes match PyTorch on {self.device} (worst error {worst:.1e})"
        note = self.table.loc[~self.table["ok"], "note"].iloc[0]
        return (
            f"{self.first_bad} is the first node that differs from PyTorch on {self.device}: {note}"
        )


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2 error. It is infinite if non-finite values differ in place or in kind."""
    found, expected = found.double(), expected.double()
    finite = expected.isfinite()
    if not torch.equal(found.isfinite(), finite) or not torch.equal(
        *(x[~finite].nan_to_num() for x in (found, expected))
    ):
        return math.inf
    difference, scale = ((found - expected)[finite].norm(), expected[finite].norm())
    return float(difference / scale) if scale else float(difference)


def _verdict(found: torch.Tensor, expected: torch.Tensor, stored: torch.dtype) -> tuple[float, str]:
    """The error, and what is wrong if it is too large."""
    error = relative_error(found, expected)
    if not found.is_floating_point():
        wrong = int((found != expected).sum())
        return error, f"{wrong} of {found.numel()} elements differ" * bool(wrong)
    if math.isinf(error):
        extra = ~found.isfinite() & expected.isfinite()
        if stored == torch.float16 and (extra & ~expected.half().isfinite()).any():
            return (
                error,
                f"overflows fp16: values reach {expected[extra].abs().max():.3g}, and a half holds 65504",
            )
        return (
            error,
            f"{int(extra.sum())} elements are NaN or infinite"
            if extra.any()
            else "non-finite values differ",
        )
    tolerance = TOLERANCES.get(stored, TOLERANCES[torch.float32])
    return error, f"its error is {error:.2g}, above {tolerance:g}" * (error >= tolerance)


def _widened(
    node: Node, tensors: dict[Value, torch.Tensor], numbers: dict[str, int]
) -> dict[Value, torch.Tensor]:
    """The node's results, with halves computed in fp32 as the kernels do."""
    halves = {
        v: v.data if v.kind == "constant" else tensors[v]
        for v in node.inputs
        if v.is_tensor and v.dtype == torch.float16
    }
    wide = {id(tensor): tensor.float() for tensor in halves.values() if tensor is not None}
    results = run_node(node, tensors, numbers, lambda tensor: wide.get(id(tensor), tensor))
    for value in node.mutated:
        tensors[value].copy_(wide.get(id(tensors[value]), tensors[value]))
    return results


def check(executor: Executor, inputs: Sequence[Any]) -> Check:
    partition = executor.partition
    with executor.trial(inputs) as (call, tier):
        start = {**call.tensors, **executor.read_state()}
        start = {value: tensor.clone() for value, tensor in start.items()}
        found = capture(executor, call, tier, tier.plan.results)
    half = torch.float16 if partition.options.precision and partition.device.fp16 else None
    # Under fp16, a node is judged on the inputs as the GPU got them: rounded.
    pure, own = start, {value: _rounded(tensor, half) for value, tensor in start.items()}
    host_of = {part.name: node for node in partition.graph.nodes for part in node.originals}
    pure_numbers, own_numbers = dict(call.numbers), dict(call.numbers)
    rows = []
    for node in partition.original.pruned().nodes:
        exact = _widened(node, pure, pure_numbers)
        local = _widened(node, own, own_numbers)
        pure |= {value: tensor.to(value.dtype) for value, tensor in exact.items()}
        host = host_of.get(node.name)
        errors, totals, notes = [], [], []
        for value in (*local, *node.mutated):
            expected = local.get(value, own.get(value))
            result = found.get((host.name, value)) if host else None
            if result is None:  # fused away, or computed on the CPU
                keeps_wide = host is not None and host.parts and value.dtype == torch.float16
                own[value] = (
                    expected if keeps_wide or value not in local else expected.to(value.dtype)
                )
                continue
            stored = tier.plan.results[host.name, value][0].format.stored
            error, note = _verdict(
                result,
                expected.to(value.dtype),
                half or (torch.float16 if value.dtype == torch.float16 else stored),
            )
            errors.append(error)
            totals.append(relative_error(result, pure[value]))
            notes.append(note)
            own[value] = result
        group = host.name if host and host.parts else ""
        note = "; ".join(filter(None, notes))
        where = "cpu" if node.name in partition.reasons else "vulkan"
        rows.append(
            (
                node.name,
                node.op.name,
                where,
                max(errors, default=math.nan),
                max(totals, default=math.nan),
                not note,
                note,
                group,
            )
        )
    columns = "node op runs_on own_error total_error ok note fused_into"
    table = pd.DataFrame(rows, columns=columns.split())
    bad = table[~table["ok"].astype(bool)]
    first_bad = (bad["fused_into"].iloc[0] or bad["node"].iloc[0]) if len(bad) else None
    return Check(table, first_bad, executor.device.adapter.label)


def _rounded(tensor: torch.Tensor, half: torch.dtype | None) -> torch.Tensor:
    if half is None or tensor.dtype != torch.float32:
        return tensor.clone()
    narrow = tensor.half().float()
    return torch.where(
        narrow.isfinite(), narrow, tensor
    )  # so an input that overflows is still caught
