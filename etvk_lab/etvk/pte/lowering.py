"""Lowers a graph through ExecuTorch's Vulkan partitioner, with the lab's options."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ...base.errors import LabError
from ...graph.graph import Graph
from ...importers.pte import Method
from ...importers.pte.files import Body, Call, Reader, reading
from ...importers.pte.labels import CallId, encode_labels
from ...importers.pte.translation import FOREIGN
from .edge_forms import in_plain_order, respell
from .gaps import gaps_in
from .layouts import preferring_layouts
from .partitioner import Partitioner, Refusal, is_overstated, lacks_cpu_kernel
from .proof import prove
from .replay import export_graph, has_plain_form
from .settings import Settings, check_names
from .toolchain import Fault, exporting, mark, op_name, origin_of, without_repeated_work

_MAX_ATTEMPTS = 12
_NO_KERNEL = "its runtime has no kernel for {}"
_NAME = Path("export.pte")
# These read each element before they write it, and no other, so they can work in place.
_ELEMENTWISE = ("add", "sub", "mul", "div", "minimum", "where", "clamp", "tanh", "sigmoid", "relu")


class Export:
    """The search for a way to write a graph. After a failure it still has the last verdict."""

    def __init__(self, graph: Graph, settings: Settings, proves: bool = True) -> None:
        """Without `proves`, the settings should be those that an earlier search ended with."""
        if any(node.op.name.startswith(FOREIGN) for node in graph.nodes):
            raise LabError(
                "This file has another back end's delegate, so it takes no export options."
            )
        if not graph.outputs:
            raise LabError("The graph has no outputs. Name them with g.output(...).")
        self._whole, self._graph, self._proves = graph, graph.pruned(), proves
        self._nodes = {node.name: node for node in self._graph.nodes}
        self._asked = self.settings = settings
        self.refusals: list[Refusal] = []
        """The ops that are left on the CPU."""
        self.delegates = 0
        self.ops: set[str] = set()
        """Those that the partitioner saw."""
        self.proved = False

    def run(self) -> Method:
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._attempt()
            except Fault as fault:
                last = fault
                if (settings := self._another_way(fault)) == self.settings:
                    break
                self.settings = settings
        raise last

    @property
    def _aliases(self) -> bool:
        """A delegate can hold a state by aliasing it, but not beside a KV cache."""
        graph = self._graph
        is_cached = any(node.op.name.startswith("llama.") for node in graph.nodes)
        return bool(graph.written & {*graph.states}) and not (
            is_cached or self.settings.state_on_cpu
        )

    def _attempt(self) -> Method:
        with exporting():
            method = self._lower()
        if not self.settings.verbatim and (gaps := list(gaps_in(method))):
            raise Fault({name: gap.reason for name, _, gap in gaps})
        for call in method.body.calls:
            if isinstance(call, Call) and (lacking := _lacking_kernel(call, method.body)):
                raise Fault({method.nodes.get((call.id, None), ""): _NO_KERNEL.format(lacking)})
        self.proved = self._proves and prove(self._graph, method)
        return method

    def _another_way(self, fault: Fault) -> Settings:
        """First the state goes to the CPU. Then a node is written in plain ops, or goes there."""
        settings = self.settings
        if self._aliases:
            return replace(settings, state_on_cpu=True)
        for name, reason in fault.reasons.items():
            node = self._nodes.get(name)
            if node is None or settings.reason_for_cpu(name, node.op.name):
                continue
            if name not in settings.plain and has_plain_form(node):
                settings = replace(settings, plain=settings.plain | {name})
            elif not any(r.node == name and lacks_cpu_kernel(r.op) for r in self.refusals):
                settings = replace(settings, on_cpu={**settings.on_cpu, name: reason})
        return settings

    def _lower(self) -> Method:
        from executorch import exir
        from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
        from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

        graph, settings, names = self._graph, self.settings, list(self._nodes)
        options = {"alias_buffer_mutations": self._aliases} | _partitioner_options(graph, settings)
        partitioner = Partitioner(graph, settings, options)

        def partition(program: torch.export.ExportedProgram) -> Any:
            result = partitioner.partition(program, edge.exported_program())
            self.refusals, self.delegates = partitioner.refusals, partitioner.delegates
            self.ops = partitioner.ops
            if self._proves and settings is self._asked:
                check_names(self._whole, settings, partitioner.ops)
            stranded = [refusal for refusal in self.refusals if lacks_cpu_kernel(refusal.op)]
            if stranded:
                raise Fault({r.node: _NO_KERNEL.format(r.op) for r in stranded})
            return result

        partitioner.theirs.partition = partition
        with without_repeated_work(), preferring_layouts(graph, settings), _serializing(names):
            program = export_graph(graph, settings)
            whole = list(partitioner.theirs.ops_to_not_decompose(program)[0])  # to_edge extends it
            how = exir.EdgeCompileConfig(_check_ir_validity=False, preserve_ops=whole)
            edge = exir.to_edge(program, compile_config=how)
            if not settings.verbatim:
                edge = in_plain_order(edge)
                respell(edge.exported_program().graph_module)
            config = exir.ExecutorchBackendConfig(
                passes=[InitializedMutableBufferPass(["state"])],  # or state starts undefined
                sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
                # Such a view would be declared larger than the memory that it shares.
                remove_view_copy=not any(map(is_overstated, edge.exported_program().graph.nodes)),
            )
            lowered = edge.to_backend(partitioner.theirs).to_executorch(config)
        nodes, file = _origins(lowered, names), bytearray()
        lowered.write_to_file(SimpleNamespace(write=file.extend))
        file += encode_labels(graph, nodes)
        with reading(_NAME):
            reader = Reader(_NAME, (), memoryview(file))
            return Method(reader, "forward", reader.method("forward"), graph, nodes)


def _lacking_kernel(call: Call, body: Body) -> str:
    """What a call on the CPU needs, if the runtime does not have that."""
    if call.name == "aten.convolution.out" and len(body.values[call.arguments[0]].shape) > 4:
        return "a 3-D convolution"
    if call.name == "dim_order_ops._to_dim_order_copy.out":
        pair = [body.values[call.arguments[place]].dtype for place in (0, -1)]
        others = [dtype for dtype in pair if not dtype.is_complex]
        if len(others) == 1 and not others[0].is_floating_point:
            return "a cast between integers and complex numbers"
    return call.name if lacks_cpu_kernel(call.name, exactly=True) else ""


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
        chosen["require_dynamic_shapes"] = True  # older runtimes resize only if they see this
    return chosen | dict(settings.partitioner)


@contextlib.contextmanager
def _serializing(names: list[str]) -> Iterator[None]:
    """Make each delegate's debug handles the places of the lab's nodes in `names`, plus one.

    It also mends how the delegate's graph is written, where the runtime could not take that.
    """
    from executorch.backends.vulkan import utils
    from executorch.backends.vulkan.serialization.vulkan_graph_builder import VkGraphBuilder
    from executorch.exir._serialize import _program

    replace_uses = torch.fx.Node.replace_all_uses_with
    serialize = VkGraphBuilder.process_call_function_node
    declare = VkGraphBuilder.process_placeholder_node
    extract = _program._extract_constant_segment
    handles = {name: place + 1 for place, name in enumerate(names)}

    def hand_on(old: torch.fx.Node, new: Any, *args: Any, **kwargs: Any) -> Any:
        # Fusions make their nodes without the metadata of those that they replace.
        fused = new.args[0] if getattr(new, "target", None) is operator.getitem else new
        if getattr(fused, "op", "") == "call_function" and origin_of(old) and not origin_of(fused):
            mark(fused, origin_of(old))
        return replace_uses(old, new, *args, **kwargs)

    def with_handle(self: Any, node: torch.fx.Node) -> None:
        # A prepack or a change of layout is counted to the node that needs it.
        origins = (origin_of(each) for each in (node, *node.users))
        node.meta["debug_handle"] = handles.get(next(filter(None, origins), ""), 0)
        # 1 and 1.0 would share an entry, and the runtime aborts on a float where it wants an int.
        self.const_scalar_to_value_ids.clear()
        if state := getattr(self, "buffer_mutation_inputs", {}).get(node.name):
            _check_overwrite(state, node)
        serialize(self, node)

    def with_unused_inputs(self: Any, node: torch.fx.Node) -> None:
        declare(self, node)
        if node not in self.node_to_value_ids and not utils.is_param_node(self.program, node):
            self.input_ids.append(self.create_node_value(node))  # before 1.6 it is left out

    def never_empty(*args: Any, **kwargs: Any) -> Any:
        data, offsets = extract(*args, **kwargs)
        if len(offsets) > 1 and not len(data):  # the runtime takes no bytes for an older format
            data.append(bytes(1))
        return data, offsets

    with (
        mock.patch.object(_program, "_extract_constant_segment", never_empty),
        mock.patch.object(torch.fx.Node, "replace_all_uses_with", hand_on),
        mock.patch.object(VkGraphBuilder, "process_call_function_node", with_handle),
        mock.patch.object(VkGraphBuilder, "process_placeholder_node", with_unused_inputs),
    ):
        yield


def _check_overwrite(state: torch.fx.Node, node: torch.fx.Node) -> None:
    """An aliased state is written by the op that makes its new value, in the state's own layout."""
    is_packed = "prepack" in op_name(state) and len(state.all_input_nodes[0].users) == 1
    layouts = [getattr(each.meta["spec"], "etvk_node_repr", None) for each in (state, node)]
    races = state in node.all_input_nodes and op_name(node).split(".")[1] not in _ELEMENTWISE
    if not is_packed or layouts[0] != layouts[1] or races or any(u > node for u in state.users):
        raise Fault({origin_of(node): "a delegate cannot overwrite this state in place"})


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
