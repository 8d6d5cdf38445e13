"""A few nodes cut out of their graph, to be run alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ..base import sizes
from .graph import Graph
from .nodes import Node, Value, map_arguments, with_sizes


def isolated(
    nodes: Sequence[Node],
    tensors: Mapping[Value, torch.Tensor],
    numbers: Mapping[str, int],
    dynamic: bool = False,
) -> Graph:
    """These nodes, returning the last one's results. Sizes are fixed, but for `dynamic` dims.

    What they read from other nodes becomes an input, whose example is its tensor in `tensors`.
    """
    graph = Graph()

    def fixed(size: sizes.Size) -> sizes.Size:
        keeps = dynamic and all(isinstance(each, sizes.Dim) for each in sizes.symbols_in(size))
        return size if keeps else sizes.evaluate(size, numbers)

    def declare(argument: object) -> Any:
        if isinstance(argument, sympy.Basic):
            return fixed(argument)
        if not isinstance(argument, Value):
            return argument
        name = argument.name
        if name in graph.values:
            return graph[name]
        if argument.kind == "constant":
            return graph.constant(name, argument.data)
        real = tensors[argument].to(argument.dtype)
        if argument.kind == "state":
            return graph.state(name, real.shape, real.dtype, real)
        shape = tuple(map(fixed, argument.shape)) if dynamic else real.shape
        graph.input(name, shape, real.dtype).data = real
        return graph[name]

    for node in nodes:
        arguments = map_arguments(declare, with_sizes(node.arguments))
        labels = [value.name for value in node.outputs]
        graph.add_node(node.op, *node.op.split(arguments), node.name, labels)
        graph.nodes[-1].module, graph.nodes[-1].line = node.module, node.line
    graph.output([graph[value.name] for value in nodes[-1].outputs if value.is_tensor])
    return graph
