"""A user's GLSL and its launch, as an `Op` like any other."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ..base import dtypes, sizes
from ..base.errors import LabError
from ..base.sizes import Shape, Size
from ..codegen import glsl
from ..codegen.builder import Builder
from ..codegen.dispatch import Validator
from ..codegen.views import View
from ..graph.nodes import Value
from ..measure.op_reports import Constants
from ..ops.registry import Op, OpFeatures
from . import autotune_cache, clusters, diagnosis, language
from .language import Body
from .reference import Reference, common_shape, flattened

NAMESPACE, OVERLOAD = "custom", "glsl"
STRAY = "an index lies outside a tensor that the shader stores to, or outside one of its own arrays"
_WORKGROUP_SIZES = (256, 32, 64, 128, 512, 1024)
_RESERVED = ("GLOBAL", "GROUP", "INFINITY", "LANE", "NAN", "SUBGROUP_SIZE", "TEAM", "THREAD")


@dataclass(frozen=True)
class Sizes:
    """A tensor as `threads=` and `workgroup=` see it. A dynamic dim is an expression."""

    shape: Shape

    @property
    def rows(self) -> Size:
        return sizes.product(self.shape[:-1])

    @property
    def columns(self) -> Size:
        return self.shape[-1] if self.shape else 1

    def size(self, axis: int) -> Size:
        return self.shape[axis]

    def numel(self) -> Size:
        return sizes.product(self.shape)


def _search_space(tune: object) -> dict[str, list[Any]]:
    if not isinstance(tune, Mapping):
        raise LabError(f"tune= maps names to values, as in {{'TILE': [4, 8]}}; got {tune!r}.")
    space = {}
    for name, given in tune.items():
        if not re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)*", str(name)) or name in _RESERVED:
            raise LabError(
                f"tune= cannot define {name!r}. Use capitals, and none of {', '.join(_RESERVED)}."
            )
        values = list(given) if isinstance(given, Iterable) else [given]
        if not values or not all(isinstance(value, int | float) for value in values):
            raise LabError(f"tune= needs one or more numbers for {name}; got {given!r}.")
        space[name] = list(dict.fromkeys(values))
    return space


def _accepted(tensors: Iterable[torch.Tensor]) -> tuple[frozenset[torch.dtype], ...]:
    """Shaders compute all floats alike. Any other dtype must be the example's."""
    return tuple(
        dtypes.FLOATS if tensor.is_floating_point() else dtypes.ALL & {tensor.dtype}
        for tensor in tensors
    )


class Kernel:
    def __init__(
        self,
        reference: Reference,
        body: Body,
        elementwise: bool,
        threads: Any = None,
        workgroup: Any = None,
        tune: object = None,
        outputs: Sequence[str] | str | None = None,
    ) -> None:
        self.reference, self.body, self.elementwise = reference, body, elementwise
        self.name, self.threads, self.workgroup = reference.name, threads, workgroup
        if elementwise and (threads, workgroup) != (None, None):
            raise LabError(f"{self.name}: threads= and workgroup= go with glsl=, not elementwise=.")
        default = {"THREADS": _WORKGROUP_SIZES} if workgroup is None else {}
        self.space = _search_space(tune or default)
        if workgroup is not None and "THREADS" in self.space:
            raise LabError(f"{self.name}: THREADS is the workgroup's size. Give it or workgroup=.")
        count = len(reference.results)
        usual = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
        self.outputs = [outputs] if isinstance(outputs, str) else list(outputs or usual)
        names = [*self.outputs, *reference.example, *self.space]
        plain = all(isinstance(name, str) and name.isidentifier() for name in names)
        if not plain or len(self.outputs) != count or len(set(names)) != len(names):
            raise LabError(
                f"{reference} has {count} result{'s' if count > 1 else ''}, known to its GLSL as "
                f"{self.outputs}. Each needs a name that no argument has: give outputs=(...)."
            )

    # Constants

    @property
    def variants(self) -> list[Constants]:
        choices = itertools.product(*self.space.values())
        return [dict(zip(self.space, values, strict=True)) for values in choices]

    @functools.cached_property
    def identity(self) -> str:
        """Differs whenever an edit could change which constants are right or fastest."""

        def text(setting: object) -> Any:
            code = getattr(setting, "__code__", None)
            if code is None:
                return setting
            numbers = [item for item in code.co_consts if isinstance(item, int | float)]
            return code.co_code, code.co_names, numbers

        settings = (self.reference.function, self.threads, self.workgroup)
        return repr((self.name, self.body.text, self.space, [*map(text, settings)]))

    def constants(self, device: str) -> Constants:
        """The constants that tuning chose on the device, or else the first value of each."""
        tuned, variants = autotune_cache.recall(self.identity, device), self.variants
        return variants[variants.index(tuned) if tuned in variants else 0]

    # The op

    def op(self, constants: Constants | None = None, **fields: Any) -> Op:
        reference = self.reference
        features = OpFeatures(
            _accepted(reference.example[name] for name in reference.tensors),
            _accepted(reference.results),
            supports_highdim=True,
            check=self._unsupported_reason,
        )
        tuned = self.constants if constants is None else lambda device: constants
        name = f"{NAMESPACE}.{self.name}.{OVERLOAD}"
        fields |= {"tuned": tuned, "example": reference.example}
        return Op(name, reference.function, features, self._lower, **fields)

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

    def _lower(self, build: Builder, out: Any, *args: Any) -> None:
        constants = dict(self.variants[0] if build.tuned is None else build.tuned)
        tensors, scalars = self._split(args)
        outputs = dict(zip(self.outputs, out if isinstance(out, tuple) else [out], strict=True))
        numbers = {
            name: f"{type(self.reference.scalars[name]).__name__}({glsl.literal(number)})"
            for name, number in scalars.items()
        }
        if re.search(r"subgroup[A-Z]|gl_Subgroup", self.body.code) and not build.device.subgroups:
            raise LabError("The device lacks subgroup operations. cluster_sum works without them.")
        if self.elementwise:
            self._each_element(build, tensors, outputs, numbers, constants)
        else:
            for name, (wide, flat, final) in self._framing(tensors, scalars).items():
                tensors[name] = tensors[name].broadcast(*wide).reshape(*flat).broadcast(*final)
            self._dispatch(build, tensors, outputs, scalars, numbers, constants)

    def _validator(self, build: Builder) -> Validator:
        return functools.partial(diagnosis.validate, self.body, build.device)

    def _each_element(
        self,
        build: Builder,
        tensors: Mapping[str, View],
        outputs: Mapping[str, View],
        numbers: Mapping[str, str],
        constants: Constants,
    ) -> None:
        (threads,) = self._workgroup(build, {}, constants)
        types = {name: glsl.value_type(view.dtype) for name, view in outputs.items()}
        operands = {language.variable(name): view for name, view in tensors.items()}
        for name, out in outputs.items():
            if common_shape([view.shape for view in tensors.values()]) != out.shape:
                raise LabError(
                    f"{self.reference} is not elementwise: its arguments do not broadcast to its "
                    f"result's {sizes.show_shape(out.shape)}. Give it a body with glsl=."
                )
            code = language.statement(self.body, tensors, types, name, numbers, constants)
            build.pointwise(
                out,
                code,
                operands,
                threads=threads,
                kernel=self.name,
                validate=self._validator(build),
            )

    def _dispatch(
        self,
        build: Builder,
        tensors: Mapping[str, View],
        outputs: Mapping[str, View],
        scalars: Mapping[str, Any],
        numbers: Mapping[str, str],
        constants: Constants,
    ) -> None:
        ranks = {
            name: like.dim() for name, like in zip(outputs, self.reference.results, strict=True)
        }
        shapes = {name: view.shape for name, view in tensors.items()}
        shapes |= {name: flattened(view.shape, ranks[name]) for name, view in outputs.items()}
        known = {**{name: Sizes(shape) for name, shape in shapes.items()}, **scalars, **constants}
        workgroup = self._workgroup(build, known, constants)
        known["THREADS"] = math.prod(workgroup)
        cluster_size = known.get("CLUSTER_SIZE", known.get("LANES", known["THREADS"]))
        known = {"CLUSTER_SIZE": cluster_size, "LANES": cluster_size} | known
        wanted = known[self.outputs[0]].numel() if self.threads is None else self.threads
        threads = self._launch("threads", wanted, known)
        # With no dispatch at all, nothing could show that the outputs were never written.
        least = int(any(view.numel != 0 for view in outputs.values()))
        axes = itertools.zip_longest(threads, workgroup, fillvalue=1)
        groups = [sizes.divide_up(count, size) or least for count, size in axes]
        library = clusters.library(self.body, constants, known, workgroup, build.device)
        text, bindings = language.program(self.body, shapes, outputs, numbers, constants, library)
        views = {**tensors, **outputs}
        for name, out in outputs.items():
            # Bindings that write one texture in different ways would overwrite each other.
            if out.format.is_texture and sum(tensor == name for tensor, _ in bindings.values()) > 1:
                views[name] = build.scratch(name, out.shape, out.dtype)
        reads: dict[str, View] = {}
        writes: dict[str, View] = {}
        for binding, (name, rank) in bindings.items():
            (writes if name in outputs else reads)[binding] = views[name].reshape(
                *flattened(shapes[name], rank)
            )
        build.dispatch(
            self.name,
            reads,
            writes,
            groups,
            workgroup,
            kernel=self.name,
            bytes_moved=sum(map(_bytes, views.values())),
            fault=STRAY,
            body=text,
            checked=True,
            validate=self._validator(build),
        )
        for name, out in outputs.items():
            if views[name] is not out:
                build.convert(out, views[name])

    def _workgroup(self, build: Builder, known: Mapping[str, Any], constants: Constants) -> Shape:
        """Takes THREADS out of `constants`, since the frame defines it."""
        usual = constants.pop("THREADS", min(_WORKGROUP_SIZES[0], build.device.max_threads))
        size = self._launch("workgroup", usual if self.workgroup is None else self.workgroup, known)
        if not all(isinstance(length, int) and length > 0 for length in size):
            raise LabError(f"A workgroup's size must be fixed and positive; got {size}.")
        diagnosis.check_workgroup(size, build.device)
        return size

    def _launch(self, keyword: str, setting: object, known: Mapping[str, Any]) -> Shape:
        if callable(setting):
            names = inspect.signature(setting).parameters
            if unknown := [name for name in names if name not in known]:
                raise LabError(
                    f"{keyword}= asks for {unknown[0]!r}. It can have {', '.join(known)}."
                )
            try:
                setting = setting(**{name: known[name] for name in names})
            except Exception as error:  # it is the user's code
                raise LabError(f"{keyword}= failed: {error!r}.") from error
        counts = setting if isinstance(setting, tuple | list) else [setting]
        whole = all(
            isinstance(n, int) and n >= 0 or getattr(n, "is_integer", 0) is True for n in counts
        )
        if not whole or not 1 <= len(counts) <= 3:
            raise LabError(
                f"{keyword}= must be, or return, one to three counts of threads; got {setting!r}. "
                "For example: threads=lambda out: out.numel()."
            )
        return tuple(map(sizes.simplify, counts))


def _bytes(view: View) -> Size:
    """A tensor that is broadcast is counted once."""
    elements = sizes.minimum(view.numel, sizes.product(view.format.shape))
    return elements * view.format.stored.itemsize
