"""Finds the data files that come with the lab."""

from __future__ import annotations

from pathlib import Path

from .errors import LabError, suggest
from .files import bundled


def data_file(name: str) -> Path:
    """The path of a file that comes with the lab, such as "h100-align.csv"."""
    folder = bundled("data")
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    if name not in names:
        raise LabError(f"The lab comes with no data file {name!r}.{suggest(name, names)}")
    return folder / name
