"""Python code that builds a graph again."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import json
import keyword
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch

from ...base.capabilities import Limits
from ...base.errors import LabError
from ...base.options import Layout, SavedFolder, unused_shaders
from ...base.sizes import INT_MAX
from ...ops.registry import REGISTRY
from ..arguments import choices_for
from ..core import BaseGraph
from ..nodes import Node, Value
from .encoding import encode_size, normal_options
from .rotary_tables import table_code

_MAX_WRITTEN_OUT = 64  # elements
_FUNCTIONS = {"min": "sympy.Min", "max": "sympy.Max", "==": "sympy.Eq", "!=": "sympy.Ne"}
_RESERVED = ("g", "lab", "program", "sympy", "torch", "weights")


def to_python(
    graph: BaseGraph, options: Mapping[str, Any] | None = None, taken: Collection[str] = ()
) -> str:
    """A script that leaves the graph in `g`, and compiles it with `options` as `program`.

    Small tensors are written out, and rotary tables computed. Other tensors get seeded stand-ins,
    in a dict at the top. No value's variable has the name of a custom op, of one of Python's
    builtins, or in `taken`.
    """
    return _Script(graph, taken).text(normal_options(graph.options if options is None else options))


def call_to_python(graph: BaseGraph, function: str, /, *args: Any, **keywords: Any) -> str:
    return _Script(graph, ()).call(function, *args, **keywords)


class _Script:
    def __init__(self, graph: BaseGraph, taken: Collection[str]) -> None:
        self.graph = graph
        self.variables: dict[str, str] = {}
        ops = (*REGISTRY.values(), *(node.op for node in graph.nodes))
        custom = (op.short_name for op in ops if op.example)
        self.taken = {*_RESERVED, *keyword.kwlist, *dir(builtins), *custom, *taken}
        self.stand_ins: list[str] = []
        self.imports = {"import torch"}

    def text(self, options: Mapping[str, Any]) -> str:
        graph, code = self.graph, self.code
        lines = [
            f"{self.variable(name)} = lab.Dim({code(name)}, max={dim.max}"
            + (")" if dim.min == 1 else f", min={dim.min})")
            for name, dim in graph.dims.items()
        ]
        lines.append("g = lab.Graph()")
        constants = (value for value in graph.values.values() if value.kind == "constant")
        for value in (*graph.inputs, *constants, *graph.states):
            lines.append(f"{self.variable(value.name)} = {self.declaration(value)}")
        lines += map(self.statement, graph.nodes)
        if graph.outputs:
            lines.append(self.call("g.output", *graph.outputs))
        if graph.exported:
            lines.append(f"g.exported = {code(graph.exported)}")
        ready = graph.outputs or any(node.mutated for node in graph.nodes)
        named = (name for name in options if not isinstance(options[name], SavedFolder))
        keywords = "".join(f", {name}={code(options[name])}" for name in named)
        lines += ["", *(f"# {notice}" for notice in unused_shaders(options))]
        lines.append(f"{'' if ready else '# '}program = lab.compile(g{keywords})")
        head = [*sorted(self.imports), "", "import etvk_lab as lab", ""]
        if self.stand_ins:
            head += [
                "# Random stand-ins for the large tensors. An .etvk file keeps the real ones.",
                "torch.manual_seed(0)",
                "weights = {",
                *self.stand_ins,
                "}",
                "",
            ]
        return "\n".join([*head, *lines, ""])

    def variable(self, name: str) -> str:
        if name not in self.variables:
            word = re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)
            while word in self.taken:
                word += "_"
            self.taken.add(word)
            self.variables[name] = word
        return self.variables[name]

    def call(self, function: str, /, *args: Any, **kwargs: Any) -> str:
        named = (f"{key}={self.code(item)}" for key, item in kwargs.items())
        return f"{function}({', '.join([*map(self.code, args), *named])})"

    def declaration(self, value: Value) -> str:
        if value.size is not None:
            ends = {"max": value.size.max, "min": value.size.min}
            ends = {key: end for key, end in ends.items() if abs(end) != INT_MAX}
            return self.call("g.scalar", value.name, **ends)
        if value.kind == "constant":
            return f"g.constant({self.code(value.name)}, {self.tensor(value)})"
        text = self.call(f"g.{value.kind}", value.name, value.shape, value.dtype)
        if value.kind == "state" and value.data is not None and value.data.any():
            return f"{text[:-1]}, initial={self.tensor(value)})"
        return text

    def tensor(self, value: Value) -> str:
        data = value.data
        assert data is not None
        shape = list(data.shape)
        if not data.numel():
            return self.call("torch.empty", shape, dtype=data.dtype)
        if data.numel() <= _MAX_WRITTEN_OUT:
            return self.call("torch.tensor", data.tolist(), dtype=data.dtype)
        if table := table_code(data):
            return table
        sample = data.flatten()[:: max(data.numel() >> 12, 1) | 1]
        if data.is_floating_point() or data.is_complex():
            moments = torch.std_mean(sample.real.float().nan_to_num(0, 0, 0))
            spread, mean = (self.code(float(f"{float(n):.2g}")) for n in moments)
            sign = ".abs()" if (sample.real > 0).all() else ""  # a variance stays positive
            drawn = f"torch.normal({mean}, {spread}, {shape}){sign}.to({data.dtype})"
        else:
            low, high = map(int, sample.long().aminmax())
            drawn = self.call("torch.randint", low, high + 1, shape, dtype=data.dtype)
        self.stand_ins.append(f"    {self.code(value.name)}: {drawn},")
        return f"weights[{self.code(value.name)}]"

    def statement(self, node: Node) -> str:
        op, arguments = node.op, dict(node.arguments)
        for key, parameter in reversed(list(op.signature.parameters.items())):
            default, given = parameter.default, arguments[key]
            if type(given) is type(default) and given == default:
                del arguments[key]
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                break
        args, kwargs = op.split(arguments)
        tensors = any(value.is_tensor for value in node.inputs)
        name = op.name
        with contextlib.suppress(LabError):  # only aten's ops have a short name unless registered
            if choices_for(op.short_name, tensors)[0] is op:
                name = op.short_name
        text = self.call("g.op", name, *args, **kwargs, name=node.name)
        results = ", ".join(self.variable(value.name) for value in node.outputs)
        if node.returns_list and len(node.outputs) == 1:
            results = f"[{results}]"
        return f"{results} = {text}" if results else text

    def size(self, size: Any, nested: bool = False) -> str:
        """From a size's encoded form."""
        if isinstance(size, int):
            return str(size)
        if isinstance(size, str):
            dim = size in self.graph.dims
            return self.variable(size) if dim else f"g.symbols[{self.code(size)}]"
        operator, *parts = size
        if operator in _FUNCTIONS:
            self.imports.add("import sympy")
            return f"{_FUNCTIONS[operator]}({', '.join(map(self.size, parts))})"
        text = f" {operator} ".join(self.size(part, nested=True) for part in parts)
        return f"({text})" if nested else text

    def code(self, item: object) -> str:
        if isinstance(item, Value):
            return self.variable(item.name)
        if isinstance(item, str):
            return json.dumps(item) if item.isascii() else repr(item)
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        if isinstance(item, complex):
            return self.call("complex", item.real, item.imag)
        if isinstance(item, list | tuple | frozenset):
            ordered = sorted(item) if isinstance(item, frozenset) else item
            return f"[{', '.join(map(self.code, ordered))}]"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{self.code(k)}: {self.code(v)}' for k, v in item.items())}}}"
        if isinstance(item, Layout | Limits):
            plain = dataclasses.asdict(type(item)())
            fields = {key: field for key, field in vars(item).items() if field != plain[key]}
            return self.call(f"lab.{type(item).__name__}", **fields)
        if isinstance(item, sympy.Expr | sympy.Rel):
            return self.size(encode_size(item))
        return self.call("torch.device", str(item)) if type(item) is torch.device else repr(item)
