"""Where each line of a whole shader came from."""

from __future__ import annotations

import re
from typing import NamedTuple

USER_FILE = "the GLSL"
DIRECTIVE = re.compile(r'^[ \t]*#line (\d+)(?: "(.*)"| (\d+))?.*$', re.MULTILINE)
_GENERATED = (
    "",
    "generated accessors",
    *(f"include/{n}.glsl" for n in ("frame", "prelude", "cluster")),
)


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number} of {self.file}"


Listing = dict[int, SourceLine]
"""The lines that a kernel's author wrote, by their numbers in the whole shader."""


def listing(source: str, user_text: str | None = None) -> Listing:
    """`user_text` is the GLSL as the user wrote it, before the lab changed its names."""
    written = dict(enumerate((user_text or "").split("\n"), 1))
    found, file, number = {}, "", 1
    for place, text in enumerate(source.split("\n"), 1):
        if directive := DIRECTIVE.match(text):
            number = int(directive[1])
            file = directive[2] or (USER_FILE if directive[3] else file)
            continue
        if file == USER_FILE and user_text is not None:
            if number in written:
                found[place] = SourceLine(file, number, written[number].rstrip())
        elif file not in _GENERATED:
            found[place] = SourceLine(file, number, text)
        number += 1
    return found
