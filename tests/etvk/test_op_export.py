"""`export(format="etvk")`, as far as the ExecuTorch wheel can follow it."""

import ast
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import etvk_models
import pytest
import torch
import yaml
from prototypes import (  # noqa: F401
    define_above_average,
    define_add_norm,
    define_capped,
    define_gate,
    define_linear_gelu,
    define_rope_cache,
    forget_ops,
)
from torch.testing import assert_close

import etvk_lab as lab
from etvk_lab.ops import registry

GLSL = "backends/vulkan/runtime/graph/ops/glsl"
DEFINITIONS = {
    "gate": define_gate,
    "add_norm": define_add_norm,
    "rope_cache": define_rope_cache,
    "above_average": define_above_average,
    "linear_gelu": define_linear_gelu,
    "capped": define_capped,
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for define in DEFINITIONS.values():
        op = define()
        op.export(folder, format="etvk")
        op.remove()
    return folder


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def lowered(exported):
    python(etvk_models.__file__, exported)
    return exported


def test_the_files_are_laid_out_as_in_executorch(tmp_path):
    files = define_add_norm().export(tmp_path, format="etvk")
    assert {file.relative_to(tmp_path).as_posix() for file in files} == {
        f"{GLSL}/custom_add_norm.glsl",
        f"{GLSL}/custom_add_norm.yaml",
        "backends/vulkan/runtime/graph/ops/impl/CustomAddNorm.cpp",
        "backends/vulkan/test/test_custom_add_norm.py",
        "backends/vulkan/test/test_custom_add_norm.npz",
        "add_norm_etvk.py",
        "README_add_norm.md",
    }
    assert set(files) == {file for file in tmp_path.rglob("*") if file.is_file()}
    assert not any(b"etvk_lab" in file.read_bytes() for file in files)


@pytest.mark.slow
def test_executorchs_generator_compiles_every_variant(exported, tmp_path):
    import executorch

    generator = Path(executorch.__path__[0], "backends/vulkan/runtime/gen_vulkan_spv.py")
    places = "--glsl-paths", exported / GLSL, "--output-path", tmp_path, "-t", tmp_path / "cache"
    python(generator, *places, "--glslc-path", "glslc", "--nthreads", 1)
    assert {file.stem for file in tmp_path.glob("*.spv")} == {
        f"custom_{name}_{storage}_{dtype}"
        for name in DEFINITIONS
        for storage in ("buffer", "texture3d")
        for dtype in ("float", "half")
    }
    assert not any(
        "subgroup" in f.read_text().replace("any subgroup", "") for f in tmp_path.glob("*.glsl")
    )


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_an_exported_template_runs_at_other_shapes(exported, storage):
    sizes = {f"{name}_sizes": name for name in ("x", "update", "weight", "total", "normed")}
    original = define_add_norm()
    op = lab.custom_op(
        template=exported / GLSL / "custom_add_norm.glsl",
        bind=sizes | {f"t_{name}": name for name in sizes.values()} | {"eps": "eps"},
        **original.settings | {"tune": None, "threads": lambda x: 16 * x.rows},
    )(original)
    g, shape = lab.Graph(), (lab.Dim("S", max=70), 131)
    weight = torch.randn(131)
    g.output(g.op(op, g.input("x", shape), g.input("update", shape), weight, 0.5))
    program = lab.compile(g, storage=storage, fallback="error")
    for length in (70, 3):
        x, update = 30 * torch.randn(2, length, 131)
        assert_close(program(x, update), original(x, update, weight, 0.5), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["called", "plain"])
def test_a_lowered_model_runs_in_the_lab(lowered, spelling):
    with pytest.raises(lab.LabError, match="custom_op"):
        lab.load(lowered / f"{spelling}.pte")
    ops = {name: define() for name, define in DEFINITIONS.items()}
    if spelling == "called":
        calls = {"gate": 1, "add_norm": 1, "rope_cache": 1}
        model, storage, lengths = etvk_models.calling(*map(ops.get, calls)), "texture", (7, 2)
    else:
        calls = {"gate": 1, "add_norm": 1, "linear_gelu": 2, "capped": 1}  # and no near miss
        model, storage, lengths = etvk_models.in_plain_ops(), "buffer", (9, 9)
    graph = lab.load(lowered / f"{spelling}.pte")
    for name, count in calls.items():
        nodes = [node for node in graph.nodes if node.op is ops[name].definition]
        assert [graph.delegates[node.name] is not None for node in nodes] == [True] * count
    assert all(graph.delegates[node.name] is None for node in graph.nodes if "erf" in node.op.name)
    program = lab.compile(graph, storage="exported", fallback="error")
    assert set(program.tensors.query("role == 'activation'")["storage"]) == {storage}
    for step, length in enumerate(lengths):
        inputs = model.inputs(length, step)
        assert_close(program(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_exported_test_passes(exported, name):
    assert "OK" in python(exported / f"backends/vulkan/test/test_custom_{name}.py").stderr


@pytest.mark.slow
def test_single_elements_are_stored_to_buffers(tmp_path):
    @lab.custom_op(
        glsl="""
        int row = GROUP.x;
        float top = -INFINITY;
        for (int i = THREAD; i < x_columns; i += THREADS) top = max(top, x_load(row, i));
        top = cluster_max(top);
        if (THREAD == 0) out_store(row, top * cos + mask_load(row));
        """,
        threads=lambda x, THREADS: x.rows * THREADS,
        workgroup=32,
        example=(torch.randn(6, 20), torch.rand(6) > 0.5),
    )
    def peak(x, mask, cos=2.0):
        return x.amax(-1) * cos + mask

    peak.export(tmp_path, format="etvk")
    assert '"t_out", DTYPE, "buffer"' in (tmp_path / GLSL / "custom_peak.glsl").read_text()
    assert "outputs_storage=utils.CONTIGUOUS_BUFFER" in (tmp_path / "peak_etvk.py").read_text()


def doubled(x):
    return 2 * x


ROWS = {
    "glsl": """
    int row = GLOBAL.y, i = 4 * GLOBAL.x;
    if (row < x_rows && i < x_columns)
      out_store4(row, i, B * x_load4(row, i) / sqrt(float(x_columns)) + y_load4(row, i));
    """,
    "threads": lambda x: ((x.columns + 3) // 4, x.rows),
    "workgroup": (8, 8),
    "tune": {"B": [1.0]},  # ET-VK's generator has a B of its own
}


def scaled(x, y):
    return x / math.sqrt(x.shape[-1]) + y


@pytest.mark.slow
def test_an_export_keeps_to_what_the_op_declares(tmp_path):
    example = torch.randn(1, 20), torch.randn(1, 20)
    op = lab.custom_op(**ROWS, example=example, storages="buffer", precisions="fp32")(scaled)
    op.export(tmp_path, format="etvk")
    variants = yaml.safe_load((tmp_path / GLSL / "custom_scaled.yaml").read_text())["custom_scaled"]
    assert variants["parameter_names_with_default_values"]["TUNED_B"] == "1.0"
    assert variants["generate_variant_forall"] == {
        "STORAGE": [{"VALUE": "buffer"}],
        "DTYPE": [{"VALUE": "float"}],
    }
    assert "is_scalar_array=False" in (tmp_path / GLSL / "custom_scaled.glsl").read_text()

    # The README's lines stand alone. Neither the example's 1 nor its width, which went through
    # Python, binds the op, but it does not broadcast.
    features, cases = re.findall(
        "```python\n(.*?)```", (tmp_path / "README_scaled.md").read_text(), re.DOTALL
    )
    names = {"torch": torch, "update_features": lambda name: lambda function: function}
    exec(features, names)
    x = torch.empty(2, 5, 7)
    assert names["scaled_supports"](x, x, x)
    for y in (x[:, :, :1], x[:, :1], x[0], x.half()):
        assert not names["scaled_supports"](x, x, y)
    assert '"et_vk.custom_scaled.default"' in ast.get_source_segment(
        cases, ast.parse(cases).body[0].decorator_list[0]
    )


@pytest.mark.slow
def test_name_sets_the_name_in_etvk(tmp_path):
    op = define_gate()
    for name, reason in [("rms_norm", "already"), ("../up", "small letters"), ("if", "small")]:
        with pytest.raises(lab.LabError, match=reason):
            op.export(tmp_path, format="etvk", name=name)
    with pytest.raises(lab.LabError, match="goes with"):
        op.export(tmp_path, name="fast_gate")
    texts = {
        file.name: file.read_text()
        for file in op.export(tmp_path, format="etvk", name="fast_gate")
        if file.suffix != ".npz"
    }
    assert not any("custom_gate" in name + text for name, text in texts.items())
    assert "VK_REGISTER_OP(et_vk.fast_gate.default" in texts["FastGate.cpp"]
    assert len(texts["fast_gate_etvk.py"].splitlines()) < 135
    op = define_gate()  # as when its cell runs again
    assert registry.candidates("et_vk.fast_gate.default") == [op.definition]


def test_a_packed_weight_is_refused_by_name(tmp_path):
    op = lab.custom_op(**ROWS, prepack={"y": torch.clone})(scaled)
    with pytest.raises(lab.LabError, match="prepack= for 'y'"):
        op.export(tmp_path, format="etvk")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("float kept[x_columns];", "at run time.*\nline 2 of the GLSL.*array size"),
        ("float total = subgroupAdd(1.0);", "line 2 of the GLSL.*any subgroup size"),
        ('printf("%d", i);', "line 2 of the GLSL.*only in the lab"),
        ("// costs $3", "line 2 of the GLSL.*generator"),
        ("if (i == 7) return;", "Nothing was written.*never written"),
    ],
)
def test_a_body_that_cannot_be_exported_is_refused(tmp_path, line, reason):
    glsl = f"int i = GLOBAL.x;\n{line}\nif (i < x_numel) out_store(i, 2 * x_load(i));"
    with pytest.raises(lab.LabError, match=reason):
        lab.custom_op(glsl=glsl)(doubled).export(tmp_path / "out", format="etvk")
    assert not (tmp_path / "out").exists()


def test_a_function_that_cannot_be_exported_is_refused(tmp_path):
    factor = torch.tensor(2.0)

    @lab.custom_op(elementwise="out = 2 * x;")
    def closed(x):
        return factor * x

    @lab.custom_op(elementwise="out = 2 * x;")
    def literal(x):
        return doubled(x)

    glsl = "for (int i = GLOBAL.x; i < x_numel; i += THREADS) out_store(i, 2 * x_load(i));"
    branching = lab.custom_op(glsl=glsl, threads=lambda x: min(x.numel(), 256))(doubled)
    reasons = {closed: "'factor', a Tensor", literal: "for 'literal'", branching: "threads must"}
    for op, reason in reasons.items():
        with pytest.raises(lab.LabError, match=reason):
            op.export(tmp_path, format="etvk")
    with pytest.raises(lab.LabError, match="Did you mean 'etvk'"):
        closed.export(tmp_path, format="et-vk")
