"""The Python objects that a model can reach, and the places in them that hold other objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

ROOT = "_model"
MISSING: Any = object()

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
# These hold no state of a model's, and other threads may be changing them.
_CLOSED_PACKAGES = {
    *sys.stdlib_module_names,
    *("etvk_lab", "torch", "numpy", "sympy", "pandas", "matplotlib", "tqdm", "_pytest"),
    *("IPython", "ipykernel", "ipywidgets", "traitlets"),
} - {"__main__", "argparse", "collections"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_SEQUENCES = (list, collections.deque, set)


class Holder:
    """A dict, a list, a closure's cell, a class or an object's slots, seen as a mapping.

    `keys` limits it to some entries, as of a function's globals. `form` names an entry.
    """

    def __init__(self, name: str, thing: Any, form: str, keys: Any = None) -> None:
        self.name, self.thing, self._form, self._keys = name, thing, form, keys

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.thing, _SEQUENCES)

    def label(self, key: Any) -> str:
        return self._form.format(self.name, key).removeprefix(".")

    def contents(self) -> dict[Any, Any]:
        thing = self.thing
        if isinstance(thing, (*_SEQUENCES, tuple)):
            return dict(enumerate(thing))
        if self._keys is None:
            return dict(vars(thing) if isinstance(thing, type) else thing)
        if isinstance(thing, dict):
            return {key: thing[key] for key in self._keys if key in thing}
        found = {}
        for key in self._keys:
            with contextlib.suppress(AttributeError, ValueError):  # it has no value yet
                found[key] = object.__getattribute__(thing, key)
        return found

    def put(self, key: Any, item: Any) -> None:
        thing = self.thing
        if isinstance(thing, dict | list | collections.deque):
            if item is MISSING:
                del thing[key]
            else:
                thing[key] = item
            return
        if isinstance(thing, tuple | set):  # it has no entries to assign
            return
        owner: Any = type if isinstance(thing, type) else object  # a frozen class refuses setattr
        if item is MISSING:
            owner.__delattr__(thing, key)
        else:
            owner.__setattr__(thing, key, item)

    def refill(self, contents: dict[Any, Any]) -> None:
        if self.is_sequence:
            self.thing.clear()
            (self.thing.update if isinstance(self.thing, set) else self.thing.extend)(
                contents.values()
            )
            return
        now = self.contents()
        for key in (*(now.keys() - contents.keys()), *contents):
            if now.get(key, MISSING) is not contents.get(key, MISSING):
                self.put(key, contents.get(key, MISSING))


class Place(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.label(self.key)

    def get(self) -> Any:
        return self.holder.contents().get(self.key, MISSING)

    def put(self, item: Any) -> None:
        self.holder.put(self.key, item)


def is_plain(item: object) -> bool:
    return isinstance(item, _PLAIN) or (type(item) is tuple and all(map(is_plain, item)))


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[Holder, dict[Any, Any]]]:
    """Every holder that can be reached, with its contents. The shortest path gives its name."""
    queue, seen = collections.deque(roots.items()), {}
    while queue:
        name, item = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # so that no other object takes its id
        name = "" if name == ROOT else name
        if isinstance(item, torch.nn.Module):
            # Users write `layer.weight`, and not `layer._parameters['weight']`.
            tables = [vars(item).get(key, {}) for key in ("_parameters", "_buffers", "_modules")]
            holders = [Holder(name, table, "{}.{}") for table in tables if type(table) is dict]
            seen |= {id(holder.thing): holder.thing for holder in holders}
        else:
            holders = []
        for holder in (*holders, *_holders(name, item)):
            contents = holder.contents()
            yield holder, contents
            inner = (pair for pair in contents.items() if not isinstance(pair[1], _PLAIN))
            queue.extend((holder.label(key), each) for key, each in inner)
        queue.extend(_parts(name, item))


def _holders(name: str, item: Any) -> Iterator[Holder]:
    if isinstance(item, (dict, tuple, *_SEQUENCES)):
        yield Holder(name, item, "{}[{!r}]")
    elif inspect.isfunction(item):
        code = item.__code__
        for variable, cell in zip(code.co_freevars, item.__closure__ or (), strict=True):
            yield Holder(variable, cell, "{}", ["cell_contents"])
        if not code.co_filename.startswith(_INSTALLED) and not _is_closed(item.__module__):
            names = _global_names(code)
            yield Holder("", item.__globals__, "{}.{}", names)
            for each in names:  # as in `settings.count += 1`
                module = item.__globals__.get(each)
                if inspect.ismodule(module) and _is_users(module.__name__):
                    yield Holder(each, vars(module), "{}.{}", names)
            yield Holder(name, vars(item), "{}.{}")
    elif isinstance(item, type):
        if _is_users(item.__module__):
            yield Holder(item.__name__, item, "{}.{}")
    elif isinstance(item, torch.nn.Module | torch.Tensor | types.SimpleNamespace) or not (
        _is_closed(type(item).__module__)
    ):
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            yield Holder(name, attributes, "{}.{}")
        members = (pair for kind in type(item).__mro__[:-1] for pair in vars(kind).items())
        if hasattr(type(item), "__slots__"):
            slots = [key for key, member in members if inspect.ismemberdescriptor(member)]
            yield Holder(name, item, "{}.{}", slots)


def _parts(name: str, item: Any) -> list[tuple[str, Any]]:
    """What an object leads to by links that cannot change."""
    if inspect.ismethod(item):
        return [(name, item.__self__), (name, item.__func__)]
    if isinstance(item, functools.partial):
        return [(name, item.func), (f"{name}.args", item.args), *item.keywords.items()]
    if inspect.isfunction(item):
        return [(f"{name}.defaults", (item.__defaults__, item.__kwdefaults__))]
    if isinstance(item, type):
        return [(base.__name__, base) for base in item.__bases__]
    return [(type(item).__name__, type(item))]


def _global_names(code: types.CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    names = (*code.co_names, *(name for item in inner for name in _global_names(item)))
    return list(dict.fromkeys(names))


def _is_closed(module: object) -> bool:
    return str(module).partition(".")[0] in _CLOSED_PACKAGES


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not _is_closed(module) and not file.startswith(_INSTALLED)
