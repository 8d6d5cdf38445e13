"""Counts the memory requests of each line of each shader. There is no model of any cache."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ..base.display_hook import display
from ..base.errors import LabError
from ..base.text import counted, show_bytes
from ..codegen.listing import Listing, SourceLine
from ..gpu.instrumenter import Site
from ..graph.arguments import Input
from ..runtime.events import Events, Log, together
from ..runtime.executor import Executor
from ..runtime.recorder import Recorder, Unrecordable, record_call
from .hazards import rehearsed, require_ended, unwatched

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 4
_TENSOR_EVENTS, _SHARED_EVENTS = 1 << 18, 1 << 16
_MAX_TOUCHES = 1024
_COLUMNS = {
    **{"dispatch": int, "node": str, "kernel": str, "file": str, "line": int, "tensor": str},
    **{"action": str, "requests": int, "bytes_moved": int, "efficiency": float},
    **{"bank_passes": float, "outside": int, "sampled": bool},
}
_DISPATCH_COLUMNS = ["node", "kernel", "threads", "idle", "bytes_moved", "sampled"]


@dataclass(frozen=True, repr=False)
class Accesses:
    """What a call asks of memory, counted with no model of any cache."""

    table: pd.DataFrame
    """A row for each dispatch, source line, tensor and action."""
    dispatches: pd.DataFrame
    """A row for each dispatch. `idle` is the share of its threads that access nothing."""
    lanes: int
    notes: tuple[str, ...]
    """What could not be counted, and any fault that was seen."""
    sources: Mapping[int, Sequence[SourceLine]]
    """By dispatch, the lines that its author wrote."""
    touches: Sequence[np.ndarray]
    """For each row of `table`, the thread and the address of one workgroup's first accesses."""

    @property
    def bytes_moved(self) -> int:
        return int(self.table["bytes_moved"].sum())

    @property
    def by_node(self) -> pd.Series:
        """The bytes that each node moves."""
        return self.dispatches.groupby("node", sort=False)["bytes_moved"].sum()

    @property
    def idle(self) -> float:
        """The share of all threads that access nothing."""
        known = self.dispatches.dropna()
        return float((known["idle"] * known["threads"]).sum() / max(known["threads"].sum(), 1))

    @property
    def sampled(self) -> bool:
        """Whether `bytes_moved` is an estimate, from some of the workgroups."""
        return bool(self.dispatches["sampled"].any())

    @property
    def headline(self) -> str:
        how = "At least " if self.notes else "About " * self.sampled
        moved = f"{how}{show_bytes(self.bytes_moved)} moved"
        dispatches = counted(len(self.dispatches), "dispatch")
        return f"{moved} in {dispatches}, and {self.idle:.0%} of the threads do nothing"

    @property
    def detail(self) -> str:
        sampled = " ~ marks an estimate from some of the workgroups." * bool(
            self.table["sampled"].any()
        )
        return f"Requests of {self.lanes} threads, counted with no model of any cache.{sampled}"

    def annotated(self, dispatch: int) -> list[tuple[SourceLine, list[str]]]:
        """Each line of a dispatch's source, with its figures as text."""
        if dispatch not in self.sources:
            raise LabError(f"There is no dispatch {dispatch!r}; see the report's dispatches.")
        figures = defaultdict(list)
        for row in self.table[self.table["dispatch"] == dispatch].itertuples():
            figures[row.file, row.line].append(_figures(row))
        return [(line, figures[line.file, line.number]) for line in self.sources[dispatch]]

    def costliest(self, count: int) -> list[int]:
        """The dispatches that move the most, in the order in which they run."""
        return sorted(
            self.dispatches["bytes_moved"].sort_values(ascending=False, kind="stable").index[:count]
        )

    def __repr__(self) -> str:
        lines = [f"{self.headline}. {self.detail}", *self.notes]
        for dispatch in self.costliest(3):
            lines.append("{node} ({kernel})".format_map(self.dispatches.loc[dispatch]))
            for line, figures in self.annotated(dispatch):
                quoted = [f"  {line}: {line.text.strip()}"] * bool(figures)
                lines += [*quoted, *(f"      {text}" for text in figures)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return display("access_cards").accesses_html(self)

    def plot(self, dispatch: int | None = None) -> Figure:
        """Which threads touch which addresses; by default, in the dispatch that moves the most."""
        return display("access_plot").plot_accesses(self, dispatch)


def _figures(row: Any) -> str:
    about = "~" * row.sampled
    parts = [f"{row.action} {row.tensor}: {about}{counted(row.requests, 'request')}"]
    if pd.notna(row.efficiency):
        parts.append(f"{about}{show_bytes(row.bytes_moved)}, {row.efficiency:.0%} used")
    if pd.notna(row.bank_passes):
        parts.append(f"{row.bank_passes:.3g} bank pass{'es' * (row.bank_passes != 1)} each")
    return ", ".join(parts + [f"{about}{row.outside:,} outside the tensor"] * bool(row.outside))


_Row = tuple[tuple[Any, ...], np.ndarray]
"""The table's figures, and the touches to plot."""


class _Counts(NamedTuple):
    requests: int = 0
    moved: int = 0
    asked: int = 0
    passes: int = 0
    outside: int = 0


def _distinct(request: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair once, in order."""
    keys = np.sort(request << 36 | place, axis=None)
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return keys >> 36, keys & (1 << 36) - 1


def _count(events: Events, threads: int, lanes: int) -> _Counts:
    if events.site.action == "refused" or events.outside.all():
        return _Counts(outside=len(events.thread))
    group, place = np.divmod(events.thread, threads)
    inside, lanes = ~events.outside, min(lanes, threads)
    request, keys = pd.factorize(together(events, group * threads + place // lanes)[inside])
    request, address = _distinct(request, events.address[inside])
    last = address + events.size - 1
    if not events.tensor:
        words = address[:, None] // BANK_BYTES + np.arange(-(-events.size // BANK_BYTES))
        request, words = _distinct(request[:, None], words)
        in_banks = np.bincount(request * BANKS + words % BANKS, minlength=len(keys) * BANKS)
        return _Counts(len(keys), passes=int(in_banks.reshape(-1, BANKS).max(1).sum()))
    form = events.tensor.format
    unit = 4 * form.stored.itemsize if form.is_texture else SECTOR_BYTES
    first, last = address // unit, last // unit
    again = (request[1:] == request[:-1]) & (first[1:] == last[:-1])
    moved = unit * int((last - first + 1).sum() - again.sum())
    return _Counts(len(keys), moved, events.size * len(address), outside=int(events.outside.sum()))


def _touches(group: Sequence[Events], threads: int) -> np.ndarray:
    pairs = np.concatenate(
        [np.c_[e.thread, e.address][~e.outside & e.site.is_access] for e in group]
    )
    pairs = pairs[pairs[:, 0] // threads == pairs[:, 0].min(initial=2**31) // threads] % (
        threads,
        2**62,
    )
    # Each thread's lowest addresses, so that a long loop does not crowd the later threads out.
    table = pd.DataFrame(pairs).drop_duplicates().sort_values([0, 1])
    return table.groupby(0).head(max(_MAX_TOUCHES // threads, 1)).to_numpy()


def _rows(recorder: Recorder, log: Log, lanes: int, renamed: Mapping[str, str]) -> Iterator[_Row]:
    tensors = {each.name: each.tensor for each in recorder.bound.values()}
    groups = defaultdict(list)
    for events in log.events:
        tensor, loads = events.tensor, events.site.action == "load"
        if events.site.action == "refused":  # its name is the accessor's, such as x_load4
            binding, _, accessor = events.name.rpartition("_")
            tensor, loads = tensors[binding], accessor.startswith("load")
        name = tensor.name if tensor else events.name
        for old, new in renamed.items():  # a conversion's name starts with its tensor's
            name = re.sub(rf"^{re.escape(old)}(?![^.])", new, name)
        groups[*events.line[:2], name, "load" if loads else "store"].append(events)
    for key, group in groups.items():
        counts = [_count(events, recorder.threads, lanes) for events in group]
        requests, moved, asked, passes, outside = map(sum, zip(*counts, strict=True))
        shares = asked / moved if moved else np.nan, passes / requests if passes else np.nan
        requests, moved, outside = (round(n * log.weight) for n in (requests, moved, outside))
        row = *key, requests, moved, *shares, outside, log.weight > 1
        yield row, _touches(group, recorder.threads)


def _source(listing: Listing) -> list[SourceLine]:
    """File by file, and each line once, however often a template repeats it."""
    lines = {line[:2]: line for line in reversed(listing.values())}
    files = list(dict.fromkeys(line.file for line in listing.values()))
    return sorted(lines.values(), key=lambda line: (files.index(line.file), line.number))


def _in_tensor(site: Site) -> bool:
    return (site.is_access and not site.is_shared) or site.action == "refused"


def accesses(
    executor: Executor,
    inputs: Sequence[Input],
    lanes: int,
    outputs: Sequence[str] = (),
    step: Callable[[float], None] = lambda done: None,
) -> Accesses:
    """`outputs` replace the names of the graph's. `step` is told the share that is done."""
    if not isinstance(lanes, int) or isinstance(lanes, bool) or lanes < 1:
        raise LabError(f"lanes must be a positive int, such as 32; got {lanes!r}.")
    rows: list[_Row] = []
    dispatches: dict[int, tuple[str, str, int, float, int, bool]] = {}
    sources, notes = {}, list[str]()
    renamed = dict(zip((value.name for value in executor.graph.outputs), outputs, strict=False))

    def visit(recorder: Recorder) -> None:
        step(len(dispatches) / len(recorder.specialization.dispatches))
        dispatch, sites = recorder.dispatch, recorder.shader.sites
        said = [f"some accesses to {name} are not counted." for name in unwatched(recorder)]
        own: list[_Row] = []
        idle, sampled = np.nan, False
        try:
            if dispatch.shader.robust or dispatch.frame.replacements:  # someone's own, and untried
                said += [hazard.message for hazard in rehearsed(recorder)[1]]
            log = recorder.record(_in_tensor, _TENSOR_EVENTS, lanes)
            require_ended(recorder, log)
            own += _rows(recorder, log, lanes, renamed)
            sampled = log.weight > 1
            if not unwatched(recorder):  # or a thread may be busy unseen
                idle = log.idle_threads / (log.groups * recorder.threads)
            if any(site.is_shared for site in sites):
                log = recorder.record(lambda site: site.is_shared, _SHARED_EVENTS, lanes)
                own += _rows(recorder, log, lanes, renamed)
        except Unrecordable as error:
            said.append(f"{'its shared memory is ' if own else ''}not counted, because {error}.")
        index, title = recorder.index, (dispatch.node, dispatch.kernel)
        rows.extend(((index, *title, *row), touches) for row, touches in own)
        moved = sum(row[5] for row, _ in own)
        dispatches[index] = *title, recorder.total * recorder.threads, idle, moved, sampled
        sources[index] = _source(recorder.shader.lines)
        notes.extend(f"{dispatch.node} ({dispatch.kernel}): {text}" for text in said)

    record_call(executor, inputs, visit)
    on_cpu = executor.partition.reasons
    notes += [f"{name} runs on the CPU, and is not counted." for name in on_cpu]
    rows.sort(key=lambda row: row[0][:7])
    return Accesses(
        pd.DataFrame([row for row, _ in rows], columns=list(_COLUMNS)).astype(_COLUMNS),
        pd.DataFrame.from_dict(dispatches, "index", columns=_DISPATCH_COLUMNS).sort_index(),
        lanes,
        tuple(notes),
        sources,
        [touches for _, touches in rows],
    )
