"""The decorated function: its arguments, its example, and the shapes that a body sees."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..base import sizes
from ..base.dtypes import HALVES
from ..base.errors import LabError, suggest
from ..base.sizes import Shape
from ..graph.arguments import as_tensor

Arguments = dict[str, Any]
Framing = dict[str, tuple[Shape, Shape, Shape]]
"""For each tensor: the shapes to which it is broadcast, then reshaped, then broadcast again."""

_DEFAULT_SHAPE = (6, 20)
_DEFAULT_NUMBERS = {"float": 0.75, "int": 2, "bool": True}
_LARGE = 100.0
_OVERSHOOT = 1.05  # so that some values lie at the very ends of the author's range


def flattened(shape: Shape, rank: int) -> Shape:
    """The shape with `rank` axes: leading ones are merged into the first, or added."""
    extra = len(shape) - rank
    if extra <= 0:
        return (1,) * -extra + shape
    return (sizes.product(shape[: extra + 1]), *shape[extra + 1 :])[:rank]


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    """What the shapes broadcast to, if they do."""
    common = sizes.broadcast(*shapes)
    fit = all(c is True for shape in shapes for c in sizes.broadcast_conditions(shape, common))
    return common if fit else None


def _checked_range(values: Any) -> tuple[float, float] | None:
    if values is None:
        return None
    ends: Any = values if isinstance(values, tuple | list) and len(values) == 2 else [None]
    finite = all(isinstance(end, int | float) and math.isfinite(end) for end in ends)
    if not finite or ends[0] >= ends[1]:
        raise LabError(f"values= must be (low, high), finite and with low < high; got {values!r}.")
    return ends[0], ends[1]


class Reference:
    def __init__(
        self, function: Callable[..., Any], example: Any, mutates: object = None, values: Any = None
    ) -> None:
        name = getattr(function, "__name__", "")
        if not inspect.isfunction(function) or not (name.isidentifier() and name.isascii()):
            raise LabError(
                f"custom_op takes a function made by `def` with an ASCII name; got {function!r}."
            )
        self.function, self.name = function, name
        self.signature = inspect.signature(function)
        for parameter in self.signature.parameters.values():
            plain = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not plain or not parameter.name.isascii():
                raise LabError(
                    f"{name} cannot have the parameter {parameter}. GLSL reaches each tensor and "
                    "number by name, so each needs a plain ASCII name of its own."
                )
        self.has_example = example is not None
        given = example if isinstance(example, tuple | list) else [example] * self.has_example
        self.example = self._with_defaults(given)
        self.tensors = [key for key, a in self.example.items() if isinstance(a, torch.Tensor)]
        self.scalars = {key: a for key, a in self.example.items() if key not in self.tensors}
        if not self.tensors:
            raise LabError(f"{name} must take at least one tensor.")
        self.values = _checked_range(values)
        generator = torch.Generator().manual_seed(0)
        for key in self.tensors if self.values else ():
            like = self.example[key]
            if like.is_floating_point() and not torch.equal(like, like.clamp(*values)):
                self.example[key] = self.draw(key, like.shape, generator)
        listed = mutates if isinstance(mutates, tuple | list | set) else [mutates]
        for written in listed if mutates is not None else ():
            if written not in self.tensors:
                advice = suggest(written, self.tensors)
                raise LabError(f"mutates= names {written!r}, which is no tensor of {self}.{advice}")
        self.mutates = tuple(key for key in self.tensors if key in listed)
        self._passed_on: list[str] = []
        self.framing = functools.lru_cache(maxsize=256)(self._framing)

    def _with_defaults(self, given: Sequence[Any]) -> Arguments:
        parameters, generator = self.signature.parameters, torch.Generator().manual_seed(0)
        if len(given) > len(parameters):
            raise LabError(f"example= has {len(given)} items, and {self} takes {len(parameters)}.")
        example = dict(zip(parameters, given, strict=False))
        for name, parameter in parameters.items():
            kind = getattr(parameter.annotation, "__name__", str(parameter.annotation))
            if name not in example and parameter.default is not parameter.empty:
                example[name] = parameter.default
            elif name not in example and kind in _DEFAULT_NUMBERS:
                example[name] = _DEFAULT_NUMBERS[kind]
            elif name not in example and not self.has_example:
                example[name] = torch.randn(_DEFAULT_SHAPE, generator=generator)
            elif name not in example:
                raise LabError(f"example= gives nothing for {name!r} of {self}.")
            if isinstance(example[name], int | float):
                example[name] = float(example[name]) if kind == "float" else example[name]
            elif isinstance(example[name], torch.Tensor | np.ndarray):
                example[name] = as_tensor(example[name], name)
            else:
                raise LabError(
                    f"{name!r} of {self} is {example[name]!r}. It must be a tensor or a number."
                )
        return example

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.signature.parameters)})"

    def show(self, arguments: Arguments) -> str:
        return ", ".join(f"{key} {sizes.show_shape(arguments[key].shape)}" for key in self.tensors)

    def call_form(self, arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By position where possible: `Graph.op` has a keyword of its own."""
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return bound.args, bound.kwargs

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """A call's arguments by name. With no tensors, they are the example's."""
        try:
            if args or not kwargs.keys() <= self.scalars.keys():
                bound = self.signature.bind(*args, **kwargs)
                bound.apply_defaults()
                kwargs = bound.arguments
        except TypeError as error:
            raise LabError(f"{self} cannot take these arguments: {error}.") from error
        arguments = {**self.example, **kwargs}
        for name in self.scalars:
            if not isinstance(arguments[name], int | float):
                raise LabError(f"{name!r} of {self} must be a number, as it is in the example.")
        return arguments | {
            name: as_tensor(arguments[name], f"{name!r} of {self}") for name in self.tensors
        }

    def run(self, arguments: Arguments) -> list[torch.Tensor]:
        """What the function returns, and then the new contents of what it writes in place."""
        copies = {key: arguments[key].clone() for key in self.tensors}
        try:
            with torch.no_grad():
                result = self.function(**arguments | copies)
        except Exception as error:  # it is the user's code
            shapes = ", ".join(sizes.show_shape(copy.shape) for copy in copies.values())
            advice = (
                "" if self.has_example else " Give custom_op inputs that suit it: example=(...)."
            )
            raise LabError(f"{self} fails in PyTorch on {shapes}: {error!r}.{advice}") from error
        results = list(result) if isinstance(result, tuple | list) else [result]
        changed = [copies[name] for name in self.mutates]
        same = [any(item is tensor for tensor in changed) for item in results]
        if changed and (result is None or all(same)):
            self._passed_on = [key for item in results for key in copies if copies[key] is item]
            results = []
        elif any(same):
            raise LabError(
                f"{self} returns a tensor that it writes in place. Return only new ones."
            )
        if not results + changed or not all(isinstance(item, torch.Tensor) for item in results):
            raise LabError(f"{self} must return a tensor or a tuple of them; got {result!r}.")
        for name, copy in copies.items():
            if not copy.is_inference() and copy._version and name not in self.mutates:
                raise LabError(
                    f"{self} writes to {name!r}. Return a new tensor instead, or declare "
                    f"mutates={name!r}."
                )
        return results + changed

    def expected(self, arguments: Arguments) -> list[torch.Tensor]:
        """The results, with halves computed in fp32 as kernels do."""
        results = self.run(arguments)
        halves = {k: arguments[k].float() for k in self.tensors if arguments[k].dtype in HALVES}
        wide = self.run(arguments | halves) if halves else results
        return [exact.to(result.dtype) for exact, result in zip(wide, results, strict=True)]

    @functools.cached_property
    def results(self) -> list[torch.Tensor]:
        return self.run(self.example)

    @property
    def returned(self) -> int:
        """How many new tensors the function returns."""
        return len(self.results) - len(self.mutates)

    def returned_again(self, arguments: Arguments) -> Any:
        """What a function with no new results returns: nothing, or the tensors that it wrote."""
        again = tuple(arguments[name] for name in self._passed_on)
        return again[0] if len(again) == 1 else again or None

    def draw(
        self, name: str, shape: Sequence[int], generator: torch.Generator, large: bool = False
    ) -> torch.Tensor:
        """Random values: normal ones, or `large` ones from the whole range with some zeros.

        Integers may be indices, so they keep the example's range.
        """
        like = self.example[name]
        if like.is_floating_point():
            low, high = self.values or (-_LARGE, _LARGE)
            if large:
                spread = torch.rand(tuple(shape), generator=generator) * 2 - 1
                reach = (high - low) / 2 * (_OVERSHOOT if self.values else 1)
                drawn = ((low + high) / 2 + reach * spread) * (spread.abs() > 0.05)
            else:
                drawn = torch.randn(tuple(shape), generator=generator)
                if self.values:
                    uniform = torch.empty_like(drawn).uniform_(low, high, generator=generator)
                    drawn = drawn.where((low <= drawn) & (drawn <= high), uniform)
            return drawn.clamp(low, high).to(like.dtype)
        low, high = (int(like.min()), int(like.max())) if like.numel() else (0, 0)
        return torch.randint(low, high + 1, tuple(shape), generator=generator).to(like.dtype)

    def is_same_code(self, other: Reference) -> bool:
        def essence(function: Any) -> Any:
            code, cells = function.__code__, function.__closure__ or ()
            closure = [id(cell.cell_contents) for cell in cells]
            return code.co_code, code.co_consts, code.co_names, code.co_varnames, closure

        same_roles = (self.tensors, self.mutates) == (other.tensors, other.mutates)
        return same_roles and essence(self.function) == essence(other.function)

    # A body is written for tensors like the example's. Others are shown to it in that form.

    def _framing(self, shapes: tuple[Shape, ...], scalars: tuple[Any, ...]) -> Framing | None:
        """None if the function would compute something else in that form."""
        actual = dict(zip(self.tensors, shapes, strict=True))
        for stretch in (True, False):
            framing = self._frames(actual, stretch)
            unchanged = all(framing[name] == (shape,) * 3 for name, shape in actual.items())
            if unchanged or self._agrees(actual, framing, scalars):
                return framing
        return None

    def _frames(self, actual: Mapping[str, Shape], stretch: bool) -> Framing:
        like = {name: tuple(self.example[name].shape) for name in actual}
        wide = dict(actual)
        for name in actual if stretch else ():
            peers = [actual[other] for other in actual if like[other] == like[name]]
            wide[name] = common_shape(peers) or actual[name]
        flat = {name: flattened(wide[name], len(like[name])) for name in actual}
        # Axes of one length in the example are taken to be one dim, along which a 1 is repeated.
        lengths: dict[int, set[Any]] = {}
        for name in actual if stretch else ():
            for ours, theirs in zip(like[name], flat[name], strict=True):
                lengths.setdefault(ours, set()).update({theirs} - {1} if ours != 1 else ())

        def stretched(ours: int, theirs: Any) -> Any:
            others = lengths.get(ours, ())
            return next(iter(others)) if theirs == 1 and len(others) == 1 else theirs

        return {
            name: (wide[name], flat[name], tuple(map(stretched, like[name], flat[name])))
            for name in actual
        }

    def _agrees(self, actual: Mapping[str, Shape], framing: Framing, scalars: Shape) -> bool:
        symbols = sizes.symbols_in(*scalars, *(size for s in actual.values() for size in s))
        numbers = {
            symbol.name: min(max(3 + 2 * order, symbol.min), symbol.max)
            for order, symbol in enumerate(sorted(symbols, key=str))
        }
        generator = torch.Generator().manual_seed(0)
        plain: Arguments = {
            name: sizes.evaluate(number, numbers) if sizes.symbols_in(number) else number
            for name, number in zip(self.scalars, scalars, strict=True)
        }
        framed = dict(plain)
        try:
            for name, shape in actual.items():
                plain[name] = self.draw(name, sizes.evaluate_shape(shape, numbers), generator)
                wide, flat, final = (sizes.evaluate_shape(s, numbers) for s in framing[name])
                framed[name] = plain[name].expand(wide).reshape(flat).expand(final).contiguous()
            pairs = list(zip(self.expected(plain), self.expected(framed), strict=True))
        except (LabError, RuntimeError):
            return False
        return all(
            flattened(tuple(whole.shape), like.dim()) == seen.shape
            and torch.allclose(whole.reshape(seen.shape), seen, 2e-3, 1e-5, equal_nan=True)
            for (whole, seen), like in zip(pairs, self.results, strict=True)
        )
