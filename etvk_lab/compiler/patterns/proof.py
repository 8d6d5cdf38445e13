"""Decides whether two terms are the same computation, by the formula of one element of each.

Every view becomes arithmetic on the element's index, and sums and products lose their order. Equal
formulas give equal results, but for the rounding that any fused kernel changes.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np
import torch

from ...base import sizes
from ...base.sizes import Shape
from ...codegen.views import Index, IndexMap, flat_index, indices
from ...graph.nodes import Value
from .expressing import as_number
from .search import COMMUTATIVE
from .terms import Term

_SINGLE_EPSILON = torch.finfo(torch.float32).eps
_flat_index = functools.lru_cache(maxsize=4096)(flat_index)


def _single(number: object) -> Any:
    """Kernels hold their numbers in fp32, so those that round alike are the same."""
    if isinstance(number, tuple):
        return tuple(map(_single, number))
    with np.errstate(over="ignore"):
        return float(np.float32(number)) if isinstance(number, float) else number


def _digest(value: Value) -> tuple[Any, ...]:
    assert value.data is not None
    raw = value.data.contiguous().view(-1).view(torch.uint8).numpy()
    return value.dtype, hashlib.sha256(raw.tobytes()).digest()


class Formulas:
    """Numbers each distinct formula, so that comparing two costs nothing however deep they are."""

    def __init__(self, result: torch.dtype) -> None:
        self.result = result
        self.numbered: dict[Any, int] = {}
        self.parts: list[tuple[Any, ...]] = []

    def number(self, *parts: Any) -> int:
        key = _single(parts)
        if key not in self.numbered:
            self.numbered[key] = len(self.parts)
            self.parts.append(parts)
        return self.numbered[key]

    def of(
        self, term: Term, arguments: Collection[Value], define: Callable[[Value], Term | None]
    ) -> int:
        """`define` is followed until it gives None, or reaches one of `arguments`."""
        definition = functools.cache(define)

        @functools.cache
        def element(term: Term, index: Shape, depth: int) -> int:
            kind, shape = term.kind, term.shape
            # This is broadcasting: missing axes are dropped, and those of length 1 are pinned.
            own = index[len(index) - len(shape) :]
            index = tuple(0 if size == 1 else i for size, i in zip(shape, own, strict=True))
            if kind == "value":
                value = term.detail
                inner = None if value in arguments else definition(value) or as_number(value)
                if inner is not None:
                    return element(inner, index, depth)
                by_content = value.kind == "constant" and value not in arguments
                source = _digest(value) if by_content else value
                return self.number("load", source, _flat_index(index, shape))
            if kind == "view":
                (base,) = term.operands
                arranged = term.detail(IndexMap(base.shape, indices(base.shape)))
                return element(base, arranged.at(*index), depth)
            if kind == "cat":
                axis, start, parts = term.detail, 0, []
                for part in term.operands:
                    at = (*index[:axis], sizes.expand(index[axis] - start), *index[axis + 1 :])
                    parts.append((start, element(part, at, depth)))
                    start = sizes.expand(start + part.shape[axis])
                return self.number(kind, index[axis], tuple(parts))
            if kind == "sum":
                (base,), inside = term.operands, list(index)
                for count, axis in enumerate(term.detail):
                    end = max(sizes.largest(base.shape[axis]) - 1, 0)
                    inside[axis] = Index(f"r{depth}_{count}", end, 0)
                lengths = tuple(base.shape[axis] for axis in term.detail)
                return self.number(kind, lengths, element(base, tuple(inside), depth + 1))
            if kind == "call":
                whole = tuple((x.shape, element(x, indices(x.shape), 0)) for x in term.operands)
                return self.number(kind, term.detail, whole, _flat_index(index, shape))
            return self._pointwise(term, [element(x, index, depth) for x in term.operands])

        return element(term, indices(term.shape), 0)

    def _pointwise(self, term: Term, operands: list[int]) -> int:
        kind, detail = term.kind, term.detail
        if kind in ("add", "mul"):
            return self._gathered(kind, operands)
        if kind == "cast":
            source, target = (torch.finfo(dtype).eps for dtype in detail)
            # Rounding that is coarser than the result's own was asked for, and is kept.
            if target <= source or detail[1] == self.result or target <= _SINGLE_EPSILON:
                return operands[0]
            detail = detail[1]
        if kind == "pow":
            inner = self.parts[operands[0]]
            if inner[0] == "pow" and -1 in (inner[1], detail):
                return self.number(kind, inner[1] * detail, inner[2])
            if inner[0] == "number" and detail == -1 and inner[1] != 0:
                return self.number("number", 1 / inner[1], ())
        if kind == "map" and detail[0] in COMMUTATIVE:
            operands.sort()
        return self.number(kind, detail, tuple(operands))

    def _gathered(self, kind: Literal["add", "mul"], operands: list[int]) -> int:
        number, others = float(kind == "mul"), []
        for operand in operands:
            inner = self.parts[operand]
            if inner[0] in (kind, "number"):
                number = number * inner[1] if kind == "mul" else number + inner[1]
                others += inner[2]
            else:
                others.append(operand)
        if len(others) == 1 and number == (kind == "mul"):
            return others[0]
        return self.number(kind if others else "number", number, tuple(sorted(others)))
