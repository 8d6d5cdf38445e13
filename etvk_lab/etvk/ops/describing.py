"""Works out, from an op's definition, all that the files of its export say."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from ...base import dtypes
from ...base.errors import LabError
from ...codegen.user_glsl import accesses
from . import body
from .description import (
    DTYPE_NAMES,
    ELEMENTWISE_RANK,
    MAX_RANK,
    Definition,
    Number,
    Operand,
    OpSpec,
    Role,
)
from .output_shapes import shape_rule
from .pattern import pattern_numbers
from .portable_source import portable_source


def _check_signature(op: Definition, tensors: Mapping[str, torch.Tensor]) -> None:
    parameters = inspect.signature(op.function).parameters
    problems = [
        f"{name!r} is keyword-only, and ET-VK passes arguments by position"
        for name, parameter in parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY
    ]
    for name, tensor in tensors.items():
        if tensor.dim() > MAX_RANK:
            problems.append(f"{name!r} has {tensor.dim()} dims, and a texture has {MAX_RANK}")
        if tensor.dtype not in DTYPE_NAMES:
            problems.append(f"{name!r} is {dtypes.name(tensor.dtype)}")
        if "__" in f"t_{name}_sizes":
            problems.append(f"{name!r} would give GLSL a name with two underscores in a row")
    if len({tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}) > 1:
        problems.append("its example mixes float32 and float16, and a variant has one float type")
    if problems:
        call = f"{op.function.__name__}({', '.join(parameters)})"
        raise LabError(f"{call} cannot be exported to ET-VK: {problems[0]}.")


def _operands(op: Definition) -> tuple[Operand, ...]:
    results = op.samples[0].results
    examples = {**results, **op.tensors}
    _check_signature(op, examples)
    operands = []
    for name, example in examples.items():
        role: Role = "updated" if name in results else "input"
        role = role if name in op.tensors else "output"
        if op.elementwise:
            uses = {"input": ["load4"], "output": ["store4"], "updated": ["load4", "store4"]}[role]
            own = Operand(name, role, example, ELEMENTWISE_RANK, True, tuple((u, 2) for u in uses))
        else:
            called = tuple((use, count) for _, use, count in accesses(op.body.code, name))
            own = Operand(name, role, example, example.dim(), name in op.merging, called)
        # Four neighbours that do not lie in one vector are loaded one by one, and if they may
        # span two texels they cannot be stored.
        needed = {*own.accessors, *(("load", n) for use, n in own.accessors if use == "load4")}
        in_buffer = "texture" not in op.storages or any(
            use == "store" or (use == "store4" and own.is_flat(count)) for use, count in needed
        )
        operands.append(replace(own, accessors=tuple(sorted(needed)), always_buffer=in_buffer))
    if any(own.always_buffer for own in operands if own.role == "output"):  # they share a storage
        operands = [replace(o, always_buffer=True) if o.role == "output" else o for o in operands]
    return tuple(operands)


def _schema_defaults(signature: inspect.Signature) -> dict[str, float]:
    """A schema can spell only finite defaults, and none before a parameter that has none."""
    defaults = {}
    for name, parameter in list(signature.parameters.items())[::-1]:
        if not isinstance(parameter.default, int | float) or not math.isfinite(parameter.default):
            break
        defaults[name] = parameter.default
    return defaults


def describe(op: Definition) -> OpSpec:
    operands, signature = _operands(op), inspect.signature(op.function)
    names = {name: body.glsl_name(name, op.body.code) for name in op.scalars}
    defaults = _schema_defaults(signature)
    translate = body.element_function if op.elementwise else body.translated
    numbers = tuple(Number(key, names[key], n, defaults.get(key)) for key, n in op.scalars.items())
    imports, python = portable_source(op.function)
    shapes, equal_sizes = ({}, []) if op.elementwise else shape_rule(op)
    return OpSpec(
        **vars(op),
        operands=operands,
        numbers=numbers,
        output_shapes=shapes,
        equal_sizes=equal_sizes,
        pattern=pattern_numbers(op),
        glsl=translate(op.body, operands, names),
        python=python,
        imports=imports,
    )
