"""Timings that can be compared: taken in turn, and told from their noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

ROUNDS = 4
_LEAST_NOISE = 0.05  # samples taken together agree better than runs taken seconds apart

Item = TypeVar("Item")


class Samples(NamedTuple):
    """One round's timings of a call."""

    gpu_ms: np.ndarray
    wall_ms: np.ndarray
    dispatches: int


def in_turn(items: Sequence[Item]) -> Iterator[Item]:
    """Each item once a round, forwards and then backwards.

    A device that warms up, or a governor that changes its clock, then affects all of them alike.
    """
    for number in range(ROUNDS):
        yield from reversed(items) if number % 2 else items


def median_and_spread(samples: np.ndarray) -> tuple[float, float]:
    low, median, high = np.percentile(samples, [25, 50, 75])
    return float(median), float(high - low)


def pooled(rounds: Sequence[Samples]) -> dict[str, float]:
    """The medians and spreads over all rounds, by the names that a profile gives them."""
    gpu = median_and_spread(np.concatenate([each.gpu_ms for each in rounds]))
    wall = median_and_spread(np.concatenate([each.wall_ms for each in rounds]))
    names = ("gpu_ms", "gpu_spread_ms", "wall_ms", "wall_spread_ms")
    return dict(zip(names, (*gpu, *wall), strict=True))


def within_noise(first: float, second: float, spreads: float) -> bool:
    """The noise is the two spreads together, and at least 5% of the longer time."""
    return abs(first - second) <= max(spreads, _LEAST_NOISE * max(first, second))
