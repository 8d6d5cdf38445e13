"""Finds a computation in a graph, however it is written, and puts one op in its place.

A match is guessed and then proved. `search` follows the pattern's arithmetic alone, blind to shapes
and views, and proposes arguments. `proof` writes one element of the old nodes and of their
replacement as formulas over the same values, and only equal formulas let the graph change.
"""

from .replacement import Pattern, replace_match
from .search import Outline, outline
from .terms import Term

__all__ = ["Outline", "Pattern", "Term", "outline", "replace_match"]
