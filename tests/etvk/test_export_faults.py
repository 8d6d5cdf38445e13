"""What `to_pte` must not write wrongly, or so that ET-VK aborts, and what finds such files."""

import importlib.metadata
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from decoders import TINY
from pte_exports import Module, lower
from stand_ins import StandInRunner
from support import ROOT, as_list, assert_close

import etvk_lab as lab
from etvk_lab.etvk.pte import forms
from etvk_lab.etvk.pte.tensors import gpu_tensors
from etvk_lab.etvk.runtime.runners import Runner
from etvk_lab.importers.pte import mapping
from etvk_lab.measure.end_to_end import calls_in_pytorch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
NO_LIMITS = lab.Limits()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


def reopened(graph, path, **options):
    graph.to_pte(path, **options)
    assert lab.fits(path, NO_LIMITS).empty
    return lab.load(path)


def results(graph, calls):
    return [[each[value] for value in graph.outputs] for each in calls_in_pytorch(graph, calls)[0]]


def assert_gives(graph, function, *calls):
    for found, inputs in zip(results(graph, calls), calls, strict=True):
        assert_close(tuple(found), tuple(as_list(function(*inputs))))


def on_cpu(graph):
    return {node.op.short_name for node in graph.nodes if graph.delegates[node.name] is None}


def test_a_state_is_read_before_it_is_written(path):
    def forward(self, x):
        new = x * 2
        y = new - self.last
        self.last = new
        return y

    graph = reopened(lab.trace(Module(forward, last=torch.zeros(1)), (torch.ones(1),)), path)
    calls = [(torch.tensor([x]),) for x in (1.0, 2.0, 4.0)]
    assert [y.item() for (y,) in results(graph, calls)] == [2, 2, 4]


def random_graph_with_state(seed):
    chooser, graph = random.Random(seed), lab.Graph()
    states = [graph.state(f"s{n}", (3, 3), initial=torch.randn(3, 3)) for n in range(seed % 3 + 1)]
    values = [graph.input("x", (3, 3)), *states]
    for _ in range(7):
        op = chooser.choice(["add", "mul", "mm", "tanh", "t", "clone", "assign", "assign"])
        a, b = chooser.choice(values), chooser.choice(values)
        if op == "assign":
            graph.assign(chooser.choice([s for s in states if s is not a] or [a]), a)
        else:
            values.append(graph.op(op, *((a, b) if op in ("add", "mul", "mm") else (a,))))
    graph.output(graph.op("sub", values[0], values[-1]), chooser.choice(values[1:]))
    return graph


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.large) for n in range(3, 60))]
)
def test_random_graphs_with_state_come_back_the_same(path, seed):
    torch.manual_seed(seed)
    graph, calls = random_graph_with_state(seed), [(torch.randn(3, 3) / 2,) for _ in range(4)]
    for found, right in zip(
        results(reopened(graph, path), calls), results(graph, calls), strict=True
    ):
        assert_close(tuple(found), tuple(right))


@pytest.mark.parametrize(
    ("first", "how", "is_etvks"),
    [(0, {"window": 2}, False), (1, {}, False), (0, {"scale": 0.9, "window": 7}, True)],
)
def test_cached_attention_keeps_its_window_its_scale_and_its_first_rows(path, first, how, is_etvks):
    graph = lab.Graph()
    x, pos = graph.input("x", (1, 2, 2, 4)), graph.scalar("pos")
    caches = [
        graph.state(name, (1, 7, 2, 4), initial=torch.full((1, 7, 2, 4), first)) for name in "kv"
    ]
    graph.output(graph.op("sdpa_with_kv_cache", x, x, x, *caches, pos, **how))
    loaded = reopened(graph, path)
    assert ("sdpa_with_kv_cache" in loaded.values) == is_etvks
    calls = [(torch.randn(1, 2, 2, 4), pos) for pos in (1, 3, 5)]
    found = results(loaded, [(x, torch.tensor([pos])) for x, pos in calls])
    assert_close(torch.cat(sum(found, [])), torch.cat(sum(results(graph, calls), [])))


def test_int64_is_narrowed_only_where_that_is_safe(path):
    table = torch.randn(9, 4)

    def function(x, ids):
        return x * 2 + 1, x > 5, F.embedding(ids + 1, table)

    graph = reopened(lab.trace(function, (torch.tensor([3]), torch.tensor([1, 7]))), path)
    assert_gives(graph, function, (torch.tensor([2**40]), torch.tensor([0, 5])))
    assert "embedding" not in on_cpu(graph)


@pytest.mark.large
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_decoders_with_four_bit_tables_or_a_scale(path, family):
    config = TINY | {"model_type": family, "num_hidden_layers": 1, "head_dim": 16}
    graph = reopened(lab.llama(config, 8, 4, "int4", quantize_embeddings=True), path)
    assert set(graph.delegates.values()) <= {0, None} and "embedding_q4gsw" in graph.values


def test_a_four_bit_table_gives_the_dtype_that_was_asked_for(path):
    graph = lab.Graph()
    table, scales = torch.randint(256, (5, 16), dtype=torch.uint8), torch.rand(5, 1).half()
    ids = graph.input("ids", (1, 3), torch.int64)
    x = graph.op("embedding_q4gsw", table, scales, 32, ids, True, torch.float16)
    graph.output(graph.op("linear_q4gsw", x, table, scales.T.contiguous(), 32))
    assert reopened(graph, path, fallback="error").outputs[0].type == "float16 [1, 3, 5]"


def test_dynamic_resampling(path):
    def function(x):
        rows = x[:, :, :, 0]
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(rows, scale_factor=2),
            F.interpolate(rows, size=7, mode="linear"),
        )

    dynamic = ({2: torch.export.Dim("H", min=2, max=12)},)
    graph = reopened(lab.trace(function, (torch.randn(1, 2, 4, 3),), dynamic_shapes=dynamic), path)
    assert_gives(graph, function, (torch.randn(1, 2, 12, 3),), (torch.randn(1, 2, 3, 3),))


def aborting(x, mask):
    y = F.scaled_dot_product_attention(x, x, x, mask.bool())
    return F.max_pool2d(F.layer_norm(y, (8,)), 2)


def masked():
    return torch.randn(1, 2, 5, 8), torch.ones(5, 5, dtype=torch.int32).tril(-1)


def test_equal_forms_keep_an_encoder_in_one_delegate(path):
    graph = reopened(lab.trace(aborting, masked()), path, fallback="error")
    assert set(graph.delegates.values()) == {0} and "sdpa" in graph.values
    assert_gives(graph, aborting, masked())  # its first query sees no key


def test_a_file_from_elsewhere_is_foretold_to_abort(path, tmp_path):
    lower(path, torch.export.export(Module(lambda self, *inputs: aborting(*inputs)), masked()))
    rows = lab.fits(path, NO_LIMITS)
    failing = {"to_dim_order_copy", "logical_not", "native_layer_norm", "max_pool2d_with_indices"}
    assert failing <= set(rows["name"]) and set(rows["limit"]) == {"runtime"}
    assert rows["suggestion"].str.contains("on_cpu").all()
    table = lab.explain(lab.load(path))
    assert set(table.query("executorch_runs_on == 'fails'")["node"]) == set(rows["name"])
    runner = StandInRunner(tmp_path / "runner")
    with pytest.raises(lab.LabError, match="ET-VK aborts on"), lab.native(path, runner.path) as ran:
        ran(*masked())
    runner.close()


def chain(*ops):
    graph = lab.Graph()
    x = graph.input("x", (3, 5))
    for place, op in enumerate(ops):
        x = graph.op(op, x, name=f"step{place}")
    graph.output(x)
    return graph


def test_nodes_and_ops_stay_on_the_cpu_by_name(path):
    graph = chain("sin", "tanh", "cos", "exp", "abs")
    blocked = {"operator_blocklist": ["aten.tanh.default"]}
    loaded = reopened(graph, path, on_cpu=["step0", "cos", "aten.exp.default"], partitioner=blocked)
    assert on_cpu(loaded) == {"sin", "tanh", "cos", "exp"}
    twice = lab.trace(lambda x: x.sin().sin(), (torch.ones(3),))
    table = lab.explain(twice, on_cpu=["sin"])  # a node's name comes before an op's
    assert list(table["executorch_runs_on"]) == ["cpu", "vulkan"]
    for wrong in (
        {"on_cpu": ["step9"]},
        {"on_cpu": 3},
        {"partitioner": {"operator_blocklist": ["tahn"]}},
    ):
        with pytest.raises(lab.LabError, match=r"step9|list of names|tahn"):
            lab.fits(chain("sin"), NO_LIMITS, **wrong)


def test_a_sweep_takes_export_options(tmp_path):
    runner = StandInRunner(tmp_path / "runner")
    options = {"on_cpu": ["step0", "nothing"], "partitioner": {"force_fp16": True}}
    (error,) = lab.sweep(chain("sin"), runner=runner.path, **options)["error"]
    runner.close()
    assert "on_cpu= names 'nothing'" in error
    with pytest.raises(lab.LabError, match="needs runner="):
        lab.sweep(chain("sin"), on_cpu=["sin"])


def test_a_wrong_file_is_refused_by_its_node_and_replaces_nothing(path, monkeypatch):
    monkeypatch.setattr(forms, "form_of", lambda node, *_: node.name == "step1" and torch.sinh)
    path.write_bytes(b"before")
    with pytest.raises(lab.LabError, match=r"step1: the file's result differs"):
        chain("neg", "sin", "abs").to_pte(path)
    assert path.read_bytes() == b"before"


def test_an_op_that_no_kernel_runs_is_named():
    table = lab.explain(chain("sin", "lgamma"))
    assert list(table["executorch_runs_on"]) == ["vulkan", "cpu"]
    assert "no kernel for aten.lgamma" in table["executorch_reason"][1]
    with pytest.raises(lab.LabError, match=r"step1: .*no kernel for aten.lgamma"):
        lab.fits(chain("sin", "lgamma"), NO_LIMITS)
    with pytest.raises(lab.LabError, match=r"round_1: .*no kernel for aten.round.decimals_out"):
        lab.fits(lab.trace(lambda x: x.round(decimals=1), (torch.ones(3),)), NO_LIMITS)


def test_attention_scores_count_against_the_buffer_limit():
    graph = lab.Graph()
    x, pos = graph.input("x", (1, 512, 32, 4)), graph.scalar("pos")
    caches = [graph.state(name, (1, 4096, 32, 4)) for name in "kv"]
    graph.output(graph.op("sdpa_with_kv_cache", x, x, x, *caches, pos, name="attend"))
    (row,) = lab.fits(graph, "android-2025", storage="buffer").itertuples()
    assert (row.name, row.limit, row.needed) == ("attend (scores)", "max_buffer_bytes", 256 << 20)


@pytest.mark.parametrize("name", ["int8_convnet", "int8_linear"])
def test_static_int8_needs_no_eight_bit_types(name):
    assert lab.fits(ROOT / f"tests/data/static_int8/{name}.pte", "android-2025").empty


def test_a_file_reopens_with_its_own_names_and_static_axes(path):
    graph, length = lab.Graph(), lab.Dim("T", max=6, min=2)
    x, n = graph.input("heads", (1, 8, 2 * length, 4)), graph.scalar("pos", max=3, min=0)
    graph.output(graph.op("tanh", graph.op("select", x, 3, n), name="mine"))
    graph.nodes[-1].module, graph.nodes[-1].line = "block.act", "model.py:7"
    loaded = reopened(graph, path)
    (node,) = (node for node in loaded.nodes if node.name == "tanh")
    assert (node.module, node.line) == ("block.act", "model.py:7")
    assert [(v.name, v.shape) for v in loaded.inputs] == [("heads", x.shape), ("pos", (1,))]
    assert loaded.file.origins["tanh"] == "mine"
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":2'))
    assert [value.name for value in lab.load(path).inputs] == ["input_0", "input_1"]


def test_windows_maps_no_file(monkeypatch):
    file = lab.data_file("pte/convnet.pte")
    monkeypatch.setattr(mapping, "COPIED_BYTES", 100)
    assert mapping.File(file).mapped
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        opened = mapping.File(file)
    assert not opened.mapped and opened.bytes == file.read_bytes()


def test_scalars_sorting_and_a_split_into_one_part(path):
    def function(a, x):
        return a + a, a.cumsum(0), x.split(3)[0].neg(), x.argsort(0), *x.sort(-1, True)

    inputs = (torch.tensor(1.5), torch.randn(3, 2))
    graph = reopened(lab.trace(function, inputs), path)
    assert_gives(graph, function, inputs)
    assert "add" in on_cpu(graph)


def test_nonzero_gives_its_rows_on_executorchs_own_kernel(tmp_path):
    runner, x = StandInRunner(tmp_path / "runner"), torch.randn(3, 4).relu()
    graph = lab.trace(lambda x: (x.nonzero(), x.argwhere()), (x,))
    with lab.native(graph, runner.path, on_cpu=["nonzero", "argwhere"]) as program:
        assert_close(tuple(program(x)), (x.nonzero(), x.argwhere()))
    runner.close()


def test_an_empty_output_has_the_length_that_the_runner_prints(tmp_path, monkeypatch, capsys):
    runner, run = StandInRunner(tmp_path / "runner"), Runner.run
    # The stand-in prints in this process.
    monkeypatch.setattr(Runner, "run", lambda *given: run(*given) + capsys.readouterr().out)
    graph = lab.trace(lambda x: x.nonzero(), (torch.tensor(2.0),))
    with lab.native(graph, runner.path, on_cpu=["nonzero"]) as program:
        assert [program(torch.tensor(x)).shape for x in (2.0, 0.0)] == [(1, 0), (0, 0)]
    runner.close()


def test_a_batch_norm_does_not_end_its_delegate(path):
    norm, x = torch.nn.BatchNorm2d(3), torch.randn(1, 3, 5, 7)
    norm(3 * x + 1)
    net = torch.nn.Sequential(norm, torch.nn.Tanh()).eval().requires_grad_(False)
    graph = reopened(lab.trace(net, (x,)), path)
    assert len(set(graph.delegates.values())) == 1
    assert not on_cpu(graph)
    assert_gives(graph, net, (x,))


def test_a_product_with_a_transposed_input_stays_on_vulkan(path):
    def function(x, y, bias):
        return x[0] @ y.T, F.linear(x, y, bias)

    inputs = torch.randn(2, 3, 7), torch.randn(5, 7), torch.randn(5)
    assert_gives(reopened(lab.trace(function, inputs), path, fallback="error"), function, inputs)


@pytest.mark.parametrize(
    ("function", "shape"), [(lambda x: x.roll(7, 0), (5,)), (lambda x: F.hardsigmoid(x), ())]
)
def test_a_delegate_may_read_only_constants(path, function, shape):
    x = torch.randn(shape)
    assert_gives(reopened(lab.trace(function, (x,)), path), function, (x,))


def test_constants_that_are_all_empty_still_fill_a_segment(path):
    inputs = torch.randn(2, 5), torch.randn(5)
    graph = reopened(lab.trace(lambda x, y: torch.block_diag(x, y), inputs), path)
    assert all(len(segment) for segment in graph.file.reader.segments)
    assert_gives(graph, torch.block_diag, inputs)


def test_a_3d_convolution_is_refused_by_name(path):
    graph = lab.trace(torch.nn.Conv3d(1, 2, 2).eval(), (torch.randn(1, 1, 3, 3, 3),))
    with pytest.raises(lab.LabError, match=r"conv3d: .*no kernel for a 3-D convolution"):
        graph.to_pte(path)


def test_shifts_have_cpu_kernels(path):
    def function(x, n):
        return x.bitwise_left_shift(n).float()

    inputs = torch.tensor([3, -40], dtype=torch.int32), torch.tensor([1, 2], dtype=torch.int32)
    assert_gives(reopened(lab.trace(function, inputs), path), function, inputs)


def test_a_rounding_to_int8_is_not_erased(path):
    graph = lab.Graph()
    x, how = graph.input("x", (3, 5)), (0.25, 0, -128, 127, torch.int8)
    rounded = graph.op("quantized_decomposed.quantize_per_tensor", graph.op("neg", x), *how)
    graph.output(graph.op("tanh", graph.op("dequantize_per_tensor", rounded, *how)))
    calls = [(torch.randn(3, 5),)]
    assert_close(*(results(each, calls)[0][0] for each in (reopened(graph, path), graph)))


def gaps_of_the_verbatim_file(graph, **options):
    return " ".join(lab.fits(graph, NO_LIMITS, verbatim=True, **options)["what"])


def test_padding_that_a_shader_gets_wrong_comes_before_the_convolution(path):
    wide, tiled, rows = torch.randn(2, 1, 7, 7), torch.randn(2, 1, 3, 3), torch.randn(3, 2, 3)

    def function(x):
        return (
            F.conv2d(x, wide, None, 1, (1, 3), groups=2),
            F.conv2d(x, tiled, None, 2, 1, groups=2),
            F.conv1d(x[:, :, 0], rows, None, 1, 2),
            F.conv2d(x, wide, None, 2, 3, groups=2),
        )

    dynamic = ({3: torch.export.Dim.DYNAMIC(min=4, max=12)},)
    graph = lab.trace(function, (torch.randn(1, 2, 7, 5),), dynamic_shapes=dynamic)
    assert gaps_of_the_verbatim_file(graph).count("this padding") == 3
    loaded = reopened(graph, path)
    assert sum(delegate is None for delegate in loaded.delegates.values()) == 1  # the last
    assert_gives(loaded, function, (torch.randn(1, 2, 7, 9),))


def test_masks_and_mixed_dtypes_have_forms_that_stay_on_vulkan(path):
    def function(x, n):
        same = n[:, None] == n
        return torch.where(same, x[..., :1], 0.5), torch.cat([x[0, :, 0], n]), x == x[:1]

    length = torch.export.Dim("S", min=2, max=6)
    inputs = torch.randn(2, 3, 4), torch.tensor([1, 7, 1], dtype=torch.int32)
    graph = lab.trace(function, inputs, dynamic_shapes=({1: length}, {0: length}))
    gaps = gaps_of_the_verbatim_file(graph)
    assert all(words in gaps for words in ("another name", "fewer dims", "1e-5"))
    # From 1.6 the exporter casts the parts of a cat itself.
    assert ("two dtypes" in gaps) == importlib.metadata.version("executorch").startswith("1.5")
    assert_gives(reopened(graph, path, fallback="error"), function, inputs)


def test_a_linear_of_int8_is_not_taken_for_a_quantised_one():
    inputs = tuple(torch.ones(shape, dtype=torch.int8) for shape in ((3, 8), (8, 8), (8,)))
    graph = lab.trace(lambda x, weight, bias: F.linear(x, weight, bias), inputs)
    assert "aborts on int8" in gaps_of_the_verbatim_file(graph)
    assert lab.explain(graph).delegates == 0


def test_only_a_positive_base_is_raised_to_a_tensor_on_vulkan():
    base = torch.tensor([2.0, 3.0])
    table = lab.explain(lab.trace(lambda x: (base**x, x**base), (torch.randn(2),)))
    assert list(table["executorch_runs_on"]) == ["vulkan", "cpu"]


def test_each_op_gets_the_layout_that_its_shader_is_right_in(path):
    table = torch.randn(9, 5)

    def function(ids):
        x = F.embedding(ids, table)
        return x.softmax(-1).sum(-1), x[None].rsqrt(), F.rms_norm(x, (5,), table[0])

    def layouts(**options):
        graph = lab.trace(function, (torch.tensor([[1, 8, 3]]),))
        tensors = gpu_tensors(reopened(graph, path, fallback="error", **options).file)
        return {t.op.split(".")[1]: t.layout for t in tensors if t.layout}

    found = layouts()
    assert found["_softmax"].storage == found["rsqrt"].storage == "buffer"
    assert found["sum"].storage == "texture" and "rms_norm" in found
    asked = layouts(storage="texture", packing="channels")
    assert (asked["_softmax"].storage, asked["embedding"].packing) == ("texture", "width")


def test_halves_are_added_up_in_fp32_and_a_mask_is_above_the_lowest_float(path):
    def function(x, mask):
        masked = x.float().masked_fill(mask, torch.finfo(torch.float32).min)
        return x.softmax(-1), x.var(-1), masked.softmax(-1)

    inputs = torch.randn(3, 3).half(), torch.ones(3, 3, dtype=torch.bool).triu()
    graph = reopened(lab.trace(function, inputs), path)
    sums = [node for node in graph.nodes if node.op.short_name.endswith(("softmax", "var"))]
    assert [node.inputs[0].dtype for node in sums] == [torch.float32] * 3
    (fill,) = (node for node in graph.nodes if node.op.short_name == "full")
    assert fill.arguments["fill_value"] == pytest.approx(-3.4e38)
    assert_gives(graph, function, inputs)


def test_an_added_mask_is_above_the_lowest_float(path):
    def function(x, mask):
        return (mask + x).softmax(-1)

    lowest = torch.finfo(torch.float32).min
    inputs = torch.randn(2, 3), torch.tensor([lowest, lowest, -torch.inf])
    graph = reopened(lab.trace(function, inputs), path)
    (softmax,) = (node for node in graph.nodes if node.op.short_name.endswith("softmax"))
    with lab.compile(graph) as program:
        assert program.read(softmax.inputs[0].name, *inputs).amax() > -3.402823e38
    assert set(graph.delegates.values()) == {0}
    assert_gives(graph, function, inputs)


def test_channels_last_never_reaches_a_delegate(path):
    def function(image):
        return F.pad(image.permute(0, 3, 1, 2), (1, 0, 0, 0), "replicate").sin()

    x = torch.randn(1, 2, 4, 3)
    graph = lab.trace(function, (x,))
    assert "another dim order" in gaps_of_the_verbatim_file(graph)
    loaded = reopened(graph, path)
    assert "sin" not in on_cpu(loaded)
    assert_gives(loaded, function, (x,))


def test_negative_padding_runs_on_executorchs_own_kernel(tmp_path):
    def function(x):
        return F.pad(x, (-1, 2, 1, -2))

    runner, x = StandInRunner(tmp_path / "runner"), torch.randn(3, 4)
    with lab.native(lab.trace(function, (x,)), runner.path, on_cpu=["pad"]) as program:
        assert_close(program(x), function(x))
    runner.close()


def test_a_length_with_a_loose_bound_comes_from_the_cpu():
    dynamic = ({0: torch.export.Dim.DYNAMIC(min=4, max=12)},)
    graph = lab.trace(lambda x: x[x.shape[0] // 2 :].sin(), (torch.ones(7),), dynamic)
    *_, cut, sin = lab.explain(graph).itertuples()
    assert "bound is loose" in cut.executorch_reason and sin.executorch_runs_on == "vulkan"


def test_log_softmax_keeps_minus_infinity_apart_from_the_shader(path):
    x = torch.tensor([0.5, -torch.inf, 2.0])
    graph = reopened(lab.trace(lambda x: x.log_softmax(0), (x,)), path, fallback="error")
    assert "where" in graph.values
    assert_gives(graph, lambda x: x.log_softmax(0), (x,))


@pytest.mark.parametrize("function", [lambda x: x.sort()[1], lambda x: x.cfloat()])
def test_a_dtype_that_the_cpus_kernel_lacks_is_refused(path, function):
    with pytest.raises(lab.LabError, match="no kernel"):
        lab.trace(function, (torch.ones(3, dtype=torch.bool),)).to_pte(path)
