"""The exceptions and warnings that users see."""

from __future__ import annotations

import contextlib
import difflib
import math
import sys
import traceback
from collections.abc import Iterable, Iterator

import psutil


class LabError(Exception):
    """A fault that the user can mend. The message names its place and the way out."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's own lines and the message. `%debug` has every frame."""
        frames = user_frames(self) + (user_frames(self.__cause__) if self.__cause__ else [])
        return [*frames, f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


def user_frames(error: BaseException) -> list[str]:
    """The lines of a traceback that lie in a notebook's cells or in the user's own files."""
    lines = []
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for frame, place in zip(frames, traceback.extract_tb(error.__traceback__), strict=True):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        installed = package == "etvk_lab" or "-packages" in place.filename
        generated = not place.line or place.line.startswith("get_ipython()")
        if installed or generated or package in sys.stdlib_module_names:
            continue
        file = place.filename if "__file__" in frame.f_globals else "a cell"
        lines.append(f"line {place.lineno} of {file}: {place.line}")
    return lines


class ArgumentError(LabError):
    """An op cannot take the arguments that it was given."""

    node: str
    reason: str


class ShaderFault(LabError):
    """A shader called `fault()` during a call."""

    fault: str
    """What that means in this shader."""


class DoesNotFit(LabError):
    """A tensor cannot have the storage that a shader needs, as it passes a limit of the device."""


class FallbackWarning(UserWarning):
    """Some nodes of a program run in PyTorch on the CPU."""


@contextlib.contextmanager
def host_memory(advice: str) -> Iterator[None]:
    """Report a failed allocation on the host as a LabError. It also serves as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no exception type for this on the CPU.
        words = ("can't allocate memory", "size calculation overflowed", "std::bad_alloc")
        if isinstance(error, RuntimeError) and not any(word in str(error) for word in words):
            raise
        raise LabError(f"The host ran out of memory. {advice}") from error


def check_host_can_hold(shape: Iterable[int], element_bytes: int) -> None:
    """For use within `host_memory`, before a tensor is made.

    Some hosts grant any allocation, and kill the process as it fills what they do not have.
    """
    if (size := math.prod(shape) * element_bytes) > psutil.virtual_memory().total:
        raise MemoryError(f"{size:,} bytes are more than the host has.")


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
