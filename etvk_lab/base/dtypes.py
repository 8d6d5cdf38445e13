"""The dtypes that the lab keeps on a GPU."""

from __future__ import annotations

import torch

FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
HALVES = frozenset({torch.float16, torch.bfloat16})
"""The floats of two bytes. Kernels compute with them in fp32."""
INTEGERS = frozenset({torch.int32, torch.int64, torch.int8, torch.uint8})
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {torch.bool}

HALF_MAX = 65504.0


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def names(dtypes: frozenset[torch.dtype]) -> str:
    return ", ".join(sorted(map(name, dtypes)))
