"""Time, memory and traffic against one dim or scalar, for several setups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from ...base.errors import LabError, check_choice
from ...measure.memory import live_bytes
from ...measure.profile import time_on_gpu
from . import traffic
from .ranges import adjustable, size_ranges, unmet_condition
from .runs import Run
from .setups import Setup, with_its_shaders
from .worker import Cancelled, Step, Worker

_MAX_POINTS = 64
_COLUMNS = ["curve", "value", "gpu_ms", "gpu_spread_ms", "activation_bytes", "cpu_nodes", "device"]


@dataclass(frozen=True, eq=False)
class Curves:
    name: str
    """Of the dim or scalar."""
    table: pd.DataFrame
    setups: dict[str, Setup]
    """By the name of their curve."""
    left_out: dict[str, str]
    """Why a curve is missing."""

    def are_of(self, pins: Mapping[str, Run], current: Setup) -> bool:
        wanted = _setups(pins, current, self.name)
        return wanted.keys() == self.setups.keys() and all(
            setup.is_same(self.setups[label]) for label, setup in wanted.items()
        )


def swept_values(setup: Setup, name: str, up_to: int | None) -> list[int]:
    """Every value, if they are few. Otherwise the first ones, where steps show, and some more."""
    ranges = size_ranges(setup.graph, setup.sizes)
    check_choice("dim or scalar", name, ranges)
    values = ranges[name]
    if up_to is not None:
        if type(up_to) is not int or up_to not in values:
            raise LabError(f"{name} goes from {values[0]} to {values[-1]}; got {up_to!r}.")
        values = range(values[0], up_to + 1)
    if len(values) <= _MAX_POINTS:
        return list(values)
    half = _MAX_POINTS // 2
    later = values[half:]
    return [*values[:half], *(later[len(later) * n // half - 1] for n in range(1, half + 1))]


def _setups(pins: Mapping[str, Run], current: Setup, name: str) -> dict[str, Setup]:
    """Without the swept size, and so without those that differ in nothing else."""
    found: dict[str, Setup] = {}
    own = {label: pin.setup for label, pin in pins.items() if pin.runtime == current.runtime}
    for label, setup in (own | {"Now": current}).items():
        bare = replace(setup, sizes={other: n for other, n in setup.sizes.items() if other != name})
        if not any(map(bare.is_same, found.values())):
            found[label] = bare
    return found


def measure_curves(
    worker: Worker,
    pins: Mapping[str, Run],
    current: Setup,
    name: str,
    values: Sequence[int],
    step: Step,
) -> Curves:
    setups, rows, left_out = _setups(pins, current, name), [], {}
    for place, (label, setup) in enumerate(setups.items()):
        try:
            revived = with_its_shaders(setup)
            for done, value in enumerate(_possible(setup, name, values)):
                step("Sweeping", (place + done / len(values)) / len(setups))
                point = replace(revived, sizes=setup.sizes | {name: value})
                rows.append((label, value, *_measure(worker, point)))
        except Cancelled:
            raise
        except LabError as error:
            left_out[label] = str(error)
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return Curves(name, table, setups, left_out)


def counted_curves(worker: Worker, curves: Curves, step: Step) -> Curves:
    """With each point's traffic, which takes far longer than its time."""
    table, setups = curves.table, curves.setups
    rows: list[dict[str, object]] = []

    def counting(done: float) -> None:
        step("Counting traffic", (len(rows) + done) / len(table))

    for label, value in zip(table["curve"], table["value"].tolist(), strict=True):
        point = replace(setups[label], sizes=setups[label].sizes | {curves.name: value})
        rows.append(
            traffic.columns(traffic.count(worker.program, with_its_shaders(point), counting))
        )
    return replace(curves, table=table.join(pd.DataFrame(rows)))


def _possible(setup: Setup, name: str, values: Sequence[int]) -> list[int]:
    if name not in adjustable(setup.graph):
        raise LabError(f"Its graph has no {name}.")
    symbol, unmet = adjustable(setup.graph)[name], unmet_condition(setup.graph)
    within = (value for value in values if symbol.min <= value <= symbol.max)
    return [value for value in within if not unmet(setup.sizes | {name: value})]


def _measure(worker: Worker, point: Setup) -> tuple[float, float, int, int, str]:
    program = worker.program(point)
    executor, inputs = program._executor, program.example_inputs(**point.sizes)
    time, spread = time_on_gpu(executor, inputs)
    size = live_bytes(executor, executor.signature.bind(inputs))
    return time / 1000, spread / 1000, size, len(executor.partition.reasons), program.device
