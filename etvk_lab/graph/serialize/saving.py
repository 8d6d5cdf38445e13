"""The `.etvk` file: safetensors, with the graph's description in its metadata.

docs/saving.md specifies it. Every version must stay readable.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ...base import dtypes
from ...base.errors import LabError
from ...base.files import Location, user_path, writing
from ...ops.registry import REGISTRY, Op
from ..core import BaseGraph
from .description import Description, describe, find_op, populate

FORMAT = "etvk"
VERSION = 1
_PLAIN_KINDS = {"Tensor", "int", "float", "bool", "number", "Device", "Optional", "List"}


def save(graph: BaseGraph, path: Location, options: Mapping[str, Any]) -> None:
    description, tensors = describe(_with_options(graph, options))
    try:
        _match_ops(description)  # a file that could not be opened again is worse than none
        text = json.dumps(description, allow_nan=False, separators=(",", ":"))
        tensors = _storable(tensors)
    except LabError as error:
        raise LabError(f"Could not save {path}: {_reason(error)}") from error
    metadata = {"format": FORMAT, "version": str(VERSION), "graph": text}
    metadata["sha256"] = _checksum(text, tensors)
    file = user_path(path)
    if file.suffix.lower() != ".etvk" and _holds_something_else(file):
        raise LabError(
            f"Could not save {path}: it exists, and is not a saved graph. "
            "Use a name that ends in .etvk."
        )
    with writing(path, ".etvk") as temporary:
        try:
            safetensors.torch.save_file(tensors, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise LabError(f"Could not save {path}: {_reason(error)}") from error


def _holds_something_else(file: Path) -> bool:
    if not os.path.exists(file):
        return False
    if not file.is_file():
        return True
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return (opened.metadata() or {}).get("format") != FORMAT
    except (safetensors.SafetensorError, OSError):
        return file.stat().st_size > 0


def load_into(graph: BaseGraph, path: Location) -> None:
    try:
        text, tensors = _read(user_path(path))
        try:
            description = json.loads(text)
            _match_ops(description)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise LabError(f"its graph is malformed: {error!r}.") from error
        populate(graph, description, tensors)
    except (LabError, OSError) as error:
        raise LabError(f"Could not open {path}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    return f"{getattr(error, 'strerror', None) or error}".rstrip(".") + "."


def _with_options(graph: BaseGraph, options: Mapping[str, Any]) -> BaseGraph:
    twin = graph.derive(graph.nodes, graph.outputs)
    twin.values = graph.values  # constants that no node uses yet are the user's work too
    twin.options |= options
    twin.options.pop("device", None)  # the file must open on another machine
    return twin


def _storable(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors takes only contiguous tensors that share no memory."""
    stored, storages = {}, set()
    for name, tensor in tensors.items():
        if tensor.dtype is torch.complex128 or name == "__metadata__":
            raise LabError(f"safetensors cannot hold a {dtypes.name(tensor.dtype)} named {name!r}.")
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        stored[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return stored


def _checksum(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {dtypes.name(tensor.dtype)} {list(tensor.shape)}\n".encode())
        digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read(path: Path) -> tuple[str, dict[str, torch.Tensor]]:
    path.open("rb").close()  # Python names the cause of a failure better than safetensors does
    damaged = "it is cut short, damaged or not an .etvk file"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise LabError("it holds tensors, but no graph that g.save wrote.")
            if metadata.get("version") != str(VERSION):
                raise LabError(
                    f"it has format version {metadata.get('version')}, and this etvk_lab reads up "
                    f"to version {VERSION}. Upgrade etvk_lab."
                )
            # Copies, so that the graph does not depend on a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError, ValueError, TypeError) as error:
        raise LabError(f"{damaged} ({error}). Copy or save it again.") from error
    text = metadata.get("graph", "")
    if _checksum(text, tensors) != metadata.get("sha256"):
        raise LabError("it is damaged: its checksum does not match. Copy or save it again.")
    return text, tensors


def _match_ops(description: Description) -> None:
    """Check each node's op, and give its arguments the names that the op has for them today."""
    find = functools.cache(_safe_op)
    for node in description["nodes"]:
        try:
            names = find(node["op"]).signature.parameters
        except LabError as error:
            raise LabError(f"{node['name']}: {error}") from error
        # Names may change from release to release, as when an op gains a kernel. Order does not.
        arguments = node["arguments"]
        if not arguments.keys() <= names.keys() and len(arguments) <= len(names):
            node["arguments"] = dict(zip(names, arguments.values(), strict=False))
        for name, argument in node["arguments"].items():
            # A shape rule may hand what it takes for a size to SymPy, which evaluates text.
            takes_text = name in names and re.search(r"\bstr\b", str(names[name].annotation))
            if not takes_text and not all(re.fullmatch(r"\w*", text) for text in _texts(argument)):
                raise LabError(f"{node['name']}: its argument {name!r} cannot be text.")


def _texts(argument: object) -> list[str]:
    if isinstance(argument, list):
        return [text for item in argument for text in _texts(item)]
    if isinstance(argument, dict) and "dict" in argument:
        return _texts([*argument["dict"], *argument["dict"].values()])
    return [argument] if isinstance(argument, str) else []


def _safe_op(name: str) -> Op:
    """Working out a node's shape calls its op, so a file may name only ops that just compute."""
    op = find_op(name)
    foreign = isinstance(op.reference, torch._ops.OpOverload) and op.name not in REGISTRY
    if foreign and not _only_computes(op.reference):
        raise LabError(f"{name} may do more than compute tensors, so an .etvk file cannot hold it.")
    return op


def _only_computes(overload: Any) -> bool:
    schema = overload._schema
    # The others are TorchScript's builtins, among them `save`, `Print` and `manual_seed`.
    if not torch._C._dispatch_has_kernel(overload.name()):
        return False
    if overload.namespace == "aten":
        computes = schema.returns or schema.is_mutable or "assert" in schema.name
        return bool(computes) and schema.name != "aten::from_file"
    # Elsewhere, text and objects name files, process groups and modules.
    kinds = {word for a in schema.arguments for word in re.findall(r"\w+", str(a.type))}
    return kinds <= _PLAIN_KINDS and any("Tensor" in str(each.type) for each in schema.returns)
