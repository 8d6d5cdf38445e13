"""The shapes, values and layouts on which an op is tried, and the running of one of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..base.errors import LabError
from ..base.options import PACKINGS, Options
from ..graph.graph import Graph
from ..measure.op_reports import Constants
from ..ops.registry import Spec
from ..runtime.executor import Executor
from .kernel import Kernel
from .operands import layout_name
from .reference import Arguments, Reference

# The length of rows, and then of other axes: one of everything, ragged texels and workgroups,
# rows longer than any workgroup, more rows than a workgroup takes, and all of it aligned.
_ODD = (37, 13, 3, 2)
_SHAPES = [(1, 1), (1031, 3, 2), (6, 263, 2), (64, 8, 4, 2)]
_MAX_ELEMENTS, _MAX_RESULT_ELEMENTS = 1 << 19, 1 << 21


@dataclass(frozen=True)
class Trial:
    """One shader, and the values that it is run on."""

    values: Mapping[str, Arguments]
    options: Options
    constants: Constants | None = None
    """Those that were tuned for this layout, if the trials do not all have the same."""
    _expected: dict[str, list[torch.Tensor]] = field(default_factory=dict)

    def expected(self, reference: Reference, values: str) -> list[torch.Tensor]:
        """Kept, since `tune` asks for each variant, and a large product of integers is slow."""
        if values not in self._expected:
            self._expected[values] = reference.expected(self.values[values])
        return self._expected[values]

    @property
    def layout(self) -> str:
        return layout_name(self.options)


def _drawn(reference: Reference, like: Arguments, lengths: Mapping[int, int]) -> Arguments:
    generator = torch.Generator().manual_seed(1)
    return like | {
        name: reference.draw(name, [lengths.get(n, n) for n in like[name].shape], generator)
        for name in reference.tensors
    }


def is_valid(reference: Reference, arguments: Arguments, most: float = math.inf) -> bool:
    """The function refuses what the op need not handle, by failing or with an `assert`."""
    try:
        results = reference.run(arguments)
    except LabError:
        return False
    # PyTorch takes a write to a slice past the end, and does nothing. A shader need not.
    changed = zip(reference.mutates, results[reference.returned :], strict=True)
    missed = reference.mutates and all(torch.equal(arguments[name], new) for name, new in changed)
    return not missed and all(0 < result.numel() <= most for result in results)


def _resized(reference: Reference, targets: tuple[int, ...]) -> Arguments:
    """The example, as near to these lengths as the function allows. Equal lengths stay equal."""
    example = reference.example
    shapes = [example[name].shape for name in reference.tensors]
    widths = sorted({shape[-1] for shape in shapes if shape} - {0, 1})
    others = dict.fromkeys(n for shape in shapes for n in shape[::-1] if n > 1 and n not in widths)
    wishes = [([n], targets[min(place, len(targets) - 1)]) for place, n in enumerate(others, 1)]
    # Widths such as D and D / 2 change together.
    wishes += [([n for n in widths if n % width == 0], targets[0]) for width in widths]
    most = max(_MAX_RESULT_ELEMENTS, *(result.numel() for result in reference.results))
    lengths: dict[int, int] = {}
    for family, target in wishes:
        for factor in (1, 2, 4, 8, 32) if family[0] not in lengths else ():
            tried = lengths | {n: n // family[0] * target * factor for n in family}
            sizes = (torch.Size(tried.get(n, n) for n in shape).numel() for shape in shapes)
            small = max(sizes) <= max(_MAX_ELEMENTS, *(shape.numel() for shape in shapes))
            if small and is_valid(reference, _drawn(reference, example, tried), most):
                lengths = tried
                break
    return _drawn(reference, example, lengths)


def _value_sets(reference: Reference, usual: Arguments) -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(2)
    large = usual | {
        name: reference.draw(name, usual[name].shape, generator, large=True)
        for name in reference.tensors
        if usual[name].is_floating_point()
    }
    sets = {"normal": usual, "large": large}
    return {label: values for label, values in sets.items() if is_valid(reference, values)}


def _layouts(kernel: Kernel, options: Options) -> list[Options]:
    """Every storage and packing that the op takes, and then every other precision."""
    first, *others = (None if name == "fp32" else name for name in kernel.precisions)
    layouts = [
        *itertools.product(kernel.storages, PACKINGS, [first]),
        *itertools.product(kernel.storages, PACKINGS[:1], others),
    ]
    # A template has a variant for each storage of its weights.
    weights = kernel.storages if kernel.prepack else [options.weight_storage]
    return [
        replace(options, storage=storage, packing=packing, precision=precision, weight_storage=own)
        for storage, packing, precision in layouts
        for own in (weights if packing == "width" else weights[:1])
    ]


def awkward_trials(kernel: Kernel, options: Options, every_layout: bool = True) -> list[Trial]:
    reference, options = kernel.reference, kernel.fitted(options)
    if any(result.isnan().all() for result in reference.results):
        raise LabError(
            f"{reference} gives no number for its example, so any shader would pass. "
            "Give custom_op inputs in its domain: example=(...)."
        )
    if reference.mutates and not is_valid(reference, reference.example):
        raise LabError(
            f"{reference} leaves {' and '.join(reference.mutates)} unchanged for its example, so "
            "a shader that writes nothing would pass. Write in place, as in cache[pos] = x."
        )
    odd = _resized(reference, _ODD)
    # A body that ignores a float argument is right only at the example's.
    other = {k: 1.5 * n + 0.25 for k, n in reference.scalars.items() if isinstance(n, float)}
    odd = odd | other if is_valid(reference, odd | other) else odd
    # The same goes for the position at which a body writes in place.
    for name, number in reference.scalars.items() if reference.mutates else ():
        if type(number) is int and is_valid(reference, odd | {name: number - 1}) and number > 0:
            odd = odd | {name: number - 1}
    # The lab does an elementwise op's indexing, so further shapes would only test the lab.
    shapes = [] if kernel.elementwise else [_resized(reference, targets) for targets in _SHAPES]
    sets = _value_sets(reference, odd)
    layouts = _layouts(kernel, options) if every_layout else [options]
    trials = [
        Trial({"example": reference.example}, options),
        *(Trial(_value_sets(reference, arguments), options) for arguments in shapes),
        *(Trial(sets, layout) for layout in layouts),
    ]
    if kernel.prepack:  # other values are other constants, and so another program
        return [Trial({k: v}, trial.options) for trial in trials for k, v in trial.values.items()]
    return [trial for trial in trials if trial.values]


def one_node(
    kernel: Kernel,
    constants: Constants,
    arguments: Arguments,
    expected: Sequence[torch.Tensor],
    op_name: str | None = None,
) -> Graph:
    """The graph of a single call of one variant, under the op's own name or another."""
    reference, graph = kernel.reference, Graph()
    specs = [Spec(tuple(result.shape), result.dtype) for result in expected]
    # An exported op returns a single result as a tensor, and not in a list.
    results = specs[0] if op_name and reference.returned == 1 else specs[: reference.returned]
    op = kernel.op(constants, shape=lambda *ignored: results)
    op.name = op_name or op.name
    given = arguments | {
        name: graph.constant(name, arguments[name])
        if name in kernel.prepack
        else graph.input(name, arguments[name].shape, arguments[name].dtype)
        for name in reference.tensors
    }
    args, kwargs = reference.call_form(given)
    graph.op(op, *args, **kwargs)
    graph.output(*graph.nodes[-1].outputs, *(given[name] for name in reference.mutates))
    return graph


class Request(NamedTuple):
    """One variant of an op, and the call on which to run it."""

    kernel: Kernel
    constants: Constants
    arguments: Arguments
    options: Options

    def graph(self, name: str | None = None) -> Graph:
        expected = self.kernel.reference.run(self.arguments)
        return one_node(self.kernel, self.constants, self.arguments, expected, name)

    @property
    def inputs(self) -> list[torch.Tensor]:
        return self.kernel.inputs(self.arguments)

    def trials(self, every_layout: bool) -> list[Trial]:
        """The awkward ones, and the call itself unless it is the first of those."""
        kernel, _, arguments, options = self
        usual = Options(device=options.device, limits=options.limits, fuse=False)
        trials = awkward_trials(kernel, usual if every_layout else options, every_layout)
        example = kernel.reference.example
        if options != trials[0].options or any(arguments[k] is not example[k] for k in example):
            trials.append(Trial({"given": arguments}, options))
        return trials


def running(graph: Graph, options: Options) -> Executor:
    """The graph on the device. It may not fall back to PyTorch, which would only equal itself."""
    return Executor(graph, replace(options, fallback="error"))
