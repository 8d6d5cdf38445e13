"""What a graph holds, and how it is built. `graph.py` adds saving and drawing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import sympy
import torch

from ..base import sizes
from ..base.errors import ArgumentError, LabError, check_host_can_hold, host_memory, suggest
from ..base.options import Layout
from ..base.sizes import INT_MAX, Bounded, Dim
from ..ops.registry import Op, Spec, Unknown
from .arguments import as_tensor, bind, checked_shape, choices_for
from .inference import infer
from .nodes import Node, Value, leaves, map_arguments
from .origin import Origin


class BaseGraph:
    """Inputs, constants, state, and nodes in the order in which they run."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.values: dict[str, Value] = {}
        self.symbols: dict[str, Bounded] = {}
        """Dims, scalars and integers read from tensors, by name."""
        self.exported: dict[str, Layout] = {}
        """The layout that a `.pte` file gave each value."""
        self.delegates: dict[str, int | None] = {}
        """Which of a `.pte` file's Vulkan delegates held each node. None is ExecuTorch's CPU."""
        self.options: dict[str, Any] = {}
        """Defaults for the keywords of `compile`. They are saved with the graph."""
        self.saved_sizes: dict[str, int] = {}
        """Where a Workbench's sliders stood when it saved the graph."""
        self.source: Any = None
        """The `ExportedProgram` that a traced graph came from. It is never saved."""
        self.export_options: dict[str, Any] = {}
        """Defaults for the keywords of `to_pte` that `compile` lacks. They are not saved."""
        self.file: Any = None
        """The `.pte` method that a loaded graph came from. It is never saved."""
        self.origins: list[Origin] = []
        """The traced module, or the `.npz` beside the file, for `check`. They are never saved."""
        self._node_names: set[str] = set()
        self._counts: Counter[str] = Counter()

    @property
    def dims(self) -> dict[str, Dim]:
        return {name: symbol for name, symbol in self.symbols.items() if isinstance(symbol, Dim)}

    @property
    def states(self) -> list[Value]:
        return [value for value in self.values.values() if value.kind == "state"]

    @property
    def written(self) -> set[Value]:
        """The values that some node writes in place."""
        return {value for node in self.nodes for value in node.mutated}

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            raise LabError(f"The graph has no value named {name!r}.{suggest(name, self.values)}")
        return self.values[name]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        lines = [*map(repr, self.nodes), f"return {', '.join(v.name for v in self.outputs)}"]
        return "\n    ".join([f"Graph({inputs}):", *lines])

    # Declarations

    def input(
        self, name: str, shape: Sequence[sizes.Size], dtype: torch.dtype = torch.float32
    ) -> Value:
        """A tensor given at each call. A dim may be a `Dim`, or an expression such as `2 * S`."""
        value = Value(name, checked_shape(name, shape, dtype), dtype, "input")
        self.inputs.append(self._declare(value, sizes.symbols_in(*value.shape)))
        return value

    def scalar(self, name: str, max: int = INT_MAX, min: int = -INT_MAX) -> Value:
        """An int given at each call. It needs a `max` only if a tensor's size depends on it."""
        if not (
            isinstance(min, int) and isinstance(max, int) and -INT_MAX <= min <= max <= INT_MAX
        ):
            raise LabError(
                f"The scalar {name!r} needs 32-bit integers min <= max; got {min!r} and {max!r}."
            )
        symbol = Bounded(str(name), max, min)
        self.inputs.append(self._declare(Value(name, (), torch.int64, "input", symbol), {symbol}))
        return self.inputs[-1]

    def constant(self, name: str, data: object) -> Value:
        """A weight. The graph shares `data`'s memory: after changing that, compile again."""
        data = as_tensor(data, f"The constant {name!r}")
        return self._declare(Value(name, tuple(data.shape), data.dtype, "constant", data=data))

    def state(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        initial: Any = None,
    ) -> Value:
        """A tensor that lasts between calls. It starts as `initial`, or as zeros."""
        shape = checked_shape(name, shape, dtype)
        if sizes.symbols_in(*shape):
            raise LabError(
                f"The state {name!r} lasts between calls, so its shape cannot have a Dim."
            )
        if initial is not None:
            with host_memory(f"Make the state {name!r} smaller."):
                initial = as_tensor(initial, f"The initial value of {name!r}")
                check_host_can_hold(initial.shape, dtype.itemsize)
                initial = initial.to(dtype, copy=True)
            if initial.shape != shape:
                raise LabError(
                    f"The state {name!r} is {sizes.show_shape(shape)}, "
                    f"and its initial value is {sizes.show_shape(initial.shape)}."
                )
        return self._declare(Value(name, shape, dtype, "state", data=initial))

    def output(self, *values: Any) -> None:
        """Add results of the graph."""
        self.outputs += [self._own(value, "output") for value in leaves(values)]

    def _is_taken(self, name: str) -> bool:
        return name in self.values or name in self._node_names or name in self.symbols

    def _check_name(self, name: object, *also_taken: str) -> None:
        if not isinstance(name, str) or not name:
            raise LabError(f"A name must be a non-empty string; got {name!r}.")
        if self._is_taken(name) or name in also_taken:
            raise LabError(f"The graph already has something named {name!r}. Choose another name.")

    def unique_name(self, stem: str) -> str:
        name = stem
        while self._is_taken(name):
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        return name

    def _declare(self, value: Value, symbols: set[Bounded] = frozenset()) -> Value:  # type: ignore[assignment]
        self._check_name(value.name)
        known = dict(self.symbols)
        for symbol in sorted(symbols, key=str):
            if symbol.name not in known and symbol is not value.size:
                self._check_name(symbol.name, value.name)
            if known.setdefault(symbol.name, symbol) != symbol:
                raise LabError(
                    f"The graph has two dims or scalars named {symbol.name!r} that differ."
                )
        self.symbols = known
        self.values[value.name] = value
        return value

    def _own(self, value: object, user: str) -> Value:
        if not isinstance(value, Value):
            raise LabError(f"{user} takes values of the graph; got {type(value).__name__}.")
        if self.values.get(value.name) is not value:
            raise LabError(f"{user} was given {value.name!r}, which belongs to another graph.")
        return value

    # Nodes

    def assign(self, state: Value, value: Value) -> None:
        """Overwrite a state. Later nodes, and later calls, see the new value."""
        self.op("lab.assign", state, value)

    def op(self, op: Any, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """Add a node, and return its value, or a tuple of them.

        `op` is a name such as "linear" or "aten.add.Tensor", a PyTorch overload or a custom op.
        An op that only writes to a tensor returns that tensor.
        """
        return self.add_node(op, args, kwargs, name)

    def add_node(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        name: str | None = None,
        labels: Sequence[str] = (),
    ) -> Any:
        """`op`, for code that also chooses the results' names, or has an argument called `name`."""
        for label in (name, *labels) if name is not None else labels:
            self._check_name(label)
        if len(set(labels)) < len(labels):
            raise LabError(f"{name}: its results need distinct names; got {list(labels)}.")
        constants: list[Value] = []
        args, kwargs = map_arguments(lambda a: self._argument(a, constants), [args, kwargs])
        tensors = any(isinstance(a, Value) and a.is_tensor for a in leaves([args, kwargs]))
        choices = choices_for(op, tensors)
        failures: list[tuple[bool, Exception, Op]] = []
        for choice in choices:
            arguments = None
            try:
                arguments = bind(choice, args, kwargs)
                results, conditions = infer(choice, arguments)
            except Exception as error:  # PyTorch reports a bad argument in many ways
                failures.append((arguments is None, error, choice))
                continue
            return self._add(name, choice, arguments, results, conditions, constants, labels)
        _, cause, choice = min(failures, key=lambda failure: failure[0])
        given = ", ".join([*map(repr, args), *(f"{key}={a!r}" for key, a in kwargs.items())])
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        name = name or self.unique_name(choice.short_name)
        failure = ArgumentError(
            f"{name}: {choice.name} cannot take ({given}): {reason}. "
            f"Its arguments are ({', '.join(choice.signature.parameters)})."
        )
        failure.node, failure.reason = name, reason
        raise failure from cause

    def _argument(self, argument: object, constants: list[Value]) -> Any:
        if isinstance(argument, Value):
            return self._own(argument, "op")
        if isinstance(argument, torch.Tensor | np.ndarray):
            data = as_tensor(argument, "An argument")
            constants.append(Value("tensor", tuple(data.shape), data.dtype, "constant", data=data))
            return constants[-1]
        if isinstance(argument, sympy.Basic):
            for symbol in sizes.symbols_in(argument):
                if self.symbols.get(symbol.name) != symbol:
                    raise LabError(f"No input of the graph has the dim {symbol.name!r}.")
            return sizes.simplify(argument) if isinstance(argument, sympy.Expr) else argument
        return argument.item() if isinstance(argument, np.generic) else argument

    def _add(
        self,
        name: str | None,
        op: Op,
        arguments: dict[str, Any],
        results: Any,
        conditions: list[Any],
        constants: list[Value],
        labels: Sequence[str] = (),
    ) -> Any:
        name = name or self.unique_name(op.short_name.strip("_"))
        several = isinstance(results, list | tuple) and not isinstance(results, Spec | Unknown)
        unknowns: list[Bounded] = []

        def size(result: Any) -> Any:
            if not isinstance(result, Unknown):
                return sizes.simplify(result) if isinstance(result, sympy.Expr) else result
            suffix = f"#{len(unknowns)}" if unknowns else ""
            unknowns.append(Bounded(name + suffix, result.max, result.min))
            return unknowns[-1]

        def value(label: str, result: Any) -> Value:
            if isinstance(result, Spec):
                return Value(label, tuple(map(size, result.shape)), result.dtype, "node")
            return Value(label, (), torch.int64, "node", size(result))

        def label(index: int) -> str:
            if index < len(labels):
                return labels[index]
            return self.unique_name(f"{name}.{index}") if several else name

        outputs = tuple(
            value(label(index), result)
            for index, result in enumerate(results if several else [results])
        )
        lengths = {size for value in outputs for size in value.shape if sizes.bounds(size)[0] < 0}
        conditions = [
            *conditions,
            *((n >= 0, f"the length {n} must not be negative") for n in lengths),
        ]
        node = Node(
            name, op, arguments, outputs, several, tuple(conditions), new_symbols=tuple(unknowns)
        )
        for written in node.mutated:
            if written.kind == "constant":
                raise LabError(
                    f"{name} writes to the constant {written.name!r}. Declare it with g.state."
                )
        self._node_names.add(name)
        for constant in constants:
            constant.name = self.unique_name(f"{name}.constant")
            self._declare(constant)
        self.nodes.append(node)
        self.values |= {value.name: value for value in outputs}
        self.symbols |= {symbol.name: symbol for symbol in unknowns}
        returned = outputs or node.mutated
        return (returned or None) if len(returned) != 1 or (several and outputs) else returned[0]

    def derive(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Self:
        """A graph over the same inputs, state and values, with other nodes and outputs."""
        graph = type(self)()
        graph.inputs, graph.nodes, graph.outputs = list(self.inputs), list(nodes), list(outputs)
        graph.symbols, graph.exported = dict(self.symbols), dict(self.exported)
        graph.delegates, graph.saved_sizes = dict(self.delegates), dict(self.saved_sizes)
        graph.options, graph.source, graph.file = dict(self.options), self.source, self.file
        graph.origins, graph.export_options = list(self.origins), dict(self.export_options)
        used = (value for node in nodes for value in (*node.inputs, *node.outputs))
        graph.values = {v.name: v for v in (*self.inputs, *self.states, *used, *outputs)}
        graph._node_names = {node.name for node in nodes}
        return graph

    def pruned(self) -> Self:
        """Without the nodes that affect neither an output nor a state."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.mutated or node.defines_symbol or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return self.derive(nodes[::-1], self.outputs)
