"""Softmax, and its logarithm."""

from __future__ import annotations

from typing import Any

from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .registry import OpFeatures, lowers
from .row_kernels import each_row


def softmax(build: Builder, out: View, x: View, variant: str = "softmax", **how: Any) -> None:
    """Along the last axis. The "safe_softmax" of a row that is all -inf is zero, not NaN."""
    rows = x.rows()
    each_row(
        build,
        "softmax",
        {"x": rows},
        {"out": out.rows()},
        *rows.shape,
        variant=variant,
        flops=5 * x.numel,
        **how,
    )


def _softmax_op(name: str, variant: str, *extra: Any) -> None:
    cases = [
        Case(tensor(2, 3, 5, 7, low=-200, high=200), -1, *extra),
        Case(tensor(2, 9, 5), 1, *extra),
        Case(tensor(2, 1031), 1, *extra),
    ]

    @lowers(name, features=OpFeatures(supports_highdim=True), cases=cases)
    def lower(build: Builder, out: View, x: View, dim: int, *ignored: Any) -> None:
        out, x = (view.move_last(dim) if view.rank else view for view in (out, x))
        softmax(build, out, x, variant)


_softmax_op("aten._softmax", "softmax", False)
_softmax_op("aten.softmax.int", "softmax")
_softmax_op("aten._safe_softmax", "safe_softmax")
_softmax_op("aten._log_softmax", "log_softmax", False)
_softmax_op("aten.log_softmax.int", "log_softmax")
