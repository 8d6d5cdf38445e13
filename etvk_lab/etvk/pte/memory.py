"""What ET-VK will allocate on the GPU for a `.pte`, by the rules in its source."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch

from ...base.sizes import round_up
from ...importers.pte import Method
from ...importers.pte.files import Call, DelegateCall
from ...measure.memory import KINDS, Allocation, MemoryKind, MemoryReport
from .gaps import short_name
from .tensors import GpuTensor, own_tensors, staged_dtypes, tensor_name, tensors_of

_IM2COL_BYTES, _IM2COL_CHANNELS = 16 << 20, 128  # from Conv2dGemm.cpp and Convolution.cpp


def computed_memory(method: Method) -> MemoryReport:
    """Each delegate allocates for itself, when the file is loaded. A phase is one op."""
    rows: list[Allocation] = []
    totals, phase = dict.fromkeys(KINDS, 0), 0
    for delegate in method.body.calls:
        if not isinstance(delegate, DelegateCall):
            continue
        # Tensors that share an object all start at its beginning, so the largest sets its size.
        objects: defaultdict[tuple[MemoryKind, object], list[Allocation]] = defaultdict(list)
        for shared, row in _allocations(method, delegate, phase):
            objects[row.kind, object() if shared is None else shared].append(row)
        for (kind, _), users in objects.items():
            rows += [row._replace(offset=totals[kind]) for row in users]
            totals[kind] += max(row.allocated_bytes for row in users)
        phase += len(delegate.body.calls)
    table = pd.DataFrame(rows, columns=Allocation._fields)
    device = "ET-VK (computed from the file)"
    return MemoryReport(sum(totals.values()), table, pd.Series(totals), device, computed=True)


def _allocations(
    method: Method, delegate: DelegateCall, start: int
) -> Iterator[tuple[object, Allocation]]:
    """Each with the shared object that it lies in, or None if it has memory of its own."""
    body, nodes = delegate.body, {node.name: node for node in method.graph.nodes}
    calls = [call for call in body.calls if isinstance(call, Call)]
    end = start + max(len(calls) - 1, 0)
    staging = staged_dtypes(method, delegate)
    last_use = {i: at for at, call in enumerate(calls, start) for i, _ in tensors_of(call, body)}
    last_use |= dict.fromkeys(body.outputs, end)
    seen: dict[int, GpuTensor] = {}

    def row(tensor: GpuTensor, kind: MemoryKind, first: int = start, last: int = end) -> Allocation:
        logical, size = math.prod(tensor.shape) * tensor.dtype.itemsize, _bytes(tensor)
        return Allocation(tensor.name, kind, logical, size - logical, size, 0, first, last)

    for phase, call in enumerate(calls, start):
        node, op = nodes.get(method.nodes.get((delegate.id, call.id), "")), short_name(call.name)
        for index, is_result in tensors_of(call, body):
            stored, is_new = body.values[index], index not in seen
            name = tensor_name(node, stored, is_result) if node else op
            layout = stored.layout if stored.data is None else None
            tensor = seen[index] = GpuTensor(name, stored.shape, stored.dtype, layout, None, op)
            if stored.data is not None:  # each op that reads a constant packs it for itself
                if op not in ("prepack", "sdpa_with_kv_cache"):
                    yield None, row(tensor, "weights")
            elif is_new and op == "prepack":
                yield stored.shared_object, row(tensor, "weights")
            elif is_new:
                first = start if index in body.inputs else phase
                yield stored.shared_object, row(tensor, "activations", first, last_use[index])
            if is_new and index in staging:
                staged = tensor._replace(name=f"{name} (staging)", dtype=staging[index])
                yield None, row(staged, "staging")
        operands = [seen.get(index) or body.values[index] for index in call.arguments]
        slots = itertools.count()  # every op takes its scratch from the same few objects
        for tensor in _with_scratch(op, operands, list(own_tensors(op, operands, node))):
            if tensor.name.endswith("(packed weight)"):
                continue
            if tensor.name.endswith(")"):
                yield ("scratch", next(slots)), row(tensor, "activations", phase, phase)
            else:
                yield None, row(tensor, "caches")


def _with_scratch(op: str, operands: list[Any], own: list[GpuTensor]) -> list[GpuTensor]:
    """An op's own tensors, with those that are never the largest, and so pass no limit."""
    x, out = operands[0], operands[-1]
    if "sdpa" in op and own:  # a lone custom_sdpa has none that are known
        name = own[-1].name.replace("(scores)", "(probabilities)")
        return [*own, own[-1]._replace(name=name, dtype=x.dtype)]
    if op == "linear_q4gsw" and x.dtype == torch.float16:
        return [x._replace(name=f"{out.name} (transposed input)")]
    if op == "linear_dq8ca_q4gsw":
        return [x._replace(name=f"{out.name} (quantized input)", dtype=torch.int8)]
    if op in ("convolution", "conv_with_clamp") and len(x.shape) == 4:
        (outputs, inputs, *kernel), (height, width) = operands[1].shape, out.shape[2:]
        is_plain = operands[8] == 1 and not operands[6] and set(operands[5]) == {1}
        if is_plain and kernel != [1, 1] and outputs >= _IM2COL_CHANNELS:
            depth = math.prod(kernel) * round_up(inputs, 4)
            rows = min(height, max(1, _IM2COL_BYTES // (width * depth * x.dtype.itemsize)))
            return [
                x._replace(name=f"{out.name} (im2col)", shape=(rows * width, depth), layout=None)
            ]
    return own


def _bytes(tensor: GpuTensor) -> int:
    """A texture holds whole texels, and a packed weight whole blocks of four by four."""
    shape = list(tensor.shape) or [1]
    if tensor.layout is None:
        shape[:2] = [round_up(length, 4) if length > 1 else 1 for length in shape[:2]]
    elif tensor.layout.storage == "texture":
        shape = [4, *tensor.extents]
    return math.prod(shape) * tensor.dtype.itemsize
