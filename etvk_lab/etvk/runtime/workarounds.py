"""Tries the cures that an engineer would try by hand on a node that ExecuTorch gets wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ...base.dtypes import HALVES
from ...base.errors import LabError
from ...base.options import PACKINGS, Layout, Storage
from ...base.progress import progress_bar
from ...graph.nodes import Node
from ...measure.noise import Samples, in_turn, pooled
from ..pte.forms import decomposed
from ..pte.lowering import Export
from ..pte.replay import has_plain_form
from ..pte.settings import settings_for
from ..pte.tensors import gpu_tensors
from .checking import Trial, timed

Keywords = dict[str, Any]
"""Those of `to_pte`."""
_MAX_FAULTS = 6


@dataclass
class _Cure:
    words: str
    options: Keywords
    trial: Trial | None = None
    problem: str = ""
    samples: list[Samples] = field(default_factory=list)


def workarounds(
    faulty: Trial, first_bad: str, on_try: Callable[[], None] | None = None
) -> pd.DataFrame:
    """`on_try` takes the place of the progress bar, and may raise to stop the search."""
    nodes = faulty.method.graph.nodes
    trial, so_far, options = faulty, "", _starting_options(faulty)
    node = next(each for each in nodes if each.name == first_bad)
    known: list[Node] = []
    cures: list[_Cure] = []
    with progress_bar(desc="Trying cures", unit="export", delay=1, disable=bool(on_try)) as bar:
        for _ in range(_MAX_FAULTS):
            # A fault that comes again in the same op is taken to be in every layer.
            recurs = any(each.op is node.op for each in known)
            suspects = [each for each in nodes if each.op is node.op] if recurs else [node]
            known += suspects
            tried = []
            for words, changed in _cures(trial, node, suspects, options):
                tried.append(_try(trial, so_far + words, changed))
                (on_try or bar.update)()
            cures += tried
            if not all(cure.problem for cure in tried):
                break
            # A cure may add a fault before the node, and so only hide the node's own.
            later = nodes[nodes.index(node) + 1 :]
            found = _next_fault(tried, {*later} - {*known})
            if not (found := found or _next_fault(tried, {*nodes} - {*known})):
                break
            cure, trial, node = found
            so_far, options = f"{cure.words}, and ", cure.options
    with contextlib.suppress(LabError):  # a runner without the event tracer gives no times
        for cure in in_turn([cure for cure in cures if not cure.problem]):
            assert cure.trial
            cure.samples.append(timed(cure.trial.method, faulty.runner, faulty.calls[-1]))
    rows = [(c.words, c.options, not c.problem, *_medians(c.samples), c.problem) for c in cures]
    table = pd.DataFrame(rows, columns=["cure", "options", "ok", "gpu_ms", "wall_ms", "problem"])
    return table.sort_values(["ok", "wall_ms"], ascending=[False, True], ignore_index=True)


def _starting_options(faulty: Trial) -> Keywords:
    """Those of the faulty export. A default must be named if the graph has saved another value."""
    graph, used = faulty.method.graph, vars(faulty.settings.options)
    overridden = {name: used[name] for name, saved in graph.options.items() if saved != used[name]}
    if graph.export_options.get("verbatim"):
        overridden["verbatim"] = False
    return overridden | faulty.settings.keywords()


def _try(faulty: Trial, words: str, options: Keywords) -> _Cure:
    cure, graph = _Cure(words, options), faulty.method.graph
    try:
        export = Export(graph, settings_for(graph, options))
        method = export.run()
        cure.trial = replace(faulty, method=method, settings=export.settings, probes={})
        cure.problem = cure.trial.output_fault() or cure.trial.check[0].problem
    except LabError as error:
        cure.problem = str(error)
    return cure


def _next_fault(
    tried: Sequence[_Cure], among: Collection[Node]
) -> tuple[_Cure, Trial, Node] | None:
    """The first cure after which one of these nodes is the first that is wrong."""
    nodes = {node.name: node for node in among}
    for cure in tried:
        with contextlib.suppress(LabError):
            if cure.trial and (report := cure.trial.check[0]).first_bad in nodes:
                cure.problem = report.problem
                return cure, cure.trial, nodes[report.first_bad]
    return None


def _medians(rounds: Sequence[Samples]) -> list[float]:
    times = pooled(rounds) if rounds else {}
    return [times.get(name, np.nan) for name in ("gpu_ms", "wall_ms")]


def _cures(
    trial: Trial, node: Node, nodes: Sequence[Node], options: Keywords
) -> Iterator[tuple[str, Keywords]]:
    """In words and as options, from the smallest change to the largest.

    They apply to all `nodes`. Some may be cured already, so `node` tells which layout is wrong.
    """
    method, settings = trial.method, trial.settings
    names, results = [each.name for each in nodes], [v.name for n in nodes for v in n.outputs]
    what = node.name if len(nodes) == 1 else f"every {node.op.short_name}"

    def adding(option: str) -> Keywords:
        return {**options, option: list(dict.fromkeys([*options.get(option, ()), *names]))}

    def laid_out(layout: Layout) -> Keywords:
        return {
            **options,
            "layouts": {**settings.options.layouts, **dict.fromkeys(results, layout)},
        }

    if settings.verbatim:
        yield "a new export", options
    wrong = {value.name for value in node.outputs}
    layouts = (tensor.layout for tensor in gpu_tensors(method) if tensor.name in wrong)
    if layout := next(filter(None, layouts), None):
        other: Storage = "buffer" if layout.storage == "texture" else "texture"
        yield f"{what} in {other}s", laid_out(Layout(other))
        for packing in PACKINGS if layout.storage == "texture" else ():
            if packing != layout.packing:
                yield f"{what} packed by {packing}", laid_out(Layout(layout.storage, packing))
        if settings.options.storage != other:
            yield f"all in {other}s", {**options, "storage": other}
    if settings.half:
        unforced = {**options, "precision": None}
        if "force_fp16" in settings.partitioner:
            unforced["partitioner"] = {**settings.partitioner, "force_fp16": False}
        yield "all in fp32", unforced
    elif any(value.dtype in HALVES for value in node.inputs):
        yield f"{what} in fp32", adding("in_fp32")
    if has_plain_form(node) or decomposed(node):
        yield f"{what} decomposed", adding("decompose")
    yield f"{what} on the CPU", adding("on_cpu")
