"""Rules that gather the writes to a KV cache into the attention that reads it."""

from __future__ import annotations

from ...base import sizes
from ...graph.nodes import Node, Value, with_sizes
from ...ops.attention import CUSTOM_SDPA, SDPA_WITH_KV_CACHE, UPDATE_CACHE
from ...ops.registry import REGISTRY
from ...ops.rms_norm import RMS_NORM
from ...ops.rotary import MAX_NORMED_DEPTH
from ...ops.rotary_attention import ROTARY_ATTENTION
from ..rewriter import Rewriter

_ROTARY = [
    REGISTRY[f"et_vk.{name}.default"] for name in ("apply_rotary_emb", "apply_rotary_emb_hf")
]


def _last_update(graph: Rewriter, cache: Value, reader: Node) -> Node | None:
    """The update of `cache` that nothing else sees before `reader` does."""
    earlier = [user for user in graph.users[cache] if graph.position[user] < graph.position[reader]]
    update = max(earlier, key=graph.position.__getitem__, default=None)
    if update is None or update.op is not UPDATE_CACHE or update.arguments["cache"] is not cache:
        return None
    rows, query = update.arguments["value"], reader.arguments["q"]
    same_place = with_sizes(update.arguments["pos"]) == with_sizes(reader.arguments["pos"])
    fits = same_place and rows.shape[1] == query.shape[1] and rows not in graph.mutable
    return update if fits and graph.supported(update) else None


def sdpa_with_kv_cache(graph: Rewriter, node: Node) -> Node | None:
    """Two update_cache nodes and the custom_sdpa after them, all at one position, become one op."""
    if node.op is not CUSTOM_SDPA or not graph.supported(node):
        return None
    q, k_cache, v_cache, pos, *rest = node.arguments.values()
    k_update, v_update = (_last_update(graph, cache, node) for cache in (k_cache, v_cache))
    if k_update is None or v_update is None or k_cache is v_cache:
        return None
    k, v = k_update.arguments["value"], v_update.arguments["value"]
    arguments = [q, k, v, k_cache, v_cache, pos, None, *rest]
    return graph.fuse([k_update, v_update, node], SDPA_WITH_KV_CACHE, arguments, node.outputs)


def rotary_into_cache(graph: Rewriter, node: Node) -> Node | None:
    """The rotary embedding writes K straight to its cache, and carries V along."""
    if node.op is not SDPA_WITH_KV_CACHE or not graph.supported(node):
        return None
    settings = dict(node.arguments)
    q, k, v, k_cache, v_cache = map(settings.pop, ("q", "k", "v", "k_cache", "v_cache"))
    rotary = graph.absorbable(q, node)
    if rotary is None or rotary.op not in _ROTARY or rotary.outputs != (q, k):
        return None
    if v.shape[3] != k.shape[3] or node.inputs.count(q) + node.inputs.count(k) != 2:
        return None
    plain_q, plain_k, *tables = rotary.arguments.values()
    arguments = [tables, plain_q, plain_k, v, k_cache, v_cache, settings, {}]
    return graph.fuse([rotary, node], ROTARY_ATTENTION, arguments, node.outputs)


def norms_into_rotary(graph: Rewriter, node: Node) -> Node | None:
    """RMS norms of the heads of Q and K are computed by the rotary embedding that reads them."""
    if node.op is not ROTARY_ATTENTION:
        return None
    arguments, parts = {**node.arguments, "norms": {}}, []
    for name in "qk":
        norm = graph.absorbable(arguments[name], node)
        if norm is None or norm.op is not RMS_NORM or node.inputs.count(arguments[name]) != 1:
            return None
        x, weight, eps = norm.arguments.values()
        if weight is None or sizes.largest(x.shape[-1]) > MAX_NORMED_DEPTH:
            return None
        arguments[name], arguments["norms"][name] = x, [weight, eps]
        parts.append(norm)
    return graph.fuse([*parts, node], ROTARY_ATTENTION, list(arguments.values()), node.outputs)
