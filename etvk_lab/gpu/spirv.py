"""Reflection: what a compiled shader asks of the program that runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base.errors import LabError

# SPIR-V's numbers for opcodes, decorations and storage classes.
_NAME, _MEMBER_NAME, _EXECUTION_MODE = 5, 6, 16
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _IMAGE, _SAMPLER, _SAMPLED_IMAGE = range(20, 28)
_ARRAY, _RUNTIME_ARRAY, _STRUCT, _POINTER, _CONSTANT = 28, 29, 30, 32, 43
_SPEC_CONSTANTS, _VARIABLE, _DECORATE, _MEMBER_DECORATE = (48, 49, 50), 59, 71, 72
_SPEC_ID, _BUFFER_BLOCK, _ARRAY_STRIDE, _NON_WRITABLE, _NON_READABLE = 1, 3, 6, 24, 25
_BINDING, _SET, _OFFSET = 33, 34, 35
_UNIFORM, _PUSH_CONSTANT = 2, 9
_LOCAL_SIZE, _3D = 17, 2
_HEADER_WORDS = 5
_TEXELS = {1: "float32", 2: "float16", 21: "int32", 23: "int8", 32: "uint8"}


class Resource(NamedTuple):
    """A binding that holds a tensor."""

    name: str
    slot: int
    kind: str
    """One of "buffer", "image" and "sampler"; or "other", which the lab cannot bind."""
    element: str
    """As in "float16". A sampler reads any width, so its element is "float", "int" or "uint"."""
    readable: bool
    writable: bool


class Member(NamedTuple):
    """A member of a uniform block, a push constant, or a specialization constant."""

    name: str
    scalars: tuple[tuple[int, str], ...]
    """The offset and type of each number in it. A specialization constant has its id there."""


@dataclass(frozen=True)
class Reflection:
    resources: tuple[Resource, ...]
    uniforms: dict[int, tuple[Member, ...]]
    """By binding."""
    pushed: tuple[Member, ...]
    constants: tuple[Member, ...]
    workgroup: tuple[int | None, ...]
    """None along an axis whose size is the specialization constant of that number."""


def instructions(spirv: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each instruction's opcode and operands."""
    words, at = np.frombuffer(spirv, np.uint32).tolist(), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def _text(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode()


class _Module:
    def __init__(self, spirv: bytes) -> None:
        # Names and decorations are keyed by an id, or by a struct's id and a member's place.
        self.names: defaultdict[object, str] = defaultdict(str)
        self.decorations: defaultdict[object, dict[int, int]] = defaultdict(dict)
        self.types: dict[int, tuple[int, list[int]]] = {}
        self.values: dict[int, int] = {}
        self.variables: list[list[int]] = []
        self.constants: list[list[int]] = []
        self.local_size = [1, 1, 1]
        for opcode, operands in instructions(spirv):
            if opcode == _NAME:
                self.names[operands[0]] = _text(operands[1:])
            elif opcode == _MEMBER_NAME:
                self.names[operands[0], operands[1]] = _text(operands[2:])
            elif opcode == _DECORATE:
                self.decorations[operands[0]][operands[1]] = operands[-1]
            elif opcode == _MEMBER_DECORATE:
                self.decorations[operands[0], operands[1]][operands[2]] = operands[-1]
            elif _BOOL <= opcode <= _POINTER:
                self.types[operands[0]] = opcode, operands[1:]
            elif opcode == _CONSTANT:
                self.values[operands[1]] = operands[2]
            elif opcode in _SPEC_CONSTANTS:
                self.constants.append(operands[:2])
            elif opcode == _VARIABLE:
                self.variables.append(operands[:3])
            elif opcode == _EXECUTION_MODE and operands[1] == _LOCAL_SIZE:
                self.local_size = operands[2:]

    def element(self, type_id: int) -> str:
        """The type of the first number within a type."""
        opcode, operands = self.types[type_id]
        if opcode == _BOOL:
            return "bool"
        if opcode == _INT:
            return f"{'int' if operands[1] else 'uint'}{operands[0]}"
        return f"float{operands[0]}" if opcode == _FLOAT else self.element(operands[0])

    def scalars(self, name: str, type_id: int, offset: int) -> Iterator[tuple[int, str]]:
        opcode, operands = self.types[type_id]
        if opcode == _STRUCT:
            for place, member in enumerate(operands):
                start = offset + self.decorations[type_id, place][_OFFSET]
                yield from self.scalars(name, member, start)
        elif opcode == _VECTOR:
            for lane in range(operands[1]):
                yield from self.scalars(name, operands[0], offset + 4 * lane)
        elif opcode == _ARRAY and operands[1] in self.values:
            stride = self.decorations[type_id][_ARRAY_STRIDE]
            for index in range(self.values[operands[1]]):
                yield from self.scalars(name, operands[0], offset + stride * index)
        elif opcode == _BOOL or (opcode in (_INT, _FLOAT) and operands[0] == 32):
            yield offset, self.element(type_id).removesuffix("32")
        else:
            raise LabError(f"{name} must be made of 32-bit numbers, with no matrix among them.")

    def members(self, block: int) -> tuple[Member, ...]:
        found = []
        for place, type_id in enumerate(self.types[block][1]):
            name, offset = self.names[block, place], self.decorations[block, place][_OFFSET]
            found.append(Member(name, tuple(self.scalars(name, type_id, offset))))
        return tuple(found)

    def resource(self, variable: int, type_id: int) -> Resource:
        opcode, operands = self.types[type_id]
        decorations = self.decorations[variable] | self.decorations[type_id, 0]
        kind, element = "other", ""
        if opcode == _STRUCT:
            kind, element = "buffer", self.element(type_id)
        elif opcode == _IMAGE and operands[1] == _3D:
            kind, element = "image", _TEXELS.get(operands[6], "")
        elif opcode == _SAMPLED_IMAGE and self.types[operands[0]][1][1] == _3D:
            kind, element = "sampler", self.element(type_id).removesuffix("32")
        return Resource(
            self.names[variable] or self.names[type_id, 0],
            decorations[_BINDING],
            kind,
            element,
            _NON_READABLE not in decorations,
            _NON_WRITABLE not in decorations and kind != "sampler",
        )


def reflect(spirv: bytes) -> Reflection:
    """The interface of a module that still has its names."""
    module = _Module(spirv)
    resources: list[Resource] = []
    uniforms: dict[int, tuple[Member, ...]] = {}
    pushed: tuple[Member, ...] = ()
    slots: list[int] = []
    for pointer, variable, storage in module.variables:
        type_id, decorations = module.types[pointer][1][1], module.decorations[variable]
        if storage == _PUSH_CONSTANT:
            pushed = module.members(type_id)
        elif _BINDING in decorations:
            if decorations.get(_SET) or decorations[_BINDING] in slots:
                raise LabError("Each binding needs a number of its own, in set 0.")
            slots.append(decorations[_BINDING])
            if storage == _UNIFORM and _BUFFER_BLOCK not in module.decorations[type_id]:
                uniforms[slots[-1]] = module.members(type_id)
            else:
                resources.append(module.resource(variable, type_id))
    workgroup: list[int | None] = list(module.local_size)
    constants = []
    for type_id, constant in module.constants:
        number, name = module.decorations[constant].get(_SPEC_ID), module.names[constant]
        if number is not None and name:
            constants.append(Member(name, tuple(module.scalars(name, type_id, number))))
        elif number is not None:  # only the workgroup's size has no name
            if number > 2:
                raise LabError("The workgroup's size must be specialization constants 0, 1 and 2.")
            workgroup[number] = None
    resources.sort(key=lambda resource: resource.slot)
    return Reflection(tuple(resources), uniforms, pushed, tuple(constants), tuple(workgroup))
