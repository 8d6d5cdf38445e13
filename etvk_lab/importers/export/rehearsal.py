"""Calls the user's model in eager PyTorch, to learn its right answers and what it remembers."""

from __future__ import annotations

import collections
import contextlib
import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...base.errors import LabError
from ...graph.arguments import Input
from ...graph.graph import Graph
from ...graph.origin import KnownCall, Origin
from .devices import moved_to_cpu
from .objects import is_opaque
from .side_effects import StandIn, Watcher
from .snapshot import Change, Snapshot, Structure, as_bytes, has_memory, storage_key, storages

TRACING = threading.RLock()
"""Export, and the redirection of its messages, change settings that all threads share."""

Model = Callable[[Sequence[Any]], Sequence[Any]]

_CALLS = 3
_SEED = 0x5EED1AB
_ADVICE = (
    "A graph keeps only tensors that exist beforehand, and keep their shape, dtype and memory. "
    "Make such a tensor and write to it, as with copy_ or +=; or pass the value as an argument."
)
_GENERATORS: dict[str, Any] = {
    "random": (random.getstate, random.setstate),
    "numpy.random": (np.random.get_state, np.random.set_state),
    "torch.manual_seed": (torch.initial_seed, torch.default_generator.manual_seed),
}


@contextlib.contextmanager
def rehearsed(model: Model, roots: Mapping[str, Any], inputs: Sequence[Any]) -> Iterator[Rehearsal]:
    """Stand-ins take the place of all that could not be put back, so no call ever touches that.

    Where a call needs more, as to read a table, it gets a copy, and must leave that as it was.
    """
    original, reads = Structure(roots), list[str]()
    hidden = [(at, x) for at, x in original.places() if is_opaque(x, arrays=True)]
    watched: list[tuple[str, Any, bytes]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(original.restore)
        stack.enter_context(moved_to_cpu(x for _, x in original.places(torch.Tensor)))
        for place, _ in hidden:
            place.put(StandIn.named(place.name, reads))
        while True:
            stack.callback((start := Snapshot(roots)).restore)
            rehearsal = Rehearsal(model, roots, start, inputs)
            changed = (name for name, x, before in watched if _pickled(name, x) != before)
            for name in (*rehearsal.drawn, *changed):
                raise _unfollowed(name)
            used = [(at, x) for at, x in hidden if f"<{at.name}>" in f"{reads}{rehearsal.failure}"]
            if not used:
                break
            start.restore()
            for place, item in used:
                if is_opaque(item):  # or else it is an array, which the next snapshot copies
                    # The original is watched too, as another name may lead into it.
                    watched.append((place.name, item, pickled := _pickled(place.name, item)))
                    item = pickle.loads(pickled)
                    watched.append((place.name, item, _pickled(place.name, item)))
                place.put(item)
            hidden = [(at, x) for at, x in hidden if all(at is not other for other, _ in used)]
        yield rehearsal


def _pickled(name: str, item: Any) -> bytes:
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if not isinstance(item, Iterator):
            return pickle.dumps(item)
    raise _unfollowed(name)


def _unfollowed(name: str) -> LabError:
    return LabError(
        f"The graph would not give the model's results: a call uses {name!r}, "
        f"whose state tracing cannot follow. {_ADVICE}"
    )


class Rehearsal:
    """Consecutive calls of a model from `start`: one if it changes nothing, and else up to three.

    `model` takes a list of inputs, and gives a list of results. The caller restores `start`.
    """

    def __init__(
        self, model: Model, roots: Mapping[str, Any], start: Snapshot, inputs: Sequence[Input]
    ) -> None:
        self.model, self.roots, self.start, self.inputs = model, roots, start, inputs
        self.calls: list[KnownCall] = []
        self.failure = ""
        """Why the first call failed, if it did."""
        self.drawn: list[str] = []
        """The shared random generators that a call used."""
        self.first: list[Change] = []
        self.second: list[Change] = []
        """What each of those calls changed, apart from the elements of tensors."""
        self._watcher, self._warm = Watcher([], set()), start
        try:
            self.calls.append(self.call(inputs))
            if changes := start.changes():
                self._repeat_first_call(changes)
        except Exception as error:  # the user's code may raise anything
            self.calls, self.failure = [], f"it raises {type(error).__name__}: {error}".strip()
        has_cached = len(Structure(roots)) > len(start)  # a new result in a functools.cache
        self.changes_nothing = not (self.first or start.written or has_cached)
        if self.calls and not self.changes_nothing:
            self._warm = warm = Snapshot(roots)
            for count in range(1, _CALLS):
                with contextlib.suppress(Exception):  # a cache may be full by now
                    if len(self.calls) == count:
                        self.calls.append(self.call(_varied(inputs, count)))
                self.second = warm.changes() if count == 1 else self.second

    def _repeat_first_call(self, changes: list[Change]) -> None:
        """To see what it keeps of its inputs, and moves between places that held one tensor."""
        self.start.restore()
        held = [pair for pair in self.start.places(torch.Tensor) if type(pair[1]) is torch.Tensor]
        counts = collections.Counter(id(x) for _, x in held)
        for place, tensor in held:
            if counts[id(tensor)] > 1:
                place.put(tensor.detach())
        before = Snapshot(self.roots)
        state = self.start.written | _reached([change.old for change in changes])
        self._watcher = Watcher([self.start], state)
        self.call(self.inputs, self._watcher)
        self.first = before.changes()

    def call(self, inputs: Sequence[Input], watcher: Watcher | None = None) -> KnownCall:
        watcher = watcher or Watcher([self.start, self._warm], set())
        with _eagerly(self.drawn), watcher:
            given = [x.cpu().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            watcher.varying |= storages(given)
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in self.model(given)]
        return KnownCall(inputs, outputs, given)

    def names(self) -> list[str]:
        """Of all that the calls changed."""
        tensors = (pair for pair in self.start.places(torch.Tensor) if has_memory(pair[1]))
        written = (at for at, x in tensors if storage_key(x) in self.start.written)
        places = [*(change.place for change in (*self.second, *self.first)), *written]
        return list(dict.fromkeys(place.name for place in places))

    def refuse_python_state(self, kept: Callable[[Change], bool]) -> None:
        """Refuse a model that may read what an earlier call left, unless the graph keeps that.

        Three calls cannot show all that a counter does, so the model is given stand-ins that tell
        on any use. What it only counts or collects does no harm.
        """
        self._warm.restore()
        lost = {c.place.name: c for c in self.first if not kept(c)}
        varying = self._watcher.varying - self.lazy_state - storages(self.start.tensors)
        suspects = {name: c for name, c in lost.items() if _reached(c.new) & varying}
        suspects |= {c.place.name: c for c in self.second if c.place.name in lost or not kept(c)}
        reads, culprits = list[str](), list[str]()
        for name, change in suspects.items():
            change.place.put(stand_in := StandIn.named(name, reads))
            if change.place.holder.contents().get(change.place.key) is not stand_in:
                culprits.append(name)
        if suspects:
            before = Structure(self.roots)
            try:
                self.call(self.inputs)
            except Exception as error:
                reads += [str(error)] + [f"<{name}>" for name in suspects if self.calls[1:]][:1]
            culprits += (name for read in reads for name in suspects if f"<{name}>" in read)
            # A value may be on its way to a place that is read, as in a delay line.
            known = {change.place.name for change in (*self.first, *self.second)}
            culprits += (c.place.name for c in before.changes() if c.place.name not in known)
            before.restore()
        self._warm.restore()
        self.start.restore()
        if culprits:
            raise LabError(f"The model changes {culprits[0]!r}, for later calls to read. {_ADVICE}")

    @property
    def lazy_state(self) -> set[int]:
        """The storages that the first call made as zeros and the second wrote, as a cache's."""
        return self._warm.written & self._watcher.zeroed.keys()

    def settle(self) -> bool:
        """Go back to the start, but with what the first call sets up once. False if there is none.

        Tensors that it made must have started as zeros, which hold nothing of the example.
        """
        again = {change.place.name for change in self.second}
        once = [c for c in self.first if c.place.name not in again and c.writes() is None]
        self._warm.restore()
        self.start.restore()
        made = _reached([change.new for change in once]) - storages(self.start.tensors)
        if not once or not made <= self._watcher.zeroed.keys():
            return False
        for change in once:
            change.place.put(change.new)
        for key in made:
            as_bytes(self._watcher.zeroed[key]).zero_()
        return True


def _reached(item: Any) -> set[int]:
    return storages(x for _, x in Structure({"": item}).places(torch.Tensor))


def _varied(inputs: Sequence[Input], call: int) -> list[Input]:
    """Other inputs that are likely to be valid. With equal ones, stale state could look right."""
    generator = torch.Generator().manual_seed(call)

    def vary(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.numel():
            return x
        if x.is_floating_point():
            return ((x.float().cpu() + torch.rand(x.shape, generator=generator)) / 2).to(x.dtype)
        # A smaller index is still in range. Masks, and positions from the start, stay as they are.
        return x - call if x.dtype in (torch.int32, torch.int64) and x.min() > _CALLS else x

    return list(map(vary, inputs))


@contextlib.contextmanager
def _eagerly(drawn: list[str]) -> Iterator[None]:
    """With no trace in the random generators, no compiler, and no warning that export repeats."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(_SEED)
        states = {name: get() for name, (get, _) in _GENERATORS.items()}
        try:
            yield
        finally:
            for name, (get, put) in _GENERATORS.items():
                if pickle.dumps(get()) != pickle.dumps(states[name]):
                    drawn.append(name)
                    put(states[name])


class TracedModel(Origin):
    """The model as it stood when it was traced, whatever has been done to it since."""

    def __init__(self, graph: Graph, rehearsal: Rehearsal, name: str) -> None:
        super().__init__(name, graph.inputs, graph.outputs)
        self._model, self._roots, self._traced = rehearsal.model, rehearsal.roots, rehearsal.start
        self._example_calls, self._is_pure = rehearsal.calls, rehearsal.changes_nothing
        self._thread = threading.current_thread()
        self._traced.forget_unwritten()

    def calls(self, inputs: Sequence[Input]) -> list[KnownCall]:
        with TRACING, contextlib.ExitStack() as stack:
            if threading.current_thread() is self._thread:
                stack.callback(self._traced.as_it_is().restore)
                self._traced.restore()
                stack.callback((start := Snapshot(self._roots)).restore)
                rehearsal = Rehearsal(self._model, self._roots, start, inputs)
            # The user may be at work on the model meanwhile, so nothing in it may be touched.
            elif self._is_pure and not self._traced.changes():
                rehearsal = Rehearsal(self._model, {}, Snapshot({}), inputs)
            elif self._example_calls:
                return self._example_calls
            else:
                raise LabError("it has changed since it was traced")
        if rehearsal.failure:
            raise LabError(rehearsal.failure[:200])
        return rehearsal.calls
