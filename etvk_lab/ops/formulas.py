"""Pointwise ops as GLSL expressions, and chains of them that run in one shader."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ..base import sizes
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.views import View
from .registry import ANY_TENSOR, Need, Op, Spec, register
from .shapes import need_broadcast

# `{0}`, `{1}`, ... are the op's arguments, converted to the dtype that it computes in: its
# result's, or for a bool result its operands' common one. A function gets that and the arguments.
#
# Within a chain, halves keep the range and precision of floats. They are rounded where that would
# show: on the way to another dtype, and where a formula with a jump asks for `{0:rounded}`.
# `{0:float}` is the argument as a float, whatever the op computes in.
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
    stand_ins: list[Any] = [
        torch.empty((0,) * min(a.rank, 1), dtype=a.dtype)
        if isinstance(a, Slot)
        else (0 if isinstance(a, sympy.Basic) else a)
        for a in arguments
        if isinstance(a, Slot) or _is_number(a)
    ]
    return torch.result_type(*[*stand_ins, False, False][:2])


@dataclass(frozen=True)
class _Argument:
    """Expresses an argument in GLSL when a formula mentions it."""

    value: Any
    dtype: torch.dtype
    result: torch.dtype

    def __format__(self, request: str) -> str:
        if request == "float":
            return format(_Argument(self.value, torch.float32, torch.float32))
        value, dtype, rounding = self.value, self.dtype, glsl.ROUNDING

        def rounds(narrow: torch.dtype) -> bool:
            return narrow in rounding and (request == "rounded" or self.result != narrow)

        if not isinstance(value, Slot):
            if rounds(dtype) and not isinstance(value, sympy.Basic):
                value = torch.tensor(value, dtype=torch.float64).to(dtype).item()
            return glsl.constant(value, dtype)
        code = f"{rounding[value.dtype]}({value.name})" if rounds(value.dtype) else value.name
        if value.dtype == dtype:
            return code
        return f"{rounding[dtype]}(float({code}))" if dtype in rounding else glsl.cast(code, dtype)


def typed(floats: str, integers: str) -> Formula:
    """One formula for floats, and another for integers and bools."""
    return lambda dtype, *_: floats if dtype.is_floating_point else integers


def _statement(step: Step) -> str:
    result = step.result.dtype
    dtype = _common_dtype(step.arguments) if result == torch.bool else result
    formula = step.op.formula
    assert formula is not None
    pattern = formula(dtype, *step.arguments) if callable(formula) else formula
    value = pattern.format(*(_Argument(argument, dtype, result) for argument in step.arguments))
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


def _run(build: Builder, out: View, steps: Sequence[Step], operands: Mapping[str, View]) -> None:
    code = chain_code(steps)
    # An op such as zeros_like takes only its operand's shape.
    read = {name: view for name, view in operands.items() if re.search(rf"\b{name}\b", code)}
    build.pointwise(
        out, code, read, Report(flops=len(steps) * out.numel, fault="an integer is divided by zero")
    )


def _sample(argument: Any) -> Any:
    if hasattr(argument, "shape"):
        return torch.ones((1,) * len(argument.shape), dtype=argument.dtype)
    return 1 if isinstance(argument, sympy.Basic) else argument


def pointwise(name: str, formula: Formula, reference: Any = None, **fields: Any) -> Op:
    """Register an op whose every output element is `formula` of the matching input elements."""

    def lower(build: Builder, out: View, *arguments: Any) -> None:
        views = {f"x{i}": a for i, a in enumerate(arguments) if isinstance(a, View)}
        slots = tuple(
            Slot(f"x{i}", a.dtype, a.rank) if isinstance(a, View) else a
            for i, a in enumerate(arguments)
        )
        _run(build, out, [Step(op, slots, Slot("y", out.dtype, out.rank))], views)

    def shape(need: Need, *arguments: Any) -> Spec:
        samples = [_sample(argument) for argument in arguments]
        result = op.call(dict(zip(op.signature.parameters, samples, strict=True)))
        tensors = [a for a in arguments if hasattr(a, "shape")][: 1 if is_copy else None]
        shapes = [tensor.shape for tensor in tensors]
        common = sizes.broadcast(*shapes)
        message = f"the shapes {' and '.join(map(sizes.show_shape, shapes))} do not broadcast"
        for tensor in tensors:
            need_broadcast(need, tensor, common, message)
        return Spec(common, result.dtype)

    is_copy = formula == "{0}"
    op = register(name, reference, features=ANY_TENSOR, lower=lower, formula=formula, **fields)
    # One real element tells the dtype, and spares the commonest ops the second that fake tensors
    # take to load. Not all others broadcast their operands.
    if torch.Tag.pointwise in getattr(op.reference, "tags", ()) or is_copy:
        op.shape = op.shape or shape
    return op


def numbered(tensors: Sequence[Any], stem: str = "x") -> dict[str, Any]:
    """The tensors by the names that a chain's steps know them by: x0, x1 and so on."""
    return {f"{stem}{i}": tensor for i, tensor in enumerate(tensors)}


def _lower_chain(
    build: Builder, out: View, steps: Sequence[Step], operands: Sequence[View]
) -> None:
    _run(build, out, steps, numbered(operands))


CHAIN = Op(
    "fused.elementwise.default",
    lambda steps, operands: chain_reference(steps, numbered(operands)),
    ANY_TENSOR,
    _lower_chain,
)
