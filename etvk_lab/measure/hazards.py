"""What a shader's log shows to be wrong, even on a device where it does no harm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..base import sizes
from ..codegen.formats import Format
from ..gpu.instrumenter import Site
from ..runtime.events import SUBGROUP_EPOCH_BITS, Events, Log, first_divergence
from ..runtime.instrumented import variable_name
from ..runtime.recorder import Recorder, Unrecordable

_TENSOR_EVENTS, _SHARED_EVENTS = 1 << 20, 1 << 15


class Hazard(NamedTuple):
    kind: Literal["divergent barrier", "stray write", "race", "uninitialized read", "not checked"]
    message: str


def thread_name(recorder: Recorder, thread: int) -> str:
    group, place = divmod(int(thread), recorder.threads)
    if recorder.total == 1:
        return f"thread {place}"
    x, y, z = map(int, np.unravel_index(group, recorder.groups, order="F"))
    _, down, deep = recorder.groups
    return f"thread {place} of workgroup {(x, y, z) if deep > 1 else (x, y) if down > 1 else x}"


def element_index(recorder: Recorder, form: Format, address: int) -> list[int]:
    at, rank = address // form.stored.itemsize, len(form.shape)
    if form.is_texture:
        texels = [sizes.largest_given(count, recorder.numbers) for count in form.texels]
        index = list(map(int, np.unravel_index(at // 4, texels)))
        index[form.packed_axis] = 4 * index[form.packed_axis] + at % 4
        return index[4 - rank :]
    strides = [sizes.largest_given(stride, recorder.numbers) for stride in form.strides]
    index = [0] * rank
    # Of two axes with equal strides, one has a length of 1.
    for axis in sorted(range(rank), key=lambda axis: (-strides[axis], form.padded[axis] == 1)):
        index[axis], at = divmod(at, strides[axis])
    return index


def _element(recorder: Recorder, events: Events, address: int) -> str:
    """As in `out[2, 5]`, or `tile[2][5]`."""
    name = events.name
    if tensor := events.tensor:
        return f"{variable_name(name)}{element_index(recorder, tensor.format, address) or ''}"
    for stride in events.site.array_strides:
        index, address = divmod(address, stride)
        name += f"[{index}]"
    return name


def outside(recorder: Recorder, events: Events) -> str:
    """Describes the first of the events that lies outside its tensor or array, if one does."""
    site, name = events.site, variable_name(events.name)
    strays = np.flatnonzero(events.outside | (site.action in ("overrun", "refused")))
    if not len(strays):
        return ""
    at = strays[np.argmin(events.thread[strays])]
    who, numbers = thread_name(recorder, events.thread[at]), events.numbers[at].tolist()
    if site.action == "refused" and site.name.endswith("4") and numbers[site.size - 1] % 4:
        place = f"{name}{numbers[: site.size]}"
        return f"{who} takes four from {place}, on {events.line}. Start at a multiple of 4."
    count = site.size if site.action == "refused" else 1
    if events.tensor and events.tensor.format.is_texture:
        name, count = f"the texel {name}", 3
    elif site.stride and not 0 <= numbers[1] < site.stride:
        name, numbers = f"{name}{numbers[:1]}", [numbers[1] // site.size]
    advice = " A shader must stay within its own arrays." * (site.action == "overrun")
    return f"{who} uses {name}{numbers[:count]}, which is out of range, on {events.line}.{advice}"


def _is_stray(site: Site) -> bool:
    return site.action == "overrun" or (site.action == "refused" and "_store" in site.name[-7:])


def rehearsed(recorder: Recorder) -> tuple[Log, list[Hazard]]:
    """A log of all that touches what the shader writes, and why it must not run, if it must not."""
    written = [
        slot for slot, each in recorder.bound.items() if each.tensor in recorder.dispatch.written
    ]
    log = recorder.rehearse(lambda site: site.slot in written or _is_stray(site), _TENSOR_EVENTS)
    found = []
    if log.stopped is None and (split := first_divergence(log.events, recorder.threads)):
        reaching, missing = (thread_name(recorder, each) for each in split[2:])
        message = (
            f"{reaching} waits for its workgroup on {split.line}, and {missing} does not. All "
            "must reach each barrier() and cluster_sum()."
        )
        found.append(Hazard("divergent barrier", message))
    stores = (e for e in log.events if _is_stray(e.site) or e.site.action in ("store", "atomic"))
    found += [Hazard("stray write", text) for e in stores if (text := outside(recorder, e))]
    recorder.may_run = not found
    return log, found


def _cells(recorder: Recorder, accesses: Sequence[Events]) -> pd.DataFrame:
    """A row for each access to each piece of one memory. Accesses never share part of a piece."""
    piece = math.gcd(*(int(np.gcd.reduce(e.address, initial=e.size)) for e in accesses))
    tables = []
    for number, events in enumerate(accesses):
        rows = np.flatnonzero(~events.outside).repeat(count := events.size // piece)
        columns = {name: getattr(events, name)[rows] for name in ("order", "thread", "epoch")}
        address = events.address[rows] + np.arange(len(rows)) % count * piece
        kinds = {kind: events.site.action == kind for kind in ("load", "store", "atomic")}
        tables.append(pd.DataFrame({"events": number, "address": address, **columns, **kinds}))
    cells = pd.concat(tables, ignore_index=True)
    cells["group"], place = np.divmod(cells["thread"], recorder.threads)
    cells["subgroup"] = place // recorder.subgroup_size
    cells["barriers"] = cells["epoch"].to_numpy() >> SUBGROUP_EPOCH_BITS
    return cells


def _race(
    recorder: Recorder, accesses: Sequence[Events], cells: pd.DataFrame, same: list[str], other: str
) -> Hazard | None:
    """Accesses to one place that are `same` in some ways and differ in `other` have no order."""
    place = cells.groupby(["address", *same], sort=False).ngroup().to_numpy()
    count, who = place.max(initial=0) + 1, cells[other].to_numpy()
    any_one = np.zeros(count, who.dtype)
    any_one[place] = who
    several, load, store, atomic = (
        np.bincount(place[mask], minlength=count) > 0
        for mask in (who != any_one[place], *(cells[kind] for kind in ("load", "store", "atomic")))
    )
    racing = cells.assign(place=place)[(several & (store | atomic & load))[place]]
    if racing.empty:
        return None
    racing = racing.sort_values(["group", "epoch", "address", "load", "thread", "events"])
    racing = racing[racing["place"] == racing["place"].iloc[0]]
    first, second = next(
        (a, b)
        for a in racing[~racing["load"]].itertuples()
        for b in racing.itertuples()
        if getattr(a, other) != getattr(b, other) and not (a.atomic and b.atomic)
    )
    one, two = (thread_name(recorder, access.thread) for access in (first, second))
    lines = accesses[first.events].line, accesses[second.events].line
    element = _element(recorder, accesses[first.events], first.address)
    what = f"{one} writes {element} on {lines[0]}, and {two} reads it on {lines[1]}"
    if not second.load:
        where = " and ".join(map(str, dict.fromkeys(lines)))
        what = f"{element} is written by both {one} and {two}, on {where}"
    why = "and workgroups run in any order" if other == "group" else "with no barrier() between"
    return Hazard("race", f"{what}, {why}. That is a race, even if it worked here.")


def _unordered(recorder: Recorder, log: Log) -> Iterator[Hazard]:
    """The first race in each memory; or failing that, a shared array's read before any write."""
    memories = defaultdict(list)
    for events in (each for each in log.events if each.site.is_access):
        for part in events.site.swizzle or [range(events.size)]:
            used = replace(events, address=events.address + part.start, size=len(part))
            memories[events.tensor or events.name].append(used)
    # An atomic can hand data to another workgroup. So what workgroups do after their first one is
    # compared only with what others do after theirs.
    handovers = np.full(recorder.total, sizes.INT_MAX)
    for events in (each for each in log.events if each.tensor and each.site.action == "atomic"):
        np.minimum.at(handovers, events.thread // recorder.threads, events.epoch)
    for accesses in memories.values():
        cells, is_tensor = _cells(recorder, accesses), accesses[0].tensor is not None
        levels = [(["group", "subgroup", "epoch"], "thread"), (["group", "barriers"], "subgroup")]
        if is_tensor:
            cells["handed"] = cells["epoch"] > handovers[cells["group"]]
            levels.append((["handed"], "group"))
        if race := next(filter(None, (_race(recorder, accesses, cells, *n) for n in levels)), None):
            yield race
        elif not is_tensor:
            firsts = cells.sort_values(["epoch", "order"]).drop_duplicates(["group", "address"])
            reads = cells.merge(firsts.loc[~firsts["store"], ["group", "address", "epoch"]])
            for read in reads[~reads["store"]].sort_values(["thread", "address"])[:1].itertuples():
                events = accesses[read.events]
                message = (
                    f"{thread_name(recorder, read.thread)} reads "
                    f"{_element(recorder, events, read.address)} on {events.line}, which was never "
                    "given a value."
                )
                yield Hazard("uninitialized read", message)


def unwatched(recorder: Recorder) -> list[str]:
    """The names of the memories that instructions touch in ways that the log cannot show."""
    sites = (site for site in recorder.shader.sites if site.action == "unknown")
    bound = recorder.bound
    return list(dict.fromkeys(bound[s.slot].name if s.slot in bound else s.name for s in sites))


def require_ended(recorder: Recorder, log: Log) -> None:
    if log.stopped is not None:
        who = thread_name(recorder, log.stopped)
        raise Unrecordable(
            f"{who} is in a loop that goes on far too long, past {recorder.max_turns:,} turns"
        )


def hazards(recorder: Recorder) -> Iterator[Hazard]:
    """The gravest come first. A shader that strays, or could hang, gets no other check."""
    try:
        log, unsafe = rehearsed(recorder)
        yield from unsafe
        if unsafe:
            return
        require_ended(recorder, log)
        hidden = unwatched(recorder)
        shared = {
            site for site in recorder.shader.sites if site.is_shared and site.name not in hidden
        }
        yield from _unordered(recorder, log)
        if shared:
            yield from _unordered(recorder, recorder.record(shared.__contains__, _SHARED_EVENTS))
        if log.weight > 1:
            yield Hazard(
                "not checked", f"only {log.groups:,} of {recorder.total:,} workgroups were watched"
            )
        for name in hidden:
            yield Hazard("not checked", f"the lab cannot watch how {name} is accessed")
    except Unrecordable as error:
        yield Hazard("not checked", str(error))
