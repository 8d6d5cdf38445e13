"""What is wrong with a user's shader, found before anything is dispatched."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..gpu.shaderc import ShaderError, compile_glsl
from .language import SOURCE_NUMBER, VARIABLE, Body

_MAX_ERRORS = 3
# SPIR-V's opcodes, and its number for the storage class of shared memory.
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX = range(20, 25)
_ARRAY, _STRUCT, _POINTER, _CONSTANT, _VARIABLE = 28, 30, 32, 43, 59
_WORKGROUP = 4
_HEADER_WORDS = 5


def compiled(source: str, body: Body, vulkan: tuple[int, int]) -> bytes:
    """The SPIR-V, or an error that quotes the user's lines."""
    try:
        return compile_glsl(source, vulkan)
    except ShaderError as error:
        found: dict[int, str] = {}
        for line, message in re.findall(rf"^{SOURCE_NUMBER}:(\d+): error: (.*)", error.log, re.M):
            message = re.sub(rf"\b{VARIABLE}|_\d+d(?=_(load|store))|^'' : +", "", message)
            if "compilation terminated" not in message:
                found.setdefault(int(line), message.strip())
        places = [body.point_at(*item) for item in list(found.items())[:_MAX_ERRORS]]
        report = "\n".join(places) or error.log
        raise ShaderError(f"The shader does not compile.\n{report}", error.log) from None


def shared_bytes(spirv: bytes) -> int:
    """The shared memory that a module declares, laid out as Vulkan counts it."""
    words = np.frombuffer(spirv, np.uint32).tolist()
    layouts: dict[int, tuple[int, int]] = {}  # a type's size and alignment
    constants: dict[int, int] = {}
    variables, at = [], _HEADER_WORDS

    def packed(members: Sequence[int]) -> tuple[int, int]:
        end, widest = 0, 1
        for size, alignment in (layouts.get(member, (0, 1)) for member in members):
            end, widest = -(-end // alignment) * alignment + size, max(widest, alignment)
        return -(-end // widest) * widest, widest

    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        first, *rest = words[at + 1 : at + length] or [0]
        at += length
        if opcode in (_BOOL, _INT, _FLOAT):
            layouts[first] = (rest[0] // 8 if rest else 4,) * 2
        elif opcode == _VECTOR:
            size = layouts[rest[0]][0]
            layouts[first] = size * rest[1], size * (2 if rest[1] == 2 else 4)
        elif opcode in (_MATRIX, _ARRAY):
            stride, alignment = packed(rest[:1])
            count = rest[1] if opcode == _MATRIX else constants.get(rest[1], 0)
            layouts[first] = stride * count, alignment
        elif opcode in (_STRUCT, _POINTER):
            layouts[first] = packed(rest if opcode == _STRUCT else rest[1:])
        elif opcode == _CONSTANT:
            constants[rest[0]] = rest[1]
        elif opcode == _VARIABLE and rest[1] == _WORKGROUP:
            variables.append(first)
    return packed(variables)[0]


def check_workgroup(workgroup: Sequence[int], device: Capabilities) -> None:
    too_long = any(n > most for n, most in zip(workgroup, device.max_workgroup_size, strict=False))
    if too_long or math.prod(workgroup) > device.max_threads:
        raise LabError(
            f"A workgroup of {' x '.join(map(str, workgroup))} threads passes the device's "
            f"limit of {device.max_threads} in all and {device.max_workgroup_size} by axis. "
            "Make it smaller."
        )


def validate(body: Body, device: Capabilities, source: str, vulkan: tuple[int, int]) -> None:
    """Raise if the whole shader does not compile, or needs too much shared memory."""
    if (needed := shared_bytes(compiled(source, body, vulkan))) > device.max_shared_bytes:
        raise LabError(
            f"The shader declares {needed:,} bytes of shared memory, and the device's limit is "
            f"{device.max_shared_bytes:,}. Use smaller tiles."
        )
