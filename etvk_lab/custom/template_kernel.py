"""A custom op whose body is a shader template in ET-VK's format."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from ..base import dtypes, sizes
from ..base.errors import DoesNotFit, LabError, check_choice, suggest
from ..base.files import user_path
from ..base.options import CHOICES, Layout, Packing
from ..base.sizes import Shape
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.formats import Format
from ..codegen.user_glsl import Body
from ..codegen.views import Tensor, View
from ..etvk.ops.template_files import Expansion, Template
from ..gpu.spirv import Resource
from ..measure.op_reports import Constants
from ..ops.registry import Op
from . import diagnosis, launch
from .kernel import Kernel, Views
from .operands import filled, transfer
from .reference import Reference
from .template_body import bound
from .template_variants import bind_names, choose, storage_of, stored_as


def find_template(given: object, reference: Reference) -> Path:
    """A relative path starts at the working folder, or else at the function's own file."""
    path = user_path(given)
    beside = Path(reference.function.__code__.co_filename).parent / path
    for file in (path, beside):
        if file.is_file():
            return file.absolute()
    near = (file.name for file in path.parent.glob("*.glsl"))
    raise LabError(f"There is no template at {path}.{suggest(path.name, near)}")


class TemplateKernel(Kernel):
    def __init__(
        self,
        reference: Reference,
        path: Path,
        bind: Mapping[str, Any] | None,
        variant: str | None = None,
        packing: Packing | Literal["auto"] = "width",
        **settings: Any,
    ) -> None:
        super().__init__(reference, Body(""), False, **settings)
        if not isinstance(bind, Mapping | None) or not isinstance(variant, str | None):
            raise LabError(
                "bind= maps a shader's names to arguments, as in {'t_in': 'x'}, and variant= is "
                f"a name; got {bind!r} and {variant!r}."
            )
        self.path, self.bind, self.variant = path, dict(bind or {}), variant
        check_choice("packing", packing, CHOICES["packing"])
        self.packing = "width" if packing == "auto" else packing
        self._held: Template | None = None
        """The files, in a copy that `_as_now` made."""
        self._copies: dict[Template, TemplateKernel] = {}

    def _fingerprint(self) -> Sequence[object]:
        return Template.read(self.path), self.variant, self.packing, *self.bind, *self.bind.values()

    def op(self, constants: Constants | None = None, **fields: Any) -> Op:
        return super().op(constants, files=(self.path,), **fields)

    def _as_now(self) -> Kernel:
        template = Template.read(self.path)
        held = self._copies.setdefault(template, copy.copy(self))  # the same files, the same copy
        held._held = template
        return held

    def _dispatch(
        self, build: Builder, views: Views, scalars: Mapping[str, Any], constants: Constants
    ) -> None:
        shapes = self._shapes(views)
        views = {name: view.reshape(*shapes[name]) for name, view in views.items()}
        template = self._held or Template.read(self.path)
        places = template.candidates(self.variant, constants)
        variants = [template.expand(place, constants) for place in places]
        numbers = {*scalars, *constants, "THREADS"}
        bind = bind_names(template.name, variants, self.bind, views, self.outputs, numbers)
        storages = {name: view.format.storage for name, view in views.items()}
        # A weight that is too large for a 3-D texture may still fit a 2-D one.
        storages |= dict.fromkeys(self.prepack, self.fitted(build.options).weight_storage)
        variant = choose(variants, bind, views, storages, build.device)
        reflection = variant.reflection
        known = launch.known(shapes, scalars, constants)
        workgroup = self._workgroup_of(variant, build, known, constants)
        groups = (*self._groups(known, workgroup, views), 1, 1)[:3]
        if 0 in groups:
            return
        for count, most in zip(groups, build.device.max_workgroup_count, strict=True):
            if sizes.largest(count) > most:
                raise LabError(
                    f"threads= asks for {sizes.largest(count):,} workgroups along one axis, and "
                    f"the device allows {most:,}. Use larger workgroups, or more axes."
                )
        held: dict[tuple[str, Format], View] = {}
        reads: dict[str, View] = {}
        writes: dict[str, View] = {}
        for resource in reflection.resources:
            name = bind[resource.name]
            twin = self._as_declared(build, resource, name, views[name])
            if (name, twin.format) not in held:
                held[name, twin.format] = self._hold(build, twin, name, views[name])
            written = name in self.outputs and resource.writable
            (writes if written else reads)[resource.name] = held[name, twin.format]
        forms = {name: view.format for name, view in views.items()}
        forms |= {name: view.format for (name, _), view in held.items()}
        forms = {name: _reshaped(form, shapes[name]) for name, form in forms.items()}
        parameters = dict(template.variants[places[variants.index(variant)]])
        body = bound(variant, parameters, bind, workgroup, forms, known)
        moved = self._bytes_moved({name: view for (name, _), view in held.items()})
        report = Report(
            kernel=self.name, shader_name=variant.name, note=variant.name, bytes_moved=moved
        )
        build.dispatch(body, reads, writes, groups, workgroup, report)
        for (name, _), view in held.items():
            if view in writes.values() and view is not views[name]:
                transfer(build, views[name], view.reshape(*views[name].shape))

    def _workgroup_of(
        self, variant: Expansion, build: Builder, known: launch.Known, constants: Constants
    ) -> Shape:
        declared = variant.reflection.workgroup
        if self.workgroup is None and None not in declared:
            diagnosis.check_workgroup([size or 1 for size in declared], build.device)
            return declared
        workgroup = (*self._workgroup(build, known, constants), 1, 1)[:3]
        if any(own not in (None, size) for own, size in zip(declared, workgroup, strict=True)):
            shown = " x ".join(str(size or "any") for size in declared)
            raise LabError(f"{variant.name} fixes its workgroup as {shown}; got {workgroup}.")
        return workgroup

    def _as_declared(self, build: Builder, resource: Resource, name: str, view: View) -> Tensor:
        """The whole and unpadded tensor that ET-VK would bind."""
        stored = stored_as(resource, view, build.device)
        if stored is None:
            kind = "no buffer or texture" if resource.kind == "other" else resource.element
            raise LabError(
                f"{resource.name} is declared as {kind or 'a format that the lab lacks'}, and "
                f"{name!r} is {dtypes.name(view.format.stored)}. No variant suits it."
            )
        dtype = view.dtype if stored in (view.format.stored, torch.uint32) else stored
        flat = resource.dimensions == 2
        packing = "width" if flat or name in self.prepack else self.packing
        layout, shape = Layout(storage_of(resource), packing), (view.rows() if flat else view).shape
        label, exact = f"{build.node}.{name}", stored == torch.float32
        twin = build.tensor(label, shape, dtype, "scratch", layout, exact, "", resource.dimensions)
        if twin.format.storage != layout.storage or twin.format.page_elements:
            raise DoesNotFit(
                f"{resource.name} must be one {layout.storage}, and {name!r} is {twin.note}."
            )
        return replace(twin, format=replace(twin.format, stored=stored))

    def _hold(self, build: Builder, twin: Tensor, name: str, view: View) -> View:
        """The view, if it lies as `twin` does, or else `twin` with what the shader will read."""
        if view.shape == twin.format.shape and _lies_as(view, twin):
            return view
        if name not in self.reference.tensors:
            return twin.view()
        form = twin.format
        if name not in self.outputs and (form.stored, form.dimensions) == (view.format.stored, 3):
            return build.converted(view, Layout(form.storage, form.packing))  # nodes share it
        return filled(build, twin, view.reshape(*twin.format.shape))


def _reshaped(form: Format, shape: Shape) -> Format:
    """ET-VK pads nothing but a texture's last texel, which `Format.texels` does by itself."""
    return form if form.dimensions == 2 else replace(form, shape=shape, padded=shape)


def _lies_as(view: View, other: Tensor) -> bool:
    """Whether each element of the view is where it would be in `other`."""
    ours, theirs = view.format, other.format
    if (ours.storage, ours.stored, ours.page_elements) != (theirs.storage, theirs.stored, 0):
        return False
    placing = operator.attrgetter("packing", "texels", "dimensions")
    if ours.is_texture and placing(ours) != placing(theirs):
        return False
    return view.address == other.view().address
