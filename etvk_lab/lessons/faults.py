"""What a recording shows to be wrong with a puzzle's shader, the most basic fault first.

Races are found from the order of accesses and barriers, so they show on a device that never loses
one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .puzzles import Puzzle
from .recording import Access, Element, Recording


def _place(name: str, element: Element, recording: Recording) -> str:
    is_row = name not in recording.shapes or recording.shapes[name][0] == 1 and not element[0]
    return f"{name}[{element[1]}]" if is_row else f"{name}{list(element)}"


def unsafe(puzzle: Puzzle, recording: Recording) -> Iterator[str]:
    """The faults with which the shader must not be run."""
    who = puzzle.thread_name
    for thread in recording.endless:
        yield f"{who(thread)} is in a loop that goes on far too long. Can its condition be false?"
    for thread, count in enumerate(recording.barriers):
        first = thread - thread % puzzle.group_size
        if count != recording.barriers[first]:
            yield (
                f"{who(first)} waits for its workgroup {recording.barriers[first]} time(s), and "
                f"{who(thread)} {count}. All must reach each barrier() and cluster_sum()."
            )
    for access in recording.tensors + recording.shared:
        place = _place(access.name, access.elements[0], recording)
        if not access.inside and access.action != "load":
            yield f"{who(access.thread)} uses {place}, which is out of range."
        if not access.aligned:
            yield f"{who(access.thread)} takes four from {place}. Start at a multiple of 4."
    yield from _races(puzzle, recording)
    writers = recording.threads_at("out", "store")
    for element, threads in writers.items():
        if len(threads) > 1:
            place = _place("out", element, recording)
            yield f"{place} is written by both {who(threads[0])} and {who(threads[1])}."
    for row, column in itertools.product(*map(range, recording.shapes["out"])):
        if (row, column) not in writers:
            yield f"no thread writes {_place('out', (row, column), recording)}."


def _races(puzzle: Puzzle, recording: Recording) -> Iterator[str]:
    who, size = puzzle.thread_name, puzzle.group_size
    by_slot: dict[tuple[int, str, int], list[Access]] = {}
    for access in sorted(recording.shared, key=lambda access: access.elements[0][0]):
        key = access.thread // size, access.name, access.elements[0][1]
        by_slot.setdefault(key, []).append(access)
    for (_, name, slot), accesses in by_slot.items():
        for writer, other in itertools.permutations(accesses, 2):
            together = writer.elements == other.elements and writer.thread != other.thread
            if together and writer.action != "read":
                yield (
                    f"{who(writer.thread)} writes {name}[{slot}] and {who(other.thread)} uses it, "
                    "with no barrier() between them. That is a race, even if it worked here."
                )
        if all(access.action != "write" for access in accesses):
            yield f"{who(accesses[0].thread)} uses {name}[{slot}], which was never given a value."


def _busiest(accesses: list[Access], *actions: str) -> tuple[int, int]:
    """The most places that one thread touches, and that thread."""
    places: dict[int, set[object]] = {0: set()}
    for access in accesses:
        if access.action in actions and access.inside:
            # A slot of shared memory is the same one after a barrier.
            place = access.elements if access.action in ("load", "store") else access.elements[0][1]
            places.setdefault(access.thread, set()).add((access.name, place))
    thread = max(places, key=lambda thread: len(places[thread]))
    return len(places[thread]), thread


def beside_the_point(puzzle: Puzzle, recording: Recording, goal: Recording) -> Iterator[str]:
    """Ways in which an answer with the right values misses the puzzle's idea."""
    measures = {"makes {} stores": ["store"], "makes {} loads": ["load"]}
    if goal.shared:
        measures["uses {} slots"] = ["read", "write", "update"]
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
