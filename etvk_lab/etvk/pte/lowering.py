"""Lowers a graph through ExecuTorch's Vulkan partitioner, with the lab's options."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...base.errors import LabError
from ...base.options import Layout, Options
from ...graph.graph import Graph
from ...importers.pte import Method
from ...importers.pte.assembly import CallId
from ...importers.pte.files import Reader, reading
from .partitioner import Refusal, make_partitioner, refusals_in, skip_reasons
from .replay import export_graph, kv_caches
from .toolchain import exporting, mark, origin_of, without_repeated_work

# Ops of these namespaces have no kernels on ExecuTorch's CPU.
_VULKAN_ONLY = ("et_vk.",)


@dataclass(frozen=True)
class Settings:
    """What an export is asked for: `compile`'s options, and the partitioner's own."""

    options: Options
    partitioner: Mapping[str, Any]

    @property
    def half(self) -> bool:
        asked = self.options.precision == "fp16" and "fp16" not in self.options.limits.without
        return self.partitioner.get("force_fp16", asked)

    def layout(self, graph: Graph, name: str) -> Layout:
        """The layout that is wanted for a value."""
        options = self.options
        if name in options.layouts:
            return options.layouts[name]
        if options.storage == "exported":
            return graph.exported.get(name, Layout())
        return Layout(options.storage, options.packing)


class _NoKernel(Exception):
    """The partitioner left ops on the CPU that have no kernel there. It holds their nodes."""


def lower(graph: Graph, settings: Settings, path: Path) -> tuple[Method, list[Refusal]]:
    """Write the file, and read it back. The list holds the ops that are left on the CPU."""
    if not graph.outputs:
        raise LabError("The graph has no outputs. Name them with g.output(...).")
    graph = graph.pruned()
    decomposed: set[str] = set()
    # A delegate can hold a state by aliasing it, but not beside a KV cache, nor if it returns it.
    aliases = bool(graph.written & set(graph.states)) and not kv_caches(graph)
    with exporting("lower this graph"):
        while True:
            try:
                nodes, refusals = _lower(graph, settings, decomposed, aliases, path)
                break
            except _NoKernel as error:
                decomposed |= error.args[0]
            except Exception:
                if not aliases:
                    raise
                aliases = False
    with reading(path):
        reader = Reader(path, ())
        return Method(reader, "forward", reader.method("forward"), graph, nodes), refusals


def _partitioner_options(graph: Graph, settings: Settings) -> dict[str, Any]:
    limits = settings.options.limits
    chosen: dict[str, Any] = {}
    if settings.half:
        chosen["force_fp16"] = True
    if limits.max_texture_extent:
        chosen["texture_limits"] = (limits.max_texture_extent,) * 3
    if "int8" in limits.without:
        chosen["skip_bool_tensors"] = True
    if not settings.options.reuse_memory:
        chosen["skip_memory_planning"] = True
    if graph.dims:
        chosen["require_dynamic_shapes"] = True
    return chosen | dict(settings.partitioner)


def _lower(
    graph: Graph, settings: Settings, decomposed: set[str], aliases: bool, path: Path
) -> tuple[dict[CallId, str], list[Refusal]]:
    from executorch import exir
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

    program = export_graph(graph, decomposed)
    partitioner = make_partitioner(
        {"alias_buffer_mutations": aliases} | _partitioner_options(graph, settings)
    )
    partition = partitioner.partition
    refusals: list[Refusal] = []

    def checked_partition(edge: torch.export.ExportedProgram) -> Any:
        with skip_reasons() as reasons:
            result = partition(edge)
        refusals[:] = refusals_in(edge, reasons)
        stranded = {r.node for r in refusals if r.op.startswith(_VULKAN_ONLY)} - decomposed
        if stranded:
            raise _NoKernel(stranded)
        _drop_partitions_without_tensors(edge, result.partition_tags)
        if not aliases:
            _keep_state_on_cpu(edge)
        return result

    partitioner.partition = checked_partition
    names = [node.name for node in graph.nodes]
    with without_repeated_work(), _preferring_layouts(graph, settings), _tracking_origins(names):
        edge = exir.to_edge_transform_and_lower(
            program,
            partitioner=[partitioner],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
        config = exir.ExecutorchBackendConfig(
            passes=[InitializedMutableBufferPass(["state", "cache"])],  # or state starts undefined
            sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
        )
        lowered = edge.to_executorch(config)
    with path.open("wb") as file:
        lowered.write_to_file(file)
    return _origins(lowered, names), refusals


def _drop_partitions_without_tensors(edge: torch.export.ExportedProgram, tags: Any) -> None:
    """The partitioner may make a delegate that returns only integers, which cannot be lowered."""
    tagged = [node for node in edge.graph.nodes if "delegation_tag" in node.meta]
    useful = {
        node.meta["delegation_tag"]
        for node in tagged
        if node.op == "call_function"
        and isinstance(node.meta.get("val"), torch.Tensor)
        and any(
            user.meta.get("delegation_tag") != node.meta["delegation_tag"] for user in node.users
        )
    }
    for node in tagged:
        if node.meta["delegation_tag"] not in useful:
            tags.pop(node.meta.pop("delegation_tag"), None)


def _keep_state_on_cpu(edge: torch.export.ExportedProgram) -> None:
    """Without its tag, a buffer is an input and an output of the delegates that use it."""
    signature = edge.graph_signature
    written = {name for name in signature.buffers_to_mutate.values() if name.startswith("state")}
    for node in edge.graph.nodes:
        if signature.inputs_to_buffers.get(node.name) in written:
            node.meta.pop("delegation_tag", None)


@contextlib.contextmanager
def _preferring_layouts(graph: Graph, settings: Settings) -> Iterator[None]:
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
        for wish in wishes(wanted.get(origin_of(node)) or settings.layout(graph, "")):
            choices.try_constrain_with_out_repset(wish)
            for index, argument in enumerate(node.args):
                if self.is_non_constant_tensor_node(argument):
                    choices.try_constrain_with_arg_repset(index, wish)
        constrain(self, choices)

    with mock.patch.object(TagMemoryMetaPass, "constrain_op_repsets", prefer):
        yield


@contextlib.contextmanager
def _tracking_origins(names: list[str]) -> Iterator[None]:
    """Make each delegate's debug handles the places of the lab's nodes in `names`, plus one."""
    from executorch.backends.vulkan.serialization.vulkan_graph_builder import VkGraphBuilder

    replace, serialize = (
        torch.fx.Node.replace_all_uses_with,
        VkGraphBuilder.process_call_function_node,
    )
    handles = {name: place + 1 for place, name in enumerate(names)}

    def hand_on(old: torch.fx.Node, new: Any, *args: Any, **kwargs: Any) -> Any:
        # Fusions make their nodes without the metadata of those that they replace.
        fused = new.args[0] if getattr(new, "target", None) is operator.getitem else new
        if getattr(fused, "op", "") == "call_function" and origin_of(old) and not origin_of(fused):
            mark(fused, origin_of(old))
        return replace(old, new, *args, **kwargs)

    def with_handle(self: Any, node: torch.fx.Node) -> None:
        # A prepack or a change of layout is counted to the node that needs it.
        origins = (origin_of(each) for each in (node, *node.users))
        node.meta["debug_handle"] = handles.get(next(filter(None, origins), ""), 0)
        serialize(self, node)

    with (
        mock.patch.object(torch.fx.Node, "replace_all_uses_with", hand_on),
        mock.patch.object(VkGraphBuilder, "process_call_function_node", with_handle),
    ):
        yield


def _origins(lowered: Any, names: list[str]) -> dict[CallId, str]:
    """The node that each call of the file came from."""
    delegates = lowered.delegate_map["forward"]
    found: dict[CallId, str] = {
        (instruction, node_id): names[handles[0] - 1]
        for instruction, delegate in delegates.items()
        for node_id, handles in delegate["delegate_map"].items()
        if handles[0]
    }
    for node in lowered.exported_program().graph.nodes:
        # Once a kernel's call is written, its node's handle is the number of that instruction.
        if hasattr(node.target, "_schema") and "debug_handle" in node.meta and origin_of(node):
            found[node.meta["debug_handle"], None] = origin_of(node)
    return found
