"""The `%%glsl` cell magic."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ..base.display_hook import interactive_shell
from ..base.errors import LabError, suggest
from ..codegen.user_glsl import Body
from ..measure.op_reports import Verification
from .op import CustomOp, define

_LAUNCH = ("threads", "workgroup")
_TENSORS = ("example", "outputs", "mutates", "prepack", "storages", "precisions", "values")
_KEYWORDS = (*_LAUNCH, "tune", *_TENSORS)
# Any one of these shows that a body does its own indexing, so a typo in another changes nothing.
_INDEXING = re.compile(
    r"_(load|store)4?\s*\(|\bout\d*_\w+\s*\(|\b(GLOBAL|GROUP|THREAD|gl_\w+ID|void\s+main)\b"
)


def install(shell: Any) -> None:
    def glsl(line: str, cell: str) -> Verification:
        """Give a PyTorch function a shader, and verify it.

            %%glsl swiglu threads=lambda out: out.numel(), tune={"THREADS": [64, 256]}

        The name is that of a function or a custom op, and becomes that of the new op. The keywords
        are `lab.custom_op`'s. A cell with no accessor and no thread's index is elementwise. One
        that does not compile leaves the op as it was.
        """
        name, keywords = re.findall(r"\s*(\w*)[\s,]*(.*)", line)[0]
        target = shell.user_ns.get(name)
        if not callable(target):
            raise LabError(
                f"%%glsl takes the name of a function that is already defined; got {name!r}."
            )
        try:
            given = shell.ev(f"(lambda **keywords: keywords)({keywords}\n)")
        except Exception as error:  # it is the user's code
            reason = error.msg if isinstance(error, SyntaxError) else error
            raise LabError(f"%%glsl cannot read the keywords after {name}: {reason}.") from None
        if unexpected := given.keys() - _KEYWORDS:
            key = next(iter(unexpected))
            raise LabError(f"%%glsl has no keyword {key!r}.{suggest(key, _KEYWORDS)}")
        known = isinstance(target, CustomOp)
        kept = target.settings if known else {}
        body = Body(cell, "the cell", first_line=2)
        elementwise = not _INDEXING.search(body.code)
        settings = {k: v for k, v in kept.items() if not (elementwise and k in _LAUNCH)}
        op = define(target.function if known else target, body, elementwise, **settings | given)
        op.settings = kept  # a keyword that is deleted from the cell must not linger
        report = op.verify()
        op._register()
        shell.user_ns[name] = op
        notes = tuple(
            f"{key}= is kept from @custom_op; write {key}=None after the name for the default."
            for key in (*_LAUNCH, "tune")
            if settings.get(key) is not None and key not in given
        )
        return replace(report, notes=(*report.notes, *notes))

    shell.register_magic_function(glsl, "cell")


def install_if_interactive() -> None:
    if shell := interactive_shell():
        install(shell)
