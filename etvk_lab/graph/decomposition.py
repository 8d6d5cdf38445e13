"""Decomposes an ATen op that has no kernel into ops that have one, as PyTorch defines it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from ..base import sizes
from ..base.errors import LabError
from ..ops import registry
from ..ops.registry import Op, Spec, Unknown
from .arguments import bind
from .fakes import Bridge, Conditions, Frozen, freeze, on_fakes, thaw
from .graph import Graph
from .inference import infer
from .nodes import Value, leaves, map_arguments, with_sizes

aten = torch.ops.aten
# Values are logically contiguous and never change, so a decomposition can leave these out.
_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_MAX_CALLS = 4096


@dataclass(frozen=True, eq=False)
class _Slot:
    """A tensor within a decomposition: an argument, or a call's result."""

    spec: Spec


@dataclass(frozen=True)
class _Call:
    op: Op
    arguments: dict[str, Any]
    results: list[_Slot]


@dataclass
class _Decomposition:
    inputs: list[_Slot]
    calls: list[_Call] = field(default_factory=list)
    result: Any = None
    conditions: Conditions = field(default_factory=list)


def can_decompose(op: Op, arguments: dict[str, Any]) -> bool:
    """Whether the op lacks a kernel, and all its calls have one."""
    return _is_candidate(op) and _decomposition(op, freeze(with_sizes(arguments))) is not None


def add_decomposed(graph: Graph, name: str, op: Op, arguments: dict[str, Any]) -> Any:
    """Add the call as nodes named `<name>.<call>`. A result may be one of its arguments."""
    arguments = with_sizes(arguments)
    if op.lower:
        label = graph.unique_name(f"{name}.{op.short_name.strip('_')}")
        return graph.add_node(op, *op.split(arguments), label)
    decomposition = _decomposition(op, freeze(arguments))
    assert decomposition is not None
    tensors = (a for a in leaves(arguments) if isinstance(a, Value | torch.Tensor))
    values = dict(zip(decomposition.inputs, tensors, strict=True))

    def filled(argument: object) -> Any:
        return map_arguments(lambda a: values[a] if isinstance(a, _Slot) else a, argument)

    first = len(graph.nodes)
    for call in decomposition.calls:
        results = add_decomposed(graph, name, call.op, filled(call.arguments))
        values.update(zip(call.results, leaves(results), strict=False))
    for node in graph.nodes[first : first + 1]:
        node.conditions += tuple(decomposition.conditions)
    return filled(decomposition.result)


def _is_candidate(op: Op) -> bool:
    """An op that the registry refuses by name stays whole, and so does one from elsewhere."""
    return op.name.startswith("aten.") and op.name not in registry.REGISTRY


_in_progress: set[Op] = set()


@functools.lru_cache(maxsize=4096)
def _decomposition(op: Op, arguments: Frozen) -> _Decomposition | None:
    """The first of PyTorch's definitions whose ops all have kernels, or decompose in turn."""

    def usable(call: _Call) -> bool:
        specs = map_arguments(_stand_in, call.arguments)
        if call.op.lower:
            return _results(call.op, specs) is not None  # its shape rule may be the stricter
        if call.op in _in_progress or not _is_candidate(call.op):
            return False
        return _decomposition(call.op, freeze(specs)) is not None

    _in_progress.add(op)
    try:
        for definition, dispatcher in _definitions(op.reference):
            record = functools.partial(_record, op, definition, dispatcher)
            try:
                decomposition, conditions = on_fakes(arguments, record)
            except Exception:  # PyTorch has many ways to say that a definition does not apply
                continue
            if _fixes_a_size(conditions) or not all(map(usable, decomposition.calls)):
                continue
            if _gives_the_results(decomposition, op, arguments):
                decomposition.conditions = conditions
                return decomposition
    finally:
        _in_progress.discard(op)
    return None


def _stand_in(argument: object) -> Any:
    if isinstance(argument, torch.Tensor):
        return Value("", tuple(argument.shape), argument.dtype, "constant", data=argument)
    if isinstance(argument, _Slot):
        argument = argument.spec
    return Value("", *argument, "node") if isinstance(argument, Spec) else argument


def _results(op: Op, arguments: dict[str, Any]) -> list[Any] | None:
    """What the op's shape rule gives, or None if it refuses the arguments."""
    try:
        results = infer(op, arguments)[0]
    except Exception:  # PyTorch reports a bad argument in many ways
        return None
    return list(results) if type(results) in (list, tuple) else [results]


def _gives_the_results(decomposition: _Decomposition, op: Op, arguments: Frozen) -> bool:
    """Some definitions return NotImplemented, or a stand-in for a result that training needs."""
    found = list(leaves(decomposition.result))
    if any(result is NotImplemented for result in found):
        return False
    wanted = _results(op, thaw(arguments, _stand_in)) or []
    return all(
        agree(ours.spec, theirs)
        for ours, theirs in zip(found, wanted, strict=False)
        if isinstance(ours, _Slot) and isinstance(theirs, Spec)
        if not any(isinstance(size, Unknown) for size in theirs.shape)
    )


def agree(first: Spec | Value, second: Spec | Value) -> bool:
    """Two rules may express one size in different ways, so this goes by the largest."""
    ours, theirs = ([*map(sizes.largest, value.shape)] for value in (first, second))
    return (ours, first.dtype) == (theirs, second.dtype)


def _fixes_a_size(conditions: Conditions) -> bool:
    return any(
        isinstance(c, sympy.Eq) and len(c.free_symbols) == 1 and not c.atoms(sympy.Function)
        for c, _ in conditions
    )


def _definitions(overload: Any) -> Iterator[tuple[Callable[..., Any], Any]]:
    """C++ composites come first, as their calls are the largest; not all take symbolic sizes."""
    if overload._can_decompose():
        yield overload, contextlib.nullcontext
        yield overload.decompose, enable_python_dispatcher
        yield overload.decompose, torch.inference_mode  # there, inner composites stay whole
    if overload._schema.is_mutable:  # it becomes its functional form, and an assignment
        yield overload, enable_python_dispatcher
    from torch._decomp import decomposition_table

    if overload in decomposition_table:
        yield decomposition_table[overload], enable_python_dispatcher


def _record(
    op: Op, definition: Any, dispatcher: Any, arguments: dict[str, Any], bridge: Bridge
) -> _Decomposition:
    tensors = [a for a in leaves(arguments) if isinstance(a, torch.Tensor)]
    written = list(leaves([arguments[name] for name in op.mutates]))
    recorder = _Recorder(bridge, tensors, written)
    args, kwargs = op.split(arguments)
    # Definitions in Python do not always take the schema's keywords, even as None.
    kwargs = {name: item for name, item in kwargs.items() if item is not None}
    # With oneDNN on, a definition may choose one of its opaque ops.
    with torch.no_grad(), _without_onednn(), dispatcher(), recorder:
        result = torch.func.functionalize(definition)(*args, **kwargs)
    if written and all(r.alias_info for r in registry.torch_op(op.name)._schema.returns):
        result = written[0] if len(written) == 1 else written
    return recorder.finish(result)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


class _Recorder(TorchDispatchMode):
    def __init__(self, bridge: Bridge, inputs: list[torch.Tensor], written: list[Any]) -> None:
        super().__init__()
        self._bridge, self._written = bridge, set(map(id, written))
        self._slots: dict[int, tuple[torch.Tensor, _Slot]] = {}
        self._decomposition = _Decomposition([self._new_slot(tensor) for tensor in inputs])

    def _new_slot(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(self._bridge.spec(tensor))
        if any(isinstance(size, Unknown) for size in slot.spec.shape):
            raise LabError("a shape depends on the data")
        self._slots[id(tensor)] = tensor, slot  # holding the tensor keeps its id its own
        return slot

    def _describe(self, argument: object) -> Any:
        if isinstance(argument, torch.Tensor):
            if id(argument) in self._slots:
                return self._slots[id(argument)][1]
            if type(argument) is torch.Tensor:  # a constant of the definition
                return argument
            raise LabError("a tensor comes from no call")
        if isinstance(argument, torch.SymInt):
            return self._bridge.from_torch(argument)
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            raise LabError("only integers can depend on a size")
        return argument

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with enable_python_dispatcher():
            result = func(*args, **(kwargs or {}))
        tensors = [item for item in leaves(result) if isinstance(item, torch.Tensor)]
        if not tensors:
            if torch.Tag.data_dependent_output in func.tags:
                raise LabError("the host needs a tensor's value")
            return result
        if func is aten.as_strided.default and not args[0].is_contiguous():
            raise LabError("it depends on where elements lie in memory")
        target = id(args[0]) if args else None
        args, kwargs = map_arguments(self._describe, [args, kwargs or {}])
        if func in _IDENTITIES and isinstance(args[0], _Slot):
            self._slots[id(result)] = result, args[0]
        elif func._schema.is_mutable:
            # A functional form ends with a copy to each argument that it wrote, and has no others.
            if func is not aten.copy_.default or target not in self._written:
                raise LabError("it writes in place")
            op = registry.REGISTRY["lab.assign.default"]
            self._decomposition.calls.append(_Call(op, bind(op, args[:2], {}), []))
        else:
            op = registry.from_torch(aten.clone.default if func in _IDENTITIES else func)
            slots = list(map(self._new_slot, tensors))
            self._decomposition.calls.append(_Call(op, bind(op, args, kwargs), slots))
        return result

    def finish(self, result: Any) -> _Decomposition:
        """The decomposition, without the calls that nothing needs."""
        decomposition = self._decomposition
        decomposition.result = map_arguments(self._describe, result)
        needed = {slot for slot in leaves(decomposition.result) if isinstance(slot, _Slot)}
        calls = []
        for call in reversed(decomposition.calls):
            if call.op.mutates or not needed.isdisjoint(call.results):
                needed.update(a for a in leaves(call.arguments) if isinstance(a, _Slot))
                calls.append(call)
        if len(calls) > _MAX_CALLS:
            raise LabError("it has too many calls")
        decomposition.calls = calls[::-1]
        return decomposition
