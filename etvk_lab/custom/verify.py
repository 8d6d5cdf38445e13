"""Runs an op on awkward inputs, and says in what way it is wrong."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import get_args

import pandas as pd
import torch

from ..base.errors import DoesNotFit, ShaderFault
from ..base.text import counted
from ..gpu.device import open_device
from ..measure.comparison import judge
from ..measure.hazards import Hazard, hazards
from ..measure.op_reports import Constants, Finding, FindingKind, Verification
from ..measure.reference import Step, Tensors, without_rounding
from ..runtime.capture import capture
from ..runtime.executor import Executor
from ..runtime.messages import printing_once
from ..runtime.recorder import Recorder, record_call
from .bodies import STRAY
from .diagnosis import inputs_at
from .kernel import Kernel
from .reference import Arguments
from .trials import Trial, one_node, running

_UNSAFE = ("divergent barrier", "stray write")
_REPEATS = 2
_PICTURE_LENGTH = 64


def _is_poison(found: torch.Tensor) -> torch.Tensor:
    """Outputs start with every bit set. A half keeps the upper ones when it is widened."""
    if found.is_floating_point():
        lost = 0xFFFF if found.dtype == torch.bfloat16 else 0x1FFF
        return found.float().contiguous().view(torch.int32) | lost == -1
    return found == torch.tensor(-1).to(found.dtype)


def _errors(found: torch.Tensor, expected: torch.Tensor, half: bool, large: bool) -> torch.Tensor:
    """Each element's error, in units of the tolerance."""
    if expected.is_floating_point():
        half = (half or expected.dtype == torch.float16) and expected.dtype != torch.bfloat16
        stored = expected.half().to(expected.dtype) if half else expected
        # Where PyTorch gives NaN, GLSL's result is undefined. An infinity from large values is an
        # overflow, which a better formula avoids; any other is meant, as in a mask.
        judged = stored.isfinite() | (expected.isinf() & (not large))
        found, expected = found.where(judged, 0), stored.where(judged, 0)
    return judge(found, expected, half).shares


def _output_faults(
    name: str,
    runs: Sequence[torch.Tensor],
    expected: torch.Tensor,
    errors: torch.Tensor,
    case: str,
    arguments: Arguments,
) -> Iterator[Finding]:
    def first(mask: torch.Tensor) -> tuple[int, ...]:
        return tuple(mask.nonzero()[0].tolist())

    def finding(kind: FindingKind, mask: torch.Tensor, verb: str, detail: str) -> Finding:
        count = f"{int(mask.sum()):,} of {counted(mask.numel(), 'element')}"
        only_nan = kind == "wrong" and bool(runs[0][mask].isnan().all())
        return Finding(kind, f"{name} {verb} {count}; {detail}.", case, name, mask, only_nan)

    found, bad = runs[0], errors > 1
    unwritten = _is_poison(found) & bad
    if unwritten.any():
        detail = f"the first is {name}{list(first(unwritten))}"
        yield finding("unwritten", unwritten, "is never written at", detail)
    if (wrong := bad & ~unwritten).any():
        at = first(wrong & (errors == errors[wrong].max()))
        values = f"{found[at].item():.6g}, and PyTorch gives {expected[at].item():.6g}"
        given = {f"the old {key}" if key == name else key: x for key, x in arguments.items()}
        values += inputs_at(given, expected.shape, at)
        yield finding("wrong", wrong, "is wrong at", f"{name}{list(at)} is {values}")
    differs = [(run != found) & ~(run.isnan() & found.isnan()) for run in runs]
    if (varies := torch.stack(differs).any(0) & ~_is_poison(found)).any():
        advice = "look for a missing barrier(), or for memory that is read before it is written"
        yield finding("varies", varies, "changes from run to run at", advice)


def _runs(executor: Executor, inputs: list[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """Each output from several runs. In the first, outputs start as NaN."""
    with executor.trial(inputs) as (call, specialization):
        found = capture(executor, call, specialization, specialization.plan.results)
    outputs, (node,) = executor.graph.outputs, executor.graph.nodes
    repeats = [executor([x.clone() for x in inputs]) for _ in range(_REPEATS)]  # it may write them
    poisoned = [found.get((node.name, v), ran) for v, ran in zip(outputs, repeats[0], strict=True)]
    return list(zip(poisoned, *repeats, strict=True))


def _case(
    kernel: Kernel, executor: Executor, trial: Trial, values: str, case: str
) -> tuple[float, list[Finding]]:
    reference, split = kernel.reference, executor.partition
    arguments = trial.values[values]
    half = bool(split.options.precision) and split.device.fp16
    if half:  # the op is judged on the inputs as the GPU gets them
        floats = [value.name for value in executor.graph.inputs if value.dtype == torch.float32]
        arguments = arguments | {name: arguments[name].half().float() for name in floats}
    expected = reference.expected(arguments) if half else trial.expected(reference, values)
    try:
        runs = _runs(executor, kernel.inputs(arguments))
    except ShaderFault as error:
        if error.fault != STRAY:
            raise
        message = (
            f"{STRAY.capitalize()}. Threads past the end must not store, and store4 starts at a "
            "multiple of 4."
        )
        return torch.inf, [Finding("stray write", message, case)]
    graph, large = executor.graph, values == "large"

    @functools.cache
    def nearer() -> Tensors:
        """The outputs without what rounding explains, as in a sum that cancels."""
        step = Step(graph.nodes[0], "", half, (), {v: arguments[v.name] for v in graph.inputs}, {})
        step.expected = dict(zip(graph.outputs, expected, strict=True))
        found = {value: results[0] for value, results in zip(graph.outputs, runs, strict=True)}
        return without_rounding(step, found, {})

    worst = 0.0
    findings: list[Finding] = []
    for name, value, results, wanted in zip(
        kernel.outputs, graph.outputs, runs, expected, strict=True
    ):
        errors = _errors(results[0], wanted, half, large)
        if (errors > 1).any():
            errors = _errors(nearer()[value], wanted, half, large)
        worst = max(worst, float(errors.max()) if errors.numel() else 0)
        findings += _output_faults(name, results, wanted, errors, case, arguments)
    return worst, findings


def _hazards(kernel: Kernel, executor: Executor, arguments: Arguments) -> list[Hazard]:
    found: list[Hazard] = []

    def visit(recorder: Recorder) -> None:
        if recorder.dispatch.kernel == kernel.name:
            found.extend(hazards(recorder))

    with contextlib.suppress(ShaderFault):  # in a workgroup that was not watched: `_case` says so
        record_call(executor, kernel.inputs(arguments), visit)
    return found


@printing_once()
def verify(kernel: Kernel, constants: Constants, trials: Sequence[Trial]) -> Verification:
    rows = []
    findings: list[Finding] = []
    seen: dict[str, list[Hazard]] = {}
    notes: dict[str, str] = {}
    for trial in trials:
        first, like = next(iter(trial.values.items()))
        shapes = kernel.reference.show(like)
        numbers = "".join(f", {name}={like[name]:g}" for name in kernel.reference.scalars)
        expected = trial.expected(kernel.reference, first)
        try:
            graph = one_node(kernel, trial.constants or constants, like, expected)
            executor = running(graph, trial.options)
        except DoesNotFit as reason:
            if trial.values.keys() & {"example", "given"}:
                raise
            notes[shapes] = f"{shapes} was not tried as a {trial.layout}. {reason}"
            continue
        with executor:
            for values, arguments in trial.values.items():
                case = f"{shapes}{numbers}; {values} values; {trial.layout}"
                # Accessors hide the layout from a body's indices. A template sees it.
                key = case.removesuffix(trial.layout) if kernel.body.text else case
                if key not in seen:
                    seen[key] = _hazards(kernel, executor, arguments)
                error, found = torch.inf, []
                for kind, message in seen[key]:
                    if kind != "not checked":
                        found.append(Finding(kind, re.sub("^thread ", "Thread ", message), case))
                    else:
                        notes.setdefault(message, f"Races may go unseen at {shapes}: {message}.")
                if not any(finding.kind in _UNSAFE for finding in found):
                    error, wrong = _case(kernel, executor, trial, values, case)
                    found += wrong
                faults = ", ".join(dict.fromkeys(finding.kind for finding in found))
                rows.append((shapes, trial.layout, values, error, not found, faults))
                findings += found

    # Converting to half or to a texture can turn an unwritten NaN into an ordinary one.
    if any(finding.kind == "unwritten" for finding in findings):
        findings = [finding for finding in findings if not finding.only_nan]

    def is_hard_to_see(finding: Finding) -> bool:
        where = finding.where
        return where is not None and (where.numel() < 8 or max(where.shape) > _PICTURE_LENGTH)

    by_kind = ([each for each in findings if each.kind == kind] for kind in get_args(FindingKind))
    return Verification(
        kernel.name,
        open_device(trials[0].options.device).adapter.label,
        pd.DataFrame(rows, columns=["shapes", "layout", "values", "error", "ok", "faults"]),
        tuple(min(found, key=is_hard_to_see) for found in by_kind if found),
        tuple(notes.values()),
    )
