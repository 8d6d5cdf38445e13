"""The graph that users hold."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from ..base.display_hook import display
from ..base.options import over_saved
from .core import BaseGraph
from .serialize import python_source, saving
from .serialize.description import Description, describe, populate


class Graph(BaseGraph):
    """A model to compile: declare its inputs, add nodes with `op`, and name its outputs."""

    def _repr_svg_(self) -> str:
        return display("drawing").draw(self)

    def __reduce__(self) -> tuple[object, ...]:
        # Ops travel by name: their references and lowerings do not pickle.
        return rebuild, describe(self)

    def save(self, path: str | os.PathLike[str], /, **options: Any) -> None:
        """Write an `.etvk` file, weights included. `options` are `compile`'s, and go with it."""
        saving.save(self, path, options)

    def to_pte(self, path: str | os.PathLike[str], /, **options: Any) -> None:
        """Lower the graph through ExecuTorch's Vulkan partitioner, and write a `.pte` file.

        The file is read back and compared with the graph before it replaces anything. `options`
        are `compile`'s, `on_cpu=`, a list of nodes or ops to keep off Vulkan, and `partitioner=`,
        a dict of the partitioner's own. It warns of whatever did not take effect.
        """
        # The exporter is built on graphs, so it is found by name, and only when it is needed.
        importlib.import_module("etvk_lab.etvk.pte.to_pte").to_pte(self, path, options)

    def to_python(self, **options: Any) -> str:
        """A script that builds this graph and compiles it. Large weights get random stand-ins."""
        return python_source.to_python(self, over_saved(self.options, options))


def rebuild(description: Description, tensors: Mapping[str, torch.Tensor]) -> Graph:
    """The graph that `describe` gave this for. Pickles call it by this name."""
    graph = Graph()
    populate(graph, description, tensors)
    return graph
