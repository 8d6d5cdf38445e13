"""What lowering leaves behind: dispatches, and the checks that go with them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import sympy
import torch

from ..base import sizes
from ..base.sizes import Shape, Size
from .accessors import Binding
from .bodies import ShaderBody
from .source import Frame, Shader
from .views import Tensor, View

Views = Mapping[str, View | None]
"""Tensors by a shader's names for them. An optional one that is not given is None."""
CONVERSION = "convert"
"""The `shader_name` of a dispatch that only changes a tensor's layout."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What tables and errors say of a dispatch."""

    flops: Size = 0
    bytes_moved: Size | None = None
    """By default, the bytes of each view, counted once."""
    note: str = ""
    fault: str = "an index is out of range"
    """What it means when the shader calls `fault()`."""
    kernel: str | None = None
    """Replaces its whole name in tables."""
    shader_name: str | None = None
    """Replaces the part of its name that follows the op's."""


@dataclass(eq=False)
class Dispatch:
    """One launch of one shader."""

    node: str
    kernel: str
    """Its name in tables: `shader_name`, after the op's if that says something more."""
    shader_name: str
    body: ShaderBody
    frame: Frame
    shader: Shader
    """`body`, assembled in `frame`."""
    tensors: tuple[Tensor, ...]
    """One for each binding."""
    groups: Shape
    flops: Size
    bytes_moved: Size
    note: str
    fault: str
    """What it means when the shader calls `fault()`."""

    @property
    def bindings(self) -> tuple[Binding, ...]:
        return self.frame.bindings + self.frame.mirrors

    @property
    def threads(self) -> tuple[int, ...]:
        return self.frame.threads

    @property
    def written(self) -> list[Tensor]:
        return [
            t for t, binding in zip(self.tensors, self.bindings, strict=True) if binding.written
        ]


@dataclass(frozen=True)
class ElementRange:
    """Every element of `tensor` must lie in [low, high). The host checks before a call runs."""

    node: str
    message: str
    tensor: Tensor
    low: Size
    high: Size

    def problem(self, data: torch.Tensor, numbers: Mapping[str, int]) -> str | None:
        array = data.numpy()
        ends = array.ravel().tolist() if array.size <= 2 else (array.min(), array.max())
        for end in ends:
            if not sizes.evaluate(self.low, numbers) <= end < sizes.evaluate(self.high, numbers):
                return f"{self.message} ({self.tensor.name!r} holds {end})."
        return None


def holds(condition: sympy.Rel, dims: Mapping[str, int]) -> bool:
    """Whether a condition is true at these dims, whatever the scalars are."""
    try:
        return bool(sizes.evaluate(condition, dims))
    except KeyError:
        known = {s: dims[s.name] for s in sizes.symbols_in(condition) if s.name in dims}
        sides = (sizes.substitute(side, known) for side in condition.args)
        return bool(sizes.decided(condition.func(*sides)))
