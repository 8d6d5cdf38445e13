"""The shader bodies of `elementwise=` and `glsl=`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ..base.capabilities import Capabilities
from ..codegen.accessors import Binding
from ..codegen.bodies import AccessorBody, ShaderFile
from ..codegen.listing import Listing, listing
from ..codegen.source import Frame, Shader, framed
from ..codegen.user_glsl import Body
from ..codegen.views import View
from . import diagnosis


@dataclass(frozen=True, kw_only=True)
class UserStatement(ShaderFile):
    """The library's pointwise shader, round a user's statement."""

    original: Body

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return Binding.of(name, view, written)  # storage images, as the exported files describe

    def listing(self, shader: Shader) -> Listing:
        return listing(shader.source, self.original.text)

    def validate(self, shader: Shader, device: Capabilities, vulkan: tuple[int, int]) -> None:
        diagnosis.validate(self.original, device, shader.source, vulkan)


@dataclass(frozen=True)
class UserProgram(AccessorBody):
    """A user's `main`, whose every access is checked."""

    code: str
    """What `language.program` made of the original."""
    original: Body

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return replace(Binding.of(name, view, written), checked=True)

    def text(self, frame: Frame) -> str:
        return self.code

    def assemble(self, frame: Frame) -> Shader:
        return _assembled(self.code, frame)

    def listing(self, shader: Shader) -> Listing:
        return listing(shader.source, self.original.text)

    def validate(self, shader: Shader, device: Capabilities, vulkan: tuple[int, int]) -> None:
        diagnosis.validate(self.original, device, shader.source, vulkan)


@functools.lru_cache(maxsize=256)
def _assembled(code: str, frame: Frame) -> Shader:
    # Any use of subgroups may count on their size.
    return replace(framed(code, frame, {}, pin_if="subgroup|Subgroup"), robust=True)
