"""Whether two timings differ by more than their noise."""

from __future__ import annotations

_LEAST_NOISE = 0.05  # samples taken together agree better than runs taken seconds apart


def within_noise(first: float, second: float, spreads: float) -> bool:
    """The noise is the two spreads together, and at least 5% of the longer time."""
    return abs(first - second) <= max(spreads, _LEAST_NOISE * max(first, second))
