"""Thin access to the `vulkan` package's C interface.

Its Python wrappers drop the memory behind nested pointers and cost about 20 µs a call, so the lab
takes only its declarations, constants and loaded library.
"""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from ..base.errors import LabError

try:
    import vulkan as vk
except OSError as error:
    raise LabError(
        "The Vulkan loader is missing. Install it with a driver: `apt install libvulkan1 "
        "mesa-vulkan-drivers`, conda-forge's `libvulkan-loader mesa-lavapipe`, or the Vulkan SDK."
    ) from error

ffi, lib = vk.ffi, vk.lib
NULL = ffi.NULL
WHOLE_SIZE = 2**64 - 1

_pointees: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class VulkanError(LabError):
    """A Vulkan call failed."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def _declaration(name: str) -> tuple[Any, dict[str, Any], int | None]:
    fields = {field: member.type for field, member in ffi.typeof(name).fields}
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[2:]).upper()
    words = re.sub(r"(VULKAN)(\d)(\d)", r"\1_\2_\3", words)
    words = re.sub(r"(?<=[A-Z])2(?=$|_)", "_2", words)
    tag = getattr(vk, f"VK_STRUCTURE_TYPE_{words}") if "sType" in fields else None
    return ffi.typeof(f"{name}*"), fields, tag


def struct(name: str, /, **values: Any) -> Any:
    """A pointer to a new struct that keeps alive all it points to.

    `sType` is filled in. A list becomes an array, a str a C string, and a struct given for a
    field that holds one by value is copied in.
    """
    pointer_type, fields, tag = _declaration(name)
    pointer = ffi.new(pointer_type)
    if tag is not None:
        pointer.sType = tag
    keep = _pointees[pointer] = list(values.values())
    for field, value in values.items():
        kind = fields[field]
        if isinstance(value, str):
            value = ffi.new("char[]", value.encode())
        elif kind.kind == "pointer" and isinstance(value, list):
            items = [ffi.new("char[]", v.encode()) if isinstance(v, str) else v for v in value]
            keep.append(items)
            value = array(kind.item, items)
        elif kind.kind == "struct" and isinstance(value, ffi.CData):
            value = value[0]
        keep.append(value)
        setattr(pointer, field, value)
    return pointer


def array(item_type: Any, items: list[Any]) -> Any:
    """A C array of numbers, handles or structs. The caller keeps the structs alive."""
    item_type = ffi.typeof(item_type) if isinstance(item_type, str) else item_type
    if item_type.kind == "struct":
        items = [item[0] if isinstance(item, ffi.CData) else item for item in items]
    return ffi.new(ffi.getctype(item_type, "[]"), items)


def chain(*structs: Any) -> Any:
    """Link structs through `pNext`, and return the first."""
    for first, second in zip(structs, structs[1:], strict=False):
        first.pNext = second
        _pointees[first].append(second)
    return structs[0]


def check(code: int, doing: str) -> None:
    if code < 0:
        reason = getattr(vk.exception_codes.get(code), "__name__", f"error {code}")
        raise VulkanError(f"Vulkan could not {doing}: {reason}.", code)


def create(kind: str, parent: Any, info: Any) -> Any:
    """Call `vkCreate<kind>`, and return the handle."""
    handle = ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(parent, info, NULL, handle), f"create a {kind}")
    return handle[0]


def enumerate_all(function: Any, item: str, *arguments: Any) -> Any:
    """Run a query that first gives a count and then fills an array."""
    count = ffi.new("uint32_t*")
    function(*arguments, count, NULL)
    items = ffi.new(f"{item}[]", count[0])
    if ffi.typeof(item).kind == "struct" and (tag := _declaration(item)[2]) is not None:
        for entry in items:
            entry.sType = tag
    function(*arguments, count, items)
    return items


def text(characters: Any) -> str:
    return ffi.string(characters).decode(errors="replace")
