"""The numbers with which ET-VK describes a tensor to a shader. Axes count from the width."""

from __future__ import annotations

import re

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Size
from ...codegen.formats import Format

_BUFFER_RANK, _TEXTURE_RANK = 8, 4
_AXIS_MAP = [0, 1, 2, 2]  # width, height and channels lie along x, y and z; batches along z
_BUFFER_METADATA, _TEXTURE_METADATA = 3 * _BUFFER_RANK + 2, 12
_DESCRIPTION = re.compile(
    r"(\w+)_(sizes|meta|layout|strides|dim_order|limits|axis_map|packed_dim|numel)"
)


def _packed_dim(form: Format) -> int:
    return -1 - form.packed_axis


def _widened(numbers: list[Size], rank: int, filler: Size) -> list[Size]:
    if len(numbers) > rank:
        raise LabError(f"it describes {rank} dims, and the tensor has {len(numbers)}.")
    return numbers + [filler] * (rank - len(numbers))


def _sizes(form: Format, rank: int) -> list[Size]:
    return _widened(list(form.shape[::-1]), rank, 1)


def _strides(form: Format, rank: int) -> list[Size]:
    return _widened(list(form.strides[::-1]) or [1], rank, sizes.product(form.shape))


def _dim_order(form: Format, rank: int) -> list[Size]:
    """The axes, from the one whose neighbours are adjacent."""
    fastest = _packed_dim(form) if _packed_dim(form) < len(form.shape) else 0
    return [fastest, *(axis for axis in range(rank) if axis != fastest)]


def _hashed_layout(form: Format) -> int:
    """Four bits each: the dim order or the axis map; the two packed dims; their block sizes."""
    order = _AXIS_MAP if form.is_texture else _dim_order(form, _TEXTURE_RANK)
    packed = _packed_dim(form)
    parts = [*order, packed, 0 if packed else 1, 4 if form.is_texture else 1, 1]
    return sum(part << 4 * place for place, part in enumerate(parts))


def described_tensor(name: str) -> str:
    """The `x` of a variable called `x_sizes`, `x_meta` and so on; "" for any other."""
    found = _DESCRIPTION.fullmatch(name)
    return found[1] if found else ""


def describe(form: Format, name: str, count: int) -> list[Size]:
    """What a shader's variable of this name, which holds `count` numbers, says of a tensor."""
    numel = sizes.product(form.shape)
    name = name.removeprefix(described_tensor(name))  # a tensor may itself be called `strides`
    if count == _BUFFER_METADATA:
        rows = (part(form, _BUFFER_RANK) for part in (_sizes, _dim_order, _strides))
        return [*(number for row in rows for number in row), len(form.shape), numel]
    if count == _TEXTURE_METADATA:
        return [*_sizes(form, _TEXTURE_RANK), *form.extents, *_AXIS_MAP, _packed_dim(form)]
    if count in (3, 4) and "limits" in name:
        return [*form.extents, 1][:count]
    if count == 4 and "axis_map" in name:
        return list(_AXIS_MAP)
    if count == 4:
        part = _strides if "strides" in name else _dim_order if "dim_order" in name else _sizes
        return part(form, _TEXTURE_RANK)
    if count == 1 and "packed_dim" in name:
        return [_packed_dim(form)]
    if count == 1 and "numel" in name:
        return [numel]
    if count == 1 and "layout" in name:
        return [_hashed_layout(form)]
    raise LabError(
        "a tensor's name fills a BufferMetadata, a TextureMetadata, an ivec4 of sizes, or a "
        "variable named for a layout, packed_dim, numel, limits, strides, dim_order or axis_map. "
        "For any other, give a function, as in lambda x: x.columns."
    )
