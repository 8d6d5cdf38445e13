"""Paths that users give, writing a file all at once, and the files that come with the package."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import LabError, suggest

if TYPE_CHECKING:
    import pandas as pd

Location = str | os.PathLike[str]

# Files that took long to make, and that a slip of the hand should not replace with another kind.
_PROTECTED = (".pte", ".ptd", ".pt2", ".etvk", ".etdp", ".safetensors", ".npz", ".ipynb")
_FORMULA = re.compile(r"\s*[=+\-@]")


def user_path(path: object) -> Path:
    """A path argument, checked, with `~` as the home folder."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise LabError(f"Expected a path, as text or a Path; got {type(path).__name__}.")
    if not text or "\0" in text:
        raise LabError(f"{text!r} is not a path.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def writing(path: Location, suffix: str) -> Iterator[Path]:
    """Where to write a user's file of the kind `suffix`, such as ".csv".

    If the block fails, what was at `path` stays. A failure to write is a LabError.
    """
    file = user_path(path)
    for named in (file, Path(os.path.realpath(file))):
        kind = named.suffix.lower()
        if kind != suffix and kind in _PROTECTED:
            raise LabError(
                f"Could not save {path}: {named.name} is the name of a {kind} file, which this "
                f"would not be. Use a name that ends in {suffix}."
            )
    try:
        if file.is_char_device() or file.is_fifo():  # such as /dev/stdout
            yield file
        else:
            with replacing(file) as temporary:
                yield temporary
    except OSError as error:
        raise LabError(f"Could not save {path}: {error.strerror or error}.") from error


def write_csv(table: pd.DataFrame, path: Location, float_format: str | None = None) -> None:
    """Write a table without its index, so that a spreadsheet takes no text for a formula."""
    inert = table.copy()
    for name in table.select_dtypes(exclude="number"):
        inert[name] = table[name].map(_as_text)
    with writing(path, ".csv") as file:
        inert.rename(columns=_as_text).to_csv(file, index=False, float_format=float_format)


def _as_text(cell: object) -> object:
    """A leading apostrophe is how spreadsheets mark text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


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
