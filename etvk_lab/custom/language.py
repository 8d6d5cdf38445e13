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


def variable(name: str) -> str:
    return VARIABLE + (name.replace("_", "U") if _odd(name) else name)


def _odd(name: str) -> bool:
    """Whether GLSL would refuse the name, or one that is made from it."""
    return "__" in f"_{name}_" or name.lower().startswith("gl_") or name == "gl"


def _stem(name: str) -> str:
    return variable(name) if _odd(name) else name


def _as_variables(code: str, names: Collection[str]) -> Iterator[Edit]:
    return renames(code, {name: variable(name) for name in names})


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
    macros, prints = _printing(body)
    renamed = _as_variables(body.code, {*tensors, *outputs, *numbers})
    text = edited(body.text, [*renamed, *prints])
    # All bits set is how an unwritten element looks, so one that is never assigned looks the same.
    unset = {"float": "uintBitsToFloat(0xffffffffu)"}
    return "\n".join(
        [
            *_definitions(numbers, constants),
            *macros,
            *["if (false) fault();  // an array's guard needs it"] * ("[" in body.code),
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
    macros, prints = _printing(body)
    edits = [*_as_variables(code, numbers), *prints]
    lines = _definitions(numbers, constants) + macros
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
