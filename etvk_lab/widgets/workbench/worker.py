"""The thread that does a Workbench's device work, and the one program that it holds."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ...base.errors import FallbackWarning, LabError
from ...program import Program, compile
from . import edits
from .setups import Setup, fingerprint

Result = TypeVar("Result")
Step = Callable[[str, float], None]
"""Is told what comes next, and the share of the work that is done. It may raise, to stop there."""


class Cancelled(LabError):
    def __init__(self) -> None:
        super().__init__("Cancelled.")


class Worker:
    """It does one job at a time. Only a job may get or close the program."""

    def __init__(self) -> None:
        self.held: tuple[Setup, Program] | None = None
        self._first_peak = 0
        self._thread = futures.ThreadPoolExecutor(1, "etvk_lab")
        self._job: futures.Future[Any] = self._thread.submit(int)
        self._last, self._wanted = self._job, threading.Event()

    def submit(self, job: Callable[[], Result]) -> futures.Future[Result]:
        self._wanted.set()
        self._last = self._job = self._thread.submit(job)
        return self._job

    def submit_spare(self, job: Callable[[threading.Event], None]) -> None:
        """Work for spare time. It must end once its event tells that another job is waiting."""
        if self._wanted.is_set():
            self._wanted = threading.Event()
        self._last = self._thread.submit(job, self._wanted)

    def wait(self, seconds: float | None = None, spare: bool = False) -> bool:
        while True:
            job = self._last if spare else self._job
            if futures.wait([job], seconds).not_done:
                return False
            if job is (self._last if spare else self._job):
                return True

    def program(self, setup: Setup) -> Program:
        if self.held is None or not self.held[0].has_program_of(setup):
            self.close_program()
            if fingerprint(setup.graph) != setup.fingerprint:
                raise LabError("Its shaders or weights have changed since it was measured.")
            graph = edits.with_current_ops(setup.graph)
            # The page tells of nodes on the CPU, and of saved shaders that are not used.
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                program = compile(graph, shaders=setup.options["shaders"])
            self.held, self._first_peak = (setup, program), program._executor.peak_bytes
        return self.held[1]

    def program_as_new(self, setup: Setup) -> Program:
        """A program whose memory is what a new one would hold at the setup's sizes.

        A program never gives back what it took for the kernels of other sizes.
        """
        executor = self.program(setup)._executor
        has_grown = executor.peak_bytes != self._first_peak
        if has_grown and not executor.specialization(executor.dims).plan.serves(setup.sizes):
            self.close_program()
        return self.program(setup)

    def close_program(self) -> None:
        if self.held:
            self.held[1].close()
            self.held = None
