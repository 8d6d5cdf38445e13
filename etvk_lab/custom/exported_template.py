"""`export(format="etvk")`: hands an op to `etvk/ops/`, and verifies the resulting template."""

from __future__ import annotations

import keyword
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base import sizes
from ..base.errors import LabError
from ..base.options import STORAGES, Options
from ..base.sizes import Shape
from ..codegen.views import View
from ..etvk.ops import body, export_text
from ..etvk.ops.describing import describe
from ..etvk.ops.description import (
    ELEMENTWISE_RANK,
    MAX_RANK,
    Definition,
    OpSpec,
    Sample,
    axis_symbol,
    etvk_name,
)
from ..etvk.ops.template_files import Template
from ..gpu.shaderc import ShaderError
from ..measure.op_reports import Constants
from ..ops.registry import REGISTRY
from . import diagnosis, launch
from .export import dispatches
from .export_folder import RECORD
from .kernel import Kernel
from .reference import Arguments, Reference, flattened
from .template_kernel import TemplateKernel
from .trials import Request, Trial, awkward_trials, is_valid
from .verify import verify

_ELEMENTWISE_WORKGROUP = (8, 4, 2)  # ET-VK picks its own, and the shader takes any
_MAX_THREADS = 256
_NAME = r"[a-z][a-z0-9]*(_[a-z0-9]+)*"
_VULKAN = (1, 1)


class _Exported(TemplateKernel):
    """The exported template, launched as its C++ would launch it, on tensors of their own ranks."""

    def __init__(self, kernel: Kernel, spec: OpSpec, path: Path) -> None:
        bind = {number.glsl_name: number.name for number in spec.numbers}
        outputs = kernel.outputs[: kernel.reference.returned]
        super().__init__(kernel.reference, path, bind, workgroup=spec.workgroup, outputs=outputs)
        self.spec = spec

    def _framing(self, tensors: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        return {name: (tensor.shape,) * 3 for name, tensor in tensors.items()}

    def _shapes(self, views: Mapping[str, View]) -> dict[str, Shape]:
        return {name: view.shape for name, view in views.items()}

    def thread_counts(self, known: launch.Known, workgroup: Shape) -> Shape:
        values = {number.name: known[number.name] for number in self.spec.numbers}
        for own in self.spec.operands:
            for axis, length in enumerate(flattened(known[own.name].shape, own.rank)):
                values[axis_symbol(own.name, axis).name] = length
        return sizes.evaluate_shape(self.spec.threads, values)


def _with_extra_dim(reference: Reference, names: Sequence[str]) -> Arguments:
    generator, example = torch.Generator().manual_seed(3), reference.example
    wider = {name: reference.draw(name, (3, *example[name].shape), generator) for name in names}
    return example | wider


def _merging_tensors(kernel: Kernel) -> list[str]:
    """The inputs and outputs that may all have more leading dims, which the body sees as one."""
    reference, example = kernel.reference, kernel.reference.example
    first = example[reference.tensors[0]].shape[:1]
    alike = [name for name in reference.tensors if first and example[name].shape[:1] == first]
    # A weight may have as many rows as the input by chance.
    for inputs in (alike[:count] for count in range(len(alike), 0, -1)):
        arguments = _with_extra_dim(reference, inputs)
        shapes = {name: tuple(arguments[name].shape) for name in reference.tensors}
        framing = reference.framing(tuple(shapes.values()), tuple(reference.scalars.values()))
        if not framing or max(map(len, shapes.values())) > MAX_RANK:
            continue
        if all(wide == shapes[n] and flat == final for n, (wide, flat, final) in framing.items()):
            results = zip(kernel.outputs, reference.run(arguments), reference.results, strict=True)
            return inputs + [name for name, result, like in results if result.dim() > like.dim()]
    return []


def _without_ones(reference: Reference) -> Arguments:
    """The example, with its lengths of 1 made longer wherever the function allows."""
    generator, general = torch.Generator().manual_seed(5), reference.example
    for place in range(-MAX_RANK, 0):
        tried = dict(general)
        for name in reference.tensors:
            shape = list(general[name].shape)
            if len(shape) >= -place and shape[place] == 1:
                shape[place] = 3
                tried[name] = reference.draw(name, shape, generator)
        general = tried if is_valid(reference, tried) else general
    return general


def _launch(kernel: Kernel, example: Sample, constants: Constants) -> tuple[Shape, Shape]:
    """The threads as formulas, and the workgroup. `constants` gains those that follow."""
    if kernel.elementwise:
        depth, height, width = (axis_symbol(kernel.outputs[0], a) for a in range(ELEMENTWISE_RANK))
        return (sizes.divide_up(width, 4), height, depth), _ELEMENTWISE_WORKGROUP
    shapes = {
        name: tuple(axis_symbol(name, axis) for axis in range(tensor.dim()))
        for name, tensor in {**example.results, **example.arguments}.items()
        if isinstance(tensor, torch.Tensor)
    }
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
    if kernel.body.uses_clusters():
        constants["CLUSTER_SIZE"] = known["CLUSTER_SIZE"]
    return (*threads, 1, 1)[:3], (*workgroup, 1, 1)[:3]


def _definition(
    kernel: Kernel, constants: Constants, trials: Sequence[Trial], name: str | None
) -> Definition:
    reference, constants = kernel.reference, dict(constants)

    def sample(arguments: Arguments) -> Sample:
        return Sample(arguments, dict(zip(kernel.outputs, reference.run(arguments), strict=True)))

    samples = [sample(next(iter(trial.values.values()))) for trial in trials]
    return Definition(
        reference.function,
        kernel.body,
        kernel.elementwise,
        samples,
        sample(_without_ones(reference)),
        [] if kernel.elementwise else _merging_tensors(kernel),
        *_launch(kernel, samples[0], constants),
        constants,
        kernel.storages,
        (torch.float16, torch.float32) if "fp16" in kernel.precisions else (torch.float32,),
        name or kernel.name,
        name or etvk_name(kernel.name),
    )


def _check_compiles(kernel: Kernel, spec: OpSpec) -> None:
    """The body compiled in the lab, so what fails here is what an export does otherwise."""
    template = Template("", (("", export_text.shader_template(spec)),), ())
    lines = template.lines("", {"DTYPE": "float", "STORAGE": "buffer"} | export_text.tuned(spec))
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
        return [_with_extra_dim(reference, merging)] if merging else []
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


def etvk_files(request: Request, name: str | None) -> dict[str, bytes]:
    """The files by their paths in ExecuTorch. The template is also verified on the request."""
    kernel, constants, arguments, options = request
    reference, plain = kernel.reference, Options(device=options.device, limits=options.limits)
    if name is not None and (not re.fullmatch(_NAME, str(name)) or keyword.iskeyword(name)):
        raise LabError(f"name= takes a name in small letters, such as 'fast_gelu'; got {name!r}.")
    if f"et_vk.{name}.default" in REGISTRY:
        raise LabError(f"ET-VK has an op named {name!r} already. Give name= another.")
    if packed := ", ".join(map(repr, kernel.prepack)):
        raise LabError(
            f"{reference} cannot be exported to ET-VK with prepack= for {packed}: ET-VK packs a "
            "weight in a shader of its own. Read the plain weight, or take the packed one as the "
            "argument and unpack it in the function."
        )
    body.check(kernel.body)
    dispatches(Request(kernel, constants, reference.example, plain))  # for the usual errors
    # Other packings would only test the lab's conversions.
    trials = [t for t in awkward_trials(kernel, plain) if t.options.packing in ("auto", "width")]
    definition = _definition(kernel, constants, trials, name)
    spec = describe(definition)
    _check_compiles(kernel, spec)
    spec = replace(spec, glsl=body.tidy(spec.glsl))
    expected = dict(zip(kernel.outputs, reference.expected(reference.example), strict=True))
    files = export_text.files(spec, expected)
    files[f"README_{spec.name}.md"] += f"\n<!-- {RECORD} -->\n".encode()
    for given in (arguments, dict(definition.general.arguments), *_other_ranks(kernel, spec)):
        trials += [Trial({"given": given}, replace(plain, storage=own)) for own in STORAGES]
    _verify(kernel, spec, trials)
    return files
