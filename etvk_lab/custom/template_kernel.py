"""A custom op whose body is a shader template in ET-VK's format."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
import torch

from ..base import dtypes, sizes
from ..base.errors import LabError, suggest
from ..base.files import user_path
from ..base.options import Layout
from ..base.sizes import Shape, Size
from ..codegen.accessors import Binding
from ..codegen.blocks import Block, Field, word
from ..codegen.builder import Builder
from ..codegen.dispatch import Dispatch
from ..codegen.formats import Format
from ..codegen.source import ForeignShader
from ..codegen.views import Tensor, View
from ..etvk.ops.template_files import Expansion, Template
from ..etvk.ops.template_metadata import describe
from ..gpu.spirv import Member, Resource
from ..measure.op_reports import Constants
from ..ops.copies import cast_into
from ..ops.registry import Op
from . import diagnosis, launch
from .kernel import Kernel
from .language import Body
from .reference import Reference
from .template_variants import check_names, choose, storage_of, stored_as

_FILES = "template"
"""The key under which the files reach the lowering, beside the tuned constants."""
_NOT_GLSL = Body("")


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
        packing: str = "width",
        **settings: Any,
    ) -> None:
        super().__init__(reference, _NOT_GLSL, False, **settings)
        if not isinstance(bind, Mapping | None) or not isinstance(variant, str | None):
            raise LabError(
                "bind= maps a shader's names to arguments, as in {'t_in': 'x'}, and variant= is "
                f"a name; got {bind!r} and {variant!r}."
            )
        self.path, self.bind, self.variant = path, dict(bind or {}), variant
        self.packing = Layout(packing="width" if packing == "auto" else packing).packing

    def _fingerprint(self) -> Sequence[object]:
        return Template.read(self.path), self.variant, self.packing, *self.bind, *self.bind.values()

    def op(self, constants: Constants | None = None, **fields: Any) -> Op:
        op = super().op(constants, files=(self.path,), **fields)
        tuned = op.tuned
        assert tuned
        op.tuned = lambda device: {**tuned(device), _FILES: Template.read(self.path)}
        return op

    def _dispatch(
        self,
        build: Builder,
        views: Mapping[str, View],
        scalars: Mapping[str, Any],
        constants: dict[str, Any],
    ) -> None:
        shapes = self._shapes(views)
        views = {name: view.reshape(*shapes[name]) for name, view in views.items()}
        template: Template = constants.pop(_FILES)
        places = template.candidates(self.variant, constants)
        variants = [template.expand(place, constants) for place in places]
        check_names(template.name, variants, self.bind, views, self.outputs)
        variant = choose(variants, self.bind, views, build.device)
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
        held: dict[tuple[str, str], View] = {}
        bindings, tensors = [], []
        for resource in reflection.resources:
            name = self.bind[resource.name]
            if (name, storage_of(resource)) not in held:
                held[name, storage_of(resource)] = self._hold(build, resource, name, views[name])
            view = held[name, storage_of(resource)]
            bindings.append(Binding.of(name, view, name in self.outputs and resource.writable))
            tensors.append(view.tensor)
        forms = {name: view.format for name, view in views.items()}
        forms |= {name: view.format for (name, _), view in held.items()}
        forms = {name: _reshaped(form, shapes[name]) for name, form in forms.items()}
        build.add(
            Dispatch(
                build.node,
                self.name,
                variant.name,
                self._shader(variant, workgroup, forms, known, build.device.pins_subgroups),
                tuple(bindings),
                tuple(tensors),
                groups,
                workgroup,
                flattened=False,
                flops=0,
                bytes_moved=self._bytes_moved({name: view for (name, _), view in held.items()}),
                note=variant.name,
                fault="",
                robust=True,
                validate=lambda source, _: diagnosis.validate(
                    _NOT_GLSL, build.device, source, variant.vulkan
                ),
            )
        )
        written = build.dispatches[-1].written
        for (name, _), view in held.items():
            if view.tensor in written and view is not views[name]:
                _transfer(build, views[name], view)

    def _workgroup_of(
        self, variant: Expansion, build: Builder, known: dict[str, Any], constants: Constants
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

    # Bindings

    def _hold(self, build: Builder, resource: Resource, name: str, view: View) -> View:
        """The view, or a copy of it, as the whole and unpadded tensor that ET-VK would bind."""
        stored = stored_as(resource, view, build.device)
        if stored is None:
            kind = "no buffer or 3-D texture" if resource.kind == "other" else resource.element
            raise LabError(
                f"{resource.name} is declared as {kind or 'a format that the lab lacks'}, and "
                f"{name!r} is {dtypes.name(view.format.stored)}. No variant suits it."
            )
        dtype = view.dtype if stored == view.format.stored else stored
        layout = Layout(storage_of(resource), self.packing)
        copy = build.tensor(
            f"{build.node}.{name}", view.shape, dtype, "scratch", layout, stored == torch.float32
        )
        if copy.format.storage != layout.storage or copy.format.page_elements:
            raise LabError(
                f"{resource.name} must be one {layout.storage}, and {name!r} is {copy.note}."
            )
        if _lies_as(view, copy):
            return view
        if name not in self.outputs and stored == view.format.stored:
            return build.converted(view, layout)  # which does a weight's only once
        if name in self.reference.tensors:
            _transfer(build, copy.view(), view)
        return copy.view()

    def _shader(
        self,
        variant: Expansion,
        workgroup: Shape,
        forms: Mapping[str, Format],
        known: Mapping[str, Any],
        can_pin: bool,
    ) -> ForeignShader:
        reflection = variant.reflection
        fields = functools.partial(self._fields, forms, known)

        def block(members: Sequence[Member], multiple: int) -> Block:
            found = tuple(field for member in members for field in fields(member))
            return Block(sizes.round_up(max([0, *(f.offset for f in found)]) + 4, multiple), found)

        constants = [
            (axis, word("uint", size))
            for axis, size in enumerate(workgroup)
            if reflection.workgroup[axis] is None
        ]
        for member in reflection.constants:
            ((number, kind, value),) = fields(member)
            if sizes.symbols_in(value):
                raise LabError(
                    f"{member.name} is a specialization constant, so it cannot be {value}, which "
                    "changes from call to call. Make it a uniform or a push constant."
                )
            constants.append((number, word(kind, value)))
        resources, uniforms = reflection.resources, reflection.uniforms
        return ForeignShader(
            variant.source,
            (*(resource.kind for resource in resources), *["uniform"] * len(uniforms)),
            reads_sizes=bool(uniforms),
            can_fault=False,
            pinned=can_pin and "coopmat" in variant.source,  # ET-VK's others suit any size
            slots=(*(resource.slot for resource in resources), *uniforms),
            uniforms=tuple(block(members, 16) for members in uniforms.values()),
            push=block(reflection.pushed, 4),
            constants=tuple(constants),
            vulkan=variant.vulkan,
        )

    def _fields(
        self, forms: Mapping[str, Format], known: Mapping[str, Any], member: Member
    ) -> list[Field]:
        given, count = self.bind[member.name], len(member.scalars)
        keyword = f"bind[{member.name!r}]"
        if isinstance(given, str) and given not in known:
            raise LabError(f"{keyword} is {given!r}, which names nothing.{suggest(given, known)}")
        if isinstance(given, str) and given in forms:
            try:
                given = describe(forms[given], member.name, count)
            except LabError as error:
                raise LabError(f"{keyword} is {given!r}, and {error}") from None
        given = known[given] if isinstance(given, str) else launch.evaluated(keyword, given, known)
        numbers: list[Size | float] = list(given) if isinstance(given, tuple | list) else [given]
        if len(numbers) != count or not all(
            isinstance(n, int | float | sympy.Expr) for n in numbers
        ):
            wanted = "a number" if count == 1 else f"{count} numbers"
            raise LabError(f"{keyword} must be, or return, {wanted}; got {given!r}.")
        fields = []
        for (offset, kind), number in zip(member.scalars, numbers, strict=True):
            value = number if isinstance(number, float) else sizes.simplify(number)
            if kind != "float" and isinstance(value, float) and not value.is_integer():
                raise LabError(f"{keyword} is {value}, and the shader declares it as {kind}.")
            fields.append(Field(offset, kind, value))
        return fields


def _transfer(build: Builder, out: View, view: View) -> None:
    if out.dtype == view.dtype:
        build.convert(out, view)
    else:
        cast_into(build, out, view)


def _reshaped(form: Format, shape: Shape) -> Format:
    """ET-VK pads nothing but a texture's last texel, which `Format.texels` does by itself."""
    return replace(form, shape=shape, padded=shape)


def _lies_as(view: View, other: Tensor) -> bool:
    """Whether each element of the view is where it would be in `other`."""
    ours, theirs = view.format, other.format
    if (ours.storage, ours.stored, ours.page_elements) != (theirs.storage, theirs.stored, 0):
        return False
    if ours.is_texture and (ours.packing, ours.texels) != (theirs.packing, theirs.texels):
        return False
    return view.address == other.view().address
