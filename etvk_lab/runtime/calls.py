"""Checks a call's arguments against the graph, and works out its sizes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..base import dtypes, sizes
from ..base.errors import LabError
from ..base.overlap import overlaps
from ..graph.arguments import Input, as_tensor
from ..graph.eager import run_node
from ..graph.graph import Graph
from ..graph.nodes import Value
from ..ops.scalars import SELECT_AS_SYMINT

_MAX_SHAPE_SETS = 1024


class Call:
    """One call's tensors on the host, and its sizes by name."""

    __slots__ = ("dims", "key", "numbers", "tensors")

    def __init__(self, key: Any, dims: dict[str, int], tensors: dict[Value, torch.Tensor]) -> None:
        self.key, self.dims, self.tensors = key, dims, tensors
        self.numbers = dict(dims)


class Signature:
    def __init__(
        self,
        original: Graph,
        rewritten: Graph,
        more: Iterable[tuple[str, sizes.Condition, str]] = (),
    ) -> None:
        """`more` holds conditions besides the nodes' own, each with its node and message."""
        self.inputs = original.inputs
        mutated = rewritten.written
        self.written = [value for value in self.inputs if value in mutated]
        self._dims: dict[Any, dict[str, int]] = {}
        self._readers = [node for node in rewritten.nodes if node.op is SELECT_AS_SYMINT]
        # The user's own nodes hold the conditions, so that an error names a node that they know.
        conditions: dict[Any, tuple[str, str]] = {}
        for node in original.nodes:
            for condition, message in node.conditions:
                conditions.setdefault(condition, (node.name, message))
        for name, condition, message in more:
            conditions.setdefault(condition, (name, message))
        self._conditions = [
            (sizes.evaluator(c), c, *words) for c, words in conditions.items() if c is not True
        ]

    def bind(self, arguments: Sequence[Input]) -> Call:
        if len(arguments) != len(self.inputs):
            names = ", ".join(value.name for value in self.inputs)
            raise LabError(
                f"The program takes {len(self.inputs)} inputs ({names}); got {len(arguments)}."
            )
        tensors, scalars, shapes = {}, {}, []
        for value, argument in zip(self.inputs, arguments, strict=True):
            if value.size is not None:
                scalars[value.name] = _scalar(value, argument)
                continue
            if (
                type(argument) is not torch.Tensor
                or argument.layout is not torch.strided
                or argument.requires_grad
                or not argument.is_cpu
            ):
                argument = as_tensor(argument, f"The input {value.name!r}")
            if argument.dtype is not value.dtype:
                raise LabError(
                    f"The input {value.name!r} must have dtype {dtypes.name(value.dtype)}; got "
                    f"{dtypes.name(argument.dtype)}. Convert it with .to({value.dtype})."
                )
            tensors[value] = argument
            shapes.append(argument.shape)
        for value in self.written:
            _check_writable(value, arguments[self.inputs.index(value)], tensors)
        key = tuple(shapes)
        dims = self._dims.get(key)
        if dims is None:
            if len(self._dims) > _MAX_SHAPE_SETS:
                self._dims.clear()
            dims = self._dims[key] = _solve_dims(tensors)
        call = Call(key, dims, tensors)
        call.numbers.update(scalars)
        for node in self._readers:
            run_node(node, tensors, call.numbers)
        self.check(call.numbers)
        return call

    def check(self, known: Mapping[str, int]) -> None:
        """Raise for the first false condition among those whose symbols are all known."""
        for holds, condition, node, message in self._conditions:
            try:
                if holds(known):
                    continue
            except KeyError:
                continue
            found = ", ".join(
                f"{s} = {known[s.name]}" for s in sorted(sizes.symbols_in(condition), key=str)
            )
            raise LabError(f"{node}: {message} (here {found}).")


def _check_writable(value: Value, given: object, tensors: Mapping[Value, torch.Tensor]) -> None:
    """The caller must see the graph's write to an input, and nothing else may."""
    tensor = tensors[value]
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    if isinstance(given, np.ndarray) and given.ctypes.data != tensor.data_ptr():
        why = "is a read-only or strided array"
    elif isinstance(given, torch.Tensor) and not given.is_cpu:
        why = "is not on the CPU"
    elif any(step == 0 and length > 1 for step, length in steps):
        why = "is expanded"
    elif any(overlaps(tensor, other) for key, other in tensors.items() if key is not value):
        why = "shares memory with another input"
    else:
        return
    raise LabError(f"The graph writes to its input {value.name!r}, which {why}. Pass a copy.")


def _scalar(value: Value, argument: Any) -> int:
    if type(argument) is not int:
        number = argument.item() if getattr(argument, "shape", None) in ((), (1,)) else argument
        if not isinstance(number, numbers.Integral):
            raise LabError(f"The input {value.name!r} must be an int; got {argument!r}.")
        argument = int(number)
    symbol: Any = value.size
    if not symbol.min <= argument <= symbol.max:
        raise LabError(
            f"The input {value.name!r} must lie from {symbol.min} to {symbol.max}; got {argument}."
        )
    return argument


def _solve_dims(tensors: Mapping[Value, torch.Tensor]) -> dict[str, int]:
    def refuse(value: Value, why: str = "") -> LabError:
        wanted, given = sizes.show_shape(value.shape), sizes.show_shape(tensors[value].shape)
        return LabError(f"The input {value.name!r} must have shape {wanted}{why}; got {given}.")

    lengths = []
    for value, tensor in tensors.items():
        if tensor.dim() != len(value.shape):
            raise refuse(value)
        lengths += [(value, *pair) for pair in zip(value.shape, tensor.shape, strict=True)]
    dims: dict[str, int] = {}
    for value, size, length in sorted(lengths, key=lambda each: len(str(each[1]))):
        unknown = [dim for dim in sizes.symbols_in(size) if dim.name not in dims]
        if len(unknown) == 1:  # a plain Dim, or one such as 2 * S + 1
            dim = unknown[0]
            base, next_up = (sizes.evaluate(size, {**dims, dim.name: at}) for at in (0, 1))
            dims[dim.name] = sizes.divide(length - base, next_up - base)
            if not dim.min <= dims[dim.name] <= dim.max:
                raise refuse(value, f" with {dim} from {dim.min} to {dim.max}")
    for value, size, length in lengths:
        names = sorted(dim.name for dim in sizes.symbols_in(size))
        if not dims.keys() >= set(names):
            raise refuse(value, ", and no input tells those dims apart")
        if sizes.evaluate(size, dims) != length:
            raise refuse(value, "".join(f" with {name} = {dims[name]}" for name in names))
    return dims
