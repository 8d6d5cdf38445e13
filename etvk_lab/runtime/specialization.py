"""A plan with its memory, and the recording of its commands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..base import sizes
from ..base.errors import LabError, ShaderFault
from ..codegen.dispatch import Dispatch
from ..codegen.views import Tensor
from ..compiler.lowering import Plan, Segment
from ..compiler.schedule import Phase, Schedule
from ..gpu.commands import EVERYTHING, Commands
from ..gpu.device import Device
from ..gpu.memory import Buffer, HostBuffer, Image, Memory, Resource
from ..gpu.pipelines import Pipeline, pipeline
from .persistent import PersistentTensors
from .staging import Numbers, Staging
from .storage import Allocation, Storage


def group_counts(dispatch: Dispatch, dims: Numbers, limits: Sequence[int]) -> list[int]:
    """The launch at these dims, and at the scalars' worst."""
    counts = [max(sizes.largest_given(count, dims), 0) for count in dispatch.groups]
    if dispatch.flattened:
        total = sizes.product(counts)
        for axis, most in enumerate(limits):
            counts[axis] = min(total, most)
            total = sizes.divide_up(total, max(counts[axis], 1))
        if total > 1:
            raise LabError(f"{dispatch.node} needs more workgroups than the device can launch.")
    return counts


class Specialization:
    """The dispatches and memory for all the dims at which the same kernels are chosen."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        persistent: PersistentTensors,
        symbols: int,
        limits: Sequence[int],
        reuse: bool,
    ) -> None:
        self.device, self.plan, self.persistent, self.limits = device, plan, persistent, limits
        self.schedule = schedule = Schedule(plan)
        self.dispatches = plan.dispatches
        self._tags = {dispatch: index + 1 for index, dispatch in enumerate(self.dispatches)}
        self._pipelines: dict[Dispatch, Pipeline] = {}
        self._sizes_bytes = sizes.round_up(4 * max(symbols, 1), 16)
        self.storage = Storage(
            device,
            (tensor for tensor in schedule.first if not tensor.persistent),
            lambda t: (schedule.first[t], schedule.last[t]) if reuse else (0, schedule.steps),
        )

    def bind(self, blocks: Sequence[Memory], staging: HostBuffer | None) -> None:
        self.storage.bind(blocks)
        segments = self.plan.segments
        moved = (
            view.tensor for s in segments for view in (*s.uploads.values(), *s.downloads.values())
        )
        self.staging = Staging(self.device, moved, {}, self._sizes_bytes, staging)
        self.sizes = self.staging.buffer.bytes[: self._sizes_bytes].view("int32")
        # Shaders read sizes from device memory: across the bus, every dispatch would wait for them.
        self._sizes = Buffer(self.device, self._sizes_bytes)
        self._sizes.bind(
            Memory(self.device, self._sizes.allocated_bytes, self._sizes.memory_type), 0
        )
        self._faults = HostBuffer(self.device, 4)
        self.fault = self._faults.bytes.view("int32")
        self.fault[0] = 0

    def allocations(self, tensor: Tensor) -> list[Allocation]:
        return (self.persistent if tensor.persistent else self.storage).allocations[tensor]

    def parts(self, tensor: Tensor) -> list[Resource]:
        return [allocation.resource for allocation in self.allocations(tensor)]

    def pipeline(self, dispatch: Dispatch) -> Pipeline:
        if dispatch not in self._pipelines:
            shader = dispatch.shader
            try:
                self._pipelines[dispatch] = pipeline(
                    self.device, shader.source, shader.descriptors, dispatch.robust
                )
            except LabError as error:
                error.args = (f"{dispatch.node} ({dispatch.kernel}): {error}",)
                raise
        return self._pipelines[dispatch]

    def raise_fault(self) -> None:
        dispatch, self.fault[0] = self.dispatches[self.fault[0] - 1], 0
        message = f"{dispatch.node}: {dispatch.fault}."
        if self.persistent.states:
            message += " The rest of the call ran, and may have changed state; see program.reset()."
        error = ShaderFault(message)
        error.fault = dispatch.fault
        raise error

    # Recording

    def _images(self, tensors: Iterable[Tensor]) -> list[Image]:
        return [
            part for tensor in tensors for part in self.parts(tensor) if isinstance(part, Image)
        ]

    def record_uploads(self, commands: Commands, segment: Segment, dims: Numbers) -> None:
        tensors = [view.tensor for view in segment.uploads.values()]
        if images := self._images(tensors):
            commands.barrier(EVERYTHING, EVERYTHING, images)
        if any(dispatch.shader.reads_sizes for dispatch in segment.dispatches):
            commands.copy(self.staging.buffer, 0, self._sizes, 0, self._sizes_bytes)
        for tensor in tensors:
            self.staging.record(commands, tensor, self.parts(tensor), dims, upload=True)

    def record_phase(
        self,
        commands: Commands,
        phase: Phase,
        dims: Numbers,
        after_transfer: bool = False,
        poison: bool = False,
    ) -> None:
        """A barrier, and then the dispatches. `poison` first fills their new outputs with NaN."""
        born = [
            t
            for d in phase
            for t in dict.fromkeys(d.written)
            if self.schedule.first_writer.get(t) is d
        ]
        # An image that shares memory has no valid layout until this barrier gives it one.
        if poison:
            commands.barrier(EVERYTHING, EVERYTHING, self._images(born))
            for tensor in born:
                for part in self.parts(tensor):
                    commands.fill(part, poison=True)
            commands.barrier(EVERYTHING, EVERYTHING)
        else:
            commands.barrier(
                EVERYTHING if after_transfer else ("compute",), fresh=self._images(born)
            )
        for dispatch in phase:
            shader = dispatch.shader
            resources = [part for tensor in dispatch.tensors for part in self.parts(tensor)]
            if shader.reads_sizes:
                resources.append(self._sizes)
            if shader.can_fault:
                resources.append(self._faults)
            groups = group_counts(dispatch, dims, self.limits)
            commands.dispatch(self.pipeline(dispatch), resources, groups, self._tags[dispatch])

    def record_downloads(
        self,
        commands: Commands,
        tensors: Iterable[Tensor],
        dims: Numbers,
        staging: Staging | None = None,
    ) -> None:
        commands.barrier(EVERYTHING, ("transfer",))
        for tensor in dict.fromkeys(tensors):
            (staging or self.staging).record(
                commands, tensor, self.parts(tensor), dims, upload=False
            )

    def record(self, segment: Segment, dims: Mapping[str, int]) -> Commands:
        commands = Commands(self.device)
        self.record_uploads(commands, segment, dims)
        for index, phase in enumerate(self.schedule.phases[segment]):
            self.record_phase(commands, phase, dims, after_transfer=index == 0)
        self.record_downloads(commands, (view.tensor for view in segment.downloads.values()), dims)
        return commands.finish()

    def close(self) -> None:
        self.storage.close()
        if hasattr(self, "fault"):
            for owner in (self._sizes, self._sizes.memory, self._faults, self.staging.buffer):
                owner.close()
