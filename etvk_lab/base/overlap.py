"""Whether two tensors have any memory in common."""

from __future__ import annotations

import numpy as np
import torch


def overlaps(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exact, so two columns of one matrix do not overlap."""
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if max(start, other_start) >= min(end, other_end) or not first.is_cpu or not second.is_cpu:
        return False
    return np.shares_memory(_as_array(first), _as_array(second))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((length - 1) * step for length, step in steps) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + count * tensor.itemsize


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """Its bytes, since NumPy lacks some of PyTorch's dtypes."""
    size = tensor.itemsize
    shape, steps = (*tensor.shape, size), (*(step * size for step in tensor.stride()), 1)
    memory = torch.empty(0, dtype=torch.uint8)
    return memory.set_(
        tensor.untyped_storage(), tensor.storage_offset() * size, shape, steps
    ).numpy()
