"""Runs as plain data, ready for the page to lay out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypedDict

import pandas as pd

from ...base.text import counted, show_bytes, show_microseconds, show_number
from ...display.bars import Bar, bars_html, latency_bars, latency_note, layer_pattern, summed
from ...display.style import GREY, KIND_COLOURS
from ...measure.memory import kind_of
from ..base import Payload
from .controls import caption, label_of
from .native_runs import NativeRun
from .runs import Run, verdict_on_time
from .setups import differing_settings, graph_names

_MAX_BARS, _LONGEST_NAME = 60, 200
_MAX_COMPARED_KERNELS = 12


class Verdict(TypedDict):
    tone: Literal["good", "warning", "bad", ""]
    value: str
    note: str
    sentence: str
    node: str | None


class Plot(TypedDict):
    name: str
    title: str
    note: str
    bars: str


def show_time(milliseconds: float) -> str:
    return show_microseconds(1000 * milliseconds)


def verdict(run: Run) -> Verdict:
    check = run.check
    if check is None:
        note = "a dump holds no results" if run.is_native else ""
        return Verdict(tone="", value="Not checked", note=note, sentence="", node=None)
    if check.ok:
        note = f"worst error {run.error:.1e}" if run.error else "exactly"
        sentence = f"Matches {check.compared_with}: {note}. {check.not_compared}".strip()
        return Verdict(tone="good", value="✓ Matches", note=note, sentence=sentence, node=None)
    if check.first_bad is None:
        note, sentence = "nothing is finite", f"{check.problem[:1].upper()}{check.problem[1:]}."
        node = check.first_non_finite
        return Verdict(
            tone="warning", value="Not compared", note=note, sentence=sentence, node=node
        )
    wrong = check.table[~check.table["ok"].astype(bool)]["node"]
    node = check.first_bad if check.first_bad in set(wrong) else next(iter(wrong), check.first_bad)
    note, sentence = f"first at {node}", f"Differs from {check.compared_with}: {check.problem}."
    return Verdict(tone="bad", value="✗ Differs", note=note, sentence=sentence, node=node)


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

    bars = latency_bars(run.profile, _MAX_BARS, name, _LONGEST_NAME)
    return [replace(bar, dispatch=None) for bar in bars] if run.is_native else bars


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


def plots(run: Run) -> list[Plot]:
    native_note = "ExecuTorch's shaders, and its ops and copies on the CPU. Warm-up is left out."
    note = native_note if run.is_native else latency_note(run.profile)
    found = [
        Plot(
            name="Latency",
            title="Latency per dispatch",
            note=note,
            bars=bars_html(_latency_bars(run)),
        )
    ]
    if run.memory:
        total, saved = run.tensors["allocated_bytes"].sum(), run.memory.saved_bytes
        note = f"Tensors, before reuse: {show_bytes(total)} in all. Padding is fainter."
        note += f" Reuse saves {show_bytes(saved)}." if saved else ""
        found.append(
            Plot(
                name="Memory",
                title="Memory per tensor",
                note=note,
                bars=bars_html(_memory_bars(run)),
            )
        )
    return found


def _slowest(run: Run) -> dict[str, str] | None:
    table = run.profile.table
    if run.is_native:  # staging and copies belong to no node
        table = table[table["node"].isin(run.members.keys())]
    times = table.groupby("node")["us"].sum()
    if len(times) < 2:
        return None
    host = times.idxmax()
    return {"node": _leaders(run).get(host, host), "time": show_microseconds(times[host])}


def _peak(run: Run, previous: Run | None) -> Payload:
    if run.peak_bytes is None:
        return {"value": "–", "note": "ExecuTorch does not say"}
    dims = ", ".join(f"{name} ≤ {dim.max}" for name, dim in run.graph.dims.items())
    more = run.peak_bytes - previous.peak_bytes if previous and previous.peak_bytes else 0
    return {
        "value": show_bytes(run.peak_bytes),
        "note": f"planned for {dims}" if dims else "after reuse",
        "change": f"{'+' if more > 0 else '−'}{show_bytes(abs(more))}" if more else "",
    }


def summary(run: Run, previous: Run | None) -> Payload:
    profile = run.profile
    staging = "with its staging shaders" if run.is_native else "without staging"
    return {
        "device": profile.device,
        "time": {
            "value": show_time(profile.gpu_ms),
            "note": f"spread {show_time(profile.gpu_spread_ms)}",
            "change": verdict_on_time(previous, run) if previous else "",
            "tooltip": f"Warm median, {staging}. A whole call: {show_time(profile.wall_ms)}",
        },
        "peak": _peak(run, previous),
        "kinds": [
            {"colour": KIND_COLOURS[kind], "amount": int(n), "text": f"{kind} {show_bytes(n)}"}
            for kind, n in (run.memory.by_kind.items() if run.memory else ())
            if n
        ],
        "against": run.check.compared_with if run.check else "PyTorch",
        "verdict": verdict(run),
        "left_out": run.check.not_compared if run.check else "",
        "warnings": [*map(str, run.notes)] if isinstance(run, NativeRun) else [],
        "on_cpu": [{"node": node, "reason": reason} for node, reason in run.on_cpu.items()][:50],
        "cpu_note": f"{counted(len(run.on_cpu), 'node')} on the CPU" if run.on_cpu else "",
        "slowest": _slowest(run),
        "plots": plots(run),
    }


def _worst_error(run: Run) -> str:
    if run.check is None:
        return "–"
    if run.check.ok:
        return f"{run.error:.1e}"
    return f"{run.error:.1e} ✗" if run.check.first_bad else "not compared"


def comparison(pins: Mapping[str, Run], current: Run | None) -> Payload:
    """Runs side by side, as columns. The first pin is the baseline."""
    runs = [*pins.values(), *([current] if current and current not in pins.values() else [])]
    if not pins:
        return {"columns": []}
    settings = differing_settings(runs)

    def row(label: str, texts: Iterable[str], amounts: Sequence[float] = ()) -> Payload:
        return {"label": label, "texts": list(texts), "amounts": amounts}

    times, peaks = [r.profile.gpu_ms for r in runs], [r.peak_bytes or 0 for r in runs]
    changes = (verdict_on_time(runs[0], run) for run in runs[1:])
    measured = [
        row("GPU time", map(show_time, times), times),
        row("spread", (show_time(run.profile.gpu_spread_ms) for run in runs)),
        row(f"against {next(iter(pins))}", ["baseline", *changes]),
        row("CPU nodes", (f"{len(r.on_cpu):,} of {len(r.graph.nodes):,}" for r in runs)),
        row("whole call", (show_time(run.profile.wall_ms) for run in runs)),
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
        row(label_of(name), (caption(name, each[name]) for each in settings))
        for name in settings[0]
        if name not in ("graph", "device")
    ]
    sources = [row("graph", graph_names(runs))]
    if any(run.is_native for run in runs):
        sources.append(row("runtime", ("ExecuTorch" if r.is_native else "the lab" for r in runs)))
    return {
        "columns": [*pins, None][: len(runs)],
        "sections": [
            {"title": "", "rows": sources},
            {"title": "What differs", "rows": differing},
            {"title": "Measured", "rows": measured},
            {"title": "Time by kernel, each dispatch alone", "rows": kernels, "one_scale": True},
        ],
    }
