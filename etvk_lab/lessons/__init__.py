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
    check_slowest_node,
    check_tour,
)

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
    "check_slowest_node",
    "check_tour",
    "try_puzzle",
]


def load_ipython_extension(shell: Any) -> None:
    def puzzle(line: str, cell: str) -> object:
        """Run the cell's GLSL as the answer to the puzzle that is named, and draw its threads."""
        return try_puzzle(line.strip(), cell)

    shell.register_magic_function(puzzle, "cell")
