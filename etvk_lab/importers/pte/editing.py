"""Copies of a `.pte` with a few numbers changed, so that a runner can be asked more of one file."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from pathlib import Path

from . import Method
from .files import program_root
from .flat import INT


def write_copy(
    method: Method,
    path: Path,
    shapes: Mapping[int, tuple[int, ...]],
    stop: tuple[int, int] | None = None,
) -> None:
    """Write the method's file, with `shapes` for the values of those numbers.

    `executor_runner` takes an input only at the shape that the file declares, which for a dynamic
    one is its largest. `stop` is an instruction and a value: the method then ends after that
    instruction, and returns only that value.
    """
    source = method.reader.files[0]
    source.check_unchanged()
    path.write_bytes(source.bytes)
    if shapes or stop:
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            _edit(memoryview(mapped), method.name, shapes, stop)


def _edit(
    file: memoryview, name: str, shapes: Mapping[int, tuple[int, ...]], stop: tuple[int, int] | None
) -> None:
    plan = next(plan for plan in program_root(file)[0].tables(1) if plan.text(0) == name)
    values = plan.tables(2)
    for index, shape in shapes.items():
        values[index].required(1).array(2, INT)[:] = shape
    if stop:
        instruction, value = stop
        plan.tables(5)[0].shorten(2, instruction + 1)
        plan.array(4, INT)[0] = value
        plan.shorten(4, 1)
