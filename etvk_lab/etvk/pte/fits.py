"""Whether a model will load on a device, judged from the device's limits alone."""

from __future__ import annotations

from typing import Any

import pandas as pd

from ...base.capabilities import Limits, as_limits
from ...base.errors import LabError
from ...importers.pte import Data
from ..adb import Adb
from .gaps import gaps_in
from .tensors import Excess, excesses, gpu_tensors
from .to_pte import Model, open_method

_ADB_SECONDS = 60


def fits(
    graph: Model,
    limits: Limits | str | None = None,
    *,
    data: Data = None,
    method: str = "forward",
    adb: bool | str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each tensor that passes a limit and each node that ET-VK cannot run, with its cure.

    The table is empty if the model fits. A `.pte` is judged as it was exported, and any other
    graph as `to_pte(**options)` would export it. No GPU is used. In place of `limits`,
    `adb=True`, or a serial, asks that phone for its own.
    """
    if adb and limits is not None:
        raise LabError("fits takes limits or adb=, and not both.")
    limits = Adb(adb, _ADB_SECONDS).limits() if adb else as_limits(limits)
    found, *_ = open_method(graph, data, method, options)
    cure = "export it with Graph.to_pte, which writes another form, or with on_cpu=[{!r}]"
    gaps = dict.fromkeys(
        Excess(name, "runtime", 1, 0, f"{op}: {gap.reason}", cure.format(name))
        for name, op, gap in gaps_in(found)
    )
    return pd.DataFrame([*gaps, *excesses(gpu_tensors(found), limits)], columns=Excess._fields)
