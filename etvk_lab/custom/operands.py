"""The form in which an op's shader gets its tensors: `storages=`, `precisions=` and `prepack=`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..base import dtypes
from ..base.errors import LabError, check_choice, suggest
from ..base.options import Layout, Options
from ..codegen.builder import Builder, constant_data, is_constant
from ..codegen.dispatch import Report
from ..codegen.views import Tensor, View
from ..graph.arguments import as_tensor
from ..ops.copies import cast_into
from .reference import Reference

Prepack = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
Choice = TypeVar("Choice", bound=str)

_TOO_WIDE = "an int64 element does not fit the 32 bits that the template reads"
# A shader gets these dtypes, which the lab does not keep, as the nearest that it does.
_KEPT_AS = {torch.float64: torch.float32} | dict.fromkeys(
    (torch.int16, torch.uint16, torch.uint32), torch.int32
)


def subset(keyword: str, given: object, choices: tuple[Choice, ...]) -> tuple[Choice, ...]:
    """One choice, several, or by default all of them."""
    listed = choices if given is None else [given] if isinstance(given, str) else given
    if not isinstance(listed, Collection) or not listed:
        raise LabError(f"{keyword} takes one or more of {choices}; got {given!r}.")
    for item in listed:
        check_choice(f"value of {keyword}", item, choices)
    return tuple(choice for choice in choices if choice in listed)


def checked_prepack(given: Any, reference: Reference) -> Prepack:
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise LabError(f"prepack= maps arguments to functions, as in {{'w': pack}}; got {given!r}.")
    for name in given:
        if name not in reference.tensors:
            advice = suggest(name, reference.tensors)
            raise LabError(f"prepack= names {name!r}, which is no tensor of {reference}.{advice}")
        if name in reference.mutates:
            raise LabError(f"{name!r} is written in place, so it is no constant to prepack.")
    return dict(given)


def layout_name(options: Options) -> str:
    storage = "buffer" if options.storage == "auto" else options.storage
    packing = "width" if options.packing == "auto" else options.packing
    weights = ", weights in textures" if options.weight_storage == "texture" else ""
    return f"{packing}-packed {storage}{weights}" + (", fp16" if options.precision else "")


def packed(name: str, pack: Callable[..., Any], weight: torch.Tensor) -> torch.Tensor:
    """What the user's function makes of a weight, in a dtype that the lab keeps."""
    try:
        result = pack(weight.clone(memory_format=torch.contiguous_format))
    except Exception as error:  # it is the user's code
        raise LabError(f"prepack[{name!r}] fails on {list(weight.shape)}: {error!r}.") from error
    result = as_tensor(result, f"The result of prepack[{name!r}]")
    result = result.to(_KEPT_AS.get(result.dtype, result.dtype))
    if result.dtype not in dtypes.ALL:
        raise LabError(f"prepack[{name!r}] gives {result.dtype}. Use .view(torch.int32) on it.")
    return result


def prepacked(
    build: Builder,
    name: str,
    view: View,
    pack: Callable[..., Any],
    layout: Layout,
    floats: torch.dtype | None,
) -> View:
    """The packed weight, which all of a program's specializations share.

    `floats` is the only dtype in which the shader takes floats, if it has one.
    """
    if not is_constant(view):
        raise LabError(
            f"prepack= packs {name!r} at compile time, so it must be a constant, and "
            f"{view.tensor.name!r} is not. Use g.constant, or a parameter of the traced module."
        )

    def make() -> Tensor:
        data = packed(name, pack, constant_data(view))
        dtype = floats if floats and data.is_floating_point() else data.dtype
        exact = floats == torch.float32 or view.format.stored == torch.float32
        label = f"{view.tensor.name}.packed"
        tensor = build.tensor(label, data.shape, dtype, "weight", layout, exact)
        tensor.data = lambda: data
        return tensor

    return build.persistent((id(pack), view, layout.storage, floats), make)


def in_precision(
    build: Builder, name: str, view: View, floats: torch.dtype | None, read: bool
) -> View:
    """The view, or a tensor to use in its place, whose floats are stored as `floats`."""
    form = view.format
    if not view.dtype.is_floating_point or floats in (None, form.stored):
        return view
    layout = Layout(form.storage, form.packing)
    twin = build.tensor(f"{build.node}.{name}", view.shape, floats, "scratch", layout, exact=True)
    return filled(build, twin, view) if read else twin.view()


def filled(build: Builder, twin: Tensor, view: View) -> View:
    """`twin` with the view's elements. The host fills it once if they are constant."""
    if not is_constant(view):
        transfer(build, twin.view(), view)
        return twin.view()
    if view.dtype == torch.int64 != twin.format.dtype:
        data = constant_data(view)
        if not torch.equal(data.int().long(), data):
            raise LabError(f"In {view.tensor.name!r}, {_TOO_WIDE}.")
    name = f"{view.tensor.name}.as_{twin.format.storage}"
    weight = replace(twin, name=name, role="weight", data=lambda: constant_data(view))
    return build.persistent((view, twin.format), lambda: weight)


def transfer(build: Builder, out: View, view: View) -> None:
    if out.dtype == view.dtype:
        build.convert(out, view)
    elif view.dtype == torch.int64:
        statement = "result = int(x);\nif (result != x) fault();"
        build.pointwise(out, statement, {"x": view}, Report(fault=_TOO_WIDE))
    else:
        cast_into(build, out, view)
