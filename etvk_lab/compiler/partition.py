"""The first half of compiling: rewrite the graph, and decide where each node runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..base.capabilities import Capabilities
from ..base.errors import LabError, suggest
from ..base.options import Options
from ..base.sizes import Condition, symbols_in, within_32_bits
from ..codegen.templates import Replacements
from ..graph.eager import is_view
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, leaves, with_sizes
from ..ops.registry import Op
from ..ops.scalars import SELECT_AS_SYMINT, on_host
from .expansion import expand
from .passes import apply_rules, chosen_rules
from .precision import beyond_half
from .support import unsupported_reason


@dataclass(frozen=True)
class Partition:
    original: Graph
    graph: Graph
    """After the rewrites."""
    options: Options
    device: Capabilities
    unsupported: dict[Node, str]
    """The nodes of `graph` that run on the CPU, with the reason."""
    applied: dict[str, int]
    unmatched: Sequence[str] = ()
    """For each custom op in `fuse=` that matched nowhere, where its nearest match failed."""
    tuned: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    """Custom ops' lowerings, as `Op.tuned` gave them for the runtime's device."""
    replacements: Replacements = ()
    """The files of `shaders=`, which the runtime reads."""

    @functools.cached_property
    def wide(self) -> frozenset[Value]:
        """The values kept in fp32 under `precision=`. Finding them reads every weight."""
        return beyond_half(self.original, self.graph) if self.options.precision else frozenset()

    @property
    def shader_conditions(self) -> Iterator[tuple[str, Condition, str]]:
        """By node name, what keeps the sizes that shaders compute with from overflowing."""
        for node in self.graph.nodes:
            if node in self.unsupported or node.op.lower is on_host:
                continue
            for own in node.originals:
                for argument in leaves(with_sizes(own.arguments)):
                    if symbols_in(argument):
                        yield from ((own.name, *each) for each in within_32_bits(argument))

    @functools.cached_property
    def reasons(self) -> dict[str, str]:
        """`unsupported` by the names of the user's own nodes."""
        return {
            own.name: reason for node, reason in self.unsupported.items() for own in node.originals
        }


def pinned(graph: Graph, options: Options) -> set[str]:
    """The names of the values whose layout is given, and which must therefore be real tensors."""
    return {*options.layouts, *(graph.exported if options.storage == "exported" else ())}


def partition(graph: Graph, options: Options, device: Capabilities) -> Partition:
    if not isinstance(graph, Graph):
        raise LabError(
            f"Expected a lab.Graph; got {type(graph).__name__}. lab.trace makes one from a module."
        )
    if not graph.outputs and not any(node.mutated for node in graph.nodes):
        raise LabError("The graph has no outputs. Name its results with g.output(...).")
    _check_names(graph, options)
    _check_writes(graph)
    device = device.within(options.limits)
    verdict = functools.cache(
        lambda node: unsupported_reason(node, device, bool(options.precision))
    )
    expanded, decomposition_reasons = expand(graph, verdict)
    rewritten, applied, unmatched = apply_rules(
        expanded,
        chosen_rules(options.fuse),
        pinned(graph, options),
        verdict,
        device,
    )
    unsupported = {
        node: decomposition_reasons.get(node.name, reason)
        for node in rewritten.nodes
        if (reason := verdict(node))
    }
    original = _snapshot(graph, expanded)
    return Partition(original, rewritten, options, device, unsupported, applied, unmatched)


def _snapshot(graph: Graph, expanded: Graph) -> Graph:
    """A copy, as the user may go on editing. Each node gains the conditions of its parts."""
    nodes = {node: node for node in graph.nodes}
    for part in expanded.nodes:
        if part.conditions and part not in nodes:
            whole = nodes[part.parts[0]]
            nodes[part.parts[0]] = replace(whole, conditions=whole.conditions + part.conditions)
    snapshot = graph.derive(list(nodes.values()), graph.outputs)
    # A constant that no node reads may still describe the model, as its end tokens do.
    snapshot.values |= {name: v for name, v in graph.values.items() if v.kind == "constant"}
    return snapshot


def _check_writes(graph: Graph) -> None:
    """Refuse writes that would be lost without a word, such as one to a view."""
    views: dict[Value, Value] = {}
    written: set[Value] = set()
    for node in graph.nodes:
        if node.op is SELECT_AS_SYMINT and node.inputs[0] in written:
            raise LabError(
                f"{node.name} reads {node.inputs[0].name!r} as the caller gave it, and an earlier "
                "node writes to it. Use item."
            )
        written.update(node.mutated)
        for value in node.mutated:
            if value in views:
                raise LabError(
                    f"{node.name} writes to {value.name!r}, a view of {views[value].name!r}, and "
                    "a graph's values share no memory. Build the whole result, as with "
                    "slice_scatter, and store it with g.assign."
                )
        if is_view(node):
            views |= dict.fromkeys(node.outputs, node.inputs[0])


def _check_names(graph: Graph, options: Options) -> None:
    if options.storage == "exported" and not graph.exported:
        raise LabError(
            'storage="exported" needs a graph from a .pte file. Use "buffer" or "texture".'
        )
    if unexpected := options.pad.keys() - graph.dims.keys():
        name = next(iter(unexpected))
        advice = (
            suggest(name, graph.dims) or " Declare one with lab.Dim, or pad an axis with layouts=."
        )
        raise LabError(f"pad= names {name!r}, which is not a Dim of the graph.{advice}")
    for name, layout in options.layouts.items():
        shape = graph[name].shape
        axes = {*range(-len(shape), len(shape)), *(getattr(size, "name", None) for size in shape)}
        if strays := layout.pad.keys() - axes:
            axis = next(iter(strays))
            raise LabError(
                f"The layout of {name!r} pads {axis!r}, and the tensor is {graph[name].type}."
            )
