"""Matplotlib figures that read on a light or a dark page."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from ..base.text import shortened, show_number
from .bars import Bar
from .style import INK

WIDTH = 7.6
"""In inches."""
PIXELS_PER_INCH = 100


class Plot(Figure):
    """A figure that pyplot does not know of, so a notebook shows it once and then frees it."""

    def _repr_mimebundle_(self, **ignored: object) -> tuple[dict[str, Any], dict[str, Any]]:
        for ax in self.axes:
            if ax.get_label() == "<colorbar>":
                dressed(ax)
        for text in self.findobj(Text):
            if text.get_color() == "black":  # matplotlib's default, which a dark page would hide
                text.set_color(INK)
        width = round(self.get_figwidth() * PIXELS_PER_INCH)
        return {"image/png": to_png(self)}, {"image/png": {"width": width}}

    def _ipython_display_(self) -> None:
        # Once pyplot is in use, its own formatter for figures would take the bundle's place.
        from IPython.display import display

        data, metadata = self._repr_mimebundle_()
        display(data | {"text/plain": repr(self)}, metadata=metadata, raw=True)


def new_axes(height: float, columns: int = 1, width: float = WIDTH) -> list[Any]:
    figure = Plot(figsize=(width, height), layout="constrained", facecolor="none")
    return [dressed(ax) for ax in figure.subplots(1, columns, squeeze=False)[0]]


def axes_or_new(ax: Axes | None, height: float) -> Any:
    return new_axes(height)[0] if ax is None else dressed(ax)


def dressed(ax: Axes) -> Any:
    ax.set_facecolor("none")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(INK)
    ax.spines[:].set_linewidth(0.6)
    ax.tick_params(which="both", colors=INK, labelsize=9, length=2.5, width=0.6)
    ax.tick_params(which="both", grid_color=INK, grid_alpha=0.2, grid_linewidth=0.6)
    for label in (ax.xaxis.label, ax.yaxis.label):
        label.set(color=INK, fontsize=9.5)
    return ax


def plain(text: object, most: int = 100) -> str:
    """Text that matplotlib will not read as mathematics."""
    return shortened(text, most).replace("$", r"\$")


def set_title(ax: Axes, *lines: str, most: int = 84) -> None:
    wrapped = (part for line in lines for part in textwrap.wrap(line, most))
    text = "\n".join(plain(part, most) for part in wrapped)
    ax.set_title(text, loc="left", color=INK, fontsize=9.5, linespacing=1.4)


def set_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **how: Any) -> None:
    """By default, beside the axes, where it hides no data."""
    how = {"loc": "upper left", "bbox_to_anchor": (1, 1), **how}
    legend = ax.legend(handles, [" "] * len(labels), frameon=False, fontsize=9, **how)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=plain(label, 48), color=INK)  # `legend` drops labels that start with "_"


def to_png(figure: Figure) -> bytes:
    """At twice the screen's resolution, with a palette that keeps notebooks small."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=2 * PIXELS_PER_INCH, transparent=True)
    Image.open(full).quantize(256, Image.Quantize.FASTOCTREE).save(small, "png")
    return small.getvalue()


def plot_time_bars(ax: Axes, bars: Sequence[Bar], title: str) -> None:
    """Bars whose amounts are microseconds, with a line for any spread."""
    scale, unit = (1000, "ms") if max(bar.amount for bar in bars) >= 2000 else (1, "µs")
    times, spreads = [bar.amount / scale for bar in bars], [bar.spread / scale / 2 for bar in bars]
    places, colours = range(len(bars)), [bar.colour for bar in bars]
    ax.barh(places, times, 0.7, xerr=spreads if any(spreads) else None, color=colours, ecolor=INK)
    ends = [time + spread for time, spread in zip(times, spreads, strict=True)]
    for place, bar in enumerate(bars):
        text = f"  {show_number(times[place])}  {plain(bar.detail, 28)}"
        ax.text(ends[place], place, text, va="center", color=INK, fontsize=8, clip_on=True)
    ax.set_yticks(places, [plain(bar.label, 48) for bar in bars])
    ax.tick_params(axis="y", length=0)
    room = 1.6 if any(bar.detail for bar in bars) else 1.25
    ax.set(xlim=(0, room * max(ends) or 1), ylim=(len(bars) - 0.4, -0.6))
    ax.set_xlabel(
        f"{title} ({unit}); the line is the spread" if any(spreads) else f"{title} ({unit})"
    )
