"""Graphs from modules, functions and `.pt2` files, through `torch.export`."""

from __future__ import annotations

import importlib
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from ...base.errors import LabError
from ...graph.graph import Graph
from ...graph.origin import KnownCall
from ...ops.registry import OP_LIBRARIES
from .amendments import AmendedCalls
from .dynamic import DynamicShapes
from .fx import import_program, needs_functionalizing
from .messages import explained, silenced, summary
from .placeholders import Example
from .rehearsal import TRACING, Rehearsal, TracedModel
from .snapshot import Change, Snapshot, tensor_key
from .wrapper import FlatModel, is_input, results_in

_MAX_NAMES = 4


Compare = Callable[[Graph, Sequence[KnownCall]], str]
"""Says how a graph differs from calls of its model, if it does."""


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
        start = Snapshot(flat.roots)
        try:
            if compare is None:
                return _export(flat, dynamic, start, [])
            rehearsal = Rehearsal(flat.run, flat.roots, start, flat.inputs)
            graph = _faithful_export(flat, dynamic, rehearsal, compare)
        finally:
            start.restore()
        graph.origins.append(TracedModel(graph, rehearsal, "the traced module"))
        return graph


def _faithful_export(
    flat: FlatModel, dynamic: DynamicShapes, rehearsal: Rehearsal, compare: Compare
) -> Graph:
    """A graph that gives what the rehearsal's calls gave, or the reason why there is none."""
    start = rehearsal.start
    if rehearsal.failure:  # so its writes are unknown, and export really makes some
        for tensor in start.tensors:
            start.keep(tensor)
    rehearsal.refuse_memory(lambda change: change.writes() is not None)

    def attempt(settled: bool) -> tuple[Graph | None, str]:
        start.restore()
        if settled and not rehearsal.settle():
            return None, ""
        try:
            graph = _export(flat, dynamic, start, None if rehearsal.failure else rehearsal.first)
        except LabError as error:
            if not (changed := rehearsal.names()):
                raise
            raise LabError(f"{error} {_listed(changed)}") from error.__cause__
        start.restore()
        # A tensor that kept its shape in the rehearsal may not keep it at other sizes.
        rehearsal.refuse_memory(lambda c: c.writes() is None or c.place.name in flat.kept)
        return graph, _difference(graph, rehearsal, compare)

    fault = "its first call makes a tensor that later calls write to"
    for settled in (True,) if rehearsal.makes_state else (False, True):
        graph, difference = attempt(settled)
        if graph is not None and not difference:
            return graph
        fault = difference or fault
    raise _unfaithful(fault, rehearsal.names())


def _difference(graph: Graph, rehearsal: Rehearsal, compare: Compare) -> str:
    reason = rehearsal.failure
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
        "It may depend on something that tracing cannot see, such as Python's random numbers, the "
        "time, or a write through NumPy."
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
    flat: FlatModel, dynamic: DynamicShapes, start: Snapshot, changes: Sequence[Change] | None
) -> Graph:
    flat.prepare(changes)
    # Export really runs arithmetic that involves no fake tensor, such as `counter += 1`.
    prepared = start.as_it_is(also=Snapshot(flat.roots).tensors if changes else ())
    with explained("trace the model", dynamic.reworded), AmendedCalls():
        program = torch.export.export(
            flat.module, tuple(flat.inputs), dynamic_shapes=dynamic.for_export, strict=False
        )
    prepared.restore()
    if flat.may_be_training:
        _refuse_training(program)
    if needs_functionalizing(program):
        _constants_to_buffers(program)
    examples = list(map(Example, flat.input_names, flat.inputs, dynamic.sizes))
    return import_program(_functional(program), examples, flat.tensor_name, flat.branches)


def load_exported(path: Path) -> Graph:
    """The graph in a `.pt2` file."""
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # PyTorch's own reader takes weights as they come
                raise zipfile.BadZipFile(f"it is damaged, as the checksum of {damaged} shows")
            text = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".json"))
        for namespace, library in OP_LIBRARIES.items():
            if f"torch.ops.{namespace}.".encode() in text:
                importlib.import_module(library)
        with TRACING, silenced(), path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # a damaged archive fails in many ways
        raise LabError(
            f"{path.name} cannot be read as an exported program: {summary(error)} Save it with "
            "torch.export.save, and import the library of any custom op before opening it."
        ) from None
    with TRACING:
        return _from_program(program)


def _from_program(program: ExportedProgram, compare: Compare | None = None) -> Graph:
    given = pytree.tree_leaves(program.example_inputs or ())
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
    given = given if len(given) == len(names) else [None] * len(names)
    examples = [Example(name, data, {}) for name, data in zip(names, given, strict=True)]
    graph = import_program(_functional(program), examples, lambda name, data: name)
    inputs = [leaf for leaf in given if is_input(leaf)]
    if compare is None or len(inputs) != len(graph.inputs):
        return graph

    def run(inputs: Sequence[Any]) -> list[Any]:
        others = iter(inputs)
        args, kwargs = pytree.tree_map(
            lambda leaf: next(others) if is_input(leaf) else leaf, program.example_inputs
        )
        return list(results_in(module(*args, **kwargs)))

    with explained("call the exported program"):
        module = program.module()
    roots = {"state": program.state_dict, "constants": program.constants}
    start = Snapshot(roots)
    try:
        rehearsal = Rehearsal(run, roots, start, inputs)
    finally:
        start.restore()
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
