"""Interrupts, timeouts, failed allocations, lost devices, forks and threads."""

import _thread
import contextlib
import gc
import os
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, on_vulkan, replace_calls

import etvk_lab as lab
from etvk_lab.gpu import device as devices
from etvk_lab.gpu import instance, memory
from etvk_lab.gpu.api import lib, vk
from etvk_lab.gpu.commands import Commands
from etvk_lab.gpu.device import live_objects, open_device
from etvk_lab.gpu.memory import HostBuffer
from etvk_lab.gpu.pipelines import pipeline

WEIGHT = torch.randn(12, 20, generator=torch.Generator().manual_seed(0))
INCREMENT = """#version 450
layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) writeonly buffer Target { uint target[]; };
void main() { target[0] = source[0] + 1; }
"""
STRAY = """#version 450
layout(binding = 0) buffer Words { uint words[]; };
void main() { words[16 + gl_WorkGroupID.x * 1031] = 7; }
"""
# Some drivers cut a long loop short, so the time comes from the number of workgroups.
SPIN = """#version 450
layout(local_size_x = 32) in;
layout(binding = 0) volatile coherent buffer Words { uint words[]; };
void main() { for (int i = 0; i < 60000 && words[0] == 0; i++) {} }
"""


def layer():
    g = lab.Graph()
    x = g.input("x", (lab.Dim("S", max=40), 20))
    g.output(g.op("softmax", g.op("linear", x, g.constant("w", WEIGHT)), -1))
    return g


def assert_works(program, rows=3):
    x = torch.randn(rows, 20)
    assert_close(program(x), (x @ WEIGHT.T).softmax(-1))


def words(device, count=16):
    buffer = HostBuffer(device, 4 * count)
    buffer.bytes[:] = 0
    return buffer, buffer.bytes.view("uint32")


@contextlib.contextmanager
def endless_commands():
    """Commands that run until the block ends."""
    device = open_device()
    buffer, flag = words(device)
    commands = Commands(device)
    commands.dispatch(pipeline(device, SPIN, ("buffer",), False), [buffer], (60000, 1, 1))
    try:
        yield commands.finish()
    finally:
        flag[0] = 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "_GRACE_S", 600)  # later tests need the device
            device.settle()


@pytest.mark.parametrize("polls", [False, True])
def test_a_timeout_says_what_to_do_and_nothing_hangs_after_it(monkeypatch, polls):
    monkeypatch.setattr(open_device(), "polls", polls)
    bystander, other = on_vulkan(layer()), on_vulkan(layer())
    assert_works(bystander)
    gc.collect()
    with endless_commands() as commands, monkeypatch.context() as patch:
        patch.setattr(commands.device, "timeout", 0.05)
        patch.setattr(devices, "_GRACE_S", 0.05)
        with pytest.raises(lab.LabError, match=r"within 0\.05 s.*restart the kernel.*timeout ="):
            commands.run()
        with pytest.raises(lab.LabError, match="still busy"):
            assert_works(bystander)
        before = live_objects.copy()
        commands.close()
        other.close()
        assert live_objects == before, "objects must outlive the work that may use them"
    assert live_objects["Fence"] < before["Fence"] and live_objects["Memory"] < before["Memory"]
    assert_works(bystander)


def test_an_interrupt_gets_through_while_the_device_is_busy():
    program = on_vulkan(layer())
    with endless_commands() as commands, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        commands.run()
        time.sleep(5)
    commands.run()
    assert_works(program)


@pytest.mark.parametrize("name", ["vkQueueSubmit", "vkWaitForFences", "vkResetFences"])
@pytest.mark.parametrize("after", [False, True])
def test_an_interrupt_on_either_side_of_a_vulkan_call(monkeypatch, name, after):
    def interrupted(*arguments):
        if after:
            getattr(lib, name)(*arguments)
        raise KeyboardInterrupt

    program = on_vulkan(layer())
    assert_works(program)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(open_device(), "polls", False)
        replace_calls(patch, devices, **{name: interrupted})
        assert_works(program)
    assert_works(program)
    assert_works(program)


def interrupt_at(step, action):
    """Run `action`, interrupted at the start of its `step`th function. Gives the steps taken."""
    taken = 0

    def trace(frame, event, argument):
        nonlocal taken
        code = frame.f_code
        # Python drops an interrupt that lands in a finaliser, or in a generator that is closing.
        skipped = code.co_name == "release" or code.co_flags & 0x20
        if not skipped and any(f"etvk_lab/{p}/" in code.co_filename for p in ("runtime", "gpu")):
            taken += 1
            if taken == step:
                raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(previous)
    return taken


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_an_interrupt_anywhere_in_a_first_call(storage):
    graph = layer()

    def attempt(step):
        with on_vulkan(graph, storage=storage) as program:
            taken = interrupt_at(step, lambda: [assert_works(program, rows) for rows in (1, 40)])
            for rows in (1, 40, 7):
                assert_works(program, rows)
        return taken

    attempt(0)  # the shaders compile here, which takes more steps
    for step in random.Random(0).sample(range(1, attempt(0)), 40):
        attempt(step)


def test_each_allocation_may_fail(monkeypatch):
    graph, left = layer(), 0

    def allocate(*arguments):
        nonlocal left
        left -= 1
        return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY if left == -1 else lib.vkAllocateMemory(*arguments)

    replace_calls(monkeypatch, memory, vkAllocateMemory=allocate)
    for failing in range(100):
        left, program = failing, None
        try:
            program = on_vulkan(graph)
            assert_works(program, 1)
            break
        except lab.LabError as error:
            assert "could not allocate" in str(error) and "available" in str(error)
        for rows in (1, 40):
            assert_works(program or on_vulkan(graph), rows)
    assert 3 < failing < 99


def test_a_lost_device_is_reopened(monkeypatch):
    program = on_vulkan(layer())
    assert_works(program)

    def lose(*arguments):
        return lib.vkWaitForFences(*arguments) or vk.VK_ERROR_DEVICE_LOST

    monkeypatch.setattr(devices, "_open", {})  # other tests' programs keep their device
    doomed = on_vulkan(layer())
    open_device().polls = False
    with monkeypatch.context() as patch:
        replace_calls(patch, devices, vkWaitForFences=lose)
        with pytest.raises(lab.LabError, match="lost.*Compile the graph again"):
            assert_works(doomed)
    with pytest.raises(lab.LabError, match="lost"):
        assert_works(doomed)
    doomed.close()
    assert_works(on_vulkan(layer()))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_use_after_fork_is_refused():
    graph, x = layer(), torch.zeros(3, 20)
    program = on_vulkan(graph)
    assert_works(program)
    with warnings.catch_warnings(action="ignore"):  # Python's own warning about threads
        child = os.fork()
    if not child:
        status = 1
        try:
            for action in (lambda: program(x), lambda: on_vulkan(graph)):
                with pytest.raises(lab.LabError, match="forked.*spawn"):
                    action()
            program.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_works(program)


def test_threads_share_a_device_and_a_program():
    shared = on_vulkan(layer())

    def work(seed):
        for rows in random.Random(seed).choices([1, 3, 40], k=5):
            with on_vulkan(layer()) as own:
                for program in (shared, own) * 4:
                    assert_works(program, rows)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.parametrize("barrier", [True, False])
def test_the_validation_layer_catches_a_missing_barrier(request, barrier):
    if request.config.getoption("--no-validation"):
        pytest.skip("needs the validation layer")
    device = open_device()
    (first, _), (second, _), (third, counts) = (words(device) for _ in range(3))
    commands, increment = Commands(device), pipeline(device, INCREMENT, ("buffer",) * 2, False)
    commands.dispatch(increment, [first, second], (1, 1, 1))
    if barrier:
        commands.barrier()
    commands.dispatch(increment, [second, third], (1, 1, 1))
    commands.finish().run()
    if barrier:
        assert counts[0] == 2
    else:
        reports = " ".join(instance.validation_messages)
        instance.validation_messages.clear()
        assert "READ_AFTER_WRITE" in reports.replace("-", "_")


def test_a_robust_shader_cannot_write_past_its_buffer():
    device = open_device()
    whole, contents = words(device, 1 << 16)
    start = memory.Buffer(device, 64)
    start.bind(whole.memory, 0)
    commands = Commands(device)
    commands.dispatch(pipeline(device, STRAY, ("buffer",), True), [start], (60000, 1, 1))
    commands.finish().run()
    assert not contents[start.allocated_bytes // 4 :].any()
