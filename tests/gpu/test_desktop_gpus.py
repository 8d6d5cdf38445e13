"""What laptops' and desktops' GPUs need: short submissions, both heaps, and real matrix units."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import STORAGES, assert_close, on_vulkan, product_graph, replace_calls

import etvk_lab as lab
from etvk_lab.gpu import commands, memory, pipelines
from etvk_lab.gpu.api import lib, struct, vk
from etvk_lab.gpu.device import open_device
from etvk_lab.measure import profile, roofline
from etvk_lab.runtime import matrix_units, specialization


def assert_right(program):
    x, w = program.example_inputs()
    assert program.check(x, w).ok
    assert_close(program(x, w), (x.float() @ w.float().T).softmax(-1).to(x.dtype), 2e-2)


def test_a_gpu_gets_its_pipelines_in_the_order_of_their_first_use(monkeypatch):
    on_vulkan(product_graph()).close()  # which may first time the device
    monkeypatch.setattr(open_device().adapter, "kind", "discrete GPU")
    pipelines.pipeline.cache_clear()
    program = on_vulkan(product_graph())
    built, build = [], pipelines.Pipeline._build
    monkeypatch.setattr(pipelines.Pipeline, "_build", lambda own: built.append(own) or build(own))
    program(*program.example_inputs())
    used = program._executor.specialization({})
    assert built == [used.pipeline(dispatch) for dispatch in used.dispatches]
    assert_right(program)


# Submissions


@pytest.fixture
def submitted(monkeypatch):
    """The number of command buffers in each submission."""
    counts, device = [], open_device()
    run = device.run

    def counting(submission, fences):
        counts.append(submission.commandBufferCount)
        run(submission, fences)

    monkeypatch.setattr(device, "run", counting)
    return counts


def test_short_work_is_one_submission(submitted):
    program = on_vulkan(product_graph())
    program(*program.example_inputs())
    assert submitted == [1]


@pytest.mark.parametrize("storage", STORAGES)
def test_long_work_is_cut_into_pieces_and_grouped_by_its_time(monkeypatch, submitted, storage):
    monkeypatch.setattr(specialization, "_slow_seconds", lambda flops, *_: flops / 1e5)
    clock = SimpleNamespace(seconds_each=1.0)
    clock.perf_counter = lambda: sum(submitted) * clock.seconds_each
    monkeypatch.setattr(commands, "time", clock)
    program = on_vulkan(product_graph(), storage=storage)
    inputs = program.example_inputs()

    def submissions_after_a_run_of(seconds_each):
        clock.seconds_each = seconds_each
        program(*inputs)
        submitted.clear()
        assert_close(program(*inputs), (inputs[0] @ inputs[1].T).softmax(-1))
        return submitted[:]

    pieces = len(submissions_after_a_run_of(1.0))
    assert pieces > len(program.dispatches)  # so the product itself was cut
    assert submissions_after_a_run_of(1e-4) == [pieces]
    assert max(submissions_after_a_run_of(0.04)) == 2
    assert submissions_after_a_run_of(1.0) == [1] * pieces
    assert_right(program)
    assert (program.profile().table["us"] > 0).all()


def test_a_users_shader_keeps_its_indices_when_it_is_cut(monkeypatch):
    monkeypatch.setattr(specialization, "_slow_seconds", lambda *_: 10.0)
    body = """void main() {
      int i = int(gl_GlobalInvocationID.x);
      if (i < 1000) out_store(i, x_load(i) + float(gl_WorkGroupID.x));
    }"""

    @lab.custom_op(
        glsl=body, threads=lambda out: out.numel(), workgroup=64, example=(torch.ones(1000),)
    )
    def add_workgroup(x):
        return x + torch.arange(x.shape[0]) // 64

    g, x = lab.Graph(), torch.randn(1000)
    g.output(g.op("add_workgroup", g.input("x", x.shape)))
    assert_close(on_vulkan(g)(x), x + torch.arange(1000) // 64)


def test_a_launch_that_counts_its_workgroups_stays_whole(monkeypatch):
    monkeypatch.setattr(specialization, "_slow_seconds", lambda flops, *_: flops / 1e5)
    program = on_vulkan(product_graph(), limits=lab.Limits(max_workgroup_count=3))
    assert "gl_NumWorkGroups" in program.dispatches.source(0)
    assert_right(program)


@pytest.mark.parametrize(("microseconds", "repeats"), [(5, 16), (7000, 3), (900_000, 1)])
def test_a_timing_repeats_only_what_is_quick(monkeypatch, microseconds, repeats):
    program, stacked, stack = on_vulkan(product_graph()), [], profile._stacked
    monkeypatch.setattr(open_device().adapter, "kind", "integrated GPU")
    monkeypatch.setattr(profile, "_warm_up", lambda commands: None)
    monkeypatch.setattr(profile, "_intervals", lambda *_: [microseconds * stacked[-1]])
    monkeypatch.setattr(profile, "_stacked", lambda runs, n: stacked.append(n) or stack(runs, n))
    assert profile.time_on_gpu(program._executor, program.example_inputs())[0] == microseconds
    assert stacked[-1] == repeats


@pytest.mark.parametrize(("flops", "side"), [(2e10, 1024), (1e11, 2048), (1e14, 4096)])
def test_the_rooflines_product_suits_the_device(monkeypatch, flops, side):
    sides = []

    def timed(device, graph):
        sides.append(graph.inputs[0].shape[0] if len(graph.inputs) == 2 else 1)
        return 2e6 * sides[-1] ** 3 / flops

    monkeypatch.setattr(open_device().adapter, "kind", "integrated GPU")
    monkeypatch.setattr(roofline, "_microseconds", timed)
    assert roofline._measure.__wrapped__(open_device()).gflop_per_s == pytest.approx(flops / 1e9)
    assert max(sides) == side


# Heaps


@pytest.fixture
def two_heaps(monkeypatch):
    """A device-local heap of 1 MiB, and another of 16 MiB. Gives the bytes taken of each."""
    device, taken = open_device(), [0, 0]
    if device.memory.memoryTypeCount > 1:
        pytest.skip("this device's own memory types cannot stand in for the two")
    own = device.memory.memoryTypes[0].propertyFlags
    claimed = struct(
        "VkPhysicalDeviceMemoryProperties",
        memoryTypeCount=2,
        memoryTypes=[(vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0), (own & ~memory._LOCAL, 1)],
        memoryHeapCount=2,
        memoryHeaps=[(1 << 20, 0), (16 << 20, 0)],
    )

    def free_bytes(heap):
        return claimed.memoryHeaps[heap].size - taken[heap]

    def allocate(handle, info, *rest):
        heap, info.memoryTypeIndex = info.memoryTypeIndex, 0
        if info.allocationSize > free_bytes(heap):
            return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        taken[heap] += info.allocationSize
        return lib.vkAllocateMemory(handle, info, *rest)

    def measure(handle, buffer, needs):
        lib.vkGetBufferMemoryRequirements(handle, buffer, needs)
        needs.memoryTypeBits = 0b11

    replace_calls(
        monkeypatch, memory, vkAllocateMemory=allocate, vkGetBufferMemoryRequirements=measure
    )
    monkeypatch.setattr(device, "memory", claimed)
    monkeypatch.setattr(device.adapter, "free_bytes", free_bytes)
    return taken


def test_an_integrated_gpu_uses_its_other_heap(monkeypatch, two_heaps):
    adapter, large = open_device().adapter, product_graph(2, 3000, 200)
    monkeypatch.setattr(adapter, "kind", "discrete GPU")  # whose other heap is across the bus
    with pytest.raises(lab.LabError, match="1,048,576 available"):
        on_vulkan(large)
    monkeypatch.setattr(adapter, "kind", "integrated GPU")
    small = on_vulkan(product_graph())
    assert two_heaps[0] > small.tensors["allocated_bytes"].max()
    two_heaps[0] = 1 << 20
    assert_right(on_vulkan(large))
    with pytest.raises(lab.LabError, match="available"):
        on_vulkan(product_graph(2, 30000, 200))


# Matrix units


@pytest.fixture
def gpu_with_matrices(monkeypatch, tmp_path):
    adapter = open_device().adapter
    if not adapter.capabilities.cooperative_matrix:
        pytest.skip("this device has no cooperative matrices")
    monkeypatch.setattr(adapter, "kind", "integrated GPU")
    monkeypatch.setattr(
        adapter, "capabilities", replace(adapter.capabilities, cooperative_matrix2=False)
    )
    monkeypatch.setattr(matrix_units, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(matrix_units, "_SIDE", 64)
    matrix_units.product_times.cache_clear()
    yield
    matrix_units.product_times.cache_clear()


@pytest.mark.parametrize("emulated", [False, True])
def test_matrices_are_used_if_they_are_faster(monkeypatch, tmp_path, gpu_with_matrices, emulated):
    timings, intervals = [], commands.Commands.intervals

    def timed(recording):
        assert intervals(recording)[0] > 0
        timings.append(recording)
        return [200.0 if (recording is timings[0]) == emulated else 100.0]

    def uses_matrices():
        program = on_vulkan(product_graph(dtype=torch.float16))
        assert_right(program)
        return "coopmat" in program.dispatches.source(0)

    monkeypatch.setattr(commands.Commands, "intervals", timed)
    on_vulkan(product_graph())
    assert not timings  # fp32 never uses them
    assert uses_matrices() != emulated
    timings.clear()
    matrix_units.product_times.cache_clear()  # as in a new process
    assert uses_matrices() != emulated and not timings
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(b"\xff[")
    matrix_units.product_times.cache_clear()
    assert uses_matrices() != emulated and timings


def test_a_gpu_without_timestamps_is_taken_at_its_word(monkeypatch, gpu_with_matrices):
    monkeypatch.setattr(open_device(), "timestamp_bits", 0)
    monkeypatch.setattr(open_device().adapter, "cores", None)
    program = on_vulkan(product_graph(dtype=torch.float16))
    assert "coopmat" in program.dispatches.source(0)
    assert_right(program)


@pytest.mark.parametrize(("seconds", "cores", "splits"), [(3e-3, 2, False), (5e-5, 128, True)])
def test_a_gpu_that_does_not_count_its_cores_is_timed(monkeypatch, seconds, cores, splits):
    device, times = open_device(), matrix_units.ProductTimes(seconds, seconds)
    monkeypatch.setattr(device.adapter, "cores", None)
    monkeypatch.setattr(matrix_units, "product_times", lambda device: times)
    program = on_vulkan(product_graph(70, 200, 2048))
    assert program._executor.partition.device.cores == cores
    assert any("K is split" in note for note in program.dispatches.note) == splits
    assert_right(program)
