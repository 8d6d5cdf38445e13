"""The log of an instrumented shader, decoded: which thread touched which bytes, and when."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..base import sizes
from ..codegen.formats import Format
from ..codegen.listing import SourceLine
from ..codegen.views import Tensor
from ..gpu.instrumenter import Site
from .instrumented import MAX_SITES, Instrumented

SUBGROUP_EPOCH_BITS = 12
_NOWHERE = SourceLine("the generated code", 0, "")


class Bound(NamedTuple):
    """What a binding holds: a tensor, or one page of it."""

    name: str
    tensor: Tensor
    start: int
    """The bytes of the pages before it."""


@dataclass(frozen=True)
class Events:
    """All that one instruction did for one source line. The arrays have an element for each."""

    site: Site
    line: SourceLine
    name: str
    """What the shader calls the tensor or the array."""
    tensor: Tensor | None
    size: int
    """The bytes of each access."""
    order: np.ndarray
    """The place in the log, where each thread's events keep their order."""
    thread: np.ndarray
    """Counted through the whole launch."""
    path: np.ndarray
    """Equal in the threads that run the instruction together."""
    epoch: np.ndarray
    """The barriers passed, and in the low bits the subgroup barriers since."""
    numbers: np.ndarray
    """The four that `Site` describes."""
    address: np.ndarray
    """In bytes. A texture's are counted as if its texels lay in rows, x fastest."""
    outside: np.ndarray


@dataclass(frozen=True)
class Log:
    events: list[Events]
    groups: int
    """How many workgroups ran."""
    weight: float
    """The launch's threads for each one that was logged."""
    idle_threads: int
    stopped: int | None
    """The first thread whose loops were ended for it."""


def _located(
    site: Site, form: Format | None, start: int, at: np.ndarray, numbers: Mapping[str, int]
) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of the accesses, their addresses, and which of them lie outside the tensor."""
    x, y, z, lane = at.T.astype(np.int64)
    if form and form.is_texture:
        extents = [sizes.largest_given(extent, numbers) for extent in form.extents]
        address = (((z * extents[1] + y) * extents[0] + x) * 4 + lane) * form.stored.itemsize
        outside = ((at[:, :3] < 0) | (at[:, :3] >= extents)).any(1)
        return site.size * form.stored.itemsize, address, outside
    address = start + x * site.stride + y
    if not form:
        return site.size, address, np.zeros(len(at), bool)
    # A vector that is loaded across the end is partly inside, and its other lanes go unused.
    last = address + (0 if site.action == "load" else site.size - 1)
    end = sizes.largest_given(form.elements, numbers) * form.stored.itemsize
    no_such_lane = ((y < 0) | (y >= site.stride)) & bool(site.stride and not site.matrix_rows)
    return site.size, address, (address < 0) | (last >= end) | no_such_lane


def decode(
    words: np.ndarray,
    shader: Instrumented,
    bound: Mapping[int | None, Bound],
    numbers: Mapping[str, int],
    threads: int,
    subgroup_size: int,
) -> Iterator[Events]:
    """`words` has a row for each event, as `include/recorder.glsl` writes it."""
    codes, keys = pd.factorize(words[:, 0], sort=True)
    by_key = np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable")
    for key, order in zip(keys, np.split(by_key, np.bincount(codes).cumsum()), strict=False):
        place, number = divmod(int(key), MAX_SITES)
        site, rows = shader.sites[number], words.take(order, 0)
        if site.matrix_rows:
            # Which thread holds which element is the driver's secret, so the first stands for all.
            first = rows[:, 1] % threads % (threads if site.whole_workgroup else subgroup_size) == 0
            order, rows = (each[first].repeat(site.matrix_rows, 0) for each in (order, rows))
            rows[:, 5] += rows[:, 6] * (np.arange(len(rows)) % site.matrix_rows)
        name, tensor, start = bound.get(site.slot, (site.name, None, 0))
        form = tensor.format if tensor else None
        size, address, outside = _located(site, form, start, rows[:, 4:], numbers)
        line = shader.lines.get(place, _NOWHERE)
        _, thread, path, epoch = rows[:, :4].T
        yield Events(
            site,
            line,
            name,
            tensor,
            size,
            order,
            thread,
            path,
            epoch,
            rows[:, 4:],
            address,
            outside,
        )


class Divergence(NamedTuple):
    barriers_before: int
    line: SourceLine
    reaching: int
    missing: int


def first_divergence(log: Sequence[Events], threads: int) -> Divergence | None:
    """The first barrier that some threads of a workgroup reach, and others do not."""
    found = []
    for events in (each for each in log if each.site.action == "barrier"):
        meeting, _ = pd.factorize(together(events, events.thread // threads))
        partial = np.flatnonzero(np.bincount(meeting)[meeting] < threads)
        if len(partial):
            at = partial[np.lexsort((events.thread[partial], events.epoch[partial]))[0]]
            reaching = int(events.thread[at])
            group = np.arange(threads) + reaching // threads * threads
            missing = np.setdiff1d(group, events.thread[meeting == meeting[at]])[0]
            before = int(events.epoch[at]) >> SUBGROUP_EPOCH_BITS
            found.append(Divergence(before, events.line, reaching, int(missing)))
    return min(found, default=None)


def together(events: Events, group: np.ndarray) -> np.ndarray:
    """A key that is equal for the threads of a group that run the instruction together."""
    return group.astype(np.int64) << 32 | events.path.view(np.uint32)
