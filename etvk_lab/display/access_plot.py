"""Which threads of a workgroup touch which addresses."""

from __future__ import annotations

from matplotlib.figure import Figure

from ..base.errors import LabError
from ..base.text import shortened
from ..measure.accesses import Accesses
from .figures import WIDTH, Plot, dressed
from .style import COLOURS, INK

_COLUMNS, _MAX_PANELS = 3, 9


def plot_accesses(report: Accesses, dispatch: int | None) -> Figure:
    """A panel for each row of the table. Threads that share their requests share a colour."""
    chosen = report.costliest(1) if dispatch is None else [dispatch]
    rows = report.table[report.table["dispatch"].isin(chosen) & (report.table["requests"] > 0)]
    if rows.empty:
        raise LabError("There is nothing to plot: no such dispatch has any counted accesses.")
    rows = rows.nlargest(_MAX_PANELS, "requests").sort_index()
    across = min(len(rows), _COLUMNS)
    down = -(-len(rows) // across)
    figure = Plot(figsize=(WIDTH, 0.4 + 2.2 * down), layout="constrained", facecolor="none")
    for panel, row in enumerate(rows.itertuples(), 1):
        ax = dressed(figure.add_subplot(down, across, panel))
        thread, address = report.touches[row.Index].T
        colours = [COLOURS[place // report.lanes % len(COLOURS)] for place in thread]
        ax.scatter(thread, address, s=5, c=colours, linewidths=0)
        title = f"line {row.line}: {row.action} {shortened(row.tensor, 18)}"
        ax.set_title(title, color=INK, fontsize=9, parse_math=False)
        ax.set(xlabel="thread", ylabel="byte" * (panel % across == 1 % across))
    title = f"One workgroup of {shortened(rows['node'].iloc[0], 60)}"
    figure.suptitle(title, color=INK, fontsize=10, parse_math=False)
    return figure
