"""Runs a graph: picks the specialization for a call's sizes, and replays its recording."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from ..base import sizes
from ..base.errors import LabError, check_host_can_hold, host_memory
from ..base.options import Options
from ..codegen.views import Tensor
from ..compiler.lowering import Plan, Segment, fits_device
from ..gpu.commands import Commands
from ..gpu.device import open_device
from ..gpu.memory import HostBuffer, Memory
from ..graph.arguments import Input
from ..graph.eager import run_node
from ..graph.graph import Graph
from ..graph.nodes import Value
from .calls import Call, Signature
from .messages import printing_once
from .persistent import PersistentTensors
from .planning import lower_for_device, partition_for_device, require_vulkan
from .specialization import Specialization
from .staging import Numbers
from .storage import Storage, check_room

_MAX_RECORDINGS = 64


@dataclass
class Replay:
    """A segment at one set of input shapes."""

    segment: Segment
    commands: Commands | None
    writers: list[tuple[Value, Callable[..., Any]]]
    readers: list[tuple[Value, Callable[..., torch.Tensor]]]
    pushed: list[int] = field(default_factory=list)
    """The scalars that `commands` holds as push constants."""


class Executor:
    """A graph on a device: its weights, its state, and a recording for each set of input shapes.

    With `fallback="error"`, `advice` joins the error about nodes that cannot run on Vulkan.
    """

    def __init__(self, graph: Graph, options: Options, advice: str = "") -> None:
        self.partition = partition = partition_for_device(graph, options)
        if options.fallback == "error":
            require_vulkan(partition, advice)
        self.device, self.graph = open_device(options.device), partition.graph
        self.signature = Signature(partition.original, partition.graph, partition.shader_conditions)
        self.persistent = PersistentTensors(self.device)
        self.lock = threading.RLock()
        self.closed = False
        self._tensors: dict[Hashable, Tensor] = {}
        self._plans: list[Plan] = []
        self._specializations: dict[Plan, Specialization] = {}
        self._recordings: dict[Any, tuple[Specialization, list[Replay]]] = {}
        self._arena: list[Memory] = []
        self._staging: HostBuffer | None = None
        self._symbols = list(self.graph.symbols)
        self._host_state: dict[Value, torch.Tensor] = {}
        self._reset_host_state()
        self.dims = {name: dim.max for name, dim in self.graph.dims.items()}
        """Those of the last call; before any, the largest."""
        specialization = self.specialization(self.dims)
        if not self.dims:  # otherwise shaders wait for the first call that needs them
            for dispatch in specialization.dispatches:
                specialization.pipeline(dispatch)

    # Specializations

    def specialization(self, dims: Numbers) -> Specialization:
        if self.closed:
            raise LabError("The program is closed. Compile the graph again.")
        plan = next((plan for plan in self._plans if plan.serves(dims)), None)
        if plan is None:
            plan = lower_for_device(self.partition, dims, self._tensors)
            self._plans.append(plan)
        if plan not in self._specializations:
            specialization = self._bind(plan)
            self._specializations[plan] = specialization
        return self._specializations[plan]

    def _bind(self, plan: Plan) -> Specialization:
        limits, reuse = (
            self.partition.device.max_workgroup_count,
            self.partition.options.reuse_memory,
        )
        specialization = Specialization(
            self.device, plan, self.persistent, self._symbols, limits, reuse
        )
        present = self.persistent.allocations
        newcomers = (t for t in specialization.schedule.first if t.persistent and t not in present)
        added = Storage(self.device, newcomers, lambda tensor: (0, 0))
        grows = not specialization.storage.fits(self._arena)
        check_room(self.device, added.bytes + specialization.storage.bytes * grows)
        if not self.graph.dims:
            specialization.start_pipelines()  # they compile while the weights are uploaded
        self.persistent.admit(added)
        # Only one specialization runs at a time, so they share one arena. If a new one needs a
        # larger arena, the others are bound again when they are next used.
        if grows:
            self._specializations.clear()
            self._recordings.clear()
            self._arena = specialization.storage.allocate(at_least=self._arena)
        specialization.bind(self._arena, self._staging)
        self._staging = specialization.staging.buffer
        return specialization

    @property
    def peak_bytes(self) -> int:
        staging = {
            specialization.staging.buffer for specialization in self._specializations.values()
        }
        weights = sum(storage.bytes for storage in self.persistent.storages)
        return (
            weights
            + sum(block.size for block in self._arena)
            + sum(b.allocated_bytes for b in staging)
        )

    def replays(
        self, specialization: Specialization, dims: Numbers, record: bool = True
    ) -> list[Replay]:
        return [
            Replay(
                segment,
                specialization.record(segment, dims)
                if record and (segment.uploads or segment.dispatches or segment.downloads)
                else None,
                [
                    (value, specialization.staging.writer(view, dims))
                    for value, view in segment.uploads.items()
                ],
                [
                    (value, specialization.staging.reader(view, dims))
                    for value, view in segment.downloads.items()
                ],
            )
            for segment in specialization.plan.segments
        ]

    # Calls

    def __call__(self, arguments: Sequence[Input]) -> list[Any]:
        call = self.signature.bind(arguments)
        with self.lock:
            recording = self._recordings.pop(call.key, None)
            if recording is None:
                specialization = self.specialization(call.dims)
                recording = specialization, self.replays(specialization, call.dims)
                if len(self._recordings) >= _MAX_RECORDINGS:
                    del self._recordings[next(iter(self._recordings))]
            self._recordings[call.key] = recording  # the most recent comes last
            given = [call.tensors[value] for value in self.signature.written]
            self.run(call, *recording)
            for value, tensor in zip(self.signature.written, given, strict=True):
                tensor.copy_(call.tensors[value])
            return self.outputs(call)

    def run(
        self,
        call: Call,
        specialization: Specialization,
        replays: list[Replay] | None = None,
        submit: Callable[[Segment], None] | None = None,
    ) -> None:
        """Run one call, leaving in it all that reaches the host. `submit` replaces recording."""
        tensors, numbers = call.tensors, call.numbers
        self.dims = call.dims
        for limit in specialization.plan.ranges:
            tensor = limit.tensor
            data = tensor.data() if tensor.data else tensors[self.graph.values[tensor.name]]
            if problem := limit.problem(data, numbers):
                raise LabError(f"{limit.node}: {problem}")
        tensors.update(self._host_state)
        self.device.settle()
        for replay in replays or self.replays(specialization, call.dims, record=submit is None):
            pushed = specialization.write_numbers(numbers)
            if replay.commands and pushed != replay.pushed:
                replay.commands = specialization.record(replay.segment, call.dims)
                replay.pushed = pushed
            if specialization.messages.can_print:
                specialization.messages.forget_lines()
            for value, write in replay.writers:
                write(tensors[value], numbers)
            if submit:
                submit(replay.segment)
            elif replay.commands:
                replay.commands.run()
            if specialization.messages.can_print:
                specialization.messages.print_lines()
            if specialization.fault[0]:
                specialization.raise_fault()
            for value, read in replay.readers:
                tensors[value] = read(numbers)
            for node in replay.segment.cpu_nodes:
                tensors.update(run_node(node, tensors, numbers))
                if node.defines_symbol:
                    self.signature.check(numbers)

    def outputs(self, call: Call) -> list[Any]:
        results, seen = [], set()
        for value in self.graph.outputs:
            if not value.is_tensor:
                results.append(sizes.evaluate(value.size, call.numbers))
                continue
            result: Any = value.data if value.kind == "constant" else call.tensors[value]
            results.append(result.clone() if value.kind != "node" or value in seen else result)
            seen.add(value)
        return results

    # State

    def _reset_host_state(self) -> None:
        """State of a dtype that the device lacks stays on the host, with the nodes that use it."""
        for state in self.graph.states:
            if not fits_device(state, self.partition):
                self._host_state[state] = initial_state(state)

    def reset(self) -> None:
        with self.lock:
            self.specialization(self.dims)
            self.persistent.reset()
            self._reset_host_state()

    def read_state(self) -> dict[Value, torch.Tensor]:
        def read(state: Value) -> torch.Tensor:
            tensor = self._tensors.get(state)
            if tensor is not None and tensor in self.persistent.allocations:
                return self.persistent.download(tensor.view())
            return (
                self._host_state[state].clone()
                if state in self._host_state
                else initial_state(state)
            )

        with self.lock:
            return {state: read(state) for state in self.graph.states}

    def write_state(self, contents: dict[Value, torch.Tensor]) -> None:
        for state, data in contents.items():
            if state in self._host_state:
                self._host_state[state] = data.clone()
            elif self._tensors.get(state) in self.persistent.allocations:
                self.persistent.upload(self._tensors[state], data)

    @contextlib.contextmanager
    def trial(self, arguments: Sequence[Input]) -> Iterator[tuple[Call, Specialization]]:
        """A call after which the state, and the caller's tensors, are as they were."""
        call = self.signature.bind(arguments)
        call.tensors.update(
            {value: call.tensors[value].clone() for value in self.signature.written}
        )
        with self.lock, printing_once():
            specialization = self.specialization(call.dims)
            restore = self.snapshot(self.persistent.states)
            try:
                yield call, specialization
            finally:
                restore()

    def snapshot(self, states: Sequence[Tensor]) -> Callable[[], None]:
        """A function that puts back these states, and those on the host."""
        on_device = self.persistent.snapshot(states)
        on_host = [tensor.clone() for tensor in self._host_state.values()]

        def restore() -> None:
            on_device()
            for tensor, saved in zip(self._host_state.values(), on_host, strict=True):
                tensor.copy_(saved)

        return restore

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._recordings.clear()
            for specialization in self._specializations.values():
                specialization.close()
            self.persistent.close()
            for block in self._arena:
                block.close()
            self._specializations, self._arena, self._staging = {}, [], None


def initial_state(state: Value) -> torch.Tensor:
    with host_memory(f"The state {state.name!r} is {state.type}; make it smaller."):
        check_host_can_hold(state.shape, state.dtype.itemsize)
        if state.data is None:
            return torch.zeros(state.shape, dtype=state.dtype)
        return state.data.clone()
