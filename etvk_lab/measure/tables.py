"""A program's nodes, tensors and dispatches as DataFrames."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ..base import dtypes, sizes
from ..base.errors import LabError
from ..codegen.source import Shader
from ..codegen.views import Tensor
from ..compiler.partition import Partition
from ..gpu.device import open_device
from ..graph.graph import Graph
from ..runtime.specialization import Specialization, group_counts
from ..runtime.storage import Allocation
from . import machine_code
from .sources import with_sources

SWEEP_TIMES = ("gpu_ms", "gpu_spread_ms", "wall_ms", "wall_spread_ms")
_SWEEP_COUNTS = ("peak_bytes", "dispatches", "cpu_nodes")
SWEEP_RESULTS = (*SWEEP_TIMES, *_SWEEP_COUNTS, "relative_error", "error", "device")
"""The columns of a sweep's table that follow its axes."""


def support_table(graph: Graph, reasons: Mapping[str, str]) -> pd.DataFrame:
    """`reasons` has an entry for each node that runs on the CPU."""
    rows = [
        (
            node.name,
            node.op.name,
            "cpu" if node.name in reasons else "vulkan",
            reasons.get(node.name, ""),
        )
        for node in graph.nodes
    ]
    table = pd.DataFrame(rows, columns=["node", "op", "runs_on", "reason"])
    return with_sources(table, graph.nodes)


def allocations(specialization: Specialization) -> Iterator[tuple[str, Tensor, Allocation, float]]:
    """The name of each buffer or image, and the share of its tensor that it holds."""
    for tensor in dict.fromkeys(
        (*specialization.schedule.first, *specialization.persistent.allocations)
    ):
        parts, pages = specialization.allocations(tensor), tensor.format.page_bytes
        for index, part in enumerate(parts):
            name = f"{tensor.name} (part {index + 1})" if index else tensor.name
            yield name, tensor, part, pages[index] / sum(pages) if len(parts) > 1 else 1


def logical_bytes(tensor: Tensor, share: float) -> int:
    form = tensor.format
    return int(share * sizes.product(map(sizes.largest, form.shape)) * form.stored.itemsize)


def tensor_table(specialization: Specialization, partition: Partition) -> pd.DataFrame:
    """Shapes are the largest that the dims allow, since memory is allocated for those."""
    columns = (
        "name shape padded_shape dtype storage packing logical_bytes allocated_bytes note role"
    )
    rows = [
        (
            name,
            tuple(map(sizes.largest, tensor.format.shape)),
            tuple(map(sizes.largest, tensor.format.padded)),
            dtypes.name(
                tensor.format.stored
                if tensor.format.dtype.is_floating_point
                else tensor.format.dtype
            ),
            tensor.format.storage,
            tensor.format.packing,
            logical_bytes(tensor, share),
            part.resource.allocated_bytes,
            tensor.note,
            tensor.role,
        )
        for name, tensor, part, share in allocations(specialization)
    ]
    table = pd.DataFrame(rows, columns=columns.split())
    if tags := partition.graph.exported:
        for column in ("storage", "packing"):
            table[f"exported_{column}"] = [
                getattr(tags.get(name), column, "") for name in table["name"]
            ]
    return table


class DispatchTable(pd.DataFrame):
    """A row for each dispatch, in order."""

    _metadata = ["_shaders", "_device"]
    _shaders: Sequence[Shader] = ()

    @property
    def has_sources(self) -> bool:
        """A table of another runtime's shaders has only their names."""
        return bool(self._shaders)

    def source(self, index: int) -> str:
        """The GLSL of a dispatch, as it was compiled."""
        return self._shader(index).source

    def statistics(self) -> pd.DataFrame:
        """What the driver made of each shader: registers, spills and more, by its own names."""
        found = pd.DataFrame([self._statistics(index) for index in self.index], self.index)
        return self.filter(["node", "kernel"]).join(found)

    def _statistics(self, index: int) -> dict[str, float]:
        return machine_code.statistics(open_device(self._device), self._shader(index))

    def assembly(self, index: int) -> str:
        """The machine code of a dispatch, as the driver prints it."""
        return machine_code.assembly(open_device(self._device), self._shader(index))

    def _shader(self, index: int) -> Shader:
        try:
            return self._shaders[index]
        except (IndexError, TypeError):
            count = len(self._shaders)
            raise LabError(f"There is no dispatch {index!r}: the program has {count}.") from None


def dispatch_table(specialization: Specialization, dims: Mapping[str, int]) -> DispatchTable:
    rows = [
        (
            d.node,
            d.kernel,
            tuple(group_counts(d, dims, specialization.limits)),
            d.threads,
            d.note,
            specialization.schedule.step_of[d],
        )
        for d in specialization.dispatches
    ]
    table = DispatchTable(
        rows, columns=["node", "kernel", "workgroups", "workgroup_size", "note", "phase"]
    )
    table._shaders = [dispatch.shader for dispatch in specialization.dispatches]
    table._device = specialization.device.adapter.index
    return table
