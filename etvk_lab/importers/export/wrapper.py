"""Gives any model the plainest signature: tensors and ints in, tensors and numbers out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...base.errors import LabError
from ...graph.arguments import as_tensor
from .devices import OnCpu, is_elsewhere
from .guards import recording_branches
from .objects import ROOT, Place
from .snapshot import Change, Structure, has_memory, storage_key, tensor_key

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray | np.integer) or type(leaf) is int


class FlatModel:
    """Calls `model` as the example does, with other tensors and ints in the example's places."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
            raise LabError(
                f"trace takes a module or a function written in Python; got {model!r:.80}. "
                "lab.load opens files."
            )
        self._captured = _captured(model)
        self.arguments, self._by_keyword = _named_arguments(model, example)
        """The example's arguments, by the names of the model's parameters."""
        self.branches: list[Any] = []
        """The conditions on sizes that the model's own code relied on."""
        self.kept: set[str] = set()
        """The places whose reassignment export has turned into a write."""
        self.lost: list[str] = []
        """The other places that changed while export called the model."""
        self.roots = {ROOT: model}
        """All that the model can reach starts from these."""
        self._names: dict[Any, str] = {}
        self._changing: set[str] | None = None
        self._hidden: list[tuple[Place, Any]] = []
        self.inputs: list[Any] = []
        self.input_names: list[str] = []
        self._fixed: list[str] = []
        for path, leaf in pytree.tree_leaves_with_path(self.arguments):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            if is_input(leaf):
                self.input_names.append(name)
                self.inputs.append(_own_copy(leaf, name))
            elif list(results_in(leaf, tensors_only=True)):
                raise LabError(
                    f"The example {name!r} is a {type(leaf).__name__} with tensors inside. Trace a "
                    "function that builds it from tensors, or one that captures it as state."
                )
            else:
                self._fixed.append(pytree.keystr(path) if name in self.roots else name)
                self.roots[self._fixed[-1]] = leaf
        tensors = (x for _, x in Structure(self.roots).places(torch.Tensor))
        elsewhere = any(map(is_elsewhere, (*pytree.tree_leaves(self.arguments), *tensors)))
        self._device = OnCpu if elsewhere else contextlib.nullcontext
        self.module = torch.nn.Module()
        """What export traces. As its children, the user's modules keep their weights' names."""
        self.module.forward = lambda *inputs: self._call(inputs)
        for name, item in self._captured.items():
            if isinstance(item, torch.nn.Module):
                self.module.add_module(f"{name}_" if hasattr(self.module, name) else name, item)

    @property
    def may_be_training(self) -> bool:
        children = list(self.module.modules())[1:]
        return not children or any(module.training for module in children)

    def tensor_name(self, target: str, data: torch.Tensor) -> str:
        """What the user calls a weight, given what export calls it."""
        for name, item in self._captured.items():
            is_dense = isinstance(item, torch.Tensor) and item.layout == torch.strided
            if is_dense and tensor_key(item) == tensor_key(data):
                return name
        if target.startswith("lifted_tensor"):  # export has no name for what is in no module
            return self._names.get(tensor_key(data), target)
        return target.removeprefix(f"{ROOT}.")

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given, fixed, model = iter(inputs), map(self.roots.get, self._fixed), self.roots[ROOT]
        arguments = pytree.tree_map(lambda a: next(given if is_input(a) else fixed), self.arguments)
        with self._device():
            result = model(**arguments) if self._by_keyword else model(*arguments.values())
        return list(results_in(result))

    def prepare(self, changes: Sequence[Change] | None) -> None:
        """Arrange the user's objects for export, given a call's changes if they are known.

        The caller undoes it.
        """
        self._changing = None if changes is None else {change.place.name for change in changes}
        for change in changes or ():
            if change.writes():  # a write must not reach the tensor's other names
                change.place.put(pytree.tree_map_only(torch.Tensor, _unshared, change.old))
        tensors = list(Structure(self.roots).places(torch.Tensor))
        self._names = {tensor_key(x): at.name for at, x in reversed(tensors) if has_memory(x)}
        # Export would keep a quantized weight whole. Given only during the call, it is taken apart
        # by its own code, into ops on plain tensors.
        self._hidden = [(at, x) for at, x in tensors if is_traceable_wrapper_subclass(x)]
        for place, _ in self._hidden:
            place.put(None)

    def _call(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for place, tensor in self._hidden:
            place.put(tensor)
        before = Structure(self.roots)
        try:
            with recording_branches(self.branches):
                results = self.run(inputs)
            changes = before.changes()
            names = [change.place.name for change in changes]
            if self._changing is not None:  # others are export's doing, as in an LSTM's weight list
                changes = [change for change in changes if change.place.name in self._changing]
            outputs, self.kept = _reassignments_as_writes(changes, results)
            self.lost = [name for name in names if name not in self.kept]
            return outputs
        finally:
            before.restore()
            for place, _ in self._hidden:
                place.put(None)


def _reassignments_as_writes(
    changes: Sequence[Change], results: Sequence[Any]
) -> tuple[tuple[Any, ...], set[str]]:
    """Turn `self.h = self.h + x` into a write to `h`, so that it becomes state.

    Gives the results as they were before those writes, and the names of the places that are kept.
    """
    kept = {c.place.name: pairs for c in changes if (pairs := c.writes()) is not None}
    # A new value, or a result, may be another's old value or a view of it.
    writes = [(old, new.clone()) for pairs in kept.values() for old, new in pairs]
    results = [x.clone() if writes and _may_alias(x, writes) else x for x in results]
    for old, new in writes:
        old.copy_(new)
    return tuple(results), set(kept)


def _may_alias(result: object, writes: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
        return False
    # A view of a real tensor is a fake one, which has lost its link to the memory.
    return any(not is_fake(old) or storage_key(result) == storage_key(old) for old, _ in writes)


def _unshared(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _own_copy(leaf: Any, name: str) -> Any:
    """Export would take one tensor given twice for one input, and keep its strides."""
    if isinstance(leaf, int | np.integer):
        return int(leaf)
    if isinstance(leaf, torch.Tensor) and (leaf.is_meta or leaf.layout != torch.strided):
        raise LabError(f"The example {name!r} must be a dense tensor with data.")
    return as_tensor(leaf, f"The example {name!r}").clone(memory_format=torch.contiguous_format)


def _captured(model: Any) -> dict[str, Any]:
    """What the model can reach by name, besides its arguments."""
    if isinstance(model, torch.nn.Module):
        return {ROOT: model}
    if isinstance(model, functools.partial):
        bound = {f"argument{index}": item for index, item in enumerate(model.args)}
        return {**_captured(model.func), **bound, **model.keywords}
    if inspect.ismethod(model):
        return {ROOT: model.__self__}
    function = inspect.unwrap(model)
    if not inspect.isfunction(function):
        return {}
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in code.co_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found


def _named_arguments(model: Any, example: Any) -> tuple[dict[str, Any], bool]:
    """The arguments by name, and whether they are passed by keyword."""
    by_keyword = isinstance(example, Mapping)
    args = () if by_keyword else example if isinstance(example, tuple | list) else (example,)
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except ValueError:  # one of PyTorch's own functions
        signature = inspect.signature(lambda *input, **keywords: None)
    try:
        bound = signature.bind(*args, **(example if by_keyword else {}))
    except TypeError as error:
        raise LabError(
            f"The example inputs do not fit the model's ({', '.join(signature.parameters)}): "
            f"{error}. Give a tuple of arguments, or a dict of keyword arguments."
        ) from None
    if by_keyword:
        return dict(example), True
    named: dict[str, Any] = {}
    for name, argument in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}_{index}": item for index, item in enumerate(argument)}
        else:
            named[name] = argument
    return named, False


def results_in(result: Any, tensors_only: bool = False, seen: Any = frozenset()) -> Iterator[Any]:
    """The tensors and numbers in a result. Of an object such as a cache, its public tensors."""
    if isinstance(result, torch.Tensor) or (isinstance(result, _NUMBERS) and not tensors_only):
        yield result
        return
    if id(result) in seen or callable(result) or inspect.ismodule(result):
        return
    if isinstance(result, Mapping | tuple | list):
        items = result.values() if isinstance(result, Mapping) else result
    else:
        public = getattr(result, "__dict__", {}).items()
        items, tensors_only = [item for name, item in public if not name.startswith("_")], True
    for item in items:
        yield from results_in(item, tensors_only, seen | {id(result)})
