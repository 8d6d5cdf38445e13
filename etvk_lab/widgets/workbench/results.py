"""Runs as plain data, ready for the page to lay out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, TypedDict

import pandas as pd

from ...base.text import counted, show_bytes, show_microseconds, show_number
from ...display.bars import Bar, bars_html, latency_bars, layer_pattern, summed
from ...display.style import GREY, KIND_COLOURS
from ...measure.memory import kind_of
from ..base import Payload
from .controls import caption, label_of
from .inspector import place_of
from .native_runs import Fault
from .runs import Run, verdict_on_time
from .setups import differing_settings, graph_names
from .state import State
from .traffic import report_of, show_traffic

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
        note = "a dump holds no results" if run.is_recording else ""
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


def _labels(run: Run, leaders: Iterable[str]) -> dict[str, str]:
    """A traced node goes by its module, and by its name too if that is shared or a number."""
    modules = {node.name: node.module for node in run.graph.nodes}
    modules = {name: modules[name] for name in leaders if modules.get(name)}
    clear = {path for path, n in Counter(modules.values()).items() if n == 1}
    clear -= {path for path in clear if path.rpartition(".")[2].isdigit()}
    return {name: path if path in clear else f"{path}: {name}" for name, path in modules.items()}


def _with_places(run: Run, bars: Iterable[Bar]) -> list[Bar]:
    places = {node.name: place_of(node) for node in run.graph.nodes}
    return [replace(b, tooltip=f"{b.tooltip}\n{places.get(b.target, '')}".strip()) for b in bars]


def _latency_bars(run: Run) -> list[Bar]:
    leaders = _leaders(run)
    labels = _labels(run, leaders.values())

    def name(node: str) -> tuple[str, str]:
        leader, others = leaders.get(node, node), len(run.members.get(node, [node])) - 1
        return labels.get(leader, leader) + f" +{others} fused" * bool(others), leader

    bars = _with_places(run, latency_bars(run.profile, _MAX_BARS, name, _LONGEST_NAME))
    return bars if run.dispatches.has_sources else [replace(bar, dispatch=None) for bar in bars]


def _memory_bars(run: Run) -> list[Bar]:
    """A bar for each tensor. In a large program, those that repeat by layer share one."""
    leaders, table = _leaders(run), run.tensors
    if table.empty:
        return []
    owners, labels = [leaders.get(o, o) for o in table["owner"]], _labels(run, leaders.values())
    shown = [
        labels.get(new, new) + name.removeprefix(old) if name.startswith(old) else name
        for name, old, new in zip(table["name"], table["owner"], owners, strict=True)
    ]
    table = table.assign(leader=owners, label=shown)
    table["pattern"] = layer_pattern(table["label"]) if len(table) > _MAX_BARS else table["name"]
    alike = ["kind"] if run.memory.computed else ["shape", "storage", "packing"]
    groups = summed(table, ["pattern", *alike], ["allocated_bytes", "logical_bytes"])
    bars = []
    for row in groups[:_MAX_BARS].to_dict("records"):
        size = row["allocated_bytes"]
        padding = max(size - row["logical_bytes"], 0)
        lines = [row["name"], f"{show_bytes(padding)} of padding"]
        if run.memory.computed:
            kind = detail = row["kind"]
        else:
            kind, detail = kind_of(row["role"]), f"{row['packing']} {row['storage']}"
            layout = f"{row['storage']}, {row['packing']}-packed {row['dtype']}"
            shapes = f"{list(row['shape'])} in {list(row['padded_shape'])}"
            lines[1:] = layout, f"{shapes}: {lines[1]}", row["note"]
        bars.append(
            Bar(
                row["label"] if row["count"] == 1 else f"{row['pattern']} ×{row['count']}",
                size,
                show_bytes(size),
                detail,
                KIND_COLOURS[kind],
                faint=padding,
                tooltip="\n".join(filter(None, lines)),
                target=row["name"] if row["name"] in run.graph.values else row["leader"],
            )
        )
    if len(rest := groups[_MAX_BARS:]):
        size = rest["allocated_bytes"].sum()
        bars.append(Bar(f"all others ×{rest['count'].sum()}", size, show_bytes(size), colour=GREY))
    return _with_places(run, bars)


def plots(run: Run) -> list[Plot]:
    total, saved = run.tensors["allocated_bytes"].sum(), run.memory.saved_bytes
    sizes = f"Tensors, before reuse: {show_bytes(total)} in all. Padding is fainter."
    return [
        Plot(
            name="Latency",
            title="Latency per dispatch",
            note=run.latency_note,
            bars=bars_html(_latency_bars(run)),
        ),
        Plot(
            name="Memory",
            title="Memory per tensor" + ", computed from the file" * run.memory.computed,
            note=sizes + (f" Reuse saves {show_bytes(saved)}." if saved else ""),
            bars=bars_html(_memory_bars(run)),
        ),
    ]


def _slowest(run: Run) -> dict[str, str] | None:
    table = run.profile.table
    table = table[table["node"].isin(run.members.keys())]  # staging and copies belong to no node
    times = table.groupby("node")["us"].sum()
    if len(times) < 2:
        return None
    host = times.idxmax()
    return {"node": _leaders(run).get(host, host), "time": show_microseconds(times[host])}


def _peak(run: Run, previous: Run | None) -> Payload:
    dims = ", ".join(f"{name} ≤ {dim.max}" for name, dim in run.graph.dims.items())
    note = f"for {dims}" if dims else "after reuse"
    more = run.peak_bytes - previous.peak_bytes if previous else 0
    return {
        "value": show_bytes(run.peak_bytes),
        "note": "computed" if run.memory.computed else note,
        "change": f"{'+' if more > 0 else '−'}{show_bytes(abs(more))}" if more else "",
    }


def summary(run: Run, previous: Run | None) -> Payload:
    profile = run.profile
    whole = f"A whole call: {show_time(profile.wall_ms)}"
    return {
        "device": profile.device,
        "time": {
            "value": show_time(profile.gpu_ms),
            "note": f"spread {show_time(profile.gpu_spread_ms)}",
            "change": verdict_on_time(previous, run) if previous else "",
            "tooltip": f"Warm median, {run.staging_note}. {whole}",
        },
        "peak": _peak(run, previous),
        "kinds": [
            {"colour": KIND_COLOURS[kind], "amount": int(n), "text": f"{kind} {show_bytes(n)}"}
            for kind, n in run.memory.by_kind.items()
            if n
        ],
        "against": run.check.compared_with if run.check else "PyTorch",
        "verdict": verdict(run),
        "left_out": run.check.not_compared if run.check else "",
        "warnings": [*map(str, run.notes)],
        "on_cpu": [{"node": node, "reason": reason} for node, reason in run.on_cpu.items()][:50],
        "cpu_note": f"{counted(len(run.on_cpu), 'node')} on the CPU" if run.on_cpu else "",
        "slowest": _slowest(run),
        "plots": plots(run),
    }


def fault(found: Fault | None, run: Run | None) -> Payload:
    """The offer of workarounds, or those that were tried."""
    if found is None:
        return {}
    rows = [
        {"cure": row.cure, "ok": row.ok, "problem": row.problem}
        | {"times": ["–" if math.isnan(ms) else show_time(ms) for ms in (row.gpu_ms, row.wall_ms)]}
        for row in (() if found.cures is None else found.cures.itertuples())
    ]
    is_told = run and run.check is found.check
    return {
        "sentence": "" if is_told else repr(found.check),
        "device": found.check.device,
        "rows": rows,
    }


def _worst_error(run: Run) -> str:
    if run.check is None:
        return "–"
    if run.check.ok:
        return f"{run.error:.1e}"
    return f"{run.error:.1e} ✗" if run.check.first_bad else "not compared"


def comparison(state: State) -> Payload:
    """Runs side by side, as columns. The first pin is the baseline."""
    pins, current = state.pins, state.current
    runs = [*pins.values(), *([current] if current and current not in pins.values() else [])]
    if not pins:
        return {"columns": []}
    settings = differing_settings(runs)

    def row(label: str, texts: Iterable[str], amounts: Sequence[float] = ()) -> Payload:
        return {"label": label, "texts": list(texts), "amounts": amounts}

    times, peaks = [r.profile.gpu_ms for r in runs], [r.peak_bytes for r in runs]
    changes = (verdict_on_time(runs[0], run) for run in runs[1:])
    memory = (show_bytes(run.peak_bytes) + ", computed" * run.memory.computed for run in runs)
    measured = [
        row("GPU time", map(show_time, times), times),
        row("spread", (show_time(run.profile.gpu_spread_ms) for run in runs)),
        row(f"against {next(iter(pins))}", ["baseline", *changes]),
        row("CPU nodes", (f"{len(r.on_cpu):,} of {len(r.graph.nodes):,}" for r in runs)),
        row("whole call", (show_time(run.profile.wall_ms) for run in runs)),
        row("peak memory", memory, peaks),
        row("dispatches", (show_number(len(run.dispatches)) for run in runs)),
        row("worst error", map(_worst_error, runs)),
    ]
    reports = [report_of(state.counts, run) for run in runs]
    moved = [report.bytes_moved if report else 0 for report in reports]
    counts = row("traffic, no cache model", map(show_traffic, reports), moved)
    measured.insert(0 if state.on_cpu_driver else len(measured) - 2, counts)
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
    if any(run.runtime != state.setup.runtime for run in runs):
        sources.append(row("runtime", (run.runtime for run in runs)))
    return {
        "columns": [*pins, None][: len(runs)],
        "sections": [
            {"title": "", "rows": sources},
            {"title": "What differs", "rows": differing},
            {"title": "Measured", "rows": measured},
            {"title": "Time by kernel, each dispatch alone", "rows": kernels, "one_scale": True},
        ],
    }
