"""Every shader is documented, reachable, free of debug code, and compiles in all its variants.

Nothing here needs a device: graphs are lowered for made-up ones, and compiled only to SPIR-V.
"""

import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from shader_lint import (
    ANDROID,
    CASES,
    DEBUG_CODE,
    DESKTOP,
    DEVICES,
    KERNELS,
    SETTINGS,
    dispatches,
    lint,
    lint_launch,
)

import etvk_lab as lab
from etvk_lab.base.capabilities import Limits
from etvk_lab.base.options import Options
from etvk_lab.codegen import prelude, source, templates
from etvk_lab.codegen.bodies import shader_file
from etvk_lab.codegen.views import linear_terms
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu.shaderc import ShaderError, compile_glsl
from etvk_lab.ops.registry import REGISTRY


def test_no_shader_holds_debug_code():
    files = [*templates.SHADERS.rglob("*.glsl"), *Path(source.__file__).parents[1].rglob("*.py")]
    assert [path.name for path in files if DEBUG_CODE.search(path.read_text())] == []


def test_a_constant_that_the_shader_never_mentions_is_an_error():
    with pytest.raises(TypeError, match="no constant EPSILOM. Did you mean 'EPSILON'"):
        shader_file("rms_norm", EPSILOM=1e-5)
    with pytest.raises(TypeError, match="no constant flops"):
        shader_file("rms_norm", flops=4)
    assert shader_file("rms_norm", INTERLEAVE=1).constants  # an included file has this one


def test_every_kernel_starts_with_its_equation_and_shapes():
    header = re.compile(r"(// .+\n)+//\n// ")
    assert [path.name for path in KERNELS if not header.match(path.read_text())] == []


@functools.cache
def first_case_of_each_shader():
    found = {}
    for op, case in CASES:
        # Only what multiplies matrices has a choice of shader that depends on the device.
        for device in DEVICES.values():
            lowered = dispatches(op, case, device, precision="fp16")
            shaders = {f"{dispatch.body.name}.glsl" for dispatch in lowered}
            found = dict.fromkeys(shaders, (op, case)) | found
            if not any(name.startswith(("linear", "attention")) for name in shaders):
                break
    return found


def lint_cases(cases, setting):
    device, precision, layout = setting
    for op, case in cases:
        try:
            for dispatch in dispatches(op, case, DEVICES[device], precision=precision, **layout):
                lint(dispatch, DEVICES[device])
        except Exception as error:
            error.add_note(f"In case {list(op.cases).index(case)} of {op.name}.")
            raise


def setting_id(setting):
    device, precision, layout = setting
    return "-".join([device, precision or "fp32", *layout.values()])


@pytest.mark.slow
def test_the_cases_reach_every_shader():
    assert set(first_case_of_each_shader()) == {path.name for path in KERNELS}
    texts = "".join(path.read_text() for path in templates.SHADERS.rglob("*.glsl"))
    shared = {f"include/{path.name}" for path in templates.SHADERS.glob("include/*")}
    framing = {"include/frame.glsl", "include/prelude.glsl", "include/recorder.glsl"}
    assert shared - set(re.findall(r"include/\w+\.glsl", texts)) <= framing


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS, ids=setting_id)
def test_every_shader_compiles_in_every_setting(setting):
    """The other cases take turns, so that each is compiled once for each device."""
    device, place = divmod(SETTINGS.index(setting), 12)
    turn = CASES[(place + 5 * device) % 12 :: 12]
    lint_cases([*first_case_of_each_shader().values(), *turn], setting)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_every_case_plans_within_android_2022(storage):
    for op, case in CASES:
        for dispatch in dispatches(op, case, ANDROID, storage=storage):
            lint_launch(dispatch, ANDROID)


@pytest.mark.large
@pytest.mark.parametrize("setting", SETTINGS, ids=setting_id)
def test_every_case_compiles_in_every_setting(setting):
    lint_cases(CASES, setting)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("rms_norm.glsl", "float squares = 0.0;"),
        ("rms_norm.glsl", "result *= weight_load4(i);"),
        ("include/cluster.glsl", "return value;"),
        ("include/frame.glsl", "layout(local_size_x"),
    ],
)
def test_an_error_in_a_library_shader_names_its_file_and_line(file, text):
    op = REGISTRY["et_vk.rms_norm.default"]
    (dispatch,) = dispatches(op, op.cases[0], DESKTOP)
    lines = (templates.SHADERS / file).read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if text in line)
    with pytest.raises(ShaderError, match=f"{file}:{number}: error"):
        compile_glsl(dispatch.shader.source.replace(text, f"@ {text}", 1), (1, 3))


@pytest.mark.slow
def test_every_line_of_every_shader_is_counted_as_in_its_file():
    """Lines that Jinja leaves as they are must stand at the place that `#line` gives them."""
    checked = 0
    for op, case in first_case_of_each_shader().values():
        for dispatch in dispatches(op, case, DESKTOP, precision="fp16"):
            own, number = [], 0
            for line in dispatch.shader.source.splitlines():
                if directive := re.fullmatch(r'#line (\d+) "(.*)"', line):
                    path, number = templates.SHADERS / directive[2], int(directive[1]) - 1
                    own = path.read_text().splitlines() if path.exists() else []
                    continue
                if line.strip(" }") and own.count(line) == 1 and "{{" not in own[number]:
                    assert own[number] == line
                    checked += 1
                number += 1
    assert checked > 1000


def test_the_prelude_links_without_blank_lines():
    text = (templates.SHADERS / "include" / "prelude.glsl").read_text()
    spaced, dense = (prelude.definitions(t) for t in (text, re.sub(r"\n+", "\n", text)))
    assert list(spaced) == list(dense) and len(dense) > 40
    for name in dense:
        assert (
            len({tuple(templates.without_comments(d[name]).split()) for d in (spaced, dense)}) == 1
        )


def test_the_guide_lists_every_kernel():
    guide = (templates.SHADERS / "README.md").read_text()
    files = templates.SHADERS.rglob("*.glsl")
    assert [path.name for path in files if f"`{path.stem}`" not in guide] == []


def test_lowering_a_custom_op_needs_no_device_and_no_disk():
    @lab.custom_op(glsl="if (GLOBAL.x < x_numel) out_store(GLOBAL.x, -x_load(GLOBAL.x));")
    def negated(x):
        return -x

    graph = lab.Graph()
    graph.output(graph.op(negated, graph.input("x", (3, 5))))
    with (
        mock.patch("etvk_lab.gpu.device.choose", side_effect=AssertionError),
        mock.patch("etvk_lab.custom.autotune_cache.recall", side_effect=AssertionError),
    ):
        (dispatch,) = lower(partition(graph, Options(), DESKTOP), {}, {}).dispatches
    negated.remove()
    lint(dispatch, DESKTOP)


def planned(op, shapes, device):
    graph = lab.Graph()
    inputs = (graph.input(f"x{i}", shape, torch.float16) for i, shape in enumerate(shapes))
    graph.output(graph.op(op, *inputs))
    return lower(partition(graph, Options(), device), {}, {}).dispatches


@pytest.mark.parametrize(
    ("op", "shapes", "device", "limits"),
    [
        ("linear", [(64, 64)] * 2, "wave64", {"max_threads": 128}),
        ("linear", [(8192, 2), (2, 2)], "matrix2", {"max_buffer_bytes": 1 << 16}),
        (
            "sdpa",
            [(2, 4096, 16), (2, 64, 16), (2, 64, 128)],
            "matrix2",
            {"max_buffer_bytes": 1 << 20},
        ),
    ],
)
def test_matrix_kernels_give_way_where_they_do_not_fit(op, shapes, device, limits):
    limited = DEVICES[device].within(Limits(**limits))
    for dispatch in planned(op, shapes, limited):
        lint(dispatch, limited)


def test_workgroup_matrices_never_get_overlapping_rows():
    (*_, product) = (
        d for d in planned("conv1d", [(1, 64, 300), (64, 64, 3)], DESKTOP) if "matrix" in d.kernel
    )
    for binding in product.bindings:
        _, (_, pitch, _) = linear_terms(binding.address[0], binding.shape)
        assert pitch >= binding.shape[2]
