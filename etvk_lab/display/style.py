"""The colours that plots, reports and views share, and pictures embedded in HTML."""

from __future__ import annotations

import base64
import html

INK = "#7c7c7c"
"""Has a contrast above 4 against both white and JupyterLab's dark background."""
COLOURS = ("#3b8ad9", "#e8863a", "#2fa583", "#a674d6", "#c9a227", "#d9679f", "#3aafc4", "#8c9440")
BLUE, ORANGE, GREEN, PURPLE = COLOURS[:4]
RED = "#e0524d"
GREY = "#999999"


def image_html(data: bytes, kind: str, description: str, width: int | None = None) -> str:
    """An embedded picture. Unlike inline SVG, it shows in a notebook that is not yet trusted."""
    sized = f' width="{width}"' if width else ""
    return (
        f'<img src="data:image/{kind};base64,{base64.b64encode(data).decode()}" '
        f'alt="{html.escape(description)}"{sized} style="max-width:100%">'
    )


def escape(text: object, longest: int | None = None) -> str:
    """Text for SVG or HTML, shortened in the middle. XML has no way to write most control codes."""
    shown = "".join(c if c.isprintable() else "\ufffd" for c in str(text))
    if longest and len(shown) > longest:
        shown = f"{shown[: longest // 3]}…{shown[longest // 3 - longest + 1 :]}"
    return html.escape(shown)


KIND_COLOURS = {"weights": PURPLE, "activations": BLUE, "caches": GREEN, "staging": GREY}
