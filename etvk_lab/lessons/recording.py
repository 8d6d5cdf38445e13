"""What each thread of a puzzle's shader reads and writes, element by element."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..measure.hazards import element_index, hazards, outside
from ..runtime.events import SUBGROUP_EPOCH_BITS, Events
from ..runtime.executor import Executor
from ..runtime.instrumented import variable_name
from ..runtime.recorder import Recorder, Unrecordable, record_call
from .puzzles import Puzzle

_MAX_TURNS, _MAX_EVENTS = 1000, 1 << 20

Element = tuple[int, int]
"""A row and a column. In shared memory, the barriers that were passed and the slot."""


@dataclass(frozen=True)
class Access:
    thread: int
    name: str
    action: str
    """For a tensor, "load" or "store"; for shared memory, "read" or "write"."""
    elements: tuple[Element, ...]


@dataclass
class Recording:
    shapes: dict[str, tuple[int, int]]
    """The rows and columns of each tensor."""
    tensors: list[Access] = field(default_factory=list)
    shared: list[Access] = field(default_factory=list)
    hazards: list[str] = field(default_factory=list)
    """The faults with which the shader must not be run, the most basic first."""

    def threads_at(self, name: str, *actions: str) -> dict[Element, list[int]]:
        found: dict[Element, set[int]] = {}
        for access in self.tensors + self.shared:
            if access.name == name and access.action in actions:
                for element in access.elements:
                    found.setdefault(element, set()).add(access.thread)
        return {element: sorted(threads) for element, threads in sorted(found.items())}


def _accesses(recorder: Recorder, events: Events, recording: Recording) -> Iterator[Access]:
    site, name = events.site, variable_name(events.name)
    for at, thread in enumerate(events.thread.tolist()):
        address = int(events.address[at])
        if site.is_shared:
            slot = int(events.epoch[at]) >> SUBGROUP_EPOCH_BITS, address // 4
            yield Access(thread, name, "read" if site.action == "load" else "write", (slot,))
        elif events.tensor:
            row, start = [0, *element_index(recorder, events.tensor.format, address)][-2:]
            # Lanes past the end of a row are padding.
            columns = range(start, min(start + events.size // 4, recording.shapes[name][1]))
            yield Access(thread, name, site.action, tuple((row, column) for column in columns))
        elif "_store" in site.name:  # it was refused, and is drawn beside the tensor
            row, column = [0, *events.numbers[at, : site.size].tolist()][-2:]
            yield Access(thread, name, "store", ((row, column),))


def record(puzzle: Puzzle, executor: Executor) -> Recording:
    """The shader itself is not run, so this is safe whatever the reader wrote."""
    shapes = puzzle.shapes | {"out": tuple(puzzle.expected.shape)}
    recording = Recording({name: (math.prod(s[:-1]), s[-1]) for name, s in shapes.items()})

    def visit(recorder: Recorder) -> None:
        if recorder.dispatch.kernel != puzzle.function.__name__:
            return
        recorder.max_turns = _MAX_TURNS
        recording.hazards += [f"{each.message.rstrip('.')}." for each in hazards(recorder)]
        recorder.may_run = False
        with contextlib.suppress(Unrecordable):  # it is then too long to draw
            log = recorder.record(
                lambda site: site.is_access or site.action == "refused", _MAX_EVENTS
            )
            for events in (each for each in log.events if not each.name.endswith("_partials")):
                if "multiple of 4" in (message := outside(recorder, events)):
                    recording.hazards.append(message)
                found = recording.shared if events.site.is_shared else recording.tensors
                found += _accesses(recorder, events, recording)

    record_call(executor, list(puzzle.inputs.values()), visit)
    return recording
