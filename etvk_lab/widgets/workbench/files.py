"""The files that a Workbench saves, and offers to open."""

from __future__ import annotations

import os

from ...base.errors import LabError
from ...base.files import Location, user_path
from ...etvk.pte.to_pte import write_pte
from ..base import Payload
from . import edits
from .setups import Setup

DUMP_SUFFIXES = (".etdp", ".etdump")
SUFFIXES = (".etvk", ".pte", ".pt2", ".ptd", *DUMP_SUFFIXES)


def save(setup: Setup, path: Location, overwrite: bool) -> list[Warning]:
    """Gives what did not take effect in an export."""
    file = user_path(path)
    if file.suffix not in (".etvk", ".pte"):
        raise LabError(f"A saved graph's name ends in .etvk or .pte; got {file.name!r}.")
    if os.path.lexists(file) and not overwrite:
        raise LabError(f"{path} exists. Choose another name, or pass overwrite=True.")
    if file.suffix == ".pte":  # the Workbench's own device and staged attention are no news
        return write_pte(setup.graph, file, {"attention": "auto", "device": None})
    twin = edits.with_options(setup.graph, setup.graph.options)
    twin.saved_sizes = dict(setup.sizes)
    twin.save(file)
    return []


def listing(folder: str) -> list[Payload]:
    """The model files in a folder, and then its folders."""
    try:
        paths = sorted(user_path(folder).iterdir(), key=lambda path: (path.is_dir(), path))
        return [
            {"name": path.name, "folder": path.is_dir()}
            for path in paths
            if not path.name.startswith(".") and (path.suffix in SUFFIXES or path.is_dir())
        ]
    except OSError as error:
        raise LabError(f"Cannot list {folder}: {error.strerror}.") from error
