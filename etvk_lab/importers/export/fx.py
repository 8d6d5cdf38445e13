"""Turns an exported program's FX nodes into the lab's, under the same names."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import INT_MAX
from ...graph.arguments import bind
from ...graph.constant_folding import fold_constants
from ...graph.decomposition import add_decomposed, can_decompose
from ...graph.graph import Graph
from ...graph.nodes import Value, leaves, map_arguments, with_sizes
from ...graph.scalars import input_element
from ...ops import registry
from ...ops.scalars import ITEM, SELECT_AS_SYMINT, as_integer
from .guards import Assumptions, require
from .numbers import Numbers
from .placeholders import Example, declare_inputs
from .sources import source_of

aten = torch.ops.aten
_IDENTITIES = {aten.alias, aten.detach, aten.detach_, aten.lift_fresh_copy, aten.lift_fresh}
_IGNORED = {aten._assert_tensor_metadata}
# As in ET-VK, their results have 32 bits where PyTorch's have 64.
_NARROWING = {
    "quantized_decomposed.choose_qparams.tensor",
    "quantized_decomposed.choose_qparams_per_token_asymmetric.default",
}
_INLINED = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _fx_nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from module.graph.nodes


def needs_functionalizing(program: ExportedProgram) -> bool:
    """Whether a node writes in place, or casts without saying so."""
    for node in _fx_nodes(program):
        if isinstance(node.target, torch._ops.OpOverload):
            if node.target._schema.is_mutable and node.target.overloadpacket not in _IDENTITIES:
                return True
        elif getattr(node.target, "__name__", "") == "wrap_with_autocast" and node.args[2]:
            return True
    return False


def import_program(
    program: ExportedProgram,
    examples: Sequence[Example],
    tensor_name: Callable[[str, torch.Tensor], str],
    assumed: Assumptions,
) -> Graph:
    """`program` must be functional. `examples` has an entry for each of the user's inputs."""
    graph = Graph()
    inputs = declare_inputs(graph, program, examples, tensor_name, assumed)
    specs = program.graph_signature.output_specs
    by_target = {spec.target or spec.arg.name: value for spec, value in inputs}
    targets = [by_target[s.target] if "MUTATION" in s.kind.name else None for s in specs]
    importer = _Importer(graph, program, {target for target in targets if target})
    importer.probed = set() if assumed.doubtful is None else set(graph.symbols.values())
    results = importer.run(program.graph_module, [value for _, value in inputs])
    kept = [i for i, spec in enumerate(specs) if targets[i] or spec.kind.name == "USER_OUTPUT"]
    importer.finish([(targets[i], results[i]) for i in kept])
    if not graph.outputs and not any(targets):
        raise LabError("The model returns no tensor. Trace a function that returns its results.")
    graph = fold_constants(_pruned(graph))
    graph.source = program
    return graph


def _pruned(graph: Graph) -> Graph:
    """`Graph.pruned`, but with the model's assertions."""
    outputs = list(graph.outputs)
    checks = {node for node in graph.nodes if not node.outputs}
    graph.outputs += [value for node in checks for value in node.inputs]
    kept = checks | set(graph.pruned().nodes)
    return graph.derive([node for node in graph.nodes if node in kept], outputs)


class _Importer:
    def __init__(self, graph: Graph, program: ExportedProgram, writable: set[Value]) -> None:
        self.graph, self.writable = graph, writable
        self.numbers = Numbers(self._add_decomposed)
        self.probed: set[sizes.Bounded] = set()
        """The sizes at whose length 1 the graph will be compared with the model."""
        self._name = ""
        self._readers: defaultdict[Value, set[fx.Node]] = defaultdict(set)
        """The FX nodes, not yet imported, that read a writable value as it now is."""
        self._permutations: dict[Value, tuple[Value, list[int]]] = {}
        """Values that are another with its axes in this order, since the last write in place."""
        self._reads: dict[Any, Any] = {}
        self._ranges: dict[Any, tuple[int, int]] = {}
        for node in _fx_nodes(program):
            result = node.meta.get("val")
            if _reads_integer(node) and isinstance(result, torch.SymInt):
                ends = program.range_constraints.get(result.node._expr)
                low, high = self._ranges.get(_read_key(node), (-INT_MAX, INT_MAX))
                if ends is not None:
                    low, high = int(max(ends.lower, low)), int(min(ends.upper, high))
                self._ranges[_read_key(node)] = low, high

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)
        narrowed: set[fx.Node] = set()  # by one of those ops, or by an argument that was

        def imported(argument: object) -> Any:
            if isinstance(argument, torch.device):
                return torch.device("cpu")
            return values[argument] if isinstance(argument, fx.Node) else argument

        for node in module.graph.nodes:
            if node.op == "output":
                for result in filter(narrowed.__contains__, node.all_input_nodes):
                    values[result] = self._as_exported(result, values[result])
                return map_arguments(imported, node.args[0])
            args, kwargs = map_arguments(imported, [node.args, node.kwargs])
            if str(node.target) in _NARROWING or narrowed.intersection(node.all_input_nodes):
                narrowed.add(node)
            for value in leaves([args, kwargs]):
                if isinstance(value, Value) and value in self.writable:
                    self._readers[value].discard(node)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            else:
                self._name, first = node.name, len(self.graph.nodes)
                try:
                    values[node] = with_sizes(self._call(node, args, kwargs))
                except LabError as error:
                    named = str(error).startswith(node.name)
                    text = f"{'' if named else f'{node.name}: '}{str(error).rstrip('.')}."
                    raise LabError(text) from error.__cause__
                for added in self.graph.nodes[first:]:
                    if not (added.module or added.line):  # those of a subgraph have their own
                        added.module, added.line = source_of(node)
            if isinstance(values[node], Value) and values[node] in self.writable:
                self._readers[values[node]].update(node.users)

    def _as_exported(self, node: fx.Node, value: Any) -> Any:
        """The value, in the dtype that PyTorch gives it."""
        if not (isinstance(value, Value) and value.is_tensor):
            return value
        self._name, dtype = node.name, node.meta["val"].dtype
        if value.dtype == dtype:
            return value
        return self._add_decomposed(aten._to_copy.default, value, dtype=dtype)

    def finish(self, results: list[tuple[Value | None, Any]]) -> None:
        """Each result is an output, or the new contents of a state or an input."""
        self._name = "output"
        changes = {target for target, result in results if target and result is not target}
        # All these are as they were before any assignment, as when two states swap.
        kept = {r: self._copy(r) for _, r in results if isinstance(r, Value) and r in changes}
        for target, result in results:
            result = kept.get(result, result)
            if target in changes:
                self.graph.assign(target, result)
            elif isinstance(result, float):
                self.graph.output(self.numbers.tensor(result))
            elif isinstance(result, int | sympy.Basic):
                self.graph.output(self.graph.op("sym.add", as_integer(result), 0))
            elif target is None and isinstance(result, Value):
                self.graph.output(result)

    # Calls

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        result = node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._higher_order(target.name(), args, kwargs)
        if not isinstance(target, torch._ops.OpOverload):
            return self.numbers.call(target, args, result)
        packet = target.overloadpacket
        if packet in _IGNORED or packet in _IDENTITIES:
            return args[0]
        if packet is aten.sym_size and len(args) == 2:
            return args[0].shape[args[1]]
        if packet is aten.sym_numel:
            return sizes.product(args[0].shape)
        if packet is aten._assert_scalar:
            if isinstance(args[0], Value):
                return self._add(aten._assert_async.msg, args, {})
            return require(self.graph, node.name, args[0])
        if _reads_integer(node):
            return self._read(node, args)
        if packet is aten.as_strided:
            source: Any = node.args[0]
            if not source.meta["val"].is_contiguous() or source.meta["val"].storage_offset() != 0:
                raise LabError("as_strided depends on a view's memory. Call .clone() before it")
        if packet in (aten.squeeze, aten.squeeze_copy) and sizes.symbols_in(*args[0].shape):
            return self._squeezed(*args, **kwargs)
        if packet in (aten.transpose, aten.permute):
            return self._permuted(target, args)
        floats = (torch.SymFloat, torch.SymBool)
        if any(isinstance(n.meta.get("val"), floats) for n in node.all_input_nodes):
            args, kwargs = map_arguments(as_integer, [args, kwargs])
            numbers = (n for n in node.all_input_nodes if isinstance(n.meta["val"], torch.SymFloat))
            if any(numbers) and isinstance(result, torch.Tensor):
                return self.numbers.pass_floats(target, args, kwargs, result.dtype)
        return self._add(target, args, kwargs)

    def _add(self, overload: OpOverload, args: Any, kwargs: Any, decomposed: bool = False) -> Any:
        op = registry.from_torch(overload)
        if overload.namespace != "aten" and op.reference is not overload:
            # The lab has its own names and defaults for the parameters of ExecuTorch's ops.
            schema = registry.Op(op.name, overload)
            args, keywords = schema.split(bind(schema, args, kwargs))
            kwargs = {name: item for name, item in keywords.items() if name in kwargs}
        if op.lower is None and can_decompose(op, arguments := bind(op, args, kwargs)):
            return add_decomposed(self.graph, self._name, op, arguments)
        name = f"{self._name}.{op.short_name.strip('_')}" if decomposed else self._name
        return self.graph.add_node(op, args, kwargs, self.graph.unique_name(name))

    def _add_decomposed(self, overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return self._add(overload, args, kwargs, decomposed=True)

    def _copy(self, value: Value) -> Value:
        return self._add_decomposed(aten.clone.default, value)

    def _squeezed(self, x: Value, dim: Any = None) -> Value:
        """A graph's ranks are fixed, so it keeps a dynamic axis that the model would drop at 1."""
        axes = list(leaves([*range(len(x.shape))] if dim is None else dim))
        for axis in axes:
            if not sizes.symbols_in(x.shape[axis]) <= self.probed:
                message = f"the model drops axis {axis} when it has length 1, and a graph cannot"
                require(self.graph, f"{self._name}.kept", sympy.Ne(x.shape[axis], 1), message)
        ones = [axis for axis in axes if x.shape[axis] == 1]
        return self._add(aten.squeeze.dims, [x, ones], {}) if ones else x

    def _permuted(self, overload: OpOverload, args: list[Any]) -> Value:
        """A cache is often transposed and transposed back, which would copy all of it twice."""
        source, order = self._permutations.get(args[0], (args[0], range(len(args[0].shape))))
        order = list(order)
        if len(args) == 2:
            order = [order[axis] for axis in args[1]]
        elif order:
            order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
        if source in self.writable and order == sorted(order):
            return source
        result = self._add(overload, args, {})
        self._permutations[result] = source, order
        return result

    def _read(self, node: fx.Node, args: list[Any]) -> Any:
        """`.item()`. Equal reads are one symbol, so that rules can see that two positions agree."""
        if args[0].dtype.is_floating_point:
            return self._add_decomposed(aten.view.default, args[0], [])
        key = _read_key(node)
        if key not in self._reads:
            is_bool = args[0].dtype == torch.bool
            ends = (0, 1) if is_bool else self._ranges.get(key, (-INT_MAX, INT_MAX))
            op = SELECT_AS_SYMINT if len(args) > 1 else ITEM
            if op is SELECT_AS_SYMINT and not input_element(args[0], args[1:], {}, self.writable):
                op, args = ITEM, [self._add_decomposed(aten.select.int, *args)]
            name = self.graph.unique_name(node.name)
            self._reads[key] = self.graph.op(op, *args, *ends, name=name)
        return self._reads[key]

    # Higher-order ops

    def _higher_order(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name in _INLINED:
            at = next(i for i, item in enumerate(args) if isinstance(item, fx.GraphModule))
            return self.run(args[at], args[at + 1 :])
        if name.startswith("auto_functionalized"):
            return self._in_place(args[0], kwargs)
        if name == "cond":
            return self._both_branches(*args)
        raise LabError(f"the lab cannot run {name}. Write it as a Python loop of a fixed length")

    def _both_branches(self, test: Any, first: Any, second: Any, operands: list[Any]) -> Any:
        """A recorded command buffer cannot branch, so both run, and `where` selects."""
        name, test = self._name, self.numbers.tensor(test, torch.bool)
        pairs = list(zip(self.run(first, operands), self.run(second, operands), strict=True))
        self._name = name
        if any(not isinstance(a, Value) or a.shape != b.shape for a, b in pairs):
            raise LabError("both branches of torch.cond must return tensors of one shape")
        test = self._add_decomposed(aten.view.default, test, [])
        test = self._add_decomposed(aten._to_copy.default, test, dtype=torch.bool)
        return [self._add_decomposed(aten.where.self, test, *pair) for pair in pairs]

    def _in_place(self, overload: OpOverload, kwargs: dict[str, Any]) -> list[Any]:
        """Export has the op write copies. It writes a state itself, unless the old is needed."""
        schema = overload._schema
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        bases = kwargs.get("_all_bases", [kwargs.get(name) for name in written])
        bases = [
            base
            if base is None or (base in self.writable and not self._readers[base])
            else map_arguments(self._copy, base)
            for base in bases
        ]
        arguments = {a.name: kwargs[a.name] for a in schema.arguments if a.name in kwargs}
        write_backs = []
        for position, name in enumerate(written):
            if f"_{name}_length" in kwargs or f"_{name}_stride" in kwargs:
                raise LabError(
                    f"{overload} writes to a list or a view, as {name!r}. Pass it a whole buffer"
                )
            index = kwargs.get(f"_{name}_base_index", position)
            arguments[name] = None if index is None else bases[index]
            if f"_{name}_slice_dim" in kwargs:
                place = [kwargs[f"_{name}_slice_{part}"] for part in ("dim", "start", "end")]
                part = self._add_decomposed(aten.slice.Tensor, bases[index], *place)
                arguments[name] = self._copy(part)
                write_backs.append((index, arguments[name], place))
        result = self._add(overload, [], arguments)
        self._permutations.clear()
        for index, part, place in write_backs:
            bases[index] = self._add_decomposed(
                aten.slice_scatter.default, bases[index], part, *place
            )
        if schema.returns and registry.from_torch(overload).name == "llama.update_cache.default":
            # It returns a placeholder, which is there to keep the call in PyTorch's graphs.
            result = self._add_decomposed(aten.zeros.default, [1], dtype=result.dtype)
        return [*(result if len(schema.returns) > 1 else [result]), *bases]


def _reads_integer(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and registry.from_torch(target) in (
        ITEM,
        SELECT_AS_SYMINT,
    )


def _read_key(node: Any) -> Any:
    """Equal for two reads of one element, since the graph is functional."""
    if not isinstance(node, fx.Node):
        return node
    if _reads_integer(node):
        return _element_key(*node.args)
    if getattr(node.target, "overloadpacket", None) in (aten.select, aten.select_copy):
        return _element_key(*node.args)
    return node


def _element_key(source: Any, dim: Any = 0, index: Any = None) -> Any:
    shape = source.meta["val"].shape
    length = shape[dim] if index is not None and shape else 1
    if isinstance(length, int) and isinstance(index, int | None):
        return _read_key(source) if length == 1 else (_read_key(source), dim, (index or 0) % length)
    return _read_key(source), dim, index
