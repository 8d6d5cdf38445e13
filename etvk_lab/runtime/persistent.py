"""Weights and state: the tensors that stay on the device for a program's whole life."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ..codegen.views import Tensor, View
from ..gpu.commands import EVERYTHING, Commands
from ..gpu.device import Device
from ..gpu.memory import Image, Resource
from .staging import Staging, staged_bytes
from .storage import Allocation, Storage

_BATCH_BYTES = 32 << 20  # weights pass through a staging buffer of about this size


def _batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    total = 0
    for tensor in tensors:
        size = staged_bytes(tensor, {})
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(tensor)
        total += size
    if batch:
        yield batch


class PersistentTensors:
    """Allocates, uploads and resets the tensors that all specializations share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.storages: list[Storage] = []
        self.allocations: dict[Tensor, list[Allocation]] = {}

    @property
    def states(self) -> list[Tensor]:
        return [tensor for tensor in self.allocations if tensor.role == "state"]

    def parts(self, tensor: Tensor) -> list[Resource]:
        return [allocation.resource for allocation in self.allocations[tensor]]

    def admit(self, storage: Storage) -> None:
        """Allocate and fill more tensors. They count as present only once all that has worked."""
        storage.bind(storage.allocate())
        self._initialise(storage.allocations)
        self.storages.append(storage)
        self.allocations |= storage.allocations

    def reset(self) -> None:
        self._initialise({tensor: self.allocations[tensor] for tensor in self.states})

    def _initialise(self, allocations: dict[Tensor, list[Allocation]]) -> None:
        if not allocations:
            return
        parts = {
            tensor: [each.resource for each in placed] for tensor, placed in allocations.items()
        }
        commands = Commands(self.device)
        images = [part for own in parts.values() for part in own if isinstance(part, Image)]
        commands.barrier(EVERYTHING, EVERYTHING, images)
        for tensor in parts:
            for part in parts[tensor] if tensor.data is None else ():
                commands.fill(part)  # a cache is cleared on the device, not uploaded
        commands.finish().run()
        buffer = None
        for batch in _batches(tensor for tensor in parts if tensor.data):
            staging, commands = Staging(self.device, batch, {}, reuse=buffer), Commands(self.device)
            for tensor in batch:
                assert tensor.data
                staging.writer(tensor.view(), {})(tensor.data(), {})
                staging.record(commands, tensor, parts[tensor], {}, upload=True)
            commands.finish().run()
            buffer = staging.buffer

    def _copy(self, staging: Staging, tensors: Sequence[Tensor], upload: bool) -> None:
        commands = Commands(self.device)
        for tensor in tensors:
            staging.record(commands, tensor, self.parts(tensor), {}, upload)
        commands.finish().run()

    def download(self, view: View) -> torch.Tensor:
        staging = Staging(self.device, [view.tensor], {})
        self._copy(staging, [view.tensor], upload=False)
        return staging.reader(view, {})({})

    def upload(self, tensor: Tensor, data: torch.Tensor) -> None:
        staging = Staging(self.device, [tensor], {})
        staging.writer(tensor.view(), {})(data, {})
        self._copy(staging, [tensor], upload=True)

    def snapshot(self, states: Sequence[Tensor]) -> Callable[[], None]:
        """A function that puts these states back as they are now, bit for bit."""
        if not states:
            return lambda: None
        staging = Staging(self.device, states, {})
        self._copy(staging, states, upload=False)
        return lambda: self._copy(staging, states, upload=True)

    def close(self) -> None:
        for storage in self.storages:
            storage.close()
            for block in storage.blocks:
                block.close()
        self.storages, self.allocations = [], {}
