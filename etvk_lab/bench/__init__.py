"""`etvk-lab bench`: the lab beside PyTorch, from one run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..errors import LabError
from ..gpu.device import open_device
from ..measure.ceilings import Ceilings, ceilings
from .models import model_rows
from .ops import op_rows
from .timing import Measurement, Row

__all__ = ["main"]


def _report(row: Row, found: Measurement, limits: Ceilings) -> dict[str, Any]:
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
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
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
        for row in (*op_rows(small), *model_rows(small))
        if any(word.lower() in row.name.lower() for word in arguments.only or [""])
    ]
    if not rows:
        parser.error(f"no row's name contains any of {arguments.only}")

    limits = ceilings(choice)
    peer_name = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if peer == 'cuda' else 'the CPU'}"
    print(f"fp16 on {limits.device}, beside {peer_name}")
    print(f"Measured ceilings: {limits.gb_per_s:,.0f} GB/s and {limits.gflop_per_s:,.0f} GFLOP/s")
    if small:
        print("The largest rows are scaled down for a CPU driver; --full keeps their sizes.")
    print(
        f"\n{'case':38}{'storage':9}{'lab':>11}{'spread':>9} {'unit':9}{'torch':>11}{'time/torch':>11}{'ceiling':>9}"
    )
    table, failed = [], False
    for row in rows:
        for storage in arguments.storage:
            start = f"{row.name:38}{storage:9}"
            try:
                line = _report(
                    row, row.measure({"storage": storage, "device": choice}, peer), limits
                )
            except LabError as error:
                print(f"{start}failed: {error}", flush=True)
                failed = True
                continue
            print(
                f"{start}{line['lab']:11,.1f}{line['spread']:9,.1f} {line['unit']:9}{line['torch']:11,.1f}"
                f"{line['time_vs_torch']:11.2f}{line['share_of_ceiling']:9.0%}",
                flush=True,
            )
            table.append(
                {
                    "case": row.name,
                    "storage": storage,
                    **line,
                    "device": limits.device,
                    "peer": peer_name,
                }
            )
    if arguments.csv:
        pd.DataFrame(table).to_csv(arguments.csv, index=False, float_format="%.5g")
    return int(failed)
