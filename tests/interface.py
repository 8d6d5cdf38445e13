"""The public interface as plain data, to compare with that of each release.

At a release, add its record: `python tests/interface.py > tests/data/released/interface-N.json`.
"""

import inspect
import json
import tempfile
from pathlib import Path

import pandas as pd
import torch

import etvk_lab as lab


def parameters(function):
    """Each parameter as "name", "name=default", "*name" or "**name"."""

    def shown(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.default is parameter.empty:
            return stars + parameter.name
        plain = isinstance(parameter.default, int | float | str | tuple | torch.dtype | None)
        return f"{parameter.name}={parameter.default!r}" if plain else f"{parameter.name}=..."

    return list(map(shown, inspect.signature(function).parameters.values()))


def members(label, thing):
    """What the lab's own classes give an object: signatures, attributes and table columns."""
    own = [kind for kind in type(thing).__mro__ if kind.__module__.startswith("etvk_lab")]
    names = {name for kind in own for name in vars(kind)} | set(getattr(thing, "__dict__", ()))
    found = {label: list(thing.columns) if isinstance(thing, pd.DataFrame) else []}
    for name in sorted(name for name in names if not name.startswith("_")):
        if name == "comm":  # ipywidgets' own
            continue
        member = getattr(thing, name)
        if inspect.ismethod(member):
            found[f"{label}.{name}()"] = parameters(member)
        else:
            is_table = isinstance(member, pd.DataFrame)
            found[f"{label}.{name}"] = list(member.columns) if is_table else []
    return found


def describe():
    found = {f"lab.{name}()": [] for name in lab.__all__}
    for name in set(lab.__all__) - {"LabError", "FallbackWarning", "Dim"}:
        found[f"lab.{name}()"] = parameters(getattr(lab, name))
    found["rules"] = list(lab.rules().query("builtin").name)

    graph = lab.Graph()
    value = graph.op("silu", graph.input("x", (lab.Dim("S", max=4), 5)))
    graph.output(value)

    @lab.custom_op(elementwise="out = 2.0 * x;", tune={"THREADS": [32]})
    def doubled(x):
        return 2 * x

    program, bench = lab.compile(graph), lab.Workbench(graph)
    with program, tempfile.TemporaryDirectory() as folder:
        comparison = doubled.compare()
        found["exported files"] = sorted(Path(path).name for path in doubled.export(folder))
        things = {
            "graph": graph,
            "value": value,
            "node": graph.nodes[0],
            "program": program,
            "options": program.options,
            "profile": program.profile(),
            "check": program.check(),
            "memory": program.memory,
            "dispatches": program.dispatches,
            "rewrite": lab.rewrite(graph),
            "device": lab.devices()[0],
            "sweep": lab.sweep(graph, S=[2], progress=False),
            "limits": lab.Limits(),
            "layout": lab.Layout(),
            "features": lab.OpFeatures(),
            "custom_op": doubled,
            "verification": comparison.verification,
            "comparison": comparison,
            "ceilings": comparison.roofline_peaks,
            "tuning": doubled.tune(progress=False),
            "workbench": bench,
            "run": bench.pin(),
            "pins": bench.compare(),
            "layout_view": lab.LayoutView(),
            "attention_view": lab.AttentionView((2, 1)),
        }
        for label, thing in things.items():
            found |= members(label, thing)
    bench.close()
    doubled.remove()
    return dict(sorted(found.items()))


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(items)}" for name, items in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
