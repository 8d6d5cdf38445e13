"""What a recording shows to be wrong with a puzzle's shader, the most basic fault first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .puzzles import Puzzle
from .recording import Access, Recording


def unsafe(recording: Recording) -> Iterator[str]:
    """The faults with which the shader is not run."""
    yield from recording.hazards
    writers, (rows, columns) = recording.threads_at("out", "store"), recording.shapes["out"]
    for row, column in itertools.product(range(rows), range(columns)):
        if (row, column) not in writers:
            yield f"no thread writes out{[row, column] if rows > 1 else [column]}."


def _busiest(accesses: list[Access], *actions: str) -> tuple[int, int]:
    """The most places that one thread touches, and that thread."""
    places: dict[int, set[object]] = {0: set()}
    for access in accesses:
        if access.action in actions:
            # A slot of shared memory is the same one after a barrier.
            place = access.elements if access.action in ("load", "store") else access.elements[0][1]
            places.setdefault(access.thread, set()).add((access.name, place))
    thread = max(places, key=lambda thread: len(places[thread]))
    return len(places[thread]), thread


def beside_the_point(puzzle: Puzzle, recording: Recording, goal: Recording) -> Iterator[str]:
    """Ways in which an answer with the right values misses the puzzle's idea."""
    measures = {"makes {} stores": ["store"], "makes {} loads": ["load"]}
    if goal.shared:
        measures["uses {} slots"] = ["read", "write"]
    for text, actions in measures.items():
        count, thread = _busiest(recording.tensors + recording.shared, *actions)
        enough, _ = _busiest(goal.tensors + goal.shared, *actions)
        if count > enough:
            yield f"{puzzle.thread_name(thread)} {text.format(count)}, where {enough} would do."
    if goal.shared and not recording.shared:
        yield "this puzzle is about a shared array of floats, and none is used."
    writers = recording.threads_at("out", "store"), goal.threads_at("out", "store")
    if puzzle.fixed_writers and writers[0] != writers[1]:
        yield "neighbouring threads should write neighbouring elements."
