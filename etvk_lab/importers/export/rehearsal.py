"""Calls the user's model in eager PyTorch, to learn its right answers and what it remembers."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...base.errors import LabError
from ...graph.arguments import Input
from ...graph.graph import Graph
from ...graph.origin import KnownCall, Origin
from .objects import is_plain
from .snapshot import Change, Snapshot, Watcher, as_bytes, storage_key

TRACING = threading.RLock()
"""Export, and the redirection of its messages, change settings that all threads share."""

_CALLS = 3
_OPERATORS = (
    *("mul", "truediv", "floordiv", "mod", "divmod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)


class Rehearsal:
    """Consecutive calls of a model from `start`: one if it changes nothing, and else up to three.

    `model` takes a list of inputs, and gives a list of results. The caller restores `start`.
    """

    def __init__(
        self,
        model: Callable[[Sequence[Any]], Sequence[Any]],
        roots: Mapping[str, Any],
        start: Snapshot,
        inputs: Sequence[Input],
    ) -> None:
        self.model, self.roots, self.start, self._inputs = model, roots, start, inputs
        self.calls: list[KnownCall] = []
        self.failure = ""
        """Why the first call failed, if it did."""
        self.first: list[Change] = []
        self.second: list[Change] = []
        """What each of those calls changed, apart from the elements of tensors."""
        self._warm: Snapshot | None = None
        try:
            self.calls.append(self._call(inputs))
        except Exception as error:  # the user's code may raise anything
            self.failure = f"it raises {type(error).__name__}: {str(error).strip()[:200]}"
            return
        self.first = start.changes()
        if self.first or start.written:
            self._warm = warm = Snapshot(roots)
            for count in range(1, _CALLS):
                with contextlib.suppress(Exception):  # a cache may be full by now
                    self.calls.append(self._call(_varied(inputs, count), warm))
                if count == 1:
                    self.second = warm.changes()
                if len(self.calls) == count:
                    break

    def _call(self, inputs: Sequence[Input], *others: Snapshot) -> KnownCall:
        with _eagerly(), Watcher([self.start, *others]):
            given = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in self.model(given)]
        return KnownCall(inputs, outputs, given)

    @property
    def changes_nothing(self) -> bool:
        return self._warm is None

    def names(self) -> list[str]:
        """Of all that the calls changed."""
        tensors = self.start.places(torch.Tensor)
        known = set(map(id, self.start.tensors))
        written = (
            at for at, x in tensors if id(x) in known and storage_key(x) in self.start.written
        )
        places = [*(change.place for change in (*self.second, *self.first)), *written]
        return list(dict.fromkeys(place.name for place in places))

    def refuse_memory(self, kept: Callable[[Change], bool]) -> None:
        """Refuse a model that reads what its last call left, where the graph would not keep that.

        Three calls cannot show all that a counter does, so the model is given stand-ins that tell
        on any use. What it only counts or collects does no harm.
        """
        lost = {change.place.name for change in self.first if not kept(change)}
        changes = [c for c in self.second if c.place.name in lost or not kept(c)]
        if not changes or self._warm is None:
            return
        used: list[str] = []
        self._warm.restore()
        with contextlib.suppress(Exception):  # as it will be when a stand-in is used
            for change in changes:
                change.place.put(_StandIn(change.place.name, used))
            self._call(self._inputs)
        self._warm.restore()
        self.start.restore()
        for change in changes:
            if change.place.name in used:
                raise LabError(
                    f"The model changes {change.place.name!r} at each call, and reads it at the "
                    f"next. {_advice(change)}"
                )

    @property
    def makes_state(self) -> bool:
        """Whether the first call made a tensor that the second wrote, as a lazy cache does."""
        return self._warm is not None and bool(self._warm.written & self.start.zeroed.keys())

    def settle(self) -> bool:
        """Go back to the start, but with what the first call sets up once. False if there is none.

        Tensors that it made must have started as zeros, which hold nothing of the example.
        """
        again = {change.place.name for change in self.second}
        once = [c for c in self.first if c.place.name not in again and c.writes() is None]
        if self._warm is None or not once:
            return False
        made = {storage_key(x) for x in self._warm.tensors}
        made -= {storage_key(x) for x in self.start.tensors}
        self._warm.restore()
        self.start.restore()
        for change in once:
            change.place.put(change.new)
        made &= {storage_key(x) for x in Snapshot(self.roots).tensors}
        if not made <= self.start.zeroed.keys():
            self.start.restore()
            return False
        for key in made:
            as_bytes(self.start.zeroed[key]).zero_()
        return True


def _advice(change: Change) -> str:
    if is_plain(change.new):
        kept = "A graph would fix its first value."
    elif change.old is change.new and isinstance(change.old, torch.Tensor):
        kept = "A graph cannot follow an assignment to .data, or a change of shape."
    else:
        kept = "A graph keeps only tensors that exist beforehand and keep their shape and dtype."
    return (
        f"{kept} Keep it in a tensor of a fixed shape, made before the first call, and write to "
        "that, as with copy_ or +=; or pass it as an argument."
    )


class _StandIn:
    """Can be added to, appended to and printed. Any other use is noted, and raises."""

    __slots__ = ("_name", "_used")
    _name: str
    _used: list[str]

    def __init__(self, name: str, used: list[str]) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_used", used)

    def _allow(self, *arguments: Any) -> _StandIn:
        return self

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        self._used.append(self._name)
        raise TypeError(f"{self._name} was read")

    __add__ = __radd__ = __sub__ = append = appendleft = extend = add = clear = _allow
    __getattr__ = __setattr__ = _refuse

    def __format__(self, form: str) -> str:
        return self._name

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = torch.utils._pytree.tree_leaves((args, kwargs))
        next(item for item in given if isinstance(item, cls))._refuse()


for _method in (
    *("bool", "int", "float", "index", "hash", "array", "call", "neg", "abs", "round", "invert"),
    *("len", "iter", "contains", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "rsub"),
    *(side + name for side in ("", "r") for name in _OPERATORS),
):
    setattr(_StandIn, f"__{_method}__", _StandIn._refuse)


def _varied(inputs: Sequence[Input], call: int) -> list[Input]:
    """Other inputs that are likely to be valid. With equal ones, stale state could look right."""
    generator = torch.Generator().manual_seed(call)

    def vary(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.numel():
            return x
        if x.is_floating_point():
            return ((x.float() + torch.rand(x.shape, generator=generator)) / 2).to(x.dtype)
        # A smaller index is still in range. Masks, and positions from the start, stay as they are.
        return x - call if x.dtype in (torch.int32, torch.int64) and x.min() > _CALLS else x

    return list(map(vary, inputs))


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """With no trace in the random generator, no compiler, and no warning that export repeats."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


class TracedModel(Origin):
    """The model as it stood when it was traced, whatever has been done to it since."""

    def __init__(self, graph: Graph, rehearsal: Rehearsal, name: str) -> None:
        super().__init__(name, graph.inputs, graph.outputs)
        self._model, self._roots, self._traced = rehearsal.model, rehearsal.roots, rehearsal.start
        self._example_calls, self._is_pure = rehearsal.calls, rehearsal.changes_nothing
        self._thread = threading.current_thread()
        self._traced.forget_unwritten()

    def calls(self, inputs: Sequence[Input]) -> list[KnownCall]:
        with TRACING:
            if threading.current_thread() is self._thread:
                rehearsal = self._rehearse(inputs)
            # The user may be at work on the model meanwhile, so nothing in it may be touched.
            elif self._is_pure and not self._traced.changes():
                rehearsal = Rehearsal(self._model, {}, Snapshot({}), inputs)
            elif self._example_calls:
                return self._example_calls
            else:
                raise LabError("it has changed since it was traced")
        if rehearsal.failure:
            raise LabError(rehearsal.failure)
        return rehearsal.calls

    def _rehearse(self, inputs: Sequence[Input]) -> Rehearsal:
        with contextlib.ExitStack() as stack:
            stack.callback(self._traced.as_it_is().restore)
            self._traced.restore()
            start = Snapshot(self._roots)
            stack.callback(start.restore)
            return Rehearsal(self._model, self._roots, start, inputs)
