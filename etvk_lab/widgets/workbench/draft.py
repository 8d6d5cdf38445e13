"""A graph's description, on its way to being another graph."""

from __future__ import annotations

import contextlib
import graphlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from ...base import dtypes
from ...base.errors import ArgumentError, LabError, check_choice
from ...base.options import Layout
from ...base.sizes import Shape
from ...graph.graph import Graph, rebuild
from ...graph.nodes import Value
from ...graph.serialize import encoding
from ...graph.serialize.description import Entry, describe
from .defaults import CONTEXT
from .fills import TABLES, Fill, filled, resized
from .notation import declared_dims, parse_argument, parse_shape

DeclaredKind = Literal["input", "scalar", "constant", "state"]
POSITIONS = ("pos", "start_pos")
_STEMS = {"self": "x", "input": "x", "start_pos": "pos"}


@dataclass(frozen=True)
class Declaration:
    """An input, scalar, constant or state. `shape` is text, and `fill` is a constant's contents."""

    kind: DeclaredKind
    name: str = ""
    shape: str = ""
    dtype: str = "float32"
    fill: Fill = "random"


Arguments = Mapping[str, str | Declaration]
"""By parameter: text in the notation of `notation`, or a value to declare for it."""


def references(item: object) -> Iterator[dict[str, str]]:
    """Each `{"value": name}` within a node's description."""
    if isinstance(item, dict) and list(item) == ["value"] and isinstance(item["value"], str):
        yield item
    elif isinstance(item, dict | list):
        for part in item.values() if isinstance(item, dict) else item:
            yield from references(part)


def position(graph: Graph) -> Value | None:
    """The integer that the graph's nodes use as a position, or else one named like it."""
    used = (node.arguments.get(name) for node in reversed(graph.nodes) for name in POSITIONS)
    found = (*used, *map(graph.values.get, POSITIONS))
    return next((a for a in found if isinstance(a, Value) and not a.is_tensor), None)


def _without_stray_axes(layout: Layout, value: Value) -> Layout:
    rank = len(value.shape)
    axes = {*range(-rank, rank), *(getattr(size, "name", None) for size in value.shape)}
    return replace(layout, pad={axis: layout.pad[axis] for axis in layout.pad if axis in axes})


class Draft:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.description, self.tensors = describe(graph)
        self.nodes = self.description["nodes"]
        self.names = {*graph.values, *graph.symbols, *(node.name for node in graph.nodes)}
        self._position = found.name if (found := position(graph)) else ""

    def declarations(self, kind: str) -> list[Entry]:
        check_choice("kind of declared value", kind, get_args(DeclaredKind))
        apart = {"constant": self.description["constants"], "state": self.description["states"]}
        return apart.get(kind, self.description["inputs"])

    def free_name(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in range(1, len(self.names) + 2))
        return next(name for name in (stem, *numbered) if name not in self.names)

    @property
    def dims(self) -> dict[str, Entry]:
        return {dim["name"]: dim for dim in self.description["dims"]}

    def declare_dims(self, maxima: Iterable[tuple[str, int]], may_change: bool = False) -> None:
        for name, most in maxima:
            dim = self.dims.get(name)
            if dim is None:
                self.description["dims"].append({"name": name, "max": most})
            elif may_change:
                dim["max"] = most
            elif dim["max"] != most:
                raise LabError(
                    f"{name} is already declared as {name}<={dim['max']}. Write {name} alone. "
                    "To change its max, edit the shape of an input that has it."
                )

    def declare(self, declaration: Declaration, stem: str = "") -> str:
        entries = self.declarations(declaration.kind)
        name = declaration.name or self.free_name(stem or declaration.kind)
        self.names.add(name)
        entries.append({"name": name})
        if declaration.kind == "scalar":
            return name
        self.declare_dims(declared_dims(declaration.shape))
        shape = parse_shape(declaration.shape, self.dims)
        if declaration.kind != "constant":
            entries[-1] |= {"shape": shape, "dtype": declaration.dtype}
            return name
        if declaration.fill in TABLES and shape[:1] and shape[0] in tuple(self.dims):
            entries.pop()
            return self._rows_of_table(name, declaration, shape)
        if not all(type(size) is int and size >= 0 for size in shape):
            raise LabError(f"The constant {name!r} needs a shape of whole numbers, without dims.")
        dtype = encoding.decode_enumeration("dtype", declaration.dtype)
        self._hold(entries[-1], filled(declaration.fill, shape, dtype))
        return name

    def _rows_of_table(self, name: str, declaration: Declaration, shape: list[Any]) -> str:
        """A constant cannot have S rows. Those at the position are sliced from a longer one."""
        rows = [max(CONTEXT, self.dims[shape[0]]["max"]), *shape[1:]]
        table = self.declare(replace(declaration, name="", shape=str(rows)), f"{name}_table")
        self._position = self._position or self.declare(Declaration("scalar"), "pos")
        start = self.graph.values.get(self._position)
        end = ["+", encoding.encode_size(start.size) if start else self._position, shape[0]]
        arguments = {
            "self": {"value": table},
            "start": {"value": self._position},
            "end": {"size": end},
        }
        self.nodes.append(
            {"name": name, "op": "aten.slice.Tensor", "arguments": arguments, "results": [name]}
        )
        return name

    def _hold(self, entry: Entry, data: torch.Tensor) -> None:
        key = entry["tensor"] = f"{entry['name']} (new)"
        self.tensors[key] = data

    def retype(self, value: Value, shape: Shape, dtype: torch.dtype) -> None:
        """Change a declared tensor. A constant of a new shape gets new elements like its old."""
        (entry,) = (e for e in self.declarations(value.kind) if e["name"] == value.name)
        if value.kind != "constant":
            entry |= {"shape": list(map(encoding.encode_size, shape)), "dtype": dtypes.name(dtype)}
            entry.pop("tensor", None)
        if value.data is not None and shape == value.shape:
            self._hold(entry, value.data.to(dtype))
        elif value.data is not None and value.kind == "constant":
            self._hold(entry, resized(value.data, [*map(int, shape)]).to(dtype))

    def parsed(self, arguments: Arguments) -> dict[str, Any]:
        for given in arguments.values():  # first, so that any field may use another's dim
            if isinstance(given, Declaration):
                self.declare_dims(declared_dims(given.shape))
        parsed = {}
        for parameter, given in arguments.items():
            try:
                if isinstance(given, Declaration):
                    name = self.declare(given, _STEMS.get(parameter, parameter))
                    parsed[parameter] = {"value": name}
                else:
                    parsed[parameter] = parse_argument(given, self.graph, self.dims)
            except LabError as error:
                raise LabError(f"{parameter}: {error}") from error
        return parsed

    def redirect(self, renamed: Mapping[str, str]) -> None:
        for reference in references(self.nodes):
            reference["value"] = renamed.get(reference["value"], reference["value"])
        outputs = self.description["outputs"]
        outputs[:] = [renamed.get(name, name) for name in outputs]

    def sort(self) -> None:
        """Put each node after what it reads. Nodes that share a written tensor keep their order."""
        written = {value.name for value in self.graph.written}
        latest = {name: n for n, node in enumerate(self.nodes) for name in node["results"]}
        sorter = graphlib.TopologicalSorter[int]()
        for n, node in enumerate(self.nodes):
            names = {reference["value"] for reference in references(node)}
            sorter.add(n, *(latest[name] for name in names & latest.keys()))
            latest |= dict.fromkeys(names & written, n)
        with contextlib.suppress(graphlib.CycleError):  # its nodes are then never ready
            sorter.prepare()
        order, ready = [], list[int]()
        while ready := sorted((*ready, *sorter.get_ready())):
            order.append(ready.pop(0))
            sorter.done(order[-1])
        if stuck := set(range(len(self.nodes))).difference(order):
            name = self.nodes[min(stuck)]["name"]
            raise LabError(f"That would make a cycle: {name} would need its own result.")
        self.nodes[:] = [self.nodes[n] for n in order]

    def built(self) -> Graph:
        try:
            graph = rebuild(self.description, self.tensors)
        except ArgumentError as error:
            # An editor shows the arguments already, so only the node and the reason are kept.
            raise LabError(f"{error.node} cannot take that: {error.reason}.") from error
        if "shaders" in graph.options:  # a rebuilt graph forgets that the user has named the folder
            graph.options["shaders"] = self.graph.options["shaders"]
        # Options that name what is gone would stop the graph from compiling.
        for option, known in (("layouts", graph.values), ("pad", graph.dims)):
            if named := graph.options.get(option):
                graph.options[option] = {name: named[name] for name in named if name in known}
        if layouts := graph.options.get("layouts"):
            fitted = {name: _without_stray_axes(layouts[name], graph[name]) for name in layouts}
            # An empty layout would show nowhere, and still keep its tensor from being fused.
            graph.options["layouts"] = {
                name: layout
                for name, layout in fitted.items()
                if layout != Layout() or layout == layouts[name]
            }
        return graph
