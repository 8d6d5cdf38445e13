"""The built-in rewrites. Importing a file registers its rules."""

from . import attention, cleanup, decomposed, merging

__all__ = ["attention", "cleanup", "decomposed", "merging"]
