"""The files that a Workbench saves, and offers to open."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...base.errors import LabError
from ...base.files import Location, bundled, user_path
from ...base.text import counted
from ...etvk.pte.to_pte import write_pte
from ...importers.pte import read_whole
from ...importers.pte.files import Call, DelegateCall, ForeignCall
from ..base import Payload
from . import edits
from .setups import Setup

DUMP_SUFFIXES = (".etdp", ".etdump")
SUFFIXES = (".etvk", ".pte", ".pt2", ".ptd", *DUMP_SUFFIXES)


def save(setup: Setup, path: Location, overwrite: bool, /, **cure: Any) -> list[Warning]:
    """Gives what did not take effect in an export. `cure` has more keywords for `to_pte`."""
    file = user_path(path)
    if file.suffix not in (".etvk", ".pte"):
        raise LabError(f"A saved graph's name ends in .etvk or .pte; got {file.name!r}.")
    if os.path.lexists(file) and not overwrite:
        raise LabError(f"{path} exists. Choose another name, or pass overwrite=True.")
    if file.suffix == ".pte":  # the Workbench's own device and staged attention are no news
        return write_pte(setup.graph, file, {"attention": "auto", "device": None, **cure})
    twin = edits.with_options(setup.graph, setup.graph.options)
    twin.saved_sizes = dict(setup.sizes)
    twin.save(file)
    return []


def examples() -> list[Payload]:
    folder = bundled("data")
    found = (path for path in sorted(folder.rglob("*")) if path.suffix in SUFFIXES)
    return [{"name": path.relative_to(folder).as_posix(), "path": str(path)} for path in found]


def delegates(path: Path, data: str | None) -> list[str]:
    """For a `.pte` that mixes Vulkan with other back ends: what each Vulkan delegate holds."""
    calls = read_whole(path, data).body.calls if path.suffix == ".pte" else []
    is_mixed = any(isinstance(call, ForeignCall) for call in calls)
    bodies = [call.body for call in calls if is_mixed and isinstance(call, DelegateCall)]
    names = (
        [call.name.split(".")[1] for call in body.calls if isinstance(call, Call)]
        for body in bodies
    )
    return [f"{counted(len(ops), 'op')}: {', '.join(dict.fromkeys(ops))}" for ops in names]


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
