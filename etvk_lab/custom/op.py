"""`custom_op`, and the object that it makes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base.display_hook import interactive_shell
from ..base.errors import LabError, check_choice, suggest
from ..base.files import Location, user_path
from ..base.options import OPTION_NAMES, Options, Packing, Precision, Storage
from ..codegen.user_glsl import Body
from ..compiler.passes import CUSTOM_RULES, chosen_rules
from ..etvk.ops.description import etvk_name
from ..gpu.shaderc import ShaderError
from ..measure.accesses import Accesses, accesses
from ..measure.op_reports import Comparison, Constants, Tuning, Verification
from ..ops.registry import Op, register_custom, remove_custom
from ..runtime.messages import printing_once
from .bodies import GlslKernel
from .compare import compare
from .export import dispatches, variant_files
from .export_folder import write_files
from .exported_template import etvk_files
from .fusing import fusion_rule
from .kernel import NAMESPACE, OVERLOAD, Kernel
from .operands import Prepack
from .reference import Reference
from .template_kernel import TemplateKernel, find_template
from .torch_op import define_in, exported_op
from .trials import Request, running
from .tuner import tune
from .verify import verify

_DEFINED: dict[str, CustomOp] = {}


class Source(str):
    """GLSL that a notebook shows as code."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class CustomOp:
    """A PyTorch function with a shader. Calling it runs the function.

    Its methods take the function's arguments, or none for the example's. Further keywords are
    options of `lab.compile`, such as `storage=`, and tunable constants, such as `TILE=8`.
    """

    def __init__(self, kernel: Kernel, settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, kernel.reference.function)
        self.name, self.function = kernel.name, kernel.reference.function
        self.definition: Op = kernel.op()
        self.settings = dict(settings)
        """The keywords that `%%glsl` keeps when it gives the op another body."""
        self.storages, self.precisions = kernel.storages, kernel.precisions
        self.prepack = kernel.prepack
        self._kernel, self._reference = kernel, kernel.reference
        self._etvk_name = etvk_name(self.name)
        self._in_graphs = [self.definition]
        self._library: torch.library.Library | None = None

    def _register(self) -> None:
        if self.name == "builtin" or self.name in (rule.name for rule in chosen_rules(True)):
            raise LabError(f"{self.name!r} already means something to fuse=. Rename the function.")
        if old := _DEFINED.get(self.name):
            old.remove()
            self._etvk_name = old._etvk_name
            # Graphs that hold the op get its new shader, unless it now means something else.
            if self._reference.is_same_code(old._reference):
                for op in old._in_graphs:
                    op.lower, op.features = self.definition.lower, self.definition.features
                    op.tuned = self.definition.tuned
                self._in_graphs += old._in_graphs
                old.definition = old._kernel.op()
        _DEFINED[self.name] = self
        register_custom(self.definition, f"et_vk.{self._etvk_name}.default")
        CUSTOM_RULES[self.name] = fusion_rule(self._reference, self.definition, self.prepack)

    def _check_syntax(self) -> None:
        try:
            self.source()
        except ShaderError:
            raise
        except LabError:
            pass  # other arguments or constants may suit the device

    def remove(self) -> None:
        """Forget the op's name and its rule. Graphs and programs that hold it still work."""
        if _DEFINED.get(self.name) is self:
            del _DEFINED[self.name], CUSTOM_RULES[self.name]
            remove_custom(self.definition)
        if self._library:
            self._library._destroy()
            self._library = None

    def __repr__(self) -> str:
        return f"<custom op {self._reference} -> {', '.join(self._kernel.outputs)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_exporting() or _DEFINED.get(self.name) is not self:
            return self.function(*args, **kwargs)
        bound = self._reference.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        result = self._torch_op()(*bound.args, **bound.kwargs)
        return (
            result if self._reference.returned else self._reference.returned_again(bound.arguments)
        )

    def _torch_op(self) -> Any:
        if exported := exported_op(self._reference, self._etvk_name):
            return exported
        if self._library is None:
            self._library = torch.library.Library(NAMESPACE, "FRAGMENT")
            define_in(self._library, self._reference)
        return getattr(getattr(getattr(torch.ops, NAMESPACE), self.name), OVERLOAD)

    def _request(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Request:
        groups = (self._reference.example, self._kernel.space, OPTION_NAMES)
        rest = dict(keywords)
        named, fixed, chosen = ({k: rest.pop(k) for k in group if k in rest} for group in groups)
        if rest:
            key = next(iter(rest))
            known = [name for group in groups for name in group]
            raise LabError(f"{self.name} has no argument or option {key!r}.{suggest(key, known)}")
        for key, value in fixed.items():
            if not isinstance(value, int | float):
                raise LabError(f"The constant {key} must be a number; got {value!r}.")
        options = self._kernel.fitted(Options.from_keywords({**chosen, "fuse": False}))
        arguments = self._reference.bind(args, named)
        constants = self._kernel.constants(options, arguments) | fixed
        return Request(self._kernel, constants, arguments, options)

    @property
    def constants(self) -> Constants:
        """The tunable constants' values on the default device."""
        return self._request((), {}).constants

    def verify(self, /, *args: Any, **keywords: Any) -> Verification:
        """Check the shader at awkward shapes, in every layout, and on any arguments given."""
        kernel, constants, arguments, _ = request = self._request(args, keywords)
        fixed = {name: constants[name] for name in constants if name in keywords}
        trials = [
            replace(trial, constants=kernel.constants(trial.options, arguments) | fixed)
            for trial in request.trials(every_layout=True)
        ]
        return verify(kernel, constants, trials)

    @printing_once()
    def compare(
        self,
        /,
        *args: Any,
        against: CustomOp | None = None,
        runner: Location | None = None,
        adb: bool | str | None = None,
        **keywords: Any,
    ) -> Comparison:
        """Verify the op in one layout, and if it is right, time it beside the function's own ops.

        against: another op for the same arguments, such as the original of an edit, to time too.
        runner, adb: as for `lab.native`, to add ET-VK's times.
        """
        if not isinstance(against, CustomOp | None):
            raise LabError(f"against= takes another custom op; got {type(against).__name__}.")
        own, other = self._request(args, keywords), None
        if against:
            options = {
                key: keywords[key]
                for key in keywords.keys() - own.arguments.keys()
                if key in OPTION_NAMES
            }
            named = zip(against._reference.example, own.arguments.values(), strict=False)
            if len(own.arguments) > len(against._reference.example):
                raise LabError(
                    f"{against._reference} cannot take the arguments of {self._reference}."
                )
            other = against._request((), dict(named) | options)
        return compare(own, other, runner, adb, exported_op(self._reference, self._etvk_name))

    @printing_once()
    def tune(self, /, *args: Any, progress: bool = True, **keywords: Any) -> Tuning:
        """Time every variant that is right, and use the fastest on this device from now on."""
        if unexpected := keywords.keys() & self._kernel.space.keys():
            key = next(iter(unexpected))
            raise LabError(f"tune searches {key} itself. To fix it, give tune= one value for it.")
        return tune(self._request(args, keywords), progress)

    def accesses(self, /, *args: Any, lanes: int = 32, **keywords: Any) -> Accesses:
        """Count the shader's memory requests, line by line, as `Program.accesses` does."""
        request = self._request(args, keywords)
        with running(request.graph(), request.options) as executor:
            return accesses(executor, request.inputs, lanes, self._kernel.outputs)

    def source(self, /, *args: Any, **keywords: Any) -> str:
        """The whole shader, with its generated bindings and accessors."""
        found, _ = dispatches(self._request(args, keywords))
        return Source("\n".join(dispatch.shader.source for dispatch in found))

    def export(
        self,
        folder: str | os.PathLike[str],
        /,
        *args: Any,
        format: str = "vulkan",
        name: str | None = None,
        overwrite: bool = False,
        **keywords: Any,
    ) -> list[Path]:
        """Write the op's files, and give their paths.

        format: "vulkan" for one variant's GLSL, SPIR-V, binding table and test vectors; "etvk" for
            all that makes it an op of ET-VK, laid out as ExecuTorch's source is.
        name: the op's name in ET-VK, and its files'. By default the function's, after "custom_".
        overwrite: whether to replace files that no export wrote, or that changed since one did.
        """
        if not isinstance(folder, str | os.PathLike):
            raise LabError(f"export takes a folder first; got {type(folder).__name__}.")
        check_choice("format", format, ("vulkan", "etvk"))
        if name is not None and format != "etvk":
            raise LabError('name= goes with format="etvk".')
        check_choice("value of overwrite=", overwrite, (False, True))
        if isinstance(self._kernel, TemplateKernel):
            raise LabError(
                f"{self.name} has nothing to export: {self._kernel.path.name} is in ET-VK's format "
                "already. source() gives a variant's whole GLSL."
            )
        path, request = user_path(folder), self._request(args, keywords)
        if format == "vulkan":
            return write_files(path, variant_files(request), overwrite)
        written = write_files(path, etvk_files(request, name), overwrite)
        self._etvk_name = name or etvk_name(self.name)
        if _DEFINED.get(self.name) is self:  # so that a .pte which calls it can be loaded
            register_custom(self.definition, f"et_vk.{self._etvk_name}.default")
        return written


def define(function: Any, body: Body, elementwise: bool, **settings: Any) -> CustomOp:
    """An op that nothing knows by name until it is registered."""
    reference, launch = _reference_and_launch(function, settings)
    return CustomOp(GlslKernel(reference, body, elementwise, **launch), settings)


def _reference_and_launch(
    function: Any, settings: Mapping[str, Any]
) -> tuple[Reference, dict[str, Any]]:
    launch = dict(settings)
    own = (launch.pop(key, None) for key in ("example", "mutates", "values"))
    return Reference(function, *own), launch


def custom_op(
    function: None = None,
    /,
    *,
    elementwise: str | None = None,
    glsl: str | None = None,
    threads: Any = None,
    workgroup: Any = None,
    tune: Mapping[str, Any] | None = None,
    example: Sequence[Any] | None = None,
    outputs: Sequence[str] | None = None,
    mutates: str | Sequence[str] | None = None,
    template: str | os.PathLike[str] | None = None,
    bind: Mapping[str, Any] | None = None,
    variant: str | None = None,
    packing: Packing | None = None,
    prepack: Prepack | None = None,
    storages: Storage | Collection[Storage] | None = None,
    precisions: Precision | Collection[Precision] | None = None,
    values: tuple[float, float] | None = None,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Give a PyTorch function a shader. The function is its reference, shape rule and pattern.

    elementwise: statements that set `out` from the arguments, by name.
    glsl: the statements of `main`, or a shader with its own, over `x_load` and `out_store`.
    threads: how many to launch, along one to three axes; by default, one for each output element.
        A function gets the tensors, numbers and constants that its parameters name.
    workgroup: the same for one workgroup; by default THREADS, which is 256 unless it is tuned.
    tune: the values that each constant may take. The first holds until `.tune()` finds a better.
    example: arguments that suit the function; by default, small 2-D floats.
    outputs: the results' names in GLSL; by default `out`, or `out0`, `out1` and so on.
    mutates: the arguments that the function and the shader write in place.
    prepack: for a constant, the function that packs it at compile time. The shader sees the result.
    storages: those of "buffer" and "texture" that the shader is meant for; by default both.
    precisions: the same for "fp32" and "fp16".
    values: the least and the greatest float that it is meant for, and is verified on.
    template: instead of GLSL, the path of a shader template in ET-VK's format.
    bind: an argument's name, a number or a function, for each name that does not bind itself.
    variant: the template's variant, or the stem of several; by default dtype and storage choose.
    packing: the packed dim that the template expects; by default "width".
    """
    texts = [text for text in (elementwise, glsl) if text is not None]
    one_body = len(texts) + (template is not None) == 1
    if function is not None or not one_body or not all(isinstance(text, str) for text in texts):
        raise LabError(
            'custom_op needs one string of GLSL: either elementwise="out = x * y;" or glsl="...". '
            'Or it needs one file of it: template="scale.glsl".'
        )
    if texts and (bind, variant, packing) != (None, None, None):
        raise LabError("bind=, variant= and packing= go with template=.")
    settings = {
        "threads": threads,
        "workgroup": workgroup,
        "tune": tune,
        "example": example,
        "outputs": outputs,
        "mutates": mutates,
        "prepack": prepack,
        "storages": storages,
        "precisions": precisions,
        "values": values,
    }

    def decorate(function: Any) -> CustomOp:
        function = function.function if isinstance(function, CustomOp) else function
        if texts:
            op = define(
                function, Body.near(texts[0], function), elementwise is not None, **settings
            )
        else:
            reference, launch = _reference_and_launch(function, settings)
            path = find_template(template, reference)
            kernel = TemplateKernel(reference, path, bind, variant, packing or "width", **launch)
            op = CustomOp(kernel, settings)
        if op.name in _DEFINED and interactive_shell():
            op._check_syntax()  # the session outlives a typo, so the op that works must too
        op._register()
        return op

    return decorate
