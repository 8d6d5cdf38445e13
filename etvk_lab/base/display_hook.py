"""How a graph or a result reaches the code that draws it, which loads only when it is needed."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def display(module: str) -> ModuleType:
    """A module of `etvk_lab.display`. Those import the results, so results cannot import them."""
    return importlib.import_module(f"etvk_lab.display.{module}")


def interactive_shell() -> Any:
    """IPython's, or None in a script, for which IPython is not loaded."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
