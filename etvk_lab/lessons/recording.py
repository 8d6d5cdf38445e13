"""What each thread of a puzzle's shader reads and writes, element by element."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..gpu.instrumenter import Site
from ..measure.hazards import hazards, outside
from ..runtime.events import SUBGROUP_EPOCH_BITS, Events, together
from ..runtime.executor import Executor
from ..runtime.instrumented import variable_name
from ..runtime.recorder import Recorder, Unrecordable, record_call
from .puzzles import Budget, Inputs, Puzzle

_MAX_TURNS, _MAX_EVENTS = 10_000, 1 << 18
_COLUMNS = ["event", "thread", "name", "action", "row", "column"]

Element = tuple[int, int]
"""A row and a column. In shared memory, the barriers that were passed and the slot."""


@dataclass
class Recording:
    table: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_COLUMNS))
    """A row for each element of each access. A tensor's actions are "load" and "store", and shared
    memory's "read" and "write". A puzzle with a budget is too large to keep more than its stores.
    """
    barriers: list[set[int]] = field(default_factory=list)
    """For each time that any thread reaches a barrier, all those that do."""
    hazards: list[str] = field(default_factory=list)
    """The faults with which the shader must not be run, the most basic first."""

    def of(self, *actions: str) -> pd.DataFrame:
        return self.table[self.table["action"].isin(actions)]

    def threads_at(self, name: str, action: str) -> dict[Element, list[int]]:
        """A thread is listed once for each of its accesses."""
        found: dict[Element, list[int]] = {}
        for access in self.of(action).query("name == @name").itertuples():
            found.setdefault((access.row, access.column), []).append(access.thread)
        return found


def _elements(events: Events) -> pd.DataFrame:
    site, name, width = events.site, variable_name(events.name), max(events.size // 4, 1)
    each = np.arange(len(events.thread)).repeat(width)
    place = events.address[each] // 4 + np.arange(len(each)) % width
    if site.is_shared:
        action = "read" if site.action == "load" else "write"
        row, column = events.epoch[each] >> SUBGROUP_EPOCH_BITS, place
    elif events.tensor:
        action, (row, column) = site.action, np.divmod(place, events.tensor.format.padded[-1])
    else:  # it was refused, and is drawn beside the tensor
        action, column = "store" if "_store" in site.name else "load", site.size - 1
        row, column = events.numbers[each, 0] * bool(column), events.numbers[each, column]
    columns = events.order[each], events.thread[each], name, action, row, column
    table = pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))
    # Components past the end of a row are padding.
    return table[column < events.tensor.format.shape[-1]] if events.tensor else table


def _meetings(barriers: list[Events], group_size: int) -> list[set[int]]:
    found: dict[tuple[int, int, int], set[int]] = {}
    for number, events in enumerate(barriers):
        keys = together(events, events.thread // group_size)
        for thread, epoch, key in zip(events.thread, events.epoch, keys, strict=True):
            found.setdefault((epoch, number, key), set()).add(int(thread))
    return [threads for _, threads in sorted(found.items())]


def record(puzzle: Puzzle, executor: Executor, inputs: Inputs) -> Recording:
    """The shader itself is not run, so this is safe whatever the reader wrote."""
    recording = Recording()

    def is_kept(site: Site) -> bool:
        if isinstance(puzzle.limit, Budget):
            return site.action == "refused" or (site.action == "store" and not site.is_shared)
        return site.is_access or site.action in ("refused", "barrier")

    def visit(recorder: Recorder) -> None:
        if recorder.dispatch.kernel != puzzle.function.__name__:
            return
        recorder.max_turns = _MAX_TURNS
        for each in hazards(recorder):
            advice = " Does every loop end?" * (each.kind == "not checked")
            recording.hazards.append(f"{each.message.rstrip('.')}.{advice}")
        recorder.may_run = False
        with contextlib.suppress(Unrecordable):  # it is then too long to draw
            log = recorder.record(is_kept, _MAX_EVENTS).events
            barriers = [events for events in log if events.site.action == "barrier"]
            recording.barriers = _meetings(barriers, puzzle.group_size)
            # An op's load outside a tensor gives zero. In a puzzle it is a mistake.
            recording.hazards += [outside(recorder, e) for e in log if e.site.action == "refused"]
            used = (e for e in log if e.site.action != "barrier" and e.name != "cluster_partials")
            if tables := [_elements(events) for events in used]:
                recording.table = pd.concat(tables, ignore_index=True)

    record_call(executor, list(inputs.values()), visit)
    return recording
