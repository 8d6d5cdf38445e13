"""Notes how a model's objects stand, tells what a call has changed, and puts it all back."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.errors import LabError
from .objects import MISSING, Holder, Place, is_plain, walk

# Smaller tensors are copied at once, since not every write shows: batch norm's do not.
_SMALL_BYTES = 1 << 16
_EMPTY = re.compile("aten::(new_)?empty")
_ZEROS = (torch.ops.aten.zeros, torch.ops.aten.zeros_like, torch.ops.aten.new_zeros)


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
        pairs = [pair for pair in zip(olds, news, strict=True) if not _is_same(*pair)]
        # As text, since comparing a symbolic size would fix it.
        kinds = ({_tensor_type(old), _tensor_type(new)} for old, new in pairs)
        return pairs if all(len(kind) == 1 and None not in kind for kind in kinds) else None


def _tensor_type(item: object) -> str | None:
    return f"{item.shape}{item.dtype}" if isinstance(item, torch.Tensor) else None


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and is_plain(old) and is_plain(new) and old == new)


def has_memory(item: object) -> bool:
    """Whether it is an ordinary tensor, and not a fake, sparse or quantized one."""
    if type(item) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return item.layout == torch.strided and not (item.is_meta or item.is_nested)  # type: ignore[attr-defined]


def tensor_key(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements in the same memory, as tied weights are."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Structure:
    """Which object each place holds. It looks at no tensor, so it works within export too."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._held: list[tuple[Holder, dict[Any, Any]]] = list(walk(roots))

    def places(self, kind: Any = object) -> Iterator[tuple[Place, Any]]:
        for holder, contents in self._held:
            for key, item in contents.items():
                if isinstance(item, kind):
                    yield Place(holder, key), item

    def _changed_holders(self) -> Iterator[tuple[Holder, dict[Any, Any], dict[Any, Any]]]:
        for holder, before in self._held:
            now = holder.contents()
            if len(now) != len(before) or any(now.get(k, MISSING) is not before[k] for k in before):
                yield holder, before, now

    def changes(self) -> list[Change]:
        changes: dict[str, Change] = {}
        for holder, before, now in self._changed_holders():
            if holder.is_sequence and (len(now) != len(before) or isinstance(holder.thing, set)):
                changes |= {c.place.name: c for c in self._changed_within([holder.thing])}
                continue
            for key in before | now:
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if not _is_same(old, new):  # several functions may lead to one global
                    changes[holder.label(key)] = Change(Place(holder, key), old, new)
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
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.written: set[int] = set()
        """The storages that have been written in place."""
        self.zeroed: dict[int, torch.UntypedStorage] = {}
        """The storages that have been made as zeros."""
        for place, tensor in self.places(torch.Tensor):
            if torch.nn.parameter.is_lazy(tensor):
                raise LabError(f"{place.name!r} has no shape yet. Call the model once, then trace.")
            if has_memory(tensor):
                self._views.append((tensor, tensor.detach()))
                if tensor.untyped_storage().nbytes() <= _SMALL_BYTES:
                    self.keep(tensor)
        arrays = (
            x for _, x in self.places(np.ndarray) if x.flags.writeable and not x.dtype.hasobject
        )
        self._arrays = [(x, x.copy()) for x in arrays if not isinstance(x, np.memmap)]
        self._generators = [(x, x.get_state()) for _, x in self.places(torch.Generator)]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._views]

    def keep(self, tensor: torch.Tensor) -> None:
        if storage_key(tensor) not in self._copies:
            storage = tensor.untyped_storage()
            self._copies[storage_key(tensor)] = storage, storage.clone()

    def forget_unwritten(self) -> None:
        """From now on, `restore` leaves alone the weights that the user changes in place."""
        self._copies = {key: pair for key, pair in self._copies.items() if key in self.written}
        self.zeroed = {}

    def changes(self) -> list[Change]:
        moved = [x for x, view in self._views if tensor_key(x) != tensor_key(view)]
        arrays = [x for x, before in self._arrays if x.tobytes() != before.tobytes()]
        return super().changes() + self._changed_within([*moved, *arrays])

    def restore(self) -> None:
        super().restore()
        for storage, before in self._copies.values():
            if not torch.equal(as_bytes(storage), as_bytes(before)):  # it may be read-only
                if storage.nbytes() != before.nbytes():
                    storage.resize_(before.nbytes())
                storage.copy_(before)
        for tensor, view in self._views:
            if tensor_key(tensor) != tensor_key(view):
                tensor.data = view
        for array, contents in self._arrays:
            if array.shape == contents.shape and array.tobytes() != contents.tobytes():
                np.copyto(array, contents)
        for generator, state in self._generators:
            generator.set_state(state)

    def as_it_is(self, also: Sequence[torch.Tensor] = ()) -> Snapshot:
        """A snapshot, taken now, of all that `restore` would change, and of `also`, if new."""
        now = copy.copy(self)
        now._held = [(holder, holder.contents()) for holder, _ in self._held]
        now._views = [(tensor, tensor.detach()) for tensor, _ in self._views]
        now._copies = {key: (x, x.clone()) for key, (x, _) in self._copies.items()}
        now._arrays = [(array, array.copy()) for array, _ in self._arrays]
        now._generators = [(x, x.get_state()) for x, _ in self._generators]
        known = {storage_key(tensor) for tensor in self.tensors} if also else ()
        for tensor in also:
            if storage_key(tensor) not in known:
                now.keep(tensor)
        return now


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Watcher(TorchDispatchMode):
    """Has snapshots keep each tensor that is older than the call, before an op writes to it."""

    supports_higher_order_operators = True

    def __init__(self, snapshots: list[Snapshot]) -> None:
        super().__init__()
        self._snapshots, self._new = snapshots, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if schema is not None and schema.is_mutable:
            given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
            written = [given.get(a.name) for a in schema.arguments if a.is_write]
            for tensor in filter(has_memory, pytree.tree_leaves(written)):
                if storage_key(tensor) not in self._new:
                    for snapshot in self._snapshots:
                        snapshot.keep(tensor)
                        snapshot.written.add(storage_key(tensor))
        result = func(*args, **kwargs)
        operands = set(map(storage_key, filter(has_memory, pytree.tree_leaves((args, kwargs)))))
        for tensor in filter(has_memory, result if isinstance(result, tuple | list) else [result]):
            if storage_key(tensor) not in operands:
                self._new.add(storage_key(tensor))
                # In a graph `empty` gives zeros, and constant folding hides where they came from.
                if schema is not None and _EMPTY.match(schema.name):
                    as_bytes(tensor.untyped_storage()).zero_()
            if getattr(func, "overloadpacket", None) in _ZEROS:
                self._snapshots[0].zeroed[storage_key(tensor)] = tensor.untyped_storage()
        return result
