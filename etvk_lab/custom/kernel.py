"""A user's GLSL and its launch, as an `Op` like any other."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy
import torch

from ..base import dtypes, sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..base.options import PRECISIONS, STORAGES, Layout, Options, Packing
from ..base.sizes import Shape, Size
from ..codegen import glsl
from ..codegen.accessors import Binding
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder, is_constant
from ..codegen.dispatch import Report
from ..codegen.source import Frame
from ..codegen.thread_order import each_broadcast
from ..codegen.user_glsl import Body
from ..codegen.views import View
from ..gpu.device import open_device
from ..graph.inference import infer
from ..graph.nodes import Value, leaves
from ..measure.op_reports import Constants
from ..ops.registry import Need, Op, OpFeatures
from . import autotune_cache, diagnosis, language, launch, operands
from .bodies import UserProgram, UserStatement
from .operands import DoesNotFit
from .reference import Arguments, Reference, common_shape, flattened

NAMESPACE, OVERLOAD = "custom", "glsl"
STRAY = "an index lies outside a tensor that the shader stores to, or outside one of its own arrays"
_WORKGROUP_SIZES = (256, 32, 64, 128, 512, 1024)
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16}


def _accepted(tensors: Iterable[torch.Tensor], code: str) -> tuple[frozenset[torch.dtype], ...]:
    """Shaders compute all floats alike. Any other dtype must be the example's."""
    # In the raw arrays, a bfloat16 is an integer that holds its bits.
    raw = re.search(r"\w_(data4?|words)\b", code)
    floats = dtypes.FLOATS - {torch.bfloat16} if raw else dtypes.FLOATS
    return tuple(
        floats if tensor.is_floating_point() else dtypes.ALL & {tensor.dtype} for tensor in tensors
    )


def _cluster_library(size: object, workgroup: Shape, device: Capabilities) -> str:
    threads = math.prod(workgroup)
    if not isinstance(size, int) or size < 1 or size & (size - 1) or threads % size:
        raise LabError(
            f"CLUSTER_SIZE must be a power of two that divides {threads} threads; got {size}."
        )
    return shader_file("include/cluster", CLUSTER_SIZE=size).text(Frame((), workgroup, device))


def _shape_at_start(op: Op, need: Need, *arguments: Any) -> Any:
    """An op that writes in place has its shapes inferred as if each scalar were 0.

    Its scalars are positions, and inference would try them at values past the end of a cache.
    """

    def at_start(argument: object) -> Any:
        scalars = (s for s in sizes.symbols_in(argument) if not isinstance(s, sizes.Dim))
        start = {scalar: max(scalar.min, 0) for scalar in scalars}
        return sizes.substitute(argument, start) if start else argument

    named = zip(op.signature.parameters, map(at_start, arguments), strict=True)
    results, conditions = infer(op, dict(named))
    for condition, message in conditions:
        need(condition, message)
    return results


@dataclass(frozen=True)
class Lowering:
    """An op's `lower`: its kernel, with all that could change after a compile held as it is."""

    kernel: Kernel
    constants: Constants
    only_in: str | None = None
    """The one layout that the constants are for, if they are wrong in some other."""

    def __call__(self, build: Builder, out: Any, *arguments: Any) -> None:
        constants = self.constants
        if self.only_in:
            forms = [own.format for own in leaves((out, arguments)) if isinstance(own, View)]
            first = forms[0]
            actual = replace(
                build.options, storage=first.storage, packing=first.packing, precision=None
            )
            if self.kernel.layout(actual, (form.stored for form in forms)) != self.only_in:
                constants = self.kernel.variants[0]
        self.kernel.lower(build, dict(constants), out, arguments)


class Kernel:
    packing: Packing | Literal["auto"] = "auto"
    """The packed dim that needs no conversion, if the shader has one."""

    def __init__(
        self,
        reference: Reference,
        body: Body,
        elementwise: bool,
        threads: Any = None,
        workgroup: Any = None,
        tune: object = None,
        outputs: Sequence[str] | str | None = None,
        storages: object = None,
        precisions: object = None,
        prepack: object = None,
    ) -> None:
        self.storages = operands.subset("storages=", storages, STORAGES)
        self.precisions = operands.subset("precisions=", precisions, PRECISIONS)
        self.prepack = {} if prepack is None else operands.checked_prepack(prepack, reference)
        self.reference, self.body, self.elementwise = reference, body, elementwise
        self.name, self.threads, self.workgroup = reference.name, threads, workgroup
        if elementwise and (threads, workgroup) != (None, None):
            raise LabError(f"{self.name}: threads= and workgroup= go with glsl=, not elementwise=.")
        if elementwise and self.prepack:
            raise LabError(f"{self.name}: prepack= goes with glsl= or template=, not elementwise=.")
        default = {"THREADS": _WORKGROUP_SIZES} if workgroup is None else {}
        self.space = launch.search_space(tune or default)
        if workgroup is not None and "THREADS" in self.space:
            raise LabError(f"{self.name}: THREADS is the workgroup's size. Give it or workgroup=.")
        count = reference.returned
        usual = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
        self.outputs = [outputs] if isinstance(outputs, str) else list(outputs or usual)
        names = [*self.outputs, *reference.example, *self.space]
        plain = all(isinstance(name, str) and name.isidentifier() for name in names)
        if not plain or len(self.outputs) != count or len(set(names)) != len(names):
            raise LabError(
                f"{reference} has {count} result{'s' if count > 1 else ''}, known to its GLSL as "
                f"{self.outputs}. Each needs a name that no argument has: give outputs=(...)."
            )
        self.outputs += reference.mutates

    def inputs(self, arguments: Arguments) -> list[torch.Tensor]:
        """The tensors that a call passes. A weight that is prepacked is part of the graph."""
        return [arguments[name] for name in self.reference.tensors if name not in self.prepack]

    # Layouts

    def fitted(self, options: Options) -> Options:
        """The nearest options under which the op runs with no conversion."""
        storage, weights = options.storage, options.weight_storage
        if len(self.storages) == 1:
            storage = weights = self.storages[0]
        halves = "fp16" in self.precisions and (options.precision or "fp32" not in self.precisions)
        return replace(
            options,
            storage=storage,
            weight_storage=weights if self.prepack else "buffer",
            packing=self.packing if options.packing == "auto" else options.packing,
            precision="fp16" if halves else None,
        )

    def layout(self, options: Options, held: Iterable[object]) -> str:
        """The name of the layout in which it runs, on tensors of the dtypes `held`."""
        halves = options.precision or torch.float16 in held
        return operands.layout_name(
            self.fitted(replace(options, precision="fp16" if halves else None))
        )

    # Constants

    @property
    def variants(self) -> list[Constants]:
        choices = itertools.product(*self.space.values())
        return [dict(zip(self.space, values, strict=True)) for values in choices]

    def _fingerprint(self) -> Sequence[object]:
        return ()

    @property
    def identity(self) -> str:
        """Differs whenever an edit could change which constants are right or fastest."""

        def text(setting: object) -> Any:
            code = getattr(setting, "__code__", None)
            if code is None:
                return setting
            numbers = [item for item in code.co_consts if isinstance(item, int | float)]
            return code.co_code, code.co_names, numbers

        launched = (self.threads, self.workgroup, *self.prepack.values(), *self._fingerprint())
        settings = (self.reference.function, *launched)
        # Tuning checked the constants only for what the op then took.
        taken = (self.storages, self.precisions, self.reference.values)
        return repr((self.name, self.body.text, self.space, taken, [*map(text, settings)]))

    def tuned(self, device: str) -> tuple[Constants, str | None]:
        """The constants that tuning chose on the device, or else the first value of each.

        With them comes the one layout that they are for, if they are wrong in some other.
        """
        stored, variants = autotune_cache.recall(self.identity, device), self.variants
        chosen = dict(stored) if isinstance(stored, dict) else {}
        only_in = chosen.pop("only_in", None)
        return variants[variants.index(chosen) if chosen in variants else 0], only_in

    def constants(self, options: Options, arguments: Arguments) -> Constants:
        constants, only_in = self.tuned(open_device(options.device).adapter.label)
        held = (arguments[name].dtype for name in self.reference.tensors)
        return constants if only_in in (None, self.layout(options, held)) else self.variants[0]

    # The op

    def op(self, constants: Constants | None = None, **fields: Any) -> Op:
        reference = self.reference
        features = OpFeatures(
            _accepted((reference.example[name] for name in reference.tensors), self.body.code),
            _accepted(reference.results[: reference.returned], self.body.code),
            input_storage=frozenset(self.storages),
            output_storage=frozenset(self.storages),
            precisions=frozenset(self.precisions),
            supports_highdim=True,
            check=self._unsupported_reason,
        )

        def tuned(device: str) -> Lowering:
            chosen = self.tuned(device) if constants is None else (constants, None)
            return Lowering(self._as_now(), *chosen)

        name = f"{NAMESPACE}.{self.name}.{OVERLOAD}"
        fields |= {"tuned": tuned, "example": reference.example, "mutates": reference.mutates}
        op = Op(name, reference.function, features, Lowering(self, self.variants[0]), **fields)
        if reference.mutates and op.shape is None:
            op.shape = functools.partial(_shape_at_start, replace(op))
        return op

    def _as_now(self) -> Kernel:
        """The kernel with its files read, if it has any, so that a program sees no later edit."""
        return self

    def _split(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        named = dict(zip(self.reference.signature.parameters, arguments, strict=True))
        scalars = {name: named.pop(name) for name in self.reference.scalars}
        return named, scalars

    def _framing(self, tensors: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        shapes = tuple(tensor.shape for tensor in tensors.values())
        return self.reference.framing(shapes, tuple(scalars.values()))

    def _unsupported_reason(self, *arguments: Any) -> str | None:
        tensors, scalars = self._split(arguments)
        for name, argument in (tensors | scalars).items():
            kind = type(self.reference.example[name])
            allowed: Any = int | sympy.Expr | (float if kind is float else int)
            if not isinstance(argument, Value if name in tensors else allowed):
                return f"{name} is {argument!r}; allowed: a {kind.__name__}, as in the example"
        if self.elementwise or self._framing(tensors, scalars):
            return None
        ranks = ", ".join(str(self.reference.example[name].dim()) for name in tensors)
        return (
            f"its GLSL is written for tensors of rank {ranks}, and these cannot be seen so without "
            "changing the result; give custom_op an example= of their ranks"
        )

    def lower(self, build: Builder, constants: Constants, out: Any, args: Sequence[Any]) -> None:
        tensors, scalars = self._split(args)
        results = dict(zip(self.outputs, out if isinstance(out, tuple) else [out], strict=False))
        if re.search(r"subgroup[A-Z]|gl_Subgroup", self.body.code) and not build.device.subgroups:
            raise LabError("The device lacks subgroup operations. cluster_sum works without them.")
        given = tensors | results
        for name, view in given.items():
            if view.format.storage not in self.storages and not is_constant(view) and view.numel:
                raise DoesNotFit(
                    f"storages= asks for a texture, and {name!r} is {view.tensor.note}."
                )
        floats = _FLOATS[self.precisions[0]] if len(self.precisions) == 1 else None
        views = {
            name: view
            if name in self.prepack
            else operands.in_precision(build, name, view, floats, name in tensors)
            for name, view in given.items()
        }
        tensors, results = ({name: views[name] for name in group} for group in (tensors, results))
        if self.elementwise:
            self._each_element(build, tensors, results, self._literals(scalars), constants)
        else:
            for name, (wide, flat, final) in self._framing(tensors, scalars).items():
                tensors[name] = tensors[name].broadcast(*wide).reshape(*flat).broadcast(*final)
            layout = Layout(self.fitted(build.options).weight_storage)
            for name, pack in self.prepack.items():
                tensors[name] = operands.prepacked(build, name, tensors[name], pack, layout, floats)
            self._dispatch(build, tensors | results, scalars, constants)
        for name in self.outputs:
            if views[name] is not given[name]:
                operands.transfer(build, given[name], views[name])

    def _literals(self, scalars: Mapping[str, Any]) -> dict[str, str]:
        return {
            name: f"{type(self.reference.scalars[name]).__name__}({glsl.literal(number)})"
            for name, number in scalars.items()
        }

    def _each_element(
        self,
        build: Builder,
        tensors: Mapping[str, View],
        outputs: Mapping[str, View],
        numbers: Mapping[str, str],
        constants: Constants,
    ) -> None:
        (threads,) = self._workgroup(build, {}, constants)
        changed = {name: tensors[name] for name in self.reference.mutates}
        if len(changed) > 1:  # each dispatch must see the others' old contents
            changed = {
                name: build.scratch(name, view.shape, view.dtype) for name, view in changed.items()
            }
        outputs = {**outputs, **changed}
        types = {name: glsl.value_type(view.dtype) for name, view in outputs.items()}
        variables = {language.variable(name): view for name, view in tensors.items()}
        for name, out in outputs.items():
            if common_shape([view.shape for view in tensors.values()]) != out.shape:
                raise LabError(
                    f"{self.reference} is not elementwise: its arguments do not broadcast to its "
                    f"result's {sizes.show_shape(out.shape)}. Give it a body with glsl=."
                )
            code = language.statement(self.body, tensors, types, name, numbers, constants)
            body = UserStatement("pointwise", original=self.body).with_constants(statement=code)
            report = Report(kernel=self.name, flops=out.numel)
            each_broadcast(build, body, variables, out, report, threads)
        for name, view in changed.items():
            if view is not tensors[name]:
                build.convert(tensors[name], view)

    def _dispatch(
        self,
        build: Builder,
        views: Mapping[str, View],
        scalars: Mapping[str, Any],
        constants: Constants,
    ) -> None:
        shapes = self._shapes(views)
        known = launch.known(shapes, scalars, constants)
        workgroup = self._workgroup(build, known, constants)
        groups = self._groups(known, workgroup, views)
        library = ""
        if self.body.uses_clusters(constants):
            constants["CLUSTER_SIZE"] = known["CLUSTER_SIZE"]
            library = _cluster_library(known["CLUSTER_SIZE"], workgroup, build.device)
        text, bindings = language.program(
            self.body, shapes, self.outputs, self._literals(scalars), constants, library
        )

        def seen(view: View, binding: str) -> View:
            name, rank = bindings[binding]
            return view.reshape(*flattened(shapes[name], rank))

        used = dict(views)
        for name in (name for name in self.outputs if views[name].format.is_texture):
            out, own = views[name], [key for key in bindings if bindings[key][0] == name]
            # Bindings that write one texture in different ways would overwrite each other. And
            # the buffer that takes single elements must start with what is written in place.
            in_place = name in self.reference.mutates
            served = Binding.of(own[0], seen(out, own[0]), True).serves(text)
            if len(own) > 1 or (in_place and not served):
                exact = out.format.stored == torch.float32
                used[name] = build.scratch(name, out.shape, out.dtype, exact=exact)
                if in_place:
                    build.convert(used[name], out)
        reads: dict[str, View] = {}
        writes: dict[str, View] = {}
        for binding, (name, _) in bindings.items():
            (writes if name in self.outputs else reads)[binding] = seen(used[name], binding)
        report = Report(kernel=self.name, bytes_moved=self._bytes_moved(used), fault=STRAY)
        body = UserProgram(self.name, text, self.body)
        build.dispatch(body, reads, writes, groups, workgroup, report)
        for name in self.outputs:
            if used[name] is not views[name]:
                build.convert(views[name], used[name])

    def _bytes_moved(self, views: Mapping[str, View]) -> Size:
        """Of a tensor that is written in place, as a cache is, no more than the largest other."""
        counts = {name: _bytes(view) for name, view in views.items()}
        changed = [counts.pop(name) for name in self.reference.mutates]
        if not counts:
            return 2 * sum(changed)
        largest = max(counts.values(), key=sizes.largest)
        return sum(counts.values()) + sum(sizes.minimum(count, largest) for count in changed)

    # The launch

    def _shapes(self, views: Mapping[str, View]) -> dict[str, Shape]:
        """The shapes that the body sees. The inputs' views have theirs already."""
        shapes = {name: view.shape for name, view in views.items()}
        for name, like in zip(self.outputs, self.reference.results, strict=True):
            shapes[name] = flattened(shapes[name], like.dim())
        return shapes

    def _workgroup(self, build: Builder, known: Mapping[str, Any], constants: Constants) -> Shape:
        size = self.workgroup_size(known, constants, build.device.max_threads)
        diagnosis.check_workgroup(size, build.device)
        return size

    def workgroup_size(self, known: Mapping[str, Any], constants: Constants, most: int) -> Shape:
        """Takes THREADS out of `constants`, since the frame defines it."""
        usual = constants.pop("THREADS", min(_WORKGROUP_SIZES[0], most))
        size = launch.counts(
            "workgroup=", usual if self.workgroup is None else self.workgroup, known
        )
        if not all(isinstance(length, int) and length > 0 for length in size):
            raise LabError(f"A workgroup's size must be fixed and positive; got {size}.")
        return size

    def thread_counts(self, known: launch.Known, workgroup: Shape) -> Shape:
        """Adds to `known` the names that follow from the workgroup."""
        known["THREADS"] = math.prod(workgroup)
        known.setdefault("CLUSTER_SIZE", known["THREADS"])
        wanted = known[self.outputs[0]].numel() if self.threads is None else self.threads
        return launch.counts("threads=", wanted, known)

    def _groups(self, known: launch.Known, workgroup: Shape, views: Mapping[str, View]) -> Shape:
        # With no dispatch at all, nothing could show that the outputs were never written.
        least = int(any(views[name].numel != 0 for name in self.outputs))
        axes = itertools.zip_longest(self.thread_counts(known, workgroup), workgroup, fillvalue=1)
        return tuple(sizes.divide_up(count, size) or least for count, size in axes)


def _bytes(view: View) -> Size:
    """A tensor that is broadcast is counted once."""
    elements = sizes.minimum(view.numel, sizes.product(view.format.shape))
    return elements * view.format.stored.itemsize
