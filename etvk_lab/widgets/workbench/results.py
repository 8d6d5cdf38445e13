"""Runs as plain data, ready for the page to lay out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ...base.capabilities import Limits
from ...base.options import Layout
from ...base.text import counted, show_bytes, show_microseconds, show_number
from ...display.bars import Bar, bars_html, latency_bars, latency_note, layer_pattern, summed
from ...display.style import GREY, KIND_COLOURS
from ...measure.memory import MemoryReport, kind_of
from .native_runs import NativeRun
from .runs import Run, verdict_on_time
from .setups import differing_settings, graph_names

_MAX_BARS = 60
_MAX_COMPARED_KERNELS = 12


def _time(milliseconds: float) -> str:
    return show_microseconds(1000 * milliseconds)


def _verdict(run: Run) -> dict[str, Any] | None:
    check = run.check
    if check is None:
        return None
    against = check.compared_with
    if check.ok:
        note = f"worst error {run.error:.1e}" if run.error else "exactly"
        note = f"{note}. {check.not_compared}" if check.not_compared else note
        return {"ok": True, "value": "Matches", "against": against, "note": note}
    wrong = check.table[~check.table["ok"].astype(bool)]["node"]
    node = check.first_bad if check.first_bad in set(wrong) else next(iter(wrong), check.first_bad)
    return {
        "ok": False,
        "value": "Differs",
        "against": against,
        "note": f"first at {node}",
        "node": node,
        "problem": f"{check.problem}.",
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


def _latency_bars(run: Run) -> list[Bar]:
    leaders = _leaders(run)

    def name(node: str) -> tuple[str, str]:
        leader, others = leaders.get(node, node), len(run.members.get(node, [node])) - 1
        return f"{leader} +{others} fused" if others else leader, leader

    return latency_bars(run.profile, _MAX_BARS, name)


def _memory_bars(run: Run) -> list[Bar]:
    """A bar for each tensor. In a large program, those that repeat by layer share one."""
    leaders, table = _leaders(run), run.tensors
    if table.empty:
        return []
    owners = [leaders.get(owner, owner) for owner in table["owner"]]
    names = zip(table["name"], table["owner"], owners, strict=True)
    table = table.assign(leader=owners, label=[name.replace(old, new) for name, old, new in names])
    table["pattern"] = layer_pattern(table["label"]) if len(table) > _MAX_BARS else table["name"]
    groups = summed(
        table, ["pattern", "shape", "storage", "packing"], ["allocated_bytes", "logical_bytes"]
    )
    bars = []
    for row in groups[:_MAX_BARS].to_dict("records"):
        size = row["allocated_bytes"]
        padding = max(size - row["logical_bytes"], 0)
        layout = f"{row['storage']}, {row['packing']}-packed {row['dtype']}"
        shapes = f"{list(row['shape'])} in {list(row['padded_shape'])}"
        lines = (row["name"], layout, f"{shapes}: {show_bytes(padding)} of padding", row["note"])
        bars.append(
            Bar(
                row["label"] if row["count"] == 1 else f"{row['pattern']} ×{row['count']}",
                size,
                show_bytes(size),
                f"{row['packing']} {row['storage']}",
                KIND_COLOURS[kind_of(row["role"])],
                faint=padding,
                tooltip="\n".join(filter(None, lines)),
                target=row["name"] if row["name"] in run.graph.values else row["leader"],
            )
        )
    if len(rest := groups[_MAX_BARS:]):
        size = rest["allocated_bytes"].sum()
        bars.append(Bar(f"all others ×{rest['count'].sum()}", size, show_bytes(size), colour=GREY))
    return bars


def _memory_note(run: Run, memory: MemoryReport) -> str:
    total, saved = run.tensors["allocated_bytes"].sum(), memory.saved_bytes
    reuse = f" Reuse saves {show_bytes(saved)}."
    return f"Tensors, before reuse: {show_bytes(total)} in all.{reuse if saved else ''}"


def _slowest(run: Run) -> dict[str, str] | None:
    table = run.profile.table
    if run.is_native:  # staging and copies belong to no node
        table = table[table["node"].isin(run.members.keys())]
    times = table.groupby("node")["us"].sum()
    if len(times) < 2:
        return None
    host = times.idxmax()
    return {"node": _leaders(run).get(host, host), "time": show_microseconds(times[host])}


def _change(before: int, after: int) -> str:
    return (
        f"{'+' if after > before else '−'}{show_bytes(abs(after - before))}"
        if after != before
        else ""
    )


def _memory_summary(run: Run, previous: Run | None) -> dict[str, Any]:
    memory = run.memory
    if memory is None:
        return {"peak": {"value": "–", "note": "ExecuTorch does not say"}, "kinds": []}
    dims = ", ".join(f"{name} ≤ {dim.max}" for name, dim in run.graph.dims.items())
    before = previous.peak_bytes if previous else None
    return {
        "peak": {
            "value": show_bytes(memory.peak_bytes),
            "note": f"planned for {dims}" if dims else "after reuse",
            "change": _change(before, memory.peak_bytes) if before is not None else "",
        },
        "kinds": [
            {
                "colour": KIND_COLOURS[kind],
                "amount": int(size),
                "text": f"{kind} {show_bytes(size)}",
            }
            for kind, size in memory.by_kind.items()
            if size
        ],
        "memory_note": _memory_note(run, memory),
        "memory": bars_html(_memory_bars(run)),
    }


def summary(run: Run, previous: Run | None) -> dict[str, Any]:
    profile = run.profile
    staging = "with its staging shaders" if run.is_native else "without staging"
    native_note = "ExecuTorch's shaders, and its ops and copies on the CPU. Warm-up is left out."
    return {
        "device": profile.device,
        "time": {
            "value": _time(profile.gpu_ms),
            "note": f"spread {_time(profile.gpu_spread_ms)}",
            "change": verdict_on_time(previous, run) if previous else "",
            "tooltip": f"Warm median, {staging}. A whole call: {_time(profile.wall_ms)}",
        },
        "verdict": _verdict(run),
        "warnings": [*map(str, run.notes)] if isinstance(run, NativeRun) else [],
        "on_cpu": [{"node": node, "reason": reason} for node, reason in run.on_cpu.items()][:50],
        "cpu_note": f"{counted(len(run.on_cpu), 'node')} on the CPU" if run.on_cpu else "",
        "latency_title": "Latency per dispatch",
        "latency_note": native_note if run.is_native else latency_note(profile),
        "slowest": _slowest(run),
        "latency": bars_html(_latency_bars(run)),
        **_memory_summary(run, previous),
    }


def _worst_error(run: Run) -> str:
    if run.check is None:
        return "–"
    return f"{run.error:.1e}" if run.check.ok else f"{run.error:.1e} ✗"


def show_setting(value: object) -> str:
    if isinstance(value, Layout):
        parts = (value.storage, value.packing, value.pad and f"pad {show_setting(value.pad)}")
        return " ".join(str(part) for part in parts if part and part != "auto")
    if isinstance(value, Limits):
        return show_setting({name: n for name, n in vars(value).items() if n})
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {show_setting(item)}" for key, item in value.items()) or "none"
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

    times, peaks = [r.profile.gpu_ms for r in runs], [r.peak_bytes or 0 for r in runs]
    changes = (verdict_on_time(runs[0], run) for run in runs[1:])
    measured = [
        row("GPU time", map(_time, times), times),
        row("spread", (_time(run.profile.gpu_spread_ms) for run in runs)),
        row("against pin 1", ["baseline", *changes]),
        row("CPU nodes", (f"{len(r.on_cpu):,} of {len(r.graph.nodes):,}" for r in runs)),
        row("whole call", (_time(run.profile.wall_ms) for run in runs)),
        row("peak memory", (show_bytes(peak) if peak else "–" for peak in peaks), peaks),
        row("dispatches", (show_number(len(run.dispatches)) for run in runs)),
        row("worst error", map(_worst_error, runs)),
    ]
    devices = [run.profile.device for run in runs]
    if len(set(devices)) > 1:
        measured.append(row("device", devices))
    totals = (summed(run.profile.by_shader(), ["shader"], ["us"]) for run in runs)
    by_kernel = pd.DataFrame([table.set_index("shader")["us"] for table in totals]).fillna(0)
    kernels = [
        row(
            name,
            (show_microseconds(us) if us else "–" for us in by_kernel[name]),
            list(by_kernel[name]),
        )
        for name in by_kernel.max().nlargest(_MAX_COMPARED_KERNELS).index
    ]
    differing = [
        row(name, (show_setting(each[name]) for each in settings))
        for name in settings[0]
        if name not in ("graph", "device")
    ]
    sources = [row("graph", graph_names(runs))]
    if any(run.is_native for run in runs):
        sources.append(row("runtime", ("ExecuTorch" if r.is_native else "the lab" for r in runs)))
    return {
        "columns": [n if n < len(pins) else None for n in range(len(runs))],
        "pinned": current in pins,
        "sections": [
            {"title": "", "rows": sources},
            {"title": "What differs", "rows": differing},
            {"title": "Measured", "rows": measured},
            {"title": "Time by kernel, each dispatch alone", "rows": kernels, "one_scale": True},
        ],
    }
