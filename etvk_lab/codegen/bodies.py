"""What a dispatch runs: a body, which becomes a whole `Shader` once its tensors are known.

`ShaderFile` serves the library's kernels, pointwise formulas and the edits of `shaders=`.
`custom/bodies.py` has those of `elementwise=` and `glsl=`, and `custom/template_body.py` ET-VK's.
"""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import suggest
from . import glsl, templates
from .accessors import LOADS, Binding
from .listing import Listing, listing
from .source import Frame, Shader, framed
from .templates import without_comments
from .views import View


@dataclass(frozen=True)
class ShaderBody(ABC):
    """The defaults suit a body that declares its own bindings, and so takes them as they are."""

    name: str

    @abstractmethod
    def assemble(self, frame: Frame) -> Shader: ...

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return Binding.of(name, view, written)

    def unserved(self, frame: Frame) -> list[str]:
        """The names of the textures that it uses in ways that only a buffer allows."""
        return []

    def movable(self, frame: Frame) -> list[Binding]:
        """The bindings that it could read from either storage."""
        return []

    def adapted(self, frame: Frame) -> Shader | None:
        """Its shader in a frame that has mirrors or is sliced, if it can run in one."""
        return None

    def listing(self, shader: Shader) -> Listing:
        """The lines of its shader that were not generated, as their author knows them."""
        return listing(shader.source)

    def validate(self, shader: Shader, device: Capabilities, vulkan: tuple[int, int]) -> None:
        """A user's body raises here, in the user's own terms, if its shader cannot run."""
        return


class AccessorBody(ShaderBody):
    """GLSL that reaches its tensors through generated accessors, and so suits any layout."""

    @abstractmethod
    def text(self, frame: Frame) -> str: ...

    def unserved(self, frame: Frame) -> list[str]:
        code = without_comments(self.text(frame))
        return [binding.name for binding in frame.bindings if not binding.serves(code)]

    def movable(self, frame: Frame) -> list[Binding]:
        code = self.text(frame)
        return [each for each in frame.bindings if not each.written and each.uses(code) <= LOADS]

    def adapted(self, frame: Frame) -> Shader | None:
        return self.assemble(frame)


@dataclass(frozen=True)
class ShaderFile(AccessorBody):
    """`shaders/<name>.glsl`, or the file that replaces it. `shader_file` makes one."""

    constants: tuple[tuple[str, type, Any], ...] = ()
    """Names, types and values. The types keep 1, 1.0 and True apart as cache keys."""

    def with_constants(self, **constants: Any) -> Self:
        """The template sees each by name, and those in capitals are also `#define`d."""
        known = templates.words_in(f"{self.name}.glsl")
        for name in constants.keys() - known:
            raise TypeError(f"{self.name}.glsl uses no constant {name}.{suggest(name, known)}")
        return self.with_common_constants(constants)

    def with_common_constants(self, constants: Mapping[str, Any]) -> Self:
        """Those that a family of kernels shares, of which one kernel may need only some."""
        added = (
            (name, type(value), sizes.simplify(value) if sizes.symbols_in(value) else value)
            for name, value in constants.items()
        )
        return replace(self, constants=(*self.constants, *added))

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return Binding.of(name, view, written, sampled=True)

    def text(self, frame: Frame) -> str:
        return _rendered(self, frame)

    def assemble(self, frame: Frame) -> Shader:
        return _assembled(self, frame)


def shader_file(name: str, /, **constants: Any) -> ShaderFile:
    """A file of `shaders/` with its constants. One that the file never mentions is an error."""
    return ShaderFile(name).with_constants(**constants)


@functools.lru_cache(maxsize=2048)  # so that equal layers share one shader
def _rendered(file: ShaderFile, frame: Frame) -> str:
    device = frame.device
    context = {name: value for name, _, value in file.constants} | dict.fromkeys(frame.absent)
    context |= {binding.name: binding for binding in frame.bindings}
    # A GPU needs these loops unrolled to keep arrays in registers. A CPU driver, whose subgroups
    # are narrow, would run no faster, and takes several times as long to compile them.
    context["gpu_unroll"] = "[[dont_unroll]]" if device.narrow_subgroups else "[[unroll]]"
    context |= {"bindings": frame.bindings, "device": device, "THREADS": math.prod(frame.threads)}
    return templates.render(f"{file.name}.glsl", context, frame.replacements)


@functools.lru_cache(maxsize=2048)
def _assembled(file: ShaderFile, frame: Frame) -> Shader:
    text = file.text(frame)
    defines = {
        name: glsl.literal(value)
        for name, _, value in file.constants
        if name.isupper() and value is not None
    }
    given = {binding.name.upper() for binding in frame.bindings}
    for name in re.findall(r"#if !?HAS_(\w+)", without_comments(text)):
        defines[f"HAS_{name}"] = glsl.literal(name in given)
    # A required size can cost a kernel its registers. The library's reductions suit any size.
    return framed(text, frame, defines, pin_if=r"\bSUBGROUP_SIZE\b|coopmat")
