"""What the tests share."""

import json
import queue
from pathlib import Path

import pytest
import torch

import etvk_lab as lab
from etvk_lab.gpu.device import open_device
from etvk_lab.graph.eager import run_node
from etvk_lab.ops.registry import REGISTRY
from etvk_lab.ops.scalars import on_host
from etvk_lab.runtime.executor import initial_state

TESTS = Path(__file__).parent
ROOT, DATA = TESTS.parent, TESTS / "data"
LAYOUTS = [
    {"storage": storage, "packing": packing}
    for storage in ("buffer", "texture")
    for packing in ("width", "height", "channels")
]
STORAGES = ["buffer", "texture"]
KERNEL_OPS = [op for op in REGISTRY.values() if op.lower not in (None, on_host)]
OP_FAMILIES = {
    getattr(op.lower, "func", op.lower).__code__: op for op in REGISTRY.values() if op.cases
}
"""One op for each lowering."""


def layout_id(layout):
    return "-".join(map(str, layout.values()))


def on_a_gpu():
    """False on lavapipe and other CPU drivers."""
    return open_device().adapter.kind != "CPU"


def on_vulkan(graph, **options):
    return lab.compile(graph, fallback="error", **options)


def assert_close(found, expected, tolerance=None):
    """Elementwise, relative to the element or to the tensor's typical size."""
    if not isinstance(expected, torch.Tensor):
        if isinstance(expected, tuple | list):
            assert len(found) == len(expected)
            for pair in zip(found, expected, strict=True):
                assert_close(*pair, tolerance)
        else:
            assert found == expected
        return
    if not expected.is_floating_point():
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return
    tolerance = tolerance or (5e-3 if expected.dtype == torch.float16 else 1e-4)
    finite = expected[expected.isfinite()].double().abs()
    typical = (
        float(finite.mean().clamp(max=10 * finite.median().clamp(min=1))) if finite.numel() else 0.0
    )
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def run_eagerly(graph, inputs, numbers=None):
    """The graph's outputs from its ops' PyTorch references. `numbers` gives any dims."""
    numbers = dict(numbers or {})
    tensors = {state: initial_state(state) for state in graph.states}
    for value, given in zip(graph.inputs, inputs, strict=True):
        if value.is_tensor:
            tensors[value] = given.clone()
        else:
            numbers[value.name] = given
    for node in graph.nodes:
        tensors |= run_node(node, tensors, numbers)
    return [tensors.get(value, value.data) for value in graph.outputs]


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def replace_calls(monkeypatch, module, **functions):
    """Stand between a module and the Vulkan library, to fail as a driver would."""
    real = module.lib

    class Library:
        def __getattr__(self, name):
            return functions.get(name) or getattr(real, name)

    monkeypatch.setattr(module, "lib", Library())


def product_graph(rows=70, columns=200, depth=48, dtype=torch.float32):
    g = lab.Graph()
    x, w = g.input("x", (rows, depth), dtype), g.input("w", (columns, depth), dtype)
    g.output(g.op("softmax", g.op("linear", x, w), -1))
    return g


def ask(bench, request, **details):
    """Send a Workbench a request as its page would, and give the reply."""
    replies = queue.Queue()
    bench.send = replies.put
    bench._handle_custom_msg({"id": 1, "request": request, "details": details}, [])
    reply = replies.get(timeout=120)
    bench._experiment.worker.wait()  # not for the count, which compiles every shader again
    json.dumps([reply, bench.get_state()], allow_nan=False)  # or it would never reach the page
    return reply


def in_turns(firsts, seconds):
    """Every pair, as parameters. CI takes the seconds in turns, and the other pairs are `large`."""
    return [
        pytest.param(first, second, marks=[pytest.mark.large] if (i + j) % 2 else [])
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]
