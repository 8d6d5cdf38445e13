"""A graph as SVG.

Graphviz only places boxes of given sizes, so it never sees a name. The colours read on light and
dark pages alike, and are attributes, which a stylesheet may override by class.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import NamedTuple
from unicodedata import east_asian_width

from ..graph.graph import Graph
from .boxes import Arrow, Box, boxes_and_arrows
from .style import escape

FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"  # these share their letters' widths
_LINE, _INK, _FAINT_INK, _FUSED = "#8792a2", "#1c2430", "#526071", "#8b6cf0"
_FILLS = {
    "node": "#f7f8fa",
    "collapsed": "#e9ecf1",
    "input": "#dcebfd",
    "scalar": "#dcebfd",
    "constant": "#e9ecf1",
    "state": "#d9f3ea",
    "output": "#dcebfd",
}
_MARGIN, _LONGEST_TEXT = 16, 40
_EMS = {"fijlrtI .,:;'()[]-": 0.3, "mwMW": 0.85, ascii_uppercase: 0.68}
_TITLE_EM, _DETAIL_EM = 12.6, 10  # a title is set at 11.5, and bold is a tenth wider
_ROOMY_UP_TO, _QUICK_LAYOUT_FROM = 14, 300
_graphviz_lock = threading.Lock()  # Graphviz keeps global state

Point = tuple[float, float]


@dataclass(frozen=True)
class Mark:
    """What to show on a box: a tint, a figure on its upper corner and a badge on its lower."""

    colour: str = ""
    strength: float = 1.0
    figure: str = ""
    badge: str = ""


class _Placement(NamedTuple):
    size: Point
    centres: list[Point]
    curves: list[list[Point]]
    """Bézier control points, and last the arrow's tip."""
    frames: list[tuple[Point, Point]]


def draw(
    graph: Graph,
    *,
    collapse: bool = True,
    opened: Collection[str] = (),
    groups: Sequence[Collection[str]] | None = None,
    mark: Callable[[Box], Mark] | None = None,
) -> str:
    """The graph, from inputs at the top to outputs at the bottom.

    `collapse` draws repeated layers as one box, but for those that have a node named in `opened`.
    `groups` are sets of nodes to frame as fused. `mark` decorates each box.
    """
    boxes, arrows = boxes_and_arrows(graph, collapse, opened)
    index = {box: number for number, box in enumerate(boxes)}
    named = {box.name: index[box] for box in boxes if box.kind == "node"}
    framed = (tuple(named[name] for name in group if name in named) for group in groups or ())
    extents = list(map(_extent, boxes))
    placed = _place(
        tuple(extents),
        tuple((index[arrow.source], index[arrow.target]) for arrow in arrows),
        tuple(members for members in framed if len(members) > 1),
    )
    parts = [
        *(_frame(*corners) for corners in placed.frames),
        *map(_arrow, arrows, placed.curves),
        *(
            _box(box, centre, extent, mark(box) if mark else Mark())
            for box, centre, extent in zip(boxes, placed.centres, extents, strict=True)
        ),
    ]
    width, height = (round(length) + 2 * _MARGIN for length in placed.size)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="etvk-graph" width="{width}" '
        f'height="{height}" viewBox="{-_MARGIN} {-_MARGIN} {width} {height}" '
        f'font-family="{FONT}">{"".join(parts)}</svg>'
    )


def _extent(box: Box) -> Point:
    if box.kind == "output":
        return 60, 17
    title, detail = _text_width(box.title, _TITLE_EM), _text_width(box.detail, _DETAIL_EM)
    return max(title, detail, 34) + 18, 29


def _text_width(text: str, em: float) -> int:
    """About its width in Helvetica. The SVG holds it to that, as a reader's font may be wider."""
    ems = (
        next((width for letters, width in _EMS.items() if letter in letters), 0.56)
        if letter.isascii()
        else (1.0 if east_asian_width(letter) in "WF" else 0.6)
        for letter in text[:_LONGEST_TEXT]
    )
    return round(em * sum(ems))


@functools.lru_cache(maxsize=16)
def _place(
    extents: tuple[Point, ...],
    links: tuple[tuple[int, int], ...],
    groups: tuple[tuple[int, ...], ...],
) -> _Placement:
    import pygraphviz

    effort = "nslimit=2 nslimit1=2 mclimit=0.2" if len(extents) >= _QUICK_LAYOUT_FROM else ""
    gap = 0.4 if len(extents) <= _ROOMY_UP_TO else 0.17
    lines = [
        f"graph [ranksep={gap} nodesep=0.17 {effort}]",
        'node [shape=box fixedsize=true label=""] edge [arrowsize=0.4]',
        *(f"{n} [width={w / 72:.3f} height={h / 72:.3f}]" for n, (w, h) in enumerate(extents)),
        *(
            f"subgraph cluster{n} {{margin=4 {' '.join(map(str, members))}}}"
            for n, members in enumerate(groups)
        ),
        *(f"{source} -> {target} [key={n}]" for n, (source, target) in enumerate(links)),
    ]
    with _graphviz_lock:
        laid = pygraphviz.AGraph(string="digraph {" + "\n".join(lines) + "}")
        laid.layout("dot")
        width, height = map(float, laid.graph_attr["bb"].split(",")[2:])

        def points(text: str) -> list[Point]:
            numbers = [float(number) for number in text.replace(",", " ").split()]
            return [(x, height - y) for x, y in zip(numbers[::2], numbers[1::2], strict=True)]

        centres = [points(laid.get_node(n).attr["pos"])[0] for n in range(len(extents))]
        curves = [
            points(laid.get_edge(*link, key=str(n)).attr["pos"].removeprefix("e,"))
            for n, link in enumerate(links)
        ]
        corners = [points(frame.graph_attr["bb"]) for frame in laid.subgraphs()]
        laid.close()
    frames = [((left, top), (right, bottom)) for (left, bottom), (right, top) in corners]
    return _Placement((width, height), centres, [c[1:] + c[:1] for c in curves], frames)


def _frame(first: Point, last: Point) -> str:
    return (
        f'<rect class="fused" x="{first[0]:.1f}" y="{first[1]:.1f}" rx="9" '
        f'width="{last[0] - first[0]:.1f}" height="{last[1] - first[1]:.1f}" fill="{_FUSED}" '
        f'fill-opacity=".1" stroke="{_FUSED}" stroke-dasharray="4 3"><title>Fused</title></rect>'
    )


def _arrow(arrow: Arrow, curve: list[Point]) -> str:
    start, *controls = (f"{x:.1f},{y:.1f}" for x, y in curve[:-1])
    path = f"M{start}C{' '.join(controls)}"
    base, tip = complex(*curve[-2]), complex(*curve[-1])
    side = (tip - base) * 0.5j
    head = " ".join(f"{p.real:.1f},{p.imag:.1f}" for p in (base + side, tip, base - side))
    dashes = "" if arrow.value.is_tensor else ' stroke-dasharray="2 3"'
    name = escape(arrow.value.name)
    return (
        f'<g class="arrow" data-value="{name}" data-source="{escape(arrow.source.name)}" '
        f'data-target="{escape(arrow.target.name)}" data-ends-at="{arrow.target.kind}">'
        f"<title>{name}: {escape(arrow.value.type)}</title>"
        f'<path d="{path}" fill="none" stroke="transparent" stroke-width="9"/>'
        f'<path class="line" d="{path}" fill="none" stroke="{_LINE}"{dashes}/>'
        f'<polygon points="{head}" fill="{_LINE}"/></g>'
    )


def _box(box: Box, centre: Point, extent: Point, mark: Mark) -> str:
    width, height = extent
    radius = {"node": 5, "collapsed": 5, "output": 8.5}.get(box.kind, 11)
    shape = f'width="{width}" height="{height}" rx="{radius}"'
    body = f'class="body" {shape} fill="{_FILLS[box.kind]}" stroke="{_LINE}"'
    parts = [f"<title>{escape(box.tooltip, 400)}</title>"]
    if box.kind == "collapsed":
        parts.append(f'<rect x="3" y="3" {body}/>')
    parts.append(f"<rect {body}/>")
    if mark.colour:
        opacity = 0.55 * mark.strength
        parts.append(f'<rect {shape} fill="{mark.colour}" fill-opacity="{opacity:.2f}"/>')

    def text(role: str, content: str, x: float, y: float, style: str) -> None:
        if content:
            shown = escape(content, _LONGEST_TEXT)
            parts.append(f'<text class="{role}" x="{x}" y="{y}" {style}>{shown}</text>')

    def fitted(content: str, em: float) -> str:
        return f'textLength="{_text_width(content, em)}" lengthAdjust="spacingAndGlyphs"'

    ink = f'fill="{_INK}" font-size'
    if box.kind == "output":
        text("title", box.title, width / 2, 12, f'{ink}="10.5" text-anchor="middle"')
    else:
        bold = f'{ink}="11.5" font-weight="600"'
        text("title", box.title, 9, 12.5, f"{bold} {fitted(box.title, _TITLE_EM)}")
    faint = f'fill="{_FAINT_INK}" font-size="10"'
    text("detail", box.detail, 9, 24, f"{faint} {fitted(box.detail, _DETAIL_EM)}")
    for role, content, y, fill in (
        ("figure", mark.figure, -9.5, "#39465a"),
        ("badge", mark.badge, 19, "#7b46b0"),
    ):
        if content:
            length = round(5.3 * len(content) + 9)
            x = width + 12 - length if role == "figure" else width - 8
            pill = f'x="{x}" y="{y}" width="{length}" height="13" rx="6.5" fill="{fill}"'
            parts.append(f'<rect class="{role}" {pill}/>')
            style = 'fill="#fff" font-size="9.5" text-anchor="middle"'
            text(f"{role}-text", content, x + length / 2, y + 9.8, style)
    for number, result in enumerate(box.results, 1):
        parts.append(
            f'<circle class="port" data-value="{escape(result)}" r="4.5" opacity="0" '
            f'cx="{width * number / (len(box.results) + 1):.1f}" cy="{height + 2}">'
            f"<title>{escape(result)}</title></circle>"
        )
    left, top = centre[0] - width / 2, centre[1] - height / 2
    return (
        f'<g class="box {box.kind}" data-name="{escape(box.name)}" '
        f'transform="translate({left:.1f} {top:.1f})">{"".join(parts)}</g>'
    )
