"""Adds to a table of nodes where the model has each of them."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from ..graph.nodes import Node


def with_sources(table: pd.DataFrame, nodes: Iterable[Node]) -> pd.DataFrame:
    """With the `module` and the `line` of each row's node."""
    known = {node.name: (node.module, node.line) for node in nodes}
    sources = [known.get(name, ("", "")) for name in table["node"]]
    return table.join(pd.DataFrame(sources, columns=["module", "line"], dtype=str))
