"""`native`: a program that runs on ExecuTorch's own runtime, here or on a phone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import torch

from ...base import sizes
from ...base.errors import LabError
from ...base.files import Location
from ...base.text import counted
from ...graph.arguments import Input
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...importers.pte import Data, Method
from ...importers.pte.files import DelegateCall
from ...measure.check import Check
from ...measure.inputs import draw_inputs
from ...measure.memory import MemoryReport
from ...measure.noise import Samples
from ...measure.tables import support_table
from ...runtime.calls import Call, Signature
from ..pte.memory import computed_memory
from ..pte.settings import Settings
from ..pte.to_pte import Model, open_runnable, warn_of
from .checking import Trial, smaller_calls, timed
from .etdump import DumpProfile, profile_of, read_runs
from .runners import TIMEOUT, Runner, open_runner
from .session import Session
from .workarounds import workarounds

_PROFILED_RUNS = 11  # the first is the warm-up
_FREE = ("executorch_prim.", "aten.sym_")  # views, and arithmetic on sizes
LEFT_ON_CPU = "ExecuTorch leaves it there; see lab.explain"


@dataclass(frozen=True, repr=False)
class NativeCheck(Check):
    _trial: Trial | None = None

    def minimal(self) -> Graph:
        """The first wrong node alone, with the inputs that it really had as its inputs' examples.

        If it goes wrong only together with the nodes before it, the graph has those too. Its
        `to_pte` has the options that wrote the whole.
        """
        if not self._trial or not (graph := self._trial.check[1]):
            raise LabError(f"No node is to blame, so there is nothing to cut down. {self!r}")
        return graph

    def workarounds(self) -> pd.DataFrame:
        """Try other layouts, precisions and forms for the first wrong node, and the CPU.

        Each row has the `options` for `to_pte`, and whether the whole model is then `ok`.
        """
        if not self._trial or self.first_bad not in set(self.table["node"]):
            raise LabError(f"No node is to blame, so there is nothing to work round. {self!r}")
        if not self._trial.runner.close.alive:
            raise LabError("workarounds runs more exports, so call it before closing the program.")
        return workarounds(self._trial, str(self.first_bad))


class NativeProgram:
    """A `.pte` on a runner. Call it with the graph's inputs, in order."""

    def __init__(self, method: Method, settings: Settings, runner: Runner, owns: bool) -> None:
        self._session, self._settings, self._owns_runner = Session(method, runner), settings, owns
        self._signature = Signature(method.graph, method.graph)
        self._dims = {name: dim.max for name, dim in method.graph.dims.items()}
        self._history: list[Call] = []
        """The calls since the state was new."""
        self._probes: dict[int, Method] = {}
        self._lock, self._closed = threading.RLock(), False
        self.state_version = 0

    @property
    def graph(self) -> Graph:
        return self._session.method.graph

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._session.runner.device

    @property
    def support(self) -> pd.DataFrame:
        """Where each node runs. One is on the CPU if any of its work is."""
        method = self._session.method
        calls = (call for call in method.body.calls if not isinstance(call, DelegateCall))
        working = (call for call in calls if not getattr(call, "name", "").startswith(_FREE))
        reasons = {method.nodes.get((call.id, None), ""): LEFT_ON_CPU for call in working}
        return support_table(self.graph, reasons)

    @property
    def memory(self) -> MemoryReport:
        """What ET-VK allocates on the GPU, computed from the file: the runtime does not say."""
        return computed_memory(self._session.method)

    def __repr__(self) -> str:
        return f"<NativeProgram: {counted(len(self.graph.nodes), 'node')} on {self.device}>"

    def __call__(self, *inputs: Input) -> Any:
        self.state_version += 1
        with self._calling(inputs) as call:
            results = self._step(call) if self.graph.states else self._session.run(call)
        for value in self._signature.written:
            call.tensors[value].copy_(results[value])
        outputs = [_output(value, results, call) for value in self.graph.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _step(self, call: Call) -> dict[Value, torch.Tensor]:
        self._check_state_carries()
        session = self._session
        try:
            results = session.step(call) if session.runner.has_server_mode else session.run(call)
        finally:
            if not session.holds_state:  # a failure ends the process
                self._history.clear()
        self._history.append(_kept(call))
        return results

    def _check_state_carries(self) -> None:
        if self._history and not self._session.runner.has_server_mode:
            raise LabError(
                "This model has state, and this runner cannot carry state to a second call: it "
                "lacks --server_mode. Use a newer executor_runner, or call reset() to start again."
            )

    def example_inputs(self, /, **sizes: int) -> list[Input]:
        """Seeded inputs, at the dims and scalars that are named."""
        return draw_inputs(self.graph, self._signature, self._dims, sizes)

    def profile(self, *inputs: Input) -> DumpProfile:
        """Time a call shader by shader, in a process of its own. State is left as it was."""
        with self._calling(inputs or self.example_inputs()) as call:
            runs = read_runs(self._session.dump(call, _PROFILED_RUNS))
        return profile_of(runs, self._session.method, self.device, "The dump", call.numbers)

    def samples(self, *inputs: Input) -> Samples:
        """A short turn of timing, as one of several rounds."""
        with self._calling(inputs or self.example_inputs()) as call:
            return timed(self._session.method, self._session.runner, call)

    def check(self, *inputs: Input, runs: int = 12) -> NativeCheck:
        """Find the first node that is wrong on this runtime, or that makes it abort.

        The call is made `runs` times, and a dynamic model is also tried at smaller sizes. For a
        model with state, the calls since `reset` are made again first, and judged too.
        """
        if type(runs) is not int or runs < 1:
            raise LabError(f"runs must be an int of at least 1; got {runs!r}.")
        with self._calling(inputs or self.example_inputs()) as call:
            self._check_state_carries()
            session, calls = self._session, [*self._history, _kept(call)]
            if self._history:
                session.check_shapes(call)
            smaller = list(smaller_calls(session, calls[0]))
            trial = Trial(
                session.method, self._settings, session.runner, calls, smaller, runs, self._probes
            )
            return NativeCheck(**vars(trial.check[0]), _trial=trial)

    def reset(self) -> None:
        """Give every state its first value again."""
        with self._lock:
            self._session.reset()
            self._history.clear()
            self.state_version += 1

    def close(self) -> None:
        """End the runner's process, and delete the files that it was given."""
        with self._lock:
            self._closed = True
            self._session.reset()
            if self._owns_runner:
                self._session.runner.close()
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _calling(self, inputs: Sequence[Input]) -> Iterator[Call]:
        with self._lock:
            if self._closed:
                raise LabError("This program is closed. Make another with lab.native.")
            call = self._signature.bind(inputs)
            self._dims = call.dims
            yield call


def _kept(call: Call) -> Call:
    """A copy, since the caller may go on to change the tensors."""
    kept = Call(call.key, call.dims, {value: x.clone() for value, x in call.tensors.items()})
    kept.numbers = dict(call.numbers)
    return kept


def _output(value: Value, results: dict[Value, torch.Tensor], call: Call) -> Any:
    if value in results:
        return results[value]
    if value.is_tensor:
        return value.data
    if any(symbol.name not in call.numbers for symbol in sizes.symbols_in(value.size)):
        raise LabError(f"executor_runner writes only tensors, and {value.name!r} is an integer.")
    return sizes.evaluate(value.size, call.numbers)


def native(
    graph_or_pte: Model,
    runner: Location | Runner | None = None,
    adb: bool | str | None = None,
    *,
    timeout: float = TIMEOUT,
    data: Data = None,
    method: str = "forward",
    **options: Any,
) -> NativeProgram:
    """A program that runs on ExecuTorch's runtime, always in another process.

    `runner` is your `executor_runner`. With `adb=True`, or a phone's serial, it is pushed to that
    phone and run there. `timeout` is in seconds, for each run. A `.pte` runs as it is, and any
    other graph as `to_pte(**options)` would write it.
    """
    opened = runner if isinstance(runner, Runner) else open_runner(runner, adb, timeout)
    try:
        found, settings, notes = open_runnable(graph_or_pte, data, method, options)
        warn_of(notes, stacklevel=2)
        return NativeProgram(found, settings, opened, owns=opened is not runner)
    except BaseException:
        if opened is not runner:
            opened.close()
        raise
