"""Draws labelled grids of cells as SVG."""

from __future__ import annotations

from html import escape

from ..display.style import INK, ORANGE

_INK = f"var(--etvk-ink, {INK})"
_FAINT = f"var(--etvk-faint, {INK})"


def mixed(first: str, second: str, share: float) -> str:
    """The colour that lies `share` of the way from one to the other."""
    pairs = zip(bytes.fromhex(first[1:]), bytes.fromhex(second[1:]), strict=True)
    return "#" + bytes(round(a + (b - a) * share) for a, b in pairs).hex()


class Picture:
    """A live one answers the pointer. A still one leaves that out, to stay small."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._parts: list[str] = []
        self.width = self.height = 0.0

    def _add(self, part: str, right: float, bottom: float) -> None:
        self._parts.append(part)
        self.width, self.height = max(self.width, right), max(self.height, bottom)

    def text(
        self, x: float, y: float, text: str, anchor: str = "start", bold: bool = False
    ) -> None:
        style = f"fill:{_INK};font-weight:600;font-size:12px" if bold else f"fill:{_FAINT}"
        length = len(text) * (7.4 if bold else 6.2) * {"start": 1, "middle": 0.5, "end": 0}[anchor]
        place = f'x="{x:g}" y="{y:g}" text-anchor="{anchor}"'
        self._add(f'<text {place} style="{style}">{escape(text)}</text>', x + length, y + 4)

    def outline(
        self, x: float, y: float, width: float, height: float, colour: str = INK, bold: bool = False
    ) -> None:
        box = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="3"'
        if bold:
            box += ' stroke-width="2.5"'
        self._add(f'<rect {box} fill="none" stroke="{colour}"/>', x + width, y + height)

    def cell(
        self,
        box: tuple[float, float, float, float],
        fill: str | None,
        label: str = "",
        *,
        ink: str = "#111",
        **hover: object,
    ) -> None:
        """A `fill` of None is padding.

        Under the pointer, a cell shows its `tip`. Cells with the same `link` light up with it, and
        more faintly those of its `group`.
        """
        x, y, width, height = box
        shape = f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill='
        if fill is None:
            shape += f'"{ORANGE}33"/><path d="M{x:g} {y + height:g}l{width:g} {-height:g}"'
            shape += f' stroke="{ORANGE}"/>'
        else:
            shape += f'"{fill}"/>'
        if label:
            place = f'x="{x + width / 2:g}" y="{y + height / 2 + 3.5:g}"'
            shape += f'<text {place} fill="{ink}">{escape(label)}</text>'
        if self._live and hover:
            data = "".join(f' data-{key}="{escape(str(value))}"' for key, value in hover.items())
            shape = f"<g{data}>{shape}</g>"
        self._add(shape, x + width, y + height)

    def svg(self) -> str:
        width, height = round(self.width + 4), round(self.height + 4)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="-2 -2 {width} {height}" font-family="system-ui,sans-serif" '
            f'font-size="10.5" text-anchor="middle">{"".join(self._parts)}</svg>'
        )
