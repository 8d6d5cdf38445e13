"""Files as memory, and constants that lie in such memory."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ...base.errors import LabError
from ...graph.nodes import Value

COPIED_BYTES = 16 << 20
"""A file up to this size is simply read, so its graph outlives any later change to it."""


class File:
    def __init__(self, path: Path, contents: memoryview | None = None) -> None:
        """With `contents`, it is a file that has not been written, and `path` is only its name."""
        self.path, self.mapped = path.absolute(), False
        if contents is not None:
            self.bytes = contents
            return
        try:
            with path.open("rb") as file:
                self._opened = os.fstat(file.fileno())
                # Windows can neither delete nor replace a file while it is mapped.
                self.mapped = self._opened.st_size > COPIED_BYTES and sys.platform != "win32"
                if self.mapped:
                    # Private pages: PyTorch needs writable memory, and no write may reach the file.
                    self.bytes = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
                else:
                    whole = memoryview(bytearray(self._opened.st_size))
                    self.bytes = whole[: file.readinto(whole)]
        except OSError as error:
            raise LabError(f"Cannot read {path}: {error.strerror}.") from error

    def check_unchanged(self) -> None:
        """A mapping shows what is written over its file, and reading past a new end is fatal.

        Deleting the file, or moving another into its place, does no harm.
        """
        if not self.mapped:
            return
        try:
            now, then = self.path.stat(), self._opened
        except OSError:
            return
        changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if changed and os.path.samestat(now, then):
            raise LabError(
                f"{self.path} was overwritten after it was loaded, and this graph's weights were "
                "mapped from it. Load it again. To keep both versions, export to a new name."
            )


class MappedConstant(Value):
    """A constant that refuses to be read once a file behind its graph has been overwritten."""

    files: Sequence[File] = ()

    @property
    def data(self) -> torch.Tensor | None:
        for file in self.files:
            file.check_unchanged()
        return self._data

    @data.setter
    def data(self, data: torch.Tensor | None) -> None:
        self._data = data
