"""Judges an answer to a shader puzzle, and shows it beside the goal, or with its counts."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from html import escape

import pandas as pd
import torch

from ..base.errors import LabError, check_choice
from ..base.files import data_file
from ..base.text import show_microseconds
from ..codegen.listing import USER_FILE
from ..custom.diagnosis import inputs_at
from ..display.access_cards import listing_html
from ..display.cards import card_html, pictures_html
from ..display.style import GREEN, ORANGE
from ..measure.accesses import Accesses, accesses
from ..runtime.executor import Executor
from . import faults
from .notebooks import puzzle_solutions
from .puzzles import ELEMENTWISE, FIRST_PUZZLES, PUZZLES, Budget, Inputs, Puzzle
from .recording import Element, Recording, record
from .thread_picture import draw_threads
from .verdicts import MARKS

_LANES = 32


@dataclass(repr=False)
class Attempt:
    """True if the answer is right."""

    name: str
    fault: str = ""
    recording: Recording | None = None
    """None if the shader does not compile."""
    wrong: list[Element] = field(default_factory=list)
    counts: Accesses | None = None
    """If the puzzle has a budget, and the values are right."""

    def __bool__(self) -> bool:
        return not self.fault

    def __repr__(self) -> str:
        if self.fault:
            return f"Not yet: {self.fault}"
        if not self.counts:
            return "Right: it matches PyTorch."
        moved, passes = faults.spent(self.counts)
        shared = f" and {passes:,} bank passes" if passes else ""
        return f"Right: it matches PyTorch, and is within the budget at {moved:,} bytes{shared}."

    def _repr_html_(self) -> str:
        puzzle, (title, _, quoted) = PUZZLES[self.name], repr(self).partition("\n")
        body, pictures = f"<pre>{escape(quoted)}</pre>" if quoted else "", {}
        if self.name in FIRST_PUZZLES and self.recording:
            pictures["Your shader"] = draw_threads(puzzle, self.recording, self.wrong)
        if self.name in FIRST_PUZZLES and self.fault and (goal := _goal(self.name)):
            pictures["The goal"] = draw_threads(puzzle, goal)
        body += listing_html(self.counts, 0) if self.counts else pictures_html(pictures)
        detail = _recorded_times(self.name) if self.counts else ""
        return card_html(title, detail, body, GREEN if self else ORANGE)


def _recorded_times(name: str) -> str:
    rows = pd.read_csv(data_file("gpu-puzzles.csv")).query("puzzle == @name")
    times = (f"{show_microseconds(1000 * r.gpu_ms)} {r.shader}" for r in rows.itertuples())
    device, shapes = rows.iloc[0][["device", "shapes"]]
    text = f"This step, recorded on {device} with {shapes}: {', '.join(times)}"
    return f"{text if len(rows) > 1 else text.removesuffix(' after')}."


@functools.cache
def _goal(name: str) -> Recording | None:
    puzzle, solution = PUZZLES[name], puzzle_solutions().get(name)
    if solution is None:  # the notebook is the reader's to edit
        return None
    with puzzle.executor(solution) as executor:
        return record(puzzle, executor, puzzle.inputs()[""])


def _wrong_values(puzzle: Puzzle, inputs: Inputs, found: torch.Tensor) -> tuple[str, list[Element]]:
    expected = puzzle.function(**inputs)
    typical = float(expected.abs().median())
    wrong = ~torch.isclose(found, expected, rtol=1e-5, atol=1e-4 * typical + 1e-6)
    if not wrong.any():
        return "", []
    at = tuple(wrong.nonzero()[0].tolist())
    values = f"{found[at]:.6g}, and should be {expected[at]:.6g}"
    if isinstance(puzzle.limit, Budget):
        given = ""
    elif puzzle.function in ELEMENTWISE:
        given = inputs_at(inputs, expected.shape, at)
    else:  # any element of the row may be the one that matters
        row = at[: inputs["x"].dim() - 1]
        numbers = ", ".join(f"{number:.4g}" for number in inputs["x"][row].tolist())
        given = f", where x{list(row) or ''} = [{numbers}]"
    elements = [(row, column) for row, column in torch.atleast_2d(wrong).nonzero().tolist()]
    return f"out{list(at)} is {values}{given}.", elements


def _judged(name: str, executor: Executor) -> Attempt:
    puzzle, sets, counts = PUZZLES[name], PUZZLES[name].inputs(), None
    for kind, inputs in sets.items():
        if not kind or name in FIRST_PUZZLES:  # the others take too long to record for each set
            recording = record(puzzle, executor, inputs)
            if fault := next(faults.unsafe(recording, puzzle.out_shape), ""):
                return Attempt(name, f"{kind}{fault}", recording)
        fault, wrong = _wrong_values(puzzle, inputs, *executor(list(inputs.values())))
        if fault:
            return Attempt(name, f"{kind}{fault}", recording, wrong)
    if isinstance(puzzle.limit, Budget):
        counts = accesses(executor, list(sets[""].values()), _LANES, ["out"])
        misses = [*counts.notes, *faults.over_budget(puzzle.limit, counts)]
    else:
        misses = list(faults.beside_the_point(puzzle, puzzle.limit, recording))
    fault = f"the values are right, but {misses[0]}" if misses else ""
    return Attempt(name, fault, recording, counts=counts)


def _quoting(fault: str, glsl: str) -> str:
    """With the lines that it names, since a cell does not show their numbers."""
    fault, lines = fault.replace(f" of {USER_FILE}", ""), dict(enumerate(glsl.split("\n"), 1))
    named = {int(number) for number in re.findall(r"\bline (\d+)", fault)} & lines.keys()
    quoted = [f"> {number:3} | {lines[number].rstrip()}" for number in sorted(named)]
    between = (lines[number] for number in range(min(named, default=0) + 1, max(named, default=0)))
    if "no barrier()" in fault and any(line.strip() == "barrier();" for line in between):
        fault += " Follow the loop from the end of one turn to the start of the next."
    return fault if "\n" in fault else "\n".join([fault, *quoted])


def try_puzzle(name: str, glsl: str) -> Attempt:
    """Run GLSL as the answer to a puzzle. `%%puzzle name` does this with its cell."""
    check_choice("puzzle", name, PUZZLES)
    puzzle, MARKS[name] = PUZZLES[name], False
    try:
        with puzzle.executor(glsl) as executor:
            attempt = _judged(name, executor)
    except LabError as error:
        message = str(error).removeprefix(f"{puzzle.function.__name__}: ")
        message = message.replace("not compile.", f"not compile.{faults.slip(glsl)}")
        attempt = Attempt(name, message[:1].lower() + message[1:])
    attempt.fault, MARKS[name] = _quoting(attempt.fault, glsl), bool(attempt)
    return attempt
