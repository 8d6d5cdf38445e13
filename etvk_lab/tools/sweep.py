"""Measures a graph at every combination of sizes and options."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import pickle
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import torch

from ..base.errors import LabError, suggest
from ..base.options import OPTION_NAMES, unused_shaders
from ..base.progress import progress_bar
from ..etvk.pte.settings import EXPORT_OPTIONS
from ..etvk.runtime.native import native
from ..etvk.runtime.runners import TIMEOUT, Runner, open_runner
from ..gpu.device import open_device
from ..graph.arguments import Input
from ..graph.graph import Graph
from ..graph.scalars import scalar_inputs
from ..measure.noise import ROUNDS, in_turn, pooled
from ..measure.tables import SWEEP_RESULTS, SWEEP_TIMES
from ..program import Program, Runnable, compile

Point = dict[str, Any]
Row = dict[str, Any]

_TRAFFIC = ("bytes_moved", "sampled")
_NATIVE = ("runner", "adb", "timeout", *EXPORT_OPTIONS)
_KEPT_BYTES = 1 << 30  # of programs that wait for their next turn
_SETTINGS = (*OPTION_NAMES, *_NATIVE)


@dataclass(frozen=True)
class _Job:
    """What all the points of one sweep share."""

    build: Graph | Callable[..., Graph]
    arguments: tuple[str, ...]
    sizes: tuple[str, ...]
    """The axes that are Dims or scalars, and so need no new program."""
    traffic: bool
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def graph(self, point: Point) -> Graph:
        if isinstance(self.build, Graph):
            return self.build
        graph = self.build(**{name: point[name] for name in self.arguments})
        if not isinstance(graph, Graph):
            raise LabError(f"The builder must return a lab.Graph; got {type(graph).__name__}.")
        return graph


class _Parcel:
    """Hands a job to a worker. A notebook's builder cannot be imported, so it goes by value."""

    def __init__(self, job: _Job) -> None:
        self.job = job

    @functools.cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self.job)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (self._pickled,)


@dataclass(repr=False)
class _Pickled:
    """Opens on first use, so that a missing custom op fails a point and not the worker."""

    data: bytes

    @functools.cached_property
    def job(self) -> _Job:
        return pickle.loads(self.data)


class _Bench(threading.local):
    """Keeps a thread's programs for the next round, and for points that differ only in sizes."""

    def __init__(self) -> None:
        self.programs: dict[tuple[str, int], tuple[Runnable, int]] = {}
        """Each with the device memory that it holds here. The last was used last."""
        self.runners: dict[tuple[Any, ...], Runner] | None = None
        """While a sweep runs here, its programs share these, so that a phone gets each once."""

    def clear(self, room: int = -1) -> None:
        """Close the oldest programs, until the others hold at most `room` bytes."""
        while self.programs and sum(size for _, size in self.programs.values()) > room:
            self.programs.pop(next(iter(self.programs)))[0].close()

    def _open(self, job: _Job, point: Point, row: Row) -> Runnable:
        options = {name: value for name, value in point.items() if name in OPTION_NAMES}
        place = {name: point[name] for name in _NATIVE if name in point.keys() - job.arguments}
        runner, adb = place.get("runner"), place.get("adb")
        timeout = place.get("timeout", TIMEOUT)
        if runner is None:
            row["device"] = open_device(options.get("device")).adapter.label
            return compile(job.graph(point), **options)
        if self.runners is not None:
            key = runner, adb, timeout
            if key not in self.runners:
                self.runners[key] = open_runner(*key)
            runner = self.runners[key]
        options |= {name: place[name] for name in EXPORT_OPTIONS if name in place}
        return native(job.graph(point), runner, adb, timeout=timeout, **options)

    def measure(self, job: _Job, group: int, point: Point, row: Row) -> None:
        """Add a round of timing to the row. The first round also checks the point."""
        key = job.token, group
        if key not in self.programs:
            self.clear(_KEPT_BYTES if self.runners is not None else -1)
            program = self._open(job, point, row)
            memory = program.memory
            self.programs[key] = program, 0 if memory.computed else memory.peak_bytes
        program, _ = self.programs[key] = self.programs.pop(key)
        row["device"] = program.device
        row["notices"] = [] if "shaders" in point else unused_shaders(program.graph.options)
        _check_sizes(job.sizes, program.graph)
        largest = {name: dim.max for name, dim in program.graph.dims.items()}
        inputs = program.example_inputs(**(largest | {name: point[name] for name in job.sizes}))
        if "rounds" not in row:
            self._describe(job, program, inputs, row)
        row.setdefault("rounds", []).append(program.samples(*inputs))
        row |= pooled(row["rounds"]) | {"dispatches": row["rounds"][0].dispatches}

    @staticmethod
    def _describe(job: _Job, program: Runnable, inputs: list[Input], row: Row) -> None:
        check = program.check(*inputs)
        row["relative_error"] = check.table["own_error"].max()
        if not check.ok:
            raise LabError(repr(check))
        row["peak_bytes"] = program.memory.peak_bytes
        row["cpu_nodes"] = int((program.support["runs_on"] == "cpu").sum())
        if job.traffic and isinstance(program, Program):
            counts = program.accesses(*inputs)
            if not counts.notes:  # a part of the traffic would pass for the whole
                row |= {name: getattr(counts, name) for name in _TRAFFIC}


_bench = _Bench()


def _measure(parcel: _Parcel | _Pickled, group: int, point: Point, row: Row) -> Row:
    """The row after one more round. A point that fails keeps no times."""
    row = dict(row)
    try:
        if "error" not in row:
            _bench.measure(parcel.job, group, point, row)
    except Exception as error:  # a builder may raise anything
        row = {name: row[name] for name in row if name not in SWEEP_TIMES}
        row["error"] = _reason(error)
        _bench.clear()  # the failure may have been for want of memory, or have lost the device
    return row


def _measure_alone(parcel: _Parcel | _Pickled, group: int, point: Point, keep: bool) -> Row:
    """A worker's task: all the rounds of one point."""
    row: Row = {}
    for _ in range(ROUNDS):
        row = _measure(parcel, group, point, row)
    if not keep:
        _bench.clear()
    return row


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"


def _check_sizes(names: Iterable[str], graph: Graph, others: Iterable[str] = ()) -> None:
    known = [*graph.dims, *scalar_inputs(graph)]
    for name in names:
        if name not in known:
            raise LabError(
                f"The axis {name!r} is not an argument of the builder, a compile option, or a Dim "
                f"or scalar of the graph.{suggest(name, [*others, *known, *_SETTINGS])}"
            )


def _values(name: str, given: object) -> list[Any]:
    if name in (*SWEEP_RESULTS, *_TRAFFIC) and name != "device":
        raise LabError(f"{name!r} is a column of the result, so an axis needs another name.")
    one = (str, bytes, Mapping, torch.Tensor, *((set, frozenset) if name == "fuse" else ()))
    is_names = (
        name in EXPORT_OPTIONS and np.iterable(given) and all(isinstance(n, str) for n in given)
    )
    if isinstance(given, one) or is_names or not np.iterable(given):
        given = [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in given]
    if not values:
        raise LabError(f"The axis {name!r} has no values.")
    return values


def _plan(build: Any, axes: dict[str, list[Any]], traffic: bool) -> _Job:
    """Decide what each axis sets, and refuse a misspelt one before anything is measured."""
    if isinstance(build, torch.nn.Module) or not (isinstance(build, Graph) or callable(build)):
        raise LabError(
            f"sweep takes a lab.Graph, or a function that returns one; got {type(build).__name__}. "
            "lab.trace makes a graph from a module."
        )
    signature = inspect.Signature() if isinstance(build, Graph) else inspect.signature(build)
    parameters = signature.parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name, parameter in named.items():
        if name not in axes and parameter.default is parameter.empty:
            given = ", ".join(axes) or "none"
            raise LabError(f"The builder needs {name!r}; give it as an axis. The axes are {given}.")
    arguments = tuple(n for n in axes if n in named or (takes_any and n not in _SETTINGS))
    if "runner" not in axes and (idle := [n for n in _NATIVE if n in axes and n not in arguments]):
        raise LabError(f"{idle[0]}= needs runner=: your executor_runner, as for lab.native.")
    job = _Job(
        build, arguments, tuple(n for n in axes if n not in (*arguments, *_SETTINGS)), traffic
    )
    if job.sizes:
        try:
            first = job.graph({name: values[0] for name, values in axes.items()})
        except Exception:  # it will be that point's reason
            return job
        _check_sizes(job.sizes, first, named)
    return job


def _outcome(future: Future[Row]) -> Row:
    error = future.exception()
    return {"error": f"The worker failed. {_reason(error)}"} if error else future.result()


def _run_here(tasks: dict[int, tuple[Any, ...]], rows: dict[int, Row]) -> Generator[None]:
    runners = _bench.runners = {}
    try:
        for index in in_turn(list(tasks)):
            parcel, group, point, _ = tasks[index]
            rows[index] = _measure(parcel, group, point, rows.get(index, {}))
            yield
    finally:
        _bench.clear()
        _bench.runners = None
        for runner in runners.values():
            runner.close()


def _run_on(
    executor: Executor, tasks: dict[int, tuple[Any, ...]], rows: dict[int, Row]
) -> Generator[None]:
    """A task is one point, so a worker that dies takes no finished row with it."""
    futures: dict[Future[Row], int] = {}
    try:
        for index, task in tasks.items():
            try:
                futures[executor.submit(_measure_alone, *task)] = index
            except Exception as error:  # the pool is broken or shut down
                rows[index] = {"error": f"The executor refused the point. {_reason(error)}"}
        yield from (None for _ in as_completed(futures))
    finally:
        for future, index in futures.items():
            if not future.cancel() and future.done():
                rows[index] = _outcome(future)


def sweep(
    build: Graph | Callable[..., Graph],
    /,
    *,
    executor: Executor | None = None,
    progress: bool = True,
    traffic: bool = False,
    **axes: Any,
) -> pd.DataFrame:
    """Check and time a graph at every combination of the axes, and give a row for each.

    An axis is an argument of `build`, an option of `compile`, or a Dim or scalar of the graph. The
    last kind is the quickest, since its points share a program. A point that fails has its reason
    in `error`, and no times. An interrupt ends the sweep, and returns the rows so far.

    `runner`, `adb`, `timeout`, `partitioner` and `on_cpu` are axes too, as for `native`. A list of
    names is one value of `on_cpu`. A `runner` of None is the lab's.
    `traffic` adds the columns `bytes_moved` and `sampled`, from `program.accesses`.
    """
    if not isinstance(executor, Executor | None):
        raise LabError(
            f"executor must be a concurrent.futures.Executor; got {type(executor).__name__}. "
            "A Dask client gives one with client.get_executor()."
        )
    values = {name: _values(name, given) for name, given in axes.items()}
    job = _plan(build, values, traffic)
    points = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, point in enumerate(points):
        key = tuple(id(value) for name, value in point.items() if name not in job.sizes)
        groups.setdefault(key, []).append(index)
    parcel = _Parcel(job)
    tasks = {
        index: (parcel, group, points[index], index != members[-1])
        for group, members in enumerate(groups.values())
        for index in members
    }
    rows: dict[int, Row] = {}
    steps = _run_on(executor, tasks, rows) if executor else _run_here(tasks, rows)
    turns = len(points) * (1 if executor else ROUNDS)
    bar = progress_bar(total=turns, unit="turn", delay=1, disable=not progress)
    try:
        with bar, contextlib.closing(steps):
            for _ in steps:
                bar.update()
    except KeyboardInterrupt:
        message = f"The sweep was interrupted after {len(rows)} of {len(points)} points."
        warnings.warn(message, stacklevel=2)
    for notice in {each for row in rows.values() if executor for each in row.get("notices", ())}:
        warnings.warn(notice, stacklevel=2)  # a worker's own warning may reach nobody
    unfinished = {"error": "The sweep was interrupted before this point."}
    return _table(points, [rows.get(index, unfinished) for index in range(len(points))], traffic)


def _table(points: list[Point], rows: list[Row], traffic: bool) -> pd.DataFrame:
    columns = {}
    for name in (name for name in points[0] if name != "device"):
        values = [point[name] for point in points]
        plain = len({*map(type, values)}) == 1 and isinstance(values[0], int | float | str)
        columns[name] = pd.Series(values, dtype=None if plain else object)  # None stays None
    for name in SWEEP_RESULTS + _TRAFFIC * traffic:
        kind = object if name in ("error", "device") else None
        missing = None if kind else np.nan
        columns[name] = pd.Series([row.get(name, missing) for row in rows], dtype=kind)
    return pd.DataFrame(columns)
