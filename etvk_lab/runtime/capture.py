"""Runs a call's real dispatches phase by phase, to see tensors before their memory is reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch

from ..codegen.dispatch import Dispatch
from ..codegen.views import View
from ..compiler.lowering import Segment
from ..gpu.commands import EVERYTHING, Commands
from .calls import Call
from .executor import Executor
from .specialization import Specialization
from .staging import Staging

Key = TypeVar("Key")


def capture(
    executor: Executor,
    call: Call,
    specialization: Specialization,
    wanted: Mapping[Key, tuple[View, Dispatch | None]],
    padded: bool = False,
) -> dict[Key, torch.Tensor]:
    """Each view's elements just after its dispatch, or without one, at the end.

    New tensors are filled with NaN first, so whatever a kernel fails to write shows. `padded` gives
    the view's whole tensor, with its padding.
    """
    found: dict[Key, torch.Tensor] = {}
    due: defaultdict[Dispatch | None, list[Key]] = defaultdict(list)
    for key, (view, dispatch) in wanted.items():
        if view.tensor in specialization.schedule.first:
            due[dispatch].append(key)
    dims, buffer = call.dims, None

    def run_and_read(commands: Commands, keys: list[Key]) -> Commands:
        nonlocal buffer
        views = {key: wanted[key][0] for key in keys}
        staging = Staging(
            specialization.device, (view.tensor for view in views.values()), dims, reuse=buffer
        )
        specialization.record_downloads(
            commands, (view.tensor for view in views.values()), dims, staging
        )
        commands.finish().run()
        for key, view in views.items():
            read = staging.padded_reader if padded else staging.reader
            found[key] = read(view, dims)(call.numbers)
        buffer = staging.buffer
        return Commands(specialization.device)

    def submit(segment: Segment) -> None:
        commands = Commands(specialization.device)
        commands.barrier(EVERYTHING, EVERYTHING)
        specialization.record_uploads(commands, segment, dims)
        for phase in specialization.schedule.phases[segment]:
            specialization.record_phase(commands, phase, dims, poison=True)
            if keys := [key for dispatch in phase for key in due[dispatch]]:
                commands = run_and_read(commands, keys)
        specialization.record_downloads(
            commands, (view.tensor for view in segment.downloads.values()), dims
        )
        commands.finish().run()

    executor.run(call, specialization, submit=submit)
    if due[None]:
        run_and_read(Commands(specialization.device), due[None])
    return found
