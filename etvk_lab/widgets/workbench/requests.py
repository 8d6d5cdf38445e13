"""What the page may ask for. Each request is a public method; a `LabError` is its refusal."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from IPython.core.getipython import get_ipython

from ...base.errors import LabError, check_choice
from ...base.files import user_path
from ...base.options import Layout
from ...base.sizes import Dim
from ...base.text import shortened
from ...display.access_cards import listing_html
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...graph.serialize.description import find_op
from ...graph.serialize.python_source import call_to_python, to_python
from ...importers.load import load
from ...models.presets import PRESETS
from ...runtime.replacements import editable_copy
from ..base import Payload
from . import edits, files, forms, inspector, palette
from .controls import shader_folder
from .draft import Arguments, Declaration
from .experiment import Experiment
from .inspector import place_of, selection
from .marks import Colouring
from .ranges import adjustable
from .runs import Run
from .state import State
from .traffic import report_of
from .worker import Step

_MAX_LISTED = 200
_OF_THE_EXPERIMENT = {
    "undo",
    "redo",
    "restore",
    "start",
    "cancel",
    "release",
    "run_native",
    "sweep",
    "workarounds",
}


def _arguments(given: dict[str, Any]) -> Arguments:
    return {name: Declaration(**a) if isinstance(a, dict) else a for name, a in given.items()}


class Requests:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name in _OF_THE_EXPERIMENT:
            return getattr(self._experiment, name)
        if name.startswith("_") or not hasattr(Requests, name):
            raise LabError(f"The Workbench has no request {name!r}.")
        return getattr(self, name)

    @property
    def _state(self) -> State:
        return self._experiment.state

    @property
    def _graph(self) -> Graph:
        return self._state.setup.graph

    @property
    def _run(self) -> Run:
        if (run := self._state.current) is None:
            raise LabError("The graph has changed since it was measured. Run it first.")
        return run

    # Options and runs

    def option(self, name: str, value: object) -> None:
        self._experiment.set({name: value}, {})

    def resize(self, name: str, value: int) -> str:
        """Says which other sizes had to give way."""
        check_choice("dim or scalar", name, adjustable(self._graph))
        self._experiment.set({}, {name: value})
        setup = self._state.setup
        return " ".join(
            f"{other} is {size}, as {setup.asked[other]} does not fit now."
            for other, size in setup.sizes.items()
            if size != setup.asked.get(other, size)
        )

    def pad(self, dim: str, multiple: int) -> None:
        pad = {**self._graph.options.get("pad", {}), dim: multiple}
        self.option("pad", {name: each for name, each in pad.items() if each != 1})

    def layout(self, name: str, pad: list[int] | None = None, **changes: str) -> None:
        layouts = dict(self._graph.options.get("layouts", {}))
        layout = layouts.pop(self._graph[name].name, Layout())
        axes = layout.pad if pad is None else {n: each for n, each in enumerate(pad) if each != 1}
        layout = replace(layout, pad=axes, **changes)
        self.option("layouts", layouts if layout == Layout() else layouts | {name: layout})

    def refresh(self) -> None:
        """Every request first looks for what has changed, and this one does no more."""

    def automatic(self, on: bool) -> None:
        self._experiment.update(automatic=bool(on))
        if on and self._state.is_runnable and not self._state.current:
            self._experiment.start()

    def pin(self) -> None:
        self._experiment.apply(lambda state: state.pinned(self._run))

    def rename_pin(self, old: str, new: str) -> None:
        self._experiment.apply(lambda state: state.pin_renamed(old, new))

    def unpin(self, name: str) -> None:
        self._experiment.apply(lambda state: state.unpinned(name))

    # Edits

    def _edit(self, graph: Graph, selected: str | None) -> None:
        self._experiment.edit(graph)
        self._experiment.update(selected=selected)

    def declare(self, **declaration: Any) -> None:
        graph = edits.declare(self._graph, Declaration(**declaration))
        self._edit(graph, (graph.values.keys() - self._graph.values.keys()).pop())

    def _edit_and_report(self, graph: Graph, name: str) -> str:
        """Says which other declared tensors changed with it."""
        before = self._graph.values
        self._edit(graph, name)
        declared = (v for v in graph.values.values() if v.kind != "node" and v.name != name)
        changed = [v.name for v in declared if v.type != before.get(v.name, v).type]
        if not changed:
            return ""
        listed = shortened(", ".join(changed), 300)
        return f"Changed to match: {listed}. A constant of a new shape has new elements."

    def redeclare(self, **declaration: Any) -> str:
        graph = edits.redeclare(self._graph, Declaration(**declaration))
        return self._edit_and_report(graph, declaration["name"])

    def draft(self, op: str, chosen: dict[str, Any], wire: list[str] | None = None) -> forms.Form:
        """A new node reads its wire, or what is selected, or else what made the last output."""
        graph = self._graph
        last = graph.outputs[-1].name if graph.outputs else None
        node, value = selection(graph, self._state.selected)
        if not (node or value):
            node, value = selection(graph, last)
        sources = [graph[wire[0]]] if wire else node.outputs if node else [value] if value else []
        tensors = [source for source in sources if source.is_tensor and not chosen]
        spare = [] if wire else [output for output in graph.outputs if output.is_tensor]
        return forms.form(graph, find_op(op), tensors, _arguments(chosen), spare)

    def add_node(
        self, op: str, name: str, arguments: dict[str, Any], wire: list[str] | None = None
    ) -> str:
        before, given = self._graph, _arguments(arguments)
        graph = (
            edits.insert_node(before, op, given, name, wire)
            if wire
            else edits.add_node(before, op, given, name)
        )
        known = {node.name for node in before.nodes}
        return self._edit_and_report(
            graph, [n.name for n in graph.nodes if n.name not in known][-1]
        )

    def set_arguments(self, node: str, arguments: dict[str, Any]) -> str:
        graph = edits.set_arguments(self._graph, node, _arguments(arguments))
        return self._edit_and_report(graph, node)

    def sockets(self, node: str, value: str) -> list[dict[str, str]]:
        return palette.sockets(edits.node_named(self._graph, node), self._graph[value])

    def disconnect(self, node: str, value: str) -> None:
        self._edit(edits.disconnect(self._graph, node, value), node)

    def rename(self, old: str, new: str) -> None:
        self._experiment.edit(edits.rename(self._graph, old, new), {old: new})
        self._experiment.update(selected=new)

    def delete(self, name: str) -> None:
        self._edit(edits.delete(self._graph, name), None)

    def output(self, name: str, on: bool) -> None:
        self._edit(edits.set_output(self._graph, name, bool(on)), name)

    # Looking

    def select(self, name: str | None) -> None:
        self._experiment.update(selected=name)
        if node := selection(self._graph, name)[0]:
            self.expand(node.name)

    def expand(self, name: str) -> None:
        self._experiment.update(opened=self._state.opened | {name})

    def collapse(self, on: bool) -> None:
        self._experiment.update(collapsed=bool(on), opened=frozenset())

    def colour(self, colouring: Colouring) -> None:
        check_choice("colouring", colouring, get_args(Colouring))
        self._experiment.update(chosen_colouring=colouring)

    def search(self, text: str) -> list[dict[str, str]]:
        named = {value.name: value.type for value in self._graph.values.values()}
        named |= {n.name: f"{n.label} {place_of(n)}".strip() for n in self._graph.nodes}
        words = text.lower().split()
        found = [name for name in named if all(w in f"{name} {named[name]}".lower() for w in words)]
        found.sort(key=lambda name: (name != text, self._is_constant(name)))
        return [{"name": name, "detail": named[name]} for name in found[:_MAX_LISTED]]

    def _is_constant(self, name: str) -> bool:
        return name in self._graph.values and self._graph[name].kind == "constant"

    def shader(self, index: int) -> str:
        return self._run.dispatches.source(index)

    def annotated(self, index: int) -> Payload | None:
        """The shader's lines with their traffic, once that is counted."""
        report = report_of(self._state.counts, self._run)
        if report is None or index not in report.sources:
            return None
        idle = report.dispatches["idle"][index]
        extent = (
            "Not counted in full." if math.isnan(idle) else f"{idle:.0%} of the threads do nothing."
        )
        return {"html": listing_html(report, index), "note": f"{report.detail} {extent}"}

    def statistics(self, index: int) -> dict[str, float]:
        return self._run.dispatches._statistics(index)

    def assembly(self, index: int) -> str:
        return self._run.dispatches.assembly(index)

    def edit_shader(self, index: int) -> str:
        """Gives the copy that is compiled from now on, by its path from the notebook's folder."""
        folder = shader_folder(self._graph)
        file = editable_copy(self.shader(index), folder)
        self.option("shaders", folder)
        return os.path.relpath(file, shell.starting_dir if (shell := get_ipython()) else None)

    def values(self, name: str) -> Future[Payload]:
        worker, setup = self._experiment.worker, self._state.setup
        return self._experiment.submit("Reading", lambda _: inspector.values(worker, setup, name))

    def to_python(self) -> str:
        variables = shell.user_ns if (shell := get_ipython()) else {}
        taken = [name for name, item in variables.items() if not isinstance(item, Value | Dim)]
        return to_python(self._graph, taken=taken)

    # Workarounds

    def _cure(self, row: int) -> dict[str, Any]:
        fault = self._state.current_fault
        if fault is None or fault.cures is None or row not in fault.cures.index:
            raise LabError("That workaround was for other settings. Run on the device again.")
        return fault.cures["options"][row]

    def cure_to_python(self, row: int) -> str:
        call = call_to_python(self._graph, "g.to_pte", "model.pte", **self._cure(row))
        return f"# g is the graph, as the Workbench's .graph gives it.\n{call}\n"

    # Files

    def _replace(self, label: str, source: str, make: Callable[[], Graph]) -> Future[None]:
        def work(step: Step) -> None:
            graph = make()
            with self._experiment.lock:
                step(label, 1)
                self._experiment.adopt(graph, source)

        self._experiment.cancel()
        return self._experiment.submit(label, work)

    def preset(self, name: str) -> Future[None]:
        check_choice("preset", name, PRESETS)
        return self._replace("Building the preset", name, PRESETS[name])

    def open(
        self, path: str, data: str = "", delegate: int | None = None
    ) -> Future[None] | list[str]:
        """The suffix may be left out. A `.pte` for several back ends gives delegates to pick."""
        choices = (user_path(path + suffix) for suffix in ("", *files.SUFFIXES))
        file = next(filter(os.path.isfile, choices), user_path(path))
        if file.suffix in files.DUMP_SUFFIXES:
            return self._experiment.show_dump(file)
        if delegate is None and file.is_file() and (listed := files.delegates(file, data or None)):
            return listed
        source = file.name if delegate is None else f"{file.name}, delegate {delegate}"
        make = functools.partial(load, file, data or None, delegate=delegate)
        return self._replace("Opening the file", source, make)

    def save(
        self, path: str, overwrite: bool = False, cure: int | None = None
    ) -> Payload | Future[Payload]:
        """`cure` is a row of the workarounds, whose options the `.pte` gets."""

        def work(_: Step | None) -> Payload:
            notes = files.save(setup, path, overwrite, **options)
            return {"path": path, "exists": False, "notes": [*map(str, notes)]}

        if not Path(path).name:
            raise LabError("Give the file a name.")
        setup, options = self._state.setup, {} if cure is None else self._cure(cure)
        path = path if Path(path).suffix in files.SUFFIXES else f"{path}.etvk"
        if path.endswith((".etvk", ".pte")) and os.path.exists(user_path(path)) and not overwrite:
            return {"path": path, "exists": True}
        # An export takes seconds, so it runs in the background.
        return self._experiment.submit("Exporting", work) if path.endswith(".pte") else work(None)

    def files(self, folder: str) -> list[Payload]:
        return files.listing(folder or ".")[:_MAX_LISTED]
