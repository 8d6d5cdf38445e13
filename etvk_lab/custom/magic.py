"""The `%%glsl` cell magic."""

from __future__ import annotations

import re
import sys
from typing import Any

from ..base.errors import LabError, suggest
from ..measure.op_reports import Verification
from .language import Body
from .op import CustomOp, define

_KEYWORDS = ("threads", "workgroup", "tune", "example", "outputs")


def install(shell: Any) -> None:
    def glsl(line: str, cell: str) -> Verification:
        """Give a PyTorch function a shader, and verify it.

            %%glsl swiglu threads=lambda out: out.numel(), tune={"THREADS": [64, 256]}

        The name is that of a function or a custom op, and becomes that of the new op. The keywords
        are `lab.custom_op`'s. A cell that never calls a `_store` accessor is elementwise.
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
            raise LabError(f"%%glsl cannot read the keywords after {name}: {error!r}.") from None
        if unexpected := given.keys() - _KEYWORDS:
            key = next(iter(unexpected))
            raise LabError(f"%%glsl has no keyword {key!r}.{suggest(key, _KEYWORDS)}")
        known = isinstance(target, CustomOp)
        kept = target.settings if known else {}
        body = Body(cell, "the cell", first_line=2)
        elementwise = not re.search(r"_store4?\s*\(", body.code)
        settings = {k: v for k, v in kept.items() if not (elementwise and k in _KEYWORDS[:2])}
        op = define(target.function if known else target, body, elementwise, **settings | given)
        op.settings = kept  # a keyword that is deleted from the cell must not linger
        shell.user_ns[name] = op
        return op.verify()

    shell.register_magic_function(glsl, "cell")


def install_if_interactive() -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        install(shell)
