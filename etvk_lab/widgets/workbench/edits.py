"""Edits of a graph. Each gives a new graph or raises a `LabError`. The old graph is untouched."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...base import dtypes
from ...base.errors import LabError
from ...graph.graph import Graph
from ...graph.nodes import Node, leaves, map_arguments
from ...graph.serialize import encoding
from ...graph.serialize.description import find_op
from ...graph.serialize.encoding import decode_argument
from ...ops.registry import REGISTRY
from .draft import Arguments, Declaration, Draft, references
from .notation import declared_dims, parse_shape, show_argument
from .resizing import Resizing


def node_named(graph: Graph, name: str) -> Node:
    return encoding.look_up({node.name: node for node in graph.nodes}, name, "node")


def with_options(graph: Graph, options: Mapping[str, Any]) -> Graph:
    twin = graph.derive(graph.nodes, graph.outputs)
    twin.values, twin.options = dict(graph.values), encoding.normal_options(options)
    return twin


def declare(graph: Graph, declaration: Declaration) -> Graph:
    draft = Draft(graph)
    draft.declare(declaration)
    return draft.built()


def with_current_ops(graph: Graph) -> Graph:
    """The graph itself, unless one of its custom ops has been defined again."""
    if all(REGISTRY.get(node.op.name, node.op) is node.op for node in graph.nodes):
        return graph
    try:
        return Draft(graph).built()
    except LabError as error:
        raise LabError(f"A custom op was defined again, and no longer fits. {error}") from error


def redeclare(graph: Graph, declaration: Declaration) -> Graph:
    """Give a declared tensor another shape or dtype, and change what must change with it.

    A constant's elements are made anew.
    """
    with contextlib.suppress(LabError):  # the edit by itself then gives the clearest refusal
        graph = _carried(graph, declaration)
    return _redeclared(graph, declaration)


def _redeclared(graph: Graph, declaration: Declaration) -> Graph:
    draft = Draft(graph)
    entries = draft.declarations(graph[declaration.name].kind)
    place = [entry["name"] for entry in entries].index(declaration.name)
    draft.declare_dims(declared_dims(declaration.shape), may_change=True)
    draft.declare(declaration)
    entries[place] = entries.pop()
    return draft.built()


def _carried(graph: Graph, declaration: Declaration) -> Graph:
    """The graph with each of the declaration's lengths in turn, and then its dtype."""
    name, dims = declaration.name, {*graph.dims, *dict(declared_dims(declaration.shape))}
    shape = parse_shape(declaration.shape, dims)
    for axis, new in enumerate(shape if len(shape) == len(graph[name].shape) else ()):
        old = graph[name].shape[axis]
        if type(old) is int and type(new) is int and old != new and min(old, new) > 0:
            resizing = Resizing(graph)
            resizing.resize(graph[name], axis, new)
            graph = _resized(resizing)
    dtype = encoding.decode_enumeration("dtype", declaration.dtype)
    if dtype != graph[name].dtype and {dtype, graph[name].dtype} <= dtypes.FLOATS:
        with contextlib.suppress(LabError):
            return _redeclared(graph, declaration)
        draft = Draft(graph)
        for value in graph.values.values():
            if value.kind != "node" and value.dtype == graph[name].dtype:
                draft.retype(value, value.shape, dtype)
        graph = draft.built()
    return graph


def _resized(resizing: Resizing) -> Graph:
    graph, draft = resizing.graph, Draft(resizing.graph)
    resizing.carry()
    for other, shape in resizing.shapes.items():
        if other.kind != "node" and shape != other.shape:
            draft.retype(other, shape, other.dtype)
    for node, entry in zip(graph.nodes, draft.nodes, strict=True):
        arguments = resizing.arguments(node).items()
        entry["arguments"] = {name: encoding.encode_argument(a) for name, a in arguments}
    return draft.built()


def add_node(graph: Graph, op: str, arguments: Arguments, name: str = "") -> Graph:
    """The node's results become outputs, in place of any that it reads."""
    draft = Draft(graph)
    name = name or draft.free_name(find_op(op).short_name.strip("_"))
    draft.names.add(name)
    draft.nodes.append({"name": name, "op": op, "arguments": draft.parsed(arguments)})
    built = draft.built()
    node = built.nodes[-1]
    if results := [value for value in node.outputs if value.is_tensor]:
        built.outputs = [value for value in built.outputs if value not in node.inputs] + results
    return built


def insert_node(
    graph: Graph, op: str, arguments: Arguments, name: str, wire: Sequence[str]
) -> Graph:
    """`wire` names a value and one of its readers, which reads the new node's result instead."""
    added = add_node(graph, op, arguments, name)
    source, reader, node = added[wire[0]], node_named(added, wire[1]), added.nodes[-1]
    if not node.outputs:
        raise LabError(f"{node.name} has no result, so it cannot stand in a wire.")
    result = node.outputs[0]
    rewired = map_arguments(lambda a: result if a is source else a, reader.arguments)
    place, count = added.nodes.index(reader), len(graph.nodes)
    added.nodes[place] = replace(reader, arguments=rewired)
    added.nodes[place:] = added.nodes[count:] + added.nodes[place:count]
    added.outputs = [added[value.name] for value in graph.outputs]
    draft = Draft(added)
    if len(result.shape) == len(source.shape):
        result.shape = source.shape  # what its reader is used to
    return _built_or_resized(draft, Resizing(added, node))


def set_arguments(graph: Graph, name: str, arguments: Arguments) -> Graph:
    """Rewire a node, which then moves after what it reads, or change its settings."""
    draft, node = Draft(graph), node_named(graph, name)
    parsed = draft.parsed(arguments)
    draft.nodes[graph.nodes.index(node)]["arguments"] |= parsed
    if any(references([*parsed.values()])):
        return _built_or_resized(draft, None)
    decoded = {n: decode_argument(a, graph.values, graph.symbols) for n, a in parsed.items()}
    edited = replace(node, arguments=node.arguments | decoded)
    stale = with_options(graph, graph.options)
    stale.nodes[graph.nodes.index(node)] = edited
    resizing = Resizing(stale, edited)
    if node.op.view:  # a view's new length, such as a head size, also goes back to what makes it
        pairs = zip(leaves(node.arguments), leaves(edited.arguments), strict=False)
        resizing.old, resizing.new = next(((a, b) for a, b in pairs if a != b), (1, 1))
    return _built_or_resized(draft, resizing)


def _built_or_resized(draft: Draft, resizing: Resizing | None) -> Graph:
    """If what follows an edited node refuses its new shape, the new lengths are carried through."""
    draft.sort()
    try:
        return draft.built()
    except LabError:
        with contextlib.suppress(LabError):  # the first refusal is the clearest
            if resizing:
                return _resized(resizing)
        raise


def disconnect(graph: Graph, name: str, source: str) -> Graph:
    """Cut the wire from a value to a node, if the node can do without it."""
    node, value, arguments = node_named(graph, name), graph[source], {}
    for parameter, argument in node.arguments.items():
        default = node.op.signature.parameters[parameter].default
        if isinstance(argument, list | tuple) and value in argument and value.is_tensor:
            arguments[parameter] = show_argument([item for item in argument if item is not value])
        elif argument is value and default is not inspect.Parameter.empty:
            arguments[parameter] = show_argument(default)
    if not arguments or "[]" in arguments.values():
        raise LabError(
            f"{name} cannot do without {source}. To replace the wire, drag another onto {name}."
        )
    return set_arguments(graph, name, arguments)


def rename(graph: Graph, old: str, new: str) -> Graph:
    draft = Draft(graph)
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
    draft = Draft(graph)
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
    read = {*outputs, *(ref["value"] for entry in draft.nodes for ref in references(entry))}
    for value in dict.fromkeys(operands):
        if value.name not in read and value.kind == "node" and value.is_tensor:
            outputs.append(value.name)
        elif value.name not in read and value.kind in ("constant", "state"):
            gone.add(value.name)
    for key in ("inputs", "constants", "states"):
        draft.description[key] = [e for e in draft.description[key] if e["name"] not in gone]
    built = draft.built()
    for other in others:  # a slice of a table goes with its reader, as the table itself would
        is_orphan = any(v in operands and v.name not in read for v in other.outputs)
        if is_orphan and all(v.kind == "constant" for v in other.inputs if v.is_tensor):
            built = delete(built, other.name)
    return built


def set_output(graph: Graph, name: str, is_output: bool) -> Graph:
    twin, value = with_options(graph, graph.options), graph[name]
    twin.outputs = [output for output in graph.outputs if output is not value] + (
        [value] if is_output else []
    )
    return twin
