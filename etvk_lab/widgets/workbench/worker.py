"""The thread that does a Workbench's device work, one job at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ...base.errors import LabError

Result = TypeVar("Result")
Step = Callable[[str, float], None]
"""Is told what comes next, and the share of the work that is done. It may raise, to stop there."""


class Cancelled(LabError):
    def __init__(self) -> None:
        super().__init__("Cancelled.")


class Worker:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._progress: tuple[str, float] | None = None
        self._thread = futures.ThreadPoolExecutor(1, "etvk_lab")
        self._job: futures.Future[Any] = self._thread.submit(int)
        self._epoch = 0
        """Work that was submitted in an earlier epoch stops at its next step."""

    def _changed(self) -> None:
        """For a view: anything may have changed. The lock is held."""

    def _progressed(self) -> None:
        """For a view: `_progress` has changed. The lock is held."""

    def _submit(self, label: str, work: Callable[[Step], Result]) -> futures.Future[Result]:
        def step(label: str, done: float) -> None:
            with self._lock:
                if epoch != self._epoch:
                    raise Cancelled
                self._progress = label, done
                self._progressed()

        def job() -> Result:
            try:
                step(label, 0.05)
                return work(step)
            finally:
                with self._lock:
                    if epoch == self._epoch:
                        self._progress = None
                        self._changed()

        with self._lock:
            epoch, self._progress = self._epoch, self._progress or (label, 0)
            self._job = self._thread.submit(job)
            self._changed()
            return self._job

    def cancel(self) -> None:
        """Drop the work that is under way. It stops when its present step ends."""
        with self._lock:
            self._epoch += 1
            self._progress = None
            self._changed()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all work ended in time."""
        while True:
            job = self._job
            if futures.wait([job], seconds).not_done:
                return False
            if job is self._job:
                return True
