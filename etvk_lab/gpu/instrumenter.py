"""Rewrites a shader's SPIR-V, so that it stays within its arrays and logs its accesses.

The module must come from glslang with line numbers, and must already hold the functions of
`shaders/include/recorder.glsl`. All that is added here is calls to those, with their arguments.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .spirv import BINDING, FUNCTION, HEADER_WORDS, PRIVATE, WORKGROUP, Module, Op, instructions

Action = Literal["load", "store", "atomic", "barrier", "overrun", "refused", "unknown"]
_ATOMICS = {*range(227, 243), 5614, 5615, 6035}
# Filtered sampling, gathers, and NVIDIA's own loads and stores of matrices.
_UNKNOWN = {*range(87, 95), 96, 97, 5359, 5360, 5367, 5368}
_WORKGROUP_SCOPE, _UNROLL, _IMAGE_OFFSETS = 2, 1, 0x18
_LITERALS = range(41, 47)  # the opcodes of constants
_COMPOSITES = (Op.STRUCT, Op.ARRAY, Op.MATRIX)


class Site(NamedTuple):
    """An instruction that is watched, and what the four numbers of its events mean.

    In a buffer or in shared memory, the address is `x * stride + y`. In a texture, x, y and z are
    the texel and w the lane. An "overrun" has its index in x. A "refused" call of an accessor,
    whose index lies outside the tensor, has its last indices.
    """

    action: Action
    line: int
    """Its own, which may be generated code. Each event tells the author's line that led to it."""
    name: str = ""
    slot: int | None = None
    """The binding, if it is a tensor."""
    size: int = 0
    """Bytes, or in a texture lanes, or for a refused call the number of indices."""
    stride: int = 0
    array_strides: tuple[int, ...] = ()
    """Those of a shared array's indices."""
    matrix_rows: int = 0
    """A cooperative matrix is this many runs of `size` bytes, which lie z bytes apart."""
    whole_workgroup: bool = False
    """Whether a workgroup holds that matrix. Otherwise a subgroup does."""
    swizzle: tuple[range, ...] = ()
    """The bytes of each lane that is kept, where a whole vector is loaded for one such as `.xy`."""

    @property
    def is_access(self) -> bool:
        return self.action in ("load", "store", "atomic")

    @property
    def is_shared(self) -> bool:
        return self.is_access and self.slot is None


class _Pointer(NamedTuple):
    variable: int
    element: int
    """The id of the index into a buffer's array. It is kept apart, since its bytes may overflow."""
    stride: int
    offset: int
    """The id of the remaining bytes."""


class Instrumenter:
    """Without `slots`, the tensors' bindings, it logs nothing, and guards just `own_lines`."""

    def __init__(
        self,
        spirv: bytes,
        own_lines: Collection[int],
        last_line: int,
        slots: Collection[int] | None = None,
        specialized: Mapping[int, int] | None = None,
    ) -> None:
        self.module = module = Module(spirv, specialized or {})
        self.own_lines, self.slots = own_lines, slots
        self.sites: list[Site] = []
        header = np.frombuffer(spirv, np.uint32, HEADER_WORDS).tolist()
        self.ids = itertools.count(header[3])
        self.named: dict[str, Any] = {
            str(name).partition("(")[0]: key for key, name in module.names.items()
        }
        self.int = next(key for key, kind in module.types.items() if kind == (Op.INT, [32, 1]))
        self.constants: dict[int, int] = {}
        self.zero = self._constant(0)
        code = list(instructions(spirv))
        start = next(at for at, (opcode, _) in enumerate(code) if opcode == Op.FUNCTION)
        self.type_of: dict[Any, int] = {
            operands[1]: operands[0]
            for at, (opcode, operands) in enumerate(code)
            if (at >= start or Op.CONSTANT <= opcode <= Op.VARIABLE)
            and operands[1:]
            and operands[0] in module.types
        }
        self.literals = {operands[1] for opcode, operands in code if opcode in _LITERALS}
        self.pointers = {
            variable: _Pointer(variable, self.zero, 0, self.zero)
            for _, variable, storage in module.variables
            if slots is not None
            and (storage == WORKGROUP or module.decorations[variable].get(BINDING) in slots)
        }
        extracts = (Op.EXTRACT, Op.EXTRACT_DYNAMIC)
        self.extracts = Counter(operands[2] for opcode, operands in code if opcode in extracts)
        shuffles = (operands for opcode, operands in code if opcode == Op.SHUFFLE)
        self.swizzles = {one: lanes for _, _, one, other, *lanes in shuffles if one == other}
        self.texels: dict[int, list[int]] = {}
        """The image and the coordinates of each texel of which just one lane is used."""
        self.paths_after_loops: dict[int, int] = {}
        self.out: list[tuple[int, list[int]]] = []
        self.line = 0
        for opcode, operands in code[start:]:
            if opcode == Op.LINE:
                self.line = operands[1]
            elif opcode == Op.FUNCTION:
                self.result_type, self.function = operands[0], module.names[operands[1]]
                self.parameters: list[int] = []
            elif opcode == Op.PARAMETER:
                self.parameters.append(operands[1])
            elif opcode == Op.LABEL and operands[0] in self.paths_after_loops:
                self.out.append((opcode, operands))
                self._store("lab_path", self.paths_after_loops[operands[0]])
                continue
            elif self.line <= last_line:  # the recorder's own functions come after it
                if opcode == Op.ACCESS_CHAIN:
                    self._access_chain(operands)
                if slots is not None and self._replaced(opcode, operands):
                    continue
            self.out.append((opcode, operands))
        added = [(Op.CONSTANT, [self.int, key, value]) for value, key in self.constants.items()]
        words = [*header[:3], next(self.ids), header[4]]
        for opcode, operands in (*code[:start], *added, *self.out):
            words += [len(operands) + 1 << 16 | opcode, *operands]
        self.spirv = np.array(words, np.uint32).tobytes()

    # New instructions

    def _constant(self, value: int) -> int:
        return self.constants.setdefault(value, next(self.ids))

    def _emit(self, opcode: int, *operands: int, kind: int | None = None) -> int:
        self.out.append((opcode, [kind or self.int, result := next(self.ids), *operands]))
        return result

    def _call(self, name: str, *arguments: int) -> int:
        function = self.named[name]
        return self._emit(Op.CALL, function, *arguments, kind=self.type_of[function])

    def _store(self, name: str, value: int) -> None:
        self.out.append((Op.STORE, [self.named[name], value]))

    def _as_int(self, value: int) -> int:
        kind = self.type_of.get(value, self.int)
        if kind == self.int:
            return value
        return self._emit(
            Op.BITCAST if self.module.layout(kind)[0] == 4 else Op.SIGNED_CONVERT, value
        )

    def _note_line(self) -> None:
        if self.slots is not None and self.line in self.own_lines:
            self._store("lab_line", self._constant(self.line))

    def _site(self, action: Action, name: str = "", **fields: Any) -> int:
        self.sites.append(Site(action, self.line, name, **fields))
        self._note_line()
        return self._constant(len(self.sites) - 1)

    def _log(self, function: str, site: int, *numbers: int) -> None:
        self._call(function, site, *numbers, *[self.zero] * (4 - len(numbers)))

    def _extend_path(self) -> int:
        """Adds a number that is this instruction's own. Returns the id of the path before."""
        before = self._emit(Op.LOAD, self.named["lab_path"])
        step = zlib.crc32(str(before).encode()) * 0x9E3779B1 % 2**32 | 1
        self._store("lab_path", self._emit(Op.ADD, before, self._constant(step)))
        return before

    # Addresses

    def _pointee(self, pointer: int) -> int:
        return self.module.types[self.type_of[pointer]][1][1]

    def _access_chain(self, operands: list[int]) -> None:
        """Guards the indices in place, and works out the address if the memory is watched."""
        module, base = self.module, operands[2]
        storage, kind = module.types[self.type_of[base]][1]
        guarded = storage in (WORKGROUP, PRIVATE, FUNCTION)
        guarded &= self.slots is not None or self.line in self.own_lines
        pointer, name = self.pointers.get(base), module.names[base]
        for place, index in enumerate(operands[3:], 3):
            opcode = module.types[kind][0]
            if opcode == Op.STRUCT:
                start, part = module.parts(kind)[module.values[index]]
                name += f".{module.names[kind, module.values[index]]}"
                step = self._constant(start)
            elif opcode == Op.COOPERATIVE_MATRIX:
                return
            elif opcode == Op.RUNTIME_ARRAY:
                part, step = module.types[kind][1][0], self.zero
                stride = module.stride(kind)
                pointer = pointer and pointer._replace(element=self._as_int(index), stride=stride)
            else:
                part, count = module.types[kind][1]
                if guarded and index not in module.values:
                    count = self._as_int(count) if opcode == Op.ARRAY else self._constant(count)
                    site = self._site("overrun", name)
                    operands[place] = self._call("lab_index", site, self._as_int(index), count)
                name += "[…]"
                step = self._times(operands[place], module.stride(kind)) if pointer else self.zero
            if pointer:
                pointer = pointer._replace(offset=self._emit(Op.ADD, pointer.offset, step))
            kind = part
        if pointer:
            self.pointers[operands[1]] = pointer

    def _times(self, value: int, factor: int) -> int:
        return self._emit(Op.MULTIPLY, self._as_int(value), self._constant(factor))

    def _memory_site(self, action: Action, pointer: _Pointer, **fields: Any) -> int:
        module, strides = self.module, []
        kind = self._pointee(pointer.variable)
        if module.types[kind][0] == Op.ARRAY and not module.layout(kind)[0]:
            action = "unknown"  # its length is a formula that `Module` cannot work out
        while module.types[kind][0] == Op.ARRAY:
            strides.append(module.stride(kind))
            kind = module.types[kind][1][0]
        fields |= {"stride": pointer.stride, "array_strides": tuple(strides)}
        slot = module.decorations[pointer.variable].get(BINDING)
        return self._site(action, module.names[pointer.variable], slot=slot, **fields)

    def _vectors(self, kind: int, offset: int = 0) -> Iterator[tuple[int, int]]:
        """The offset and size of each scalar or vector in a type: no request is for more."""
        if self.module.types[kind][0] not in _COMPOSITES:
            yield offset, self.module.layout(kind)[0]
            return
        for start, part in self.module.parts(kind):
            yield from self._vectors(part, offset + start)

    # Accesses

    def _access(self, action: Action, target: int, lanes: Collection[int] = ()) -> None:
        if pointer := self.pointers.get(target):
            kind = self._pointee(target)
            width = self.module.stride(kind) if lanes else 0
            swizzle = tuple(range(lane * width, (lane + 1) * width) for lane in lanes)
            for start, size in self._vectors(kind):
                offset = self._emit(Op.ADD, pointer.offset, self._constant(start))
                site = self._memory_site(action, pointer, size=size, swizzle=swizzle)
                self._log("lab_access", site, pointer.element, offset)

    def _texel(self, action: Action, image: int, place: int, lane: int | None = None) -> None:
        if image not in self.pointers:  # it is a function's parameter
            self._site("unknown", self.module.names[image] or "a texture")
            return
        scalar, count = self.module.types[self.type_of[place]][1]
        at = [self._emit(Op.EXTRACT, place, axis, kind=scalar) for axis in range(count)]
        site = self._memory_site(action, self.pointers[image], size=4 if lane is None else 1)
        self._log("lab_access", site, *[*at, self.zero][:3], lane or self.zero)

    def _matrix(self, action: Action, target: int, kind: int, layout: int, stride: int) -> None:
        module, pointer = self.module, self.pointers[target]
        element, scope, *shape, _ = module.types[kind][1]
        rows, columns = (module.values.get(length, 0) for length in shape)
        if module.values.get(layout):  # column-major
            rows, columns = columns, rows
        site = self._memory_site(
            action if rows and columns else "unknown",
            pointer,
            size=columns * module.layout(element)[0],
            matrix_rows=rows,
            whole_workgroup=module.values[scope] == _WORKGROUP_SCOPE,
        )
        pitch = self._times(stride, module.layout(self._pointee(target))[0])
        self._log("lab_access", site, pointer.element, pointer.offset, pitch)

    def _refusal(self) -> None:
        """Logs the indices of the accessor that is running."""
        indices = self.parameters[: -1 if "_store" in self.function else None][-4:]
        site = self._site("refused", self.function.partition("(")[0], size=len(indices))
        self._log("lab_event", site, *(self._emit(Op.LOAD, index) for index in indices))

    def _in_generated(self, function: str) -> bool:
        return self.line not in self.own_lines and bool(re.match(function, self.function))

    def _replaced(self, opcode: int, operands: list[int]) -> bool:
        """Adds what goes before an instruction. Returns whether it added the instruction too."""
        if opcode in (Op.LOAD, Op.IMAGE_OF_SAMPLER) and operands[2] in self.pointers:
            if self.module.types[operands[0]][0] in (Op.IMAGE, Op.SAMPLED_IMAGE):
                self.pointers[operands[1]] = self.pointers[operands[2]]
            else:
                self._access("load", operands[2], self.swizzles.get(operands[1], ()))
        elif opcode == Op.STORE:
            self._access("store", operands[0])
        elif opcode in _ATOMICS:
            self._access("atomic", operands[0 if opcode == Op.ATOMIC_STORE else 2])
        elif opcode in (Op.IMAGE_FETCH, Op.IMAGE_READ) and not _has_offset(operands):
            if self.extracts[operands[1]] == 1:
                self.texels[operands[1]] = operands[2:4]
            else:
                self._texel("load", operands[2], operands[3])
        elif opcode in (Op.EXTRACT, Op.EXTRACT_DYNAMIC) and operands[2] in self.texels:
            lane = (
                self._constant(operands[3]) if opcode == Op.EXTRACT else self._as_int(operands[3])
            )
            image, place = self.texels[operands[2]]
            self._texel("load", image, place, lane)
        elif opcode == Op.IMAGE_WRITE:
            self._texel("store", operands[0], operands[1])
        elif opcode == Op.MATRIX_LOAD and operands[2] in self.pointers:
            self._matrix("load", operands[2], operands[0], operands[3], operands[4])
        elif opcode == Op.MATRIX_STORE and operands[0] in self.pointers:
            self._matrix("store", operands[0], self.type_of[operands[1]], operands[2], operands[3])
        elif opcode in _UNKNOWN or opcode == Op.IMAGE_FETCH:
            if pointer := self.pointers.get(operands[0]) or self.pointers.get(operands[2]):
                self._memory_site("unknown", pointer)
            else:
                self._site("unknown", "a texture")
        else:
            return self._replaced_control(opcode, operands)
        return False

    # Control flow

    def _replaced_control(self, opcode: int, operands: list[int]) -> bool:
        if opcode == Op.BARRIER and self.module.values[operands[0]] == _WORKGROUP_SCOPE:
            self._call("lab_barrier", self._site("barrier"))
            return True
        if opcode == Op.CALL:
            if self.module.names[operands[2]] == "fault(" and self._in_generated(r"\w+_store4?\("):
                self._refusal()
            self._note_line()
            before = self._extend_path()
            self.out.append((opcode, operands))
            self._store("lab_path", before)
            return True
        if opcode == Op.UNREACHABLE:  # after `while (true)`, which can now end
            if self.module.types[self.result_type][0] == Op.VOID:
                self.out.append((Op.RETURN, []))
            else:
                self.out.append((Op.RETURN_VALUE, [self._emit(Op.UNDEF, kind=self.result_type)]))
            return True
        if opcode == Op.LOOP_MERGE:
            self._loop(operands)
            return True
        if opcode == Op.BRANCH and self.out[-1][0] == Op.LOOP_MERGE and self.goes_on:
            self.out.append((Op.BRANCH_IF, [self.goes_on, operands[0], self.out[-1][1][0]]))
            return True
        # An accessor returns a constant, zero, only for an index outside its tensor.
        returns_constant = opcode == Op.RETURN_VALUE and operands[0] in self.literals
        if opcode == Op.BARRIER:
            self._call("lab_subgroup_barrier")
        elif opcode == Op.RETURN_VALUE and self._in_generated(r"(cluster|team)_(sum|max)\("):
            # Where a cluster fits in a subgroup these have no barrier, but elsewhere they do.
            self._log("lab_event", self._site("barrier"))
        elif returns_constant and self._in_generated(r"\w+_load4?\("):
            self._refusal()
        return False

    def _loop(self, merge: list[int]) -> None:
        """In a loop's header, to which the block before it has just branched."""
        header = next(at for at in reversed(range(len(self.out))) if self.out[at][0] == Op.LABEL)
        self.paths_after_loops[merge[0]] = before = next(self.ids)
        self.out.insert(header - 1, (Op.LOAD, [self.int, before, self.named["lab_path"]]))
        self._extend_path()
        self.goes_on = None if merge[2] & _UNROLL else self._call("lab_turn")
        self.out.append((Op.LOOP_MERGE, merge))


def _has_offset(fetch: list[int]) -> bool:
    return len(fetch) > 4 and bool(fetch[4] & _IMAGE_OFFSETS)
