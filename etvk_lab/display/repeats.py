"""Finds the layers of a model: runs of nodes whose ops repeat."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..graph.nodes import Node

_MIN_SAVED = 12  # collapsing fewer nodes than this hides more than it helps


def repeated_layers(nodes: Sequence[Node]) -> list[list[range]]:
    """Each stack of layers, as the positions of each layer's nodes."""
    codes: dict[str, int] = {}
    return _stacks(tuple(codes.setdefault(node.label, len(codes)) for node in nodes))


@functools.lru_cache(maxsize=8)
def _stacks(codes: tuple[int, ...]) -> list[list[range]]:
    sequence, stacks, pending = np.array(codes), [], [(0, len(codes))]
    while pending:
        low, high = pending.pop()
        start, period, count = _longest_repeat(sequence[low:high])
        if period * (count - 1) >= _MIN_SAVED:
            start, end = low + start, low + start + period * count
            stacks.append([range(first, first + period) for first in range(start, end, period)])
            pending += [(low, start), (end, high)]
    return sorted(stacks, key=lambda stack: stack[0].start)


def _longest_repeat(sequence: np.ndarray) -> tuple[int, int, int]:
    """The start, period and count of the repeat whose later copies cover the most."""
    best, saved = (0, 0, 0), 0
    for period in range(1, len(sequence) // 2 + 1):
        if len(sequence) - period <= saved:
            break
        breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
        longest = int(np.diff(breaks).argmax())
        copies = int(breaks[longest + 1] - breaks[longest] - 1) // period
        if copies * period > saved:
            best, saved = (int(breaks[longest]), period, copies + 1), copies * period
    return best
