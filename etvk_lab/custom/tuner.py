"""Searches an op's constants for the fastest variant that is right."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from ..base.errors import LabError
from ..base.options import Options
from ..base.progress import progress_bar
from ..gpu.device import open_device
from ..measure import machine_code
from ..measure.op_reports import Constants, Tuning, show_constants
from ..measure.profile import time_on_gpu
from ..runtime.executor import Executor
from . import autotune_cache
from .kernel import Kernel
from .trials import Request, Trial, awkward_trials, one_node, running
from .verify import verify


def _dropped(kernel: Kernel, constants: Constants, trials: list[Trial]) -> dict[str, Any] | None:
    """Why a variant gets no time, if it is not right. The first trial that fails ends it."""
    try:
        reports = (verify(kernel, constants, [trial]) for trial in trials)
        finding = next((report.findings[0] for report in reports if not report.ok), None)
    except LabError as error:
        status, reason = "illegal", " ".join(str(error).split("\n")[:2])
    else:
        if finding is None:
            return None
        status, reason = "wrong", f"{finding.message} Case: {finding.case}."
    return {"us": math.nan, "spread_us": math.nan, "status": status, "reason": reason}


def _statistics(executor: Executor, name: str) -> dict[str, float]:
    """What the driver made of the op's own shader, if it tells."""
    dispatches = executor.specialization(executor.dims).dispatches
    own = next((dispatch for dispatch in dispatches if dispatch.kernel == name), None)
    if own is None or not executor.device.adapter.describes_shaders:
        return {}
    return machine_code.statistics(executor.device, own.shader)


def tune(request: Request, progress: bool) -> Tuning:
    kernel, _, arguments, options = request
    device = open_device(options.device).adapter.label
    given = Trial({"given": arguments}, options)
    quick = [*awkward_trials(kernel, options, False), given]

    def timed(constants: Constants) -> dict[str, Any]:
        graph = one_node(kernel, constants, arguments, given.expected(kernel.reference, "given"))
        with running(graph, options) as executor:
            time, spread = time_on_gpu(executor, request.inputs, fewest=7)
            made = _statistics(executor, kernel.name)
        return {"us": time, "spread_us": spread, "status": "ok", "reason": "", **made}

    def attempt(constants: Constants) -> dict[str, Any]:
        return constants | (_dropped(kernel, constants, quick) or timed(constants))

    variants = progress_bar(kernel.variants, desc=kernel.name, unit="variant", disable=not progress)
    rows = [attempt(constants) for constants in variants]
    table = pd.DataFrame(rows).sort_values("us", ignore_index=True)
    if right := [row for row in rows if row["status"] == "ok"]:
        fastest = min(right, key=lambda row: row["us"])
        best = {name: fastest[name] for name in kernel.space}
        only_in, note = None, ""
        # The fastest serves the op's other layouts too, unless it is wrong in one of them.
        others = awkward_trials(kernel, Options(device=options.device, limits=options.limits))
        if best != kernel.variants[0] and (verdict := _dropped(kernel, best, others)):
            only_in = kernel.layout(
                options, (arguments[name].dtype for name in kernel.reference.tensors)
            )
            note = f"It is used only as a {only_in}, since it fails elsewhere: {verdict['reason']}"
        autotune_cache.remember(kernel.identity, device, best | {"only_in": only_in})
        return Tuning(kernel.name, device, kernel.reference.show(arguments), best, table, note)
    raise LabError(
        f"No variant of {kernel.name} works, so none was chosen. With "
        f"{show_constants(kernel.variants[0])}: {rows[0]['reason']} See verify()."
    )
