"""The bytes that a run's shaders move. They are counted last, when the device is free."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import pandas as pd

from ...base.text import show_bytes, show_number
from ...measure.accesses import Accesses, accesses
from ...program import Program
from ..base import Payload
from .setups import Setup
from .worker import Cancelled

Counts = Mapping[Setup, Accesses | Exception]
"""For each run that has had its turn, its report or what went wrong."""
_LANES, _MAX_NOTES = 32, 50


def count(
    program: Callable[[Setup], Program], setup: Setup, step: Callable[[float], None]
) -> Accesses | Exception:
    """`step` comes before the program is made and before each dispatch, and may cancel."""
    try:
        step(0)
        made = program(setup)
        return accesses(made._executor, made.example_inputs(**setup.sizes), _LANES, step=step)
    except Cancelled:
        raise
    except Exception as error:  # the time and the verdict still stand
        return error.with_traceback(None)


def report_of(counts: Counts, run: Setup | None) -> Accesses | None:
    found = counts.get(run) if run else None
    return found if isinstance(found, Accesses) else None


def columns(found: Accesses | Exception | None) -> dict[str, object]:
    if not isinstance(found, Accesses):
        return {"bytes_moved": math.nan, "sampled": False, "partial": True}
    return {
        "bytes_moved": found.bytes_moved,
        "sampled": found.sampled,
        "partial": bool(found.notes),
    }


def show_moved(dispatches: pd.DataFrame, is_partial: bool = False) -> str:
    """The total of some of a report's dispatches. An unknown `idle` tells of unseen accesses."""
    is_partial = is_partial or dispatches["idle"].isna().any()
    sign = "≥" if is_partial else "~" if dispatches["sampled"].any() else ""
    return sign + show_bytes(dispatches["bytes_moved"].sum())


def show_traffic(report: Accesses | None) -> str:
    return show_moved(report.dispatches, bool(report.notes)) if report else "–"


def _change(before: Accesses | None, after: Accesses) -> str:
    if before is None or before.notes or after.notes:
        return ""
    less, more = sorted((before.bytes_moved, after.bytes_moved))
    if less == more or not less:
        return "" if less != more else "the same"
    amount = f"{show_number(more / less)}×" if more > 1.1 * less else show_bytes(more - less)
    about = "~" * (before.sampled or after.sampled)
    return f"{about}{amount} {'more' if more == after.bytes_moved else 'less'}"


def figure(counts: Counts, run: Setup | None, previous: Setup | None) -> Payload:
    """Empty while the run may still be counted."""
    if run and run.no_traffic:
        return {"note": run.no_traffic}
    if run is None or (found := counts.get(run)) is None:
        return {}
    if isinstance(found, Exception):
        return {"note": "not counted", "left_out": [str(found)]}
    extent = "in part, " if found.notes else "sampled, " * found.sampled
    return {
        "value": show_traffic(found),
        "note": f"{extent}no cache model",
        "change": _change(report_of(counts, previous), found),
        "tooltip": f"{found.headline}. {found.detail}",
        "left_out": list(found.notes[:_MAX_NOTES]),
    }
