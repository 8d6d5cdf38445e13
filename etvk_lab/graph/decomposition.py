"""Spells an ATen op that has no kernel with ops that have one, as PyTorch defines it."""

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

from ..base.errors import LabError
from ..ops import registry
from ..ops.registry import Op, Spec, Unknown
from .arguments import bind
from .fakes import Bridge, Conditions, Frozen, freeze, on_fakes
from .graph import Graph
from .nodes import Value, leaves, map_arguments, with_sizes

aten = torch.ops.aten
# Values are logically contiguous and never change, so these have nothing to do within a recipe.
_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_MOST_PIECES = 4096


@dataclass(frozen=True, eq=False)
class _Slot:
    """A tensor within a recipe: an argument, or a piece's result."""

    spec: Spec


@dataclass(frozen=True)
class _Piece:
    op: Op
    arguments: dict[str, Any]
    results: list[_Slot]


@dataclass
class _Recipe:
    inputs: list[_Slot]
    pieces: list[_Piece] = field(default_factory=list)
    result: Any = None
    conditions: Conditions = field(default_factory=list)


def can_decompose(op: Op, arguments: dict[str, Any]) -> bool:
    """Whether the op lacks a kernel, and all its pieces have one."""
    return _is_candidate(op) and _recipe(op, freeze(with_sizes(arguments))) is not None


def add_pieces(graph: Graph, name: str, op: Op, arguments: dict[str, Any]) -> Any:
    """Add the call as nodes named `<name>.<piece>`. A result may be one of its arguments."""
    arguments = with_sizes(arguments)
    if op.lower:
        label = graph.unique_name(f"{name}.{op.short_name.strip('_')}")
        return graph.add_node(op, *op.split(arguments), label)
    recipe = _recipe(op, freeze(arguments))
    assert recipe is not None
    tensors = (a for a in leaves(arguments) if isinstance(a, Value | torch.Tensor))
    values = dict(zip(recipe.inputs, tensors, strict=True))

    def filled(argument: Any) -> Any:
        return map_arguments(lambda a: values[a] if isinstance(a, _Slot) else a, argument)

    first = len(graph.nodes)
    for piece in recipe.pieces:
        results = add_pieces(graph, name, piece.op, filled(piece.arguments))
        values.update(zip(piece.results, leaves(results), strict=False))
    for node in graph.nodes[first : first + 1]:
        node.conditions += tuple(recipe.conditions)
    return filled(recipe.result)


def _is_candidate(op: Op) -> bool:
    """An op that the registry refuses by name stays whole, and so does one from elsewhere."""
    return op.name.startswith("aten.") and op.name not in registry.REGISTRY


_in_progress: set[Op] = set()


@functools.lru_cache(maxsize=4096)
def _recipe(op: Op, arguments: Frozen) -> _Recipe | None:
    """The first of PyTorch's definitions whose pieces have kernels, or recipes of their own."""

    def usable(piece: _Piece) -> bool:
        if piece.op.lower:
            return True
        if piece.op in _in_progress or not _is_candidate(piece.op):
            return False
        specs = map_arguments(_stand_in, piece.arguments)
        return _recipe(piece.op, freeze(specs)) is not None

    _in_progress.add(op)
    try:
        for definition, dispatcher in _definitions(op.reference):
            record = functools.partial(_record, op, definition, dispatcher)
            try:
                recipe, conditions = on_fakes(arguments, record)
            except Exception:  # PyTorch has many ways to say that a definition does not apply
                continue
            if not _fixes_a_size(conditions) and all(map(usable, recipe.pieces)):
                recipe.conditions = conditions
                return recipe
    finally:
        _in_progress.discard(op)
    return None


def _stand_in(argument: Any) -> Any:
    return Value("", *argument.spec, "node") if isinstance(argument, _Slot) else argument


def _fixes_a_size(conditions: Conditions) -> bool:
    return any(
        isinstance(c, sympy.Eq) and len(c.free_symbols) == 1 and not c.atoms(sympy.Function)
        for c, _ in conditions
    )


def _definitions(overload: Any) -> Iterator[tuple[Callable[..., Any], Any]]:
    """C++ composites come first, as their pieces are the largest; not all take symbolic sizes."""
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
) -> _Recipe:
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
        self._recipe = _Recipe([self._new_slot(tensor) for tensor in inputs])

    def _new_slot(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(self._bridge.spec(tensor))
        if any(isinstance(size, Unknown) for size in slot.spec.shape):
            raise LabError("a shape depends on the data")
        self._slots[id(tensor)] = tensor, slot  # holding the tensor keeps its id its own
        return slot

    def _describe(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            if id(argument) in self._slots:
                return self._slots[id(argument)][1]
            if type(argument) is torch.Tensor:  # a constant of the definition
                return argument
            raise LabError("a tensor comes from no piece")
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
            self._recipe.pieces.append(_Piece(op, bind(op, args[:2], {}), []))
        else:
            op = registry.from_torch(aten.clone.default if func in _IDENTITIES else func)
            slots = list(map(self._new_slot, tensors))
            self._recipe.pieces.append(_Piece(op, bind(op, args, kwargs), slots))
        return result

    def finish(self, result: Any) -> _Recipe:
        """The recipe, without the pieces that nothing needs."""
        recipe = self._recipe
        recipe.result = map_arguments(self._describe, result)
        needed = {slot for slot in leaves(recipe.result) if isinstance(slot, _Slot)}
        pieces = []
        for piece in reversed(recipe.pieces):
            if piece.op.mutates or not needed.isdisjoint(piece.results):
                needed.update(a for a in leaves(piece.arguments) if isinstance(a, _Slot))
                pieces.append(piece)
        if len(pieces) > _MOST_PIECES:
            raise LabError("it has too many pieces")
        recipe.pieces = pieces[::-1]
        return recipe
