"""A plan with its memory, and the recording of its commands."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..base import sizes
from ..base.errors import LabError, ShaderFault
from ..base.sizes import Size
from ..codegen.blocks import FIRST_GROUP, Block, Recorded
from ..codegen.dispatch import Dispatch
from ..codegen.source import Shader
from ..codegen.views import Tensor
from ..compiler.lowering import Plan, Segment
from ..compiler.schedule import Phase, Schedule
from ..gpu.commands import EVERYTHING, SUBMISSION_S, Commands
from ..gpu.device import Device
from ..gpu.memory import Buffer, BufferRange, HostBuffer, Image, Memory, Resource
from ..gpu.pipelines import Pipeline
from .instrumented import TAG_BITS, guarded, ordinary_pipeline
from .messages import Messages
from .persistent import PersistentTensors
from .staging import Numbers, Staging
from .storage import Allocation, Storage

# What an old laptop's integrated GPU does in a second, and how much faster a small discrete one is.
_SLOW_FLOPS, _SLOW_BYTES, _DISCRETE_SPEEDUP = 1e11, 1e10, 5


def group_counts(dispatch: Dispatch, dims: Numbers, limits: Sequence[int]) -> list[int]:
    """The launch at these dims, and at the scalars' worst."""
    counts = [max(sizes.largest_given(count, dims), 0) for count in dispatch.groups]
    if dispatch.frame.flattened_groups:
        total = sizes.product(counts)
        for axis, most in enumerate(limits):
            counts[axis] = min(total, most)
            total = sizes.divide_up(total, max(counts[axis], 1))
        if total > 1:
            raise LabError(f"{dispatch.node} needs more workgroups than the device can launch.")
    return counts


@functools.lru_cache(maxsize=256)  # equal layers ask the same
def _slow_seconds(flops: Size, bytes_moved: Size, dims: tuple[tuple[str, int], ...]) -> float:
    """What this work would take on a slow GPU, at these dims and at the scalars' worst."""
    flops, bytes_moved = (sizes.largest_given(size, dict(dims)) for size in (flops, bytes_moved))
    return flops / _SLOW_FLOPS + bytes_moved / _SLOW_BYTES


def _slices(groups: list[int], count: int) -> Iterator[tuple[list[int], list[int]]]:
    """A launch cut along its longest axis: each part's first workgroup, and its workgroups."""
    axis = groups.index(max(groups))
    step = sizes.divide_up(groups[axis], count)
    for start in range(0, groups[axis], step):
        first, part = [0, 0, 0], list(groups)
        first[axis], part[axis] = start, min(step, groups[axis] - start)
        yield first, part


class Specialization:
    """The dispatches and memory for all the dims at which the same kernels are chosen."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        persistent: PersistentTensors,
        symbols: Sequence[str],
        limits: Sequence[int],
        reuse: bool,
    ) -> None:
        self.device, self.plan, self.persistent, self.limits = device, plan, persistent, limits
        self.schedule = schedule = Schedule(plan)
        self.dispatches = plan.dispatches
        self._tags = {dispatch: index + 1 for index, dispatch in enumerate(self.dispatches)}
        self._pipelines: dict[Shader, Future[Pipeline]] = {}
        self._numbers = dict.fromkeys(symbols, 0)
        # One buffer holds each distinct uniform block.
        shaders = dict.fromkeys(dispatch.shader for dispatch in self.dispatches)
        alignment = device.adapter.limits.minUniformBufferOffsetAlignment
        self._uniforms: dict[Block, int] = {}
        end = 0
        for block in dict.fromkeys(block for shader in shaders for block in shader.uniforms):
            self._uniforms[block] = sizes.round_up(end, alignment)
            end = self._uniforms[block] + block.length
        self._sizes_bytes = max(end, 16)  # a buffer cannot be empty
        pushed = {symbol for shader in shaders for symbol in shader.push.symbols}
        self._pushed_scalars = [s.name for s in pushed if not isinstance(s, sizes.Dim)]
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
        # Shaders read sizes from device memory: across the bus, every dispatch would wait for them.
        self._sizes = Buffer(self.device, self._sizes_bytes)
        needs = self._sizes.allocated_bytes, self._sizes.memory_type, self._sizes.allowed_types
        self._sizes.bind(Memory(self.device, *needs), 0)
        self.messages = Messages(self.device, self.dispatches)
        self.fault = self.messages.words

    def write_numbers(self, numbers: Numbers) -> list[int]:
        """Stage a call's dims and scalars, and give the scalars that a recording depends on."""
        self._numbers = {name: numbers.get(name, 0) for name in self._numbers}
        for block, offset in self._uniforms.items():
            self.staging.buffer.bytes.data[offset : offset + block.length] = block.pack(
                self._numbers
            )
        return [self._numbers[name] for name in self._pushed_scalars]

    def allocations(self, tensor: Tensor) -> list[Allocation]:
        return (self.persistent if tensor.persistent else self.storage).allocations[tensor]

    def parts(self, tensor: Tensor) -> list[Resource]:
        return [allocation.resource for allocation in self.allocations(tensor)]

    def start_pipelines(self, *others: Shader) -> None:
        """Compile the shaders on all cores. Neither shaderc nor the driver holds Python's lock."""
        pool = ThreadPoolExecutor(os.cpu_count())
        for shader in (*others, *(dispatch.shader for dispatch in self.dispatches)):
            if shader not in self._pipelines:
                self._pipelines[shader] = pool.submit(ordinary_pipeline, self.device, shader)
        pool.shutdown(wait=False)

    def pipeline(self, dispatch: Dispatch, shader: Shader | None = None) -> Pipeline:
        shader = shader or dispatch.shader
        if shader not in self._pipelines:
            self.start_pipelines(shader)
        try:
            return self._pipelines[shader].result()
        except BaseException as error:
            self._forget_pipelines()
            if isinstance(error, LabError):
                error.args = (f"{dispatch.node} ({dispatch.kernel}): {error}",)
            raise

    def _forget_pipelines(self) -> None:
        """Drop the work that has not begun. What is finished stays in the device's cache."""
        while self._pipelines:
            self._pipelines.popitem()[1].cancel()

    def raise_fault(self) -> None:
        (guard, tag), self.fault[0] = divmod(int(self.fault[0]), 1 << TAG_BITS), 0
        dispatch = self.dispatches[tag - 1]
        message = f"{dispatch.node}: {dispatch.fault}."
        if guard and (guards := guarded(dispatch.shader, self.device.adapter.version)):
            site = guards.sites[guard - 1]
            array = f"{site.name}, one of its own arrays, on {guards.lines[site.line]}"
            message = f"{dispatch.node}: an index lies outside {array}."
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
        if any(dispatch.shader.uniforms for dispatch in segment.dispatches):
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
        self.record_barrier(commands, phase, after_transfer, poison)
        for dispatch in phase:
            self._record_dispatch(commands, dispatch, dims)

    def record_barrier(
        self, commands: Commands, phase: Phase, after_transfer: bool = False, poison: bool = False
    ) -> None:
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

    def arguments(
        self, dispatch: Dispatch, dims: Numbers
    ) -> tuple[list[Resource | BufferRange], dict[Any, int]]:
        """What a dispatch binds, and the numbers that it may push."""
        shader = dispatch.shader
        numbers: dict[Any, int] = {**self._numbers, **dims}
        numbers[Recorded.TAG] = self._tags[dispatch]
        resources: list[Resource | BufferRange] = [
            part for tensor in dispatch.tensors for part in self.parts(tensor)
        ]
        for block in shader.uniforms:
            resources.append(BufferRange(self._sizes, self._uniforms[block], block.length))
        if shader.can_fault:
            resources.append(self.messages.buffer)
        return resources, numbers

    def _record_dispatch(self, commands: Commands, dispatch: Dispatch, dims: Numbers) -> None:
        shader, (resources, numbers) = dispatch.shader, self.arguments(dispatch, dims)
        groups = group_counts(dispatch, dims, self.limits)
        seconds = _slow_seconds(dispatch.flops, dispatch.bytes_moved, tuple(dims.items()))
        if self.device.adapter.kind == "discrete GPU":
            seconds /= _DISCRETE_SPEEDUP
        sliced = None
        # In a slice, gl_NumWorkGroups would be the slice's size.
        if seconds > SUBMISSION_S and 0 not in groups and "gl_NumWorkGroups" not in shader.source:
            sliced = dispatch.body.adapted(replace(dispatch.frame, sliced=True))
        if sliced is None:
            commands.expect(seconds)
            commands.dispatch(self.pipeline(dispatch), resources, groups, shader.push.pack(numbers))
            return
        for first, part in _slices(groups, math.ceil(seconds / SUBMISSION_S)):
            commands.expect(seconds * math.prod(part) / math.prod(groups))
            if any(first):
                commands.barrier()  # the parts share their resources
            push = sliced.push.pack(numbers | dict(zip(FIRST_GROUP, first, strict=True)))
            commands.dispatch(self.pipeline(dispatch, sliced), resources, part, push)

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
        self._forget_pipelines()
        self.storage.close()
        if hasattr(self, "fault"):
            for owner in (
                self._sizes,
                self._sizes.memory,
                self.messages.buffer,
                self.staging.buffer,
            ):
                owner.close()
