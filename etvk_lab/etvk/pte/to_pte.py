"""`Graph.to_pte`, and the `.pte` method behind whatever a user passes as a model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...base import sizes
from ...base.errors import FallbackWarning, LabError
from ...base.files import Location, user_path, writing
from ...base.options import Options
from ...base.text import counted
from ...graph.graph import Graph
from ...importers.load import load
from ...importers.pte import Data, Method, read_whole
from ...importers.pte.files import Call, DelegateCall
from .lowering import Export
from .settings import NAMED, Settings, settings_for
from .tensors import excesses, gpu_tensors

Model = Graph | Location
# Options of `compile` that concern only the lab's own kernels.
LAB_ONLY_OPTIONS = ("weight_storage", "align", "pad", "attention", "fuse", "shaders", "device")
LEFT_BY_FILE = "the file leaves it on the CPU"
_MAX_LISTED = 5


def to_pte(graph: Graph, path: Location, options: Mapping[str, Any]) -> None:
    warn_of(write_pte(graph, path, options), stacklevel=3)


def write_pte(graph: Graph, path: Location, options: Mapping[str, Any]) -> list[Warning]:
    """Write the file, and tell what did not take effect."""
    settings = settings_for(graph, options)
    with writing(path, ".pte") as file:
        method, _, notes = _export(graph, settings)
        file.write_bytes(method.reader.files[0].bytes)
    return notes


def open_model(
    model: Model, data: Data, method: str, options: Mapping[str, Any]
) -> tuple[Graph, Method | None, Settings]:
    """The graph, its `.pte` if it stands for one, and the settings that would write it.

    A graph counts as its `.pte` until it is changed, or is given options that change an export.
    """
    if isinstance(model, Graph):
        if data is not None or method != "forward":
            raise LabError("data= and method= go with the path of a .pte, not with a graph.")
        graph = model
        file = graph.file if graph.file and graph.file.describes(graph) else None
    elif not isinstance(model, str | os.PathLike):
        raise LabError(
            f"Expected a lab.Graph or the path of a .pte; got {type(model).__name__}. "
            "lab.trace makes a graph from a module."
        )
    elif user_path(model).suffix.lower() == ".pte":
        file = read_whole(model, data, method)
        graph = file.graph
    else:
        file, graph = None, load(model, data, method)
    settings = settings_for(graph, options)
    if not file or _changes_an_export(settings):
        return graph, None, settings
    on_cpu = {name: LEFT_BY_FILE for (_, inner), name in file.nodes.items() if inner is None}
    as_exported = replace(settings.options, storage="exported")
    return graph, file, Settings(as_exported, {}, on_cpu, verbatim=True)


def open_method(
    model: Model, data: Data, method: str, options: Mapping[str, Any]
) -> tuple[Method, Settings, list[Warning]]:
    """A `.pte` as it is, or else an export. The settings are those that would make it again."""
    graph, file, settings = open_model(model, data, method, options)
    return (file, settings, []) if file else _export(graph, settings)


def open_runnable(
    model: Model, data: Data, method: str, options: Mapping[str, Any]
) -> tuple[Method, Settings, list[Warning]]:
    """A runner takes whole methods, so one delegate of a file is exported with its layouts."""
    found, settings, notes = open_method(model, data, method, options)
    return (found, settings, notes) if found.whole else _export(found.graph, settings)


def _changes_an_export(settings: Settings) -> bool:
    options, defaults = settings.options, Options()
    names = ("packing", "precision", "limits", "layouts", "reuse_memory")
    changed = any(getattr(options, name) != getattr(defaults, name) for name in names)
    changed |= any((settings.partitioner, settings.on_cpu, settings.decompose, settings.in_fp32))
    return changed or bool(settings.ops_on_cpu) or options.storage not in ("auto", "exported")


def export_quietly(graph: Graph, settings: Settings) -> Method:
    """A part of a graph, with the settings that wrote the whole. It is not proved again."""
    return Export(graph, settings, proves=False).run()


def _export(graph: Graph, settings: Settings) -> tuple[Method, Settings, list[Warning]]:
    export = Export(graph, settings)
    method = export.run()
    refusals = [each for each in export.refusals if each.reason not in (NAMED, LEFT_BY_FILE)]
    notes: list[Warning] = []
    if refusals:
        lines = [f"\n  {r.node or r.op}: {r.op}: {r.reason}" for r in refusals[:_MAX_LISTED]]
        message = f"ExecuTorch leaves {counted(len(refusals), 'op')} on the CPU; see lab.explain:"
        if settings.options.fallback == "error":
            raise LabError(message + "".join(lines))
        notes.append(FallbackWarning(message + "".join(lines)))
    if misses := [*_missed_options(method, settings), *_missed_features(method)]:
        notes.append(
            UserWarning("\n  ".join(["Not all of this took effect in the .pte:", *misses]))
        )
    if not export.proved:
        text = "The .pte was not compared with the graph, for want of inputs that PyTorch takes."
        notes.append(UserWarning(f"{text} Give each input an example, as its .data."))
    return method, export.settings, notes


def warn_of(notes: list[Warning], stacklevel: int) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=stacklevel + 1)


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def _missed_options(method: Method, settings: Settings) -> Iterator[str]:
    """What the file, as it was read back, lacks of the options."""
    options, defaults = settings.options, Options()
    tensors = list(gpu_tensors(method))
    for field in ("storage", "packing"):
        missed: dict[str, list[str]] = {}
        for tensor in tensors:
            wanted = getattr(settings.layout(method.graph, tensor.name), field)
            if tensor.layout and wanted not in ("auto", getattr(tensor.layout, field)):
                missed.setdefault(wanted, []).append(tensor.name)
        for wanted, names in missed.items():
            yield f"{field}={wanted!r}: ET-VK's ops or limits need another for {_listed(names)}"
    if options.precision and not settings.half:
        yield "precision='fp16': the limits or the partitioner's options rule it out"
    elif options.precision and not tensors:
        yield "precision='fp16': it applies to Vulkan delegates, and the file has none"
    if over := list(excesses(tensors, options.limits)):
        yield f"limits: {_listed([row.name for row in over])} would not fit; see lab.fits"
    for name in LAB_ONLY_OPTIONS:
        if getattr(options, name) != getattr(defaults, name):
            yield f"{name}=: ExecuTorch has no such option"
    if padded := [name for name, layout in options.layouts.items() if layout.pad]:
        yield f"the padding of {_listed(padded)}: ExecuTorch has no such option"


def _missed_features(method: Method) -> Iterator[str]:
    """What the file lacks of the graph itself."""
    graph, body = method.graph, method.body
    for value, index in zip(graph.inputs, body.inputs, strict=True):
        stored, largest = body.values[index], tuple(map(sizes.largest, value.shape))
        varies = any(low < high for low, high in map(sizes.bounds, value.shape))
        if varies and (stored.shape != largest or not stored.dynamic):
            yield (
                f"{value.name} is {sizes.show_shape(value.shape)}, and the file takes it "
                f"{'up to' if stored.dynamic else 'only at'} {sizes.show_shape(stored.shape)}"
            )
    copies = any(
        isinstance(call, Call) and call.name == "aten.copy_.default" for call in body.calls
    )
    if copies and graph.states and any(isinstance(call, DelegateCall) for call in body.calls):
        yield "some state stays on the CPU, and is copied to the GPU and back at every call"
