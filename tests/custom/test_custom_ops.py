"""Custom ops: the body language, the reports on faulty shaders, and the tools round them."""

import json
import os
import re

import numpy as np
import pytest
import torch
from support import STORAGES, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.custom import autotune_cache
from etvk_lab.custom import op as op_module
from etvk_lab.gpu.device import open_device
from etvk_lab.gpu.shaderc import compile_glsl

SWIGLU = "out = x / (1.0 + exp(-x)) * y;"
DOUBLE = "if (GLOBAL.x < x_numel) out_store(GLOBAL.x, 2.0 * x_load(GLOBAL.x));"


@pytest.fixture(autouse=True)
def no_op_or_winner_outlives_its_test(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune_cache, "cache_folder", lambda: tmp_path / "cache")
    yield
    for op in list(op_module._DEFINED.values()):
        op.remove()


def swiglu_op(statement=SWIGLU):
    @lab.custom_op(elementwise=statement)
    def swiglu(x, y):
        return torch.nn.functional.silu(x) * y

    return swiglu


def double_op(body=DOUBLE, **settings):
    @lab.custom_op(glsl=body, **settings)
    def double(x):
        return 2 * x

    return double


def add_norm_op(**settings):
    @lab.custom_op(
        glsl="""
        int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
        int end = row < x_rows ? x_columns : 0;
        float squares = 0.0;
        for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
          vec4 values = x_load4(row, i) + y_load4(row, i);
          total_store4(row, i, values);
          squares += dot(values, values);
        }
        float scale = inversesqrt(cluster_sum(squares) / x_columns + eps);
        for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE)
          normed_store4(row, i, (x_load4(row, i) + y_load4(row, i)) * scale * w_load4(i));
        """,
        outputs=("total", "normed"),
        threads=lambda x, CLUSTER_SIZE: x.rows * CLUSTER_SIZE,
        example=(torch.randn(5, 12), torch.randn(5, 12), torch.randn(12)),
        **{"tune": {"CLUSTER_SIZE": 16}, **settings},
    )
    def add_norm(x, y, w, *, eps=1e-5):
        total = x + y
        return total, total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * w

    return add_norm


def call(op, *inputs, **numbers):
    g = lab.Graph()
    values = (g.input(f"in{i}", x.shape, x.dtype) for i, x in enumerate(inputs))
    g.output(g.op(op, *values, **numbers))
    return g


def kinds(report):
    return [finding.kind for finding in report.findings]


def ops(graph):
    return [node.op.short_name for node in graph.nodes]


# Using an op


def test_an_op_is_a_function_a_node_and_a_name():
    swiglu, x, y = swiglu_op(), torch.randn(2, 3, 7), torch.randn(3, 1)
    expected = torch.nn.functional.silu(x) * y
    assert torch.equal(swiglu(x, y), expected)
    for graph in (call(swiglu, x, y), call("swiglu", x, y), lab.trace(swiglu, (x, y))):
        program = on_vulkan(graph)
        assert list(program.dispatches.kernel) == ["swiglu"]
        assert_close(program(x, y), expected)


def test_a_right_op_passes_in_every_layout():
    report = swiglu_op().verify()
    assert report and report.ok and report.table.layout.nunique() == 8
    assert "large" in set(report.table["values"])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_reduction_with_two_outputs_serves_other_ranks_and_dynamic_dims(storage):
    add_norm, g = add_norm_op(), lab.Graph()
    shape = (2, lab.Dim("S", max=9), 70)
    x, y, w = g.input("x", shape), g.input("y", shape[1:]), g.input("w", (70,))
    g.output(g.op(add_norm, x, y, w, eps=0.5))
    program = on_vulkan(g, storage=storage)
    for length in (1, 9):
        inputs = torch.randn(2, length, 70), torch.randn(length, 70), torch.randn(70)
        assert_close(program(*inputs), add_norm(*inputs, eps=0.5))


@pytest.mark.slow
def test_shared_memory_a_grid_of_threads_and_both_kinds_of_index():
    @lab.custom_op(
        glsl="""
        shared float tile[8][9];
        ivec2 at = ivec2(gl_LocalInvocationID.xy), corner = 8 * GROUP.xy;
        tile[at.y][at.x] = x_load(corner.y + at.y, corner.x + at.x);
        barrier();
        int row = corner.x + at.y, column = corner.y + at.x;
        if (row >= out_size(0) || column >= out_size(-1)) return;
        if (row == 0) out_store(column, tile[at.x][at.y]);
        else out_store(row, column, tile[at.x][at.y]);
        """,
        workgroup=(8, 8),
        threads=lambda x: (x.columns, x.rows),
    )
    def transposed(x):
        return x.t()

    assert transposed.verify().ok


def test_subgroups_and_an_integer_that_changes_at_each_call():
    @lab.custom_op(
        glsl="""
        float share(int i) { return i < x_columns ? x_load(GROUP.x, i) : 0.0; }
        void main() {
          float total = 0.0;
          for (int i = 0; i < x_columns; i += THREADS) total += subgroupAdd(share(i + THREAD));
          if (THREAD == 0) out_store(GROUP.x, total + float(shift));
        }""",
        workgroup=(size := open_device(None).adapter.capabilities.subgroup_size),
        threads=lambda x: x.rows * size,
    )
    def row_sums(x, shift: int):
        return x.sum(-1) + shift

    g, x = lab.Graph(), torch.randn(3, 41)
    g.output(g.op(row_sums, g.input("x", x.shape), g.scalar("shift")))
    program = on_vulkan(g)
    for shift in (0, -7):
        assert_close(program(x, shift), x.sum(-1) + shift)
    with pytest.raises(lab.LabError, match="lacks subgroup"):
        lab.compile(g, limits=lab.Limits(without={"subgroups"}))


def test_names_that_glsl_reserves_are_fine():
    def mixed(input, filter_, gl_x, step=0.5, texel: int = 2):
        return (input * filter_ + gl_x) * step + texel

    inputs = torch.randn(3, 3, 5).unbind()
    loads = "(input_load(i) * filter__load(i) + gl_x_load(i)) * step * step(0.0, 1.0) + texel"
    for body in (
        {"elementwise": "out = (input * filter_ + gl_x) * step + texel;"},
        {"glsl": f"int i = GLOBAL.x; if (i < filter__numel) out_store(i, {loads});"},
    ):
        op = lab.custom_op(**body)(mixed)
        assert_close(on_vulkan(call(op, *inputs, step=3))(*inputs), mixed(*inputs, step=3))


def test_a_rank_that_would_change_the_meaning_is_refused():
    @lab.custom_op(glsl=DOUBLE)
    def along_axis_one(x):
        return x.softmax(1)

    with pytest.raises(lab.LabError, match="written for tensors of rank 2"):
        on_vulkan(call(along_axis_one, torch.randn(2, 3, 4)))


@pytest.mark.parametrize(
    "settings, function, message",
    [
        ({"elementwise": "out = x;", "glsl": "x"}, "def f(x): return x", "either elementwise"),
        ({"elementwise": "out = x;"}, "def f(*xs): return xs[0]", r"parameter \*xs"),
        ({"elementwise": "out = x;"}, "def f(x): return x.view(7)", "example="),
        ({"elementwise": "out = x;"}, "def f(x): return x.sum(-1)", "not elementwise"),
        ({"elementwise": "out = x;"}, "def f(x): return x.add_(1)", "writes to 'x'"),
        ({"elementwise": "out = x;"}, "def f(x): return (-x.abs()).log()", "any shader would"),
        ({"elementwise": "out = x;"}, "def f(out): return out", "outputs="),
        ({"elementwise": "out = x;"}, "def remove_copies(x): return x", "Rename"),
        ({"glsl": DOUBLE, "tune": {"tile": [1]}}, "def f(x): return x", "capitals"),
        ({"glsl": DOUBLE, "threads": lambda z: 1}, "def f(x): return x", "asks for 'z'"),
        ({"glsl": DOUBLE, "threads": 2.5}, "def f(x): return x", "counts of threads"),
        ({"glsl": "x_store(0, 1.0);"}, "def f(x): return x", "'x' is an input"),
        ({"glsl": "out_data[999] = 1.0;"}, "def f(x): return x", "checks each access"),
        ({"glsl": DOUBLE, "workgroup": 1 << 14}, "def f(x): return x", "16384 threads passes"),
        (
            {"glsl": "shared vec4 big[1 << 16]; shared float one;\nbig[0].x = one;"},
            "def f(x): return x",
            "1,048,592 bytes of shared memory",
        ),
    ],
)
def test_a_bad_definition_is_refused_with_the_way_out(settings, function, message):
    namespace = {}
    exec(function, {}, namespace)
    with pytest.raises(lab.LabError, match=message):
        lab.custom_op(**settings)(*namespace.values()).verify()


# Planted faults


def test_a_syntax_error_points_at_the_users_own_line():
    @lab.custom_op(
        elementwise="""
        float gate = x / (1.0 + exp(-x));
        out = gate * why;  // the mistake
        """
    )
    def swiglu(x, y):
        return torch.nn.functional.silu(x) * y

    with open(__file__) as file:
        line = next(n for n, text in enumerate(file, 1) if "// the mistake" in text)
    with pytest.raises(lab.LabError) as error:
        swiglu.verify()
    assert f"line 3 of the GLSL (line {line} of test_custom_ops.py): 'why'" in str(error.value)
    assert re.search(r"> +3 \| +out = gate \* why;", str(error.value))
    with pytest.raises(lab.LabError, match="line 3 of the GLSL.*syntax error"):
        double_op("shared float a[4];\nint i = 0;\nout_store(i, 1.0 +);").verify()


def test_a_wrong_formula_is_reported_and_never_timed():
    comparison = swiglu_op("out = x / (1.0 + exp(x)) * y;").compare()
    assert not comparison.ok and kinds(comparison.verification) == ["wrong"]
    assert comparison.speedup is None and comparison.table.empty
    assert "PyTorch gives" in repr(comparison)
    page = comparison._repr_html_()
    assert "<img" in page and "×" not in page and "µs" not in page


@pytest.mark.slow
def test_a_formula_that_overflows_fails_on_large_values_alone():
    report = swiglu_op("out = x * exp(x) / (1.0 + exp(x)) * y;").verify()
    assert kinds(report) == ["wrong"] and "Only cases with large values fail" in repr(report)


@pytest.mark.slow
def test_a_missed_tail_is_reported_as_unwritten():
    body = "int i = 4 * GLOBAL.x; if (i + 4 <= x_numel) out_store4(i, 2.0 * x_load4(i));"
    report = double_op(body).verify()
    assert kinds(report) == ["unwritten"] and report.table.ok[0]
    where = report.findings[0].where.flatten()
    assert torch.equal(where, torch.arange(len(where)) >= len(where) // 4 * 4) and where.any()


@pytest.mark.slow
def test_a_stray_write_is_reported_and_contained():
    double = double_op("out_store(GLOBAL.x, 2.0 * x_load(GLOBAL.x));")
    assert kinds(double.verify()) == ["stray write"]
    for body in (
        "out_store(GLOBAL.x - (1 << 30), x_load(GLOBAL.x + (1 << 30)));",
        f"shared float a[4];\na[THREAD << 20] = 1.0; {DOUBLE}",
        f"float a = min(1, 2), b[2][3]; b[1][THREAD] = 1.0; {DOUBLE}",
    ):
        with pytest.raises(lab.LabError, match="double: an index lies outside"):
            on_vulkan(call(double_op(body), torch.ones(3, 5)))(torch.ones(3, 5))


@pytest.mark.slow
def test_results_that_vary_between_runs_are_reported():
    # It depends on what the output held before, by less than the tolerance.
    drift = "(isnan(out_load(GLOBAL.x)) ? 2.0 : 2.00001)"
    assert kinds(double_op(DOUBLE.replace("2.0", drift)).verify()) == ["varies"]


@pytest.mark.slow
def test_a_body_that_ignores_a_number_fails():
    @lab.custom_op(elementwise="out = x * 0.5;")
    def scaled(x, scale=0.5):
        return x * scale

    assert kinds(scaled.verify()) == ["wrong"]


@pytest.mark.slow
@pytest.mark.parametrize("filler, faults", [("-INFINITY", []), ("0.0", ["wrong"])])
def test_an_infinity_that_is_meant_is_judged(filler, faults):
    @lab.custom_op(elementwise=f"out = x < 0.0 ? {filler} : x;")
    def masked(x):
        return x.masked_fill(x < 0, -torch.inf)

    assert kinds(masked.verify()) == faults


# Fusing


def test_the_rule_applies_only_when_named_and_in_any_spelling():
    swiglu_op()
    g, inputs = lab.Graph(), [torch.randn(2, 3, 5), torch.randn(5)]
    x, y = g.input("x", (2, lab.Dim("S", max=4), 5)), g.input("y", (5,))
    g.output(g.op("neg", g.op("mul", g.op("mul", y, g.op("sigmoid", g.op("clone", x))), x)))
    assert "swiglu" not in lab.rewrite(g).applied
    assert ops(lab.rewrite(g, {"swiglu"}).after) == ["swiglu", "neg"]
    program = on_vulkan(g, fuse={"builtin", "swiglu"})
    assert_close(program(*inputs), -torch.nn.functional.silu(inputs[0]) * inputs[1])
    assert not lab.rules().set_index("name").builtin["swiglu"]


def test_a_match_reads_its_numbers_from_the_graph_and_keeps_a_shared_output(tmp_path):
    def block(x, y, w):
        total = y + x
        early = total.tanh()
        return early, w * torch.nn.functional.rms_norm(total, [6], eps=0.125)

    add_norm_op()
    inputs = torch.randn(2, 3, 6), torch.randn(2, 3, 6), torch.randn(6)
    lab.trace(block, inputs).save(tmp_path / "block.etvk")
    graph = lab.load(tmp_path / "block.etvk")
    after = lab.rewrite(graph, {"add_norm"}).after
    assert ops(after) == ["add_norm", "tanh"] and after.nodes[0].arguments["eps"] == 0.125
    assert_close(on_vulkan(graph, fuse={"add_norm"})(*inputs), block(*inputs))


@pytest.mark.slow
def test_a_match_is_proved_at_the_graphs_own_sizes():
    @lab.custom_op(glsl=DOUBLE)
    def gate(x, gain=2.0):
        half = x.shape[-1] // 2
        return x[..., :half].tanh() * x[..., half:] / gain

    def found(function):
        after = lab.rewrite(lab.trace(function, (torch.randn(3, 8),)), {"gate"}).after
        return [node.arguments["gain"] for node in after.nodes if node.op is gate.definition]

    assert found(lambda x: 0.25 * x.chunk(2, -1)[1] * x.chunk(2, -1)[0].tanh()) == [4.0]
    assert found(lambda x: x[:, 4:].tanh() * x[:, :4] / 2) == []
    assert found(lambda x: x[:, :2].tanh() * x[:, 2:4] / 2) == []


def test_a_wrong_fused_shader_is_blamed_by_check():
    swiglu_op("out = x * y;")
    graph = lab.trace(
        lambda x, y: torch.nn.functional.silu(x) * y + 1, torch.randn(2, 3, 5).unbind()
    )
    assert "silu" in on_vulkan(graph, fuse={"swiglu"}).check().first_bad


# Replacing


def test_defining_an_op_again_leaves_nothing_stale():
    x = torch.randn(3, 5)
    old = double_op(DOUBLE.replace("2.0", "3.0"))
    by_hand, plain = call("double", x), lab.trace(lambda x: x * 2, (x,))
    compiled = on_vulkan(plain, fuse={"double"})
    new = double_op()
    for graph in (by_hand, plain, lab.trace(new, (x,))):
        assert_close(on_vulkan(graph, fuse={"double"})(x), 2 * x)
    assert_close([compiled(x), on_vulkan(call(old, x))(x)], [3 * x, 3 * x])

    @lab.custom_op(elementwise="out = x * y;")
    def double(x, y):
        return x * y

    assert not lab.rewrite(plain, {"double"}).applied
    assert_close(on_vulkan(lab.trace(double, (x, x + 1)))(x, x), x * x)
    assert_close(on_vulkan(by_hand)(x), 2 * x)
    double.remove()
    with pytest.raises(lab.LabError, match="no rule 'double'"):
        lab.rewrite(plain, {"double"})


@pytest.mark.slow
def test_the_cell_magic(tmp_path):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={})
    shell.extension_manager.load_extension("etvk_lab")
    shell.ex("def triple(x): return 3 * x")
    assert not shell.run_cell_magic("glsl", "triple", "out = 2.0 * x;")
    with pytest.raises(lab.LabError, match="line 3 of the cell"):
        shell.run_cell_magic("glsl", "triple", "\nout = 3.0 * z;")
    line = "triple threads=lambda x: x.numel(), tune={'GAIN': [3.0]}"
    assert shell.run_cell_magic("glsl", line, DOUBLE.replace("2.0", "GAIN"))
    assert "#define GAIN 3.0" in shell.user_ns["triple"].source()
    for line, message in [("nothing", "already defined"), ("triple thread=1", "'threads'")]:
        with pytest.raises(lab.LabError, match=message):
            shell.run_cell_magic("glsl", line, "out = x;")


# Comparing, tuning and exporting


@pytest.mark.slow
def test_compare_counts_dispatches_and_bytes():
    x = torch.randn(16, 64)
    comparison = swiglu_op().compare(x, x)
    assert comparison.table.dispatches.to_dict() == {
        "unfused": 2,
        "built-in rules": 1,
        "custom op": 1,
    }
    assert list(comparison.table.bytes / x.nbytes) == [5, 3, 3]
    assert comparison.speedup == comparison.table.us["unfused"] / comparison.table.us["custom op"]
    assert comparison.device in repr(comparison) and len(comparison.plot().axes) == 2


@pytest.mark.slow
def test_the_tuner_drops_bad_variants_and_remembers_the_winner(tmp_path, capsys):
    space = {"THREADS": [1 << 14, 64], "GAIN": [2.5, 2.0]}
    body, best = DOUBLE.replace("2.0", "GAIN"), {"THREADS": 64, "GAIN": 2.0}
    tuning = double_op(body, tune=space).tune()
    assert "variant" in capsys.readouterr().err
    assert tuning.best == best and sorted(tuning.table.status) == ["illegal"] * 2 + ["ok", "wrong"]
    assert tuning.table.us.count() == 1 and "<img" in tuning._repr_html_()
    autotune_cache._this_process.clear()
    assert "local_size_x = 64" in double_op(body, tune=space).source()
    assert double_op(body + " // edited", tune=space).constants != best
    (file,) = (tmp_path / "cache").rglob("*.json")
    for damage in (b"\xff{", b"[]", b'{"constants": {"THREADS": "; evil"}}'):
        file.write_bytes(damage)
        assert double_op(body, tune=space).constants == {"THREADS": 1 << 14, "GAIN": 2.5}
    with pytest.raises(lab.LabError, match="No variant of double works"):
        double_op(body, tune={"GAIN": [1.0]}).tune(progress=False)


def test_a_cache_that_cannot_be_written_is_harmless(tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    autotune_cache.remember("kernel", "device", {"TILE": 4})
    assert autotune_cache.recall("kernel", "device") == {"TILE": 4}
    assert autotune_cache.recall("kernel", "another device") is None


@pytest.mark.parametrize("storage", STORAGES)
def test_export(tmp_path, storage):
    add_norm, inputs = add_norm_op(), (torch.randn(3, 6), torch.randn(3, 6), torch.randn(6))
    add_norm.export(tmp_path / "out", *inputs, eps=0.5, storage=storage, CLUSTER_SIZE=4)
    files = {os.path.splitext(path)[1]: path for path in (tmp_path / "out").iterdir()}
    table, source = json.loads(files[".json"].read_text()), files[".glsl"].read_text()
    assert files[".spv"].read_bytes() == compile_glsl(
        source, tuple(map(int, table["vulkan"].split(".")))
    )
    assert [row.get("tensor") for row in table["bindings"]] == [*"xyw", "total", "normed", None]
    for row in table["bindings"][:-1]:
        assert re.search(rf"binding = {row['binding']}\b.* {row['tensor']}_(data|image)", source)
    assert table["constants"] == {"CLUSTER_SIZE": 4} and table["workgroups"] == [1, 1, 1]
    vectors = np.load(files[".npz"])
    assert np.array_equal(vectors["input_w"], inputs[2])
    assert np.array_equal(vectors["expected_normed"], add_norm(*inputs, eps=0.5)[1])


def test_clusters_share_a_row():
    body = """
    int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
    float sum = 0.0;
    for (int i = THREAD_IN_CLUSTER; i < x_columns; i += CLUSTER_SIZE) sum += x_load(row, i);
    sum = cluster_sum(sum);
    if (THREAD_IN_CLUSTER == 0 && row < x_rows) out_store(row, sum);
    """

    @lab.custom_op(
        glsl=body, tune={"CLUSTER_SIZE": [4]}, threads=lambda x, CLUSTER_SIZE: x.rows * CLUSTER_SIZE
    )
    def row_sums(x):
        return x.sum(-1)

    graph, x = lab.Graph(), torch.randn(67, 37)
    graph.output(graph.op(row_sums, graph.input("x", x.shape)))
    assert_close(on_vulkan(graph)(x), x.sum(-1))
    row_sums.remove()
