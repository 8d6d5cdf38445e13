"""The two instrumented forms of a shader: guarded, for a user's ordinary runs, and recording."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from ..codegen.bodies import ShaderBody
from ..codegen.listing import DIRECTIVE, USER_FILE, Listing, listing
from ..codegen.source import Shader
from ..codegen.templates import SHADERS
from ..codegen.user_glsl import SOURCE_NUMBER
from ..gpu.device import Device
from ..gpu.instrumenter import Instrumenter, Site
from ..gpu.pipelines import Interface, Pipeline, pipeline
from ..gpu.shaderc import compile_glsl

MAX_SITES, MAX_EVENTS = 4096, 1 << 21
TAG_BITS = 20
"""A fault's word holds the dispatch's tag in these, and above them the guard's number from 1."""
_GUARD = """
int lab_index(const int lab_site, const int lab_at, const int lab_count) {{
  if (uint(lab_at) < uint(lab_count)) return lab_at;
  {report}
  return 0;
}}
void main() {{ if (false) lab_index(0, 0, 0); lab_main(); }}
"""
_REPORT = f"faulty_dispatch = this_dispatch | lab_site + 1 << {TAG_BITS};"
_RECORD = "\nvoid main() { if (!lab_runs) return; lab_main(); lab_end(); }\n"


def variable_name(name: str) -> str:
    """The name of a binding, an accessor or an array, without what the lab added to it."""
    return re.sub(r"^user_|(_\d+d)?(_(load|store)4?)?$", "", name)


class Instrumented(NamedTuple):
    spirv: bytes
    sites: list[Site]
    lines: Listing


def _compiled(shader: Shader, vulkan: tuple[int, int], head: str, tail: str) -> bytes:
    """The shader between two texts. Its lines keep their places in `source` as their numbers."""
    source = re.sub(r"\bmain\b", "lab_main", DIRECTIVE.sub("", shader.source))
    version = re.search(r"^[ \t]*#[ \t]*version.*\n", source, re.MULTILINE)
    assert version
    before, after = source[: version.end()], source[version.end() :]
    next_line = before.count("\n") + 1
    head = f"#line 1000000\n{head}\n#line {next_line}\n"
    return compile_glsl(before + head + after + tail, shader.vulkan or vulkan, debug=True)


@functools.lru_cache(maxsize=256)
def guarded(shader: Shader, vulkan: tuple[int, int]) -> Instrumented | None:
    """With each index in a user's GLSL kept within its array. None if there is no such index."""
    if f"#line 1 {SOURCE_NUMBER}" not in shader.source:
        return None
    lines = {at: line for at, line in listing(shader.source).items() if line.file == USER_FILE}
    if not any("[" in line.text for line in lines.values()):
        return None
    spirv = _compiled(shader, vulkan, "", _GUARD.format(report=_REPORT * shader.can_fault))
    done = Instrumenter(spirv, lines, shader.source.count("\n") + 1)
    return Instrumented(done.spirv, done.sites, lines)


def interface_of(shader: Shader) -> Interface:
    length = shader.push.length
    return Interface(shader.slots, shader.constants, length, shader.vulkan, shader.pinned)


def ordinary_pipeline(device: Device, shader: Shader, captures: bool = False) -> Pipeline:
    """What a call runs."""
    guards = guarded(shader, device.adapter.version)
    code, interface = guards.spirv if guards else shader.source, interface_of(shader)
    return pipeline(
        device, code, shader.descriptors, shader.robust, interface._replace(captures=captures)
    )


@functools.lru_cache(maxsize=256)
def recording(
    body: ShaderBody, shader: Shader, vulkan: tuple[int, int], threads: int, tensors: int
) -> Instrumented:
    """With a log, bound after all else. The first `tensors` bindings are watched."""
    names = {"BINDING": max(shader.slots) + 1, "THREADS": threads}
    names |= {"MAX_SITES": MAX_SITES, "MAX_EVENTS": MAX_EVENTS}
    head = "".join(f"#define LAB_{name} {value}\n" for name, value in names.items())
    head += (SHADERS / "include" / "recorder.glsl").read_text(encoding="utf-8")
    spirv, lines = _compiled(shader, vulkan, head, _RECORD), body.listing(shader)
    constants = {number: int.from_bytes(value, "little") for number, value in shader.constants}
    last_line = shader.source.count("\n") + 1
    done = Instrumenter(spirv, lines, last_line, shader.slots[:tensors], constants)
    return Instrumented(done.spirv, done.sites, lines)
