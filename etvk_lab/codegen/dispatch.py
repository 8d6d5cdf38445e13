"""What lowering leaves behind: dispatches, and the checks that go with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import sympy
import torch

from ..base import sizes
from ..base.sizes import Shape, Size
from . import source
from .accessors import Binding
from .views import Tensor

CONVERSION = "convert"
"""The `shader_name` of a dispatch that only changes a tensor's layout."""

Validator = Callable[[str, tuple[int, int]], None]
"""Takes a user's whole shader and the Vulkan version, and raises in the user's own terms."""


@dataclass(eq=False)
class Dispatch:
    """One launch of one shader."""

    node: str
    kernel: str
    """Its name in tables: `shader_name`, after the op's if that says something more."""
    shader_name: str
    shader: source.Shader
    bindings: tuple[Binding, ...]
    tensors: tuple[Tensor, ...]
    """One for each binding."""
    groups: Shape
    threads: tuple[int, ...]
    flattened: bool
    flops: Size
    bytes_moved: Size
    note: str
    fault: str
    """What it means when the shader calls `fault()`."""
    robust: bool
    validate: Validator | None = None
    key: source.ShaderKey | None = None
    """What `shader` was assembled from, unless it is foreign."""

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
