"""The one judge of results: how far a tensor is from the expected one, and what to call that."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..base.dtypes import HALF_MAX

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
"""For the result of one op."""
END_TO_END = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}
"""For the outputs of a model, in which the rounding of many ops adds up."""
HALF_TINY = torch.finfo(torch.float16).tiny

# Rounding errors that add up follow a bell curve, so among millions a few are far above the mean.
_TAIL = 4
_MAX_SAMPLES = 1 << 14
# What counts as a mask: values from one of these sizes up, this many times above the others.
_LEAST_MASKS, _MASK_GAP = (1e3, 1e5, 1e8), 30
# Near zero, GLSL's and PyTorch's own functions err by a few units in the last place of 1.
_FUNCTION_ERROR = 1e-6
_HALF_STEP = 5e-7  # a few times the spacing of the smallest halves


class Verdict(NamedTuple):
    error: float
    """The relative L2 error: of the tensor, or of what is not masked if that is larger."""
    fault: str
    """What is wrong, or nothing."""
    shares: torch.Tensor
    """Each element's error as a share of what it is allowed. With a fault, some are above 1."""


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


def unmasked(tensor: torch.Tensor) -> torch.Tensor:
    """Where it is finite, and not a mask such as -1e9, which says nothing of the others' size."""
    size = tensor.abs()
    finite = size.isfinite()
    for least in _LEAST_MASKS:
        small = size < least
        if not len(large := size[finite & ~small]):
            break
        others = size[small & (size > 0)].median().nan_to_num()  # beside zeros alone, it is 0
        if small.any() and large.min() > _MASK_GAP * others:
            return small
    return finite


def as_half(tensor: torch.Tensor) -> torch.Tensor:
    """Rounded as a half is, except beyond a half's range, where the loss is worth reporting."""
    if tensor.dtype != torch.float32:
        return tensor
    narrow = tensor.half().float()
    return torch.where(narrow.isfinite() & (narrow.abs() >= HALF_TINY), narrow, tensor)


def judge(
    found: torch.Tensor, expected: torch.Tensor, half: bool, tolerance: float | None = None
) -> Verdict:
    """Judge the tensor as a whole, and each element. `half` says that fp16 was used to make it.

    The limits are those for one op, unless `tolerance` gives that for a longer computation. For one
    op, try `without_rounding` on what fails, since only its operands tell which sums cancel.
    """
    if found.shape != expected.shape:
        fault = f"its shape is {list(found.shape)}, and should be {list(expected.shape)}"
        return Verdict(math.inf, fault, torch.full(found.shape, math.inf))
    if not any(x.is_floating_point() or x.is_complex() for x in (found, expected)):
        wrong = found != expected
        fault = _wrong_elements(found, expected, 2.0 * wrong) if wrong.any() else ""
        return Verdict(relative_error(found, expected), fault, 2.0 * wrong)
    coarsest = torch.float16 if half else torch.float32
    if torch.bfloat16 in (found.dtype, expected.dtype):
        coarsest = torch.bfloat16
    common = torch.promote_types(_computable(found.dtype), _computable(expected.dtype))
    found, expected = found.to(common), expected.to(common)
    limit = tolerance or TOLERANCES[coarsest]
    error, ordinary = relative_error(found, expected), unmasked(expected)
    if not ordinary.all():
        error = max(error, relative_error(found[ordinary], expected[ordinary]))
    shares = _shares(found, expected, _allowance(expected, ordinary, half, limit, not tolerance))
    stray = bool((shares > 1).any())
    if error < limit:
        return Verdict(error, _wrong_elements(found, expected, shares) if stray else "", shares)
    if not stray:  # all are a little off, so the worst of them stand for the whole
        shares = shares / shares.max() * (error / limit)
    return Verdict(error, _whole_fault(found, expected, half, error, limit), shares)


def eased(found: torch.Tensor, expected: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    """What was found, with each element moved towards the expected one by up to its slack."""
    if found.shape != expected.shape or found.is_complex() or expected.is_complex():
        return found
    gap = found.double() - expected.double()
    explained = (gap.abs() <= slack) & (slack > 0) | slack.isinf()
    if not found.is_floating_point():
        return torch.where(explained, expected.to(found.dtype), found)
    return torch.where(explained, expected.double(), found.double() - gap.sign() * slack)


def _computable(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.itemsize > 4 else torch.float32


def _shares(found: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    shares = (found - expected).abs() / allowed
    if shares.sum().isfinite():
        return shares
    special = ~found.isfinite() | ~expected.isfinite()
    return shares.masked_fill(special, 0).masked_fill(~same_kind(found, expected), math.inf)


def _allowance(
    expected: torch.Tensor, ordinary: torch.Tensor, half: bool, limit: float, one_op: bool
) -> torch.Tensor:
    """How far each element may be from the expected one.

    A sum that happens to cancel keeps the rounding of its terms, so the size of the other elements
    counts too. Zeros, masks and outliers are no measure of those terms.
    """
    size = expected.abs()
    others, scale, least = size[ordinary & (size > 0)], 0.0, _HALF_STEP if half else 1e-34
    if len(others):
        least += _FUNCTION_ERROR * min(float(others.max()), 1)
        scale = _typical_size(others, one_op)
    return (limit if one_op else limit * _TAIL) * (size.nan_to_num(0, 0) + scale) + least


def _typical_size(sizes: torch.Tensor, one_op: bool) -> float:
    if len(sizes) > _MAX_SAMPLES:
        generator = torch.Generator().manual_seed(0)
        sizes = sizes[torch.randint(len(sizes), (_MAX_SAMPLES,), generator=generator)]
    sizes, count = sizes.sort().values, len(sizes)
    large = float(sizes[int(0.9 * (count - 1))])
    if not one_op or count < 4:
        return large
    # Sums that cancel by chance spread evenly down to zero, so the kth smallest of n is near k / n
    # of the typical size. Where far more are small, they are meant to be, and set the scale.
    implied = sizes * count / torch.arange(1, count + 1)
    return min(large, _TAIL * float(implied[3:].min()))


def _wrong_elements(found: torch.Tensor, expected: torch.Tensor, shares: torch.Tensor) -> str:
    at = tuple(int(index) for index in torch.unravel_index(shares.argmax(), shares.shape))
    ours, theirs = (x[at].item() for x in (found, expected))
    form = "" if isinstance(ours, int) else ".6g"
    return (
        f"{int((shares > 1).sum()):,} of {found.numel():,} elements differ; "
        f"that at {list(at)} is {ours:{form}}, and should be {theirs:{form}}"
    )


def _whole_fault(
    found: torch.Tensor, expected: torch.Tensor, half: bool, error: float, limit: float
) -> str:
    if math.isfinite(error):
        peak = largest_magnitude(expected)
        if half and 0 < peak < HALF_TINY:
            return f"underflows fp16: no value passes {peak:.3g}, so its error is {error:.2g}"
        return f"its error is {error:.2g}, above {limit:g}"
    lost = ~found.isfinite() & expected.isfinite()
    if half and (peak := largest_magnitude(expected[lost])) > HALF_MAX:
        return f"overflows fp16: values reach {peak:.3g}, and a half holds {HALF_MAX:.0f}"
    if lost.any():
        return f"{int(lost.sum())} of {found.numel()} elements are NaN or infinite"
    return "it lacks the NaNs or infinities that it should have"
