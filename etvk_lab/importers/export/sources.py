"""Which module, and which line of the user's code, each exported node came from."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch import fx

from ...base.display_hook import interactive_shell
from .objects import INSTALLED, ROOT

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_PLUMBING = re.compile(
    r"(^|[\\/])(torch|etvk_lab[\\/](importers|tools))[\\/]|^<(eval_|frozen|string)"
)


def recording_lines() -> AbstractContextManager[Any]:
    """Export keeps only the frames of methods named `forward`, and a function has none."""

    def kept(tracer: object, frames: Sequence[traceback.FrameSummary]) -> traceback.StackSummary:
        own = [frame for frame in frames if _is_models(frame.filename, frame.name)]
        return traceback.StackSummary.from_list(own[-1:])

    return mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", kept, create=True)


def _is_models(file: str, function: str) -> bool:
    """The user's own code counts, and the modules of a library such as transformers."""
    return not _PLUMBING.search(file) and (function == "forward" or not file.startswith(INSTALLED))


def source_of(node: fx.Node) -> tuple[str, str]:
    """Its module's path, and its line as `model.py:12`. Folders would leak into shared files."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
    module = re.sub(rf"^({ROOT}(\.|$)|_empty_nn_module_stack.*)", "", paths[-1])
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [(file, line) for file, line, function in frames if _is_models(file, function)]
    return module, f"{file_label(own[-1][0])}:{own[-1][1]}" if own else ""


def file_label(file: str) -> str:
    """Its name without folders. A notebook's cell goes by its prompt, as in `In[3]`."""
    cell = (shell := interactive_shell()) and shell.compile.format_code_name(file)
    return cell[1] if cell else re.split(r"[\\/]", file)[-1]
