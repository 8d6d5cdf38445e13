"""All that decides a measurement, and how two such setups differ."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ...base.errors import LabError
from ...base.files import user_path
from ...base.options import Options
from ...gpu.device import open_device
from ...graph.graph import Graph
from ...ops.registry import REGISTRY, Op
from ...ops.staged_attention_kernels import DEFAULT_ALIGN

Fingerprint = dict[str, object]
"""For each thing that can change under a graph, by name, a value that changes with it."""


@dataclass(frozen=True, eq=False, repr=False)
class Setup:
    graph: Graph
    """With the options that it is compiled with, as `graph.options`."""
    sizes: dict[str, int]
    source: str = field(kw_only=True)
    """The file or preset that the graph came from."""
    fingerprint: Fingerprint = field(kw_only=True)
    is_native: ClassVar[bool] = False
    """Whether it is for ExecuTorch's runtime."""

    @property
    def has_sizes(self) -> bool:
        """Whether `sizes` are those of the measurement."""
        return True

    def has_program_of(self, other: Setup) -> bool:
        return self.graph is other.graph and self.fingerprint == other.fingerprint

    def is_same(self, other: Setup) -> bool:
        return self.has_program_of(other) and self.sizes == other.sizes


def fingerprint(graph: Graph) -> Fingerprint:
    """A program is out of date once this differs from what it was when it was compiled."""
    named = graph.options.get("fuse")
    rules = named if isinstance(named, frozenset) else ()
    ops = [REGISTRY.get(node.op.name, node.op) for node in graph.nodes]
    ops += [op for op in tuple(REGISTRY.values()) if op.short_name in rules]
    found: Fingerprint = {
        "graph": (*graph.nodes, *graph.values, *graph.outputs, dict(graph.options)),
        "weights": [value.stamp for value in graph.values.values() if value.data is not None],
    }
    for op in dict.fromkeys(ops):
        found[op.name] = (op.lower, _tuned(op, graph), _stamps(op.files))
    if folder := graph.options.get("shaders"):
        found["edited shaders"] = _stamps([user_path(folder)])
    return found


def _tuned(op: Op, graph: Graph) -> object:
    with contextlib.suppress(LabError):  # the run says why there is no device
        return op.tuned and op.tuned(open_device(graph.options.get("device")).adapter.label)
    return None


def _stamps(paths: Iterable[os.PathLike[str]]) -> list[tuple[Path, int, int]]:
    stamps = []
    for path in map(Path, paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            with contextlib.suppress(OSError):
                status = file.stat()
                stamps.append((file, status.st_mtime_ns, status.st_size))
    return stamps


def effective_options(graph: Graph) -> dict[str, Any]:
    """Every option, in one spelling for each meaning."""
    options = Options(**graph.options)
    is_staged = options.attention == "auto" and options.align
    spellings: dict[object, bool] = {frozenset(): False, frozenset({"builtin"}): True}
    return vars(options) | {
        "align": options.align or DEFAULT_ALIGN,
        "attention": "staged" if is_staged else options.attention,
        "pad": {name: multiple for name, multiple in options.pad.items() if multiple != 1},
        "fuse": spellings.get(options.fuse, options.fuse),
    }


def _numbered(items: Sequence[object]) -> list[int]:
    """1 for all that equal the first item, 2 for the next that differ, and so on."""
    firsts = [items.index(item) for item in items]
    return [sorted(set(firsts)).index(first) + 1 for first in firsts]


def _structure(graph: Graph) -> tuple[str, ...]:
    return (*map(repr, graph.values.values()), repr(graph))


def graph_names(setups: Sequence[Setup]) -> list[str]:
    """Each one's source. Those that were edited from one source are numbered."""
    names = {}
    for source in {setup.source for setup in setups}:
        related = [setup for setup in setups if setup.source == source]
        numbers = _numbered([_structure(setup.graph) for setup in related])
        for setup, number in zip(related, numbers, strict=True):
            names[setup] = f"{source}, version {number}" if max(numbers) > 1 else source
    return [names[setup] for setup in setups]


def differing_settings(setups: Sequence[Setup]) -> list[dict[str, Any]]:
    """For each setup, its value of each option and size on which they disagree."""
    graphs = _numbered([_structure(setup.graph) for setup in setups])
    settings = []
    for setup, number in zip(setups, graphs, strict=True):
        options = {"graph": number} | effective_options(setup.graph)
        sizes = {f"size {n}" if n in options else n: size for n, size in setup.sizes.items()}
        settings.append(options | (sizes if setup.has_sizes else dict.fromkeys(sizes, "unknown")))
    if set(graphs) == {1}:  # what lies under one graph may still have changed between its runs
        shared = set.intersection(*(set(setup.fingerprint) for setup in setups)) - {"graph"}
        for name in sorted(shared):
            versions = _numbered([setup.fingerprint[name] for setup in setups])
            label = REGISTRY[name].short_name + " shader" if name in REGISTRY else name
            for each, version in zip(settings, versions, strict=True):
                if max(versions) > 1:
                    each[label] = f"version {version}"
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [n for n in names if any(each.get(n) != settings[0].get(n) for each in settings)]
    return [{name: each.get(name) for name in differing} for each in settings]
