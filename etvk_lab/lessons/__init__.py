"""What the notebooks check their readers' answers with. `%load_ext` adds the `%%puzzle` magic."""

from typing import Any

from .attempts import try_puzzle
from .exercises import (
    check_cache_bytes,
    check_centred,
    check_fade,
    check_feed,
    check_first_too_large,
    check_gated_norm,
    check_locate,
    check_most_rows,
    check_order,
    check_quantize,
    check_slowest_node,
    check_tour,
)
from .verdicts import passed

__all__ = [
    "check_cache_bytes",
    "check_centred",
    "check_fade",
    "check_feed",
    "check_first_too_large",
    "check_gated_norm",
    "check_locate",
    "check_most_rows",
    "check_order",
    "check_quantize",
    "check_slowest_node",
    "check_tour",
    "passed",
    "subplots",
    "try_puzzle",
]


def subplots(columns: int, height: float = 3.2) -> tuple[Any, list[Any]]:
    """As `pyplot.subplots`, but it reads in a dark theme too. End the cell with the figure."""
    from ..display.figures import new_axes  # matplotlib loads on first use

    axes = new_axes(height, columns)
    return axes[0].figure, axes


def load_ipython_extension(shell: Any) -> None:
    def puzzle(line: str, cell: str) -> object:
        """Run the cell's GLSL as the answer to the puzzle that is named."""
        return try_puzzle(line.strip(), f"\n{cell}")  # so that its lines count as the cell's

    shell.register_magic_function(puzzle, "cell")
