"""ExecuTorch's `VulkanPartitioner`, made to refuse what ET-VK's runtime cannot run as well."""

from __future__ import annotations

import functools
import importlib.resources
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ...base.errors import LabError
from ...graph.graph import Graph
from ...graph.nodes import leaves, map_arguments
from ...importers.pte.files import Stored, SymInt
from ...ops import registry
from .gaps import Site, gap_at, short_name
from .settings import Settings
from .toolchain import op_name, origin_of
from .wide_integers import ops_on_wide_integers

# `VulkanPartitioner` takes these as arguments, and its other options in a dict.
_OP_LISTS = ("operator_blocklist", "operator_allowlist")
_MODULE_LISTS = ("nn_module_blocklist", "nn_module_allowlist")
# The delegate's passes fuse or drop these, so only the file shows whether one is left.
_JUDGED_IN_THE_FILE = ("quantized_decomposed.", "torchao.")
_WIDE = "its values may not fit the 32 bits to which ET-VK narrows them; use int32 or float32"
_OVERSTATED = "its size's bound is loose, and at the largest inputs ET-VK keeps to the bound"


class Refusal(NamedTuple):
    node: str
    """The node that the op came from. ExecuTorch may have decomposed it."""
    op: str
    reason: str


class Partitioner:
    """Wraps one `VulkanPartitioner`, and keeps what it found."""

    def __init__(self, graph: Graph, settings: Settings, options: dict[str, Any]) -> None:
        from executorch.backends.vulkan.partitioner import vulkan_partitioner

        if unusable := options.keys() & _MODULE_LISTS:
            raise LabError(f"A graph has no modules for {unusable.pop()} to name. Use on_cpu=.")
        lists = [_edge_ops(key, options.pop(key, None)) for key in _OP_LISTS]
        self.theirs = vulkan_partitioner.VulkanPartitioner(options, *lists)
        self._partition = self.theirs.partition
        self._settings, self._aliases = settings, options["alias_buffer_mutations"]
        self._on_cpu = {n.name: settings.reason_for_cpu(n.name, n.op.name) for n in graph.nodes}
        self.refusals: list[Refusal] = []
        self.delegates = 0
        self.ops: set[str] = set()
        """All those of the decomposed program."""

    def partition(self, edge: ExportedProgram, real: ExportedProgram) -> Any:
        """`edge` is a copy of `real` without the weights."""
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import (
            VulkanSupportedOperators,
        )

        constants, settings = _constants(real), self._settings
        wide = ops_on_wide_integers(edge.graph, constants)
        reasons: dict[Node, str] = {}
        host: set[Node] = set()

        def refusal(node: Node, is_fused: bool) -> str | None:
            named = self._on_cpu.get(origin_of(node)) or settings.reason_for_cpu("", op_name(node))
            if named or settings.verbatim or is_fused:
                return named
            if node in wide or (_has_dtype(node, torch.float64) and not _is_quantized(node)):
                return _WIDE
            if is_overstated(node) and not any(map(is_overstated, node.all_input_nodes)):
                return _OVERSTATED
            # A getitem is no call. Refused, it would follow its source, and end the delegate there.
            is_call = op_name(node) != "getitem" and not _is_quantized(node)
            gap = gap_at(site_of(node, constants)) if is_call else None
            return gap and gap.reason

        def supported(theirs: Any, submodules: object, node: Node) -> bool:
            if node.op != "call_function" or node in host:
                return False
            if _is_scalar(node):
                return _is_integer_arithmetic(node) and (
                    node in theirs.fusable_nodes or theirs._is_node_supported(node)
                )
            # Its own test of this refuses ops that do resize, and nodes whose shapes are fixed.
            theirs.require_dynamic_shapes = settings.partitioner.get("require_dynamic_shapes")
            if not theirs._is_node_supported(node) and not _has_packed_weights(node, reasons):
                return False
            if any(_is_scalar(a) and not _is_integer(a) for a in node.all_input_nodes):
                reasons[node] = "it reads a float or a bool that is computed from sizes"
            elif reason := refusal(node, node in theirs.fusable_nodes):
                reasons[node] = reason
            else:
                return True
            return False

        with mock.patch.multiple(
            VulkanSupportedOperators,
            is_node_supported=supported,
            log_skip=lambda theirs, node, reason: reasons.update({node: reason}),
        ):
            result = self._partition(edge)
            if host := _shared_integers(edge):
                for node in edge.graph.nodes:
                    node.meta.pop("delegation_tag", None)
                result = self._partition(edge)
        _drop_partitions_without_tensors(edge, result.partition_tags)
        _give_partitions_a_fake_input(edge)
        if not self._aliases:
            _keep_state_on_cpu(edge)
        calls = [node for node in edge.graph.nodes if node.op == "call_function"]
        self.ops, self.delegates = {"", *map(op_name, calls)}, len(result.partition_tags)
        self.refusals = [
            Refusal(origin_of(node), op_name(node), reasons.get(node, "it is in no partition"))
            for node in calls
            if "delegation_tag" not in node.meta and node not in host and _is_work(node)
        ]
        return result


def _edge_ops(option: str, given: Any) -> list[Any] | None:
    """The partitioner knows only the edge dialect's ops, and silently ignores names and ATen's."""
    from executorch.exir.dialects._ops import ops

    if given is None:
        return None
    if not isinstance(given, list | tuple | set):
        raise LabError(f"{option} takes a list of ops or of their names; got {given!r}.")
    found = list(given)
    for op in given:
        if isinstance(op, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            for each in registry.candidates(str(op)):
                namespace, name, overload = each.name.split(".")
                found.append(f"{namespace}::{name}")
                for word in (name, f"{name}_copy"):
                    packet = getattr(getattr(torch.ops, namespace), word, None)
                    if hasattr(packet, overload):
                        found.append(getattr(getattr(getattr(ops.edge, namespace), word), overload))
    return found


@functools.cache
def _cpu_kernels() -> set[str]:
    kernels = importlib.resources.files("executorch") / "kernels"
    listed = (kernels / "portable" / "functions.yaml").read_text()
    names = re.findall(r"^- (?:op|func): ([\w.]+)", listed, re.MULTILINE)
    built_in = ("_local_scalar_dense", "sym_size.int", "sym_numel")
    return {spelling for name in (*names, *built_in) for spelling in (name, name.split(".")[0])}


def lacks_cpu_kernel(op: str, exactly: bool = False) -> bool:
    """Of the ops that ExecuTorch defines. Users may link kernels for their own.

    Only a file names the overloads that its kernels have, so only its ops can be judged `exactly`.
    """
    namespace, name, *_ = *op.split("."), ""
    if namespace == "aten":
        return (short_name(op) if exactly else name) not in _cpu_kernels()
    return namespace in ("et_vk", "llama", "torchao", "cadence", "prims")


def _constants(edge: ExportedProgram) -> dict[str, torch.Tensor]:
    signature, stored = edge.graph_signature, {**edge.state_dict, **edge.constants}
    written = set(signature.buffers_to_mutate.values())
    return {
        spec.arg.name: stored[spec.target]
        for spec in signature.input_specs
        if spec.target in stored and spec.target not in written
    }


def site_of(node: Node, constants: Mapping[str, torch.Tensor]) -> Site:
    """The call as a delegate would store it."""
    lengths: list[Any] = []

    def stored(argument: Any, data: torch.Tensor | None = None) -> Any:
        if isinstance(argument, Node):
            data = constants.get(argument.name)
            return map_arguments(lambda value: stored(value, data), argument.meta.get("val"))
        if isinstance(argument, torch.Tensor):
            lengths.extend(argument.shape)
            dtype = torch.int32 if argument.dtype == torch.int64 else argument.dtype
            return Stored(tuple(map(_largest, argument.shape)), dtype, data)
        return SymInt() if isinstance(argument, torch.SymInt) else argument

    target, args, kwargs = node.target, node.args, node.kwargs
    if isinstance(target, torch._ops.HigherOrderOperator):  # it wraps an op that writes
        return Site("", [], None, False)
    declared = target._schema.arguments if hasattr(target, "_schema") else []
    others = [kwargs.get(p.name, p.default_value) for p in declared[len(args) :]]
    arguments, out = map_arguments(stored, [*args, *others]), next(leaves(stored(node)), None)
    dynamic = any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in lengths)
    return Site(short_name(op_name(node)), arguments, out, dynamic)


def _largest(length: Any) -> int:
    from executorch.exir.sym_util import eval_upper_bound

    bound = eval_upper_bound(length)
    return bound if isinstance(bound, int) else 2**31 - 1


def is_overstated(node: Node) -> bool:
    """Whether a length is bounded above its value at the largest inputs, as `S - S // 2` is."""
    for length in getattr(node.meta.get("val"), "shape", ()):
        if isinstance(length, torch.SymInt) and not has_free_unbacked_symbols(length):
            size, ranges = length.node.expr, length.node.shape_env.var_to_range  # type: ignore[union-attr]
            if size.xreplace({s: ranges[s].upper for s in size.free_symbols}) < _largest(length):
                return True
    return False


def _has_dtype(node: Node, *dtypes: torch.dtype) -> bool:
    values = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(getattr(value, "dtype", None) in dtypes for value in values)


def _is_quantized(node: Node) -> bool:
    source = node.args[0] if op_name(node) == "getitem" else node
    return op_name(source).startswith(_JUDGED_IN_THE_FILE)  # type: ignore[arg-type]


def _has_packed_weights(node: Node, reasons: Mapping[Node, str]) -> bool:
    """Upstream makes ET-VK's quantised ops after partitioning, so it refuses their dtypes."""
    is_quantized = op_name(node).startswith("et_vk.") and _has_dtype(node, torch.int8, torch.uint8)
    return is_quantized and "dtype" in reasons.get(node, "")


def _is_scalar(node: Node) -> bool:
    values = list(leaves(node.meta.get("val")))
    return not any(isinstance(value, torch.Tensor) for value in values)


def _is_integer(node: Node) -> bool:
    return type(node.meta.get("val")) in (int, torch.SymInt)


def _is_integer_arithmetic(node: Node) -> bool:
    """A delegate has no other kind of number. It drops assertions, with their comparisons."""
    if "_assert" in op_name(node) or "constrain_range" in op_name(node):
        return True
    if not _is_integer(node):
        return all("_assert" in op_name(user) for user in node.users)
    return all(_is_integer(each) for each in node.all_input_nodes if _is_scalar(each))


def _is_work(node: Node) -> bool:
    """Arithmetic on sizes costs nothing, wherever it runs."""
    name = op_name(node)
    return name != "getitem" and (not _is_scalar(node) or "_local_scalar_dense" in name)


def _shared_integers(edge: ExportedProgram) -> set[Node]:
    """The integers read from tensors, such as a position, that are needed outside one delegate.

    They stay on the CPU with their assertions, which must bound them before any delegate is traced.
    """
    reads: set[Node] = set()
    origins: dict[Node, set[Node]] = {}
    for node in edge.graph.nodes:
        sources = {read for each in node.all_input_nodes for read in origins.get(each, ())}
        tag = node.meta.get("delegation_tag")
        reads |= {read for read in sources if read.meta["delegation_tag"] != tag}
        if _is_scalar(node):
            origins[node] = {node} if tag and "_local_scalar_dense" in op_name(node) else sources
    host = {node for node, sources in origins.items() if sources & reads}
    for node in reversed(edge.graph.nodes):
        if node in host:
            is_select = node in reads and "select" in op_name(node.all_input_nodes[0])
            host |= {each for each in node.all_input_nodes if is_select or _is_scalar(each)}
    return host


def _drop_partitions_without_tensors(edge: ExportedProgram, tags: Any) -> None:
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


def _give_partitions_a_fake_input(edge: ExportedProgram) -> None:
    """ExecuTorch's passes fail on a delegate whose inputs are all scalars of known value."""
    inputs: dict[str, list[Any]] = {}
    for node in edge.graph.nodes:
        if tag := node.meta.get("delegation_tag"):
            inputs.setdefault(tag, []).extend(
                each.meta.get("val")
                for each in node.all_input_nodes
                if each.op == "placeholder" or each.meta.get("delegation_tag") != tag
            )
    for values in inputs.values():
        tensors = [value for value in values if isinstance(value, FakeTensor)]
        if all(tensor.constant is not None for tensor in tensors):
            for tensor in tensors:
                tensor.constant = None


def _keep_state_on_cpu(edge: ExportedProgram) -> None:
    """Without its tag, a buffer is an input and an output of the delegates that use it."""
    signature = edge.graph_signature
    written = {name for name in signature.buffers_to_mutate.values() if name.startswith("state")}
    for node in edge.graph.nodes:
        if signature.inputs_to_buffers.get(node.name) in written:
            node.meta.pop("delegation_tag", None)
