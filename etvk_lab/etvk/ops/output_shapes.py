"""The shapes of an op's outputs as formulas, which ET-VK's C++ needs to resize them.

They come from `infer`, with a symbol for every axis. So do the sizes that must be equal, which
matter because PyTorch would broadcast a 1 where the shader does not.
"""

from __future__ import annotations

import sympy

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Shape, Size
from ...graph.inference import infer
from ...graph.nodes import Value
from ...ops.registry import Op, Spec, Unknown
from .description import Definition, OutputShape, Sample, axis_symbol, names_in

Equalities = list[tuple[Size, Size]]


def _inferred(op: Definition) -> tuple[dict[str, Shape], Equalities]:
    name = op.function.__name__
    arguments: dict[str, Value | Size | float] = dict(op.scalars)
    outputs = [key for key in op.general.results if key not in op.tensors]
    arguments |= {key: sizes.Bounded(key) for key, n in op.scalars.items() if type(n) is int}
    for key, tensor in op.tensors.items():
        shape = tuple(axis_symbol(key, axis) for axis in range(tensor.dim()))
        arguments[key] = Value(key, shape, tensor.dtype, "input")
    refusal = f"{name} cannot be exported to ET-VK, where its results' shapes must follow from"
    try:
        specs, conditions = infer(Op(name, op.function), arguments, op.general.sizes)
    except Exception as error:  # it is the user's code
        reason = str(error).partition("\n")[0]
        raise LabError(f"{refusal} sizes alone. On tensors with no values: {reason}") from error
    shapes = [spec.shape for spec in ([specs] if isinstance(specs, Spec) else specs)]
    if any(isinstance(size, Unknown) for shape in shapes for size in shape):
        raise LabError(f"{refusal} its arguments' sizes by integer arithmetic.")
    equal = [own.args for own, _ in conditions if isinstance(own, sympy.Eq)]
    return dict(zip(outputs, shapes, strict=False)), [
        (first, sizes.simplify(second))
        for first, second in equal
        # PyTorch itself enforces the rest, such as that a width is even.
        if names_in(first, second) <= op.tensors.keys()
        and (len(names_in(first, second)) > 1 or (first.is_Symbol and second.is_Atom))
    ]


def shape_rule(op: Definition) -> tuple[dict[str, OutputShape], Equalities]:
    shapes, equal = _inferred(op)

    def holds(first: Size, second: Size) -> bool:
        return all(sizes.evaluate(first - second, own.sizes) == 0 for own in op.samples)

    # A size that passes through Python, as in math.sqrt(x.shape[-1]), comes back as a number.
    # It becomes its symbol again, if the function's results bear that out.
    freed = {second: first for first, second in equal[::-1] if not holds(first, second)}
    general = {name: tuple(freed.get(n, n) for n in shape) for name, shape in shapes.items()}

    def fits(sample: Sample) -> bool:
        found = (sizes.evaluate_shape(shape, sample.sizes) for shape in general.values())
        return all(a == b.shape for a, b in zip(found, sample.results.values(), strict=False))

    if all(map(fits, op.samples)):
        pairs = ((first, freed.get(second, second)) for first, second in equal)
        shapes, equal = general, [(a, b) for a, b in pairs if a != b and holds(a, b)]
    leading = {name: op.merging[0] for name in op.merging}
    merged = {axis_symbol(name, 0) for name in op.merging}
    return (
        {name: OutputShape(leading.get(name), shape) for name, shape in shapes.items()},
        [pair for pair in equal if not merged.issuperset(pair)],  # their dims are compared whole
    )
