"""Loads the widgets' scripts and styles. There is no build step."""

from __future__ import annotations

import re
from pathlib import Path

_LOCAL_IMPORT = re.compile(r'^import [^;]* from "\.[^"]+";\n', re.MULTILINE)


def script(*paths: Path) -> str:
    """The shared ES modules and a widget's own, joined into the one that anywidget takes."""
    modules = (*map(Path(__file__).with_name, ("dom.js", "shared.js")), *paths)
    return "\n".join(_LOCAL_IMPORT.sub("", path.read_text(encoding="utf-8")) for path in modules)


def styles(*paths: Path) -> str:
    """The shared stylesheet, and then a widget's own."""
    sheets = (Path(__file__).with_name("shared.css"), *paths)
    return "\n".join(path.read_text(encoding="utf-8") for path in sheets)
