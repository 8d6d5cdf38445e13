"""Records on the device what each thread of a puzzle's shader reads and writes.

The shader is rewritten so that each access goes to a log. That copy stores no result, waits at no
barrier and runs no loop for long, so it is safe to run whatever the reader wrote.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..codegen.user_glsl import Body, bracketed, edited
from .puzzles import Puzzle

_MAX_EVENTS = 255
_MAX_TURNS = 1000
_LOGGING = f"""
#define LOG_ROW ((GROUP.y * int(gl_NumWorkGroups.x) + GROUP.x) * THREADS + THREAD)
int log_events = 0, log_turns = 0;
void log_event(int site, int first, int second) {{
  if (++log_events > {_MAX_EVENTS}) return;
  logged_store4(LOG_ROW, log_events, 0, vec4(site, first, second, 0));
}}
bool log_turn() {{ return ++log_turns < {_MAX_TURNS}; }}
void log_barrier() {{ log_event(0, 0, 0); }}
float log_cluster(float value) {{ log_barrier(); return value; }}
int log_slot(int site, int length, int slot) {{
  log_event(site, length, slot);
  return clamp(slot, 0, length - 1);
}}
"""
_MAIN = """
void main() {
  log_answer();
  logged_store4(LOG_ROW, 0, 0, vec4(log_events, log_turns, 0, 0));
}
"""

Element = tuple[int, int]
"""A row and a column. In shared memory, the barriers that were passed and the slot."""


@dataclass(frozen=True)
class Access:
    thread: int
    name: str
    action: str
    """For a tensor, "load" or "store"; for shared memory, "read", "write" or "update"."""
    elements: tuple[Element, ...]
    inside: bool
    aligned: bool = True


@dataclass
class Recording:
    shapes: dict[str, tuple[int, int]]
    """The rows and columns of each tensor."""
    tensors: list[Access] = field(default_factory=list)
    shared: list[Access] = field(default_factory=list)
    barriers: list[int] = field(default_factory=list)
    """How many each thread reaches."""
    endless: list[int] = field(default_factory=list)
    """The threads that were stopped."""

    def threads_at(self, name: str, *actions: str) -> dict[Element, list[int]]:
        found: dict[Element, set[int]] = {}
        for access in self.tensors + self.shared:
            if access.name == name and access.action in actions:
                for element in access.elements:
                    found.setdefault(element, set()).add(access.thread)
        return {element: sorted(threads) for element, threads in sorted(found.items())}


@dataclass(frozen=True)
class _Site:
    """What the first number of a log's entry stands for."""

    action: str
    name: str = ""
    width: int = 1
    flat: bool = False


def _logged_accessors(code: str, tensors: list[str], sites: list[_Site]) -> tuple[str, str]:
    """The code with accessors that log, and their definitions."""
    call = rf"\b(({'|'.join(tensors)})_(load)|(out)_(store))(4?)(?=\s*\()"
    functions = []
    for _, source, load, target, store, four in dict.fromkeys(re.findall(call, code)):
        name, action, kind = source or target, load or store, "vec4" if four else "float"
        accessor = f"{name}_{action}{four}"
        for indices in (["j"], ["i", "j"]):
            flat, parameters = len(indices) == 1, ", ".join(f"int {i}" for i in indices)
            event = f"log_event({len(sites)}, {0 if flat else 'i'}, j);"
            sites.append(_Site(action, name, 4 if four else 1, flat))
            if load:
                result = f"return {accessor}({', '.join(indices)});"
                functions.append(f"{kind} log_{accessor}({parameters}) {{ {event} {result} }}")
            else:
                functions.append(f"void log_{accessor}({parameters}, {kind} value) {{ {event} }}")
    return re.sub(call, r"log_\g<0>", code), "\n".join(functions)


def _logged_slots(code: str, sites: list[_Site]) -> str:
    edits = []
    for declared in re.finditer(r"\bshared\s+float\s+(\w+)\s*\[[^\]]*\]\s*;", code):
        name = declared[1]
        for use in re.compile(rf"\b{name}\s*\[").finditer(code, declared.end()):
            end, _ = bracketed(code, use.end() - 1)
            assigned = re.match(r"\]\s*([-+*/]?)=(?!=)", code[end:])
            action = "read" if not assigned else "update" if assigned[1] else "write"
            opening = f"log_slot({len(sites)}, {name}.length(), int("
            edits += [(use.end(), use.end(), opening), (end, end, "))")]
            sites.append(_Site(action, name))
    return edited(code, edits)


def _bounded_loops(code: str) -> str:
    def bounded(loop: re.Match[str]) -> str:
        return f"{loop[1]}log_turn() && ({loop[2].strip() or 'true'});"

    code = re.sub(r"(\bfor\s*\([^;]*;)([^;]*);", bounded, code)
    edits = []
    for loop in re.finditer(r"\bwhile\s*\(", code):
        end, _ = bracketed(code, loop.end() - 1)
        edits += [(loop.end(), loop.end(), "log_turn() && ("), (end, end, ")")]
    return edited(code, edits)


def _rewritten(body: Body, tensors: list[str]) -> tuple[Body, list[_Site]]:
    sites = [_Site("barrier")]
    code, accessors = _logged_accessors(body.code, tensors, sites)
    code = _bounded_loops(_logged_slots(code, sites))
    code = re.sub(r"\bbarrier(?=\s*\()", "log_barrier", code)
    code = re.sub(r"\b(cluster|team)_(sum|max)\b", "log_cluster", code)
    code, has_main = re.subn(r"\bvoid\s+main\b", "void log_answer", code)
    if not has_main:
        shared = re.compile(r"\bshared\s[^;]*;")
        code = "\n".join([*shared.findall(code), "void log_answer() {", shared.sub("", code), "}"])
    return Body("\n".join([_LOGGING, accessors, code, _MAIN])), sites


def _tensor_access(thread: int, site: _Site, at: Element, shape: tuple[int, int]) -> Access:
    (row, start), (rows, columns) = at, shape
    length = rows * columns if site.flat else columns
    inside = 0 <= row < rows and 0 <= start < length
    # Components past the end of a row are neither loaded nor stored.
    places = range(start, min(start + site.width, length) if inside else start + site.width)
    elements = (divmod(j, columns) if site.flat and rows > 1 else (row, j) for j in places)
    return Access(thread, site.name, site.action, tuple(elements), inside, start % site.width == 0)


def _entries(log: torch.Tensor) -> Iterator[list[int]]:
    events = min(int(log[0, 0]), _MAX_EVENTS)
    yield from log[1 : 1 + events, :3].int().tolist()


def record(puzzle: Puzzle, body: Body) -> Recording:
    @functools.wraps(puzzle.function)
    def with_log(*args: torch.Tensor, **kwargs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return puzzle.function(*args, **kwargs), torch.zeros(puzzle.threads, 1 + _MAX_EVENTS, 4)

    logging, sites = _rewritten(body, list(puzzle.shapes))
    with puzzle.program(logging, with_log, ("out", "logged")) as program:
        _, logs = program(*puzzle.inputs.values())
    shapes = puzzle.shapes | {"out": tuple(puzzle.expected.shape)}
    recording = Recording({name: (math.prod(s[:-1]), s[-1]) for name, s in shapes.items()})
    for thread, log in enumerate(logs):
        if log[0, 0] > _MAX_EVENTS or log[0, 1] >= _MAX_TURNS:
            recording.endless.append(thread)
        barriers = 0
        for number, first, second in _entries(log):
            site = sites[number]
            if site.action == "barrier":
                barriers += 1
            elif site.name in recording.shapes:
                shape = recording.shapes[site.name]
                recording.tensors.append(_tensor_access(thread, site, (first, second), shape))
            else:
                slot, inside = (barriers, second), 0 <= second < first
                recording.shared.append(Access(thread, site.name, site.action, (slot,), inside))
        recording.barriers.append(barriers)
    return recording
