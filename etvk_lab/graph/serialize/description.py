"""A graph as plain data that can be stored, sent or edited, and the way back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch

from ...base import dtypes
from ...base.errors import LabError, suggest
from ...base.options import SavedFolder
from ...base.sizes import INT_MAX, Dim
from ...ops import registry
from ...ops.registry import Op
from ..core import BaseGraph
from ..nodes import Node, Value
from . import encoding
from .encoding import look_up


class Entry(TypedDict, total=False):
    """A dim, input, constant or state. Each has a name; dims and scalars have bounds."""

    name: str
    min: int
    max: int
    shape: list[Any]
    dtype: str
    tensor: str


class NodeEntry(TypedDict):
    name: str
    op: str
    arguments: dict[str, Any]
    results: NotRequired[list[str]]
    module: NotRequired[str]
    line: NotRequired[str]


class Description(TypedDict):
    """docs/saving.md specifies each key."""

    dims: list[Entry]
    inputs: list[Entry]
    constants: list[Entry]
    states: list[Entry]
    nodes: list[NodeEntry]
    outputs: list[str]
    exported: dict[str, encoding.LayoutEntry]
    delegates: dict[str, int | None]
    options: dict[str, Any]
    sizes: NotRequired[dict[str, int]]


def describe(graph: BaseGraph) -> tuple[Description, dict[str, torch.Tensor]]:
    """JSON-able data, and the tensors that it names. They share the graph's memory."""
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[Any, str] = {}

    def data(value: Value) -> Entry:
        if (tensor := value.data) is None:
            return {}
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        key = keys.setdefault((*place, tensor.is_neg()), value.name)  # tied weights are held once
        tensors.setdefault(key, tensor)
        return {"tensor": key}

    def declaration(value: Value) -> Entry:
        if value.size is not None:
            return {"name": value.name, "min": value.size.min, "max": value.size.max}
        shape = list(map(encoding.encode_size, value.shape))
        return {"name": value.name, "shape": shape, "dtype": dtypes.name(value.dtype)} | data(value)

    constants = (value for value in graph.values.values() if value.kind == "constant")
    description: Description = {
        "dims": [{"name": d.name, "min": d.min, "max": d.max} for d in graph.dims.values()],
        "inputs": list(map(declaration, graph.inputs)),
        "constants": [{"name": value.name} | data(value) for value in constants],
        "states": list(map(declaration, graph.states)),
        "nodes": list(map(_describe_node, graph.nodes)),
        "outputs": [value.name for value in graph.outputs],
        "exported": {name: encoding.encode_layout(tag) for name, tag in graph.exported.items()},
        "delegates": dict(graph.delegates),
        "options": encoding.encode_options(graph.options),
    }
    if graph.saved_sizes:
        description["sizes"] = dict(graph.saved_sizes)
    return description, tensors


def _describe_node(node: Node) -> NodeEntry:
    try:
        arguments = {name: encoding.encode_argument(a) for name, a in node.arguments.items()}
    except LabError as error:
        raise LabError(f"{node.name}: {error}") from error
    results = [value.name for value in node.outputs]
    entry = NodeEntry(name=node.name, op=node.op.name, arguments=arguments, results=results)
    if node.module or node.line:
        entry["module"], entry["line"] = node.module, node.line
    return entry


def populate(
    graph: BaseGraph, description: Description, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Fill an empty graph from a description, with the checks that building it by hand makes.

    A node may leave out `results`, and any argument that has a default.
    """
    place = "its dims"

    def data(entry: Entry) -> Any:
        return look_up(tensors, entry["tensor"], "tensor") if "tensor" in entry else None

    def tensor_type(entry: Entry) -> tuple[list[Any], torch.dtype]:
        shape = [encoding.decode_size(size, graph.symbols | dims) for size in entry["shape"]]
        return shape, encoding.decode_enumeration("dtype", entry["dtype"])

    try:
        dims = {
            entry["name"]: Dim(entry["name"], entry["max"], entry.get("min", 1))
            for entry in description.get("dims", ())
        }
        place = "its inputs"
        for entry in description["inputs"]:
            if "shape" in entry:
                graph.input(entry["name"], *tensor_type(entry)).data = data(entry)
            else:
                graph.scalar(entry["name"], entry.get("max", INT_MAX), entry.get("min", -INT_MAX))
        place = "its constants"
        for entry in description["constants"]:
            graph.constant(entry["name"], data(entry))
        place = "its states"
        for entry in description["states"]:
            graph.state(entry["name"], *tensor_type(entry), data(entry))
        place = "its nodes"
        for node in description["nodes"]:
            place = f"the node {node['name']!r}"
            _add_node(graph, node)
        place = "its outputs"
        graph.output([look_up(graph.values, name, "value") for name in description["outputs"]])
        place = "its options"
        graph.exported = encoding.decode_layouts(description.get("exported", {}))
        graph.delegates = {
            name: None if index is None else int(index)
            for name, index in description.get("delegates", {}).items()
        }
        graph.saved_sizes = {name: int(n) for name, n in description.get("sizes", {}).items()}
        graph.options = encoding.decode_options(description.get("options", {}))
        if folder := graph.options.get("shaders"):
            graph.options["shaders"] = SavedFolder(folder)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise LabError(f"The graph's description is malformed at {place}: {error!r}.") from error


def _add_node(graph: BaseGraph, entry: NodeEntry) -> None:
    name = entry["name"]
    try:
        op = find_op(entry["op"])
        arguments = {
            key: encoding.decode_argument(argument, graph.values, graph.symbols)
            for key, argument in entry["arguments"].items()
        }
        parameters = op.signature.parameters
        if unexpected := arguments.keys() - parameters.keys():
            key = next(iter(unexpected))
            raise LabError(f"{op.name} has no argument {key!r}.{suggest(key, parameters)}")
    except LabError as error:
        raise LabError(f"{name}: {error}") from error
    graph.add_node(op, *op.split(arguments), name, entry.get("results", ()))
    node = graph.nodes[-1]
    node.module, node.line = str(entry.get("module", "")), str(entry.get("line", ""))


def find_op(name: str) -> Op:
    """The op of this name, which must be known already: nothing is imported to find it."""
    try:
        found = registry.candidates(name)
    except LabError as error:
        if name.count(".") != 2:
            raise
        raise LabError(
            f"The op {name!r} is not defined here. If it is a custom op, run or import the code "
            "that defines it first."
        ) from error
    return next((op for op in found if op.name == name), found[0])
