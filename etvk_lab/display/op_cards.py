"""A custom op's reports as HTML."""

from __future__ import annotations

from ..base.text import counted, show_microseconds
from ..measure.op_reports import Comparison, Tuning, Verification, show_constants
from .cards import card_html, figure_html, table_html
from .style import GREEN, ORANGE, RED


def verification_html(report: Verification) -> str:
    shapes, layouts = (report.table[column].nunique() for column in ("shapes", "layout"))
    detail = f"{counted(shapes, 'shape')} and {counted(layouts, 'layout')} on {report.device}."
    detail = " ".join([detail, *report.clues(), *report.notes])
    if report.ok:
        return card_html(report.headline, detail, colour=GREEN)
    rows = [(finding.kind, finding.message, finding.case) for finding in report.findings]
    body = table_html(("fault", "what happens", "case"), rows)
    if any(finding.where is not None for finding in report.findings):
        body += figure_html(report.plot(), "The faulty elements")
    return card_html(report.headline, detail, body, RED)


def comparison_html(report: Comparison) -> str:
    if not report.ok:
        return "<p>Not timed: a wrong op has no speed.</p>" + verification_html(report.verification)
    gain = report.speedup_over_other or report.speedup_over_builtin
    return card_html(
        report.headline,
        f"{report.shapes} on {report.device}. {report.detail}",
        table_html(*report.cells(), numbers=range(1, 6))
        + figure_html(report.plot(), "Times and a roofline"),
        GREEN if (gain or 0) > 1 and not report.tied else ORANGE,
    )


def _statistics_html(report: Tuning) -> str:
    """Those that tell the variants apart. `table` has them all."""
    timed = report.table[report.table["status"] == "ok"]
    names = [name for name in report.statistics if timed[name].nunique() > 1] or report.statistics
    rows = [
        (
            show_constants({name: row[name] for name in report.best}),
            show_microseconds(row["us"]),
            *(f"{row[name]:,.10g}" for name in names),
        )
        for row in timed.to_dict("records")
    ]
    return table_html(("variant", "time", *names), rows, numbers=range(1, len(names) + 2))


def tuning_html(report: Tuning) -> str:
    body = figure_html(report.plot(), "The time of each variant")
    if report.statistics:
        body += _statistics_html(report)
    dropped = [
        (show_constants({name: row[name] for name in report.best}), row["status"], row["reason"])
        for row in report.table[report.table["status"] != "ok"].to_dict("records")
    ]
    if dropped:
        body += table_html(("dropped", "as", "because"), dropped)
    return card_html(report.headline, report.detail, body, GREEN)
