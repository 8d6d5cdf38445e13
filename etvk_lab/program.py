"""`compile`, and the program that it returns."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import pandas as pd

from .base.errors import FallbackWarning
from .base.options import Options, over_saved
from .base.text import counted
from .compiler.passes import all_rules
from .display import cards
from .display.drawing import draw
from .display.style import BLUE, ORANGE
from .gpu.adapter import DeviceKind, adapters
from .graph.arguments import Input
from .graph.graph import Graph
from .measure import tables
from .measure.accesses import Accesses, accesses
from .measure.check import Check, check
from .measure.inputs import seeded_inputs
from .measure.memory import MemoryReport, memory_report
from .measure.noise import Samples
from .measure.profile import Profile, profile, samples
from .measure.read import read
from .runtime.executor import Executor
from .runtime.planning import list_cpu_nodes, partition_for_device


class Runnable(Protocol):
    """What sweeps and the Workbench need of a program, on the lab's runtime or on ExecuTorch's."""

    @property
    def graph(self) -> Graph: ...
    @property
    def device(self) -> str: ...
    @property
    def support(self) -> pd.DataFrame: ...
    @property
    def memory(self) -> MemoryReport: ...
    def example_inputs(self, /, **sizes: int) -> list[Input]: ...
    def profile(self, *inputs: Input) -> Profile: ...
    def samples(self, *inputs: Input) -> Samples: ...
    def check(self, *inputs: Input) -> Check: ...
    def close(self) -> None: ...


class Program:
    """A graph that is ready to run on one device. Call it with the graph's inputs, in order."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.state_version = 0
        """It grows with each call and each reset: whenever the state may have changed."""

    def __call__(self, *inputs: Input) -> Any:
        self.state_version += 1
        outputs = self._executor(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        return f"<Program: {self._summary()}>"

    def _summary(self) -> str:
        on_cpu = len(self._executor.partition.reasons)
        on_device = counted(len(self.graph.nodes) - on_cpu, "node")
        return f"{on_device} on {self.device}, {on_cpu or 'none'} in PyTorch"

    def _repr_html_(self) -> str:
        if self._executor.closed:
            return cards.card_html("Program, closed", self._summary())
        split, defaults = self._executor.partition, vars(Options())
        chosen = (f"{k}={v!r}" for k, v in vars(self.options).items() if v != defaults[k])
        facts = {
            "inputs": ", ".join(f"{value.name}: {value.type}" for value in self.graph.inputs),
            "outputs": ", ".join(f"{value.name}: {value.type}" for value in self.graph.outputs),
            "options": ", ".join(chosen),
            "rewrites": _show_rules(split.applied),
            "memory": cards.memory_summary(self.memory),
        }
        body = cards.table_html((), (fact for fact in facts.items() if fact[1]))
        if split.reasons:
            body += cards.table_html(("runs on the CPU", "because"), split.reasons.items())
        title = f"Program of {counted(len(self.dispatches), 'dispatch')}"
        return cards.card_html(title, self._summary(), body, ORANGE if split.reasons else BLUE)

    @property
    def graph(self) -> Graph:
        """The graph as it was when it was compiled."""
        return self._executor.partition.original

    @property
    def options(self) -> Options:
        """The options that it was compiled with, defaults included."""
        return self._executor.partition.options

    @property
    def device(self) -> str:
        """The name of the device that it runs on."""
        return self._executor.device.adapter.label

    @property
    def support(self) -> pd.DataFrame:
        """Where each node runs, and why if that is the CPU."""
        return tables.support_table(self.graph, self._executor.partition.reasons)

    @property
    def tensors(self) -> pd.DataFrame:
        """Every buffer and image, scratch included. A view that costs no dispatch has no row."""
        executor = self._executor
        return tables.tensor_table(executor.specialization(executor.dims), executor.partition)

    @property
    def dispatches(self) -> tables.DispatchTable:
        """The dispatches at the last call's sizes; before any call, at the largest."""
        executor = self._executor
        return tables.dispatch_table(executor.specialization(executor.dims), executor.dims)

    @property
    def memory(self) -> MemoryReport:
        """Where its device memory goes."""
        return memory_report(self._executor)

    def example_inputs(self, /, **sizes: int) -> list[Input]:
        """Seeded inputs, at the dims and scalars that are named."""
        return seeded_inputs(self._executor, sizes)

    def profile(self, *inputs: Input) -> Profile:
        """Time a call, as a whole and dispatch by dispatch. State is left as it was."""
        return profile(self._executor, inputs or self.example_inputs())

    def samples(self, *inputs: Input) -> Samples:
        """A short turn of timing, as one of several rounds."""
        return samples(self._executor, inputs or self.example_inputs())

    def accesses(self, *inputs: Input, lanes: int = 32) -> Accesses:
        """Count a call's memory requests, line by line. State is left as it was.

        A request is one load or store, by `lanes` consecutive threads of a workgroup.
        """
        return accesses(self._executor, inputs or self.example_inputs(), lanes)

    def check(self, *inputs: Input, expected: Any = None) -> Check:
        """Compare a call with PyTorch node by node, and its outputs with the graph's origin.

        That is the traced module, or the `.npz` beside the file. `expected` takes their place.
        """
        return check(self._executor, inputs or self.example_inputs(), expected)

    def read(self, name: str, *inputs: Input, padded: bool = False) -> Any:
        """A value of the graph or a row of `tensors`, after a call. `padded` includes padding."""
        return read(self._executor, name, inputs or self.example_inputs(), padded)

    def reset(self) -> None:
        """Give every state its first value again."""
        self.state_version += 1
        self._executor.reset()

    def close(self) -> None:
        """Free the device memory now."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _show_rules(applied: dict[str, int]) -> str:
    return ", ".join(f"{rule} ×{count}" for rule, count in applied.items())


def graph_options(graph: Graph, given: dict[str, Any]) -> Options:
    """The options that were given, over those that were saved with the graph."""
    saved = getattr(graph, "options", {})  # `partition` refuses what is not a graph
    return Options.from_keywords(over_saved(saved, given))


def compile(graph: Graph, **options: Any) -> Program:
    """Plan a graph for a device, and upload its weights. `Options` lists the keywords.

    Those that were saved with the graph, `graph.options`, are the defaults.
    """
    advice = ' (fallback="cpu" runs such nodes in PyTorch)'
    executor = Executor(graph, graph_options(graph, options), advice)
    if reasons := executor.partition.reasons:
        warnings.warn(
            f"{counted(len(reasons), 'node')} will run on the CPU; see program.support:\n"
            + list_cpu_nodes(executor.partition),
            FallbackWarning,
            stacklevel=2,
        )
    for notice in executor.partition.unmatched:
        warnings.warn(notice, stacklevel=2)
    return Program(executor)


@dataclass(frozen=True, repr=False)
class Rewrite:
    """A graph before and after the rewrite rules, and how often each rule applied."""

    before: Graph
    after: Graph
    applied: dict[str, int]
    unmatched: Sequence[str] = ()
    """For each custom op in `fuse=` that matched nowhere, where its nearest match failed."""

    def __repr__(self) -> str:
        graphs = [f"Before: {self.before!r}", f"After {self.applied}: {self.after!r}"]
        return "\n\n".join([*graphs, *self.unmatched])

    def _repr_html_(self) -> str:
        graphs = {"Before": self.before, "After": self.after}
        return cards.card_html(
            f"{counted(len(self.before.nodes), 'node')} became {len(self.after.nodes):,}",
            ". ".join([_show_rules(self.applied) or "No rule applied", *self.unmatched]),
            cards.pictures_html({caption: draw(graph) for caption, graph in graphs.items()}),
        )


def rewrite(graph: Graph, fuse: bool | Collection[str] | None = None, **options: Any) -> Rewrite:
    """Show what the rewrite rules do to a graph. By default they are those of `compile`."""
    chosen = graph_options(graph, options if fuse is None else {"fuse": fuse, **options})
    split = partition_for_device(graph, chosen)
    return Rewrite(split.original, split.graph, split.applied, split.unmatched)


def rules() -> pd.DataFrame:
    """The rewrite rules that `fuse=` can name, in the order in which they run."""
    rows = [(rule.name, rule.builtin, rule.description) for rule in all_rules()]
    return pd.DataFrame(rows, columns=["name", "builtin", "description"])


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    kind: DeviceKind
    driver: str


def devices() -> list[DeviceInfo]:
    """The Vulkan devices. `device=` takes an index, or part of a name."""
    return [DeviceInfo(a.index, a.label, a.kind, a.driver) for a in adapters()]
