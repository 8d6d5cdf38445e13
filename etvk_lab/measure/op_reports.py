"""What `verify`, `compare` and `tune` find out about a custom op."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch

from ..base.display_hook import display
from ..base.errors import LabError
from ..base.options import Options
from ..base.text import counted, shortened, show_bytes, show_microseconds, show_number
from .machine_code import NO_STATISTICS
from .noise import within_noise
from .roofline import RooflinePeaks, roofline_peaks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Constants = dict[str, Any]
"""A value for each of a custom op's tunable constants."""
FindingKind = Literal[
    "divergent barrier", "stray write", "race", "uninitialized read", "unwritten", "wrong", "varies"
]
"""In the order in which they are reported."""
UNFUSED, BUILT_IN, CUSTOM = "unfused", "built-in rules", "custom op"
ETVK_PLAIN, ETVK_EXPORTED = "ET-VK, plain ops", "ET-VK, exported op"
_MEANINGS = (
    "Unfused is the function's own ops with fuse=False; built-in rules is the same with fuse=True. "
    "Times are warm medians on the GPU's clock, without staging."
)
_NOISY = 0.25


@dataclass(frozen=True)
class Finding:
    """One kind of fault, in one case."""

    kind: FindingKind
    message: str
    case: str
    output: str = ""
    where: torch.Tensor | None = field(default=None, repr=False)
    """True at each element of the output that has the fault."""
    only_nan: bool = field(default=False, repr=False)
    """Whether every wrong element is NaN."""


@dataclass(frozen=True, repr=False)
class Verification:
    """True if the op passed every case."""

    name: str
    device: str
    table: pd.DataFrame
    """A row for each case. `error` is the worst element's, as a share of what is allowed."""
    findings: tuple[Finding, ...]
    """The clearest case of each kind of fault."""
    notes: tuple[str, ...] = ()
    """What the shader was run with, where its author might not expect it."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    @property
    def headline(self) -> str:
        cases, failed = counted(len(self.table), "case"), int((~self.table["ok"]).sum())
        if self.ok:
            return f"{self.name} matches PyTorch in all {cases}"
        return f"{self.name} fails {failed} of {cases}"

    def __repr__(self) -> str:
        lines = [f"  {f.kind}: {f.message} Case: {f.case}." for f in self.findings]
        lines += [*self.clues(), *self.notes]
        return "\n".join([f"{self.headline} on {self.device}", *lines])

    def clues(self) -> list[str]:
        """What the failing cases have in common, when that is a clue."""
        failed = self.table[~self.table["ok"]]
        return [
            f"Only cases with {text.format(failed[column].iloc[0])} fail."
            for column, text in (("values", "{} values"), ("shapes", "the shapes {}"))
            if failed[column].nunique() == 1 < self.table[column].nunique() and len(failed) > 1
        ]

    def plot(self) -> Figure:
        """Where the faulty elements lie."""
        return display("op_plots").plot_findings(self)

    def _repr_html_(self) -> str:
        return display("op_cards").verification_html(self)


@dataclass(frozen=True, repr=False)
class Comparison:
    verification: Verification
    table: pd.DataFrame
    """The rows "unfused", "built-in rules" and "custom op", and those that `against=` and
    `runner=` add. It is empty if the op is wrong."""
    shapes: str
    options: Options
    note: str = ""
    """Why a row is missing, and where ET-VK's ran."""
    against: str | None = None
    """The name of the other op, which is also that of its row."""

    @property
    def ok(self) -> bool:
        return self.verification.ok

    @property
    def device(self) -> str:
        return self.verification.device

    @property
    def roofline_peaks(self) -> RooflinePeaks:
        return roofline_peaks(self.options.device)

    def _speedup(self, baseline: str | None) -> float | None:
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
    def speedup_over_other(self) -> float | None:
        """Over the op in `against=`."""
        return self._speedup(self.against)

    @property
    def tied(self) -> bool:
        """Whether the op and the one in `against=` are within the noise of each other."""
        if self.speedup_over_other is None:
            return False
        both = self.table.loc[[CUSTOM, self.against]]
        ours, theirs = both["us"]
        return bool(within_noise(ours, theirs, both["spread_us"].sum()))

    @property
    def headline(self) -> str:
        taken = f"{self.verification.name} takes {show_microseconds(self.table['us'][CUSTOM])}"
        if self.tied:
            return f"{taken}: a tie with {self.against}, within the noise"
        if self.against:
            return f"{taken}: {self.speedup_over_other:.2f}× the speed of {self.against}"
        if self.speedup is None:
            return taken
        return (
            f"{taken}: {self.speedup:.2f}× the speed of the unfused ops, and "
            f"{self.speedup_over_builtin:.2f}× that of the built-in rules"
        )

    @property
    def detail(self) -> str:
        noisy = (self.table["spread_us"] > _NOISY * self.table["us"]).any()
        warning = " The spread is wide: is something else using the device?" if noisy else ""
        meanings = _MEANINGS if UNFUSED in self.table.index else ""
        return f"{meanings} {self.note}".strip() + warning

    def cells(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                str(row.Index),
                str(row.dispatches),
                show_microseconds(row.us),
                show_microseconds(row.spread_us),
                "" if pd.isna(row.bytes) else show_bytes(row.bytes),
                "" if pd.isna(row.bytes) else show_number(row.gb_per_s),
            ]
            for row in self.table.itertuples()
        ]
        return ["", "dispatches", "time", "spread", "bytes moved", "GB/s"], rows

    def __repr__(self) -> str:
        if not self.ok:
            return f"Not timed, because {self.verification!r}"
        headings, rows = self.cells()
        table = pd.DataFrame(rows, columns=headings).to_string(index=False)
        lines = [self.headline, f"{self.shapes} on {self.device}", table, self.detail]
        return "\n".join(lines)

    def plot(self) -> Figure:
        """The times, and a roofline from the device's measured peaks."""
        if not self.ok:
            raise LabError(f"There is nothing to plot: {self.verification!r}")
        return display("op_plots").plot_comparison(self)

    def _repr_html_(self) -> str:
        return display("op_cards").comparison_html(self)


def show_constants(constants: Constants) -> str:
    return ", ".join(f"{name}={value}" for name, value in constants.items()) or "no constants"


@dataclass(frozen=True, repr=False)
class Tuning:
    name: str
    device: str
    shapes: str
    best: Constants
    table: pd.DataFrame
    """A row for each variant, the fastest first. One that is "wrong" or "illegal" has no time.

    The columns after `reason` are the driver's statistics of the shader, if it gives any.
    """
    note: str = ""
    """Why the result serves only the layout that was timed, if it does."""

    @property
    def statistics(self) -> list[str]:
        """The names of those columns."""
        return list(self.table.loc[:, "reason":].columns[1:])

    @property
    def tied(self) -> list[Constants]:
        """The other variants that are within the noise of the best."""
        best, *others = self.table[self.table["status"] == "ok"].to_dict("records")
        return [
            {name: row[name] for name in self.best}
            for row in others
            if within_noise(row["us"], best["us"], row["spread_us"] + best["spread_us"])
        ]

    @property
    def headline(self) -> str:
        time = show_microseconds(self.table["us"].iloc[0])
        if self.tied:
            return f"{self.name} has a tie, and uses {show_constants(self.best)}: {time}"
        return f"{self.name} is fastest with {show_constants(self.best)}: {time}"

    @property
    def detail(self) -> str:
        dropped = int((self.table["status"] != "ok").sum())
        variants = f"{counted(len(self.table), 'variant')}, {dropped or 'none'} dropped"
        detail = f"{variants}; {self.shapes} on {self.device}"
        if self.tied:
            rivals = shortened("; ".join(map(show_constants, self.tied)), 200)
            detail += f". These are within the noise of it, and may win next time: {rivals}."
        if not self.statistics:
            detail = f"{detail.removesuffix('.')}. The driver {NO_STATISTICS}."
        return f"{detail.removesuffix('.')}. {self.note}" if self.note else detail

    def __repr__(self) -> str:
        return "\n".join([self.headline, self.detail, self.table.to_string(index=False)])

    def plot(self) -> Figure:
        return display("op_plots").plot_tuning(self)

    def _repr_html_(self) -> str:
        return display("op_cards").tuning_html(self)
