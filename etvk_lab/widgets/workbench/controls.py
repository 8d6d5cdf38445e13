"""The toggles and sliders, and the words that they use for the options."""

from __future__ import annotations

import os

from ..base import Payload
from .ranges import size_ranges
from .runs import Run
from .setups import Setup

SHADER_FOLDER = "edited_shaders"
_TOGGLES = ("storage", "weight_storage", "packing", "precision", "attention", "align", "shaders")


def controls(setup: Setup, run: Run | None) -> Payload:
    graph, options, sizes = setup.graph, setup.options, setup.sizes
    sliders = [
        {
            "name": name,
            "value": sizes[name],
            "min": min(allowed[0], sizes[name]),
            "max": max(allowed[-1], sizes[name]),
            "pad": options["pad"].get(name, 1) if name in graph.dims else None,
        }
        for name, allowed in size_ranges(graph, sizes).items()
    ]
    return {
        **{name: options[name] for name in _TOGGLES},
        "fuse": options["fuse"] if isinstance(options["fuse"], bool) else "chosen rules",
        "exported": bool(graph.exported),
        "edited": graph.options.get("shaders")
        or (SHADER_FOLDER if os.path.isdir(SHADER_FOLDER) else ""),
        "sliders": sliders,
    }
