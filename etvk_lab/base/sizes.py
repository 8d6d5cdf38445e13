"""Integers that are known only at a call: dynamic dims, scalars, and expressions over them.

A size is a plain `int` or a SymPy polynomial over bounded symbols, quotients, minima and maxima.
The bounds travel with the symbols, so any expression knows its own worst case.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from .errors import LabError

Size: TypeAlias = int | sympy.Expr
Condition: TypeAlias = bool | sympy.Rel
Shape = tuple[Size, ...]

INT_MAX = 2**31 - 1


class Bounded(sympy.Symbol):
    """An integer symbol between `min` and `max`, both included."""

    min: int
    max: int

    def __new__(cls, name: str, max: int = INT_MAX, min: int = -INT_MAX) -> Bounded:
        symbol = sympy.Symbol.__xnew__(cls, name, integer=True)
        symbol.min, symbol.max = min, max
        return symbol

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.min, self.max)

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.max, self.min), {}


class Dim(Bounded):
    """A dimension whose length may change from call to call. Memory is planned for `max`."""

    def __new__(cls, name: str, max: int, min: int = 1) -> Dim:
        if not isinstance(name, str) or not name:
            raise LabError(f"A Dim needs a name, such as Dim('S', max=512); got {name!r}.")
        if not (isinstance(min, int) and isinstance(max, int) and 0 <= min <= max <= INT_MAX):
            raise LabError(f"Dim {name!r} needs integers 0 <= min <= max; got {min} and {max}.")
        return super().__new__(cls, name, max, min)


class Quotient(sympy.Function):
    """Division that rounds down. Build it with `divide`, which simplifies."""

    is_integer = True

    def _sympystr(self, printer: Any) -> str:
        return "({} // {})".format(*(printer.parenthesize(part, 50) for part in self.args))


class Minimum(sympy.Function):
    is_integer = True


class Maximum(sympy.Function):
    is_integer = True


def simplify(size: Size) -> Size:
    """The normal form of a size, in which equal sizes compare equal."""
    return size if isinstance(size, int) else substitute(size, {})


def substitute(size: Size, values: Mapping[sympy.Expr, Size]) -> Size:
    """Replace symbols, and simplify. SymPy's and PyTorch's own functions become the lab's."""
    if isinstance(size, int):
        return size
    if size.is_Symbol:
        return values.get(size, size)
    if size.is_Number:
        return int(size) if size.is_Integer else size
    kind = type(size).__name__
    if kind in ("floor", "ceiling"):
        parts = (substitute(part, values) for part in size.args[0].as_numer_denom())
        return (divide if kind == "floor" else divide_up)(*parts)
    result = _BUILDERS.get(kind, size.func)(*(substitute(part, values) for part in size.args))
    if isinstance(result, int):
        return result
    if result.is_Mul and any(factor.is_Add for factor in result.args):
        result = sympy.expand_mul(result, deep=False)
    return int(result) if result.is_Integer else result


@functools.lru_cache(maxsize=8192)
def bounds(size: Size) -> tuple[int, int]:
    """An interval that holds every value of `size`."""
    if isinstance(size, int) or size.is_Integer:
        return int(size), int(size)
    if isinstance(size, Bounded):
        return size.min, size.max
    lows, highs = zip(*map(bounds, size.args), strict=True)
    if size.is_Add:
        return sum(lows), sum(highs)
    if isinstance(size, Minimum | Maximum):
        pick = min if isinstance(size, Minimum) else max
        return pick(lows), pick(highs)
    if isinstance(size, Quotient):
        divisors = {lows[1], highs[1], *(d for d in (-1, 1) if lows[1] <= d <= highs[1])} - {0}
        corners = [a // b for a in (lows[0], highs[0]) for b in divisors] or [0]
        return min(corners), max(corners)
    if size.is_Pow:
        lows, highs = lows[:1] * highs[1], highs[:1] * highs[1]
    low = high = 1
    for ends in zip(lows, highs, strict=True):
        corners = [a * b for a in (low, high) for b in ends]
        low, high = min(corners), max(corners)
    return low, high


def largest(size: Size) -> int:
    """The upper bound of a size, for which memory is planned."""
    return size if isinstance(size, int) else bounds(size)[1]


def divide(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, with the terms that divide exactly taken out."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0  # only empty tensors divide by zero
    return _divide(simplify(dividend), simplify(divisor)) if divisor != 0 else 0


@functools.lru_cache(maxsize=8192)
def _divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, sympy.Add):  # term by term, a sum would not even divide itself
        ratio, leftover = sympy.cancel(dividend / divisor).as_numer_denom()
        if leftover == 1:
            return expand(ratio)
    whole, rest = sympy.Integer(0), sympy.Integer(0)
    for term in sympy.Add.make_args(sympy.sympify(dividend, strict=True)):
        if (term / divisor).as_numer_denom()[1] == 1:
            whole += term / divisor
        else:
            rest += term
    if isinstance(divisor, int) and divisor > 0:
        # (4j + 3) // 64 is j // 16: this is how four neighbours are seen to share a texel.
        constant, variable = rest.as_coeff_Add()
        factor = math.gcd(divisor, *map(int, variable.as_coefficients_dict().values()))
        rest, divisor = variable / factor + int(constant) // factor, divisor // factor
    low, high = bounds(Quotient(rest, divisor))
    result = whole + (low if low == high else Quotient(rest, divisor))
    return int(result) if result.is_Integer else result


def divide_up(dividend: Size, divisor: Size) -> Size:
    return divide(dividend + divisor - 1, divisor)


def remainder(dividend: Size, divisor: Size) -> Size:
    return expand(dividend - divisor * divide(dividend, divisor))


def round_up(size: Size, multiple: int) -> Size:
    return size if multiple == 1 else expand(divide_up(size, multiple) * multiple)


def divisible(size: Size, divisor: int) -> bool:
    """Whether `size` is a multiple of `divisor` at every call."""
    return remainder(size, divisor) == 0


def minimum(first: Size, second: Size) -> Size:
    low, high = bounds(expand(first - second))
    return first if high <= 0 else second if low >= 0 else Minimum(first, second)


def maximum(first: Size, second: Size) -> Size:
    low, high = bounds(expand(first - second))
    return second if high <= 0 else first if low >= 0 else Maximum(first, second)


def product(sizes: Iterable[Size]) -> Size:
    return expand(math.prod(sizes))


def expand(size: Size) -> Size:
    """A quicker `simplify`, for sums and products of sizes that are simplified already."""
    if isinstance(size, int):
        return size
    size = sympy.expand_mul(sympy.sympify(size, strict=True))  # SymPy would evaluate a string
    return int(size) if size.is_Integer else size


_BUILDERS: dict[str, Callable[..., Size]] = {
    **dict.fromkeys(("Quotient", "FloorDiv", "CleanDiv"), divide),
    **dict.fromkeys(("Mod", "PythonMod"), remainder),
    **dict.fromkeys(("Minimum", "Min"), lambda *parts: functools.reduce(minimum, parts)),
    **dict.fromkeys(("Maximum", "Max"), lambda *parts: functools.reduce(maximum, parts)),
    "Identity": lambda part: part,
    "PowByNatural": pow,
}


def decided(condition: Condition) -> bool | None:
    """The value of a comparison when the bounds settle it for every call, else None."""
    if not isinstance(condition, sympy.Rel):
        return bool(condition)
    low, high = bounds(simplify(condition.lhs - condition.rhs))
    samples = (low, high, 0) if low < 0 < high else (low, high)
    answers = {bool(condition.func(sample, 0)) for sample in samples}
    return answers.pop() if len(answers) == 1 else None


@functools.lru_cache(maxsize=8192)
def within_32_bits(size: sympy.Basic) -> Sequence[tuple[Condition, str]]:
    """What a call must satisfy for a shader's ints to give this size or comparison exactly.

    Sums and products may wrap on the way. Only what is divided, compared or used must fit.
    """
    parts = [] if isinstance(size, sympy.Rel) else [size]
    for whole in size.atoms(sympy.Function, sympy.Rel):
        parts += whole.args
    conditions: list[tuple[Condition, str]] = []
    for part in sorted(parts, key=str):
        low, high = bounds(part)
        message = f"a shader computes {part} in 32 bits, which cannot hold it; use a tensor for it"
        if high > INT_MAX:
            conditions.append((part <= INT_MAX, message))
        if low < -INT_MAX - 1:
            conditions.append((part >= -INT_MAX - 1, message))
    return conditions


def symbols_in(*sizes: Size) -> set[Bounded]:
    return {s for size in sizes if isinstance(size, sympy.Basic) for s in size.free_symbols}


def to_code(size: Size, name: Callable[[Bounded], str], quotient: Callable[[Quotient], str]) -> str:
    """Source text for a size. `quotient` gives a division's format in the target language."""
    if isinstance(size, int) or size.is_Integer:
        return str(int(size)) if size >= 0 else f"({int(size)})"
    if size.is_Symbol:
        return name(size)
    parts = [to_code(part, name, quotient) for part in size.args]
    if isinstance(size, Quotient):
        return quotient(size).format(*parts)
    if isinstance(size, Minimum | Maximum):
        return f"{type(size).__name__[:3].lower()}({', '.join(parts)})"
    if size.is_Pow:
        return f"({' * '.join(parts[:1] * int(size.exp))})"
    operator = "+" if size.is_Add else "*" if size.is_Mul else size.rel_op
    return f"({f' {operator} '.join(parts)})"


@functools.lru_cache(maxsize=8192)
def evaluator(size: Size) -> Callable[[Mapping[str, int]], Any]:
    """A plain function from the symbols' values, by name, to the value of a size or condition."""
    code = to_code(size, lambda symbol: f"values[{symbol.name!r}]", lambda _: "({} // ({} or 1))")
    return eval(f"lambda values: {code}")  # names are quoted, and the rest is arithmetic


def evaluate(size: Size, values: Mapping[str, int]) -> Any:
    return size if isinstance(size, int) else evaluator(size)(values)


def evaluate_shape(shape: Sequence[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def largest_given(size: Size, values: Mapping[str, int]) -> int:
    """The largest that `size` can be when only the symbols in `values` are known."""
    if isinstance(size, int):
        return size
    try:
        return evaluator(size)(values)
    except KeyError:
        known = {s: values[s.name] for s in size.free_symbols if s.name in values}
        return largest(substitute(size, known))


def show_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def equal(first: Size, second: Size) -> Condition:
    return True if expand(first - second) == 0 else sympy.Eq(expand(first), expand(second))


def broadcast(*shapes: Sequence[Size]) -> Shape:
    """The shape that these broadcast to, if they do. `broadcast_conditions` tells that."""
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        # Of lengths that must be equal, the one with the shortest expression is kept.
        others = list(dict.fromkeys(length for length in lengths if length != 1)) or [1]
        result.append(min(others, key=lambda size: len(str(size))) if others[1:] else others[0])
    return tuple(reversed(result))


def broadcast_conditions(shape: Sequence[Size], target: Sequence[Size]) -> list[Condition]:
    """What must hold for `shape` to broadcast to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return [len(shape) <= len(target), *(equal(own, wanted) for own, wanted in pairs if own != 1)]
