"""The shader body of `template=`: a whole shader, which declares its own interface."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError, suggest
from ..base.sizes import Shape, Size
from ..codegen.blocks import Block, Field, word
from ..codegen.bodies import ShaderBody
from ..codegen.formats import Format
from ..codegen.listing import Listing, SourceLine
from ..codegen.source import Frame, Shader
from ..codegen.user_glsl import Body
from ..etvk.ops.template_files import Expansion
from ..etvk.ops.template_metadata import describe
from ..gpu.spirv import Member
from . import diagnosis, launch


@dataclass(frozen=True)
class TemplateBody(ShaderBody):
    """One variant of a template, with the numbers that it takes. Its bindings have its names."""

    variant: Expansion
    uniforms: tuple[Block, ...]
    push: Block
    constants: tuple[tuple[int, bytes], ...]
    subgroup_size: int
    """The YAML's `SUBGROUP_SIZE`, which ET-VK requires of the driver. 0 allows any."""

    def assemble(self, frame: Frame) -> Shader:
        source, reflection = self.variant.source, self.variant.reflection
        declared = {resource.name: resource for resource in reflection.resources}
        resources = [declared[binding.name] for binding in frame.bindings]
        blocks = reflection.uniforms
        kinds: list[Any] = [each.kind for each in resources] + ["uniform"] * len(blocks)
        counts_on_size = bool(self.subgroup_size) or "coopmat" in source
        return Shader(
            source,
            descriptors=tuple(kinds),
            names=(*(each.name for each in resources), *(each[0].name for each in blocks.values())),
            slots=(*(each.slot for each in resources), *blocks),
            uniforms=self.uniforms,
            push=self.push,
            constants=self.constants,
            vulkan=self.variant.vulkan,
            pinned=frame.device.pins_subgroups and counts_on_size,
            robust=True,
        )

    def listing(self, shader: Shader) -> Listing:
        lines = zip(self.variant.origins, shader.source.split("\n"), strict=False)
        return {at: SourceLine(*origin, text) for at, (origin, text) in enumerate(lines, 1)}

    def validate(self, shader: Shader, device: Capabilities, vulkan: tuple[int, int]) -> None:
        least, most = (device.subgroup_size,) * 2 if shader.pinned else device.subgroup_range
        if (size := self.subgroup_size) and not least == size == most:
            actual = least if least == most else f"{least} to {most}"
            raise LabError(
                f"{self.name} is written for subgroups of {size} threads, and here they have "
                f"{actual}. Change SUBGROUP_SIZE in its YAML, and whatever follows from that."
            )
        diagnosis.validate(Body(""), device, shader.source, self.variant.vulkan)


def bound(
    variant: Expansion,
    parameters: Mapping[str, Any],
    bind: Mapping[str, Any],
    workgroup: Shape,
    forms: Mapping[str, Format],
    known: Mapping[str, Any],
) -> TemplateBody:
    """A variant with the value that `bind` gives each of its uniforms and constants."""
    reflection = variant.reflection
    fields = functools.partial(_fields, bind, forms, known)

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
        if not isinstance(value, int | float):
            raise LabError(
                f"{member.name} is a specialization constant, so it cannot be {value}, which "
                "changes from call to call. Make it a uniform or a push constant."
            )
        constants.append((number, word(kind, value)))
    uniforms = tuple(block(members, 16) for members in reflection.uniforms.values())
    push = block(reflection.pushed, 4)
    size, uses = (
        str(parameters.get("SUBGROUP_SIZE")),
        re.search("[sS]ubgroup|coopmat", variant.source),
    )
    required = int(size) if size.isdecimal() and uses else 0
    return TemplateBody(variant.name, variant, uniforms, push, tuple(constants), required)


def _fields(
    bind: Mapping[str, Any], forms: Mapping[str, Format], known: Mapping[str, Any], member: Member
) -> list[Field]:
    given, count = bind[member.name], len(member.scalars)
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
    if len(numbers) != count or not all(isinstance(n, int | float | sympy.Expr) for n in numbers):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise LabError(f"{keyword} must be, or return, {wanted}; got {given!r}.")
    fields = []
    for (offset, kind), number in zip(member.scalars, numbers, strict=True):
        value = number if isinstance(number, float) else sizes.simplify(number)
        if kind != "float" and isinstance(value, float) and not value.is_integer():
            raise LabError(f"{keyword} is {value}, and the shader declares it as {kind}.")
        fields.append(Field(offset, kind, value))
    return fields
