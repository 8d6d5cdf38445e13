"""The toggles and sliders, and the words that they use for the options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...base.capabilities import Limits
from ...base.files import user_path
from ...base.options import PACKINGS, STORAGES, Layout, SavedFolder, unused_shaders
from ...graph.graph import Graph
from ..base import Payload
from .ranges import size_ranges
from .runs import Run
from .setups import Setup


class Toggle(NamedTuple):
    label: str
    choices: tuple[object, ...]
    title: str


_TOGGLES = {
    "storage": Toggle("Storage", ("auto", *STORAGES), "Where activations and caches live"),
    "packing": Toggle("Packing", ("auto", *PACKINGS), "The dim whose neighbours share a texel"),
    "align": Toggle("Align scores", (1, 4, 8, 16), "Pads S and the context in attention's scores"),
    "weight_storage": Toggle("Weights", STORAGES, "Matrix units read weights only from buffers."),
    "precision": Toggle(
        "Precision", (None, "fp16"), "fp16 stores floats as halves. Sums stay fp32."
    ),
    "fuse": Toggle("Fusion", (True, False), "Whether rewrite rules merge nodes"),
    "attention": Toggle(
        "Attention", ("staged", "flash"), "Only staged attention stores its scores."
    ),
    "shaders": Toggle("Shaders", (None,), "Whether your edited files replace the library's"),
}
_MAIN = ("storage", "packing", "align")
_NONE = {"precision": "native", "shaders": "library"}


def label_of(name: str) -> str:
    return _TOGGLES[name].label if name in _TOGGLES else {"pad": "Pad"}.get(name, name)


def caption(name: str, value: object) -> str:
    """An option's value, as its toggle says it."""
    return _NONE.get(name, "default") if value is None else _show(value)


def _show(value: object) -> str:
    if isinstance(value, Layout):
        parts = (value.storage, value.packing, value.pad and f"pad {_show(value.pad)}")
        return " ".join(str(part) for part in parts if part and part != "auto")
    if isinstance(value, Limits):
        return _show({name: n for name, n in vars(value).items() if n})
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_show(item)}" for key, item in value.items()) or "none"
    if isinstance(value, frozenset):
        return ", ".join(sorted(value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def shader_folder(graph: Graph) -> str:
    """Where edited shaders go. It is never a saved folder that the user has not named."""
    folder, usual = graph.options.get("shaders"), "edited_shaders"
    if isinstance(folder, SavedFolder):
        return f"my_{usual}" if user_path(folder).resolve() == user_path(usual).resolve() else usual
    return folder or usual


def _idle(setup: Setup, run: Run | None) -> dict[str, str]:
    """Why a toggle cannot affect the graph."""
    graph, reasons = setup.graph, dict[str, str]()
    tensors = [value for value in graph.values.values() if value.is_tensor]
    words = ("sdpa", "attention", "attn")
    if not any(word in node.op.name for node in graph.nodes for word in words):
        reasons |= dict.fromkeys(("align", "attention"), "no attention here")
    elif setup.options["attention"] == "flash":
        reasons["align"] = "only for staged"
    if not any(value.kind == "constant" for value in tensors):
        reasons["weight_storage"] = "no weights here"
    if not any(value.dtype.is_floating_point and value.dtype != torch.float16 for value in tensors):
        reasons["precision"] = "nothing here to halve"
    if run and run.rewrites == {} and setup.options["fuse"] is True:
        reasons["fuse"] = "no rule matches here"
    return reasons if graph.nodes else {}


def controls(setup: Setup, run: Run | None) -> Payload:
    graph, options, sizes = setup.graph, setup.options, setup.sizes
    folder, idle = shader_folder(graph), _idle(setup, run)
    more = {
        "storage": ["exported"] if graph.exported else [],
        "shaders": [folder] if os.path.isdir(folder) else [],
    }
    toggles: dict[str, Payload] = {}
    for name, (label, usual, title) in _TOGGLES.items():
        value = "chosen rules" if isinstance(options[name], frozenset) else options[name]
        choices = [[each, caption(name, each)] for each in (*usual, *more.get(name, ()))]
        if len(choices) > 1:
            toggles[name] = {"name": name, "label": label, "title": title, "choices": choices}
            toggles[name] |= {"value": value, "idle": idle.get(name, "")}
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
    others = [name for name in toggles if name not in _MAIN]
    changed = (name for name in others if options[name] != _TOGGLES[name].choices[0])
    saved = graph.options.get("shaders")
    return {
        "main": [toggles[name] for name in _MAIN],
        "others": [toggles[name] for name in others],
        "summary": ", ".join(f"{label_of(n)} {caption(n, toggles[n]['value'])}" for n in changed),
        "sliders": sliders,
        "saved": [{"folder": saved, "text": text} for text in unused_shaders(graph.options)],
        "recorded": bool(run and run.is_recording),
    }
