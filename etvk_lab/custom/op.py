"""`custom_op`, and the object that it makes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..base.errors import LabError, suggest
from ..base.files import user_path
from ..base.options import OPTION_NAMES, Options
from ..compiler.passes import CUSTOM_RULES, chosen_rules
from ..gpu.device import open_device
from ..gpu.shaderc import ShaderError
from ..measure.op_reports import Comparison, Constants, Tuning, Verification
from ..ops.registry import REGISTRY, Op
from .compare import compare
from .export import dispatches, export
from .fusing import fusion_rule
from .kernel import NAMESPACE, OVERLOAD, Kernel
from .language import Body
from .reference import Arguments, Reference
from .trials import Trial, awkward_trials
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
        self._kernel, self._reference = kernel, kernel.reference
        self._in_graphs = [self.definition]
        self._library: torch.library.Library | None = None

    def _register(self) -> None:
        if self.name == "builtin" or self.name in (rule.name for rule in chosen_rules(True)):
            raise LabError(f"{self.name!r} already means something to fuse=. Rename the function.")
        if old := _DEFINED.get(self.name):
            old.remove()
            # Graphs that hold the op get its new shader, unless it now means something else.
            if self._reference.is_same_code(old._reference):
                for op in old._in_graphs:
                    op.lower, op.features = self.definition.lower, self.definition.features
                    op.tuned = self.definition.tuned
                self._in_graphs += old._in_graphs
                old.definition = old._kernel.op()
        _DEFINED[self.name] = self
        REGISTRY[self.definition.name] = self.definition
        CUSTOM_RULES[self.name] = fusion_rule(self._reference, self.definition)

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
            del _DEFINED[self.name], REGISTRY[self.definition.name], CUSTOM_RULES[self.name]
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
        return self._torch_op()(*bound.args, **bound.kwargs)

    def _torch_op(self) -> Any:
        """A PyTorch op of the same name as the lab's, which torch.export keeps whole."""
        if self._library is None:
            reference, name = self._reference, f"{self.name}.{OVERLOAD}"
            kinds = {float: "float", int: "SymInt", bool: "bool"}
            parameters: list[str] = []
            for key, parameter in reference.signature.parameters.items():
                if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
                    parameters.append("*")
                parameters.append(f"{kinds.get(type(reference.example[key]), 'Tensor')} {key}")
            results = ", ".join(["Tensor"] * len(reference.results))
            self._library = torch.library.Library(NAMESPACE, "FRAGMENT")
            self._library.define(f"{name}({', '.join(parameters)}) -> ({results})")
            self._library.impl(name, self.function, "CPU")
            torch.library.register_fake(f"{NAMESPACE}::{name}", self.function, lib=self._library)
        return getattr(getattr(getattr(torch.ops, NAMESPACE), self.name), OVERLOAD)

    def _request(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Constants, Arguments, Options]:
        groups = (self._reference.example, self._kernel.space, OPTION_NAMES)
        rest = dict(keywords)
        named, fixed, chosen = ({k: rest.pop(k) for k in group if k in rest} for group in groups)
        if unexpected := rest:
            key = next(iter(unexpected))
            known = [name for group in groups for name in group]
            raise LabError(f"{self.name} has no argument or option {key!r}.{suggest(key, known)}")
        for key, value in fixed.items():
            if not isinstance(value, int | float):
                raise LabError(f"The constant {key} must be a number; got {value!r}.")
        options = Options.from_keywords({**chosen, "fuse": False})
        constants = self._kernel.constants(open_device(options.device).adapter.label) | fixed
        return constants, self._reference.bind(args, named), options

    @property
    def constants(self) -> Constants:
        """The tunable constants' values on the default device."""
        return self._request((), {})[0]

    def _verify(self, constants: Constants, arguments: Arguments, options: Options) -> Verification:
        trials = awkward_trials(self._kernel, Options(device=options.device, limits=options.limits))
        example = self._reference.example
        if options != trials[0].options or any(arguments[k] is not example[k] for k in example):
            trials.append(Trial({"given": arguments}, options))
        return verify(self._kernel, constants, trials)

    def verify(self, /, *args: Any, **keywords: Any) -> Verification:
        """Check the shader at awkward shapes, in every layout, and on any arguments given."""
        return self._verify(*self._request(args, keywords))

    def compare(self, /, *args: Any, **keywords: Any) -> Comparison:
        """Verify the op, and if it is right, time it beside the function's own ops."""
        request = self._request(args, keywords)
        return compare(self._kernel, *request, self._verify(*request))

    def tune(self, /, *args: Any, progress: bool = True, **keywords: Any) -> Tuning:
        """Time every variant that is right, and use the fastest on this device from now on."""
        if unexpected := keywords.keys() & self._kernel.space.keys():
            key = next(iter(unexpected))
            raise LabError(f"tune searches {key} itself. To fix it, give tune= one value for it.")
        _, arguments, options = self._request(args, keywords)
        return tune(self._kernel, arguments, options, progress)

    def source(self, /, *args: Any, **keywords: Any) -> str:
        """The whole shader, with its generated bindings and accessors."""
        found, _ = dispatches(self._kernel, *self._request(args, keywords))
        return Source("\n".join(dispatch.shader.source for dispatch in found))

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **keywords: Any) -> list[Path]:
        """Write one variant's GLSL, SPIR-V, binding table and test vectors."""
        if not isinstance(folder, str | os.PathLike):
            raise LabError(f"export takes a folder first; got {type(folder).__name__}.")
        return export(self._kernel, *self._request(args, keywords), user_path(folder))


def interactive_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def define(function: Any, body: Body, elementwise: bool, **settings: Any) -> CustomOp:
    """An op that nothing knows by name until it is registered."""
    reference = Reference(function, settings.get("example"))
    launch = {key: value for key, value in settings.items() if key != "example"}
    return CustomOp(Kernel(reference, body, elementwise, **launch), settings)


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
    """
    texts = [text for text in (elementwise, glsl) if text is not None]
    if function is not None or len(texts) != 1 or not isinstance(texts[0], str):
        raise LabError(
            'custom_op needs one string of GLSL: either elementwise="out = x * y;" or glsl="...".'
        )

    def decorate(function: Any) -> CustomOp:
        function = function.function if isinstance(function, CustomOp) else function
        op = define(
            function,
            Body.near(texts[0], function),
            elementwise is not None,
            threads=threads,
            workgroup=workgroup,
            tune=tune,
            example=example,
            outputs=outputs,
        )
        if op.name in _DEFINED and interactive_shell():
            op._check_syntax()  # the session outlives a typo, so the op that works must too
        op._register()
        return op

    return decorate
