"""What is wrong with a puzzle's shader, the most basic fault first."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pandas as pd
import torch

from ..measure.accesses import Accesses
from .puzzles import Budget, EachThread, Puzzle
from .recording import Recording

_SLIPS = {
    r"# ": "A comment starts with //.",
    r"[\w)] *//": "// starts a comment. To divide two ints, write /.",
    r"\b(and|or|not)\b": "Write && for 'and', || for 'or', and ! for 'not'.",
    r"\bfor\b(?!.*;.*;)": "Write a loop as: for (int i = 0; i < n; i++) { ... }",
    r"\bif +\w": "Write a condition as: if (i < n) { ... }",
    r"\blen\(|\.(numel|shape)\b": "The sizes of x are x_numel, x_rows and x_columns.",
    r"\b(GROUP|GLOBAL)\b(?!\.)": "GROUP and GLOBAL have three axes. Name one, as in GROUP.x.",
}


def slip(glsl: str) -> str:
    """Advice on a newcomer's slip, for which the compiler would name only a token."""
    code = re.sub(r"(?m)//.*(?<!;)$", "", glsl)  # a "comment" that ends in ; may be a division
    for pattern, advice in _SLIPS.items():
        if re.search(pattern, code):
            return f" {advice}"
    return ""


def unsafe(recording: Recording, shape: torch.Size) -> Iterator[str]:
    """The faults with which the shader is not run. `shape` is the output's."""
    for hazard in recording.hazards:  # a barrier is no cure for two stores to one element
        yield re.sub(r"^(out\[.*, on line [^,]+), .*", r"\1. Give it to only one thread.", hazard)
    unwritten, stores = torch.ones(shape, dtype=torch.bool), recording.of("store")
    torch.atleast_2d(unwritten)[stores["row"].tolist(), stores["column"].tolist()] = False
    if unwritten.any():
        yield f"no thread writes out{unwritten.nonzero()[0].tolist()}."


def beside_the_point(puzzle: Puzzle, limit: EachThread, recording: Recording) -> Iterator[str]:
    """Ways in which an answer with the right values misses the puzzle's idea."""
    loads, stores, shared = (
        recording.of("load"),
        recording.of("store"),
        recording.of("read", "write"),
    )
    measures = [
        ("makes {} stores", stores.drop_duplicates("event"), limit.stores),
        ("makes {} loads", loads.drop_duplicates("event"), limit.loads),
    ]
    if limit.slots:
        slots = shared.drop_duplicates(["thread", "name", "column"])
        measures.append(("uses {} slots", slots, limit.slots))
    for text, rows, enough in measures:
        counts = rows.groupby("thread").size()
        if (counts > enough).any():
            busiest = puzzle.thread_name(counts.idxmax())
            yield f"{busiest} {text.format(counts.max())}, where {enough} would do."
    if limit.steps and (steps := recording.of("write")["row"].nunique() - 1) > limit.steps:
        yield f"the adding takes {steps} steps, one after another, where {limit.steps} would do."
    if limit.slots and shared.empty:
        yield "this puzzle is about a shared array of floats, and none is used."
    if limit.slots and (again := loads.duplicated("column")).any():
        yield f"x[{loads['column'][again].min()}] is loaded more than once."
    if puzzle.takes_turns and (stores["column"] % puzzle.threads != stores["thread"]).any():
        yield "neighbouring threads should write neighbouring elements."


def _costs(counts: Accesses) -> pd.DataFrame:
    """Each line's share of a `Budget`. How `cluster_sum` uses shared memory is up to the device."""
    table = counts.table.query("tensor != 'cluster_partials'")
    table = table.assign(bank_passes=table["requests"] * table["bank_passes"])
    return table.groupby("line")[list(Budget._fields)].sum().round().astype(int)


def spent(counts: Accesses) -> Budget:
    return Budget(*_costs(counts).sum().tolist())


def over_budget(budget: Budget, counts: Accesses) -> Iterator[str]:
    """Each limit that is passed, with the line that costs the most."""
    texts = "moves {:,} bytes", "takes {:,} bank passes"
    for text, most, (_, costs) in zip(texts, budget, _costs(counts).items(), strict=True):
        if most is not None and costs.sum() > most:
            yield (
                f"it {text.format(costs.sum())}, and the budget is {most:,}. The costliest is line "
                f"{costs.idxmax()}, which {text.format(costs.max())}."
            )
