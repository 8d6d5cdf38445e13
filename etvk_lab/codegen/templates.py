"""Renders the templates in `shaders/`, so that a compiler's error names the file and its line."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import jinja2

from ..base.files import bundled
from ..base.sizes import largest
from . import glsl

SHADERS = bundled("shaders")
_MARK = re.compile(r"\0([^\0]*):(\d+)\0")


class _MarkingLoader(jinja2.FileSystemLoader):
    """Starts each line of GLSL with its file and number, which survive loops and includes."""

    def get_source(
        self, environment: jinja2.Environment, template: str
    ) -> tuple[str, str, Callable[[], bool]]:
        text, path, is_current = super().get_source(environment, template)
        lines = [
            line if line.lstrip().startswith(("{%", "{#")) else f"\0{template}:{number}\0{line}"
            for number, line in enumerate(text.splitlines(keepends=True), 1)
        ]
        return "".join(lines), path, is_current


_environment = jinja2.Environment(
    loader=_MarkingLoader(SHADERS),
    undefined=jinja2.StrictUndefined,
    finalize=glsl.literal,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.globals["largest"] = largest


def render(file: str, context: dict[str, Any]) -> str:
    """A template's GLSL, with a `#line` wherever the compiler's own count would go astray."""
    lines: list[str] = []
    counted: tuple[str, int] | None = None  # where the compiler takes the next line to be
    skippable = False  # whether an #if may have hidden a #line from the compiler
    depth = 0
    for marked in _environment.get_template(file).render(context).splitlines():
        mark, line = _MARK.match(marked), _MARK.sub("", marked)
        if line.startswith("#line"):
            counted = None
        elif mark and line.strip() and counted != (mark[1], int(mark[2])):
            counted, skippable = (mark[1], int(mark[2])), skippable or depth > 0
            lines.append(f'#line {mark[2]} "{mark[1]}"')
        lines.append(line)
        counted = counted and (counted[0], counted[1] + 1)
        depth += line.startswith("#if") - line.startswith("#endif")
        if skippable and line.startswith(("#el", "#endif")):
            counted, skippable = None, depth > 0
    return "\n".join([*lines, ""])


def without_comments(code: str) -> str:
    """What is left to search for names, once comments and `#line` directives are gone."""
    return re.sub(r"//[^\n]*|/\*.*?\*/|^#line [^\n]*", "", code, flags=re.DOTALL | re.MULTILINE)
