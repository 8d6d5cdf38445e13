"""What the notebooks check their readers' answers with. `%load_ext` adds the `%%puzzle` magic."""

from .exercises import (
    check_cache_bytes,
    check_fade,
    check_feed,
    check_first_too_large,
    check_gated_norm,
    check_locate,
    check_most_rows,
    check_order,
    check_tour,
)

__all__ = [
    "check_cache_bytes",
    "check_fade",
    "check_feed",
    "check_first_too_large",
    "check_gated_norm",
    "check_locate",
    "check_most_rows",
    "check_order",
    "check_tour",
]
