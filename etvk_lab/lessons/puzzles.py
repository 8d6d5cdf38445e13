"""The shader puzzles: what to compute, the launch and the budget. Their text is in notebooks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..base.options import Options, Storage
from ..codegen.user_glsl import Body
from ..custom.op import define
from ..graph.graph import Graph
from ..runtime.executor import Executor

Inputs = dict[str, torch.Tensor]
KIB = 1024


class EachThread(NamedTuple):
    """The most that any one thread may do."""

    loads: int
    stores: int
    slots: int = 0
    """Of shared memory. If there are any, the puzzle is about them, and an answer must use some."""
    steps: int = 0
    """Rounds of writes to shared memory, after the one that fills it. With 0, any number."""


class Budget(NamedTuple):
    """The most that the whole launch may ask of memory, as `accesses` counts it."""

    bytes_moved: int
    bank_passes: int | None = None


@dataclass(frozen=True)
class Puzzle:
    function: Callable[..., torch.Tensor]
    shapes: dict[str, tuple[int, ...]]
    limit: EachThread | Budget
    workgroup: tuple[int, int]
    groups: tuple[int, int] = (1, 1)
    storage: Storage = "buffer"
    cluster_size: int | None = None
    takes_turns: bool = False
    """Whether neighbouring threads must write neighbouring elements."""
    lowest: float = -200.0
    """How far below zero an input goes. At -200, `exp` gives 0."""

    @property
    def group_size(self) -> int:
        return math.prod(self.workgroup)

    @property
    def threads(self) -> int:
        return self.group_size * math.prod(self.groups)

    @property
    def out_shape(self) -> torch.Size:
        return self.function(*map(torch.zeros, self.shapes.values())).shape

    def inputs(self) -> dict[str, Inputs]:
        """Several sets, since each hides some mistake. A hint calls a set by its key."""
        generator = torch.Generator().manual_seed(0)
        shapes, first = self.shapes.items(), next(iter(self.shapes))
        # Whole numbers that differ show a wrong index. The first half are negative.
        distinct = {}
        for name, shape in shapes:
            numbers = torch.randperm(math.prod(shape), generator=generator) + 2.0
            numbers[: len(numbers) // 2] *= -1
            distinct[name] = numbers.reshape(shape)
        generator.manual_seed(9)  # with it, each column of `padding` is some row's only maximum
        fractions = {name: torch.randn(shape, generator=generator) for name, shape in shapes}
        few = {name: torch.randint(3, shape, generator=generator).float() for name, shape in shapes}
        if isinstance(self.limit, Budget):  # in these larger tensors, whole numbers run high
            sets = {"": fractions, "with large inputs, ": distinct}
        else:
            sets = {"": distinct, "with fractions as inputs, ": fractions}
        return sets | {
            "with zeros and ties among the inputs, ": few | {first: few[first] - 2},
            f"with {first} far below zero, ": few | {first: few[first] + self.lowest},
        }

    def thread_name(self, thread: int) -> str:
        group, place = divmod(int(thread), self.group_size)
        if self.groups == (1, 1):
            return f"thread {place}"
        y, x = divmod(group, self.groups[0])
        return f"thread {place} of workgroup {x if self.groups[1] == 1 else (x, y)}"

    def executor(self, glsl: str) -> Executor:
        """The body with this launch. Its op is not registered, so it displaces nobody's."""
        op = define(
            self.function,
            Body(glsl),
            elementwise=False,
            threads=[size * count for size, count in zip(self.workgroup, self.groups, strict=True)],
            workgroup=self.workgroup,
            tune=self.cluster_size and {"CLUSTER_SIZE": self.cluster_size},
            example=[torch.zeros(shape) for shape in self.shapes.values()],
        )
        g = Graph()
        g.output(g.op(op, *(g.input(name, shape) for name, shape in self.shapes.items())))
        return Executor(g, Options(storage=self.storage, fuse=False, fallback="error"))


def add_ten(x: torch.Tensor) -> torch.Tensor:
    return x + 10


def add_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x + bias


def multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * y


def row_sums(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)


def row_maxima(x: torch.Tensor) -> torch.Tensor:
    return x.amax(-1)


def add_next(x: torch.Tensor) -> torch.Tensor:
    return x + x.roll(-1)


def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0, keepdim=True)


def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


def sums_of_four(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1, 4).sum(-1)


def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous()


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.T).softmax(-1) @ v


ELEMENTWISE = add_ten, add_bias, multiply
FIRST_PUZZLES = {
    "threads": Puzzle(add_ten, {"x": (8,)}, EachThread(1, 1), (8, 1)),
    "guard": Puzzle(add_ten, {"x": (5,)}, EachThread(1, 1), (8, 1)),
    "workgroups": Puzzle(add_ten, {"x": (10,)}, EachThread(1, 1), (4, 1), groups=(3, 1)),
    "grid": Puzzle(add_bias, {"x": (3, 5), "bias": (5,)}, EachThread(2, 1), (4, 2), groups=(2, 2)),
    "loop": Puzzle(add_ten, {"x": (14,)}, EachThread(4, 4), (4, 1), takes_turns=True),
    "vec4": Puzzle(multiply, {"x": (16,), "y": (16,)}, EachThread(2, 1), (4, 1)),
    "texels": Puzzle(add_ten, {"x": (3, 6)}, EachThread(1, 1), (8, 1), storage="texture"),
    "reduction": Puzzle(row_sums, {"x": (3, 6)}, EachThread(6, 1), (4, 1)),
    "padding": Puzzle(
        row_maxima, {"x": (3, 6)}, EachThread(2, 1), (4, 1), storage="texture", lowest=-1e38
    ),
    "shared": Puzzle(add_next, {"x": (8,)}, EachThread(1, 1, slots=2), (8, 1)),
    "tree": Puzzle(total, {"x": (16,)}, EachThread(1, 1, slots=5, steps=4), (16, 1)),
    "clusters": Puzzle(
        centre, {"x": (3, 10)}, EachThread(6, 3), (8, 1), groups=(2, 1), cluster_size=4
    ),
}

_MATRICES: dict[str, tuple[int, ...]] = {"a": (128, 32), "b": (32, 128)}
_HEAD: dict[str, tuple[int, ...]] = {"q": (128, 16), "k": (192, 16), "v": (192, 16)}
FAST_PUZZLES = {
    "coalesce": Puzzle(add_ten, {"x": (64, 64)}, Budget(32 * KIB), (32, 4), groups=(2, 16)),
    "wide": Puzzle(sums_of_four, {"x": (1024,)}, Budget(5 * KIB), (128, 1), groups=(2, 1)),
    "transpose": Puzzle(transposed, {"x": (64, 96)}, Budget(48 * KIB), (128, 1), groups=(3, 2)),
    "banks": Puzzle(transposed, {"x": (64, 96)}, Budget(48 * KIB, 384), (128, 1), groups=(3, 2)),
    "matmul": Puzzle(product, _MATRICES, Budget(2112 * KIB), (16, 16), groups=(8, 8)),
    "tiled": Puzzle(product, _MATRICES, Budget(320 * KIB), (16, 16), groups=(8, 8)),
    "blocked": Puzzle(product, _MATRICES, Budget(128 * KIB, 10_000), (16, 16), groups=(2, 2)),
    "softmax": Puzzle(softmax, {"x": (4, 1024)}, Budget(48 * KIB), (128, 1), groups=(4, 1)),
    "flash": Puzzle(attention, _HEAD, Budget(80 * KIB), (64, 1), groups=(2, 1)),
}
PUZZLES = FIRST_PUZZLES | FAST_PUZZLES
