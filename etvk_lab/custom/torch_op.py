"""A custom op as an op of PyTorch, which `torch.export` keeps whole."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .kernel import NAMESPACE, OVERLOAD
from .reference import Reference

_SCHEMA_TYPES = {float: "float", int: "SymInt", bool: "bool"}


def exported_op(reference: Reference, etvk_name: str) -> Any:
    """The op that `NAME_etvk.py` defines, if that is imported. ExecuTorch can lower it."""
    packet = getattr(torch.ops.et_vk, etvk_name, None)
    if packet is None:
        return None
    # The op may have been defined again since it was exported.
    schema = packet.default._schema
    ours = [(name, name in reference.mutates) for name in reference.example]
    theirs = [(each.name, each.alias_info is not None) for each in schema.arguments]
    fits = ours == theirs and len(schema.returns) == max(reference.returned, 1)
    return packet.default if fits else None


def _known_or_zero(number: Any) -> Any:
    return number if number.node.has_hint() else 0


def define_in(library: torch.library.Library, reference: Reference) -> None:
    """Give PyTorch an op of the same name as the lab's."""
    name = f"{reference.name}.{OVERLOAD}"
    parameters: list[str] = []
    for key, parameter in reference.signature.parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        tensor = f"Tensor(a{len(parameters)}!)" if key in reference.mutates else "Tensor"
        parameters.append(f"{_SCHEMA_TYPES.get(type(reference.example[key]), tensor)} {key}")
    results = ", ".join(["Tensor"] * reference.returned)

    def function(*args: Any, **kwargs: Any) -> Any:
        result = reference.function(*args, **kwargs)
        return result if reference.returned else None

    def fake(*args: Any, **kwargs: Any) -> Any:
        if reference.mutates:  # PyTorch cannot slice at a position that only a call knows
            args, kwargs = tree_map_only(torch.SymInt, _known_or_zero, (args, kwargs))
        return function(*args, **kwargs)

    library.define(f"{name}({', '.join(parameters)}) -> ({results})")
    library.impl(name, function, "CPU")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=library)
