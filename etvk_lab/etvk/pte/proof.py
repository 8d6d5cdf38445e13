"""Reads an export back, and compares it in PyTorch with the graph that it was written from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...base import sizes
from ...base.errors import LabError
from ...base.progress import progress_bar
from ...graph.arguments import Input
from ...graph.graph import Graph
from ...graph.nodes import Node, Value
from ...graph.origin import KnownCall
from ...graph.scalars import scalar_inputs
from ...importers.pte import Method, translated
from ...importers.pte.files import Stored, reading
from ...measure.comparison import judge
from ...measure.end_to_end import calls_in_pytorch, end_to_end_limit, has_halves, import_difference
from ...measure.inputs import draw_inputs
from ...measure.reference import Adjust, Tensors
from ...runtime.calls import Signature
from .replay import example_sizes, kv_caches
from .toolchain import Fault

_MAX_CALLS = 10
_MAX_TRIALS = 256


def prove(graph: Graph, written: Method) -> bool:
    """Raise a `Fault` if the file differs. False means that no call was found to compare."""
    try:
        with reading(written.reader.path):
            read = translated(written.reader, written.name, written.body)
    except LabError as error:
        call = getattr(error.__cause__, "call", None)
        cause = f"the file cannot be read back: {error.__cause__ or error}"
        raise Fault({written.nodes.get(call, ""): cause}) from error  # type: ignore[arg-type]
    plan = list(_sizes_to_try(graph))
    tolerance = end_to_end_limit(graph, has_halves(read.graph) or has_halves(graph))
    with progress_bar(total=2 * len(plan), desc="Checking the file", unit="call", delay=1) as bar:
        calls: list[KnownCall] = []
        state, position = None, 0
        for turn, dims in enumerate(plan):
            for inputs in _inputs_to_try(graph, dims, position, turn):
                if _takes(written, inputs):
                    with contextlib.suppress(LabError):  # PyTorch itself refuses these inputs
                        (results,), state = calls_in_pytorch(graph, [inputs], state)
                        calls.append(_known(graph, inputs, results))
                        position += max(dims.values(), default=1)
                        break
            bar.update()
        # Without state each call stands alone, so that the bar can move.
        for run in [calls] if graph.states else [[call] for call in calls]:
            try:
                difference = import_difference(read.graph, run, tolerance)
                fault = difference and f"the file's result differs: {difference.fault}"
            except LabError as error:
                fault = f"the file fails where the graph does not: {error}"
            if fault:
                blamed = _dropped_roundings(graph, written)
                blamed = blamed or [_first_wrong_node(graph, written, read, run, tolerance)]
                raise Fault(dict.fromkeys(blamed, fault))
            bar.update(len(run))
    return bool(calls)


def _sizes_to_try(graph: Graph) -> Iterator[dict[str, int]]:
    """An odd size, the smallest and the largest, and more calls while a state may hide a fault."""
    largest = example_sizes(graph)
    conditions = [
        condition
        for node in graph.nodes
        for condition, _ in node.conditions
        if {symbol.name for symbol in sizes.symbols_in(condition)} <= largest.keys()
    ]

    def nearest(wishes: Mapping[str, int]) -> dict[str, int]:
        numbers = dict(largest)
        for name, dim in graph.dims.items():
            start = max(dim.min, min(wishes[name], (dim.max - 2) | 1))
            lengths = range(start, dim.max)[:_MAX_TRIALS]
            trials = (numbers | {name: length} for length in lengths)
            valid = (n for n in trials if all(sizes.evaluate(c, n) for c in conditions))
            numbers = next(valid, numbers)
        return {name: numbers[name] for name in graph.dims}

    odd = nearest({name: 5 + 2 * place for place, name in enumerate(graph.dims)})
    plan = [odd, nearest(dict.fromkeys(graph.dims, 1)), {name: largest[name] for name in odd}]
    if graph.states:  # a value may pass through each in turn before it shows
        return iter([*plan, *[odd] * len({*graph.states} - {*kv_caches(graph)})][:_MAX_CALLS])
    return iter(plan if graph.dims else plan[: 2 if scalar_inputs(graph) else 1])


def _inputs_to_try(
    graph: Graph, dims: Mapping[str, int], position: int, turn: int
) -> Iterator[list[Input]]:
    """Scalars go on from where the last call ended, as positions do, and tensors change."""
    signature, scalars = Signature(graph, graph), dict.fromkeys(scalar_inputs(graph), position)
    for given, low, varies in ((scalars, 0, True), ({}, 0, True), ({}, 1, False)):
        with contextlib.suppress(LabError):
            inputs = draw_inputs(graph, signature, dims, given, lambda *_, low=low: (low, 2))  # type: ignore[misc]
            yield [_varied(x, turn) if varies and turn else x for x in inputs]


def _varied(x: Input, turn: int) -> Input:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    return x * (1 - turn / 16 * (2 - turn % 2) / 2) if x.is_floating_point() else x.roll(turn)


def _takes(written: Method, inputs: Sequence[Input]) -> bool:
    """An export may have fixed a dim. `to_pte` says so, and the runtime refuses other lengths."""
    declared: list[Stored] = [written.body.values[index] for index in written.body.inputs]
    return all(
        x.shape == stored.shape or (stored.dynamic and all(map(int.__le__, x.shape, stored.shape)))
        for x, stored in zip(inputs, declared, strict=True)
        if isinstance(x, torch.Tensor)
    )


def _for_file(inputs: Sequence[Input]) -> list[Input]:
    return [torch.tensor([x]) if isinstance(x, int) else x for x in inputs]


def _known(graph: Graph, inputs: Sequence[Input], results: Tensors) -> KnownCall:
    """As the file makes the call: it returns the inputs that it writes, then the outputs."""
    returned = [*(value for value in graph.inputs if value in graph.written), *graph.outputs]
    return KnownCall(_for_file(inputs), [results[value] for value in returned])


def _dropped_roundings(graph: Graph, written: Method) -> list[str]:
    """A delegate erases each quantize and dequantize that it cannot fuse into an int8 op."""
    called = set(written.nodes.values())
    absent = [node for node in graph.nodes if node.name not in called]
    quantizes = [node for node in absent if node.op.short_name.startswith("quantize_")]
    rounded = {value for node in quantizes for value in node.outputs}
    return [node.name for node in absent if node in quantizes or rounded & set(node.inputs)]


def _first_wrong_node(
    graph: Graph, written: Method, read: Method, calls: Sequence[KnownCall], tolerance: float
) -> str:
    """The first node whose result the calls that it became do not reproduce."""
    ours = [
        [
            x if value.is_tensor else int(x)
            for value, x in zip(graph.inputs, call.inputs, strict=True)
        ]
        for call in calls
    ]
    origins = {read.nodes[call]: name for call, name in written.nodes.items() if call in read.nodes}
    expected: dict[str, list[torch.Tensor]] = {}
    found: dict[str, list[torch.Tensor]] = {}

    def keep(results: dict[str, list[torch.Tensor]], names: Mapping[str, str]) -> Adjust:
        def adjust(node: Node | None, value: Value, tensor: torch.Tensor) -> torch.Tensor:
            if node and node.name in names:
                results.setdefault(names[node.name], []).append(tensor.clone())
            return tensor

        return adjust

    calls_in_pytorch(graph, ours, adjust=keep(expected, {name: name for name in origins.values()}))
    try:
        calls_in_pytorch(read.graph, [call.inputs for call in calls], adjust=keep(found, origins))
    except LabError as error:
        return origins.get(str(error).partition(" ")[0], "")
    half = has_halves(read.graph)
    for name, results in expected.items():
        for result in results:
            alike = [
                x.reshape(result.shape) for x in found.get(name, ()) if x.numel() == result.numel()
            ]
            if alike and all(judge(x, result, half, tolerance).fault for x in alike):
                return name
    return ""
