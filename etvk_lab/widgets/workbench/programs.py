"""The one program that a Workbench holds on the device."""

from __future__ import annotations

import warnings

from ...base.errors import FallbackWarning
from ...program import Program, compile
from . import edits
from .setups import Setup


class ProgramCache:
    """Only the worker's thread may call its methods."""

    def __init__(self) -> None:
        self.held: tuple[Setup, Program] | None = None
        self._first_peak = 0

    def get(self, setup: Setup) -> Program:
        if self.held is None or not self.held[0].has_program_of(setup):
            self.close()
            graph = edits.with_current_ops(setup.graph)
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                program = compile(graph)  # a run names its CPU nodes
            self.held, self._first_peak = (setup, program), program._executor.peak_bytes
        return self.held[1]

    def get_as_new(self, setup: Setup) -> Program:
        """A program whose memory is what a new one would hold at the setup's sizes.

        A program never gives back what it took for the kernels of other sizes.
        """
        executor = self.get(setup)._executor
        has_grown = executor.peak_bytes != self._first_peak
        if has_grown and not executor.specialization(executor.dims).plan.serves(setup.sizes):
            self.close()
        return self.get(setup)

    def close(self) -> None:
        if self.held:
            self.held[1].close()
            self.held = None
