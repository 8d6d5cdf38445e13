"""Writes an export's files, all or none, and replaces only what an export wrote."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from ..base.errors import LabError
from ..base.files import replacing

RECORD = "Export record 1, digests:"
"""In one of an export's text files. The digests of all its files are written after it."""
_FILLED = re.compile(rf"(?<={RECORD})( [0-9a-f]{{16}})+".encode())


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(_FILLED.sub(b"", data)).hexdigest()[:16].encode()


def _replace_all(new: Mapping[Path, bytes], old: Mapping[Path, bytes]) -> None:
    """Every file is written under a temporary name before the first takes its place."""
    made = sorted({parent for path in new for parent in path.parents if not parent.exists()})
    try:
        with contextlib.ExitStack() as stack:
            for path, data in new.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(replacing(path)).write_bytes(data)
    except BaseException:
        for path in new:
            with contextlib.suppress(OSError):
                if path not in old:
                    path.resolve().unlink()
                elif path.read_bytes() != old[path]:
                    with replacing(path) as temporary:
                        temporary.write_bytes(old[path])
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def write_files(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> list[Path]:
    record = b" ".join([RECORD.encode(), *map(_digest, files.values())])
    new = {folder / name: data.replace(RECORD.encode(), record) for name, data in files.items()}
    try:
        old = {path: path.read_bytes() for path in new if path.exists()}
        records = (found[0] for data in (record, *old.values()) for found in _FILLED.finditer(data))
        exported = b"".join(records).split()
        others = [str(p.relative_to(folder)) for p in old if _digest(old[p]) not in exported]
        if others and not overwrite:
            raise LabError(
                f"Nothing was written: {folder} has {', '.join(others)}, which no export wrote or "
                "which changed since. Choose another folder, or pass overwrite=True to lose that."
            )
        _replace_all(new, old)
    except OSError as error:
        raise LabError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from error
    return list(new)
