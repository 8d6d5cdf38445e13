"""Seeded inputs for a program that is given none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..base import sizes
from ..base.errors import LabError, check_host_can_hold, host_memory, suggest
from ..graph.arguments import Input
from ..graph.graph import Graph
from ..graph.nodes import Value
from ..graph.scalars import scalar_inputs
from ..runtime.calls import Signature
from ..runtime.executor import Executor

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


IntegerRange = Callable[[Value, Mapping[str, int]], tuple[int, int]]
"""For an input and a call's sizes, a range that its readers accept. Its upper end is left out."""


def seeded_inputs(executor: Executor, given: Mapping[str, int] | None = None) -> list[Input]:
    """Inputs at the `given` dims and scalars. Other dims are as at the last call."""
    integers = functools.partial(_integer_range, executor)
    return draw_inputs(executor.graph, executor.signature, executor.dims, given or {}, integers)


@host_memory("Make the inputs smaller, or lower the max of their dims.")
def draw_inputs(
    graph: Graph,
    signature: Signature,
    dims: Mapping[str, int],
    given: Mapping[str, int],
    integers: IntegerRange = lambda value, numbers: (0, 2),
) -> list[Input]:
    """Inputs at the `given` dims and scalars, and otherwise at `dims`.

    Few values are valid for indices, positions and masks, so an input that has an example is that
    example, repeated or cut to size.
    """
    scalars = scalar_inputs(graph)
    known = [*graph.dims, *scalars]
    for name, number in given.items():
        if name not in known:
            raise LabError(f"The graph has no dim or scalar named {name!r}.{suggest(name, known)}")
        low, high = sizes.bounds(graph.symbols.get(name, sizes.Bounded(name)))
        if not isinstance(number, int) or not low <= number <= high:
            raise LabError(f"{name} must be an int from {low} to {high}; got {number!r}.")
    numbers = {**dims, **given}
    while True:
        generator = torch.Generator().manual_seed(0)
        inputs = [
            _draw(integers, value, scalars.get(value.name), numbers, generator)
            for value in graph.inputs
        ]
        try:
            signature.bind(inputs)
            return inputs
        except LabError:
            # Largest dims may not go together, as when S could pass the length of a cache.
            smaller = {name: max(numbers[name] // 2, dim.min) for name, dim in graph.dims.items()}
            if {**numbers, **smaller, **given} == numbers:
                if not given and all(value.data is not None for value in graph.inputs):
                    return [_example(value) for value in graph.inputs]
                raise
            numbers = {**numbers, **smaller, **given}


def _example(value: Value) -> Any:
    assert value.data is not None
    return value.data.clone() if value.is_tensor else int(value.data)


def _draw(
    integers: IntegerRange,
    value: Value,
    scalar: sizes.Bounded | None,
    numbers: Mapping[str, int],
    generator: torch.Generator,
) -> Any:
    """`scalar` is the integer that the host reads from this input, if it reads one."""
    if not value.is_tensor:
        low, high = sizes.bounds(value.size)
        usual = min(max(0, low), high) if value.data is None else _example(value)
        return numbers.get(value.name, usual)
    shape, example = sizes.evaluate_shape(value.shape, numbers), value.data
    floats = value.dtype.is_floating_point
    # Random numbers are drawn as float32 or int64, and converted afterwards.
    check_host_can_hold(shape, max(value.dtype.itemsize, 4 if floats else 8))
    if value.name in numbers and scalar is not None:
        return torch.full(shape, numbers[value.name], dtype=value.dtype)
    # Float zeros only stand for a shape, and would hide most faults.
    if example is not None and example.numel() and (not floats or example.any()):
        for axis, length in enumerate(shape):
            example = example.index_select(axis, torch.arange(length) % example.shape[axis])
        return example.clone()
    if floats:
        return torch.randn(shape, generator=generator).to(value.dtype)
    if scalar is not None:
        return torch.full(shape, max(scalar.min, 0), dtype=value.dtype)
    low, high = integers(value, numbers)
    return torch.randint(low, high, shape, generator=generator).to(value.dtype)


def _integer_range(executor: Executor, value: Value, numbers: Mapping[str, int]) -> tuple[int, int]:
    nodes = executor.partition.original.nodes
    if any(node.op.short_name in _DIVISIONS and value in node.inputs[1:] for node in nodes):
        return 1, 2 if value.dtype == torch.bool else 8
    plan = executor.specialization({name: numbers[name] for name in executor.graph.dims}).plan
    limits = (limit.high for limit in plan.ranges if limit.tensor.name == value.name)
    high = min((sizes.largest_given(limit, numbers) for limit in limits), default=2)
    return 0, max(1, high if value.dtype == torch.bool else min(high, torch.iinfo(value.dtype).max))
