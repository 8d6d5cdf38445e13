"""Build op graphs, run them on a Vulkan GPU in ET-VK's tensor model, and see what they cost."""

from __future__ import annotations

import importlib
from typing import Any

from .capabilities import Limits
from .errors import FallbackWarning, LabError
from .graph.graph import Graph
from .ops.registry import OpFeatures
from .options import Layout
from .sizes import Dim

__version__ = "0.1.0"

# These load on first use, so that a host without Vulkan, ExecuTorch or widgets can do the rest.
_LAZY = {
    "Program": "program",
    "compile": "program",
    "devices": "program",
    "llama_block": "importers.decoder",
    "rewrite": "program",
    "rules": "program",
    "trace": "importers.export",
    "load": "importers.load",
    "explain": "explaining",
    "llama": "importers.llama",
    "generate": "generation",
    "custom_op": "custom",
    "sweep": "sweeps",
    "data_file": "shipped",
    "plot_sweep": "measure.plots",
    "Workbench": "widgets.workbench",
    "LayoutView": "widgets.layout_view",
    "AttentionView": "widgets.attention_view",
}

__all__ = ["Dim", "FallbackWarning", "Graph", "LabError", "Layout", "Limits", "OpFeatures", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext etvk_lab` adds the `%%glsl` cell magic."""
    importlib.import_module(".custom.magic", __name__).install(shell)
