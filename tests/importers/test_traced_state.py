"""Whatever a call changes becomes state, or is refused by name. The user's objects stay theirs."""

import array
import collections
import dataclasses
import functools
import itertools
import logging
import queue
import random
import sys
import threading
import tracemalloc
import types
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_close, on_vulkan
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

import etvk_lab as lab


class Helper:
    def __init__(self):
        self.total = torch.zeros(3)


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor


class Model(nn.Module):
    """Has somewhere to keep every kind of state. `step` is its forward."""

    shared = 0

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("last", torch.zeros(3))
        self.register_buffer("large", torch.zeros(20_000))
        self.weight = nn.Parameter(torch.ones(3))
        self.helper, self.slotted = Helper(), Slotted(torch.zeros(3))
        self.space = types.SimpleNamespace(table={"total": torch.zeros(3)})
        self.pair = (torch.zeros(3), torch.ones(3))
        self.first = self.second = torch.zeros(3)
        self.window = collections.deque([torch.zeros(3), torch.zeros(3)], maxlen=2)
        self.front, self.array = self.large[9_000:9_003], np.zeros(3, np.float32)
        self.count, self.rate, self.fresh, self.lazy, self.seen = 0, 1.0, True, None, []

    def forward(self, x):
        return self.step(self, x)


def model_of(source):
    scope = {"torch": torch}
    exec("def step(self, x):\n    " + source.replace("; ", "\n    "), scope)
    return Model(scope["step"])


def described(item):
    """All that the model holds, as plain data."""
    if isinstance(item, torch.Tensor | np.ndarray):
        assert not isinstance(item, FakeTensor)
        return id(item), item.tolist()
    if isinstance(item, dict):
        return {key: described(each) for key, each in item.items()}
    if isinstance(item, list | tuple | collections.deque):
        return list(map(described, item))
    if isinstance(item, Slotted):
        return described(item.total)
    return (
        described(vars(item)) if isinstance(item, Model | Helper | types.SimpleNamespace) else item
    )


STEPS = [torch.full((3,), float(n)) for n in range(1, 6)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "old = self.last; self.last = x * 1; return old",
        "old = self.helper.total[:2]; self.helper.total = x; return old",
        "self.helper.total = self.helper.total + x; return self.helper.total",
        "self.slotted.total = self.slotted.total + x; return self.slotted.total",
        "self.space.table['total'] = self.space.table['total'] * 2 + 1; "
        "return self.space.table['total'] * x",
        "a, b = self.pair; self.pair = (b, a + b * x); return a",
        "self.first = self.first + x; return self.first - self.second",
        "self.window.append(x * 2); return self.window[0] + self.window[1]",
        "self.last.data.add_(x); return self.last * 1",
        "self.large[:3] += x; return self.large[:3] * 1",
        "self.count += 1; self.seen.append(x); self.lazy = x * 2; return x + 1",
        "if self.lazy is None: self.lazy = torch.arange(3); return x * self.lazy",
        "if self.lazy is None: self.lazy = torch.zeros(3); return self.lazy.add_(x) * 1",
    ],
)
def test_what_a_call_changes_becomes_state(source):
    model = model_of(source)
    before = described(model)
    program = on_vulkan(lab.trace(model, torch.zeros(3)))
    assert described(model) == before
    for x in STEPS:
        assert_close(program(x), model(x))
    before = described(model)  # both have moved on, and a check must not disturb either
    report = program.check(STEPS[1])
    assert report.ok and "the traced module over 3 calls" in report.compared_with
    assert described(model) == before
    assert_close(program(STEPS[0]), model(STEPS[0]))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("self.count += 1; return x * self.count", "count"),
        ("self.count += 1; return x if self.count < 100 else -x", "count"),
        ("self.count += 1; return x, self.count", "count"),
        ("self.rate *= 0.9999999; return x * self.rate", "rate"),
        ("type(self).shared += 1; return x * self.shared", "Model.shared"),
        ("self.seen.append(x); return sum(self.seen)", "seen"),
        ("self.array += 1; return x + torch.from_numpy(self.array)", "array"),
        ("self.weight.data = self.weight.data + x; return self.weight * 1", "weight"),
        ("self.lazy = x if self.lazy is None else self.lazy + x; return self.lazy", "lazy"),
        ("if self.lazy is None: self.lazy = x.clone(); return x - self.lazy", "lazy"),
        ("y = x + self.fresh; self.fresh = False; return y", "fresh"),
        ("self.large[:3] += x; return self.front + 1", "large"),
        ("self.last = self.last.double() + x; return self.last", "last"),
    ],
)
def test_what_cannot_be_state_is_refused_by_name(source, name):
    model = model_of(source)
    before = described(model)
    with pytest.raises(lab.LabError, match=f"'{name}'"):
        lab.trace(model, torch.zeros(3))
    assert described(model) == before and Model.shared == 0


def holding(item, source):
    model = model_of(source)
    model.item = item
    return model


@pytest.mark.parametrize(
    ("item", "source"),
    [
        (collections.deque([torch.zeros(3)] * 5, maxlen=5), "self.item.append(x * 1)"),
        ([torch.zeros(3)] * 5, "self.item.pop(0); self.item.append(x * 1)"),
    ],
)
def test_a_delay_line_of_one_tensor_five_times_is_state(item, source):
    model = holding(item, f"old = self.item[0]; {source}; return old")
    program = on_vulkan(lab.trace(model, torch.zeros(3)))
    assert [program(x)[0].item() for x in STEPS * 2] == [0, 0, 0, 0, 0, 1, 2, 3, 4, 5]


FIRST = "if self.item is None: self.item = "


@pytest.mark.parametrize(
    ("item", "source"),
    [
        (None, FIRST + "x.float(); return x - self.item"),
        (None, FIRST + "{'seen': [x > 100]}; return x * self.item['seen'][0]"),
        (None, FIRST + "torch.zeros(2).add_(x); return x - self.item"),
        (None, FIRST + "torch.rand(2); return x - self.item"),
        (None, FIRST + "x.sum().item(); return x - self.item"),
        (None, FIRST + "x.shape[0]; return x * self.item"),
        (2, "y = x * self.item; self.item = x.shape[0]; return y"),
        (collections.deque([0] * 9, maxlen=9), "self.item.append(1); return x * self.item[0]"),
        (([],), "self.item[0].append(1); return x * (len(self.item[0]) > 9)"),
        (0, "self.item += 1; return x * (int(f'{self.item}') > 9)"),
        (0, "self.item += 1; try: return x * (self.item > 9); except TypeError: return x * 0"),
        (weakref.WeakSet(), "self.item.add(x); return x * (len(self.item) > 9)"),
        (
            types.MappingProxyType({"seen": []}),
            "self.item['seen'].append(1); return x * (len(self.item['seen']) > 9)",
        ),
        (
            torch.optim.SGD([torch.zeros(1)], lr=1),
            "(group := self.item.param_groups[0])['lr'] += 1; return x * (group['lr'] > 9)",
        ),
        (bytearray(1), "self.item[0] += 1; return x * (self.item[0] > 9)"),
        (
            collections.OrderedDict.fromkeys(range(9)),
            "self.item.move_to_end(key := next(iter(self.item))); return x * (key > 7)",
        ),
        (np.zeros(1 << 14), "self.item[0] += 1; return x * bool(self.item[0] > 9)"),
        (array.array("i", [0]), "self.item[0] += 1; return x * (self.item[0] > 9)"),
        (pd.Series([0]), "self.item[0] += 1; return x * bool(self.item[0] > 9)"),
        (itertools.count(), "return x * (next(self.item) > 9)"),
        ((itertools.count().__next__,), "return x * (self.item[0]() > 9)"),
        (queue.Queue(), "self.item.put(1); return x * (self.item.qsize() > 9)"),
        (random.Random(0), "return x * (self.item.random() < 0.9999)"),
        (np.random.default_rng(0), "return x * (self.item.random() < 0.9999)"),
        (torch.Generator(), "return x + torch.rand(1, generator=self.item)"),
    ],
)
def test_python_state_is_refused_though_three_calls_agree(item, source):
    with pytest.raises(lab.LabError, match="['\"]item"):
        lab.trace(holding(item, source), torch.tensor([1, 5]), {0: lab.Dim("S", max=9)})


def test_a_refused_generator_has_not_moved():
    numbers = (n for n in range(9))
    with pytest.raises(lab.LabError, match="'numbers'"):
        lab.trace(lambda x: x * next(numbers), torch.ones(2))
    with pytest.raises(lab.LabError, match="'source'"):
        lab.trace(lambda x, source: x * next(source), (torch.ones(2), numbers))
    assert next(numbers) == 0


@pytest.mark.parametrize("name", ["random", "numpy.random", "torch.manual_seed"])
def test_a_shared_random_generator_is_refused_and_has_not_moved(name):
    draw = {"random": lambda: random.random(), "numpy.random": lambda: np.random.rand()}.get(
        name, lambda: torch.manual_seed(3) and torch.rand(())
    )
    before = random.getstate(), np.random.get_state()[1:3]
    with pytest.raises(lab.LabError, match=f"'{name}'"):
        lab.trace(lambda x: x * (draw() < 2), torch.ones(2))
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)


def test_what_is_only_held_or_filled_does_no_harm():
    model = holding(queue.Queue(), "self.item.put(x); with self.lock: return x * self.table[1]")
    model.lock, model.table = threading.Lock(), np.arange(1 << 14)
    model.unused = [random.Random(), iter("ab"), torch.Generator()]
    assert on_vulkan(lab.trace(model, torch.ones(3))).check().ok
    assert model.item.empty() and type(model.unused[0]) is random.Random


@pytest.mark.parametrize(
    ("item", "read"),
    [
        (pd.DataFrame({"gain": [1.0, 2.0]}), "float(self.item['gain'].iloc[1])"),
        (array.array("f", [1, 2]), "self.item[1]"),
        (np.array([2, "two"], dtype=object), "self.item[0]"),
        ({"gain": 2}.get, "self.item('gain')"),
    ],
)
def test_an_opaque_object_may_be_read(item, read):
    model = holding(item, f"return x * {read}")
    program = on_vulkan(lab.trace(model, torch.ones(2)))
    assert program(torch.ones(2)).tolist() == [2, 2] and program.check().ok
    assert model.item is item


def test_an_opaque_object_may_not_change_under_another_name():
    model = holding({"calls": 0}, "self.item['calls'] += 1; return x * (self.get('calls') > 9)")
    model.get = model.item.get
    with pytest.raises(lab.LabError, match="'get'"):
        lab.trace(model, torch.ones(2))
    assert model.item == {"calls": 0}


@pytest.mark.parametrize("reach", ["settings = self.item", "import traced_settings as settings"])
def test_a_counter_in_a_python_module_is_refused(reach, monkeypatch):
    settings = types.ModuleType("traced_settings")
    settings.calls = 0
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    source = f"{reach}; settings.calls += 1; return x * (settings.calls > 9)"
    with pytest.raises(lab.LabError, match=r"\.calls'"):
        lab.trace(holding(settings if "self" in reach else None, source), torch.ones(2))
    assert settings.calls == 0


@pytest.mark.parametrize("test", ['str(self.count) == "5"', 'f"{self.count}".endswith("5")'])
def test_a_counter_that_is_read_as_text_is_refused(test):
    with pytest.raises(lab.LabError, match="'count'"):
        lab.trace(model_of(f"self.count += 1; return x * ({test})"), torch.ones(2))


@pytest.mark.parametrize("is_filled", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_a_cached_result_may_be_read_and_not_changed(size, is_filled):
    def cached():
        function = functools.lru_cache(size)(lambda: {"calls": 0, "table": torch.arange(2.0)})
        assert not is_filled or function()
        return function

    counting = "self.item()['calls'] += 1; return x * (self.item()['calls'] > 9)"
    with pytest.raises(lab.LabError, match="calls"):
        lab.trace(holding(cached(), counting), torch.ones(2))
    graph = lab.trace(holding(cached(), "return x * self.item()['table']"), torch.ones(2))
    assert on_vulkan(graph)(torch.ones(2)).tolist() == [0, 1]


def test_a_counter_may_be_printed():
    source = "self.count += 1; print(self.count, f'{self.count:3d}', file=self.item); return x * 2"
    notebooks = type("Stream", (), {"write": lambda _, text: "\n" in text or len(text)})
    assert not lab.trace(holding(notebooks(), source), torch.ones(2)).states


def test_a_counter_may_be_logged():
    source = "self.count += 1; self.item.warning('%d, %.1f', self.count, self.count); return x * 2"
    assert not lab.trace(holding(logging.getLogger("model"), source), torch.ones(2)).states


def test_a_table_that_grows_with_the_length_is_no_state():
    grow = "if self.lazy is None or self.count < n: self.lazy, self.count = torch.arange(n), n"
    model = model_of(f"n = x.shape[0]; {grow}; return x * self.lazy[:n]")
    program = on_vulkan(lab.trace(model, torch.ones(3), {0: lab.Dim("S", max=9)}))
    for length in (2, 9, 1):
        assert program(torch.ones(length)).tolist() == list(range(length))


def test_an_array_that_is_never_read_is_never_copied():
    model = holding(np.zeros(100 << 20, np.uint8), "return x + 1")
    tracemalloc.start()
    try:
        assert on_vulkan(lab.trace(model, torch.ones(3))).check().ok
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_state_whose_shape_follows_a_dim_is_refused():
    model = model_of("y = x + self.last.sum(); self.last = x * 1; return y")
    with pytest.raises(lab.LabError, match="'last'"):
        lab.trace(model, torch.ones(3), {0: lab.Dim("S", max=9)})


CALLS = 0


def test_variables_of_a_function():
    total = torch.zeros(3)

    def accumulate(x):
        nonlocal total
        total = total + x
        return total

    def count(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    program = on_vulkan(lab.trace(accumulate, torch.ones(3)))
    assert [program(x)[0].item() for x in STEPS[:3]] == [1, 3, 6]
    assert [state.name for state in program.graph.states] == ["total"]
    with pytest.raises(lab.LabError, match="'CALLS'"):
        lab.trace(count, torch.ones(3))
    assert CALLS == 0 and total.tolist() == [0, 0, 0]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["True", "type(x) is not torch.Tensor"], ids=["eager", "export"])
def test_a_failure_leaves_the_model_untouched(error, when):
    model = model_of(
        "self.large.add_(1); self.helper.total.add_(1); self.helper.total = self.lazy = x * 2; "
        f"self.seen.append(x); if {when}: raise {error.__name__}; return x"
    )
    before, stream = described(model), sys.stderr
    with pytest.raises(lab.LabError if error is ValueError else error):
        lab.trace(model, torch.ones(3))
    assert described(model) == before and sys.stderr is stream


def test_a_refused_batch_norm_keeps_its_statistics_and_the_generator_its_place():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 3)
    state = torch.get_rng_state()
    with pytest.raises(lab.LabError, match="eval"):
        lab.trace(model, x)
    assert not model[0].running_mean.any() and model[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_what_tracing_cannot_see_is_refused_without_a_check():
    with pytest.raises(lab.LabError, match="would not give the model's results"):
        lab.trace(lambda x: x + random.random(), torch.zeros(3))


@pytest.mark.slow
def test_a_model_that_only_seems_to_change_has_no_state():
    def model(x):
        y = torch.empty_like(x[0])
        y[:] = norm(lstm(x)[0]).relu_()[0]
        return y, torch.empty_like(x)

    lstm, norm = nn.LSTM(3, 3).eval(), nn.BatchNorm1d(3).eval()
    graph = lab.trace(model, torch.randn(2, 3))
    assert not graph.states
    assert on_vulkan(graph).check().compared_with == "PyTorch and the traced module"


def test_an_object_among_the_arguments_is_watched_too():
    def model(x, tally):
        tally.count += 1
        return x * tally.count

    tally = types.SimpleNamespace(count=0)
    with pytest.raises(lab.LabError, match="'tally.count'"):
        lab.trace(model, (torch.ones(3), tally))
    assert tally.count == 0


def test_a_written_input_may_not_overlap_another():
    program = on_vulkan(lab.trace(lambda a, b: a.add_(1) + b, (torch.ones(3), torch.ones(3))))
    row, matrix = torch.zeros(4), torch.zeros(3, 2)
    with pytest.raises(lab.LabError, match="'a'.*another input"):
        program(row[:3], row[1:])
    assert program(matrix[:, 0], matrix[:, 1]).tolist() == [1, 1, 1]


# Hugging Face caches


def tiny(family, **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        **{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
        initializer_range=0.3,
        **settings,
    )
    return transformers, transformers.AutoModelForCausalLM.from_config(config).eval()


def decoding(model, cache):
    return lambda ids: model(ids, past_key_values=cache).logits


IDS = torch.tensor([[7, 31, 4, 18, 45, 9]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_a_static_cache_needs_no_early_initialization(family, settings):
    transformers, model = tiny(family, **settings)
    cache = transformers.StaticCache(model.config, max_cache_len=8)
    program = lab.compile(lab.trace(decoding(model, cache), IDS[:, :1]))
    assert not cache.layers[1].is_initialized
    steps = [program(token) for token in IDS.split(1, dim=1)]
    assert_close(torch.cat(steps, 1), model(IDS).logits.detach(), 1e-3)


@pytest.mark.slow
def test_caches_that_count_in_python_or_grow_are_refused():
    transformers, model = tiny("gemma3_text", sliding_window=5)
    sliding = transformers.StaticCache(model.config, max_cache_len=8)
    sliding.early_initialization(1, 1, 8, torch.float32, "cpu")
    for cache, name in ((sliding, r"layers\[\d\].\w+"), (transformers.DynamicCache(), "layers")):
        with pytest.raises(lab.LabError, match=f"'cache.{name}'"):
            lab.trace(decoding(model, cache), IDS[:, :1])
        assert cache.get_seq_length() == 0


@pytest.mark.slow
def test_mamba_decodes_a_token_at_a_time():
    _, model = tiny("mamba", state_size=4)
    program = lab.compile(lab.trace_decoder(model, context=8))
    steps = [program(token, pos) for pos, token in enumerate(IDS.split(1, dim=1))]
    assert_close(torch.stack(steps, 1), model(IDS).logits.detach(), 1e-3)


# Threads, nesting and damage


@pytest.mark.slow
def test_threads_trace_at_once():
    layer, x, stream = nn.Linear(3, 3), torch.randn(3), sys.stderr
    barrier = threading.Barrier(2)

    def trace(factor):
        barrier.wait(60)
        return lab.trace(lambda x: layer(x) * float(factor), x)

    with ThreadPoolExecutor(2) as pool:
        graphs = list(pool.map(trace, range(6)))
    assert sys.stderr is stream
    for factor, graph in enumerate(graphs):
        program = on_vulkan(graph)
        assert_close(program(x), layer(x).detach() * factor)
    assert "the traced module" in program.check().compared_with


S = lab.Dim("S", max=9)


@pytest.mark.parametrize(
    ("count", "shapes"),
    [(1, (({0: S},),)), (1, ([[S]],)), (1, ([S],)), (1, {"xs": ({0: S},)}), (2, (({0: S}, [S]),))],
)
def test_dynamic_shapes_nest_as_for_export(count, shapes):
    graph = lab.trace(lambda *xs: sum(xs), (torch.ones(3),) * count, shapes)
    assert [value.shape for value in graph.inputs] == [(S,)] * count


def test_a_pt2_with_a_damaged_weight_is_refused(tmp_path):
    layer, path = nn.Linear(8, 8), tmp_path / "layer.pt2"
    torch.export.save(torch.export.export(layer, (torch.ones(8),)), path)
    data = bytearray(path.read_bytes())
    data[data.index(layer.weight.detach().numpy().tobytes()) + 3] ^= 0x40
    path.write_bytes(data)
    assert zipfile.is_zipfile(path)
    with pytest.raises(lab.LabError, match="damaged.*checksum"):
        lab.load(path)
