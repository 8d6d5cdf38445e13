"""Judges an answer to a shader puzzle, and shows it beside the goal."""

from __future__ import annotations

import functools
import textwrap
from dataclasses import dataclass, field
from html import escape

import torch

from ..base.errors import LabError, check_choice
from ..codegen.user_glsl import Body
from ..custom.diagnosis import inputs_at
from ..display.cards import card_html, pictures_html
from ..display.style import GREEN, ORANGE
from . import faults
from .puzzles import PUZZLES, Puzzle
from .recording import Element, Recording, record
from .thread_picture import draw_threads


@dataclass(frozen=True, repr=False)
class Attempt:
    """True if the answer is right."""

    name: str
    fault: str = ""
    recording: Recording | None = None
    """None if the shader does not compile."""
    wrong: list[Element] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.fault

    def __repr__(self) -> str:
        return "Right: it matches PyTorch." if self else f"Not yet: {self.fault}"

    def _repr_html_(self) -> str:
        puzzle, (title, _, quoted) = PUZZLES[self.name], repr(self).partition("\n")
        pictures = {}
        if self.recording:
            pictures["Your shader"] = draw_threads(puzzle, self.recording, self.wrong)
        if not self:
            pictures["The goal"] = draw_threads(puzzle, _goal(self.name))
        body = f"<pre>{escape(quoted)}</pre>" if quoted else ""
        body += pictures_html(pictures)
        if not self:
            body += f"<details><summary>Hint</summary>{escape(puzzle.hint)}</details>"
        solution = escape(textwrap.dedent(puzzle.solution).strip())
        body += f"<details><summary>Solution</summary><pre>{solution}</pre></details>"
        return card_html(title, "", body, GREEN if self else ORANGE)


@functools.cache
def _goal(name: str) -> Recording:
    puzzle = PUZZLES[name]
    with puzzle.executor(Body(puzzle.solution)) as executor:
        return record(puzzle, executor)


def _wrong_values(puzzle: Puzzle, found: torch.Tensor) -> tuple[str, list[Element]]:
    expected = puzzle.expected
    wrong = ~torch.isclose(found, expected, atol=1e-4)
    if not wrong.any():
        return "", []
    at = tuple(wrong.nonzero()[0].tolist())
    values = f"{found[at]:.6g}, and should be {expected[at]:.6g}"
    fault = f"out{list(at)} is {values}{inputs_at(puzzle.inputs, expected.shape, at)}."
    return fault, [(row, column) for row, column in torch.atleast_2d(wrong).nonzero().tolist()]


def try_puzzle(name: str, glsl: str) -> Attempt:
    """Run GLSL as the answer to a puzzle. `%%puzzle name` does this with its cell."""
    check_choice("puzzle", name, PUZZLES)
    puzzle, body = PUZZLES[name], Body(glsl, "the cell", first_line=2)
    try:
        with puzzle.executor(body) as executor:
            recording = record(puzzle, executor)
            if fault := next(faults.unsafe(recording), ""):
                return Attempt(name, fault, recording)
            fault, wrong = _wrong_values(puzzle, *executor(list(puzzle.inputs.values())))
    except LabError as error:
        message = str(error).removeprefix(f"{puzzle.function.__name__}: ")
        return Attempt(name, message[:1].lower() + message[1:])
    if not fault and (miss := next(faults.beside_the_point(puzzle, recording, _goal(name)), "")):
        fault = f"the values are right, but {miss}"
    return Attempt(name, fault, recording, wrong)
