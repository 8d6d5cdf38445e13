"""Generates the GLSL through which a kernel reaches a tensor, whatever its layout.

For a tensor `x` seen with index (i0, ..., ik), a body may use:

    x_load(i0, ..., ik)             one element
    x_load4(i0, ..., ik)            four from ik on, where ik is a multiple of 4; zero past the end
    x_load2x4(i0, ..., ik)          eight floats likewise, as a mat2x4: one load, for aligned halves
    x_load_halves(i0, ..., ik)      the same eight as halves, packed in a uvec4
    x_store(i0, ..., ik, value)
    x_store4(i0, ..., ik, values)   lanes past the end are dropped
    x_offset(i0, ..., ik)           for tuned kernels: the place in x_data[], the raw buffer
    x_data4[], x_words[]            the same memory as vectors of four elements, or of 16 bytes

Only what the body mentions is generated.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import torch

from ..base import sizes
from ..base.sizes import Shape
from . import glsl
from .formats import Format
from .glsl import literal
from .views import Inside, Lanes, View, lanes, lies_in_runs

Descriptor = Literal["buffer", "image", "sampler", "uniform"]
LOADS = frozenset({"load", "load4", "load2x4", "load_halves"})
_USES = (*LOADS, "store", "store4", "offset", "data", "data4", "words")
MIRROR = "_mirror"
"""Ends the name of a buffer that gets all that is stored to the texture of that name."""


@dataclass(frozen=True)
class Binding:
    """A view under the name that a shader gives it: all that the shader's text depends on."""

    name: str
    format: Format
    shape: Shape
    address: Shape
    written: bool
    sampled: bool = False
    """Whether a texture is read through a sampler, as in ET-VK. That is a little faster."""
    checked: bool = False
    """Whether its accessors guard every index."""
    inside: Inside = ()

    @classmethod
    def of(cls, name: str, view: View, written: bool, sampled: bool = False) -> Binding:
        sampled = sampled and view.format.is_texture and not written
        return cls(
            name, view.format, view.shape, view.address, written, sampled, inside=view.inside
        )

    @property
    def type(self) -> str:
        return glsl.value_type(self.format.dtype)

    @property
    def type4(self) -> str:
        return glsl.VECTORS[self.type]

    @property
    def lanes(self) -> Lanes:
        return lanes(self.format, self.shape, self.address)

    @property
    def descriptors(self) -> tuple[Descriptor, ...]:
        if self.format.is_texture:
            return ("sampler" if self.sampled else "image",)
        return tuple("buffer" for _ in self.format.page_bytes)

    def uses(self, body: str) -> set[str]:
        return set(re.findall(rf"\b{self.name}_({'|'.join(_USES)})\b", body))

    def serves(self, body: str) -> bool:
        """Whether the body can use this view as it lies. A texture is written in whole texels."""
        allowed = LOADS | ({"store4"} if self.lanes == "texel" else set())
        return not self.format.is_texture or self.uses(body) <= allowed


def generate(binding: Binding, number: int, body: str) -> str:
    """Declarations and functions for one binding."""
    mirrored = f"{binding.name}{MIRROR}_store4" in body
    return _Accessors(
        binding, number, binding.uses(body) | ({MIRROR} if mirrored else set())
    ).text()


class _Accessors:
    def __init__(self, binding: Binding, number: int, uses: set[str]) -> None:
        self.binding, self.number, self.uses = binding, number, uses
        self.name, self.form = binding.name, binding.format
        self.index = [f"i{axis}" for axis in range(len(binding.shape))]
        self.scalar, self.vector, self.texel_format = glsl.STORED[self.form.stored]
        self.width = literal(binding.shape[-1]) if binding.shape else "1"
        self.ragged = not binding.shape or not sizes.divisible(binding.shape[-1], 4)

    def text(self) -> str:
        form, uses = self.form, self.uses
        whole = self.binding.lanes in ("texel", "shared")
        eights = not uses.isdisjoint({"load2x4", "load_halves"})
        fours = "load4" in uses or (eights and not self._in_words())
        functions = {
            "load": "load" in uses or (fours and not whole),
            "load4": fours,
            "load2x4": eights,
            "load_halves": "load_halves" in uses,
            "store": "store" in uses or ("store4" in uses and not form.is_texture),
            "store4": "store4" in uses,
        }
        code = "".join(getattr(self, f"_{name}")() for name, used in functions.items() if used)
        where = self._texture() if form.is_texture else self._buffer(code)
        shape = ", ".join(map(literal, self.binding.shape))
        heading = f"// {self.name}[{shape}]: {form.packing}-packed {form.storage}"
        return f'#line 1 "generated accessors"\n{heading}\n{where}{code}'

    def _function(self, result: str, suffix: str, lines: list[str], value: str = "") -> str:
        parameters = ", ".join([f"int {i}" for i in self.index] + ([value] if value else []))
        if self.binding.checked and self.index and suffix.startswith(("load", "store")):
            pairs = zip(self.index, self.binding.shape, strict=True)
            outside = " || ".join(f"uint({i}) >= uint({literal(size)})" for i, size in pairs)
            if suffix.endswith("4"):
                outside += f" || ({self.index[-1]} & 3) != 0"
            escape = "{ fault(); return; }" if value else f"return {result}(0);"
            lines = [f"if ({outside}) {escape}", *lines]
        if self.binding.inside and suffix.startswith("load"):
            limits = (map(literal, pair) for pair in self.binding.inside)
            outside = " || ".join(f"uint({at}) >= uint({length})" for at, length in limits)
            lines = [f"if ({outside}) return {result}(0);", *lines]
        code = "".join(f"  {line}\n" for line in lines)
        return f"{result} {self.name}_{suffix}({parameters}) {{\n{code}}}\n"

    def _call(self, suffix: str, lane: int = 0, value: str = "") -> str:
        index = [*self.index[:-1], f"{self.index[-1]} + {lane}"] if lane else self.index
        return f"{self.name}_{suffix}({', '.join(index + ([value] if value else []))})"

    def _qualifiers(self) -> str:
        if not self.binding.written:
            return "readonly "
        # What a shader reads back may have been written by another of its workgroups.
        return "coherent " if self.uses & LOADS else ""

    def _texture(self) -> str:
        kind = {"f": "", "i": "i", "ui": "u"}[self.texel_format.lstrip("rgba0123456789")]
        n, c, h, w = map(literal, self.binding.address)
        packed = self.form.packed_axis
        c, h, w = (
            f"({at} >> 2)" if axis == packed else at for axis, at in enumerate((c, h, w), -3)
        )
        axes = self.form.dimensions
        place = ", ".join((w, h, f"{n} * {literal(self.form.texels[1])} + {c}")[:axes])
        if self.binding.sampled:
            declared = f"layout(binding = {self.number}) uniform {kind}sampler{axes}D"
        else:
            layout = f"layout(binding = {self.number}, {self.texel_format})"
            declared = f"{layout} uniform {self._qualifiers()}{kind}image{axes}D"
        texel = self._function(f"ivec{axes}", "texel", [f"return ivec{axes}({place});"])
        return f"{declared} {self.name}_image;\n{texel}"

    def _fetch(self) -> str:
        place = f"{self.name}_image, {self._call('texel')}"
        return f"texelFetch({place}, 0)" if self.binding.sampled else f"imageLoad({place})"

    def _buffer(self, code: str) -> str:
        arrays = {"data": self.scalar, "data4": self.vector, "words": "uvec4"}
        lines = []
        for page in range(len(self.form.page_bytes)):
            for suffix, element in arrays.items():
                name = f"{self.name}_{suffix}{self._page(page)}"
                if suffix in self.uses or f"{name}[" in code or suffix == "data":
                    lines.append(
                        f"layout(binding = {self.number + page}) {self._qualifiers()}"
                        f"buffer {name}_block {{ {element} {name}[]; }};\n"
                    )
        offset = self._function("int", "offset", [f"return {literal(self.binding.address[0])};"])
        return "".join(lines) + offset

    def _page(self, page: int) -> str:
        return f"_part{page}" if self.form.page_elements else ""

    def _in_buffer(self, statement: str, wide: bool) -> list[str]:
        """`statement` on the addressed element or vector, in whichever page holds it."""
        array, shift = (f"{self.name}_data4", " >> 2") if wide else (f"{self.name}_data", "")
        length, count = self.form.page_elements, len(self.form.page_bytes)
        if not length:
            return [statement.format(f"{array}[{self._call('offset')}{shift}]")]
        lines = [f"int at = {self._call('offset')};"]
        for page in range(count):
            test = f"if (at < {(page + 1) * length}) " if page < count - 1 else ""
            element = f"{array}{self._page(page)}[(at - {page * length}){shift}]"
            lines.append(f"{'else ' if page else ''}{test}{statement.format(element)}")
        return lines

    def _load(self) -> str:
        kind = self.binding.type
        if self.form.is_texture:
            lane = literal(self.binding.address[self.form.packed_axis])
            element = f"{self._fetch()}[{lane} & 3]"
            return self._function(kind, "load", [f"return {self._widened(kind, element)};"])
        lines = self._in_buffer(f"return {self._widened(kind, '{}')};", False)
        return self._function(kind, "load", lines)

    def _load4(self) -> str:
        kind, placement = self.binding.type4, self.binding.lanes
        lines = [f"{kind} values = {kind}(0);"]
        if placement == "apart":
            lines.append(f"values[0] = {self._call('load')};")
            for lane in range(1, 4 * bool(self.index)):
                guard = f"if ({self.index[-1]} + {lane} < {self.width}) " if self.ragged else ""
                lines.append(f"{guard}values[{lane}] = {self._call('load', lane)};")
        elif placement == "same":
            lines.append(f"values = {kind}({self._call('load')});")
        elif self.form.is_texture:
            lines.append(f"values = {self._widened(kind, self._fetch())};")
        else:
            lines += self._in_buffer(f"values = {self._widened(kind, '{}')};", True)
        if self.ragged and placement != "apart":
            # Padding may hold NaN, so it is replaced, not multiplied away.
            inside = f"lessThan({self.index[-1]} + ivec4(0, 1, 2, 3), ivec4({self.width}))"
            lines.append(f"values = mix({kind}(0), values, {inside});")
        return self._function(kind, "load4", [*lines, "return values;"])

    def _in_words(self) -> bool:
        binding = self.binding
        halves = self.form.stored == torch.float16
        return halves and lies_in_runs(self.form, binding.shape, binding.address, 8)

    def _words(self) -> str:
        return f"{self.name}_words[{self._call('offset')} >> 3]"

    def _load2x4(self) -> str:
        first, second = self._call("load4"), self._call("load4", 4)
        if not sizes.divisible(self.binding.shape[-1], 8):
            second = f"{self.index[-1]} + 4 < {self.width} ? {second} : vec4(0.0)"
        eight = (
            f"unpack_eight({self._words()})" if self._in_words() else f"mat2x4({first}, {second})"
        )
        return self._function("mat2x4", "load2x4", [f"return {eight};"])

    def _load_halves(self) -> str:
        words = self._words() if self._in_words() else f"pack_eight({self._call('load2x4')})"
        return self._function("uvec4", "load_halves", [f"return {words};"])

    def _widened(self, kind: str, stored: str) -> str:
        if self.form.stored == torch.bfloat16:
            return f"uintBitsToFloat({'uint' if kind == 'float' else 'uvec4'}({stored}) << 16)"
        return f"{kind}({stored})"

    def _narrowed(self, stored_type: str, value: str) -> str:
        """Image stores may truncate or saturate a half, so it is rounded beforehand."""
        half = torch.float16 in (self.form.dtype, self.form.stored)
        if self.form.stored == torch.bfloat16:
            value = f"floatBitsToUint(round_bfloat({value})) >> 16"
        elif self.form.dtype == torch.bfloat16:
            value = f"round_bfloat({value})"
        elif half and (self.form.is_texture or self.form.stored != torch.float16):
            value = f"round_half({value})"
        elif self.form.stored == torch.uint8 and not self.form.is_texture:
            value = f"{'uint' if stored_type == self.scalar else 'uvec4'}({value})"
        return f"{stored_type}({value})"

    def _store(self) -> str:
        lines = self._in_buffer(f"{{}} = {self._narrowed(self.scalar, 'value')};", False)
        return self._function("void", "store", lines, f"{self.binding.type} value")

    def _store4(self) -> str:
        if self.form.is_texture:
            kind = "uvec4" if self.texel_format.endswith("ui") else self.binding.type4
            texel = self._narrowed(kind, "values")
            lines = [f"imageStore({self.name}_image, {self._call('texel')}, {texel});"]
            if MIRROR in self.uses:
                lines.append(f"{self.name}{MIRROR}_store4({', '.join([*self.index, 'values'])});")
        else:
            whole = self._in_buffer(f"{{}} = {self._narrowed(self.vector, 'values')};", True)
            lines = [f"{self._call('store', 0, 'values[0]')};"]
            for lane in range(1, 4 * bool(self.index)):
                guard = f"if ({self.index[-1]} + {lane} < {self.width}) " if self.ragged else ""
                lines.append(f"{guard}{self._call('store', lane, f'values[{lane}]')};")
            if self.binding.lanes == "texel":
                lines = whole
            elif self.binding.lanes == "shared":
                test = f"if ({self.index[-1]} + 3 < {self.width}) {{"
                lines = [test, *(f"  {line}" for line in [*whole, "return;"]), "}", *lines]
        return self._function("void", "store4", lines, f"{self.binding.type4} values")
