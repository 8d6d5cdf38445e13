"""Flatbuffers, read in place. A field goes by its number in the schema."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from flatbuffers import encode, number_types, table

BOOL, BYTE, UBYTE = number_types.BoolFlags, number_types.Int8Flags, number_types.Uint8Flags
INT, UINT = number_types.Int32Flags, number_types.Uint32Flags
LONG, ULONG = number_types.Int64Flags, number_types.Uint64Flags
DOUBLE = number_types.Float64Flags


class Damaged(ValueError):
    """The bytes contradict the format."""


READ_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)
"""What reading at a wrong offset, or looking up a wrong number, raises."""


class Table:
    """Tables may share their parts, so a small file could claim endless content. All the tables of
    a buffer therefore draw on one allowance of elements, which a sound file stays far below."""

    __slots__ = ("_allowance", "_table")

    def __init__(self, buffer: memoryview, position: int, allowance: list[int]) -> None:
        self._table, self._allowance = table.Table(buffer, position), allowance

    @classmethod
    def root(cls, buffer: memoryview) -> Table:
        return cls(buffer, encode.Get(UINT.packer_type, buffer, 0), [4 * len(buffer)])

    def _place(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def _child(self, position: int) -> Table:
        return Table(self._table.Bytes, position, self._allowance)

    def _spend(self, count: int) -> None:
        self._allowance[0] -= count
        if self._allowance[0] < 0:
            raise Damaged("it claims more content than it has bytes")

    def number(self, field: int, kind: Any, default: Any = 0) -> Any:
        place = self._place(field)
        return self._table.Get(kind, self._table.Pos + place) if place else default

    def array(self, field: int, kind: Any) -> np.ndarray:
        place = self._place(field)
        return self._table.GetVectorAsNumpy(kind, place) if place else np.empty(0, np.uint8)

    def numbers(self, field: int, kind: Any) -> list[Any]:
        array = self.array(field, kind)
        self._spend(len(array))
        return array.tolist()

    def shorten(self, field: int, length: int) -> None:
        """Cut a vector short, in a buffer that can be written."""
        start = self._table.Vector(self._place(field))
        encode.Write(UINT.packer_type, self._table.Bytes, start - UINT.bytewidth, length)

    def text(self, field: int) -> str:
        array = self.array(field, UBYTE)
        self._spend(len(array))
        return array.tobytes().decode()

    def table(self, field: int) -> Table | None:
        place = self._place(field)
        return self._child(self._table.Indirect(self._table.Pos + place)) if place else None

    def tables(self, field: int) -> list[Table]:
        offsets = self.numbers(field, UINT)
        start = self._table.Vector(self._place(field)) if offsets else 0
        return [self._child(start + 4 * index + offset) for index, offset in enumerate(offsets)]

    def required(self, field: int) -> Table:
        found = self.table(field)
        if found is None:
            raise Damaged("a required table is missing")
        return found

    def union(self, kinds: tuple[str, ...]) -> tuple[str, Table]:
        """The name of the member in a table whose only field is a union, and that member."""
        return ("", *kinds)[self.number(0, UBYTE)], self.required(1)


def part(buffer: memoryview, offset: int, size: int) -> memoryview:
    if offset + size > len(buffer):
        raise Damaged(f"it refers to byte {offset + size:,} of {len(buffer):,}")
    return buffer[offset : offset + size]
