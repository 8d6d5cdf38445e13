"""An op as plain data: as its author defined it, and as the files of an export need it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ...base import sizes
from ...base.options import Storage
from ...base.sizes import Shape, Size
from ...codegen.user_glsl import Body

MAX_RANK = 4
ELEMENTWISE_RANK = 3
Role = Literal["input", "output", "updated"]
"""An updated tensor is an input that is written in place."""
DTYPE_NAMES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.int64: "int32",
    torch.int32: "int32",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.bool: "bool",
}
"""ET-VK's names for the dtypes. It narrows int64."""


def etvk_name(name: str) -> str:
    """The prefix keeps an op and its files apart from ET-VK's own, present and future."""
    return f"custom_{name}"


def axis_symbol(tensor: str, axis: int) -> sizes.Bounded:
    """The length of an axis of a tensor, as the body sees it."""
    return sizes.Bounded(f"{tensor}.{axis}", min=0)


def names_in(*lengths: Size) -> set[str]:
    """The tensors and int arguments that these sizes follow from."""
    return {symbol.name.partition(".")[0] for symbol in sizes.symbols_in(*lengths)}


class Sample(NamedTuple):
    """One call of the function."""

    arguments: Mapping[str, Any]
    results: Mapping[str, torch.Tensor]
    """What it returns, and then what it writes in place, by the body's names."""

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each `axis_symbol` of its arguments, and of each int argument."""
        found = {name: given for name, given in self.arguments.items() if type(given) is int}
        for name, given in self.arguments.items():
            for axis, length in enumerate(getattr(given, "shape", ())):
                found[axis_symbol(name, axis).name] = length
        return found


@dataclass(frozen=True)
class Definition:
    """A custom op, as `custom/` hands it over."""

    function: Callable[..., Any]
    body: Body
    elementwise: bool
    samples: Sequence[Sample]
    """All of one rank. The first is the example."""
    general: Sample
    """The example with no length of 1 that could be longer, as PyTorch traces 1 specially."""
    merging: Sequence[str]
    """The tensors that may all have more leading dims, which the body sees as one."""
    threads: Shape
    """Over `axis_symbol`s, and symbols named for the int arguments."""
    workgroup: Shape
    constants: Mapping[str, float]
    storages: Collection[Storage]
    dtypes: tuple[torch.dtype, ...]
    """The floats that the shader has variants for."""
    name: str
    """That of its Python module and function."""
    etvk_name: str

    @property
    def parameters(self) -> list[str]:
        return list(self.samples[0].arguments)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The example's tensor arguments."""
        return {k: a for k, a in self.samples[0].arguments.items() if isinstance(a, torch.Tensor)}

    @property
    def scalars(self) -> dict[str, float]:
        return {k: a for k, a in self.samples[0].arguments.items() if k not in self.tensors}


@dataclass(frozen=True)
class Operand:
    name: str
    role: Role
    example: torch.Tensor
    rank: int
    """The rank that the body sees."""
    merges: bool
    """Whether the tensor may have more dims than that, which are merged into the first."""
    accessors: tuple[tuple[str, int], ...]
    """Each that the body calls, such as "load4", with its number of indices."""
    always_buffer: bool = False
    """Threads cannot share a texel, so this holds for a tensor that is stored by element."""

    @property
    def is_float(self) -> bool:
        return self.example.is_floating_point()

    @property
    def access(self) -> Literal["r", "w", "rw"]:
        loads = self.role == "updated" or any(use.startswith("load") for use, _ in self.accessors)
        return "r" if self.role == "input" else "rw" if loads else "w"

    @property
    def is_read_by_fours(self) -> bool:
        """Whether its buffer is declared as an array of vectors."""
        return self.role == "input" and any(use == "load4" for use, _ in self.accessors)

    def is_flat(self, indices: int) -> bool:
        """Whether one index runs over all rows, so that four neighbours may span two texels."""
        return indices <= 1 and (self.rank != 1 or self.merges)


class Number(NamedTuple):
    name: str
    glsl_name: str
    example: float | int | bool
    default: float | int | bool | None

    @property
    def type(self) -> str:
        return type(self.example).__name__


class OutputShape(NamedTuple):
    leading: str | None
    """The input whose leading dims take the place of the first of `shape`, if any."""
    shape: Shape
    """Over `axis_symbol`s, and symbols named for the int arguments."""


@dataclass(frozen=True)
class OpSpec(Definition):
    """A definition, with all that follows from it."""

    operands: tuple[Operand, ...]
    """In the order of their bindings: outputs, updated tensors, inputs."""
    numbers: tuple[Number, ...]
    output_shapes: Mapping[str, OutputShape]
    """Empty for an elementwise op, whose outputs have the shape that its inputs broadcast to."""
    equal_sizes: Sequence[tuple[Size, Size]]
    pattern: Mapping[str, float] | None
    """The numbers that the function is traced with to give its pattern, if it has one."""
    glsl: str
    """GLSL with a `main`; for an elementwise op, the function `compute_element`."""
    python: str
    """Source that defines the function `reference`, after all that it needs."""
    imports: tuple[str, ...]

    @property
    def camel_case(self) -> str:
        return "".join(word[:1].upper() + word[1:] for word in self.etvk_name.split("_"))

    def with_role(self, *roles: Role) -> list[Operand]:
        return [operand for operand in self.operands if operand.role in roles]

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)

    @property
    def arguments(self) -> list[Operand]:
        """The tensors that a call passes, in its order."""
        given = self.with_role("input", "updated")
        return sorted(given, key=lambda operand: self.parameters.index(operand.name))

    def numbers_of(self, *types: str) -> list[Number]:
        return [number for number in self.numbers if number.type in types]

    @property
    def has_textures(self) -> bool:
        return not all(operand.always_buffer for operand in self.operands)
