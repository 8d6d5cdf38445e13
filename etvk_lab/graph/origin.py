"""What a graph came from, as a source of right answers that owes nothing to the lab's import."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from .arguments import Input
from .nodes import Value


class KnownCall(NamedTuple):
    """A call's inputs, and its right outputs."""

    inputs: Sequence[Input]
    outputs: Sequence[Any]
    inputs_after: Sequence[Input] = ()
    """The inputs as the call leaves them, if that is known."""


class Origin(ABC):
    """A traced module, or a recording beside a file. `name` is what a verdict calls it."""

    def __init__(self, name: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.name, self._ends = name, (list(inputs), list(outputs))

    def describes(self, inputs: list[Value], outputs: list[Value]) -> bool:
        """It does not once the graph has been given other inputs or outputs."""
        return self._ends == (inputs, outputs)

    @abstractmethod
    def calls(self, inputs: Sequence[Input]) -> list[KnownCall]:
        """Consecutive calls from the first state, starting with `inputs` if it can answer those.

        A `LabError` says why there are none.
        """
