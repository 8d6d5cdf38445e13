"""Times each step of the fast-shader puzzles at a realistic size, for the notebook to quote.

    python scripts/record_puzzles.py data/gpu-puzzles.csv [SHRINK]

"After" is the notebook's solution. "Before" is the puzzle's starting code if its values are right,
or else the solution of the puzzle before, if that computes the same. SHRINK divides the sizes.
"""

import json
import re
import sys
from dataclasses import replace

import pandas as pd
import torch

from etvk_lab.base.files import bundled
from etvk_lab.lessons import faults, try_puzzle
from etvk_lab.lessons.notebooks import puzzle_solutions
from etvk_lab.lessons.puzzles import FAST_PUZZLES
from etvk_lab.program import Program


def realistic(side):
    """For each puzzle, its shapes and its workgroups. A square tensor outgrows a GPU's cache."""
    square, half, keys = {"x": (side, side)}, side // 2, side // 2
    matrices = {"a": (half, half), "b": (half, half)}
    return {
        "coalesce": (square, (side // 32, side // 4)),
        "wide": ({"x": (side**2,)}, (side**2 // 512, 1)),
        "transpose": (square, (side // 32, side // 32)),
        "banks": (square, (side // 32, side // 32)),
        "matmul": (matrices, (half // 16, half // 16)),
        "tiled": (matrices, (half // 16, half // 16)),
        "blocked": (matrices, (half // 64, half // 64)),
        "softmax": ({"x": (side // 4, 4 * side)}, (side // 4, 1)),
        "flash": ({"q": (8 * side, 16), "k": (keys, 16), "v": (keys, 16)}, (side // 8, 1)),
    }


def starters():
    (path,) = bundled("notebooks").glob("04-*.ipynb")
    cells = ("".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"])
    return dict(m.groups() for cell in cells if (m := re.match(r"(?s)%%puzzle (\w+)\n(.*)", cell)))


def steps():
    """Each step's puzzle, whether it is before or after, the puzzle that launches it, its GLSL."""
    solutions, given, last = puzzle_solutions(), starters(), None
    for name, puzzle in FAST_PUZZLES.items():
        if try_puzzle(name, given[name]).counts:
            yield name, "before", name, given[name]
        elif FAST_PUZZLES[last].function is puzzle.function:
            yield name, "before", last, solutions[last]
        yield name, "after", name, solutions[name]
        last = name


def main(path, shrink="1"):
    sizes, rows, timed = realistic(8192 // int(shrink)), [], {}
    for name, when, launch, glsl in steps():
        shapes, groups = sizes[launch]
        puzzle = replace(FAST_PUZZLES[launch], shapes=shapes, groups=groups)
        if glsl not in timed:
            inputs = [torch.randn(shape) for shape in shapes.values()]
            with Program(puzzle.executor(glsl)) as program:
                expected = puzzle.function(*inputs)
                torch.testing.assert_close(program(*inputs), expected, rtol=1e-3, atol=1e-3)
                timed[glsl] = program.profile(*inputs)
        profile, counts = timed[glsl], faults.spent(try_puzzle(launch, glsl).counts)
        shown = " and ".join(f"{key} {list(shape)}" for key, shape in shapes.items())
        rows.append(
            (name, when, *counts, shown, profile.gpu_ms, profile.gpu_spread_ms, profile.device)
        )
        print(*rows[-1], flush=True)
    columns = [
        "puzzle",
        "shader",
        "bytes_moved",
        "bank_passes",
        "shapes",
        "gpu_ms",
        "gpu_spread_ms",
        "device",
    ]
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False, float_format="%.4g")


if __name__ == "__main__":
    main(*sys.argv[1:])
