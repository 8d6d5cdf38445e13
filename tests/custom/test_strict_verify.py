"""Faults that `verify` finds in the log of a shader's accesses, whatever the results are."""

import re

import pytest
import torch
from prototypes import forget_ops  # noqa: F401
from support import DATA, on_vulkan

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.custom.trials import Trial
from etvk_lab.custom.verify import verify

STORE = "if (GLOBAL.x < x_numel) out_store(GLOBAL.x, x_load(GLOBAL.x));"
SLOTS = "shared float slots[THREADS];\n"
X = torch.ones(100)


def copy_op(glsl):
    @lab.custom_op(glsl=glsl, workgroup=64, example=(X,))
    def copy(x):
        return x.clone()

    return copy


def verify_once(op):
    """Only the example, which costs a sixteenth of the whole."""
    return verify(op._kernel, {}, [Trial({"example": {"x": X}}, Options())])


def test_a_race_that_the_device_never_loses_is_reported():
    body = f"""{SLOTS}slots[THREAD ^ 1] = x_load(GLOBAL.x ^ 1);
    if (GLOBAL.x < x_numel) out_store(GLOBAL.x, slots[THREAD]);"""
    race, *_ = copy_op(body).verify().findings
    assert race.kind == "race" and race.message.startswith(
        "Thread 1 of workgroup 0 writes slots[0] on line 2 of the GLSL, and thread 0 of workgroup "
        "0 reads it on line 3"
    )


FAULTS = {
    "write after read": (
        f"{SLOTS}slots[THREAD] = 1.0; barrier();\n"
        "float v = slots[63 - THREAD];\nslots[THREAD] = v;",
        "race",
        r"writes slots\[0\] on line 4 .* thread 63 .* on line 3",
    ),
    "part of a vector": (
        "shared vec4 v[64];\nv[THREAD] = vec4(0.0);\nfloat z = v[(THREAD + 32) % 64].z;",
        "race",
        r"writes v\[0\] on line 2",
    ),
    "unwritten lane": (
        "shared vec4 v[64];\nv[THREAD].xy = vec2(0.0);\nvec2 z = v[THREAD].yz;",
        "uninitialized read",
        r"reads v\[0\] on line 3",
    ),
    "one flag": ("shared bool flag;\nflag = true;", "race", "flag is written by both"),
    "across workgroups": (
        "if (GLOBAL.x == 64) out_store(3, 1.0);",
        "race",
        r"out\[3\] is written by both thread 3 of workgroup 0 and thread 0 of workgroup 1",
    ),
    "early return": (
        "if (GLOBAL.x >= x_numel) return;\nbarrier();",
        "divergent barrier",
        "on line 2 of the GLSL, and thread 36 of workgroup 1 does not",
    ),
    "two barriers": ("if (THREAD < 32) barrier();\nelse barrier();", "divergent barrier", "line 1"),
    "uneven loop": (
        "for (int i = THREAD; i < 100; i += 64)\nbarrier();",
        "divergent barrier",
        "line 2 of the GLSL, and thread 36",
    ),
    "by shared data": (
        f"{SLOTS}if (THREAD == 63) slots[0] = 7.0;\nbarrier();\n"
        "if (slots[0] == 7.0 && THREAD == 0) return;\nbarrier();",
        "divergent barrier",
        "line 5",
    ),
    "cluster": ("if (THREAD > 7) return;\ncluster_sum(1.0);", "divergent barrier", "line 2"),
    "unwritten slot": (
        f"{SLOTS}if (THREAD < 60) slots[THREAD] = 0.0; barrier();\nfloat v = slots[THREAD];",
        "uninitialized read",
        r"Thread 60 of workgroup 0 reads slots\[60\] on line 3",
    ),
    "store": (
        "\nif (GLOBAL.x > 99) out_store(GLOBAL.x, 1.0);",
        "stray write",
        r"out\[100\].*line 2",
    ),
    "array": (
        "float kept[2][3];\nkept[1][THREAD] = 1.0;",
        "stray write",
        r"Thread 3 of workgroup 0 uses kept\[…\]\[3\].*line 2",
    ),
}
RIGHT = {
    "load outside": "float beyond = x_load(GLOBAL.x + 1000);",
    "atomics": "shared int n; if (THREAD == 0) n = 0; barrier();"
    "atomicAdd(n, 1); barrier(); int m = n;",
    "barriers that shared data decides": "shared int n; if (THREAD == 63) n = 3; barrier();"
    "for (int i = 0; i < n; i++) barrier();",
    "subgroup barrier": f"{SLOTS}slots[THREAD] = float(gl_SubgroupID); subgroupBarrier();"
    "float v = slots[THREAD ^ 1];",
    "halves of a vector": "shared vec4 v[64]; if (THREAD % 2 == 1) v[THREAD / 2].w = 0.0;"
    "else { v[THREAD / 2].xy = vec2(0.0); vec2 z = v[THREAD / 2].yx; }",
    "a struct with padding": "struct P { float a; vec4 b; }; shared P p[64];\n"
    "void main() { p[THREAD].a = 1.0; p[THREAD].b = vec4(2.0); barrier(); P q = p[63 - THREAD];",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_with_its_line_and_threads(name):
    body, kind, message = FAULTS[name]
    (finding,) = verify_once(copy_op(f"{body}\n{STORE}")).findings
    assert finding.kind == kind and re.search(message, finding.message), finding


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_shader_passes(name):
    report = verify_once(copy_op(f"{RIGHT[name]}\n{STORE}" + "}" * ("main" in RIGHT[name])))
    assert report.ok and not report.notes, report


def test_counting_survives_a_divergent_barrier():
    report = copy_op(f"{FAULTS['early return'][0]}\n{STORE}").accesses()
    assert report.bytes_moved == 2 * 416 and "must reach each barrier" in report.notes[0]


@pytest.mark.parametrize("kind", ["glsl", "elementwise"])
def test_an_ordinary_call_names_the_array_that_is_overrun(kind):
    value = {"glsl": "x_load(0)", "elementwise": "x"}[kind]
    body = f"const float table[2] = {{1.0, 2.0}}; float kept[2];\nkept[int({value}) << 20] = 1.0;\n"
    body += STORE if kind == "glsl" else "out = kept[0];"

    @lab.custom_op(**{kind: body})
    def overrun(x):
        return x.clone()

    g = lab.Graph()
    g.output(g.op(overrun, g.input("x", X.shape)))
    program = on_vulkan(g)
    with pytest.raises(lab.LabError, match="outside kept, one of its own arrays, on line 2 of"):
        program(X)
    program(0 * X)


@pytest.mark.parametrize(
    "right, wrong, message",
    [
        (
            "i < count",
            "i <= count",
            r"Thread 36 of workgroup 1 uses t_out\[100\].*line 26 of scale",
        ),
        ("t_out[i] =", "float a[4]; a[i << 20] = 1.0; t_out[i] =", r"uses a\[1048576\]"),
        ("t_out[i] =", "t_out[i / 2] =", r"t_out\[0\] is written by both"),
    ],
)
def test_a_template_is_held_to_the_same(tmp_path, right, wrong, message):
    for name in ("scale.glsl", "scale.yaml"):
        (tmp_path / name).write_text((DATA / "templates" / name).read_text().replace(right, wrong))
    bind = {"t_out": "out", "t_in": "x", "factor": 1.0, "count": lambda x: x.numel(), "shift": 0}

    @lab.custom_op(template=tmp_path / "scale.glsl", bind=bind, workgroup=64, example=(X,))
    def copy(x):
        return x.clone()

    assert re.search(message, verify_once(copy).findings[0].message)


def test_a_lane_that_a_vector_lacks_is_a_stray_write(tmp_path):
    (tmp_path / "lanes.glsl").write_text("""#version 450 core
    layout(binding = 0) writeonly buffer Out { vec4 t_out[]; };
    layout(local_size_x = 100) in;
    void main() { t_out[0][gl_GlobalInvocationID.x] = 1.0; }""")

    @lab.custom_op(template=tmp_path / "lanes.glsl", example=(X,))
    def ones(x):
        return torch.ones_like(x)

    assert "Thread 4 uses t_out[0][4], which" in verify_once(ones).findings[0].message
