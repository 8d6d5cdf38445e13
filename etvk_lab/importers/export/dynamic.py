"""Carries dynamic dims to `torch.export` and back, under the names that the user gave them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.dynamic_shapes import _DerivedDim, _DimHint
from torch.utils import _pytree as pytree

from ...base import sizes
from ...base.errors import LabError, suggest
from ...base.sizes import INT_MAX, Dim, Size
from .wrapper import FlatModel, is_input

_FORM = "as in dynamic_shapes={'x': {1: lab.Dim('S', max=512)}}"
_PREFIX = "lab_dim_"  # export parses names with SymPy, in which S, N and E mean something else


def default_bound(name: str, example: int, least: int = 0) -> int:
    """The bound of a dim that was given none. Memory is planned for it, so it must be modest."""
    bound = max(4 * example, 64, least)
    warnings.warn(
        f"The dim {name!r} has no upper bound, so memory is planned for {bound}. "
        f"Give it one when you export, as in Dim({name!r}, max={2 * bound}).",
        stacklevel=2,
    )
    return bound


class DynamicShapes:
    """The user's `dynamic_shapes`, for each input of a `FlatModel`."""

    def __init__(self, flat: FlatModel, wanted: Any) -> None:
        self._names = flat.input_names
        self._dims: dict[str, Dim] = {}
        self._exported: dict[Dim, Any] = {}
        self._examples: dict[Dim, int] = {}
        self.sizes: list[dict[int, Size]] = []
        """For each input, the named sizes by axis. An int's range is at axis 0."""
        specs = list(_per_input(flat.arguments, _per_argument(flat.arguments, wanted), ""))
        exported = tuple(map(self._input, flat.input_names, flat.inputs, specs))
        self.for_export = (exported,) if any(exported) else None

    def reworded(self, message: str) -> str:
        """One of export's messages, with the user's names for inputs and dims."""
        inputs = r"(?:L\['inputs'\]|inputs)\[(\d+)\]"
        return re.sub(inputs, lambda at: self._names[int(at[1])], message).replace(_PREFIX, "")

    def _input(self, name: str, example: Any, spec: object) -> Any:
        named: dict[int, Size] = {}
        self.sizes.append(named)
        if isinstance(example, int):
            return self._scalar(name, example, spec)
        if not isinstance(spec, Mapping | tuple | list | None):
            raise LabError(f"dynamic_shapes must map {name!r}'s axes to dims, {_FORM}.")
        exported = {}
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
            if not isinstance(axis, int) or not -example.dim() <= axis < example.dim():
                raise LabError(
                    f"dynamic_shapes names axis {axis!r} of {name!r}, "
                    f"which is {sizes.show_shape(example.shape)}."
                )
            axis %= example.dim()
            place = f"axis {axis} of {name!r}"
            if isinstance(dim, _DimHint):
                if dim.type.name == "DYNAMIC":
                    _check_varies(place, example.shape[axis])
                exported[axis] = dim
            elif not isinstance(dim, int | None):
                named[axis] = self._size(place, dim, example.shape[axis])
                exported[axis] = self._for_export(place, named[axis], example.shape[axis])
        return exported or None

    def _scalar(self, name: str, example: int, spec: object) -> Any:
        """Export has no names for ints, only ranges."""
        if isinstance(spec, _DimHint | None):
            return spec
        if not isinstance(spec, Dim | torch.export.Dim):
            raise LabError(
                f"dynamic_shapes takes a Dim for the int {name!r}, such as "
                f"lab.Dim({name!r}, min=0, max=511); got {spec!r}."
            )
        low, high = int(spec.min), int(min(spec.max, INT_MAX))
        if not low <= example <= high:
            raise LabError(
                f"The example of {name!r} is {example}, outside its Dim's {low} to {high}. "
                "A lab.Dim starts at 1 unless it is given min=0."
            )
        self.sizes[-1][0] = sizes.Bounded(name, high, low)
        return torch.export.Dim.DYNAMIC(min=low, max=high)

    def _size(self, place: str, dim: Any, length: int) -> Size:
        if isinstance(dim, sympy.Expr):
            return sizes.simplify(dim)
        if not isinstance(dim, torch.export.Dim):
            raise LabError(f"dynamic_shapes gives {dim!r} for {place}. Give a Dim, {_FORM}.")
        if isinstance(dim, _DerivedDim):  # such as 2 * S + 1
            return sizes.simplify(dim.fn(self._size(place, dim.root, length)))
        name, low = dim.__name__, max(dim.min, 1)
        if dim.max <= INT_MAX:
            return Dim(name, int(dim.max), low)
        if name not in self._dims:
            self._dims[name] = Dim(name, default_bound(name, length, low), low)
        return self._dims[name]

    def _for_export(self, place: str, size: Size, length: int) -> Any:
        dim, factor, offset = linear_form(size) or (None, 0, 0)
        if not isinstance(dim, Dim):
            raise LabError(f"{place} must be one Dim, or such as 2 * S + 1; got {size}.")
        if self._dims.setdefault(dim.name, dim) != dim:
            raise LabError(f"dynamic_shapes has two dims named {dim.name!r} whose ranges differ.")
        value, rest = divmod(length - offset, factor)
        if rest or not dim.min <= value <= dim.max:
            raise LabError(
                f"The example's {place} has length {length}, which does not fit {size} "
                f"with {dim} from {dim.min} to {dim.max}."
            )
        if self._examples.setdefault(dim, value) != value:
            raise LabError(
                f"The example's {place} makes {dim} {value}, and an earlier axis made it "
                f"{self._examples[dim]}. Use equal lengths, or two Dims."
            )
        if dim.min == dim.max:
            return None
        _check_varies(place, min(length, value))
        if dim not in self._exported:
            name = _PREFIX + re.sub(r"\W", "_", dim.name)
            self._exported[dim] = torch.export.Dim(name, min=dim.min, max=dim.max)
        exported = self._exported[dim] if factor == 1 else self._exported[dim] * factor
        return exported + offset if offset else exported


def linear_form(size: object) -> tuple[Any, int, int] | None:
    """The symbol, factor and offset of a size such as 2 * S + 1."""
    offset, rest = sympy.sympify(size).as_coeff_Add()
    factor, symbol = rest.as_coeff_Mul()
    usable = symbol.is_Symbol and factor.is_Integer and factor > 0
    return (symbol, int(factor), int(offset)) if usable else None


def _check_varies(place: str, length: int) -> None:
    if length < 2:
        raise LabError(
            f"The example's {place} is dynamic, and torch.export takes a size of {length} for a "
            "constant. Trace with an example in which that size is at least 2; the program still "
            "takes 1."
        )


def _per_argument(arguments: dict[str, Any], wanted: Any) -> dict[str, Any]:
    if wanted is None:
        return {}
    if isinstance(wanted, torch.export.ShapesCollection):
        return pytree.tree_map(lambda a: wanted._shapes.get(id(a)), arguments)
    if isinstance(wanted, tuple | list):
        # Export wants one entry for all of *args.
        if 0 < len(wanted) <= len(arguments):
            wanted = (
                *wanted[:-1],
                *_spread(wanted[-1], list(arguments.items())[len(wanted) - 1 :]),
            )
        if len(wanted) != len(arguments):
            raise LabError(
                f"dynamic_shapes has {len(wanted)} entries for the {len(arguments)} arguments "
                f"({', '.join(arguments)}). Give None for a static one, or name them, {_FORM}."
            )
        return dict(zip(arguments, wanted, strict=True))
    if not isinstance(wanted, Mapping):
        raise LabError(f"dynamic_shapes must be a dict or a tuple, {_FORM}; got {wanted!r}.")
    if len(arguments) == 1 and all(isinstance(axis, int) for axis in wanted):
        return dict.fromkeys(arguments, wanted)
    named: dict[str, Any] = {}
    for name, spec in wanted.items():
        if name not in arguments and f"{name}_0" in arguments and isinstance(spec, tuple | list):
            named |= {f"{name}_{index}": item for index, item in enumerate(spec)}
        else:
            named[name] = spec
    return named


def _spread(spec: Any, remaining: list[tuple[str, Any]]) -> Sequence[Any]:
    """The last entry as one for each remaining argument, if it stands for all of `*args`."""
    name, example = remaining[0]
    if spec is None and name.endswith("_0"):
        return [None] * len(remaining)
    if not isinstance(spec, tuple | list):
        return [spec]
    if len(remaining) > 1:
        return spec
    # With one argument in `*args`, only the depth of the nesting tells.
    if name.endswith("_0") and len(spec) == 1 and is_input(example):
        nested = isinstance(example, int) or isinstance(spec[0], Mapping | tuple | list | None)
        return spec if nested else [spec]
    return [spec]


def _per_input(example: Any, spec: object, path: str) -> Iterator[Any]:
    """The part of `spec` for each input within `example`. What it leaves out is static."""
    if spec is None or not isinstance(example, dict | tuple | list):
        yield from (spec for leaf in pytree.tree_leaves(example) if is_input(leaf))
        return
    if isinstance(spec, Mapping) and hasattr(example, "_asdict"):
        example = example._asdict()
    items = example if isinstance(example, dict) else dict(enumerate(example))
    if not isinstance(spec, Mapping | tuple | list):
        raise LabError(f"dynamic_shapes{path} must have the structure of that argument.")
    specs = spec if isinstance(spec, Mapping) else dict(enumerate(spec))
    if unexpected := specs.keys() - items.keys():
        key = next(iter(unexpected))
        raise LabError(
            f"dynamic_shapes{path} names {key!r}, and the example has no such argument."
            f"{suggest(key, items)}"
        )
    for key, item in items.items():
        yield from _per_input(item, specs.get(key), f"{path}[{key!r}]")
