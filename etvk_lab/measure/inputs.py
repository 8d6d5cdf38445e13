"""Seeded inputs for a program that is given none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import sizes
from ..errors import LabError
from ..graph.nodes import Value
from ..runtime.executor import Executor


def seeded_inputs(executor: Executor, given: Mapping[str, int] | None = None) -> list[Any]:
    """Inputs at the `given` dims and scalars. Other dims are as at the last call, and other scalars 0."""
    given = dict(given or {})
    dims = executor.graph.dims
    numbers = {**executor.dims, **given}
    while True:
        generator = torch.Generator().manual_seed(0)
        inputs = [_draw(executor, value, numbers, generator) for value in executor.graph.inputs]
        try:
            executor.signature.bind(inputs)
            return inputs
        except LabError:
            # Largest dims may not go together, as when S could pass the length of a cache.
            smaller = {name: max(numbers[name] // 2, dim.min) for name, dim in dims.items()}
            if {**numbers, **smaller, **given} == numbers:
                raise
            numbers = {**numbers, **smaller, **given}


def _draw(
    executor: Executor, value: Value, numbers: Mapping[str, int], generator: torch.Generator
) -> Any:
    if not value.is_tensor:
        low, high = sizes.bounds(value.size)
        return numbers.get(value.name, min(max(0, low), high))
    shape = sizes.evaluate_shape(value.shape, numbers)
    if value.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(value.dtype)
    # Integers are mostly indices, positions and masks, for which few values are valid.
    if value.data is not None and value.data.shape == shape:
        return value.data
    low, high = 0, 2
    dims = {name: numbers[name] for name in executor.graph.dims}
    limits = [limit for limit in executor.tier(dims).plan.ranges if limit.tensor.name == value.name]
    if limits:
        high = min(sizes.largest_given(limit.high, numbers) for limit in limits)
    if any(node.defines_symbol and value in node.inputs for node in executor.graph.nodes):
        low = numbers.get(value.name, 0)
        high = low + 1
    return torch.randint(low, high, shape, generator=generator).to(value.dtype)
