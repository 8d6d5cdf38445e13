"""A user's body, made fit for an ET-VK template: sizes come at run time, subgroups in any size."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence

from ...base.errors import LabError
from ...codegen.user_glsl import SOURCE_NUMBER, Body, Edit, edited, has_main, renames, with_main
from ...gpu.shaderc import ShaderError, compile_glsl
from .description import Operand

_UNSUPPORTED = {
    r"\bsubgroup[A-Z]\w*|\bgl_(Num)?Subgroup\w*|\bSUBGROUP_SIZE\b": (
        "ET-VK runs a shader at any subgroup size. cluster_sum and cluster_max can be exported."
    ),
    r"\bcoopmat": "cooperative matrices need more than Vulkan 1.1.",
    r"\bprintf\b": "printf works only in the lab. Take it out.",
}
# What the exported shader names, or calls, outside the body.
_TAKEN = (
    "all any barrier lessThan greaterThanEqual max min mix main texelFetch imageLoad imageStore "
    "PRECISION THREADS Block"
)


def _refusal(body: Body, offset: int, reason: str) -> LabError:
    return LabError(f"The body cannot be exported to ET-VK.\n{body.error(offset, reason)}")


def check(body: Body) -> None:
    for pattern, reason in _UNSUPPORTED.items():
        if found := re.search(pattern, body.code):
            raise _refusal(body, found.start(), reason)
    if found := re.search(r"\$|LINT|\\(?!\n)", body.text):
        raise _refusal(
            body, found.start(), f"ET-VK's generator gives {found[0]} a meaning of its own."
        )


def glsl_name(name: str, code: str) -> str:
    """The user's name for a variable, unless GLSL or the shader has another use for it."""
    try:
        compile_glsl(f"#version 450\nfloat {name};\nvoid main() {{}}")
    except ShaderError:
        return f"{name}_value"
    return f"{name}_value" if name in _TAKEN.split() or re.search(rf"\b{name}\s*\(", code) else name


def _run_time_globals(code: str, varying: Collection[str]) -> Iterator[Edit]:
    """Takes `const` from each global that follows from a size or a number."""
    known = set(varying)
    for found in re.finditer(r"\bconst\s+([^;(){}]*=[^;]*);", code):
        is_global = code.count("{", 0, found.start()) == code.count("}", 0, found.start())
        if is_global and not known.isdisjoint(re.findall(r"\w+", found[1])):
            known.update(re.findall(r"(\w+)\s*=(?!=)", found[1]))
            yield found.start(), found.start(1), ""


def translated(body: Body, operands: Sequence[Operand], names: Mapping[str, str]) -> str:
    """GLSL with a `main`, and with `#line`s that lead back to the user's. `names` are numbers'."""
    edits = list(renames(body.code, names))
    if has_main(body.code):
        words = ("size", "numel", "rows", "columns")
        varying = [*names, *(f"{own.name}_{word}" for own in operands for word in words)]
        edits += _run_time_globals(body.code, [*varying, "GLOBAL", "GROUP", "THREAD"])
    text = textwrap.dedent(edited(body.text, edits))
    if not has_main(body.code):
        text = textwrap.indent(text, "  ")
    shared, rest = with_main(text)
    return "\n".join([*shared, *rest])


def element_function(body: Body, operands: Sequence[Operand], names: Mapping[str, str]) -> str:
    """An elementwise body as a function of one element of each tensor."""
    names = {**names, **{own.name: glsl_name(own.name, body.code) for own in operands}}
    qualifiers = {"input": "", "output": "out ", "updated": "inout "}
    parameters = ", ".join(
        f"{qualifiers[own.role]}{'float' if own.is_float else 'int'} {names[own.name]}"
        for own in operands
    )
    text = textwrap.dedent(edited(body.text, list(renames(body.code, names))))
    lines = [f"void compute_element({parameters}) {{", f"#line 1 {SOURCE_NUMBER}"]
    return "\n".join([*lines, textwrap.indent(text, "  "), "}"])


def tidy(text: str) -> str:
    """The text without its `#line`s, or the blank lines that were kept for their sake."""
    text = re.sub(r"^#line .*\n|[ \t]+$", "", text, flags=re.MULTILINE)
    text = re.sub(r"^  (shared\s)", r"\1", text, flags=re.MULTILINE)
    return re.sub(r"(?<=\{\n)\n+|\n+(?=\n\})", "", text).strip()
