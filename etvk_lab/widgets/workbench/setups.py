"""All that decides a measurement, and how two such setups differ."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from ...base.errors import LabError
from ...base.files import user_path, writing
from ...base.options import OPTION_NAMES, Options, SavedFolder
from ...gpu.device import open_device
from ...graph.graph import Graph
from ...ops.registry import REGISTRY, Op
from ...ops.staged_attention_kernels import DEFAULT_ALIGN
from . import edits
from .ranges import settled_sizes

Fingerprint = dict[str, Any]
"""For each thing that a program is made from, by name, a value that changes with it."""


@dataclass(frozen=True, eq=False, repr=False)
class Setup:
    graph: Graph
    """With the options that it is compiled with, as `graph.options`."""
    sizes: dict[str, int]
    source: str
    """The file or preset that the graph came from."""
    fingerprint: Fingerprint
    asked: dict[str, int]
    """The sizes that the user chose. One that had to give way returns when it can."""
    runtime: ClassVar[str] = "the lab"
    no_traffic: ClassVar[str] = ""
    """Why its traffic cannot be counted."""

    @staticmethod
    def now(graph: Graph, sizes: Mapping[str, int], source: str) -> Setup:
        """With the nearest sizes that run, and the ops, files and weights as they are now."""
        with contextlib.suppress(LabError):  # the run then fails with the reason
            graph = edits.with_current_ops(graph)
        return Setup(graph, settled_sizes(graph, sizes, {}), source, fingerprint(graph), {})

    def changed(self, graph: Graph | None = None, sizes: Mapping[str, int] | None = None) -> Setup:
        setup = Setup.now(graph or self.graph, sizes or self.sizes, self.source)
        return replace(setup, asked={n: self.asked[n] for n in setup.sizes if n in self.asked})

    @property
    def options(self) -> dict[str, Any]:
        """The options that take effect."""
        return effective_options(self.graph)

    @property
    def has_sizes(self) -> bool:
        """Whether `sizes` are those of the measurement."""
        return True

    def has_program_of(self, other: Setup) -> bool:
        return self.fingerprint == other.fingerprint

    def is_same(self, other: Setup) -> bool:
        return self.has_program_of(other) and self.sizes == other.sizes


def fingerprint(graph: Graph) -> Fingerprint:
    """A program is out of date once this differs from what it was when it was compiled."""
    options = effective_options(graph)
    rules = options["fuse"] if isinstance(options["fuse"], frozenset) else ()
    ops = [REGISTRY.get(node.op.name, node.op) for node in graph.nodes]
    ops += [op for op in tuple(REGISTRY.values()) if op.short_name in rules]
    return {
        "shaders": _shader_files(options.pop("shaders")),
        "graph": (*graph.nodes, *graph.values.values(), *graph.outputs, options),
        "weights": [value.stamp for value in graph.values.values() if value.data is not None],
        **{op.name: (op.lower, _tuned(op, graph), _stamps(op.files)) for op in dict.fromkeys(ops)},
    }


def _shader_files(folder: str | Path | None) -> dict[Path, bytes] | None:
    """The text of each edited shader. None if it cannot be read, for which the run says why."""
    if folder is None:
        return {}
    with contextlib.suppress(OSError):
        root = user_path(folder)
        files = (*root.iterdir(), *root.glob("include/*"))
        return {f.relative_to(root): f.read_bytes() for f in files if f.match("[!.]*.glsl")}
    return None


def with_its_shaders(setup: Setup) -> Setup:
    """If its shaders have been edited since, their old text gets a folder beside the new."""
    folder, texts = setup.options["shaders"], setup.fingerprint["shaders"]
    if _shader_files(folder) == texts:
        return setup
    places = (Path(folder, f"earlier-{number}") for number in itertools.count(1))
    place = next(p for p in places if not p.exists() or _shader_files(p) == texts)
    with contextlib.suppress(OSError):  # writing a file then says what is wrong
        (place / "include").mkdir(parents=True)
    for name, text in texts.items():
        with writing(place / name, ".glsl") as file:
            file.write_bytes(text)
    options = setup.graph.options | {"shaders": place}
    return replace(setup, graph=edits.with_options(setup.graph, options))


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
        "shaders": None if isinstance(options.shaders, SavedFolder) else options.shaders,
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


def differing_settings(setups: Sequence[Setup]) -> list[dict[str, object]]:
    """For each setup, its value of each option and size on which they disagree.

    An option that does not exist on some of their runtimes is compared among the others.
    """
    graphs = _numbered([_structure(setup.graph) for setup in setups])
    texts = _numbered([{}, *(setup.fingerprint["shaders"] for setup in setups)])[1:]
    settings = []
    for setup, graph, text in zip(setups, graphs, texts, strict=True):
        options = {"graph": graph} | setup.options
        if "shaders" in options:
            options["shaders"] = f"edit {text - 1}" if text > 1 else None
        sizes = {f"size {n}" if n in OPTION_NAMES else n: size for n, size in setup.sizes.items()}
        settings.append(options | (sizes if setup.has_sizes else dict.fromkeys(sizes, "unknown")))
    if set(graphs) == {1}:  # what lies under one graph may still have changed between its runs
        shared = set.intersection(*(set(setup.fingerprint) for setup in setups))
        for name in sorted(shared - {"graph", "shaders"}):
            versions = _numbered([setup.fingerprint[name] for setup in setups])
            for each, version in zip(settings, versions, strict=True):
                each[ingredient(name)] = f"version {version}"

    def differs(name: str) -> bool:
        values = [each.get(name) for each in settings if name in each or name not in OPTION_NAMES]
        return any(value != values[0] for value in values)

    names = [*filter(differs, dict.fromkeys(name for each in settings for name in each))]
    return [{name: each.get(name, "–") for name in names} for each in settings]


def ingredient(key: str) -> str:
    """A fingerprint's key, in words."""
    return f"{REGISTRY[key].short_name} shader" if key in REGISTRY else key
