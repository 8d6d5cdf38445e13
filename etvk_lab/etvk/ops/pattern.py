"""Whether a function's plain ops can be searched for in a model, and how they are to be traced."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ...graph.fakes import quietly
from .description import Definition


def _is_pattern(op: Definition, numbers: dict[str, float]) -> bool:
    """A match must supply every tensor, and compute every result. It cannot compare tensors."""
    module: Any = torch.nn.Module()
    module.forward = lambda *given: op.function(
        **dict(zip(op.tensors, given, strict=True)), **numbers
    )
    tensors = tuple(torch.empty_like(op.general.arguments[name]) for name in op.tensors)
    with contextlib.suppress(Exception), quietly():  # the function may refuse these numbers
        program = torch.export.export(module, tensors).run_decompositions()
        results = program.graph.output_node().all_input_nodes
        return (
            all(node.users for node in program.graph.find_nodes(op="placeholder"))
            and sum(node.op == "call_function" for node in results) == len(op.general.results)
            and all(constant.dim() == 0 for constant in program.constants.values())
        )
    return False


def pattern_numbers(op: Definition) -> dict[str, float] | None:
    """The numbers to trace the pattern with, or None if the op has no pattern."""
    if op.general.results.keys() & op.tensors.keys():  # it writes in place
        return None
    # Unlikely values stand for the floats, so that they can be told from the function's own.
    floats = (name for name, number in op.scalars.items() if isinstance(number, float))
    stand_ins = {name: round(0.618034 + 0.01 * place, 6) for place, name in enumerate(floats)}
    return next((n for n in (op.scalars | stand_ins, op.scalars) if _is_pattern(op, n)), None)
