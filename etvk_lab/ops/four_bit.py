"""ET-VK's 4-bit weights: bytes [N, K / 2], low half first, and scales [K / group, N]."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_BLOCK_ELEMENTS = 1 << 18  # few enough to stay in a core's cache
# The levels to try for a group's largest value. Beyond -8 it is clipped, and the rest get finer.
_LEVELS = (-8.0, -8.5, -9.0, -7.5, 7.0)


def dequantize_4bit(weights: torch.Tensor, scales: torch.Tensor, group_size: int) -> torch.Tensor:
    """The floats [N, K] that these bytes and scales stand for."""
    values = torch.stack((weights & 15, weights >> 4), -1).flatten(-2).float() - 8
    return values * scales.T.repeat_interleave(group_size, -1)[:, : values.shape[1]]


def for_row_blocks(work: Callable[[slice], None], rows: int, columns: int) -> None:
    """Call `work` on each block of a matrix's rows, with as many threads as PyTorch may use."""
    step = max(_BLOCK_ELEMENTS // max(columns, 1), 1)
    blocks = [slice(start, start + step) for start in range(0, rows, step)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(work, blocks))


def quantize_4bit(weights: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `dequantize_4bit`, with each group's scale searched for the least error."""
    # NumPy, because each of its calls stays on the thread that makes it.
    matrix = weights.detach().float().numpy()
    rows, columns = matrix.shape
    packed = np.empty((rows, columns // 2), np.uint8)
    scales = np.empty((rows, columns // group_size), np.float32)

    def quantize(block: slice) -> None:
        # A group is a column here, so that every step runs along long rows.
        groups = matrix[block].reshape(-1, group_size).T.copy()
        with np.errstate(all="ignore"):  # a weight that is not finite shows in its scale
            best = _best_scales(groups)
            levels = _nearest_levels(groups, best, out=groups)
            levels += 8
            values = levels.astype(np.uint8).T.reshape(-1, columns)
        packed[block] = values[:, 0::2] | values[:, 1::2] << 4
        scales[block] = best.reshape(len(values), -1)

    for_row_blocks(quantize, rows, columns)
    return torch.from_numpy(packed), torch.from_numpy(scales).T.contiguous().to(weights.dtype)


def _nearest_levels(groups: np.ndarray, scales: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.divide(groups, scales, out=out)
    return np.rint(out, out=out).clip(-8, 7, out=out)


def _best_scales(groups: np.ndarray) -> np.ndarray:
    low, high = groups.min(0), groups.max(0)
    extreme = np.where(high > -low, high, low)
    candidates = np.where(extreme == 0, 1, extreme / np.array(_LEVELS, np.float32)[:, None])
    errors, work = np.empty_like(candidates), np.empty_like(groups)
    for scales, error in zip(candidates, errors, strict=True):
        _nearest_levels(groups, scales, out=work)
        work *= scales
        work -= groups
        np.einsum("kg,kg->g", work, work, out=error)
    return np.take_along_axis(candidates, errors.argmin(0)[None], 0)[0]
