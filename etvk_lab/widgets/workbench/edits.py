"""Edits of a graph. Each gives a new graph or raises a `LabError`. The old graph is untouched."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...base.errors import ArgumentError, LabError, check_choice
from ...graph.graph import Graph, rebuild
from ...graph.nodes import Node
from ...graph.serialize import encoding
from ...graph.serialize.description import describe, find_op
from .notation import parse_argument, parse_shape

KINDS = ("input", "scalar", "constant", "state")
FILLS = ("random", "ones", "zeros", "cosines", "sines")
_MAX_CONSTANT_ELEMENTS = 2**28  # a slip of a finger should not exhaust the host's memory


@dataclass(frozen=True)
class Declaration:
    """An input, scalar, constant or state. `shape` is text, and `fill` is a constant's contents."""

    kind: str
    name: str = ""
    shape: str = ""
    dtype: str = "float32"
    fill: str = "random"


Arguments = Mapping[str, str | Declaration]
"""By parameter: text in the notation of `notation`, or a value to declare for it."""


def node_named(graph: Graph, name: str) -> Node:
    return encoding.look_up({node.name: node for node in graph.nodes}, name, "node")


def with_options(graph: Graph, options: Mapping[str, Any]) -> Graph:
    twin = graph.derive(graph.nodes, graph.outputs)
    twin.values, twin.options = dict(graph.values), encoding.normal_options(options)
    return twin


def declare(graph: Graph, declaration: Declaration) -> Graph:
    draft = _Draft(graph)
    draft.declare(declaration)
    return draft.built()


def redeclare(graph: Graph, declaration: Declaration) -> Graph:
    """Give a declared tensor another shape or dtype. A constant's elements are made anew."""
    draft = _Draft(graph)
    entries = draft.declarations(graph[declaration.name].kind)
    place = [entry["name"] for entry in entries].index(declaration.name)
    draft.declare(declaration)
    entries[place] = entries.pop()
    return draft.built()


def add_node(graph: Graph, op: str, arguments: Arguments, name: str = "") -> Graph:
    """The node's results become outputs, in place of any that it reads."""
    draft = _Draft(graph)
    name = name or draft.free_name(find_op(op).short_name.strip("_"))
    draft.names.add(name)
    draft.nodes.append({"name": name, "op": op, "arguments": draft.parsed(arguments)})
    built = draft.built()
    node = built.nodes[-1]
    if results := [value for value in node.outputs if value.is_tensor]:
        built.outputs = [value for value in built.outputs if value not in node.inputs] + results
    return built


def set_arguments(graph: Graph, name: str, arguments: Arguments) -> Graph:
    """Rewire a node, or change its settings. It moves after what it now reads."""
    draft = _Draft(graph)
    place = graph.nodes.index(node_named(graph, name))
    draft.nodes[place]["arguments"] |= draft.parsed(arguments)
    draft.sort()
    return draft.built()


def rename(graph: Graph, old: str, new: str) -> Graph:
    draft = _Draft(graph)
    if old not in draft.names:
        raise LabError(f"The graph has nothing named {old!r}.")
    if not new or new in draft.names - {old}:
        raise LabError(f"{new!r} is empty or taken. Choose another name.")
    renamed = {old: new}
    for node in draft.nodes:
        if node["name"] == old:
            own = (result for result in node["results"] if result.startswith(f"{old}."))
            renamed |= {result: new + result.removeprefix(old) for result in own}
        node["results"] = [renamed.get(result, result) for result in node["results"]]
    for key in ("inputs", "constants", "states", "nodes"):
        for entry in draft.description[key]:
            entry["name"] = renamed.get(entry["name"], entry["name"])
    draft.redirect(renamed)
    for layouts in (draft.description["exported"], draft.description["options"].get("layouts", {})):
        layouts |= {renamed[name]: layouts.pop(name) for name in renamed.keys() & layouts.keys()}
    return draft.built()


def delete(graph: Graph, name: str) -> Graph:
    """Remove a node or a declared value. A node's readers get its input, if the types agree."""
    draft = _Draft(graph)
    node = next((node for node in graph.nodes if node.name == name), None)
    if node is None and graph[name].kind == "node":
        raise LabError(f"{name} is one of a node's results. Delete the node.")
    results, operands = (node.outputs, node.inputs) if node else ((graph[name],), ())
    others = [other for other in graph.nodes if other is not node]
    spare = list(operands)
    for result in results:
        twin = next((value for value in spare if value.type == result.type), None)
        if readers := [other.name for other in others if result in other.inputs]:
            if twin is None:
                raise LabError(
                    f"{result.name} is read by {', '.join(readers[:4])}. "
                    "Rewire or delete what reads it first."
                )
            draft.redirect({result.name: twin.name})
        spare = [value for value in spare if value is not twin]
    outputs = draft.description["outputs"]
    outputs[:] = [output for output in outputs if graph[output] not in results]
    gone = {name}
    draft.nodes[:] = [entry for entry in draft.nodes if entry["name"] != name]
    read = {*outputs, *(ref["value"] for entry in draft.nodes for ref in _references(entry))}
    for value in dict.fromkeys(operands):
        if value.name not in read and value.kind == "node" and value.is_tensor:
            outputs.append(value.name)
        elif value.name not in read and value.kind == "constant":
            gone.add(value.name)
    for key in ("inputs", "constants", "states"):
        draft.description[key] = [e for e in draft.description[key] if e["name"] not in gone]
    return draft.built()


def set_output(graph: Graph, name: str, is_output: bool) -> Graph:
    twin, value = with_options(graph, graph.options), graph[name]
    twin.outputs = [output for output in graph.outputs if output is not value] + (
        [value] if is_output else []
    )
    return twin


def _references(item: object) -> Iterator[dict[str, str]]:
    """Each `{"value": name}` within a node's description."""
    if isinstance(item, dict) and list(item) == ["value"] and isinstance(item["value"], str):
        yield item
    elif isinstance(item, dict | list):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _references(part)


def _filled(fill: str, shape: list[int], dtype: torch.dtype, seed: int) -> torch.Tensor:
    check_choice("fill", fill, FILLS)
    if fill in ("ones", "zeros"):
        return torch.full(shape, fill == "ones", dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        return torch.randint(2, shape, generator=generator).to(dtype)
    if fill == "random":  # scaled so that a layer keeps its input's magnitude
        scale = max(math.prod(shape[1:]), 1) ** -0.5
        return (torch.randn(shape, generator=generator) * scale).to(dtype)
    if len(shape) != 2:
        raise LabError(f"A table of {fill} has two dims: positions, and half a head's depth.")
    angles = torch.arange(shape[0]).float().outer(10000 ** -(torch.arange(shape[1]) / shape[1]))
    return (angles.cos() if fill == "cosines" else angles.sin()).to(dtype)


class _Draft:
    """A graph's description, on its way to being another graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.description, self.tensors = describe(graph)
        self.nodes: list[dict[str, Any]] = self.description["nodes"]
        self.names = {*graph.values, *graph.symbols, *(node.name for node in graph.nodes)}

    def declarations(self, kind: str) -> list[dict[str, Any]]:
        check_choice("kind of declared value", kind, KINDS)
        return self.description["inputs" if kind == "scalar" else f"{kind}s"]

    def free_name(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in range(1, len(self.names) + 2))
        return next(name for name in (stem, *numbered) if name not in self.names)

    def declare(self, declaration: Declaration, stem: str = "") -> str:
        entries = self.declarations(declaration.kind)
        name = declaration.name or self.free_name(stem or declaration.kind)
        self.names.add(name)
        entries.append({"name": name})
        if declaration.kind == "scalar":
            return name
        shape, maxima = parse_shape(declaration.shape, self.graph)
        dims = {dim["name"]: dim for dim in self.description["dims"]}
        dims |= {dim: {**dims.get(dim, {}), "name": dim, "max": maxima[dim]} for dim in maxima}
        self.description["dims"] = list(dims.values())
        if declaration.kind != "constant":
            entries[-1] |= {"shape": shape, "dtype": declaration.dtype}
            return name
        if not all(type(size) is int and size >= 0 for size in shape):
            raise LabError(f"The constant {name!r} needs a shape of whole numbers, without dims.")
        if math.prod(shape) > _MAX_CONSTANT_ELEMENTS:
            raise LabError(
                f"The constant {name!r} would have {math.prod(shape):,} elements. "
                "Make one that large in Python, with g.constant."
            )
        dtype = encoding.decode_enumeration("dtype", declaration.dtype)
        key = entries[-1]["tensor"] = f"{name} (new)"
        self.tensors[key] = _filled(declaration.fill, shape, dtype, seed=len(entries))
        return name

    def parsed(self, arguments: Arguments) -> dict[str, Any]:
        parsed = {}
        for parameter, given in arguments.items():
            try:
                if isinstance(given, Declaration):
                    stem = "x" if parameter in ("self", "input") else parameter
                    parsed[parameter] = {"value": self.declare(given, stem)}
                else:
                    parsed[parameter] = parse_argument(given, self.graph)
            except LabError as error:
                raise LabError(f"{parameter}: {error}") from error
        return parsed

    def redirect(self, renamed: Mapping[str, str]) -> None:
        for reference in _references(self.nodes):
            reference["value"] = renamed.get(reference["value"], reference["value"])
        outputs = self.description["outputs"]
        outputs[:] = [renamed.get(name, name) for name in outputs]

    def sort(self) -> None:
        """Put each node after what it reads. Nodes that share a written tensor keep their order."""
        written = {value.name for value in self.graph.written}
        latest = {name: n for n, node in enumerate(self.nodes) for name in node["results"]}
        waits: list[set[int]] = []
        followers = defaultdict(list)
        for n, node in enumerate(self.nodes):
            names = {reference["value"] for reference in _references(node)}
            waits.append({latest[name] for name in names & latest.keys()})
            latest |= dict.fromkeys(names & written, n)
            for earlier in waits[n]:
                followers[earlier].append(n)
        order, ready = [], [n for n, earlier in enumerate(waits) if not earlier]
        while ready:
            order.append(heapq.heappop(ready))
            for n in followers[order[-1]]:
                waits[n].remove(order[-1])
                if not waits[n]:
                    heapq.heappush(ready, n)
        for node, unmet in zip(self.nodes, waits, strict=True):
            if unmet:
                raise LabError(
                    f"That would make a cycle: {node['name']} would need its own result."
                )
        self.nodes[:] = [self.nodes[n] for n in order]

    def built(self) -> Graph:
        try:
            graph = rebuild(self.description, self.tensors)
        except ArgumentError as error:
            # An editor shows the arguments already, so only the node and the reason are kept.
            raise LabError(f"{error.node} cannot take that: {error.reason}.") from error
        # Options that name what is gone would stop the graph from compiling.
        for option, known in (("layouts", graph.values), ("pad", graph.dims)):
            if named := graph.options.get(option):
                graph.options[option] = {name: named[name] for name in named if name in known}
        return graph
