"""A user's GLSL as text: where it was written, what it mentions, and edits that keep its lines."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.errors import LabError

SOURCE_NUMBER = 2
"""Tells the user's lines from generated ones in the compiler's report."""

Edit = tuple[int, int, str]
NAME = r"(?<![\w.])"
STRING = r'"((?:[^"\\\n]|\\.)*)"'
_CLUSTER_NAMES = {"cluster_sum", "cluster_max", "CLUSTER_ID", "THREAD_IN_CLUSTER", "CLUSTER_SIZE"}


@dataclass(frozen=True)
class Body:
    text: str
    place: str = ""
    """The file or cell in which the text was found."""
    first_line: int = 1

    def __post_init__(self) -> None:
        # A file that Notepad saved starts with a byte-order mark, and `read_text` keeps that.
        object.__setattr__(self, "text", self.text.removeprefix("\ufeff"))

    @classmethod
    def near(cls, text: str, function: Callable[..., Any]) -> Body:
        """Looks for the text in the function's source, as close to the function as it occurs."""
        if not inspect.isfunction(function):
            return cls(text)
        file, line = function.__code__.co_filename, function.__code__.co_firstlineno
        source = "".join(linecache.getlines(file))
        starts = [
            source.count("\n", 0, m.start()) + 1 for m in re.finditer(re.escape(text), source)
        ]
        if not starts:
            return cls(text)
        place = Path(file).name if Path(file).is_file() else "the cell"
        return cls(text, place, min(starts, key=lambda start: abs(start - line)))

    @property
    def code(self) -> str:
        """The text with spaces for its comments and strings."""
        blank, prose = re.compile(r"[^\n]"), rf"//[^\n]*|/\*.*?\*/|{STRING}"
        return re.sub(prose, lambda found: blank.sub(" ", found[0]), self.text, flags=re.S)

    def uses_clusters(self, defined: Collection[str] = ()) -> bool:
        """Whether it needs a name of `include/cluster.glsl` that neither it nor `defined` has."""
        own = {*defined, *re.findall(r"(?:#define|float|int|vec4)\s+(\w+)", self.code)}
        return not (_CLUSTER_NAMES - own).isdisjoint(re.findall(r"\w+", self.code))

    def point_at(self, line: int, message: str) -> str:
        lines = self.text.rstrip().split("\n")
        line = min(max(line, 1), len(lines))
        where = f" (line {self.first_line + line - 1} of {self.place})" if self.place else ""
        shown = range(max(line - 1, 1), line + 1)
        quoted = [
            f"{'>' if n == line else ' '} {n:3} | {lines[n - 1]}"
            for n in shown
            if n == line or lines[n - 1].strip()
        ]
        return "\n".join([f"line {line} of the GLSL{where}: {message}", *quoted])

    def error(self, offset: int, message: str) -> LabError:
        return LabError(self.point_at(self.text.count("\n", 0, offset) + 1, message))


def edited(text: str, edits: Sequence[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def bracketed(code: str, opening: int) -> tuple[int, int]:
    """Where the bracket at `opening` closes, and how many items it holds."""
    depth, commas = 0, 0
    for at in range(opening, len(code)):
        depth += (code[at] in "([") - (code[at] in ")]")
        commas += depth == 1 and code[at] == ","
        if not depth or code[at] == ";":
            return at, commas + bool(code[opening + 1 : at].strip())
    return len(code), commas + 1


def renames(code: str, names: Mapping[str, str]) -> Iterator[Edit]:
    """Gives variables new names. Functions and fields keep theirs."""
    for word in re.finditer(rf"{NAME}\w+\b(?!\s*\()", code):
        if word[0] in names:
            yield word.start(), word.end(), names[word[0]]


def accesses(code: str, tensor: str) -> Iterator[tuple[int, str, int]]:
    """Each call of one of a tensor's accessors: its place, which it is, and how many indices."""
    for call in re.finditer(rf"{NAME}{tensor}_((load|store)4?)\s*\(", code):
        yield call.start(), call[1], bracketed(code, call.end() - 1)[1] - (call[2] == "store")


def has_main(code: str) -> bool:
    return bool(re.search(r"\bvoid\s+main\s*\(", code))


def with_main(text: str) -> tuple[list[str], list[str]]:
    """Bare statements become `main`. Shared memory must be declared outside it, and comes first."""
    start, code = f"#line 1 {SOURCE_NUMBER}", Body(text).code
    if has_main(code):
        return [], [start, text]
    shared, rows = [], text.split("\n")
    for row, line in enumerate(code.split("\n")):
        if found := re.match(r"(\s*shared\s[^;]*;)+", line):
            shared += [f"#line {row + 1} {SOURCE_NUMBER}", found[0]]
            rows[row] = rows[row][found.end() :]
    return shared, ["void main() {", start, *rows, "}"]
