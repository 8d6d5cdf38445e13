"""An op's time beside that of the nodes which it replaces."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ..errors import LabError
from ..measure.ceilings import Ceilings, ceilings
from ..measure.display import card_html, image_html, table_html
from ..measure.profile import profile
from ..measure.style import GREEN, ORANGE, show_bytes, show_microseconds, show_number
from ..options import Options
from .fusing import traced
from .kernel import Constants, Kernel
from .reference import Arguments
from .trials import one_node, running
from .verify import Verification

UNFUSED, BUILT_IN, CUSTOM = "unfused", "built-in rules", "custom op"
_MEANINGS = (
    "Unfused is the function's own ops with fuse=False; built-in rules is the same with fuse=True. "
    "Times are warm medians on the GPU's clock, without staging."
)
_NOISY = 0.25
_COLUMNS = ["dispatches", "us", "spread_us", "bytes", "flops"]


@dataclass(frozen=True, repr=False)
class Comparison:
    verification: Verification
    table: pd.DataFrame
    """The rows "unfused", "built-in rules" and "custom op". It is empty if the op is wrong."""
    shapes: str
    options: Options
    note: str = ""
    """Why the function's own ops have no time, if they have none."""

    @property
    def ok(self) -> bool:
        return self.verification.ok

    @property
    def device(self) -> str:
        return self.verification.device

    @property
    def ceilings(self) -> Ceilings:
        return ceilings(self.options.device)

    def _speedup(self, baseline: str) -> float | None:
        times = self.table["us"]
        return float(times[baseline] / times[CUSTOM]) if baseline in times else None

    @property
    def speedup(self) -> float | None:
        """Over the function's own ops with no rule applied. None for an op that is wrong."""
        return self._speedup(UNFUSED)

    @property
    def speedup_over_builtin(self) -> float | None:
        """Over what `compile` makes of the function's own ops by default."""
        return self._speedup(BUILT_IN)

    @property
    def headline(self) -> str:
        taken = f"{self.verification.name} takes {show_microseconds(self.table['us'][CUSTOM])}"
        if self.speedup is None:
            return taken
        return (
            f"{taken}: {self.speedup:.2f}× the speed of the unfused ops, and "
            f"{self.speedup_over_builtin:.2f}× that of the built-in rules"
        )

    @property
    def _detail(self) -> str:
        noisy = (self.table["spread_us"] > _NOISY * self.table["us"]).any()
        warning = " The spread is wide: is something else using the device?" * bool(noisy)
        return (self.note or _MEANINGS) + warning

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                str(row.Index),
                str(row.dispatches),
                show_microseconds(row.us),
                show_microseconds(row.spread_us),
                show_bytes(row.bytes),
                show_number(row.gb_per_s),
            ]
            for row in self.table.itertuples()
        ]
        return ["", "dispatches", "time", "spread", "bytes moved", "GB/s"], rows

    def __repr__(self) -> str:
        if not self.ok:
            return f"Not timed, because {self.verification!r}"
        headings, rows = self._cells()
        table = pd.DataFrame(rows, columns=headings).to_string(index=False)
        lines = [self.headline, f"{self.shapes} on {self.device}", table, self._detail]
        return "\n".join(lines)

    def plot(self) -> Any:
        """The times, and a roofline from the device's measured ceilings."""
        from .plots import plot_comparison

        if not self.ok:
            raise LabError(f"There is nothing to plot: {self.verification!r}")
        return plot_comparison(self)

    def _repr_html_(self) -> str:
        from ..measure.figures import to_png

        if not self.ok:
            return "<p>Not timed: a wrong op has no speed.</p>" + self.verification._repr_html_()
        picture = image_html(to_png(self.plot()), "png", "Times and a roofline", 760)
        return card_html(
            self.headline,
            f"{self.shapes} on {self.device}. {self._detail}",
            table_html(*self._cells(), numbers=range(1, 6)) + picture,
            GREEN if (self.speedup_over_builtin or 0) > 1 else ORANGE,
        )


def compare(
    kernel: Kernel,
    constants: Constants,
    arguments: Arguments,
    options: Options,
    verification: Verification,
) -> Comparison:
    inputs = [arguments[name] for name in kernel.reference.tensors]
    rows: dict[str, tuple[Any, ...]] = {}

    def measure(label: str, graph: Any, fuse: bool) -> None:
        with running(graph, replace(options, fuse=fuse)) as executor:
            timed = profile(executor, inputs)
        totals = timed.table[["bytes", "flops"]].sum()
        rows[label] = (len(timed.table), 1000 * timed.gpu_ms, 1000 * timed.gpu_spread_ms, *totals)

    note = ""
    if verification.ok:
        try:
            plain = traced(kernel.reference, arguments)
            measure(UNFUSED, plain, False)
            measure(BUILT_IN, plain, True)
        except LabError as error:
            note = f"The function's own ops have no GPU time to compare with. {error}"
            rows.clear()
        measure(CUSTOM, one_node(kernel, constants, arguments), False)
    table = pd.DataFrame.from_dict(rows, orient="index", columns=_COLUMNS)
    # The lab cannot count a body's arithmetic, so every row is credited with the plain ops'.
    table["flops"] = table["flops"].get(UNFUSED, math.nan)
    table["gb_per_s"] = table["bytes"] / table["us"] / 1000
    table["gflop_per_s"] = table["flops"] / table["us"] / 1000
    return Comparison(verification, table, kernel.reference.show(arguments), options, note)
