"""Calls of one `.pte` method on a runner: raw files in, and raw files out."""

from __future__ import annotations

import json
import math
import re
import secrets
import struct
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ...base import sizes
from ...base.errors import LabError
from ...graph.nodes import Value
from ...importers.pte import Method
from ...importers.pte.editing import write_copy
from ...importers.pte.files import Stored
from ...runtime.calls import Call
from .runners import Process, Runner, RuntimeFailure

Shapes = dict[int, tuple[int, ...]]
Stop = tuple[int, int] | None
_MAX_COPIES = 4
_POLL_SECONDS = 0.005
_PRINTED_SHAPE = re.compile(r"OutputX (\d+): tensor\(sizes=(\[[\d, ]*\])")


class Session:
    """It owns the files that it gives the runner, and the process that holds the method's state."""

    def __init__(self, method: Method, runner: Runner) -> None:
        if len(method.reader.files) > 2:
            raise LabError("executor_runner takes one .ptd file, and this model has several.")
        self.method, self.runner = method, runner
        self._prefix = secrets.token_hex(4)
        self._files: set[str] = set()
        self._copies: dict[str, str] = {}
        self._server: Process | None = None
        self._server_shapes: Shapes = {}

    def run(self, call: Call) -> dict[Value, torch.Tensor]:
        """One call, in a process of its own, and so from the first state."""
        outputs = list(self._outputs())
        self.runner.remove(*outputs)
        printed = self.runner.run(self._arguments(call))
        self.runner.fetch(outputs)
        return self._results(call, printed)

    def step(self, call: Call) -> dict[Value, torch.Tensor]:
        """The next call of a process that lives on, and so keeps the state."""
        shapes, outputs = self._shapes(call), list(self._outputs())
        self.check_shapes(call)
        self.runner.remove(*outputs)
        try:
            if self._server is None:
                arguments = self._arguments(call, {} if self.runner.resizes else shapes)
                self._server = self.runner.start([*arguments, "--server_mode"])
                self._server_shapes = shapes
            else:
                self._send_inputs(call)
            self._server.write_line(json.dumps(shapes) if self.runner.resizes else "")
            self._wait_for(outputs, call, self._server)
            return self._results(call)
        except BaseException:
            self.reset()
            raise

    @property
    def holds_state(self) -> bool:
        return self._server is not None

    def takes(self, call: Call) -> bool:
        """An export may have fixed a dim that is dynamic in the graph."""
        try:
            self._shapes(call)
        except LabError:
            return False
        return True

    def check_shapes(self, call: Call) -> None:
        """Refuse a call that the living process cannot take."""
        if self._server and self._shapes(call) != self._server_shapes and not self.runner.resizes:
            raise LabError(
                "This model has state, and executor_runner keeps state only between calls whose "
                "inputs have the same shapes. Give every call the same length (feed a prompt one "
                "token at a time), or call reset() to start again."
            )

    def dump(self, call: Call, runs: int) -> Path:
        """An ETDump of the same call, made several times."""
        name = self._name("profile.etdp")
        self.runner.remove(name)
        arguments = [*self._arguments(call), f"--num_executions={runs}", f"--etdump_path={name}"]
        try:
            self.runner.run(arguments)
        except RuntimeFailure as failure:
            if "etdump_path" not in failure.said:
                raise
        self.runner.fetch([name])
        if not (self.runner.folder / name).exists():
            raise LabError(
                "This runner writes no ETDump, so it cannot be profiled. Build it with "
                "EXECUTORCH_BUILD_DEVTOOLS=ON and EXECUTORCH_ENABLE_EVENT_TRACER=ON."
            )
        return self.runner.folder / name

    def value_after(self, call: Call, instruction: int, index: int) -> torch.Tensor:
        """A value of the method, from a run that ends after this instruction."""
        name, stored = self._name("output-0.bin"), self.method.body.values[index]
        self.runner.remove(name)
        self.runner.run(self._arguments(call, stop=(instruction, index)))
        self.runner.fetch([name])
        return self._read(name, stored.shape, stored.dtype, _order(stored))

    def reset(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def close(self) -> None:
        self.reset()
        if self.runner.close.alive:
            self.runner.remove(*self._files)

    # Files

    def _name(self, role: str) -> str:
        self._files.add(f"{self._prefix}-{role}")
        return f"{self._prefix}-{role}"

    def _arguments(self, call: Call, shapes: Shapes | None = None, stop: Stop = None) -> list[str]:
        reader = self.method.reader
        model = self._model(self._shapes(call) if shapes is None else shapes, stop)
        arguments = [f"--model_path={model}", f"--output_file={self._prefix}-output"]
        if inputs := self._send_inputs(call):
            arguments.append(f"--inputs={','.join(inputs)}")
        for weights in reader.files[1:]:
            name = self._name("weights.ptd")
            if not (self.runner.folder / name).exists():
                weights.check_unchanged()
                (self.runner.folder / name).write_bytes(weights.bytes)
            self.runner.send(name)
            arguments.append(f"--data_path={name}")
        if self.method.name != next(iter(reader.plans)):
            arguments.append(f"--method_name={self.method.name}")
        return arguments

    def _model(self, shapes: Shapes, stop: Stop) -> str:
        """The name of a copy of the file that takes inputs of these shapes."""
        key = repr((shapes, stop))
        if key not in self._copies:
            if len(self._copies) >= _MAX_COPIES:
                self.runner.remove(self._copies.pop(next(iter(self._copies))))
            name = self._name(f"model-{secrets.token_hex(4)}.pte")
            write_copy(self.method, self.runner.folder / name, shapes, stop)
            self.runner.send(name)
            self._copies[key] = name
        return self._copies[key]

    def _inputs(self) -> dict[int, Value | None]:
        """For each input of the file, the graph's. One that was fixed at export has none."""
        body, values = self.method.body, iter(self.method.graph.inputs)
        return {
            index: next(values) if type(body.values[index]) in (Stored, int) else None
            for index in body.inputs
        }

    def _shapes(self, call: Call) -> Shapes:
        """The shapes of this call that are not those that the file declares."""
        shapes = {}
        for index, value in self._inputs().items():
            stored = self.method.body.values[index]
            if value in call.tensors and call.tensors[value].shape != stored.shape:
                shapes[index] = shape = tuple(call.tensors[value].shape)
                if not stored.dynamic or any(np.greater(shape, stored.shape)):
                    raise LabError(
                        f"The .pte takes {value.name!r} {'up to' if stored.dynamic else 'only at'} "
                        f"{sizes.show_shape(stored.shape)}; got {sizes.show_shape(shape)}."
                    )
        return shapes

    def _send_inputs(self, call: Call) -> list[str]:
        names = []
        for place, (index, value) in enumerate(self._inputs().items()):
            fixed = self.method.body.values[index]
            if value is None:
                data = struct.pack("<d" if isinstance(fixed, float) else "?", fixed)
            elif value.is_tensor:
                ordered = call.tensors[value].permute(_order(fixed)).contiguous()
                data = ordered.flatten().view(torch.uint8).numpy().tobytes()
            else:
                data = struct.pack("<q", call.numbers[value.name])
            names.append(self._name(f"input-{place}.bin"))
            (self.runner.folder / names[-1]).write_bytes(data)
        self.runner.send(*names)
        return names

    def _outputs(self) -> dict[str, tuple[Value, Stored]]:
        """The file in which the runner writes each tensor that is returned, the last first."""
        body, graph = self.method.body, self.method.graph
        returned = [
            (place, body.values[index])
            for place, index in enumerate(body.outputs)
            if isinstance(body.values[index], Stored | int | float)
        ]
        # An export returns the inputs that it writes to, before its own outputs.
        values = [*(value for value in graph.inputs if value in graph.written), *graph.outputs]
        return {
            self._name(f"output-{place}.bin"): (value, stored)
            for (place, stored), value in zip(reversed(returned), reversed(values), strict=False)
            if isinstance(stored, Stored)
        }

    def _wait_for(self, names: Sequence[str], call: Call, server: Process) -> None:
        """A runner without logging gives no sign that a call is over, except its output files."""
        deadline, last = time.monotonic() + self.runner.timeout, self.runner.folder / names[0]
        value, _ = self._outputs()[names[0]]
        shape, size_before = _known_shape(value, call), None
        while server.running and time.monotonic() < deadline:
            self.runner.fetch(names[:1])
            size = last.stat().st_size if last.exists() else None
            whole = size_before if -1 in shape else math.prod(shape) * value.dtype.itemsize
            if size is not None and size == whole:
                self.runner.fetch(names[1:])
                return
            size_before = size
            time.sleep(_POLL_SECONDS if -1 not in shape else 100 * _POLL_SECONDS)
        raise server.failure()

    def _results(self, call: Call, printed: str = "") -> dict[Value, torch.Tensor]:
        """A file's size does not tell the n of an [n, 0] or an [n, m], but the runner prints it."""
        shapes = {
            f"{self._prefix}-output-{place}.bin": tuple(json.loads(lengths))
            for place, lengths in _PRINTED_SHAPE.findall(printed)
        }
        results = {}
        for name, (value, stored) in self._outputs().items():
            shape = _known_shape(value, call)
            if -1 in shape and (0 in shape or shape.count(-1) > 1):
                shape = shapes.get(name, shape)
            results[value] = self._read(name, shape, value.dtype, _order(stored))
        return results

    def _read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, order: Sequence[int]
    ) -> torch.Tensor:
        path = self.runner.folder / name
        if not path.exists():
            raise LabError(
                "The runner ended without writing its outputs. The runner must be "
                "ExecuTorch's executor_runner, of a version that takes --output_file."
            )
        raw = torch.from_numpy(np.fromfile(path, np.uint8))
        try:
            elements = raw.view(dtype) if len(raw) else raw.to(dtype)
            ordered = elements.view([shape[dim] for dim in order])
            return ordered.permute(np.argsort(order).tolist()).contiguous()
        except RuntimeError:
            failure = RuntimeFailure(
                f"The runtime wrote {len(raw):,} bytes for an output that should be "
                f"{dtype} {sizes.show_shape(shape)}."
            )
            failure.said = str(failure)
            raise failure from None


def _order(stored: Stored) -> tuple[int, ...]:
    """The runner's files hold a tensor as its memory does, which may be channels last."""
    return stored.order or tuple(range(len(stored.shape)))


def _known_shape(value: Value, call: Call) -> tuple[int, ...]:
    """With -1 for a length that depends on the data."""
    return tuple(
        sizes.evaluate(size, call.numbers)
        if all(symbol.name in call.numbers for symbol in sizes.symbols_in(size))
        else -1
        for size in value.shape
    )
