"""Asks ExecuTorch's own `VulkanPartitioner` which nodes it would delegate."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from ..base import sizes
from ..base.errors import LabError
from ..graph.nodes import Node, Value, map_arguments
from ..ops.registry import OP_LIBRARIES, torch_op
from ..ops.scalars import ITEM, SELECT_AS_SYMINT, on_host
from ..ops.views import VIEW

_ORIGIN = "etvk_lab_origin"


class Refusal(NamedTuple):
    node: str
    """The node that the op came from. ExecuTorch may have decomposed it."""
    op: str
    reason: str


class Verdict(NamedTuple):
    refusals: list[Refusal]
    delegates: int


class _Partitioned(Exception):
    """Ends the lowering, of which only the partitioner's part is wanted."""


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """Importing ExecuTorch's Vulkan modules reconfigures the root logger, and they log freely."""
    root = logging.getLogger()
    level, handlers, disabled = root.level, root.handlers[:], root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except ImportError as error:
        raise LabError(f"explain needs ExecuTorch (pip install executorch): {error}") from error
    except Exception as error:  # export and lowering fail in many ways
        cause = str(error).strip().partition("\n")[0]
        raise LabError(
            f"ExecuTorch cannot take this graph as far as its partitioner: {cause} "
            "lab.compile(graph).support still gives the lab's own verdict."
        ) from error
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
        logging.disable(disabled)


def _op_name(node: torch.fx.Node) -> str:
    wrapped = isinstance(node.target, torch._ops.HigherOrderOperator) and node.args
    if wrapped and isinstance(node.args[0], torch._ops.OpOverload):
        return str(node.args[0])
    return getattr(node.target, "__name__", str(node.target))


def _partition(program: ExportedProgram, options: Mapping[str, Any]) -> Verdict:
    from executorch.backends.vulkan.partitioner import vulkan_partitioner as upstream
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    partitioner = upstream.VulkanPartitioner(dict(options))
    real, reasons = partitioner.partition, {}

    def log_skip(self: Any, node: torch.fx.Node, reason: str) -> None:
        reasons[node] = reason  # the partitioner offers its reasons in no other way

    def partition(edge: ExportedProgram) -> None:
        delegates = len(real(edge).partition_tags)
        refusals = [
            Refusal(
                node.meta.get("custom", {}).get(_ORIGIN, ""),
                _op_name(node),
                reasons.get(node, "it was left out of every partition"),
            )
            for node in edge.graph.nodes
            if node.op == "call_function"
            and "delegation_tag" not in node.meta
            and _op_name(node) != "getitem"
        ]
        raise _Partitioned(Verdict(refusals, delegates))

    partitioner.partition = partition
    config = EdgeCompileConfig(_check_ir_validity=False)
    try:
        with mock.patch.object(upstream.VulkanSupportedOperators, "log_skip", log_skip):
            to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
    except _Partitioned as stop:
        return stop.args[0]
    raise AssertionError("the partitioner was never called")


def _mark(node: torch.fx.Node, origin: str) -> None:
    """Decompositions and passes hand a node's "custom" entry on to what replaces it."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _ORIGIN: origin}


def ask_about_program(program: ExportedProgram, options: Mapping[str, Any]) -> Verdict:
    with _asking():
        for node in program.graph.nodes:
            _mark(node, node.name)
        return _partition(program, options)


def ask_about_nodes(nodes: Sequence[Node], options: Mapping[str, Any]) -> Verdict:
    """The nodes are exported at their largest sizes, with each scalar as near 0 as it may be."""
    with _asking():
        for namespace in {node.op.name.partition(".")[0] for node in nodes} & OP_LIBRARIES.keys():
            importlib.import_module(OP_LIBRARIES[namespace])
        importlib.import_module(OP_LIBRARIES["et_vk"])  # it brings the quantisation ops too
        module = _Replay(nodes)
        program = torch.export.export(module, module.examples, strict=False)
        for node in program.graph.nodes:
            for path, _ in node.meta.get("nn_module_stack", {}).values():
                if path.startswith("steps."):
                    _mark(node, nodes[int(path.split(".")[1])].name)
        return _partition(program, options)


def _sample(size: object) -> Any:
    def pick(symbol: sizes.Bounded) -> int:
        return symbol.max if isinstance(symbol, sizes.Dim) else min(max(0, symbol.min), symbol.max)

    return sizes.evaluate(size, {symbol.name: pick(symbol) for symbol in sizes.symbols_in(size)})


def _stand_in(value: Value) -> torch.Tensor:
    """Export reads no elements, so the memory is never touched."""
    return torch.empty([_sample(size) for size in value.shape], dtype=value.dtype)


class _Step(torch.nn.Module):
    """One node as ExecuTorch's own op. Being a module, it leaves its name on what it exports."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node

    def forward(self, arguments: dict[str, Any]) -> Any:
        op = self.node.op
        if op in (ITEM, SELECT_AS_SYMINT):
            x, *place = arguments.values()
            return (x.select(*place[:2]) if op is SELECT_AS_SYMINT and x.dim() else x).item()
        try:
            overload = torch_op(op.name)
        except AttributeError:  # the lab's own op, or a custom one
            overload = None
        if overload is None or op is VIEW or overload.namespace == "dim_order_ops":
            return op.call(arguments)
        if arguments.get("seq_len", 0) is None:
            arguments["seq_len"] = arguments["q"].shape[1]
        declared = overload._schema.arguments
        args = [a for p, a in zip(declared, arguments.values(), strict=False) if not p.kwarg_only]
        kwargs = {
            p.name: arguments[p.name] for p in declared if p.kwarg_only and p.name in arguments
        }
        return overload(*args, **kwargs)


class _Replay(torch.nn.Module):
    """Runs nodes. What they read and do not make is an input, or a buffer if it lasts."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__()
        self.steps = torch.nn.ModuleList(map(_Step, nodes))
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        outside = [value for value in read if value.is_tensor and value not in made]
        self.inputs = [value for value in outside if value.kind in ("input", "node")]
        self.examples = tuple(map(_stand_in, self.inputs))
        self.lasting = [value for value in outside if value.kind in ("constant", "state")]
        for index, value in enumerate(self.lasting):
            data = value.data if value.kind == "constant" else _stand_in(value)
            self.register_buffer(f"lasting{index}", data)
        self.results = [value for value in made if value not in read or not value.is_tensor]

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        known: dict[Value, Any] = dict(zip(self.inputs, inputs, strict=True))
        known |= {value: getattr(self, f"lasting{i}") for i, value in enumerate(self.lasting)}

        def concrete(argument: object) -> Any:
            if isinstance(argument, Value):
                return known[argument] if argument.is_tensor else _sample(argument.size)
            return _sample(argument) if isinstance(argument, sympy.Basic) else argument

        for step in self.steps:
            node = step.node
            if isinstance(node, Node) and (node.op.lower is not on_host or node.defines_symbol):
                result = step(map_arguments(concrete, node.arguments))
                listed = node.returns_list and node.outputs
                known.update(zip(node.outputs, result if listed else [result], strict=False))
        return [known[value] for value in self.results if value in known]
