"""Matches a template's variants to an op's tensors, and its names to `bind=`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..base import dtypes, sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError, suggest
from ..base.options import Storage
from ..codegen.views import View
from ..etvk.ops.template_files import Expansion
from ..etvk.ops.template_metadata import described_tensor
from ..gpu.spirv import Member, Reflection, Resource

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
    if own == torch.int32 and resource.element in ("uint", "uint32"):
        return own if resource.kind == "buffer" else torch.uint32  # words, whatever their sign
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


def _names(reflection: Reflection) -> dict[str, Sequence[Resource | Member]]:
    return {
        "tensors": reflection.resources,
        "uniforms": [member for block in reflection.uniforms.values() for member in block],
        "push constants": reflection.pushed,
        "specialization constants": reflection.constants,
    }


def choose(
    variants: Sequence[Expansion],
    bind: Mapping[str, str],
    views: Mapping[str, View],
    storages: Mapping[str, Storage],
    device: Capabilities,
) -> Expansion:
    """The variant that needs the fewest casts, and then moves the least between storages."""

    def cost(variant: Expansion) -> tuple[int, ...]:
        pairs = [(own, views[bind[own.name]]) for own in variant.reflection.resources]
        stored = [(stored_as(own, view, device), view.format.stored) for own, view in pairs]
        moved = [view for own, view in pairs if storage_of(own) != storages[bind[own.name]]]
        return (
            sum(wanted is None for wanted, _ in stored),
            sum(wanted is not None and wanted.itemsize < own.itemsize for wanted, own in stored),
            sum(wanted != own for wanted, own in stored),
            sum(own.element == "uint32" for own, _ in pairs),  # a signed one is what int32 means
            sum(sizes.largest(view.numel) for view in moved),
        )

    return min(variants, key=cost)


def bind_names(
    file: str,
    variants: Sequence[Expansion],
    given: Mapping[str, Any],
    tensors: Collection[str],
    outputs: Sequence[str],
    numbers: Collection[str],
) -> dict[str, Any]:
    """A value for each name that the variants declare: the given one, or what the name says."""
    declared = {
        item.name: (kind, item)
        for variant in variants
        for kind, items in _names(variant.reflection).items()
        for item in items
    }
    stems = {"out": outputs[0]} | {name: name for name in tensors}
    # If `t_in` is given the tensor x, then `in_sizes` describes x too.
    stems |= {name[2:]: value for name, value in given.items() if name[:2] == "t_"}
    bind: dict[str, Any] = {}
    for name, (_, item) in declared.items():
        if isinstance(item, Resource):
            found = stems.get(name.removeprefix("t_"), stems.get(name))
        elif len(item.scalars) > 4 and name in stems:  # a struct, as in `BufferMetadata inp`
            found = stems[name]
        else:
            found = next((own for own in (name, name.upper()) if own in numbers), None)
            found = found or stems.get(described_tensor(name))
        if name in given or found:
            bind[name] = given.get(name, found)
    unknown = [name for name in given if name not in declared]
    if unknown:
        advice = suggest(unknown[0], declared)
        raise LabError(f"bind= names {unknown[0]!r}, which the shader lacks.{advice}")
    missing: dict[str, list[str]] = {}
    for name, (kind, _) in declared.items():
        if name not in bind:
            missing.setdefault(kind, []).append(name)
    if missing:
        listing = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in missing.items())
        names = ", ".join(name for group in missing.values() for name in group)
        raise LabError(f"bind= gives nothing for {names}. {file} needs:{listing}")
    _check_tensors(variants, bind, tensors, outputs)
    return bind


def _check_tensors(
    variants: Sequence[Expansion],
    bind: Mapping[str, Any],
    tensors: Collection[str],
    outputs: Sequence[str],
) -> None:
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
