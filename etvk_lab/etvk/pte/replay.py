"""A graph as a PyTorch module in ExecuTorch's own ops, which `torch.export` can take."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ...base import dtypes, sizes
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, map_arguments
from ...ops.attention import CUSTOM_SDPA, SDPA_WITH_KV_CACHE, UPDATE_CACHE, CacheCall
from ...ops.copies import COPIES
from ...ops.registry import OP_LIBRARIES, torch_op
from ...ops.scalars import ITEM, SELECT_AS_SYMINT, on_host
from ...ops.views import VIEW
from . import forms
from .settings import Settings, names_of
from .toolchain import fault_of, mark

_RELATIONS = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt},
    **{"<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
# In a buffer or on the CPU, these would add up halves as halves.
_SUMS_HALVES = ("softmax", "log_softmax", "safe_softmax", "var", "std", "var_mean", "std_mean")
aten = torch.ops.aten
# Python's shifts export as ops that have no kernel, and that nothing decomposes.
_WITH_KERNELS = {
    aten.__lshift__.Scalar: aten.bitwise_left_shift.Tensor_Scalar,
    aten.__lshift__.Tensor: aten.bitwise_left_shift.Tensor,
    aten.__rshift__.Scalar: aten.bitwise_right_shift.Tensor_Scalar,
    aten.__rshift__.Tensor: aten.bitwise_right_shift.Tensor,
}


def export_graph(graph: Graph, settings: Settings) -> ExportedProgram:
    """Dims stay dynamic, state becomes buffers, and a scalar becomes an int64 tensor of shape [1].

    The runtime holds an int input to the value that it was exported with, hence the tensor.
    A buffer's name starts with "constant", "state" or, for a KV cache, "cache".
    """
    if not settings.verbatim:
        graph = graph.derive([forms.spelled_out(node) for node in graph.nodes], graph.outputs)
    if not any(_is_plain(node, settings) for node in graph.nodes if node.op is UPDATE_CACHE):
        graph = forms.with_joined_cache_writes(graph)
    namespaces = {node.op.name.partition(".")[0] for node in graph.nodes}
    for namespace in (namespaces | {"et_vk"}) & OP_LIBRARIES.keys():  # et_vk brings quantisation
        importlib.import_module(OP_LIBRARIES[namespace])
    numbers = example_sizes(graph)
    examples = tuple(_empty_example(value, numbers) for value in graph.inputs)
    dynamic = tuple(
        {axis: _dim(size) for axis, size in enumerate(value.shape) if _varies(size)}
        for value in graph.inputs
    )
    # Otherwise PyTorch narrows a dim to exclude 1, or the length of a table that it slices.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(
            _Replay(graph, settings),
            examples,
            dynamic_shapes=(dynamic,) if any(dynamic) else None,
            strict=False,
        )
    for node in program.graph.nodes:
        node.target = _WITH_KERNELS.get(node.target, node.target)
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            if path.startswith("steps."):
                mark(node, graph.nodes[int(path.split(".")[1])].name)
    program.graph_module.recompile()
    return program


def kv_caches(graph: Graph) -> list[Value]:
    """The states that ET-VK's attention keeps to itself."""
    nodes = forms.cached_attentions(forms.with_joined_cache_writes(graph))
    return [cache for node in nodes for cache in node.mutated]


def _is_plain(node: Node, settings: Settings) -> bool:
    is_named = node.name in settings.plain or _is_named(node, settings.decompose)
    return is_named or bool(settings.reason_for_cpu(node.name, node.op.name))


def _is_named(node: Node, names: Sequence[str]) -> bool:
    return any(name in names for name in names_of(node))


def has_plain_form(node: Node) -> bool:
    """Whether it can be written in other ops than at first."""
    is_own = node.op.name.partition(".")[0] in (*OP_LIBRARIES, "torchao", "quantized_decomposed")
    has_form = forms.is_plain_attention(node) or forms.is_product_of_activations(node)
    return is_own or has_form or node.op.short_name == "hardswish"


def _varies(size: sizes.Size) -> bool:
    low, high = sizes.bounds(size)
    return low < high


def _dim(size: sizes.Size) -> Any:
    low, high = sizes.bounds(size)
    return torch.export.Dim.AUTO(min=low, max=high)


def _usual_value(symbol: sizes.Bounded) -> int:
    """A dim at its largest, or a scalar as near 0 as it may be."""
    return symbol.max if isinstance(symbol, sizes.Dim) else min(max(0, symbol.min), symbol.max)


def example_sizes(graph: Graph) -> dict[str, int]:
    """The usual values, with the dims made smaller until the graph's conditions hold."""
    scalars = {name: _usual_value(s) for name, s in graph.symbols.items()}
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


def _empty_example(value: Value, numbers: Mapping[str, int]) -> torch.Tensor:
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

    def __init__(self, node: Node, settings: Settings, owns_caches: bool) -> None:
        super().__init__()
        self.node, self.verbatim, self.owns_caches = node, settings.verbatim, owns_caches
        self.plain = _is_plain(node, settings)
        half = settings.half or any(value.dtype == torch.float16 for value in node.inputs)
        self.lowest = -dtypes.HALF_MAX if half else torch.finfo(torch.float32).min
        self.parts = _is_named(node, settings.decompose) and forms.decomposed(node)
        sums_halves = node.op.short_name.lstrip("_") in _SUMS_HALVES and not settings.verbatim
        self.widens = (sums_halves or _is_named(node, settings.in_fp32)) and not node.mutated

    def forward(self, arguments: dict[str, Any]) -> Any:
        if not self.widens:
            return self._result(arguments)
        result = self._result(map_arguments(_widened, arguments))
        listed = result if self.node.returns_list else [result]
        narrowed = list(map(_typed, listed, self.node.outputs))
        return narrowed if self.node.returns_list else narrowed[0]

    def _result(self, arguments: dict[str, Any]) -> Any:
        node, op = self.node, self.node.op
        if op in (ITEM, SELECT_AS_SYMINT):
            x, *place = arguments.values()
            return (x.select(*place[:2]) if op is SELECT_AS_SYMINT and x.dim() else x).item()
        if op is UPDATE_CACHE:
            return forms.write_cache(**arguments)
        if self.owns_caches and not self.verbatim:
            return forms.etvk_cached_attention(CacheCall(**arguments))
        if op in (CUSTOM_SDPA, SDPA_WITH_KV_CACHE) and not self.owns_caches:
            return forms.plain_cached_attention(CacheCall(**arguments), not self.plain, self.lowest)
        if not self.verbatim and forms.is_plain_attention(node):
            return forms.sdpa(arguments, not self.plain, self.lowest)
        if form := self.parts or forms.form_of(node, self.plain, self.verbatim):
            return form(*arguments.values())
        result = self._own_op(arguments)
        if op.short_name == "linear_q4gsw":  # its weights were padded
            result = result[..., : node.outputs[0].shape[-1]]
        is_one_tensor = isinstance(result, torch.Tensor) and len(node.outputs) == 1
        differs = is_one_tensor and result.dtype != node.outputs[0].dtype
        return result.to(node.outputs[0].dtype) if differs else result

    def _own_op(self, arguments: dict[str, Any]) -> Any:
        op = self.node.op
        try:
            overload = torch_op(op.name)
        except AttributeError:  # the lab's own op, or a custom one
            return op.call(arguments)
        if op is VIEW or op.name.startswith("dim_order_ops.") or self.plain:
            return op.call(arguments)
        if op.name == "et_vk.rms_norm.default" and arguments["weight"] is None:
            return op.call(arguments)
        declared = overload._schema.arguments
        # The lab's op may take more than ExecuTorch's. A dtype is applied to the result anyway.
        for name, extra in list(op.signature.parameters.items())[len(declared) :]:
            if name != "dtype" and arguments[name] is not extra.default:
                return op.call(arguments)
        if arguments.get("target_dtype", 0) is None:  # a delegate stores no dtype arguments
            arguments |= {"target_dtype": torch.int8, "zero_point_dtype": torch.int8}
        if arguments.get("seq_len", 0) is None:
            arguments["seq_len"] = arguments["q"].shape[1]
        args = [a for p, a in zip(declared, arguments.values(), strict=False) if not p.kwarg_only]
        kwargs = {
            p.name: arguments[p.name] for p in declared if p.kwarg_only and p.name in arguments
        }
        if op.name.startswith("quantized_decomposed."):  # a scale may be a number or a tensor
            overload = overload.overloadpacket
        return overload(*args, **kwargs)


class _Replay(torch.nn.Module):
    def __init__(self, graph: Graph, settings: Settings) -> None:
        super().__init__()
        self.source, self.written = graph, graph.written
        cached = [node for node in graph.nodes if node.op is SDPA_WITH_KV_CACHE]
        cached = cached if settings.verbatim else forms.cached_attentions(graph)
        cached = [node for node in cached if not _is_plain(node, settings)]
        caches = {cache for node in cached for cache in node.mutated}
        self.steps = torch.nn.ModuleList(_Step(n, settings, n in cached) for n in graph.nodes)
        used = dict.fromkeys([*(v for node in graph.nodes for v in node.inputs), *graph.outputs])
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

        taken = [
            x for value, x in tensors.items() if value.kind != "input" or value in self.written
        ]
        for node, step in zip(self.source.nodes, self.steps, strict=True):
            for condition, _ in node.conditions:
                unknown = {symbol.name for symbol in sizes.symbols_in(condition)} - symbols.keys()
                if not unknown:
                    torch._check(_traced(condition, symbols))
            if node.op.lower is on_host and not node.defines_symbol:
                continue
            arguments = map_arguments(concrete, node.arguments)
            for key, value in node.arguments.items() if node.mutated else ():
                if isinstance(value, Value) and value.is_tensor and value not in node.mutated:
                    # ExecuTorch writes the states last, each from a result that is its alone.
                    if any(arguments[key] is other for other in taken):
                        arguments[key] = _copy(arguments[key])
                    elif not node.outputs:
                        taken.append(arguments[key])
            try:
                result = tensors[node.inputs[0]] if is_identity(node) else step(arguments)
            except Exception as error:  # tracing fails in many ways
                raise fault_of(error, node.name) from None
            listed = node.returns_list and node.outputs
            for value, made in zip(node.outputs, result if listed else [result], strict=False):
                if node.defines_symbol:
                    _learn(value, made, symbols)
                if value.is_tensor:
                    tensors[value] = _copy(made) if self._may_alias(node, value) else made
        read = {value for node in self.source.nodes for value in node.inputs}
        shared = self.written | (self.persistent.keys() & read)
        return [
            _copy(tensors[value]) if value in shared else _typed(concrete(value), value)
            for value in self.source.outputs
        ]

    def _may_alias(self, node: Node, result: Value) -> bool:
        """Values of a graph share nothing, but in PyTorch a write would show through a view."""
        is_view = node.op.view is not None or node.op in COPIES
        return is_view and not self.written.isdisjoint((*node.inputs, result))


def _widened(argument: object) -> object:
    is_half = isinstance(argument, torch.Tensor) and argument.dtype in dtypes.HALVES
    return argument.float() if is_half else argument  # type: ignore[attr-defined]


def _typed(result: Any, value: Value) -> Any:
    return result.to(value.dtype) if value.is_tensor and result.dtype != value.dtype else result


def _copy(x: torch.Tensor) -> torch.Tensor:
    """The exporter drops a clone, and lets a view share its source's memory."""
    return x & x if x.dtype == torch.bool else x * 1


def _first_value(value: Value) -> torch.Tensor:
    if value.data is None:
        return torch.zeros(sizes.evaluate_shape(value.shape, {}), dtype=value.dtype)
    data = value.data.contiguous()
    is_part = data.untyped_storage().nbytes() != data.nbytes  # the exporter would write the whole
    return data.clone() if value.kind == "state" or is_part else data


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
