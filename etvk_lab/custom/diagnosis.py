"""What is wrong with a user's shader, in the user's own terms."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Mapping, Sequence

import torch

from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..codegen import prelude
from ..codegen.user_glsl import SOURCE_NUMBER, Body
from ..gpu.shaderc import ShaderError, compile_glsl
from ..gpu.spirv import check_shared_bytes
from .language import VARIABLE
from .reference import common_shape

_MAX_ERRORS = 3
_MAX_VALUES = 4
_ACCESSORS = ("load", "load4", "store", "store4", "size", "numel", "rows", "columns")
_LAUNCH_NAMES = ("GLOBAL", "GROUP", "THREAD", "THREADS", "CLUSTER_SIZE", "THREAD_IN_CLUSTER")
_FROM_PYTORCH = {
    "silu": "x * sigmoid(x)",
    "relu": "max(x, 0.0)",
    "rsqrt": "inversesqrt(x)",
    "softplus": "log_add_exp(x, 0.0)",
}


def _advice(message: str, body: Body, line: int) -> str:
    """The likely slip behind one of the compiler's messages."""
    text = "".join(body.code.split("\n")[line - 1 : line])
    if re.search(r"\bout\s*\[", text):  # `out` is GLSL's own word
        return ". A tensor is not an array: write out_store(i, value)."
    if re.search(r"expecting .*SEMICOLON", message):
        return ". Does the statement before this end in a semicolon?"
    if "index out of range" in message:
        return ". A shader must stay within its own arrays. Hide a branch that is not taken in #if."
    unknown = re.match(r"'(\w+)' : (undeclared identifier|no matching overloaded)", message)
    if not unknown:
        return ""
    name, functions = unknown[1], prelude.signatures()
    tensor, _, accessor = name.rpartition("_")
    if name in _FROM_PYTORCH:
        return f". GLSL has no {name}: write {_FROM_PYTORCH[name]}."
    if functions.get(name):
        return f". There is {', and '.join(functions[name])}."
    if tensor and accessor in _ACCESSORS[:4]:
        return (
            ". Indices are ints; load and store move a float, load4 and store4 a vec4. If those "
            f"are right, is the tensor called {tensor!r}?"
        )
    known = {*re.findall(r"\w+", body.code), *functions, *_LAUNCH_NAMES} - {name}
    near = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    if tensor and accessor not in _ACCESSORS:
        endings = difflib.get_close_matches(accessor.lower(), _ACCESSORS, n=1, cutoff=0.7)
        near = [f"{tensor}_{ending}" for ending in endings] or near
    if not near and re.search(rf"\b{name}\s*\[", text):
        return f". If it is a tensor, write {name}_load(i) or {name}_store(i, value)."
    return f". Did you mean {near[0]!r}?" if near else ""


def compiled(source: str, body: Body, vulkan: tuple[int, int]) -> bytes:
    """The SPIR-V, or an error that quotes the user's lines."""
    try:
        return compile_glsl(source, vulkan)
    except ShaderError as error:
        found: dict[int, str] = {}
        for line, message in re.findall(rf"^{SOURCE_NUMBER}:(\d+): error: (.*)", error.log, re.M):
            message = re.sub(rf"\b{VARIABLE}|_\d+d(?=_(load|store))|^'' : +", "", message)
            message = re.sub(r"' ((temp|const|global|in|shared|highp) )+", "'", message)
            if "compilation terminated" not in message:
                found.setdefault(int(line), message.strip())
        places = [
            body.point_at(line, message + _advice(message, body, line))
            for line, message in list(found.items())[:_MAX_ERRORS]
        ]
        report = "\n".join(places) or error.log
        raise ShaderError(f"The shader does not compile.\n{report}", error.log) from None


def inputs_at(arguments: Mapping[str, object], shape: Sequence[int], at: Sequence[int]) -> str:
    """The inputs at an element of an output: each one's own element there, or else its row."""
    parts = []
    for name, given in arguments.items():
        if not isinstance(given, torch.Tensor):
            continue
        if common_shape([tuple(given.shape), tuple(shape)]) == tuple(shape):
            places = zip(at[len(at) - given.dim() :], given.shape, strict=True)
            index = [place if length > 1 else 0 for place, length in places]
            parts.append(f"{name}{index or ''} = {given[tuple(index)].item():.6g}")
        elif given.dim() and tuple(given.shape[:-1]) in (tuple(shape), tuple(shape[:-1])):
            index = list(at[: given.dim() - 1])
            row = given[tuple(index)]
            values = [f"{value:.6g}" for value in row[:_MAX_VALUES].tolist()]
            more = ", …" if len(row) > _MAX_VALUES else ""
            parts.append(f"{name}{index or ''} = [{', '.join(values)}{more}]")
    return f", where {', '.join(parts)}" if parts else ""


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
    check_shared_bytes(compiled(source, body, vulkan), device.max_shared_bytes)
