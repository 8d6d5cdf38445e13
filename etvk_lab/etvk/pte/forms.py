"""Equal forms of ops, for where ET-VK runs the form and not the op. `gaps.py` has the reasons."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table

from ...base import sizes
from ...graph.graph import Graph
from ...graph.nodes import Node, Value, with_sizes
from ...ops.attention import CUSTOM_SDPA, SDPA_WITH_KV_CACHE, UPDATE_CACHE, CacheCall
from ...ops.copies import COPIES
from ...ops.registry import torch_op

Tensor = torch.Tensor
_IMAGE_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training", "group_norm")


def spelled_out(node: Node) -> Node:
    """The node with the arguments that PyTorch would fill in or clamp, and ET-VK would not."""
    name, given = node.op.short_name, dict(node.arguments)
    if not node.inputs or not node.op.name.startswith(("aten.", "et_vk.")):
        return node
    x = node.inputs[0]

    def constant(data: Tensor, dtype: torch.dtype = x.dtype) -> Value:
        return Value(node.name, tuple(data.shape), dtype, "constant", data=data.to(dtype))

    if name == "slice":
        length = x.shape[given["dim"]]
        for key in ("start", "end"):
            if type(end := given[key]) is int and abs(end) > sizes.bounds(length)[0]:
                clamped = sizes.minimum(end, length) if end > 0 else sizes.maximum(end + length, 0)
                given[key] = None if key == "end" and end >= sizes.largest(length) else clamped
    if name.startswith("apply_rotary_emb"):  # its shader reads the tables in the dtype of q
        for key in given.keys() & {"cos", "sin"}:
            if given[key].kind == "constant" and given[key].dtype != x.dtype:
                given[key] = constant(given[key].data)
    if name in (*_IMAGE_NORMS, "layer_norm", "native_layer_norm", "rms_norm"):
        shape = x.shape[1:2] if name in _IMAGE_NORMS else x.shape[-1:]
        shape = with_sizes(given.get("normalized_shape", shape))
        for key, fill in (("weight", 1.0), ("bias", 0.0)):
            if key in given and given[key] is None and not sizes.symbols_in(*shape):
                given[key] = constant(torch.full(shape, fill))
    if name == "linear_q4gsw" and (rows := -given["weights"].shape[0] % 8):
        for key, padding in (
            ("weights", (0, 0, 0, rows)),
            ("weight_scales", (0, rows)),
            ("bias", (0, rows)),
        ):
            if given[key] is not None and given[key].kind == "constant":
                given[key] = constant(F.pad(given[key].data, padding), given[key].dtype)
    return replace(node, arguments=given)


def form_of(node: Node, plain: bool, verbatim: bool) -> Callable[..., Any] | None:
    """A function of the node's arguments, in order."""
    name, given = node.op.short_name, node.arguments
    if name == "hardswish" and plain:
        return lambda x: x * (x + 3).clamp(0, 6) / 6
    if plain and is_product_of_activations(node):
        if name == "linear":
            return lambda x, weight, bias: _batched_product(x, weight.mT, bias)
        return _batched_product
    if verbatim or not node.inputs or not node.outputs:
        return None
    if not node.op.name.startswith(("aten.", "dim_order_ops.")):
        return None
    x, out = node.inputs[0], node.outputs[0]
    if node.op in COPIES and out.dtype == torch.bool:
        return lambda x, *ignored: x != 0
    if not x.shape and "dim" in given and not any(value.shape for value in node.outputs):
        return lambda *values: _on_one_element(node, values)
    if name in ("argmax", "argmin") and x.shape and given["dim"] is not None:
        return lambda x, dim, keepdim: _last_axis(node.op.reference, x, dim, keepdim)
    if name == "rms_norm" and not plain and _suits_etvks_rms_norm(x, given["weight"]):
        eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        return lambda x, shape, weight, _: torch.ops.et_vk.rms_norm(x, weight, eps)
    if name == "cat" and any(value.dtype != out.dtype for value in node.inputs):
        return lambda parts, dim: torch.cat([part.to(out.dtype) for part in parts], dim)
    if name == "_adaptive_avg_pool2d" and out.shape[-2:] == (1, 1):
        return lambda x, size: x.mean((-2, -1), keepdim=True)
    if name.lstrip("_") == "log_softmax" and not plain:  # ET-VK's turns minus infinity into 0
        return lambda x, *more: node.op.reference(x, *more) + torch.where(x > -torch.inf, 0, x)
    if node.op.name in ("aten.sort.default", "aten.argsort.default") and x.dtype != torch.bool:
        part = 1 if name == "argsort" else slice(None)  # only topk has a kernel
        return lambda x, dim, descending: x.topk(x.shape[dim], dim, descending)[part]
    if name in ("nonzero", "argwhere") and x.shape:
        return _nonzero
    if name in _IMAGE_NORMS and len(x.shape) != 4 and len(node.outputs) == 1:
        return lambda x, *others: node.op.reference(_as_image(x), *others).reshape(x.shape)
    if name == "upsample_nearest1d" and node.op.name.endswith(".vec"):
        return _nearest_1d
    return None


def decomposed(node: Node) -> Callable[..., Any] | None:
    """For `decompose=`, a function of the node's arguments that avoids the op's own kernel."""
    name = node.op.short_name.lstrip("_")
    if not node.op.name.startswith("aten.") or node.mutated:
        return None
    if name in ("softmax", "log_softmax", "safe_softmax"):
        return lambda x, dim, *ignored: _softmax(x.to(node.outputs[0].dtype), dim, "log" in name)
    if name == "layer_norm":
        return _layer_norm
    parts = decomposition_table.get(torch_op(node.op.name))
    # PyTorch's other decompositions end in its primitives, which ExecuTorch lacks.
    if parts and parts.__module__ == "torch._decomp.decompositions":
        op = replace(node.op, reference=parts)
        op.signature = node.op.signature
        return lambda *values: op.call(dict(zip(node.arguments, values, strict=True)))
    return (lambda x: 1 / (1 + (-x).exp())) if name == "sigmoid" else None


def _suits_etvks_rms_norm(x: Value, weight: Value | None) -> bool:
    """PyTorch's own decomposition would leave the delegate to add its epsilon."""
    if weight is None or weight.kind != "constant":
        return False
    return len(x.shape) <= 4 and (weight.shape, weight.dtype) == (x.shape[-1:], x.dtype)


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any
) -> Tensor:
    axes = list(range(-len(shape), 0))
    x = x - x.mean(axes, True)
    x = x / ((x * x).mean(axes, True) + eps).sqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _softmax(x: Tensor, dim: int, logarithm: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    total = shifted.exp().sum(dim, keepdim=True)
    return shifted - total.log() if logarithm else shifted.exp() / total


def is_product_of_activations(node: Node) -> bool:
    """The delegate turns `x @ y.T` into a `linear`, whose weight must be a constant."""
    if node.op.name not in ("aten.linear.default", "aten.matmul.default", "aten.mm.default"):
        return False
    x, weight = list(node.arguments.values())[:2]
    return weight.kind != "constant" and len(weight.shape) == 2 and x.dtype == weight.dtype


def _batched_product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = torch.bmm(x.reshape(1, -1, x.shape[-1]), matrix[None]).reshape(*x.shape[:-1], -1)
    return out if bias is None else out + bias


def _on_one_element(node: Node, values: tuple[Any, ...]) -> Any:
    """PyTorch lets a scalar have a dim 0, and ExecuTorch's kernels do not."""
    raised = (x.reshape(-1) if isinstance(x, Tensor) else x for x in values)
    result = node.op.call(dict(zip(node.arguments, raised, strict=True)))
    return [x.reshape(()) for x in result] if node.returns_list else result.reshape(())


def _last_axis(reduce: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool) -> Tensor:
    found = reduce(x.movedim(dim, -1), -1)
    return found.unsqueeze(dim) if keepdim else found


def _nonzero(x: Tensor) -> Tensor:
    """The file would declare its columns to lie one after another, and the kernel writes rows."""
    places, columns = torch.ops.aten.view_copy(x.flatten().nonzero(), [-1]), []
    for length in reversed(x.shape):
        columns.append(places % length)
        places = places // length
    return torch.stack(columns[::-1], 1)


def _as_image(x: Tensor) -> Tensor:
    return x.flatten(2).unsqueeze(2) if x.dim() > 2 else x[:, :, None, None]


def _nearest_1d(x: Tensor, size: list[int] | None, scales: list[float] | None) -> Tensor:
    size, scales = size and [1, *size], scales and [1.0, *scales]
    return torch.ops.aten.upsample_nearest2d.vec(x.unsqueeze(2), size, scales).squeeze(2)


# Attention


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    fused: bool,
    lowest: float,
    has_empty_rows: bool = True,
) -> Tensor:
    """PyTorch's attention over [B, H, S, D], as `et_vk.sdpa` if `fused`, or else in plain ops.

    A query that may see no key gives zeros, so a hidden score is `lowest` and not minus infinity.
    """
    if is_causal:
        mask, has_empty_rows = torch.arange(q.shape[2])[:, None] >= torch.arange(k.shape[2]), False
    bias = sees_a_key = None
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], k.shape[2])[(None,) * (4 - mask.dim())]
        if mask.dtype == torch.bool:
            seen = mask.to(q.dtype)
            bias = (seen - 1) * -lowest
        else:
            seen, bias = (mask > -torch.inf).to(q.dtype), mask.to(q.dtype).clamp(min=lowest)
        sees_a_key = seen.amax(-1, keepdim=True)
    k, v = (_with_heads(x, q.shape[1]) for x in (k, v))
    if fused and v.shape[3] == q.shape[3]:
        out = torch.ops.et_vk.sdpa(q, k, v, bias, scale)
    else:
        scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
        out = (scores if bias is None else scores + bias).softmax(-1) @ v
    return out * sees_a_key if sees_a_key is not None and has_empty_rows else out


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def sdpa(arguments: dict[str, Any], fused: bool, lowest: float) -> Tensor:
    q, k, v, mask = list(arguments.values())[:4]
    operands = (x[(None,) * (4 - x.dim())] for x in (q, k, v))
    causal, scale = arguments.get("is_causal", False), arguments["scale"]
    out = _attention(*operands, mask, causal, scale, fused, lowest)  # type: ignore[call-arg]
    return out if q.dim() == 4 else out.reshape(*q.shape[:-1], v.shape[-1])


def is_plain_attention(node: Node) -> bool:
    """Whether it is attention without a cache, of a shape that `sdpa` takes."""
    if node.op.short_name not in ("scaled_dot_product_attention", "sdpa"):
        return False
    (q, k, v), out = node.inputs[:3], node.outputs[0]
    same_batch = len(q.shape) <= 4 and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]
    regular = same_batch and len(q.shape) == len(k.shape) == len(v.shape) > 1
    is_empty = 0 in (*q.shape, *v.shape) or sizes.symbols_in(q.shape[-1])
    dropout = node.arguments.get("dropout_p")
    return regular and q.shape[:-1] == out.shape[:-1] and not is_empty and not dropout


def cached_attentions(graph: Graph) -> list[Node]:
    """The nodes that can be ET-VK's `sdpa_with_kv_cache`.

    Its caches take no first value, and nothing can read them but that one node.
    """
    readers = Counter([*graph.outputs, *(v for node in graph.nodes for v in node.inputs)])

    def can_be(call: CacheCall) -> bool:
        caches = (call.k_cache, call.v_cache)
        private = all(v.kind == "state" and readers[v] == 1 for v in caches)
        empty = all(v.data is None or not v.data.any() for v in caches)
        alike = len({x.dtype for x in (call.q, call.k, call.v, *caches)}) == 1
        regular = call.q.shape[0] == 1 and call.k_cache.shape == call.v_cache.shape
        sees_all = call.window is None or call.window >= call.k_cache.shape[1]
        causal = call.is_causal and call.mask is None and not call.dropout and sees_all
        return private and empty and alike and regular and causal

    cached = (node for node in graph.nodes if node.op is SDPA_WITH_KV_CACHE)
    return [node for node in cached if can_be(CacheCall(**node.arguments))]


def with_joined_cache_writes(graph: Graph) -> Graph:
    """Two `update_cache`s and the `custom_sdpa` after them as one node, which ET-VK needs."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is CUSTOM_SDPA:
            call = with_sizes(node.arguments)
            k, v = (
                next((n for n in reversed(nodes) if call[cache] in n.inputs), node)
                for cache in ("k_cache", "v_cache")
            )
            if k is not v and all(_writes_rows_of(write, call) for write in (k, v)):
                rows = {"k": k.inputs[0], "v": v.inputs[0], "seq_len": None, **node.arguments}
                arguments = {key: rows[key] for key in SDPA_WITH_KV_CACHE.signature.parameters}
                nodes = [n for n in nodes if n not in (k, v)]
                node = replace(node, op=SDPA_WITH_KV_CACHE, arguments=arguments)
        nodes.append(node)
    return graph.derive(nodes, graph.outputs)


def _writes_rows_of(write: Node, call: dict[str, Any]) -> bool:
    if write.op is not UPDATE_CACHE or write.inputs[0].kind == "state":
        return False
    place = with_sizes(write.arguments["pos"]), write.inputs[0].shape[1]
    return place == (call["pos"], call["q"].shape[1])


def etvk_cached_attention(call: CacheCall) -> Tensor:
    """ET-VK always scales by 1 / sqrt(D), so any other scale goes into q."""
    q = call.q if call.scale is None else call.q * (call.scale * call.q.shape[3] ** 0.5)
    operands = (q, call.k, call.v, call.k_cache, call.v_cache, call.pos, q.shape[1])
    return torch.ops.llama.sdpa_with_kv_cache(*operands, None, 0.0, True, None)


def write_cache(value: Tensor, cache: Tensor, pos: int) -> None:
    rows = torch.arange(pos, pos + value.shape[1])
    cache.index_copy_(1, rows, value.to(cache.dtype))


def plain_cached_attention(call: CacheCall, fused: bool, lowest: float) -> Tensor:
    """Over the whole of the caches, with a mask that hides the rows that do not count."""
    q, mask, length, capacity = call.q, call.mask, call.q.shape[1], call.k_cache.shape[1]
    if call.k is not None:
        write_cache(call.k, call.k_cache, call.pos)
        write_cache(call.v, call.v_cache, call.pos)
    spans = mask is not None and mask.shape[-1] != 1
    keys = torch.arange(mask.shape[-1] if spans else capacity)
    queries = torch.arange(call.pos, call.pos + length)[:, None]
    seen = keys <= (queries if call.is_causal else capacity if spans else queries[-1:])
    if call.window is not None:
        seen = seen & (keys > queries - call.window)
    if mask is not None:
        seen = seen & mask if mask.dtype == torch.bool else mask.masked_fill(~seen, -torch.inf)
    k, v = (x[:, : keys.shape[0]].to(q.dtype).transpose(1, 2) for x in (call.k_cache, call.v_cache))
    out = _attention(
        q.transpose(1, 2), k, v, seen, False, call.scale, fused, lowest, mask is not None
    )
    return out.transpose(1, 2)
