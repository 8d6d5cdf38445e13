"""Walks a method and its delegates, and gives each numbered value its place in one graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from ...base import sizes
from ...base.errors import LabError
from ...graph.graph import Graph
from ...graph.nodes import Value, leaves, with_sizes
from ...ops.registry import REGISTRY, Op, Spec, torch_op
from ...ops.views import PERMUTE, VIEW
from . import calls
from .assembly import Assembly
from .calls import Target
from .dims import DynamicDims
from .files import Body, Call, DelegateCall, ForeignCall, Members, Stored, SymInt
from .flat import Damaged
from .labels import CallId
from .mapping import File

FOREIGN = "delegate."
"""How the name of an op begins that stands for another back end's delegate."""
_ROUNDINGS = ("ceil", "round", "sym_int", "trunc")
_MAX_CHOICES = 10_000
_REPEATED_OUTPUT = (
    "The exporter writes this when a tensor and its clone both leave a delegate, because it drops "
    "the clone: as when a model returns y and y.clone(), or returns y and writes into part of its "
    "clone. Write y * 1 in the place of y.clone()."
)
_UNCLAIMED_OUTPUT = (
    "The exporter writes this when a model mutates a buffer. "
    "Export with VulkanPartitioner({'alias_buffer_mutations': True})."
)


def translate(
    body: Body, dims: DynamicDims, files: Sequence[File]
) -> tuple[Graph, dict[CallId, str]]:
    """The graph, and the node that each call of the file became."""
    assembly = Assembly(dims, files)
    try:
        return _Method(body, assembly).translate(), assembly.nodes
    except LabError as error:
        error.call = assembly.call  # type: ignore[attr-defined]
        raise


class _Scope:
    """Constants and state are declared at their first use, which names them."""

    def __init__(self, body: Body, assembly: Assembly) -> None:
        self.body, self.assembly, self.graph = body, assembly, assembly.graph
        self.declared = list(body.values)
        self.known: dict[int, Any] = {}

    def first_use(self, index: int, stored: Stored, name: str) -> Any:
        raise NotImplementedError

    def define(self, index: int, value: Value) -> None:
        raise NotImplementedError

    def get(self, index: int, name: str) -> Any:
        if index in self.known:
            return self.known[index]
        declared = self.declared[index] if index >= 0 else None
        if isinstance(declared, Members):
            return [self.get(member, name) for member in declared.ids]
        if isinstance(declared, SymInt):
            raise Damaged("an integer is used before it is made")
        return self.first_use(index, declared, name) if isinstance(declared, Stored) else declared

    def members(self, index: int) -> list[int]:
        declared = self.declared[index]
        return declared.ids if isinstance(declared, Members) else [index]

    def is_varying_float(self, index: int) -> bool:
        """Such a float is computed from sizes, and the graph holds it as a 0-d tensor."""
        is_number = isinstance(self.declared[index], int | float)
        return is_number and getattr(self.known.get(index), "is_tensor", False)

    def call(
        self, target: Target, given: Sequence[int], result: int, node_id: int | None = None
    ) -> None:
        op, declared = target.op, self.declared[result]
        self.assembly.call = (self.assembly.call[0], node_id)
        ids = {p.name: index for p, index in zip(target.parameters, given, strict=False)}
        trimmed = calls.without_padding(op, {n: self.declared[i] for n, i in ids.items()}, declared)
        name = self.graph.unique_name(op.short_name.strip("_"))
        arguments = [
            self.assembly.constant(trimmed[parameter.name], f"{name}.{parameter.name}")
            if parameter.name in trimmed
            else self.get(index, f"{name}.{parameter.name}")
            for parameter, index in zip(target.parameters, given, strict=False)
        ]
        dtype = declared.dtype if isinstance(declared, Stored) else None
        count = len(self.graph.nodes)
        args, kwargs = calls.restored(target, arguments, dtype)
        if dtype and any(self.is_varying_float(index) for index in given):
            made = self.assembly.numbers.pass_floats(torch_op(op.name), args, kwargs, dtype)
        else:
            made = self.assembly.add(op, args, kwargs, self.graph.unique_name(name))
        if len(self.graph.nodes) > count:
            self.assembly.name_call()
            if not self.graph.nodes[-1].outputs:
                return  # a write or an assertion, whose result in the file is a dummy
        if dtype and isinstance(made, Value) and made.is_tensor:
            made = self.assembly.cast(made, dtype)
        values = made if isinstance(made, tuple) else [] if made is None else [made]
        for index, value in zip(self.members(result), values, strict=False):
            self.assembly.check(value, self.declared[index])
            self.define(index, value)


class _Delegate(_Scope):
    def translate(self, inputs: Sequence[Any]) -> list[Any]:
        target = functools.cache(calls.target)
        body, steps = self.body, []
        # Prepacking only moves a constant to the GPU, once.
        for call in body.calls:
            assert isinstance(call, Call)
            source, result = (self.declared[call.arguments[i]] for i in (0, -1))
            is_prepack = call.name == "et_vk.prepack.default" and isinstance(source, Stored)
            if is_prepack and source.data is not None:
                self.declared[call.arguments[-1]] = replace(source, layout=result.layout)
            elif call.name in calls.PAIRS:
                between = len(self.declared)
                self.declared.append(replace(result, layout=None))
                results = (between, call.arguments[-1])
                for (name, places), made in zip(calls.PAIRS[call.name], results, strict=True):
                    given = [between if at is None else call.arguments[at] for at in places]
                    steps.append((target(name), [*given, made], call.id))
            else:
                steps.append((target(call.name), call.arguments, call.id))
        self.written = {
            index
            for found, arguments, _ in steps
            for parameter, index in zip(found.parameters, arguments, strict=False)
            if parameter.name in found.op.mutates
        } | {index for _, arguments, _ in steps for index in self.members(arguments[-1])}
        for index, value in zip(body.inputs, inputs, strict=True):
            self.known[index] = self._entering(value, self.declared[index])
        for found, (*given, result), node_id in steps:
            self.call(found, given, result, node_id)
        return [self.get(index, "constant") for index in body.outputs]

    def _entering(self, value: Any, stored: Any) -> Any:
        if not isinstance(stored, Stored):
            return value
        self.assembly.check(value, stored)
        # An integer tensor without a tag is only asked for its size, or for a scalar.
        if value.kind != "state" and (stored.layout or stored.dtype.is_floating_point):
            value = self.assembly.cast(value, stored.dtype)
        if stored.layout and self.graph.exported.get(value.name, stored.layout) != stored.layout:
            value = self.assembly.add(REGISTRY["aten.clone.default"], [value])
        return self.assembly.tagged(value, stored)

    def first_use(self, index: int, stored: Stored, name: str) -> Value:
        if stored.data is None:
            raise Damaged("a tensor is used before it is made")
        if index in self.written:
            role = name.rpartition(".")[2]
            if "cache" in role:  # the runtime makes its own, and ignores the file's contents
                self.known[index] = self.assembly.state(replace(stored, data=None), role)
            else:
                self.known[index] = self.assembly.state(stored, "state")
        else:
            self.known[index] = self.assembly.constant(stored, name)
        return self.known[index]

    def define(self, index: int, value: Value) -> None:
        stored = self.declared[index]
        if not isinstance(stored, Stored):
            self.known[index] = value
        elif stored.data is None:
            self.known[index] = self.assembly.tagged(value, stored)
        else:
            self.assembly.assign(self.get(index, "state"), self.assembly.tagged(value, stored))


class _Method(_Scope):
    def translate(self) -> Graph:
        graph, body = self.graph, self.body
        self.occupants: dict[Any, Value] = {}
        for position, index in enumerate(body.inputs):
            stored, name = self.declared[index], self.assembly.dims.names[position]
            if isinstance(stored, Stored):
                self.define(
                    index, graph.input(name, self.assembly.dims.shapes[index], stored.dtype)
                )
            elif type(stored) is int:
                self.known[index] = graph.scalar(name)
        for call in body.calls:
            self.assembly.call = (call.id, None)
            if isinstance(call, DelegateCall):
                self.assembly.delegate = call.number
                self._delegate_call(call)
                self.assembly.delegate = None
            elif isinstance(call, ForeignCall):
                self._foreign_call(call)
            else:
                self._cpu_call(call)
        for index in body.outputs:
            result = self.get(index, "output")
            if isinstance(result, Value):
                graph.output(result)
            elif isinstance(result, int | float):
                graph.output(graph.constant(graph.unique_name("output"), torch.tensor(result)))
        return graph

    @staticmethod
    def _memory(stored: Stored) -> Any:
        return stored.place and (stored.place, stored.dtype, math.prod(stored.shape))

    def first_use(self, index: int, stored: Stored, name: str) -> Value | None:
        if source := self.occupants.get(self._memory(stored)):
            # A static view is no call: it only shares its source's place in the memory plan.
            if source.shape == stored.shape:
                return source
            return self.assembly.add(VIEW, [source, list(stored.shape)])
        if stored.place is None and stored.data is not None:
            return self.assembly.constant(stored, name)
        if stored.place is None and not stored.name:  # an empty tensor stands for a missing one
            return self.assembly.constant(replace(stored, data=_empty(stored)), name)
        self.define(index, self.assembly.state(stored, "state"))
        return self.known[index]

    def define(self, index: int, value: Value) -> None:
        stored = self.declared[index]
        self.known[index] = value
        if isinstance(stored, Stored):
            if stored.place:
                self.occupants[self._memory(stored)] = value
            for size, bound in zip(value.shape, stored.shape, strict=True):
                self.assembly.dims.learn(stored.dynamic or sizes.equal(size, bound))

    def _used_arguments(self, call: DelegateCall) -> list[int]:
        """Before 1.6, a delegate does not list an input that it never reads, though it gets it."""
        body, given = call.body, call.arguments[: -len(call.body.outputs) or None]
        if len(call.arguments) == len(body.inputs) + len(body.outputs):
            return given

        def fits(index: int, own: int) -> bool:
            ours, theirs = self.declared[index], body.values[own]
            return getattr(ours, "shape", None) == getattr(theirs, "shape", None)

        if len(given) > len(body.inputs) and given[-1] in self.known:
            choices = itertools.islice(
                itertools.combinations(given, len(body.inputs)), _MAX_CHOICES
            )
            fitting = {choice for choice in choices if all(map(fits, choice, body.inputs))}
            if len(fitting) != 1:
                raise LabError(
                    f"delegate {self.assembly.delegate} ignores some of its inputs, and the file "
                    "does not tell which. Export it with ExecuTorch 1.6 or later."
                )
            return list(fitting.pop())
        cause = _REPEATED_OUTPUT if len(given) > len(body.inputs) else _UNCLAIMED_OUTPUT
        raise LabError(
            f"delegate {self.assembly.delegate} has {len(body.inputs)} inputs and "
            f"{len(body.outputs)} outputs, and its call passes {len(call.arguments)} values, so "
            f"its output count is wrong. {cause}"
        )

    def _delegate_call(self, call: DelegateCall) -> None:
        given = [self.get(index, "constant") for index in self._used_arguments(call)]
        results = _Delegate(call.body, self.assembly).translate(given)
        outputs = call.arguments[len(call.arguments) - len(results) :]
        for index, value in zip(outputs, results, strict=True):
            stored = self.declared[index]
            self.assembly.check(value, stored)
            self.define(
                index, self.assembly.cast(value, stored.dtype) if value.is_tensor else value
            )

    def _foreign_call(self, call: ForeignCall) -> None:
        """Another back end's delegate is one node, of which only the shapes are known."""
        outputs = foreign_results(self.body, call)
        given = [self.get(index, "constant") for index in call.arguments if index not in outputs]
        specs = [Spec(self.declared[index].shape, self.declared[index].dtype) for index in outputs]

        def reference(inputs: list[torch.Tensor]) -> None:
            raise LabError(f"Only ExecuTorch can run a delegate of {call.backend}.")

        op = Op(f"{FOREIGN}{call.backend}.default", reference, shape=lambda need, inputs: specs)
        results = self.assembly.add(op, [given])
        self.assembly.name_call()
        for index, value in zip(outputs, leaves(results), strict=False):
            self.define(index, value)

    def _cpu_call(self, call: Call) -> None:
        *given, result = call.arguments
        if call.name.startswith("executorch_prim.") and self._float_arithmetic(call):
            return
        if calls.is_out_variant(call.name):
            outputs = set(self.members(result))
            while given and outputs & set(self.members(given[-1])):
                given.pop()
            if call.name == "aten.as_strided_copy.out":
                given[0] = self._in_memory_order(given[0])
            self.call(calls.functional_target(call.name), given, result)
        elif calls.is_in_place(call.name):
            self._in_place(call.name, given, result)
        else:
            self.call(calls.target(call.name), given, result)

    def _float_arithmetic(self, call: Call) -> bool:
        """Translate the call if it makes or reads a float. The file declares each as an int."""
        name, (*given, result) = call.name.split(".")[1], call.arguments
        floats = (self.is_varying_float(i) or type(self.declared[i]) is float for i in given)
        if name not in ("sym_float", "truediv", *_ROUNDINGS) and not any(floats):
            return False
        numbers = with_sizes([self.get(index, "number") for index in given])
        example = 0 if name in _ROUNDINGS else 0.0
        function = SimpleNamespace(__name__=name)
        self.known[result] = self.assembly.numbers.call(function, numbers, example)
        return True

    def _in_memory_order(self, index: int) -> int:
        """A new value with the tensor's dims as they lie in memory, which strides count."""
        stored = self.declared[index]
        if list(stored.order) == sorted(stored.order):
            return index
        source, permuted = self.get(index, "constant"), len(self.declared)
        self.declared.append(None)
        self.known[permuted] = self.assembly.add(PERMUTE, [source, list(stored.order)])
        return permuted

    def _in_place(self, name: str, given: list[int], result: int) -> None:
        written = self.get(given[0], "state")
        if name == "aten.copy_.default" and written.kind != "node":
            value = self.get(given[1], "constant")
        else:
            self.call(calls.functional_target(name), given, result)
            value = self.known[result]
        if written.kind != "node":
            self.assembly.assign(written, value)
            value = written
        for index in (given[0], result):
            self.define(index, value)


def foreign_results(body: Body, call: ForeignCall) -> list[int]:
    """The file does not count a delegate's outputs. They are what nothing has made before it."""
    made = set(body.inputs)
    for earlier in body.calls[: body.calls.index(call)]:
        made.update(earlier.arguments)
    results: list[int] = []
    for index in reversed(call.arguments):
        stored = body.values[index]
        if index in made or not isinstance(stored, Stored) or stored.data is not None:
            break
        results.insert(0, index)
    return results


def _empty(stored: Stored) -> torch.Tensor:
    if 0 not in stored.shape:
        raise Damaged("a tensor has neither contents nor a place in memory")
    return torch.empty(stored.shape, dtype=stored.dtype)
