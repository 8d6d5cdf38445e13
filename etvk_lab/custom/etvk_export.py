"""`export(format="etvk")`: describes an op to `etvk/`, and verifies the resulting template."""

from __future__ import annotations

import inspect
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base import dtypes, sizes
from ..base.errors import LabError
from ..base.options import STORAGES, Options
from ..base.sizes import Shape
from ..codegen.views import View
from ..etvk.ops import export_text
from ..etvk.ops.description import DTYPE_NAMES, MAX_RANK, Number, Operand, OpSpec, axis_symbol
from ..etvk.ops.portable_source import portable_source
from ..etvk.ops.template_files import Template
from ..gpu.shaderc import ShaderError
from ..measure.op_reports import Constants
from . import diagnosis, etvk_body, etvk_shapes, launch
from .export import dispatches
from .kernel import Kernel
from .reference import Arguments, flattened
from .template_kernel import TemplateKernel
from .trials import Trial, awkward_trials, is_valid
from .verify import verify

_ELEMENTWISE_RANK = 3
_ELEMENTWISE_WORKGROUP = (8, 4, 2)  # ET-VK picks its own, and the shader takes any
_MAX_THREADS = 256
_VULKAN = (1, 1)


class _Exported(TemplateKernel):
    """The exported template, launched as its C++ would launch it, on tensors of their own ranks."""

    def __init__(self, kernel: Kernel, spec: OpSpec, path: Path) -> None:
        bind = {f"t_{own.name}": own.name for own in spec.operands}
        bind |= {f"{own.name}_sizes": own.name for own in spec.operands}
        bind |= {number.glsl_name: number.name for number in spec.numbers}
        outputs = kernel.outputs[: kernel.reference.returned]
        super().__init__(kernel.reference, path, bind, workgroup=spec.workgroup, outputs=outputs)
        self.spec = spec

    def _framing(self, tensors: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        return {name: (tensor.shape,) * 3 for name, tensor in tensors.items()}

    def _shapes(self, views: Mapping[str, View]) -> dict[str, Shape]:
        return {name: view.shape for name, view in views.items()}

    def thread_counts(self, known: dict[str, Any], workgroup: Shape) -> Shape:
        values = {number.name: known[number.name] for number in self.spec.numbers}
        for own in self.spec.operands:
            for axis, length in enumerate(flattened(known[own.name].shape, own.rank)):
                values[axis_symbol(own.name, axis).name] = length
        return sizes.evaluate_shape(self.spec.threads, values)


def _check_signature(kernel: Kernel, tensors: Mapping[str, torch.Tensor]) -> None:
    reference = kernel.reference
    problems = [
        f"{name!r} is keyword-only, and ET-VK passes arguments by position"
        for name, parameter in reference.signature.parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY
    ]
    for name, tensor in tensors.items():
        if tensor.dim() > MAX_RANK:
            problems.append(f"{name!r} has {tensor.dim()} dims, and a texture has {MAX_RANK}")
        if tensor.dtype not in (torch.float32, torch.float16, *DTYPE_NAMES):
            problems.append(f"{name!r} is {dtypes.name(tensor.dtype)}")
        if "__" in f"t_{name}_sizes":
            problems.append(f"{name!r} would give GLSL a name with two underscores in a row")
    if len({tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}) > 1:
        problems.append("its example mixes float32 and float16, and a variant has one float type")
    if problems:
        raise LabError(f"{reference} cannot be exported to ET-VK: {problems[0]}.")


def _operands(kernel: Kernel, merging: Sequence[str]) -> tuple[Operand, ...]:
    reference = kernel.reference
    examples = dict(zip(kernel.outputs, reference.results, strict=True))
    examples |= {name: reference.example[name] for name in reference.tensors}
    _check_signature(kernel, examples)
    operands = []
    for name, example in examples.items():
        role = "input" if name in reference.tensors else "output"
        role = "updated" if name in reference.mutates else role
        if kernel.elementwise:
            uses = {"input": ["load4"], "output": ["store4"], "updated": ["load4", "store4"]}[role]
            own = Operand(name, role, example, _ELEMENTWISE_RANK, True, tuple((u, 2) for u in uses))
        else:
            called = etvk_body.accessors(kernel.body, name)
            own = Operand(name, role, example, example.dim(), name in merging, called)
        # Four neighbours that may span two texels are loaded one by one, and cannot be stored.
        flat = {(use, count) for use, count in own.accessors if own.is_flat(count)}
        needed = {*own.accessors, *(("load", count) for use, count in flat if use == "load4")}
        by_element = any(
            use == "store" or (use == "store4" and (use, n) in flat) for use, n in needed
        )
        operands.append(replace(own, accessors=tuple(sorted(needed)), always_buffer=by_element))
    if any(own.always_buffer for own in operands if own.role == "output"):  # they share a storage
        operands = [replace(o, always_buffer=True) if o.role == "output" else o for o in operands]
    return tuple(operands)


def _launch(
    kernel: Kernel, operands: Sequence[Operand], constants: Constants
) -> tuple[Shape, Shape]:
    """The threads as formulas, and the workgroup. `constants` gains those that follow."""
    shapes = {
        own.name: tuple(axis_symbol(own.name, axis) for axis in range(own.rank)) for own in operands
    }
    if kernel.elementwise:
        depth, height, width = shapes[operands[0].name]
        return (sizes.divide_up(width, 4), height, depth), _ELEMENTWISE_WORKGROUP
    scalars = kernel.reference.scalars
    integers = {name: sizes.Bounded(name) for name in scalars if type(scalars[name]) is int}
    known = launch.known(shapes, integers, constants)
    try:
        workgroup = kernel.workgroup_size(known, constants, _MAX_THREADS)
        threads = kernel.thread_counts(known, workgroup)
    except LabError as error:
        raise LabError(
            f"{kernel.reference} cannot be exported to ET-VK. There the workgroup is fixed, and "
            f"the threads must follow from the sizes by +, -, * and //. {error}"
        ) from None
    constants["THREADS"] = math.prod(workgroup)
    if etvk_body.cluster_names(kernel.body):
        constants["CLUSTER_SIZE"] = known["CLUSTER_SIZE"]
    return (*threads, 1, 1)[:3], (*workgroup, 1, 1)[:3]


def _schema_defaults(signature: inspect.Signature) -> dict[str, float]:
    """A schema can spell only finite defaults, and none before a parameter that has none."""
    defaults = {}
    for name, parameter in list(signature.parameters.items())[::-1]:
        if not isinstance(parameter.default, int | float) or not math.isfinite(parameter.default):
            break
        defaults[name] = parameter.default
    return defaults


def _describe(kernel: Kernel, constants: Constants, samples: Sequence[Arguments]) -> OpSpec:
    reference, body, constants = kernel.reference, kernel.body, dict(constants)
    merging = [] if kernel.elementwise else etvk_shapes.merging_tensors(kernel)
    operands = _operands(kernel, merging)
    names = {name: etvk_body.glsl_name(name, body.code) for name in reference.scalars}
    defaults = _schema_defaults(reference.signature)
    translate = etvk_body.element_function if kernel.elementwise else etvk_body.translated
    imports, python = portable_source(reference.function)
    return OpSpec(
        kernel.name,
        (inspect.getdoc(reference.function) or "").partition("\n")[0],
        tuple(reference.example),
        operands,
        tuple(
            Number(key, names[key], n, defaults.get(key)) for key, n in reference.scalars.items()
        ),
        kernel.elementwise,
        {} if kernel.elementwise else etvk_shapes.output_shapes(kernel, samples, merging),
        *_launch(kernel, operands, constants),
        constants,
        translate(body, operands, names),
        python,
        imports,
    )


def _check_compiles(kernel: Kernel, spec: OpSpec) -> None:
    """The body compiled in the lab, so what fails here is what an export does otherwise."""
    template = Template("", (("", export_text.shader_template(spec)),), ())
    lines = template.lines("", {"DTYPE": "float", "STORAGE": "buffer"})
    try:
        diagnosis.compiled("\n".join(line for line, _ in lines), kernel.body, _VULKAN)
    except ShaderError as error:
        raise LabError(
            "The body cannot be exported to ET-VK. There, sizes and numbers are read at run time, "
            "so they cannot give an array its length, and integers have 32 bits.\n"
            + str(error).partition("\n")[2]
        ) from None


def _other_ranks(kernel: Kernel, spec: OpSpec) -> list[Arguments]:
    """Arguments that the lab would reshape or broadcast, which the export must do by itself."""
    reference, generator = kernel.reference, torch.Generator().manual_seed(4)
    if not spec.elementwise:
        merging = [own.name for own in spec.arguments if own.merges]
        return [etvk_shapes.with_extra_dim(reference, merging)] if merging else []
    found = []
    for others in ((2, 3, 5, 7), (3, 1, 7), (5, 1)):
        whole = (reference.tensors[0], *reference.mutates)
        shapes = {name: (2, 3, 5, 7) if name in whole else others for name in reference.tensors}
        drawn = {name: reference.draw(name, shape, generator) for name, shape in shapes.items()}
        found.append(reference.example | drawn)
    return [arguments for arguments in found if is_valid(reference, arguments)]


def _verify(kernel: Kernel, spec: OpSpec, trials: Sequence[Trial]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{spec.etvk_name}.glsl")
        path.write_text(export_text.shader_template(spec), encoding="utf-8")
        path.with_suffix(".yaml").write_text(export_text.shader_variants(spec), encoding="utf-8")
        report = verify(_Exported(kernel, spec, path), {}, trials)
    if not report.ok:
        finding = report.findings[0]
        raise LabError(
            f"Nothing was written: as an ET-VK template, {kernel.name} is not right. "
            f"{finding.message} Case: {finding.case}. See whether verify() passes."
        )


def etvk_files(
    kernel: Kernel, constants: Constants, arguments: Arguments, options: Options
) -> dict[str, bytes]:
    """The files by their paths in ExecuTorch. The template is also verified on `arguments`."""
    reference, plain = kernel.reference, Options(device=options.device, limits=options.limits)
    etvk_body.check(kernel.body)
    dispatches(kernel, constants, reference.example, plain)  # for the usual errors
    # Other packings would only test the lab's conversions.
    trials = [t for t in awkward_trials(kernel, plain) if t.options.packing in ("auto", "width")]
    spec = _describe(kernel, constants, [next(iter(trial.values.values())) for trial in trials])
    _check_compiles(kernel, spec)
    spec = replace(spec, body=etvk_body.tidy(spec.body))
    expected = dict(zip(kernel.outputs, reference.expected(reference.example), strict=True))
    files = export_text.files(spec, expected)
    for given in (arguments, *_other_ranks(kernel, spec)):
        trials += [Trial({"given": given}, replace(plain, storage=own)) for own in STORAGES]
    _verify(kernel, spec, trials)
    return files
