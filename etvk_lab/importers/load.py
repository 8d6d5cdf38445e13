"""Opens a model file of any kind that the lab reads."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..base.errors import LabError
from ..base.files import Location, user_path
from ..graph.graph import Graph
from ..graph.serialize.saving import load_into
from .recording import with_recording

_KINDS = ".pte (ExecuTorch), .pt2 (torch.export) and .etvk (Graph.save)"


def load(
    path: str | os.PathLike[str],
    data: Location | Sequence[Location] | None = None,
    method: str = "forward",
    delegate: int | None = None,
    *,
    trusted: bool = False,
) -> Graph:
    """The graph in a `.pte`, `.pt2` or `.etvk` file.

    For a `.pte`, `data` is the `.ptd` that holds its weights, and `method` the method to open.
    `delegate` opens only that Vulkan delegate of it, counting from 0.
    `check` compares with the calls in an `.npz` of the same name, if one lies beside the file.
    No code in the file runs. A `.pt2` that cannot be read so is refused, unless it is `trusted`.
    """
    if not isinstance(path, str | os.PathLike):
        raise LabError(
            f"load takes the path of a file; got {type(path).__name__}. "
            "lab.trace takes modules, functions and exported programs."
        )
    file = user_path(path)
    if not os.path.isfile(file):
        raise LabError(f"There is no file at {str(file)!r}. The lab opens {_KINDS} files.")
    kind = file.suffix.lower()
    if kind == ".pte":
        from .pte import load_pte

        graph = load_pte(file, data, method, delegate)
        return with_recording(graph, file) if method == "forward" and delegate is None else graph
    if kind == ".ptd":
        raise LabError(
            f"{file.name} holds only weights. Open it with its program: "
            f"lab.load('model.pte', data={file.name!r})."
        )
    if kind not in (".pt2", ".etvk"):
        raise LabError(f"The lab cannot open {file.name}. It opens {_KINDS} files.")
    if data is not None or method != "forward" or delegate is not None:
        raise LabError(
            f"delegate=, data= and method= are for .pte files, and {file.name} is not one."
        )
    if kind == ".pt2":
        from .export.trace import load_exported

        return with_recording(load_exported(file, trusted is True), file)
    graph = Graph()
    load_into(graph, file)
    return with_recording(graph, file)
