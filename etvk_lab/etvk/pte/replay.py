"""A graph as a PyTorch module in ExecuTorch's own ops, which `torch.export` can take."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ...base import sizes
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, map_arguments
from ...ops.copies import COPIES
from ...ops.registry import OP_LIBRARIES, torch_op
from ...ops.scalars import ITEM, SELECT_AS_SYMINT, on_host
from ...ops.views import VIEW
from .toolchain import mark

_RELATIONS = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt},
    **{"<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


def export_graph(graph: Graph, decomposed: Collection[str] = ()) -> ExportedProgram:
    """Dims stay dynamic, state becomes buffers, and a scalar becomes an int64 tensor of shape [1].

    The runtime holds an int input to the value that it was exported with, hence the tensor.
    A buffer's name starts with "constant", "state" or, for a KV cache, "cache".
    The nodes named in `decomposed` are written in plain ATen ops.
    """
    namespaces = {node.op.name.partition(".")[0] for node in graph.nodes}
    for namespace in (namespaces | {"et_vk"}) & OP_LIBRARIES.keys():  # et_vk brings quantisation
        importlib.import_module(OP_LIBRARIES[namespace])
    numbers = _example_sizes(graph)
    examples = tuple(empty_example(value, numbers) for value in graph.inputs)
    dynamic = tuple(
        {axis: _dim(size) for axis, size in enumerate(value.shape) if _varies(size)}
        for value in graph.inputs
    )
    # Otherwise PyTorch narrows a dim to exclude 1, or the length of a table that it slices.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(
            _Replay(graph, decomposed),
            examples,
            dynamic_shapes=(dynamic,) if any(dynamic) else None,
            strict=False,
        )
    for node in program.graph.nodes:
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            if path.startswith("steps."):
                mark(node, graph.nodes[int(path.split(".")[1])].name)
    return program


def kv_caches(graph: Graph) -> list[Value]:
    """The states that ET-VK's attention keeps to itself."""
    return [v for node in graph.nodes if node.op.name.startswith("llama.") for v in node.mutated]


def _varies(size: sizes.Size) -> bool:
    low, high = sizes.bounds(size)
    return low < high


def _dim(size: sizes.Size) -> Any:
    low, high = sizes.bounds(size)
    return torch.export.Dim.AUTO(min=low, max=high)


def usual_value(symbol: sizes.Bounded) -> int:
    """A dim at its largest, or a scalar as near 0 as it may be."""
    return symbol.max if isinstance(symbol, sizes.Dim) else min(max(0, symbol.min), symbol.max)


def _example_sizes(graph: Graph) -> dict[str, int]:
    """The usual values, with the dims made smaller until the graph's conditions hold."""
    scalars = {name: usual_value(s) for name, s in graph.symbols.items()}
    conditions = [
        condition
        for node in graph.nodes
        for condition, _ in node.conditions
        if sizes.symbols_in(condition) & set(graph.dims.values())
    ]

    def candidates() -> Iterator[dict[str, int]]:
        longest = max((dim.max for dim in graph.dims.values()), default=0)
        for step in range(min(longest, 4096) + 1):
            yield scalars | {name: max(d.max - step, d.min) for name, d in graph.dims.items()}

    valid = (n for n in candidates() if all(sizes.evaluate(c, n) for c in conditions))
    return next(valid, next(candidates()))


def empty_example(value: Value, numbers: Mapping[str, int]) -> torch.Tensor:
    """Export reads no elements, so the memory is never touched."""
    shape = sizes.evaluate_shape(value.shape, numbers) if value.is_tensor else (1,)
    return torch.empty(shape, dtype=value.dtype)


def _traced(size: Any, symbols: Mapping[str, Any]) -> Any:
    """A size or a condition, computed from the symbolic ints that export is tracing."""
    if not isinstance(size, sympy.Basic):
        return size
    if size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return symbols[size.name]
    parts = [_traced(part, symbols) for part in size.args]
    if isinstance(size, sympy.Rel):
        return _RELATIONS[size.rel_op](*parts)
    if size.is_Pow:
        return math.prod(parts[:1] * parts[1])
    combine = {
        sympy.Add: operator.add,
        sympy.Mul: operator.mul,
        sizes.Quotient: operator.floordiv,
        sizes.Minimum: torch.sym_min,
        sizes.Maximum: torch.sym_max,
    }[size.func]
    return functools.reduce(combine, parts)


def is_identity(node: Node) -> bool:
    """Whether its result is its input again. The exporter drops such nodes."""
    if node.op not in COPIES and node.op.short_name not in ("view", "expand", "reshape"):
        return False
    source, result = node.inputs[0], node.outputs[0]
    return (source.shape, source.dtype) == (result.shape, result.dtype)


class _Step(torch.nn.Module):
    """One node as ExecuTorch's own op. Being a module, it leaves its name on what it exports."""

    def __init__(self, node: Node, decomposed: bool) -> None:
        super().__init__()
        self.node, self.decomposed = node, decomposed

    def forward(self, arguments: dict[str, Any]) -> Any:
        op = self.node.op
        if op in (ITEM, SELECT_AS_SYMINT):
            x, *place = arguments.values()
            return (x.select(*place[:2]) if op is SELECT_AS_SYMINT and x.dim() else x).item()
        try:
            overload = torch_op(op.name)
        except AttributeError:  # the lab's own op, or a custom one
            overload = None
        plain = op is VIEW or op.name.startswith("dim_order_ops.")
        if overload is None or plain or self.decomposed:
            return op.call(arguments)
        if arguments.get("target_dtype", 0) is None:  # a delegate stores no dtype arguments
            arguments |= {"target_dtype": torch.int8, "zero_point_dtype": torch.int8}
        if arguments.get("seq_len", 0) is None:
            arguments["seq_len"] = arguments["q"].shape[1]
        if op.name == "et_vk.rms_norm.default" and arguments["weight"] is None:
            return op.call(arguments)
        declared = overload._schema.arguments
        args = [a for p, a in zip(declared, arguments.values(), strict=False) if not p.kwarg_only]
        kwargs = {
            p.name: arguments[p.name] for p in declared if p.kwarg_only and p.name in arguments
        }
        return overload(*args, **kwargs)


class _Replay(torch.nn.Module):
    def __init__(self, graph: Graph, decomposed: Collection[str]) -> None:
        super().__init__()
        self.source, self.written = graph, graph.written
        self.steps = torch.nn.ModuleList(_Step(n, n.name in decomposed) for n in graph.nodes)
        used = dict.fromkeys([*(v for node in graph.nodes for v in node.inputs), *graph.outputs])
        caches = kv_caches(graph)
        self.persistent = {
            value: f"{'cache' if value in caches else value.kind}{index}"
            for index, value in enumerate(used)
            if value.kind in ("constant", "state")
        }
        for value, name in self.persistent.items():
            self.register_buffer(name, _first_value(value))

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        # These are locals, since export warns of attributes that a call changes.
        tensors = {value: getattr(self, name) for value, name in self.persistent.items()}
        symbols: dict[str, Any] = {}
        for value, given in zip(self.source.inputs, inputs, strict=True):
            tensors[value] = given
            _learn(value, given if value.is_tensor else given[0].item(), symbols)

        def concrete(argument: object) -> Any:
            if isinstance(argument, Value):
                return tensors[argument] if argument.is_tensor else _traced(argument.size, symbols)
            return _traced(argument, symbols)

        for node, step in zip(self.source.nodes, self.steps, strict=True):
            for condition, _ in node.conditions:
                unknown = {symbol.name for symbol in sizes.symbols_in(condition)} - symbols.keys()
                if not unknown:
                    torch._check(_traced(condition, symbols))
            if node.op.lower is on_host and not node.defines_symbol:
                continue
            arguments = map_arguments(concrete, node.arguments)
            result = tensors[node.inputs[0]] if is_identity(node) else step(arguments)
            listed = node.returns_list and node.outputs
            for value, made in zip(node.outputs, result if listed else [result], strict=False):
                if node.defines_symbol:
                    _learn(value, made, symbols)
                if value.is_tensor:
                    tensors[value] = made.clone() if self._may_alias(node, value) else made
        return [_typed(concrete(value), value) for value in self.source.outputs]

    def _may_alias(self, node: Node, result: Value) -> bool:
        """Values of a graph share nothing, but in PyTorch a write would show through a view."""
        is_view = node.op.view is not None or node.op in COPIES
        return is_view and not self.written.isdisjoint((*node.inputs, result))


def _typed(result: Any, value: Value) -> Any:
    return result.to(value.dtype) if value.is_tensor and result.dtype != value.dtype else result


def _first_value(value: Value) -> torch.Tensor:
    if value.data is None:
        return torch.zeros(sizes.evaluate_shape(value.shape, {}), dtype=value.dtype)
    return value.data.clone() if value.kind == "state" else value.data.contiguous()


def _learn(value: Value, traced: Any, symbols: dict[str, Any]) -> None:
    """Take the symbols in a value's sizes from the tensor or the integer that stands for it."""
    pairs = (
        zip(value.shape, traced.shape, strict=True) if value.is_tensor else [(value.size, traced)]
    )
    for size, number in pairs:
        unknown = [symbol for symbol in sizes.symbols_in(size) if symbol.name not in symbols]
        if len(unknown) == 1:  # a plain symbol, or a size such as 2 * S + 1
            symbol = unknown[0]
            base, next_up = (_traced(size, {**symbols, symbol.name: at}) for at in (0, 1))
            found = number if size == symbol else (number - base) // (next_up - base)
            symbols[symbol.name] = found
            if symbol.min > -sizes.INT_MAX:
                torch._check(found >= symbol.min)
            if symbol.max < sizes.INT_MAX:
                torch._check(found <= symbol.max)
        elif not unknown and not isinstance(size, int):
            torch._check(number == _traced(size, symbols))
