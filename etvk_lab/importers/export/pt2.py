"""Reads a `.pt2` file without running any of it.

`torch.export.load` unpickles, hands text to SymPy's `eval`, imports modules by name, pastes names
into Python source and loads compiled libraries. Here pickles may hold only tensors, libraries are
never read, and PyTorch's deserializer sees only text that has been vetted.
"""

from __future__ import annotations

import ast
import importlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils._sympy import functions

from ...base.errors import LabError
from ...ops.registry import OP_LIBRARIES
from .messages import silenced, summary

_SIZE_NAMES = {
    *(name for name, item in vars(functions).items() if hasattr(item, "is_Function")),
    *("Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Abs", "floor", "ceiling"),
    *("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan"),
    *("Eq", "Ne", "And", "Or", "Not", "Piecewise", "ExprCondPair", "true", "false", "oo"),
}
_SIZE_SYNTAX = (ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.Load)
_SYMBOL_OR_NUMBER = r"[a-z]{1,3}\d+|-?[\d.]+(e[-+]?\d+)?"
_HIGHER_ORDER = r"cond|wrap_with_(set_grad_enabled|autocast)|auto_functionalized(_v2)?"
# These reach files, the network or the interpreter.
_SYSTEM_OPS = r"aten\.(from_file|save)\.|(prim|debugprims|profiler|inductor|_?c10d\w*|symm_mem)\."
_KEPT_METADATA = ("stack_trace", "nn_module_stack", "torch_fn")


class _UnsafeError(Exception):
    """Names the part of a file that could run code."""


def read_program(path: Path, trusted: bool) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive, silenced():
            text = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".json"))
            for namespace, library in OP_LIBRARIES.items():
                if f"torch.ops.{namespace}.".encode() in text:
                    importlib.import_module(library)
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"it is damaged, as the checksum of {damaged} shows")
            if not trusted:
                return _read(archive)
            with path.open("rb") as file:
                return torch.export.load(file)
    except _UnsafeError as error:
        raise LabError(
            f"{path.name} holds {error}, and reading that could run code. If you trust the file's "
            "author, open it with lab.load(path, trusted=True)."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways
        raise LabError(
            f"{path.name} cannot be read as an exported program: {summary(error)} Save it with "
            "torch.export.save, and import the library of any custom op before opening it."
        ) from None


def _read(archive: zipfile.ZipFile) -> ExportedProgram:
    entries = {name.split("/", 1)[-1]: name for name in archive.namelist()}

    def read(name: str) -> bytes:
        return archive.read(entries[name])

    if "serialized_exported_program.json" in entries:  # PyTorch 2.7's layout
        graph = read("serialized_exported_program.json")
        names = (f"serialized_{part}.pt" for part in ("state_dict", "constants", "example_inputs"))
        weights, constants, examples = (_unpickled(read, name) for name in names)
    else:
        graph = read("models/model.json")
        examples = _unpickled(read, "data/sample_inputs/model.pt")
        weights, constants = (
            _unpickled(read, f"data/{kind}/model.pt")
            if f"data/{kind}/model.pt" in entries  # PyTorch 2.8's
            else _tensors(read, kind)
            for kind in ("weights", "constants")
        )
    program = serialize._dict_to_dataclass(schema.ExportedProgram, _vetted(json.loads(graph)))
    # It would unpickle bytes, which a pickle of nothing but data can hold.
    examples = examples if isinstance(examples, tuple) else None
    parts = dict(weights or {}), dict(constants or {}), examples
    return serialize.ExportedProgramDeserializer().deserialize(program, *parts)


def _unpickled(read: Callable[[str], bytes], name: str) -> Any:
    data = read(name)
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True) if data else None
    except (pickle.UnpicklingError, RuntimeError):
        raise _UnsafeError(f"a pickle of more than tensors ({name})") from None


def _tensors(read: Callable[[str], bytes], kind: str) -> dict[str, Any]:
    config = json.loads(read(f"data/{kind}/model_{kind}_config.json"))
    payloads = serialize._dict_to_dataclass(schema.PayloadConfig, config).config
    tensors, files = {}, {}
    for name, payload in payloads.items():
        file, meta = f"data/{kind}/{payload.path_name}", payload.tensor_meta
        if payload.use_pickle:
            tensors[name] = _unpickled(read, file)
            continue
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        shape, strides = ([size.as_int for size in each] for each in (meta.sizes, meta.strides))
        if file not in files:  # tied weights share one
            files[file] = bytearray(read(file))
        if files[file]:
            flat = torch.frombuffer(files[file], dtype=dtype)
            tensor = flat.as_strided(shape, strides, meta.storage_offset.as_int)
        else:  # it is empty, or was saved without its elements
            tensor = torch.empty(shape, dtype=dtype, device="meta" if all(shape) else "cpu")
        tensors[name] = torch.nn.Parameter(tensor, False) if payload.is_param else tensor
    return tensors


def _vetted(item: Any, key: str = "") -> Any:
    """Part of the program's JSON, moved to the CPU. Text must suit the field that holds it."""
    if isinstance(item, list):
        return [_vetted(each, key) for each in item]
    if isinstance(item, dict):
        if key == "metadata" and all(isinstance(each, str) for each in item.values()):
            return {name: item[name] for name in _KEPT_METADATA if name in item}
        if key in ("device", "as_device") and item.keys() <= {"type", "index"}:
            return {"type": "cpu", "index": None}
        return {name: _vetted(each, name) for name, each in item.items()}
    if isinstance(item, str) and not _is_inert(key, item):
        raise _UnsafeError(f"the {key} {item!r:.80}")
    return item


def _is_inert(key: str, text: str) -> bool:
    if key in ("as_string", "as_strings", "torch_version", "guards_code"):
        return True  # the first are quoted, and `guards.py` interprets the last
    if key == "expr_str":
        return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval").body)))
    if key in ("target", "as_operator"):
        return _is_op(text)
    if key in ("in_spec", "out_spec"):
        return _imports_nothing(json.loads(text)[1])
    is_path = key == "fqn" or (key.endswith("_name") and key != "as_name")
    return bool(re.fullmatch(r"[^\"'\\\x00-\x1f]*" if is_path else r"\w*|-Infinity", text))


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _SIZE_NAMES or bool(re.fullmatch(_SYMBOL_OR_NUMBER, node.id))
    if isinstance(node, ast.Constant):  # SymPy's functions evaluate the strings that they are given
        return isinstance(node.value, int | float) or (
            isinstance(node.value, str) and bool(re.fullmatch(_SYMBOL_OR_NUMBER, node.value))
        )
    return isinstance(node, (*_SIZE_SYNTAX, ast.operator, ast.unaryop, ast.cmpop))


def _is_op(target: str) -> bool:
    if op := re.fullmatch(rf"torch\.ops\.(higher_order\.({_HIGHER_ORDER})|\w+\.\w+\.\w+)", target):
        found = op[2] or serialize.GraphModuleDeserializer().deserialize_operator(target)
        is_op = isinstance(found, str | torch._ops.OpOverload)  # PyTorch reports a missing one
        return is_op and not re.match(_SYSTEM_OPS, op[1])
    return target in {f"{each.__module__}.{each.__name__}" for each in serialize._SYM_OPS}


def _imports_nothing(tree: Any) -> bool:
    """An object in a pytree's context names an enum's module, or a defaultdict's factory."""
    return "{" not in str(tree["context"]) and all(map(_imports_nothing, tree["children_spec"]))
