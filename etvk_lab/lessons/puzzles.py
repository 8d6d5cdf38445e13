"""The puzzles of the first-shader notebook: what to compute, the launch, and one right answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..base.options import Options, Storage
from ..codegen.user_glsl import Body
from ..custom.op import define
from ..graph.graph import Graph
from ..runtime.executor import Executor


@dataclass(frozen=True)
class Puzzle:
    function: Callable[..., Any]
    shapes: dict[str, tuple[int, ...]]
    workgroup: tuple[int, int]
    solution: str
    """No thread of an answer may do more than the busiest thread of this one."""
    hint: str
    groups: tuple[int, int] = (1, 1)
    storage: Storage = "buffer"
    cluster_size: int | None = None
    fixed_writers: bool = False
    """Whether each element must be written by the same thread as in the solution."""

    @property
    def group_size(self) -> int:
        return math.prod(self.workgroup)

    @property
    def threads(self) -> int:
        return self.group_size * math.prod(self.groups)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """Whole numbers that differ, so that a wrong index shows. The first half are negative."""
        generator, inputs = torch.Generator().manual_seed(0), {}
        for name, shape in self.shapes.items():
            numbers = torch.randperm(math.prod(shape), generator=generator) + 2.0
            numbers[: len(numbers) // 2] *= -1
            inputs[name] = numbers.reshape(shape)
        return inputs

    @property
    def expected(self) -> torch.Tensor:
        return self.function(**self.inputs)

    def thread_name(self, thread: int) -> str:
        group, place = divmod(thread, self.group_size)
        if self.groups == (1, 1):
            return f"thread {place}"
        y, x = divmod(group, self.groups[0])
        return f"thread {place} of workgroup {x if self.groups[1] == 1 else (x, y)}"

    def executor(self, body: Body) -> Executor:
        """The body with this launch. Its op is not registered, so it displaces nobody's."""
        op = define(
            self.function,
            body,
            elementwise=False,
            threads=[size * count for size, count in zip(self.workgroup, self.groups, strict=True)],
            workgroup=self.workgroup,
            tune=self.cluster_size and {"CLUSTER_SIZE": self.cluster_size},
            example=list(self.inputs.values()),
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


PUZZLES = {
    "threads": Puzzle(
        add_ten,
        {"x": (8,)},
        workgroup=(8, 1),
        hint="THREAD is different in each thread, so use it as the index.",
        solution="""
        int i = THREAD;
        out_store(i, x_load(i) + 10.0);
        """,
    ),
    "guard": Puzzle(
        add_ten,
        {"x": (5,)},
        workgroup=(8, 1),
        hint="Only threads whose index is less than x_numel may store.",
        solution="""
        int i = THREAD;
        if (i >= x_numel) return;
        out_store(i, x_load(i) + 10.0);
        """,
    ),
    "workgroups": Puzzle(
        add_ten,
        {"x": (10,)},
        workgroup=(4, 1),
        groups=(3, 1),
        hint="Workgroup GROUP.x has GROUP.x * THREADS threads before it.",
        solution="""
        int i = GROUP.x * THREADS + THREAD;
        if (i >= x_numel) return;
        out_store(i, x_load(i) + 10.0);
        """,
    ),
    "grid": Puzzle(
        add_bias,
        {"x": (3, 5), "bias": (5,)},
        workgroup=(4, 2),
        groups=(2, 2),
        hint="GLOBAL.x is the column and GLOBAL.y the row. Guard both. The bias goes by column.",
        solution="""
        int row = GLOBAL.y, column = GLOBAL.x;
        if (row >= x_rows || column >= x_columns) return;
        out_store(row, column, x_load(row, column) + bias_load(column));
        """,
    ),
    "loop": Puzzle(
        add_ten,
        {"x": (14,)},
        workgroup=(4, 1),
        fixed_writers=True,
        hint="Start at THREAD, and step by THREADS while the index is less than x_numel.",
        solution="""
        for (int i = THREAD; i < x_numel; i += THREADS) {
          out_store(i, x_load(i) + 10.0);
        }
        """,
    ),
    "vec4": Puzzle(
        multiply,
        {"x": (16,), "y": (16,)},
        workgroup=(4, 1),
        hint="Thread t takes the four elements from 4 * t, with load4 and store4.",
        solution="""
        int i = 4 * THREAD;
        out_store4(i, x_load4(i) * y_load4(i));
        """,
    ),
    "texels": Puzzle(
        add_ten,
        {"x": (3, 6)},
        workgroup=(8, 1),
        storage="texture",
        hint="A row has (x_columns + 3) / 4 texels. With that, / gives the row and % the texel.",
        solution="""
        int texels = (x_columns + 3) / 4;
        int row = THREAD / texels, column = 4 * (THREAD % texels);
        if (row >= x_rows) return;
        out_store4(row, column, x_load4(row, column) + 10.0);
        """,
    ),
    "reduction": Puzzle(
        row_sums,
        {"x": (3, 6)},
        workgroup=(4, 1),
        hint="Start a float at 0.0, add each column of the thread's row to it, and store it once.",
        solution="""
        int row = THREAD;
        if (row >= x_rows) return;
        float sum = 0.0;
        for (int i = 0; i < x_columns; i++) sum += x_load(row, i);
        out_store(row, sum);
        """,
    ),
    "padding": Puzzle(
        row_maxima,
        {"x": (3, 6)},
        workgroup=(4, 1),
        storage="texture",
        hint="Use load4. Its component c is column i + c, which counts only below x_columns.",
        solution="""
        int row = THREAD;
        if (row >= x_rows) return;
        float top = -INFINITY;
        for (int i = 0; i < x_columns; i += 4) {
          vec4 texel = x_load4(row, i);
          for (int c = 0; c < 4; c++) {
            if (i + c < x_columns) top = max(top, texel[c]);
          }
        }
        out_store(row, top);
        """,
    ),
    "shared": Puzzle(
        add_next,
        {"x": (8,)},
        workgroup=(8, 1),
        hint="Write your own slot, call barrier(), and then read slot (THREAD + 1) % 8.",
        solution="""
        shared float slots[8];
        slots[THREAD] = x_load(THREAD);
        barrier();
        out_store(THREAD, slots[THREAD] + slots[(THREAD + 1) % 8]);
        """,
    ),
    "tree": Puzzle(
        total,
        {"x": (16,)},
        workgroup=(16, 1),
        hint="For a step of 8, 4, 2 and 1: threads below the step add, and then all of them wait.",
        solution="""
        shared float slots[16];
        slots[THREAD] = x_load(THREAD);
        barrier();
        for (int step = 8; step > 0; step /= 2) {
          if (THREAD < step) slots[THREAD] += slots[THREAD + step];
          barrier();
        }
        if (THREAD == 0) out_store(0, slots[0]);
        """,
    ),
    "clusters": Puzzle(
        centre,
        {"x": (3, 10)},
        workgroup=(8, 1),
        groups=(2, 1),
        cluster_size=4,
        hint="Add up your own columns, let every thread call cluster_sum, and only then return.",
        solution="""
        int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
        int end = row < x_rows ? x_columns : 0;
        float sum = 0.0;
        for (int i = THREAD_IN_CLUSTER; i < end; i += CLUSTER_SIZE) sum += x_load(row, i);
        float mean = cluster_sum(sum) / float(x_columns);
        for (int i = THREAD_IN_CLUSTER; i < end; i += CLUSTER_SIZE) {
          out_store(row, i, x_load(row, i) - mean);
        }
        """,
    ),
}
