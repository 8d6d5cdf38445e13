"""The folder that `shaders=` names, whose files replace the library's shaders."""

from __future__ import annotations

import contextlib
import re
import warnings
from pathlib import Path

from ..base.errors import LabError, suggest
from ..base.files import user_path, writing
from ..codegen.templates import SHADERS, Replacements


def _shaders_in(folder: Path) -> dict[str, Path]:
    files = (*folder.glob("*.glsl"), *folder.glob("include/*.glsl"))
    visible = (file for file in sorted(files) if not file.name.startswith("."))
    return {file.relative_to(folder).as_posix(): file for file in visible}


def editable_copy(source: str, folder: str) -> Path:
    """The file in `folder` that replaces the body of a whole shader. A missing one is copied."""
    bodies = re.findall(r'^#line \d+ "(\w+\.glsl)"', source, re.MULTILINE)
    if not bodies:
        raise LabError("This is a custom op's shader. Edit it where the op is defined.")
    file = user_path(folder) / bodies[-1]
    if not file.exists():
        with contextlib.suppress(OSError):  # writing the file then says what is wrong
            file.parent.mkdir(parents=True)
        with writing(file, ".glsl") as temporary:
            temporary.write_bytes((SHADERS / file.name).read_bytes())
    return file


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
