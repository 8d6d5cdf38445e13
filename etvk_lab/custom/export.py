"""One variant of an op, as files that another Vulkan program can use."""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np
import torch

from ..base import dtypes
from ..base.errors import LabError
from ..codegen.dispatch import Dispatch
from ..codegen.glsl import STORED
from ..gpu.device import open_device
from ..gpu.shaderc import compile_glsl
from ..runtime.planning import lower_for_device, partition_for_device, require_vulkan
from ..runtime.specialization import group_counts
from .export_folder import RECORD
from .operands import packed
from .trials import Request


def dispatches(request: Request) -> tuple[list[Dispatch], dict[str, str]]:
    """The op's own dispatches, and the user's name for each of the graph's tensors."""
    kernel, graph = request.kernel, request.graph()
    split = partition_for_device(graph, request.options)
    require_vulkan(split)
    found = [d for d in lower_for_device(split, {}, {}).dispatches if d.kernel == kernel.name]
    if not found:
        raise LabError(f"{kernel.name} has no shader for these arguments: it launches no thread.")
    names = {name: name for name in kernel.reference.tensors}
    return found, names | {v.name: n for v, n in zip(graph.outputs, kernel.outputs, strict=True)}


def _bindings(dispatch: Dispatch, names: dict[str, str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for binding, tensor in zip(dispatch.bindings, dispatch.tensors, strict=True):
        form = binding.format
        # A conversion on the way is named after the tensor that it converts.
        stems = [stem for stem in names if f"{tensor.name}.".startswith(f"{stem}.")]
        row = {
            "tensor": names[max(stems, key=len)] if stems else tensor.name.rpartition(".")[2],
            "access": "write" if binding.written else "read",
            "dtype": dtypes.name(form.stored),
            "shape": form.shape,
            "packing": form.packing,
        }
        if form.is_texture:
            image = {"format": STORED[form.stored][2], "extents": form.extents}
            rows.append({"type": "storage image 3D", **row, **image})
        for size in () if form.is_texture else form.page_bytes:
            rows.append({"type": "storage buffer", **row, "strides": form.strides, "bytes": size})
    if dispatch.shader.can_fault:
        note = "zero it first; a stray store writes the int push constant here"
        rows.append({"type": "storage buffer", "access": "write", "bytes": 4, "note": note})
    return [{"binding": number, **row} for number, row in enumerate(rows)]


def variant_files(request: Request) -> dict[str, bytes]:
    kernel, constants, arguments, options = request
    adapter, reference = open_device(options.device).adapter, kernel.reference
    found, names = dispatches(request)
    if any(dispatch.shader.formats for dispatch in found):
        raise LabError(f"{kernel.name} calls printf, which works only in the lab. Take it out.")
    files: dict[str, bytes] = {}
    for dispatch, output in zip(found, kernel.outputs, strict=False):
        stem = kernel.name + (f".{output}" if len(found) > 1 else "")
        limits = adapter.capabilities.within(options.limits).max_workgroup_count
        table = {
            "op": kernel.name,
            "vulkan": "{}.{}".format(*adapter.version),
            "subgroup_size": adapter.capabilities.subgroup_size,
            "constants": constants,
            "scalars": {name: arguments[name] for name in reference.scalars},
            "workgroup_size": dispatch.threads,
            "workgroups": group_counts(dispatch, {}, limits),
            "push_constant_bytes": 4 * dispatch.shader.can_fault,
            "bindings": _bindings(dispatch, names),
            "record": RECORD,
        }
        files[f"{stem}.glsl"] = dispatch.shader.source.encode()
        files[f"{stem}.spv"] = compile_glsl(dispatch.shader.source, adapter.version)
        files[f"{stem}.json"] = json.dumps(table, indent=2).encode()
    tensors = {f"input_{name}": arguments[name] for name in reference.tensors}
    for name, pack in kernel.prepack.items():  # the shader's binding holds the packed weight
        tensors[f"input_{name}"] = packed(name, pack, arguments[name])
    for name, result in zip(kernel.outputs, reference.expected(arguments), strict=True):
        tensors[f"expected_{name}"] = result
    vectors = io.BytesIO()
    tensors |= {name: x.float() for name, x in tensors.items() if x.dtype == torch.bfloat16}
    np.savez(vectors, **{name: tensor.numpy() for name, tensor in tensors.items()})
    files[f"{kernel.name}.npz"] = vectors.getvalue()
    return files
