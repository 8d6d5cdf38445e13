"""Reflection: what a compiled shader asks of the program that runs it."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from ..base.errors import LabError
from ..base.sizes import round_up


class Op(IntEnum):
    """The opcodes that the lab reads or writes, by the numbers in SPIR-V's specification."""

    UNDEF, NAME, MEMBER_NAME, LINE, EXECUTION_MODE = 1, 5, 6, 8, 16
    VOID, BOOL, INT, FLOAT, VECTOR, MATRIX, IMAGE, SAMPLER, SAMPLED_IMAGE = range(19, 28)
    ARRAY, RUNTIME_ARRAY, STRUCT, POINTER, CONSTANT = 28, 29, 30, 32, 43
    SPEC_TRUE, SPEC_FALSE, SPEC_CONSTANT, SPEC_COMPOSITE, SPEC_OPERATION = range(48, 53)
    FUNCTION, PARAMETER, CALL, VARIABLE, LOAD, STORE, ACCESS_CHAIN = 54, 55, 57, 59, 61, 62, 65
    DECORATE, MEMBER_DECORATE, EXTRACT_DYNAMIC, SHUFFLE, EXTRACT = 71, 72, 77, 79, 81
    IMAGE_FETCH, IMAGE_READ, IMAGE_WRITE, IMAGE_OF_SAMPLER = 95, 98, 99, 100
    SIGNED_CONVERT, BITCAST, ADD, SUBTRACT, MULTIPLY = 114, 124, 128, 130, 132
    UNSIGNED_DIVIDE, SIGNED_DIVIDE, SHIFT_RIGHT, SIGNED_SHIFT_RIGHT, SHIFT_LEFT = (
        134,
        135,
        194,
        195,
        196,
    )
    BARRIER, ATOMIC_LOAD, ATOMIC_STORE, LOOP_MERGE, LABEL = 224, 227, 228, 246, 248
    BRANCH, BRANCH_IF, RETURN, RETURN_VALUE, UNREACHABLE = 249, 250, 253, 254, 255
    COOPERATIVE_MATRIX, MATRIX_LOAD, MATRIX_STORE = 4456, 4457, 4458


# The numbers of decorations, storage classes, an execution mode and a dimensionality.
_SPEC_ID, _BUFFER_BLOCK, _ARRAY_STRIDE, _NON_WRITABLE, _NON_READABLE = 1, 3, 6, 24, 25
BINDING, _SET, _OFFSET = 33, 34, 35
_UNIFORM, WORKGROUP, PRIVATE, FUNCTION, _PUSH_CONSTANT = 2, 4, 6, 7, 9
_LOCAL_SIZE = 17
_DIMENSIONS: dict[int, Literal[2, 3]] = {1: 2, 2: 3}
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.SHIFT_LEFT: lambda a, b: a << b % 32,
    **dict.fromkeys((Op.SHIFT_RIGHT, Op.SIGNED_SHIFT_RIGHT), operator.rshift),
    **dict.fromkeys((Op.UNSIGNED_DIVIDE, Op.SIGNED_DIVIDE), lambda a, b: a // (b or 1)),
}
HEADER_WORDS = 5
_TEXELS = {1: "float32", 2: "float16", 21: "int32", 23: "int8", 30: "uint32", 32: "uint8"}
ResourceKind = Literal["buffer", "image", "sampler", "other"]
"""The lab cannot bind an "other"."""


class Resource(NamedTuple):
    """A binding that holds a tensor."""

    name: str
    slot: int
    kind: ResourceKind
    element: str
    """As in "float16". A sampler reads any width, so its element is "float", "int" or "uint"."""
    readable: bool
    writable: bool
    dimensions: Literal[2, 3]
    """Of a texture."""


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
    words, at = np.frombuffer(spirv, np.uint32).tolist(), HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def _text(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode()


class Module:
    """The names, types and constants of a shader. `specialized` has values by constant id."""

    def __init__(self, spirv: bytes, specialized: Mapping[int, int] | None = None) -> None:
        # Names and decorations are keyed by an id, or by a struct's id and a member's place.
        self.names: defaultdict[object, str] = defaultdict(str)
        self.decorations: defaultdict[object, dict[int, int]] = defaultdict(dict)
        self.types: dict[int, tuple[int, list[int]]] = {}
        self.values: dict[int, int] = {}
        self.variables: list[list[int]] = []
        self.constants: list[list[int]] = []
        self.local_size = [1, 1, 1]
        composites: dict[int, list[int]] = {}
        for opcode, operands in instructions(spirv):
            if opcode == Op.NAME:
                self.names[operands[0]] = _text(operands[1:])
            elif opcode == Op.MEMBER_NAME:
                self.names[operands[0], operands[1]] = _text(operands[2:])
            elif opcode == Op.DECORATE:
                self.decorations[operands[0]][operands[1]] = operands[-1]
            elif opcode == Op.MEMBER_DECORATE:
                self.decorations[operands[0], operands[1]][operands[2]] = operands[-1]
            elif Op.VOID <= opcode <= Op.POINTER or opcode == Op.COOPERATIVE_MATRIX:
                self.types[operands[0]] = opcode, operands[1:]
            elif opcode == Op.CONSTANT:
                self.values[operands[1]] = operands[2]
            elif Op.SPEC_TRUE <= opcode <= Op.SPEC_CONSTANT:
                self.constants.append(operands[:2])
                if specialized is not None:
                    number = self.decorations[operands[1]].get(_SPEC_ID, -1)
                    self.values[operands[1]] = specialized.get(number, operands[-1])
            elif opcode == Op.SPEC_COMPOSITE:
                composites[operands[1]] = operands[2:]
            elif opcode == Op.SPEC_OPERATION:  # the length of an array may be one
                _, result, operation, *terms = operands
                if operation == Op.EXTRACT and terms[0] in composites:
                    operation, terms = Op.MULTIPLY, [composites[terms[0]][terms[1]]]
                if operation in _ARITHMETIC and all(term in self.values for term in terms):
                    numbers = (self.values[term] for term in terms)
                    self.values[result] = functools.reduce(_ARITHMETIC[operation], numbers) % 2**32
            elif opcode == Op.VARIABLE:
                self.variables.append(operands[:3])
            elif opcode == Op.EXECUTION_MODE and operands[1] == _LOCAL_SIZE:
                self.local_size = operands[2:]

    def element(self, type_id: int) -> str:
        """The type of the first number within a type."""
        opcode, operands = self.types[type_id]
        if opcode == Op.BOOL:
            return "bool"
        if opcode == Op.INT:
            return f"{'int' if operands[1] else 'uint'}{operands[0]}"
        return f"float{operands[0]}" if opcode == Op.FLOAT else self.element(operands[0])

    def length(self, type_id: int) -> int:
        """Of an array, a matrix or a vector. 0 if it cannot be worked out."""
        opcode, (_, count) = self.types[type_id]
        return self.values.get(count, 0) if opcode == Op.ARRAY else count

    def packed(self, members: Sequence[int]) -> tuple[list[int], int, int]:
        """The offsets of types that follow each other, their whole size, and its alignment."""
        offsets, end, widest = [], 0, 1
        for size, alignment in map(self.layout, members):
            offsets.append(round_up(end, alignment))
            end, widest = offsets[-1] + size, max(widest, alignment)
        return offsets, round_up(end, widest), widest

    def layout(self, type_id: int) -> tuple[int, int]:
        """A type's size and alignment in shared memory, as Vulkan counts them."""
        opcode, operands = self.types[type_id]
        if opcode == Op.STRUCT:
            return self.packed(operands)[1:]
        if opcode in (Op.VECTOR, Op.MATRIX, Op.ARRAY):
            _, stride, alignment = self.packed(operands[:1])
            lanes = (2 if operands[1] == 2 else 4) if opcode == Op.VECTOR else 1
            return stride * self.length(type_id), alignment * lanes
        return (operands[0] // 8 if operands else 4,) * 2

    def stride(self, type_id: int) -> int:
        """The bytes from one element of an array, a matrix or a vector to the next."""
        declared = self.decorations[type_id].get(_ARRAY_STRIDE)
        return declared or self.packed(self.types[type_id][1][:1])[1]

    def parts(self, type_id: int) -> list[tuple[int, int]]:
        """The offset and type of each member of a struct, or of each element."""
        opcode, members = self.types[type_id]
        if opcode != Op.STRUCT:
            return [(i * self.stride(type_id), members[0]) for i in range(self.length(type_id))]
        declared = [self.decorations[type_id, i].get(_OFFSET, -1) for i in range(len(members))]
        offsets = self.packed(members)[0] if -1 in declared else declared
        return list(zip(offsets, members, strict=True))

    def scalars(self, name: str, type_id: int, offset: int) -> Iterator[tuple[int, str]]:
        opcode, operands = self.types[type_id]
        if opcode in (Op.STRUCT, Op.VECTOR) or (opcode == Op.ARRAY and self.length(type_id)):
            for start, part in self.parts(type_id):
                yield from self.scalars(name, part, offset + start)
        elif opcode == Op.BOOL or (opcode in (Op.INT, Op.FLOAT) and operands[0] == 32):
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
        kind: ResourceKind = "other"
        element, dimensions = "", None
        if opcode == Op.STRUCT:
            kind, element = "buffer", self.element(type_id)
        elif opcode in (Op.IMAGE, Op.SAMPLED_IMAGE):
            image = operands if opcode == Op.IMAGE else self.types[operands[0]][1]
            dimensions = None if any(image[3:5]) else _DIMENSIONS.get(image[1])  # layers, samples
            if dimensions and opcode == Op.IMAGE:
                kind, element = "image", _TEXELS.get(image[6], "")
            elif dimensions:
                kind, element = "sampler", self.element(type_id).removesuffix("32")
        return Resource(
            self.names[variable] or self.names[type_id, 0],
            decorations[BINDING],
            kind,
            element,
            _NON_READABLE not in decorations,
            _NON_WRITABLE not in decorations and kind != "sampler",
            dimensions or 3,
        )


def shared_bytes(spirv: bytes) -> int:
    """The shared memory that a module declares."""
    module = Module(spirv)
    pointers = (pointer for pointer, _, storage in module.variables if storage == WORKGROUP)
    return module.packed([module.types[pointer][1][1] for pointer in pointers])[1]


def check_shared_bytes(spirv: bytes, most: int) -> None:
    if (needed := shared_bytes(spirv)) > most:
        raise LabError(
            f"The shader declares {needed:,} bytes of shared memory, and the device's limit is "
            f"{most:,}. Use smaller tiles."
        )


def reflect(spirv: bytes) -> Reflection:
    """The interface of a module that still has its names."""
    module = Module(spirv)
    resources: list[Resource] = []
    uniforms: dict[int, tuple[Member, ...]] = {}
    pushed: tuple[Member, ...] = ()
    slots: list[int] = []
    for pointer, variable, storage in module.variables:
        type_id, decorations = module.types[pointer][1][1], module.decorations[variable]
        if storage == _PUSH_CONSTANT:
            pushed = module.members(type_id)
        elif BINDING in decorations:
            if decorations.get(_SET) or decorations[BINDING] in slots:
                raise LabError("Each binding needs a number of its own, in set 0.")
            slots.append(decorations[BINDING])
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
