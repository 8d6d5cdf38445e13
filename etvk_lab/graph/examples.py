"""The graph of one op's example call."""

from __future__ import annotations

from typing import Any

import torch

from ..ops.cases import Case, Example
from ..ops.registry import Op
from .graph import Graph
from .nodes import map_arguments


def example_graph(op: Op, case: Case, float_dtype: torch.dtype = torch.float32) -> Graph:
    """Its inputs carry seeded data. `float_dtype` takes the place of float32 throughout."""
    graph, generator = Graph(), torch.Generator().manual_seed(0)

    def declare(example: Any) -> Any:
        if not isinstance(example, Example):
            return example
        data = example.draw(generator)
        data = data.to(float_dtype) if data.dtype == torch.float32 else data
        name = graph.unique_name(example.kind)
        if example.kind == "constant":
            return graph.constant(name, data)
        if example.kind == "state":
            return graph.state(name, data.shape, data.dtype, data)
        value = graph.input(name, data.shape, data.dtype)
        value.data = data
        return value

    args, kwargs = map_arguments(declare, [case.args, case.kwargs])
    graph.op(op, *args, **kwargs)
    graph.output(graph.nodes[-1].outputs, graph.nodes[-1].mutated)
    return graph
