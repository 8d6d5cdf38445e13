"""The parts of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ..base import dtypes, sizes
from ..base.sizes import Bounded, Condition, Shape
from ..ops.cases import ValueKind
from ..ops.registry import Op


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, logically contiguous, or an integer that the host knows."""

    name: str
    shape: Shape
    dtype: torch.dtype
    kind: ValueKind
    size: sympy.Expr | None = None
    """An integer's value, as an expression over dims and scalars. None for a tensor."""
    data: torch.Tensor | None = None
    """A constant's elements, a state's first ones, or an example of an input's."""

    @property
    def is_tensor(self) -> bool:
        return self.size is None

    @property
    def stamp(self) -> tuple[int, int] | None:
        """It changes when `data` is replaced or written to."""
        data = self.data
        return None if data is None else (data.data_ptr(), data.is_inference() or data._version)

    @property
    def type(self) -> str:
        return (
            f"{dtypes.name(self.dtype)} {sizes.show_shape(self.shape)}" if self.is_tensor else "int"
        )

    def __repr__(self) -> str:
        return f"<{self.name}: {self.type}>"


def map_arguments(function: Callable[[Any], Any], argument: object) -> Any:
    """Apply `function` to everything within nested lists and dicts."""
    if isinstance(argument, dict):
        return {name: map_arguments(function, item) for name, item in argument.items()}
    if isinstance(argument, list | tuple):
        return [map_arguments(function, item) for item in argument]
    return function(argument)


def leaves(argument: object) -> Iterator[Any]:
    if isinstance(argument, dict | list | tuple):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from leaves(item)
    else:
        yield argument


def with_sizes(argument: object) -> Any:
    """Arguments as shape rules and feature checks see them: an integer Value is its expression."""
    return map_arguments(
        lambda a: a.size if isinstance(a, Value) and not a.is_tensor else a, argument
    )


@dataclass(eq=False, repr=False)
class Node:
    """One call of an op. Nodes run in order, and see every earlier node's writes to state."""

    name: str
    op: Op
    arguments: dict[str, Any]
    """All of them by name, in the op's order, with defaults filled in."""
    outputs: tuple[Value, ...]
    returns_list: bool = False
    conditions: tuple[tuple[Condition, str], ...] = ()
    """What a call's sizes must satisfy, and what to say if they do not."""
    parts: tuple[Node, ...] = field(default=())
    """The nodes that a rewrite replaced with this one."""
    new_symbols: tuple[Bounded, ...] = ()
    """The sizes and integers among its results that are known only once it has run."""
    module: str = ""
    """The path of the module that made the call, as in "encoder.layer.3.attention.query"."""
    line: str = ""
    """Where the user's code made it, as in "model.py:12"."""

    def __post_init__(self) -> None:
        # Most of a fusion's time goes to the part with the largest weight.
        if self.parts and not (self.module or self.line):
            main = max(self.parts, key=_weight_elements)
            self.module, self.line = main.module, main.line

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(a for a in leaves(self.arguments) if isinstance(a, Value))

    @property
    def mutated(self) -> tuple[Value, ...]:
        written = leaves([self.arguments[name] for name in self.op.mutates])
        return tuple(value for value in written if isinstance(value, Value))

    @property
    def defines_symbol(self) -> bool:
        """Whether the size of an output, or its value, is known only once the node has run."""
        return bool(self.new_symbols)

    @property
    def originals(self) -> tuple[Node, ...]:
        """The nodes of the user's graph that this one stands for."""
        return tuple(node for part in self.parts for node in part.originals) or (self,)

    @property
    def label(self) -> str:
        """The op's name; for a generic fusion, those of the ops in it."""
        if self.op.name.startswith("fused."):
            return "+".join(
                dict.fromkeys(word for part in self.parts for word in part.label.split("+"))
            )
        return self.op.short_name

    def __repr__(self) -> str:
        shown = map_arguments(
            lambda a: _Bare(a.name) if isinstance(a, Value) else a, self.arguments
        )
        results = ", ".join(f"{value.name}: {value.type}" for value in self.outputs)
        call = f"{self.label}({', '.join(map(repr, shown.values()))})"
        return f"{results} = {call}" if results else call


def _weight_elements(node: Node) -> int:
    return sum(sizes.product(value.shape) for value in node.inputs if value.kind == "constant")


class _Bare(str):
    __repr__ = str.__str__
