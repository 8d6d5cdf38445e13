"""An op's time beside that of the nodes which it replaces."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from ..base.errors import LabError
from ..base.options import Options
from ..measure.op_reports import BUILT_IN, CUSTOM, UNFUSED, Comparison, Constants, Verification
from ..measure.profile import profile
from .fusing import traced
from .kernel import Kernel
from .reference import Arguments
from .trials import one_node, running

_COLUMNS = ["dispatches", "us", "spread_us", "bytes", "flops"]


def compare(
    kernel: Kernel,
    constants: Constants,
    arguments: Arguments,
    options: Options,
    verification: Verification,
) -> Comparison:
    inputs = kernel.inputs(arguments)
    rows: dict[str, tuple[Any, ...]] = {}

    def measure(label: str, graph: Any, fuse: bool) -> None:
        with running(graph, replace(options, fuse=fuse)) as executor:
            timed = profile(executor, inputs)
        totals = timed.table[["bytes", "flops"]].sum()
        rows[label] = (len(timed.table), 1000 * timed.gpu_ms, 1000 * timed.gpu_spread_ms, *totals)

    note = ""
    if verification.ok:
        try:
            plain = traced(kernel.reference, arguments, kernel.prepack)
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
