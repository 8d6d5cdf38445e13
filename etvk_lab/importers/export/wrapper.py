"""Gives any model the plainest signature: tensors and ints in, tensors and numbers out."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ...base.errors import LabError
from ...graph.arguments import as_tensor
from .side_effects import reassignments_as_writes, recording_branches

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ROOT = "_model"
_IN_PLACE = re.compile(r"__i(add|sub|mul|\w*div)__|[a-z]\w*_(\.\w+)?")


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray | np.integer) or type(leaf) is int


def tensor_key(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements in the same memory, as tied weights are."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class FlatModel:
    """Calls `model` as the example does, with other tensors and ints in the example's places."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
            raise LabError(
                f"trace takes a module or a function written in Python; got {model!r:.80}. "
                "lab.load opens files."
            )
        self._model, self._captured, self._backups = model, _captured(model), _Backups()
        self.arguments, self._by_keyword = _named_arguments(model, example)
        """The example's arguments, by the names of the model's parameters."""
        self.branches: list[Any] = []
        """The conditions on sizes that the model's own code relied on."""
        self.inputs: list[Any] = []
        self.input_names: list[str] = []
        for path, leaf in pytree.tree_leaves_with_path(self.arguments):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            if is_input(leaf):
                self.input_names.append(name)
                self.inputs.append(_own_copy(leaf, name))
            elif list(_results(leaf, tensors_only=True)):
                raise LabError(
                    f"The example {name!r} is a {type(leaf).__name__} with tensors inside. Trace a "
                    "function that builds it from tensors, or one that captures it as state."
                )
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
        return target.removeprefix(f"{_ROOT}.")

    def _call(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        given, model = iter(inputs), self._model
        arguments = pytree.tree_map(lambda a: next(given) if is_input(a) else a, self.arguments)
        with self._backups, recording_branches(self.branches), reassignments_as_writes(self.module):
            result = model(**arguments) if self._by_keyword else model(*arguments.values())
        return tuple(_results(result))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what a call does to tensors, and to attributes, which could keep fake tensors."""
        attributes = [vars(module) for module in self.module.modules()]
        inner = (item for each in attributes for item in each.values())
        containers = [*attributes, *(item for item in inner if isinstance(item, dict | list))]
        copies = list(map(copy.copy, containers))
        try:
            yield
        finally:
            self._backups.restore()
            for container, before in zip(containers, copies, strict=True):
                if _identities(container) != _identities(before):
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(before)


class _Backups(TorchFunctionMode):
    """Export really runs arithmetic that involves no fake tensor, such as `counter += 1`."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_real = args and type(args[0]) in (torch.Tensor, torch.nn.Parameter)
        if is_real and id(args[0]) not in self._saved and _IN_PLACE.fullmatch(func.__name__):
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                self._saved[id(args[0])] = args[0], args[0].detach().clone()
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            tensor.detach().copy_(before)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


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
        return {_ROOT: model}
    if isinstance(model, functools.partial):
        bound = {f"argument{index}": item for index, item in enumerate(model.args)}
        return {**_captured(model.func), **bound, **model.keywords}
    if inspect.ismethod(model):
        return {_ROOT: model.__self__}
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


def _results(result: Any, tensors_only: bool = False, seen: Any = frozenset()) -> Iterator[Any]:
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
        yield from _results(item, tensors_only, seen | {id(result)})
