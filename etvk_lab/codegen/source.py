"""A whole shader with its interface, and the frame that makes one of a body's text."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..base.capabilities import Capabilities
from ..base.sizes import Bounded, Shape, round_up
from . import accessors, glsl, prelude, printf, templates
from .accessors import Binding, Descriptor
from .blocks import FIRST_GROUP, Block, Field, Recorded
from .templates import Replacements, without_comments

# An extension is enabled when the shader's text needs it.
_EXTENSIONS = {
    r"\[\[\w*unroll": "EXT_control_flow_attributes",
    r"float16_t|f16vec": "EXT_shader_explicit_arithmetic_types_float16 EXT_shader_16bit_storage",
    r"uint16_t|u16vec": "EXT_shader_16bit_storage",
    r"int8_t|[iu]8vec": "EXT_shader_explicit_arithmetic_types_int8 EXT_shader_8bit_storage",
    r"int64_t|i64vec": "EXT_shader_explicit_arithmetic_types_int64",
    r"subgroup[A-Z]|gl_Subgroup": "KHR_shader_subgroup_arithmetic KHR_shader_subgroup_shuffle",
    r"coopmat": "KHR_cooperative_matrix KHR_memory_scope_semantics",
    r"gl_ScopeWorkgroup|coopMatReduceNV": "NV_cooperative_matrix2",
    r"spirv_execution_mode|spirv_instruction": "EXT_spirv_intrinsics",
}


@dataclass(frozen=True)
class Frame:
    """All that a shader's text depends on, apart from its body."""

    bindings: tuple[Binding, ...]
    threads: tuple[int, ...]
    device: Capabilities
    absent: tuple[str, ...] = ()
    """The names of the optional tensors that were not given."""
    flattened_groups: Shape | None = None
    """The launch that the body sees, when it must be flattened to fit the device's grid."""
    symbols: tuple[Bounded, ...] = ()
    """The program's dims and scalars, in their order in the sizes buffer."""
    replacements: Replacements = ()
    mirrors: tuple[Binding, ...] = ()
    """Buffers that get all that is stored to a texture. The body knows nothing of them."""
    sliced: bool = False
    """Whether a launch is a part of the whole, whose first workgroup is a push constant."""


@dataclass(frozen=True)
class Shader:
    """GLSL that compiles as it is, and all that the runtime needs to launch it."""

    source: str
    descriptors: tuple[Descriptor, ...]
    """Those of the dispatch's tensors, then the uniform blocks, then the buffer for faults."""
    names: tuple[str, ...]
    """What the body calls each descriptor. The parts of a split tensor share a name."""
    slots: tuple[int, ...]
    """The number of each descriptor's binding."""
    uniforms: tuple[Block, ...]
    push: Block
    constants: tuple[tuple[int, bytes], ...] = ()
    """Specialization constants: the id, and the value."""
    vulkan: tuple[int, int] | None = None
    """The version to compile for. By default, the device's."""
    can_fault: bool = False
    """Whether it binds the buffer for faults, which also takes the lines that it prints."""
    formats: tuple[str, ...] = ()
    """Those of its `printf` calls."""
    pinned: bool = False
    """Whether it must run at the device's usual subgroup size. Otherwise the driver picks one."""
    robust: bool = False
    """Whether the driver must keep its accesses within their bindings."""


def _words(values: tuple[Bounded | Recorded, ...], multiple: int) -> Block:
    fields = tuple(Field(4 * slot, "int", value) for slot, value in enumerate(values))
    return Block(round_up(4 * len(fields), multiple), fields)


def framed(body: str, frame: Frame, defines: Mapping[str, str], pin_if: str) -> Shader:
    """A body with its accessors and the functions that it calls, in `include/frame.glsl`.

    Code that uses subgroups and matches the pattern `pin_if` gets the usual subgroup size.
    """
    code = without_comments(body) + "".join(f" {mirror.name}_store4" for mirror in frame.mirrors)
    descriptors: list[Descriptor] = []
    names: list[str] = []
    bindings: list[str] = []
    for binding in (*frame.bindings, *frame.mirrors):
        # Mirrors come first in the text, since a texture's accessor calls them.
        place = 0 if binding in frame.mirrors else len(bindings)
        bindings.insert(place, accessors.generate(binding, len(descriptors), code))
        descriptors += binding.descriptors
        names += [binding.name] * len(binding.descriptors)
    flattened = [glsl.literal(count) for count in frame.flattened_groups or ()]
    code = without_comments("\n".join([*bindings, *defines.values(), *flattened])) + code
    helpers = prelude.link(code, frame.replacements)
    slots = {
        name: slot
        for slot, name in enumerate(map(glsl.symbol_name, frame.symbols))
        if re.search(rf"\b{name}\b", code)
    }
    formats = printf.formats(body)
    can_fault = bool(formats or re.search(r"\bfault\(", code + without_comments(helpers)))
    uses_subgroups = bool(re.search(r"subgroup[A-Z]|gl_Subgroup", code))
    pinned = frame.device.pins_subgroups and uses_subgroups and bool(re.search(pin_if, code))
    context = dict(
        device=frame.device,
        threads=frame.threads,
        THREADS=math.prod(frame.threads),
        uses_subgroups=uses_subgroups,
        pinned=pinned,
        sliced=frame.sliced,
        slots=slots,
        can_fault=can_fault,
        printf=printf if formats else None,
        first_free_binding=len(descriptors),
        defines=defines,
        flattened=flattened,
        helpers=helpers,
        accessors="\n".join(bindings),
        body=body,
    )
    text = templates.render("include/frame.glsl", context, frame.replacements)
    code = without_comments(text)
    needed = " ".join(names for pattern, names in _EXTENSIONS.items() if re.search(pattern, code))
    needed += " GOOGLE_cpp_style_line_directive"  # it lets #line name a file
    extensions = "".join(f"#extension GL_{name} : require\n" for name in needed.split())
    if slots:
        descriptors.append("uniform")
        names.append("Sizes")
    if can_fault:
        descriptors.append("buffer")
        names.append("Faults")
    return Shader(
        f"#version 450\n{extensions}{text}",
        tuple(descriptors),
        tuple(names),
        slots=tuple(range(len(descriptors))),
        uniforms=(_words(frame.symbols, 16),) if slots else (),
        push=_words((*(FIRST_GROUP if frame.sliced else ()), Recorded.TAG), 4),
        can_fault=can_fault,
        formats=formats,
        pinned=pinned,
    )
