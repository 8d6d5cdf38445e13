"""Ways to see what a model does besides giving results: to memory, and to its objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .objects import is_closed
from .snapshot import Snapshot, as_bytes, has_memory, storage_key, storages

# These take only a tensor's shape and dtype.
_FACTORY = re.compile(r"aten::(new_)?(empty|zeros|ones|full)")
# Python would refuse these by itself, but the model may catch that error.
_OPERATORS = ("mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor")


class Watcher(TorchDispatchMode):
    """Has snapshots keep each tensor that is older than the call, before an op writes to it."""

    supports_higher_order_operators = True

    def __init__(self, snapshots: Sequence[Snapshot], varying: set[int]) -> None:
        super().__init__()
        self._snapshots, self._new = snapshots, set[int]()
        self.varying = varying
        """The storages whose elements may differ between calls. What is made of them is added."""
        self.zeroed: dict[int, torch.UntypedStorage] = {}
        """The storages that have been made as zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, written = kwargs or {}, "", []
        if schema := getattr(func, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
            name, written = schema.name, [given.get(a.name) for a in schema.arguments if a.is_write]
        written = list(filter(has_memory, pytree.tree_leaves(written)))
        for snapshot in self._snapshots:
            snapshot.keep(x for x in written if storage_key(x) not in self._new)
            snapshot.written |= storages(written) - self._new
        result = func(*args, **kwargs)
        operands, factory = storages(pytree.tree_leaves((args, kwargs))), _FACTORY.match(name)
        results = filter(has_memory, pytree.tree_leaves(result))
        made = {storage_key(x): x.untyped_storage() for x in results}
        made = {key: storage for key, storage in made.items() if key not in operands}
        self._new |= made.keys()
        self.varying -= made.keys()  # a key may be that of a storage that has been freed
        drawn = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if drawn or not (factory or operands.isdisjoint(self.varying)):
            self.varying |= made.keys() | storages(written)
        if factory and factory[2] == "zeros":
            self.zeroed |= made
        # In a graph `empty` gives zeros, and constant folding hides where they came from.
        for storage in made.values() if factory and factory[2] == "empty" else ():
            as_bytes(storage).zero_()
        return result


class _ReadError(AttributeError, TypeError):
    pass


class StandIn:
    """Can be added to, appended to and printed. Any other use is noted, and raises."""

    reads: list[str]

    @staticmethod
    def named(name: str, reads: list[str]) -> StandIn:
        """The name is its class's, which is all that compiled code says when it refuses one."""
        return type(f"<{name}>", (StandIn,), {"reads": reads})()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks, and libraries ask that of anything
        asker = sys._getframe(1).f_globals.get("__name__")
        return type(self) if is_closed(asker) else self._refuse()

    def _allow(self, *arguments: Any, **keywords: Any) -> StandIn:
        return self

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        self.reads.append(type(self).__name__)
        raise _ReadError(f"{type(self).__name__} was read")

    __add__ = __radd__ = __sub__ = append = appendleft = extend = add = clear = _allow
    put = put_nowait = write = flush = _allow
    __getattr__ = __setattr__ = _refuse

    def __index__(self) -> int:  # `int` and `float` ask too, as for a log's "%d"
        return 0 if sys._getframe(1).f_globals.get("__name__") == "logging" else self._refuse()

    def __format__(self, form: str = "") -> str:
        """Text that can be printed, and that tells if it is examined."""
        examining = ("__eq__", "__ne__", "__getitem__", "endswith")  # a stream uses none of these
        text = type("Text", (str,), dict.fromkeys((*examining, "__hash__"), self._refuse))
        return text(type(self).__name__)

    __str__ = __format__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls()._refuse()


for _method in (
    *("bool", "hash", "array", "call", "len", "iter", "next", "contains"),
    *("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "round", "rsub"),
    *(f"{side}{name}" for side in ("", "r") for name in _OPERATORS),
):
    setattr(StandIn, f"__{_method}__", StandIn._refuse)
