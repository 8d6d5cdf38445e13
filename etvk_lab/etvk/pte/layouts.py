"""Chooses each exported op's layout: one that it needs, the user's, or one that is safer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any
from unittest import mock

import torch

from ...base.options import Layout
from ...base.profiles import VULKAN_MINIMUM
from ...graph.graph import Graph
from .gaps import REDUCTIONS, short_name
from .partitioner import site_of
from .replay import kv_caches
from .settings import Settings
from .toolchain import op_name, origin_of

_LONGEST_SUM_OF_HALVES = 512


@contextlib.contextmanager
def preferring_layouts(graph: Graph, settings: Settings) -> Iterator[None]:
    """Give each op the layout that is wanted, if it accepts that one.

    The partitioner has overrides for storage and packing, but the pass that tags tensors ignores
    them. So the choice is narrowed here, just before that pass makes it.
    """
    from executorch.backends.vulkan import utils
    from executorch.backends.vulkan._passes import TagMemoryMetaPass
    from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkMemoryLayout

    constrain = TagMemoryMetaPass.constrain_op_repsets
    wanted = {
        node.name: settings.layout(graph, node.outputs[0].name)
        for node in graph.nodes
        if node.outputs
    }
    # A cache is stored as its attention's q is, and the exporter does not see that it is too long.
    extent = settings.options.limits.max_texture_extent or math.inf
    too_long = {cache for cache in kv_caches(graph) if cache.shape[1] > extent}
    wanted |= {node.name: Layout("buffer") for node in graph.nodes if too_long & set(node.inputs)}

    def wishes(layout: Layout) -> Iterator[Any]:
        every = set(VkMemoryLayout)
        if layout.storage != "auto":
            both = (every, set()) if layout.storage == "buffer" else (set(), every)
            yield utils.TensorRepSet(*both)
        if layout.packing != "auto":
            packed = {VkMemoryLayout[f"TENSOR_{layout.packing.upper()}_PACKED"]}
            yield utils.TensorRepSet(packed, packed)

    def prefer(self: Any, choices: Any) -> None:
        node = choices.op_node
        layout = wanted.get(origin_of(node)) or settings.layout(graph, "")
        # The first wish wins.
        layouts = [_needed_layout(node), layout, _safer_layout(node, settings.half)]
        for wish in chain(*map(wishes, [layout] if settings.verbatim else layouts)):
            choices.try_constrain_with_out_repset(wish)
            for index, argument in enumerate(node.args):
                if self.is_non_constant_tensor_node(argument):
                    choices.try_constrain_with_arg_repset(index, wish)
        constrain(self, choices)

    with mock.patch.object(TagMemoryMetaPass, "constrain_op_repsets", prefer):
        yield


def _needed_layout(node: torch.fx.Node) -> Layout:
    """What keeps an op out of a gap."""
    name = short_name(op_name(node))
    if name in ("argmax", "argmin"):
        return Layout("buffer")
    if name == "embedding":
        return Layout(packing="width")
    return Layout("texture") if "sdpa" in name and _has_ragged_rows(node) else Layout()


def _safer_layout(node: torch.fx.Node, half: bool) -> Layout:
    """Where one of an op's two shaders is wrong for some values, the storage of the other."""
    name = short_name(op_name(node))
    if name in REDUCTIONS:  # in a buffer, the result stops at 65,504 in any dtype
        return Layout("texture")
    if name == "native_layer_norm":  # in a buffer, the squares of halves overflow
        return Layout("texture" if site_of(node, {}).out.dtype == torch.float16 else "auto")
    if name in ("log10", "rsqrt"):  # a texel's unused channels become infinite, and then NaN
        site = site_of(node, {})
        return Layout("buffer" if site.rank == 4 and site[0].shape[1] % 4 else "auto")
    if name in ("_softmax", "_log_softmax"):  # in a texture, many shapes come out wrong
        x, dim, *_ = site_of(node, {}).arguments
        is_too_long = half and x.shape[dim] > _LONGEST_SUM_OF_HALVES
        is_too_large = (
            math.prod(x.shape) * x.dtype.itemsize > VULKAN_MINIMUM["maxStorageBufferRange"]
        )
        return Layout("auto" if is_too_long or is_too_large else "buffer")
    return Layout()


def _has_ragged_rows(attention: torch.fx.Node) -> bool:
    """ET-VK's attention is right in buffers only if their rows are whole texels."""
    q, k = (operand.meta["val"] for operand in attention.args[:2])  # type: ignore[union-attr]
    lengths = [q.shape[3]] if "cache" in op_name(attention) else [q.shape[3], k.shape[2]]
    return any(not isinstance(length, int) or length % 4 for length in lengths)
