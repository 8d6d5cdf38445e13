"""Compiles a graph for a real device. The compiler itself knows only a device's capabilities."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from ..base.errors import LabError
from ..base.options import Options, unused_shaders
from ..base.text import counted
from ..codegen.views import Tensor
from ..compiler.lowering import Plan, lower
from ..compiler.partition import Partition, partition
from ..gpu.device import open_device
from ..graph.graph import Graph
from .matrix_units import emulates_matrices, with_cores, without_matrices
from .replacements import read_replacements

_MAX_REASONS = 5


def partition_for_device(graph: Graph, options: Options) -> Partition:
    """The rewritten graph, and where each node runs, on the device that the options choose."""
    for notice in unused_shaders(vars(options)):
        warnings.warn(notice, stacklevel=4)
        options = replace(options, shaders=None)
    device = open_device(options.device)
    capabilities = with_cores(device, device.adapter.capabilities)
    values = graph.values.values() if isinstance(graph, Graph) else ()  # `partition` refuses it
    uses_halves = options.precision or any(value.dtype == torch.float16 for value in values)
    if uses_halves and emulates_matrices(device, capabilities.within(options.limits)):
        capabilities = without_matrices(capabilities)
    split = partition(graph, options, capabilities)
    ops = {node.op for node in split.graph.nodes}
    tuned = {op: op.tuned(device.adapter.label) for op in ops if op.tuned}
    replacements = read_replacements(options.shaders) if options.shaders else ()
    return replace(split, tuned=tuned, replacements=replacements)


def lower_for_device(
    split: Partition, dims: Mapping[str, int], persistent: dict[Hashable, Tensor]
) -> Plan:
    """`lower`, and then a check of each shader that a user wrote."""
    plan, version = (
        lower(split, dims, persistent),
        open_device(split.options.device).adapter.version,
    )
    for dispatch in plan.dispatches:
        try:
            dispatch.body.validate(dispatch.shader, split.device, version)
        except LabError as error:
            error.args = (f"{dispatch.node}: {error}",)
            raise
    return plan


def list_cpu_nodes(split: Partition) -> str:
    """The first few nodes that run in PyTorch, each on a line with its reason."""
    lines = [f"  {name}: {reason}" for name, reason in split.reasons.items()]
    if len(lines) > _MAX_REASONS:
        lines[_MAX_REASONS:] = ["  ..."]
    return "\n".join(lines)


def require_vulkan(split: Partition, advice: str = "") -> None:
    if split.reasons:
        count = counted(len(split.reasons), "node")
        raise LabError(f"{count} cannot run on Vulkan{advice}:\n{list_cpu_nodes(split)}")
