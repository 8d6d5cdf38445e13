"""Runs as plain data, ready for the page to lay out."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ...base.options import Layout
from ...base.text import counted, show_bytes, show_microseconds, show_number
from .marks import is_conversion
from .runs import Run, difference, differing_settings

_MOST_BARS = 60
_MOST_COMPARED_KERNELS = 12


def _time(milliseconds: float) -> str:
    return show_microseconds(1000 * milliseconds)


def _verdict(run: Run) -> dict[str, Any]:
    check = run.check
    if check.ok:
        note = f"worst error {run.error:.1e}" if run.error else "exactly"
        return {"ok": True, "value": "Matches", "note": note}
    first = check.table[~check.table["ok"].astype(bool)].iloc[0]
    problem = f"{first['node']} is the first node that differs from PyTorch: {first['note']}."
    note = f"first at {first['node']}"
    return {
        "ok": False,
        "value": "Differs",
        "note": note,
        "node": first["node"],
        "problem": problem,
    }


def _leaders(run: Run) -> dict[str, str]:
    """The member that names each compiled node: the one with most weights or state, or the last."""
    weights = {
        node.name: sum(math.prod(v.shape) for v in node.inputs if v.kind in ("constant", "state"))
        for node in run.graph.nodes
    }
    return {
        host: max(reversed(members), key=lambda member: weights.get(member, 0))
        for host, members in run.members.items()
    }


def _latency_bars(run: Run) -> list[dict[str, Any]]:
    """A bar for each dispatch, or in a long program, for each kernel."""
    table = run.profile.table.assign(count=1)
    if len(table) > _MOST_BARS:
        by_kernel = table.sort_values("us", ascending=False).groupby("kernel", as_index=False)
        table = by_kernel.agg({"node": "first", "us": "sum", "count": "sum"})
        table = table.nlargest(_MOST_BARS, "us").assign(note="")
    bars, leaders = [], _leaders(run)
    for row, converts in zip(table.to_dict("records"), is_conversion(table["kernel"]), strict=True):
        leader = leaders.get(row["node"], row["node"])
        others = len(run.members.get(row["node"], [leader])) - 1
        op, _, kernel = row["kernel"].rpartition(":")
        name = f"{leader} +{others} fused" if others else leader
        bars.append(
            {
                "label": name if row["count"] == 1 else f"{row['count']}× {op}",
                "detail": kernel,
                "tooltip": "\n".join(filter(None, (row["node"], row["kernel"], row["note"]))),
                "target": leader,
                "amount": row["us"],
                "text": show_microseconds(row["us"]),
                "kind": "conversion" if converts else "dispatch",
            }
        )
    return bars


def _memory_bars(run: Run) -> list[dict[str, Any]]:
    """A bar for each tensor. In a large program, those that differ only by a number share one."""
    leaders, table = _leaders(run), run.tensors
    groups: defaultdict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for row in table.itertuples():
        name = row.name.replace(row.owner, leaders.get(row.owner, row.owner))
        pattern = re.sub(r"\d+", "*", name) if len(table) > _MOST_BARS else row.name
        groups[pattern, row.shape, row.storage, row.packing].append((name, row))
    bars: list[dict[str, Any]] = []
    for (pattern, *_), members in groups.items():
        name, row = members[0]
        size = sum(each.allocated_bytes for _, each in members)
        padding = max(size - sum(each.logical_bytes for _, each in members), 0)
        layout = f"{row.storage}, {row.packing}-packed {row.dtype}"
        shapes = f"{list(row.shape)} in {list(row.padded_shape)}: {show_bytes(padding)} of padding"
        is_value = row.name in run.graph.values
        bars.append(
            {
                "label": name if len(members) == 1 else f"{len(members)}× {pattern}",
                "detail": f"{row.packing} {row.storage}",
                "tooltip": "\n".join(filter(None, (row.name, layout, shapes, row.note))),
                "target": row.name if is_value else leaders.get(row.owner, row.owner),
                "amount": size,
                "padding": padding,
                "text": show_bytes(size),
                "kind": {"weight": "weights", "state": "caches"}.get(row.role, "activations"),
            }
        )
    return sorted(bars, key=lambda bar: -bar["amount"])[:_MOST_BARS]


def _change(before: int, after: int) -> str:
    return f"{'+' if after > before else '−'}{show_bytes(abs(after - before))}" * (after != before)


def summary(run: Run, previous: Run | None) -> dict[str, Any]:
    if previous and previous.graph.nodes != run.graph.nodes:
        previous = None  # after an edit, the two do different work
    profile, memory = run.profile, run.memory
    dims = ", ".join(f"{name} ≤ {dim.max}" for name, dim in run.graph.dims.items())
    return {
        "device": profile.device,
        "time": {
            "value": _time(profile.gpu_ms),
            "note": f"spread {_time(profile.gpu_spread_ms)}",
            "change": str(difference(previous.profile, profile)) if previous else "",
            "tooltip": f"Warm median, without staging. A whole call: {_time(profile.wall_ms)}",
        },
        "peak": {
            "value": show_bytes(memory.peak_bytes),
            "note": f"planned for {dims}" if dims else "after reuse",
            "change": _change(previous.memory.peak_bytes, memory.peak_bytes) if previous else "",
        },
        "verdict": _verdict(run),
        "on_cpu": [{"node": node, "reason": reason} for node, reason in run.on_cpu.items()][:50],
        "cpu_note": f"{counted(len(run.on_cpu), 'node')} on the CPU" * bool(run.on_cpu),
        "latency_title": "Latency per "
        + ("kernel" if len(profile.table) > _MOST_BARS else "dispatch"),
        "latency_note": f"{counted(len(profile.table), 'dispatch')}, each timed alone",
        "latency": _latency_bars(run),
        "kinds": [
            {"kind": kind, "amount": int(size), "text": show_bytes(size)}
            for kind, size in memory.by_kind.items()
            if size
        ],
        "memory": _memory_bars(run),
    }


def _show_setting(value: Any) -> str:
    if isinstance(value, Layout):
        parts = (value.storage, value.packing, value.pad and f"pad {_show_setting(value.pad)}")
        return " ".join(str(part) for part in parts if part and part != "auto")
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_show_setting(item)}" for key, item in value.items()) or "none"
    if isinstance(value, frozenset):
        return ", ".join(sorted(value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else str(value)


def comparison(pins: Sequence[Run], current: Run | None) -> dict[str, Any]:
    """Runs side by side, as columns. The first pin is the baseline."""
    runs = [*pins, *([current] if current and current not in pins else [])]
    if not pins:
        return {"columns": [], "pinned": False}
    settings = differing_settings(runs)

    def row(label: str, texts: Any, amounts: Any = None) -> dict[str, Any]:
        return {"label": label, "texts": list(texts), "amounts": amounts and list(amounts)}

    times, peaks = [r.profile.gpu_ms for r in runs], [r.memory.peak_bytes for r in runs]
    changes = (str(difference(runs[0].profile, run.profile)) for run in runs[1:])
    measured = [
        row("GPU time", map(_time, times), times),
        row("spread", (_time(run.profile.gpu_spread_ms) for run in runs)),
        row("against pin 1", ["baseline", *changes]),
        row("peak memory", map(show_bytes, peaks), peaks),
        row("dispatches", (show_number(len(run.dispatches)) for run in runs)),
        row("worst error", (f"{run.error:.1e}{'' if run.check.ok else ' ✗'}" for run in runs)),
    ]
    devices = [run.profile.device for run in runs]
    measured += [row("device", devices)] * (len(set(devices)) > 1)
    tables = (run.profile.table for run in runs)
    by_kernel = pd.DataFrame(
        [
            t.groupby([k.rpartition(":")[2] for k in t["kernel"]] or "kernel")["us"].sum()
            for t in tables
        ]
    ).fillna(0)
    kernels = [
        row(
            name,
            (show_microseconds(us) if us else "–" for us in by_kernel[name]),
            list(by_kernel[name]),
        )
        for name in by_kernel.max().nlargest(_MOST_COMPARED_KERNELS).index
    ]
    differing = [
        row(name, (_show_setting(each[name]) for each in settings)) for name in settings[0]
    ]
    return {
        "columns": [n if n < len(pins) else None for n in range(len(runs))],
        "pinned": current in pins,
        "sections": [
            {"title": "What differs", "rows": differing},
            {"title": "Measured", "rows": measured},
            {"title": "Time by kernel", "rows": kernels, "one_scale": True},
        ],
    }
