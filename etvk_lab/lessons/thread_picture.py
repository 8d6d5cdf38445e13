"""Draws a puzzle's launch, and in each element of each tensor the thread that used it."""

from __future__ import annotations

import itertools
from collections.abc import Collection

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
    busy = {access.thread for access in recording.tensors + recording.shared}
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
    writes: bool,
) -> None:
    inside = {(row, column) for row, column in itertools.product(*map(range, shape))}
    for row, column in sorted(inside | users.keys() if writes else inside):
        if not (0 <= row < _MAX_ROWS and 0 <= column < _MAX_COLUMNS):
            continue
        threads, box = users.get((row, column), []), _box(column, row, top)
        if not threads:
            picture.cell(box, _UNUSED)
            continue
        label = str(threads[0] % puzzle.group_size) if len(threads) == 1 else f"×{len(threads)}"
        if writes and (len(threads) > 1 or (row, column) not in inside):
            picture.cell(box, RED, label, ink="#fff")
        else:
            picture.cell(box, _colour(puzzle, threads[0]) if len(threads) == 1 else _MANY, label)


def _draw_tensor(
    picture: Picture, puzzle: Puzzle, recording: Recording, name: str, wrong: Collection[Element]
) -> None:
    writes, (rows, columns) = name == "out", recording.shapes[name]
    top = _heading(picture, f"{name}: who {'wrote' if writes else 'read'} each element")
    if puzzle.storage == "texture" and rows > 1:
        for row, column in itertools.product(range(rows), range(columns, columns + -columns % 4)):
            picture.cell(_box(column, row, top), None)
    users = recording.threads_at(name, "store" if writes else "load")
    _draw_grid(picture, puzzle, top, (rows, columns), users, writes)
    for row, column in wrong:
        picture.outline(*_box(column, row, top), RED, bold=True)


def draw_threads(puzzle: Puzzle, recording: Recording, wrong: Collection[Element] = ()) -> str:
    """An SVG. `wrong` are the elements of the output that hold a wrong value."""
    picture = Picture(live=False)
    _draw_launch(picture, puzzle, recording)
    for name in puzzle.shapes:
        _draw_tensor(picture, puzzle, recording, name, ())
    for name in dict.fromkeys(access.name for access in recording.shared):
        if writers := recording.threads_at(name, "write"):
            top = _heading(picture, f"{name}: who wrote each slot; a new row after each barrier")
            shape = max(row for row, _ in writers) + 1, puzzle.group_size
            _draw_grid(picture, puzzle, top, shape, writers, writes=True)
    _draw_tensor(picture, puzzle, recording, "out", wrong)
    return picture.svg()
