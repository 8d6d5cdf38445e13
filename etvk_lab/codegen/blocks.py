"""Uniform blocks and push constants whose numbers follow from a call's sizes."""

from __future__ import annotations

import enum
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy

from ..base import sizes
from ..base.sizes import Size


class Recorded(enum.Enum):
    """A number that is known only when a dispatch is recorded."""

    TAG = 1
    """Tells the host which dispatch reported a fault."""
    FIRST_GROUP_X, FIRST_GROUP_Y, FIRST_GROUP_Z = range(2, 5)


FIRST_GROUP = (Recorded.FIRST_GROUP_X, Recorded.FIRST_GROUP_Y, Recorded.FIRST_GROUP_Z)
"""Where a slice of a launch starts."""


class Field(NamedTuple):
    offset: int
    type: str
    """One of "int", "uint", "float" and "bool", which all take four bytes."""
    value: Size | float | Recorded


def word(kind: str, number: float) -> bytes:
    """A number as GLSL stores it. Integers wrap, as they would in a cast."""
    if kind == "float":
        with np.errstate(over="ignore"):
            return np.float32(number).tobytes()
    return struct.pack("I", bool(number) if kind == "bool" else int(number) % 2**32)


@dataclass(frozen=True)
class Block:
    length: int
    fields: tuple[Field, ...]

    @property
    def symbols(self) -> set[sizes.Bounded]:
        return sizes.symbols_in(*(field.value for field in self.fields))

    def pack(self, numbers: Mapping[Any, int]) -> bytes:
        """The block's bytes. `numbers` has each symbol's value by name, and each `Recorded`."""
        data = bytearray(self.length)
        for offset, kind, value in self.fields:
            if isinstance(value, Recorded):
                value = numbers[value]
            elif isinstance(value, sympy.Symbol):
                value = numbers[value.name]
            elif isinstance(value, sympy.Basic) and value.is_integer:
                value = sizes.evaluate(value, numbers)
            elif isinstance(value, sympy.Basic):  # such as 1 / S
                known = {symbol: numbers[symbol.name] for symbol in sizes.symbols_in(value)}
                number = sympy.sympify(sizes.substitute(value, known))
                value = float(number) if number.is_real else float("nan")
            data[offset : offset + 4] = word(kind, value)
        return bytes(data)
