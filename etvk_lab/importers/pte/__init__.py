"""Graphs from ExecuTorch's `.pte` files. Nothing here imports ExecuTorch."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...base import dtypes, sizes
from ...base.errors import LabError
from ...base.files import Location, user_path
from ...base.text import counted
from ...graph.graph import Graph
from ...graph.nodes import Value
from .dims import DynamicDims, Revised
from .files import Body, DelegateCall, ForeignCall, Reader, Stored, reading
from .labels import CallId
from .translation import translate

_HOW_TO_EXPORT = (
    "Export it with executorch.exir.to_edge_transform_and_lower(program, "
    "partitioner=[VulkanPartitioner()]), from executorch.backends.vulkan.partitioner."
    "vulkan_partitioner; or pass -V to export_llama."
)

Data = Location | Sequence[Location] | None


@dataclass(frozen=True, eq=False)
class Method:
    """A method of a file, tied to the graph that it was read into or written from."""

    reader: Reader
    name: str
    body: Body
    graph: Graph
    nodes: dict[CallId, str]
    """The node of `graph` that each call stands for."""
    whole: bool = True
    """False if `body` is only one of the method's delegates."""
    stamps: Mapping[Value, object] = field(default_factory=dict)
    """Of each weight, when it was read."""

    @property
    def origins(self) -> dict[str, str]:
        """In a file that the lab wrote, the exported graph's node that each node came from."""
        named = self.reader.labels.nodes if self.reader.labels else {}
        return {self.nodes[call]: name for call, name in named.items() if call in self.nodes}

    def describes(self, graph: Graph) -> bool:
        """Whether the graph is still what was read, with the same nodes, outputs and weights."""
        ours = self.graph
        if any(value.stamp != stamp for value, stamp in self.stamps.items()):
            return False
        return (graph.inputs, graph.nodes, graph.outputs) == (ours.inputs, ours.nodes, ours.outputs)


def load_pte(
    path: Location, data: Data = None, method: str = "forward", delegate: int | None = None
) -> Graph:
    """One method of a program that was lowered for Vulkan. `data` is its `.ptd`, or several."""
    path = user_path(path)
    with reading(path):
        reader = Reader(path, _data_paths(data))
        body = reader.method(method)
        if delegate is None:
            _check_all_vulkan(reader, body)
        else:
            body = _one_delegate(path, body, delegate)
        found = translated(reader, method, body, whole=delegate is None)
    graph = found.graph
    # The record keeps a copy, by which it can tell later whether the graph has been changed.
    stamps = {value: value.stamp for value in graph.values.values() if value.kind != "input"}
    graph.file = replace(found, graph=_copy(graph), stamps=stamps)
    return graph


def read_whole(path: Location, data: Data = None, method: str = "forward") -> Method:
    """A method for any back ends. Each delegate that is not Vulkan's becomes one opaque node."""
    path = user_path(path)
    with reading(path):
        reader = Reader(path, _data_paths(data))
        return translated(reader, method, reader.method(method))


def _copy(graph: Graph) -> Graph:
    copy = graph.derive(graph.nodes, graph.outputs)
    copy.values = dict(graph.values)
    return copy


def _data_paths(data: Data) -> list[Path]:
    others: Any = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(other, str | os.PathLike) for other in others):
        raise LabError(f"data= takes the path of a .ptd file, or a list of them; got {data!r}.")
    return [user_path(other) for other in others]


def translated(reader: Reader, name: str, body: Body, whole: bool = True) -> Method:
    dims = DynamicDims(body, reader.labels.inputs if reader.labels and whole else {})
    if any(isinstance(call, ForeignCall) for call in body.calls):
        dims.fix()  # nothing tells how sizes pass through another back end
    mapped = [file for file in reader.files if file.mapped]
    while True:  # each revision removes a Dim
        try:
            return _with_sources(Method(reader, name, body, *translate(body, dims, mapped), whole))
        except Revised:
            continue
        except LabError as error:
            raise LabError(f"Cannot load {reader.path}: {error}") from error


def _with_sources(method: Method) -> Method:
    origins, sources = method.origins, method.reader.labels.sources if method.reader.labels else {}
    for node in method.graph.nodes:
        node.module, node.line = sources.get(origins.get(node.name, ""), ("", ""))
    return method


def _check_all_vulkan(reader: Reader, body: Body) -> None:
    # A method that only returns constants has no delegate, even in a file for Vulkan.
    if not reader.has_delegates:
        raise LabError(f"{reader.path} has no delegate: it is all for the CPU. {_HOW_TO_EXPORT}")
    others = ", ".join(sorted({c.backend for c in body.calls if isinstance(c, ForeignCall)}))
    if others and _vulkan_delegates(body):
        raise LabError(
            f"{reader.path} mixes Vulkan with {others}, and the lab runs only Vulkan delegates. "
            f"Open one of them with lab.load(path, delegate=n):{_listing(body)}\n"
            "lab.native, lab.read_etdump and lab.fits take the whole file."
        )
    if others:
        raise LabError(
            f"{reader.path} was lowered for {others}, "
            f"and the lab runs only Vulkan delegates. {_HOW_TO_EXPORT}"
        )


def _vulkan_delegates(body: Body) -> list[DelegateCall]:
    return [call for call in body.calls if isinstance(call, DelegateCall)]


def _listing(body: Body) -> str:
    lines = []
    for call in _vulkan_delegates(body):
        inputs = (call.body.values[index] for index in call.body.inputs)
        types = [
            f"{dtypes.name(stored.dtype)} {sizes.show_shape(stored.shape)}"
            for stored in inputs
            if isinstance(stored, Stored)
        ]
        ops = dict.fromkeys(getattr(each, "name", "") for each in call.body.calls)
        lines.append(
            f"\n  delegate={call.number}: {counted(len(call.body.calls), 'op')} "
            f"({', '.join([*ops][:4])}{', ...' if len(ops) > 4 else ''}) on {', '.join(types)}"
        )
    return "".join(lines)


def _one_delegate(path: Path, body: Body, number: object) -> Body:
    """A method that calls only this delegate, and takes as inputs what it was passed."""
    delegates = _vulkan_delegates(body)
    if not isinstance(number, int) or isinstance(number, bool) or not 0 <= number < len(delegates):
        raise LabError(
            f"{path} has {counted(len(delegates), 'Vulkan delegate')}, counted from 0; "
            f"got delegate={number!r}.{_listing(body)}"
        )
    call = delegates[number]
    split = len(call.arguments) - len(call.body.outputs)
    inputs = [
        index
        for index in dict.fromkeys(call.arguments[:split])
        if getattr(body.values[index], "data", None) is None
    ]
    return Body(body.values, inputs, call.arguments[split:], [call])
