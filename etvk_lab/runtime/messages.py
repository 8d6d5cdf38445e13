"""What shaders tell the host: that one of them faulted, and the lines that they printed."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from ..codegen import printf
from ..codegen.dispatch import Dispatch
from ..gpu.device import Device
from ..gpu.memory import HostBuffer

_printouts: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "printouts", default=None
)


@contextlib.contextmanager
def printing_once() -> Iterator[None]:
    """Checks and timings run a shader many times. Within this, only the first run prints."""
    earlier = _printouts.get()
    token = _printouts.set([] if earlier is None else earlier)
    try:
        yield
    finally:
        _printouts.reset(token)


class Messages:
    """The buffer that `include/frame.glsl` declares: a fault's tag, a count of lines, records."""

    def __init__(self, device: Device, dispatches: Sequence[Dispatch]) -> None:
        self._dispatches = dispatches
        self.can_print = any(dispatch.shader.formats for dispatch in dispatches)
        words = 2 + (printf.MAX_LINES * printf.RECORD_WORDS if self.can_print else 0)
        self.buffer = HostBuffer(device, 4 * words)
        self.words = self.buffer.bytes.view("uint32")
        self.words[:2] = 0

    def forget_lines(self) -> None:
        self.words[1] = 0

    def print_lines(self) -> None:
        """Show the lines in the order of the dispatches, and then of the threads."""
        count, shown = int(self.words[1]), _printouts.get()
        if not count or shown:
            return
        records = self.words[2:].reshape(-1, printf.RECORD_WORDS)[:count].tolist()
        records.sort(key=lambda record: (record[0], record[4], record[3], record[2]))
        lines = [
            printf.line(self._dispatches[tag - 1].shader.formats[number], arguments)
            for tag, number, _, _, _, *arguments in records
        ]
        if count > len(lines):
            lines.append(f"... and {count - len(lines):,} more. Put an `if` before the printf.")
        print("\n".join(lines))
        if shown is not None:
            shown += lines
