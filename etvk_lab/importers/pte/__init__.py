"""Graphs from ExecuTorch's `.pte` files. Nothing here imports ExecuTorch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ...base.errors import LabError
from ...base.files import Location, user_path
from ...graph.graph import Graph
from .dims import DynamicDims, Revised
from .files import read_method, reading
from .translation import translate


def load_pte(
    path: Location, data: Location | Sequence[Location] | None = None, method: str = "forward"
) -> Graph:
    """One method of a program that was lowered for Vulkan. `data` is its `.ptd`, or several."""
    path = user_path(path)
    others: Any = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(other, str | os.PathLike) for other in others):
        raise LabError(f"data= takes the path of a .ptd file, or a list of them; got {data!r}.")
    with reading(path):
        body, files = read_method(path, [user_path(other) for other in others], method)
        dims = DynamicDims(body)
        while True:  # each revision removes a Dim
            try:
                return translate(body, dims, files)
            except Revised:
                continue
            except LabError as error:
                raise LabError(f"Cannot load {path}: {error}") from error
