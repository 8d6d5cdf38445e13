"""The shapes and dtypes of a call's results."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .. import sizes
from ..errors import LabError
from ..ops.registry import Op, Spec, Unknown
from ..sizes import Condition, Dim, Size
from .nodes import Value, leaves, map_arguments, with_sizes

Conditions = list[tuple[Condition, str]]


def infer(op: Op, arguments: dict[str, Any]) -> tuple[Any, Conditions]:
    """A result or a list of them, and the conditions that it rests on.

    A result is a `Spec`, a size or an `Unknown`. A `Spec` may have `Unknown` dims.
    """
    arguments = with_sizes(arguments)
    if op.shape is None:
        return _from_reference(op, _freeze(arguments))
    conditions: Conditions = []

    def need(condition: Condition, message: str) -> None:
        answer = sizes.decided(condition)
        if answer is None:
            conditions.append((condition, message))
        elif not answer:
            raise LabError(message)

    return op.shape(need, *arguments.values()), conditions


@dataclass(frozen=True)
class _Frozen:
    """An argument as a cache key. Its type tells 1 from 1.0 and True."""

    type: type
    content: Any


def _freeze(argument: Any) -> _Frozen:
    if isinstance(argument, Value):
        return _Frozen(Spec, Spec(argument.shape, argument.dtype))
    if isinstance(argument, dict):
        return _Frozen(dict, tuple((name, _freeze(item)) for name, item in argument.items()))
    if isinstance(argument, list):
        return _Frozen(list, tuple(map(_freeze, argument)))
    return _Frozen(type(argument), argument)


def _thaw(frozen: _Frozen, leaf: Any) -> Any:
    if frozen.type is dict:
        return {name: _thaw(item, leaf) for name, item in frozen.content}
    if frozen.type is list:
        return [_thaw(item, leaf) for item in frozen.content]
    return leaf(frozen.content)


@functools.lru_cache(maxsize=4096)
def _from_reference(op: Op, frozen: _Frozen) -> tuple[Any, Conditions]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    numbers = list(leaves(_thaw(frozen, lambda a: a.shape if isinstance(a, Spec) else a)))
    bridge = _Symbols(numbers)

    def fake(argument: Any) -> Any:
        if isinstance(argument, Spec):
            return torch.empty(
                [bridge.to_torch(size) for size in argument.shape], dtype=argument.dtype
            )
        return bridge.to_torch(argument) if isinstance(argument, sympy.Expr) else argument

    def describe(result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return Spec(tuple(map(bridge.from_torch, result.shape)), result.dtype)
        if isinstance(result, int | torch.SymInt):
            return bridge.from_torch(result)
        raise LabError(f"its result is a {type(result).__name__}, not a tensor or an integer")

    # The fake mode logs a traceback for each error, and the lab reports those itself.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    silenced, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode(shape_env=bridge.environment, allow_non_fake_inputs=True):
            result = op.call(_thaw(frozen, fake))
    finally:
        logger.disabled = silenced
    if result is None:
        return [], []
    return map_arguments(describe, result), bridge.equalities()


class _Symbols:
    """Carries sizes to PyTorch's symbolic integers and back."""

    def __init__(self, numbers: list[Any]) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._torch: dict[Any, Any] = {}
        self._ours: dict[Any, Size] = {}
        # PyTorch decides comparisons at sample values. Those must equal nothing else by chance.
        taken = {number for number in numbers if isinstance(number, int)} | {0, 1}
        self._samples = {}
        for symbol in sorted(sizes.symbols_in(*numbers), key=str):
            start = (
                symbol.max if isinstance(symbol, Dim) else min(max(symbol.min, 2) + 16, symbol.max)
            )
            free = (n for n in range(start, symbol.min - 1, -1) if n not in taken)
            self._samples[symbol.name] = next(free, start)
            taken.add(self._samples[symbol.name])

    def to_torch(self, size: Size) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Add or size.is_Mul or size.is_Pow:
            parts = list(map(self.to_torch, size.args))
            factors = parts[:1] * parts[1] if size.is_Pow else parts
            return sum(parts) if size.is_Add else functools.reduce(lambda a, b: a * b, factors)
        if size not in self._torch:
            sample = sizes.evaluate(size, self._samples)
            source = ConstantSource(f"size{len(self._torch)}")
            symbol = self.environment.create_symbol(
                sample, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
            )
            self._torch[size] = self.environment.create_symintnode(symbol, hint=sample)
            self._ours[symbol] = size
        return self._torch[size]

    def from_torch(self, size: Any) -> Size | Unknown:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression.free_symbols <= self._ours.keys():
            return sizes.substitute(expression, self._ours)
        ends = self.environment.bound_sympy(expression)
        return Unknown(int(max(ends.lower, -sizes.INT_MAX)), int(min(ends.upper, sizes.INT_MAX)))

    def equalities(self) -> Conditions:
        conditions = []
        for guard in self.environment.guards:
            if isinstance(guard.expr, sympy.Eq) and guard.expr.free_symbols <= self._ours.keys():
                first, second = (sizes.substitute(side, self._ours) for side in guard.expr.args)
                conditions.append((sizes.equal(first, second), f"{first} must equal {second}"))
        return conditions
