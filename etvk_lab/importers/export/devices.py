"""A model that lives on an accelerator is traced, and called for its right answers, on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .snapshot import has_memory, storage_key

_CPU = torch.device("cpu")


def is_elsewhere(item: Any) -> bool:
    return has_memory(item) and not item.is_cpu


@contextlib.contextmanager
def moved_to_cpu(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Each stays the object that it is, wherever it is held, and shares memory as it did."""
    originals = {id(x): (x, x.detach()) for x in tensors if is_elsewhere(x)}.values()
    copies: dict[int, torch.UntypedStorage] = {}
    try:
        for tensor, original in originals:
            if (key := storage_key(original)) not in copies:
                copies[key] = original.untyped_storage().cpu()
            view = copies[key], original.storage_offset(), original.shape, original.stride()
            tensor.data = torch.empty(0, dtype=original.dtype, device=_CPU).set_(*view)
        yield
    finally:
        for tensor, original in originals:
            tensor.data = original


class OnCpu(TorchFunctionMode):
    """Whatever device the model's code names, its tensors are made on the CPU and stay there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.cpu, args[:1], {}
        if func is torch.Tensor.to and args[1:] and type(args[1]) in (str, int):
            args = (args[0], _CPU, *args[2:])
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": _CPU}
        args = tuple(_CPU if isinstance(item, torch.device) else item for item in args)
        if any(map(is_elsewhere, pytree.tree_leaves((args, kwargs)))):  # tracing cannot reach it
            args, kwargs = pytree.tree_map_only(is_elsewhere, torch.Tensor.cpu, (args, kwargs))
        return func(*args, **kwargs or {})
