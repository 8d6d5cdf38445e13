"""Links the functions of `include/prelude.glsl` into the shaders that call them."""

from __future__ import annotations

import functools
import re

from .templates import SHADERS, Replacements, without_comments

_FILE = "include/prelude.glsl"
# A definition starts in the first column, and takes along the comment just above it.
_DEFINITION = re.compile(r"^(?://.*\n)*(?:#define|\w+) (\w+)\(", re.MULTILINE)


def definitions(text: str) -> dict[str, str]:
    """The text of each function or macro by name, overloads together, in the file's order."""
    found: dict[str, str] = {}
    starts = list(_DEFINITION.finditer(text))
    for start, end in zip(starts, [*(m.start() for m in starts[1:]), len(text)], strict=True):
        line = text.count("\n", 0, start.start()) + 1
        definition = f'#line {line} "{_FILE}"\n{text[start.start() : end].rstrip()}\n'
        found[start[1]] = found.get(start[1], "") + definition
    return found


@functools.lru_cache(maxsize=16)
def _library(replacement: str | None = None) -> dict[str, str]:
    return definitions(replacement or (SHADERS / _FILE).read_text(encoding="utf-8"))


def signatures() -> dict[str, list[str]]:
    """How each function may be called."""
    return {name: re.findall(r"^\w+ \w+\(.*?\)", text, re.M) for name, text in _library().items()}


def link(code: str, replacements: Replacements = ()) -> str:
    """The definitions that `code` calls and does not have itself, and those that they call."""
    needed: list[str] = []
    for name, text in reversed(_library(dict(replacements).get(_FILE)).items()):
        called = name in code and re.search(rf"\b{name}\s*\(", code)  # the first is far quicker
        if called and not re.search(rf"^\w+ {name}\s*\(", code, re.M):
            if re.search(rf"\bvec4\s+{name}\s*\(", code):
                text = re.sub(rf"^vec4 {name}\(.*}}$", "", text, flags=re.M)
            needed.insert(0, text)
            code += re.sub(rf"^\w+ {name}\(", "", without_comments(text), flags=re.M)
    return "\n".join(needed)
