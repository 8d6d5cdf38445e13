"""A user's shader and its launch, as an `Op` like any other."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy
import torch

from ..base import dtypes, sizes
from ..base.errors import DoesNotFit, LabError
from ..base.options import PRECISIONS, STORAGES, Layout, Options, Packing
from ..base.sizes import Shape, Size
from ..codegen.builder import Builder, is_constant
from ..codegen.user_glsl import Body
from ..codegen.views import View
from ..gpu.device import open_device
from ..graph.inference import infer
from ..graph.nodes import Value, leaves
from ..measure.op_reports import Constants
from ..ops.registry import Need, Op, OpFeatures
from . import autotune_cache, diagnosis, launch, operands
from .reference import Arguments, Reference, flattened

Views = Mapping[str, View]
NAMESPACE, OVERLOAD = "custom", "glsl"
_WORKGROUP_SIZES = (256, 32, 64, 128, 512, 1024)
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16}


def _accepted(tensors: Iterable[torch.Tensor]) -> tuple[frozenset[torch.dtype], ...]:
    """Shaders compute all floats alike. Any other dtype must be the example's."""
    return tuple(
        dtypes.FLOATS if x.is_floating_point() else dtypes.ALL & {x.dtype} for x in tensors
    )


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


class Kernel(ABC):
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

        settings = [self.reference.function, self.threads, self.workgroup, *self._fingerprint()]
        taken = (self.storages, self.precisions, self.reference.values)
        if taken != (STORAGES, PRECISIONS, None):  # tuning checked the constants only for those
            settings.append(taken)
        settings += self.prepack.values()
        return repr((self.name, self.body.text, self.space, [*map(text, settings)]))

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
            _accepted(reference.example[name] for name in reference.tensors),
            _accepted(reference.results[: reference.returned]),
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
        given, views = tensors | results, {}
        floats = _FLOATS[self.precisions[0]] if len(self.precisions) == 1 else None
        framing = {} if self.elementwise else self._framing(tensors, scalars)
        for name, view in given.items():
            if view.format.storage not in self.storages and not is_constant(view) and view.numel:
                raise DoesNotFit(f"storages= asks for a texture; {name!r} is {view.tensor.note}.")
            if name not in self.prepack:
                view = operands.in_precision(build, name, view, floats, name in tensors)
            views[name] = view
        framed = dict(views)
        for name, (wide, flat, final) in framing.items():
            framed[name] = views[name].broadcast(*wide).reshape(*flat).broadcast(*final)
        for name, pack in self.prepack.items():
            layout = Layout(self.fitted(build.options).weight_storage)
            framed[name] = operands.prepacked(build, name, framed[name], pack, layout, floats)
        self._dispatch(build, framed, scalars, constants)
        for name in self.outputs:
            if views[name] is not given[name]:
                operands.transfer(build, given[name], views[name])

    @abstractmethod
    def _dispatch(
        self, build: Builder, views: Views, scalars: Mapping[str, Any], constants: Constants
    ) -> None:
        """Run the shader on the op's tensors and results, by name."""

    def _bytes_moved(self, views: Views) -> Size:
        """Of a tensor that is written in place, as a cache is, no more than the largest other."""
        counts = {name: _bytes(view) for name, view in views.items()}
        changed = [counts.pop(name) for name in self.reference.mutates]
        if not counts:
            return 2 * sum(changed)
        largest = max(counts.values(), key=sizes.largest)
        return sum(counts.values()) + sum(sizes.minimum(count, largest) for count in changed)

    # The launch

    def _shapes(self, views: Views) -> dict[str, Shape]:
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

    def _groups(self, known: launch.Known, workgroup: Shape, views: Views) -> Shape:
        # With no dispatch at all, nothing could show that the outputs were never written.
        least = int(any(views[name].numel != 0 for name in self.outputs))
        axes = itertools.zip_longest(self.thread_counts(known, workgroup), workgroup, fillvalue=1)
        return tuple(sizes.divide_up(count, size) or least for count, size in axes)


def _bytes(view: View) -> Size:
    """A tensor that is broadcast is counted once."""
    elements = sizes.minimum(view.numel, sizes.product(view.format.shape))
    return elements * view.format.stored.itemsize
