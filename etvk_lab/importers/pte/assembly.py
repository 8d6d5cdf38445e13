"""Builds the graph: shares what the file repeats, and tests the guess at its dims on every node."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Size
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, leaves, map_arguments
from ...graph.scalars import input_element
from ...ops.registry import REGISTRY, Op, from_torch
from ...ops.scalars import ITEM, SELECT_AS_SYMINT, on_host
from ...ops.views import SELECT
from ..export.numbers import Numbers
from .dims import DynamicDims, Revision
from .files import Stored
from .labels import CallId
from .mapping import File, MappedConstant


def _alike_in_example(op: Op, args: Sequence[Any]) -> list[list[Size]]:
    """The lengths that are equal in a custom op's example.

    A fused op ties many dims at once, and a search for those ties would take minutes.
    """
    groups: dict[object, list[Size]] = {}
    for like, given in zip((op.example or {}).values(), args, strict=False):
        if isinstance(like, torch.Tensor) and isinstance(given, Value):
            for axis in range(-len(given.shape), 0):
                key = like.shape[axis] if -axis <= like.dim() else (like.shape, axis)
                groups.setdefault(key, []).append(given.shape[axis])
    return list(groups.values())


class Assembly:
    """A graph under construction. Calls from every part of the file come through here."""

    def __init__(self, dims: DynamicDims, files: Sequence[File]) -> None:
        self.graph, self.dims, self._files = Graph(), dims, files
        self.delegate: int | None = None
        """The delegate to which new nodes belong."""
        self.call: CallId = (0, None)
        """The one that is being translated."""
        self.nodes: dict[CallId, str] = {}
        self.numbers = Numbers(lambda op, *args, **kwargs: self.add(from_torch(op), args, kwargs))
        self._shared: dict[Hashable, Value] = {}
        self._producers: dict[Value, Node] = {}

    def name_call(self) -> None:
        """Note that the newest node is the current call."""
        self.nodes[self.call] = self.graph.nodes[-1].name

    def constant(self, stored: Stored, name: str) -> Value:
        """Tied weights are stored once, and stay one value."""
        data = stored.data
        assert data is not None
        key = (data.data_ptr(), data.shape, data.stride(), data.dtype, stored.layout)
        if key not in self._shared:
            name = self.graph.unique_name(stored.name or name)
            value = MappedConstant(name, stored.shape, stored.dtype, "constant", data=data)
            value.files = self._files
            self._shared[key] = self.graph.values[name] = self.tagged(value, stored)
        return self._shared[key]

    def state(self, stored: Stored, name: str) -> Value:
        """Equal constants share their bytes, as all empty caches do, so each state gets a copy."""
        initial = stored.data if stored.data is not None and stored.data.any() else None
        name = self.graph.unique_name(stored.name or name)
        return self.tagged(self.graph.state(name, stored.shape, stored.dtype, initial), stored)

    def tagged(self, value: Value, stored: Stored) -> Value:
        if stored.layout:
            self.graph.exported.setdefault(value.name, stored.layout)
        return value

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.add(REGISTRY["aten._to_copy.default"], [value], {"dtype": dtype})

    def assign(self, state: Value, value: Value) -> None:
        value = self.cast(value, state.dtype)
        if value.shape != state.shape:
            value = self.add(REGISTRY["aten.expand.default"], [value, list(state.shape)])
        self.add(REGISTRY["lab.assign.default"], [state, value])

    def add(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        if op in (ITEM, SELECT_AS_SYMINT):
            op, args = self._integer_read(*args)
        if op.lower is not on_host and op is not ITEM:
            return self._node(op, args, kwargs or {}, name)
        # Sizes are compared as expressions, so one integer must have one name.
        key = (op, *leaves(args))
        if key not in self._shared:
            self._shared[key] = self._node(op, args, kwargs or {}, None)
        return self._shared[key]

    def _integer_read(self, source: Value, *place: Any) -> tuple[Op, list[Any]]:
        """The host reads an input's element itself. For any other, it waits for the GPU."""
        if element := input_element(source, place, self._producers):
            return SELECT_AS_SYMINT, list(element)
        if place and sizes.product(source.shape) != 1:
            dim, index = place[:2]
            key = (SELECT, source, dim, index)
            if key not in self._shared:
                self._shared[key] = self.add(SELECT, [source, dim, index])
            source = self._shared[key]
        return ITEM, [source]

    def _node(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], name: str | None) -> Any:
        try:
            result = self.graph.add_node(op, args, kwargs, name)
        except LabError:
            values = [a for a in leaves([args, kwargs]) if isinstance(a, Value)]
            numbers = [size for value in values for size in (*value.shape, value.size)]
            self.dims.unite(_alike_in_example(op, args))
            self.dims.repair(numbers, functools.partial(self._works, op, args, kwargs))
            raise
        node = self.graph.nodes[-1]
        for condition, _ in node.conditions:
            self.dims.learn(condition)
        self.graph.delegates[node.name] = self.delegate
        self._producers.update(dict.fromkeys(node.outputs, node))
        return result

    def _works(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], trial: Revision) -> bool:
        graph = Graph()

        def revised(argument: object) -> Any:
            if not isinstance(argument, Value):
                return argument
            if not argument.is_tensor:
                return sizes.substitute(argument.size, trial)
            shape = tuple(sizes.substitute(size, trial) for size in argument.shape)
            return graph.values.setdefault(argument.name, replace(argument, shape=shape))

        graph.symbols = dict(self.graph.symbols)
        try:
            graph.add_node(op, map_arguments(revised, args), map_arguments(revised, kwargs))
        except LabError:
            return False
        return True

    def check(self, value: object, declared: Any) -> None:
        """The lab infers every shape itself, and the file must agree."""
        if not isinstance(value, Value) or value.is_tensor != isinstance(declared, Stored):
            raise LabError(f"{value!r} is not the kind of value that the file declares.")
        if not value.is_tensor:
            return
        pairs = zip(value.shape, declared.shape, strict=False)
        too_large = any(isinstance(size, int) and size > bound for size, bound in pairs)
        if too_large or len(value.shape) != len(declared.shape):
            raise LabError(
                f"{value.name} comes out as {sizes.show_shape(value.shape)}, and the file declares "
                f"{sizes.show_shape(declared.shape)}. The file is probably corrupted."
            )
