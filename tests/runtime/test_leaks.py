"""Dropping a program frees all of it at once, without help from the garbage collector."""

import gc

import psutil
import pytest
import torch
from support import on_vulkan

import etvk_lab as lab
from etvk_lab.gpu.cache import pipeline_cache
from etvk_lab.gpu.device import live_objects, open_device


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_dropping_a_program_destroys_its_objects(no_collector, storage):
    def use():
        program = on_vulkan(lab.llama_block(S=3, dim=32, hidden=32, context=8), storage=storage)
        inputs = program.example_inputs()
        program(*inputs)
        assert program.check(*inputs).ok
        program.read("sdpa", *inputs)
        assert program.memory.peak_bytes and len(program.tensors) and len(program.dispatches)
        return live_objects["Memory"]

    use()  # pipelines stay, for the next program
    before = live_objects.copy()
    assert use() > before["Memory"]
    assert live_objects == before


def test_closing_frees_a_program_that_is_still_held():
    graph = lab.llama_block(dim=32, hidden=32, context=64)
    kinds = ("Memory", "Buffer", "Image", "CommandPool")
    gc.collect()
    before = [live_objects[kind] for kind in kinds]
    with on_vulkan(graph) as program:
        program(torch.ones(1, 3, 32), 0)
    assert [live_objects[kind] for kind in kinds] == before
    with pytest.raises(lab.LabError, match="closed"):
        program(torch.ones(1, 3, 32), 0)


@pytest.mark.slow
def test_a_thousand_rounds_stay_flat():
    def round_(index):
        g = lab.Graph()
        x, total = g.input("x", (4, 64)), g.state("total", (4, 256))
        y = g.op("linear", x, g.constant("w", torch.ones(256, 64)))  # 64 KiB, new each round
        g.assign(total, y)
        g.output(y)
        program = on_vulkan(g, storage=("buffer", "texture")[index % 2])
        assert program(torch.ones(4, 64))[0, 0] == 64

    for index in range(100):
        round_(index)
    pipeline_cache(open_device()).save()  # or its timer would read the whole cache meanwhile
    gc.collect()
    objects, resident = live_objects.copy(), psutil.Process().memory_info().rss
    for index in range(1000):
        round_(index)
    assert live_objects == objects
    assert psutil.Process().memory_info().rss - resident < 8 << 20
