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
from torch.utils import _pytree as pytree

from ..errors import LabError
from ..graph.graph import as_tensor

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ROOT = "_model"


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray | np.integer) or type(leaf) is int


def tensor_key(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements in the same memory, as tied weights are."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class FlatModule(torch.nn.Module):
    """Calls `model` as the example does, with other tensors and ints in the example's places."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        super().__init__()
        if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
            raise LabError(
                f"trace takes a module or a function written in Python; got {model!r:.80}. "
                "lab.load opens files."
            )
        captured = _captured(model)
        # As children, the modules keep their weights' names, and their buffers can be state.
        for name, item in captured.items():
            if isinstance(item, torch.nn.Module):
                self._modules[name if not hasattr(self, name) else f"{name}_"] = item
        arguments, self._by_keyword = _named_arguments(model, example)
        inputs, names = [], []
        for path, leaf in pytree.tree_leaves_with_path(arguments):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            if is_input(leaf):
                names.append(name)
                inputs.append(_own_copy(leaf, name))
            elif list(_results(leaf, tensors_only=True)):
                raise LabError(
                    f"The example {name!r} is a {type(leaf).__name__} with tensors inside. "
                    "Trace a function that takes those tensors and builds it."
                )
        # Export inspects a module's attributes for tensors, and must not find these.
        self._parts = lambda: (model, arguments, inputs, names, captured)

    @property
    def arguments(self) -> dict[str, Any]:
        """The example's arguments, by the names of the model's parameters."""
        return self._parts()[1]

    @property
    def inputs(self) -> list[Any]:
        return self._parts()[2]

    @property
    def input_names(self) -> list[str]:
        return self._parts()[3]

    @property
    def may_be_training(self) -> bool:
        children = list(self.modules())[1:]
        return not children or any(module.training for module in children)

    def tensor_name(self, target: str, data: torch.Tensor) -> str:
        """What the user calls a weight, given what export calls it."""
        for name, item in self._parts()[4].items():
            if isinstance(item, torch.Tensor) and tensor_key(item) == tensor_key(data):
                return name
        return target.removeprefix(f"{_ROOT}.")

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        given = iter(inputs)
        arguments = pytree.tree_map(lambda a: next(given) if is_input(a) else a, self.arguments)
        model = self._parts()[0]
        result = model(**arguments) if self._by_keyword else model(*arguments.values())
        return tuple(_results(result))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what `forward` does to attributes, which could otherwise keep fake tensors."""
        attributes = [vars(module) for module in self.modules()]
        inner = (item for each in attributes for item in each.values())
        containers = [*attributes, *(item for item in inner if isinstance(item, dict | list))]
        copies = list(map(copy.copy, containers))
        try:
            yield
        finally:
            for container, before in zip(containers, copies, strict=True):
                if _identities(container) != _identities(before):
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(before)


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
