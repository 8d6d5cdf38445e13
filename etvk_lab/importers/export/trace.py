"""Graphs from modules, functions and `.pt2` files, through `torch.export`."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from ...base.errors import LabError
from ...graph.graph import Graph
from .amendments import AmendedCalls
from .devices import OnCpu, is_elsewhere
from .dynamic import DynamicShapes
from .fx import import_program, needs_functionalizing
from .guards import Assumptions
from .messages import explained
from .placeholders import Example
from .probes import Compare, Probes
from .pt2 import read_program
from .rehearsal import TRACING, Rehearsal, TracedModel, rehearsed
from .snapshot import Change, Snapshot, storage_key, storages, tensor_key
from .sources import recording_lines
from .wrapper import FlatModel, is_input, results_in

_MAX_NAMES = 4


def trace(
    model: Callable[..., Any] | ExportedProgram,
    example_inputs: Any = (),
    dynamic_shapes: Any = None,
    compare: Compare | None = None,
) -> Graph:
    """`lab.trace`. Without `compare`, the model must change nothing, and is not called eagerly."""
    with TRACING:
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise LabError(
                    "An exported program has its dynamic shapes. Leave out dynamic_shapes."
                )
            return _from_program(model, compare)
        flat = FlatModel(model, example_inputs)
        dynamic = DynamicShapes(flat, dynamic_shapes)
        if compare is None:
            with contextlib.ExitStack() as stack:
                stack.callback((start := Snapshot(flat.roots)).restore)
                return _export(flat, dynamic, start, [], Assumptions(flat.branches))
        with rehearsed(flat.run, flat.roots, flat.inputs) as rehearsal:
            graph = _faithful_export(flat, dynamic, rehearsal, compare)
        graph.origins.append(TracedModel(graph, rehearsal, "the traced module"))
        return graph


def _faithful_export(
    flat: FlatModel, dynamic: DynamicShapes, rehearsal: Rehearsal, compare: Compare
) -> Graph:
    """A graph that gives what the rehearsal's calls gave, or the reason why there is none."""
    start = rehearsal.start
    if rehearsal.failure:  # so its writes are unknown, and export really makes some
        start.restore()
        start.keep(start.tensors)
        graph = _export(flat, dynamic, start, None, Assumptions(flat.branches))
        if flat.lost:
            raise _unfaithful(f"the model cannot be tried, as {rehearsal.failure[:200]}", flat.lost)
        _difference(graph, rehearsal, compare)
        return graph
    rehearsal.refuse_python_state(lambda change: change.writes() is not None)
    fault = "its first call makes a tensor that later calls write to"
    for settled in (True,) if rehearsal.lazy_state else (False, True):
        start.restore()
        if settled and not rehearsal.settle():
            break
        flat.branches.clear()
        assumed = Assumptions(flat.branches, doubtful=[])
        try:
            graph = _export(flat, dynamic, start, rehearsal.first, assumed)
        except LabError as error:
            if not (changed := rehearsal.names()):
                raise
            raise LabError(f"{error} {_listed(changed)}") from error.__cause__
        start.restore()
        # A tensor that kept its shape in the rehearsal may not keep it at other sizes.
        rehearsal.refuse_python_state(
            lambda c: c.writes() is not None and c.place.name in flat.kept
        )
        probes = Probes(graph, rehearsal, compare, assumed)
        fault = _difference(graph, rehearsal, compare)
        if not fault and (settled or flat.lost):
            fault = probes.difference_over_calls()
        if not fault:
            probes.refuse_other_sizes()
            return graph
    raise _unfaithful(fault, rehearsal.names() or flat.lost)


def _difference(graph: Graph, rehearsal: Rehearsal, compare: Compare) -> str:
    reason = rehearsal.failure[:200]
    if not reason:
        try:
            return compare(graph, rehearsal.calls)
        except LabError as error:
            reason = str(error)
    warnings.warn(
        f"The graph could not be compared with the model on the example: {reason}", stacklevel=1
    )
    return ""


def _unfaithful(fault: str, changed: Sequence[str]) -> LabError:
    cause = (
        "It may depend on something that tracing cannot see, such as the time, or a write through "
        "NumPy."
    )
    if changed:
        cause = (
            f"{_listed(changed)} Keep state in tensors of a fixed shape that are made before the "
            "first call and share no memory."
        )
    return LabError(f"The graph would not give the model's results: {fault}. {cause}")


def _listed(changed: Sequence[str]) -> str:
    more = f" and {len(changed) - _MAX_NAMES} more" if len(changed) > _MAX_NAMES else ""
    return f"A call changes {', '.join(map(repr, changed[:_MAX_NAMES]))}{more}."


def _export(
    flat: FlatModel,
    dynamic: DynamicShapes,
    start: Snapshot,
    changes: Sequence[Change] | None,
    assumed: Assumptions,
) -> Graph:
    flat.prepare(changes)
    # Export really runs arithmetic that involves no fake tensor, such as `counter += 1`.
    prepared, known = start.as_it_is(), storages(start.tensors)
    if changes:
        prepared.keep(x for x in Snapshot(flat.roots).tensors if storage_key(x) not in known)
    with explained("trace the model", dynamic.reworded), AmendedCalls(), recording_lines():
        program = torch.export.export(
            flat.module, tuple(flat.inputs), dynamic_shapes=dynamic.for_export, strict=False
        )
    prepared.restore()
    if flat.may_be_training:
        _refuse_training(program)
    if needs_functionalizing(program):
        _constants_to_buffers(program)
    examples = list(map(Example, flat.input_names, flat.inputs, dynamic.sizes))
    return import_program(_functional(program), examples, flat.tensor_name, assumed)


def load_exported(path: Path, trusted: bool) -> Graph:
    """The graph in a `.pt2` file."""
    with TRACING:
        return _from_program(read_program(path, trusted))


def _from_program(program: ExportedProgram, compare: Compare | None = None) -> Graph:
    given = pytree.tree_leaves(program.example_inputs or ())
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
    given = given if len(given) == len(names) else [None] * len(names)
    examples = [Example(name, data, {}) for name, data in zip(names, given, strict=True)]
    assumed = Assumptions(stored=program._guards_code)
    graph = import_program(_functional(program), examples, lambda name, data: name, assumed)
    inputs = [leaf for leaf in given if is_input(leaf)]
    if compare is None or len(inputs) != len(graph.inputs):
        return graph

    def run(inputs: Sequence[Any]) -> list[Any]:
        others = iter(inputs)
        args, kwargs = pytree.tree_map(
            lambda leaf: next(others) if is_input(leaf) else leaf, program.example_inputs
        )
        with OnCpu() if elsewhere else contextlib.nullcontext():
            return list(results_in(module(*args, **kwargs)))

    with explained("call the exported program"):
        module = program.module()
    roots = {"state": program.state_dict, "constants": program.constants}
    elsewhere = any(map(is_elsewhere, pytree.tree_leaves((inputs, roots))))
    with rehearsed(run, roots, inputs) as rehearsal:
        if fault := _difference(graph, rehearsal, compare):
            raise _unfaithful(fault, rehearsal.names())
    graph.origins.append(TracedModel(graph, rehearsal, "the exported program"))
    return graph


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Most programs write nothing in place, and are spared this second trace."""
    if not needs_functionalizing(program):
        return program
    with explained("take the in-place ops out of the model"):
        program = program.run_decompositions({})
    for node in program.graph.nodes:
        if node.name.startswith("auto_functionalized"):
            node._rename(node.args[0]._opname)
    program.graph_module.recompile()
    return program


def _constants_to_buffers(program: ExportedProgram) -> None:
    """Export lets a model write only to buffers, and only by way of the module that has them.

    Models also write to plain attributes, to captured tensors, and to buffers by way of a cache.
    """
    specs, tensors = program.graph_signature.input_specs, program.state_dict | program.constants
    nodes = {node.name: node for node in program.graph.nodes}
    buffers: dict[Any, torch.fx.Node] = {}
    for spec in [s for s in specs if s.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)]:
        node = nodes[spec.arg.name]
        first = buffers.setdefault(tensor_key(tensors[spec.target]), node)
        if spec.kind == InputKind.BUFFER:
            continue
        if first is node:
            spec.kind, spec.persistent = InputKind.BUFFER, False
        else:
            node.replace_all_uses_with(first)
            program.graph.erase_node(node)
            specs.remove(spec)
            del program.constants[spec.target]
    program.graph_module.recompile()


def _refuse_training(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None or not re.search(
            "dropout|batch_norm|dot_product|lstm|gru|rnn_", schema.name
        ):
            continue
        given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
        rate = given.get("p") or given.get("dropout")
        drops = (given.get("train") and rate) or given.get("dropout_p")
        if drops or (given.get("training") and given.get("running_mean") is not None):
            raise LabError(
                f"{node.name} is in training mode, and the lab runs inference. "
                "Call model.eval() before tracing, or pass training=False to the function."
            )
