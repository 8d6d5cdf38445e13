"""How an exercise answers its reader: "Right", or a hint, and never a traceback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..base.errors import LabError, user_frames

Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")


class NotYet(Exception):
    """The answer is wrong. The message is a hint."""


def exercise(judge: Callable[Parameters, str]) -> Callable[Parameters, None]:
    """Prints the verdict of a judge, which returns what is right or raises `NotYet`."""

    @functools.wraps(judge)
    def check(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            print(f"Right: {judge(*args, **kwargs)}")
        except NotYet as hint:
            print(f"Not yet: {hint}")
        except Exception as error:  # it is the reader's code
            kind = "" if isinstance(error, LabError) else f"{type(error).__name__}: "
            print(f"Not yet: your answer fails. {kind}{error}", *user_frames(error)[-1:], sep="\n")

    return check


def filled_in(answer: Answer | None, name: str) -> Answer:
    if answer is None:
        raise NotYet(f"{name} gives None. Fill it in, and run its cell and this one again.")
    return answer
