"""The Python objects that a model can reach, and the places in them that hold other objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

ROOT = "_model"
MISSING: Any = object()
SMALL_BYTES = 1 << 16
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
SEQUENCES = (list, collections.deque, set, bytearray)
CACHED = type(functools.cache(len))

INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
# Their objects hold no state of a model's, and other threads may be changing them.
_STATELESS = {
    *("builtins", "abc", "typing", "types", "enum", "dataclasses", "functools", "operator"),
    *("inspect", "contextlib", "weakref", "logging", "thread", "os", "pathlib", "re", "numbers"),
    *("fractions", "decimal", "datetime", "etvk_lab", "torch", "numpy", "sympy", "matplotlib"),
    *("tqdm", "pytest", "IPython", "ipykernel", "ipywidgets", "traitlets"),
}
_OPAQUE = {name.lstrip("_") for name in (*sys.stdlib_module_names, "pandas")}
_OPAQUE -= {*_STATELESS, "argparse", "collections"}
_OPEN = (
    torch.nn.Module,
    torch.Tensor,
    torch.optim.Optimizer,
    torch.distributions.Distribution,
    types.SimpleNamespace,
    threading.local,
)
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_CHANGING = (Iterator, torch.Generator, memoryview, *_WEAK)


class Holder(NamedTuple):
    """A dict, a list, a closure's cell, a class or an object's slots, seen as a mapping."""

    name: str
    thing: Any
    keys: Any = None
    """Limits it to some entries, as of a function's globals."""
    form: str = "{}.{}"

    def label(self, key: Any) -> str:
        return self.form.format(self.name, key).removeprefix(".")

    def contents(self) -> dict[Any, Any]:
        thing, found = self.thing, {}
        if self.keys is None:
            table = vars(thing) if isinstance(thing, type) else thing
            return dict(table.items() if isinstance(table, Mapping) else enumerate(table))
        if isinstance(thing, dict):
            return {key: thing[key] for key in self.keys if key in thing}
        for key in self.keys:
            with contextlib.suppress(AttributeError, ValueError):  # it has no value yet
                found[key] = object.__getattribute__(thing, key)
        return found

    def put(self, key: Any, item: Any) -> None:
        thing = self.thing
        owner: Any = type if isinstance(thing, type) else object  # a frozen class refuses setattr
        assign, delete = owner.__setattr__, owner.__delattr__
        if self.keys is None and isinstance(thing, tuple | set | bytearray):
            return  # it has no entries that could take any object
        if type(thing) is dict or (self.keys is None and owner is object):
            assign, delete = type(thing).__setitem__, type(thing).__delitem__
        delete(thing, key) if item is MISSING else assign(thing, key, item)

    def refill(self, contents: dict[Any, Any]) -> None:
        thing, now = self.thing, self.contents()
        if self.keys is None and isinstance(thing, SEQUENCES):
            thing.clear()
            (thing.update if isinstance(thing, set) else thing.extend)(contents.values())
            return
        for key in (*(now.keys() - contents.keys()), *contents):
            if now.get(key, MISSING) is not contents.get(key, MISSING):
                self.put(key, contents.get(key, MISSING))
        if isinstance(thing, dict) and list(self.contents()) != list(contents):
            for key in contents:
                thing[key] = thing.pop(key)


class Place(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.label(self.key)

    def put(self, item: Any) -> None:
        self.holder.put(self.key, item)


def is_opaque(item: Any, arrays: bool = False) -> bool:
    """Whether it could change unseen, as an iterator, a queue or a random generator could.

    With `arrays`, those count too that are too large to copy on the chance that they change.
    """
    if isinstance(item, (*PLAIN, *_OPEN, type, dict, list, collections.deque)):
        return False
    if isinstance(item, np.ndarray):
        return item.dtype.hasobject or (arrays and item.nbytes > SMALL_BYTES)
    if isinstance(item, tuple | set):  # what they hold cannot be replaced by itself
        return any(is_opaque(each, arrays) for each in item)
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
        return isinstance(item.__self__, (dict, *SEQUENCES)) or is_opaque(item.__self__, arrays)
    if isinstance(item, types.MethodType | functools.partial):
        return any(is_opaque(part, arrays) for _, part in _parts("", item))
    kind = type(item)
    if isinstance(item, _CHANGING) or "numpy.random" in repr(kind):
        return True
    if not (kind.__dictoffset__ or hasattr(kind, "__slots__") or inspect.isdatadescriptor(item)):
        return _package(kind.__module__) not in _STATELESS  # it is compiled
    return any(_package(base.__module__) in _OPAQUE for base in kind.__mro__)


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[Holder, dict[Any, Any]]]:
    """Every holder that can be reached, with its contents. The shortest path gives its name."""
    queue: collections.deque[tuple[str, Any]] = collections.deque(roots.items())
    seen: dict[int, Any] = {}  # it keeps each object, so that no other takes its id
    yield Holder("", roots), dict(roots)
    while queue:
        name, item = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        for holder in _holders("" if name == ROOT else name, item):
            if holder.keys is None:
                seen[id(holder.thing)] = holder.thing
            contents = holder.contents()
            yield holder, contents
            inner = (pair for pair in contents.items() if not isinstance(pair[1], PLAIN))
            queue.extend((holder.label(key), each) for key, each in inner)
        queue.extend(_parts("" if name == ROOT else name, item))


def _holders(name: str, item: Any) -> Iterator[Holder]:
    if isinstance(item, torch.nn.Module):
        # Users write `layer.weight`, and not `layer._parameters['weight']`.
        tables = (vars(item).get(key) for key in ("_parameters", "_buffers", "_modules"))
        yield from (Holder(name, table) for table in tables if type(table) is dict)
    if isinstance(item, (dict, tuple, *SEQUENCES)):
        yield Holder(name, item, form="{}[{!r}]")
    if inspect.isfunction(item):
        code = item.__code__
        for variable, cell in zip(code.co_freevars, item.__closure__ or (), strict=True):
            yield Holder(variable, cell, ["cell_contents"], "{}")
        if not code.co_filename.startswith(INSTALLED) and not is_closed(item.__module__):
            names = _global_names(code)
            yield Holder("", item.__globals__, names)
            for each in names:  # as in `settings.count += 1`
                module = item.__globals__.get(each, sys.modules.get(each))  # it may import it
                if inspect.ismodule(module) and _is_users(module.__name__):
                    yield Holder(each, vars(module), names)
            yield Holder(name or item.__name__, item, ["__defaults__", "__kwdefaults__"])
            yield Holder(name, vars(item))
    elif isinstance(item, type):
        if _is_users(item.__module__):
            yield Holder(item.__name__, item)
    elif inspect.ismodule(item) and _is_users(item.__name__):
        yield Holder(name, vars(item), [k for k, x in vars(item).items() if isinstance(x, PLAIN)])
    elif isinstance(item, _OPEN) or not is_closed(type(item).__module__):
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            yield Holder(name, attributes)
        if hasattr(type(item), "__slots__"):
            members = (pair for kind in type(item).__mro__[:-1] for pair in vars(kind).items())
            yield Holder(name, item, [key for key, m in members if inspect.ismemberdescriptor(m)])


def _parts(name: str, item: Any) -> list[tuple[str, Any]]:
    """What an object leads to by links that cannot change."""
    if inspect.ismethod(item):
        return [(name, item.__self__), (name, item.__func__)]
    if isinstance(item, functools.partial):
        return [(name, item.func), (f"{name}.args", item.args), (name, item.keywords)]
    if isinstance(item, CACHED):  # it may fill up unseen, but what it has returned is watched
        held = [x for x in gc.get_referents(item) if x is not vars(item)]
        *_, cache = (x for x in held if type(x) is dict)
        return [(f"{name}()", x) for x in (*held, *cache.values()) if x is not cache]
    if isinstance(item, types.MappingProxyType):
        return [(name, mapping) for mapping in gc.get_referents(item)]
    if isinstance(item, staticmethod | classmethod | property):
        return [(name, item.fget if isinstance(item, property) else item.__func__)]
    if isinstance(item, type):
        return [(base.__name__, base) for base in item.__bases__]
    return [(type(item).__name__, type(item))]


def _global_names(code: types.CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    names = (*code.co_names, *(name for item in inner for name in _global_names(item)))
    return list(dict.fromkeys(names))


def _package(module: object) -> str:
    return str(module).partition(".")[0].lstrip("_")


def is_closed(module: object) -> bool:
    return _package(module) in _STATELESS or _package(module) in _OPAQUE


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not is_closed(module) and not file.startswith(INSTALLED)
