"""A user's GLSL, made ready for the frame and the accessors that built-in kernels use.

Every edit keeps the text on its own line, so the compiler's line numbers are the user's.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..base import sizes
from ..base.sizes import Shape
from ..codegen import glsl, printf
from ..codegen.user_glsl import (
    NAME,
    SOURCE_NUMBER,
    STRING,
    Body,
    Edit,
    accesses,
    bracketed,
    edited,
    renames,
    with_main,
)

VARIABLE = "user_"
"""Before each of the user's names, which could otherwise be GLSL's: `out` and `input` are."""

_CONTAINED = (
    "int contained(int i, int length) { if (uint(i) < uint(length)) return i; fault(); return 0; }"
)


def variable(name: str) -> str:
    return VARIABLE + (name.replace("_", "U") if _odd(name) else name)


def _odd(name: str) -> bool:
    """Whether GLSL would refuse the name, or one that is made from it."""
    return "__" in f"_{name}_" or name.lower().startswith("gl_") or name == "gl"


def _stem(name: str) -> str:
    return variable(name) if _odd(name) else name


def _as_variables(code: str, names: Collection[str]) -> Iterator[Edit]:
    return renames(code, {name: variable(name) for name in names})


def _declarators(code: str) -> Iterator[tuple[re.Match[str], bool]]:
    """Each name that is declared, and whether it is an array that may be indexed out of range."""
    kind = r"(?!return\b|else\b|do\b)\w+(\[[^\]]*\][ \t]*|[ \t]+)"
    start = rf"(?<![#\w])(const\s+)?{kind}(?=\w+\s*[\[,=;])"
    declarator = re.compile(r"\s*(\w+)\s*([\[,=;])")
    for found in re.finditer(start, code):
        at = found.end()
        while name := declarator.match(code, at):
            yield name, not found[1] and "[" in found[2] + name[2]
            at = name.start(2)
            while at < len(code) and code[at] not in ",;)":
                at = (bracketed(code, at)[0] if code[at] in "([" else at) + 1
            if code[at : at + 1] != ",":
                break
            at += 1


def _guards(code: str) -> Iterator[Edit]:
    """Keeps every index into a shared or local array within the array."""
    names = list(_declarators(code))
    declared = {name.start(1) for name, _ in names}
    arrays = {name[1] for name, is_array in names if is_array}
    for use in re.finditer(rf"{NAME}(\w+)\s*(?=\[)", code):
        at, array = use.end(), use[1]
        while use[1] in arrays and use.start() not in declared and code[at : at + 1] == "[":
            end, _ = bracketed(code, at)
            if code[end : end + 1] != "]":
                break
            yield at + 1, at + 1, "contained(int("
            yield end, end, f"), {array}.length())"
            at, array = end + 1, f"{array}[0]"


def _printing(body: Body) -> tuple[list[str], list[Edit]]:
    """A macro for each `printf`, and the edits that call it without the format."""
    lines: list[str] = []
    edits: list[Edit] = []
    for number, call in enumerate(re.finditer(rf"{NAME}printf\s*\(", body.code)):
        found = re.compile(rf"\s*{STRING}\s*(,|(?=\)))").match(body.text, call.end())
        if not found:
            raise body.error(call.start(), 'printf takes a format first: printf("%f", value).')
        given = bracketed(body.code, call.end() - 1)[1] - bool(found[2])
        try:
            lines += printf.macro(number, found[1], given)
        except ValueError as error:
            raise body.error(call.start(), str(error)) from None
        newlines = "\n" * body.text.count("\n", call.start(), found.end())
        edits.append((call.start(), found.end(), f"printf_{number}({newlines}"))
    return lines, edits


def _refuse_raw_memory(body: Body, tensors: Collection[str]) -> None:
    stems = "|".join(map(re.escape, tensors))
    if found := re.search(rf"\blayout\s*\(|\b({stems})_(data4?|words|image)\b", body.code):
        raise body.error(
            found.start(),
            "the lab declares the workgroup and the bindings, and checks each access. Use "
            "workgroup=, and accessors such as x_load(i).",
        )


def _definitions(numbers: Mapping[str, str], constants: Mapping[str, Any]) -> list[str]:
    lines = [f"#define {name} {glsl.literal(value)}" for name, value in constants.items()]
    return lines + [f"#define {variable(name)} {code}" for name, code in numbers.items()]


def statement(
    body: Body,
    tensors: Collection[str],
    outputs: Mapping[str, str],
    wanted: str,
    numbers: Mapping[str, str],
    constants: Mapping[str, Any],
) -> str:
    """GLSL that leaves one element of the output `wanted` in `result`. `outputs` holds types."""
    _refuse_raw_memory(body, tensors)
    guards = list(_guards(body.code))
    macros, prints = _printing(body)
    renamed = _as_variables(body.code, {*tensors, *outputs, *numbers})
    text = edited(body.text, [*renamed, *guards, *prints])
    # All bits set is how an unwritten element looks, so one that is never assigned looks the same.
    unset = {"float": "uintBitsToFloat(0xffffffffu)"}
    return "\n".join(
        [
            *_definitions(numbers, constants),
            *macros,
            *(["#define contained(i, length) clamp(i, 0, length - 1)"] if guards else []),
            *(
                f"{kind} {variable(name)} = {unset.get(kind, -1)};"
                for name, kind in outputs.items()
                if name not in tensors
            ),
            "{",
            f"#line 1 {SOURCE_NUMBER}",
            text,
            "}",
            f"result = {variable(wanted)};",
        ]
    )


def program(
    body: Body,
    shapes: Mapping[str, Shape],
    outputs: Collection[str],
    numbers: Mapping[str, str],
    constants: Mapping[str, Any],
    library: str,
) -> tuple[str, dict[str, tuple[str, int]]]:
    """A whole shader body, and for each of its bindings the tensor and the number of indices."""
    _refuse_raw_memory(body, shapes)
    code, bindings = body.code, {}
    guards = list(_guards(code))
    macros, prints = _printing(body)
    edits = [*_as_variables(code, numbers), *guards, *prints]
    lines = _definitions(numbers, constants) + macros + ([_CONTAINED] if guards else [])
    for name, shape in shapes.items():
        for start, use, rank in accesses(code, name):
            if use.startswith("store") and name not in outputs:
                message = (
                    f"{name!r} is an input. The op writes to {', '.join(outputs)}; declare "
                    f"mutates={name!r} to write it in place."
                )
                raise body.error(start, message)
            if rank < min(len(shape), 1):
                raise body.error(start, "it needs an index: x_load(i), out_store(i, value).")
            binding = _stem(name) + (f"_{rank}d" if rank != len(shape) else "")
            bindings[binding] = name, rank
            edits.append((start, start + len(name), binding))
        if name in outputs and name not in (tensor for tensor, _ in bindings.values()):
            bindings[_stem(name)] = name, len(shape)
        for word, text in _sizes(shape).items():
            uses = list(re.finditer(rf"{NAME}{name}(?=_{word.partition('(')[0]}\b)", code))
            if uses:
                lines.append(f"#define {_stem(name)}_{word} {text}")
            edits += [(use.start(), use.end(), _stem(name)) for use in uses]
    shared, rest = with_main(edited(body.text, edits))
    return "\n".join([*lines, *shared, library, *rest]), bindings


def _sizes(shape: Shape) -> dict[str, str]:
    shape = shape or (1,)
    lengths, rank = ", ".join(map(glsl.literal, shape)), len(shape)
    return {
        "numel": glsl.literal(sizes.product(shape)),
        "rows": glsl.literal(sizes.product(shape[:-1])),
        "columns": glsl.literal(shape[-1]),
        "size(axis)": f"(int[]({lengths})[((axis) + {rank}) % {rank}])",
    }
