"""Declares an exported program's inputs, weights and state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from ...base import sizes
from ...base.errors import LabError
from ...base.overlap import overlaps
from ...base.sizes import INT_MAX, Dim, Size
from ...graph.graph import Graph
from ...graph.nodes import leaves
from .dynamic import default_bound, linear_form
from .guards import Assumptions, conditions_for, require, stored_guards
from .snapshot import tensor_key

_LARGEST_USEFUL_BOUND = 1 << 16  # beyond it, an inferred bound only keeps an index from overflowing


class Example(NamedTuple):
    """One of the user's inputs."""

    name: str
    data: Any
    sizes: dict[int, Size]
    """The sizes that the user named, by axis."""


def declare_inputs(
    graph: Graph,
    program: ExportedProgram,
    examples: Sequence[Example],
    tensor_name: Callable[[str, torch.Tensor], str],
    assumed: Assumptions,
) -> list[tuple[Any, Any]]:
    """For each placeholder, its spec, and its value, its size or the Python object that it is."""
    signature = program.graph_signature
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    places = list(zip(signature.input_specs, nodes, strict=True))
    users = [node for spec, node in places if spec.kind.name == "USER_INPUT"]
    symbols = _Symbols(graph, program)
    for node, example in zip(users, examples, strict=True):
        symbols.name(node.meta.get("val"), example)
    values = {
        node: symbols.declare(node.meta.get("val"), example)
        for node, example in zip(users, examples, strict=True)
    }
    fakes = [node.meta.get("val") for node in users]
    symbols.require_guards(assumed, stored_guards(program, assumed.stored, fakes))

    tensors = {**program.state_dict, **program.constants}
    mutations = (s for s in signature.output_specs if "MUTATION" in s.kind.name)
    written = {tensor_key(tensors[s.target]) for s in mutations if s.target in tensors}
    shared: dict[Any, Any] = {}
    for spec, node in places:
        if node in values or spec.kind.name == "TOKEN":
            continue
        data = tensors.get(spec.target)
        if isinstance(data, torch.Generator) and node.users:
            raise LabError(
                "A graph cannot hold a torch.Generator. Draw the numbers outside the model, and "
                "pass them as an input."
            )
        if not isinstance(data, torch.Tensor) or data.is_meta or data.layout != torch.strided:
            if node.users:
                raise LabError(
                    f"{spec.target!r} must be a dense tensor with data. Load the weights first."
                )
            continue
        key = tensor_key(data)
        if key not in shared:
            name = graph.unique_name(tensor_name(str(spec.target), data))
            shared[key] = (
                graph.state(name, data.shape, data.dtype, data if data.any() else None)
                if key in written
                else graph.constant(name, data)
            )
        values[node] = shared[key]
    used = {
        tensor_key(tensors[s.target]): tensors[s.target]
        for s, node in places
        if node.users and node in values and s.target in tensors
    }
    for key in written & used.keys():
        for other in used.keys() - {key}:
            if overlaps(used[key], used[other]):
                raise LabError(
                    f"The model writes to {shared[key].name!r}, which shares memory with "
                    f"{shared[other].name!r}. Keep one of them, and take the view inside forward."
                )
    return [(spec, values.get(node)) for spec, node in places]


class _Symbols:
    """Gives export's symbols the user's names, or else names of their own, and bounds."""

    def __init__(self, graph: Graph, program: ExportedProgram) -> None:
        self._graph, self._ranges = graph, program.range_constraints
        self._ours: dict[Any, Size] = {}
        self._unchecked: set[Any] = set()
        """Export proves its guards for named dims. For these it merely assumes them."""
        self._environment: Any = None
        results = leaves([node.meta.get("val") for node in program.graph.nodes])
        lengths = (size for x in results if isinstance(x, torch.Tensor) for size in x.shape)
        symbolic: list[Any] = [size for size in lengths if not isinstance(size, int)]
        self._lengths = sizes.symbols_in(*{size.node.expr for size in symbolic})
        """Export reasons as if these were at least 2."""
        self._hints: dict[Any, int] = {}

    def name(self, fake: Any, example: Example) -> None:
        for axis, size in example.sizes.items() if isinstance(fake, torch.Tensor) else ():
            theirs = fake.shape[axis]
            if isinstance(theirs, torch.SymInt) and (form := linear_form(theirs.node.expr)):
                symbol, factor, offset = form
                self._ours.setdefault(symbol, sizes.divide(size - offset, factor))

    def declare(self, fake: Any, example: Example) -> Any:
        graph = self._graph
        for size in fake.shape if isinstance(fake, torch.Tensor) else [fake]:
            if isinstance(size, torch.SymInt) and (form := linear_form(size.node.expr)):
                self._hints[form[0]] = (int(size.node.hint or 2) - form[2]) // form[1]
                self._environment = size.node.shape_env
        dims = {dim.name for dim in sizes.symbols_in(*self._ours.values())}
        name = graph.unique_name(example.name + ("_" if example.name in dims else ""))
        if isinstance(fake, torch.Tensor):
            shape = [
                example.sizes.get(axis) or self._size(size, f"{name}_dim{axis}")
                for axis, size in enumerate(fake.shape)
            ]
            value = graph.input(name, shape, fake.dtype)
            value.data = None if example.data is None else example.data.detach().cpu()
            return value
        if isinstance(fake, torch.SymInt) and fake.node.expr.is_number:
            fake = int(fake.node.expr)
        if not isinstance(fake, torch.SymInt) and (type(fake) is not int or abs(fake) > INT_MAX):
            return fake
        if isinstance(fake, int):
            value = graph.scalar(name)
            advice = f"to let it vary, trace with dynamic_shapes={{{name!r}: lab.Dim(...)}}"
            message = f"the model was traced for {name} = {fake}; {advice}"
            require(graph, f"{name}.fixed", sympy.Eq(value.size, fake), message)
            value.data = torch.tensor(fake)
            return fake
        symbol, ends = fake.node._expr, self._ranges.get(fake.node._expr)
        low, high = sizes.bounds(example.sizes.get(0, sizes.Bounded(name)))
        if ends is not None:
            lower = 1 if ends.lower == 2 and symbol in self._lengths else ends.lower
            low, high = int(max(lower, low)), int(min(ends.upper, high))
        value = graph.scalar(name, high, low)
        value.data = None if example.data is None else torch.tensor(example.data)
        self._unchecked.add(symbol)
        self._ours.setdefault(symbol, value.size)
        return value.size

    def _size(self, size: Any, name: str) -> Size:
        if isinstance(size, int):
            return size
        for symbol in sorted(size.node.expr.free_symbols - self._ours.keys(), key=str):
            ends = self._ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
            name = self._graph.unique_name(name)
            low = 1 if ends.lower <= 2 else int(ends.lower)
            bounded = ends.upper <= _LARGEST_USEFUL_BOUND
            high = int(ends.upper) if bounded else default_bound(name, size.node.hint or 0, low)
            self._ours[symbol] = Dim(name, int(min(high, ends.upper)), low)
            self._unchecked.add(symbol)
            name += "_"
        return sizes.substitute(size.node.expr, self._ours)

    def require_guards(self, assumed: Assumptions, stored: Sequence[Any]) -> None:
        """Require what export and the model assumed of the sizes, or list it as doubtful."""
        guards = [g.expr for g in getattr(self._environment, "guards", ())]
        guards = [guard for guard in guards if guard.free_symbols & self._unchecked]
        doubtful = []
        for guard in dict.fromkeys((*stored, *assumed.branches, *guards)):
            if not guard.free_symbols <= self._ours.keys():
                continue
            conditions = conditions_for(guard, self._ours, self._hints)
            # Libraries test for a single token to skip a mask, and both ways may well agree.
            if guard in assumed.branches:
                needed = assumed.doubtful is None or not self._excludes_one(guard)
                assumed.tested += [] if needed else conditions
            else:
                needed = guard in stored or not self._is_incidental(guard)
            for condition in conditions:
                if needed:
                    require(self._graph, "assumption", condition)
                else:
                    doubtful.append(condition)
        for value in self._graph.inputs:
            given = value.data.shape if value.is_tensor and value.data is not None else [value.data]
            for size, length in zip(value.shape or [value.size], given, strict=False):
                if size is not None and length is not None and (form := linear_form(size)):
                    assumed.examples[form[0].name] = (int(length) - form[2]) // form[1]
        lengths = sizes.symbols_in(*(self._ours.get(symbol, 0) for symbol in self._lengths))
        doubtful += [sympy.Ne(size, n) for size in sorted(lengths, key=str) for n in (0, 1)]
        if assumed.doubtful is not None:
            assumed.doubtful += (c for c in dict.fromkeys(doubtful) if sizes.decided(c) is None)

    def _is_incidental(self, guard: Any) -> bool:
        """Export asks whether a length is 1, or equals another, mostly to work out strides."""
        if not guard.free_symbols & self._lengths or guard.atoms(sympy.Function):
            return False
        return isinstance(guard, sympy.Ne) or self._excludes_one(guard)

    def _excludes_one(self, guard: Any) -> bool:
        if not isinstance(guard, sympy.Rel) or not guard.free_symbols & self._lengths:
            return False
        return (guard.canonical.rel_op, guard.canonical.rhs) in (("!=", 1), (">=", 2), (">", 1))
