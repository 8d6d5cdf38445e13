"""Example calls, declared beside each op. The tests and the shader lint run them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

ValueKind = Literal["input", "constant", "state", "node"]
"""Where a value of a graph comes from."""


@dataclass(frozen=True)
class Example:
    """A tensor argument. Its elements are drawn evenly from [low, high)."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float
    kind: ValueKind

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        if self.dtype == torch.bool:
            return torch.rand(self.shape, generator=generator) < 0.5
        data = torch.rand(self.shape, generator=generator, dtype=torch.float64)
        data = data * (self.high - self.low) + self.low
        return (
            data.to(self.dtype)
            if self.dtype.is_floating_point
            else data.floor().long().to(self.dtype)
        )


def tensor(
    *shape: int,
    dtype: torch.dtype = torch.float32,
    low: float = -3,
    high: float = 3,
    kind: ValueKind = "input",
) -> Example:
    return Example(shape, dtype, low, high, kind)


def weight(*shape: int, **how: Any) -> Example:
    return tensor(*shape, kind="constant", **how)


class Case:
    """The arguments of one call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
