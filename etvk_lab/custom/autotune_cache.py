"""The autotune cache: the fastest constants, kept on disk. Losing them costs only speed."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ..base.files import replacing
from ..gpu.cache import cache_folder
from ..measure.op_reports import Constants

_VERSION = 1
_this_process: dict[Path, Constants] = {}


def _path(kernel: str, device: str) -> Path:
    """A file for each result, so that two processes never overwrite each other's."""
    digest = hashlib.sha256(f"{kernel}\n{device}".encode()).hexdigest()[:32]
    return cache_folder() / f"tuned-v{_VERSION}" / f"{digest}.json"


def remember(kernel: str, device: str, constants: Constants) -> None:
    path = _path(kernel, device)
    _this_process[path] = dict(constants)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_text(json.dumps({"device": device, "constants": constants}))


def recall(kernel: str, device: str) -> Any:
    """What was stored, which the caller must check, or None."""
    path = _path(kernel, device)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return _this_process.get(path) or json.loads(path.read_text())["constants"]
    return None
