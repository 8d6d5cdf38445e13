"""Build op graphs, run them on a Vulkan GPU in ET-VK's tensor model, and see what they cost."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .base.capabilities import Limits
from .base.errors import FallbackWarning, LabError
from .base.options import Layout
from .base.sizes import Dim
from .graph.graph import Graph
from .ops.registry import OpFeatures

__version__ = "0.1.0"

# These load on first use, so that a host without Vulkan, ExecuTorch or widgets can do the rest.
_LAZY = {
    "Program": "program",
    "compile": "program",
    "devices": "program",
    "llama_block": "models.decoder",
    "rewrite": "program",
    "rules": "program",
    "trace": "tools.trace",
    "load": "importers.load",
    "explain": "tools.explain",
    "native": "etvk.runtime.native",
    "read_etdump": "etvk.runtime.etdump",
    "fits": "etvk.pte.fits",
    "llama": "models.llama",
    "trace_decoder": "tools.trace_decoder",
    "generate": "tools.generate",
    "custom_op": "custom",
    "sweep": "tools.sweep",
    "data_file": "base.files",
    "plot_sweep": "display.sweep_plot",
    "Workbench": "widgets.workbench",
    "LayoutView": "widgets.layout_view",
    "AttentionView": "widgets.attention_view",
}

__all__ = ["Dim", "FallbackWarning", "Graph", "LabError", "Layout", "Limits", "OpFeatures", *_LAZY]


# A pickle names the module of each class in it, so those of released pickles must still be found.
_MOVED = {
    "capabilities": "base.capabilities",
    "errors": "base.errors",
    "options": "base.options",
    "sizes": "base.sizes",
    "graph.description": "graph.graph",
}
sys.modules.update({f"{__name__}.{a}": sys.modules[f"{__name__}.{b}"] for a, b in _MOVED.items()})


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
