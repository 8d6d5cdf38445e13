"""What export assumed about sizes, as conditions that each call must meet."""

from __future__ import annotations

import ast
import bisect
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.functions import FloatPow, OpaqueUnaryFn_sqrt
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Size
from ...graph.graph import Graph
from ...ops.scalars import as_integer

_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_EXACT = {"FloorDiv", "CleanDiv", "Mod", "PythonMod", "Min", "Max", "Identity"}
_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_},
    **{ast.USub: operator.neg, ast.Not: torch.sym_not},
}
_FUNCTIONS: dict[str, Any] = {
    **{"abs": abs, "round": round, "min": torch.sym_min, "max": torch.sym_max},
    **{"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc},
    **dict.fromkeys(("float", "torch.sym_float"), torch.sym_float),
    **dict.fromkeys(("math.sqrt", "torch._sym_sqrt"), torch.sym_sqrt),
}


@dataclass
class Assumptions:
    branches: Sequence[Any] = ()
    """The conditions that the model's own code relied on."""
    stored: Sequence[str] = ()
    """An exported program's guards, as Python text."""
    doubtful: list[Any] | None = None
    """If the model can be tried at other sizes, this collects what the graph may not need."""
    tested: list[Any] = field(default_factory=list)
    """It gets those of the doubtful conditions that were branches."""
    examples: dict[str, int] = field(default_factory=dict)
    """It gets each dim's and scalar's value in the example."""


@contextlib.contextmanager
def recording_branches(taken: list[Any]) -> Iterator[None]:
    """Note each condition on sizes that the model's own code relies on, as opposed to PyTorch's."""
    decide = torch.SymBool.__bool__

    def record(condition: Any) -> bool:
        answer = decide(condition)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            taken.append(condition.node.expr if answer else ~condition.node.expr)
        return answer

    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield


def require(graph: Graph, name: str, condition: Any, message: str = "") -> None:
    """Have each call checked for a condition on its sizes, unless their bounds ensure it."""
    if isinstance(condition, sympy.Expr):
        condition = sympy.Ne(condition, 0)
    if sizes.decided(condition):
        return
    message = message or f"the model needs {condition}"
    if isinstance(condition, sympy.Rel):
        comparison = _COMPARISONS[condition.rel_op]
        label = graph.unique_name(f"{name}.{comparison}")
        condition = graph.op(f"sym.{comparison}", *condition.args, name=label)
    graph.op("aten._assert_scalar", condition, message, name=graph.unique_name(name))


def conditions_for(guard: Any, ours: Mapping[Any, Size], hints: Mapping[Any, int]) -> list[Any]:
    """Comparisons of the lab's sizes that together ensure one of export's guards."""
    if isinstance(guard, sympy.And):
        return [each for part in guard.args for each in conditions_for(part, ours, hints)]
    kinds = {type(call).__name__ for call in guard.atoms(sympy.Function)}
    if kinds <= _EXACT and not guard.atoms(sympy.Float):
        if isinstance(guard, sympy.Rel):
            return [guard.func(*(sizes.substitute(side, ours) for side in guard.args))]
        if isinstance(guard, sympy.Or):
            choices = [conditions_for(part, ours, hints) for part in guard.args]
            return [sympy.Ne(sum(sizes.product(map(as_integer, each)) for each in choices), 0)]
    # PyTorch can bound a square root, but not the power that `S ** 0.5` gives.
    guard = guard.replace(FloatPow(base := sympy.Wild("base"), 0.5), OpaqueUnaryFn_sqrt(base))
    # Sizes cannot express floats. Widen the example to ranges in which the guard is sure to hold.
    box = {symbol: ValueRanges(hints[symbol], hints[symbol]) for symbol in guard.free_symbols}

    def fails(symbol: Any, value: int) -> bool:
        wider = box | {symbol: box[symbol] | ValueRanges(value, value)}
        return bound_sympy(guard, wider).lower is not sympy.true

    for symbol in sorted(box, key=str):
        low, high = sizes.bounds(ours[symbol])
        for way in (range(hints[symbol], low - 1, -1), range(hints[symbol], high + 1)):
            end = way[bisect.bisect(way, False, 1, key=functools.partial(fails, symbol)) - 1]
            box[symbol] |= ValueRanges(end, end)
    return [c for s, ends in box.items() for c in (ours[s] >= ends.lower, ours[s] <= ends.upper)]


def stored_guards(program: ExportedProgram, texts: Sequence[str], fakes: list[Any]) -> list[Any]:
    """Guards such as `L['x'].size()[0] % 2 != 0`, over the symbols in the inputs' `fakes`."""
    if not texts:
        return []
    signature: Any = program.module_call_graph[0].signature
    args, kwargs = signature.in_spec.unflatten(fakes)
    named = dict(zip(signature.forward_arg_names or (), args, strict=False))
    scope = {"args": args, "flat_args": fakes, "kwargs": kwargs}
    for stem in {name.rpartition("_")[0] for name in named}:  # `*xs` is named xs_0, xs_1 and so on
        scope[stem] = [item for name, item in named.items() if name.rpartition("_")[0] == stem]
    guards = []
    for text in texts:
        try:
            guard = _interpreted(ast.parse(text, mode="eval").body, scope | named | kwargs)
            guards.append(sympy.S(guard) if isinstance(guard, bool) else guard.node.expr)
        except Exception:  # the text may be anything
            raise LabError(
                f"The program holds only where {text!r:.200}, which the lab cannot check. Export "
                "it with static shapes, or pass the model itself to lab.trace."
            ) from None
    return guards


def _interpreted(node: ast.AST, inputs: Mapping[str, Any]) -> Any:
    """Only arithmetic on the inputs' sizes has a meaning here. The text is never run as Python."""
    value = functools.partial(_interpreted, inputs=inputs)
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id="L"):
            return inputs
        case ast.Subscript(value=whole, slice=ast.Constant(value=key)):
            return value(whole)[key]
        case ast.Attribute(value=whole, attr=name) if not name.startswith("_"):
            return getattr(value(whole), name)  # a field of a named tuple or a dataclass
        case ast.Call(func=ast.Attribute(whole, "size" | "stride" | "storage_offset" as name)):
            return getattr(torch.Tensor, name)(value(whole))
        case ast.Call(func=function, args=args):
            parts = list(map(value, args))
            call = _FUNCTIONS[ast.unparse(function)]
            return functools.reduce(call, parts) if parts[1:] else call(*parts)
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](value(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.BoolOp(op=op, values=values):
            return functools.reduce(_OPERATORS[type(op)], map(value, values))
        case ast.IfExp(test, first, second):
            return torch.sym_ite(value(test), value(first), value(second))
    raise ValueError
