"""`compile`, and the program that it returns."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from .compiler.partition import Partition, partition
from .compiler.rewriter import RULES
from .errors import FallbackWarning, LabError
from .gpu.adapter import adapters
from .gpu.device import open_device
from .graph.graph import Graph
from .measure import tables
from .measure.check import Check, check
from .measure.inputs import seeded_inputs
from .measure.memory import MemoryReport, memory_report
from .measure.profile import Profile, profile
from .measure.read import read
from .options import Options
from .runtime.executor import Executor

_REASONS_SHOWN = 5


class Program:
    """A graph that is ready to run on one device. Call it with the graph's inputs, in order."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def __call__(self, *inputs: Any) -> Any:
        outputs = self._executor(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        on_cpu = len(self._executor.partition.reasons)
        return f"<Program: {len(self.graph.nodes) - on_cpu} nodes on {self.device}, {on_cpu} in PyTorch>"

    @property
    def graph(self) -> Graph:
        return self._executor.partition.original

    @property
    def options(self) -> Options:
        return self._executor.partition.options

    @property
    def device(self) -> str:
        return self._executor.device.adapter.label

    @property
    def support(self) -> pd.DataFrame:
        """Where each node runs, and why if that is the CPU."""
        return tables.support_table(self._executor.partition)

    @property
    def tensors(self) -> pd.DataFrame:
        """Every buffer and image, scratch included. A view that costs no dispatch has no row."""
        executor = self._executor
        return tables.tensor_table(executor.tier(executor.dims), executor.partition)

    @property
    def dispatches(self) -> tables.DispatchTable:
        """The dispatches at the last call's sizes; before any call, at the largest."""
        executor = self._executor
        return tables.dispatch_table(executor.tier(executor.dims), executor.dims)

    @property
    def memory(self) -> MemoryReport:
        return memory_report(self._executor)

    def example_inputs(self, /, **sizes: int) -> list[Any]:
        """Seeded inputs, at the dims and scalars that are named."""
        return seeded_inputs(self._executor, sizes)

    def profile(self, *inputs: Any) -> Profile:
        return profile(self._executor, inputs or self.example_inputs())

    def check(self, *inputs: Any) -> Check:
        return check(self._executor, inputs or self.example_inputs())

    def read(self, name: str, *inputs: Any, padded: bool = False) -> Any:
        """A value of the graph, or a row of `tensors`, after a call. `padded` includes its padding."""
        return read(self._executor, name, inputs or self.example_inputs(), padded)

    def reset(self) -> None:
        """Give every state its first value again."""
        self._executor.reset()

    def close(self) -> None:
        """Free the device memory now."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _report_fallback(split: Partition) -> None:
    lines = [f"  {name}: {reason}" for name, reason in split.reasons.items()]
    if not lines:
        return
    listing = "\n".join(lines[:_REASONS_SHOWN] + ["  ..."] * (len(lines) > _REASONS_SHOWN))
    count = f"{len(lines)} node{'s' * (len(lines) > 1)}"
    if split.options.fallback == "error":
        raise LabError(
            f'{count} cannot run on Vulkan (fallback="cpu" runs such nodes in PyTorch):\n{listing}'
        )
    warnings.warn(
        f"{count} will run on the CPU; see program.support:\n{listing}",
        FallbackWarning,
        stacklevel=3,
    )


def compile(graph: Graph, **options: Any) -> Program:
    """Plan a graph for a device, and upload its weights. `Options` lists the keywords."""
    chosen = Options.from_keywords(options)
    device = open_device(chosen.device)
    split = partition(graph, chosen, device.adapter.capabilities)
    _report_fallback(split)
    return Program(Executor(device, split))


@dataclass(frozen=True, repr=False)
class Rewrite:
    """A graph before and after the rewrite rules, and how often each rule applied."""

    before: Graph
    after: Graph
    applied: dict[str, int]

    def __repr__(self) -> str:
        return f"Before: {self.before!r}\n\nAfter {self.applied}: {self.after!r}"


def rewrite(graph: Graph, fuse: Any = True, **options: Any) -> Rewrite:
    """What `compile` would make of the graph with these rules."""
    chosen = Options.from_keywords({"fuse": fuse, **options})
    split = partition(graph, chosen, open_device(chosen.device).adapter.capabilities)
    return Rewrite(split.original, split.graph, split.applied)


def rules() -> pd.DataFrame:
    """The rewrite rules that `fuse=` can name, in the order in which they run."""
    ordered = sorted(RULES.values(), key=lambda rule: (rule.stage, rule.builtin))
    rows = [(rule.name, rule.builtin, rule.description) for rule in ordered]
    return pd.DataFrame(rows, columns=["name", "builtin", "description"])


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    kind: str
    driver: str


def devices() -> list[DeviceInfo]:
    """The Vulkan devices. `device=` takes an index, or part of a name."""
    return [DeviceInfo(a.index, a.label, a.kind, a.driver) for a in adapters()]
