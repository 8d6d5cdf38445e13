"""Searches an op's constants for the fastest variant that is right."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..errors import LabError
from ..gpu.device import open_device
from ..measure.display import card_html, image_html, table_html
from ..measure.profile import gpu_microseconds, median_and_spread
from ..measure.style import GREEN, counted, show_microseconds
from ..options import Options
from . import winners
from .kernel import Constants, Kernel
from .reference import Arguments
from .trials import Trial, awkward_trials, one_node, running
from .verify import verify


def show_constants(constants: Constants) -> str:
    return ", ".join(f"{name}={value}" for name, value in constants.items()) or "no constants"


@dataclass(frozen=True, repr=False)
class Tuning:
    name: str
    device: str
    shapes: str
    best: Constants
    table: pd.DataFrame
    """A row for each variant, the fastest first. One that is "wrong" or "illegal" has no time."""

    @property
    def headline(self) -> str:
        time = show_microseconds(self.table["us"].iloc[0])
        return f"{self.name} is fastest with {show_constants(self.best)}: {time}"

    @property
    def _detail(self) -> str:
        dropped = int((self.table["status"] != "ok").sum())
        variants = f"{counted(len(self.table), 'variant')}, {dropped or 'none'} dropped"
        return f"{variants}; {self.shapes} on {self.device}"

    def __repr__(self) -> str:
        return "\n".join([self.headline, self._detail, self.table.to_string(index=False)])

    def plot(self) -> Any:
        from .plots import plot_tuning

        return plot_tuning(self)

    def _repr_html_(self) -> str:
        from ..measure.figures import to_png

        body = image_html(to_png(self.plot()), "png", "The time of each variant", 760)
        dropped = [
            (show_constants({name: row[name] for name in self.best}), row["status"], row["reason"])
            for row in self.table[self.table["status"] != "ok"].to_dict("records")
        ]
        if dropped:
            body += table_html(("dropped", "as", "because"), dropped)
        return card_html(self.headline, self._detail, body, GREEN)


def _dropped(kernel: Kernel, constants: Constants, trials: list[Trial]) -> dict[str, Any] | None:
    try:
        report = verify(kernel, constants, trials)
    except LabError as error:
        status, reason = "illegal", " ".join(str(error).split("\n")[:2])
    else:
        if report.ok:
            return None
        status, reason = "wrong", f"{report.findings[0].message} Case: {report.findings[0].case}."
    return {"us": math.nan, "spread_us": math.nan, "status": status, "reason": reason}


def tune(kernel: Kernel, arguments: Arguments, options: Options, progress: bool) -> Tuning:
    from tqdm.auto import tqdm

    device = open_device(options.device).adapter.label
    inputs = [arguments[name] for name in kernel.reference.tensors]
    quick = [*awkward_trials(kernel, options, False), Trial({"given": arguments}, options)]

    def timed(constants: Constants) -> dict[str, Any]:
        graph = one_node(kernel, constants, arguments)
        with running(graph, options) as executor, executor.trial(inputs) as (call, tier):
            executor.run(call, tier, executor.replays(tier, call.dims))
            time, spread = median_and_spread(gpu_microseconds([(tier, call)], fewest=7))
        return {"us": time, "spread_us": spread, "status": "ok", "reason": ""}

    def attempt(constants: Constants) -> dict[str, Any]:
        verdicts = (_dropped(kernel, constants, [trial]) for trial in quick)
        verdict = next(filter(None, verdicts), None)
        return constants | (verdict or timed(constants))

    variants = tqdm(kernel.variants, kernel.name, unit="variant", leave=False, disable=not progress)
    rows = [attempt(constants) for constants in variants]
    # The winner will be used in every layout, so it must pass in all of them.
    thorough = awkward_trials(kernel, Options(device=options.device))
    for row in sorted((row for row in rows if row["status"] == "ok"), key=lambda row: row["us"]):
        best = {name: row[name] for name in kernel.space}
        row |= _dropped(kernel, best, thorough) or {}
        if row["status"] == "ok":
            winners.remember(kernel.identity, device, best)
            table = pd.DataFrame(rows).sort_values("us", ignore_index=True)
            return Tuning(kernel.name, device, kernel.reference.show(arguments), best, table)
    raise LabError(
        f"No variant of {kernel.name} works, so none was chosen. With "
        f"{show_constants(kernel.variants[0])}: {rows[0]['reason']} See verify()."
    )
