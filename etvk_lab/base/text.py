"""Numbers, sizes and names as text for messages and reports."""

from __future__ import annotations

import os


def byte_unit(size: float) -> tuple[int, str]:
    """The unit that suits a size, and the bytes in it."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return 1024**power, ("bytes", "KiB", "MiB", "GiB")[power]


def show_bytes(size: float) -> str:
    scale, unit = byte_unit(size)
    return f"{show_number(size / scale)} {unit}"


def show_number(number: float) -> str:
    """Three significant digits, and no exponent for large numbers."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def show_microseconds(time: float) -> str:
    return f"{show_number(time / 1000)} ms" if time >= 1000 else f"{show_number(time)} µs"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"


def shortened(text: object, most: int) -> str:
    """One printable line. The middle goes, since names in a model differ at either end."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    head = (most - 1) // 2
    return line if len(line) <= most else f"{line[:head]}…{line[head + 1 - most :]}"


def short_name(name: str, most: int) -> str:
    """A long fused name says its layer once: "layers.0: q_proj+k_proj"."""
    paths = [part.split(".") for part in name.split("+")]
    if len(name) > most // 2 and len(paths) > 1 and all(p[-1].isidentifier() for p in paths):
        layer = ".".join(os.path.commonprefix([path[:-1] for path in paths]))
        name = (f"{layer}: " if layer else "") + "+".join(path[-1] for path in paths)
    return shortened(name, most)
