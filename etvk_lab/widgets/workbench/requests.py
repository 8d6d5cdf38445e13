"""What the page may ask for. Each request is a public method; a `LabError` is its refusal."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...base.errors import LabError, check_choice
from ...base.files import user_path
from ...base.options import Layout
from ...base.text import shortened
from ...graph.graph import Graph
from ...graph.serialize.description import find_op
from ...importers.load import load
from ...models.presets import PRESETS
from ...runtime.replacements import editable_copy
from . import edits, palette
from .draft import Arguments, Declaration
from .experiment import Experiment
from .inspector import preview, selection
from .marks import COLOURINGS
from .native_runs import save_pte
from .ranges import adjustable
from .runs import Run
from .worker import Step

_MODEL_SUFFIXES = (".etvk", ".pte", ".pt2", ".ptd", ".etdp", ".etdump")
_MAX_LISTED = 200
SHADER_FOLDER = "edited_shaders"
_EXPERIMENT_METHODS = ("start", "cancel", "release", "undo", "redo", "to_python")
"""Requests that the experiment answers by itself."""


def _arguments(given: dict[str, Any]) -> Arguments:
    return {name: Declaration(**a) if isinstance(a, dict) else a for name, a in given.items()}


@dataclass
class ViewState:
    """How the page shows the graph. None of it changes what is measured."""

    selected: str | None = None
    opened: set[str] = field(default_factory=set)
    """Nodes whose layers are drawn in full, though the others are collapsed."""
    collapsed: bool = True
    colouring: str = COLOURINGS[0]


class Requests:
    def __init__(self, bench: Experiment, view: ViewState) -> None:
        self._bench, self._view = bench, view

    def _handler(self, name: str) -> Callable[..., Any]:
        if name in _EXPERIMENT_METHODS:
            return getattr(self._bench, name)
        if name.startswith("_") or not hasattr(Requests, name):
            raise LabError(f"The Workbench has no request {name!r}.")
        return getattr(self, name)

    @property
    def _graph(self) -> Graph:
        return self._bench.graph

    @property
    def _run(self) -> Run:
        if self._bench._run is None or not self._bench._is_current:
            raise LabError("The graph has changed since it was measured. Run it first.")
        return self._bench._run

    # Options and runs

    def option(self, name: str, value: object) -> None:
        self._bench._set({name: value}, {})

    def resize(self, name: str, value: int) -> None:
        check_choice("dim or scalar", name, adjustable(self._graph))
        self._bench._set({}, {name: value})

    def refresh(self) -> None:
        """Every request first looks for what has changed, and this one does no more."""

    def sweep(self, name: str, up_to: int | None) -> Future[None]:
        return self._bench._start_sweep(name, up_to)

    def pad(self, dim: str, multiple: int) -> None:
        pad = {**self._graph.options.get("pad", {}), dim: multiple}
        self.option("pad", {name: each for name, each in pad.items() if each != 1})

    def layout(self, name: str, pad: list[int] | None = None, **changes: str) -> None:
        layouts = dict(self._graph.options.get("layouts", {}))
        layout = layouts.pop(self._graph[name].name, Layout())
        axes = layout.pad if pad is None else {n: each for n, each in enumerate(pad) if each != 1}
        layout = replace(layout, pad=axes, **changes)
        self.option("layouts", layouts if layout == Layout() else layouts | {name: layout})

    def automatic(self, on: bool) -> None:
        self._bench.automatic = bool(on)
        if on and self._bench._is_runnable and not self._bench._is_current:
            self._bench.start()

    def pin(self) -> None:
        if self._run not in self._bench.pins:
            self._bench.pins.append(self._run)

    def run_native(self, runner: str | None, adb: bool | str) -> Future[None]:
        return self._bench._start_native(runner, adb)

    def unpin(self, index: int) -> None:
        del self._bench.pins[index]

    def restore(self, index: int) -> None:
        self._bench._commit(self._bench.pins[index])

    # Edits

    def _edit(self, graph: Graph, selected: str | None) -> None:
        self._view.selected = selected
        self._bench._edit(graph)

    def declare(self, **declaration: str) -> None:
        graph = edits.declare(self._graph, Declaration(**declaration))
        self._edit(graph, (graph.values.keys() - self._graph.values.keys()).pop())

    def redeclare(self, **declaration: str) -> str:
        """Says which other declared tensors changed with it."""
        name, before = declaration["name"], self._graph
        self._edit(edits.redeclare(before, Declaration(**declaration)), name)
        declared = (v for v in before.values.values() if v.kind != "node" and v.name != name)
        changed = [v.name for v in declared if v.type != self._graph[v.name].type]
        if not changed:
            return ""
        listed = shortened(", ".join(changed), 300)
        return f"Changed to match: {listed}. A constant of a new shape has new elements."

    def draft(self, op: str, chosen: dict[str, Any]) -> list[dict[str, Any]]:
        """A new node reads what is selected, or else the graph's last output."""
        node, value = selection(self._graph, self._view.selected)
        sources = node.outputs if node else [value] if value else self._graph.outputs[-1:]
        tensors = [source for source in sources if source.is_tensor and not chosen]
        return palette.draft_fields(self._graph, find_op(op), tensors, _arguments(chosen))

    def add_node(self, op: str, name: str, arguments: dict[str, Any]) -> None:
        graph = edits.add_node(self._graph, op, _arguments(arguments), name)
        self._edit(graph, graph.nodes[-1].name)

    def set_arguments(self, node: str, arguments: dict[str, Any]) -> None:
        self._edit(edits.set_arguments(self._graph, node, _arguments(arguments)), node)

    def sockets(self, node: str, value: str) -> list[dict[str, str]]:
        return palette.sockets(edits.node_named(self._graph, node), self._graph[value])

    def disconnect(self, node: str, value: str) -> None:
        self._edit(edits.disconnect(self._graph, node, value), node)

    def rename(self, old: str, new: str) -> None:
        self._edit(edits.rename(self._graph, old, new), new)

    def delete(self, name: str) -> None:
        self._edit(edits.delete(self._graph, name), None)

    def output(self, name: str, on: bool) -> None:
        self._edit(edits.set_output(self._graph, name, bool(on)), name)

    # Looking

    def select(self, name: str | None) -> None:
        self._view.selected = name
        if node := selection(self._graph, name)[0]:
            self.expand(node.name)

    def expand(self, name: str) -> None:
        self._view.opened.add(name)

    def collapse(self, on: bool) -> None:
        self._view.collapsed = bool(on)
        self._view.opened.clear()

    def colour(self, colouring: str) -> None:
        check_choice("colouring", colouring, COLOURINGS)
        self._view.colouring = colouring

    def search(self, text: str) -> list[dict[str, str]]:
        named = {value.name: value.type for value in self._graph.values.values()}
        named |= {node.name: node.label for node in self._graph.nodes}
        words = text.lower().split()
        found = [name for name in named if all(w in f"{name} {named[name]}".lower() for w in words)]
        found.sort(key=lambda name: (name != text, self._is_constant(name)))
        return [{"name": name, "detail": named[name]} for name in found[:_MAX_LISTED]]

    def _is_constant(self, name: str) -> bool:
        return name in self._graph.values and self._graph[name].kind == "constant"

    def shader(self, index: int) -> str:
        return self._run.dispatches.source(index)

    def statistics(self, index: int) -> dict[str, float]:
        return self._run.dispatches._statistics(index)

    def assembly(self, index: int) -> str:
        return self._run.dispatches.assembly(index)

    def edit_shader(self, index: int) -> str:
        """Gives the path of the copy that is compiled from now on."""
        folder = self._graph.options.get("shaders") or SHADER_FOLDER
        file = editable_copy(self.shader(index), folder)
        self.option("shaders", folder)
        return str(file)

    def values(self, name: str) -> Future[dict[str, Any]]:
        bench, setup = self._bench, self._bench._setup
        return bench._submit("Reading values", lambda _: preview(*bench._read(setup, name)))

    # Files

    def _replace(self, label: str, source: str, make: Callable[[], Graph]) -> Future[None]:
        bench = self._bench

        def work(step: Step) -> None:
            graph = make()
            with bench._lock:
                step(label, 1)
                bench._adopt(graph, source)

        bench.cancel()
        return bench._submit(label, work)

    def preset(self, name: str) -> Future[None]:
        check_choice("preset", name, PRESETS)
        return self._replace("Building the preset", name, PRESETS[name])

    def open(self, path: str, data: str = "") -> Future[None]:
        """As Save adds a suffix, so this may leave it out."""
        files = (user_path(path + suffix) for suffix in ("", *_MODEL_SUFFIXES))
        file = next(filter(os.path.isfile, files), user_path(path))
        if file.suffix in (".etdp", ".etdump"):
            return self._bench._start_dump(file)
        return self._replace("Opening the file", file.name, lambda: load(file, data or None))

    def save(self, path: str, overwrite: bool = False) -> dict[str, Any] | Future[dict[str, Any]]:
        if not Path(path).name:
            raise LabError("Give the file a name.")
        path = path if Path(path).suffix in _MODEL_SUFFIXES else f"{path}.etvk"
        if path.endswith((".etvk", ".pte")) and os.path.exists(user_path(path)) and not overwrite:
            return {"path": path, "exists": True}
        saved, graph = {"path": path, "exists": False}, self._graph
        if path.endswith(".pte"):  # an export takes seconds, so it runs in the background
            return self._bench._submit(
                "Exporting", lambda _: saved | {"notes": [*map(str, save_pte(graph, path))]}
            )
        self._bench.save(path, overwrite)
        return saved

    def files(self, folder: str) -> list[dict[str, Any]]:
        """The folders and model files in a folder of the kernel's."""
        try:
            paths = sorted(user_path(folder or ".").iterdir())
            listed: list[dict[str, Any]] = [
                {"name": path.name, "folder": path.is_dir()}
                for path in paths
                if not path.name.startswith(".")
                and (path.suffix in _MODEL_SUFFIXES or path.is_dir())
            ]
        except OSError as error:
            raise LabError(f"Cannot list {folder}: {error.strerror}.") from error
        return sorted(listed, key=lambda entry: entry["folder"])[:_MAX_LISTED]
