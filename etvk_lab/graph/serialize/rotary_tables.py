"""Recognises a rotary table, so that a script can compute it and need not hold it."""

from __future__ import annotations

import torch

_FITTED_ROWS, _STEPS = 4096, 8


def table_code(data: torch.Tensor) -> str | None:
    """Code for the tensor, if each of its columns is cos(t f) or sin(t f) of the row t."""
    rows = next((length for length in data.shape if length > 1), 1)
    if not data.is_floating_point() or data.numel() <= rows:
        return None
    table = data.reshape(rows, -1)[:_FITTED_ROWS]
    is_sine = table[0] == 0
    if not (is_sine | (table[0] == 1)).all() or not table[1:].diff(dim=0).any():
        return None
    table, phases = table.double(), is_sine.double() * torch.pi / 2
    positions = torch.arange(len(table), dtype=table.dtype)[:, None]
    frequencies = torch.where(is_sine, table[1].asin(), table[1].acos())
    # The second row gives a rough frequency. Least squares on ever more rows make it exact.
    for count in (2**power for power in range(2, len(table).bit_length() + 1)):
        frequencies = frequencies.clamp(min=0.1 / count)  # at 0, a cosine has no slope to follow
        for _ in range(_STEPS):
            angles = positions[:count] * frequencies - phases
            slopes, misses = -positions[:count] * angles.sin(), table[:count] - angles.cos()
            frequencies += (slopes * misses).sum(0) / slopes.square().sum(0).clamp(min=1e-30)
    tolerance = max(1e-3, 2 * torch.finfo(data.dtype).eps)
    if not ((positions * frequencies - phases).cos() - table).abs().max() <= tolerance:
        return None
    listed = ", ".join(f"{frequency:.8g}" for frequency in frequencies.tolist())
    code = f"torch.arange({rows}.0).outer(torch.tensor([{listed}]))"
    if is_sine.any() and not is_sine.all():
        code = f"({code} - torch.pi / 2 * torch.tensor({is_sine.int().tolist()}))"
    function = "sin" if is_sine.all() else "cos"
    return f"{code}.{function}().view({list(data.shape)}).to({data.dtype})"
