"""Asks ExecuTorch's own `VulkanPartitioner` which nodes it would delegate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import ExportedProgram

from ...base import sizes
from ...base.errors import LabError
from ...graph.isolation import isolated
from ...graph.nodes import Node, leaves, with_sizes
from ...ops.scalars import on_host
from .replay import empty_example, export_graph, usual_value
from .toolchain import exporting, mark, origin_of, without_repeated_work

_GOAL = "take this graph as far as its partitioner"
_ADVICE = "lab.compile(graph).support still gives the lab's own verdict."
# `VulkanPartitioner` takes these as arguments, and its other options in a dict.
_ARGUMENTS = ("operator_blocklist", "operator_allowlist")


class Refusal(NamedTuple):
    node: str
    """The node that the op came from. ExecuTorch may have decomposed it."""
    op: str
    reason: str


class Verdict(NamedTuple):
    refusals: list[Refusal]
    delegates: int


class _Partitioned(Exception):
    """Ends the lowering, of which only the partitioner's part is wanted."""


def check_partitioner_options(options: object) -> None:
    if not isinstance(options, Mapping | None):
        raise LabError(
            "partitioner= takes VulkanPartitioner's options as a dict, such as "
            f"{{'require_dynamic_shapes': True}}; got {options!r}."
        )


def make_partitioner(options: Mapping[str, Any]) -> Any:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    others = {name: option for name, option in options.items() if name not in _ARGUMENTS}
    return VulkanPartitioner(others, *map(options.get, _ARGUMENTS))


@contextlib.contextmanager
def skip_reasons() -> Iterator[dict[torch.fx.Node, str]]:
    """Why the partitioner skips each node. It offers its reasons only to its log.

    ET-VK's quantised ops are let through. Upstream makes them only after partitioning, so its
    dtype check does not know their integer weights.
    """
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanSupportedOperators

    reasons: dict[torch.fx.Node, str] = {}

    def log_skip(self: Any, node: torch.fx.Node, reason: str) -> None:
        reasons[node] = reason

    def supported(self: Any, submodules: object, node: torch.fx.Node) -> bool:
        if self._is_node_supported(node):
            return True
        held = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
        quantised = _op_name(node).startswith("et_vk.") and held & {torch.int8, torch.uint8}
        return bool(quantised) and "dtype" in reasons.get(node, "")

    with mock.patch.multiple(
        VulkanSupportedOperators, log_skip=log_skip, is_node_supported=supported
    ):
        yield reasons


def _op_name(node: torch.fx.Node) -> str:
    wrapped = isinstance(node.target, torch._ops.HigherOrderOperator) and node.args
    if wrapped and isinstance(node.args[0], torch._ops.OpOverload):
        return str(node.args[0])
    return getattr(node.target, "__name__", str(node.target))


def refusals_in(edge: ExportedProgram, reasons: Mapping[torch.fx.Node, str]) -> list[Refusal]:
    """The ops of a partitioned program that are in no delegate."""
    return [
        Refusal(
            origin_of(node), _op_name(node), reasons.get(node, "it was left out of every partition")
        )
        for node in edge.graph.nodes
        if node.op == "call_function"
        and "delegation_tag" not in node.meta
        and _op_name(node) != "getitem"
    ]


def _partition(program: ExportedProgram, options: Mapping[str, Any]) -> Verdict:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    partitioner = make_partitioner(options)
    real = partitioner.partition

    def partition(edge: ExportedProgram) -> None:
        with skip_reasons() as reasons:
            delegates = len(real(edge).partition_tags)
        raise _Partitioned(Verdict(refusals_in(edge, reasons), delegates))

    partitioner.partition = partition
    config = EdgeCompileConfig(_check_ir_validity=False)
    try:
        with without_repeated_work():
            to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
    except _Partitioned as stop:
        return stop.args[0]
    raise AssertionError("the partitioner was never called")


def ask_about_program(program: ExportedProgram, options: Mapping[str, Any]) -> Verdict:
    with exporting(_GOAL, _ADVICE):
        for node in program.graph.nodes:
            mark(node, node.name)
        return _partition(program, options)


def ask_about_nodes(nodes: Sequence[Node], options: Mapping[str, Any]) -> Verdict:
    """The nodes are exported at their largest sizes, with each scalar as near 0 as it may be."""
    nodes = [node for node in nodes if node.op.lower is not on_host or node.defines_symbol]
    if not nodes:
        return Verdict([], 0)
    read = {value for node in nodes for value in node.inputs}
    arguments = [with_sizes(node.arguments) for node in nodes]
    symbols = sizes.symbols_in(*leaves(arguments), *(n for value in read for n in value.shape))
    numbers = {symbol.name: usual_value(symbol) for symbol in symbols}
    tensors = {value: empty_example(value, numbers) for value in read}
    with exporting(_GOAL, _ADVICE):
        graph = isolated(nodes, tensors, numbers)
        results = (value for node in nodes for value in node.outputs)
        graph.outputs = [graph[v.name] for v in results if v not in read or not v.is_tensor]
        return _partition(export_graph(graph), options)
