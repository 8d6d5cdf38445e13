"""Progress bars that leave nothing behind, in a terminal or in a saved notebook."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from .display_hook import interactive_shell


class _CellOutput(io.TextIOBase):
    """One output of a cell, which each line replaces.

    tqdm's own bar for notebooks is a widget, and so an error message once its kernel is gone.
    """

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        line = text.strip()
        if self._handle:
            self._handle.update({"text/plain": line} if line else {}, raw=True)
        elif line:
            self._handle = display({"text/plain": line}, raw=True, display_id=True)
        return len(text)


def progress_bar(items: Iterable[Any] | None = None, **keywords: Any) -> tqdm:
    """The keywords are tqdm's."""
    if hasattr(interactive_shell(), "kernel"):
        keywords |= {"file": _CellOutput(), "ncols": 80, "position": 0}
    return tqdm(items, leave=False, **keywords)
