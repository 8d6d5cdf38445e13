"""`etvk-lab bench`: the lab beside PyTorch, from one run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ...base.errors import LabError
from ...base.files import write_csv
from ...gpu.device import open_device
from ...measure.roofline import RooflinePeaks, roofline_peaks
from .models import model_rows
from .networks import network_rows
from .ops import op_rows
from .timing import Measurement, Row

__all__ = ["main"]

_HEADING = f"\n{'case':46}storage          lab   spread unit           torch time/torch  ceiling"
_LINE = (
    "{case:46}{storage:9}{lab:11,.1f}{spread:9,.1f} {unit:9}{torch:11,.1f}"
    "{time_vs_torch:11.2f}{share_of_ceiling:9.0%}"
)


def _report(row: Row, found: Measurement, limits: RooflinePeaks) -> dict[str, Any]:
    """Microseconds for an op, and tokens a second for a model."""
    floor = max(found.bytes_moved / limits.gb_per_s, found.flops / limits.gflop_per_s) / 1000
    scale = 1e6 * row.tokens / found.microseconds**2 if row.tokens else 1
    return {
        "unit": "tokens/s" if row.tokens else "us",
        "lab": found.microseconds * scale,
        "spread": found.spread * scale,
        "torch": 1e6 * row.tokens / found.torch_microseconds
        if row.tokens
        else found.torch_microseconds,
        "time_vs_torch": found.microseconds / found.torch_microseconds,
        "share_of_ceiling": floor / found.microseconds,
        "error": found.error,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("etvk-lab bench", description="Time the lab beside PyTorch.")
    parser.add_argument(
        "only", nargs="*", help="run the rows whose names contain one of these; $ marks the end"
    )
    parser.add_argument(
        "--storage", nargs="+", default=["auto"], choices=["auto", "buffer", "texture"]
    )
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--csv", type=Path, help="also write the table here")
    parser.add_argument("--full", action="store_true", help="use GPU sizes on a CPU driver too")
    arguments = parser.parse_args(argv)
    choice = int(arguments.device) if str(arguments.device).isdigit() else arguments.device
    adapter = open_device(choice).adapter
    small = adapter.kind == "CPU" and not arguments.full
    peer = "cuda" if torch.cuda.is_available() and adapter.kind != "CPU" else "cpu"
    rows = [
        row
        for row in (*op_rows(small), *model_rows(small), *network_rows(small))
        if any(word.lower() in f"{row.name.lower()}$" for word in arguments.only or [""])
    ]
    if not rows:
        parser.error(f"no row's name contains any of {arguments.only}")

    limits = roofline_peaks(choice)
    peer_device = torch.cuda.get_device_name() if peer == "cuda" else "the CPU"
    peer_name = f"PyTorch {torch.__version__} on {peer_device}"
    print(f"fp16 on {limits.device}, beside {peer_name}")
    print(f"Roofline peaks: {limits.gb_per_s:,.0f} GB/s and {limits.gflop_per_s:,.0f} GFLOP/s")
    if small:
        print("The largest rows are scaled down for a CPU driver; --full keeps their sizes.")
    print(_HEADING)
    table, failed = [], False
    for row in rows:
        for storage in arguments.storage:
            line = {"case": row.name, "storage": storage}
            try:
                found = row.measure({"storage": storage, "device": choice, **row.options}, peer)
            except LabError as error:
                print(f"{row.name:46}{storage:9}failed: {error}", flush=True)
                failed = True
                continue
            line |= _report(row, found, limits) | {"device": limits.device, "peer": peer_name}
            print(_LINE.format(**line), flush=True)
            table.append(line)
    if arguments.csv:
        write_csv(pd.DataFrame(table), arguments.csv, float_format="%.5g")
    return int(failed)
