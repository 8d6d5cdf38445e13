"""The shapes of an op's outputs as formulas, which ET-VK's C++ needs to resize them.

A formula is fitted to the function's results at many shapes. The exported features check it
again at a model's own shapes, so a call at which it is wrong is not delegated.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Size
from .description import Definition, OutputShape, axis_symbol


def _formulas(
    symbols: Sequence[sizes.Bounded], example: Mapping[str, int], n: int
) -> Iterator[Size]:
    """Formulas that may give the length `n` for the example, from the likeliest."""
    yield from symbols
    yield n
    for symbol in symbols:
        own = example[symbol.name]
        if own and n:
            factor = max(round(own / n), 1)
            yield from (symbol * (n // own), sizes.divide(symbol, factor))
            yield sizes.divide_up(symbol, factor)
        yield symbol + (n - own)
    for first, second in itertools.permutations(symbols, 2):
        yield from (first + second, first - second, first * second, sizes.divide(first, second))


def output_shapes(op: Definition) -> dict[str, OutputShape]:
    integers = [name for name, number in op.scalars.items() if type(number) is int]
    tensors, results = op.tensors, op.samples[0].results
    values = [
        {name: arguments[name] for name in integers}
        | {
            axis_symbol(name, axis).name: length
            for name in tensors
            for axis, length in enumerate(arguments[name].shape)
        }
        for arguments, _ in op.samples
    ]

    def fitted(output: str, axis: int) -> Size:
        lengths = [found[output].shape[axis] for _, found in op.samples]
        from_end = axis - results[output].dim()
        # A length that never varied may still follow an input's, most likely in the same place.
        symbols = [
            axis_symbol(name, own)
            for same_place in (True, False)
            for name in tensors
            for own in range(tensors[name].dim())
            if (own - tensors[name].dim() == from_end) == same_place
            and (max(lengths) > 1 or own == axis == 0)
        ]
        symbols += [sizes.Bounded(name) for name in integers if len(set(lengths)) > 1]
        for formula in _formulas(symbols, values[0], lengths[0]):
            if [sizes.evaluate(formula, numbers) for numbers in values] == lengths:
                return formula
        raise LabError(
            f"ET-VK must work out dim {axis} of {output!r} from the arguments' "
            "sizes, and it is no sum, difference, product or quotient of two of them."
        )

    return {
        name: OutputShape(
            op.merging[0] if name in op.merging else None,
            tuple(fitted(name, axis) for axis in range(result.dim())),
        )
        for name, result in results.items()
        if name not in tensors
    }
