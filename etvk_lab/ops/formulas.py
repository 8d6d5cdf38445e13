"""Pointwise ops as GLSL expressions, and chains of them that run in one shader."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from ..kernels import glsl
from ..kernels.builder import Builder
from ..kernels.views import View
from .registry import ANY_TENSOR, Op, register

# `{0}`, `{1}`, ... are the op's arguments, converted to the dtype that it computes in: its result's,
# or for a bool result its operands' common one. A function gets that dtype and the arguments.
Formula = str | Callable[..., str]


@dataclass(frozen=True)
class Slot:
    """A tensor within a chain: an operand, or an earlier step's result."""

    name: str
    dtype: torch.dtype
    rank: int


@dataclass(frozen=True)
class Step:
    op: Op
    arguments: tuple[Any, ...]
    result: Slot

    def __repr__(self) -> str:
        return self.op.short_name


def _is_number(argument: Any) -> bool:
    return isinstance(argument, numbers.Real | sympy.Basic)


def _common_dtype(arguments: Sequence[Any]) -> torch.dtype:
    """PyTorch's promotion, in which dims outrank 0-d tensors, and those outrank numbers."""
    stand_ins = [
        torch.empty((0,) * min(a.rank, 1), dtype=a.dtype)
        if isinstance(a, Slot)
        else (0 if isinstance(a, sympy.Basic) else a)
        for a in arguments
        if isinstance(a, Slot) or _is_number(a)
    ]
    return torch.result_type(stand_ins[0], stand_ins[min(1, len(stand_ins) - 1)])


def _statement(step: Step) -> str:
    result = step.result.dtype
    dtype = _common_dtype(step.arguments) if result == torch.bool else result

    def spell(argument: Any) -> str:
        if isinstance(argument, Slot):
            code = argument.name if argument.dtype == dtype else glsl.cast(argument.name, dtype)
            narrows = dtype == torch.float16 and argument.dtype != dtype
            return f"round_half({code})" if narrows else code
        if isinstance(argument, float) and (dtype, result) == (torch.float16, torch.bool):
            argument = torch.tensor(argument).half().item()
        return glsl.constant(argument, dtype) if _is_number(argument) else ""

    formula = step.op.formula
    pattern = formula(dtype, *step.arguments) if callable(formula) else formula
    value = pattern.format(*map(spell, step.arguments))
    if not result.is_floating_point:
        value = glsl.cast(value, result)
    return f"{glsl.value_type(result)} {step.result.name} = {value};"


def chain_code(steps: Sequence[Step]) -> str:
    """GLSL that runs the steps, and leaves the last one's value in `result`."""
    lines = [_statement(step) for step in steps]
    return "\n".join([*lines, f"result = {steps[-1].result.name};"])


def chain_reference(steps: Sequence[Step], operands: Mapping[str, torch.Tensor]) -> torch.Tensor:
    values = dict(operands)
    for step in steps:
        arguments = [values[a.name] if isinstance(a, Slot) else a for a in step.arguments]
        result = step.op.call(dict(zip(step.op.signature.parameters, arguments, strict=True)))
        values[step.result.name] = result
    return result


def pointwise(name: str, formula: Formula, reference: Any = None, **fields: Any) -> Op:
    """Register an op whose every output element is `formula` of the matching input elements."""

    def lower(build: Builder, out: View, *arguments: Any) -> None:
        views = {f"x{i}": a for i, a in enumerate(arguments) if isinstance(a, View)}
        slots = tuple(
            Slot(f"x{i}", a.dtype, a.rank) if isinstance(a, View) else a
            for i, a in enumerate(arguments)
        )
        step = Step(op, slots, Slot("y", out.dtype, out.rank))
        build.pointwise(out, chain_code([step]), views)

    features = replace(ANY_TENSOR, **fields.pop("accepts", {}))
    op = register(name, reference, features=features, lower=lower, formula=formula, **fields)
    return op


def _numbered(operands: Sequence[Any]) -> dict[str, Any]:
    return {f"x{i}": operand for i, operand in enumerate(operands)}


def _lower_chain(
    build: Builder, out: View, steps: Sequence[Step], operands: Sequence[View]
) -> None:
    build.pointwise(out, chain_code(steps), _numbered(operands), flops=len(steps) * out.numel)


CHAIN = Op(
    "fused.elementwise.default",
    lambda steps, operands: chain_reference(steps, _numbered(operands)),
    ANY_TENSOR,
    _lower_chain,
)
