"""Where a program's device memory goes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import pandas as pd

from ..base.display_hook import display
from ..codegen.views import Role
from ..runtime.calls import Call
from ..runtime.executor import Executor
from ..runtime.staging import staged_bytes
from .tables import allocations, logical_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MemoryKind = Literal["weights", "activations", "caches", "staging"]
KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)


def kind_of(role: Role) -> MemoryKind:
    """Which of `KINDS` a tensor of this role counts as."""
    kinds: dict[Role, MemoryKind] = {"weight": "weights", "state": "caches"}
    return kinds.get(role, "activations")


class Allocation(NamedTuple):
    """A buffer or an image. Its offset counts from the start of its kind's memory."""

    name: str
    kind: MemoryKind
    logical_bytes: int
    padding_bytes: int
    allocated_bytes: int
    offset: int
    first_phase: int
    last_phase: int


@dataclass(frozen=True, repr=False)
class MemoryReport:
    peak_bytes: int
    """All the `VkDeviceMemory` that the program holds for tensors and staging."""
    table: pd.DataFrame
    """A row for each `Allocation`."""
    by_kind: pd.Series
    """Bytes held for each kind, after reuse."""
    device: str
    computed: bool = False
    """Whether it was worked out from a file, and not read from real allocations."""

    @property
    def saved_bytes(self) -> int:
        """How much more the activations would take if none shared memory."""
        apart = self.table.loc[self.table["kind"] == "activations", "allocated_bytes"].sum()
        return max(int(apart - self.by_kind["activations"]), 0)

    def plot(self, ax: Axes | None = None) -> Figure:
        return display("plots").plot_memory(self, ax)

    def _repr_html_(self) -> str:
        return display("cards").memory_html(self)

    def __repr__(self) -> str:
        kinds = ", ".join(f"{kind} {size:,}" for kind, size in self.by_kind.items())
        return f"{self.peak_bytes:,} bytes on {self.device}: {kinds}"


def memory_report(executor: Executor) -> MemoryReport:
    specialization = executor.specialization(executor.dims)
    schedule, blocks = specialization.schedule, specialization.storage.blocks
    starts = dict(
        zip(blocks, itertools.accumulate((b.size for b in blocks), initial=0), strict=False)
    )
    totals = dict.fromkeys(KINDS, 0)
    rows = []
    for name, tensor, part, share in allocations(specialization):
        kind, size = kind_of(tensor.role), part.resource.allocated_bytes
        if tensor.persistent:
            offset, first, last = totals[kind], 0, schedule.steps
            totals[kind] += size
        else:
            offset, first, last = (
                starts[part.block] + part.offset,
                schedule.first[tensor],
                schedule.last[tensor],
            )
        logical = logical_bytes(tensor, share)
        rows.append((name, kind, logical, size - logical, size, offset, first, last))
    totals["activations"] = sum(block.size for block in blocks)
    totals["staging"] = staging = specialization.staging.buffer.allocated_bytes
    rows.append(("staging", "staging", staging, 0, staging, 0, 0, schedule.steps))
    table = pd.DataFrame(rows, columns=Allocation._fields)
    return MemoryReport(
        executor.peak_bytes, table, pd.Series(totals), executor.device.adapter.label
    )


def live_bytes(executor: Executor, call: Call) -> int:
    """The most that a call's activations and scratch fill at once, padding included.

    Memory is allocated for the largest dims, so only this figure follows a call's sizes.
    """
    schedule = executor.specialization(call.dims).schedule
    changes = [0] * (schedule.steps + 2)
    for tensor, first in schedule.first.items():
        if not tensor.persistent:
            size = staged_bytes(tensor, call.numbers)
            changes[first] += size
            changes[schedule.last[tensor] + 1] -= size
    return max(itertools.accumulate(changes))
