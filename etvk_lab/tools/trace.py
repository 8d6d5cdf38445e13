"""`trace`: imports a model, and holds the graph to the model's own results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ..base.errors import LabError
from ..base.text import counted
from ..graph.graph import Graph
from ..graph.origin import KnownCall
from ..importers.export import trace as exporting
from ..measure.comparison import TOLERANCES
from ..measure.end_to_end import end_to_end_limit, has_halves, import_difference, results_of


def trace(
    model: Callable[..., Any] | ExportedProgram,
    example_inputs: Any = (),
    dynamic_shapes: Any = None,
) -> Graph:
    """The graph of a module, a function or an exported program.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Its tensors
    and ints become the graph's inputs, in order, and all else is fixed as given. `dynamic_shapes`
    mirrors it, as for `torch.export`, and may hold `lab.Dim`s.

    The model is also called on the example, and a graph that gives other results is refused.
    """
    return exporting.trace(model, example_inputs, dynamic_shapes, _difference)


def _difference(graph: Graph, calls: Sequence[KnownCall]) -> str:
    for call in calls:
        if len(call.outputs) != len(graph.outputs):
            return f"it has {counted(len(graph.outputs), 'output')}, and not {len(call.outputs)}"
        for value, result in zip(graph.outputs, call.outputs, strict=True):
            if isinstance(result, torch.Tensor) and result.dtype != value.dtype:
                return f"its output {value.name} is {value.dtype}, and should be {result.dtype}"
    # Both sides run PyTorch's own kernels, so in fp32 the limit is that for one op.
    limit = end_to_end_limit(graph, half=True) if has_halves(graph) else TOLERANCES[torch.float32]
    with torch.random.fork_rng(devices=[]):
        difference = import_difference(graph, calls, limit)
    if difference is None:
        return ""
    # Some of PyTorch's CPU kernels overflow a half inside, and their decompositions do not.
    expected = results_of(graph, calls[difference.call])[difference.value]
    if expected.dtype == torch.float16 and (expected.isnan() | expected.isposinf()).any():
        raise LabError(f"the model's own {difference.value.name} overflows float16.")
    return difference.describe(graph, "the model's", len(calls))
