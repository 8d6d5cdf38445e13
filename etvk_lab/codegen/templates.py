"""Renders the templates in `shaders/`, so that a compiler's error names the file and its line."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any

import jinja2

from ..base.errors import LabError
from ..base.files import bundled
from ..base.sizes import largest
from . import glsl

SHADERS = bundled("shaders")
Replacements = tuple[tuple[str, str], ...]
"""The name and text of each file that stands in for one in `shaders/`."""
_MARK = re.compile(r"\0([^\0]*):(\d+)\0")


class _MarkingLoader(jinja2.FileSystemLoader):
    """Starts each line of GLSL with its file and number, which survive loops and includes."""

    def __init__(self, replacements: Replacements) -> None:
        super().__init__(SHADERS)
        self._replacements = dict(replacements)

    def get_source(
        self, environment: jinja2.Environment, template: str
    ) -> tuple[str, str, Callable[[], bool]]:
        if template in self._replacements:
            text, path, is_current = self._replacements[template], template, lambda: True
        else:
            text, path, is_current = super().get_source(environment, template)
        lines = [
            line if line.lstrip().startswith(("{%", "{#")) else f"\0{template}:{number}\0{line}"
            for number, line in enumerate(text.splitlines(keepends=True), 1)
        ]
        return "".join(lines), path, is_current


@functools.lru_cache(maxsize=16)
def _environment(replacements: Replacements) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_MarkingLoader(replacements),
        undefined=jinja2.StrictUndefined,
        finalize=glsl.literal,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["largest"] = largest
    return environment


def _expanded(file: str, context: dict[str, Any], replacements: Replacements) -> str:
    try:
        return _environment(replacements).get_template(file).render(context)
    except Exception as error:  # an edited template can fail in any way that Python can
        own = dict(replacements)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
        if not frames:
            raise
        place = f"{frames[-1].filename}, line {frames[-1].lineno}"
        raise LabError(f"{place}: {type(error).__name__}: {error}") from None


def render(file: str, context: dict[str, Any], replacements: Replacements = ()) -> str:
    """A template's GLSL, with a `#line` wherever the compiler's own count would go astray."""
    lines: list[str] = []
    counted: tuple[str, int] | None = None  # where the compiler takes the next line to be
    skippable = False  # whether an #if may have hidden a #line from the compiler
    depth = 0
    for marked in _expanded(file, context, replacements).splitlines():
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


@functools.cache
def words_in(file: str) -> frozenset[str]:
    """The names that one of the library's files mentions, or that those which it includes do."""
    code = without_comments((SHADERS / file).read_text(encoding="utf-8"))
    included = map(words_in, re.findall(r'{% include "(.*?)"', code))
    return frozenset(re.findall(r"\w+", code)).union(*included)
