"""The tensors that ET-VK would make for a `.pte`, and which of them pass a device's limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...base import dtypes, sizes
from ...base.capabilities import Limits
from ...base.options import INT8_PACKINGS, Layout
from ...graph.nodes import Node
from ...importers.pte import Method
from ...importers.pte.files import Body, Call, DelegateCall, Members, Stored
from .gaps import short_name

_AXES = ("width", "height", "depth")
_FEATURES = {
    torch.float16: "fp16",
    torch.int64: "int64",
    **dict.fromkeys((torch.int8, torch.uint8, torch.bool), "int8"),
}
_FEATURE_CURES = {
    "fp16": "export a float32 model, without precision='fp16' (ExecuTorch's force_fp16)",
    "int64": "export with partitioner={'downcast_64_bit': True}",
    "int8": "keep its ops on the CPU, with on_cpu=[...]",
}


class GpuTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout | None
    """None for a weight that its op lays out itself."""
    staged: torch.dtype | None
    """Its dtype in a staging buffer, through which inputs, outputs and weights pass."""
    op: str

    @property
    def is_read_as_words(self) -> bool:
        """Whether its shaders take its bytes four at a time, and so need no 8-bit types."""
        if self.layout:
            return self.layout.packing in INT8_PACKINGS
        return self.dtype == torch.uint8 or (self.dtype == torch.int8 and "et_vk." in self.op)

    @property
    def extents(self) -> tuple[int, int, int]:
        """Of its texture, in texels. Batches are stacked along the depth."""
        assert self.layout is not None
        batch, *lengths = (1, 1, 1, 1, *self.shape)[-4:]
        packed = {"channels": 0, "height": 1}.get(self.layout.packing, 2)
        lengths[packed] = -(-lengths[packed] // 4)
        return lengths[2], lengths[1], lengths[0] * batch


class Excess(NamedTuple):
    name: str
    limit: str
    needed: int
    allowed: int
    what: str
    suggestion: str


def gpu_tensors(method: Method) -> Iterator[GpuTensor]:
    """Each under the name of the graph's value that it holds, or else of the node that uses it."""
    nodes = {node.name: node for node in method.graph.nodes}
    for delegate in method.body.calls:
        if not isinstance(delegate, DelegateCall):
            continue
        body = delegate.body
        staging = staged_dtypes(method, delegate)
        seen: dict[int, GpuTensor] = {}
        for call in body.calls:
            assert isinstance(call, Call)
            node = nodes.get(method.nodes.get((delegate.id, call.id), ""))
            for index, is_result in tensors_of(call, body):
                # The result of a prepack is named by the first node that reads it.
                if index in seen or (node is None and call.name == "et_vk.prepack.default"):
                    continue
                stored = body.values[index]
                name = tensor_name(node, stored, is_result) if node else call.name
                layout = stored.layout if stored.data is None else None
                staged = staging.get(index) if stored.data is None else stored.dtype
                seen[index] = GpuTensor(name, stored.shape, stored.dtype, layout, staged, call.name)
                yield seen[index]
            operands = [seen.get(index) or body.values[index] for index in call.arguments]
            yield from own_tensors(short_name(call.name), operands, node)


def tensors_of(call: Call, body: Body) -> Iterator[tuple[int, bool]]:
    """The index of each tensor that an op takes, alone or in a list, and whether it is a result."""
    for argument in call.arguments:
        listed = body.values[argument]
        for index in listed.ids if isinstance(listed, Members) else [argument]:
            if index >= 0 and isinstance(body.values[index], Stored):
                yield index, argument == call.arguments[-1]


def staged_dtypes(method: Method, delegate: DelegateCall) -> dict[int, torch.dtype]:
    """Of its inputs and outputs, by index. The host narrows an int64 before it is staged."""
    body = delegate.body
    outside = (method.body.values[index] for index in delegate.arguments)
    return {
        index: body.values[index].dtype if edge.dtype == torch.int64 else edge.dtype
        for index, edge in zip((*body.inputs, *body.outputs), outside, strict=False)
        if isinstance(edge, Stored) and isinstance(body.values[index], Stored)
    }


def tensor_name(node: Node, stored: Stored, is_result: bool) -> str:
    for value in (*node.outputs, *node.inputs) if is_result else node.inputs:
        if value.is_tensor and tuple(map(sizes.largest, value.shape)) == stored.shape:
            return value.name
    return node.name


def own_tensors(op: str, operands: list[Any], node: Node | None) -> Iterator[GpuTensor]:
    """Those that an op makes for itself, and the file therefore does not declare."""
    x, out = operands[0], operands[-1]
    if not isinstance(x, GpuTensor) or not isinstance(out, GpuTensor):
        return

    def own(role: str, shape: tuple[int, ...], **fields: Any) -> GpuTensor:
        name = f"{node.name if node else x.name} ({role})"
        return out._replace(name=name, shape=shape, staged=None, **fields)

    if op == "sdpa_with_kv_cache":  # the caches and the scores are stored as q is
        states = [value.name for value in node.mutated] if node else []
        names = states if len(states) == 2 else ["k_cache", "v_cache"]
        for cache, name in zip(operands[3:5], names, strict=True):
            yield cache._replace(name=name, layout=x.layout, staged=None)
        rows, columns = (sizes.round_up(each.shape[1], 4) for each in (x, operands[3]))
        yield own("scores", (1, x.shape[2], rows, columns), layout=x.layout)
    elif op == "sdpa":
        yield own("scores", (*x.shape[:3], operands[1].shape[2]), dtype=torch.float32)
    elif op in ("convolution", "conv_with_clamp") and len(x.shape) == 3:
        if x.layout and x.layout.packing == "channels":
            yield own("packed weight", operands[1].shape)
    elif op == "q8ta_conv2d" and operands[13] == 1 and x.shape[1] % 4 == 0:
        channels, (height, width) = x.shape[1], out.shape[2:]
        if channels >= 32 or height * width <= 4096:  # Q8taConv2d.cpp's choice, except on a Mali
            yield own(
                "im2col", (channels * math.prod(operands[9]), height, sizes.round_up(width, 4))
            )


def excesses(tensors: Iterable[GpuTensor], limits: Limits) -> Iterator[Excess]:
    lacking: dict[str, list[GpuTensor]] = {}
    rows: dict[Excess, None] = {}
    for tensor in tensors:
        rows |= dict.fromkeys((*_texture_excesses(tensor, limits), *_buffer_excess(tensor, limits)))
        feature = _FEATURES.get(tensor.dtype)
        if feature in limits.without and not tensor.is_read_as_words:
            lacking.setdefault(str(feature), []).append(tensor)
    yield from rows
    for feature, (first, *others) in lacking.items():
        what = f"{dtypes.name(first.dtype)} elements"
        if others:
            what += f", here and in {len(others):,} more"
        cure = _FEATURE_CURES[feature]
        if all(tensor.dtype == torch.bool for tensor in (first, *others)):
            cure = "export with limits= (ExecuTorch's skip_bool_tensors)"
        yield Excess(first.name, feature, 1, 0, what, cure)


def _texture_excesses(tensor: GpuTensor, limits: Limits) -> Iterator[Excess]:
    allowed = limits.max_texture_extent
    if allowed is None or tensor.layout is None or tensor.layout.storage != "texture":
        return
    cure = f"export with limits= (ExecuTorch's texture_limits={(allowed,) * 3})"
    if "sdpa" in tensor.op:
        cure = "export with limits= or storage='buffer' (ExecuTorch's texture_limits=(1, 1, 1))"
    for axis, needed in zip(_AXES, tensor.extents, strict=True):
        if needed > allowed:
            yield Excess(
                tensor.name, "max_texture_extent", needed, allowed, f"texture {axis}", cure
            )


def _buffer_excess(tensor: GpuTensor, limits: Limits) -> Iterator[Excess]:
    is_buffer = tensor.layout is not None and tensor.layout.storage == "buffer"
    dtype, allowed = tensor.staged or (tensor.dtype if is_buffer else None), limits.max_buffer_bytes
    if dtype is None or allowed is None:
        return
    needed = math.prod(tensor.shape) * dtype.itemsize
    # fp16 halves weights and intermediates, but inputs and outputs are staged as they are.
    halves = dtype == torch.float32 and (tensor.layout is None or not tensor.staged)
    if tensor.name.endswith("(scores)"):
        cure = "export with storage='texture', or for a shorter prompt or context"
    elif halves and needed <= 2 * allowed and "fp16" not in limits.without:
        cure = "export with precision='fp16' (ExecuTorch's force_fp16)"
    else:
        cure = f"keep {tensor.op} on the CPU, with on_cpu=[{tensor.op!r}]"
    if needed > allowed:
        what = "staging buffer" if tensor.staged else "buffer"
        yield Excess(tensor.name, "max_buffer_bytes", needed, allowed, what, cure)
