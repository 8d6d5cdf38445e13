"""The driver's statistics and assembly. No CPU driver has any, so a stand-in answers there."""

import pytest
from prototypes import forget_ops  # noqa: F401
from support import ask, on_vulkan, product_graph

import etvk_lab as lab
from etvk_lab.gpu import executables, pipelines
from etvk_lab.gpu.adapter import Adapter
from etvk_lab.gpu.api import NULL, ffi
from etvk_lab.gpu.device import open_device

LISTINGS = [(True, b"intermediate"), (True, b"mov <r1> r2\n" * 500), (False, b"\x01\x02")]


def answer(items, fill):
    """A query that gives a count and then fills an array, as Vulkan's do."""

    def query(device, info, count, entries):
        count[0] = len(items)
        for index, item in enumerate(items if entries != NULL else ()):
            fill(entries[index], item)
        return 0

    return query


def fill_statistic(entry, item):
    entry.name, entry.format, field, number = item
    setattr(entry.value, field, number)


def fill_listing(entry, item):
    entry.isText, data = item
    entry.dataSize = len(data)
    if entry.pData != NULL:
        ffi.memmove(entry.pData, data, len(data))


@pytest.fixture
def talkative_driver(monkeypatch):
    numbers = [(b"<Spills>", 2, "u64", 1234), (b"Load", 3, "f64", 0.5), (b"Hash", 1, "i64", -1)]
    numbers.append((b"Local Memory Size", 2, "u64", 2**36 + 48))  # as NVIDIA's driver gives 48
    queries = {
        "Properties": answer([16], lambda entry, size: setattr(entry, "subgroupSize", size)),
        "Statistics": answer(numbers, fill_statistic),
        "InternalRepresentations": answer(LISTINGS, fill_listing),
    }
    named = {f"vkGetPipelineExecutable{name}KHR": query for name, query in queries.items()}
    monkeypatch.setattr(executables, "function", named.get)
    monkeypatch.setattr(Adapter, "describes_shaders", True)
    monkeypatch.setattr(pipelines, "_CAPTURE", 0)
    yield
    pipelines.pipeline.cache_clear()  # these captured nothing


def tuning():
    @lab.custom_op(elementwise="out = GAIN * x;", tune={"GAIN": [2.0, 3.0]})
    def double(x):
        return 2 * x

    return double.tune(progress=False)


def test_the_real_driver_answers_or_is_said_to_offer_nothing():
    dispatches = on_vulkan(product_graph()).dispatches
    if open_device().adapter.describes_shaders:
        assert (dispatches.statistics().iloc[:, 3:].sum(axis=1) > 0).all()
        assert tuning().statistics
        return
    for query in (dispatches.statistics, lambda: dispatches.assembly(0)):
        with pytest.raises(lab.LabError, match="offers no statistics or assembly"):
            query()
    assert "offers no statistics" in tuning()._repr_html_()


def test_statistics_and_assembly_are_as_the_driver_gives_them(talkative_driver):
    with on_vulkan(product_graph()) as program:
        dispatches = program.dispatches
    table = dispatches.statistics()
    assert list(table["kernel"]) == list(dispatches["kernel"])
    expected = {"subgroup_size": 16, "<Spills>": 1234, "Load": 0.5, "Local Memory Size": 48}
    assert table.iloc[1, 2:].to_dict() == expected
    assert dispatches.assembly(-1) == LISTINGS[1][1].decode()
    for index in (2, "softmax"):
        with pytest.raises(lab.LabError, match="no dispatch .*has 2"):
            dispatches.assembly(index)


def test_a_tuning_shows_them(talkative_driver):
    report = tuning()
    assert report.statistics == ["subgroup_size", "<Spills>", "Load", "Local Memory Size"]
    assert report.table["<Spills>"].isna().tolist() == [False, True]  # the second is wrong
    html = report._repr_html_()
    assert "&lt;Spills&gt;" in html and "1,234" in html and "offers no" not in html


def test_the_workbench_shows_them(talkative_driver):

    bench = lab.Workbench(product_graph())
    bench.wait()
    assert ask(bench, "statistics", index=1)["result"]["<Spills>"] == 1234
    assert ask(bench, "assembly", index=1)["result"].startswith("mov")
    assert "no dispatch 9" in ask(bench, "statistics", index=9)["error"]
    bench.close()
