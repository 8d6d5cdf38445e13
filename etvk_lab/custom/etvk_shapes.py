"""The shapes of an op's outputs as formulas, which ET-VK's C++ needs to resize them.

A formula is fitted to the function's results at many shapes. The exported features check it
again at a model's own shapes, so a call at which it is wrong is not delegated.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Size
from ..etvk.ops.description import MAX_RANK, OutputShape, axis_symbol
from .kernel import Kernel
from .reference import Arguments, Reference


def with_extra_dim(reference: Reference, names: Sequence[str]) -> Arguments:
    generator, example = torch.Generator().manual_seed(3), reference.example
    wider = {name: reference.draw(name, (3, *example[name].shape), generator) for name in names}
    return example | wider


def merging_tensors(kernel: Kernel) -> list[str]:
    """The inputs and outputs that may all have more leading dims, which the body sees as one."""
    reference, example = kernel.reference, kernel.reference.example
    first = example[reference.tensors[0]].shape[:1]
    inputs = [name for name in reference.tensors if first and example[name].shape[:1] == first]
    arguments = with_extra_dim(reference, inputs)
    shapes = {name: tuple(arguments[name].shape) for name in reference.tensors}
    framing = reference.framing(tuple(shapes.values()), tuple(reference.scalars.values()))
    if not inputs or not framing or max(map(len, shapes.values())) > MAX_RANK:
        return []
    if any(wide != shapes[name] or flat != final for name, (wide, flat, final) in framing.items()):
        return []
    results = zip(kernel.outputs, reference.run(arguments), reference.results, strict=True)
    return inputs + [name for name, result, like in results if result.dim() > like.dim()]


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


def output_shapes(
    kernel: Kernel, samples: Sequence[Arguments], merging: Sequence[str]
) -> dict[str, OutputShape]:
    """`samples` are valid arguments of the example's ranks, and the first is the example."""
    reference = kernel.reference
    integers = [name for name, number in reference.scalars.items() if type(number) is int]
    values = [
        {name: arguments[name] for name in integers}
        | {
            axis_symbol(name, axis).name: length
            for name in reference.tensors
            for axis, length in enumerate(arguments[name].shape)
        }
        for arguments in samples
    ]
    results = [reference.run(arguments) for arguments in samples]

    def fitted(place: int, axis: int) -> Size:
        lengths = [found[place].shape[axis] for found in results]
        from_end = axis - reference.results[place].dim()
        # A length that never varied may still follow an input's, most likely in the same place.
        symbols = [
            axis_symbol(name, own)
            for same_place in (True, False)
            for name in reference.tensors
            for own in range(reference.example[name].dim())
            if (own - reference.example[name].dim() == from_end) == same_place
            and (max(lengths) > 1 or own == axis == 0)
        ]
        symbols += [sizes.Bounded(name) for name in integers if len(set(lengths)) > 1]
        for formula in _formulas(symbols, values[0], lengths[0]):
            if [sizes.evaluate(formula, numbers) for numbers in values] == lengths:
                return formula
        raise LabError(
            f"ET-VK must work out dim {axis} of {kernel.outputs[place]!r} from the arguments' "
            "sizes, and it is no sum, difference, product or quotient of two of them."
        )

    return {
        name: OutputShape(
            merging[0] if name in merging else None,
            tuple(fitted(place, axis) for axis in range(reference.results[place].dim())),
        )
        for place, name in enumerate(kernel.outputs[: reference.returned])
    }
