"""How an exercise answers its reader: "Right", or a hint, and never a traceback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..base.errors import LabError, check_choice, user_frames
from .puzzles import FAST_PUZZLES, FIRST_PUZZLES, PUZZLES

Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")

MARKS: dict[str, bool] = {}
"""Whether each exercise and puzzle was right, when it was last tried."""
_BY_NOTEBOOK = {3: list(FIRST_PUZZLES), 4: list(FAST_PUZZLES)}


class NotYet(Exception):
    """The answer is wrong. The message is a hint."""


def _failure(error: Exception) -> str:
    """What the reader's own line raised. An error in the check's lines would tell them nothing."""
    place = user_frames(error)[-1:]
    if isinstance(error, LabError):
        return "\n".join([f"your answer fails. {error}", *place])
    if place or (isinstance(error, TypeError) and "positional argument" in str(error)):
        return "\n".join([f"your answer fails. {type(error).__name__}: {error}", *place])
    return "that is not the kind of answer that the exercise asks for. Read its last lines again."


def exercise(notebook: int) -> Callable[[Callable[Parameters, str]], Callable[Parameters, None]]:
    """Prints the verdict of a judge, which returns what is right or raises `NotYet`."""

    def decorate(judge: Callable[Parameters, str]) -> Callable[Parameters, None]:
        name = judge.__name__.removeprefix("check_")
        _BY_NOTEBOOK.setdefault(notebook, []).append(name)

        @functools.wraps(judge)
        def check(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
            MARKS[name] = False
            try:
                print(f"Right: {judge(*args, **kwargs)}")
                MARKS[name] = True
            except NotYet as hint:
                print(f"Not yet: {hint}")
            except Exception as error:  # it is the reader's code
                print(f"Not yet: {_failure(error)}")

        return check

    return decorate


def filled_in(answer: Answer | None, name: str) -> Answer:
    if answer is None:
        raise NotYet(f"{name} gives None. Fill it in, and run its cell and this one again.")
    return answer


def passed(notebook: int) -> None:
    """Print which of a notebook's exercises were right when they were last run."""
    check_choice("notebook", notebook, sorted(_BY_NOTEBOOK))
    names = _BY_NOTEBOOK[notebook]
    count = sum(MARKS.get(name, False) for name in names)
    print(f"Notebook {notebook:02}: {count} of {len(names)} passed.")
    for name in names:
        title = f"puzzle {list(PUZZLES).index(name) + 1}, {name}" if name in PUZZLES else name
        print(f"{'✓' if MARKS.get(name) else '✗'} {title}{' (not run)' * (name not in MARKS)}")
