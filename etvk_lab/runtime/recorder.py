"""Runs instrumented copies of a call's dispatches, each on the data that the real one gets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..base import sizes
from ..codegen.dispatch import Dispatch
from ..compiler.lowering import Segment
from ..gpu.commands import EVERYTHING, Commands
from ..gpu.instrumenter import Site
from ..gpu.memory import Buffer, HostBuffer, Memory
from ..gpu.pipelines import pipeline
from ..graph.arguments import Input
from .calls import Call
from .events import SUBGROUP_EPOCH_BITS, Bound, Log, decode, first_divergence
from .executor import Executor
from .instrumented import MAX_EVENTS, MAX_SITES, interface_of, recording
from .specialization import Specialization, group_counts
from .staging import Staging

MAX_TURNS = 65_000  # older releases of lavapipe end a thread's loops after 65,535
_FIELDS, _EVENT_WORDS = 12, 8
_HEADER_BYTES = 4 * (_FIELDS + MAX_SITES)
_ALL = sizes.INT_MAX


class Unrecordable(Exception):
    """Its message says why."""


class _Sample(NamedTuple):
    """Every `stride`th workgroup from `first`, and `extra`; and of each, the first `threads`."""

    stride: int
    first: int
    extra: int
    threads: int
    groups: int
    """How many workgroups that makes."""


class _Outcome(NamedTuple):
    events: int
    room: int
    """What the log needs, counted in events. Beyond `MAX_EVENTS`, some were lost."""
    idle: int
    stopped: int


class Recorder:
    """One dispatch, just before it runs. Recording it leaves every tensor as it was."""

    def __init__(
        self, specialization: Specialization, dispatch: Dispatch, call: Call, log: Buffer
    ) -> None:
        self.dispatch, self.specialization, self._call, self._log = (
            dispatch,
            specialization,
            call,
            log,
        )
        self.index = specialization.dispatches.index(dispatch)
        self.numbers, self.max_turns = call.numbers, MAX_TURNS
        self.groups = group_counts(dispatch, call.dims, specialization.limits)
        self.total, self.threads = math.prod(self.groups), math.prod(dispatch.threads)
        self.subgroup_size = dispatch.frame.device.subgroup_size
        self.may_run = True
        """Whether the real dispatch is to follow."""
        self._trusted_barriers = _ALL
        shader, device = dispatch.shader, specialization.device
        parts = [
            (tensor, page * tensor.format.page_elements * tensor.format.stored.itemsize)
            for tensor in dispatch.tensors
            for page in range(len(specialization.parts(tensor)))
        ]
        named = zip(shader.slots, shader.names, parts, strict=False)
        self.bound: dict[int | None, Bound] = {
            slot: Bound(name, *part) for slot, name, part in named
        }
        self.shader = recording(
            dispatch.body, shader, device.adapter.version, self.threads, len(parts)
        )
        self._header = HostBuffer(device, _HEADER_BYTES)
        first_writer = specialization.schedule.first_writer
        self._kept = [
            t for t in dict.fromkeys(dispatch.written) if first_writer.get(t) is not dispatch
        ]
        self._saved = Staging(device, self._kept, call.dims)
        commands = Commands(device)
        specialization.record_barrier(commands, [dispatch], poison=True)
        self._copy_kept(commands, restore=False)
        commands.finish().run()

    def _copy_kept(self, commands: Commands, restore: bool) -> None:
        for tensor in self._kept:
            parts = self.specialization.parts(tensor)
            self._saved.record(commands, tensor, parts, self._call.dims, upload=restore)

    def _run(self, sample: _Sample, watched: Sequence[bool]) -> _Outcome:
        specialization, shader = self.specialization, self.dispatch.shader
        header = self._header.bytes.view(np.uint32)
        fields = *sample, self._trusted_barriers, self.max_turns, 0, 0, 0, _ALL
        header[: len(fields)], header[_FIELDS : _FIELDS + len(watched)] = fields, watched
        interface = interface_of(shader)._replace(slots=(*shader.slots, max(shader.slots) + 1))
        descriptors = (*shader.descriptors, "buffer")
        copy = pipeline(specialization.device, self.shader.spirv, descriptors, True, interface)
        resources, numbers = specialization.arguments(self.dispatch, self._call.dims)
        commands = Commands(specialization.device)
        commands.copy(self._header, 0, self._log, 0, _HEADER_BYTES)
        commands.barrier(EVERYTHING, EVERYTHING)
        commands.dispatch(copy, [*resources, self._log], self.groups, shader.push.pack(numbers))
        commands.barrier(EVERYTHING, EVERYTHING)
        commands.copy(self._log, 0, self._header, 0, 4 * _FIELDS)
        self._copy_kept(commands, restore=True)
        messages = specialization.messages.words[:2].copy()  # the copy's faults and lines go unseen
        commands.finish().run()
        specialization.messages.words[:2] = messages
        events, most, idle, stopped = header[len(fields) - 4 : len(fields)].tolist()
        return _Outcome(events, (most + 1) * (sample.groups * sample.threads + 1), idle, stopped)

    def _read(self, sample: _Sample, room: int) -> np.ndarray:
        """A row of words for each event. A thread's events come in the order in which it ran."""
        device = self.specialization.device
        host, commands = HostBuffer(device, 4 * _EVENT_WORDS * room), Commands(device)
        commands.copy(self._log, _HEADER_BYTES, host, 0, host.size)
        commands.finish().run()
        words, columns = host.bytes.view(np.int32).reshape(room, -1), sample.groups * sample.threads
        counts = np.append(words[:columns, 0], 0)
        kept = np.arange(1, room // len(counts))[:, None] <= counts
        return words.take(np.flatnonzero(kept) + len(counts), 0)

    def _spread(self, stride: int, ends: bool) -> _Sample:
        """A stride that shares no factor with the launch, so as to meet every row and column."""
        last = self.total - 1
        strides = (n for n in range(stride, self.total) if math.gcd(n, self.total) == 1)
        stride = next(strides, self.total)
        if ends and stride < self.total and last % stride:  # most mistakes are made at an edge
            return _Sample(stride, 0, last, self.threads, last // stride + 2)
        first = 0 if ends else last % stride // 2
        return _Sample(stride, first, _ALL, self.threads, last // stride + 1)

    def record(self, watch: Callable[[Site], bool], budget: int, lanes: int | None = None) -> Log:
        """The events of the sites that are watched, in as many workgroups as fit the budget.

        With `lanes` the sample is for counting: it is spread evenly, and a long workgroup may be
        cut to whole requests. Without, it has whole workgroups, and the first and last if it can.
        """
        if len(self.shader.sites) > MAX_SITES:
            raise Unrecordable(f"it has more than {MAX_SITES:,} instructions to watch")
        watched = [watch(site) for site in self.shader.sites]
        sample = _Sample(self.total, 0, _ALL, self.threads, 1)
        # The first workgroup tells roughly how many fit, and those then tell better.
        for attempt in itertools.count():
            found = self._run(sample, watched)
            work = max(found.events, sample.groups * self.threads)
            excess = max(work / budget, found.room / MAX_EVENTS)
            better = self._spread(math.ceil(self.total / sample.groups * excess), not lanes)
            if found.room > MAX_EVENTS and sample.groups > 1:
                better = self._spread(max(better.stride, 2 * sample.stride), not lanes)
            elif attempt > 1 or better.stride >= sample.stride:
                break
            sample = better
        too_long = found.room > MAX_EVENTS or found.events > 8 * budget
        if lanes and lanes < self.threads and too_long:
            sample = sample._replace(threads=max(int(self.threads / excess) // lanes, 1) * lanes)
            found = self._run(sample, watched)
        if found.room > MAX_EVENTS:
            raise Unrecordable("one workgroup makes more accesses than the log can hold")
        how = self.shader, self.bound, self.numbers, self.threads, self.subgroup_size
        events = list(decode(self._read(sample, found.room), *how))
        weight = self.total * self.threads / (sample.groups * sample.threads)
        stopped = None if found.stopped == _ALL else found.stopped
        return Log(events, sample.groups, weight, found.idle, stopped)

    def rehearse(self, watch: Callable[[Site], bool], budget: int) -> Log:
        """`record` for a shader that may hang. Later recordings wait only where this found it safe.

        At first no thread waits anywhere. Each further run waits at the barriers that all threads
        reached in the last, so that what they do next follows from the right data.
        """
        self._trusted_barriers = 0
        while True:
            log = self.record(lambda site: site.action == "barrier" or watch(site), budget)
            divergence = first_divergence(log.events, self.threads)
            epochs = (int(e.epoch.max()) for e in log.events if e.site.action == "barrier")
            reached = (max(epochs, default=-1) >> SUBGROUP_EPOCH_BITS) + 1
            safe = divergence.barriers_before if divergence else reached
            if safe <= self._trusted_barriers:
                self._trusted_barriers = safe if divergence or log.stopped is not None else _ALL
                return log
            self._trusted_barriers = safe


def record_call(
    executor: Executor, inputs: Sequence[Input], visit: Callable[[Recorder], None]
) -> None:
    """Make a call that leaves state as it was, and visit each dispatch before it runs."""
    device = executor.device
    with executor.trial(inputs) as (call, specialization):
        log = Buffer(device, _HEADER_BYTES + 4 * _EVENT_WORDS * MAX_EVENTS)
        log.bind(Memory(device, log.allocated_bytes, log.memory_type, log.allowed_types), 0)

        def submit(segment: Segment) -> None:
            commands = Commands(device)
            specialization.record_uploads(commands, segment, call.dims)
            for dispatch in itertools.chain(*specialization.schedule.phases[segment]):
                commands.finish().run()
                commands = Commands(device)
                if 0 not in group_counts(dispatch, call.dims, specialization.limits):
                    visit(recorder := Recorder(specialization, dispatch, call, log))
                    if not recorder.may_run:
                        continue
                specialization.record_phase(commands, [dispatch], call.dims, after_transfer=True)
            downloads = (view.tensor for view in segment.downloads.values())
            specialization.record_downloads(commands, downloads, call.dims)
            commands.finish().run()

        executor.run(call, specialization, submit=submit)
