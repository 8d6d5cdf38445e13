"""The values of `tune=`; what `threads=`, `workgroup=` and `bind=` are given, and may return."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Shape, Size

_RESERVED = ("GLOBAL", "GROUP", "INFINITY", "NAN", "SUBGROUP_SIZE", "THREAD")


def search_space(tune: object) -> dict[str, list[Any]]:
    if not isinstance(tune, Mapping):
        raise LabError(f"tune= maps names to values, as in {{'TILE': [4, 8]}}; got {tune!r}.")
    space = {}
    for name, given in tune.items():
        if not re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)*", str(name)) or name in _RESERVED:
            raise LabError(
                f"tune= cannot define {name!r}. Use capitals, and none of {', '.join(_RESERVED)}."
            )
        values = list(given) if isinstance(given, Iterable) else [given]
        if not values or not all(isinstance(value, int | float) for value in values):
            raise LabError(f"tune= needs one or more numbers for {name}; got {given!r}.")
        space[name] = list(dict.fromkeys(values))
    return space


@dataclass(frozen=True)
class Sizes:
    """A tensor as such a function sees it. A dynamic dim is an expression."""

    shape: Shape

    @property
    def rows(self) -> Size:
        return sizes.product(self.shape[:-1])

    @property
    def columns(self) -> Size:
        return self.shape[-1] if self.shape else 1

    def size(self, axis: int) -> Size:
        return self.shape[axis]

    def numel(self) -> Size:
        return sizes.product(self.shape)


Known = dict[str, Any]
"""A `Sizes` for each tensor, and each number and constant, by the user's names."""


def known(shapes: Mapping[str, Shape], *numbers: Mapping[str, Any]) -> Known:
    """All that a function may ask for, by name."""
    tensors = {name: Sizes(shape) for name, shape in shapes.items()}
    return tensors | {name: number for group in numbers for name, number in group.items()}


def evaluated(keyword: str, setting: object, known: Mapping[str, Any]) -> Any:
    """A function is called with what its parameters name. Anything else is itself."""
    if not callable(setting):
        return setting
    names = inspect.signature(setting).parameters
    if unknown := [name for name in names if name not in known]:
        raise LabError(f"{keyword} asks for {unknown[0]!r}. It can have {', '.join(known)}.")
    try:
        return setting(**{name: known[name] for name in names})
    except Exception as error:  # it is the user's code
        raise LabError(f"{keyword} failed: {error!r}.") from error


def counts(keyword: str, setting: object, known: Mapping[str, Any]) -> Shape:
    """One to three counts of threads."""
    setting = evaluated(keyword, setting, known)
    found = setting if isinstance(setting, tuple | list) else [setting]
    whole = all(isinstance(n, int) and n >= 0 or getattr(n, "is_integer", 0) is True for n in found)
    if not whole or not 1 <= len(found) <= 3:
        raise LabError(
            f"{keyword} must be, or return, one to three counts of threads; got {setting!r}. "
            "For example: threads=lambda out: out.numel()."
        )
    return tuple(map(sizes.simplify, found))
