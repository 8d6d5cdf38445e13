"""The contents of `.pte` and `.ptd` files, as plain records over the mapped bytes.

Field numbers are those of ExecuTorch's program.fbs, flat_tensor.fbs and Vulkan schema.fbs.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...base.errors import LabError
from ...base.options import INT8_PACKINGS, PACKINGS, Layout
from .flat import (
    BOOL,
    BYTE,
    DOUBLE,
    INT,
    LONG,
    READ_ERRORS,
    UBYTE,
    UINT,
    ULONG,
    Damaged,
    Table,
    part,
)
from .labels import read_labels
from .mapping import File

SCALAR_TYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 9: torch.complex64},
    **{11: torch.bool, 15: torch.bfloat16, 27: torch.uint16, 28: torch.uint32, 29: torch.uint64},
}
_OTHER_TYPES = {
    **{8: "complex32", 10: "complex128", 12: "qint8", 13: "quint8", 14: "qint32"},
    **{16: "quint4x2", 17: "quint2x4", 22: "bits16"},
    **{23: "float8_e5m2", 24: "float8_e4m3fn", 25: "float8_e5m2fnuz", 26: "float8_e4m3fnuz"},
}
_VULKAN_TYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32),
    *(torch.float16, torch.float32, torch.float64, torch.int64),
)
_PROGRAM_VALUES = (
    *("Null", "Int", "Bool", "Double", "Tensor", "String"),
    *("IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList"),
)
_VULKAN_VALUES = (
    *("Null", "Int", "Double", "Bool", "Tensor", "IntList", "DoubleList", "BoolList"),
    *("ValueList", "String", "SymInt"),
)
_INSTRUCTIONS = ("Kernel", "Delegate", "Move", "JumpFalse", "Free")
_ELEMENTS = {"Int": LONG, "Bool": BOOL, "Double": DOUBLE}
_UNTAGGED = 255
_PACKINGS = dict(zip((0, 1, 2, 3, 4, 5, 6, 8, 9), (*PACKINGS, *INT8_PACKINGS), strict=True))
_MAX_DIMS = 16


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor as the file declares it. Its dims are upper bounds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: torch.Tensor | None = None
    name: str = ""
    layout: Layout | None = None
    dynamic: bool = False
    place: tuple[int, ...] | None = None
    """Where ExecuTorch's memory plan puts it. Only this ties a static view to its source."""
    order: tuple[int, ...] = ()
    """Its dims in ExecuTorch's memory, the outermost first."""
    shared_object: int | None = None
    """In a delegate, the number of the memory that it shares with other tensors."""


class Members(NamedTuple):
    """A list of other values, by number. -1 stands for None."""

    ids: list[int]


class SymInt:
    """An integer that is known only at a call."""


class Call(NamedTuple):
    """An op by its dotted name. The last argument is the result."""

    name: str
    arguments: list[int]
    id: int
    """What a profile calls it: its instruction in a method, or its `node_id` in a delegate."""


@dataclass(frozen=True)
class Body:
    """A method or a delegate: numbered values, and calls over them."""

    values: list[Any]
    inputs: list[int]
    outputs: list[int]
    calls: list[Call | DelegateCall | ForeignCall]


class DelegateCall(NamedTuple):
    """Its arguments are the delegate's inputs, then its outputs."""

    body: Body
    arguments: list[int]
    id: int
    number: int
    """Its place among the method's Vulkan delegates."""


class ForeignCall(NamedTuple):
    """A call of another back end's delegate, whose contents the lab does not read."""

    backend: str
    arguments: list[int]
    id: int


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        cause = error if isinstance(error, Damaged) else "an offset or a number in it is impossible"
        raise LabError(f"{path} is cut or corrupted: {cause}. Copy or export it again.") from error


def _check_mark(path: Path, file: memoryview, mark: bytes, what: str) -> None:
    found = bytes(file[4:8])
    if found[:2] != mark[:2] or len(found) < len(mark):
        raise LabError(f"{path} is not {what}, or is cut: it lacks the mark {mark.decode()}.")
    if found != mark:
        raise LabError(
            f"{path} has the format {found.decode(errors='replace')!r}, "
            f"and the lab reads {mark.decode()!r} (ExecuTorch 1.4 to 1.6)."
        )


def _segments(file: memoryview, start: int, tables: list[Table]) -> list[memoryview]:
    return [part(file, start + t.number(0, ULONG), t.number(1, ULONG)) for t in tables]


def _by_key(segments: list[memoryview], tables: list[Table]) -> dict[str, memoryview]:
    return {table.text(0): segments[table.number(1, UINT)] for table in tables}


def _read_ptd(path: Path, file: memoryview) -> dict[str, memoryview]:
    _check_mark(path, file, b"FT01", "a .ptd file of weights")
    with reading(path):
        mark, _, offset, size, start = struct.unpack_from("<4sIQQQ", file, 8)
        if mark != b"FH01":
            raise Damaged("its header is missing")
        root = Table.root(part(file, 0, offset + size))
        return _by_key(_segments(file, start, root.tables(1)), root.tables(2))


def _elements(
    data: memoryview, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> torch.Tensor:
    """A tensor over `data`, whose dims lie there in `order`."""
    order = range(len(shape)) if order is None else order
    if sorted(order) != list(range(len(shape))):
        raise Damaged("a constant's dim order is impossible")
    if 0 in shape:
        return torch.empty([min(size, 1 << 16) for size in shape], dtype=dtype)
    flat = torch.frombuffer(part(data, 0, math.prod(shape) * dtype.itemsize), dtype=dtype)
    stored = flat.view([shape[axis] for axis in order])
    return stored.permute([list(order).index(axis) for axis in range(len(shape))])


def _shape(table: Table, field: int) -> tuple[int, ...]:
    shape = tuple(table.numbers(field, INT))
    if len(shape) > _MAX_DIMS or min(shape, default=0) < 0:
        raise Damaged("a tensor's shape is impossible")
    return shape


def _plain_value(kind: str, table: Table) -> Any:
    if kind == "Null":
        return None
    if kind == "String":
        return table.text(0)
    element = _ELEMENTS[kind.removesuffix("List")]
    if kind.endswith("List"):
        return table.numbers(0, element)
    return table.number(0, element, element.py_type())


def _checked(body: Body) -> Body:
    """Every number in the body names one of its values, and lists hold no lists."""
    count = len(body.values)
    members = [
        i for value in body.values if isinstance(value, Members) for i in value.ids if i != -1
    ]
    used = [*body.inputs, *body.outputs, *members, *(i for c in body.calls for i in c.arguments)]
    if not all(0 <= i < count for i in used) or not all(call.arguments for call in body.calls):
        raise Damaged("a call refers to a value that does not exist")
    if any(isinstance(body.values[i], Members) for i in members):
        raise Damaged("a list holds a list")
    return body


def program_root(file: memoryview) -> tuple[Table, int]:
    """The program's table, and where the segments after it start."""
    size, start = len(file), 0
    if bytes(file[8:12]) == b"eh00":
        size, start = struct.unpack_from("<QQ", file, 16)
    return Table.root(part(file, 0, size)), start


class Reader:
    """A `.pte` file, with the `.ptd` files that hold its weights."""

    def __init__(
        self, path: Path, data: Sequence[Path], contents: memoryview | None = None
    ) -> None:
        self.path, self.data = path, data
        self.files = [File(path, contents), *map(File, data)]
        file = self.files[0].bytes
        _check_mark(path, file, b"ET12", "an ExecuTorch program")
        self.root, start = program_root(file)
        self.plans = {plan.text(0): plan for plan in self.root.tables(1)}
        self.labels = read_labels(file)
        self.segments = _segments(file, start, self.root.tables(4))
        self.named = _by_key(self.segments, self.root.tables(7))
        for other, opened in zip(data, self.files[1:], strict=True):
            self.named |= _read_ptd(other, opened.bytes)

    @property
    def has_delegates(self) -> bool:
        return any(plan.tables(7) for plan in self.plans.values())

    def method(self, name: str) -> Body:
        if not isinstance(name, str) or name not in self.plans:
            raise LabError(
                f"{self.path} has no method {name!r}. Pass method= one of {[*self.plans]}."
            )
        plan = self.plans[name]
        delegates = [
            self._delegate(delegate.required(1))
            if delegate.text(0) == "VulkanBackend"
            else delegate.text(0)
            for delegate in plan.tables(7)
        ]
        operators = [
            f"{operator.text(0).replace('::', '.')}.{operator.text(1) or 'default'}"
            for operator in plan.tables(6)
        ]
        calls: list[Call | DelegateCall | ForeignCall] = []
        numbers = itertools.count()
        instructions = (each for chain in plan.tables(5) for each in chain.tables(2))
        for place, instruction in enumerate(instructions):
            kind, table = instruction.union(_INSTRUCTIONS)
            if kind == "Kernel":
                calls.append(Call(operators[table.number(0, UINT)], table.numbers(1, INT), place))
            elif kind == "Delegate":
                delegate, arguments = delegates[table.number(0, UINT)], table.numbers(1, INT)
                if isinstance(delegate, Body):
                    calls.append(DelegateCall(delegate, arguments, place, next(numbers)))
                else:
                    calls.append(ForeignCall(delegate, arguments, place))
            elif kind != "Free":
                raise LabError(
                    f"The method {name!r} of {self.path} has control flow (torch.cond or map), "
                    "and a graph has none. Export each branch as a method of its own."
                )
        values = [self._program_value(*value.union(_PROGRAM_VALUES)) for value in plan.tables(2)]
        return _checked(Body(values, plan.numbers(3, INT), plan.numbers(4, INT), calls))

    def _named(self, key: str) -> memoryview:
        if key in self.named:
            return self.named[key]
        if self.data:
            raise LabError(
                f"{self.path} needs the weight {key!r}, which is not in "
                f"{', '.join(map(str, self.data))}. Pass the .ptd that was exported with it."
            )
        nearby = sorted(path.name for path in self.path.parent.glob("*.ptd"))[:5]
        raise LabError(
            f"{self.path} keeps its weights in a .ptd file. Pass that as data=."
            + (f" Its folder holds {', '.join(nearby)}." if nearby else "")
        )

    def _program_value(self, kind: str, table: Table) -> Any:
        if kind == "IntList":
            return Members(table.numbers(0, LONG))
        if kind.endswith("TensorList"):
            return Members(table.numbers(0, INT))
        if kind != "Tensor":
            return _plain_value(kind, table)
        code, order = table.number(0, BYTE), tuple(table.numbers(3, UBYTE))
        if code in _OTHER_TYPES:
            raise LabError(
                f"{self.path} holds a tensor of dtype {_OTHER_TYPES[code]}, which the lab does not "
                "read. Convert it, as with .half() or .float(), before exporting."
            )
        shape, dtype = _shape(table, 2), SCALAR_TYPES[code]
        index, planned, extra = table.number(5, UINT), table.table(6), table.table(9)
        name, data = extra.text(1) if extra else "", None
        if extra and extra.number(2, BYTE):
            data = self._named(name)
        elif index and planned:
            data = self._within(self.root.tables(6)[extra.number(0, ULONG) if extra else 0], index)
        elif index:
            data = self._within(self.root.required(5), index)
        return Stored(
            shape,
            dtype,
            None if data is None else _elements(data, shape, dtype, order),
            name,
            dynamic=table.number(8, BYTE) != 0,
            place=tuple(planned.number(field, UINT) for field in range(3)) if planned else None,
            order=order,
        )

    def _within(self, offsets: Table, index: int) -> memoryview:
        return self.segments[offsets.number(0, UINT)][int(offsets.array(1, ULONG)[index]) :]

    def _delegate(self, reference: Table) -> Body:
        index = reference.number(1, UINT)
        if reference.number(0, BYTE):
            blob = self.segments[index]
        else:
            blob = self.root.tables(3)[index].array(0, UBYTE).data
        mark, _, offset, size, bytes_offset, bytes_size = struct.unpack_from("<4x4sHIIIQ", blob)
        if mark != b"VH00":
            raise Damaged("a Vulkan delegate lacks its header")
        graph, inline = Table.root(part(blob, offset, size)), part(blob, bytes_offset, bytes_size)
        constants = [
            self._named(key)
            if (key := constant.text(2))
            else part(inline, constant.number(0, ULONG), constant.number(1, ULONG))
            for constant in graph.tables(5)
        ]
        values = [_vulkan_value(*v.union(_VULKAN_VALUES), constants) for v in graph.tables(2)]
        calls = [
            Call(call.text(1), call.numbers(2, INT), call.number(0, UINT))
            for call in graph.tables(1)
        ]
        return _checked(Body(values, graph.numbers(3, UINT), graph.numbers(4, UINT), [*calls]))


def _vulkan_value(kind: str, table: Table, constants: list[memoryview]) -> Any:
    if kind == "ValueList":
        return Members(table.numbers(0, INT))
    if kind == "SymInt":
        return SymInt()
    if kind != "Tensor":
        return _plain_value(kind, table)
    shape, dtype = _shape(table, 1), _VULKAN_TYPES[table.number(0, UBYTE)]
    index = table.number(2, INT)
    storage, packing = (table.number(field, UBYTE, _UNTAGGED) for field in (4, 5))
    layout = None
    if storage != _UNTAGGED:
        layout = Layout("texture" if storage else "buffer", _PACKINGS.get(packing, "auto"))
    data = _elements(constants[index], shape, dtype) if index >= 0 else None
    shared = table.number(3, INT)
    return Stored(shape, dtype, data, layout=layout, shared_object=shared if shared >= 0 else None)
