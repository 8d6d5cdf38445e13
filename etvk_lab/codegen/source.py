"""Assembles a whole shader from a body, its bindings and its constants."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

from ..base.capabilities import Capabilities
from ..base.sizes import Bounded, Shape
from . import accessors, glsl, prelude, printf, templates
from .accessors import Binding
from .blocks import Block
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
    r"gl_ScopeWorkgroup": "NV_cooperative_matrix2",
    r"spirv_execution_mode|spirv_instruction": "EXT_spirv_intrinsics",
}


@dataclass(frozen=True)
class ShaderKey:
    """Everything that a shader's text depends on, so that equal layers share one shader."""

    shader: str
    """A file in `shaders/`, without its suffix."""
    bindings: tuple[Binding, ...]
    constants: tuple[tuple[str, type, Any], ...]
    """Names, types and values. The types keep 1, 1.0 and True apart as cache keys."""
    threads: tuple[int, ...]
    flattened_groups: Shape | None
    """The launch that the body sees, when it must be flattened to fit the device's grid."""
    device: Capabilities
    symbols: tuple[Bounded, ...]
    """The program's dims and scalars, in their order in the sizes buffer."""
    body: str | None = None
    """A user's GLSL, which replaces the file and is not a template."""
    checked: bool = False
    replacements: Replacements = ()
    mirrors: tuple[Binding, ...] = ()
    """Buffers that get all that is stored to a texture. The body knows nothing of them."""
    sliced: bool = False
    """Whether a launch is a part of the whole, whose first workgroup is a push constant."""


@dataclass(frozen=True)
class Shader:
    source: str
    descriptors: tuple[str, ...]
    reads_sizes: bool
    can_fault: bool
    """Whether it binds the buffer for faults, which also takes the lines that it prints."""
    formats: tuple[str, ...] = ()
    """Those of its `printf` calls."""
    pinned: bool = False
    """Whether it must run at the device's usual subgroup size. Otherwise the driver picks one."""


@dataclass(frozen=True, kw_only=True)
class ForeignShader(Shader):
    """A whole shader that declares its own interface, as ET-VK's templates do.

    Its descriptors are the dispatch's tensors, and then its uniform blocks.
    """

    slots: tuple[int, ...]
    """The number of each descriptor's binding."""
    uniforms: tuple[Block, ...]
    push: Block
    constants: tuple[tuple[int, bytes], ...]
    """Specialization constants: the id, and the value."""
    vulkan: tuple[int, int]


@functools.lru_cache(maxsize=2048)
def render_body(key: ShaderKey) -> str:
    if key.body is not None:
        return key.body
    context = {name: value for name, _, value in key.constants}
    context |= {binding.name: binding for binding in key.bindings}
    # A GPU needs these loops unrolled to keep arrays in registers. A CPU driver, whose subgroups
    # are narrow, would run no faster, and takes several times as long to compile them.
    context["gpu_unroll"] = "[[dont_unroll]]" if key.device.narrow_subgroups else "[[unroll]]"
    context |= {"bindings": key.bindings, "device": key.device, "THREADS": math.prod(key.threads)}
    return templates.render(f"{key.shader}.glsl", context, key.replacements)


def unserved_bindings(key: ShaderKey) -> list[str]:
    code = without_comments(render_body(key))
    return [binding.name for binding in key.bindings if not binding.serves(code)]


@functools.lru_cache(maxsize=2048)
def assemble(key: ShaderKey) -> Shader:
    body = render_body(key)
    code = without_comments(body)
    descriptors: list[str] = []
    bindings = []
    code += "".join(f" {mirror.name}_store4" for mirror in key.mirrors)
    for binding in key.bindings:
        bindings.append(accessors.generate(binding, len(descriptors), code, key.checked))
        descriptors += binding.descriptors
    for mirror in key.mirrors:  # first in the text, since a texture's accessor calls them
        bindings.insert(0, accessors.generate(mirror, len(descriptors), code, False))
        descriptors += mirror.descriptors
    defines = {
        name: glsl.literal(value)
        for name, _, value in key.constants
        if name.isupper() and value is not None
    }
    given = {binding.name.upper() for binding in key.bindings}
    for name in re.findall(r"#if !?HAS_(\w+)", code) if key.body is None else ():
        defines[f"HAS_{name}"] = glsl.literal(name in given)
    flattened = [glsl.literal(count) for count in key.flattened_groups or ()]
    code = without_comments("\n".join([*bindings, *defines.values(), *flattened])) + code
    helpers = prelude.link(code, key.replacements)
    slots = {
        name: slot
        for slot, name in enumerate(map(glsl.symbol_name, key.symbols))
        if re.search(rf"\b{name}\b", code)
    }
    formats = printf.formats(body)
    can_fault = bool(formats or re.search(r"\bfault\(", code + without_comments(helpers)))
    uses_subgroups = bool(re.search(r"subgroup[A-Z]|gl_Subgroup", code))
    # A required size can cost a kernel its registers. The library's reductions suit any size.
    counts_on_size = key.body is not None or bool(re.search(r"\bSUBGROUP_SIZE\b|coopmat", code))
    pinned = key.device.pins_subgroups and uses_subgroups and counts_on_size
    frame = dict(
        device=key.device,
        threads=key.threads,
        THREADS=math.prod(key.threads),
        uses_subgroups=uses_subgroups,
        pinned=pinned,
        sliced=key.sliced,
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
    text = templates.render("include/frame.glsl", frame, key.replacements)
    code = without_comments(text)
    needed = " ".join(names for pattern, names in _EXTENSIONS.items() if re.search(pattern, code))
    needed += " GOOGLE_cpp_style_line_directive"  # it lets #line name a file
    extensions = "".join(f"#extension GL_{name} : require\n" for name in needed.split())
    if slots:
        descriptors.append("uniform")
    if can_fault:
        descriptors.append("buffer")
    text = f"#version 450\n{extensions}{text}"
    return Shader(text, tuple(descriptors), bool(slots), can_fault, formats, pinned)
