"""Uniform blocks and push constants whose numbers follow from a call's sizes."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy

from ..base import sizes
from ..base.sizes import Size


class Field(NamedTuple):
    offset: int
    type: str
    """One of "int", "uint", "float" and "bool", which all take four bytes."""
    value: Size | float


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

    def pack(self, numbers: Mapping[str, int]) -> bytes:
        """The block's bytes. `numbers` has every symbol's value."""
        data = bytearray(self.length)
        for offset, kind, value in self.fields:
            if isinstance(value, sympy.Basic) and value.is_integer:
                value = sizes.evaluate(value, numbers)
            elif isinstance(value, sympy.Basic):  # such as 1 / S
                known = {symbol: numbers[symbol.name] for symbol in sizes.symbols_in(value)}
                number = sympy.sympify(sizes.substitute(value, known))
                value = float(number) if number.is_real else float("nan")
            data[offset : offset + 4] = word(kind, value)
        return bytes(data)
