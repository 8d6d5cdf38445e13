"""Graphs from `torch.export`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from .. import sizes
from ..errors import LabError
from ..graph.graph import Graph
from ..graph.nodes import Value, map_arguments
from ..ops import registry
from ..sizes import Dim


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def trace(
    model: Callable[..., Any], example_inputs: Sequence[Any], dynamic_shapes: Any = None
) -> Graph:
    """The graph of a module or a function."""
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    inputs = (
        (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    )
    try:
        program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise LabError(f"torch.export could not trace the model: {error}") from error
    return from_exported(program)


def from_exported(program: torch.export.ExportedProgram) -> Graph:
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if registry.from_torch(overload).lower:
            table.pop(overload)
    program = program.run_decompositions(table)
    graph, signature = Graph(), program.graph_signature
    tensors = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    written = set(signature.buffers_to_mutate.values())
    dims = {
        symbol: Dim(str(symbol), int(ends.upper), 1 if ends.lower <= 2 else int(ends.lower))
        for symbol, ends in program.range_constraints.items()
        if symbol.is_Symbol
    }
    values: dict[Any, Any] = {}

    def imported(argument: Any) -> Any:
        return map_arguments(lambda a: values[a] if isinstance(a, torch.fx.Node) else a, argument)

    for node in program.graph.nodes:
        if node.op == "placeholder":
            spec, fake = specs[node.name], node.meta["val"]
            if spec.kind == InputKind.USER_INPUT:
                shape = [
                    n if isinstance(n, int) else sizes.substitute(n.node.expr, dims)
                    for n in fake.shape
                ]
                values[node] = graph.input(node.name, shape, fake.dtype)
            elif spec.target in written:
                values[node] = graph.state(
                    spec.target, fake.shape, fake.dtype, tensors[spec.target]
                )
            else:
                values[node] = graph.constant(spec.target, tensors[spec.target])
        elif node.op == "output":
            for spec, result in zip(signature.output_specs, imported(node.args[0]), strict=True):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    graph.assign(graph[spec.target], result)
                elif isinstance(result, Value):
                    graph.output(result)
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.target is not torch.ops.aten._assert_tensor_metadata.default:
            target = (
                node.target
                if isinstance(node.target, torch._ops.OpOverload)
                else f"sym.{node.target.__name__}"
            )
            values[node] = graph.op(target, *imported(node.args), **imported(dict(node.kwargs)))
    return graph


def load_exported(path: Any) -> Graph:
    return from_exported(torch.export.load(path))
