"""Finding the files that come with the package, and writing a file all at once."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from .errors import LabError, suggest


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` if the block ends without an error."""
    path = Path(os.path.realpath(path))  # write through a link, as `open` does
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def bundled(folder: str) -> Path:
    """`shaders`, `notebooks` or `data`: in a wheel's package, or beside a checkout's."""
    inside = Path(__file__).parents[1] / folder
    return inside if inside.is_dir() else inside.parent.with_name(folder)


def data_file(name: str) -> Path:
    """The path of a file that comes with the lab, such as "h100-align.csv"."""
    folder = bundled("data")
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    if name not in names:
        raise LabError(f"The lab comes with no data file {name!r}.{suggest(name, names)}")
    return folder / name
