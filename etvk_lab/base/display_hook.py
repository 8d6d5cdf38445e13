"""How a graph or a result reaches the code that draws it, which loads only when it is needed."""

from __future__ import annotations

import importlib
from types import ModuleType


def display(module: str) -> ModuleType:
    """A module of `etvk_lab.display`. Those import the results, so results cannot import them."""
    return importlib.import_module(f"etvk_lab.display.{module}")
