"""Calls PyTorch on fake tensors, which have the lab's symbolic shapes and no elements."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch

from ..base import sizes
from ..base.sizes import Condition, Dim, Size
from ..ops.registry import Spec, Unknown
from .nodes import Value, leaves

Conditions = list[tuple[Condition, str]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Frozen:
    """An argument as a cache key. Its type tells 1 from 1.0 and True."""

    type: type
    content: Any


def freeze(argument: object) -> Frozen:
    if isinstance(argument, Value | torch.Tensor):
        return Frozen(Spec, Spec(tuple(argument.shape), argument.dtype))
    if isinstance(argument, dict):
        return Frozen(dict, tuple((name, freeze(item)) for name, item in argument.items()))
    if isinstance(argument, list):
        return Frozen(list, tuple(map(freeze, argument)))
    return Frozen(type(argument), argument)


def thaw(frozen: Frozen, leaf: Callable[[Any], Any]) -> Any:
    if frozen.type is dict:
        return {name: thaw(item, leaf) for name, item in frozen.content}
    if frozen.type is list:
        return [thaw(item, leaf) for item in frozen.content]
    return leaf(frozen.content)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback for each error that it raises, and the lab reports those itself."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def on_fakes(
    arguments: Frozen, function: Callable[[Any, Bridge], Result], at: Frozen | None = None
) -> tuple[Result, Conditions]:
    """`function(arguments, bridge)`, and the conditions on the sizes that PyTorch relied on."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    numbers = list(leaves(thaw(arguments, lambda a: a.shape if isinstance(a, Spec) else a)))
    failures: list[tuple[dict[str, int], Exception]] = []
    for samples in [thaw(at, int)] if at else _samples(numbers):
        bridge = Bridge(samples)
        mode = FakeTensorMode(shape_env=bridge.environment, allow_non_fake_inputs=True)
        try:
            with quietly(), mode:
                result = function(thaw(arguments, bridge.fake), bridge)
        except Exception as error:  # PyTorch reports a bad argument in many ways
            failures.append((samples, error))
            continue
        return result, bridge.conditions([samples for samples, _ in failures])
    raise failures[0][1]


def _samples(numbers: list[Any]) -> Iterator[dict[str, int]]:
    """Values for the symbols, at which PyTorch decides comparisons. The call may not allow all."""
    symbols = sorted(sizes.symbols_in(*numbers), key=str)

    def distinct(start: Callable[[Any], int]) -> dict[str, int]:
        # A sample must equal nothing else by chance.
        taken = {number for number in numbers if isinstance(number, int)} | {0, 1}
        samples = {}
        for symbol in symbols:
            first = min(start(symbol), symbol.max)
            free = (n for n in range(first, symbol.min - 1, -1) if n not in taken)
            samples[symbol.name] = next(free, first)
            taken.add(samples[symbol.name])
        return samples

    yield distinct(lambda s: s.max if isinstance(s, Dim) else max(s.min, 2) + 16)
    if symbols:  # the largest may not go together, as with a position and a length
        yield distinct(lambda s: max(s.min, 2) + 2 * len(symbols))
    if len(symbols) > 1:  # or the call needs two of them to be equal
        shared = min(max(*(s.min for s in symbols), 2) + 16, *(s.max for s in symbols))
        yield {symbol.name: shared for symbol in symbols}


class Bridge:
    """Carries sizes to PyTorch's symbolic integers and back."""

    def __init__(self, samples: dict[str, int]) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._samples = samples
        self._torch: dict[Any, Any] = {}
        self._ours: dict[Any, Size] = {}

    def fake(self, argument: object) -> Any:
        if isinstance(argument, Spec):
            return torch.empty(list(map(self.to_torch, argument.shape)), dtype=argument.dtype)
        if isinstance(argument, sympy.Rel):
            return sizes.evaluate(argument, self._samples)
        return self.to_torch(argument) if isinstance(argument, sympy.Expr) else argument

    def to_torch(self, size: Size) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Add or size.is_Mul or size.is_Pow:
            parts = list(map(self.to_torch, size.args))
            factors = parts[:1] * parts[1] if size.is_Pow else parts
            return sum(parts) if size.is_Add else functools.reduce(lambda a, b: a * b, factors)
        if size not in self._torch:
            from torch._dynamo.source import ConstantSource
            from torch.fx.experimental.symbolic_shapes import DimDynamic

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
        # Sizes are integers throughout, so one that comes through a float is learnt at the call.
        if expression.free_symbols <= self._ours.keys() and not expression.atoms(sympy.Float):
            return sizes.substitute(expression, self._ours)
        ends = self.environment.bound_sympy(expression)
        return Unknown(int(max(ends.lower, -sizes.INT_MAX)), int(min(ends.upper, sizes.INT_MAX)))

    def spec(self, tensor: torch.Tensor) -> Spec:
        return Spec(tuple(map(self.from_torch, tensor.shape)), tensor.dtype)

    def conditions(self, refused: list[dict[str, int]]) -> Conditions:
        """PyTorch's equalities, and the inequalities that rule out samples which it `refused`.

        Its other inequalities choose among kernels and memory formats, and bind no result.
        """
        conditions = []
        for guard in (guard.expr for guard in self.environment.guards):
            if not isinstance(guard, sympy.Rel) or not guard.free_symbols <= self._ours.keys():
                continue
            if isinstance(guard, sympy.Eq) and guard.atoms(sympy.Float):
                # A size was taken as a float, which a condition cannot hold. It keeps its value.
                for size in sorted(map(self._ours.get, guard.free_symbols), key=str):
                    sample = sizes.evaluate(size, self._samples)
                    conditions.append((sizes.equal(size, sample), f"{size} must equal {sample}"))
            elif isinstance(guard, sympy.Eq):
                first, second = (sizes.substitute(side, self._ours) for side in guard.args)
                conditions.append((sizes.equal(first, second), f"{first} must equal {second}"))
            elif refused and not isinstance(guard, sympy.Ne):
                ours = guard.func(*(sizes.substitute(side, self._ours) for side in guard.args))
                if isinstance(ours, sympy.Rel) and not all(
                    sizes.evaluate(ours, samples) for samples in refused
                ):
                    conditions.append((ours, f"it needs {ours}"))
        return conditions
