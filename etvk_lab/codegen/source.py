"""Assembles a whole shader from a body, its ports and its constants."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import jinja2

from ..base.capabilities import Capabilities
from ..base.files import bundled
from ..base.sizes import Shape, largest
from . import accessors, glsl
from .accessors import Port

SHADERS = bundled("shaders")

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(SHADERS),
    undefined=jinja2.StrictUndefined,
    finalize=glsl.literal,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)

_templates.globals["largest"] = largest

# An extension is enabled when the shader's text needs it.
_EXTENSIONS = {
    r"\[\[\w*unroll": "EXT_control_flow_attributes",
    r"float16_t|f16vec": "EXT_shader_explicit_arithmetic_types_float16 EXT_shader_16bit_storage",
    r"int8_t|[iu]8vec": "EXT_shader_explicit_arithmetic_types_int8 EXT_shader_8bit_storage",
    r"int64_t|i64vec": "EXT_shader_explicit_arithmetic_types_int64",
    r"subgroup[A-Z]|gl_Subgroup": "KHR_shader_subgroup_arithmetic KHR_shader_subgroup_shuffle",
    r"coopmat": "KHR_cooperative_matrix KHR_memory_scope_semantics",
    r"gl_ScopeWorkgroup": "NV_cooperative_matrix2",
    r"spirv_execution_mode": "EXT_spirv_intrinsics",
}


@dataclass(frozen=True)
class Recipe:
    """Everything that a shader's text depends on, so that equal layers share one shader."""

    shader: str
    """A file in `shaders/`, without its suffix."""
    ports: tuple[Port, ...]
    constants: tuple[tuple[str, type, Any], ...]
    """Names, types and values. The types keep 1, 1.0 and True apart as cache keys."""
    threads: tuple[int, ...]
    folded_groups: Shape | None
    """The launch that the body sees, when it must be folded to fit the device's grid."""
    device: Capabilities
    symbols: tuple[Any, ...]
    """The program's dims and scalars, in their order in the sizes buffer."""
    body: str | None = None
    """A user's GLSL, which replaces the file and is not a template."""
    checked: bool = False


@dataclass(frozen=True)
class Shader:
    source: str
    bindings: tuple[str, ...]
    reads_sizes: bool
    can_fault: bool


@functools.lru_cache(maxsize=2048)
def render_body(recipe: Recipe) -> str:
    if recipe.body is not None:
        return recipe.body
    context = {name: value for name, _, value in recipe.constants}
    context |= {port.name: port for port in recipe.ports}
    # A GPU needs these loops unrolled to keep arrays in registers. A CPU driver, whose subgroups
    # are narrow, would run no faster, and takes several times as long to compile them.
    context["gpu_unroll"] = "[[dont_unroll]]" if recipe.device.narrow_subgroups else "[[unroll]]"
    return _templates.get_template(f"{recipe.shader}.glsl").render(
        context, ports=recipe.ports, device=recipe.device, THREADS=math.prod(recipe.threads)
    )


def _without_comments(code: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", code, flags=re.DOTALL)


def unserved_ports(recipe: Recipe) -> list[str]:
    code = _without_comments(render_body(recipe))
    return [port.name for port in recipe.ports if not port.serves(code)]


@functools.cache
def _helpers() -> dict[str, str]:
    """The functions of `prelude.glsl` by name, each after those that it calls."""
    paragraphs = (SHADERS / "include" / "prelude.glsl").read_text().split("\n\n")[1:]
    return {re.findall(r"(\w+)\(", _without_comments(text))[0]: text.strip() for text in paragraphs}


def _needed_helpers(code: str) -> str:
    needed: list[str] = []
    for name, text in reversed(_helpers().items()):
        if re.search(rf"\b{name}\s*\(", code) and not re.search(rf"^\w+ {name}\s*\(", code, re.M):
            needed.insert(0, text + "\n")
            code += re.sub(rf"^\w+ {name}\(", "", _without_comments(text), flags=re.M)
    return "\n".join(needed)


@functools.lru_cache(maxsize=2048)
def assemble(recipe: Recipe) -> Shader:
    body = render_body(recipe)
    code = _without_comments(body)
    bindings: list[str] = []
    ports = []
    for port in recipe.ports:
        ports.append(accessors.generate(port, len(bindings), code, recipe.checked))
        bindings += port.bindings
    defines = {
        name: glsl.literal(value)
        for name, _, value in recipe.constants
        if name.isupper() and value is not None
    }
    folded = [glsl.literal(count) for count in recipe.folded_groups or ()]
    code = _without_comments("\n".join([*ports, *defines.values(), *folded])) + code
    helpers = _needed_helpers(code)
    slots = {
        name: slot
        for slot, name in enumerate(map(glsl.symbol_name, recipe.symbols))
        if re.search(rf"\b{name}\b", code)
    }
    can_fault = bool(re.search(r"\bfault\(", code + _without_comments(helpers)))
    text = _templates.get_template("include/frame.glsl").render(
        device=recipe.device,
        threads=recipe.threads,
        THREADS=math.prod(recipe.threads),
        uses_subgroups=bool(re.search(r"subgroup[A-Z]|gl_Subgroup", code)),
        slots=slots,
        can_fault=can_fault,
        first_free_binding=len(bindings),
        defines=defines,
        folded=folded,
        helpers=helpers,
        accessors="\n".join(ports),
        body=body,
    )
    code = _without_comments(text)
    needed = " ".join(names for pattern, names in _EXTENSIONS.items() if re.search(pattern, code))
    extensions = "".join(f"#extension GL_{name} : require\n" for name in needed.split())
    bindings += ["uniform"] * bool(slots) + ["buffer"] * can_fault
    return Shader(f"#version 450\n{extensions}{text}", tuple(bindings), bool(slots), can_fault)
