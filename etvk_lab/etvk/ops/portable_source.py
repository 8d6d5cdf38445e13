"""A function's source, with all that it refers to, so that it runs where the lab is absent."""

from __future__ import annotations

import ast
import inspect
import math
import sys
import textwrap
import types
from collections.abc import Callable
from typing import Any

import torch

from ...base.errors import LabError

_LAB = __name__.partition(".")[0]


def python_literal(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.dtype):
        return str(value)
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError):
        return None


def _is_importable(value: object) -> bool:
    """Whether it is a library's, under its own name, and no part of the user's program."""
    module = getattr(value, "__module__", None) or ""
    package = module.partition(".")[0]
    found = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None)
    return found is value and package in (*sys.stdlib_module_names, "torch", "numpy")


def _definition(function: Any, name: str) -> tuple[str, ast.FunctionDef]:
    """The function's text under another name, without its decorators."""
    try:
        text = inspect.getsource(function)
        nested = text[0].isspace()  # a string may reach further left than the code does
        node = ast.parse(f"if True:\n{text}" if nested else text).body[0]
    except (OSError, SyntaxError):
        node = None
    node = node.body[0] if isinstance(node, ast.If) else node
    if not isinstance(node, ast.FunctionDef):
        raise LabError(
            f"The export holds the source of {function.__name__}, and Python has none for it. "
            "Define it with `def`, in a file or a cell."
        )
    own = textwrap.dedent("\n".join(text.splitlines()[node.lineno - 1 - nested :]))
    node.decorator_list = []
    own = ast.unparse(node) if own[0].isspace() else own
    return own.replace(f"def {node.name}", f"def {name}", 1), node


def portable_source(function: Callable[..., Any]) -> tuple[tuple[str, ...], str]:
    """The imports, and the definitions, that give `reference` the function's meaning."""
    imports: set[str] = set()
    definitions: list[str] = []
    meanings: dict[str, object] = {}

    def add_function(own: Any, name: str) -> None:
        text, node = _definition(own, name)
        cells = zip(own.__code__.co_freevars, own.__closure__ or (), strict=True)
        scope = own.__globals__ | {key: cell.cell_contents for key, cell in cells}
        words = [word for word in ast.walk(node) if isinstance(word, ast.Name)]
        local = {word.id for word in words if not isinstance(word.ctx, ast.Load)}
        local |= {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
        local |= {f.name for f in ast.walk(node) if isinstance(f, ast.FunctionDef) and f != node}
        defaults = (n for d in node.args.defaults for n in ast.walk(d) if isinstance(n, ast.Name))
        local -= {word.id for word in defaults}
        for key in dict.fromkeys(word.id for word in words):
            if key not in local and key in scope:
                add(key, scope[key])
        definitions.append(text)

    def add(name: str, value: Any) -> None:
        if name in meanings:
            if meanings[name] is not value:
                raise LabError(f"{function.__name__} uses two things named {name!r}. Rename one.")
            return
        meanings[name] = value
        plain = inspect.unwrap(value) if type(value).__module__.startswith(_LAB) else value
        if isinstance(value, types.ModuleType) and not value.__name__.startswith(_LAB):
            alias = "" if name == value.__name__ else f" as {name}"
            imports.add(f"import {value.__name__}{alias}")
        elif _is_importable(value):
            alias = "" if name == value.__name__ else f" as {name}"
            imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        elif inspect.isfunction(plain) and not plain.__module__.startswith(_LAB):
            add_function(plain, name)
        elif (literal := python_literal(value)) is not None:
            definitions.append(f"{name} = {literal}")
        else:
            raise LabError(
                f"{function.__name__} uses {name!r}, a {type(value).__name__}, which cannot be "
                "written as source. Pass a tensor as an argument, and anything else by its module."
            )

    add_function(function, "reference")
    return tuple(sorted(imports)), "\n\n\n".join(definitions)
