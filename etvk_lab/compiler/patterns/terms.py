"""Tensor expressions with so few kinds of term that most ways to write a formula coincide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...base import sizes
from ...base.sizes import Shape, Size
from ...codegen.views import IndexMap
from ...graph.nodes import Value

TermKind = Literal[
    "value", "number", "view", "cast", "add", "mul", "pow", "cat", "sum", "map", "call"
]
TRANSPARENT: tuple[TermKind, ...] = ("view", "cast")
"""Kinds that move or round elements, and compute nothing."""


@dataclass(frozen=True, eq=False)
class Term:
    """`kind` tells what `detail` holds.

    value       a value of a graph
    number      a float, or an expression over dims
    view        a function from the operand's `IndexMap` to the view's
    cast        the two float dtypes
    add, mul    nothing: the operands broadcast
    pow         the exponent
    cat         the axis
    sum         the axes, which are kept with length 1
    map, call   the name and other arguments of a pointwise op, or of any other
    """

    kind: TermKind
    shape: Shape
    operands: tuple[Term, ...] = ()
    detail: Any = None

    @classmethod
    def of(cls, thing: Any) -> Term:
        if isinstance(thing, Value):
            return cls("value", thing.shape, detail=thing)
        if isinstance(thing, Term):
            return thing
        return cls("number", (), detail=thing if sizes.symbols_in(thing) else float(thing))

    def __add__(self, other: Any) -> Term:
        return pointwise("add", [self, Term.of(other)])

    def __mul__(self, other: Any) -> Term:
        return pointwise("mul", [self, Term.of(other)])

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Any) -> Term:
        return self + -Term.of(other)

    def __truediv__(self, other: Any) -> Term:
        return self * Term.of(other) ** -1

    def __pow__(self, exponent: float) -> Term:
        if exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self
        if self.kind == "number" and exponent == -1 and self.detail != 0:
            return Term.of(1 / self.detail)
        return pointwise("pow", [self], float(exponent))

    def view(self, shape: Sequence[Size], arrange: Callable[[IndexMap], IndexMap]) -> Term:
        return Term("view", tuple(shape), (self,), arrange)

    def reshape(self, *shape: Size) -> Term:
        return self.view(shape, lambda x: x.reshape(*shape))

    def permute(self, *order: int) -> Term:
        return self.view([self.shape[axis] for axis in order], lambda x: x.permute(*order))

    def narrow(self, axis: int, start: Size, length: Size, step: int = 1) -> Term:
        shape = list(self.shape)
        shape[axis] = length
        return self.view(shape, lambda x: x.narrow(axis, start, length, step))

    def unsqueeze(self, axis: int) -> Term:
        axis %= len(self.shape) + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def sum(self, axes: Sequence[int]) -> Term:
        axes = sorted({axis % len(self.shape) for axis in axes})
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        return Term("sum", shape, (self,), tuple(axes))

    def mean(self, axes: Sequence[int]) -> Term:
        total = self.sum(axes)
        return total / sizes.product(self.shape[axis] for axis in total.detail)


def pointwise(kind: TermKind, operands: Sequence[Term], detail: Any = None) -> Term:
    return Term(kind, sizes.broadcast(*(x.shape for x in operands)), tuple(operands), detail)


def cat(parts: Sequence[Term], axis: int) -> Term:
    filled = [part for part in parts if 0 not in part.shape] or parts[:1]
    shape = list(filled[0].shape)
    if len(filled) == 1:
        return filled[0].reshape(*shape)
    shape[axis] = sizes.expand(sum(part.shape[axis] for part in filled))
    return Term("cat", tuple(shape), tuple(filled), axis % len(shape))


def stack(parts: Sequence[Term], axis: int) -> Term:
    return cat([part.unsqueeze(axis) for part in parts], axis)


# What the fused ops compute. Each is also the pattern that finds its op.


def rms_norm(x: Term, weight: Term | None, eps: float, axes: Sequence[int] = (-1,)) -> Term:
    normed = x * ((x * x).mean(axes) + eps) ** -0.5
    return normed if weight is None else normed * weight


def rotate_neighbours(x: Term, cos: Term, sin: Term) -> Term:
    a, b = (x.narrow(-1, start, sizes.divide(x.shape[-1], 2), step=2) for start in (0, 1))
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(*x.shape)


def rotate_halves(x: Term, cos: Term, sin: Term, start: Size = 0) -> Term:
    cos, sin = (table.narrow(-2, start, x.shape[1]).unsqueeze(-2) for table in (cos, sin))
    width = cos.shape[-1]
    half = sizes.divide(width, 2)
    partners = cat([-x.narrow(-1, half, half), x.narrow(-1, 0, half)], -1)
    rotated = x.narrow(-1, 0, width) * cos + partners * sin
    return cat([rotated, x.narrow(-1, width, sizes.expand(x.shape[-1] - width))], -1)
