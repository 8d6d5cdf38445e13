"""Notes how a model's objects stand, tells what a call has changed, and puts it all back."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import UninitializedBuffer, UninitializedParameter
from torch.utils import _pytree as pytree

from ...base.errors import LabError
from .objects import MISSING, PLAIN, SEQUENCES, SMALL_BYTES, Holder, Place, walk


class Change(NamedTuple):
    """`new` is `old` if the object itself has changed, as a list that grows does."""

    place: Place
    old: Any
    new: Any

    def writes(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """Each old tensor with its successor, if writing to the old ones could do the same."""
        (olds, old_form), (news, new_form) = map(pytree.tree_flatten, (self.old, self.new))
        if self.old is self.new or old_form != new_form:
            return None
        # As text, since comparing a symbolic size would fix it.
        types = ([_leaf_type(leaf) for leaf in side] for side in (olds, news))
        pairs = zip(olds, news, strict=True)
        written = [(a, b) for a, b in pairs if a is not b and isinstance(a, torch.Tensor)]
        return written if next(types) == next(types) else None


def _leaf_type(item: object) -> object:
    if isinstance(item, torch.Tensor):
        return f"{item.shape}{item.dtype}"
    return repr(item) if isinstance(item, PLAIN) else id(item)


def has_memory(item: Any) -> bool:
    """Whether it is an ordinary tensor, and not a fake, sparse or quantized one."""
    is_ordinary = type(item) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and item.layout == torch.strided and not (item.is_meta or item.is_nested)


def tensor_key(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements in the same memory, as tied weights are."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storages(items: Iterable[Any]) -> set[int]:
    return set(map(storage_key, filter(has_memory, items)))


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Structure:
    """Which object each place holds. It looks at no tensor, so it works within export too."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._held: list[tuple[Holder, dict[Any, Any]]] = list(walk(roots))

    def __len__(self) -> int:
        return len(self._held)

    def places(self, kind: Any = object) -> Iterator[tuple[Place, Any]]:
        for holder, contents in self._held:
            found = (pair for pair in contents.items() if issubclass(type(pair[1]), kind))
            yield from ((Place(holder, key), item) for key, item in found)

    def _changed_holders(self) -> Iterator[tuple[Holder, dict[Any, Any], dict[Any, Any]]]:
        for holder, before in self._held:
            now = holder.contents()
            if list(now) != list(before) or any(now[key] is not before[key] for key in before):
                yield holder, before, now

    def changes(self) -> list[Change]:
        changes: dict[str, Change] = {}  # several functions may lead to one global
        for holder, before, now in self._changed_holders():
            resized = isinstance(holder.thing, SEQUENCES) and len(now) != len(before)
            reordered = now.keys() == before.keys() and list(now) != list(before)
            if resized or reordered or isinstance(holder.thing, set | bytearray):
                changes |= {c.place.name: c for c in self._changed_within([holder.thing])}
                continue
            for key in before | now:
                change = Change(Place(holder, key), before.get(key, MISSING), now.get(key, MISSING))
                if change.old is not change.new and change.writes() != []:  # or else they are equal
                    changes[holder.label(key)] = change
        return list(changes.values())

    def _changed_within(self, things: list[Any]) -> list[Change]:
        wanted = set(map(id, things))
        return [Change(at, x, x) for at, x in self.places() if id(x) in wanted] if things else []

    def restore(self) -> None:
        for holder, before, _ in self._changed_holders():
            holder.refill(before)


class Snapshot(Structure):
    """The contents of tensors and arrays too. A `Watcher` has it copy large tensors in time."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        super().__init__(roots)
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.written: set[int] = set()
        """The storages that have been written in place."""
        for place, _ in self.places((UninitializedParameter, UninitializedBuffer)):
            raise LabError(f"{place.name!r} has no shape yet. Call the model once, then trace.")
        self.tensors = [x for _, x in self.places(torch.Tensor) if has_memory(x)]
        self._views = [x.detach() for x in self.tensors]
        # Not every write shows: batch norm's do not.
        self.keep(x for x in self.tensors if x.untyped_storage().nbytes() <= SMALL_BYTES)
        self._arrays = [(x, x.copy()) for _, x in self.places(np.ndarray) if x.flags.writeable]

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage._cdata not in self._copies:
                self._copies[storage._cdata] = storage, storage.clone()

    def forget_unwritten(self) -> None:
        """From now on, `restore` leaves alone the weights that the user changes in place."""
        self._copies = {key: pair for key, pair in self._copies.items() if key in self.written}

    def _moved(self) -> list[tuple[Any, Any]]:
        """The tensors that have other memory, and the arrays with other elements, as they were."""
        views = zip(self.tensors, self._views, strict=True)
        moved = [(x, view) for x, view in views if tensor_key(x) != tensor_key(view)]
        return moved + [(x, old) for x, old in self._arrays if x.tobytes() != old.tobytes()]

    def changes(self) -> list[Change]:
        return super().changes() + self._changed_within([x for x, _ in self._moved()])

    def restore(self) -> None:
        super().restore()
        for storage, before in self._copies.values():
            if not torch.equal(as_bytes(storage), as_bytes(before)):  # it may be read-only
                if storage.nbytes() != before.nbytes():
                    storage.resize_(before.nbytes())
                storage.copy_(before)
        for item, before in self._moved():
            if isinstance(item, torch.Tensor):
                item.data = before
            elif item.shape == before.shape:
                np.copyto(item, before)

    def as_it_is(self) -> Snapshot:
        """A snapshot, taken now, of all that `restore` would change."""
        now = copy.copy(self)
        now._held = [(holder, holder.contents()) for holder, _ in self._held]
        now._views = [tensor.detach() for tensor in self.tensors]
        now._copies = {key: (x, x.clone()) for key, (x, _) in self._copies.items()}
        now._arrays = [(array, array.copy()) for array, _ in self._arrays]
        return now
