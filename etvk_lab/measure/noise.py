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


def within_noise(first: float, second: float, spreads: float) -> bool:
    """The noise is the two spreads together, and at least 5% of the longer time."""
    return abs(first - second) <= max(spreads, _LEAST_NOISE * max(first, second))
