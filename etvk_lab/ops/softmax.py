"""Softmax, and its logarithm."""

from __future__ import annotations

from functools import partial

from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .cases import Case, tensor
from .registry import OpFeatures, register
from .row_kernels import each_row


def softmax(build: Builder, out: View, x: View, variant: str = "softmax") -> None:
    """Along the last axis. The "safe_softmax" of a row that is all -inf is zero, not NaN."""
    rows = x.rows()
    body = shader_file(
        "softmax", SAFE=variant == "safe_softmax", LOGARITHM=variant == "log_softmax"
    )
    each_row(build, body, {"x": rows}, {"out": out.rows()}, rows.shape, Report(flops=5 * x.numel))


def _lower(variant: str, build: Builder, out: View, x: View, dim: int, *ignored: object) -> None:
    out, x = (view.move_last(dim) if view.rank else view for view in (out, x))
    softmax(build, out, x, variant)


_EXAMPLES = [
    (tensor(2, 3, 5, 7, low=-200, high=200), -1),
    (tensor(2, 9, 5), 1),
    (tensor(2, 1031), 1),
]
for _name, _variant, _last_argument in [
    ("aten._softmax", "softmax", False),
    ("aten.softmax.int", "softmax", None),
    ("aten._safe_softmax", "safe_softmax", None),
    ("aten._log_softmax", "log_softmax", False),
    ("aten.log_softmax.int", "log_softmax", None),
]:
    register(
        _name,
        features=OpFeatures(supports_highdim=True),
        lower=partial(_lower, _variant),
        cases=[Case(x, dim, _last_argument) for x, dim in _EXAMPLES],
    )
