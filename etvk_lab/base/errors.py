"""The exceptions and warnings that users see."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class LabError(Exception):
    """A fault that the user can mend. The message names its place and the way out."""


class ArgumentError(LabError):
    """An op cannot take the arguments that it was given."""

    node: str
    reason: str


class ShaderFault(LabError):
    """A shader called `fault()` during a call."""

    fault: str
    """What that means in this shader."""


class FallbackWarning(UserWarning):
    """Some nodes of a program run in PyTorch on the CPU."""


def suggest(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest choice, or lists them all when they are few."""
    by_text = {str(choice): choice for choice in choices}
    near = difflib.get_close_matches(str(wrong), by_text, n=1)
    if near:
        return f" Did you mean {by_text[near[0]]!r}?"
    if 0 < len(by_text) <= 12:
        return f" Choose from {', '.join(map(repr, by_text.values()))}."
    return ""


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise LabError(f"{value!r} is not a valid {what}.{suggest(value, choices)}")
