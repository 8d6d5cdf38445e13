"""Where barriers go, how long each tensor lives, and where it lies in memory."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..base.sizes import round_up
from ..codegen.dispatch import Dispatch
from ..codegen.views import Tensor
from .lowering import Plan, Segment

Key = TypeVar("Key", bound=Hashable)
Phase = list[Dispatch]


def phases(dispatches: Sequence[Dispatch]) -> list[Phase]:
    """Groups consecutive dispatches that may overlap. A barrier is needed only between phases."""
    result: list[Phase] = []
    used: set[object] = set()
    written: set[object] = set()
    for dispatch in dispatches:
        writes = {*dispatch.written, *(["faults"] if dispatch.shader.can_fault else [])}
        uses = {*dispatch.tensors, *writes}
        if not result or writes & used or uses & written:
            result.append([])
            used, written = set(), set()
        result[-1].append(dispatch)
        used |= uses
        written |= writes
    return result


class Schedule:
    """Lifetimes count phases, so tensors that share memory always have a barrier between them."""

    def __init__(self, plan: Plan) -> None:
        self.phases: dict[Segment, list[Phase]] = {s: phases(s.dispatches) for s in plan.segments}
        self.first: dict[Tensor, int] = {}
        self.last: dict[Tensor, int] = {}
        self.first_writer: dict[Tensor, Dispatch] = {}
        self.step_of: dict[Dispatch, int] = {}
        step = 0
        for segment, segment_phases in self.phases.items():
            self._touch((view.tensor for view in segment.uploads.values()), step)
            for phase in segment_phases:
                step += 1
                for dispatch in phase:
                    self.step_of[dispatch] = step
                    self.first_writer |= {
                        t: dispatch for t in dispatch.written if t not in self.first
                    }
                    self._touch(dispatch.tensors, step)
            step += 1
            self._touch((view.tensor for view in segment.downloads.values()), step)
        self.steps = step
        self.first_writer = {t: d for t, d in self.first_writer.items() if not t.persistent}
        # Uploads stay intact, so that a profile can replay the dispatches alone.
        for tensor in self.first.keys() - self.first_writer.keys():
            self.first[tensor], self.last[tensor] = 0, step

    def _touch(self, tensors: Iterable[Tensor], step: int) -> None:
        for tensor in tensors:
            self.first.setdefault(tensor, step)
            self.last[tensor] = step


class Request(NamedTuple):
    size: int
    alignment: int
    memory_type: int
    first: int
    last: int


@dataclass
class Placement(Generic[Key]):
    blocks: list[tuple[int, int]]
    """The memory type and size of each allocation."""
    places: dict[Key, tuple[int, int]]
    """The block and offset of each request."""


def place(requests: dict[Key, Request], block_bytes: int) -> Placement[Key]:
    """In order of birth, give each request the lowest gap that is free for all its life."""
    placement: Placement[Key] = Placement([], {})
    living: list[list[tuple[int, int, int]]] = []  # for each block: start, end and last step
    forever = max((request.last for request in requests.values()), default=0)
    floors: list[int] = []  # below these, a block is full for good and need not be searched
    for key, request in sorted(
        requests.items(), key=lambda item: (item[1].first, -item[1].last, -item[1].size)
    ):
        for block, (memory_type, _) in enumerate(placement.blocks):
            spans = living[block] = [span for span in living[block] if span[2] >= request.first]
            offset = round_up(floors[block], request.alignment)
            for start, end, _ in spans:
                if offset + request.size <= start:
                    break
                offset = round_up(end, request.alignment)
            if memory_type == request.memory_type and offset + request.size <= block_bytes:
                break
        else:
            block, offset = len(living), 0
            placement.blocks.append((request.memory_type, 0))
            living.append([])
            floors.append(0)
        end = offset + request.size
        if request.last == forever and not living[block]:
            floors[block] = end
        else:
            bisect.insort(living[block], (offset, end, request.last))
        placement.blocks[block] = request.memory_type, max(placement.blocks[block][1], end)
        placement.places[key] = block, offset
    return placement
