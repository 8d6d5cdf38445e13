"""The folder that `shaders=` names, whose files replace the library's shaders."""

from __future__ import annotations

import warnings
from pathlib import Path

from ..base.errors import LabError, suggest
from ..codegen.templates import SHADERS, Replacements


def _shaders_in(folder: Path) -> dict[str, Path]:
    files = (*folder.glob("*.glsl"), *folder.glob("include/*.glsl"))
    visible = (file for file in sorted(files) if not file.name.startswith("."))
    return {file.relative_to(folder).as_posix(): file for file in visible}


def read_replacements(folder: str) -> Replacements:
    """The files as they are now. Every cache is keyed by their text, so none can hide an edit."""
    if not Path(folder).is_dir():
        raise LabError(f"shaders= names {folder}, which is not a folder.")
    library, texts = _shaders_in(SHADERS), {}
    for name, file in _shaders_in(Path(folder)).items():
        included = f"include/{name}"
        try:
            text = file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise LabError(f"Could not read {file}: {error.strerror}.") from error
        texts[included if included in library else name] = text
    for name in texts.keys() - library.keys():
        if not any(f'"{name}"' in text for text in texts.values()):
            warnings.warn(
                f"{name} in {folder} replaces no shader.{suggest(name, library)}", stacklevel=1
            )
    return tuple(texts.items())
