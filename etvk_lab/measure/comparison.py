"""How far a tensor is from the one that was expected, and what to call the difference."""

from __future__ import annotations

import math

import torch

from ..base.dtypes import HALF_MAX

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3}
HALF_TINY = torch.finfo(torch.float16).tiny


def same_kind(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Where both are finite, both are NaN, or both are the same infinity."""
    both_nan = first.isnan() & second.isnan()
    return (first.isfinite() & second.isfinite()) | both_nan | (first == second)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2 error. It is infinite if non-finite values differ in place or in kind."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (
        (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()
        for x in (found, expected)
    )
    difference, scale = (found - expected).norm(), expected.norm()
    if not difference.isfinite():
        if not same_kind(found, expected).all():
            return math.inf
        finite = expected.isfinite()
        difference, scale = (found - expected)[finite].norm(), expected[finite].norm()
    return float(difference / scale) if scale else float(difference)


def largest_magnitude(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    if not tensor.numel() or not tensor.is_floating_point():
        return math.nan
    return float(tensor.abs().nan_to_num(0, 0).max())


def as_half(tensor: torch.Tensor) -> torch.Tensor:
    """Rounded as a half is, except beyond a half's range, where the loss is worth reporting."""
    if tensor.dtype != torch.float32:
        return tensor
    narrow = tensor.half().float()
    return torch.where(narrow.isfinite() & (narrow.abs() >= HALF_TINY), narrow, tensor)


def verdict(found: torch.Tensor, expected: torch.Tensor, half: bool) -> tuple[float, str]:
    """The error, and what is wrong if anything is. `half` says that `found` was stored as fp16."""
    error = relative_error(found, expected)
    if not found.is_floating_point() and not found.is_complex():
        wrong = int((found != expected).sum())
        return error, f"{wrong} of {found.numel()} elements differ" if wrong else ""
    tolerance = TOLERANCES[torch.float16 if half else torch.float32]
    if error < tolerance:
        return error, ""
    if math.isfinite(error):
        peak = largest_magnitude(expected)
        if half and 0 < peak < HALF_TINY:
            return (
                error,
                f"underflows fp16: no value passes {peak:.3g}, so its error is {error:.2g}",
            )
        return error, f"its error is {error:.2g}, above {tolerance:g}"
    lost = ~found.isfinite() & expected.isfinite()
    if half and (peak := largest_magnitude(expected[lost])) > HALF_MAX:
        return error, f"overflows fp16: values reach {peak:.3g}, and a half holds {HALF_MAX:.0f}"
    if lost.any():
        return error, f"{int(lost.sum())} of {found.numel()} elements are NaN or infinite"
    return error, "it lacks the NaNs or infinities that PyTorch gives"
