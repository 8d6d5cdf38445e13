"""Keeps export quiet, and turns its failures into errors that give the way out."""

from __future__ import annotations

import contextlib
import io
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ...base.errors import LabError
from ...graph.fakes import quietly
from .sources import file_label

_MAX_CHARACTERS = 600


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """When export fails, it logs tracebacks and prints the graph so far."""
    with quietly(), warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        yield


@contextlib.contextmanager
def explained(task: str, reworded: Callable[[str], str] = str) -> Iterator[None]:
    try:
        # With gradients on, a buffer written from a parameter would call for a backward graph.
        with silenced(), warnings.catch_warnings(record=True) as caught, torch.no_grad():
            yield
    except LabError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise LabError(
            f"torch.export could not {task}{_place(error)}. {reworded(_diagnosis(error))}"
        ) from None
    for warning in caught:
        warnings.warn(warning.message, stacklevel=4)


def _place(error: Exception) -> str:
    """The innermost line that is neither PyTorch's, Python's nor the lab's."""
    ours = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        plumbing = frame.filename.startswith((*ours, "<eval_with_key>", "<string>"))
        if not plumbing and frame.filename != contextlib.__file__:
            code = f": {frame.line}" if frame.line else ""
            return f" ({file_label(frame.filename)}, line {frame.lineno}{code})"
    return ""


def summary(error: Exception) -> str:
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {text[:_MAX_CHARACTERS].rstrip('.')}."


def _diagnosis(error: Exception) -> str:
    text = str(error)
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "_detect_is_causal_mask" for frame in frames):
        return "PyTorch's transformer looks at the mask's values. Pass is_causal=True or False."
    if "data-dependent" in text or type(error).__name__ == "DataDependentOutputException":
        return (
            "Python needs a tensor's value there, as for an `if` or a loop, and a graph is fixed "
            "before any value is known. Select with torch.where or torch.cond; for an integer "
            "from .item(), state its range with torch._check(n >= 0) and torch._check(n <= most)."
        )
    if "Constraints violated" in text or "specialized" in text:
        violated, _, fixes = text.partition("Suggested fixes:")
        reasons = [line.strip(" -") for line in violated.splitlines() if line.startswith("  - ")]
        fixes = "; ".join(line.strip() for line in fixes.strip().partition("\n\n")[0].splitlines())
        return (
            "The model does not allow all the sizes in dynamic_shapes: "
            f"{' '.join(reasons or [summary(error)])[:_MAX_CHARACTERS]} "
            + (f"PyTorch suggests: {fixes}. " if fixes else "")
            + "Narrow the dim's range, make it static, or use torch.export.Dim.AUTO."
        )
    if "expected compiled_fn to be GraphModule" in text:
        return (
            "The model writes to a tensor that shares memory with another that it keeps. "
            "Keep one of them, and take the view inside forward."
        )
    if "numpy()" in text:
        return "NumPy cannot be traced. Use PyTorch's functions on the inputs."
    return f"{summary(error)} Check that the model runs on these example inputs."
