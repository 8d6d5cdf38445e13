"""The built-in rewrites. Importing a file registers its rules."""

from . import attention, cleanup, merging

__all__ = ["attention", "cleanup", "merging"]
