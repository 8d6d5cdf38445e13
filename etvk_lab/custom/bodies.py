"""The shader bodies of `elementwise=` and `glsl=`, and the kernel that dispatches them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..base.sizes import Shape
from ..codegen import glsl
from ..codegen.accessors import Binding
from ..codegen.bodies import AccessorBody, ShaderFile, shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.listing import Listing, listing
from ..codegen.source import Frame, Shader, framed
from ..codegen.thread_order import each_broadcast
from ..codegen.user_glsl import Body
from ..codegen.views import View
from ..measure.op_reports import Constants
from . import diagnosis, language, launch
from .kernel import Kernel, Views
from .reference import common_shape, flattened

STRAY = "an index lies outside a tensor that the shader stores to, or outside one of its own arrays"


@dataclass(frozen=True, kw_only=True)
class UserBody(AccessorBody):
    """A body that reports on itself in the lines that the user wrote."""

    original: Body

    def listing(self, shader: Shader) -> Listing:
        return listing(shader.source, self.original.text)

    def validate(self, shader: Shader, device: Capabilities, vulkan: tuple[int, int]) -> None:
        diagnosis.validate(self.original, device, shader.source, vulkan)


@dataclass(frozen=True)
class UserStatement(UserBody, ShaderFile):
    """The library's pointwise shader, round a user's statement."""

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return Binding.of(name, view, written)  # storage images, as the exported files describe


@dataclass(frozen=True)
class UserProgram(UserBody):
    """A user's `main`, whose every access is checked."""

    code: str
    """What `language.program` made of the original."""

    def bind(self, name: str, view: View, written: bool) -> Binding:
        return replace(Binding.of(name, view, written), checked=True)

    def text(self, frame: Frame) -> str:
        return self.code

    def assemble(self, frame: Frame) -> Shader:
        return _assembled(self.code, frame)


@functools.lru_cache(maxsize=256)
def _assembled(code: str, frame: Frame) -> Shader:
    # Any use of subgroups may count on their size.
    return replace(framed(code, frame, {}, pin_if="subgroup|Subgroup"), robust=True)


def _cluster_library(size: object, workgroup: Shape, device: Capabilities) -> str:
    threads = math.prod(workgroup)
    if not isinstance(size, int) or size < 1 or size & (size - 1) or threads % size:
        raise LabError(
            f"CLUSTER_SIZE must be a power of two that divides {threads} threads; got {size}."
        )
    return shader_file("include/cluster", CLUSTER_SIZE=size).text(Frame((), workgroup, device))


class GlslKernel(Kernel):
    def _literals(self, scalars: Mapping[str, Any]) -> dict[str, str]:
        return {
            name: f"{type(self.reference.scalars[name]).__name__}({glsl.literal(number)})"
            for name, number in scalars.items()
        }

    def _each_element(
        self, build: Builder, views: Views, numbers: Mapping[str, str], constants: Constants
    ) -> None:
        tensors = {name: views[name] for name in self.reference.tensors}
        (threads,) = self._workgroup(build, {}, constants)
        changed = {name: tensors[name] for name in self.reference.mutates}
        if len(changed) > 1:  # each dispatch must see the others' old contents
            changed = {
                name: build.scratch(name, view.shape, view.dtype) for name, view in changed.items()
            }
        outputs = {name: views[name] for name in self.outputs} | changed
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
        self, build: Builder, views: Views, scalars: Mapping[str, Any], constants: Constants
    ) -> None:
        if re.search(r"subgroup[A-Z]|gl_Subgroup", self.body.code) and not build.device.subgroups:
            raise LabError("The device lacks subgroup operations. cluster_sum works without them.")
        if self.elementwise:
            self._each_element(build, views, self._literals(scalars), constants)
            return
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
        body = UserProgram(self.name, text, original=self.body)
        build.dispatch(body, reads, writes, groups, workgroup, report)
        for name in self.outputs:
            if used[name] is not views[name]:
                build.convert(views[name], used[name])
