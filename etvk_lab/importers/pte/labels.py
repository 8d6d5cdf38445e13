"""The names that a `.pte` has no place for, which the lab appends to the files that it writes.

They are JSON, then its length in 8 bytes, then a mark. ExecuTorch reads a file by offsets from its
start, so it never sees them.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import NamedTuple

from ...base.errors import LabError
from ...base.sizes import Dim, Shape
from ...graph.graph import Graph
from ...graph.serialize.encoding import decode_size, encode_size
from .flat import Damaged, part

CallId = tuple[int, int | None]
"""An instruction of a method and, if that is a Vulkan delegate, the `node_id` of a call in it."""

_VERSION = 1
_END = struct.Struct("<Q8s")
_MARK = b"etvk_lab"


class Labels(NamedTuple):
    inputs: dict[str, Shape]
    nodes: dict[CallId, str]
    """The node of the exported graph that each call came from."""
    sources: dict[str, tuple[str, str]]
    """The `module` and the `line` of each of those nodes that was traced."""


def encode_labels(graph: Graph, nodes: Mapping[CallId, str]) -> bytes:
    shapes = {value.name: value.shape if value.is_tensor else (1,) for value in graph.inputs}
    labels = {
        "version": _VERSION,
        "dims": {name: [dim.max, dim.min] for name, dim in graph.dims.items()},
        "inputs": {name: list(map(encode_size, shape)) for name, shape in shapes.items()},
        "calls": [[*call, name] for call, name in nodes.items()],
        "sources": {n.name: [n.module, n.line] for n in graph.nodes if n.module or n.line},
    }
    text = json.dumps(labels, separators=(",", ":")).encode()
    return text + _END.pack(len(text), _MARK)


def read_labels(file: memoryview) -> Labels | None:
    """None for a file from elsewhere, or from a later lab. It opens as well without them."""
    if file[-len(_MARK) :] != _MARK:
        return None
    length, _ = _END.unpack(file[-_END.size :])
    try:
        labels = json.loads(bytes(part(file, len(file) - _END.size - length, length)))
        if labels["version"] != _VERSION:
            return None
        dims = {name: Dim(name, *bounds) for name, bounds in labels["dims"].items()}
        inputs = {
            name: tuple(decode_size(size, dims) for size in shape)
            for name, shape in labels["inputs"].items()
        }
    except (LabError, RecursionError) as error:
        raise Damaged("the names at its end are impossible") from error
    nodes = {(first, inner): str(name) for first, inner, name in labels["calls"]}
    sources = {
        name: (str(module), str(line)) for name, (module, line) in labels.get("sources", {}).items()
    }
    return Labels(inputs, nodes, sources)
