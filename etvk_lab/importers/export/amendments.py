"""Calls that export gets wrong, restated in a form that it gets right."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MASKED_SELECTS = (torch.masked_select, torch.Tensor.masked_select)
_UNIQUES = (
    *(torch.unique, torch.Tensor.unique),
    *(torch.unique_consecutive, torch.Tensor.unique_consecutive),
)


class AmendedCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # It bounds the result by the input's length, though the mask may be the larger.
        if func in _MASKED_SELECTS and "out" not in kwargs:
            given = dict(zip(("input", "mask"), args, strict=False)) | kwargs
            return func(*torch.broadcast_tensors(given["input"], given["mask"]))
        # With dim=-1, it gives the result too many dims.
        if func in _UNIQUES and kwargs.get("dim") == -1:
            kwargs = kwargs | {"dim": args[0].dim() - 1}
        # It loses track of `.data`. With gradients off, the tensor itself serves.
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        return func(*args, **kwargs)
