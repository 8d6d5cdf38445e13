"""Pointwise ops: one line each."""

from __future__ import annotations

from .cases import Case, tensor
from .formulas import pointwise

_ONE = [Case(tensor(2, 3, 5, 7, low=-90, high=90))]
_TWO = [Case(tensor(2, 3, 5, 7), tensor(3, 1, 7)), Case(tensor(5, 3), 2.5)]

pointwise("aten.add.Tensor", "{0} + {2} * {1}", cases=_TWO)
pointwise("aten.sub.Tensor", "{0} - {2} * {1}", cases=_TWO)
pointwise("aten.mul.Tensor", "{0} * {1}", cases=_TWO)
pointwise("aten.neg", "-{0}", cases=_ONE)
pointwise("aten.sigmoid", "sigmoid({0})", cases=_ONE)
pointwise("aten.silu", "{0} * sigmoid({0})", cases=_ONE)
