"""The `.npz` beside a model's file, which holds calls and their right outputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..base.errors import LabError
from ..graph.arguments import Input, as_tensor
from ..graph.graph import Graph
from ..graph.origin import KnownCall, Origin

_KEY = re.compile(r"(?:step_?(\d+)_)?(input|output)_?(\d+)")
_FORM = "input_0, output_0 and so on, or step0_input_0 and so on for consecutive calls"


class Recording(Origin):
    """It is read at each check, so it may be written again while the graph is open."""

    def __init__(self, path: Path, graph: Graph) -> None:
        super().__init__(path.name, graph.inputs, graph.outputs)
        self._path, self._dtypes = path.absolute(), [value.dtype for value in graph.inputs]
        self._counts = {"input": len(graph.inputs), "output": len(graph.outputs)}

    def calls(self, inputs: Sequence[Input]) -> list[KnownCall]:
        steps: defaultdict[int, dict[tuple[str, int], torch.Tensor]] = defaultdict(dict)
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                for name in archive.files:
                    if key := _KEY.fullmatch(name):
                        tensor = as_tensor(archive[name], f"Its array {name!r}")
                        steps[int(key[1] or -1)][key[2], int(key[3])] = tensor
        except Exception as error:  # a damaged archive fails in many ways
            raise LabError(f"it cannot be read ({type(error).__name__}: {error})") from None
        if not steps:
            raise LabError(f"its arrays must be named {_FORM}")
        return [self._call(steps[step]) for step in sorted(steps)]

    def _call(self, arrays: dict[tuple[str, int], torch.Tensor]) -> KnownCall:
        wanted = {(kind, n) for kind, count in self._counts.items() for n in range(count)}
        if arrays.keys() != wanted:
            kind, index = min(arrays.keys() ^ wanted)
            verb = "lacks" if (kind, index) in wanted else "has a surplus"
            raise LabError(f"a call in it {verb} {kind}_{index}")
        # NumPy makes float64 and int64 unless it is told otherwise, and has no bfloat16.
        given = ((arrays["input", index], dtype) for index, dtype in enumerate(self._dtypes))
        inputs = [x.to(dtype) if torch.can_cast(x.dtype, dtype) else x for x, dtype in given]
        return KnownCall(inputs, [arrays["output", n] for n in range(self._counts["output"])])


def with_recording(graph: Graph, model_file: Path) -> Graph:
    if (path := model_file.with_suffix(".npz")).is_file():
        graph.origins.append(Recording(path, graph))
    return graph
