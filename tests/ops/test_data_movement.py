"""Views, joins, creation and indexing: at every rank and dtype, when empty, and when dynamic."""

import csv

import pytest
import torch
from support import DATA, LAYOUTS, STORAGES, as_list, assert_close, layout_id, on_vulkan

import etvk_lab as lab
from etvk_lab.base import dtypes
from etvk_lab.graph.nodes import leaves
from etvk_lab.ops.registry import candidates

UPSTREAM = DATA / "upstream_elementwise_ops.csv"


def eagerly(name, *args, **kwargs):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")(*args, **kwargs)


def built(calls, **shapes):
    """A graph of `calls(op, *inputs)`. An input is given as (shape, dtype)."""
    graph = lab.Graph()
    inputs = [graph.input(name, *spec) for name, spec in shapes.items()]
    graph.output(calls(lambda name, *a, **k: graph.op(f"aten.{name}", *a, **k), *inputs))
    return graph


def assert_matches(program, calls, *inputs):
    report = program.check(*inputs)  # leaves NaN in padding, and in what a kernel fails to write
    assert report.ok, report
    assert_close(as_list(program(*inputs)), list(leaves([calls(eagerly, *inputs)])))


def numbered(shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    offset = 2**53 if dtype == torch.int64 else 0
    values = torch.arange(count) % 3 if dtype == torch.bool else torch.arange(count) + offset
    return values.to(dtype).reshape(shape)


def at_any_rank(op, x, index):
    """`index` has the shape of `x`, and holds zeros and ones."""
    rank = len(x.shape)
    return [
        op("add.Tensor", x, x),
        op("where.self", op("gt.Scalar", index, 0), x, op("ones_like", x)),
        op("full", list(x.shape), 1, dtype=x.dtype),
        op("view", x, [torch.Size(x.shape).numel()]),
        op("permute", x, list(reversed(range(rank)))),
        op("transpose.int", x, 0, -1),
        op("flip", x, [-1]),
        op("roll", x, [1]),
        op("repeat", x, [2] * rank),
        op("unfold", x, 0, 1, 1) if rank < 8 else [],
        op("stack", [x, x], -1) if rank < 8 else [],
        op("gather", x, -1, index),
        op("scatter.src", x, -1, index, x),
    ]


def with_a_dim(op, x, index):
    rows = op("arange.start_step", 1, -1, -1)
    return [
        op("cat", [x, x], -1),
        op("split.Tensor", x, 1, 0),
        op("constant_pad_nd", x, [1, 2], 1),
        op("slice_scatter", x, op("slice.Tensor", x, 0, 1, 2), 0, 0, 1),
        op("index_select", x, -1, rows),
        op("index.Tensor", x, [rows]),
        op("index_put", x, [rows], x),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((), torch.float32, LAYOUTS[0]),
        ((), torch.int8, LAYOUTS[5]),
        ((2,), torch.bool, LAYOUTS[4]),
        ((2, 5), torch.uint8, LAYOUTS[3]),
        ((2, 1, 3), torch.int64, LAYOUTS[2]),
        ((2, 3, 1, 2), torch.int32, LAYOUTS[5]),
        ((2, 3, 1, 2, 3), torch.float16, LAYOUTS[3]),
        ((2, 1, 2, 3, 1, 2, 2), torch.int8, LAYOUTS[1]),
        ((2, 1, 2, 1, 3, 1, 2, 3), torch.float32, LAYOUTS[2]),
        ((2, 0, 3), torch.float32, LAYOUTS[0]),
        ((2, 0, 3), torch.int32, LAYOUTS[5]),
    ],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else str(value),
)
def test_ranks_dtypes_and_empty_tensors(shape, dtype, layout):
    def calls(*arguments):
        return [at_any_rank(*arguments), with_a_dim(*arguments) if shape else []]

    x, index = numbered(shape, dtype), numbered(shape).long() % 2
    graph = built(calls, x=(shape, dtype), index=(shape, torch.int64))
    with on_vulkan(graph, **layout) as program:
        assert_matches(program, calls, x, index)


def dynamic_calls(op, x, index, position):
    length = x.shape[1]
    doubled = op("cat", [x, x], 1)
    return [
        op("split_with_sizes", doubled, [1, 2 * length - 1], 1),
        op("chunk", doubled, 2, 1),
        op("narrow", doubled, 1, position, length),
        op("slice_scatter", doubled, x, 1, position, position + length),
        op("select_scatter", doubled, op("select.int", x, 1, 0), 1, position),
        op("arange.start", position, position + length),
        op("arange.start_step", length, 0, -0.5),
        op("tril", op("ones", [length, length]), position),
        op("flip", x, [1]),
        op("roll", x, [position], [1]),
        op("repeat", x, [1, 3, 1]),
        op("unfold", doubled, 1, 2, 2),
        op("diagonal", x, 1, 1, 2),
        op("constant_pad_nd", x, [0, 0, 1, length]),
        op("replication_pad2d", x, [1, 0, 2, 1]),
        op("reflection_pad2d", doubled, [0, 2, 1, 1]),
        op("index.Tensor", x, [None, index]),
        op("index_add", x, 1, index, x),
        op("embedding", op("select.int", x, 0, 1), index),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[4]], ids=layout_id)
def test_dynamic_dims_and_scalars(layout):
    length, graph = lab.Dim("S", max=9), lab.Graph()
    x, index = graph.input("x", (2, length, 5)), graph.input("index", (length,), torch.int64)
    position = graph.scalar("position", max=9, min=0).size
    graph.output(dynamic_calls(lambda n, *a: graph.op(f"aten.{n}", *a), x, index, position))
    with on_vulkan(graph, pad={"S": 4}, **layout) as program:
        for rows, at in [(9, 4), (1, 0), (6, 5)]:
            given = torch.randn(2, rows, 5), torch.randint(rows, (rows,)), at
            assert_matches(program, dynamic_calls, *given)


def test_views_cost_no_dispatch_in_a_buffer():
    def calls(op, x):
        x = op("flip", op("transpose.int", op("unflatten.int", x, 1, [4, 6]), 0, 2), [0])
        x = op("unfold", op("narrow", op("chunk", x, 2, 1)[1], 0, 1, 5), 0, 3, 1)
        x = op("diagonal", op("unbind.int", op("unsqueeze", x, 1), 2)[1], 0, 0, 3)
        return op("neg", op("expand", x, [2, -1, -1]))

    with on_vulkan(built(calls, x=((5, 24), torch.float32))) as program:
        assert len(program.dispatches) == 1
        assert_matches(program, calls, numbered((5, 24)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, x, i: op("narrow", x, 1, 3, 3), "must lie within"),
        (lambda op, x, i: op("narrow", x, 2, 0, 1), "has no dim 2"),
        (lambda op, x, i: op("split_with_sizes", x, [2, 2], 1), "must make up the length 5"),
        (lambda op, x, i: op("unfold", x, 0, 4, 1), "must fit"),
        (lambda op, x, i: op("as_strided", x, [4, 4], [4, 1]), "reaches element 15"),
        (lambda op, x, i: op("reflection_pad1d", x, [5, 0]), "must be shorter"),
        (lambda op, x, i: op("slice_scatter", x, x, 1, 0, 2), r"must be \[3, 2\]"),
        (lambda op, x, i: op("gather", x, 1, i), "must fit within"),
        (lambda op, x, i: op("scatter.src", x, 0, i, x), "must fit within"),
        (lambda op, x, i: op("embedding", x, x), "must be int32 or int64"),
        (lambda op, x, i: op("index_put", x, [i], x), "does not broadcast"),
        (lambda op, x, i: op("arange.start_step", 0, 5, 0), "step"),
    ],
)
def test_a_call_that_would_leave_its_tensor_is_refused(call, message):
    with pytest.raises(lab.LabError, match=message):
        built(call, x=((3, 5), torch.float32), i=((4, 2), torch.int64))


def test_a_dynamic_length_must_keep_its_number_of_parts():
    shape = (lab.Dim("S", max=8),), torch.float32
    with on_vulkan(built(lambda op, x: op("split.Tensor", x, 3), x=shape)) as program:
        assert [len(part) for part in program(torch.ones(7))] == [3, 3, 1]
        with pytest.raises(lab.LabError, match="3 parts"):
            program(torch.ones(6))


INDEXED = {
    "embedding": (lambda op, x, i: op("embedding", x, i), -1),
    "index_select": (lambda op, x, i: op("index_select", x, 0, i), -1),
    "gather": (lambda op, x, i: op("gather", x, 0, op("unsqueeze", i, 0)), -1),
    "index": (lambda op, x, i: op("index.Tensor", x, [i]), -4),
    "index_put": (lambda op, x, i: op("index_put", x, [i], op("ones", [5])), -4),
    "scatter": (lambda op, x, i: op("scatter.value", x, 0, op("unsqueeze", i, 0), 1), -1),
}


@pytest.mark.parametrize("computed", [False, True], ids=["given", "computed"])
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises(name, computed):
    call, too_low = INDEXED[name]

    def calls(op, x, index):
        return call(op, x, op("mul.Tensor", index, 1) if computed else index)

    x, graph = numbered((3, 5)), built(calls, x=((3, 5), torch.float32), i=((2,), torch.int64))
    with on_vulkan(graph) as program:
        for wrong in (3, too_low, 2**32):
            with pytest.raises(lab.LabError, match=f"{name}.*out of range for the length 3"):
                program(x, torch.tensor([0, wrong]))
        assert_matches(program, calls, x, torch.tensor([2, too_low + 1]))


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3], LAYOUTS[5]], ids=layout_id)
@pytest.mark.parametrize("width", [12, 7])
def test_an_embedding_table_larger_than_a_buffer_and_a_texture(layout, width):
    table, graph = torch.randn(257, width), lab.Graph()
    tokens = graph.input("tokens", (1, lab.Dim("T", max=9)), torch.int64)
    graph.output(graph.op("embedding", graph.constant("table", table), tokens))
    limits = lab.Limits(max_buffer_bytes=4096, max_texture_extent=256)
    with on_vulkan(graph, limits=limits, **layout) as program:
        assert "parts" in program.tensors.set_index("name").note["table"]
        for rows in ([256, 0, 85, 86, 146, 147, 170, 171, 255], [256, 1]):
            assert torch.equal(program(torch.tensor([rows])), table[None, rows])


@pytest.mark.slow
def test_equal_indices_sum_and_the_last_of_them_wins():
    """There are more of them than lavapipe lets one loop run."""

    def calls(op, values, index):
        zeros = op("zeros", [5], dtype=torch.int32)
        return op("scatter_add", zeros, 0, index, values), op(
            "scatter.src", zeros, 0, index, values
        )

    count = 70_001
    graph = built(calls, values=((count,), torch.int32), index=((count,), torch.int64))
    with on_vulkan(graph) as program:
        assert_matches(program, calls, numbered((count,), torch.int32), torch.randint(5, (count,)))


def test_indexing_by_a_mask_says_why_it_runs_on_the_cpu():
    def calls(op, x, mask):
        return op("neg", op("index.Tensor", x, [None, mask]))

    x = numbered((2, 3, 5))
    graph = built(calls, x=(x.shape, x.dtype), mask=((3, 5), torch.bool))
    with pytest.warns(lab.FallbackWarning), lab.compile(graph) as program:
        assert "only the data can tell" in program.support.reason[0]
        for mask in (x[0] > 6, x[0] > 99):
            assert torch.equal(program(x, mask), -x[:, mask])


class Cache(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("keys", torch.zeros(1, 3, 10, 6))

    def forward(self, rows, positions):
        self.write(self.keys, rows, positions)
        return self.keys * 2


def put(cache, rows, positions):
    cache[:, :, positions] = rows


def narrowed(cache, rows, positions):
    start = positions[0].item()
    torch._check(start >= 0)
    torch._check(start <= 8)
    cache.narrow(2, start, 2).copy_(rows)


WRITES = {
    "index_put": put,
    "index_copy": lambda cache, rows, positions: cache.index_copy_(2, positions, rows),
    "narrow": narrowed,
}


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("write", WRITES)
def test_a_traced_cache_is_written_in_place(write, storage):
    example = torch.randn(1, 3, 2, 6), torch.arange(2)
    graph, model = lab.trace(Cache(WRITES[write]), example), Cache(WRITES[write])
    with on_vulkan(graph, storage=storage) as program:
        for start in (0, 2, 8, 3):
            given = torch.randn(1, 3, 2, 6), torch.arange(start, start + 2)
            assert program.check(*given).ok
            assert_close(program(*given), model(*given))
        with pytest.raises(lab.LabError):
            program(torch.randn(1, 3, 2, 6), torch.tensor([9, 10]))
        assert_close(program(*given), model(*given))
        if storage == "buffer":
            assert len(program.dispatches) == 2, program.dispatches


def test_a_state_is_not_written_early_while_its_old_contents_are_needed():
    graph = lab.Graph()
    state, index = graph.state("state", (4,)), graph.input("index", (1,), torch.int64)
    new = graph.op("index_fill", state, 0, index, 1.0)
    graph.output(graph.op("sub", new, state))
    graph.assign(state, new)
    with on_vulkan(graph) as program:
        assert program(torch.tensor([2])).tolist() == [0, 0, 1, 0]
        assert program(torch.tensor([0])).tolist() == [1, 0, 0, 0]


def test_the_registry_accepts_all_that_upstream_does():
    """The table holds the elementwise and data-movement rows of ET-VK's registry."""
    rows = list(csv.DictReader(UPSTREAM.read_text().splitlines()))
    assert len(rows) > 70
    for row in rows:
        op = candidates(row["op"])[0]
        assert op.lower and op.features.supports_resize and op.features.supports_highdim, row["op"]
        for side in ("input_dtypes", "output_dtypes"):
            wanted = {getattr(torch, name) for name in row[side].replace("|", "").split()}
            assert wanted & dtypes.ALL <= getattr(op.features, side), row["op"]


def test_an_infinite_scalar():
    graph = lab.Graph()
    graph.output(graph.op("scalar_tensor", -torch.inf))
    assert on_vulkan(graph)() == -torch.inf
