"""Custom ops whose body is a shader template in ET-VK's format."""

import shutil
from pathlib import Path

import pytest
import torch
from prototypes import forget_ops  # noqa: F401
from support import DATA
from torch.testing import assert_close

import etvk_lab as lab
from etvk_lab.gpu.device import open_device

TEMPLATES = DATA / "templates"
SCALE = {
    "t_out": "out",
    "t_in": "x",
    "factor": "factor",
    "count": lambda out: out.numel(),
    "shift": 3,
}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(TEMPLATES, tmp_path / "templates"))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def define_scale(folder=TEMPLATES, **settings):
    usual = {"threads": lambda out: out.numel(), "workgroup": 64, "bind": SCALE}

    @lab.custom_op(template=folder / "scale.glsl", **usual | settings)
    def scale(x, factor: float = 2.0):
        return x * factor + 3

    return scale


def define_ramp(folder=TEMPLATES, sign=1, **settings):
    @lab.custom_op(
        template=folder / "ramp.glsl",
        threads=lambda x: (x.size(3), x.size(2), x.size(0) * x.size(1)),
        workgroup=(4, 4, 2),
        bind=dict.fromkeys(("t_in", "meta", "sizes", "in_layout"), "x")
        | {"t_out": "out", "start": "start"},
        example=(torch.randn(2, 3, 5, 7), 4),
        **{"variant": "add_ramp"} | settings,
    )
    def ramp(x, start: int):
        n, c, h, w = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
        return x + sign * (start + w + 10 * h + 100 * c + 1000 * n).to(x.dtype)

    return ramp


def one_call(op, *shape, dtype=torch.float32):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", shape, dtype)))
    return g


@pytest.mark.slow
def test_a_template_is_verified_compared_tuned_and_fused():
    scale = define_scale(workgroup=None, tune={"THREADS": [32, 64]})
    assert scale.compare(torch.randn(33, 70)).ok
    assert set(scale.tune(progress=False).table["status"]) == {"ok"}
    x = torch.randn(3, 5, 7)
    graph = lab.trace(lambda x: (x.sin() * 0.3 + 3).cos(), (x,))
    program = lab.compile(graph, fuse={"scale"}, storage="texture", fallback="error")
    assert "scale" in set(program.dispatches["kernel"])
    assert_close(program(x), (x.sin() * 0.3 + 3).cos())
    assert program.check(x).ok


def test_a_wrong_template_fails_to_verify():
    report = define_scale(bind=SCALE | {"count": lambda out: out.numel() // 4 * 4}).verify()
    assert report.findings[0].kind == "unwritten"


@pytest.mark.parametrize("packing", ["width", "height", "channels"])
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_metadata_follows_dims_and_push_constants_follow_scalars(storage, packing):
    ramp, g = define_ramp(packing=packing), lab.Graph()
    x = g.input("x", (2, lab.Dim("C", max=9), 5, lab.Dim("W", max=11)))
    g.output(g.op(ramp, x, g.scalar("start")))
    program = lab.compile(g, storage=storage, packing=packing, fallback="error")
    suffix = {"buffer": "buffer", "texture": "texture3d"}[storage]
    assert list(program.dispatches["note"]) == [f"add_ramp_{suffix}_float"]
    for channels, width, start in ((9, 11, 0), (3, 6, -7), (3, 6, 40), (1, 1, 40)):
        x = torch.randn(2, channels, 5, width)
        assert_close(program(x, start), ramp(x, start))


def test_a_uniform_follows_a_scalar(folder):
    edit(folder / "scale.glsl", "+ shift)", "+ shift + count)")
    edit(folder / "scale.glsl", "i < count", "i < t_out.length()")

    @lab.custom_op(template=folder / "scale.glsl", bind=SCALE | {"count": "n", "factor": 1})
    def offset(x, n: int):
        return x + 3 + n

    weight, g = torch.randn(5, 3), lab.Graph()
    g.output(g.op(offset, g.constant("weight", weight), g.scalar("n")))
    program = lab.compile(g, fallback="error")
    for n in (5, -2):
        assert_close(program(n), weight + 3 + n)


def test_the_variant_follows_dtype_or_its_name_and_tensors_are_converted():
    x = torch.randn(2, 3, 5, 7)
    half = lab.compile(one_call(define_scale(), 6, 7, dtype=torch.float16))
    assert list(half.dispatches["note"]) == ["scale_half"]
    ramp, g = define_ramp(sign=-1, variant="subtract_ramp_texture3d_float"), lab.Graph()
    g.output(g.op(ramp, g.op("transpose", g.input("x", (2, 3, 7, 5)), 2, 3), 4))
    program = lab.compile(g, fallback="error")
    assert "subtract_ramp_texture3d_float" in set(program.dispatches["note"])
    assert_close(program(x.transpose(2, 3)), ramp(x, 4))
    padded = lab.Layout("buffer", pad={-1: 8})
    scale = define_scale()
    assert_close(lab.compile(one_call(scale, 5, 7), layouts={"x": padded})(x[0, 0]), scale(x[0, 0]))


def test_an_edit_is_picked_up_at_the_next_compile(folder):
    graph, x = one_call(define_scale(folder), 5), torch.randn(5)
    before = lab.compile(graph)
    edit(folder / "scale.glsl", "+ shift", "- shift")
    assert_close(lab.compile(graph)(x), 2 * x - 3)
    assert_close(before(x), 2 * x + 3)
    ramp = define_ramp(folder)
    assert "steps.w" in ramp.source()
    edit(folder / "metadata.glslh", "steps.w", "steps[3]")
    edit(folder / "ramp.yaml", '"+"', '"*"')
    assert "steps[3]" in ramp.source() and "value * (start" in ramp.source()


def test_a_tuned_constant_replaces_a_parameter_of_the_yaml(folder):
    edit(folder / "scale.glsl", "+ shift)", "+ shift * ${GAIN})")
    edit(folder / "scale.yaml", "    DTYPE: float\n", "    DTYPE: float\n    GAIN: 5\n")
    scale = define_scale(folder, tune={"GAIN": [2, 1]})
    assert "shift * 2" in scale.source() and "shift * 1" in scale.source(GAIN=1)


def test_a_tensor_is_cast_to_the_variants_float():
    scale, x = define_scale(variant="scale_float"), torch.randn(5, 7)
    program = lab.compile(one_call(scale, 5, 7), precision="fp16")
    assert_close(program(x), scale(x), rtol=2e-3, atol=2e-3)


def test_int64_is_narrowed_for_the_shader_and_widened_again(folder):
    edit(folder / "scale.yaml", "VALUE: half", "VALUE: int32")

    @lab.custom_op(
        template=folder / "scale.glsl", bind=SCALE | {"factor": 2}, example=(torch.arange(5),)
    )
    def doubled(x):
        return 2 * x + 3

    program = lab.compile(one_call(doubled, 3, 7, dtype=torch.int64), fallback="error")
    x = torch.randint(-1000, 1000, (3, 7))
    assert torch.equal(program(x), 2 * x + 3)
    for wide in (2**31, -(2**31) - 1, 2**40):
        x[2, 6] = wide
        with pytest.raises(lab.LabError, match="does not fit the 32 bits"):
            program(x)


def test_a_shader_runs_only_at_the_subgroup_size_that_it_is_written_for(folder):
    size, x = open_device().adapter.capabilities.subgroup_size, torch.randn(5, 7)
    extension = "#extension GL_KHR_shader_subgroup_basic : require"
    edit(folder / "scale.glsl", "#version 450 core", f"#version 450 core\n{extension}")
    edit(folder / "scale.glsl", "+ shift)", "+ shift * gl_SubgroupSize / ${SUBGROUP_SIZE})")
    edit(folder / "scale.yaml", "DTYPE: float\n", f"DTYPE: float\n    SUBGROUP_SIZE: {size}\n")
    scale = define_scale(folder)
    assert_close(lab.compile(one_call(scale, 5, 7))(x), scale(x))
    edit(folder / "scale.yaml", f"SIZE: {size}", f"SIZE: {2 * size}")
    with pytest.raises(lab.LabError, match=f"subgroups of {2 * size} threads, and here .* {size}"):
        lab.compile(one_call(scale, 5, 7))


def test_a_parameter_may_name_an_include(folder):
    edit(folder / "ramp.glsl", '"metadata.glslh"', '"${HEADER}.glslh"')
    edit(folder / "ramp.yaml", "    DTYPE: float\n", "    DTYPE: float\n    HEADER: metadata\n")
    assert define_ramp(folder).source() == define_ramp().source()


def test_files_from_windows_work(folder):
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert define_ramp(folder).source() == define_ramp().source()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"bind": {"t_out": "out"}},
            "nothing for t_in, count, shift. scale.glsl needs:\n  tensors: t_in\n"
            "  uniforms: count\n  specialization constants: shift",
        ),
        ({"bind": SCALE | {"shfit": 1}}, "'shfit', which the shader lacks"),
        ({"bind": SCALE | {"t_in": "y"}}, "must give t_in the name of a tensor"),
        ({"bind": SCALE | {"t_out": "x"}}, "writes t_out, and bind= gives it the input 'x'"),
        ({"bind": SCALE | {"factor": "facter"}}, "Did you mean 'factor'"),
        ({"bind": SCALE | {"count": (1, 2)}}, "must be, or return, a number"),
        ({"bind": SCALE | {"count": "x"}}, "give a function"),
        ({"bind": SCALE | {"shift": 0.5}}, "declares it as int"),
        ({"bind": SCALE | {"shift": lambda x: x.rows}}, "changes from call to call"),
        ({"variant": "scale_flaot"}, "Did you mean 'scale_float'"),
        ({"threads": (1, 2**30)}, "workgroups along one axis"),
    ],
)
def test_a_bad_binding_is_explained(settings, message):
    with pytest.raises(lab.LabError, match=message):
        lab.compile(one_call(define_scale(**settings), lab.Dim("S", max=4), 3))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "ramp.glsl",
            "imageStore(t_out, id,",
            "imageStore(t_out, di,",
            r"line 53 of ramp.glsl: 'di'",
        ),
        ("metadata.glslh", "+ steps.w", "+ stops.w", r"line 21 of metadata.glslh: 'stops'"),
        ("ramp.glsl", "metadata.glslh", "absent.glslh", "absent.glslh is not in the folder"),
        ("ramp.glsl", "${OPERATOR}", "${OPERATER}", "cannot expand ramp.glsl. NameError"),
        ("ramp.yaml", "ramp:", "other:", "under the key 'ramp'"),
        ("ramp.yaml", "  shader_variants:", "  shader_variants", "does not list variants"),
    ],
)
def test_a_bad_file_is_explained(folder, file, old, new, message):
    edit(folder / file, old, new)
    with pytest.raises(lab.LabError, match=message):
        define_ramp(folder).source()


def test_what_the_lab_cannot_choose_is_asked_for():
    with pytest.raises(lab.LabError, match="variant=: add_ramp, subtract_ramp"):
        define_ramp(variant=None).source()
    with pytest.raises(lab.LabError, match="no template at"):
        define_scale(TEMPLATES / "absent")
    with pytest.raises(lab.LabError, match="t_out is declared as float16"):
        define_scale(variant="scale_half").source(limits=lab.Limits(without="fp16"))
