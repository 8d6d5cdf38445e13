"""Graphs from modules, functions and `.pt2` files, through `torch.export`."""

from __future__ import annotations

import contextlib
import importlib
import io
import re
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...base.errors import LabError
from ...graph.fakes import quietly
from ...graph.graph import Graph
from ...ops.registry import OP_LIBRARIES
from .amendments import AmendedCalls
from .dynamic import DynamicShapes
from .fx import import_program, needs_functionalizing
from .placeholders import Example
from .wrapper import FlatModel, tensor_key

_MAX_CHARACTERS = 600


def trace(
    model: Callable[..., Any] | ExportedProgram,
    example_inputs: Any = (),
    dynamic_shapes: Any = None,
) -> Graph:
    """The graph of a module, a function or an exported program.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Its tensors
    and ints become the graph's inputs, in order, and all else is fixed as given. `dynamic_shapes`
    mirrors it, as for `torch.export`, and may hold `lab.Dim`s.
    """
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise LabError("An exported program has its dynamic shapes. Leave out dynamic_shapes.")
        return _from_program(model)
    flat = FlatModel(model, example_inputs)
    dynamic = DynamicShapes(flat, dynamic_shapes)
    with flat.unchanged(), _explained("trace the model", dynamic.reworded), AmendedCalls():
        program = torch.export.export(
            flat.module, tuple(flat.inputs), dynamic_shapes=dynamic.for_export, strict=False
        )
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
            text = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".json"))
        for namespace, library in OP_LIBRARIES.items():
            if f"torch.ops.{namespace}.".encode() in text:
                importlib.import_module(library)
        with _silenced(), path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # a damaged archive fails in many ways
        raise LabError(
            f"{path.name} cannot be read as an exported program: {_summary(error)} Save it with "
            "torch.export.save, and import the library of any custom op before opening it."
        ) from None
    return _from_program(program)


def _from_program(program: ExportedProgram) -> Graph:
    given = torch.utils._pytree.tree_leaves(program.example_inputs or ())
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
    given = given if len(given) == len(names) else [None] * len(names)
    examples = [Example(name, data, {}) for name, data in zip(names, given, strict=True)]
    return import_program(_functional(program), examples, lambda name, data: name)


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Most programs write nothing in place, and are spared this second trace."""
    if not needs_functionalizing(program):
        return program
    with _explained("take the in-place ops out of the model"):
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


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """When export fails, it logs tracebacks and prints the graph so far."""
    with quietly(), warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        yield


@contextlib.contextmanager
def _explained(task: str, reworded: Callable[[str], str] = str) -> Iterator[None]:
    try:
        # With gradients on, a buffer written from a parameter would call for a backward graph.
        with _silenced(), warnings.catch_warnings(record=True) as caught, torch.no_grad():
            yield
    except LabError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise LabError(
            f"torch.export could not {task}{_place(error)}. {reworded(_diagnosis(error))}"
        ) from None
    for warning in caught:
        warnings.warn(warning.message, stacklevel=4)


def _place(error: Exception) -> str:
    """The innermost line that is neither PyTorch's, Python's nor the lab's."""
    ours = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        plumbing = frame.filename.startswith((*ours, "<eval_with_key>", "<string>"))
        if not plumbing and frame.filename != contextlib.__file__:
            code = f": {frame.line}" if frame.line else ""
            return f" ({Path(frame.filename).name}, line {frame.lineno}{code})"
    return ""


def _summary(error: Exception) -> str:
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {text[:_MAX_CHARACTERS].rstrip('.')}."


def _diagnosis(error: Exception) -> str:
    text = str(error)
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "_detect_is_causal_mask" for frame in frames):
        return "PyTorch's transformer looks at the mask's values. Pass is_causal=True or False."
    if "data-dependent" in text or type(error).__name__ == "DataDependentOutputException":
        return (
            "Python needs a tensor's value there, as for an `if` or a loop, and a graph is fixed "
            "before any value is known. Select with torch.where or torch.cond; for an integer "
            "from .item(), state its range with torch._check(n >= 0) and torch._check(n <= most)."
        )
    if "Constraints violated" in text or "specialized" in text:
        violated, _, fixes = text.partition("Suggested fixes:")
        reasons = [line.strip(" -") for line in violated.splitlines() if line.startswith("  - ")]
        fixes = "; ".join(line.strip() for line in fixes.strip().partition("\n\n")[0].splitlines())
        return (
            "The model does not allow all the sizes in dynamic_shapes: "
            f"{' '.join(reasons or [_summary(error)])[:_MAX_CHARACTERS]} "
            + (f"PyTorch suggests: {fixes}. " if fixes else "")
            + "Narrow the dim's range, make it static, or use torch.export.Dim.AUTO."
        )
    if "expected compiled_fn to be GraphModule" in text:
        return (
            "The model writes to a tensor that shares memory with another that it keeps. "
            "Keep one of them, and take the view inside forward."
        )
    if "numpy()" in text:
        return "NumPy cannot be traced. Use PyTorch's functions on the inputs."
    return f"{_summary(error)} Check that the model runs on these example inputs."
