"""`printf` in a user's shader: the GLSL that logs a call's numbers, and the text made from them.

A shader cannot format text. Each call writes one record of words: the dispatch, the format's
number, the thread's place in the launch, and the arguments. The formats travel in the shader's
source, as comments.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

MAX_LINES = 100
HEADER_WORDS, RECORD_WORDS = 5, 32

_CONVERSION = re.compile(r"%%|%([-+ 0#]*\d{0,2}(?:\.\d{1,2})?)(?:v([234]))?([diuxXfeEgG])|%")
_TYPES = {
    **dict.fromkeys("di", ("int", "ivec", np.int32)),
    **dict.fromkeys("uxX", ("uint", "uvec", np.uint32)),
    **dict.fromkeys("feEgG", ("float", "vec", np.float32)),
}
_ESCAPES = {"n": "\n", "t": "\t"}


def macro(number: int, text: str, given: int) -> list[str]:
    """The lines that define `printf_<number>`, for a format that is called with `given` values."""
    conversions = [found for found in _CONVERSION.finditer(text) if found[0] != "%%"]
    if not all(found[3] for found in conversions):
        raise ValueError("printf knows %d, %u, %x, %f, %e and %g, and vectors as in %v4f.")
    if len(conversions) != given:
        raise ValueError(f"the format needs {len(conversions)} values, and gets {given}.")
    words: list[str] = []
    for place, found in enumerate(conversions):
        scalar, vector, _ = _TYPES[found[3]]
        parts = [f"{vector}{found[2]}(a{place})[{i}]" for i in range(int(found[2] or 0))]
        as_word = "floatBitsToUint" if scalar == "float" else "uint"
        words += [f"{as_word}({part})" for part in parts or [f"{scalar}(a{place})"]]
    if len(words) > RECORD_WORDS - HEADER_WORDS:
        raise ValueError(f"one printf can show {RECORD_WORDS - HEADER_WORDS} numbers.")
    stores = "".join(f" print_word(print_at + {at}, {word});" for at, word in enumerate(words))
    parameters = ", ".join(f"a{place}" for place in range(given))
    return [
        f'// printf format: "{text}"',
        f"#define printf_{number}({parameters}) "
        f"do {{ int print_at = print_line({number});{stores} }} while (false)",
    ]


def formats(source: str) -> tuple[str, ...]:
    return tuple(re.findall(r'^\s*// printf format: "(.*)"$', source, re.MULTILINE))


def line(text: str, words: Sequence[int]) -> str:
    """A format, filled in with a record's arguments."""
    remaining = iter(words)

    def shown(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        bits = np.array([next(remaining) for _ in range(int(found[2] or 1))], np.uint32)
        numbers = bits.view(_TYPES[found[3]][2]).tolist()
        return ", ".join(f"%{found[1]}{found[3]}" % number for number in numbers)

    plain = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text)
    return _CONVERSION.sub(shown, plain).removesuffix("\n")
