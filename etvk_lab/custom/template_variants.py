"""Matches a template's variants to an op's tensors, and its names to `bind=`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch

from ..base import dtypes, sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError, suggest
from ..base.options import Storage
from ..codegen.views import View
from ..etvk.ops.template_files import Expansion
from ..gpu.spirv import Reflection, Resource

_SAMPLED = {
    "float": (torch.float32, torch.float16),
    "int": (torch.int32, torch.int8),
    "uint": (torch.uint8,),
}


def stored_as(resource: Resource, view: View, device: Capabilities) -> torch.dtype | None:
    """The dtype in which the binding would hold the tensor, if it can hold it."""
    own = view.format.stored
    if resource.kind == "sampler":
        choices: Sequence[torch.dtype] = _SAMPLED[resource.element]
    else:
        choices = [dtype for dtype in dtypes.ALL if dtypes.name(dtype) == resource.element]
    if resource.kind == "other" or not choices:
        return None
    wanted = own if own in choices else choices[0]
    # ET-VK narrows int64 to int32, and holds a half as a float where the device needs that.
    # It has no bfloat16, so that goes through a float too.
    kinds = (*({half, torch.float32} for half in dtypes.HALVES), {torch.int32, torch.int64})
    if wanted != own and not any({wanted, own} <= kind for kind in kinds):
        return None
    return wanted if wanted != torch.float16 or device.fp16 else None


def storage_of(resource: Resource) -> Storage:
    return "buffer" if resource.kind == "buffer" else "texture"


def _names(reflection: Reflection) -> dict[str, list[str]]:
    uniforms = [member for block in reflection.uniforms.values() for member in block]
    return {
        "tensors": [resource.name for resource in reflection.resources],
        "uniforms": [member.name for member in uniforms],
        "push constants": [member.name for member in reflection.pushed],
        "specialization constants": [member.name for member in reflection.constants],
    }


def choose(
    variants: Sequence[Expansion],
    bind: Mapping[str, str],
    views: Mapping[str, View],
    device: Capabilities,
) -> Expansion:
    """The variant that needs the fewest casts, and then moves the least between storages."""

    def cost(variant: Expansion) -> tuple[int, ...]:
        pairs = [(own, views[bind[own.name]]) for own in variant.reflection.resources]
        stored = [(stored_as(own, view, device), view.format.stored) for own, view in pairs]
        moved = [view for own, view in pairs if storage_of(own) != view.format.storage]
        return (
            sum(wanted is None for wanted, _ in stored),
            sum(wanted is not None and wanted.itemsize < own.itemsize for wanted, own in stored),
            sum(wanted != own for wanted, own in stored),
            sum(sizes.largest(view.numel) for view in moved),
        )

    return min(variants, key=cost)


def check_names(
    file: str,
    variants: Sequence[Expansion],
    bind: Mapping[str, object],
    tensors: Collection[str],
    outputs: Sequence[str],
) -> None:
    """Raise unless `bind` has just the names that the variants declare, and writes each output."""
    needs: dict[str, dict[str, None]] = {}
    for variant in variants:
        for kind, names in _names(variant.reflection).items():
            needs.setdefault(kind, {}).update(dict.fromkeys(names))
    declared = [name for names in needs.values() for name in names]
    missing = [name for name in declared if name not in bind]
    unknown = [name for name in bind if name not in declared]
    if missing or unknown:
        problems = [f"bind= gives nothing for {', '.join(missing)}."] if missing else []
        problems += [f"bind= names {name!r}, which the shader lacks." for name in unknown]
        listing = [f"  {kind}: {', '.join(names)}" for kind, names in needs.items() if names]
        raise LabError("\n".join([" ".join([*problems, f"{file} needs:"]), *listing]))
    resources = [own for variant in variants for own in variant.reflection.resources]
    for resource in resources:
        name = bind[resource.name]
        if not isinstance(name, str) or name not in tensors:
            raise LabError(
                f"bind= must give {resource.name} the name of a tensor; got {name!r}."
                f"{suggest(name, tensors)}"
            )
        if not resource.readable and name not in outputs:
            raise LabError(
                f"The shader writes {resource.name}, and bind= gives it the input {name!r}. "
                f"The op writes to {', '.join(outputs)}."
            )
    for name in outputs:
        if not any(own.writable and bind[own.name] == name for own in resources):
            raise LabError(f"bind= gives {name!r} to no tensor that the shader can write.")
