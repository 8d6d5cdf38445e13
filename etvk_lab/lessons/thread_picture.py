"""Draws a puzzle's launch, and in each element of each tensor the thread that used it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from ..display.style import COLOURS, GREY, ORANGE, RED
from ..widgets.picture import Picture, mixed
from .puzzles import Puzzle
from .recording import Element, Recording

_WIDTH, _HEIGHT = 22, 20
_HUES = [colour for colour in COLOURS if colour != ORANGE]  # orange means padding
_UNUSED, _MANY = f"{GREY}33", mixed(GREY, "#ffffff", 0.5)
_MAX_ROWS, _MAX_COLUMNS = 8, 20


def _box(column: float, row: float, top: float) -> tuple[float, float, float, float]:
    return column * _WIDTH, top + row * _HEIGHT, _WIDTH - 1, _HEIGHT - 1


def _colour(puzzle: Puzzle, thread: int) -> str:
    """A colour for each cluster, or else for each workgroup, or else for each thread."""
    span = puzzle.cluster_size or (1 if puzzle.groups == (1, 1) else puzzle.group_size)
    return mixed(_HUES[thread // span % len(_HUES)], "#ffffff", 0.4)


def _heading(picture: Picture, text: str) -> float:
    """Writes it under what is there, and returns where the cells may start."""
    picture.text(0, picture.height + (18 if picture.height else 10), text)
    return picture.height + 2


def _draw_launch(picture: Picture, puzzle: Puzzle, recording: Recording) -> None:
    top = _heading(picture, "the threads, by workgroup; grey ones are idle")
    busy = set(recording.table["thread"])
    across, down = puzzle.workgroup
    for thread in range(puzzle.threads):
        group, place = divmod(thread, puzzle.group_size)
        (group_y, group_x), (y, x) = divmod(group, puzzle.groups[0]), divmod(place, across)
        box = _box(group_x * (across + 0.4) + x, group_y * (down + 0.4) + y, top)
        picture.cell(box, _colour(puzzle, thread) if thread in busy else _MANY, str(place))


def _draw_grid(
    picture: Picture,
    puzzle: Puzzle,
    top: float,
    shape: tuple[int, int],
    users: dict[Element, list[int]],
    faulty: Collection[Element],
) -> None:
    inside = {(row, column) for row, column in itertools.product(*map(range, shape))}
    for element in sorted(inside | users.keys()):
        row, column = element
        if not (0 <= row < _MAX_ROWS and 0 <= column < _MAX_COLUMNS):
            continue
        threads, box = sorted(set(users.get(element, ()))), _box(column, row, top)
        if not threads:
            picture.cell(box, _UNUSED)
            continue
        label = f"×{len(threads)}" if threads[1:] else str(threads[0] % puzzle.group_size)
        if element in faulty or element not in inside:
            picture.cell(box, RED, label, ink="#fff")
        else:
            picture.cell(box, _MANY if threads[1:] else _colour(puzzle, threads[0]), label)


def _draw_tensor(
    picture: Picture, puzzle: Puzzle, recording: Recording, name: str, shape: Sequence[int]
) -> float:
    writes, (rows, columns) = name == "out", (1, *shape)[-2:]
    top = _heading(picture, f"{name}: who {'wrote' if writes else 'read'} each element")
    if puzzle.storage == "texture" and rows > 1:
        for row, column in itertools.product(range(rows), range(columns, columns + -columns % 4)):
            picture.cell(_box(column, row, top), None)
    users = recording.threads_at(name, "store" if writes else "load")
    races = [element for element, threads in users.items() if writes and len(set(threads)) > 1]
    _draw_grid(picture, puzzle, top, (rows, columns), users, races)
    return top


def _draw_shared(picture: Picture, puzzle: Puzzle, recording: Recording, name: str) -> None:
    """Two threads race if they use a slot between the same two barriers, and one writes it."""
    writers, readers = (recording.threads_at(name, action) for action in ("write", "read"))
    races = [at for at, threads in writers.items() if len({*threads, *readers.get(at, ())}) > 1]
    used = [*writers, *readers]
    shape = max(row for row, _ in used) + 1, max(puzzle.group_size, *(n + 1 for _, n in used))
    top = _heading(picture, f"{name}: who wrote each slot; a new row after each barrier")
    _draw_grid(picture, puzzle, top, shape, writers, races)
    # A thread that reads back what it wrote needs no barrier, and would hide the one that does.
    others = {
        at: [t for t in ts if t not in writers.get(at, ())] or ts for at, ts in readers.items()
    }
    top = _heading(picture, f"{name}: who read each slot{'; red is a race' * bool(races)}")
    _draw_grid(picture, puzzle, top, shape, others, races)


def _draw_barriers(picture: Picture, puzzle: Puzzle, recording: Recording) -> None:
    top = _heading(picture, "who reaches each barrier; red threads never come")
    users, missing = {}, []
    for row, threads in enumerate(recording.barriers):
        first = min(threads) // puzzle.group_size * puzzle.group_size
        for place in range(puzzle.group_size):
            users[row, place] = [first + place]
            missing += [(row, place)] * (first + place not in threads)
    _draw_grid(picture, puzzle, top, (len(recording.barriers), puzzle.group_size), users, missing)


def draw_threads(puzzle: Puzzle, recording: Recording, wrong: Collection[Element] = ()) -> str:
    """An SVG. `wrong` are the elements of the output that hold a wrong value."""
    picture = Picture(live=False)
    _draw_launch(picture, puzzle, recording)
    for name, shape in puzzle.shapes.items():
        _draw_tensor(picture, puzzle, recording, name, shape)
    for name in recording.of("read", "write")["name"].unique():
        _draw_shared(picture, puzzle, recording, name)
    if any(len(threads) < puzzle.group_size for threads in recording.barriers):
        _draw_barriers(picture, puzzle, recording)
    top = _draw_tensor(picture, puzzle, recording, "out", puzzle.out_shape)
    for row, column in wrong:
        picture.outline(*_box(column, row, top), RED, bold=True)
    return picture.svg()
