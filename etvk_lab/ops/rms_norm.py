"""RMS norm."""

from __future__ import annotations

import torch

from ..base import sizes
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .cases import Case, tensor, weight
from .registry import FLOAT_ROWS, Need, Op, Operand, Spec, register
from .row_kernels import each_row


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-5
) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed if weight is None else normed * weight).to(x.dtype)


def _rms_norm_shape(need: Need, x: Operand, weight: Operand | None, eps: float) -> Spec:
    need(len(x.shape) > 0 and isinstance(eps, float | int), "it takes (x, weight, eps)")
    if weight is not None:
        message = f"the weight must be [{x.shape[-1]}], not {sizes.show_shape(weight.shape)}"
        need(len(weight.shape) == 1 and sizes.equal(weight.shape[0], x.shape[-1]), message)
    return Spec(x.shape, x.dtype)


def lower_rms_norm(
    build: Builder,
    out: View,
    x: View,
    weight: View | None,
    eps: float,
    residual: View | None = None,
) -> None:
    rows = x.rows()
    reads = {"x": rows, "weight": weight, "residual": residual and residual.rows()}
    body = shader_file("rms_norm", EPSILON=float(eps))
    each_row(build, body, reads, {"out": out.rows()}, rows.shape, Report(flops=4 * x.numel))


RMS_NORM = register(
    "et_vk.rms_norm",
    rms_norm,
    features=FLOAT_ROWS,
    shape=_rms_norm_shape,
    lower=lower_rms_norm,
    cases=[
        Case(tensor(2, 5, 7), weight(7), 1e-5),
        Case(tensor(3, 2051, low=-400, high=400), weight(2051), 1e-6),
        Case(tensor(5, 64)),
    ],
)

RMS_NORM_WITH_RESIDUAL = Op(
    "fused.rms_norm.default",
    lambda x, weight, eps, residual: rms_norm(x, weight, eps) + residual,
    FLOAT_ROWS,
    lower_rms_norm,
)


def aten_epsilon(eps: float | None) -> float:
    """PyTorch's default is that of the fp32 in which it sums, for halves too."""
    return torch.finfo(torch.float32).eps if eps is None else eps


def _lower_aten_rms_norm(
    build: Builder, out: View, x: View, shape: list[int], weight: View | None, eps: float | None
) -> None:
    matrix = (sizes.product(x.shape[: -len(shape)]), sizes.product(shape))
    eps = aten_epsilon(eps)
    lower_rms_norm(
        build, out.reshape(*matrix), x.reshape(*matrix), weight and weight.reshape(matrix[1]), eps
    )


ATEN_RMS_NORM = register(
    "aten.rms_norm",
    features=FLOAT_ROWS,
    lower=_lower_aten_rms_norm,
    cases=[Case(tensor(2, 5, 7), [5, 7], weight(5, 7)), Case(tensor(3, 8), [8], None, 1e-3)],
)
